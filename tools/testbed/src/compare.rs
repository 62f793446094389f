//! A byte-exact comparison of two deployments, in which the servers are the only judge.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, RawDocument, RawDocumentBuf, Timestamp, doc, rawdoc};
use futures::{StreamExt, stream};

use crate::{Deployment, format_point};

/// Collections that `traffic` drops. They may have existed at a point, though neither side lists them now.
pub(crate) const SCRATCH: [&str; 4] = ["scratch.c0", "scratch.c1", "scratch.c2", "scratch.c3"];
const UNLISTED: [&str; 5] =
    ["system.buckets.", "system.views", "system.profile", "system.resharding.", "tmp.agg_out."];

/// Requires equal collections, views, options, indexes and documents.
pub async fn assert_same(source: &Deployment, target: &Deployment) {
    let found = differences(source, target, None).await;
    assert!(found.is_empty(), "the target differs:\n{}", found.join("\n"));
}

/// Requires the target to hold the documents that the source held at `point`.
pub async fn assert_same_at(source: &Deployment, target: &Deployment, point: Timestamp) {
    let found = differences(source, target, Some(point)).await;
    assert!(found.is_empty(), "the target differs at {}:\n{}", format_point(point), found.join("\n"));
}

/// One line for each difference, starting with its namespace.
///
/// With `at`, the source is read as it was then. A server shows the past of documents only, so options
/// and indexes are left out. So are capped collections before MongoDB 8.0. Before 7.0, a collection's past
/// cannot be read once it is dropped, renamed or indexed.
pub async fn differences(source: &Deployment, target: &Deployment, at: Option<Timestamp>) -> Vec<String> {
    let (wanted, found) = futures::join!(catalog(source), catalog(target));
    let mut names: BTreeSet<&str> = wanted.keys().chain(found.keys()).map(String::as_str).collect();
    if at.is_some() {
        names.extend(SCRATCH);
    }
    let (wanted, found) = (&wanted, &found);
    let checks = names.into_iter().map(|name| async move {
        let mut lines = Vec::new();
        match (at, wanted.get(name), found.get(name)) {
            (None, None, _) => lines.push("not in the source".to_owned()),
            (None, _, None) => lines.push("missing".to_owned()),
            (_, was, is) => {
                if let (None, Some(was), Some(is)) = (at, was, is) {
                    let (was, is) = futures::join!(parts(source, name, was), parts(target, name, is));
                    lines.extend(compare_definitions(&was, &is));
                }
                lines.extend(compare_documents(source, target, name, is.or(was), at).await);
            }
        }
        lines.into_iter().map(|line| format!("{name}: {line}")).collect::<Vec<_>>()
    });
    stream::iter(checks.collect::<Vec<_>>()).buffered(4).concat().await
}

/// The collections and views outside the server's own databases, as `database.name`, sorted.
pub async fn namespaces(deployment: &Deployment) -> Vec<String> {
    catalog(deployment).await.into_keys().collect()
}

/// Each option and each field of each index, as a document that holds its exact value.
pub async fn definition(deployment: &Deployment, namespace: &str) -> BTreeMap<String, RawDocumentBuf> {
    let catalog = catalog(deployment).await;
    let entry = catalog.get(namespace).unwrap_or_else(|| panic!("{namespace} does not exist"));
    parts(deployment, namespace, entry).await
}

/// The documents of `database.name` in natural order: now, or as they were `at` a cluster time.
pub async fn documents(
    deployment: &Deployment,
    namespace: &str,
    at: Option<Timestamp>,
) -> Vec<RawDocumentBuf> {
    let (database, name) = namespace.split_once('.').unwrap();
    let mut find = doc! { "find": name };
    if let Some(at) = at {
        find.insert("readConcern", doc! { "level": "snapshot", "atClusterTime": at });
    }
    query(deployment, database, find).await
}

async fn query(deployment: &Deployment, database: &str, first: Document) -> Vec<RawDocumentBuf> {
    let mut session = deployment.client().start_session().causal_consistency(false).await.unwrap();
    let database = deployment.client().database(database);
    let mut command = first.clone();
    let mut found = Vec::new();
    loop {
        let reply = database.run_command(command).session(&mut session).as_raw().await;
        let reply = reply.unwrap_or_else(|error| panic!("{first} on {} failed: {error}", database.name()));
        let cursor = reply.get_document("cursor").unwrap();
        let batch = cursor.get_array("firstBatch").or_else(|_| cursor.get_array("nextBatch")).unwrap();
        found.extend(batch.into_iter().map(|item| item.unwrap().as_document().unwrap().to_owned()));
        let (id, namespace) = (cursor.get_i64("id").unwrap(), cursor.get_str("ns").unwrap());
        if id == 0 {
            return found;
        }
        command = doc! { "getMore": id, "collection": namespace.split_once('.').unwrap().1 };
    }
}

