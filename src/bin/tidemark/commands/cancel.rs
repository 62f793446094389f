use std::time::Duration;

use tidemark::{Error, JobState, Result};

use crate::agents::repository_of;
use crate::session::{Outcome, Session};

const OPEN_LIMIT: Duration = Duration::from_secs(3);
const WAIT_LIMIT: Duration = Duration::from_secs(10);

/// End a queued or running job
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark cancel backup-0a1b2c3d4e5f --uri mongodb://prod.example.com")]
pub struct Args {
    /// As `submit` and `status` print it
    job: String,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let deployment = session.source().await?;
        let queue = deployment.queue();
        let id = self.job.trim();
        let mut job = queue.cancel(id, None).await?;
        if !job.state.has_ended() {
            // Cancelling needs no access to the repository, but with access even a hung agent
            // is kept from publishing.
            if let Ok(Ok(repository)) =
                tokio::time::timeout(OPEN_LIMIT, repository_of(&deployment, session)).await
            {
                job = queue.cancel(id, Some(&repository)).await?;
            }
            if queue.has_agents().await? {
                let silent = tidemark::Context::default();
                job = tokio::time::timeout(WAIT_LIMIT, queue.wait(id, &silent)).await.unwrap_or(Ok(job))?;
            }
        }
        match job.state {
            JobState::Cancelled => session.print(&job, || format!("Cancelled {id}")),
            JobState::Running => session
                .print(&job, || format!("{id} is marked as cancelled, and ends once an agent sees that")),
            state => Err(Error::refused(format!("it is too late: {id} has {state}"))),
        }
    }
}
