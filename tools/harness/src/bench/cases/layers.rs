//! What an incremental backup stores, and what its layers cost a restore.

use std::{fs, path::Path};

use bson::{RawArrayBuf, rawdoc};
use rand::{SeedableRng, rngs::SmallRng, seq::index};
use serde_json::Value;
use tidemark_testbed::{Deployment, orders::order};

use crate::{
    bench::{
        Bench, Half, meter,
        report::Finding,
        servers::{self, process_ids, totals},
    },
    datasets::Dataset,
};

const LAYERS: usize = 30;

pub async fn run(bench: &Bench) {
    // Not the kept data set, which must stay as it is.
    let source = servers::empty(Dataset::Orders).await;
    Dataset::Orders.load(&source, bench.scale()).await;
    let (layered, full) = (bench.cli(), bench.cli());
    let mut finding = Finding::new("layers: backup");
    let mut back_up = |name: &str, cli, flags: &[&str]| {
        let command = bench.command(cli, &[&["backup", "--uri", source.uri()], flags].concat());
        let (sample, output) = meter::pipeline(vec![command], &process_ids(&source));
        let report: Value = serde_json::from_str(&output).unwrap();
        finding.add(name, meter::Sample { stored_bytes: report["stored_bytes"].as_f64(), ..sample });
        report
    };

    let orders = back_up("full", &layered, &[])["documents"].as_u64().unwrap() as usize;
    let mut sizes = vec![folder_bytes(&layered.repo())];
    let mut random = SmallRng::seed_from_u64(7);
    for _ in 0..LAYERS {
        change_one_in_a_hundred(&source, orders, &mut random).await;
        let report = back_up("incremental, after a change of 1%", &layered, &["--incremental"]);
        assert!(report["parent"].is_string(), "it took a full backup: {report}");
        sizes.push(folder_bytes(&layered.repo()));
    }
    back_up("full", &full, &[]);
    for layer in [1, LAYERS] {
        let share = (sizes[layer] - sizes[layer - 1]) as f64 / sizes[0] as f64;
        let growth = format!("{:.2}% of the full backup", share * 100.0);
        finding.figure(&format!("Growth of the repository by layer {layer}"), growth);
    }
    bench.record(finding);
    let expected = totals(&source).await;
    drop(source);
    if !bench.measures(Half::Restore) {
        return;
    }

    let mut finding = Finding::new("layers: restore");
    for _ in bench.runs() {
        for (name, cli) in [("from a full backup", &full), ("through 30 layers", &layered)] {
            let target = servers::empty(Dataset::Orders).await;
            let restore = bench.command(cli, &["restore", "--uri", target.uri()]);
            let (sample, _) = meter::pipeline(vec![restore], &process_ids(&target));
            assert_eq!(totals(&target).await, expected, "documents and bytes after a restore {name}");
            finding.add(name, sample);
        }
    }
    bench.record(finding);
}

async fn change_one_in_a_hundred(source: &Deployment, orders: usize, random: &mut SmallRng) {
    for numbers in index::sample(random, orders, orders.div_ceil(100)).into_vec().chunks(5000) {
        let update = |&number: &usize| {
            let id = order(number).get_object_id("_id").unwrap();
            rawdoc! { "q": { "_id": id }, "u": { "$inc": { "revision": 1 } } }
        };
        let updates: RawArrayBuf = numbers.iter().map(update).collect();
        source.write("shop", rawdoc! { "update": "orders", "updates": updates }).await;
    }
}

fn folder_bytes(folder: &Path) -> u64 {
    let bytes = |entry: fs::DirEntry| match entry.metadata().unwrap() {
        file if file.is_file() => file.len(),
        _ => folder_bytes(&entry.path()),
    };
    fs::read_dir(folder).unwrap().map(|entry| bytes(entry.unwrap())).sum()
}