async fn catalog(deployment: &Deployment) -> BTreeMap<String, RawDocumentBuf> {
    let mut entries = BTreeMap::new();
    for database in deployment.databases().await {
        for entry in query(deployment, &database, doc! { "listCollections": 1 }).await {
            let name = entry.get_str("name").unwrap();
            if !UNLISTED.iter().any(|prefix| name.starts_with(prefix)) {
                entries.insert(format!("{database}.{name}"), entry);
            }
        }
    }
    entries
}

fn is_view(entry: &RawDocument) -> bool {
    entry.get_str("type").unwrap() == "view"
}

async fn parts(
    deployment: &Deployment,
    namespace: &str,
    entry: &RawDocument,
) -> BTreeMap<String, RawDocumentBuf> {
    let mut parts = BTreeMap::new();
    let mut add = |owner: &str, fields: &RawDocument| {
        // A restore leaves an index's version to the target.
        for (name, value) in fields.iter().map(Result::unwrap).filter(|(name, _)| *name != "v") {
            let mut holder = rawdoc! {};
            holder.append(name, value);
            parts.insert(format!("{owner} {name}"), holder);
        }
    };
    add("option", entry.get_document("options").unwrap());
    if !is_view(entry) {
        let (database, name) = namespace.split_once('.').unwrap();
        for index in query(deployment, database, doc! { "listIndexes": name }).await {
            add(&format!("index {}", index.get_str("name").unwrap()), &index);
        }
    }
    parts
}

fn compare_definitions(
    was: &BTreeMap<String, RawDocumentBuf>,
    is: &BTreeMap<String, RawDocumentBuf>,
) -> Vec<String> {
    let names: BTreeSet<_> = was.keys().chain(is.keys()).collect();
    let changed = names.into_iter().filter(|&name| was.get(name) != is.get(name));
    changed.map(|name| format!("{name} was {}, is {}", show(was.get(name)), show(is.get(name)))).collect()
}

async fn compare_documents(
    source: &Deployment,
    target: &Deployment,
    namespace: &str,
    entry: Option<&RawDocumentBuf>,
    at: Option<Timestamp>,
) -> Option<String> {
    let options = entry.map(|entry| entry.get_document("options").unwrap());
    let capped = options.is_some_and(|options| options.get_bool("capped").unwrap_or(false));
    if entry.is_some_and(|entry| is_view(entry)) || (capped && at.is_some() && source.version() < (8, 0)) {
        return None;
    }
    let (mut expected, actual) =
        futures::join!(documents(source, namespace, at), documents(target, namespace, None));
    let limit = options
        .and_then(|options| options.get_i32("max").map(i64::from).or_else(|_| options.get_i64("max")).ok());
    if let Some(limit) = limit.filter(|&limit| limit > 0) {
        // A point can fall between an insert and the eviction that it causes.
        expected.drain(..expected.len().saturating_sub(limit as usize));
    }
    if expected == actual {
        return None;
    }
    let mut surplus: BTreeMap<&[u8], (&RawDocumentBuf, isize)> = BTreeMap::new();
    for (side, weight) in [(&expected, -1), (&actual, 1)] {
        for document in side {
            surplus.entry(document.as_bytes()).or_insert((document, 0)).1 += weight;
        }
    }
    let [lost, extra] = [-1, 1].map(|sign| {
        let unmatched = surplus.values().filter(|(_, count)| count.signum() == sign);
        (
            unmatched.clone().map(|(_, count)| count.abs()).sum::<isize>(),
            unmatched.map(|found| found.0).next(),
        )
    });
    if lost.0 + extra.0 == 0 {
        return capped.then(|| "the capped collection is in another order".to_owned());
    }
    Some(format!(
        "of {} documents, {} are lost or changed (first: {}) and {} unexpected (first: {})",
        expected.len(),
        lost.0,
        show(lost.1),
        extra.0,
        show(extra.1)
    ))
}

fn show(document: Option<&RawDocumentBuf>) -> String {
    let Some(document) = document else { return "absent".into() };
    let text = if document.as_bytes().len() > 4096 {
        format!("{} bytes with the _id {:?}", document.as_bytes().len(), document.get("_id"))
    } else {
        Document::try_from(&**document)
            .map_or_else(|_| format!("{document:?}"), |parsed| format!("{parsed:?}"))
    };
    text.chars().take(1200).collect()
}
