//! Lists what a server holds.

use bson::raw::cstr;
use bson::{RawBson, RawDocument, RawDocumentBuf, rawdoc};
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_model::{
    CollectionId, CollectionSpec, Error, ErrorKind, Namespace, Purpose, Result, Version, raw,
};

use crate::{Connection, code};

const LISTINGS_AT_ONCE: usize = 8;

/// The databases' names, and whether that is all of them or only those that the user may read.
pub async fn databases(connection: &Connection) -> Result<(Vec<String>, bool)> {
    let list = |only_authorized: bool| {
        connection.command(
            "admin",
            rawdoc! { "listDatabases": 1, "nameOnly": true, "authorizedDatabases": only_authorized },
        )
    };
    let (reply, complete) = match list(false).await {
        Err(error) if error.kind() == ErrorKind::Denied => (list(true).await?, false),
        reply => (reply?, true),
    };
    let names = raw::elements(reply.get_array("databases")?.as_bytes())
        .map(|entry| Ok(RawDocument::from_bytes(entry?.value)?.get_str("name")?.to_owned()));
    Ok((names.collect::<Result<_>>()?, complete))
}

/// The collections and views of `databases`, sorted by name. Their indexes are not filled in yet.
pub async fn collections(connection: &Connection, databases: &[String]) -> Result<Vec<CollectionSpec>> {
    Ok(list(connection, databases).await?.0)
}

/// As [`collections`], and whether `admin` was skipped: Atlas's shared tiers allow nobody to use it.
pub async fn list(connection: &Connection, databases: &[String]) -> Result<(Vec<CollectionSpec>, bool)> {
    let of = async |database: &String| match collections_of(connection, database, rawdoc! {}).await {
        Err(error) if database == "admin" && error.server_code() == Some(code::ATLAS_ERROR) => Ok(None),
        listed => listed.map(Some),
    };
    let listings: Vec<_> = databases.iter().map(of).collect();
    let listed: Vec<_> = stream::iter(listings).buffered(LISTINGS_AT_ONCE).try_collect().await?;
    let is_admin_closed = listed.iter().any(Option::is_none);
    let mut specs: Vec<CollectionSpec> = listed.into_iter().flatten().flatten().collect();
    specs.sort_by(|a, b| a.namespace.cmp(&b.namespace));
    Ok((specs, is_admin_closed))
}

/// The entries of one database that match `filter`. A time series is listed as its buckets alone.
pub async fn collections_of(
    connection: &Connection,
    database: &str,
    filter: RawDocumentBuf,
) -> Result<Vec<CollectionSpec>> {
    let entries = connection.query(database, rawdoc! { "listCollections": 1, "filter": filter }).await;
    let mut specs = Vec::new();
    for entry in
        entries.map_err(|error| error.context(format!("cannot list the collections of {database}")))?
    {
        let namespace = Namespace::new(database, entry.get_str("name")?);
        let id = raw::path(entry.as_bytes(), "info.uuid")?.and_then(CollectionId::from_element);
        let mut options = entry.get_document("options")?.to_owned();
        match (entry.get_str("type")?, id) {
            // This is the view of a time series. Its buckets collection has its own entry.
            ("timeseries", None) => continue,
            ("timeseries", Some(_)) if options.get("clusteredIndex")?.is_none() => {
                options.append(cstr!("clusteredIndex"), true);
            }
            _ => {}
        }
        specs.push(CollectionSpec { namespace, id, options, indexes: Vec::new() }.under_stored_name());
    }
    Ok(specs)
}

/// Fills in the finished indexes of `specs`, and returns the names of those still being built.
/// A collection that has been dropped since it was listed gets none.
pub async fn add_indexes(connection: &Connection, specs: &mut [CollectionSpec]) -> Result<Vec<String>> {
    let listings: Vec<_> = specs
        .iter_mut()
        .filter(|spec| !spec.is_view())
        .map(|spec| add_indexes_of(connection, spec))
        .collect();
    stream::iter(listings).buffer_unordered(LISTINGS_AT_ONCE).try_concat().await
}

async fn add_indexes_of(connection: &Connection, spec: &mut CollectionSpec) -> Result<Vec<String>> {
    let mut command = command_on(connection, "listIndexes", spec)?;
    command.append(cstr!("includeBuildUUIDs"), true);
    let entries = match connection.query(spec.namespace.database(), command).await {
        Err(error) if error.server_code() == Some(code::NAMESPACE_NOT_FOUND) => {
            // A concurrent rename can make one command miss the collection, which must not lose its indexes.
            if exists(connection, spec).await? {
                return Err(error.with_kind(ErrorKind::Unavailable));
            }
            Vec::new()
        }
        entries => entries
            .map_err(|error| error.context(format!("cannot list the indexes of {}", spec.namespace)))?,
    };
    let mut unfinished = Vec::new();
    for entry in entries {
        match entry.get_document("spec") {
            Ok(index) if entry.get("buildUUID")?.is_some() => {
                unfinished.push(format!("{} of {}", index.get_str("name")?, spec.namespace))
            }
            Ok(index) if entry.get("key")?.is_none() => spec.indexes.push(index.to_owned()),
            _ => spec.indexes.push(entry),
        }
    }
    Ok(unfinished)
}

