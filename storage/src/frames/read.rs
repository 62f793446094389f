//! Frames back into batches: ranged reads ahead of the consumer, decoded on the workers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::future::try_join_all;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Budget, Error, Reservation, Result};
use tokio_util::task::AbortOnDropHandle;

use super::{FrameRef, pack_cipher};
use crate::format::frame::FRAME_BYTES_MAX;
use crate::format::keys::{self, Key};
use crate::repository::{damage, missing};
use crate::{Repository, workers};

/// Neighbours are read in one request while they and their documents take no more than this.
const RUN_BYTES_MAX: usize = 16 << 20;
const RUNS_AHEAD: usize = 8;

/// Frames that lie back to back in one pack.
struct Run {
    frames: Vec<FrameRef>,
    memory_bytes: u64,
}

impl Repository {
    /// One batch for each frame, in order, checked.
    ///
    /// Batches count against `budget` while any slice of them lives, so the next may not come
    /// until earlier ones are dropped.
    pub fn read_frames(&self, frames: Vec<FrameRef>, budget: Budget) -> BoxStream<'static, Result<Batch>> {
        let runs = runs(frames, RUN_BYTES_MAX.min(budget.bytes() / 4) as u64);
        let repository = self.clone();
        stream::iter(runs)
            .then(move |run| {
                let budget = budget.clone();
                async move { (budget.reserve(run.memory_bytes as usize).await, run) }
            })
            .map(move |(reservation, run)| {
                AbortOnDropHandle::new(tokio::spawn(repository.clone().read_run(run.frames, reservation)))
            })
            .buffered(RUNS_AHEAD)
            .map(|read| Ok::<_, Error>(stream::iter(read??).map(Ok)))
            .try_flatten()
            .boxed()
    }

    async fn read_run(self, frames: Vec<FrameRef>, reservation: Reservation) -> Result<Vec<Batch>> {
        let pack = Arc::clone(&frames[0].pack);
        let range = frames[0].offset..frames[frames.len() - 1].end();
        let read = async {
            if !(1..=FRAME_BYTES_MAX as u64).contains(&(range.end - range.start)) {
                return Err(Error::damaged("the manifest names a frame of an impossible length"));
            }
            let mut stored = self.store.read(&pack, Some(range.clone())).await?;
            if stored.len() as u64 != range.end - range.start {
                return Err(Error::damaged("it is cut short"));
            }
            let (cipher, reservation) = (Arc::new(pack_cipher(&self.secrets, &pack)?), Arc::new(reservation));
            let decode = |frame: FrameRef| {
                let stored = stored.split_to(stored.len().min(frame.stored_bytes as usize));
                let (cipher, reservation) = (Arc::clone(&cipher), Arc::clone(&reservation));
                workers::run_bulk(move || frame.decode(&stored, Option::as_ref(&cipher), reservation))
            };
            let decoding: Vec<_> = frames.into_iter().map(decode).collect();
            try_join_all(decoding).await
        };
        read.await.map_err(|error| damage(&pack, error))
    }

    /// Checks that the frames' packs exist, are long enough and are not archived, with one listing a backup.
    /// An archived pack is no damage, and is refused.
    pub fn check_present<'a, I: IntoIterator<Item = &'a FrameRef>>(
        &self,
        frames: I,
    ) -> impl Future<Output = Result<()>> + Send + use<I> {
        let mut needed = BTreeMap::<Arc<str>, u64>::new();
        for frame in frames {
            let end = needed.entry(Arc::clone(&frame.pack)).or_default();
            *end = frame.end().max(*end);
        }
        let repository = self.clone();
        async move {
            let backups: BTreeSet<_> =
                needed.keys().filter_map(|pack| Key::parse(pack)?.owner().cloned()).collect();
            let mut lengths = HashMap::new();
            let mut cold = Vec::new();
            for backup in backups {
                for object in repository.list(&keys::data_of(&backup)).await? {
                    if object.info.may_be_archived && needed.contains_key(&*object.info.key) {
                        cold.push(object.info.key.clone());
                    }
                    lengths.insert(object.info.key, object.info.bytes);
                }
            }
            needed.iter().try_for_each(|(pack, end)| match lengths.get(&**pack) {
                None => Err(missing(pack)),
                Some(length) if length < end => Err(damage(pack, Error::damaged("it is cut short"))),
                Some(_) => Ok(()),
            })?;
            // Only a read tells whether such an object has been archived, or brought back since.
            let store = &repository.store;
            let reads = futures::stream::iter(cold)
                .map(|pack| async move { store.read(&pack, Some(0..1)).await.map(drop) });
            reads.buffer_unordered(crate::repository::REQUESTS_AT_ONCE).try_collect().await
        }
    }
}

fn runs(frames: Vec<FrameRef>, run_bytes_max: u64) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for frame in frames {
        let memory_bytes = frame.stored_bytes.saturating_add(frame.content_bytes());
        let follows = |last: &FrameRef| last.pack == frame.pack && last.end() == frame.offset;
        match runs.last_mut() {
            Some(run)
                if run.frames.last().is_some_and(follows)
                    && run.memory_bytes.saturating_add(memory_bytes) <= run_bytes_max =>
            {
                run.memory_bytes += memory_bytes;
                run.frames.push(frame);
            }
            _ => runs.push(Run { frames: vec![frame], memory_bytes }),
        }
    }
    runs
}
