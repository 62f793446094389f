//! Users and roles, restored without touching the account that the restore runs as.

use std::collections::BTreeSet;

use bson::raw::cstr;
use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};
use tidemark_model::{Error, Namespace, Result, raw};

use super::Target;
use crate::Rights;

/// Keeps commands and replies far below the server's limit on size.
const ACCOUNTS_AT_ONCE: usize = 200;

/// Roles sort first, since users refer to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccountKind {
    Role,
    User,
}

/// What the target has under an account's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Absent,
    Present,
    /// The logged-in user, or a role that it holds directly or through another.
    InUse,
}

/// A user or a role from a backup. It holds credentials, so it has no `Debug`.
#[derive(Clone)]
pub struct Account {
    pub kind: AccountKind,
    name: Name,
    document: RawDocumentBuf,
}

/// A database and a name in it.
type Name = (String, String);

impl AccountKind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Role => "role",
            Self::User => "user",
        }
    }

    /// The role `restore` can merge only from collections of these names.
    fn staging(self) -> Namespace {
        Namespace::new("admin", format!("temp{}s", self.word()))
    }

    fn name_in(self, document: &RawDocument) -> Result<Name> {
        Ok((document.get_str("db")?.to_owned(), document.get_str(self.word())?.to_owned()))
    }

    fn names_in(self, holder: &RawDocument, list: &str) -> Result<BTreeSet<Name>> {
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

    pub fn require_rights(&self, rights: &Rights) -> Result<()> {
        let create = if self.kind == AccountKind::Role { "createRole" } else { "createUser" };
        ["insert", "find", "dropCollection", create]
            .iter()
            .try_for_each(|action| rights.require(action, &self.kind.staging()))
    }
}

impl std::fmt::Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}@{}", self.kind.word(), self.name.1, self.name.0)
    }
}

impl Target {
    /// The standing of each of `accounts`.
    pub async fn standings(&self, accounts: &[Account]) -> Result<Vec<Standing>> {
        let status = self.read("admin", rawdoc! { "connectionStatus": 1 }).await?;
        let mut standings = Vec::new();
        for group in groups(accounts) {
            let kind = group[0].kind;
            let names = group.iter().map(|Account { name: (database, name), .. }| {
                let mut reference = rawdoc! { "db": &**database };
                reference
                    .append(if kind == AccountKind::Role { cstr!("role") } else { cstr!("user") }, &**name);
                reference
            });
            let names: RawArrayBuf = names.collect();
            let (command, listed, own) = match kind {
                AccountKind::Role => (rawdoc! { "rolesInfo": names }, "roles", "authenticatedUserRoles"),
                AccountKind::User => (rawdoc! { "usersInfo": names }, "users", "authenticatedUsers"),
            };
            let present = kind.names_in(&self.read("admin", command).await?, listed)?;
            let in_use = kind.names_in(status.get_document("authInfo")?, own)?;
            standings.extend(group.iter().map(|account| match &account.name {
                name if in_use.contains(name) => Standing::InUse,
                name if present.contains(name) => Standing::Present,
                _ => Standing::Absent,
            }));
        }
        Ok(standings)
    }

    /// Creates `accounts`, or replaces those that exist. Every other user and role stays as it is.
    pub async fn restore_accounts(&self, accounts: &[Account]) -> Result<()> {
        let standings = self.standings(accounts).await?;
        let having = |wanted: Standing, kind: AccountKind| -> Vec<Account> {
            let all = accounts.iter().zip(&standings);
            all.filter(|&(account, &standing)| standing == wanted && account.kind == kind)
                .map(|(account, _)| account.clone())
                .collect()
        };
        self.merge(&having(Standing::Absent, AccountKind::Role), false).await?;
        // Dropping a role would take it from the users that only the target has.
        for Account { name: (database, name), document, .. } in having(Standing::Present, AccountKind::Role) {
            let list = |field| document.get_array(field).map(ToOwned::to_owned).unwrap_or_default();
            let update = rawdoc! {
                "updateRole": name,
                "privileges": list("privileges"),
                "roles": list("roles"),
                "authenticationRestrictions": list("authenticationRestrictions"),
            };
            self.write(&database, update).await?;
        }
        self.merge(&having(Standing::Absent, AccountKind::User), false).await?;
        self.merge(&having(Standing::Present, AccountKind::User), true).await?;

        // A merge only logs what it could not add.
        match accounts
            .iter()
            .zip(self.standings(accounts).await?)
            .find(|(_, standing)| *standing == Standing::Absent)
        {
            Some((account, _)) => Err(Error::failed(format!("the server did not add the {account}"))
                .with_hint("its log has the reason")),
            None => Ok(()),
        }
    }

    /// The server's own way to replace would also remove every account that is not in the backup.
    async fn merge(&self, accounts: &[Account], drop_users_first: bool) -> Result<()> {
        const USER_NOT_FOUND: i32 = 11;
        for group in groups(accounts) {
            let (kind, staging) = (group[0].kind, group[0].kind.staging());
            let merge = async {
                self.drop_collection(&staging).await?;
                let mut insert = self.begin_insert(&staging, false, 0);
                group.iter().for_each(|account| insert.push(account.document.as_bytes()));
                self.insert(&staging, &insert.finish()?).await?;
                for Account { name: (database, name), .. } in if drop_users_first { group } else { &[] } {
                    match self.write(database, rawdoc! { "dropUser": &**name }).await {
                        Err(error) if error.server_code() != Some(USER_NOT_FOUND) => return Err(error),
                        _ => {}
                    }
                }
                let source = |of: AccountKind| if of == kind { staging.to_string() } else { String::new() };
                let command = rawdoc! {
                    "_mergeAuthzCollections": 1,
                    "tempUsersCollection": source(AccountKind::User),
                    "tempRolesCollection": source(AccountKind::Role),
                    "drop": false,
                    "db": "",
                };
                self.write("admin", command).await
            };
            // The staged credentials go whether or not the merge worked.
            merge.await.and(self.drop_collection(&staging).await)?;
        }
        Ok(())
    }
}

/// Runs of accounts of one kind, none of them empty.
fn groups(accounts: &[Account]) -> Vec<&[Account]> {
    accounts.chunk_by(|a, b| a.kind == b.kind).flat_map(|run| run.chunks(ACCOUNTS_AT_ONCE)).collect()
}
