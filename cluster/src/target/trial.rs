//! Tries definitions on empty scratch collections, so that a refusal comes before any drop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bson::oid::ObjectId;
use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tidemark_model::{Batch, Definition, Error, ErrorKind, Index, Layout, Namespace, Result, raw};

use super::{InsertBuilder, Target, collation, is_about_content, mark_passing};
use crate::{Connection, Rights, code};

const WRITE_CONCERN_TIMEOUT: i32 = 64;
const MAJORITY_HINT: &str = "bring back the members that are down or behind; if they are only slow, raise timeoutMS and socketTimeoutMS in the URI";
const VALIDATION_FAILURE: &str = "(code 121)";
const SAMPLE_BYTES: usize = 4 << 20;
const SAMPLE_DOCUMENTS_MAX: usize = 10_000;
/// Without these it would be another kind of collection.
const ESSENTIAL_OPTIONS: [&str; 3] = ["pipeline", "timeseries", "viewOn"];
/// Options that the server takes only together.
const OPTION_GROUPS: [&[&str]; 3] = [
    &["capped", "size", "max"],
    &["validator", "validationLevel", "validationAction"],
    &["clusteredIndex", "expireAfterSeconds"],
];

/// A part of a definition that the target does not take.
#[derive(Clone, Debug)]
pub enum Refused {
    /// The view or time series itself.
    Whole,
    Options(Vec<String>),
    Index(String),
}

/// What the target makes of a definition.
#[derive(Clone, Debug, Default)]
pub struct Tried {
    /// Each refused part, with the server's message.
    pub refused: Vec<(Refused, String)>,
    /// Whether the target lacks the version of a collation, and uses its own.
    pub has_other_collation: bool,
}

/// A place for scratch collections. Call [`remove`](Self::remove) at the end.
///
/// Their names have the purpose `Internal`, so no backup holds them.
pub struct Trials<'a> {
    target: &'a Target,
    database: String,
    is_own_database: bool,
    prefix: String,
    made: AtomicUsize,
    has_views: AtomicBool,
}

/// Adds a lost majority as the cause of `error`, if that only says that the server did not answer in time.
pub async fn explain_missing_majority(connection: &Connection, error: Error) -> Error {
    let is_blamed = error.hint() == Some(MAJORITY_HINT);
    if is_blamed || error.kind() != ErrorKind::Unavailable || connection.layout() != Layout::ReplicaSet {
        return error;
    }
    let Ok(hello) = connection.command("admin", rawdoc! { "hello": 1 }).await else { return error };
    let point = |path| raw::path(hello.as_bytes(), path).ok()??.as_point();
    if point("lastWrite.majorityOpTime.ts") < point("lastWrite.opTime.ts") {
        return error
            .context(format!("no majority of {} holds the latest writes", connection.label()))
            .with_hint(MAJORITY_HINT);
    }
    error
}

impl<'a> Trials<'a> {
    /// Uses a scratch database if the user can create and drop one, and otherwise one of `databases`. `None`
    /// if the user may not create and drop collections in any.
    pub fn new(target: &'a Target, rights: &Rights, databases: &[&str]) -> Option<Self> {
        let id = ObjectId::new();
        let (own, prefix) =
            (format!("tidemark_trial_{id}"), format!("{}trial.{id}.", Namespace::CONTROL_PREFIX));
        let may = |action, database: &str| rights.allow(action, &Namespace::new(database, &*prefix));
        let is_sharded = target.connection.layout() == Layout::Sharded;
        // Without shards, dropping a database's last collection removes the database.
        let own_database = Some(&*own).filter(|own| !is_sharded || may("dropDatabase", own));
        let database = own_database.into_iter().chain(databases.iter().copied()).find(|database| {
            ["createCollection", "createIndex", "dropCollection"].iter().all(|action| may(action, database))
                && !(is_sharded && *database == "admin")
        })?;
        let (is_own_database, database) = (database == own, database.to_owned());
        Some(Self { target, database, is_own_database, prefix, made: 0.into(), has_views: false.into() })
    }

    fn next_name(&self) -> Namespace {
        Namespace::new(
            &*self.database,
            format!("{}{}", self.prefix, self.made.fetch_add(1, Ordering::Relaxed)),
        )
    }

