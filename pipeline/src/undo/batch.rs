//! Takes back one batch of changes: read the live documents, merge, write on condition, and repeat for
//! those that changed meanwhile.

use std::collections::HashMap;
use std::sync::Arc;

use bson::RawDocumentBuf;
use tidemark_cluster::code;
use tidemark_cluster::target::{Destination, Exchanged, Inserted, Target, Written};
use tidemark_model::raw::{self, Element};
use tidemark_model::{Batch, Error, Result, key_of};
use xxhash_rust::xxh3::xxh3_64;

use super::buckets;
use super::conflicts::ConflictsFile;
use super::merge::{Merged, Scope, Versions, Write, merge};
use crate::apply::{Counts, Kind, Writer, describe_id, id_is_taken, is_taken_id, pairs, refusal_words};
use crate::in_place::Expiries;

pub(super) const EXAMPLES_MAX: usize = 10;
/// A pipeline cannot produce a document with a duplicate field name, though an insert can store one.
const REPEATED_FIELD: i32 = 7_693_400;
const ATTEMPTS_MAX: usize = 16;
/// A transaction ends at the first document that is refused, and is then tried without it.
const TRANSACTIONS_MAX: usize = 16;

/// How a batch is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    /// Nothing is written.
    Survey,
    /// What a unique index refuses is handed back.
    Write,
    /// As `Write`, with the updates in one transaction, so that they can swap unique values.
    Together,
    /// What a unique index refuses is a conflict.
    Last,
}

/// What the batches of one collection share.
pub(super) struct Merger {
    pub writer: Writer,
    pub destination: Destination,
    pub scope: Scope,
    pub overwrites: bool,
    /// False for capped collections and time series.
    pub has_transactions: bool,
    pub expiries: Arc<Expiries>,
    pub file: Option<Arc<ConflictsFile>>,
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub reverted: Counts,
    pub overwritten: u64,
    pub already_reverted: u64,
    pub conflicts: u64,
    pub examples: Vec<String>,
}

/// A change that a unique index refused: its document after the change, and before.
pub(super) type Clash = (Option<Vec<u8>>, Option<Vec<u8>>);

#[derive(Clone, Copy)]
struct Change<'a> {
    before: Option<&'a [u8]>,
    after: Option<&'a [u8]>,
    /// The last write that was sent for it, and whether that loses a later write.
    sent: Option<(Kind, bool)>,
    /// The hash of the live document that the write was made for.
    seen: Option<u64>,
}

struct Planned<'a, 'live> {
    change: Change<'a>,
    versions: Versions<'live>,
    write: Write<'live>,
    loses_a_write: bool,
}

#[derive(Clone)]
enum Outcome {
    Done,
    /// Its condition may have failed.
    Unknown,
    Clash(String),
    Refused(String),
}

