//! One afternoon's mistakes, found with `log` and undone with `restore --to`.

use bson::{RawDocumentBuf, Timestamp, doc, oid::ObjectId, rawdoc};
use serde_json::{Value, json};
use tidemark::{ErrorKind, Namespace, Point};
use tidemark_testbed::{Cli, Deployment, format_point, namespaces, parse_point};

use crate::support::*;

const OBJECT_ID: &str = "65f1000000000000000000aa";
const UUID: &str = "3b241101-e2bb-4255-8caf-4136c566a962";

struct Afternoon {
    source: Deployment,
    cli: Cli,
    backup: Timestamp,
    /// After the good writes, and before the mistakes.
    calm: Timestamp,
    orders: Vec<RawDocumentBuf>,
    carts: Vec<RawDocumentBuf>,
    end: Timestamp,
}

#[tokio::test]
async fn mistakes_are_found_and_undone() {
    let (afternoon, target) = tokio::join!(Afternoon::pass(), Deployment::standalone());
    afternoon.log_finds_each_mistake().await;
    afternoon.log_finds_a_document_by_any_spelling_of_its_id().await;
    afternoon.summary_shows_the_burst().await;
    afternoon.the_library_reads_any_point().await;
    afternoon.uncovered_points_are_refused(&target).await;
    afternoon.filters_and_renames_go_by_the_names_at_the_point(&target).await;
    afternoon.a_copy_lands_beside_the_original().await;
}

impl Afternoon {
    async fn pass() -> Self {
        let (source, cli) = (Deployment::replica_set(1).await, cli());
        source.insert("shop.orders", (0..300).map(|n| rawdoc! { "_id": n, "paid": false })).await;
        source.insert("shop.drafts", [rawdoc! { "_id": 1 }]).await;
        for name in ["crm.people", "crm.firms"] {
            source.insert(name, [rawdoc! { "_id": name }]).await;
        }
        source.run("crm", doc! { "create": "view", "viewOn": "firms", "pipeline": [] }).await;
        let backup = parse_point(&cli.json(&["backup", "--uri", source.uri()]).await["point"]);

        let orders = collection(&source, "shop.orders");
        orders.update_one(doc! { "_id": 7 }, doc! { "$set": { "paid": true } }).await.unwrap();
        let ids = [
            rawdoc! { "_id": ObjectId::parse_str(OBJECT_ID).unwrap() },
            rawdoc! { "_id": bson::Binary::from(bson::Uuid::parse_str(UUID).unwrap()) },
            rawdoc! { "_id": "alice" },
            rawdoc! { "_id": -3_i64 },
            rawdoc! { "_id": { "a": 1 } },
        ];
        source.insert("shop.carts", ids).await;
        source.admin(doc! { "renameCollection": "shop.drafts", "to": "shop.quotes" }).await;
        let (calm, kept, carts) =
            (source.now().await, held(&source, "shop.orders").await, held(&source, "shop.carts").await);

        orders.delete_many(doc! { "_id": { "$lt": 200 } }).await.unwrap();
        source.run("shop", doc! { "drop": "carts" }).await;
        source.insert("shop.carts", [rawdoc! { "_id": "another" }]).await;
        source.run("crm", doc! { "dropDatabase": 1 }).await;
        let end = source.now().await;
        let stderr = cli.fails(4, &["compact", "--to", &format_point(end)]).await;
        assert!(stderr.contains("follow --once"), "{stderr}");
        catch_up(&cli, &source).await;
        Self { source, cli, backup, calm, orders: kept, carts, end }
    }

    async fn log(&self, options: &[&str]) -> Vec<Value> {
        self.cli.json(&[&["log"], options].concat()).await.as_array().unwrap().clone()
    }

