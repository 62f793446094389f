//! Batched inserts of raw documents, with every document accounted for.
//!
//! When a reply is lost, the whole batch is sent again. The `_id` index then rejects what the first attempt
//! stored, so nothing is duplicated, and the caller is told which documents those were.

use std::io::Write;

use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::raw::{self, kind};
use tidemark_model::{Error, ErrorKind, Namespace, Result, Version};

use super::{Target, count_in, is_about_content, majority, mark_passing, write_error};
use crate::code;

const MIXED_SCHEMA_BUCKET: i32 = 408;
/// Overflow, InvalidBSON, NonConformantBSON and BSONObjectTooLarge: one document fails the whole command.
pub(super) const UNREADABLE_COMMAND: [i32; 4] = [15, 22, 378, 10334];
/// A server cannot parse a command that holds a larger document.
pub(super) const SENDABLE_BYTES_MAX: usize = (16 << 20) + (12 << 10);
/// The type byte, the index and the terminator in front of a document in an array.
const ITEM_BYTES_MAX: usize = 8;

/// An `insert` command that is being filled.
pub struct InsertBuilder {
    bytes: Vec<u8>,
    array_start: usize,
    count: usize,
    document_bytes: usize,
}

/// A whole `insert` command.
pub struct Insert {
    command: RawDocumentBuf,
    count: usize,
    document_bytes: usize,
}

/// What became of a batch. A majority holds every document that is not listed here.
#[derive(Debug, Default)]
pub struct Inserted {
    /// The positions of the documents whose `_id` the collection already held.
    pub present: Vec<usize>,
    /// The positions of those that another unique index refused, with the server's message.
    pub clashes: Vec<(usize, String)>,
    /// The positions of those that the server refused for any other reason, with its message.
    pub refused: Vec<(usize, String)>,
    /// Whether an earlier attempt may have stored some of the documents.
    pub was_repeated: bool,
}

impl InsertBuilder {
    fn new(head: RawDocumentBuf, capacity: usize) -> Self {
        let mut bytes = head.into_bytes();
        bytes.pop();
        bytes.reserve(capacity);
        raw::push_element(&mut bytes, kind::ARRAY, b"documents", &[]);
        let array_start = raw::open_document(&mut bytes);
        Self { bytes, array_start, count: 0, document_bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The size of the command once `document` is in it.
    pub fn bytes_with(&self, document: &[u8]) -> usize {
        self.bytes.len() + ITEM_BYTES_MAX + document.len()
    }

    pub fn push(&mut self, document: &[u8]) {
        // With room for the closing bytes, so that a huge document is not copied again for them.
        self.bytes.reserve(ITEM_BYTES_MAX + document.len() + 2);
        self.bytes.push(kind::DOCUMENT);
        // Writing to a vector cannot fail.
        let _ = write!(self.bytes, "{}\0", self.count);
        self.bytes.extend_from_slice(document);
        self.count += 1;
        self.document_bytes += document.len();
    }

    pub fn finish(mut self) -> Result<Insert> {
        raw::close_document(&mut self.bytes, self.array_start);
        raw::close_document(&mut self.bytes, 0);
        let command = RawDocumentBuf::from_bytes(self.bytes)?;
        Ok(Insert { command, count: self.count, document_bytes: self.document_bytes })
    }
}

impl Insert {
    /// How many copies of a command are in memory while it is sent: one for a retry, and three in the driver.
    pub const COPIES: usize = 4;

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn document_bytes(&self) -> usize {
        self.document_bytes
    }

    pub fn documents(&self) -> impl Iterator<Item = &[u8]> {
        let array = raw::field(self.command.as_bytes(), "documents").ok().flatten();
        raw::elements(array.map_or(&[], |array| array.value)).flatten().map(|item| item.value)
    }

    /// The same command with only `documents`.
    pub fn with_only<'a>(&self, documents: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        let mut builder = InsertBuilder::new(raw::without(self.command.as_bytes(), &["documents"])?, 0);
        documents.into_iter().for_each(|document| builder.push(document));
        builder.finish()
    }

    /// The command without its write concern, since a transaction has its own.
    pub(super) fn for_transaction(self) -> Result<RawDocumentBuf> {
        raw::without(self.command.as_bytes(), &["writeConcern"])
    }

    /// Fails if sending it a second time could duplicate a document.
    pub fn check_repeatable(&self) -> Result<()> {
        if self.documents().all(|document| matches!(raw::field(document, "_id"), Ok(Some(_)))) {
            return Ok(());
        }
        Err(Error::failed(
            "some documents have no _id, so there is no telling whether they are already stored",
        )
        .with_hint("restore this collection again, with --drop"))
    }
}

impl Target {
    /// An empty command with room for `capacity` bytes.
    pub fn begin_insert(
        &self,
        namespace: &Namespace,
        bypass_validation: bool,
        capacity: usize,
    ) -> InsertBuilder {
        // Unordered, so that a document that is already there does not hold up the rest. A server
        // still stores them in order, as a capped collection needs.
        let mut head = self.command_on(
            cstr!("insert"),
            namespace,
            rawdoc! { "ordered": false, "writeConcern": majority() },
        );
        if bypass_validation {
            head.append(cstr!("bypassDocumentValidation"), true);
        }
        if self.keeps_empty_timestamps() {
            head.append(cstr!("bypassEmptyTsReplacement"), true);
        }
        InsertBuilder::new(head, capacity)
    }