    /// Refuses a target where no majority acknowledges a write. Through mongos, a drop asks every shard.
    pub async fn require_majority(&self) -> Result<()> {
        let connection = &self.target.connection;
        if connection.layout() == Layout::Standalone {
            return Ok(());
        }
        let name = self.next_name();
        let limit = (connection.reply_limit() / 2).min(connection.backoff().limit());
        let no_majority = || {
            Error::refused(format!("no majority of {} acknowledged a write in {limit:?}", connection.label()))
                .with_hint(MAJORITY_HINT)
        };
        let concern = rawdoc! { "w": "majority", "wtimeout": limit.as_millis() as i64 };
        let probe = || async {
            self.run(rawdoc! { "create": name.collection() }).await?;
            let command = rawdoc! { "drop": name.collection(), "writeConcern": concern.clone() };
            // mongos waits for its shards whatever the command's own limit says.
            match tokio::time::timeout(limit * 2, connection.command(&self.database, command)).await {
                Ok(Err(error)) if error.server_code() != Some(WRITE_CONCERN_TIMEOUT) => {
                    Err(mark_passing(error))
                }
                Ok(Ok(_)) => Ok(()),
                _ => Err(no_majority()),
            }
        };
        connection.backoff().retry(probe).await
    }

    /// Finds every option and index of `definition` that the target refuses.
    pub async fn of(&self, definition: &Definition) -> Result<Tried> {
        let mut tried = Tried::default();
        if self.attempt(definition, &mut tried).await?.is_none() {
            return Ok(tried);
        }
        let mut names = definition.option_names();
        names.retain(|name| !ESSENTIAL_OPTIONS.contains(&&**name));
        let with_only = |left_out: &[String], indexes: &[Index]| {
            let mut part = definition.clone();
            part.indexes = indexes.to_vec();
            part.remove_options(left_out).map(|()| part)
        };
        if let Some(words) = self.attempt(&with_only(&names, &[])?, &mut tried).await? {
            tried.refused.push((Refused::Whole, words));
            return Ok(tried);
        }
        // Each part is added to those that have passed.
        let mut refused_options = Vec::new();
        while let Some(name) = names.first().cloned() {
            let group =
                OPTION_GROUPS.iter().find(|group| group.contains(&&*name)).copied().unwrap_or_default();
            let added: Vec<String> =
                names.extract_if(.., |other| *other == name || group.contains(&&**other)).collect();
            let part = with_only(&[&names[..], &refused_options].concat(), &[])?;
            if let Some(words) = self.attempt(&part, &mut tried).await? {
                refused_options.extend(added.clone());
                tried.refused.push((Refused::Options(added), words));
            }
        }
        // With its indexes, which decide whether the one that the server adds to a time series stays.
        let part = with_only(&refused_options, &definition.indexes)?;
        let name = self.next_name();
        let indexes = async {
            let part = part.renamed(&name);
            self.create(&part, &mut tried).await?;
            for index in &definition.indexes {
                if let Some(words) = refusal(self.build(&part, &[index], &mut tried).await)? {
                    tried.refused.push((Refused::Index(index.name.clone()), words));
                }
            }
            Ok::<_, Error>(())
        };
        indexes.await.and(self.drop_collection(name.collection()).await)?;
        Ok(tried)
    }

    /// Whether the validator of `definition` accepts all of `batches`. They are inserted into a small capped
    /// collection, so they take almost no disk space.
    pub async fn validates(
        &self,
        definition: &Definition,
        mut batches: BoxStream<'_, Result<Batch>>,
    ) -> Result<bool> {
        let name = self.next_name();
        let (mut checked, mut others) = (definition.renamed(&name), definition.option_names());
        others.retain(|option| !option.starts_with("validat") && option != "collation");
        checked.remove_options(&others)?;
        checked.set_number(cstr!("capped"), 1)?;
        checked.set_number(cstr!("size"), 8 * SAMPLE_BYTES as u64)?;
        let passes = async |insert: InsertBuilder| {
            let refused = self.target.insert(&name, &insert.finish()?).await?.refused;
            Ok::<_, Error>(!refused.iter().any(|(_, words)| words.ends_with(VALIDATION_FAILURE)))
        };
        let work = async {
            self.create(&checked, &mut Tried::default()).await?;
            let begin = || self.target.begin_insert(&name, false, 0);
            let mut insert = begin();
            while let Some(batch) = batches.try_next().await? {
                for document in batch.documents() {
                    let is_full =
                        insert.len() == SAMPLE_DOCUMENTS_MAX || insert.bytes_with(document) > SAMPLE_BYTES;
                    if is_full
                        && !insert.is_empty()
                        && !passes(std::mem::replace(&mut insert, begin())).await?
                    {
                        return Ok(false);
                    }
                    insert.push(document);
                }
            }
            Ok(insert.is_empty() || passes(insert).await?)
        };
        let outcome = work.await;
        self.drop_collection(name.collection()).await.and(outcome)
    }

