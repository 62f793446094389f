//! Shards an empty collection on the target, and lays its chunks out before the documents come.
//!
//! It uses the router's own commands only, and never writes to `config`.

mod placement;

use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};
use tidemark_cluster::{Connection, Rights};
use tidemark_history::routing::Routing;
use tidemark_model::{
    Chunk, CollectionId, CollectionSpec, Context, Error, ErrorKind, Namespace, Result, Sharding, Version, raw,
};
use tokio::sync::Mutex;

pub use placement::{Placement, Shard, place};

const CONFLICTING_OPERATION: i32 = 117;
const NAME_BYTES_MAX: usize = 235;
const RIGHTS_HINT: &str =
    r#"sharding needs one more role: db.getSiblingDB("admin").grantRolesToUser("USER", ["clusterManager"])"#;

/// A sharded target. Make one only if some collection is to be sharded, since it needs more rights.
pub struct Presplitter {
    connection: Connection,
    shards: Vec<Shard>,
    /// A shard takes part in one migration at a time.
    moving: Mutex<()>,
}

impl Presplitter {
    /// Reads the target's shards and zones, and changes nothing.
    pub async fn new(connection: &Connection) -> Result<Self> {
        let mut presplitter =
            Self { connection: connection.clone(), shards: Vec::new(), moving: Mutex::default() };
        for entry in presplitter.find("shards", rawdoc! {}).await.map_err(refuse_if_denied)? {
            if entry.get_bool("draining").unwrap_or(false) {
                continue;
            }
            let zones = entry.get_array("tags").into_iter().flatten();
            let zones = zones.filter_map(|zone| Some(zone.ok()?.as_str()?.to_owned())).collect();
            presplitter.shards.push(Shard { name: entry.get_str("_id")?.into(), zones });
        }
        presplitter.shards.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(presplitter)
    }

    /// Refuses unless the user may shard, split and move each of `collections`, under its name on the target.
    pub fn require_rights(&self, rights: &Rights, collections: &[(Namespace, &Sharding)]) -> Result<()> {
        let require = |action, name: &Namespace| {
            rights.require(action, name).map_err(|error| error.with_hint(RIGHTS_HINT))
        };
        for (namespace, sharding) in collections {
            if namespace.to_string().len() > NAME_BYTES_MAX {
                let words = format!(
                    "the name of {} is above a sharded collection's limit of {NAME_BYTES_MAX} bytes",
                    namespace.logical()
                );
                return Err(Error::refused(words).with_hint("choose a shorter one with --rename"));
            }
            for action in ["enableSharding", "splitChunk", "moveChunk"] {
                require(action, namespace)?;
            }
            if sharding.zones.iter().any(|zone| self.has_zone(&zone.name)) {
                require("update", &Namespace::new("config", "tags"))?;
            }
        }
        Ok(())
    }

    /// The zones of `sharding` to which no shard of the target belongs. Their ranges are not restored.
    pub fn missing_zones(&self, sharding: &Sharding) -> Vec<String> {
        let mut names: Vec<_> = sharding.zones.iter().map(|zone| zone.name.clone()).collect();
        names.retain(|name| !self.has_zone(name));
        names.sort();
        names.dedup();
        names
    }

