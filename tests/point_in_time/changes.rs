//! What changed between two points: the law, `diff`, `history`, `log --field`, and how much they read.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bson::{Document, RawBsonRef, doc, rawdoc};
use bytes::Bytes;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tidemark::{
    Context, DiffOptions, HistoryOptions, Namespace, ObjectInfo, OpenOptions, Pieces, Point, Repository,
    Result, Store,
};
use tidemark_storage::Wanted;
use tidemark_testbed::traffic::{self, BUSY, Kind};
use tidemark_testbed::{Cli, Deployment, format_point, parse_point};

use crate::law::{Snapshot, assert_law};
use crate::support::*;

#[tokio::test]
async fn the_changes_lead_from_any_snapshot_to_any_other() {
    let (source, cli) = (Deployment::replica_set(1).await, cli());
    traffic::prepare(&source).await;
    let mut names = vec!["bank.accounts", "bank.ledger", "app.profiles"];
    let mut kinds = BUSY.to_vec();
    // Older servers cannot read these as they were.
    if source.version() >= (8, 0) {
        names.extend(["app.recent", "scratch.c0", "scratch.c1", "scratch.c2", "scratch.c3"]);
        kinds.push(Kind::Ddl);
    }
    let writes = traffic::start(&source, &kinds);
    let backup = ["backup", "--uri", source.uri(), "--limit-rate", "4MiB"];
    let first = cli.json(&backup).await;
    let mut points = vec![parse_point(&first["point"])];
    for _ in 0..2 {
        writes.advance(15).await;
        points.push(source.now().await);
    }
    let second = cli.json(&backup).await;
    writes.stop().await;
    points.push(source.now().await);
    catch_up(&cli, &source).await;

    let mut snapshots = Vec::new();
    for &point in &points {
        snapshots.push(Snapshot::at(&source, &names, point).await);
    }
    for (position, one) in snapshots.iter().enumerate() {
        assert_eq!(assert_law(&cli, one, one).await, 0);
        for other in &snapshots[position + 1..] {
            assert!(assert_law(&cli, one, other).await > 0);
        }
    }

    // A named backup shares no copy with the other end, so both are compared whole.
    let mut named = Snapshot::at(&source, &names, parse_point(&second["point"])).await;
    let from_the_oplog = assert_law(&cli, &snapshots[1], &named).await;
    named.wanted = Wanted::new(Some(second["id"].as_str().unwrap().parse().unwrap()), None);
    assert_eq!(assert_law(&cli, &snapshots[1], &named).await, from_the_oplog);
}

#[tokio::test]
async fn an_operator_sees_what_changed() {
    let source = Deployment::replica_set(1).await;
    documents_and_paths(&source).await;
    definitions_and_names(&source).await;
    across_a_gap(&source).await;
    little_is_read(&source).await;
}

async fn back_up(source: &Deployment, database: &str) -> (Cli, String) {
    let cli = cli();
    let backup = cli.json(&["backup", "--uri", source.uri(), "--include", database]).await;
    (cli, backup["point"].as_str().unwrap().into())
}

async fn save(cli: &Cli, source: &Deployment, database: &str) -> String {
    let now = format_point(source.now().await);
    cli.json(&["follow", "--uri", source.uri(), "--once", "--include", database]).await;
    now
}

async fn set(source: &Deployment, namespace: &str, filter: Document, fields: Document) {
    collection(source, namespace).update_many(filter, doc! { "$set": fields }).await.unwrap();
}

/// The value of `field` in each item of a list.
fn each(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item.pointer(field).cloned().unwrap_or_default()).collect()
}

