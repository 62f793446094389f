//! Compares the documents of one collection at two ends.

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tidemark_model::sort::{Cursor, Sorter};
use tidemark_model::{Batch, Budget, Context, Error, Result, Sharding, raw};

use super::batch::{ChangeBatch, DocumentChange};
use crate::state::State;
use crate::state::entries::{self, blocking};
use crate::state::walk::{self, Walk};

type Changes = BoxStream<'static, Result<ChangeBatch>>;

/// Every document as a delete if `is_before`, else as an insert.
pub fn of_one_end(batches: BoxStream<'static, Result<Batch>>, is_before: bool, budget: Budget) -> Changes {
    let convert = move |batch: Batch| {
        let budget = budget.clone();
        async move {
            let reservation = budget.reserve(batch.document_bytes()).await;
            let (mut key, mut out) = (Vec::new(), Vec::new());
            for document in batch.documents() {
                walk::set_key(document, &mut key)?;
                let before = is_before.then_some(document);
                let after = (!is_before).then_some(document);
                DocumentChange { key: &key, before, after }.write(&mut out);
            }
            out.shrink_to_fit();
            Ok::<_, Error>(ChangeBatch::new((out, reservation)))
        }
    };
    batches.and_then(convert).boxed()
}

pub fn of_walk(
    walk: impl Future<Output = Result<Walk>> + Send + 'static,
    pairing: Pairing,
    is_backward: bool,
    budget: Budget,
) -> Changes {
    let step = move |(walk, pairing): &mut (Walk, Pairing), out: &mut Vec<u8>| -> Result<bool> {
        if !walk.advance()? {
            return Ok(false);
        }
        match is_backward {
            false => pairing.write(walk.key(), walk.earlier()?, walk.later()?, out),
            true => pairing.write(walk.key(), walk.later()?, walk.earlier()?, out),
        }
        Ok(true)
    };
    let open = async move { Ok((walk.await?, pairing)) };
    walk::pieces(open, step, budget).map_ok(ChangeBatch::new).boxed()
}

/// Sorts all documents of both ends, where no oplog says which of them may differ.
pub fn of_both_ends(
    ends: [(State, usize); 2],
    pairing: Pairing,
    context: Context,
    budget: Budget,
) -> Changes {
    let output = budget.part(1, 8);
    let sort = async move {
        let sorting = budget.part(3, 8);
        let [(before, old), (after, new)] = ends;
        let scratch = entries::scratch(&before.sets().repository, &context)?;
        let mut sorter = Sorter::new(&scratch, sorting.bytes());
        sorter = walk::sort_by_id(before.read(old, budget.part(1, 2)), sorter, 0, &[0]).await?;
        sorter = walk::sort_by_id(after.read(new, budget.part(1, 2)), sorter, 0, &[1]).await?;
        blocking(move || Ok((sorter.finish()?.read(0)?, pairing, sorting))).await
    };
    walk::pieces(sort, compare_next, output).map_ok(ChangeBatch::new).boxed()
}

fn compare_next((cursor, pairing, _): &mut (Cursor, Pairing, Budget), out: &mut Vec<u8>) -> Result<bool> {
    let Some(key) = cursor.key().map(<[u8]>::to_vec) else { return Ok(false) };
    let mut records = Vec::new();
    while let Some(record) = cursor.value_of(&key)? {
        records.push(record.to_vec());
        cursor.advance()?;
    }
    let of_end =
        |end: u8| -> Vec<&[u8]> { records.iter().filter_map(|record| record.strip_prefix(&[end])).collect() };
    pairing.write(&key, of_end(0), of_end(1), out);
    Ok(true)
}

/// Matches old documents to new ones where several shards hold the same `_id`.
pub struct Pairing {
    shard_key: Vec<String>,
}

impl Pairing {
    pub fn new(sharding: Option<&Sharding>) -> Self {
        let fields =
            sharding.into_iter().flat_map(|sharding| raw::elements(sharding.key.as_bytes()).flatten());
        Self { shard_key: fields.map(|field| String::from_utf8_lossy(field.name).into_owned()).collect() }
    }

    fn has_same_shard_key(&self, old: &[u8], new: &[u8]) -> bool {
        self.shard_key.iter().all(|path| raw::path(old, path).ok() == raw::path(new, path).ok())
    }

    /// Equal documents are no change, and two with the same shard key are an update. If just one is then left
    /// at each end, its shard key was updated.
    fn write<'a>(&self, key: &[u8], mut before: Vec<&'a [u8]>, mut after: Vec<&'a [u8]>, out: &mut Vec<u8>) {
        let mut write = |before: Option<&'a [u8]>, after: Option<&'a [u8]>| {
            DocumentChange { key, before, after }.write(out)
        };
        before.retain(|old| after.iter().position(|new| new == old).map(|at| after.remove(at)).is_none());
        before.retain(|&old| {
            let same = after.iter().position(|new| self.has_same_shard_key(old, new));
            same.map(|at| write(Some(old), Some(after.remove(at)))).is_none()
        });
        if let (&[old], &[new]) = (&before[..], &after[..]) {
            return write(Some(old), Some(new));
        }
        before.into_iter().for_each(|old| write(Some(old), None));
        after.into_iter().for_each(|new| write(None, Some(new)));
    }
}
