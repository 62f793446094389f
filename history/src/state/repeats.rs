//! Finds an `_id` that a backup holds twice, which is the sign of a scan that lost its place.
//!
//! The hashes of all `_id`s are sorted as a verification reads them. A sound copy can repeat one
//! too, if the document was deleted and inserted again meanwhile. So a collection with a repeat is
//! then folded to the backup's point, and counts only if the repeat is still there.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use futures::TryStreamExt;
use futures::future::BoxFuture;
use tidemark_model::json::describe;
use tidemark_model::sort::{Scratch, Sorter};
use tidemark_model::{Batch, CollectionSpec, Context, Error, Layout, Result, Selection, SetRole, raw};
use tidemark_oplog::push_key;
use tidemark_storage::{
    BackupId, Consistency, FrameRef, Inspection, Inspector, Manifest, Origin, Repository,
};
use xxhash_rust::xxh3::xxh3_64;

use super::entries::{self, blocking};
use super::sets::{Place, Sets};

pub struct RepeatedIds<'a> {
    pub repository: &'a Repository,
    pub context: &'a Context,
}

/// A set's position in the manifest, and a collection's in that set.
type Position = (usize, usize);

struct Search {
    repository: Repository,
    manifest: Arc<Manifest>,
    /// With the memory that this search may use.
    context: Context,
    scratch: Scratch,
    collections: Vec<Position>,
    /// Each frame's place in `collections`.
    numbers: HashMap<FrameRef, u32>,
    /// The collections that name a frame twice, which is read only once.
    suspects: BTreeSet<Position>,
    /// Its keys are a collection's number and the hash of an `_id`.
    hashes: Mutex<Option<Sorter>>,
}

impl Inspector for RepeatedIds<'_> {
    fn begin<'a>(
        &'a self,
        id: &'a BackupId,
        memory_bytes: usize,
    ) -> BoxFuture<'a, Result<Option<Arc<dyn Inspection>>>> {
        Box::pin(self.search(id, memory_bytes))
    }
}

impl RepeatedIds<'_> {
    async fn search(&self, id: &BackupId, memory_bytes: usize) -> Result<Option<Arc<dyn Inspection>>> {
        let manifest = self.repository.manifest(id).await?;
        // Across shards, and so in a dump too, two documents can validly have the same `_id`. A copy with no
        // point can scan a document twice, and its duplicates are removed when it is read.
        let is_through_mongos =
            manifest.layout == Layout::Sharded && manifest.sets.iter().any(|set| set.role == SetRole::Whole);
        if is_through_mongos || manifest.origin == Origin::Import || manifest.consistency == Consistency::None
        {
            return Ok(None);
        }
        let mut collections = Vec::new();
        let mut numbers = HashMap::new();
        let mut suspects = BTreeSet::new();
        for (set, copies) in manifest.sets.iter().enumerate() {
            for (position, copy) in
                copies.collections.iter().enumerate().filter(|(_, copy)| has_unique_ids(&copy.spec))
            {
                for frame in &copy.frames {
                    if numbers.insert(frame.clone(), collections.len() as u32).is_some() {
                        suspects.insert((set, position));
                    }
                }
                collections.push((set, position));
            }
        }
        let scratch = entries::scratch(self.repository, self.context)?;
        Ok(Some(Arc::new(Search {
            repository: self.repository.clone(),
            manifest: Arc::new(manifest),
            context: self.context.clone().with_memory(memory_bytes).with_listener(|_| ()),
            hashes: Mutex::new(Some(Sorter::new(&scratch, memory_bytes))),
            scratch,
            collections,
            numbers,
            suspects,
        })))
    }
}

fn has_unique_ids(spec: &CollectionSpec) -> bool {
    spec.is_clustered()
        || spec.indexes.iter().any(|index| index.get_str("name").is_ok_and(|name| name == "_id_"))
}

