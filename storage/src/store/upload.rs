//! Feeding one object to a store, in the pieces that the store asks for.

use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use tidemark_model::{Budget, Error, Reservation, Result};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Store;
use crate::background;
use crate::buffers::{Buffer, with_reservation};

/// An object that is being written. Dropped before [`finish`](Self::finish), it is not stored.
pub(crate) struct Upload {
    /// `None` ends the object. Unbounded, since every piece is reserved from a budget.
    pieces: mpsc::UnboundedSender<Option<Bytes>>,
    /// Left to run when dropped, so that the store can clean up.
    task: JoinHandle<Result<()>>,
    piece_bytes: Option<usize>,
    budget: Budget,
    filling: Option<(Buffer, Reservation)>,
}

impl Upload {
    /// If the store needs pieces of a fixed length, the copies are reserved from `budget`.
    pub fn start(store: &Arc<dyn Store>, key: String, budget: Budget) -> Self {
        let (pieces, mut queue) = mpsc::unbounded_channel();
        let stream = futures::stream::poll_fn(move |context| {
            queue.poll_recv(context).map(|received: Option<Option<Bytes>>| match received {
                Some(piece) => piece.map(Ok),
                None => Some(Err(Error::failed("the upload was given up"))),
            })
        });
        let piece_bytes = store.piece_bytes();
        let store = Arc::clone(store);
        let task = background::spawn(async move { store.upload(&key, stream.fuse().boxed()).await });
        Self { pieces, task, piece_bytes, budget, filling: None }
    }

    /// After an error, the upload must be dropped.
    pub async fn push(&mut self, mut bytes: Bytes) -> Result<()> {
        let Some(piece_bytes) = self.piece_bytes else {
            return self.send(bytes).await;
        };
        while !bytes.is_empty() {
            let (mut piece, reservation) = match self.filling.take() {
                Some(filling) => filling,
                None => {
                    let reservation = self.budget.reserve(piece_bytes).await;
                    (Buffer::with_capacity(piece_bytes), reservation)
                }
            };
            let taken = bytes.split_to(bytes.len().min(piece_bytes - piece.len()));
            piece.extend_from_slice(&taken);
            if piece.len() == piece_bytes {
                self.send(with_reservation(piece, reservation)).await?;
            } else {
                self.filling = Some((piece, reservation));
            }
        }
        Ok(())
    }

    async fn send(&mut self, piece: Bytes) -> Result<()> {
        if self.pieces.send(Some(piece)).is_ok() {
            return Ok(());
        }
        (&mut self.task).await??;
        Err(Error::failed("the store ended an upload before its last piece"))
    }

    /// Ends the object now. The future tells when it is durable.
    pub fn finish(self) -> impl Future<Output = Result<()>> + Send + use<> {
        // If the receiver is gone, the upload has failed, and its task returns the error.
        if self.piece_bytes.is_some() {
            let last = self.filling.map(|(piece, reservation)| with_reservation(piece, reservation));
            let _ = self.pieces.send(Some(last.unwrap_or_default()));
        }
        let _ = self.pieces.send(None);
        let task = self.task;
        async { task.await? }
    }
}
