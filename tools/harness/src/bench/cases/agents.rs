//! How quickly agents act, and what they cost. Times seen through `status` are upper bounds.

use std::time::{Duration, Instant};

use serde_json::Value;
use tidemark_testbed::{Cli, Process, wait_for, wait_until};

use crate::{
    bench::{
        Bench, meter,
        report::{Finding, median},
        servers::{self, process_ids},
    },
    datasets::Dataset,
};

const LEASE: &str = "4s";
const IDLE_TIME: Duration = Duration::from_secs(10);
/// A tenth of `orders`, on a server of its own, since agents leave their collections behind.
const ORDERS_SHARE: f64 = 0.1;

pub async fn run(bench: &Bench) {
    let source = servers::empty(Dataset::Orders).await;
    let cli = bench.cli();
    Dataset::Orders.load(&source, ORDERS_SHARE * bench.scale()).await;
    let cli = cli.env("TIDEMARK_URI", source.uri());
    let mut agents: Vec<_> = (0..2).map(|_| cli.spawn(&["agent", "--lease", LEASE])).collect();
    wait_until("two agents", || async { cli.json(&["status"]).await["agents"][1].is_object() }).await;

    let mut finding = Finding::new("agents");
    let before = meter::cpu_seconds(agents[0].id());
    tokio::time::sleep(IDLE_TIME).await;
    let share = (meter::cpu_seconds(agents[0].id()) - before) / IDLE_TIME.as_secs_f64();
    finding.figure("An idle agent", format!("{:.1}% of a core", share * 100.0));

    let servers = process_ids(&source);
    for _ in bench.runs() {
        for (name, arguments) in
            [("backup", &["backup"][..]), ("submit backup --wait", &["submit", "backup", "--wait"])]
        {
            finding.add(name, meter::pipeline(vec![bench.command(&cli, arguments)], &servers).0);
        }
    }

    let (mut starts, mut takeovers) = (Vec::new(), Vec::new());
    for _ in bench.runs() {
        let (start, takeover) = interrupt_a_job(&cli, &mut agents).await;
        starts.push(start);
        takeovers.push(takeover);
    }
    finding.figure("From `submit` to the job's lock", format!("{:.2} s", median(starts).unwrap()));
    let takeover = format!("From `kill -9` to the next holder, with a lease of {LEASE}");
    finding.figure(&takeover, format!("{:.2} s", median(takeovers).unwrap()));
    bench.record(finding);
}

/// The seconds until a job starts, and until it is taken over from its killed agent, who is replaced.
async fn interrupt_a_job(cli: &Cli, agents: &mut [Process]) -> (f64, f64) {
    let submitted = Instant::now();
    let job = cli.json(&["submit", "backup", "--limit-rate", "16KiB"]).await["job"].clone();
    let (first, pid) = wait_for("the job to start", || holder(cli, &job, &Value::Null)).await;
    let start = submitted.elapsed();

    let victim = agents.iter_mut().find(|agent| pid == agent.id()).unwrap();
    victim.kill();
    let killed = Instant::now();
    wait_for("the takeover", || holder(cli, &job, &first)).await;
    let takeover = killed.elapsed();

    *victim = cli.spawn(&["agent", "--lease", LEASE]);
    cli.text(&["cancel", job.as_str().unwrap()]).await;
    wait_until("the job to end", || async { holder(cli, &job, &first).await.is_none() }).await;
    (start.as_secs_f64(), takeover.as_secs_f64())
}

/// The id and process id of an agent, other than `but`, that holds a lock for `job`.
async fn holder(cli: &Cli, job: &Value, but: &Value) -> Option<(Value, Value)> {
    let status = cli.json(&["status"]).await;
    let lock =
        status["locks"].as_array()?.iter().find(|lock| lock["job"] == *job && lock["agent"] != *but)?;
    let agent = status["agents"].as_array()?.iter().find(|agent| agent["id"] == lock["agent"])?;
    Some((agent["id"].clone(), agent["pid"].clone()))
}