/// Whether the collection is still there, under any name.
pub async fn exists(connection: &Connection, spec: &CollectionSpec) -> Result<bool> {
    let filter = match spec.id {
        Some(id) => rawdoc! { "info.uuid": id.to_binary() },
        None => rawdoc! { "name": spec.namespace.collection() },
    };
    Ok(!collections_of(connection, spec.namespace.database(), filter).await?.is_empty())
}

/// Starts a command on a collection, addressed by UUID where possible.
pub(crate) fn command_on(
    connection: &Connection,
    verb: &str,
    spec: &CollectionSpec,
) -> Result<RawDocumentBuf> {
    match spec.id.filter(|_| !connection.reads_by_name()) {
        Some(id) => start_command(connection, verb, spec, RawBson::from(id.to_binary())),
        None => command_by_name(connection, verb, spec),
    }
}

/// Starts a command on the collection that has the name of `spec` now. For a time series, it acts on the buckets.
pub fn command_by_name(connection: &Connection, verb: &str, spec: &CollectionSpec) -> Result<RawDocumentBuf> {
    let name =
        if needs_raw_data(connection, spec) { spec.namespace.logical() } else { spec.namespace.clone() };
    start_command(connection, verb, spec, name.collection().into())
}

fn start_command(
    connection: &Connection,
    verb: &str,
    spec: &CollectionSpec,
    subject: RawBson,
) -> Result<RawDocumentBuf> {
    let mut command = RawDocumentBuf::new();
    command.append(<&bson::raw::CStr>::try_from(verb)?, subject);
    if needs_raw_data(connection, spec) {
        command.append(cstr!("rawData"), true);
    }
    Ok(command)
}

/// Without `rawData`, a viewless time series returns measurements, not buckets. An upgrade can make a time
/// series viewless at any moment, under the same UUID. A user who reads by name may lack the right to use the
/// flag, so for that user such a change is detected after the copy.
fn needs_raw_data(connection: &Connection, spec: &CollectionSpec) -> bool {
    spec.option("timeseries").is_some()
        && connection.version() >= Version::new(8, 2, 0)
        && (spec.is_viewless()
            || (!connection.reads_by_name() && connection.version() >= Version::new(8, 3, 0)))
}

/// The definitions of the search and vector indexes of each of `specs`, as `createSearchIndexes`
/// takes them. If the listing broke off, the error says where, and the rest have none.
pub async fn search_indexes(
    connection: &Connection,
    specs: &[CollectionSpec],
) -> Result<(Vec<Vec<RawDocumentBuf>>, Option<Error>)> {
    let mut all = vec![Vec::new(); specs.len()];
    for (spec, definitions) in specs.iter().zip(&mut all) {
        let name = &spec.namespace;
        if spec.is_view()
            || spec.is_time_series()
            || spec.purpose() != Purpose::Data
            || name.database() == "admin"
        {
            continue;
        }
        let command = rawdoc! { "aggregate": name.collection(), "pipeline": [{ "$listSearchIndexes": {} }], "cursor": {} };
        match connection.query(name.database(), command).await {
            Ok(indexes) => *definitions = indexes.iter().map(search_definition).collect::<Result<_>>()?,
            Err(error) if error.server_code() == Some(code::NAMESPACE_NOT_FOUND) => {}
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            Err(error) if error.server_code().is_some_and(|code| code::NO_SEARCH.contains(&code)) => break,
            Err(error) => return Ok((all, Some(error.context(format!("from {name} on"))))),
        }
    }
    Ok((all, None))
}

fn search_definition(listed: &RawDocumentBuf) -> Result<RawDocumentBuf> {
    let mut definition = rawdoc! { "name": listed.get_str("name")? };
    if let Ok(kind) = listed.get_str("type") {
        definition.append(cstr!("type"), kind);
    }
    definition.append(cstr!("definition"), listed.get_document("latestDefinition")?);
    Ok(definition)
}

/// The cluster's settings that someone has changed, as far as the user may read them. They belong
/// to one deployment, so a backup only names them.
pub async fn changed_settings(connection: &Connection) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for collection in ["clusterParameters", "settings"] {
        let settings = match connection.query("config", rawdoc! { "find": collection }).await {
            Err(error) if error.kind() == ErrorKind::Denied => continue,
            settings => settings?,
        };
        for setting in settings {
            let has = |path| raw::path(setting.as_bytes(), path).is_ok_and(|value| value.is_some());
            names.push(match (collection, setting.get_str("_id").unwrap_or_default()) {
                // The server sets these itself.
                (_, "addOrRemoveShardInProgress" | "shardedClusterCardinalityForDirectConns") => continue,
                (_, "querySettings") if has("settingsArray.0") => "the query settings".to_owned(),
                (_, "ReadWriteConcernDefaults")
                    if has("defaultReadConcern") || has("defaultWriteConcern") =>
                {
                    "the default read and write concerns".to_owned()
                }
                (_, "querySettings" | "ReadWriteConcernDefaults") => continue,
                ("settings", name) => format!("the cluster setting {name}"),
                (_, name) => format!("the cluster parameter {name}"),
            });
        }
    }
    Ok(names)
}
