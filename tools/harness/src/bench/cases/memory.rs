//! The peak memory of each command, on data that is hard to bound.

use bson::{Document, doc, rawdoc};
use rand::{RngExt, SeedableRng, distr::Alphanumeric, rngs::SmallRng};
use tidemark_testbed::{Deployment, format_point, orders};

use crate::{
    bench::{Bench, meter, report::Finding, servers},
    datasets::scaled,
};

const GROWN_COLLECTIONS: usize = 8;

fn noise(bytes: usize) -> String {
    SmallRng::seed_from_u64(1).sample_iter(Alphanumeric).take(bytes).map(char::from).collect()
}

/// Small documents grow to 12 MiB, every order is updated, and one transaction writes 200 MB.
async fn change(source: &Deployment, scale: f64) {
    let pad = noise(12 << 20);
    for number in 0..GROWN_COLLECTIONS {
        let update = rawdoc! { "q": {}, "u": { "$set": { "pad": &*pad } }, "multi": true };
        source.write("shop", rawdoc! { "update": format!("grown{number}"), "updates": [update] }).await;
    }
    let update = rawdoc! { "q": {}, "u": { "$set": { "note": &pad[..200] } }, "multi": true };
    source.write("shop", rawdoc! { "update": "orders", "updates": [update] }).await;

    let mut session = source.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let pages = (0..scaled(20_000, scale))
        .map(|n| doc! { "_id": n as i64, "text": &pad[n % 999 * 10_000..][..10_000] });
    let collection = source.client().database("shop").collection::<Document>("pages");
    collection.insert_many(pages).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
}

pub async fn run(bench: &Bench) {
    let source = servers::settings().option("oplogSize", "50000").replica_set(1).await;
    source.insert("shop.orders", (0..scaled(300_000, bench.scale())).map(orders::numbered_order)).await;
    for number in 0..GROWN_COLLECTIONS {
        source.insert(&format!("shop.grown{number}"), (0..3).map(|id| rawdoc! { "_id": id })).await;
    }
    source.run("shop", doc! { "create": "pages" }).await;
    let cli = bench.cli();
    let uri = source.uri();
    let mut finding = Finding::new("memory");
    let mut measure = |name: &str, arguments: &[&str]| {
        finding.add(name, meter::pipeline(vec![bench.command(&cli, arguments)], &[]).0);
    };
    cli.text(&["backup", "--uri", uri]).await;
    let start = format_point(source.now().await);
    change(&source, bench.scale()).await;
    let changed = format_point(source.now().await);

    measure("follow --once", &["follow", "--once", "--uri", uri]);
    measure("log", &["log"]);
    measure("diff", &["diff", &start, &changed]);
    measure("history", &["history", "shop.grown0", "--id", "1"]);
    measure("export", &["export", "--out", "archive"]);
    measure("import", &["import", "archive", "--repo", "imported"]);
    measure("verify --against", &["verify", "--against", uri]);
    measure("backup", &["backup", "--uri", uri, "--repo", "second"]);
    measure("copy", &["copy", "--to-repo", "mirror"]);
    measure("compact", &["compact", "--repo", "mirror"]);
    measure("prune", &["prune", "--repo", "mirror"]);
    let target = servers::settings().replica_set(1).await;
    measure("restore", &["restore", "--uri", target.uri()]);
    drop(target);

    for number in 0..GROWN_COLLECTIONS {
        let deletes = [doc! { "q": {}, "limit": 0 }];
        source.run("shop", doc! { "delete": format!("grown{number}"), "deletes": deletes }).await;
    }
    measure("restore --deleted-between", &["restore", "--uri", uri, "--deleted-between", &changed, "latest"]);
    bench.record(finding);
}
