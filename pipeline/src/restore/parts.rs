//! One restore, shared among processes that know of each other only through the repository.
//!
//! The first part to store an agreement fixes the state and prepares the target. Every part then loads
//! its documents and records that. The part that finds all those records finishes the restore.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use bson::rawdoc;
use jiff::{SignedDuration, Timestamp};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tidemark_cluster::Source;
use tidemark_cluster::target::Target;
use tidemark_history::masking::{Counts, new_salt};
use tidemark_history::state::{Part, State};
use tidemark_model::{Context, Error, ErrorKind, Moment, Namespace, Point, Result};
use tidemark_storage::{BackupId, Repository, Wanted};

use super::journal::{self, JournalEntry, Position, Record, Stage};
use super::role::{Role, Task, replaced};
use super::{PartReport, Request, Restore, RestoreOptions, RestoreReport, choose, resume};

const POLL_FIRST: Duration = Duration::from_millis(50);
const POLL_MAX: Duration = Duration::from_secs(1);
/// The preparing part writes a heartbeat this often, since reading all data before a drop can take hours.
const BEAT: Duration = Duration::from_secs(60);
const SILENCE_MAX: Duration = Duration::from_secs(15 * 60);
/// After this long, a command that asks for the latest state no longer joins the restore that fixed one.
const LATEST_AGE_MAX: SignedDuration = SignedDuration::from_hours(12);

/// What all parts go by. Each restore into one target, under one `--run`, has the next serial.
#[derive(Clone, Serialize, Deserialize)]
struct Agreement {
    serial: u64,
    /// Random. It names the other records of this restore, and salts its pseudonyms.
    id: String,
    base: BackupId,
    point: Option<Point>,
    began: Timestamp,
    preparer: u32,
    drop: bool,
    flags: Flags,
    /// A hash of the options that choose, rename and mask the documents.
    documents: String,
    count: u32,
}

/// The other options that change the outcome.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Flags {
    users: bool,
    expire: bool,
    skip_refused: bool,
}

#[derive(Serialize, Deserialize)]
enum Preparation {
    Ready(Prepared),
    /// No part has loaded anything.
    Failed {
        message: String,
        hint: Option<String>,
        is_refusal: bool,
    },
}

#[derive(Serialize, Deserialize)]
struct Prepared {
    collections: Vec<JournalEntry>,
    counts: Vec<(Namespace, Counts)>,
    omissions: Vec<String>,
}

/// Keeps the backup from being pruned until the restore is finished.
#[derive(Serialize, Deserialize)]
struct Heartbeat {
    backup: BackupId,
    at: Timestamp,
}

/// What one part has loaded: each collection's documents and bytes.
#[derive(Serialize, Deserialize)]
struct Loaded {
    collections: Vec<(Namespace, u64, u64)>,
    problems: Vec<String>,
}

struct Parts<'a> {
    repository: &'a Repository,
    source: &'a Source,
    options: &'a RestoreOptions,
    database: Option<&'a str>,
    part: Part,
    context: &'a Context,
    state: Option<State>,
}

/// Does one part of a restore, or what is left of it.
pub async fn restore_part(request: Request<'_>, part: Part, context: &Context) -> Result<RestoreReport> {
    let Request { repository, target: source, options, database, state } = request;
    options.validate()?;
    let mut parts = Parts { repository, source, options, database, part, context, state };
    let agreement = context.interruptible(Box::pin(parts.agree())).await?;
    Box::pin(parts.take_part(&agreement)).await
}

