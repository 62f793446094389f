//! How the target's users and roles compare with a backup's.

use std::collections::{BTreeMap, BTreeSet};

use bson::raw::cstr;
use bson::{RawArrayBuf, RawDocument, rawdoc};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Account, AccountKind, Result};

use super::Target;
use super::inspect::if_allowed;

/// Keeps commands and replies far below the server's limit on size.
const ACCOUNTS_AT_ONCE: usize = 200;

/// How the target's user or role compares with the backup's account of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Absent,
    Same,
    /// The rights differ. For a user, the password is the same.
    OtherRights,
    OtherPassword,
}

impl Target {
    /// The standing of each of `accounts`.
    pub async fn standings(&self, accounts: &[Account]) -> Result<Vec<Standing>> {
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
            let (mut command, list) = match kind {
                AccountKind::Role => (rawdoc! { "rolesInfo": names, "showPrivileges": true }, "roles"),
                AccountKind::User => (rawdoc! { "usersInfo": names, "showCredentials": true }, "users"),
            };
            command.append(cstr!("showAuthenticationRestrictions"), true);
            let reply = self.read("admin", command).await?;
            let mut present = BTreeMap::new();
            for item in raw::elements(reply.get_array(list)?.as_bytes()) {
                let document = item?.value;
                present.insert(kind.name_in(RawDocument::from_bytes(document)?)?, document);
            }
            for account in group {
                let saved = account.document.as_bytes();
                standings.push(match present.get(&account.name) {
                    None => Standing::Absent,
                    Some(found) if password(found)? != password(saved)? => Standing::OtherPassword,
                    Some(found) if rights(kind, found)? != rights(kind, saved)? => Standing::OtherRights,
                    Some(_) => Standing::Same,
                });
            }
        }
        Ok(standings)
    }

    /// For each of `accounts`: whether it is the logged-in user, or a role that this one holds.
    pub async fn are_in_use(&self, accounts: &[Account]) -> Result<Vec<bool>> {
        let status = self.read("admin", rawdoc! { "connectionStatus": 1 }).await?;
        let info = status.get_document("authInfo")?;
        let users = AccountKind::User.names_in(info, "authenticatedUsers")?;
        let roles = AccountKind::Role.names_in(info, "authenticatedUserRoles")?;
        let own = |account: &Account| if account.kind == AccountKind::User { &users } else { &roles };
        Ok(accounts.iter().map(|account| own(account).contains(&account.name)).collect())
    }

    /// The database and name of each user that is not among `accounts`, if the user may list them.
    pub async fn other_users(&self, accounts: &[Account]) -> Result<Vec<(String, String)>> {
        // The role `restore` may read these, and may not ask `usersInfo` about all databases.
        let find = rawdoc! { "find": "system.users", "projection": { "user": 1, "db": 1 } };
        let users = self.connection.backoff().retry(|| self.connection.query("admin", find.clone())).await;
        let users = if_allowed(users)?.unwrap_or_default();
        let mut names =
            users.iter().map(|user| AccountKind::User.name_in(user)).collect::<Result<BTreeSet<_>>>()?;
        for account in accounts.iter().filter(|account| account.kind == AccountKind::User) {
            names.remove(&account.name);
        }
        Ok(names.into_iter().collect())
    }
}

fn password(account: &[u8]) -> Result<Option<Vec<u8>>> {
    raw::field(account, "credentials")?.map(unordered).transpose()
}

/// Everything but the password that defines an account, normalised so that stored and listed forms are equal.
fn rights(of: AccountKind, account: &[u8]) -> Result<BTreeSet<(&'static str, Vec<u8>)>> {
    let items = |holder, name| {
        Ok::<_, tidemark_model::Error>(
            raw::elements(raw::field(holder, name)?.and_then(|list| list.as_document()).unwrap_or_default())
                .flatten(),
        )
    };
    let mut facts = BTreeSet::new();
    for role in items(account, "roles")? {
        facts.insert(("role", unordered(role)?));
    }
    for privilege in items(account, "privileges")?.filter(|_| of == AccountKind::Role) {
        let resource =
            raw::field(privilege.value, "resource")?.map(unordered).transpose()?.unwrap_or_default();
        facts.extend(
            items(privilege.value, "actions")?.map(|action| ("action", [&resource, action.value].concat())),
        );
    }
    for restriction in items(account, "authenticationRestrictions")? {
        // The server lists a role's restrictions inside one more array.
        let inner = match restriction.kind {
            kind::ARRAY => raw::elements(restriction.value).collect::<Result<_>>()?,
            _ => vec![restriction],
        };
        for restriction in inner {
            facts.insert(("restriction", unordered(restriction)?));
        }
    }
    let data = raw::field(account, "customData")?
        .filter(|data| raw::elements(data.value).flatten().next().is_some());
    facts.extend(data.map(|data| ("data", data.value.to_vec())));
    Ok(facts)
}

/// Bytes that are equal for values that differ only in the order of their parts, or the type of a number.
fn unordered(value: Element<'_>) -> Result<Vec<u8>> {
    let Some(parts) = value.as_document() else {
        return Ok(value
            .as_integer()
            .map_or_else(|| value.value.to_vec(), |number| number.to_le_bytes().to_vec()));
    };
    let mut sorted = BTreeSet::new();
    for part in raw::elements(parts) {
        let part = part?;
        let name = if value.kind == kind::ARRAY { &[] } else { part.name };
        sorted.insert([name, b"\0", &unordered(part)?].concat());
    }
    Ok(sorted.into_iter().flatten().chain([0xFF]).collect())
}

/// Runs of accounts of one kind, none of them empty.
pub(super) fn groups(accounts: &[Account]) -> Vec<&[Account]> {
    accounts.chunk_by(|a, b| a.kind == b.kind).flat_map(|run| run.chunks(ACCOUNTS_AT_ONCE)).collect()
}
