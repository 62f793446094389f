//! Users and roles as a server stores them.

use std::collections::BTreeSet;

use bson::{RawDocument, RawDocumentBuf};

use crate::{Namespace, Result, raw};

/// Roles sort first, since users refer to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccountKind {
    Role,
    User,
}

/// A user or a role from a backup. It holds credentials, so it has no `Debug`.
#[derive(Clone)]
pub struct Account {
    pub kind: AccountKind,
    pub name: AccountName,
    pub document: RawDocumentBuf,
}

/// A database and a name in it.
pub type AccountName = (String, String);

impl AccountKind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Role => "role",
            Self::User => "user",
        }
    }

    pub fn name_in(self, document: &RawDocument) -> Result<AccountName> {
        Ok((document.get_str("db")?.to_owned(), document.get_str(self.word())?.to_owned()))
    }

    pub fn names_in(self, holder: &RawDocument, list: &str) -> Result<BTreeSet<AccountName>> {
        raw::elements(holder.get_array(list)?.as_bytes())
            .map(|item| self.name_in(RawDocument::from_bytes(item?.value)?))
            .collect()
    }
}

impl Account {
    /// A document of `admin.system.users` or `admin.system.roles`.
    pub fn new(collection: &Namespace, document: &[u8]) -> Result<Self> {
        let kind =
            if collection.collection() == "system.roles" { AccountKind::Role } else { AccountKind::User };
        let document = raw::to_owned(document)?;
        Ok(Self { kind, name: kind.name_in(&document)?, document })
    }

    pub fn database(&self) -> &str {
        &self.name.0
    }

    /// Whether this account is granted the role `other`.
    pub fn holds(&self, other: &Self) -> bool {
        other.kind == AccountKind::Role
            && AccountKind::Role
                .names_in(&self.document, "roles")
                .is_ok_and(|roles| roles.contains(&other.name))
    }
}

impl std::fmt::Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}@{}", self.kind.word(), self.name.1, self.name.0)
    }
}
