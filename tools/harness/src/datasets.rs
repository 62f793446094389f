//! The data that is measured. The same name and scale give the same documents.

use bson::{Binary, RawArrayBuf, RawDocumentBuf, doc, rawdoc, spec::BinarySubtype};
use futures::{StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidemark_testbed::{
    Deployment,
    orders::{STATUSES, numbered_order, order, prose},
};

const CONNECTIONS: usize = 4;
pub const CHURN_COLLECTIONS: [&str; 4] = ["orders0", "orders1", "orders2", "orders3"];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Dataset {
    /// 2,000,000 nested documents (1 GB) with two secondary indexes
    Orders,
    /// 1,000 collections of 200 orders in 20 databases, with one secondary index each
    Tenants,
    /// 4,000 incompressible documents of 128 KiB
    Blobs,
    /// `orders`, hashed over two shards
    Shards,
    /// `orders` at ten times the size
    OrdersX10,
    /// `tenants` at ten times the size
    TenantsX10,
    /// Eight collections of sixteen incompressible documents of 15 MiB
    LargeDocuments,
}

/// `count` times `scale`, and at least one.
pub fn scaled(count: usize, scale: f64) -> usize {
    ((count as f64 * scale) as usize).max(1)
}

impl Dataset {
    pub async fn load(self, deployment: &Deployment, scale: f64) {
        match self {
            Self::Orders => orders(deployment, scaled(2_000_000, scale)).await,
            Self::OrdersX10 => orders(deployment, scaled(20_000_000, scale)).await,
            Self::Shards => {
                shard_orders(deployment).await;
                orders(deployment, scaled(2_000_000, scale)).await;
            }
            Self::Tenants => tenants(deployment, scaled(1000, scale)).await,
            Self::TenantsX10 => tenants(deployment, scaled(10_000, scale)).await,
            Self::Blobs => blobs(deployment, "media.blobs", scaled(4000, scale), 128 << 10).await,
            Self::LargeDocuments => {
                for n in 0..8 {
                    blobs(deployment, &format!("media.large{n}"), scaled(16, scale), 15 << 20).await;
                }
            }
        }
    }
}

pub async fn shard_orders(cluster: &Deployment) {
    cluster.admin(doc! { "enableSharding": "shop" }).await;
    cluster.admin(doc! { "shardCollection": "shop.orders", "key": { "_id": "hashed" } }).await;
}

/// Inserts documents `0..count` in order, making each batch while the server takes the last.
async fn fill(deployment: &Deployment, namespace: &str, count: usize, make: fn(usize) -> RawDocumentBuf) {
    const BATCH: usize = 5000;
    let batches = (0..count).step_by(BATCH).map(|start| {
        tokio::task::spawn_blocking(move || (start..count.min(start + BATCH)).map(make).collect::<Vec<_>>())
    });
    let insert = async |batch: Vec<RawDocumentBuf>| {
        if !deployment.is_sharded() {
            return deployment.insert(namespace, batch).await;
        }
        // To keep the order under a hashed key, mongos would send the documents nearly one by one.
        let ((database, name), batch) =
            (namespace.split_once('.').unwrap(), bson::RawArrayBuf::from_iter(batch));
        deployment
            .write(database, bson::rawdoc! { "insert": name, "documents": batch, "ordered": false })
            .await;
    };
    stream::iter(batches).buffered(3).for_each(|batch| insert(batch.unwrap())).await;
}

async fn orders(deployment: &Deployment, count: usize) {
    fill(deployment, "shop.orders", count, order).await;
    let build = |index| deployment.run("shop", doc! { "createIndexes": "orders", "indexes": [index] });
    futures::join!(
        build(doc! { "name": "by customer", "key": { "customer": 1, "placedAt": -1 } }),
        build(doc! { "name": "by status", "key": { "status": 1 } }),
    );
}

async fn tenants(deployment: &Deployment, count: usize) {
    let load = async |n: usize| {
        let (database, name) = (format!("tenant{:02}", n % 20), format!("orders{n:04}"));
        let index = doc! { "name": "by customer", "key": { "customer": 1 } };
        deployment.run(&database, doc! { "createIndexes": &name, "indexes": [index] }).await;
        deployment.insert(&format!("{database}.{name}"), (n * 200..(n + 1) * 200).map(order)).await;
    };
    stream::iter(0..count).for_each_concurrent(CONNECTIONS, load).await;
}

async fn blobs(deployment: &Deployment, namespace: &str, count: usize, bytes: usize) {
    let mut random = SmallRng::seed_from_u64(namespace.bytes().map(u64::from).sum());
    let documents = (0..count as i32).map(|n| {
        let mut data = Binary { subtype: BinarySubtype::Generic, bytes: vec![0; bytes] };
        random.fill(&mut data.bytes[..]);
        rawdoc! { "_id": n, "data": data }
    });
    deployment.insert(namespace, documents).await;
}

/// Half inserts, four tenths updates of recent documents, one tenth deletes; some updates find nothing.
///
/// The inserts are upserts, since the server would log a batch of inserts as one entry.
pub async fn churn(deployment: &Deployment, writes: usize) {
    let mut random = SmallRng::seed_from_u64(7);
    for batch in 0..writes.div_ceil(1000) {
        let name = CHURN_COLLECTIONS[batch % 4];
        let first = batch / 4 * 500;
        let (mut updates, mut deletes) = (RawArrayBuf::new(), RawArrayBuf::new());
        for n in first..first + 500 {
            updates.push(rawdoc! { "q": { "_id": n as i64 }, "u": numbered_order(n), "upsert": true });
            if n % 5 == 4 {
                deletes.push(rawdoc! { "q": { "_id": n as i64 }, "limit": 1 });
                continue;
            }
            let id = n - random.random_range(0..=n.min(199));
            let status = STATUSES[random.random_range(0..6)];
            if id % 5 != 4 {
                let change = rawdoc! { "$set": { "status": status }, "$inc": { "revision": 1 } };
                updates.push(rawdoc! { "q": { "_id": id as i64 }, "u": change });
            }
        }
        deployment.write("live", rawdoc! { "update": name, "updates": updates }).await;
        deployment.write("live", rawdoc! { "delete": name, "deletes": deletes }).await;
    }
}

/// Inserts `count` documents of 4 KiB and then rewrites each: 8 KiB of oplog a document.
pub async fn rewritten_pages(deployment: &Deployment, count: usize) {
    const PAGE_BYTES: usize = 4 << 10;
    // Pages repeat, but much farther apart than a compressor looks.
    let pages: Vec<_> = (0..count.min(10_000)).map(|n| prose(n << 32, PAGE_BYTES)).collect();
    let page = |n: usize| pages[n % pages.len()].as_str();
    deployment.insert("wiki.pages", (0..count).map(|n| rawdoc! { "_id": n as i64, "text": page(n) })).await;
    let rewrite = |start: usize| {
        let updates = (start..count.min(start + 1000))
            .map(|n| rawdoc! { "q": { "_id": n as i64 }, "u": { "$set": { "text": page(n + 1) } } });
        deployment.write("wiki", rawdoc! { "update": "pages", "updates": updates.collect::<RawArrayBuf>() })
    };
    stream::iter((0..count).step_by(1000)).for_each_concurrent(CONNECTIONS, rewrite).await;
}
