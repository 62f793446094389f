//! Reading one replica set's stored oplog.

use std::collections::VecDeque;

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tidemark_model::priority::spawn_bulk;
use tidemark_model::sort::{Cipher, Scratch};
use tidemark_model::{Batch, Budget, Context, EntryDigest, Error, Result};
use tidemark_storage::{FrameRef, Repository, SegmentRef, SetCopy, SpillKey};

/// There is one digest for each second that has an entry.
const DIGESTS_KEPT: usize = 4096;

/// The backup's own oplog of `set`, and then `segments`. Entries can repeat.
pub fn read(
    repository: &Repository,
    set: &SetCopy,
    segments: &[SegmentRef],
    budget: &Budget,
) -> BoxStream<'static, Result<Batch>> {
    let frames = set.oplog.iter().flat_map(|oplog| oplog.frames.clone()).collect();
    let own = repository.read_frames(frames, budget.clone());
    let mut digests = Digests::default();
    let all = own.chain(repository.read_segments(segments.to_vec(), budget.clone()));
    all.map(move |batch| batch.and_then(|batch| digests.check(&batch).map(|()| batch))).boxed()
}

/// The newest digests that were read. Where two stretches overlap, they must agree on them.
#[derive(Default)]
struct Digests(VecDeque<EntryDigest>);

impl Digests {
    fn check(&mut self, batch: &Batch) -> Result<()> {
        for digest in batch.documents().filter_map(EntryDigest::stored_in) {
            match self.0.binary_search_by_key(&digest.point, |known| known.point) {
                Ok(at) if self.0[at] != digest => {
                    return Err(Error::refused(format!("the saved oplog holds two histories at {}", digest.point))
                        .with_hint("two copies of one server wrote to this repository; restore an earlier point, and take a new backup"));
                }
                Err(at) if at == self.0.len() => self.0.push_back(digest),
                _ => {}
            }
            if self.0.len() > DIGESTS_KEPT {
                self.0.pop_front();
            }
        }
        Ok(())
    }
}

/// Hands each batch to `take` on a thread that may block, until it says that it has seen enough.
pub async fn feed<T: Send + 'static>(
    mut batches: BoxStream<'static, Result<Batch>>,
    mut reader: T,
    take: fn(&mut T, &Batch) -> Result<bool>,
    context: &Context,
) -> Result<T> {
    while let Some(batch) = batches.try_next().await? {
        context.progress(0, batch.document_bytes() as u64);
        let is_done;
        (is_done, reader) = blocking(move || Ok((take(&mut reader, &batch)?, reader))).await?;
        if is_done {
            break;
        }
    }
    Ok(reader)
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    spawn_bulk(work).await?
}

/// Temporary files are always encrypted, since they may hold data of an encrypted repository,
/// or values that a mask is to hide.
pub fn scratch(repository: &Repository, context: &Context) -> Result<Scratch> {
    Ok(Scratch::new(context.temp_dir(), Some(Box::new(Spill(repository.spill_key()?)))))
}

struct Spill(SpillKey);

impl Cipher for Spill {
    fn seal(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        self.0.seal(serial, block)
    }

    fn open(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        self.0.open(serial, block)
    }
}

/// Reads and decodes `frames`, and keeps nothing.
pub(crate) async fn check_frames(
    repository: &Repository,
    frames: Vec<FrameRef>,
    context: &Context,
) -> Result<()> {
    context.phase("checking", frames.iter().map(|frame| frame.bytes).sum());
    let mut batches = repository.read_frames(frames, context.budget().part(1, 2));
    let read = async {
        while let Some(batch) = batches.try_next().await? {
            context.progress(batch.len() as u64, batch.document_bytes() as u64);
        }
        Ok(())
    };
    context.interruptible(read).await
}

#[cfg(test)]
mod tests {
    use tidemark_model::Point;

    use super::*;

    fn stretch(entries: &[(u32, i64)]) -> Batch {
        let mut stored = Vec::new();
        for &(second, hash) in entries {
            let point = Point::new(second, 1);
            EntryDigest { point, hash }
                .store(bson::rawdoc! { "ts": bson::Timestamp::from(point) }.as_bytes(), &mut stored);
        }
        Batch::from_stream(stored).unwrap()
    }

    #[test]
    fn stretches_that_overlap_must_be_of_one_history() {
        let mut digests = Digests::default();
        digests.check(&stretch(&[(1, 10), (2, 20), (4, 40)])).unwrap();
        digests.check(&stretch(&[(2, 20), (3, 30), (4, 40), (5, 50)])).unwrap();
        assert!(
            digests.check(&stretch(&[(5, 51), (6, 60)])).unwrap_err().to_string().contains("two histories")
        );
    }
}
