//! What can be measured.

mod agents;
mod latency;
mod layers;
mod memory;
mod oplog;
mod recovery;
mod round_trip;
mod take_back;

use std::time::Duration;

use tidemark_testbed::S3Server;

use self::round_trip::{Contender, RoundTrip};
use super::{Bench, name};
use crate::datasets::Dataset;

const S3_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Case {
    /// One large collection, against the peers and the floors
    Orders,
    /// A thousand small collections, against the peers and the floors
    Tenants,
    /// Incompressible documents, against the peers and the floors
    Blobs,
    /// `orders` in a plain and in an encrypted repository
    Encryption,
    /// `orders` on S3, with and without 50 ms added to each request
    S3,
    /// `orders` on two shards, against the peers through mongos
    Shards,
    /// A restore and a standby through 184,000 oplog entries, against `mongorestore --oplogReplay`, which runs once
    Churn,
    /// `rewind` and `undo` of a scattered 1% of `orders` against `restore --drop`, and of a small collection
    TakeBack,
    /// `follow` beside the fastest writer, once
    Follow,
    /// How soon agents start and take over a job, and what they cost
    Agents,
    /// The latency of a workload during a backup, at several priorities and with `--limit-rate`
    Latency,
    /// Incremental backups of `orders` after changes of 1%, and a restore through 30 of them
    Layers,
    /// A standby of `orders` catches up a change of 1%, against a restore, and is promoted
    Standby,
    /// How far a standby is behind under 2,000 writes a second, once
    StandbyLag,
    /// A fifth of `orders` restored in one part and in three, each behind a slow link
    Parts,
    /// A restore of `orders` with and without masks
    Masks,
    /// `standby` at ten times the size
    StandbyX10,
    /// 20,000,000 orders
    OrdersX10,
    /// 10,000 collections
    TenantsX10,
    /// Documents of 15 MiB, against the floors
    LargeDocuments,
    /// Saving and restoring more than 3 GB of oplog
    Window,
    /// Each command's peak memory, with documents that grew to 12 MiB and a transaction of 200 MB
    Memory,
}

impl Case {
    pub(super) async fn run(self, bench: &Bench) {
        let race =
            |dataset, contenders| RoundTrip { bench, title: name(&self), dataset, s3: None }.run(contenders);
        let tidemark = || Contender::tidemark("tidemark", bench.cli());
        match self {
            Self::Orders => race(Dataset::Orders, vec![tidemark(), Contender::Peer, Contender::Floor]).await,
            Self::Tenants => {
                race(Dataset::Tenants, vec![tidemark(), Contender::Peer, Contender::Floor]).await
            }
            Self::Blobs => race(Dataset::Blobs, vec![tidemark(), Contender::Peer, Contender::Floor]).await,
            Self::Shards => race(Dataset::Shards, vec![tidemark(), Contender::Peer]).await,
            Self::OrdersX10 => race(Dataset::OrdersX10, vec![tidemark()]).await,
            Self::TenantsX10 => race(Dataset::TenantsX10, vec![tidemark()]).await,
            Self::LargeDocuments => race(Dataset::LargeDocuments, vec![tidemark(), Contender::Floor]).await,
            Self::Encryption => {
                let secret = bench.cli().env("TIDEMARK_PASSWORD", "a password for the benchmark");
                race(Dataset::Orders, vec![tidemark(), Contender::tidemark("tidemark, encrypted", secret)])
                    .await;
            }
            Self::S3 => {
                // Both go through a proxy, so that the delay is all that differs.
                let s3 = S3Server::start().await;
                let ((_near, near), (proxy, far)) = tokio::join!(s3.behind_proxy(), s3.behind_proxy());
                proxy.set_delay(S3_DELAY);
                let contenders = [("tidemark", near), ("tidemark, 50 ms away", far)]
                    .map(|(name, variables)| Contender::tidemark(name, bench.cli().envs(variables)));
                let race = RoundTrip { bench, title: name(&self), dataset: Dataset::Orders, s3: Some(&s3) };
                race.run(contenders.into()).await;
            }
            Self::Churn => oplog::churn(bench).await,
            Self::TakeBack => take_back::run(bench).await,
            Self::Follow => oplog::follow(bench).await,
            Self::Memory => memory::run(bench).await,
            Self::Window => oplog::window(bench).await,
            Self::Standby => recovery::catch_up(bench, Dataset::Orders).await,
            Self::StandbyX10 => recovery::catch_up(bench, Dataset::OrdersX10).await,
            Self::StandbyLag => recovery::lag(bench).await,
            Self::Parts => recovery::parts(bench).await,
            Self::Masks => recovery::masks(bench).await,
            Self::Agents => agents::run(bench).await,
            Self::Layers => layers::run(bench).await,
            Self::Latency => latency::run(bench).await,
        }
    }
}
