//! Works out what each touched document of one collection is to be, and stores that.

use std::collections::HashMap;
use std::sync::Arc;

use bson::RawDocumentBuf;
use futures::TryStreamExt;
use futures::future::try_join_all;
use tidemark_cluster::target::{Destination, Target, has_empty_timestamp};
use tidemark_history::feed::{Outcome, Touched};
use tidemark_history::masking::{CollectionRules, Counts};
use tidemark_model::raw::{self, Element};
use tidemark_model::{Budget, Error, Result, json, key_of};

use super::catalog::Kept;
use super::foreign::Versions;
use super::setting::LazyState;
use crate::apply::Spool;

const READS_AT_ONCE: usize = 4;
/// The first read shows how large the documents are.
const READ_DOCUMENTS_FIRST: usize = 8;
const READ_DOCUMENTS_MAX: usize = 2000;
/// Beyond this, reading the whole collection from the repository costs less than looking each up.
const LOOKUPS_MAX: usize = 16;
const INSERT_BYTES_MAX: usize = 4 << 20;
const INSERT_DOCUMENTS_MAX: usize = 10_000;

/// One collection's part of a round.
pub(super) struct Documents<'a> {
    pub kept: &'a Kept,
    /// Its position in the catalog, and its number in the spool.
    pub position: usize,
    pub destination: Destination,
    rules: Option<Arc<CollectionRules>>,
    /// Whether an earlier attempt may have stored some of the documents, or deleted them to insert them.
    is_repeated: bool,
    pub versions: Versions,
    pub counts: Counts,
    /// For a capped collection: the documents to insert last, each with its place in their order.
    appended: Vec<(usize, Vec<u8>)>,
    /// Whether updates or masks can make the documents larger than those that the source's cap admitted.
    may_outgrow_cap: bool,
    /// Whether a document that the target holds is to be deleted.
    pub has_deletes: bool,
    /// Whether a document to store has a top-level `Timestamp(0, 0)`.
    pub has_empty_timestamps: bool,
    /// The documents that must be read from the repository, by their keys in the source.
    unknown: HashMap<Vec<u8>, Unknown<'a>>,
    /// Problems that stop the standby permanently.
    pub problems: Vec<String>,
}

struct Unknown<'a> {
    id: Element<'a>,
    target_key: Vec<u8>,
    old: Option<RawDocumentBuf>,
}

impl<'a> Documents<'a> {
    pub fn new(
        kept: &'a Kept,
        position: usize,
        destination: Destination,
        rules: Option<Arc<CollectionRules>>,
        is_repeated: bool,
    ) -> Self {
        Self {
            kept,
            position,
            destination,
            may_outgrow_cap: rules.as_ref().is_some_and(|rules| rules.has_masks()),
            rules,
            is_repeated,
            versions: Versions::default(),
            counts: Counts::default(),
            appended: Vec::new(),
            has_deletes: false,
            has_empty_timestamps: false,
            unknown: HashMap::new(),
            problems: Vec::new(),
        }
    }

