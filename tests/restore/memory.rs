//! Memory stays within the budget when the copy says nothing of how large documents are.

use bson::{doc, rawdoc};
use tidemark_testbed::{Deployment, format_point};

use crate::*;

/// The default budget, and what the process needs beside it.
const LIMIT_KIB: u64 = (256 + 64) << 10;

/// The most data that the command held, as the kernel reported it while the command ran.
async fn peak_kib(cli: &Cli, arguments: &[&str]) -> u64 {
    let mut child = cli.command(arguments).stdout(std::process::Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    loop {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kib = |name: &str| -> Option<u64> {
            status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB")?.parse().ok())
        };
        // An unoptimized program's own code is several times that of a release.
        peak = kib("VmHWM:").zip(kib("RssFile:")).map_or(peak, |(high, code)| high - code);
        if let Some(status) = child.try_wait().unwrap() {
            assert!(status.success() && peak > 0, "{arguments:?}: {status}");
            return peak;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
#[cfg(target_os = "linux")]
async fn documents_that_grew_by_updates_stay_within_the_budget() {
    let (server, cli) = (Deployment::replica_set(1).await, cli());
    let (uri, names) = (server.uri(), Vec::from_iter((0..16).map(|n| format!("c{n}"))));
    for name in &names {
        server.insert(&format!("d.{name}"), numbered(2)).await;
    }
    cli.json(&["backup", "--uri", uri]).await;
    for name in &names {
        let update = rawdoc! { "q": {}, "u": { "$set": { "pad": "p".repeat(12 << 20) } }, "multi": true };
        server.write("d", rawdoc! { "update": &**name, "updates": [update] }).await;
    }
    let grown = format_point(server.now().await);
    for name in &names {
        delete(&server, &format!("d.{name}"), doc! {}).await;
    }
    cli.json(&["follow", "--once", "--uri", uri]).await;

    let mut peaks = Vec::new();
    for command in [
        &["restore", "--uri", uri, "--deleted-between", &grown, "latest"][..],
        &["restore", "--uri", uri, "--to", &grown, "--drop", "--yes"],
        &["export", "--to", &grown, "--out", "archive"],
        &["drill", "--to", &grown],
    ] {
        peaks.push(peak_kib(&cli, command).await);
    }
    println!("KiB held by an undelete, a restore, an export and a drill: {peaks:?}");
    assert!(peaks.iter().all(|&peak| peak < LIMIT_KIB), "{peaks:?}");
}
