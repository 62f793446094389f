//! The commands that an oplog can hold.

use tidemark_model::{Result, raw};

use crate::Action;
use crate::entry::lacks;

/// A change of the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    Create,
    Drop,
    DropDatabase,
    /// To this database and collection.
    Rename(&'a str, &'a str),
    Modify,
    /// One index, whose spec is inline.
    CreateIndex,
    CommitIndexBuild,
    DropIndex,
    /// `emptycapped`.
    Empty,
    /// Removes documents by their place in storage, which a logical copy does not have.
    Truncate,
}

impl Command<'_> {
    /// The server's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Drop => "drop",
            Self::DropDatabase => "dropDatabase",
            Self::Rename(..) => "renameCollection",
            Self::Modify => "collMod",
            Self::CreateIndex | Self::CommitIndexBuild => "createIndexes",
            Self::DropIndex => "dropIndexes",
            Self::Empty => "emptycapped",
            Self::Truncate => "truncateRange",
        }
    }
}

/// What the command `object` does, and to which database and collection.
pub(crate) fn parse<'a>(database: &'a str, object: &'a [u8]) -> Result<(Action<'a>, &'a str, &'a str)> {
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
