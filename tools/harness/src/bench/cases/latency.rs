//! What a backup does to the latency of an application on the same server.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use bson::{Document, doc};
use mongodb::Client;
use tidemark_testbed::{namespaces, orders::CUSTOMERS};

use crate::{
    bench::{Bench, floor, meter, report::Finding, servers},
    datasets::Dataset,
};

const PAUSE: Duration = Duration::from_millis(5);
const QUIET_TIME: Duration = Duration::from_secs(5);
const BACKUPS: [&[&str]; 4] = [&[], &["--nice", "10"], &["--nice", "0"], &["--limit-rate", "100MiB"]];
/// The default of most drivers. With this one's ten, requests would wait for a connection, not for the server.
const POOL: &str = "maxPoolSize=100";

/// How long a read and a write took, from when they were due.
type Latencies = [Duration; 2];

pub async fn run(bench: &Bench) {
    let source = servers::loaded(bench, Dataset::Orders).await;
    let application = Client::with_uri_str(format!("{}&{POOL}", source.uri())).await.unwrap();
    // Fills the server's cache with the documents and the index.
    floor::drain(&source, &namespaces(&source).await).await;
    source.run("shop", doc! { "count": "orders", "query": { "customer": { "$gte": 0 } } }).await;
    workload(&application, tokio::time::sleep(Duration::from_secs(1))).await;

    let mut finding = Finding::new("latency of 200 indexed reads and 200 writes a second");
    let mut quiet = Vec::new();
    let mut busy = BACKUPS.map(|_| Vec::new());
    let started = Instant::now();
    let stolen = meter::stolen_seconds();
    let back_up = |flags: &[&str]| {
        let cli = bench.cli();
        let command = bench.command(&cli, &[&["backup", "--uri", source.uri()], flags].concat());
        let servers = servers::process_ids(&source);
        // The repository goes with `cli`, and removing it is no part of the backup.
        tokio::task::spawn_blocking(move || (meter::pipeline(vec![command], &servers).0, cli))
    };
    for _ in bench.runs() {
        finding.add("`backup` with no application", back_up(&[]).await.unwrap().0);
        quiet.extend(workload(&application, tokio::time::sleep(QUIET_TIME)).await.0);
        for (flags, all) in BACKUPS.iter().zip(&mut busy) {
            let (latencies, backup) = workload(&application, back_up(flags)).await;
            finding.add(&name(flags), backup.unwrap().0);
            all.extend(latencies);
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    let stolen = meter::stolen_seconds() - stolen;
    application.database("visits").drop().await.unwrap();
    source.stop().await;

    finding.figure("No backup", percentiles(&quiet));
    for (flags, latencies) in BACKUPS.iter().zip(&busy) {
        finding.figure(&name(flags), percentiles(latencies));
    }
    finding.figure("Stolen", format!("{stolen:.1} s in {seconds:.0} s"));
    bench.record(finding);
}

fn name(flags: &[&str]) -> String {
    format!("`{}`", [&["backup"], flags].concat().join(" "))
}

fn percentiles(latencies: &[Latencies]) -> String {
    let [reads, writes] = [0, 1].map(|kind| {
        let mut times: Vec<_> = latencies.iter().map(|pair| pair[kind]).collect();
        times.sort();
        let [p50, p99] = [50, 99].map(|rank| times[times.len() * rank / 100].as_secs_f64() * 1000.0);
        format!("p50 {p50:.1} ms, p99 {p99:.1} ms")
    });
    format!("reads: {reads}; writes: {writes}; {} of each", latencies.len())
}

/// The latencies of all requests that were due while `during` ran. A slow answer does not hold up the next request.
async fn workload<T>(application: &Client, during: impl Future<Output = T>) -> (Vec<Latencies>, T) {
    let mut during = pin!(during);
    let mut ticks = tokio::time::interval(PAUSE);
    let mut requests = Vec::new();
    let output = loop {
        tokio::select! {
            output = &mut during => break output,
            due = ticks.tick() => requests.push(tokio::spawn(request(application.clone(), due.into_std()))),
        }
    };
    (futures::future::try_join_all(requests).await.unwrap(), output)
}

async fn request(application: Client, due: Instant) -> Latencies {
    let customer = doc! { "customer": rand::random_range(0..CUSTOMERS as i64) };
    let collection = |database, name| application.database(database).collection::<Document>(name);
    let read = async {
        collection("shop", "orders").find_one(customer.clone()).await.unwrap();
        due.elapsed()
    };
    let write = async {
        collection("visits", "pages").insert_one(&customer).await.unwrap();
        due.elapsed()
    };
    tokio::join!(read, write).into()
}
