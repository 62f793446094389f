//! Names of collections, and what a name says about whether it belongs in a backup.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::text::{literal_pattern, shell_word};

const BUCKETS_PREFIX: &str = "system.buckets.";
/// What follows [`Namespace::CONTROL_PREFIX`] in the names that the agents and a standby use.
const CONTROL_COLLECTIONS: [&str; 7] =
    ["agents", "locks", "follow", "jobs", "schedules", "settings", "standby"];

/// The full name of a collection or view.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Namespace {
    database: String,
    collection: String,
}

/// What a namespace is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Users' documents: saved and restored.
    Data,
    /// `admin.system.users` and `admin.system.roles`: saved, and restored on request.
    Auth,
    /// `system.views`: never copied, but its oplog entries define views.
    Views,
    /// A sharded cluster's routing metadata: saved, but never restored as collections.
    Routing,
    /// Filled by the server and then renamed: saved under any selection, restored only once renamed.
    Temporary,
    /// The server's or the agents' own state: never saved.
    Internal,
}

impl Namespace {
    /// The start of the names of the agents' control collections, in any database.
    #[doc(hidden)]
    pub const CONTROL_PREFIX: &str = "tidemark.control.";

    /// The collection `collection` of `database`.
    pub fn new(database: impl Into<String>, collection: impl Into<String>) -> Self {
        Self { database: database.into(), collection: collection.into() }
    }

    /// Splits `database.collection` at the first dot.
    pub fn parse(text: &str) -> Self {
        let (database, collection) = text.split_once('.').unwrap_or((text, ""));
        Self::new(database, collection)
    }

    /// The database's name.
    pub fn database(&self) -> &str {
        &self.database
    }

    /// The collection's name within its database.
    pub fn collection(&self) -> &str {
        &self.collection
    }

    /// The name that users know: `X` for the buckets `system.buckets.X`, else this name.
    #[must_use]
    pub fn logical(&self) -> Self {
        Self::new(&*self.database, self.collection.strip_prefix(BUCKETS_PREFIX).unwrap_or(&self.collection))
    }

    /// The buckets of the time series of this name.
    #[must_use]
    #[doc(hidden)]
    pub fn buckets(&self) -> Self {
        Self::new(&*self.database, format!("{BUCKETS_PREFIX}{}", self.logical().collection))
    }

    /// Whether this names the buckets of a time series.
    pub fn is_buckets(&self) -> bool {
        self.collection.starts_with(BUCKETS_PREFIX)
    }

    /// What selects this collection alone after `--include` or `--exclude`, quoted for the shell.
    #[doc(hidden)]
    pub fn as_argument(&self) -> String {
        shell_word(&literal_pattern(&self.logical().to_string()))
    }

    #[doc(hidden)]
    pub fn purpose(&self) -> Purpose {
        Purpose::of(&self.database, &self.collection)
    }
}

impl Purpose {
    /// Classifies a namespace by its name alone, without allocating.
    pub fn of(database: &str, collection: &str) -> Self {
        let logical = collection.strip_prefix(BUCKETS_PREFIX).unwrap_or(collection);
        match (database, collection) {
            (
                "config",
                "chunks"
                | "collections"
                | "databases"
                | "shards"
                | "tags"
                | "collection_critical_sections"
                | "locks",
            ) => Self::Routing,
            _ if is_server_database(database)
                || database.starts_with("__mdb_internal")
                || is_control(collection)
                || is_trial(logical) =>
            {
                Self::Internal
            }
            ("admin", "system.users" | "system.roles") => Self::Auth,
            (_, "system.views") => Self::Views,
            _ if is_temporary(collection, logical) => Self::Temporary,
            _ if collection != "system.js" && logical == collection && collection.starts_with("system.") => {
                Self::Internal
            }
            _ => Self::Data,
        }
    }
}

/// Whether the database belongs to one deployment, and so holds nothing that is restored.
pub fn is_server_database(name: &str) -> bool {
    matches!(name, "config" | "local")
}

fn is_control(collection: &str) -> bool {
    collection.strip_prefix(Namespace::CONTROL_PREFIX).is_some_and(|name| CONTROL_COLLECTIONS.contains(&name))
}

/// A scratch collection on which a restore tries a definition.
fn is_trial(collection: &str) -> bool {
    let rest =
        collection.strip_prefix(Namespace::CONTROL_PREFIX).and_then(|name| name.strip_prefix("trial."));
    rest.and_then(|rest| rest.split_once('.')).is_some_and(|(id, number)| {
        bson::oid::ObjectId::parse_str(id).is_ok() && number.parse::<u32>().is_ok()
    })
}

/// The names are matched in full, so that a user's `tmp_old.renameCollection` stays data.
fn is_temporary(collection: &str, logical: &str) -> bool {
    let ends_in_uuid = |name: &str, prefix: &str| {
        name.strip_prefix(prefix).is_some_and(|rest| bson::Uuid::parse_str(rest).is_ok())
    };
    // The server puts five random letters or digits between `tmp` and the dot.
    let operation = logical.strip_prefix("tmp").and_then(|rest| rest.split_at_checked(5));
    ends_in_uuid(collection, "system.resharding.")
        || ends_in_uuid(collection, "system.buckets.resharding.")
        || ends_in_uuid(logical, "tmp.agg_out.")
        || operation.is_some_and(|(random, name)| {
            random.bytes().all(|byte| byte.is_ascii_alphanumeric())
                && (name == ".renameCollection" || name.starts_with(".convertToCapped."))
        })
}

impl Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.collection)
    }
}

impl From<Namespace> for String {
    fn from(namespace: Namespace) -> Self {
        namespace.to_string()
    }
}

impl From<String> for Namespace {
    fn from(text: String) -> Self {
        Self::parse(&text)
    }
}
