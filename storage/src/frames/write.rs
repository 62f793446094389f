//! Batches in, packs out: the workers make frames, and one task appends them to the open pack.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, try_join_all};
use tidemark_model::{Batch, Budget, Error, Result};
use tokio::sync::{mpsc, oneshot};

use super::filters::{FilterRef, filter_of};
use super::{FrameRef, pack_cipher};
use crate::buffers::{Buffer, with_reservation};
use crate::format::cipher::Cipher;
use crate::format::frame::{self, Place};
use crate::format::keys::Key;
use crate::id::random_name;
use crate::store::Upload;
use crate::workers::Priority;
use crate::{BackupId, Repository, Store, workers};

/// A pack is closed once it is this long.
const PACK_BYTES: u64 = 128 << 20;

/// Stores batches as frames in one backup's packs. Clones share the open pack.
///
/// After a failure of the store, every call fails. The open pack is given up with the last clone.
#[derive(Clone)]
pub struct FrameWriter {
    common: Arc<Common>,
    packer: mpsc::UnboundedSender<Request>,
    budget: Budget,
    priority: Priority,
}

struct Common {
    cipher: Result<Option<Cipher>>,
    serials: AtomicU64,
    failure: OnceLock<Error>,
}

/// A frame that is on its way into a pack. It goes there whether or not this is awaited.
pub struct PendingFrame(oneshot::Receiver<Result<FrameRef>>);

type Closing = Shared<BoxFuture<'static, Result<()>>>;

enum Request {
    Append(Encoded, oneshot::Sender<Result<FrameRef>>),
    Flush(oneshot::Sender<Vec<Closing>>),
}

struct Encoded {
    /// The frame, and then its filter.
    frame: Bytes,
    serial: u64,
    checksum: i64,
    filter: Option<FilterRef>,
    documents: u64,
    bytes: u64,
}

impl Repository {
    /// A writer for `backup`. Nothing else may reserve from `budget`.
    pub fn frame_writer(&self, backup: &BackupId, budget: Budget) -> FrameWriter {
        let frame_budget =
            if self.store.piece_bytes().is_some() { budget.part(1, 2) } else { budget.clone() };
        let backup = backup.clone();
        let writer = random_name();
        let key_of =
            move |number| Key::Pack { backup: backup.clone(), writer: writer.clone(), number }.to_string();
        let cipher = pack_cipher(&self.secrets, &key_of(0));
        let common = Arc::new(Common { cipher, serials: AtomicU64::new(0), failure: OnceLock::new() });
        let (packer, requests) = mpsc::unbounded_channel();
        let task = Packer {
            store: Arc::clone(&self.store),
            common: Arc::clone(&common),
            piece_budget: budget.part(1, 2),
            key_of: Box::new(key_of),
            packs: 0,
            open: None,
            closing: Vec::new(),
        };
        tokio::spawn(task.run(requests));
        FrameWriter { common, packer, budget: frame_budget, priority: Priority::Bulk }
    }
}

impl FrameWriter {
    /// A writer into the same packs with its own budget and threads, so that the oplog
    /// never waits behind documents.
    #[must_use]
    pub fn for_oplog(&self, budget: Budget) -> Self {
        Self { budget, priority: Priority::Normal, ..self.clone() }
    }

    /// Makes one frame of `batch`, which may hold up to 64 MiB. Returns once there is memory for it.
    pub async fn write(&self, batch: Batch) -> Result<PendingFrame> {
        // A batch that is still a server's reply is gathered into a second buffer first.
        let buffers = if batch.as_stream().is_some() { 1 } else { 2 };
        let mut reservation = self.budget.reserve(buffers * frame::bound(batch.document_bytes())).await;
        self.common.check()?;
        let common = Arc::clone(&self.common);
        let packer = self.packer.clone();
        let (reply, pending) = oneshot::channel();
        workers::start(self.priority, move || {
            // Two serials: one for the frame, one for its filter.
            let serial = common.serials.fetch_add(2, Ordering::Relaxed);
            let (documents, bytes) = (batch.len() as u64, batch.document_bytes() as u64);
            let cipher = common.cipher.as_ref().map_err(Error::clone);
            match cipher.and_then(|cipher| encode(batch, cipher.as_ref(), serial)) {
                Ok((frame, checksum, filter)) => {
                    reservation.shrink_to(frame.capacity());
                    let encoded = Encoded {
                        frame: with_reservation(frame, reservation),
                        serial,
                        checksum,
                        filter,
                        documents,
                        bytes,
                    };
                    let _ = packer.send(Request::Append(encoded, reply));
                }
                Err(error) => drop(reply.send(Err(error))),
            }
        });
        Ok(PendingFrame(pending))
    }

