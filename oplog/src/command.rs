//! The commands that an oplog can hold.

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
