mod metrics;

use std::sync::Arc;
use std::time::Duration;

use tidemark::{Agent, AgentOptions, Deployment, Error, ErrorKind, Repository, Result};
use tokio::net::TcpListener;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::flags;
use crate::notify::Notice;
use crate::session::{Outcome, Session};

/// Run jobs from the deployment's queue, beside any number of other agents
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark agent --uri mongodb://prod.example.com --repo s3://backups/prod --listen 127.0.0.1:9217"
)]
pub struct Args {
    /// How long this agent's work waits for it when it falls silent [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    lease: Option<Duration>,
    /// Serve /metrics, /health and /live on this address
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Register --repo in place of the agents' repository; the agents on that one stop
    #[arg(long)]
    replace_repo: bool,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = AgentOptions::default();
        options.lease = self.lease.unwrap_or(options.lease);
        options.replace_repository = self.replace_repo;
        options.check()?;
        if self.replace_repo && session.given_repo().is_none() {
            return Err(Error::usage("--replace-repo needs the new repository").with_hint("pass --repo"));
        }
        let listener = match &self.listen {
            Some(address) => Some(listen(address).await?),
            None => None,
        };
        let deployment = session.source().await?;
        let notifications = TaskTracker::new();
        let notify = {
            let tasks = notifications.clone();
            let notifier = session.notifier().clone();
            let context = session.context().clone();
            move |job| {
                let notifier = notifier.clone();
                let context = context.clone();
                tasks.spawn(async move { notifier.send(&Notice::of_job(job), &context).await });
            }
        };
        let join = async {
            let repository = self.repository(&deployment, session).await?;
            let agent = Agent::join(&deployment, &repository, &options).await?.on_job_end(notify);
            tracing::info!(
                agent = agent.id(),
                deployment = deployment.label(),
                repository = repository.location(),
                "joined"
            );
            Ok(Arc::new(agent))
        };
        let agent = session.context().interruptible(join).await?;
        let _server = listener.map(|listener| {
            AbortOnDropHandle::new(tokio::spawn(metrics::serve(listener, Arc::clone(&agent), deployment)))
        });
        agent.run(session.context()).await?;
        notifications.close();
        notifications.wait().await;
        session.print(&serde_json::json!({ "agent": agent.id() }), || format!("{} has left", agent.id()))
    }

    /// Only the first agent creates one, so a mistake in a later one leaves nothing behind.
    async fn repository(&self, deployment: &Deployment, session: &Session) -> Result<Repository> {
        let registered = deployment.queue().repository_location().await?;
        let Some(registered) = registered.filter(|_| !self.replace_repo) else {
            return session.repository_or_create().await;
        };
        let location = session.given_repo().unwrap_or(&registered);
        session.open(location, false).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound => Agent::refusal(&registered, location),
            _ => error,
        })
    }
}

async fn listen(address: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        let kind = if error.kind() == std::io::ErrorKind::InvalidInput {
            ErrorKind::Usage
        } else {
            ErrorKind::Failed
        };
        Error::new(kind, format!("cannot listen on {address}: {error}"))
            .with_hint("give --listen an address of this machine and a free port, such as 127.0.0.1:9217")
    })?;
    if let Ok(address) = listener.local_addr() {
        tracing::info!(%address, "listening");
    }
    Ok(listener)
}