    /// Makes every frame durable whose [`FrameRef`] has been obtained. Writing can go on meanwhile.
    pub async fn flush(&self) -> Result<()> {
        let (reply, closing) = oneshot::channel();
        let _ = self.packer.send(Request::Flush(reply));
        try_join_all(closing.await.map_err(|_| ended())?).await?;
        self.common.check()
    }
}

/// A frame with its filter behind it, the frame's checksum, and what names the filter.
fn encode(batch: Batch, cipher: Option<&Cipher>, serial: u64) -> Result<(Buffer, i64, Option<FilterRef>)> {
    let filter = filter_of(&batch);
    let mut frame = frame::encode_batch(batch, Place { cipher, serial })?;
    let checksum = frame::stated_checksum(&frame);
    let Some(filter) = filter else { return Ok((frame, checksum, None)) };
    let filter = frame::encode(&filter.to_bytes(), Place { cipher, serial: serial + 1 })?;
    frame.reserve_exact(filter.len());
    frame.extend_from_slice(&filter);
    Ok((frame, checksum, Some(FilterRef::to(&filter))))
}

impl Common {
    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Future for PendingFrame {
    type Output = Result<FrameRef>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(context).map(|reply| reply.unwrap_or_else(|_| Err(ended())))
    }
}

fn ended() -> Error {
    Error::failed("the writer of packs ended early")
}

struct Packer {
    store: Arc<dyn Store>,
    common: Arc<Common>,
    piece_budget: Budget,
    key_of: Box<dyn Fn(u64) -> String + Send>,
    packs: u64,
    open: Option<OpenPack>,
    /// Packs that are whole and not yet known to be durable.
    closing: Vec<Closing>,
}

struct OpenPack {
    key: Arc<str>,
    upload: Upload,
    length: u64,
}

impl Packer {
    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>) {
        while let Some(request) = requests.recv().await {
            match request {
                Request::Append(encoded, reply) => {
                    let placed = self.append(encoded).await;
                    if let Err(error) = &placed {
                        self.common.failure.get_or_init(|| error.clone());
                    }
                    let _ = reply.send(placed);
                }
                Request::Flush(reply) => {
                    self.close();
                    let _ = reply.send(self.closing.clone());
                }
            }
        }
    }

    async fn append(&mut self, encoded: Encoded) -> Result<FrameRef> {
        let Encoded { frame, serial, checksum, filter, documents, bytes } = encoded;
        self.closing.retain(|closing| !matches!(closing.clone().now_or_never(), Some(Ok(()))));
        self.closing.iter().filter_map(Shared::peek).try_for_each(Clone::clone)?;
        self.common.check()?;
        let mut pack = self.open.take().unwrap_or_else(|| {
            let key = (self.key_of)(self.packs);
            self.packs += 1;
            let upload = Upload::start(&self.store, key.clone(), self.piece_budget.clone());
            OpenPack { key: key.into(), upload, length: 0 }
        });
        let placed = FrameRef {
            pack: Arc::clone(&pack.key),
            offset: pack.length,
            serial,
            checksum,
            filter,
            documents,
            bytes,
            stored_bytes: frame.len() as u64,
            superseded: None,
        };
        pack.upload.push(frame).await?;
        pack.length = placed.end();
        self.open = Some(pack);
        if placed.end() >= PACK_BYTES {
            self.close();
        }
        Ok(placed)
    }

    fn close(&mut self) {
        self.closing.extend(self.open.take().map(|pack| pack.upload.finish().boxed().shared()));
    }
}
