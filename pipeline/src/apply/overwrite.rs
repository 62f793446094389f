//! Writes changes to a collection that nobody else writes to, with no condition.

use futures::{FutureExt, TryStreamExt};
use tidemark_cluster::code;
use tidemark_cluster::target::{Destination, Exchanged, Inserted};
use tidemark_model::{Batch, Error, Result, raw};

use super::spool::{Counts, Kind, Spool, Spooled, pairs};
use super::writer::{Writer, describe_id, id_is_taken, is_taken_id, refusal_words};

const EXAMPLES_MAX: usize = 10;
const MOVES_AT_ONCE: usize = 100;
const MOVE_ATTEMPTS_MAX: usize = 8;

/// What became of one collection's changes.
#[derive(Debug, Default)]
pub(crate) struct Applied {
    /// The writes that the server took. Each has one entry in the oplog, if the collection held what the changes say.
    pub counts: Counts,
    /// The changes that it refused.
    pub refused: Counts,
    pub problems: Vec<String>,
}

/// What became of one batch.
#[derive(Default)]
struct Sent {
    counts: Counts,
    /// Each refused document's `_id`, and the server's message.
    refused: Vec<String>,
    /// For each update that a unique index refused: the fields that identify the document, and
    /// its new content.
    clashes: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Default)]
struct Total {
    counts: Counts,
    refused: Counts,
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
        let mut total = Total::default();
        let mut clashes = self.retries()?;
        for kind in [Kind::Delete, Kind::Update] {
            self.send_all(changes, collection, kind, destination, &mut total, Some(&mut clashes)).await?;
        }
        let clashes = clashes.finish().await?;
        let earlier = total.refused;
        for kind in [Kind::Delete, Kind::Insert] {
            self.send_all(&clashes, 0, kind, destination, &mut total, None).await?;
        }
        total.refused = Counts { updated: earlier.updated + total.refused.inserted, ..earlier };
        self.send_all(changes, collection, Kind::Insert, destination, &mut total, None).await?;
        let name = destination.namespace.logical();
        let describe = |example| format!("{name}: the server refused the document with the _id {example}");
        let mut problems: Vec<String> = total.examples.iter().map(describe).collect();
        if total.refused.total() > problems.len() as u64 {
            problems.push(format!("{name}: the server refused {} documents in all", total.refused.total()));
        }
        Ok(Applied { counts: total.counts, refused: total.refused, problems })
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
        let writer = self.clone();
        let destination = destination.clone();
        let send = move |batch| send(writer.clone(), destination.clone(), kind, batch).boxed();
        let mut outcomes = self.each_batch(changes, collection, kind, send);
        while let Some(sent) = outcomes.try_next().await? {
            total.counts += sent.counts;
            sent.refused.iter().for_each(|_| total.refused.count(kind));
            total.examples.extend(sent.refused.into_iter().take(EXAMPLES_MAX - total.examples.len()));
            let Some(clashes) = &mut clashes else { continue };
            for (old, new) in &sent.clashes {
                clashes.push_pair(0, Kind::Delete, Some(old), None)?;
                clashes.push_pair(0, Kind::Insert, None, Some(new))?;
            }
        }
        Ok(())
    }
}

async fn send(writer: Writer, destination: Destination, kind: Kind, batch: Batch) -> Result<Sent> {
    let documents: Vec<&[u8]> = pairs(&batch).filter_map(|(old, new)| old.xor(new)).collect();
    let moves: Vec<Move<'_>> = pairs(&batch).filter_map(|(old, new)| old.zip(new)).collect();
    let mut sent = Sent::default();
    for group in moves.chunks(MOVES_AT_ONCE) {
        move_all(&writer, &destination, group, &mut sent).await?;
    }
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
            let taken = taken.map(|position| (position, id_is_taken(&destination).to_owned()));
            taken
                .chain(clashes)
                .chain(refused)
                .map(|(position, words)| (position, Error::failed(words)))
                .collect()
        }
    };
    (refused.len()..documents.len()).for_each(|_| sent.counts.count(kind));
    if kind == Kind::Insert {
        let is_stored = |position: &usize| refused.iter().all(|(other, _)| other != position);
        let altered =
            (0..documents.len()).filter(|&position| writer.target.insert_alters(documents[position]));
        sent.counts.updated += altered.filter(is_stored).count() as u64;
    }
    for (position, error) in refused {
        let document = documents.get(position).ok_or_else(|| error.clone())?;
        sent.note_refused(&destination, (document, document), &error);
    }
    writer.context.progress((documents.len() + moves.len()) as u64, batch.document_bytes() as u64);
    Ok(sent)
}

/// A document, and the same one with another shard key.
type Move<'a> = (&'a [u8], &'a [u8]);

async fn move_all(
    writer: &Writer,
    destination: &Destination,
    moves: &[Move<'_>],
    sent: &mut Sent,
) -> Result<()> {
    let moved = |moves: &[Move<'_>]| {
        let altered = moves.iter().filter(|(_, new)| writer.target.insert_alters(new));
        Counts { inserted: moves.len() as u64, updated: altered.count() as u64, deleted: moves.len() as u64 }
    };
    if moves.len() > 1 && matches!(writer.target.exchange(destination, moves).await?, Exchanged::Done) {
        sent.counts += moved(moves);
        return Ok(());
    }
    for &one in moves {
        match move_one(writer, destination, one).await? {
            None => sent.counts += moved(&[one]),
            Some(error) => sent.note_refused(destination, one, &error),
        }
    }
    Ok(())
}

/// Returns the reason if the document could not be moved.
async fn move_one(writer: &Writer, destination: &Destination, (old, new): Move<'_>) -> Result<Option<Error>> {
    let id = Vec::from_iter(raw::field(new, "_id")?);
    for _ in 0..MOVE_ATTEMPTS_MAX {
        match writer.target.exchange(destination, &[(old, new)]).await? {
            Exchanged::Done => return Ok(None),
            Exchanged::Refused(_, error) => return Ok(Some(error)),
            Exchanged::Missed => {}
        }
        // The reply to a commit can have been lost.
        let found = writer.target.find_by_id(&destination.namespace, &id, true).await?;
        if found.iter().any(|live| live.as_bytes() == new) {
            return Ok(None);
        }
    }
    Ok(Some(Error::failed("it has changed, or each transaction that was to move it was aborted")))
}

impl Sent {
    fn note_refused(&mut self, destination: &Destination, (old, new): Move<'_>, error: &Error) {
        if error.server_code() == Some(code::DUPLICATE_KEY) && !is_taken_id(error) {
            self.clashes.push((old.to_vec(), new.to_vec()));
        } else {
            self.refused.push(format!("{}: {}", describe_id(new), refusal_words(destination, error)));
        }
    }
}
