//! Recovery that does not wait for the data: a standby, a restore in parts, and what masks cost.

use std::time::{Duration, Instant};

use bson::{DateTime, RawArrayBuf, doc, rawdoc};
use futures::future::join_all;
use tidemark_testbed::{Cli, Deployment, Proxy, Signal, orders::order, wait_until};

use crate::{
    bench::{
        Bench, meter, name,
        report::{Finding, median},
        servers::{self, process_ids, totals},
    },
    datasets::{Dataset, scaled},
};

const WRITES_A_SECOND: usize = 2000;
const TICKS_A_SECOND: usize = 20;
const LOAD_SECONDS: usize = 30;
/// Well below what the server takes on two cores, so that the link sets the pace.
const LINK_BYTES_A_SECOND: usize = 5_000_000;
const PARTS_ORDERS_SHARE: f64 = 0.2;

/// Restores, and then catches up a change of 1% and promotes. The source is a restored copy, since the
/// kept data set must stay as it is.
pub async fn catch_up(bench: &Bench, dataset: Dataset) {
    let count = scaled(if dataset == Dataset::Orders { 2_000_000 } else { 20_000_000 }, bench.scale());
    let kept = servers::loaded(bench, dataset).await;
    let first = bench.cli();
    first.text(&["backup", "--uri", kept.uri()]).await;
    kept.stop().await;
    let mut finding = Finding::new(format!("standby: {}", name(&dataset)));
    let source = servers::empty(dataset).await;
    let restore = bench.command(&first, &["restore", "--uri", source.uri()]);
    finding.add("restore", meter::pipeline(vec![restore], &process_ids(&source)).0);
    drop(first);

    let target = servers::empty(dataset).await;
    let cli = bench.cli();
    cli.text(&["backup", "--uri", source.uri()]).await;
    let standby = |flag| {
        let command = bench.command(&cli, &["standby", "--uri", target.uri(), flag]);
        meter::pipeline(vec![command], &process_ids(&target)).0
    };
    standby("--once");
    for run in bench.runs() {
        let changed: Vec<usize> = (usize::from(run)..count).step_by(100).collect();
        for numbers in changed.chunks(10_000) {
            ship(&source, numbers.iter().copied(), i32::from(run)).await;
        }
        cli.text(&["follow", "--once", "--uri", source.uri()]).await;
        // A standby in use is not still writing out its first load.
        tokio::join!(source.admin(doc! { "fsync": 1 }), target.admin(doc! { "fsync": 1 }));
        finding.add("standby --once, after 1% has changed", standby("--once"));
    }
    finding.add("standby --promote", standby("--promote"));
    assert_eq!(totals(&target).await, totals(&source).await, "documents and bytes on the standby");
    bench.record(finding);
}

/// Updates these orders.
async fn ship(source: &Deployment, numbers: impl Iterator<Item = usize>, revision: i32) {
    let update = |number| {
        let id = order(number).get_object_id("_id").unwrap();
        rawdoc! { "q": { "_id": id }, "u": { "$set": { "status": "shipped", "revision": revision } } }
    };
    source
        .write(
            "shop",
            rawdoc! { "update": "orders", "updates": numbers.map(update).collect::<RawArrayBuf>() },
        )
        .await;
}