impl Merger {
    pub async fn take_back(self: Arc<Self>, batch: Batch, pass: Pass) -> Result<(Tally, Vec<Clash>)> {
        let mut pending: Vec<Change<'_>> =
            pairs(&batch).map(|(after, before)| Change { before, after, sent: None, seen: None }).collect();
        let count = pending.len() as u64;
        let mut tally = Tally::default();
        let mut clashes = Vec::new();
        for attempt in 0..=ATTEMPTS_MAX {
            if pending.is_empty() {
                break;
            }
            let ids: Vec<_> = pending.iter().map(|change| change.id()).collect::<Result<_>>()?;
            let found = self.writer.target.find_by_id(&self.destination.namespace, &ids, true).await?;
            let planned = self.merge_all(std::mem::take(&mut pending), &found, &mut tally)?;
            let outcomes = match pass {
                Pass::Survey => self.pretend(&planned)?,
                _ if attempt == ATTEMPTS_MAX => {
                    vec![Outcome::Refused("it changed again before each attempt".into()); planned.len()]
                }
                _ => self.send(&planned, pass).await?,
            };
            for (Planned { change, versions, write, loses_a_write }, outcome) in
                planned.into_iter().zip(outcomes)
            {
                match outcome {
                    Outcome::Done => tally.note_reverted(kind_of(&write), loses_a_write),
                    // Two inserts hit a duplicate `_id`, yet no read found a document with it.
                    Outcome::Unknown
                        if versions.live.is_none() && matches!(change.sent, Some((Kind::Insert, _))) =>
                    {
                        self.note_conflict(versions, id_is_taken(&self.destination), &mut tally)?;
                    }
                    Outcome::Unknown => {
                        let sent = Some((kind_of(&write), loses_a_write));
                        pending.push(Change { sent, seen: versions.live.map(xxh3_64), ..change });
                    }
                    Outcome::Clash(_) if pass != Pass::Last => {
                        clashes.push((change.after.map(<[u8]>::to_vec), change.before.map(<[u8]>::to_vec)));
                    }
                    Outcome::Clash(words) | Outcome::Refused(words) => {
                        self.note_conflict(versions, &words, &mut tally)?
                    }
                }
            }
        }
        self.writer.context.progress(count, batch.document_bytes() as u64);
        Ok((tally, clashes))
    }