    /// Sends `insert` until a majority has acknowledged it. A document that is refused stops no others.
    pub async fn insert(&self, namespace: &Namespace, insert: &Insert) -> Result<Inserted> {
        let is_unreadable =
            |error: &Error| error.server_code().is_some_and(|code| UNREADABLE_COMMAND.contains(&code));
        match self.insert_together(namespace, insert).await {
            Err(error) if is_unreadable(&error) => {}
            outcome => return outcome,
        }
        let mut all = Inserted::default();
        for (position, document) in insert.documents().enumerate() {
            match self.insert_together(namespace, &insert.with_only([document])?).await {
                Err(error) if is_unreadable(&error) => all.refused.push((position, error.to_string())),
                outcome => {
                    let Inserted { present, clashes, refused, was_repeated } = outcome?;
                    all.present.extend(present.iter().map(|_| position));
                    all.clashes.extend(clashes.into_iter().map(|(_, words)| (position, words)));
                    all.refused.extend(refused.into_iter().map(|(_, words)| (position, words)));
                    all.was_repeated |= was_repeated;
                }
            }
        }
        Ok(all)
    }

    async fn insert_together(&self, namespace: &Namespace, insert: &Insert) -> Result<Inserted> {
        if insert.count == 1 && insert.document_bytes > SENDABLE_BYTES_MAX {
            let refused = vec![(0, "it is larger than the limit of 16 MiB".into())];
            return Ok(Inserted { refused, ..Inserted::default() });
        }
        let mut backoff = self.connection.backoff();
        let mut was_repeated = false;
        let mut allows_mixed_schema = false;
        loop {
            let reply = self.connection.command(namespace.database(), insert.command.clone()).await;
            match reply.map_err(mark_passing).and_then(|reply| read_reply(&reply, insert.count)) {
                Ok(inserted) => return Ok(Inserted { was_repeated, ..inserted }),
                Err(error) if error.server_code() == Some(MIXED_SCHEMA_BUCKET) && !allows_mixed_schema => {
                    let name = namespace.logical();
                    let allow = rawdoc! { "collMod": name.collection(), "timeseriesBucketsMayHaveMixedSchemaData": true };
                    self.write(name.database(), allow).await?;
                    allows_mixed_schema = true;
                }
                Err(error) => backoff.wait(error).await?,
            }
            insert.check_repeatable()?;
            was_repeated = true;
        }
    }

