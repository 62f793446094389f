//! Names the collections that a backup leaves out and that may hold a user's data.

use tidemark_model::{CollectionSpec, Namespace, Purpose};

/// What servers keep in `config`, besides `system.*` and the routing. A `*` ends a prefix.
const CONFIG_COLLECTIONS: &[&str] = &[
    "actionlog",
    "agg_temp_collections",
    "analyzeShardKeySplitPoints",
    "cache.*",
    "changelog",
    "clusterParameters",
    "csrs.indexes",
    "external_validation_keys",
    "image_collection",
    "localRenameParticipants",
    "localResharding*",
    "lockpings",
    "migrationCoordinators",
    "migrationRecipients",
    "migrations",
    "mongos",
    "movePrimaryRecipients",
    "placementHistory",
    "queryAnalyzers",
    "queryShapeRepresentativeQueries",
    "rangeDeletions",
    "rangeDeletionsForRename",
    "reshardingOperations",
    "sampledQueries",
    "sampledQueriesDiff",
    "settings",
    "shard.*",
    "shardMergeRecipients",
    "shardSplitDonors",
    "sharding_configsvr_coordinators",
    "tenantMigration*",
    "transaction_coordinators",
    "transactions",
    "user_writes_critical_sections",
    "vectorClock",
    "version",
];
const LOCAL_COLLECTIONS: &[&str] =
    &["clustermanager", "me", "oplog.rs", "replset.*", "startup_log", "temp_oplog_buffer"];

/// The omission for `spec`, if its name alone keeps it out and it is not known to be the server's own.
pub(super) fn omission(spec: &CollectionSpec) -> Option<String> {
    let name = spec.namespace.logical();
    let is_among = |known: &[&str]| {
        known.iter().any(|known| match known.strip_suffix('*') {
            Some(prefix) => name.collection().starts_with(prefix),
            None => name.collection() == *known,
        })
    };
    let reason = match (spec.namespace.purpose(), name.database()) {
        // No user can create these.
        _ if name.collection().starts_with("system.")
            || name.collection().starts_with("resharding.") && spec.is_time_series() =>
        {
            return None;
        }
        (Purpose::Temporary, _) if !spec.is_flagged_temporary() => {
            "which has the name of a temporary collection"
        }
        (Purpose::Internal, "config") if is_among(CONFIG_COLLECTIONS) => return None,
        (Purpose::Internal, "local") if is_among(LOCAL_COLLECTIONS) => return None,
        (Purpose::Internal, "admin") => return None,
        (Purpose::Internal, _) if name.collection().starts_with(Namespace::CONTROL_PREFIX) => {
            "which has the name of a control collection of the agents"
        }
        (Purpose::Internal, _) => "which is in a database of the server's own",
        _ => return None,
    };
    Some(format!("{name}, {reason}"))
}
