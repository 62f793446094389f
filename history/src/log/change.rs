//! One change, as it is kept while sorting and as users see it.

use std::fmt::{self, Display};
use std::str::FromStr;

use bson::{Document, RawDocumentBuf};
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Point, Result, raw};

use super::UnsafePoints;

/// What a change did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ChangeKind {
    /// It added a document.
    Insert,
    /// It changed or replaced a document.
    Update,
    /// It removed a document.
    Delete,
    /// It created, changed, renamed or dropped a collection, a view, an index or a database.
    Ddl,
}

impl ChangeKind {
    fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Ddl => "ddl",
        }
    }
}

impl Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ChangeKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let kinds = [Self::Insert, Self::Update, Self::Delete, Self::Ddl];
        kinds.into_iter().find(|kind| kind.name() == text).ok_or_else(|| {
            Error::usage(format!("{text:?} is no kind of change"))
                .with_hint("write insert, update, delete, or ddl for drops, renames and the like")
        })
    }
}

/// One write or command in the saved oplog.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// The first point that holds it. The changes of one transaction or batch share a point.
    pub point: Point,
    /// The point to restore to undo it.
    pub before: Point,
    /// What it did.
    pub op: ChangeKind,
    /// `database.collection`, or the name of a dropped database.
    pub namespace: String,
    /// The document's `_id`, as relaxed Extended JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<serde_json::Value>,
    /// For [`ChangeKind::Ddl`]: the server's name for the command, such as `drop`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The new name, after a rename.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<String>,
    /// For an update: the paths that it wrote. `None` where the oplog has only the whole new document.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Vec<String>>,
    /// The id of the client's session, where the oplog has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// The number of the transaction or the retryable write within that session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<i64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Found {
    pub point: Point,
    pub before: Point,
    pub kind: ChangeKind,
    pub namespace: String,
    /// `{_id: …}`, or empty.
    #[serde(with = "raw::opaque")]
    pub id: RawDocumentBuf,
    pub command: Option<String>,
    pub renamed_to: Option<String>,
    pub fields: Option<Vec<String>>,
    /// The session's id and the transaction's number.
    pub session: Option<(String, i64)>,
    /// The entry's `o` and `o2`, for a sink that wants them.
    #[serde(with = "raw::opaque_list")]
    pub write: Vec<RawDocumentBuf>,
}

impl Found {
    pub fn new(point: Point, before: Point, kind: ChangeKind, namespace: String) -> Self {
        Self {
            point,
            before,
            kind,
            namespace,
            id: RawDocumentBuf::new(),
            command: None,
            renamed_to: None,
            fields: None,
            session: None,
            write: Vec::new(),
        }
    }

    pub fn into_change(self, unsafe_points: &UnsafePoints) -> Change {
        let Self { point, before, kind, namespace, id, command, renamed_to, fields, session, .. } = self;
        // An `_id` that is not UTF-8 has no form in JSON.
        let id = Document::try_from(id.as_ref()).ok().and_then(|mut holder| holder.remove("_id"));
        let id = id.map(bson::Bson::into_relaxed_extjson);
        let before = unsafe_points.avoid(before);
        let (session, transaction) = session.unzip();
        Change { point, before, op: kind, namespace, id, command, renamed_to, fields, session, transaction }
    }
}
