//! Finds, in the target's own oplog, a write that the standby did not make.
//!
//! A round stores only whole documents, so each entry must carry exactly a document that it meant to store.

use std::collections::{HashMap, HashSet};

use bson::{RawArrayBuf, RawDocumentBuf, Timestamp, rawdoc};
use tidemark_cluster::{Connection, Source};
use tidemark_model::raw::Element;
use tidemark_model::{Error, ErrorKind, Layout, Namespace, OpTime, Point, Purpose, Result, key_of};
use tidemark_oplog::{Action, Command, Entry, Operation};
use xxhash_rust::xxh3::xxh3_64;

/// The primary of each replica set of the target, by name. A standalone has no oplog.
pub(super) struct Oplogs(Vec<(String, Connection)>);

/// What the standby has done since the last check. Names are as users know them.
#[derive(Default)]
pub(super) struct Expected {
    /// The collections that are the standby's; `None` for all.
    pub own: Option<HashSet<Namespace>>,
    pub redefined: HashSet<Namespace>,
    pub reloaded: HashSet<Namespace>,
    /// Capped collections, which delete their oldest documents by themselves.
    pub capped: HashSet<Namespace>,
    pub documents: HashMap<Namespace, Versions>,
}

/// By the key of its `_id`, what each document is to be.
#[derive(Default)]
pub(super) struct Versions(HashMap<Vec<u8>, Version>);

struct Version {
    /// `None` if it is to be absent.
    hash: Option<u64>,
    /// The last write that was seen, and whether that was a delete.
    last: (Point, bool),
}

impl Versions {
    pub fn add(&mut self, key: Vec<u8>, document: Option<&[u8]>) {
        self.0.insert(key, Version { hash: document.map(xxh3_64), last: (Point::MIN, false) });
    }
}