    /// Counts the changes that need no write or must not have one, and returns the others.
    fn merge_all<'a: 'live, 'live>(
        &self,
        changes: Vec<Change<'a>>,
        found: &'live [RawDocumentBuf],
        tally: &mut Tally,
    ) -> Result<Vec<Planned<'a, 'live>>> {
        let mut by_key = HashMap::<Vec<u8>, Vec<&[u8]>>::new();
        for document in found.iter().map(|document| document.as_bytes()) {
            by_key.entry(key_of(raw::id(document)?)?).or_default().push(document);
        }
        let mut planned = Vec::new();
        for change in changes {
            let candidates = by_key.get(&key_of(change.id()?)?).map_or(&[][..], Vec::as_slice);
            let (live, is_certain) = self.choose(change, candidates)?;
            let versions = Versions { before: change.before, after: change.after, live };
            if !is_certain {
                self.note_conflict(versions, "its _id is on a document with another shard key", tally)?;
                continue;
            }
            let Merged { write, conflict } = merge(versions, &self.scope)?;
            match (write, conflict, change.sent) {
                (None, _, Some((kind, lost_a_write))) => tally.note_reverted(kind, lost_a_write),
                (None, _, None) => tally.already_reverted += 1,
                (Some(_), Some(reason), _) if !self.overwrites => {
                    self.note_conflict(versions, &reason, tally)?
                }
                (Some(write), conflict, _) => {
                    // Before the write, so that no lost value is missing from the file.
                    if let (Some(reason), Some(file)) = (&conflict, &self.file) {
                        file.record(&self.destination.namespace.logical(), reason, true, versions)?;
                    }
                    planned.push(Planned { change, versions, write, loses_a_write: conflict.is_some() });
                }
            }
        }
        Ok(planned)
    }

    /// Several shards can each hold a document with one `_id`. Returns the changed one among `candidates`,
    /// and whether it is known to be that one.
    fn choose<'live>(
        &self,
        change: Change<'_>,
        candidates: &[&'live [u8]],
    ) -> Result<(Option<&'live [u8]>, bool)> {
        for version in [change.after, change.before].into_iter().flatten() {
            for &live in candidates {
                if self.destination.has_same_shard_key(version, live)? {
                    return Ok((Some(live), true));
                }
            }
        }
        let is_update = change.before.is_some() && change.after.is_some();
        Ok((candidates.first().copied(), candidates.is_empty() || (is_update && candidates.len() == 1)))
    }

    fn note_conflict(&self, versions: Versions<'_>, reason: &str, tally: &mut Tally) -> Result<()> {
        let name = self.destination.namespace.logical();
        tally.conflicts += 1;
        if tally.examples.len() < EXAMPLES_MAX {
            let id = versions.before.or(versions.after).map(describe_id).unwrap_or_default();
            tally.examples.push(format!("{name}, _id {id}: {reason}"));
        }
        self.file.as_ref().map_or(Ok(()), |file| file.record(&name, reason, false, versions))
    }

    fn pretend(&self, planned: &[Planned<'_, '_>]) -> Result<Vec<Outcome>> {
        self.expiries.observe_written(planned.iter().filter_map(|planned| match &planned.write {
            Write::Insert(new) | Write::Update(new, _) => Some(&new[..]),
            Write::Delete => None,
        }))?;
        Ok(vec![Outcome::Done; planned.len()])
    }

    async fn send(&self, planned: &[Planned<'_, '_>], pass: Pass) -> Result<Vec<Outcome>> {
        let (target, destination) = (&self.writer.target, &self.destination);
        let mut outcomes = vec![Outcome::Unknown; planned.len()];
        let (mut deletes, mut updates, mut inserts) = (Queue::default(), Queue::default(), Queue::default());
        let mut exchanges: Vec<(usize, Replacement<'_>)> = Vec::new();
        let is_series = destination.namespace.is_buckets();
        for (position, Planned { versions, write, .. }) in planned.iter().enumerate() {
            let live = versions.live.unwrap_or_default();
            match write {
                Write::Delete if is_series => deletes.push(position, buckets::delete_if_unchanged(live)?),
                Write::Update(new, _) if is_series => {
                    updates.push(position, buckets::replace_if_unchanged(live, new)?)
                }
                Write::Delete => deletes.push(position, destination.delete_if_unchanged(live)?),
                Write::Insert(new) => inserts.push(position, &new[..]),
                Write::Update(new, edits) => {
                    let by_edits =
                        edits.as_ref().map(|edits| destination.edit_if_unchanged(live, edits)).transpose()?;
                    let statement =
                        by_edits.flatten().map_or_else(|| destination.replace_if_unchanged(live, new), Ok)?;
                    let is_plain = destination.can_update(live, new)?
                        && Destination::pipeline_can_produce(new)
                        && Target::can_send(&statement);
                    if self.has_transactions && (!is_plain || pass == Pass::Together) {
                        exchanges.push((position, (live, &new[..])));
                    } else {
                        updates.push(position, statement);
                    }
                }
            }
        }
        deletes.record_reply(target.delete(destination, &deletes.items).await?, &mut outcomes);
        let written = target.update(destination, &updates.items).await?;
        let repeats = written.refused.iter().filter(|(_, error)| error.server_code() == Some(REPEATED_FIELD));
        for &position in repeats.filter_map(|(at, _)| updates.positions.get(*at)) {
            if let (Planned { versions, write: Write::Update(new, _), .. }, true) =
                (&planned[position], self.has_transactions)
            {
                exchanges.push((position, (versions.live.unwrap_or_default(), &new[..])));
            }
        }
        updates.record_reply(written, &mut outcomes);
        // A document that keeps changing would fail the transaction for all. It waits for a smaller one.
        let is_busy = |(position, (live, _)): &(usize, Replacement<'_>)| {
            planned[*position].change.seen.is_some_and(|seen| seen != xxh3_64(live))
        };
        if pass == Pass::Together && exchanges.len() > 2 * exchanges.iter().filter(|one| is_busy(one)).count()
        {
            for (position, _) in exchanges.extract_if(.., |one| is_busy(one)) {
                outcomes[position] = Outcome::Clash("it keeps changing".into());
            }
        }
        let at_once = if pass == Pass::Together { exchanges.len().max(1) } else { 1 };
        for group in exchanges.chunks(at_once) {
            self.exchange(group.to_vec(), &mut outcomes).await?;
        }
        let Inserted { present, clashes, refused, .. } =
            self.writer.insert(destination, &inserts.items).await?;
        inserts.set_all(&Outcome::Done, &mut outcomes);
        let present = present.into_iter().map(|at| (at, Outcome::Unknown));
        let clashes = clashes.into_iter().map(|(at, words)| (at, Outcome::Clash(words)));
        let refused = refused.into_iter().map(|(at, words)| (at, Outcome::Refused(words)));
        present
            .chain(clashes)
            .chain(refused)
            .for_each(|(at, outcome)| inserts.set(at, outcome, &mut outcomes));
        Ok(outcomes)
    }

    async fn exchange(
        &self,
        mut group: Vec<(usize, Replacement<'_>)>,
        outcomes: &mut [Outcome],
    ) -> Result<()> {
        let mut rest = Outcome::Unknown;
        for _ in 0..TRANSACTIONS_MAX {
            if group.is_empty() {
                break;
            }
            let replacements: Vec<_> = group.iter().map(|(_, replacement)| *replacement).collect();
            match self.writer.target.exchange(&self.destination, &replacements).await? {
                Exchanged::Refused(at, error) if at < group.len() => {
                    rest = Outcome::Clash(error.to_string());
                    outcomes[group.remove(at).0] = match is_taken_id(&error) {
                        true => Outcome::Refused(refusal_words(&self.destination, &error)),
                        false => outcome_of(&error),
                    };
                }
                ended => {
                    rest = if matches!(ended, Exchanged::Done) { Outcome::Done } else { Outcome::Unknown };
                    break;
                }
            }
        }
        group.into_iter().for_each(|(position, _)| outcomes[position] = rest.clone());
        Ok(())
    }
}

/// A live document, and what it is to become.
type Replacement<'a> = (&'a [u8], &'a [u8]);

/// The writes of one command, and the position of each among all that are planned.
struct Queue<T> {
    items: Vec<T>,
    positions: Vec<usize>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: Vec::new(), positions: Vec::new() }
    }
}