    /// Older servers turn a top-level `Timestamp(0, 0)` into the time of the insert. This puts
    /// back the ones of `documents`, which have been inserted. Returns how many it updated.
    pub async fn restore_empty_timestamps(
        &self,
        namespace: &Namespace,
        documents: impl Iterator<Item = &[u8]>,
        bypass_validation: bool,
    ) -> Result<u64> {
        if self.keeps_empty_timestamps() {
            return Ok(0);
        }
        let mut updated = 0;
        for document in documents.filter(|document| has_empty_timestamp(document)) {
            let id = raw::field(document, "_id")?.map(|id| Ok(raw::Element { name: b"$eq", ..id }));
            let update = rawdoc! {
                "update": namespace.collection(),
                "updates": [{
                    "q": { "_id": raw::document_of(id)? },
                    "u": [{ "$replaceWith": { "$literal": raw::to_owned(document)? } }],
                }],
                "bypassDocumentValidation": bypass_validation,
            };
            let outcome = self.write(namespace.database(), update).await.and_then(|reply| {
                match count_in(&reply, "n")? {
                    1 => Ok(()),
                    _ => Err(Error::failed("the document was not found again")),
                }
            });
            outcome.map_err(|error| {
                let error = error.context(format!("MongoDB {} changed a Timestamp(0, 0), and it cannot be put back", self.connection.version()));
                if error.kind() != ErrorKind::Denied {
                    return error;
                }
                error.with_hint("grant the action update too and run again with --resume, or use MongoDB 5.0.29, 6.0.17, 7.0.13, 8.0 or later")
            })?;
            updated += 1;
        }
        Ok(updated)
    }

    /// Whether an insert of `document` needs an update after it, to put back an empty timestamp.
    pub fn insert_alters(&self, document: &[u8]) -> bool {
        !self.keeps_empty_timestamps() && has_empty_timestamp(document)
    }

    pub fn keeps_empty_timestamps(&self) -> bool {
        let Version { major, minor, patch } = self.connection.version();
        matches!((major, minor, patch), (5, 0, 29..) | (6, 0, 17..) | (7, 0, 13..) | (8.., _, _))
    }
}

/// Whether the document has a field that older servers fill with the time of the write.
pub fn has_empty_timestamp(document: &[u8]) -> bool {
    raw::elements(document)
        .flatten()
        .any(|field| field.kind == kind::TIMESTAMP && field.value == [0; 8] && field.name != b"_id")
}

fn read_reply(reply: &RawDocumentBuf, sent: usize) -> Result<Inserted> {
    let mut inserted = Inserted::default();
    if let Some(failures) = raw::field(reply.as_bytes(), "writeErrors")? {
        for failure in raw::elements(failures.value) {
            let failure = failure?.value;
            let number =
                |name| Ok::<_, Error>(raw::field(failure, name)?.and_then(|number| number.as_integer()));
            let position = match (number("code")?, number("index")?) {
                (Some(found), Some(position)) if found == i64::from(code::DUPLICATE_KEY) => position as usize,
                (found, position) => {
                    let error = write_error(failure)?;
                    let is_refusal = is_about_content(&error) && found != Some(MIXED_SCHEMA_BUCKET.into());
                    let Some(position) = position.filter(|_| is_refusal) else { return Err(error) };
                    inserted.refused.push((position as usize, error.to_string()));
                    continue;
                }
            };
            let key = raw::field(failure, "keyPattern")?.map_or(&[][..], |key| key.value);
            if raw::elements(key).flatten().map(|part| part.name).eq([&b"_id"[..]]) {
                inserted.present.push(position);
            } else {
                inserted.clashes.push((position, write_error(failure)?.to_string()));
            }
        }
    }
    // A router lists its shards' errors in the order of their replies.
    inserted.present.sort_unstable();
    inserted.clashes.sort_unstable();
    inserted.refused.sort_unstable();
    let turned_away = inserted.present.len() + inserted.clashes.len() + inserted.refused.len();
    let accounted = count_in(reply, "n")? as usize + turned_away;
    if accounted != sent {
        return Err(Error::failed(format!("the server accounted for {accounted} of {sent} documents")));
    }
    Ok(inserted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_count_is_a_failure() {
        let duplicate = rawdoc! { "index": 1, "code": 11000, "keyPattern": { "_id": 1 }, "errmsg": "E11000" };
        let reply = rawdoc! { "n": 2, "writeErrors": [duplicate] };
        assert_eq!(read_reply(&reply, 3).unwrap().present, [1]);
        assert_eq!(
            read_reply(&reply, 4).unwrap_err().to_string(),
            "the server accounted for 3 of 4 documents"
        );
    }
}
