//! Objects as they are stored, handed out only once they have been checked through.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Budget, Context, Error, OpTime, OplogSpan, Reservation, Result};
use tokio_util::task::AbortOnDropHandle;

use super::Inspection;
use crate::buffers::with_reservation;
use crate::format::cipher::Secrets;
use crate::format::frame;
use crate::format::keys::Key;
use crate::format::object::{self, Envelope};
use crate::frames::pack_cipher;
use crate::repository::damage;
use crate::store::Upload;
use crate::{FrameRef, Manifest, Repository, workers};

const PART_BYTES_MAX: u64 = 8 << 20;
const PARTS_AHEAD: usize = 4;

/// A pack, and what its backup's manifest says of it.
#[derive(Clone)]
pub(super) struct Pack {
    pub key: Key,
    /// By their offsets. Any others are left over from reads that began again.
    pub frames: Vec<FrameRef>,
}

/// A stretch of a pack: frames that the manifest names, or else one that it does not.
struct Part {
    range: Range<u64>,
    named: Vec<FrameRef>,
}

impl Pack {
    pub fn all_of(manifest: &Manifest) -> Result<Vec<Self>> {
        let mut frames: Vec<_> = manifest.frames().cloned().collect();
        frames.sort_by(|a, b| (&a.pack, a.offset).cmp(&(&b.pack, b.offset)));
        frames.dedup();
        let pack = |frames: &[FrameRef]| {
            let key = Key::parse(&frames[0].pack)
                .filter(|key| matches!(key, Key::Pack { backup, .. } if *backup == manifest.id || manifest.layer.is_some()));
            Ok(Self {
                key: key.ok_or_else(|| Error::damaged("it names a pack that is not its own"))?,
                frames: frames.to_vec(),
            })
        };
        frames.chunk_by(|a, b| a.pack == b.pack).map(pack).collect()
    }
}

impl Repository {
    /// Any object but a pack.
    pub(super) async fn read_checked(&self, key: &Key) -> Result<Bytes> {
        let name = key.to_string();
        let secrets = self.secrets_for(key);
        let checked = key.clone();
        let read = async {
            let content = self.store.read(&name, None).await?;
            workers::run_bulk(move || {
                match &checked {
                    Key::Segment { span, .. } => check_segment(&name, span, &content, secrets.as_deref())?,
                    _ => drop(object::decode_record(&name, &content, secrets.as_deref())?),
                }
                Ok(content)
            })
            .await
        };
        read.await.map_err(|error| damage(key, error))
    }

    /// The `length` bytes of a pack, in order. They count against `budget` until they are dropped.
    pub(super) async fn read_checked_pack(
        &self,
        pack: &Pack,
        length: u64,
        budget: Budget,
        inspection: Option<Arc<dyn Inspection>>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let name: Arc<str> = pack.key.to_string().into();
        let part_bytes = PART_BYTES_MAX.min(budget.bytes() as u64 / 4);
        let parts = self
            .parts(&name, &pack.frames, length, part_bytes)
            .await
            .map_err(|error| damage(&name, error))?;
        let repository = self.clone();
        let reserved = stream::iter(parts).then(move |part| {
            let budget = budget.clone();
            let decoding = part.named.iter().map(|frame| frame.content_bytes().saturating_mul(2)).max();
            let bytes = (part.range.end - part.range.start).saturating_add(decoding.unwrap_or(0));
            async move { (budget.reserve(bytes as usize).await, part) }
        });
        let reads = reserved.map(move |(reservation, part)| {
            AbortOnDropHandle::new(tokio::spawn(repository.clone().read_part(
                Arc::clone(&name),
                part,
                reservation,
                inspection.clone(),
            )))
        });
        Ok(reads.buffered(PARTS_AHEAD).map(|read| read?).boxed())
    }

