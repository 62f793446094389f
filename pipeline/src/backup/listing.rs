//! The catalog that a copy starts from, and the moment that its reads are pinned to.

use bson::rawdoc;
use tidemark_cluster::scan::ReadAt;
use tidemark_cluster::{Connection, Member, ReplicaSet, catalog};
use tidemark_history::routing::Routing;
use tidemark_model::{
    CollectionSpec, Error, ErrorKind, Layout, Namespace, Point, Purpose, Result, Selection, SetRole,
    is_server_database, raw,
};
use tidemark_oplog::is_saved;

use super::checkpoint::{Checkpoint, Copying};
use super::left_out;

/// What a set holds of a selection.
pub(super) struct Listing {
    specs: Vec<CollectionSpec>,
    unfinished_indexes: Vec<String>,
    unreadable: Vec<Namespace>,
    /// What is selected and cannot be saved, as omissions.
    left_out: Vec<String>,
}

impl Listing {
    /// Lists a copy that saved oplog will be folded into, and so needs the server's temporary collections.
    pub async fn for_fold(connection: &Connection, selection: &Selection, role: SetRole) -> Result<Self> {
        let is_kept = |spec: &CollectionSpec| match spec.namespace.purpose() {
            Purpose::Views => false,
            Purpose::Routing if role == SetRole::Whole => false,
            _ => is_saved(selection, spec.namespace.database(), spec.namespace.collection()),
        };
        Self::read(connection, selection, |database| database != "local", is_kept).await
    }

    pub async fn of_data(connection: &Connection, selection: &Selection) -> Result<Self> {
        let is_wanted =
            |database: &str| selection.touches_database(database) && !is_server_database(database);
        let is_kept = |spec: &CollectionSpec| {
            matches!(spec.purpose(), Purpose::Data | Purpose::Auth) && selection.contains(&spec.namespace)
        };
        Self::read(connection, selection, is_wanted, is_kept).await
    }

    async fn read(
        connection: &Connection,
        selection: &Selection,
        is_wanted: impl Fn(&str) -> bool,
        is_kept: impl Fn(&CollectionSpec) -> bool,
    ) -> Result<Self> {
        let (databases, others): (Vec<_>, Vec<_>) =
            databases_for(connection, selection).await?.into_iter().partition(|database| is_wanted(database));
        let (mut specs, is_admin_closed) = catalog::list(connection, &databases).await?;
        let mut unwanted = Vec::new();
        for database in others.iter().filter(|database| selection.touches_database(database)) {
            match catalog::collections_of(connection, database, rawdoc! {}).await {
                Err(error) if error.kind() == ErrorKind::Denied => {}
                listed => unwanted.extend(listed?),
            }
        }
        let selected = specs.iter().chain(&unwanted).filter(|spec| selection.contains(&spec.namespace));
        let mut left_out: Vec<_> = selected.filter_map(left_out::omission).collect();
        if is_admin_closed && selection.touches_database("admin") {
            left_out.push(
                "the database admin, with the users and roles, which this service lets nobody read".into(),
            );
        }
        specs.retain(is_kept);
        // The role `readAnyDatabase` lists the collections of users and roles, and cannot read them.
        let mut unreadable = Vec::new();
        for CollectionSpec { namespace, .. } in specs.iter().filter(|spec| spec.purpose() == Purpose::Auth) {
            let probe = rawdoc! { "find": namespace.collection(), "projection": { "_id": 1 }, "limit": 1 };
            match connection.query(namespace.database(), probe).await {
                Err(error) if error.kind() == ErrorKind::Denied => unreadable.push(namespace.clone()),
                outcome => drop(outcome?),
            }
        }
        specs.retain(|spec| !unreadable.contains(&spec.namespace));
        let mut unfinished_indexes = catalog::add_indexes(connection, &mut specs).await?;
        unfinished_indexes.sort();
        Ok(Self { specs, unfinished_indexes, unreadable, left_out })
    }