async fn documents_and_paths(source: &Deployment) {
    let pad = "·".repeat(100);
    let note = |n: i32| rawdoc! { "_id": n, "text": "a", "meta": { "seen": 0 }, "tags": [1], "pad": &*pad };
    source.insert("pad.notes", (0..20).map(note)).await;
    let (cli, start) = back_up(source, "pad").await;
    let notes = collection(source, "pad.notes");
    set(source, "pad.notes", doc! { "_id": { "$lt": 5 } }, doc! { "meta.seen": 1 }).await;
    set(source, "pad.notes", doc! { "_id": 4 }, doc! { "meta.seen": 0 }).await;
    let mut session = source.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    for change in [
        doc! { "$set": { "text": "never seen" } },
        doc! { "$set": { "text": "b\u{1b}" }, "$push": { "tags": 2 } },
    ] {
        notes.update_one(doc! { "_id": 1 }, change).session(&mut session).await.unwrap();
    }
    session.commit_transaction().await.unwrap();
    notes.replace_one(doc! { "_id": 9 }, doc! { "text": "c" }).await.unwrap();
    notes.delete_many(doc! { "_id": { "$in": [1, 10] } }).await.unwrap();
    notes.insert_many([doc! { "_id": 1, "text": "d" }, doc! { "_id": "new" }]).await.unwrap();
    let end = save(&cli, source, "pad").await;

    let report = cli.json(&["diff", &start, &end]).await;
    let counts = |report: &Value| {
        ["inserted", "updated", "deleted"].map(|kind| report["collections"][0][kind].as_u64().unwrap())
    };
    assert_eq!((counts(&report), &report["from"], &report["to"]), ([1, 5, 1], &json!(start), &json!(end)));
    assert_eq!(
        report["collections"][0]["fields"],
        json!({ "meta.seen": 3, "meta": 2, "pad": 2, "tags": 2, "text": 2 })
    );
    let backward = cli.json(&["diff", "latest", &start, "--documents"]).await;
    assert_eq!(counts(&backward), [1, 5, 1]);
    assert_eq!(each(&backward["documents"], "/id"), json!(["new", 0, 1, 2, 3, 9, 10]));
    assert_eq!(each(&backward["documents"], "/before/text"), json!([null, "a", "d", "a", "a", "c", null]));
    let same = cli.json(&["diff", &end, &end, "--documents"]).await;
    assert_eq!((&same["documents"], &same["collections"]), (&json!([]), &json!([])));

    let text = cli.text(&["diff", &start, &end, "--documents"]).await;
    assert!(text.contains("pad.notes  _id 0  updated\n- meta.seen: 0\n+ meta.seen: 1\n"), "{text}");
    assert!(text.contains("1 inserted, 5 updated, 1 deleted\n  meta.seen  3  such as 0 → 1\n"), "{text}");
    let mut coloured = cli.command(&["diff", &start, &end, "--documents"]);
    let coloured = coloured.env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR").output().unwrap().stdout;
    assert!(
        String::from_utf8(coloured).unwrap().contains("\u{1b}[31m- meta.seen: 0") && !text.contains('\u{1b}')
    );
    assert!(cli.fails(4, &["diff", &start, &end, "--include", "pad.ntoes"]).await.contains("matches no"));
    assert!(cli.fails(4, &["diff", "1,1", &end]).await.contains("not covered"));

    let versions = cli.json(&["history", "pad.notes", "--id", "1.0"]).await;
    assert_eq!(each(&versions, "/document/text"), json!(["a", "a", "b\u{1b}", null, "d"]));
    assert_eq!(each(&versions, "/op"), json!([null, "update", "update", "delete", "insert"]));
    let point = versions[2]["point"].as_str().unwrap();
    let part = cli.json(&["history", "pad.notes", "--id", "1", "--since", point, "--until", point]).await;
    assert_eq!(each(&part, "/document/text"), json!(["a", "b\u{1b}"]));
    let text = cli.text(&["history", "pad.notes", "--id", "1"]).await;
    assert!(text.contains("- tags: [1]\n+ tags: [1,2]\n") && !text.contains('\u{1b}'), "{text}");
    assert_eq!(each(&cli.json(&["history", "pad.notes", "--id", "new"]).await, "/op"), json!(["insert"]));
    assert_eq!(cli.json(&["history", "pad.notes", "--id", "99"]).await, json!([]));
    assert!(cli.fails(4, &["history", "pad.ntoes", "--id", "1"]).await.contains("matches no"));
    assert!(cli.fails(4, &["history", "other.notes", "--id", "1"]).await.contains("no backup of"));
    assert!(cli.fails(2, &["history", "pad", "--id", "1"]).await.contains("DATABASE.COLLECTION"));

    // A replacement writes every path.
    let seen = cli.json(&["log", "--field", "meta"]).await;
    assert_eq!(each(&seen, "/id"), json!([0, 1, 2, 3, 4, 4, 9]));
    assert_eq!((&seen[0]["fields"], &seen[6]["fields"]), (&json!(["meta.seen"]), &Value::Null));
    let tags = cli.json(&["log", "--field", "tags", "--id", "1"]).await;
    assert_eq!((each(&tags, "/point"), &tags[0]["session"]), (json!([point]), &versions[2]["session"]));
    let id = session.id().get("id").unwrap();
    assert_eq!(&bson::Bson::from(bson::Uuid::parse_str(tags[0]["session"].as_str().unwrap()).unwrap()), id);
    assert!(tags[0]["transaction"].is_i64());
    let text = cli.text(&["log", "--field", "meta.seen"]).await;
    assert!(text.contains("_id 0  meta.seen") && text.contains("_id 9  (whole document)"), "{text}");
    assert!(cli.fails(2, &["log", "--field", "text", "--op", "delete"]).await.contains("only updates"));
}

