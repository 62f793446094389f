//! Saved oplog: one object for each stretch of one replica set's entries.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Break, Budget, Error, OpTime, OplogSpan, Reservation, Result};
use tokio_util::task::AbortOnDropHandle;

use crate::buffers::with_reservation;
use crate::format::cipher::Secrets;
use crate::format::frame;
use crate::format::keys::{self, Key};
use crate::format::object::Envelope;
use crate::repository::{Listed, REQUESTS_AT_ONCE, damage};
use crate::{Group, Repository, workers};

const FRAMES_AHEAD: usize = 4;

/// One stored stretch of oplog.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentRef {
    pub span: OplogSpan,
    pub stored_bytes: u64,
    pub(crate) track: Track,
}

/// One replica set within one group, by their tokens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Track {
    pub group: String,
    pub set: String,
}

impl SegmentRef {
    pub(crate) fn of(object: &Listed) -> Option<Self> {
        let Key::Segment { group, set, span } = &object.key else { return None };
        let track = Track { group: group.clone(), set: set.clone() };
        Some(Self { span: *span, stored_bytes: object.info.bytes, track })
    }

    pub(crate) fn key(&self) -> Key {
        self.track.segment(self.span)
    }
}

impl Track {
    pub fn new(secrets: &Secrets, group: &Group, set: &str) -> Self {
        Self { group: group.token(secrets), set: secrets.token(set.as_bytes()) }
    }

    pub fn folder(&self) -> String {
        format!("{}{}/{}/", keys::OPLOG, self.group, self.set)
    }

    pub fn seen(&self, through: OpTime) -> Key {
        Key::SeenOplog { group: self.group.clone(), set: self.set.clone(), through }
    }

    pub fn segment(&self, span: OplogSpan) -> Key {
        Key::Segment { group: self.group.clone(), set: self.set.clone(), span }
    }
}

/// Whether oplog that ends at `last` goes on, with no gap, in a stretch that begins after `after`.
/// Terms only rise within one history.
pub(crate) fn joins(last: OpTime, after: OpTime) -> bool {
    (after.point < last.point && after.term <= last.term) || after == last
}

/// A frame of a segment, still encoded.
struct Sealed {
    segment: Arc<(String, Envelope, Reservation)>,
    number: usize,
    frame: bytes::Bytes,
}

impl Repository {
    /// Stores the entries of `span`. With no batches, it records that nothing happened in it.
    pub async fn append_segment(
        &self,
        group: &Group,
        set: &str,
        span: OplogSpan,
        batches: Vec<Batch>,
    ) -> Result<()> {
        if span.last.point <= span.after.point {
            let seen_nothing = batches.iter().all(Batch::is_empty);
            return if seen_nothing {
                Ok(())
            } else {
                Err(Error::failed("a segment has entries and an empty span"))
            };
        }
        let track = Track::new(&self.secrets, group, set);
        let folder = track.folder();
        let follows_ours = self.written().segments.get(&folder) == Some(&span.after);
        if !follows_ours {
            // Record a gap when it arises, so that it is never mistaken for a lost segment.
            let leads_here = |earlier: SegmentRef| {
                earlier.span.after <= span.after && joins(earlier.span.last, span.after)
            };
            if !self.list(&folder).await?.iter().filter_map(SegmentRef::of).any(leads_here) {
                self.stamp(&Key::Start {
                    group: track.group.clone(),
                    set: track.set.clone(),
                    after: span.after,
                })
                .await?;
            }
        }
        self.write_segment(&track, span, batches).await?;
        self.written().segments.insert(folder, span.last);
        Ok(())
    }

    pub(crate) async fn write_segment(
        &self,
        track: &Track,
        span: OplogSpan,
        mut batches: Vec<Batch>,
    ) -> Result<SegmentRef> {
        if batches.is_empty() {
            batches.push(Batch::default());
        }
        let key = track.segment(span);
        let name = key.to_string();
        let envelope = Arc::new(Envelope::new(&name, batches.len(), Some(&self.secrets))?);
        let encode = |(number, batch)| {
            let envelope = Arc::clone(&envelope);
            // Copied out, since the buffer has room for the worst case and many may wait here.
            workers::run(move || Ok(frame::encode_batch(batch, envelope.place(number))?.to_vec()))
        };
        let encoding: Vec<_> = batches.into_iter().enumerate().map(encode).collect();
        let content = envelope.wrap(&name, &try_join_all(encoding).await?);
        let stored_bytes = content.len() as u64;
        self.put_segment(&key, content).await?;
        Ok(SegmentRef { span, stored_bytes, track: track.clone() })
    }

    /// Records that no earlier backup of `group` can be rolled forward past the break.
    pub async fn record_break(&self, group: &Group, at: Break) -> Result<()> {
        self.create(&Key::Break { group: group.token(&self.secrets), at: at.at }, &at).await.map(drop)
    }

    /// The segments' entries, in order and checked. Where segments overlap, entries repeat.
    ///
    /// Batches count against `budget` as in [`read_frames`](Self::read_frames), and so do the
    /// segments that are fetched ahead.
    pub fn read_segments(
        &self,
        segments: Vec<SegmentRef>,
        budget: Budget,
    ) -> BoxStream<'static, Result<Batch>> {
        let repository = self.clone();
        let ahead = budget.part(1, 4);
        let budget = budget.part(3, 4);
        stream::iter(segments)
            .then(move |segment| {
                let ahead = ahead.clone();
                async move { (ahead.reserve(segment.stored_bytes as usize).await, segment.key().to_string()) }
            })
            .map(move |(reservation, key)| {
                AbortOnDropHandle::new(tokio::spawn(repository.clone().fetch(key, reservation)))
            })
            .buffered(REQUESTS_AT_ONCE)
            .map(|fetched| Ok::<_, Error>(stream::iter(fetched??).map(Ok)))
            .try_flatten()
            .and_then(move |sealed: Sealed| sealed.start_decoding(budget.clone()))
            .try_buffered(FRAMES_AHEAD)
            .try_filter(|batch| std::future::ready(!batch.is_empty()))
            .boxed()
    }

    async fn fetch(self, key: String, reservation: Reservation) -> Result<Vec<Sealed>> {
        let object = self.store.read(&key, None).await;
        let unwrapped = object.and_then(|object| Envelope::unwrap(&key, &object, Some(&self.secrets)));
        let (envelope, frames) = unwrapped.map_err(|error| damage(&key, error))?;
        let segment = Arc::new((key, envelope, reservation));
        let sealed = |(number, frame)| Sealed { segment: Arc::clone(&segment), number, frame };
        Ok(frames.into_iter().enumerate().map(sealed).collect())
    }
}

impl Sealed {
    async fn start_decoding(self, budget: Budget) -> Result<impl Future<Output = Result<Batch>>> {
        let content_bytes =
            frame::content_length(&self.frame).map_err(|error| damage(&self.segment.0, error))?;
        let reservation = budget.reserve(content_bytes).await;
        Ok(workers::run(move || {
            let (key, envelope, _) = &*self.segment;
            frame::decode(&self.frame, envelope.place(self.number))
                .and_then(|content| Batch::from_stream(with_reservation(content, reservation)))
                .map_err(|error| damage(key, error))
        }))
    }
}
