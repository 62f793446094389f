//! Lets a caller check a backup's documents while a verification has them decoded.

use std::sync::Arc;

use futures::future::BoxFuture;
use tidemark_model::{Batch, Result};

use crate::{BackupId, FrameRef};

/// Starts an [`Inspection`] for each backup that is verified.
pub trait Inspector: Send + Sync {
    /// `None` if the backup needs none. The inspection may use `memory_bytes`.
    fn begin<'a>(
        &'a self,
        id: &'a BackupId,
        memory_bytes: usize,
    ) -> BoxFuture<'a, Result<Option<Arc<dyn Inspection>>>>;
}

pub trait Inspection: Send + Sync {
    /// Takes each frame of the manifest once, in any order, on a thread that may block.
    fn see(&self, frame: &FrameRef, documents: &Batch) -> Result<()>;

    /// Called if every frame was sound. Returns what is wrong with the documents, in words for the user.
    fn finish(&self) -> BoxFuture<'_, Result<Vec<String>>>;
}