async fn definitions_and_names(source: &Deployment) {
    for name in ["ddl.dropped", "ddl.indexed", "ddl.old", "ddl.remade", "ddl.same"] {
        source.insert(name, (0..3).map(|n| rawdoc! { "_id": n, "of": name })).await;
    }
    let (cli, start) = back_up(source, "ddl").await;
    let names = ["ddl.dropped", "ddl.new", "ddl.old", "ddl.remade", "ddl.same"];
    let first = Snapshot::now(source, &names).await;
    let remade = rawdoc! { "_id": 0, "of": "ddl.remade" };
    source.run("ddl", doc! { "drop": "remade" }).await;
    source.insert("ddl.remade", [remade, rawdoc! { "_id": 1 }]).await;
    source.run("ddl", doc! { "drop": "dropped" }).await;
    source
        .run("ddl", doc! { "createIndexes": "indexed", "indexes": [{ "name": "of", "key": { "of": 1 } }] })
        .await;
    source.admin(doc! { "renameCollection": "ddl.old", "to": "ddl.new" }).await;
    source.run("ddl", doc! { "create": "view", "viewOn": "same", "pipeline": [] }).await;
    let middle = format_point(source.now().await);
    source.admin(doc! { "renameCollection": "ddl.new", "to": "ddl.dropped" }).await;
    set(source, "ddl.dropped", doc! {}, doc! { "of": "another" }).await;
    let last = Snapshot::now(source, &names).await;
    save(&cli, source, "ddl").await;
    assert_eq!(assert_law(&cli, &first, &last).await, 8);

    let all = &cli.json(&["diff", &start, &middle]).await["collections"];
    assert_eq!(
        each(all, "/namespace"),
        json!(["ddl.dropped", "ddl.indexed", "ddl.new", "ddl.remade", "ddl.view"])
    );
    assert_eq!(
        (each(all, "/deleted"), each(all, "/updated")),
        (json!([3, 0, 0, 1, 0]), json!([0, 0, 0, 1, 0]))
    );
    let flags = [&all[0]["dropped"], &all[3]["replaced"], &all[4]["created"]];
    assert_eq!((flags, &all[2]["renamed_from"]), ([&json!(true); 3], &json!("ddl.old")));
    assert_eq!(
        all[1]["definition"],
        json!([{ "path": "indexes.of", "after": { "key": { "of": 1 }, "v": 2 } }])
    );
    let one_end = cli.json(&["diff", &middle, &start, "--include", "ddl.dropped"]).await;
    assert_eq!(each(&one_end["collections"], "/inserted"), json!([3]));

    let versions = cli.json(&["history", "ddl.dropped", "--id", "2"]).await;
    assert_eq!(each(&versions, "/document/of"), json!(["ddl.dropped", null, "ddl.old", "another"]));
    assert_eq!(each(&versions, "/command"), json!([null, "drop", "renameCollection", null]));

    let definitions = state(&cli, parse_point(&json!(middle))).await.definitions();
    let summary = definitions.iter().map(|one| (one.namespace.collection(), one.is_view, one.indexes.len()));
    let expected = [
        ("indexed", false, 2),
        ("new", false, 1),
        ("remade", false, 1),
        ("same", false, 1),
        ("view", true, 0),
    ];
    assert_eq!(summary.collect::<Vec<_>>(), expected);
}