    fn has_zone(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.zones.iter().any(|zone| zone == name))
    }

    /// Shards `namespace`, which exists and is empty, as `sharding` says. One that is sharded already
    /// keeps its chunks, and gets the zones if it has the same key and no others. Returns what the
    /// target does not get.
    pub async fn presplit(
        &self,
        namespace: &Namespace,
        spec: &CollectionSpec,
        sharding: &Sharding,
        context: &Context,
    ) -> Result<Option<String>> {
        let name = namespace.logical();
        if namespace.is_buckets() && self.connection.version() < Version::new(5, 1, 0) {
            return Ok(Some(format!("the sharding of {name}: this server cannot shard a time series")));
        }
        let work = async {
            let mut tracked = self.tracked_name(namespace).await?;
            match self.layout(&tracked).await? {
                None => {
                    self.shard(namespace, spec, sharding).await?;
                    tracked = self.tracked_name(namespace).await?;
                    self.lay_out(&tracked, sharding).await?;
                }
                Some(found) if found.key != sharding.key => {
                    return Ok(Some(format!(
                        "the shard key of {name}: it keeps the one that it has on the target"
                    )));
                }
                Some(found) if found.zones.iter().any(|zone| !sharding.zones.contains(zone)) => {
                    let words = format!("the zones of {name}: it keeps those that it has on the target");
                    return Ok(Some(words).filter(|_| !sharding.zones.is_empty()));
                }
                Some(_) => {}
            }
            self.add_zones(&tracked, sharding).await.map(|()| None)
        };
        context.interruptible(work).await.map_err(|error| error.context(format!("cannot shard {name}")))
    }

    /// The cluster tracks a time series under its own name if that has no collection for its buckets.
    async fn tracked_name(&self, namespace: &Namespace) -> Result<Namespace> {
        let name = namespace.logical();
        let is_own = namespace.is_buckets()
            && !self.find("collections", rawdoc! { "_id": name.to_string() }).await?.is_empty();
        Ok(if is_own { name } else { namespace.clone() })
    }

    async fn shard(&self, namespace: &Namespace, spec: &CollectionSpec, sharding: &Sharding) -> Result<()> {
        if self.connection.version() < Version::new(6, 0, 0) {
            self.admin(rawdoc! { "enableSharding": namespace.database() }).await?;
        }
        let mut command = rawdoc! {
            "shardCollection": namespace.logical().to_string(),
            "key": key_as_given(spec, sharding)?,
            "unique": sharding.unique,
        };
        if spec.option("collation").is_some() {
            command.append(cstr!("collation"), rawdoc! { "locale": "simple" });
        }
        self.admin(command).await
    }

    async fn lay_out(&self, namespace: &Namespace, sharding: &Sharding) -> Result<()> {
        let present = self.chunks(namespace).await?;
        let wanted = place(sharding, &self.shards, &present)?;
        if wanted.is_empty() {
            return Ok(());
        }
        for Placement { min, .. } in &wanted {
            // A split that was made but not acknowledged fails when it is repeated, so look first.
            let split = || async {
                if self.chunks(namespace).await?.iter().any(|chunk| placement::is_same(&chunk.min, min)) {
                    return Ok(());
                }
                self.admin_once(rawdoc! { "split": namespace.to_string(), "middle": min.clone() }).await
            };
            self.connection.backoff().retry(split).await?;
        }
        for chunk in self.chunks(namespace).await? {
            let Some(home) = placement::home_of(&wanted, &chunk.min).filter(|home| *home != chunk.shard)
            else {
                continue;
            };
            // Before 6.0.3 the balancer moves empty chunks too, and their donor cannot take them back yet.
            if placement::owner_of(&present, &chunk.min) == Some(home) {
                continue;
            }
            let command = rawdoc! {
                "moveChunk": namespace.to_string(),
                "bounds": [chunk.min, chunk.max],
                "to": home,
                // Otherwise the range could not come back to its donor for a quarter of an hour.
                "_waitForDelete": true,
            };
            let _alone = self.moving.lock().await;
            self.admin(command).await?;
        }
        Ok(())
    }

    async fn add_zones(&self, namespace: &Namespace, sharding: &Sharding) -> Result<()> {
        for zone in sharding.zones.iter().filter(|zone| self.has_zone(&zone.name)) {
            let command = rawdoc! {
                "updateZoneKeyRange": namespace.to_string(),
                "min": zone.min.clone(),
                "max": zone.max.clone(),
                "zone": &*zone.name,
            };
            self.admin(command).await.map_err(|error| error.context(format!("zone {}", zone.name)))?;
        }
        Ok(())
    }

    /// How the target has the collection now; `None` if it is not sharded.
    async fn layout(&self, namespace: &Namespace) -> Result<Option<Sharding>> {
        let name = namespace.to_string();
        let mut routing = Routing::default();
        let Some(entry) = self.find("collections", rawdoc! { "_id": &*name }).await?.pop() else {
            return Ok(None);
        };
        routing.add("collections", entry.as_bytes())?;
        let chunks = match raw::field(entry.as_bytes(), "uuid")?.and_then(CollectionId::from_element) {
            Some(id) if entry.get("timestamp")?.is_some() => rawdoc! { "uuid": id.to_binary() },
            _ => rawdoc! { "ns": &*name },
        };
        for (collection, filter) in [("chunks", chunks), ("tags", rawdoc! { "ns": &*name })] {
            for document in self.find(collection, filter).await? {
                routing.add(collection, document.as_bytes())?;
            }
        }
        // The routing table keeps every time series under the name of its buckets.
        let is_series = entry.get("timeseriesFields")?.is_some();
        routing.sharding(&if is_series { namespace.buckets() } else { namespace.clone() }, 0)
    }

    async fn chunks(&self, namespace: &Namespace) -> Result<Vec<Chunk>> {
        let layout = self.layout(namespace).await?;
        Ok(layout.ok_or_else(|| Error::failed("it was dropped or unsharded meanwhile"))?.chunks)
    }

    /// Reads at one point, so that a concurrent split by the balancer is seen whole or not at all.
    async fn find(&self, collection: &str, filter: RawDocumentBuf) -> Result<Vec<RawDocumentBuf>> {
        let command =
            rawdoc! { "find": collection, "filter": filter, "readConcern": { "level": "snapshot" } };
        self.connection.backoff().retry(|| self.connection.query("config", command.clone())).await
    }

    async fn admin(&self, command: RawDocumentBuf) -> Result<()> {
        self.connection.backoff().retry(|| self.admin_once(command.clone())).await
    }

    async fn admin_once(&self, command: RawDocumentBuf) -> Result<()> {
        self.connection.command("admin", command).await.map(drop).map_err(|error| match error.server_code() {
            Some(CONFLICTING_OPERATION) => error.with_kind(ErrorKind::Unavailable),
            _ if error.kind() == ErrorKind::Denied => error.with_hint(RIGHTS_HINT),
            _ => error,
        })
    }
}

fn refuse_if_denied(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Denied => {
            Error::refused("the user may not read the target's shards").with_hint(RIGHTS_HINT)
        }
        _ => error,
    }
}

/// The key as `shardCollection` takes it: for a time series, in the fields of its measurements.
fn key_as_given(spec: &CollectionSpec, sharding: &Sharding) -> Result<RawDocumentBuf> {
    if !spec.is_time_series() {
        return Ok(sharding.key.clone());
    }
    let meta = raw::path(spec.options.as_bytes(), "timeseries.metaField")?.and_then(|field| field.as_str());
    let mut key = Vec::new();
    let start = raw::open_document(&mut key);
    for part in raw::elements(sharding.key.as_bytes()) {
        let part = part?;
        let name = match (part.name.strip_prefix(b"control.min."), part.name.strip_prefix(b"meta"), meta) {
            (Some(time), ..) => time.to_vec(),
            (_, Some(rest), Some(meta)) => [meta.as_bytes(), rest].concat(),
            _ => part.name.to_vec(),
        };
        raw::push_element(&mut key, part.kind, &name, part.value);
    }
    raw::close_document(&mut key, start);
    Ok(RawDocumentBuf::from_bytes(key)?)
}
