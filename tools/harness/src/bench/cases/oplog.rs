//! Saving the oplog, and restoring through it.

use std::{fs, process::Command, time::Instant};

use bson::doc;
use tidemark_testbed::{Cli, Deployment, Signal, documents, wait_until};

use crate::{
    bench::{
        Bench, Half,
        floor::ReadyMade,
        meter,
        report::Finding,
        servers::{self, process_ids, totals},
    },
    datasets::{self, CHURN_COLLECTIONS, scaled},
};

/// A replica set whose collections exist and are empty, and a repository with a backup of it.
async fn backed_up(bench: &Bench, database: &str, collections: &[&str]) -> (Deployment, Cli) {
    let source = servers::settings().option("oplogSize", "50000").replica_set(1).await;
    let cli = bench.cli();
    create(&source, database, collections).await;
    cli.text(&["backup", "--uri", source.uri()]).await;
    (source, cli)
}

async fn create(deployment: &Deployment, database: &str, collections: &[&str]) {
    for &name in collections {
        deployment.run(database, doc! { "create": name }).await;
    }
}

/// Measures `restore --to latest`, which must give `expected` totals.
async fn restore_latest(bench: &Bench, cli: &Cli, expected: [u64; 2], finding: &mut Finding) {
    for _ in bench.runs() {
        let target = servers::settings().replica_set(1).await;
        let restore = bench.command(cli, &["restore", "--uri", target.uri(), "--to", "latest"]);
        let (sample, _) = meter::pipeline(vec![restore], &process_ids(&target));
        assert_eq!(totals(&target).await, expected, "documents and bytes after the restore");
        finding.add("tidemark", sample);
    }
}

pub async fn churn(bench: &Bench) {
    let (source, cli) = backed_up(bench, "live", &CHURN_COLLECTIONS).await;
    let start = cli.json(&["list"]).await["backups"][0]["point"].as_str().unwrap().to_owned();
    datasets::churn(&source, scaled(200_000, bench.scale())).await;
    cli.text(&["follow", "--once", "--uri", source.uri()]).await;
    let expected = totals(&source).await;
    let mut entries = documents(&source, "local.oplog.rs", None).await;
    entries.retain(|entry| entry.get_str("ns").unwrap().starts_with("live.orders"));
    drop(source);

    let mut finding = Finding::new("churn: restore");
    finding.figure("Oplog entries", entries.len().to_string());
    restore_latest(bench, &cli, expected, &mut finding).await;
    for _ in bench.runs() {
        let target = servers::settings().replica_set(1).await;
        cli.text(&["standby", "--once", "--uri", target.uri(), "--to", &start]).await;
        let standby = bench.command(&cli, &["standby", "--once", "--uri", target.uri()]);
        finding.add("tidemark standby", meter::pipeline(vec![standby], &process_ids(&target)).0);
        assert_eq!(totals(&target).await, expected, "documents and bytes on the standby");
    }
    if !bench.args.no_peer {
        let dump = cli.folder().join("dump");
        fs::create_dir(&dump).unwrap();
        fs::write(
            dump.join("oplog.bson"),
            entries.iter().map(|entry| entry.as_bytes()).collect::<Vec<_>>().concat(),
        )
        .unwrap();
        let target = servers::settings().replica_set(1).await;
        create(&target, "live", &CHURN_COLLECTIONS).await;
        let mut replay = Command::new("mongorestore");
        replay.args(["--oplogReplay", "--uri", target.uri(), "--dir"]).arg(dump);
        let (sample, _) = meter::pipeline(vec![replay], &process_ids(&target));
        assert_eq!(totals(&target).await, expected, "documents and bytes after the replay");
        finding.add("mongorestore --oplogReplay", sample);
    }
    bench.record(finding);
}

pub async fn follow(bench: &Bench) {
    let count = scaled(1_000_000, bench.scale());
    let inserts = ReadyMade::orders(count);
    let (source, cli) = backed_up(bench, "shop", &["orders"]).await;
    let mut follower = cli.spawn(&bench.with_extra(&["follow", "--uri", source.uri(), "--interval", "1s"]));
    let writer = meter::inline(ReadyMade::send_all(vec![inserts], &source), &[]).await;
    let ended = Instant::now();
    let last = source.now().await;
    wait_until("the last write to be restorable", || {
        follower.assert_running();
        cli.covers(last)
    })
    .await;

    let mut finding = Finding::new("follow");
    finding.figure(
        "Last write restorable after (`--interval 1s`)",
        format!("{:.2} s", ended.elapsed().as_secs_f64()),
    );
    let rate = count as f64 / writer.seconds;
    finding.figure("Writer", format!("{count} orders in {:.1} s, {rate:.0} a second", writer.seconds));
    finding.figure("CPU of `follow`", format!("{:.2} s", meter::cpu_seconds(follower.id())));
    let peak = meter::peak_bytes(follower.id()).unwrap() / f64::from(1 << 20);
    finding.figure("Peak memory of `follow`", format!("{peak:.0} MiB"));
    follower.signal(Signal::TERM);
    assert_eq!(follower.wait().await.status, Some(0));
    bench.record(finding);
}

pub async fn window(bench: &Bench) {
    let (source, cli) = backed_up(bench, "wiki", &["pages"]).await;
    datasets::rewritten_pages(&source, scaled(400_000, bench.scale())).await;
    let oplog = serde_json::to_value(source.run("local", doc! { "collStats": "oplog.rs" }).await).unwrap();
    let mut finding = Finding::new("window: follow --once");
    finding.figure(
        "Oplog",
        format!("{:.2} GB in {} entries", oplog["size"].as_f64().unwrap() / 1e9, oplog["count"]),
    );
    let catch_up = bench.command(&cli, &["follow", "--once", "--uri", source.uri()]);
    finding.add("tidemark", meter::pipeline(vec![catch_up], &process_ids(&source)).0);
    bench.record(finding);

    if bench.measures(Half::Restore) {
        let mut finding = Finding::new("window: restore");
        let expected = totals(&source).await;
        drop(source);
        restore_latest(bench, &cli, expected, &mut finding).await;
        bench.record(finding);
    }
}
