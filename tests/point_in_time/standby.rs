//! A standby has the source's state at the point that it reports, or says why it cannot go on.

use bson::{doc, rawdoc};
use serde_json::{Value, json};
use tidemark_testbed::traffic::{self, BUSY, Kind};
use tidemark_testbed::{
    Cli, Deployment, Link, Process, S3Server, Signal, assert_same, assert_same_at, definition, format_point,
    namespaces, parse_point, wait_until,
};

use crate::support::*;

#[tokio::test]
async fn a_standby_keeps_up_or_says_why_not() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1));
    let cases = Cases { source: &source, target: &target };
    cases.busy_through_kills_backups_and_prunes().await;
    cases.a_stop_lets_the_round_finish().await;
    cases.rounds_that_are_cut_off().await;
    cases.masked_filtered_and_renamed().await;
    cases.capped_collections().await;
    cases.masks_hold_through_renames_and_promotion().await;
    cases.traded_names().await;
    cases.a_half_restored_source().await;
    cases.other_writers().await;
    cases.gaps_and_forks().await;
}

struct Cases<'a> {
    source: &'a Deployment,
    target: &'a Deployment,
}

impl Cases<'_> {
    async fn begin(&self) -> Cli {
        tokio::join!(self.source.wipe(), self.target.wipe());
        self.forget().await;
        cli()
    }

    async fn forget(&self) {
        collection(self.target, "admin.tidemark.control.standby").drop().await.unwrap();
    }

    async fn back_up(&self, cli: &Cli) -> Value {
        cli.json(&["backup", "--uri", self.source.uri()]).await
    }

    /// Saves the oplog, runs `standby --json`, and returns the report or the error.
    async fn run(&self, cli: &Cli, status: i32, flags: &[&str]) -> Value {
        catch_up(cli, self.source).await;
        self.run_alone(cli, status, flags).await
    }

    async fn run_alone(&self, cli: &Cli, status: i32, flags: &[&str]) -> Value {
        let run =
            cli.exits(status, &[&["standby", "--json", "--uri", self.target.uri()], flags].concat()).await;
        serde_json::from_str(&run.stdout).unwrap()
    }

    async fn update(&self, namespace: &str, filter: bson::Document, change: bson::Document) {
        collection(self.source, namespace).update_many(filter, change).await.unwrap();
    }

    async fn wait_for_a_write(&self, standby: &mut Process) {
        let id = bson::oid::ObjectId::new();
        self.source.insert("app.signal", [rawdoc! { "_id": id }]).await;
        let signals = collection(self.target, "app.signal");
        wait_until("a write to reach the standby", || {
            standby.assert_running();
            async { signals.find_one(doc! { "_id": id }).await.is_ok_and(|found| found.is_some()) }
        })
        .await;
    }

    async fn busy_through_kills_backups_and_prunes(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        traffic::prepare(source).await;
        source.insert("app.sessions", [rawdoc! { "at": bson::DateTime::now() }]).await;
        let expiry = doc! { "name": "old", "key": { "at": 1 }, "expireAfterSeconds": 86_400 };
        source.run("app", doc! { "createIndexes": "sessions", "indexes": [expiry] }).await;
        let first = self.back_up(&cli).await;
        let _follower = cli.spawn(&["follow", "--uri", source.uri(), "--interval", "1s"]);
        let kinds =
            if source.version() >= (7, 0) { [&BUSY[..], &[Kind::Ddl]].concat() } else { BUSY.to_vec() };
        let writes = traffic::start(source, &kinds);
        let mut reached = String::new();
        for _ in 0..2 {
            writes.advance(20).await;
            let point = source.now().await;
            wait_until("the follower", || cli.covers(point)).await;
            reached = format_point(point);
            assert_eq!(self.run_alone(&cli, 0, &["--once", "--to", &reached]).await["point"], *reached);
            assert_same_at(source, target, point).await;
            // The first backup leads to the standby's point, so it stays.
            self.back_up(&cli).await;
            cli.json(&["prune", "--keep-last", "1", "--grace", "0s"]).await;
        }
        assert!(!cli.backups().await.contains(&first["id"].as_str().unwrap().into()));
        assert_eq!(cli.json(&["status"]).await["standbys"][0]["point"], *reached);
        wait_until("the standby to be late", || async {
            cli.run(&["status", "--max-standby-lag", "0s"]).await.status == Some(3)
        })
        .await;
        assert!(!definition(target, "app.sessions").await.contains_key("index old expireAfterSeconds"));
        assert_says(
            &self.run_alone(&cli, 4, &["--to", first["point"].as_str().unwrap()]).await,
            "cannot go back",
        );
        assert_eq!(self.run_alone(&cli, 0, &["--once", "--delay", "1h"]).await["point"], *reached);

        let mut standby = cli.spawn(&["standby", "--uri", target.uri()]);
        self.wait_for_a_write(&mut standby).await;
        assert_says(&self.run_alone(&cli, 4, &["--once"]).await, "another standby");
        standby.kill();
        standby = cli.spawn(&["standby", "--uri", target.uri()]);
        writes.stop().await;
        source.create_user("app", "a password", &["readAnyDatabase"]).await;
        self.wait_for_a_write(&mut standby).await;
        let written = source.now().await;
        wait_until("the standby to finish its round", || async {
            parse_point(&cli.json(&["status"]).await["standbys"][0]["point"]) >= written
        })
        .await;
        standby.signal(Signal::TERM);
        assert_eq!(standby.wait().await.status, Some(0));

        assert_eq!(self.run_alone(&cli, 0, &["--promote", "--users"]).await["promoted"], true);
        assert_same(source, target).await;
        assert_eq!(target.admin(doc! { "usersInfo": "app" }).await.get_array("users").unwrap().len(), 1);
        assert_says(&self.run_alone(&cli, 4, &["--once"]).await, "promoted");
        assert_eq!(cli.json(&["status"]).await["standbys"], json!([]));
    }

    async fn a_stop_lets_the_round_finish(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        source.insert("d.c", (0..2).map(|n| rawdoc! { "_id": n })).await;
        self.back_up(&cli).await;
        self.run(&cli, 0, &["--once"]).await;
        // The round deletes first, and is held there with an update and an insert still to send.
        collection(source, "d.c").delete_one(doc! { "_id": 0 }).await.unwrap();
        self.update("d.c", doc! {}, doc! { "$set": { "a": 1 } }).await;
        source.insert("d.c", [rawdoc! { "_id": 2 }]).await;
        catch_up(&cli, source).await;
        let hold = "waitAfterCommandFinishesExecution";
        let entered = target.fail_point(hold, "alwaysOn", doc! { "ns": "d.c", "commands": ["delete"] }).await;
        let mut standby = cli.spawn(&["standby", "--uri", target.uri()]);
        target
            .admin(doc! { "waitForFailPoint": hold, "timesEntered": entered + 1, "maxTimeMS": 120_000 })
            .await;
        standby.signal(Signal::TERM);
        target.fail_point(hold, "off", doc! {}).await;
        assert_eq!(standby.wait().await.status, Some(0));
        assert_same(source, target).await;
    }

    /// A failing command ends a run at that step. The next must repeat the round over what it left.
    async fn rounds_that_are_cut_off(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        source.insert("d.users", (0..40).map(|n| rawdoc! { "_id": n, "name": n, "list": [n] })).await;
        let unique = doc! { "name": "name", "key": { "name": 1 }, "unique": true };
        source.run("d", doc! { "createIndexes": "users", "indexes": [unique] }).await;
        source.run("d", doc! { "create": "log", "capped": true, "size": 1 << 20, "max": 5 }).await;
        source.insert("d.n0", [rawdoc! { "_id": 0 }]).await;
        self.back_up(&cli).await;
        let faults =
            [("insert", "d.users"), ("insert", "d.users"), ("delete", "d.users"), ("insert", "d.log")];
        for (turn, (command, namespace)) in (0..).zip(faults) {
            // Two names change places, which takes a delete and an insert.
            for (from, to) in [(0, -1), (1, 0), (-1, 1)] {
                self.update("d.users", doc! { "name": from }, doc! { "$set": { "name": to } }).await;
            }
            self.update("d.users", doc! {}, doc! { "$push": { "list": turn } }).await;
            source.insert("d.log", (0..3).map(|n| rawdoc! { "_id": -(turn * 3 + n) })).await;
            let (from, to) = (format!("d.n{turn}"), format!("d.n{}", turn + 1));
            source.admin(doc! { "renameCollection": &from, "to": to }).await;
            source.insert(&from, [rawdoc! { "_id": turn }]).await;

            let fault = doc! { "failCommands": [command], "namespace": namespace, "errorCode": 14031 };
            target.fail_point("failCommand", "alwaysOn", fault).await;
            self.run(&cli, 1, &["--once"]).await;
            target.fail_point("failCommand", "off", doc! {}).await;
            let report = self.run(&cli, 0, &["--once"]).await;
            assert!(!report["reloaded"].to_string().contains("d.users"), "{report}");
            assert_same(source, target).await;
        }

        // Definitions change in place, and a collection that was filled before it got its name is loaded.
        source.run("d", doc! { "dropIndexes": "users", "index": "name" }).await;
        self.update(
            "d.users",
            doc! {},
            doc! { "$set": { "name": 0, "at": bson::Timestamp { time: 0, increment: 0 } } },
        )
        .await;
        source.run("d", doc! { "collMod": "users", "validator": { "name": 1 } }).await;
        source.run("d", doc! { "create": "view", "viewOn": "users", "pipeline": [] }).await;
        source.run("e", doc! { "create": "series", "timeseries": { "timeField": "at" } }).await;
        source.insert("e.series", [rawdoc! { "at": bson::DateTime::now() }]).await;
        source.admin(doc! { "renameCollection": "d.n0", "to": "e.moved" }).await;
        let reloaded = &self.run(&cli, 0, &["--once"]).await["reloaded"];
        // Older servers replace the empty timestamp.
        assert!(
            *reloaded == json!([]) || (target.version() < (8, 0) && *reloaded == json!(["d.users"])),
            "{reloaded}"
        );
        assert_same(source, target).await;
        source.run("e", doc! { "dropDatabase": 1 }).await;
        source.run("d", doc! { "collMod": "view", "viewOn": "log", "pipeline": [] }).await;
        self.run(&cli, 0, &["--once"]).await;
        assert_same(source, target).await;
    }

    /// A restore with the same flags is the judge.
    async fn masked_filtered_and_renamed(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        let user = |n: i32| rawdoc! { "_id": n, "paid": n % 2 == 0, "mails": [format!("secret{n}@a.test")], "card": { "pin": "secret" } };
        source.insert("shop.users", (0..100).map(user)).await;
        source.insert("shop.hidden", (0..3).map(user)).await;
        self.back_up(&cli).await;
        std::fs::write(cli.folder().join("key"), "sixteen bytes or more").unwrap();
        let rules = [
            ["--exclude", "shop.hidden"],
            ["--where", r#"shop.*:{"paid": true}"#],
            ["--mask", "shop.*:_id=pseudonym"],
            ["--mask", "shop.*:mails=pseudonym"],
            ["--mask", "shop.*:card.pin=remove"],
            ["--mask-key-file", "key"],
        ]
        .concat();
        let flags = [&rules[..], &["--once", "--rename", "shop.*=copy.*"]].concat();
        assert_eq!(self.run(&cli, 0, &flags).await["altered"][0]["filtered_out"], 50);
        assert_says(&self.run_alone(&cli, 4, &["--once"]).await, "other collections");

        self.update(
            "shop.users",
            doc! {},
            doc! { "$push": { "mails": "secret@b.test" }, "$set": { "card.pin": "secret2" } },
        )
        .await;
        source.insert("shop.users", (100..110).map(user)).await;
        collection(source, "shop.users").delete_many(doc! { "_id": { "$lt": 10 } }).await.unwrap();
        self.run(&cli, 0, &flags).await;
        // Few documents are looked up in the repository, and many are found in one pass.
        for last in [14, 70] {
            let flip = vec![doc! { "$set": { "paid": { "$not": "$paid" } } }];
            collection(source, "shop.users")
                .update_many(doc! { "_id": { "$lt": last } }, flip)
                .await
                .unwrap();
            assert_eq!(self.run(&cli, 0, &flags).await["reloaded"], json!([]));
        }
        source.admin(doc! { "renameCollection": "shop.hidden", "to": "shop.shown" }).await;
        assert_eq!(self.run(&cli, 0, &flags).await["reloaded"], json!(["copy.shown"]));

        cli.json(&[&["restore", "--uri", target.uri(), "--rename", "shop.*=judge.*"], &rules[..]].concat())
            .await;
        for name in ["users", "shown"] {
            let copy = held(target, &format!("copy.{name}")).await;
            assert!(!copy.is_empty() && copy == held(target, &format!("judge.{name}")).await, "{name}");
        }
        for entry in held(target, "local.oplog.rs").await {
            assert!(!String::from_utf8_lossy(entry.as_bytes()).contains("secret"));
        }
        // Other collections of the target are not this standby's concern.
        self.run(&cli, 0, &flags).await;
    }

    async fn capped_collections(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        let numbered = |count| (0..count).map(|n| rawdoc! { "_id": n });
        source.insert("d.plain", numbered(3)).await;
        source.run("d", doc! { "create": "grown", "capped": true, "size": 4096 }).await;
        self.back_up(&cli).await;
        self.run(&cli, 0, &["--once"]).await;
        source
            .run("d", doc! { "cloneCollectionAsCapped": "plain", "toCollection": "clone", "size": 8192 })
            .await;
        source.run("d", doc! { "convertToCapped": "plain", "size": 8192 }).await;
        source.insert("d.grown", numbered(100)).await;
        // Older servers refuse to let such a document grow.
        if source.version() >= (6, 0) {
            self.update("d.grown", doc! {}, doc! { "$set": { "pad": "x".repeat(90) } }).await;
        }
        self.run(&cli, 0, &["--once"]).await;
        assert_same(source, target).await;
    }

    async fn masks_hold_through_renames_and_promotion(&self) {
        let Self { source, target } = self;
        let flags = ["--once", "--mask", "d.users:mail=pseudonym", "--mask", "d.users:at=pseudonym"];
        for name in ["d.old", "other.users"] {
            let cli = self.begin().await;
            let user = |n: i64| {
                let at = bson::DateTime::from_millis(bson::DateTime::now().timestamp_millis() - n);
                rawdoc! { "mail": "secret", "mail.work": "secret", "at": at }
            };
            source.insert("d.users", (0..50).map(user)).await;
            let expiry = doc! { "name": "old", "key": { "at": 1 }, "expireAfterSeconds": 86_400 };
            source.run("d", doc! { "createIndexes": "users", "indexes": [expiry] }).await;
            self.back_up(&cli).await;
            let point = self.run(&cli, 0, &flags).await["point"].as_str().unwrap().to_owned();
            source.admin(doc! { "renameCollection": "d.users", "to": name }).await;
            assert_says(&self.run(&cli, 4, &flags).await, &format!("d.users was renamed to {name}"));
            assert_eq!(namespaces(target).await, ["d.users"]);

            let promote = [&flags[1..], &["--promote", "--to", &point]].concat();
            assert_says(&self.run(&cli, 0, &promote).await["omissions"], "held off");
            assert!(!format!("{:?}", definition(target, "d.users").await.keys()).contains("expireAfter"));
            let masked = held(target, "d.users").await;
            assert!(
                masked.len() == 50
                    && masked.iter().all(|user| user.get_str("mail.work").unwrap() != "secret")
            );
        }
    }

    async fn traded_names(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        for name in ["d.a", "d.b", "d.c", "d.d"] {
            source.insert(name, [rawdoc! { "_id": name }]).await;
        }
        self.back_up(&cli).await;
        self.run(&cli, 0, &["--once"]).await;
        for (from, to) in [("d.a", "d.x"), ("d.b", "d.a"), ("d.x", "d.b"), ("d.d", "d.e"), ("d.c", "d.d")] {
            source.admin(doc! { "renameCollection": from, "to": to }).await;
        }
        let report = self.run(&cli, 0, &["--once"]).await;
        assert_eq!(report["reloaded"].as_array().unwrap().len(), 2, "{report}");
        assert_same(source, target).await;
    }

    async fn a_half_restored_source(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        source.insert("d.c", (0..5).map(|n| rawdoc! { "_id": n })).await;
        self.back_up(&cli).await;
        self.run(&cli, 0, &["--once"]).await;
        cli.json(&["restore", "--uri", source.uri(), "--rename", "d.c=d.copy"]).await;
        catch_up(&cli, source).await;
        let inserts = cli.json(&["log", "--include", "d.copy", "--op", "insert"]).await;
        let inside = inserts[0]["before"].as_str().unwrap();
        assert_says(&self.run(&cli, 3, &["--once", "--to", inside]).await["problems"], "d.copy");
        assert_eq!(self.run(&cli, 0, &["--once"]).await["problems"], json!([]));
        assert_same(source, target).await;
    }

    async fn other_writers(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        source.insert("d.c", (0..5).map(|n| rawdoc! { "_id": n })).await;
        self.back_up(&cli).await;
        target.insert("own.data", [rawdoc! {}]).await;
        assert_says(&self.run(&cli, 4, &["--once"]).await, "not empty");
        assert_eq!(namespaces(target).await, ["own.data"]);
        let writes = [
            doc! { "update": "c", "updates": [{ "q": { "_id": 1 }, "u": { "$set": { "a": 1 } } }] },
            doc! { "delete": "c", "deletes": [{ "q": { "_id": 2 }, "limit": 1 }] },
            doc! { "insert": "other", "documents": [{}] },
            doc! { "drop": "c" },
        ];
        for write in writes {
            target.wipe().await;
            self.forget().await;
            self.run_alone(&cli, 0, &["--once"]).await;
            target.run("d", write).await;
            assert_says(&self.run_alone(&cli, 4, &["--promote"]).await, "not by the standby");
        }
    }

    async fn gaps_and_forks(&self) {
        let (Self { source, target }, cli) = (self, self.begin().await);
        source.insert("d.c", [rawdoc! { "_id": 0 }]).await;
        self.back_up(&cli).await;
        let point = self.run(&cli, 0, &["--once"]).await["point"].clone();
        let segments = || {
            let folders = |path: std::path::PathBuf| {
                std::fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path())
            };
            folders(cli.repo().join("oplog")).flat_map(folders).flat_map(folders).collect::<Vec<_>>()
        };
        let before = segments();
        source.insert("d.c", [rawdoc! { "_id": 1 }]).await;
        catch_up(&cli, source).await;
        let lost: Vec<_> = segments().into_iter().filter(|path| !before.contains(path)).collect();
        source.insert("d.c", [rawdoc! { "_id": 2 }]).await;
        catch_up(&cli, source).await;
        lost.iter().for_each(|path| std::fs::remove_file(path).unwrap());
        assert_says(&self.run_alone(&cli, 4, &["--promote"]).await, "gap");
        assert_says(&self.run_alone(&cli, 4, &[]).await, "gap");
        assert_says(&cli.json(&["status"]).await["warnings"], "gap");
        assert_eq!(held(target, "d.c").await.len(), 1);
        // `follow` fills the hole.
        assert!(parse_point(&self.run(&cli, 0, &["--once"]).await["point"]) > parse_point(&point));
        assert_same(source, target).await;

        cli.json(&["backup", "--uri", target.uri(), "--deployment", "other"]).await;
        assert_says(&self.run_alone(&cli, 4, &["--once"]).await, "forked");
        cli.json(&["deployment", "retire", "other"]).await;
        self.run_alone(&cli, 0, &["--once"]).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_standby_outlasts_a_failover_and_an_outage_of_the_store() {
    let (source, target, s3) =
        tokio::join!(Deployment::replica_set(1), Deployment::replica_set(3), S3Server::start());
    let (proxy, variables) = s3.behind_proxy().await;
    let direct = cli().envs(s3.env()).env("TIDEMARK_REPO", s3.url("standby"));
    let cases = Cases { source: &source, target: &target };
    traffic::prepare(&source).await;
    cases.back_up(&direct).await;
    let _follower = direct.spawn(&["follow", "--uri", source.uri(), "--interval", "1s"]);
    let writes = traffic::start(&source, &BUSY);
    let mut standby = direct.clone().envs(variables).spawn(&["standby", "--uri", target.uri()]);
    cases.wait_for_a_write(&mut standby).await;
    for _ in 0..2 {
        target.step_down().await;
        cases.wait_for_a_write(&mut standby).await;
    }
    proxy.set_link(Link::Down);
    writes.advance(200).await;
    proxy.set_link(Link::Up);
    writes.stop().await;
    cases.wait_for_a_write(&mut standby).await;

    proxy.take_requests();
    cases.wait_for_a_write(&mut standby).await;
    let requests = proxy.take_requests();
    let mut listings =
        requests.iter().filter(|request| request.contains("oplog%2F") && request.contains("list-type"));
    assert!(
        listings.clone().count() > 0 && listings.all(|request| request.contains("start-after")),
        "{requests:?}"
    );
    assert_same(&source, &target).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_standby_of_shards_on_shards() {
    let ((source, target), cli) = (tokio::join!(Deployment::sharded(2), Deployment::sharded(2)), cli());
    let cases = Cases { source: &source, target: &target };
    traffic::prepare(&source).await;
    cases.back_up(&cli).await;
    cases.run(&cli, 0, &["--once"]).await;
    let _follower = cli.spawn(&["follow", "--uri", source.uri(), "--interval", "1s"]);
    let mut standby = cli.spawn(&["standby", "--uri", target.uri()]);
    let writes = traffic::start(&source, &[&BUSY[..], &[Kind::Ddl, Kind::Migrations]].concat());
    writes.advance(8).await;
    writes.stop().await;
    // A new shard key moves a document to another shard.
    let profiles = collection(&source, "app.profiles");
    for region in 0..40 {
        let change = doc! { "$set": { "region": (region + 17) % 40, "handle": format!("moved{region}") } };
        let one = profiles.find_one(doc! { "region": region }).await.unwrap().unwrap();
        profiles.update_one(doc! { "_id": one.get("_id"), "region": region }, change).await.unwrap();
    }
    cases.wait_for_a_write(&mut standby).await;
    assert_same(&source, &target).await;

    collection(&target, "app.profiles").delete_many(doc! { "region": 25 }).await.unwrap();
    assert!(standby.wait().await.stderr.contains("not by the standby"));
}

#[track_caller]
fn assert_says(value: &Value, words: &str) {
    assert!(value.to_string().contains(words), "{words:?} is not in {value}");
}
