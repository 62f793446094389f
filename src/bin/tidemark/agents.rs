//! What the commands that work with agents share.

use tidemark::{Deployment, ErrorKind, Repository, Result};

use crate::session::Session;

/// The repository that the flags name, else the one that the agents have registered, else the default.
pub async fn repository_of(deployment: &Deployment, session: &Session) -> Result<Repository> {
    if session.given_repo().is_none() {
        match deployment.queue().repository_location().await {
            Ok(Some(location)) => return session.open(&location, false).await,
            Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
            _ => {}
        }
    }
    session.repository().await
}

/// Whether two locations differ at most in their options.
pub fn is_same_place(one: &str, other: &str) -> bool {
    let [one, other] =
        [one, other].map(|location| location.split('?').next().unwrap_or(location).trim_end_matches('/'));
    one == other
}

pub async fn warn_if_no_agent(deployment: &Deployment, session: &Session) -> Result<()> {
    if !deployment.queue().has_agents().await? {
        session.context().warn("no agent is alive, so this waits for one; start it with `tidemark agent`");
    }
    Ok(())
}
