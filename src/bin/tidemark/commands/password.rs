use std::path::PathBuf;

use serde_json::json;
use tidemark::{Error, Password, Result};

use crate::format;
use crate::session::{Outcome, Session, read_secret};

/// Add, change, remove or list the passwords of an encrypted repository
#[derive(clap::Subcommand)]
#[command(
    after_help = "Example:\n  tidemark password change --password-file old.txt --new-password-file new.txt"
)]
pub enum Command {
    /// List the passwords by their ids
    #[command(after_help = "Example:\n  tidemark password list --password-file repo.key")]
    List,
    /// Let one more password open the repository
    #[command(
        after_help = "Example:\n  tidemark password add --password-file repo.key --new-password-file spare.key"
    )]
    Add(New),
    /// Replace the password in use
    #[command(
        after_help = "Example:\n  tidemark password change --password-file old.key --new-password-file new.key"
    )]
    Change(New),
    /// Remove a password other than the one in use
    #[command(after_help = "Example:\n  tidemark password remove d051c95b10623c4f --password-file repo.key")]
    Remove {
        /// As `tidemark password list` shows it
        id: String,
    },
}

#[derive(clap::Args)]
#[group(skip)]
pub struct New {
    /// Read the new password or key from a file, in place of TIDEMARK_NEW_PASSWORD
    #[arg(long, value_name = "FILE", value_parser = crate::flags::path())]
    new_password_file: Option<PathBuf>,
}

impl New {
    fn password(&self) -> Result<Password> {
        match (&self.new_password_file, std::env::var_os("TIDEMARK_NEW_PASSWORD")) {
            (Some(file), _) => read_secret(file).map(Password::new),
            (None, Some(password)) => Ok(Password::new(password.into_encoded_bytes())),
            (None, None) => Err(Error::usage("no new password is given")
                .with_hint("set TIDEMARK_NEW_PASSWORD, or give --new-password-file")),
        }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let repository = session.repository().await?;
        let run = async {
            match self {
                Self::List => {
                    let passwords = repository.passwords().await?;
                    let rows = passwords.iter().map(|password| {
                        [
                            password.id.clone(),
                            password.created.clone(),
                            if password.in_use { "in use" } else { "" }.into(),
                        ]
                    });
                    session.print(&json!({ "passwords": passwords }), || {
                        format::table(["ID", "ADDED", ""], rows)
                    })
                }
                Self::Add(new) => {
                    let id = repository.add_password(&new.password()?).await?;
                    session.print(&json!({ "id": id }), || format!("The new password has the id {id}"))
                }
                Self::Change(new) => {
                    let id = repository.change_password(&new.password()?).await?;
                    session.print(&json!({ "id": id }), || {
                        format!(
                            "The new password has the id {id}; `tidemark copy` carries the change to mirrors"
                        )
                    })
                }
                Self::Remove { id } => {
                    repository.remove_password(&id).await?;
                    session.print(&json!({ "id": id }), || {
                        format!("Removed {id}; `tidemark copy` carries that to mirrors")
                    })
                }
            }
        };
        session.context().interruptible(run).await
    }
}
