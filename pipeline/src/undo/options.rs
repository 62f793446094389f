//! What an undo is asked for, and what it reports.

use std::path::PathBuf;
use std::str::FromStr;

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_history::log::ChangeKind;
use tidemark_model::query::Query;
use tidemark_model::{Error, Moment, Namespace, Point, Result, Selection};

use crate::apply::Writer;

/// Which changes an undo takes back. It needs `between`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct UndoOptions {
    /// The name that the target must have in the repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The changes after the first moment and up to the second.
    pub between: Option<(Moment, Moment)>,
    /// The collections that they were made to.
    pub selection: Selection,
    /// Only updates, and of those only these dotted paths; empty for any change.
    pub fields: Vec<String>,
    /// What became of the document or the collection between the two moments; empty for anything.
    pub kinds: Vec<ChangeKind>,
    /// Only the documents that match this filter, in Extended JSON, before or after the changes.
    pub query: Option<String>,
    /// What to do where a later write changed the same value.
    pub on_conflict: OnConflict,
    /// A new file, for its owner only, that gets each conflict with all three versions as a line of JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conflicts_file: Option<PathBuf>,
    /// Go on even where expiry (TTL) deletes documents that come back.
    pub expire: bool,
    /// Only save the oplog, check, and report what would be done.
    pub dry_run: bool,
    /// Batches under way at once for each collection, from 1 to 64. The default is 8.
    pub writers: Option<usize>,
}

/// What an undo does where a later write changed the same value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnConflict {
    /// It leaves the whole document as it is, and reports it.
    #[default]
    Skip,
    /// It takes the value back all the same. Later writes to other fields stay.
    Overwrite,
}

impl FromStr for OnConflict {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "skip" => Ok(Self::Skip),
            "overwrite" => Ok(Self::Overwrite),
            _ => Err(Error::usage(format!("{text:?} is no way to treat a conflict"))
                .with_hint("write skip or overwrite")),
        }
    }
}

impl UndoOptions {
    /// Fails if options contradict each other or cannot be read. Every undo starts with this.
    pub fn validate(&self) -> Result<()> {
        self.moments()?;
        if let Some(field) = self.fields.iter().find(|field| field.split('.').any(str::is_empty)) {
            return Err(Error::usage(format!("--field {field:?} is no path"))
                .with_hint("write one such as price.net"));
        }
        if !self.fields.is_empty() && self.kinds.iter().any(|kind| *kind != ChangeKind::Update) {
            return Err(Error::usage("--field takes back only updates").with_hint("leave out --op"));
        }
        self.query.as_deref().map(Query::parse).transpose()?;
        Writer::check_count(self.writers)
    }

    pub(super) fn moments(&self) -> Result<(Moment, Moment)> {
        let point = |moment: Moment| moment.point().unwrap_or(Point::MAX);
        let hint =
            "give the point before the first change, then one after the last; `tidemark log` shows both";
        match self.between {
            Some((from, to)) if point(from) < point(to) => Ok((from, to)),
            Some(_) => {
                Err(Error::usage("the first moment of --between is not before the second").with_hint(hint))
            }
            None => Err(Error::usage("an undo needs --between").with_hint(hint)),
        }
    }

    pub(super) fn wants(&self, kind: ChangeKind) -> bool {
        (self.kinds.is_empty() || self.kinds.contains(&kind))
            && (self.fields.is_empty() || kind == ChangeKind::Update)
    }

    /// A query chooses documents, and so no change of a whole collection.
    pub(super) fn takes_definitions(&self) -> bool {
        self.wants(ChangeKind::Ddl) && self.query.is_none()
    }

    pub(super) fn overwrites(&self) -> bool {
        self.on_conflict == OnConflict::Overwrite
    }
}

/// What an undo did, or would do. A time series counts in buckets.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UndoReport {
    /// The target's name in the repository.
    pub deployment: String,
    /// The target's replica set name, or else its first host.
    pub target: String,
    /// The point before the changes.
    pub from: Point,
    /// The point after them.
    pub to: Point,
    /// Whether this is only a plan.
    pub dry_run: bool,
    /// The documents that were taken back, with those of the `reloaded` collections.
    pub reverted: u64,
    /// Those among them that lost a later write, by [`OnConflict::Overwrite`].
    pub overwritten: u64,
    /// The documents that were as before the changes already.
    pub already_reverted: u64,
    /// The documents that were left as they are, since a later write or the server stood in the way.
    pub conflicts: u64,
    /// The first few conflicts, in words.
    pub conflict_examples: Vec<String>,
    /// The collections with reverted documents or conflicts.
    pub collections: Vec<UndoneCollection>,
    /// The dropped collections that come back.
    pub reloaded: Vec<Namespace>,
    /// The changes of names, options, indexes and views, in words.
    pub definitions: Vec<String>,
    /// The mongosh commands that turn on the expiry that was held off.
    pub expiry_commands: Vec<String>,
    /// The changes that stay by design, or because they were not asked for.
    pub omissions: Vec<String>,
    /// What may need action, such as an expiry that is on.
    pub warnings: Vec<String>,
    /// The changes of collections, indexes and views that could not be taken back.
    pub problems: Vec<String>,
}

impl UndoReport {
    /// Whether every chosen change is taken back, apart from the `omissions`.
    pub fn is_complete(&self) -> bool {
        self.conflicts == 0 && self.problems.is_empty()
    }
}

/// What an undo does to one collection.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UndoneCollection {
    /// Its name.
    pub namespace: Namespace,
    /// The documents that come back.
    pub inserted: u64,
    /// The documents that get earlier values.
    pub updated: u64,
    /// The documents that the changes had inserted.
    pub deleted: u64,
    /// The documents that are left as they are.
    pub conflicts: u64,
}
