//! Users and roles, added or updated in place. Dropping a user would end its logins.

use std::collections::{BTreeMap, BTreeSet};

use bson::raw::{CStr, cstr};
use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::{Account, AccountKind, AccountName, Layout, Namespace, Result, raw};

use super::standing::groups;
use super::{Standing, Target};
use crate::Rights;

impl Target {
    /// Creates `accounts`, or updates those that exist. Every other user and role stays as it is.
    /// Returns what went wrong with single accounts.
    pub async fn restore_accounts(&self, accounts: &[Account]) -> Result<Vec<String>> {
        let standings = self.standings(accounts).await?;
        let is_routed = self.connection.layout() == Layout::Sharded;
        let mut causes = BTreeMap::new();
        for kind in [AccountKind::Role, AccountKind::User] {
            let of_kind = || accounts.iter().zip(&standings).filter(|(account, _)| account.kind == kind);
            let absent = of_kind().filter(|(_, standing)| **standing == Standing::Absent);
            let absent: Vec<Account> = absent.map(|(account, _)| account.clone()).collect();
            match (is_routed, kind) {
                (false, _) => self.merge(&absent).await?,
                (true, AccountKind::Role) => self.create_roles(absent, &mut causes).await?,
                // mongos drops nothing in `admin`, so a merge would leave the staged credentials behind.
                (true, AccountKind::User) => {
                    for group in groups(&absent) {
                        self.insert_accounts(&stored_users(), group).await?;
                    }
                }
            }
            for (account, &standing) in of_kind() {
                note_refusal(account, self.update_account(account, standing).await, &mut causes)?;
            }
        }

        // A merge only logs what it could not add.
        let standings = accounts.iter().zip(self.standings(accounts).await?);
        let wrong =
            standings.filter(|(_, standing)| *standing != Standing::Same).map(|(account, standing)| {
                let fault =
                    if standing == Standing::Absent { "was not added" } else { "differs from the backup's" };
                let cause =
                    causes.get(&account.to_string()).map_or("the server's log may say why", String::as_str);
                format!("the {account} {fault}: {cause}")
            });
        Ok(wrong.collect())
    }

    async fn update_account(&self, account: &Account, standing: Standing) -> Result<()> {
        let (database, name) = (&*account.name.0, &*account.name.1);
        if matches!(standing, Standing::Absent | Standing::Same) {
            return Ok(());
        }
        if account.kind == AccountKind::Role {
            return self.write(database, role_command(account, cstr!("updateRole"))).await.map(drop);
        }
        if standing == Standing::OtherPassword {
            // No command accepts stored credentials. The user keeps its id, since its open
            // logins depend on that.
            let change = rawdoc! { "$set": { "credentials": account.document.get_document("credentials")?.to_owned() } };
            let update = rawdoc! { "q": { "user": name, "db": database }, "u": change };
            self.write("admin", rawdoc! { "update": "system.users", "updates": [update] }).await?;
        }
        // This also makes mongos forget the old credentials.
        let list = |field| account.document.get_array(field).map(ToOwned::to_owned).unwrap_or_default();
        let mut command = rawdoc! {
            "updateUser": name,
            "roles": list("roles"),
            "authenticationRestrictions": list("authenticationRestrictions"),
        };
        let data = account.document.get_document("customData").map(ToOwned::to_owned);
        let found = self.read(database, rawdoc! { "usersInfo": name }).await?;
        if data.is_ok() || raw::path(found.as_bytes(), "users.0.customData")?.is_some() {
            command.append(cstr!("customData"), data.unwrap_or_default());
        }
        self.write(database, command).await.map(drop)
    }

