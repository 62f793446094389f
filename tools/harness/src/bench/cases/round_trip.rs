//! Contenders take turns at backing up one data set, and then at restoring it.

use std::{fs, path::PathBuf, process::Command};

use tidemark_testbed::{Cli, Deployment, S3Server, namespaces};

use crate::{
    bench::{
        Bench, Half,
        floor::{self, ReadyMade},
        meter::{self, Sample},
        report::Finding,
        servers::{self, process_ids, totals},
    },
    datasets::{Dataset, shard_orders},
};

pub enum Contender {
    Tidemark { name: &'static str, cli: Cli },
    Peer,
    Floor,
}

impl Contender {
    pub fn tidemark(name: &'static str, cli: Cli) -> Self {
        Self::Tidemark { name, cli }
    }

    fn takes_part(&self, bench: &Bench, run: u16) -> bool {
        let is_due = bench.args.peer_runs.is_none_or(|runs| run < runs);
        match self {
            Self::Tidemark { .. } => true,
            Self::Peer => is_due && !bench.args.no_peer,
            Self::Floor => is_due && !bench.args.no_floor,
        }
    }
}

pub struct RoundTrip<'a> {
    pub bench: &'a Bench,
    pub title: String,
    pub dataset: Dataset,
    /// Holds the repositories, in place of a folder.
    pub s3: Option<&'a S3Server>,
}

impl RoundTrip<'_> {
    pub async fn run(self, mut contenders: Vec<Contender>) {
        contenders.retain(|contender| contender.takes_part(self.bench, 0));
        let source = servers::loaded(self.bench, self.dataset).await;
        if self.bench.measures(Half::Backup) {
            self.race_backups(&source, &mut contenders).await;
        } else {
            self.prepare_restores(&source, &mut contenders).await;
        }
        if self.bench.measures(Half::Restore) {
            self.race_restores(&source, &contenders).await;
        }
        source.stop().await;
    }

    async fn race_backups(&self, source: &Deployment, contenders: &mut [Contender]) {
        let mut finding = Finding::new(format!("{}: backup", self.title));
        let servers = process_ids(source);
        let namespaces = namespaces(source).await;
        // Fills the server's cache, so that the first contender does not pay for it.
        floor::drain(source, &namespaces).await;
        let bytes = totals(source).await[1] as f64;
        finding.figure("Documents", format!("{:.0} MB", bytes / 1e6));
        for run in self.bench.runs() {
            for contender in contenders.iter_mut().filter(|contender| contender.takes_part(self.bench, run)) {
                match contender {
                    Contender::Tidemark { name, cli } => {
                        self.empty_repository(cli);
                        let backup = self.bench.command(cli, &["backup", "--uri", source.uri()]);
                        let (sample, output) = meter::pipeline(vec![backup], &servers);
                        let report: serde_json::Value = serde_json::from_str(&output).unwrap();
                        finding.add(name, Sample { stored_bytes: report["stored_bytes"].as_f64(), ..sample });
                    }
                    Contender::Peer => finding.add("mongodump | zstd", self.dump(source)),
                    Contender::Floor => {
                        let sample = meter::inline(floor::drain(source, &namespaces), &servers).await;
                        finding.add("floor: drain the cursors", sample);
                    }
                }
            }
        }
        if self.dataset == Dataset::Orders && contenders.iter().any(|other| matches!(other, Contender::Floor))
        {
            let zstd = floor::compression_seconds(source, &namespaces).await;
            let rest = (finding.rows[0].client_cpu_seconds() - zstd) / (bytes / 1e9);
            finding.figure("Compressing them on one thread", format!("{zstd:.2} s"));
            finding.figure("Client CPU less that", format!("{rest:.2} s a GB"));
        }
        self.bench.record(finding);
    }

    async fn prepare_restores(&self, source: &Deployment, contenders: &mut [Contender]) {
        for contender in contenders {
            match contender {
                Contender::Tidemark { cli, .. } => {
                    self.empty_repository(cli);
                    cli.text(&["backup", "--uri", source.uri()]).await;
                }
                Contender::Peer if !self.archive().exists() => _ = self.dump(source),
                Contender::Peer | Contender::Floor => {}
            }
        }
    }

    async fn race_restores(&self, source: &Deployment, contenders: &[Contender]) {
        let mut finding = Finding::new(format!("{}: restore", self.title));
        let expected = totals(source).await;
        for run in self.bench.runs() {
            for contender in contenders.iter().filter(|contender| contender.takes_part(self.bench, run)) {
                // A new server each time: a used one still has the last contender's checkpoint to write.
                let target = servers::empty(self.dataset).await;
                let servers = process_ids(&target);
                let (name, sample) = match contender {
                    Contender::Tidemark { name, cli } => {
                        let restore = self.bench.command(cli, &["restore", "--uri", target.uri()]);
                        (*name, meter::pipeline(vec![restore], &servers).0)
                    }
                    Contender::Peer => ("mongorestore", self.undump(&target).await),
                    Contender::Floor => {
                        let commands = ReadyMade::copy_of(source).await;
                        let sample = meter::inline(ReadyMade::send_all(commands, &target), &servers).await;
                        ("floor: ready-made inserts", sample)
                    }
                };
                assert_eq!(totals(&target).await, expected, "documents and bytes after {name}");
                finding.add(name, sample);
            }
        }
        self.bench.record(finding);
    }

    fn empty_repository(&self, cli: &mut Cli) {
        match self.s3 {
            Some(s3) => *cli = cli.clone().env("TIDEMARK_REPO", s3.url(&rand::random::<u64>().to_string())),
            None if cli.repo().exists() => fs::remove_dir_all(cli.repo()).unwrap(),
            None => {}
        }
    }

    fn archive(&self) -> PathBuf {
        servers::kept_folder(self.bench, self.dataset).join("archive.zst")
    }

    fn dump(&self, source: &Deployment) -> Sample {
        let (mut dump, mut compress) = (Command::new("mongodump"), Command::new("zstd"));
        dump.args(["--archive", "--uri", source.uri()]);
        if source.is_sharded() {
            // Else it would take the cluster's own `config` database along.
            dump.arg("--db=shop");
        }
        let unfinished = self.archive().with_extension("part");
        compress.args(["-T0", "-3", "--force", "-o"]).arg(&unfinished);
        let (sample, _) = meter::pipeline(vec![dump, compress], &process_ids(source));
        fs::rename(unfinished, self.archive()).unwrap();
        // The peer does not wait for the disk, and the next contender must not have to.
        let archive = fs::File::open(self.archive()).unwrap();
        archive.sync_all().unwrap();
        Sample { stored_bytes: Some(archive.metadata().unwrap().len() as f64), ..sample }
    }

    async fn undump(&self, target: &Deployment) -> Sample {
        if target.is_sharded() {
            shard_orders(target).await;
        }
        let (mut decompress, mut restore) = (Command::new("zstd"), Command::new("mongorestore"));
        decompress.args(["--decompress", "--stdout"]).arg(self.archive());
        restore.args(["--archive", "--numInsertionWorkersPerCollection=4", "--uri", target.uri()]);
        meter::pipeline(vec![decompress, restore], &process_ids(target)).0
    }
}
