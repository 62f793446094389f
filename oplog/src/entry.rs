//! One oplog entry, read in a single pass and without copying.

use tidemark_model::raw::{self, Element};
use tidemark_model::{CollectionId, Error, Namespace, OpTime, Point, Result};

use crate::Command;

/// The server accepts `applyOps` inside `applyOps` ten deep.
const GROUP_DEPTH_MAX: usize = 16;

/// A top-level entry: an operation, its time, and its place in a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub time: OpTime,
    pub operation: Operation<'a>,
    pub(crate) link: Link<'a>,
}

/// What ties an entry to the other entries of its transaction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Link<'a> {
    /// Empty for a batched write.
    pub session: &'a [u8],
    pub number: i64,
    pub previous: Point,
    /// Set on writes that are grouped for speed, whose `previous` may be another statement.
    pub grouping: Option<i64>,
}

/// An entry's own operation, or one inside its `applyOps`.
#[derive(Clone, Copy, Debug)]
pub struct Operation<'a> {
    pub action: Action<'a>,
    pub database: &'a str,
    /// For a command, the collection that it names; empty if it names none.
    pub collection: &'a str,
    pub collection_id: Option<CollectionId>,
    /// Whether the write is the server's own migration or cleanup, not a user's.
    pub is_migration: bool,
    /// The whole entry or array item.
    pub bytes: &'a [u8],
    /// `o`: the document, the change or the command.
    pub object: &'a [u8],
    /// `o2`: for an update, what selects the document.
    pub target: &'a [u8],
    depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action<'a> {
    Insert,
    /// A replacement, a diff or modifiers.
    Update,
    Delete,
    /// A change of the catalog.
    Command(Command<'a>),
    /// `applyOps`, with the array of its operations.
    Group(&'a [u8]),
    Commit,
    Abort,
    /// A no-op, or upkeep that changes no document and no definition.
    Nothing,
    /// An `op` or a command that this release does not know, by name.
    Unknown(&'a str),
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut point = None;
        let mut term = -1;
        let mut link = Link::default();
        let operation = Operation::parse_with(bytes, |field| match field.name {
            b"ts" => point = field.as_point(),
            b"t" => term = field.as_integer().unwrap_or(-1),
            b"lsid" => link.session = field.value,
            b"txnNumber" => link.number = field.as_integer().unwrap_or_default(),
            b"multiOpType" => link.grouping = field.as_integer(),
            b"prevOpTime" => {
                link.previous = OpTime::of(field.value).map(|time| time.point).unwrap_or_default();
            }
            _ => {}
        })?;
        let point = point.ok_or_else(|| Error::damaged("an oplog entry has no timestamp"))?;
        Ok(Self { time: OpTime { point, term }, operation, link })
    }

    /// The id of the client's session and its transaction number. Retryable writes have them too.
    pub fn session(&self) -> Option<(bson::Uuid, i64)> {
        let session = Some(self.link.session).filter(|session| !session.is_empty())?;
        let id = CollectionId::from_element(raw::field(session, "id").ok()??)?;
        Some((bson::Uuid::from_bytes(id.0), self.link.number))
    }
}

impl<'a> Operation<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::parse_with(bytes, |_| ())
    }

    #[inline]
    fn parse_with(bytes: &'a [u8], mut other: impl FnMut(Element<'a>)) -> Result<Self> {
        let mut op = None;
        let mut namespace = "";
        let mut collection_id = None;
        let mut is_migration = false;
        let (mut object, mut target): (&[u8], &[u8]) = (&[], &[]);
        for field in raw::elements(bytes) {
            let field = field?;
            match field.name {
                b"op" => op = field.as_str(),
                b"ns" => namespace = field.as_str().ok_or_else(|| lacks("a readable namespace"))?,
                b"ui" => collection_id = CollectionId::from_element(field),
                b"o" => object = field.as_document().unwrap_or_default(),
                b"o2" => target = field.as_document().unwrap_or_default(),
                b"fromMigrate" => is_migration = field.is_true(),
                _ => other(field),
            }
        }
        let (mut database, mut collection) = namespace.split_once('.').unwrap_or((namespace, ""));
        let action = match op.ok_or_else(|| lacks("an op"))? {
            "i" => Action::Insert,
            "u" => Action::Update,
            "d" => Action::Delete,
            "c" => {
                let action;
                (action, database, collection) = parse_command(database, object)?;
                action
            }
            // The last four write to storage that lies outside every collection.
            "n" | "ci" | "cu" | "cd" | "km" => Action::Nothing,
            unknown => Action::Unknown(unknown),
        };
        Ok(Self {
            action,
            database,
            collection,
            collection_id,
            is_migration,
            bytes,
            object,
            target,
            depth: 0,
        })
    }

    pub fn namespace(&self) -> Namespace {
        Namespace::new(self.database, self.collection)
    }

    /// The `_id` of the document that an insert, update or delete writes.
    #[inline]
    pub fn document_id(&self) -> Result<Element<'a>> {
        let holder = if matches!(self.action, Action::Update) { self.target } else { self.object };
        raw::field(holder, "_id")?.ok_or_else(|| lacks("an _id").context(self.namespace()))
    }

    /// One item of this group's array.
    pub(crate) fn member(&self, item: Element<'a>) -> Result<Self> {
        if self.depth == GROUP_DEPTH_MAX {
            return Err(Error::damaged(format!("applyOps is nested over {GROUP_DEPTH_MAX} deep")));
        }
        let member = Self::parse(item.as_document().unwrap_or_default())?;
        Ok(Self { is_migration: member.is_migration || self.is_migration, depth: self.depth + 1, ..member })
    }

    /// Visits the writes and commands in order, with groups opened. Fails on what is unknown.
    #[inline]
    pub fn for_each(&self, visit: &mut impl FnMut(&Operation<'a>) -> Result<()>) -> Result<()> {
        match self.action {
            Action::Group(items) => {
                raw::elements(items).try_for_each(|item| self.member(item?)?.for_each(visit))
            }
            Action::Nothing | Action::Commit | Action::Abort => Ok(()),
            Action::Unknown(name) => {
                Err(unknown(format_args!("the operation {name:?} on {}", self.database)))
            }
            _ => visit(self),
        }
    }
}

