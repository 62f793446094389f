//! Crashes, a bad network before the store, and a full disk: nothing is lost and nothing hangs.

#[cfg(debug_assertions)]
mod crashes;
mod credentials;
mod full_disk;
mod network;
mod parsers;
mod signals;

use std::collections::BTreeSet;

use bson::{Binary, Timestamp, doc, rawdoc, spec::BinarySubtype};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidemark_testbed::{Cli, Deployment, assert_same_at, format_point, parse_point};

const BINARY: &str = env!("CARGO_BIN_EXE_tidemark");

/// A replica set that is backed up, and a server on which its backups are tried.
struct Scene {
    source: Deployment,
    target: Deployment,
}

impl Scene {
    async fn start() -> Self {
        let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
        source.insert("app.notes", (0..200).map(|n| rawdoc! { "_id": n, "edits": 0 })).await;
        source.run("app", doc! { "create": "noise" }).await;
        Self { source, target }
    }

    /// The binary, pointed at the source and at a new repository.
    fn cli(&self) -> Cli {
        Cli::new(BINARY).env("TIDEMARK_URI", self.source.uri())
    }

    /// Makes the source differ from all that it has been, and returns a point that shows it.
    async fn change(&self) -> Timestamp {
        let edit = doc! { "q": { "_id": { "$lt": 20 } }, "u": { "$inc": { "edits": 1 } }, "multi": true };
        self.source.run("app", doc! { "update": "notes", "updates": [edit] }).await;
        self.source.now().await
    }

    /// Adds data that does not compress.
    async fn add_noise(&self, mebibytes: usize) -> Timestamp {
        let mut random = SmallRng::seed_from_u64(self.source.now().await.time.into());
        let documents = (0..mebibytes).map(|_| {
            let mut noise = Binary { subtype: BinarySubtype::Generic, bytes: vec![0; 1 << 20] };
            random.fill(&mut noise.bytes[..]);
            rawdoc! { "noise": noise }
        });
        self.source.insert("app.noise", documents).await;
        self.source.now().await
    }

    /// Requires `restore` with `choice` to give what the source held at `point`.
    async fn assert_restores(&self, cli: &Cli, choice: [&str; 2], point: Timestamp) {
        self.target.wipe().await;
        cli.text(&["restore", "--uri", self.target.uri(), choice[0], choice[1]]).await;
        assert_same_at(&self.source, &self.target, point).await;
    }

    async fn assert_restores_to(&self, cli: &Cli, point: Timestamp) {
        self.assert_restores(cli, ["--to", &format_point(point)], point).await;
    }

    /// Requires `verify` to find nothing, and each listed backup and the end of each range to restore.
    async fn assert_sound(&self, cli: &Cli) {
        let list = cli.json(&["list"]).await;
        cli.text(&["verify"]).await;
        let mut restored = BTreeSet::new();
        for backup in list["backups"].as_array().unwrap() {
            let point = parse_point(&backup["point"]);
            self.assert_restores(cli, ["--backup", backup["id"].as_str().unwrap()], point).await;
            restored.insert(point);
        }
        for end in list["ranges"].as_array().unwrap().iter().map(|range| parse_point(&range["to"])) {
            if restored.insert(end) {
                self.assert_restores_to(cli, end).await;
            }
        }
    }
}