    async fn log_finds_each_mistake(&self) {
        let deletes = self.log(&["--include", "shop.orders", "--op", "delete"]).await;
        assert_eq!(
            (deletes.len(), &deletes[0]["op"], &deletes[0]["namespace"]),
            (200, &json!("delete"), &json!("shop.orders"))
        );
        assert_eq!(saved(&self.cli, "shop.orders", parse_point(&deletes[0]["before"])).await, self.orders);
        assert_eq!(saved(&self.cli, "shop.orders", parse_point(&deletes[199]["point"])).await.len(), 100);

        let ddl = self.log(&["--op", "ddl", "--exclude", "crm"]).await;
        let told: Vec<_> = ddl
            .iter()
            .map(|change| json!([change["command"], change["namespace"], change["renamed_to"]]))
            .collect();
        let wanted = json!([
            ["create", "shop.carts", null],
            ["renameCollection", "shop.drafts", "shop.quotes"],
            ["drop", "shop.carts", null],
            ["create", "shop.carts", null],
        ]);
        assert_eq!(json!(told), wanted);
        assert_eq!(saved(&self.cli, "shop.carts", parse_point(&ddl[2]["before"])).await, self.carts);

        // The server drops a database's collections first, and `before` lies ahead of them all.
        let mut drops = self.log(&["--include", "crm"]).await;
        let dropped = drops.pop().unwrap();
        assert_eq!(drops[0]["before"], dropped["before"], "the drop of the views has a line too");
        assert_eq!((&dropped["command"], &dropped["namespace"]), (&json!("dropDatabase"), &json!("crm")));
        let names = state(&self.cli, parse_point(&dropped["before"])).await.namespaces();
        assert_eq!(names[..2], ["crm.firms", "crm.people"].map(Namespace::parse));

        let (all, calm) = (self.log(&[]).await, format_point(self.calm));
        let later = self.log(&["--since", &Point::from(self.calm).next().to_string()]).await;
        assert_eq!(later[0], deletes[0]);
        assert_eq!([self.log(&["--until", &calm]).await, later].concat(), all);
        let text = self.cli.text(&["log", "--op", "update,ddl", "--until", &calm]).await;
        let lines: Vec<_> = text.lines().collect();
        assert!(lines.len() == 4 && lines[1].contains(all[0]["before"].as_str().unwrap()), "{text}");
        assert!(lines[1].contains("shop.orders  _id 7  ") && lines[3].ends_with("to shop.quotes"), "{text}");

        assert!(self.cli.fails(2, &["log", "--op", "drop"]).await.contains("ddl"));
        assert!(
            self.cli
                .fails(2, &["log", "--since", &format_point(self.end), "--until", &calm])
                .await
                .contains("after")
        );
        let typo = self.cli.run(&["log", "--include", "shop.ordres"]).await;
        assert!(typo.status != Some(0) && typo.stderr.contains("shop.ordres"), "{}", typo.stderr);
    }

