//! What a backup does to the latency of an application on the same server.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use bson::{Document, doc};
use mongodb::Client;
use tidemark_testbed::{Deployment, namespaces, orders::CUSTOMERS};

use crate::{
    bench::{Bench, floor, report::Finding, servers},
    datasets::Dataset,
};

const PAUSE: Duration = Duration::from_millis(5);
const QUIET_TIME: Duration = Duration::from_secs(5);
const LIMIT: &str = "100MiB";

pub async fn run(bench: &Bench) {
    let source = servers::loaded(bench, Dataset::Orders).await;
    floor::drain(&source, &namespaces(&source).await).await;
    workload(&source, tokio::time::sleep(Duration::from_secs(1))).await;
    let backup = async |more: &[&str]| {
        let arguments = [&["backup", "--uri", source.uri()], more].concat();
        bench.cli().text(&bench.with_extra(&arguments)).await;
    };
    let (mut quiet, mut unlimited, mut limited) = (Vec::new(), Vec::new(), Vec::new());
    for _ in bench.runs() {
        quiet.extend(workload(&source, tokio::time::sleep(QUIET_TIME)).await);
        unlimited.extend(workload(&source, backup(&[])).await);
        limited.extend(workload(&source, backup(&["--limit-rate", LIMIT])).await);
    }
    source.client().database("visits").drop().await.unwrap();
    source.stop().await;

    let mut finding = Finding::new("latency of 200 requests a second, each an indexed read and a write");
    let with_limit = format!("`backup --limit-rate {LIMIT}`");
    for (name, mut times) in [("No backup", quiet), ("`backup`", unlimited), (with_limit.as_str(), limited)] {
        times.sort();
        let [p50, p99] = [50, 99].map(|rank| times[times.len() * rank / 100].as_secs_f64() * 1000.0);
        finding.figure(name, format!("p50 {p50:.1} ms, p99 {p99:.1} ms, of {} requests", times.len()));
    }
    bench.record(finding);
}

/// The latency of each request that was due while `during` ran. A slow answer does not hold up the next request.
async fn workload(source: &Deployment, during: impl Future<Output = ()>) -> Vec<Duration> {
    let (mut during, mut ticks, mut requests) = (pin!(during), tokio::time::interval(PAUSE), Vec::new());
    loop {
        tokio::select! {
            () = &mut during => break,
            due = ticks.tick() => requests.push(tokio::spawn(request(source.client().clone(), due.into_std()))),
        }
    }
    futures::future::try_join_all(requests).await.unwrap()
}

async fn request(client: Client, due: Instant) -> Duration {
    let customer = rand::random_range(0..CUSTOMERS as i64);
    client
        .database("shop")
        .collection::<Document>("orders")
        .find_one(doc! { "customer": customer })
        .await
        .unwrap();
    client.database("visits").collection("pages").insert_one(doc! { "customer": customer }).await.unwrap();
    due.elapsed()
}
