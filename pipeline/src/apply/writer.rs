//! Keeps several batches in flight, within the memory budget.

use futures::future::BoxFuture;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tidemark_cluster::code;
use tidemark_cluster::target::{Destination, Inserted, Target};
use tidemark_model::{Batch, Budget, Context, Error, Result, json, raw};
use tidemark_storage::Repository;
use tokio_util::task::AbortOnDropHandle;

use super::spool::{Kind, Spool, Spooled};

/// While one batch waits for the majority, another uses the server's core.
const WRITERS_DEFAULT: usize = 8;
const WRITERS_MAX: usize = 64;
const BATCH_BYTES: (usize, usize) = (16 << 10, 1 << 20);
/// How many copies of a batch are in memory: as it was read, as the live documents, as
/// statements, and three in the driver.
const COPIES: usize = 6;

/// What the writes to all collections share. It takes 3/8 of the memory, and 1/8 more for retries.
#[derive(Clone)]
pub(crate) struct Writer {
    pub target: Target,
    pub context: Context,
    repository: Repository,
    sending: Budget,
    retrying: Budget,
    writers: usize,
}

impl Writer {
    /// How many collections a caller should write to at once.
    pub const COLLECTIONS_AT_ONCE: usize = 8;

    pub fn new(repository: &Repository, target: &Target, writers: Option<usize>, context: &Context) -> Self {
        Self {
            target: target.clone(),
            context: context.clone(),
            repository: repository.clone(),
            sending: context.budget().part(3, 8),
            retrying: context.budget().part(1, 8),
            writers: writers.unwrap_or(WRITERS_DEFAULT),
        }
    }

    pub fn check_count(writers: Option<usize>) -> Result<()> {
        match writers {
            None | Some(1..=WRITERS_MAX) => Ok(()),
            _ => Err(Error::usage(format!("--writers must be from 1 to {WRITERS_MAX}"))),
        }
    }

    /// A spool for the changes of one collection that must be retried.
    pub fn retries(&self) -> Result<Spool> {
        let budget = self.retrying.part(1, 2 * Self::COLLECTIONS_AT_ONCE);
        Spool::new(&self.repository, budget, &self.context)
    }

    /// Runs `send` on each batch of one kind of change, each on a task of its own.
    pub fn each_batch<T: Send + 'static>(
        &self,
        changes: &Spooled,
        collection: usize,
        kind: Kind,
        send: impl Fn(Batch) -> BoxFuture<'static, Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let batch_bytes = (self.sending.bytes() / COPIES / self.writers).clamp(BATCH_BYTES.0, BATCH_BYTES.1);
        let budget = self.sending.clone();
        let start = move |batch: Batch| {
            let budget = budget.clone();
            let bytes = batch.document_bytes() * COPIES;
            let work = send(batch);
            // Inside the task, so that the memory is released whether or not the stream is polled.
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                let _memory = budget.reserve(bytes).await;
                work.await
            }));
            async move { task.await? }
        };
        changes.read(collection, kind, batch_bytes).map_ok(start).try_buffer_unordered(self.writers).boxed()
    }

    pub async fn insert(&self, destination: &Destination, documents: &[&[u8]]) -> Result<Inserted> {
        if documents.is_empty() {
            return Ok(Inserted::default());
        }
        let Destination { namespace, bypass_validation, .. } = destination;
        let mut insert = self.target.begin_insert(namespace, *bypass_validation, 0);
        documents.iter().for_each(|document| insert.push(document));
        let inserted = self.target.insert(namespace, &insert.finish()?).await?;
        let is_stored = |position: &usize| {
            !inserted.present.contains(position)
                && inserted.clashes.iter().chain(&inserted.refused).all(|(other, _)| other != position)
        };
        let stored: Vec<&[u8]> =
            (0..documents.len()).filter(is_stored).map(|position| documents[position]).collect();
        self.target.restore_empty_timestamps(namespace, stored.into_iter(), *bypass_validation).await?;
        Ok(inserted)
    }
}

/// The `_id` of a document, for a message.
pub(crate) fn describe_id(document: &[u8]) -> String {
    raw::field(document, "_id").ok().flatten().map(json::describe).unwrap_or_default()
}

/// Explains how a server can report a duplicate `_id` that no query finds.
pub(crate) fn id_is_taken(destination: &Destination) -> &'static str {
    match destination.shard_key {
        Some(_) => {
            "its shard holds that _id already. After a chunk migration that can be an orphaned copy, which the shard deletes after 15 minutes or more; run the command again then"
        }
        None => "the collection holds that _id already, or one that its collation takes for the same",
    }
}

/// The server's message for a refused write, or our own explanation for a duplicate `_id`.
pub(crate) fn refusal_words(destination: &Destination, error: &Error) -> String {
    if is_taken_id(error) { id_is_taken(destination).into() } else { error.to_string() }
}

pub(crate) fn is_taken_id(error: &Error) -> bool {
    error.server_code() == Some(code::DUPLICATE_KEY) && error.to_string().contains(" index: _id_ ")
}