    /// Removes those of `accounts` that exist.
    pub async fn drop_accounts(&self, accounts: &[Account]) -> Result<()> {
        const USER_OR_ROLE_NOT_FOUND: [i32; 2] = [11, 31];
        for Account { kind, name: (database, name), .. } in accounts {
            let command = match kind {
                AccountKind::Role => rawdoc! { "dropRole": &**name },
                AccountKind::User => rawdoc! { "dropUser": &**name },
            };
            match self.write(database, command).await {
                Err(error)
                    if !error.server_code().is_some_and(|code| USER_OR_ROLE_NOT_FOUND.contains(&code)) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds the accounts that the target lacks.
    async fn merge(&self, accounts: &[Account]) -> Result<()> {
        for group in groups(accounts) {
            let kind = group[0].kind;
            let staging = staging(group[0].kind);
            let merge = async {
                self.drop_collection(&staging).await?;
                self.insert_accounts(&staging, group).await?;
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
            // Drop the staged credentials whether or not the merge worked.
            merge.await.and(self.drop_collection(&staging).await)?;
        }
        Ok(())
    }

    /// Used through mongos instead of a merge. Each role is created after those that it inherits from.
    async fn create_roles(&self, mut waiting: Vec<Account>, causes: &mut Causes) -> Result<()> {
        while !waiting.is_empty() {
            let missing: BTreeSet<AccountName> = waiting.iter().map(|role| role.name.clone()).collect();
            for role in std::mem::take(&mut waiting) {
                if !AccountKind::Role.names_in(&role.document, "roles")?.is_disjoint(&missing) {
                    waiting.push(role);
                    continue;
                }
                let created = self.write(&role.name.0, role_command(&role, cstr!("createRole"))).await;
                note_refusal(&role, created.map(drop), causes)?;
            }
            if waiting.len() == missing.len() {
                let circle = || "it inherits from roles that form a circle".to_owned();
                causes.extend(waiting.drain(..).map(|role| (role.to_string(), circle())));
            }
        }
        Ok(())
    }

    async fn insert_accounts(&self, namespace: &Namespace, accounts: &[Account]) -> Result<()> {
        let mut insert = self.begin_insert(namespace, false, 0);
        accounts.iter().for_each(|account| insert.push(account.document.as_bytes()));
        self.insert(namespace, &insert.finish()?).await.map(drop)
    }
}

/// Why the server refused an account, by the account's name.
type Causes = BTreeMap<String, String>;

fn note_refusal(account: &Account, outcome: Result<()>, causes: &mut Causes) -> Result<()> {
    match outcome {
        Err(error) if super::is_about_content(&error) => {
            causes.insert(account.to_string(), error.to_string());
            Ok(())
        }
        outcome => outcome,
    }
}

fn stored_users() -> Namespace {
    Namespace::new("admin", "system.users")
}

/// The role `restore` can merge only from collections of these names.
fn staging(kind: AccountKind) -> Namespace {
    Namespace::new("admin", format!("temp{}s", kind.word()))
}

/// Refuses unless the user has the rights to change the account from `standing` to what the backup has.
pub fn require_account_rights(
    account: &Account,
    standing: Standing,
    rights: &Rights,
    layout: Layout,
) -> Result<()> {
    let staging = staging(account.kind);
    let (actions, namespace) = match (standing, account.kind, layout) {
        (Standing::Same, ..) => return Ok(()),
        (Standing::OtherRights, ..) => (&["grantRole", "revokeRole"][..], staging),
        (Standing::OtherPassword, ..) => (&["update"][..], stored_users()),
        (_, AccountKind::Role, Layout::Sharded) => (&["createRole"][..], staging),
        (_, AccountKind::User, Layout::Sharded) => (&["insert"][..], stored_users()),
        (_, AccountKind::Role, _) => (&["insert", "find", "dropCollection", "createRole"][..], staging),
        (_, AccountKind::User, _) => (&["insert", "find", "dropCollection", "createUser"][..], staging),
    };
    actions.iter().try_for_each(|action| rights.require(action, &namespace))
}

/// `createRole` or `updateRole`, with all that defines a role.
fn role_command(account: &Account, verb: &CStr) -> RawDocumentBuf {
    let mut command = RawDocumentBuf::new();
    command.append(verb, &*account.name.1);
    for field in [cstr!("privileges"), cstr!("roles"), cstr!("authenticationRestrictions")] {
        command.append(field, account.document.get_array(field).map(ToOwned::to_owned).unwrap_or_default());
    }
    command
}