impl Parts<'_> {
    async fn agree(&mut self) -> Result<Agreement> {
        let target_id = self.source.connection().backoff().retry(|| self.source.deployment_id()).await?;
        let documents = journal::key(&target_id, self.options)?;
        // The options stay out of the name, or a part with a mistyped flag would drop the others' work.
        let name = format!("parts {target_id} {:?}", self.options.run);
        loop {
            let known: Option<Agreement> = self.repository.restore_record(&name).await?;
            let serial = known.as_ref().map_or(0, |known| known.serial + 1);
            if let Some(known) = known
                && self.is_meant(&known, &documents).await?
            {
                return Ok(known);
            }
            self.state = None;
            let state =
                choose::open_state(self.repository, self.source, self.options, None, self.context).await?;
            let proposal = Agreement {
                serial,
                id: new_salt()?,
                base: state.manifest().id.clone(),
                point: state.point(),
                began: Timestamp::now(),
                preparer: self.part.number(),
                drop: self.options.drop,
                flags: self.flags(),
                documents: documents.clone(),
                count: self.part.count(),
            };
            self.state = Some(state);
            let claim = self.repository.claim_restore_record(&name, serial, &proposal).await;
            if claim.map_err(|error| {
                error.context("the parts agree through the repository, and need to write to it")
            })? {
                return Ok(proposal);
            }
        }
    }

    fn flags(&self) -> Flags {
        let RestoreOptions { users, expire, skip_refused, .. } = *self.options;
        Flags { users, expire, skip_refused }
    }

    /// Whether this command belongs to the restore of `known`, and does not begin the next one.
    async fn is_meant(&mut self, known: &Agreement, documents: &str) -> Result<bool> {
        let is_other_work = known.documents != documents || known.count != self.part.count();
        let is_named = self.options.run.is_some();
        let differs = choose::names_another(self.options, &known.base, known.point)
            || known.flags != self.flags()
            || is_other_work;
        match self.read(known, "prepared").await? {
            Some(Preparation::Failed { .. }) => return Ok(false),
            Some(Preparation::Ready(prepared)) => {
                let lost = self.lost(&prepared).await?;
                if !is_named && self.read::<IgnoredAny>(known, "finished").await?.is_some() {
                    return Ok(lost.is_empty() && !differs && self.still_holds(known, prepared).await?);
                }
                match lost.first() {
                    Some(_) if !is_named && lost.len() == prepared.collections.len() => return Ok(false),
                    Some(name) => return Err(replaced(name)),
                    None => {}
                }
            }
            None => {}
        }
        let is_latest = Wanted::new(self.options.backup.clone(), self.options.to).is_latest();
        let is_stale =
            !is_named && is_latest && Timestamp::now().duration_since(known.began) > LATEST_AGE_MAX;
        if !differs && !is_stale {
            return Ok(true);
        }
        if is_other_work {
            return Err(Error::refused(format!(
                "the restore in {} parts that began at {:.0} has other collections, names, masks or another number of parts",
                known.count, known.began
            ))
            .with_hint("to join it, give the same flags as its other parts; to start another, give all parts a new --run NAME"));
        }
        let Flags { users, expire, skip_refused } = known.flags;
        let flags = [(users, " --users"), (expire, " --expire"), (skip_refused, " --skip-refused")];
        let flags: String = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).collect();
        let to = known.point.map(|point| format!(" --to {point}")).unwrap_or_default();
        Err(Error::refused(format!(
            "the restore in {} parts that began at {:.0} has another state or other flags",
            self.part.count(),
            known.began
        ))
        .with_hint(format!(
            "to join it, give --backup {}{to}{flags}; to start another, give all parts a new --run NAME",
            known.base
        )))
    }

    /// The prepared collections that the target no longer has.
    async fn lost(&self, prepared: &Prepared) -> Result<Vec<Namespace>> {
        let target = Target::new(self.source.connection()).await?;
        let mut ids = BTreeSet::new();
        let databases: BTreeSet<_> =
            prepared.collections.iter().map(|entry| entry.namespace.database()).collect();
        for database in databases {
            ids.extend(
                target.collections(database, rawdoc! {}).await?.into_iter().filter_map(|spec| spec.id),
            );
        }
        let lost = prepared.collections.iter().filter(|entry| !ids.contains(&entry.id));
        Ok(lost.map(|entry| entry.namespace.clone()).collect())
    }

    /// Whether a finished restore is of the state that is wanted now, and the target has just its documents.
    async fn still_holds(&mut self, known: &Agreement, prepared: Prepared) -> Result<bool> {
        let RestoreOptions { backup, to, deployment, selection, .. } = self.options;
        let wanted = Wanted::new(backup.clone(), *to).of(deployment.clone());
        let plan = self.repository.timeline().await?.plan(&wanted, selection)?;
        if plan.base.id != known.base || plan.point != known.point {
            return Ok(false);
        }
        let role = Role { task: Task::Load(self.part), prepared: prepared.collections, ..Role::default() };
        let mut restore = self.plan(known, role).await?;
        restore.documents.part = None;
        for step in &restore.steps {
            if resume::is_untouched(&restore.target, &restore.documents, step, Position::END).await?
                != Some(true)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn take_part(&mut self, agreement: &Agreement) -> Result<RestoreReport> {
        let mut dropped = Vec::new();
        let prepared = match self.read(agreement, "prepared").await? {
            Some(preparation) => preparation,
            None if agreement.preparer == self.part.number() => {
                let (prepared, report) = self.prepare(agreement).await?;
                dropped = report.dropped;
                Preparation::Ready(prepared)
            }
            None => self.context.interruptible(self.wait_for_preparation(agreement)).await?,
        };
        let prepared = match prepared {
            Preparation::Ready(prepared) => prepared,
            Preparation::Failed { message, hint, is_refusal } => {
                let kind = if is_refusal { ErrorKind::Refused } else { ErrorKind::Failed };
                let error =
                    Error::new(kind, format!("part {} could not prepare the target:", agreement.preparer));
                let error = error.with_lines(message.lines());
                return Err(hint.into_iter().fold(error, |error, hint| error.with_hint(hint)));
            }
        };
        let (mut report, was_loaded) = self.load(agreement, &prepared).await.map_err(Error::after_a_write)?;
        self.finish_if_last(agreement, &prepared, was_loaded, &mut report)
            .await
            .map_err(Error::after_a_write)?;
        let counts: HashMap<_, _> = prepared.counts.into_iter().collect();
        for collection in &mut report.collections {
            collection.counts = counts.get(&collection.namespace).copied().unwrap_or_default();
        }
        add_new(&mut report.omissions, prepared.omissions);
        Ok(RestoreReport { dropped, ..report })
    }

    async fn prepare(&mut self, agreement: &Agreement) -> Result<(Prepared, RestoreReport)> {
        let repository = self.repository;
        let name = name_of(agreement, "beat");
        let beat = async || {
            repository
                .save_restore_record(
                    &name,
                    &Heartbeat { backup: agreement.base.clone(), at: Timestamp::now() },
                )
                .await
        };
        beat().await?;
        let beats = async {
            loop {
                tokio::time::sleep(BEAT).await;
                if let Err(error) = beat().await {
                    tracing::debug!(%error, "the waiting parts get no sign of life");
                }
            }
        };
        let outcome = tokio::select! {
            outcome = self.create_collections(agreement) => outcome,
            never = beats => never,
        };
        let error = match outcome {
            Ok(done) => return Ok(done),
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Unavailable) => {
                return Err(error);
            }
            Err(error) => error,
        };
        let failed = Preparation::Failed {
            message: error.to_string(),
            hint: error.hint().map(Into::into),
            is_refusal: error.kind() == ErrorKind::Refused,
        };
        if repository.claim_restore_record(&name_of(agreement, "prepared"), 0, &failed).await? {
            self.remove(agreement, "beat").await;
        }
        Err(error)
    }

    async fn create_collections(&mut self, agreement: &Agreement) -> Result<(Prepared, RestoreReport)> {
        let twice =
            || Error::failed(format!("part {} runs twice", agreement.preparer)).with_hint("start it again");
        let restore = self.plan(agreement, Role { task: Task::Prepare, ..Role::default() }).await?;
        if self.read::<IgnoredAny>(agreement, "prepared").await?.is_some() {
            return Err(twice());
        }
        let (report, record) = restore.run_task(self.context).await?;
        if !report.problems.is_empty() {
            return Err(Error::damaged("the target cannot be prepared:").with_lines(&report.problems));
        }
        let counts =
            report.collections.iter().map(|collection| (collection.namespace.clone(), collection.counts));
        let prepared = || Prepared {
            collections: record.collections.clone(),
            counts: counts.clone().collect(),
            omissions: report.omissions.clone(),
        };
        let ready = Preparation::Ready(prepared());
        if !self.repository.claim_restore_record(&name_of(agreement, "prepared"), 0, &ready).await? {
            return Err(twice());
        }
        Ok((prepared(), report))
    }

    async fn wait_for_preparation(&self, agreement: &Agreement) -> Result<Preparation> {
        let preparer = agreement.preparer;
        self.context.notice(format!("Waiting for part {preparer} to prepare the target"));
        let mut pause = POLL_FIRST;
        let mut last_beat = None;
        let mut heard = Instant::now();
        loop {
            tokio::time::sleep(pause).await;
            pause = POLL_MAX.min(pause + pause / 4);
            if let Some(preparation) = self.read(agreement, "prepared").await? {
                return Ok(preparation);
            }
            let beat = self.read::<Heartbeat>(agreement, "beat").await?.map(|beat| beat.at);
            if beat != last_beat {
                (last_beat, heard) = (beat, Instant::now());
            } else if heard.elapsed() > SILENCE_MAX {
                return Err(Error::failed(format!(
                    "part {preparer} stopped before it had prepared the target"
                ))
                .with_hint(format!("start part {preparer} again, and then this one")));
            }
        }
    }

    /// Also says whether an earlier process of this part had come to the end of its documents.
    async fn load(&mut self, agreement: &Agreement, prepared: &Prepared) -> Result<(RestoreReport, bool)> {
        let number = self.part.number();
        let (own, progress) = (format!("loaded {number}"), format!("progress {number}"));
        let earlier: Option<Loaded> = self.read(agreement, &own).await?;
        let record: Option<Record> = self.read(agreement, &progress).await?;
        let role = Role {
            task: Task::Load(self.part),
            is_repeat: record.is_some() || earlier.is_some(),
            prepared: record.map_or_else(|| prepared.collections.clone(), |record| record.collections),
            journal: Some(name_of(agreement, &progress)),
            ..Role::default()
        };
        let restore = self.plan(agreement, role).await?;
        let was_loaded = earlier.is_some();
        if let Some(earlier) = earlier.filter(|earlier| earlier.problems.is_empty()) {
            self.remove(agreement, &progress).await;
            return Ok((earlier.into_report(restore.report), was_loaded));
        }
        let (report, _) = restore.run_task(self.context).await?;
        let collections =
            report.collections.iter().map(|own| (own.namespace.clone(), own.documents, own.bytes));
        let loaded = Loaded { collections: collections.collect(), problems: report.problems.clone() };
        self.repository.save_restore_record(&name_of(agreement, &own), &loaded).await?;
        self.remove(agreement, &progress).await;
        Ok((report, was_loaded))
    }

    async fn finish_if_last(
        &mut self,
        agreement: &Agreement,
        prepared: &Prepared,
        was_loaded: bool,
        report: &mut RestoreReport,
    ) -> Result<()> {
        let (mut waiting_for, mut problems) = (Vec::new(), Vec::new());
        for number in (1..=self.part.count()).filter(|&number| number != self.part.number()) {
            match self.read::<Loaded>(agreement, &format!("loaded {number}")).await? {
                Some(other) => {
                    problems.extend(other.problems.iter().map(|problem| format!("part {number}: {problem}")))
                }
                None => waiting_for.push(number),
            }
        }
        let mut finished = self.read::<IgnoredAny>(agreement, "finished").await?.is_some();
        // Two parts can end at once, and only one may finish. A restarted part takes over,
        // since the finisher may have died.
        let is_finisher = !finished
            && waiting_for.is_empty()
            && (was_loaded
                || self.repository.claim_restore_record(&name_of(agreement, "finisher"), 0, &true).await?);
        if is_finisher {
            let indexing = |entry: &JournalEntry| JournalEntry { stage: Stage::Indexing, ..entry.clone() };
            let prepared = prepared.collections.iter().map(indexing).collect();
            let role = Role { task: Task::Finish, prepared, is_repeat: true, ..Role::default() };
            let (last, _) = self.plan(agreement, role).await?.run_task(self.context).await?;
            report.problems.extend(problems.into_iter().chain(last.problems));
            add_new(&mut report.omissions, last.omissions);
            add_new(&mut report.warnings, last.warnings);
            report.accounts = last.accounts;
            report.expiry_commands = last.expiry_commands;
            finished = report.problems.is_empty();
            if finished {
                self.repository.claim_restore_record(&name_of(agreement, "finished"), 0, &true).await?;
                self.remove(agreement, "beat").await;
            }
        }
        report.part = Some(PartReport { part: self.part, waiting_for, finished });
        Ok(())
    }

    async fn plan(&mut self, agreement: &Agreement, role: Role) -> Result<Restore> {
        self.state.take_if(|state| state.manifest().id != agreement.base || state.point() != agreement.point);
        let mut options = self.options.clone();
        options.backup = Some(agreement.base.clone());
        options.to = agreement.point.map(Moment::At);
        // A preparer that is started again may need `--drop` for the collections that it made itself.
        options.drop = if role.task == Task::Prepare { options.drop } else { agreement.drop };
        let (repository, target, database) = (self.repository, self.source, self.database);
        let request = Request { repository, target, options: &options, database, state: self.state.clone() };
        let role = Role { salt: Some(agreement.id.clone()), ..role };
        let restore = Box::pin(Restore::plan_as(request, role, self.context)).await?;
        self.state = Some(restore.documents.state.clone());
        Ok(restore)
    }

    async fn read<T: DeserializeOwned>(&self, agreement: &Agreement, what: &str) -> Result<Option<T>> {
        self.repository.restore_record(&name_of(agreement, what)).await
    }

    async fn remove(&self, agreement: &Agreement, what: &str) {
        if let Err(error) = self.repository.remove_restore_record(&name_of(agreement, what)).await {
            tracing::debug!(%error, "a record of the restore stays until a prune");
        }
    }
}

impl Loaded {
    fn into_report(self, mut report: RestoreReport) -> RestoreReport {
        let loaded: HashMap<_, _> =
            self.collections.into_iter().map(|(name, documents, bytes)| (name, (documents, bytes))).collect();
        for collection in &mut report.collections {
            (collection.documents, collection.bytes) =
                loaded.get(&collection.namespace).copied().unwrap_or_default();
        }
        report.documents = loaded.values().map(|(documents, _)| documents).sum();
        report.bytes = loaded.values().map(|(_, bytes)| bytes).sum();
        RestoreReport { dry_run: false, ..report }
    }
}

fn name_of(agreement: &Agreement, what: &str) -> String {
    format!("parts {} {what}", agreement.id)
}

fn add_new(list: &mut Vec<String>, more: Vec<String>) {
    let known: BTreeSet<String> = list.iter().cloned().collect();
    list.extend(more.into_iter().filter(|line| !known.contains(line)));
}
