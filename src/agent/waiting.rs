//! Watching a job until it ends.

use std::time::{Duration, Instant};

use tidemark_coord::{Job, Lock, timestamp};

use crate::{Context, JobInfo, JobState, Queue, Result};

const JOB_INTERVAL: Duration = Duration::from_millis(100);
const VIEW_INTERVAL: Duration = Duration::from_secs(1);

/// What the caller has been told so far.
#[derive(Default)]
struct Reported {
    attempt: u32,
    no_agent: bool,
    waits_for: Option<String>,
    /// The total bytes, and the documents and bytes done.
    progress: Option<(u64, u64, u64)>,
}

impl Queue {
    /// Waits for a job to end, however it ends. `context` is told of its progress, of failed attempts and, at
    /// once, if no agent is alive. Cancelling `context` leaves the job alone.
    pub async fn wait(&self, job: &str, context: &Context) -> Result<JobInfo> {
        let watch = async {
            let mut reported = Reported { attempt: 1, ..Reported::default() };
            let mut next_view = Instant::now();
            loop {
                let job = self.control_db.job(job).await?;
                if job.state.has_ended() {
                    return Ok(JobInfo::of(job));
                }
                if Instant::now() >= next_view {
                    self.tell(&job, &mut reported, context).await?;
                    next_view = Instant::now() + VIEW_INTERVAL;
                }
                tokio::time::sleep(JOB_INTERVAL).await;
            }
        };
        context.interruptible(watch).await
    }

    async fn tell(&self, job: &Job, reported: &mut Reported, context: &Context) -> Result<()> {
        let (view, now) = self
            .control_db
            .with_retry(|| async { tokio::try_join!(self.control_db.view(), self.control_db.rough_now()) })
            .await?;
        let no_agent = !view.agents.iter().any(|agent| agent.is_alive(now));
        if no_agent && !reported.no_agent {
            context.warn(format!("no agent is alive, so {} waits; start one with `tidemark agent`", job.id));
        }
        reported.no_agent = no_agent;
        if let Some(failure) = job.failure.as_ref().filter(|_| job.attempt > reported.attempt) {
            let failed = job.attempt - 1;
            let next = timestamp(job.run_at);
            let words =
                format!("attempt {failed} failed, and the next is due at {next:.0}: {}", failure.message);
            context.warn_with_hint(words, failure.hint.as_deref());
            reported.attempt = job.attempt;
        }
        let (own, others): (Vec<&Lock>, Vec<&Lock>) = view
            .locks
            .values()
            .filter(|lock| lock.is_held(now))
            .partition(|lock| job.is_run(lock.run.as_ref()));
        let holder =
            others.iter().find(|lock| lock.replset == job.spec.lock).and_then(|lock| lock.run.as_ref());
        if let Some(run) =
            holder.filter(|run| run.job != job.id && reported.waits_for.as_ref() != Some(&run.job))
        {
            context.notice(format!("waiting for {} to end", run.job));
            reported.waits_for = Some(run.job.clone());
        }
        if job.state == JobState::Running && !own.is_empty() {
            reported.show_progress(&own, context);
        }
        Ok(())
    }
}

impl Reported {
    fn show_progress(&mut self, locks: &[&Lock], context: &Context) {
        let sum = |part: fn(&Lock) -> u64| locks.iter().map(|lock| part(lock)).sum::<u64>();
        let (total, documents, bytes) = (
            sum(|lock| lock.progress.total_bytes),
            sum(|lock| lock.progress.documents),
            sum(|lock| lock.progress.bytes),
        );
        // A new phase, or a takeover, counts from zero again.
        let same_phase =
            self.progress.filter(|&(told_total, _, told_bytes)| told_total == total && told_bytes <= bytes);
        let (_, told_documents, told_bytes) = same_phase.unwrap_or_else(|| {
            context.phase("running", total);
            (0, 0, 0)
        });
        context.progress(documents.saturating_sub(told_documents), bytes - told_bytes);
        self.progress = Some((total, documents, bytes));
    }
}
