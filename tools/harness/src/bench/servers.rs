//! The deployments that are read from and restored into.

use std::{fs, path::PathBuf, time::Instant};

use bson::doc;
use tidemark_testbed::{Builder, Deployment};

use super::{Bench, name};
use crate::datasets::Dataset;

/// Room in the cache for a data set of the ordinary size, as a production server would have.
pub fn settings() -> Builder {
    Deployment::builder().like_production().option("wiredTigerCacheSizeGB", "3")
}

async fn start(builder: Builder, dataset: Dataset) -> Deployment {
    match dataset {
        Dataset::Shards => builder.sharded(2).await,
        Dataset::TenantsX10 => closing_idle_files(builder).replica_set(1).await,
        _ => builder.replica_set(1).await,
    }
}

/// 10,000 collections and their indexes are 30,000 files, more than many machines let a process open.
/// The server closes a file only once it is idle, in a checkpoint, and older than the snapshot history.
fn closing_idle_files(builder: Builder) -> Builder {
    builder
        .option("syncdelay", "10")
        .parameter("minSnapshotHistoryWindowInSeconds", "5")
        .parameter("wiredTigerFileHandleCloseIdleTime", "5")
        .parameter("wiredTigerFileHandleCloseScanInterval", "1")
}

/// A new deployment with the layout of `dataset`'s source.
pub async fn empty(dataset: Dataset) -> Deployment {
    start(settings(), dataset).await
}

pub fn kept_folder(bench: &Bench, dataset: Dataset) -> PathBuf {
    bench.folder.join(name(&dataset))
}

/// A deployment that holds `dataset`, from an earlier run if there was one. Callers leave its data as it is.
pub async fn loaded(bench: &Bench, dataset: Dataset) -> Deployment {
    let folder = kept_folder(bench, dataset);
    let builder = settings().kept_in(&folder).option("oplogSize", "200");
    let marker = folder.join("loaded");
    if marker.exists() {
        return start(builder, dataset).await;
    }
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    eprintln!("Loading {} into {}", name(&dataset), folder.display());
    let started = Instant::now();
    let source = start(builder, dataset).await;
    dataset.load(&source, bench.scale()).await;
    source.admin(doc! { "fsync": 1 }).await;
    fs::write(marker, "").unwrap();
    eprintln!("Loaded in {:.0} s", started.elapsed().as_secs_f64());
    source
}

pub async fn serve(bench: &Bench, dataset: Dataset) {
    let (source, target) = tokio::join!(loaded(bench, dataset), empty(dataset));
    println!("export TIDEMARK_URI='{}' TIDEMARK_TARGET_URI='{}'", source.uri(), target.uri());
    tokio::signal::ctrl_c().await.unwrap();
    source.stop().await;
}

pub fn process_ids(deployment: &Deployment) -> Vec<u32> {
    deployment.members().iter().map(|member| member.process_id()).collect()
}

/// The number of documents and their bytes: a cheap check that a contender did all the work.
pub async fn totals(deployment: &Deployment) -> [u64; 2] {
    let mut totals = [0; 2];
    for database in deployment.databases().await {
        let statistics =
            serde_json::to_value(deployment.run(&database, doc! { "dbStats": 1 }).await).unwrap();
        for (total, field) in totals.iter_mut().zip(["objects", "dataSize"]) {
            *total += statistics[field].as_f64().unwrap() as u64;
        }
    }
    totals
}