    /// Returns the server's message if it refuses any of `definition`.
    async fn attempt(&self, definition: &Definition, tried: &mut Tried) -> Result<Option<String>> {
        let name = self.next_name();
        let definition = definition.renamed(&name);
        let work = async {
            self.create(&definition, tried).await?;
            self.build(&definition, &definition.indexes.iter().collect::<Vec<_>>(), tried).await
        };
        let outcome = refusal(work.await);
        self.drop_collection(name.collection()).await.and(outcome)
    }

    async fn create(&self, definition: &Definition, tried: &mut Tried) -> Result<()> {
        let is_listed_as_view = ESSENTIAL_OPTIONS.iter().any(|name| definition.option(name).is_some());
        self.has_views.fetch_or(is_listed_as_view, Ordering::Relaxed);
        self.define(definition.create_command()?, tried).await?;
        self.target.remove_automatic_index(definition).await.map(drop)
    }

    async fn build(&self, definition: &Definition, indexes: &[&Index], tried: &mut Tried) -> Result<()> {
        for (command, _) in self.target.index_commands(&definition.namespace, indexes) {
            self.define(command, tried).await?;
        }
        Ok(())
    }

    async fn define(&self, command: RawDocumentBuf, tried: &mut Tried) -> Result<()> {
        match self.run(command.clone()).await {
            Err(error) if error.server_code() == Some(collation::INCOMPATIBLE_VERSION) => {
                tried.has_other_collation = true;
                self.run(collation::without_versions(command.as_bytes())?).await
            }
            outcome => outcome,
        }
    }

    async fn drop_collection(&self, name: &str) -> Result<()> {
        let dropped = self.run(rawdoc! { "drop": name }).await;
        dropped.map_err(|error| {
            error.context(format!("cannot drop the scratch collection {}.{name}", self.database))
        })
    }

    /// Removes what the scratch collections have left of their database.
    pub async fn remove(self) {
        let has_views = self.has_views.load(Ordering::Relaxed);
        if !self.is_own_database {
            if has_views && let Err(error) = self.drop_unused_views_collection().await {
                tracing::debug!(%error, "the empty system.views stays");
            }
            return;
        }
        let is_sharded = self.target.connection.layout() == Layout::Sharded;
        let stays = is_sharded || (has_views && self.drop_collection("system.views").await.is_err());
        if stays && let Err(error) = self.run(rawdoc! { "dropDatabase": 1 }).await {
            tracing::warn!("the empty scratch database {} stays: {error}", self.database);
        }
    }

    /// A database's first view makes `system.views`, which alone keeps an empty database listed.
    async fn drop_unused_views_collection(&self) -> Result<()> {
        let listed = self.target.collections(&self.database, rawdoc! {}).await?;
        match &listed[..] {
            [only] if only.namespace.collection() == "system.views" => {
                self.drop_collection("system.views").await
            }
            _ => Ok(()),
        }
    }

    /// Waits for no other member, since nothing here needs to last.
    async fn run(&self, mut command: RawDocumentBuf) -> Result<()> {
        command.append(cstr!("writeConcern"), rawdoc! { "w": 1 });
        let connection = &self.target.connection;
        let send =
            || async { connection.command(&self.database, command.clone()).await.map_err(mark_passing) };
        match connection.backoff().retry(send).await {
            Err(error)
                if !matches!(
                    error.server_code(),
                    Some(code::NAMESPACE_EXISTS | code::NAMESPACE_NOT_FOUND)
                ) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

fn refusal(outcome: Result<()>) -> Result<Option<String>> {
    match outcome {
        Ok(()) => Ok(None),
        Err(error) if is_about_content(&error) || error.kind() == ErrorKind::Denied => {
            Ok(Some(error.to_string()))
        }
        Err(error) => Err(error),
    }
}