/// Two backups with no oplog saved between them.
async fn across_a_gap(source: &Deployment) {
    source.insert("gap.items", (0..3).map(|n| rawdoc! { "_id": n, "n": 0 })).await;
    let (cli, start) = back_up(source, "gap").await;
    for n in 1..=2 {
        set(source, "gap.items", doc! { "_id": 1 }, doc! { "n": n }).await;
    }
    let second = cli.json(&["backup", "--uri", source.uri(), "--include", "gap"]).await;
    for end in ["id", "point"] {
        let report = cli.json(&["diff", &start, second[end].as_str().unwrap()]).await;
        assert_eq!(each(&report["collections"], "/fields"), json!([{ "n": 1 }]));
    }
    assert_eq!(each(&cli.json(&["history", "gap.items", "--id", "1"]).await, "/document/n"), json!([0, 2]));
}

async fn little_is_read(source: &Deployment) {
    let mut random = SmallRng::seed_from_u64(1);
    let mut noise = || (0..128).map(|_| format!("{:016x}", random.random::<u64>())).collect::<String>();
    let large: Vec<_> = (0..16_000).map(|n| rawdoc! { "_id": n, "noise": noise() }).collect();
    source.insert("big.large", large.clone()).await;
    source.insert("big.small", [rawdoc! { "_id": 1 }]).await;
    let cli = cli();
    let backup = cli.json(&["backup", "--uri", source.uri(), "--include", "big", "--memory", "8MiB"]).await;
    set(source, "big.small", doc! {}, doc! { "n": 1 }).await;
    let middle = source.now().await;
    set(source, "big.large", doc! { "_id": 4000 }, doc! { "n": 1 }).await;
    let end: Point = save(&cli, source, "big").await.parse().unwrap();

    let inner = tidemark_storage::open_store(cli.repo().to_str().unwrap()).await.unwrap();
    let store = Arc::new(Counting { inner, bytes: AtomicUsize::new(0) });
    let repository = Repository::on_store(store.clone(), &OpenOptions::default()).await.unwrap();
    let (context, name) = (Context::default(), Namespace::new("big", "large"));
    let stored = backup["stored_bytes"].as_u64().unwrap() as usize;
    let assert_read_under = |part: usize, what: &str| {
        let read = store.bytes.swap(0, Relaxed);
        assert!(read < stored / part, "{what} read {read} of {stored} bytes");
    };
    let start = Point::from(parse_point(&backup["point"]));
    let report = repository.diff(&DiffOptions::new(start, Point::from(middle)), &context).await.unwrap();
    assert_eq!((report.collections.len(), report.collections[0].updated), (1, 1));
    assert_read_under(100, "a change beside the large collection");

    let between = repository.between(&DiffOptions::new(start, end), &context).await.unwrap();
    let changed: Vec<_> = between.documents(&name).try_collect().await.unwrap();
    assert!(changed.len() == 1 && changed[0].before.as_ref() == Some(&large[4000]));
    assert_read_under(3, "one changed document");
    assert_eq!(between.before().find(&name, RawBsonRef::Int64(7000)).await.unwrap(), large[7000..=7000]);
    assert!(between.after().find(&name, RawBsonRef::String("absent")).await.unwrap().is_empty());
    assert_read_under(3, "two lookups");
    let versions = repository.history(&HistoryOptions::new(name, "4000"), &context).await.unwrap();
    assert_eq!(versions.try_collect::<Vec<_>>().await.unwrap().len(), 2);
    assert_read_under(3, "a history");
}

struct Counting {
    inner: Arc<dyn Store>,
    bytes: AtomicUsize,
}

#[async_trait::async_trait]
impl Store for Counting {
    fn location(&self) -> &str {
        self.inner.location()
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        self.inner.create(key, content).await
    }

    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()> {
        self.inner.upload(key, pieces).await
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let content = self.inner.read(key, range).await?;
        self.bytes.fetch_add(content.len(), Relaxed);
        Ok(content)
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        self.inner.list(prefix)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.inner.delete(key).await
    }
}