#[cold]
pub(crate) fn lacks(what: &str) -> Error {
    Error::damaged(format!("an oplog entry lacks {what}"))
}

#[cold]
pub(crate) fn unknown(what: impl std::fmt::Display) -> Error {
    Error::failed(format!("the oplog holds {what}, which this release cannot fold"))
        .with_hint("earlier points can be restored; take a new backup for later ones, or upgrade Tidemark")
}

/// What the command `object` does, and to which database and collection.
fn parse_command<'a>(database: &'a str, object: &'a [u8]) -> Result<(Action<'a>, &'a str, &'a str)> {
    let first = raw::elements(object).next().ok_or_else(|| lacks("a command"))??;
    let name = std::str::from_utf8(first.name).map_err(|_| lacks("a readable command"))?;
    let subject = first.as_str().unwrap_or_default();
    let split = |full: &'a str| full.split_once('.').ok_or_else(|| lacks("a full namespace"));
    let on_full_name = |command| {
        split(subject).map(|(database, collection)| (Action::Command(command), database, collection))
    };
    let action = match name {
        "applyOps" => Action::Group(first.as_document().ok_or_else(|| lacks("an array in applyOps"))?),
        "commitTransaction" => Action::Commit,
        "abortTransaction" => Action::Abort,
        "create" => Action::Command(Command::Create),
        "drop" => Action::Command(Command::Drop),
        "dropDatabase" => Action::Command(Command::DropDatabase),
        "collMod" => Action::Command(Command::Modify),
        "createIndexes" => Action::Command(Command::CreateIndex),
        "commitIndexBuild" => Action::Command(Command::CommitIndexBuild),
        "dropIndexes" | "dropIndex" | "deleteIndexes" | "deleteIndex" => Action::Command(Command::DropIndex),
        "emptycapped" => Action::Command(Command::Empty),
        "truncateRange" => return on_full_name(Command::Truncate),
        "renameCollection" => {
            let to = split(raw::field(object, "to")?.and_then(|to| to.as_str()).unwrap_or_default())?;
            return on_full_name(Command::Rename(to.0, to.1));
        }
        // An index exists from its commit, and the rest is the server's own bookkeeping.
        "startIndexBuild"
        | "abortIndexBuild"
        | "dbCheck"
        | "dropIdent"
        | "invalidateCollectionMetadata"
        | "setMultikeyMetadata"
        | "createDatabaseMetadata"
        | "dropDatabaseMetadata"
        | "modifyCollectionShardingIndexCatalog" => Action::Nothing,
        // A backup holds a time series in one form, whichever the server keeps it in.
        "upgradeDowngradeViewlessTimeseries" => Action::Nothing,
        _ => Action::Unknown(name),
    };
    Ok((action, database, subject))
}
