//! Checks, retention, mirrors and encryption, as users run them on backups of real servers.
//!
//! The cases that need no server are in the storage crate's tests.

mod damage;
mod deployments;
mod encryption;
mod last_good;
mod latest;
mod retention;

use std::path::{Path, PathBuf};

use bson::rawdoc;
use serde_json::Value;
use tidemark_testbed::{Cli, Deployment};

fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// Adds documents to `payroll.salaries`, with words that must not be found in an encrypted repository.
async fn hire(deployment: &Deployment, ids: std::ops::Range<i32>) {
    deployment.insert("payroll.salaries", ids.map(|id| rawdoc! { "_id": id, "note": "plain words" })).await;
}

async fn backup(cli: &Cli, source: &Deployment) -> String {
    cli.json(&["backup", "--uri", source.uri()]).await["id"].as_str().unwrap().into()
}

async fn catch_up(cli: &Cli, source: &Deployment) {
    cli.text(&["follow", "--once", "--uri", source.uri()]).await;
}

/// Every file under `folder`, sorted.
fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

fn ids(verdicts: &Value) -> Vec<&str> {
    verdicts.as_array().unwrap().iter().map(|verdict| verdict["id"].as_str().unwrap()).collect()
}

/// Restores into the emptied `target`, and counts what [`hire`] wrote.
async fn restored(cli: &Cli, target: &Deployment, flags: &[&str]) -> usize {
    target.wipe().await;
    cli.json(&[&["restore", "--uri", target.uri()], flags].concat()).await;
    tidemark_testbed::documents(target, "payroll.salaries", None).await.len()
}

/// Oldest first.
fn segments(cli: &Cli) -> Vec<PathBuf> {
    let is_segment = |path: &PathBuf| !path.file_name().unwrap().to_str().unwrap().starts_with("start-");
    files(&cli.repo().join("oplog")).into_iter().filter(is_segment).collect()
}