impl Inspection for Search {
    fn see(&self, frame: &FrameRef, documents: &Batch) -> Result<()> {
        let Some(&number) = self.numbers.get(frame) else { return Ok(()) };
        let mut hashes = Vec::with_capacity(documents.len());
        for_each_id(documents, |key, _| {
            hashes.push(xxh3_64(key));
            Ok(())
        })?;
        let mut sorter = self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(sorter) = sorter.as_mut() else { return Ok(()) };
        let mut key = [0; 12];
        key[..4].copy_from_slice(&number.to_be_bytes());
        hashes.into_iter().try_for_each(|hash| {
            key[4..].copy_from_slice(&hash.to_be_bytes());
            sorter.push(0, &key, &[], &[])
        })
    }

    fn finish(&self) -> BoxFuture<'_, Result<Vec<String>>> {
        Box::pin(self.findings())
    }
}

impl Search {
    async fn findings(&self) -> Result<Vec<String>> {
        let hashes = self.hashes.lock().unwrap_or_else(PoisonError::into_inner).take();
        let hashes = hashes.ok_or_else(|| Error::failed("the search for repeated _ids has ended"))?;
        let numbers = blocking(move || {
            let mut numbers = BTreeSet::new();
            for_each_repeat(hashes, |key, _| {
                numbers.extend(key.first_chunk().copied().map(u32::from_be_bytes))
            })?;
            Ok(numbers)
        });
        let mut suspects = self.suspects.clone();
        suspects.extend(numbers.await?.into_iter().map(|number| self.collections[number as usize]));
        if suspects.is_empty() {
            return Ok(Vec::new());
        }

        let manifest = Arc::clone(&self.manifest);
        let everything = Selection::default();
        let sets = Sets::fold(&self.repository, manifest, None, None, &everything, &self.context).await?;
        let mut findings = Vec::new();
        for place in sets.places() {
            if sets.collection(place).copy.is_some_and(|position| suspects.contains(&(place.set, position))) {
                findings.extend(self.repeats_at_the_point(&sets, place).await?);
            }
        }
        Ok(findings)
    }

    async fn repeats_at_the_point(&self, sets: &Sets, place: Place) -> Result<Option<String>> {
        let budget = self.context.budget();
        let mut batches = sets.read(place, sets.present(place), budget.part(1, 2));
        let sorting = budget.part(1, 4);
        let mut ids = Sorter::new(&self.scratch, sorting.bytes());
        while let Some(batch) = batches.try_next().await? {
            ids = blocking(move || {
                for_each_id(&batch, |key, id| ids.push(0, key, &[id.kind], id.value)).map(|()| ids)
            })
            .await?;
        }
        let (count, example) = blocking(move || {
            let (mut count, mut example) = (0_u64, None);
            for_each_repeat(ids, |_, id| {
                count += 1;
                if let (None, Some((&kind, value))) = (&example, id.split_first()) {
                    example = Some(describe(raw::Element { kind, name: b"", value }));
                }
            })?;
            Ok((count, example))
        })
        .await?;
        let id = &self.manifest.id;
        let name = sets.collection(place).spec.namespace.logical();
        let documents = if count == 1 { "document repeats" } else { "documents repeat" };
        Ok(example.map(|example| {
            format!("in {name} of backup {id}, {count} {documents} an _id, such as {example}; the scan may have lost others")
        }))
    }
}

/// Calls `take` with each `_id` and its key, which is equal exactly when the server treats two
/// `_id`s as equal.
fn for_each_id(documents: &Batch, mut take: impl FnMut(&[u8], raw::Element<'_>) -> Result<()>) -> Result<()> {
    let mut key = Vec::new();
    for document in documents.documents() {
        if let Some(id) = raw::field(document, "_id")? {
            key.clear();
            push_key(id, &mut key)?;
            take(&key, id)?;
        }
    }
    Ok(())
}

/// Calls `take` with the key and the value of each record that has the same key as the one before it.
fn for_each_repeat(records: Sorter, mut take: impl FnMut(&[u8], &[u8])) -> Result<()> {
    // No key is empty.
    let mut cursor = records.finish()?.read(0)?;
    let mut previous = Vec::new();
    while let Some((key, value)) = cursor.record()? {
        if key == previous {
            take(key, value);
        }
        key.clone_into(&mut previous);
        cursor.advance()?;
    }
    Ok(())
}
