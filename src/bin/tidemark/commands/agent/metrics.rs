//! An agent's `/metrics`, `/health` and `/live`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tidemark::{Agent, Deployment, JobInfo, JobState, Status, StatusOptions};
use tokio::net::TcpListener;

/// Below Prometheus's own limit, so that an agent that is cut off still says so.
const READ_LIMIT: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, agent: Arc<Agent>, deployment: Deployment) {
    let watched = Arc::clone(&agent);
    let health = move || async move {
        match watched.is_healthy() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "the control collections are out of reach\n"),
        }
    };
    let watched = Arc::clone(&agent);
    let live = move || async move {
        match watched.is_live() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "the agent is stuck\n"),
        }
    };
    let metrics = move || async move {
        let options = StatusOptions::default();
        let queue = deployment.queue();
        let read =
            async { tokio::try_join!(Status::read(Some(&deployment), None, &options), queue.last_jobs()) };
        let read = tokio::time::timeout(READ_LIMIT, read).await;
        ([(header::CONTENT_TYPE, OPEN_METRICS)], text(&agent, read.ok().and_then(Result::ok)))
    };
    let routes =
        Router::new().route("/health", get(health)).route("/live", get(live)).route("/metrics", get(metrics));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "no longer serving metrics");
    }
}

struct Gauges(Registry);

impl Gauges {
    fn one(&mut self, name: &str, help: &str, value: i64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    /// Samples with the same labels add up.
    fn by<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        samples: impl IntoIterator<Item = ([String; N], i64)>,
    ) {
        let family = Family::<Vec<(&str, String)>, Gauge>::default();
        for (values, sample) in samples {
            family.get_or_create(&labels.into_iter().zip(values).collect()).inc_by(sample);
        }
        self.0.register(name, help, family);
    }
}

fn text(agent: &Agent, read: Option<(Status, Vec<JobInfo>)>) -> String {
    let mut gauges = Gauges(Registry::with_prefix("tidemark"));
    gauges.one(
        "agent_healthy",
        "Whether this agent has reached a majority within its lease",
        agent.is_healthy().into(),
    );
    if let Some((status, last_jobs)) = read {
        add_work(&mut gauges, &status, &last_jobs);
        add_freshness(&mut gauges, &status);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &gauges.0);
    text
}

fn add_work(gauges: &mut Gauges, status: &Status, last_jobs: &[JobInfo]) {
    gauges.one("agents", "Agents that are alive", status.agents.len() as i64);
    gauges.one("follow_enabled", "Whether the agents are to save the oplog", status.follow.into());

    let open = status.jobs.iter().filter(|job| !job.state.has_ended());
    let counts = open.clone().map(|job| ([job.kind.clone(), job.state.to_string()], 1));
    gauges.by("jobs", "Jobs that have not ended", ["kind", "state"], counts);
    let due = open.filter(|job| job.state == JobState::Queued).map(|job| job.run_at.as_second()).min();
    let waited = due.map_or(0, |due| (status.time.as_second() - due).max(0));
    gauges.one("queue_wait_seconds", "How long the oldest queued job has been due", waited);

    let failed = last_jobs.iter().map(|job| {
        ([job.kind.clone(), job.schedule.clone().unwrap_or_default()], (job.state == JobState::Failed).into())
    });
    let help = "Whether a schedule's last job failed; with no schedule, the last submitted job of a kind";
    gauges.by("last_job_failed", help, ["kind", "schedule"], failed);

    let locks = status.locks.iter();
    let held = locks.clone().map(|lock| ([lock.replset.clone(), lock.kind.clone()], 1));
    gauges.by("lock_held", "Locks that are held", ["replset", "kind"], held);
    let done = locks.map(|lock| ([lock.replset.clone(), lock.kind.clone()], lock.bytes as i64));
    gauges.by(
        "progress_bytes",
        "Bytes that a lock's holder has handled in its current phase",
        ["replset", "kind"],
        done,
    );

    let next = status.schedules.iter().map(|schedule| ([schedule.name.clone()], schedule.next.as_second()));
    gauges.by("next_run_timestamp_seconds", "A schedule's next slot", ["schedule"], next);
}

fn add_freshness(gauges: &mut Gauges, status: &Status) {
    let coverage = status.coverage.iter();
    let backups = coverage.clone().map(|of| ([of.selection.to_string()], of.time.as_second()));
    gauges.by("last_backup_timestamp_seconds", "The time of the last good backup", ["selection"], backups);
    let ends = coverage.filter_map(|of| Some(([of.selection.to_string()], of.restorable_until?.as_second())));
    gauges.by(
        "restorable_until_timestamp_seconds",
        "The last moment that can be restored",
        ["selection"],
        ends,
    );
    let standbys = status.standbys.iter();
    let points = standbys.clone().map(|standby| ([standby.target.clone()], standby.point.seconds().into()));
    gauges.by("standby_point_timestamp_seconds", "The moment that a standby has reached", ["target"], points);
    let delays = standbys.map(|standby| ([standby.target.clone()], standby.delay_seconds as i64));
    gauges.by("standby_delay_seconds", "How far a standby is meant to stay behind", ["target"], delays);
    if let Some(time) = status.coverage_time {
        gauges.one(
            "repository_alarms",
            "What stands in the way of a restore; status has the words",
            status.alarms.len() as i64,
        );
        gauges.one(
            "repository_read_timestamp_seconds",
            "When an agent last read the repository's list",
            time.as_second(),
        );
    }
}