    pub async fn into_checkpoint(
        self,
        connection: &Connection,
        selection: &Selection,
        role: SetRole,
        read_at: ReadAt,
        seen: Point,
    ) -> Result<Checkpoint> {
        let (search_indexes, failure) = catalog::search_indexes(connection, &self.specs).await?;
        let mut omissions = Vec::from_iter(
            failure.map(|error| format!("any search indexes, which could not be listed {error}")),
        );
        omissions.extend(self.unreadable.iter().map(|name| format!("{name}, which this user may not read")));
        omissions.extend(self.left_out);
        if role != SetRole::Shard && selection.touches_database("config") {
            omissions.extend(catalog::changed_settings(connection).await?);
        }
        for spec in &self.specs {
            let images = raw::path(spec.options.as_bytes(), "changeStreamPreAndPostImages.enabled")?;
            if images.is_some_and(|enabled| enabled.is_true()) {
                omissions.push(format!("the change stream pre-images of {}", spec.namespace));
            }
            if read_at.for_collection(spec, connection) != read_at {
                omissions.push(format!(
                    "the exact state of {}: this server has no snapshot reads of capped collections",
                    spec.namespace
                ));
            }
        }
        // With the oplog, an unfinished index build is picked up from the entry that commits it.
        if !matches!(read_at, ReadAt::MajorityAfter(_)) {
            omissions.extend(
                self.unfinished_indexes.iter().map(|name| format!("the index {name}, still being built")),
            );
        }
        let copying = |(spec, search_indexes)| Copying { search_indexes, ..Copying::new(spec) };
        let collections = self.specs.into_iter().zip(search_indexes).map(copying).collect();
        Ok(Checkpoint { role, read_at, seen, collections, oplog: None, omissions })
    }
}

/// The server's databases. It is an error if the user may not see all that `selection` could hold.
pub(crate) async fn databases_for(connection: &Connection, selection: &Selection) -> Result<Vec<String>> {
    let (databases, is_complete) = catalog::databases(connection).await?;
    if is_complete {
        return Ok(databases);
    }
    let mut visible = databases.clone();
    visible.retain(|name| selection.touches_database(name) && !is_server_database(name));
    if visible.is_empty() {
        return Err(Error::new(ErrorKind::Denied, "the user may read none of the selected databases")
            .with_hint("log in as a user with the role backup"));
    }
    let part = selection.within_databases(&visible)?;
    if part.covers(selection) {
        return Ok(databases);
    }
    Err(Error::refused(format!(
        "the user may not list every database of {}, so of {selection} it can read only {part}",
        connection.label()
    ))
    .with_hint("log in as a user with the role backup, or name each database in full with --include"))
}

/// The catalog has no snapshot reads, so it must be the same on both sides of the point.
pub(super) async fn at_snapshot(
    set: &ReplicaSet,
    member: &Member,
    selection: &Selection,
) -> Result<Checkpoint> {
    let before = Listing::of_data(&member.connection, selection).await?;
    let point = set.now().await?;
    if member.connection.layout() == Layout::ReplicaSet {
        member.catch_up(point).await?;
    }
    let after = Listing::of_data(&member.connection, selection).await?;
    if after.specs != before.specs || after.unfinished_indexes != before.unfinished_indexes {
        return Err(Error::unavailable(
            "collections or indexes keep changing, and a snapshot read cannot follow that",
        )
        .with_hint("use --consistency oplog, or --exclude the collections that change"));
    }
    before
        .into_checkpoint(&member.connection, selection, SetRole::Whole, ReadAt::Snapshot(point), point)
        .await
}

/// The shard keys, chunks and zones that mongos shows now. They only guide where a restore puts things.
pub(super) async fn routing(connection: &Connection) -> Result<Routing> {
    let mut routing = Routing::default();
    for collection in ["collections", "chunks", "tags"] {
        for document in connection.query("config", rawdoc! { "find": collection }).await? {
            routing.add(collection, document.as_bytes())?;
        }
    }
    Ok(routing)
}