impl Oplogs {
    pub async fn of(target: &Source) -> Result<Self> {
        if target.connection().layout() == Layout::Standalone {
            return Ok(Self(Vec::new()));
        }
        let open = async {
            let sets = target.connection().backoff().retry(|| target.sets()).await?;
            let primaries = sets.into_iter().map(|set| (set.name, set.members.connection().on_primary()));
            let oplogs = Self(primaries.collect());
            oplogs.ends().await.map(|_| oplogs)
        };
        open.await.map_err(|error| match error.kind() {
            ErrorKind::Denied => error
                .context("a standby reads the target's oplog, to notice other writers")
                .with_hint("grant the role backup too; on shards, give a --shard-user that has it"),
            _ => error,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The newest entry of each oplog.
    pub async fn ends(&self) -> Result<Vec<(String, Point)>> {
        let mut ends = Vec::new();
        for (set, connection) in &self.0 {
            ends.push((set.clone(), end_of(connection, -1).await?));
        }
        Ok(ends)
    }

    /// Refuses if an entry after `checked` is not `expected`. Returns how far each oplog is now checked.
    pub async fn check(
        &self,
        checked: &[(String, Point)],
        expected: &mut Expected,
        hint: &str,
    ) -> Result<Vec<(String, Point)>> {
        let refusal = |words: String| {
            Error::refused(words).with_hint(format!("keep other clients from writing to a standby; {hint}"))
        };
        let foreign = |name: &Namespace, at: Point| {
            refusal(format!("{name} was written on the target at {}, and not by the standby", at.utc()))
        };
        let ends = self.ends().await?;
        for ((set, connection), (_, end)) in self.0.iter().zip(&ends) {
            // A shard that was added since has only what migrations gave it.
            let from = checked.iter().find(|(own, _)| own == set).map_or(*end, |(_, from)| *from);
            if from >= *end {
                continue;
            }
            let mut cursor = connection.cursor("local", expected.query(from, *end), 0).await?;
            while let Some(batch) = cursor.next().await? {
                for bytes in batch.documents() {
                    let Entry { time, operation, .. } = Entry::parse(bytes)?;
                    if matches!(operation.action, Action::Unknown(_)) {
                        continue;
                    }
                    operation.for_each(
                        &mut |write| match expected.changed_by_others(write, time.point)? {
                            Some(name) => Err(foreign(&name, time.point)),
                            None => Ok(()),
                        },
                    )?;
                }
            }
            // Loading a large collection can fill the whole oplog.
            if expected.reloaded.is_empty() && end_of(connection, 1).await? > from {
                return Err(refusal(format!(
                    "the target's oplog no longer reaches back to {}, so other clients may have written to it",
                    from.utc()
                )));
            }
        }
        for (name, versions) in expected.documents.iter().filter(|(name, _)| !expected.capped.contains(name))
        {
            if let Some(lost) = versions.0.values().find(|version| version.hash.is_some() && version.last.1) {
                return Err(foreign(name, lost.last.0));
            }
        }
        Ok(ends)
    }
}

/// The oldest entry for the direction 1, and the newest for -1.
async fn end_of(connection: &Connection, direction: i32) -> Result<Point> {
    let find = rawdoc! { "find": "oplog.rs", "sort": { "$natural": direction }, "limit": 1, "projection": { "ts": 1, "t": 1 } };
    let entries = connection.backoff().retry(|| connection.query("local", find.clone())).await?;
    entries.first().map_or(Ok(Point::MIN), |entry| Ok(OpTime::of(entry.as_bytes())?.point))
}

impl Expected {
    fn query(&self, after: Point, through: Point) -> RawDocumentBuf {
        let reloaded = self.reloaded.iter().flat_map(|name| [name.to_string(), name.buckets().to_string()]);
        let reloaded: RawArrayBuf = reloaded.collect();
        rawdoc! {
            "find": "oplog.rs",
            "filter": {
                "ts": { "$gt": Timestamp::from(after), "$lte": Timestamp::from(through) },
                "ns": { "$nin": reloaded.clone() },
                "o.applyOps.ns": { "$nin": reloaded },
            },
        }
    }

    fn is_watched(&self, name: &Namespace) -> bool {
        name.purpose() == Purpose::Data
            && self.own.as_ref().is_none_or(|own| own.contains(name))
            && !self.reloaded.contains(name)
    }

    /// The collection that `write` changed, unless the standby or the server itself did that.
    fn changed_by_others(&mut self, write: &Operation<'_>, at: Point) -> Result<Option<Namespace>> {
        let name = write.namespace().logical();
        let defined = match (write.action, Purpose::of(write.database, write.collection)) {
            _ if write.is_migration => Vec::new(),
            // Each of its collections is dropped first.
            (Action::Command(Command::DropDatabase), _) => Vec::new(),
            // An insert of buckets can make the server set a flag on their time series with `collMod`.
            (Action::Command(Command::Modify), _)
                if write.namespace().is_buckets() && self.documents.contains_key(&name) =>
            {
                Vec::new()
            }
            (Action::Command(Command::Rename(database, collection)), _) => {
                vec![name, Namespace::new(database, collection)]
            }
            (Action::Command(_), _) => vec![name],
            (_, Purpose::Views) => write.document_id()?.as_str().map(Namespace::parse).into_iter().collect(),
            _ if !self.is_watched(&name) => Vec::new(),
            (Action::Delete, _) if self.capped.contains(&name) => Vec::new(),
            _ => return Ok((!self.is_own_write(&name, write, write.document_id()?, at)?).then_some(name)),
        };
        Ok(defined.into_iter().find(|name| self.is_watched(name) && !self.redefined.contains(name)))
    }

    fn is_own_write(
        &mut self,
        name: &Namespace,
        write: &Operation<'_>,
        id: Element<'_>,
        at: Point,
    ) -> Result<bool> {
        let key = key_of(id)?;
        let Some(version) = self.documents.get_mut(name).and_then(|versions| versions.0.get_mut(&key)) else {
            return Ok(false);
        };
        let is_delete = write.action == Action::Delete;
        // A transaction that moves a document deletes it at one time on one shard, and inserts it on another.
        if at > version.last.0 || (at == version.last.0 && !is_delete) {
            version.last = (at, is_delete);
        }
        Ok(is_delete || version.hash == Some(xxh3_64(write.object)))
    }
}
