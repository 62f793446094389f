//! Writes changes to a collection that nobody else writes to, with no condition.

use futures::{FutureExt, TryStreamExt};
use tidemark_cluster::code;
use tidemark_cluster::target::{Destination, Inserted};
use tidemark_model::{Batch, Error, Result, raw};

use super::spool::{Counts, Kind, Spool, Spooled, pairs};
use super::writer::{Writer, describe_id};

const EXAMPLES_MAX: usize = 10;

/// What became of one collection's changes.
#[derive(Debug, Default)]
pub(crate) struct Applied {
    /// The writes that the server took. Each has one entry in the oplog, if the collection held what the changes say.
    pub counts: Counts,
    pub problems: Vec<String>,
}

/// What became of one batch.
#[derive(Default)]
struct Sent {
    counts: Counts,
    /// Each document's `_id`, and the server's words.
    refused: Vec<String>,
    /// The replacements that a unique index refused.
    clashes: Vec<bson::RawDocumentBuf>,
}

#[derive(Default)]
struct Total {
    counts: Counts,
    refused: u64,
    examples: Vec<String>,
}

impl Writer {
    /// A replacement can clash on a unique index with a document that is not replaced yet. So all that
    /// clash are then deleted, which leaves only finished documents, and are inserted with the new ones.
    pub async fn overwrite(
        &self,
        changes: &Spooled,
        collection: usize,
        destination: &Destination,
    ) -> Result<Applied> {
        let (mut total, mut clashes) = (Total::default(), self.retries()?);
        for kind in [Kind::Delete, Kind::Update] {
            self.send_all(changes, collection, kind, destination, &mut total, Some(&mut clashes)).await?;
        }
        let clashes = clashes.finish().await?;
        for (changes, collection, kind) in
            [(&clashes, 0, Kind::Delete), (&clashes, 0, Kind::Insert), (changes, collection, Kind::Insert)]
        {
            self.send_all(changes, collection, kind, destination, &mut total, None).await?;
        }
        let name = destination.namespace.logical();
        let describe = |example| format!("{name}: the server refused the document with the _id {example}");
        let mut problems: Vec<String> = total.examples.iter().map(describe).collect();
        if total.refused > problems.len() as u64 {
            problems.push(format!("{name}: the server refused {} documents in all", total.refused));
        }
        Ok(Applied { counts: total.counts, problems })
    }

    async fn send_all(
        &self,
        changes: &Spooled,
        collection: usize,
        kind: Kind,
        destination: &Destination,
        total: &mut Total,
        mut clashes: Option<&mut Spool>,
    ) -> Result<()> {
        let (writer, destination) = (self.clone(), destination.clone());
        let send = move |batch| send(writer.clone(), destination.clone(), kind, batch).boxed();
        let mut outcomes = self.each_batch(changes, collection, kind, send);
        while let Some(sent) = outcomes.try_next().await? {
            total.counts += sent.counts;
            total.refused += sent.refused.len() as u64;
            total.examples.extend(sent.refused.into_iter().take(EXAMPLES_MAX - total.examples.len()));
            let Some(clashes) = &mut clashes else { continue };
            for document in &sent.clashes {
                clashes.push_pair(0, Kind::Delete, Some(document.as_bytes()), None)?;
                clashes.push_pair(0, Kind::Insert, None, Some(document.as_bytes()))?;
            }
        }
        Ok(())
    }
}

async fn send(writer: Writer, destination: Destination, kind: Kind, batch: Batch) -> Result<Sent> {
    let documents: Vec<&[u8]> = pairs(&batch).filter_map(|(old, new)| old.or(new)).collect();
    let mut sent = Sent::default();
    let refused: Vec<(usize, Error)> = match kind {
        Kind::Delete => {
            let statements: Vec<_> =
                documents.iter().map(|old| destination.delete(old)).collect::<Result<_>>()?;
            writer.target.delete(&destination, &statements).await?.refused
        }
        Kind::Update => {
            let statements: Vec<_> =
                documents.iter().map(|new| destination.replace(new)).collect::<Result<_>>()?;
            writer.target.update(&destination, &statements).await?.refused
        }
        Kind::Insert => {
            let Inserted { present, clashes, refused, was_repeated } =
                writer.insert(&destination, &documents).await?;
            let taken = present.into_iter().filter(|_| !was_repeated);
            let taken = taken.map(|position| (position, "the collection holds that _id already".to_owned()));
            taken
                .chain(clashes)
                .chain(refused)
                .map(|(position, words)| (position, Error::failed(words)))
                .collect()
        }
    };
    (refused.len()..documents.len()).for_each(|_| sent.counts.count(kind));
    for (position, error) in refused {
        let document = documents.get(position).ok_or_else(|| error.clone())?;
        if error.server_code() == Some(code::DUPLICATE_KEY) {
            sent.clashes.push(raw::to_owned(document)?);
        } else {
            sent.refused.push(format!("{}: {error}", describe_id(document)));
        }
    }
    writer.context.progress(documents.len() as u64, batch.document_bytes() as u64);
    Ok(sent)
}
