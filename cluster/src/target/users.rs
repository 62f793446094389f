//! Users and roles, restored without touching the account that the restore runs as.

use std::collections::BTreeSet;

use bson::raw::{CStr, cstr};
use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};
use tidemark_model::{Error, Namespace, Result, raw};

use super::Target;
use crate::{Rights, Topology};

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

    pub fn require_rights(&self, rights: &Rights, layout: Topology) -> Result<()> {
        let staging = self.kind.staging();
        let (actions, namespace) = match (self.kind, layout) {
            (AccountKind::Role, Topology::Sharded) => (&["createRole"][..], staging),
            (AccountKind::User, Topology::Sharded) => (&["insert"][..], stored_users()),
            (AccountKind::Role, _) => (&["insert", "find", "dropCollection", "createRole"][..], staging),
            (AccountKind::User, _) => (&["insert", "find", "dropCollection", "createUser"][..], staging),
        };
        actions.iter().try_for_each(|action| rights.require(action, &namespace))
    }

    /// `createRole` or `updateRole`, with all that defines this role.
    fn role_command(&self, verb: &CStr) -> RawDocumentBuf {
        let mut command = RawDocumentBuf::new();
        command.append(verb, &*self.name.1);
        for field in [cstr!("privileges"), cstr!("roles"), cstr!("authenticationRestrictions")] {
            command.append(field, self.document.get_array(field).map(ToOwned::to_owned).unwrap_or_default());
        }
        command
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
        let is_routed = self.connection.layout() == Topology::Sharded;
        let new_roles = having(Standing::Absent, AccountKind::Role);
        if is_routed {
            self.create_roles(new_roles).await?
        } else {
            self.merge(&new_roles, false).await?
        }
        // Dropping a role would take it from the users that only the target has.
        for role in having(Standing::Present, AccountKind::Role) {
            self.write(&role.name.0, role.role_command(cstr!("updateRole"))).await?;
        }
        for standing in [Standing::Absent, Standing::Present] {
            let (users, replaces) = (having(standing, AccountKind::User), standing == Standing::Present);
            if is_routed {
                self.insert_users(&users, replaces).await?
            } else {
                self.merge(&users, replaces).await?
            }
        }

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
        for group in groups(accounts) {
            let (kind, staging) = (group[0].kind, group[0].kind.staging());
            let merge = async {
                self.drop_collection(&staging).await?;
                self.insert_accounts(&staging, group).await?;
                if drop_users_first {
                    self.drop_users(group).await?;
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

    /// In place of a merge through mongos, which drops nothing in `admin` and so would leave the
    /// staged credentials behind.
    async fn insert_users(&self, users: &[Account], drop_users_first: bool) -> Result<()> {
        for group in groups(users) {
            if drop_users_first {
                self.drop_users(group).await?;
            }
            self.insert_accounts(&stored_users(), group).await?;
        }
        Ok(())
    }

    /// In place of a merge through mongos too. Each role comes after those that it inherits from.
    async fn create_roles(&self, mut waiting: Vec<Account>) -> Result<()> {
        const ROLE_EXISTS: i32 = 51002;
        while !waiting.is_empty() {
            let missing: BTreeSet<Name> = waiting.iter().map(|role| role.name.clone()).collect();
            for role in std::mem::take(&mut waiting) {
                if !AccountKind::Role.names_in(&role.document, "roles")?.is_disjoint(&missing) {
                    waiting.push(role);
                    continue;
                }
                match self.write(&role.name.0, role.role_command(cstr!("createRole"))).await {
                    Err(error) if error.server_code() != Some(ROLE_EXISTS) => {
                        return Err(error.context(format!("cannot create the {role}")));
                    }
                    _ => {}
                }
            }
            if waiting.len() == missing.len() {
                return Err(Error::failed(format!(
                    "the {} inherits from roles that form a circle",
                    waiting[0]
                ))
                .with_hint("create that role by hand, and run again with --resume"));
            }
        }
        Ok(())
    }

    async fn insert_accounts(&self, namespace: &Namespace, accounts: &[Account]) -> Result<()> {
        let mut insert = self.begin_insert(namespace, false, 0);
        accounts.iter().for_each(|account| insert.push(account.document.as_bytes()));
        self.insert(namespace, &insert.finish()?).await.map(drop)
    }

    async fn drop_users(&self, users: &[Account]) -> Result<()> {
        const USER_NOT_FOUND: i32 = 11;
        for Account { name: (database, name), .. } in users {
            match self.write(database, rawdoc! { "dropUser": &**name }).await {
                Err(error) if error.server_code() != Some(USER_NOT_FOUND) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

fn stored_users() -> Namespace {
    Namespace::new("admin", "system.users")
}

/// Runs of accounts of one kind, none of them empty.
fn groups(accounts: &[Account]) -> Vec<&[Account]> {
    accounts.chunk_by(|a, b| a.kind == b.kind).flat_map(|run| run.chunks(ACCOUNTS_AT_ONCE)).collect()
}