    async fn parts(
        &self,
        pack: &str,
        frames: &[FrameRef],
        length: u64,
        part_bytes: u64,
    ) -> Result<Vec<Part>> {
        if frames.last().is_some_and(|last| last.end() > length) {
            return Err(Error::damaged("it is cut short"));
        }
        let mut parts = Vec::<Part>::new();
        let mut frames = frames.iter().peekable();
        let mut at = 0;
        while at < length {
            let named = frames.next_if(|frame| frame.offset == at);
            let end = match named {
                Some(frame) => frame.end(),
                None => at + frame::length(&self.store.read(pack, Some(at..at + 4)).await?)? as u64,
            };
            if !(1..=frame::FRAME_BYTES_MAX as u64).contains(&(end - at))
                || end > frames.peek().map_or(length, |next| next.offset)
            {
                return Err(Error::damaged("a frame has an impossible length"));
            }
            match (parts.last_mut(), named) {
                (Some(part), Some(frame))
                    if !part.named.is_empty() && end - part.range.start <= part_bytes =>
                {
                    part.range.end = end;
                    part.named.push(frame.clone());
                }
                _ => parts.push(Part { range: at..end, named: named.into_iter().cloned().collect() }),
            }
            at = end;
        }
        Ok(parts)
    }

    async fn read_part(
        self,
        pack: Arc<str>,
        Part { range, named }: Part,
        reservation: Reservation,
        inspection: Option<Arc<dyn Inspection>>,
    ) -> Result<Bytes> {
        let read = async {
            let stored = self.store.read(&pack, Some(range.clone())).await?;
            if stored.len() as u64 != range.end - range.start {
                return Err(Error::damaged("it is cut short"));
            }
            let cipher = pack_cipher(&self.secrets, &pack)?;
            workers::run_bulk(move || {
                if named.is_empty() {
                    frame::check(&stored)?;
                }
                let mut rest = stored.clone();
                for frame in named {
                    let stored = rest.split_to(frame.stored_bytes as usize);
                    let batch = frame.decode(&stored, cipher.as_ref(), ())?;
                    frame.check_filter(&stored, cipher.as_ref(), &batch)?;
                    inspection.as_ref().map_or(Ok(()), |inspection| inspection.see(&frame, &batch))?;
                }
                Ok(with_reservation(stored, reservation))
            })
            .await
        };
        read.await.map_err(|error| damage(&pack, error))
    }

    /// Writes or replaces a pack in `to`, unless it turns out to be damaged here.
    pub(super) async fn send_pack(
        &self,
        to: &Self,
        pack: &Pack,
        length: u64,
        budget: &Budget,
        context: &Context,
    ) -> Result<()> {
        let mut parts = self.read_checked_pack(pack, length, budget.part(1, 2), None).await?;
        let mut upload = Upload::start(&to.store, pack.key.to_string(), budget.part(1, 2));
        while let Some(part) = parts.try_next().await? {
            context.progress(0, part.len() as u64);
            upload.push(part).await?;
        }
        upload.finish().await
    }

    pub(crate) async fn is_intact(&self, key: &Key) -> Result<bool> {
        Ok(super::examine::flaw_in(self.read_checked(key).await)?.is_none())
    }

    pub(crate) async fn replace_object(&self, key: &Key, content: Bytes) -> Result<()> {
        let mut upload = Upload::start(&self.store, key.to_string(), Budget::new(content.len()));
        upload.push(content).await?;
        upload.finish().await
    }
}

fn check_segment(key: &str, span: &OplogSpan, content: &Bytes, secrets: Option<&Secrets>) -> Result<()> {
    let (envelope, frames) = Envelope::unwrap(key, content, secrets)?;
    let mut previous = span.after.point;
    for (number, frame) in frames.iter().enumerate() {
        for entry in Batch::from_stream(frame::decode(frame, envelope.place(number))?)?.documents() {
            let at = OpTime::of(entry)?.point;
            if at <= previous || at > span.last.point {
                return Err(Error::damaged(format!("its entry at {at} is out of order")));
            }
            previous = at;
        }
    }
    Ok(())
}
