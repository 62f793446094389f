//! Taking a bad update back, against restoring the whole collection.

use bson::{Bson, doc};
use tidemark_testbed::{Cli, Deployment, format_point, orders::order};

use crate::{
    bench::{
        Bench, meter,
        report::Finding,
        servers::{self, process_ids, totals},
    },
    datasets::{Dataset, scaled},
};

const SMALL_DOCUMENTS: usize = 1000;
const SPOILT: &str = "spoilt by the benchmark";

struct Run<'a> {
    bench: &'a Bench,
    server: &'a Deployment,
    cli: Cli,
    /// The documents and bytes that the server has before any bad update.
    totals: [u64; 2],
}

pub async fn run(bench: &Bench) {
    let server = servers::settings().option("oplogSize", "50000").replica_set(1).await;
    Dataset::Orders.load(&server, bench.scale()).await;
    server.insert("shop.settings", (0..SMALL_DOCUMENTS).map(order)).await;
    let id = |n| Bson::from(order(n).get_object_id("_id").unwrap());
    let scattered: Vec<Bson> =
        (0..scaled(2_000_000, bench.scale()) / 100).map(|n| id(n * 100 + n * 37 % 100)).collect();
    let few: Vec<Bson> = (0..SMALL_DOCUMENTS).map(id).collect();

    let mut large = Finding::new("take-back: a scattered 1% of orders");
    let mut small = Finding::new("take-back: a small collection beside orders");
    let mut narrow = Finding::new("take-back: ten scattered orders");
    for _ in bench.runs() {
        // A new backup, so that no run reads the oplog of the restore before it.
        let run = Run { bench, server: &server, cli: bench.cli(), totals: totals(&server).await };
        server.admin(doc! { "fsync": 1 }).await;
        let backup = run.cli.json(&["backup", "--uri", server.uri()]).await;
        let ten: Vec<Bson> = scattered.iter().step_by(scattered.len().div_ceil(10)).cloned().collect();
        let read = meter::bytes_read();
        run.measure("undo", "orders", &ten, &mut narrow).await;
        let share = (meter::bytes_read() - read) / backup["stored_bytes"].as_f64().unwrap();
        narrow.figure("Read from files", format!("{:.1}% of the stored bytes", share * 100.0));
        for command in ["rewind", "undo"] {
            run.measure(command, "settings", &few, &mut small).await;
        }
        for command in ["rewind", "undo", "restore --drop"] {
            run.measure(command, "orders", &scattered, &mut large).await;
        }
    }
    let seconds: Vec<f64> = large.rows.iter().map(|row| row.seconds()).collect();
    for (name, own) in ["rewind", "undo"].into_iter().zip(&seconds) {
        large.figure(
            &format!("`{name}` against `restore --drop`"),
            format!("{:.1} times as fast", seconds[2] / own),
        );
    }
    bench.record(large);
    bench.record(small);
    bench.record(narrow);
}

impl Run<'_> {
    /// Spoils an indexed field of the documents with `ids`, and measures `command` as it repairs them.
    async fn measure(&self, command: &str, collection: &str, ids: &[Bson], finding: &mut Finding) {
        let server = self.server;
        let before = format_point(self.server.now().await);
        let update =
            doc! { "q": { "_id": { "$in": ids } }, "u": { "$set": { "status": SPOILT } }, "multi": true };
        let reply = server.run("shop", doc! { "update": collection, "updates": [update] }).await;
        assert_eq!(reply.get_i32("nModified").unwrap() as usize, ids.len());
        let after = format_point(server.now().await);
        // A mistake is not noticed while the server is still writing it out.
        server.admin(doc! { "fsync": 1 }).await;
        let words = match command {
            "rewind" => vec!["rewind", "--to", &before],
            "undo" => vec!["undo", "--between", &before, &after],
            // The others save the oplog by themselves, within their time.
            _ => {
                self.cli.text(&["follow", "--once", "--uri", server.uri()]).await;
                vec!["restore", "--drop", "--to", &before, "--include", "shop.orders"]
            }
        };
        let repair = self.bench.command(&self.cli, &[&words[..], &["--uri", server.uri(), "--yes"]].concat());
        finding.add(command, meter::pipeline(vec![repair], &process_ids(server)).0);
        let left = server.run("shop", doc! { "count": collection, "query": { "status": SPOILT } }).await;
        assert_eq!((left.get_i32("n").unwrap(), totals(server).await), (0, self.totals), "after {command}");
    }
}
