//! The points inside a cluster-wide DDL operation, at which the config server and the shards disagree.

use std::collections::HashMap;

use tidemark_model::raw;
use tidemark_model::{Error, Namespace, Point, Purpose, Result, Selection};

const SECTIONS: &str = "collection_critical_sections";
/// MongoDB 5.0 and 6.0 drop without a critical section; only their distributed lock shows it.
const LOCKS: &str = "locks";

/// The collections of `config`, on any set, whose documents mark a DDL operation under way.
pub const MARKER_COLLECTIONS: [&str; 2] = [SECTIONS, LOCKS];

/// Whether a point is unsafe while `config.<collection>` holds `document`.
pub fn marks_ddl(collection: &str, document: &[u8], selection: &Selection) -> Result<bool> {
    let Some(name) = name_in(document)? else { return Ok(false) };
    let mut marker = Marker::default();
    marker.read(collection, document)?;
    Ok(marker.is_unsafe(collection, name, selection))
}

/// A run of unsafe points, and the good ones on both sides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DdlSpan {
    /// The collection or database that was being changed.
    pub namespace: String,
    pub before: Point,
    /// `None` if the operation had not ended by the last write that was seen.
    pub after: Option<Point>,
}

impl DdlSpan {
    pub fn refusal(&self, point: Point) -> Error {
        let Self { namespace, before, after } = self;
        let hint = match after {
            Some(after) => format!("the nearest good points are {before} before it and {after} after it"),
            None => {
                format!("the nearest good point is {before}; the saved oplog ends before the operation does")
            }
        };
        Error::refused(format!(
            "{point} is inside a cluster-wide change of {namespace}, on which the shards do not yet agree"
        ))
        .with_hint(hint)
    }
}

/// The history of every set's markers.
#[derive(Debug)]
pub struct DdlSpans {
    selection: Selection,
    /// By set, collection and `_id`.
    markers: HashMap<(String, String, String), Marker>,
    ended: Vec<DdlSpan>,
}

impl DdlSpans {
    pub fn new(selection: &Selection) -> Self {
        Self { selection: selection.clone(), markers: HashMap::new(), ended: Vec::new() }
    }

    /// Takes a document of a backup's copy, before any of that set's writes.
    pub fn copied(&mut self, set: &str, collection: &str, document: &[u8]) -> Result<()> {
        self.written(set, collection, Point::MIN.next(), b'i', document, None)
    }

    /// Takes an oplog entry's `op`, `o` and `o2`. Each set's writes must come in order.
    pub fn written(
        &mut self,
        set: &str,
        collection: &str,
        point: Point,
        op: u8,
        o: &[u8],
        o2: Option<&[u8]>,
    ) -> Result<()> {
        let Some(name) = name_in(o2.filter(|_| op == b'u').unwrap_or(o))? else { return Ok(()) };
        let key = (set.to_owned(), collection.to_owned(), name.to_owned());
        let mut marker = self.markers.remove(&key).unwrap_or_default();
        match (op, raw::field(o, "diff")?) {
            (b'd', _) => marker.is_held = false,
            (b'u', Some(diff)) => {
                for section in ["u", "i"] {
                    if let Some(fields) = raw::field(diff.value, section)?.filter(|_| collection == LOCKS) {
                        marker.read(collection, fields.value)?;
                    }
                }
            }
            _ => marker.read(collection, o)?,
        }
        if marker.is_unsafe(collection, name, &self.selection) {
            marker.unsafe_since.get_or_insert(point);
        } else if let Some(since) = marker.unsafe_since.take() {
            self.ended.push(DdlSpan { namespace: name.into(), before: since.previous(), after: Some(point) });
        }
        // A lock's document stays after release, and retaking it does not log the reason again
        // if that is unchanged.
        if marker.is_held || (collection == LOCKS && op != b'd') {
            self.markers.insert(key, marker);
        }
        Ok(())
    }

    /// The run of unsafe points that `point` lies in, if it does. Operations that overlap make one run.
    pub fn around(&self, point: Point) -> Option<DdlSpan> {
        let open = self
            .markers
            .iter()
            .filter_map(|((_, _, name), marker)| Some((name, marker.unsafe_since?.previous(), None)));
        let spans = open.chain(self.ended.iter().map(|span| (&span.namespace, span.before, span.after)));
        let holding = |point: Point| {
            spans
                .clone()
                .filter(move |&(_, before, after)| before < point && after.is_none_or(|after| point < after))
        };
        let (name, mut before, mut after) = holding(point).min()?;
        while let Some((_, earlier, _)) = holding(before).next() {
            before = earlier;
        }
        while let Some((_, _, later)) = after.and_then(|after| holding(after).next()) {
            after = later;
        }
        Some(DdlSpan { namespace: display_name(name), before, after })
    }
}

/// What is known of one critical section or lock.
#[derive(Debug, Default)]
struct Marker {
    is_held: bool,
    operation: String,
    unsafe_since: Option<Point>,
}

impl Marker {
    /// Takes a whole document, or the fields that an update of a lock has set.
    fn read(&mut self, collection: &str, fields: &[u8]) -> Result<()> {
        if collection == SECTIONS {
            let is_migration = raw::path(fields, "reason.recvChunk")?.is_some();
            let command = raw::path(fields, "reason.command")?.and_then(|command| command.as_str());
            self.operation = if is_migration { "recvChunk" } else { command.unwrap_or_default() }.into();
            self.is_held = true;
            return Ok(());
        }
        if let Some(state) = raw::field(fields, "state")? {
            self.is_held = state.is_true();
        }
        if let Some(why) = raw::field(fields, "why")?.and_then(|why| why.as_str()) {
            self.operation = why.into();
        }
        Ok(())
    }

    fn is_unsafe(&self, collection: &str, name: &str, selection: &Selection) -> bool {
        let namespace = Namespace::parse(name);
        let is_database = namespace.collection().is_empty();
        let does_harm = match collection {
            // Both exempt operations change owners in one write to the config server, after the
            // documents are in place.
            SECTIONS => !matches!(&*self.operation, "recvChunk" | "createCollection"),
            // The drop of one collection locks its database too.
            _ => {
                self.operation.starts_with("dropDatabase")
                    || (self.operation.starts_with("dropCollection") && !is_database)
            }
        };
        let is_selected = if is_database {
            selection.touches_database(namespace.database())
        } else {
            namespace.purpose() == Purpose::Data && selection.contains(&namespace)
        };
        self.is_held && does_harm && is_selected
    }
}

fn name_in(document: &[u8]) -> Result<Option<&str>> {
    Ok(raw::field(document, "_id")?.and_then(|id| id.as_str()))
}

fn display_name(name: &str) -> String {
    Namespace::parse(name).logical().to_string().trim_end_matches('.').into()
}
