//! A backup holds all that was asked for, each document once, or it fails.

mod busy;
mod positions;
mod proof;
mod selection;
mod servers;
mod viewless;

use std::future::ready;

use bson::{RawDocumentBuf, rawdoc};
use serde_json::Value;
use tidemark_testbed::{Cli, Deployment, Process, assert_same, assert_same_at, parse_point, wait_until};

fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// Documents of about 1 KB.
fn items(ids: std::ops::Range<i32>) -> impl Iterator<Item = RawDocumentBuf> {
    ids.map(|id| rawdoc! { "_id": id, "pad": "p".repeat(1000) })
}

/// Waits until `process` has said `words` so many times.
async fn wait_for_words(process: &mut Process, words: &str, times: usize) {
    wait_until(words, || {
        let is_said = process.stderr().matches(words).count() >= times;
        if !is_said {
            process.assert_running();
        }
        ready(is_said)
    })
    .await;
}

async fn wait_for_split(backup: &mut Process) {
    wait_for_words(backup, "large collections", 1).await;
}

/// The report of a backup that must succeed.
async fn report(mut backup: Process) -> Value {
    let ended = backup.wait().await;
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    ended.json()
}

/// The backup passes a verification, and restores as `source` was at its point, or is now.
async fn assert_whole(cli: &Cli, backup: &Value, source: &Deployment, target: &Deployment) {
    let id = backup["id"].as_str().unwrap();
    cli.text(&["verify", "--backup", id]).await;
    target.wipe().await;
    cli.text(&["restore", "--uri", target.uri(), "--backup", id]).await;
    match &backup["point"] {
        Value::Null => assert_same(source, target).await,
        point => assert_same_at(source, target, parse_point(point)).await,
    }
}