impl<T> Queue<T> {
    fn push(&mut self, position: usize, item: T) {
        self.items.push(item);
        self.positions.push(position);
    }

    fn set(&self, at: usize, outcome: Outcome, outcomes: &mut [Outcome]) {
        if let Some(&position) = self.positions.get(at) {
            outcomes[position] = outcome;
        }
    }

    fn set_all(&self, outcome: &Outcome, outcomes: &mut [Outcome]) {
        self.positions.iter().for_each(|&position| outcomes[position] = outcome.clone());
    }

    /// A reply says how many conditions held, and not which.
    fn record_reply(&self, Written { count, refused }: Written, outcomes: &mut [Outcome]) {
        if count as usize + refused.len() == self.items.len() {
            self.set_all(&Outcome::Done, outcomes);
        }
        refused.into_iter().for_each(|(at, error)| self.set(at, outcome_of(&error), outcomes));
    }
}

impl<'a> Change<'a> {
    fn id(self) -> Result<Element<'a>> {
        raw::id(self.after.or(self.before).unwrap_or_default())
    }
}

impl Tally {
    fn note_reverted(&mut self, kind: Kind, lost_a_write: bool) {
        self.reverted.count(kind);
        self.overwritten += u64::from(lost_a_write);
    }

    pub fn add(&mut self, other: Self) {
        self.reverted += other.reverted;
        self.overwritten += other.overwritten;
        self.already_reverted += other.already_reverted;
        self.conflicts += other.conflicts;
        self.examples.extend(other.examples);
        self.examples.truncate(EXAMPLES_MAX);
    }
}

fn kind_of(write: &Write<'_>) -> Kind {
    match write {
        Write::Delete => Kind::Delete,
        Write::Update(..) => Kind::Update,
        Write::Insert(_) => Kind::Insert,
    }
}

fn outcome_of(error: &Error) -> Outcome {
    match error.server_code() {
        Some(code::DUPLICATE_KEY) => Outcome::Clash(error.to_string()),
        _ => Outcome::Refused(error.to_string()),
    }
}
