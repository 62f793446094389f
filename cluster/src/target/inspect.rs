//! Reading what a target holds. The role `restore` may read little, so most answers can be unknown.

use std::slice;

use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{CollectionSpec, ErrorKind, Namespace, Result};

use super::{Target, count_in};
use crate::{Cursor, catalog};

impl Target {
    /// The database that the URI names, unless that is `admin`, where logins live.
    pub fn named_database(connection: &crate::Connection) -> Option<&str> {
        connection.options().default_database.as_deref().filter(|name| !matches!(*name, "" | "admin"))
    }

    /// The server's clock, in milliseconds since 1970.
    pub async fn clock(&self) -> Result<i64> {
        Ok(self.read("admin", rawdoc! { "hello": 1 }).await?.get_datetime("localTime")?.timestamp_millis())
    }

    /// The names of the databases that the user can see.
    pub async fn databases(&self) -> Result<Vec<String>> {
        Ok(self.connection.backoff().retry(|| catalog::databases(&self.connection)).await?.0)
    }

    /// The collections and views of `database` that match `filter`, without their indexes.
    pub async fn collections(&self, database: &str, filter: RawDocumentBuf) -> Result<Vec<CollectionSpec>> {
        let list = || catalog::collections_of(&self.connection, database, filter.clone());
        self.connection.backoff().retry(list).await
    }

    /// `spec` with its indexes, or `None` if the user may not list them.
    pub async fn with_indexes(&self, spec: &CollectionSpec) -> Result<Option<CollectionSpec>> {
        let list = || async {
            let mut spec = spec.clone();
            catalog::add_indexes(&self.connection, slice::from_mut(&mut spec)).await.map(|_| spec)
        };
        if_allowed(self.connection.backoff().retry(list).await)
    }

    /// The number of indexes beside the one on `_id`, for a user who may not list them: asking for
    /// that one changes nothing, and the reply has the count.
    pub async fn count_indexes(&self, spec: &CollectionSpec) -> Result<Option<u64>> {
        if spec.is_clustered() || spec.is_view() {
            return Ok(None);
        }
        let index = rawdoc! { "key": { "_id": 1 }, "name": "_id_" };
        let command = rawdoc! { "createIndexes": spec.namespace.collection(), "indexes": [index] };
        let reply = match self.read(spec.namespace.database(), command).await {
            Err(error) if error.kind() != ErrorKind::Unavailable => return Ok(None),
            reply => reply?,
        };
        // mongos passes on the reply of each shard.
        let shards = raw::field(reply.as_bytes(), "raw")?.map_or(&[][..], |shards| shards.value);
        let replies = raw::elements(shards).flatten().map(|shard| shard.value).chain([reply.as_bytes()]);
        let counts = replies.filter_map(|reply| raw::field(reply, "numIndexesBefore").ok()??.as_integer());
        Ok(counts.max().map(|count| (count.max(1) - 1) as u64))
    }

    /// The server's estimate of the documents, or `None` if the user may not read them.
    pub async fn estimate(&self, namespace: &Namespace) -> Result<Option<u64>> {
        let command = self.command_on(cstr!("count"), namespace, rawdoc! {});
        let reply = if_allowed(self.read(namespace.database(), command).await)?;
        reply.map(|reply| count_in(&reply, "n")).transpose()
    }

    /// The number of documents that match `filter`.
    pub async fn count(&self, namespace: &Namespace, filter: RawDocumentBuf) -> Result<u64> {
        let command = self.command_on(cstr!("count"), namespace, rawdoc! { "query": filter });
        count_in(&self.read(namespace.database(), command).await?, "n")
    }

    /// Whether there are documents, or `None` if the user may not read them.
    pub async fn holds_documents(&self, namespace: &Namespace) -> Result<Option<bool>> {
        let find = self.command_on(
            cstr!("find"),
            namespace,
            rawdoc! { "projection": { "_id": 1 }, "limit": 1, "singleBatch": true },
        );
        let reply = if_allowed(self.read(namespace.database(), find).await)?;
        reply.map(|reply| Ok(!reply.get_document("cursor")?.get_array("firstBatch")?.is_empty())).transpose()
    }

    /// Every document of a collection.
    pub async fn scan(&self, namespace: &Namespace) -> Result<Cursor> {
        // Through mongos, `local` is the weakest level that leaves orphans out.
        let find = self.command_on(cstr!("find"), namespace, rawdoc! { "readConcern": { "level": "local" } });
        self.connection.cursor(namespace.database(), find, 0).await
    }

    /// The documents, on any shard, that have one of `ids`. With `is_whole` unset, only their `_id`s.
    pub async fn find_by_id(
        &self,
        namespace: &Namespace,
        ids: &[Element<'_>],
        is_whole: bool,
    ) -> Result<Vec<RawDocumentBuf>> {
        let mut list = Vec::new();
        let start = raw::open_document(&mut list);
        for (position, id) in ids.iter().enumerate() {
            raw::push_element(&mut list, id.kind, position.to_string().as_bytes(), id.value);
        }
        raw::close_document(&mut list, start);
        let find = self.command_on(cstr!("find"), namespace, rawdoc! {
            "filter": { "_id": raw::document_of([Ok(Element { kind: kind::ARRAY, name: b"$in", value: &list })])? },
            "projection": if is_whole { rawdoc! {} } else { rawdoc! { "_id": 1 } },
            "readConcern": { "level": "local" },
        });
        self.connection.backoff().retry(|| self.connection.query(namespace.database(), find.clone())).await
    }

    /// Whether the collection is known to be unsharded, or sharded by `_id` alone.
    pub async fn keeps_ids_unique(&self, namespace: &Namespace) -> Result<bool> {
        let find = rawdoc! { "find": "collections", "filter": { "_id": namespace.to_string() } };
        let query = || self.connection.query("config", find.clone());
        let Some(entries) = if_allowed(self.connection.backoff().retry(query).await)? else {
            return Ok(false);
        };
        let Some(entry) = entries.first() else { return Ok(true) };
        Ok(raw::elements(entry.get_document("key")?.as_bytes()).flatten().all(|part| part.name == b"_id"))
    }
}

pub(super) fn if_allowed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
        outcome => outcome.map(Some),
    }
}