    async fn log_finds_a_document_by_any_spelling_of_its_id(&self) {
        let life = self.log(&["--id", "7.0"]).await;
        assert_eq!(life.iter().map(|change| &change["op"]).collect::<Vec<_>>(), ["update", "delete"]);
        let object_id = json!({ "$oid": OBJECT_ID });
        let spellings = [
            (OBJECT_ID.into(), object_id.clone()),
            (format!("ObjectId('{OBJECT_ID}')"), object_id.clone()),
            (object_id.to_string(), object_id),
            (
                format!("UUID(\"{UUID}\")"),
                bson::Bson::from(bson::Uuid::parse_str(UUID).unwrap()).into_relaxed_extjson(),
            ),
            ("alice".into(), json!("alice")),
            ("\"alice\"".into(), json!("alice")),
            ("-3".into(), json!(-3)),
            (r#"{"a": 1.0}"#.into(), json!({ "a": 1 })),
        ];
        for (spelling, id) in spellings {
            let found = self.log(&["--id", &spelling]).await;
            assert!(found.len() == 1 && found[0]["id"] == id, "{spelling}: {found:?}");
        }
        assert!(self.log(&["--id", "\"7\""]).await.is_empty());
        assert!(self.cli.fails(2, &["log", "--id", "{a: 1"]).await.contains("--id"));
    }

    async fn summary_shows_the_burst(&self) {
        let intervals = self.log(&["--summary", "--include", "shop"]).await;
        let sum = |kind: &str| intervals.iter().map(|interval| interval[kind].as_u64().unwrap()).sum::<u64>();
        assert_eq!(["inserts", "updates", "deletes", "ddl"].map(sum), [6, 1, 200, 4]);
        let first = &self.log(&["--summary", "--op", "delete"]).await[0];
        assert_eq!(saved(&self.cli, "shop.orders", parse_point(&first["before"])).await, self.orders);
        let chart = self.cli.text(&["log", "--summary", "--op", "delete"]).await;
        assert!(
            chart.contains(&"█".repeat(30)) && chart.contains(first["before"].as_str().unwrap()),
            "{chart}"
        );
    }

    async fn the_library_reads_any_point(&self) {
        let state = state(&self.cli, self.end).await;
        assert_eq!(state.point(), Some(self.end.into()));
        assert_eq!(state.namespaces(), ["shop.carts", "shop.orders", "shop.quotes"].map(Namespace::parse));
        assert_eq!(
            state.documents(&Namespace::parse("crm.people")).err().unwrap().kind(),
            ErrorKind::NotFound
        );
        assert_eq!(saved(&self.cli, "shop.carts", self.end).await, held(&self.source, "shop.carts").await);
    }

    async fn uncovered_points_are_refused(&self, target: &Deployment) {
        target.insert("shop.orders", [rawdoc! { "_id": "mine" }]).await;
        for point in [Point::from(self.backup).previous(), Point::new(self.end.time + 3600, 1)] {
            let restore = ["restore", "--uri", target.uri(), "--drop", "--yes", "--to", &point.to_string()];
            let stderr = self.cli.fails(4, &restore).await;
            assert!(
                stderr.contains("not covered") && stderr.contains(&format_point(self.backup)),
                "{stderr}"
            );
        }
        assert_eq!(namespaces(target).await, ["shop.orders"]);
        assert_eq!(held(target, "shop.orders").await, [rawdoc! { "_id": "mine" }]);
    }

    async fn filters_and_renames_go_by_the_names_at_the_point(&self, target: &Deployment) {
        let options = ["--include", "shop", "--exclude", "shop.orders", "--rename", "shop.*=then.*"];
        restore_to(&self.cli, target, self.calm, &options).await;
        assert_eq!(namespaces(target).await, ["then.carts", "then.quotes"]);
        assert_eq!(held(target, "then.carts").await, self.carts);
        restore_to(&self.cli, target, self.calm, &["--include", "*.quotes", "--include", "crm.people"]).await;
        assert_eq!(namespaces(target).await, ["crm.people", "shop.quotes"]);
        assert_eq!(held(target, "shop.quotes").await, [rawdoc! { "_id": 1 }]);
        restore_to(&self.cli, target, self.backup, &["--exclude", "crm"]).await;
        assert_eq!(namespaces(target).await, ["shop.drafts", "shop.orders"]);

        let gone = [
            ("crm.people", "crm.people was dropped at", &["crm.people"][..]),
            ("crm", "the database crm was dropped at", &["crm.firms", "crm.people", "crm.view"]),
            ("shop.drafts", "renamed to shop.quotes at", &["shop.drafts"]),
        ];
        for (include, cause, names) in gone {
            let stderr = self.cli.fails(4, &["restore", "--uri", target.uri(), "--include", include]).await;
            assert!(stderr.contains(cause), "{stderr}");
            let before = stderr.split_once("--to ").unwrap().1.split(' ').next().unwrap();
            restore_to(&self.cli, target, parse_point(&json!(before)), &["--include", include]).await;
            assert_eq!(namespaces(target).await, names);
        }
        let typo = self.cli.fails(4, &["restore", "--uri", target.uri(), "--include", "crm.poeple"]).await;
        assert!(typo.contains("case-sensitive"), "{typo}");
    }

    async fn a_copy_lands_beside_the_original(&self) {
        let (source, calm) = (&self.source, format_point(self.calm));
        let restore = ["restore", "--uri", source.uri(), "--to", &calm, "--include", "shop.orders"];
        self.cli.fails(4, &restore).await;
        self.cli.json(&[&restore[..], &["--rename", "shop.orders=shop.rescued"]].concat()).await;
        assert_eq!(held(source, "shop.rescued").await, self.orders);
        assert_eq!(held(source, "shop.orders").await.len(), 100);

        // To the oplog, a restore is writes like any other.
        catch_up(&self.cli, source).await;
        let latest = parse_point(&self.cli.json(&["list"]).await["ranges"][0]["to"]);
        assert_eq!(saved(&self.cli, "shop.rescued", latest).await, self.orders);
    }
}