/// How old the standby's newest write is, sampled all through a steady load of updates and inserts.
pub async fn lag(bench: &Bench) {
    let (source, target) = tokio::join!(servers::empty(Dataset::Orders), servers::empty(Dataset::Orders));
    let cli = bench.cli();
    let count = scaled(2_000_000, 0.1 * bench.scale());
    Dataset::Orders.load(&source, 0.1 * bench.scale()).await;
    source.insert("shop.clock", [rawdoc! { "_id": 0, "at": DateTime::now() }]).await;
    cli.text(&["backup", "--uri", source.uri()]).await;
    cli.text(&["standby", "--once", "--uri", target.uri()]).await;
    let _follower = cli.spawn(&["follow", "--uri", source.uri(), "--interval", "1s"]);
    let mut standby = cli.spawn(&bench.with_extra(&["standby", "--uri", target.uri()]));
    let clock = target.client().database("shop").collection::<bson::Document>("clock");
    let shown = async || *clock.find_one(doc! {}).await.unwrap().unwrap().get_datetime("at").unwrap();
    let stamp = async || {
        let now = DateTime::now();
        let each = doc! {};
        source.run("shop", doc! { "update": "clock", "updates": [{ "q": each, "u": { "at": now } }] }).await;
        now
    };
    let first = stamp().await;
    wait_until("the standby to start", || async { shown().await == first }).await;

    let mut ticks = tokio::time::interval(Duration::from_secs(1) / TICKS_A_SECOND as u32);
    let mut lags = Vec::new();
    let started = Instant::now();
    let half = WRITES_A_SECOND / TICKS_A_SECOND / 2;
    let mut last = first;
    for tick in 0..LOAD_SECONDS * TICKS_A_SECOND {
        ticks.tick().await;
        let numbers = tick * half..(tick + 1) * half;
        ship(&source, numbers.clone().map(|number| number * 7919 % count), tick as i32).await;
        source.insert("shop.orders", numbers.map(|number| order(count + number))).await;
        last = stamp().await;
        // The first samples would count the wait before the load.
        if started.elapsed() > Duration::from_secs(3) {
            lags.push((last.timestamp_millis() - shown().await.timestamp_millis()) as f64 / 1000.0);
        }
    }
    let rate = (LOAD_SECONDS * WRITES_A_SECOND) as f64 / started.elapsed().as_secs_f64();
    wait_until("the last write", || async { shown().await == last }).await;
    // The clock can arrive before the orders of its round.
    let expected = totals(&source).await;
    wait_until("the end of that round", || async { totals(&target).await == expected }).await;

    let mut finding = Finding::new("standby: lag");
    finding.figure("Writes a second", format!("{rate:.0}, for {LOAD_SECONDS} s"));
    let most = lags.iter().copied().fold(0.0, f64::max);
    finding.figure(
        "Behind the source (`follow --interval 1s`)",
        format!("{:.2} s, and at most {most:.2} s", median(lags).unwrap()),
    );
    finding.figure("CPU of `standby`", format!("{:.2} s", meter::cpu_seconds(standby.id())));
    standby.signal(Signal::TERM);
    assert_eq!(standby.wait().await.status, Some(0));
    bench.record(finding);
}

/// One part and three, each behind a link of its own.
pub async fn parts(bench: &Bench) {
    let source = servers::empty(Dataset::Orders).await;
    let cli = bench.cli();
    Dataset::Orders.load(&source, PARTS_ORDERS_SHARE * bench.scale()).await;
    cli.text(&["backup", "--uri", source.uri()]).await;
    let expected = totals(&source).await;
    drop(source);
    let mut finding = Finding::new("parts: restore");
    finding.figure("Documents", format!("{:.0} MB", expected[1] as f64 / 1e6));
    finding.figure("Each process's link", format!("{} MB/s", LINK_BYTES_A_SECOND / 1_000_000));
    for _ in bench.runs() {
        for (contender, count) in [("one part", 1), ("three parts", 3)] {
            let target = servers::empty(Dataset::Orders).await;
            let all = async {
                join_all((1..=count).map(|number| part(bench, &cli, &target, format!("{number}/{count}"))))
                    .await;
            };
            finding.add(contender, meter::of_children(all, &process_ids(&target)).await);
            assert_eq!(totals(&target).await, expected, "documents and bytes after the restore");
        }
    }
    bench.record(finding);
}

async fn part(bench: &Bench, cli: &Cli, target: &Deployment, part: String) {
    let link = Proxy::start(&target.primary().await.host()).await;
    link.set_upload_rate(LINK_BYTES_A_SECOND);
    let uri = format!("mongodb://{}/?directConnection=true", link.host());
    cli.text(&bench.with_extra(&["restore", "--uri", &uri, "--part", &part])).await;
}

pub async fn masks(bench: &Bench) {
    const MASKS: [&str; 6] = [
        "--mask",
        "shop.orders:email=pseudonym",
        "--mask",
        "shop.orders:address.street=pseudonym",
        "--mask",
        "shop.orders:address.zip=remove",
    ];
    let source = servers::loaded(bench, Dataset::Orders).await;
    let cli = bench.cli();
    cli.text(&["backup", "--uri", source.uri()]).await;
    let documents = totals(&source).await[0];
    source.stop().await;
    let mut finding = Finding::new("masks: restore");
    for _ in bench.runs() {
        for (contender, flags) in
            [("plain", &[][..]), ("two pseudonyms and a removal in each order", &MASKS[..])]
        {
            let target = servers::empty(Dataset::Orders).await;
            let restore = bench.command(&cli, &[&["restore", "--uri", target.uri()], flags].concat());
            finding.add(contender, meter::pipeline(vec![restore], &process_ids(&target)).0);
            assert_eq!(totals(&target).await[0], documents, "documents after the restore");
        }
    }
    bench.record(finding);
}