    /// Reads the touched documents from the target, and spools each change.
    pub async fn work_out(
        &mut self,
        target: &Target,
        mut touched: &'a [Touched<'a>],
        spool: &mut Spool,
        budget: &Budget,
    ) -> Result<()> {
        let (mut per_read, mut largest) = (READ_DOCUMENTS_FIRST, 1);
        self.may_outgrow_cap |= touched.iter().any(Touched::is_updated);
        while !touched.is_empty() {
            let next;
            (next, touched) = touched.split_at(touched.len().min(per_read * READS_AT_ONCE));
            let holders = next.iter().map(|one| self.masked_id(one.id)).collect::<Result<Vec<_>>>()?;
            let mut ids = Vec::with_capacity(next.len());
            for (one, holder) in next.iter().zip(&holders) {
                ids.push(holder.as_deref().map_or(Ok(one.id), raw::id)?);
            }
            let may_be_held = |one: &Touched<'_>| self.is_repeated || !one.is_new();
            let asked: Vec<_> =
                next.iter().zip(&ids).filter(|(one, _)| may_be_held(one)).map(|(_, id)| *id).collect();
            let name = &self.kept.target.namespace;
            let reads: Vec<_> =
                asked.chunks(per_read).map(|ids| target.find_by_id(name, ids, true)).collect();
            let mut held = HashMap::new();
            for document in try_join_all(reads).await?.into_iter().flatten() {
                largest = largest.max(document.as_bytes().len());
                let id = raw::id(document.as_bytes())?;
                // Under a collation, two reads can find one document.
                if held.insert(key_of(id)?, document.clone()).is_some_and(|other| other != document) {
                    self.note_repeat(id);
                }
            }
            for (one, id) in next.iter().zip(ids) {
                if one.is_on_two_shards() {
                    self.note_repeat(id);
                }
                let key = key_of(id)?;
                let old = held.remove(&key);
                self.decide(one, id, key, old, spool)
                    .map_err(|error| error.context(self.kept.source.namespace.logical()))?;
            }
            per_read =
                (budget.bytes() / READS_AT_ONCE / largest).clamp(1, READ_DOCUMENTS_MAX.min(per_read * 16));
        }
        Ok(())
    }

    fn note_repeat(&mut self, id: Element<'_>) {
        let name = self.kept.source.namespace.logical();
        self.problems.push(format!(
            "{name} has the _id {} on two shards, and a standby tells documents apart by _id",
            json::describe(id)
        ));
    }

    /// A document with just the `_id` that the target has, if that may differ.
    fn masked_id(&self, id: Element<'_>) -> Result<Option<Vec<u8>>> {
        let Some(rules) = self.rules.as_ref().filter(|rules| rules.has_masks()) else { return Ok(None) };
        Ok(Some(rules.mask(raw::document_of([Ok(id)])?.as_bytes())?.0))
    }

    fn decide(
        &mut self,
        one: &Touched<'a>,
        id: Element<'_>,
        key: Vec<u8>,
        old: Option<RawDocumentBuf>,
        spool: &mut Spool,
    ) -> Result<()> {
        let updates = match one.outcome()? {
            Outcome::Known(real) => {
                let new = self.copy_of(real)?;
                let place = one.last_insert().filter(|_| self.kept.source.is_capped());
                return self.store(key, old, new, place, spool);
            }
            Outcome::Updated(updates) => updates,
        };
        let has_filters = self.rules.as_ref().is_some_and(|rules| rules.has_filters());
        let new = match (self.for_the_copy(&updates)?, &old) {
            (Some(updates), Some(old)) => {
                Some(Touched::updated(old.as_bytes(), updates.iter().map(Vec::as_slice))?)
            }
            // The target evicts old documents from a capped collection by itself.
            (Some(_), None) if self.kept.source.is_capped() && !self.is_repeated => None,
            (Some(_), None) if has_filters && !self.is_repeated => None,
            (Some(_), None) if !self.is_repeated => {
                let name = self.kept.target.namespace.logical();
                self.problems
                    .push(format!("the _id {} is missing from {name} on the target", json::describe(id)));
                None
            }
            _ => {
                self.unknown.insert(one.key.clone(), Unknown { id: one.id, target_key: key, old });
                return Ok(());
            }
        };
        self.store(key, old, new, None, spool)
    }

    /// The equivalent updates for the target's masked version. `None` if they need the unmasked document.
    fn for_the_copy(&self, updates: &[&[u8]]) -> Result<Option<Vec<Vec<u8>>>> {
        let translate = |update: &&[u8]| match &self.rules {
            Some(rules) if rules.may_change_choice(update)? => Ok(None),
            Some(rules) if rules.has_masks() => {
                Ok(rules.mask_update(update)?.map(RawDocumentBuf::into_bytes))
            }
            _ => Ok(Some(update.to_vec())),
        };
        updates.iter().map(translate).collect()
    }

    /// A source document after the filters and masks.
    fn copy_of(&mut self, real: Option<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        let (Some(rules), Some(document)) = (&self.rules, &real) else { return Ok(real) };
        if !rules.keeps(document)? {
            self.counts.filtered_out += 1;
            return Ok(None);
        }
        let (masked, has_matched) = rules.mask(document)?;
        self.counts.masked += u64::from(has_matched);
        Ok(Some(masked))
    }

    /// With a `place`, the document goes to the end of its collection.
    fn store(
        &mut self,
        key: Vec<u8>,
        old: Option<RawDocumentBuf>,
        new: Option<Vec<u8>>,
        place: Option<usize>,
        spool: &mut Spool,
    ) -> Result<()> {
        self.versions.add(key, new.as_deref());
        self.has_empty_timestamps |= new.as_deref().is_some_and(has_empty_timestamp);
        let old = old.as_ref().map(|old| old.as_bytes());
        let new = match (place, new) {
            (Some(place), Some(new)) => {
                self.appended.push((place, new));
                None
            }
            (_, new) => new,
        };
        self.has_deletes |= old.is_some() && new.is_none();
        match (old, new.as_deref()) {
            (old, new) if old == new => Ok(()),
            // The target's oplog would show a diff, which cannot be told from another client's write.
            (Some(_), Some(new)) if Destination::replaces_by_pipeline(new) => {
                spool.push(self.position, &self.destination, old, None)?;
                spool.push(self.position, &self.destination, None, Some(new))
            }
            (old, new) => spool.push(self.position, &self.destination, old, new),
        }
    }

    /// Whether some documents need the repository.
    pub fn has_unknown(&self) -> bool {
        !self.unknown.is_empty()
    }

    pub async fn look_up_unknown(
        &mut self,
        source: &mut LazyState<'_>,
        spool: &mut Spool,
        budget: &Budget,
    ) -> Result<()> {
        let state = source.get().await?;
        let name = &self.kept.source.namespace;
        let index = state.collections().iter().position(|collection| collection.spec.namespace == *name);
        let index = index
            .ok_or_else(|| Error::damaged(format!("the oplog writes to {name}, which the backup lacks")))?;
        let mut unknown = std::mem::take(&mut self.unknown);
        if unknown.len() > LOOKUPS_MAX {
            let mut batches = state.read(index, budget.clone());
            while let Some(batch) = batches.try_next().await? {
                for document in batch.documents() {
                    if let Some(one) = unknown.remove(&key_of(raw::id(document)?)?) {
                        let new = self.copy_of(Some(document.to_vec()))?;
                        self.store(one.target_key, one.old, new, None, spool)?;
                    }
                }
            }
        }
        for one in unknown.into_values() {
            let real = state.lookup(index, one.id, budget.clone()).await?.pop();
            let real = real.ok_or_else(|| {
                Error::damaged(format!("the oplog updates a document of {name} that the backup lacks"))
            })?;
            let new = self.copy_of(Some(real.into_bytes()))?;
            self.store(one.target_key, one.old, new, None, spool)?;
        }
        Ok(())
    }

    /// Inserts the new documents of a capped collection, and returns how many. `None` if that may have
    /// evicted documents that the source still has, so that the collection must be loaded again.
    pub async fn append(&mut self, target: &Target) -> Result<Option<u64>> {
        let count = self.appended.len() as u64;
        if count == 0 || !self.may_outgrow_cap {
            return self.insert_in_order(target).await.map(|()| Some(count));
        }
        // What an earlier attempt evicted is unknown.
        if self.is_repeated {
            return Ok(None);
        }
        let before = target.estimate(&self.destination.namespace).await?;
        self.insert_in_order(target).await?;
        let after = target.estimate(&self.destination.namespace).await?;
        Ok(before.filter(|before| after == Some(before + count)).map(|_| count))
    }

    async fn insert_in_order(&mut self, target: &Target) -> Result<()> {
        self.appended.sort_unstable_by_key(|(place, _)| *place);
        let name = &self.destination.namespace;
        let mut rest = &self.appended[..];
        while !rest.is_empty() {
            let mut insert = target.begin_insert(name, self.destination.bypass_validation, 0);
            while let Some(((_, document), later)) = rest.split_first()
                && insert.len() < INSERT_DOCUMENTS_MAX
                && (insert.is_empty() || insert.bytes_with(document) <= INSERT_BYTES_MAX)
            {
                insert.push(document);
                rest = later;
            }
            let inserted = target.insert(name, &insert.finish()?).await?;
            if inserted.was_repeated {
                // Documents that the first attempt inserted and evicted may now be out of order.
                return Err(Error::unavailable(format!("an insert into {name} had to be sent twice")));
            }
            let refusals = inserted.clashes.iter().chain(&inserted.refused).map(|(_, words)| words.as_str());
            let refusals = refusals.chain(inserted.present.iter().map(|_| "it has that _id already"));
            self.problems
                .extend(refusals.map(|words| format!("{name}: the target refused a document: {words}")));
        }
        Ok(())
    }
}
