//! What to say when the arguments are not understood.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use tidemark::{Error, Result};

use crate::session::Outcome;

/// Well-known flags of mongodump, mongorestore and PBM, and what to write here.
const FOREIGN_FLAGS: &[(&[&str], &str)] = &[
    (&["--db", "-d"], "write --include DB"),
    (&["--collection", "-c"], "write --include DB.COLLECTION"),
    (&["--nsInclude", "--ns"], "write --include PATTERN"),
    (
        &["--nsExclude", "--excludeCollection", "--excludeCollectionsWithPrefix"],
        "write --exclude PATTERN, such as 'shop.tmp_*'",
    ),
    (&["--nsFrom", "--nsTo", "--ns-from", "--ns-to"], "write --rename FROM=TO, such as 'shop.*=copy.*'"),
    (
        &["--gzip", "--compression", "--compression-level"],
        "leave it out: backups are always compressed, and import recognises gzip by itself",
    ),
    (&["--oplog"], "leave it out: a backup saves the oplog by default (--consistency oplog)"),
    (
        &["--oplogReplay", "--oplogFile"],
        "leave it out: a restore includes the saved oplog, and --to POINT chooses the moment",
    ),
    (&["--oplogLimit", "--time"], "write --to POINT"),
    (
        &["--archive", "--dir", "--out", "-o"],
        "backups go to --repo LOCATION; `tidemark import` and `tidemark export` read and write mongodump's files",
    ),
    (&["--host", "--port", "--mongodb-uri"], "write --uri mongodb://HOST:PORT"),
    (
        &["--username", "-u", "-p", "--authenticationDatabase", "--authenticationMechanism"],
        "put the login in the URI: mongodb://USER:PASSWORD@HOST/?authSource=admin",
    ),
    (
        &["--password"],
        "a MongoDB password goes in the URI; the repository's goes in TIDEMARK_PASSWORD or --password-file",
    ),
    (
        &["--ssl", "--tls", "--sslCAFile", "--sslPEMKeyFile", "--tlsInsecure"],
        "put it in the URI: ?tls=true&tlsCAFile=CA.pem&tlsCertificateKeyFile=CLIENT.pem",
    ),
    (&["--readPreference"], "put readPreference in the URI, or write --node HOST:PORT or --tag NAME=VALUE"),
    (&["--numInsertionWorkersPerCollection"], "write --writers N, or leave it out"),
    (&["--dryRun"], "write --dry-run"),
    (
        &["--dumpDbUsersAndRoles", "--restoreDbUsersAndRoles", "--with-users-and-roles"],
        "users and roles are always saved, and `tidemark restore --users` restores them",
    ),
    (
        &["--numParallelCollections", "-j", "--num-parallel-collections"],
        "leave it out: the work is spread by itself; --limit-rate and --memory hold it back",
    ),
    (
        &["--maintainInsertionOrder", "--stopOnError", "--bypassDocumentValidation", "--keepIndexVersion"],
        "leave it out: a restore keeps capped order, lists each refused document and bypasses validators by itself",
    ),
    (
        &["--query", "--queryFile"],
        "a backup holds whole collections; `tidemark restore` and `tidemark export` take --query JSON",
    ),
    (
        &["--forceTableScan", "--base-snapshot", "--replset-remapping"],
        "leave it out: Tidemark works this out by itself",
    ),
    (
        &["--convertLegacyIndexes", "--fixDottedHashIndex"],
        "leave it out: a restore translates old indexes by itself",
    ),
    (&["--writeConcern"], "leave it out: a restore always waits for a majority"),
    (
        &["--viewsAsCollections"],
        "a view is saved as its definition, and its documents with the collection that it is on",
    ),
    (
        &["--noIndexRestore", "--noOptionsRestore"],
        "a restore always creates options and indexes; --no-expiry leaves out only expiry",
    ),
    (
        &["--preserveUUID"],
        "leave it out: restored collections get new UUIDs, and no oplog is replayed that needs the old ones",
    ),
    (
        &["--type"],
        "backups are always logical and full; `tidemark compact` makes one from saved oplog, and `tidemark export` takes --format",
    ),
    (&["--older-than"], "write `tidemark prune --keep-within DURATION`"),
];

/// Prints help or the version, or turns a mistake into an error.
pub fn explain(error: &clap::Error, arguments: &[OsString]) -> Result<Outcome> {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        // As with any output, a reader that has gone away is no failure.
        let _ = error.print();
        return Ok(Outcome::Status(error.exit_code() as u8));
    }
    let unknown = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let unknown = unknown.map(ToString::to_string).unwrap_or_default();
    if let Some((_, ours)) = FOREIGN_FLAGS.iter().find(|(flags, _)| flags.contains(&unknown.as_str())) {
        return Err(Error::usage(format!("{unknown} is not a flag of this command")).with_hint(ours));
    }
    let mut message = error.render().to_string();
    // A connection string in the wrong place is quoted back, and its password may hold anything.
    for uri in arguments.iter().filter_map(|argument| argument.to_str()) {
        if let Some(start) = uri.find("mongodb://").or_else(|| uri.find("mongodb+srv://")) {
            message = message.replace(&uri[start..], "mongodb://…");
        }
    }
    let mut lines = message.trim_start_matches("error: ").trim_end().lines();
    let error = Error::usage(lines.next().unwrap_or_default()).with_lines(lines);
    Err(if unknown.starts_with("mongodb") {
        error.with_hint("put --uri before the connection string")
    } else {
        error
    })
}
