use serde_json::json;
use tidemark::{DeploymentInfo, Result};

use crate::format;
use crate::session::{Outcome, Session};

/// List, rename or retire the deployments that the repository holds
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  tidemark deployment list\n  tidemark deployment retire rs0")]
pub enum Command {
    /// Show each deployment, its hosts and the time that is stored of it
    #[command(after_help = "Example:\n  tidemark deployment list --json")]
    List,
    /// Give a deployment another name
    #[command(after_help = "Example:\n  tidemark deployment rename rs0 prod")]
    Rename {
        /// As `deployment list` shows it
        old: String,
        /// Letters, digits, '.', '_', ':' and '-'
        new: String,
    },
    /// Mark a deployment as gone: it answers only by name, raises no alarm, and its backups age out
    #[command(after_help = "Example:\n  tidemark deployment retire prod-old")]
    Retire {
        /// As `deployment list` shows it
        name: String,
        /// Put it back in use
        #[arg(long)]
        undo: bool,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let (repository, context) = (session.repository().await?, session.context());
        match self {
            Self::List => {}
            Self::Rename { old, new } => repository.rename_deployment(&old, &new, context).await?,
            Self::Retire { name, undo } => repository.retire_deployment(&name, !undo, context).await?,
        }
        let deployments = repository.deployments(context).await?;
        session.print(&json!({ "deployments": deployments }), || text(&deployments))
    }
}

fn text(deployments: &[DeploymentInfo]) -> String {
    if deployments.is_empty() {
        return "No deployments yet. The first `tidemark backup` adds one.".into();
    }
    let rows = deployments.iter().map(|deployment| {
        [
            format!("{}{}", deployment.name, if deployment.retired { " (retired)" } else { "" }),
            format::count(deployment.backups),
            deployment.first_point.map(format::point).unwrap_or_default(),
            deployment.last_point.map(format::point).unwrap_or_default(),
            deployment.forked_from.clone().unwrap_or_default(),
            deployment.hosts.join(", "),
        ]
    });
    format::table(["DEPLOYMENT", "BACKUPS", "FROM", "TO", "FORK OF", "HOSTS"], rows)
}
