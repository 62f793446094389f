//! Every kind of collection and of change to one, made while a backup copies and after it has ended.

use bson::{DateTime, Document, doc, rawdoc};
use tidemark_testbed::{Deployment, Signal, assert_same, parse_point, wait_until, zoo};

use crate::support::*;

#[tokio::test]
async fn definitions_follow_the_oplog() {
    let ((source, target), cli) = (tokio::join!(Deployment::replica_set(1), Deployment::standalone()), cli());
    for database in ["during", "after"] {
        create(&source, database).await;
    }

    // Frozen with the catalog listed and `during.big` half read.
    source.insert("during.big", (0..3000).map(|n| rawdoc! { "_id": n, "pad": "p".repeat(1000) })).await;
    let mut backup = cli.spawn(&["backup", "--uri", source.uri(), "--limit-rate", "1MiB", "--json"]);
    let scan = doc! { "type": "idleCursor", "ns": "during.big" };
    wait_until("a scan to be under way", || is_scanning(&source, scan.clone())).await;
    backup.signal(Signal::STOP);
    source.admin(doc! { "renameCollection": "during.big", "to": "during.large" }).await;
    collection(&source, "during.large").delete_many(doc! { "_id": { "$mod": [9, 0] } }).await.unwrap();
    change(&source, "during").await;
    // Before 8.0, a transaction can leave the clock past the last entry of the oplog.
    source.insert("during.last", [rawdoc! { "_id": 1 }]).await;
    let changed = source.now().await;
    backup.signal(Signal::CONT);
    assert!(
        parse_point(&backup.wait().await.json()["point"]) >= changed,
        "the copy ended before the changes"
    );
    restore(&cli, &target, &["--users"]).await;
    assert_same(&source, &target).await;
    assert_same_users(&source, &target).await;

    change(&source, "after").await;
    catch_up(&cli, &source).await;
    for is_compacted in [false, true] {
        if is_compacted {
            cli.json(&["compact"]).await;
        }
        for database in ["during", "after"] {
            target.run(database, doc! { "dropAllUsersFromDatabase": 1 }).await;
            target.run(database, doc! { "dropAllRolesFromDatabase": 1 }).await;
        }
        restore(&cli, &target, &["--users"]).await;
        assert_same(&source, &target).await;
        assert_same_users(&source, &target).await;
    }
}

#[tokio::test]
async fn the_zoo_comes_back_from_the_oplog_alone() {
    let ((source, target), cli) = (tokio::join!(Deployment::replica_set(1), Deployment::standalone()), cli());
    assert_eq!(cli.json(&["backup", "--uri", source.uri()]).await["documents"], 0);
    zoo::load(&source).await;
    catch_up(&cli, &source).await;
    restore(&cli, &target, &[]).await;
    assert_same(&source, &target).await;
}

async fn is_scanning(source: &Deployment, filter: Document) -> bool {
    let pipeline = [doc! { "$currentOp": { "idleCursors": true } }, doc! { "$match": filter }];
    source.client().database("admin").aggregate(pipeline).await.unwrap().advance().await.unwrap()
}

async fn assert_same_users(source: &Deployment, target: &Deployment) {
    for namespace in ["admin.system.users", "admin.system.roles"] {
        let [wanted, found] = [held(source, namespace).await, held(target, namespace).await];
        assert!(!wanted.is_empty());
        assert_eq!(found, wanted);
    }
}

fn index(name: &str, options: Document) -> Document {
    let mut index = doc! { "name": name, "key": { name: 1 } };
    index.extend(options);
    index
}

async fn measure(source: &Deployment, namespace: &str, minutes: std::ops::Range<i64>) {
    for n in minutes {
        source
            .insert(namespace, [rawdoc! { "at": DateTime::from_millis(n * 60_000), "site": n % 2, "n": n }])
            .await;
    }
}

async fn create(source: &Deployment, database: &str) {
    let series = doc! { "timeField": "at", "metaField": "site" };
    let indexes =
        [index("k", doc! {}), index("gone", doc! {}), index("at", doc! { "expireAfterSeconds": 100 })];
    let commands = [
        doc! { "create": "capped", "capped": true, "size": 4096, "max": 10 },
        doc! { "create": "series", "timeseries": &series },
        doc! { "create": "old_series", "timeseries": series },
        doc! { "create": "view", "viewOn": "indexed", "pipeline": [] },
        doc! { "create": "old_view", "viewOn": "indexed", "pipeline": [] },
        doc! { "createIndexes": "indexed", "indexes": indexes.to_vec() },
        doc! { "createRole": "clerk", "privileges": [], "roles": ["read"] },
        doc! { "createUser": "ann", "pwd": "one", "roles": [], "mechanisms": ["SCRAM-SHA-1"] },
        doc! { "createUser": "bob", "pwd": "two", "roles": [], "mechanisms": ["SCRAM-SHA-1"] },
    ];
    for command in commands {
        source.run(database, command).await;
    }
    for name in ["capped", "indexed", "a", "b", "reborn", "replaced", "leaving", "converted"] {
        source
            .insert(
                &format!("{database}.{name}"),
                (0..10).map(|n| rawdoc! { "_id": 9 - n, "k": n, "in": name }),
            )
            .await;
    }
    source.insert(&format!("{database}_doomed.all"), [rawdoc! { "_id": 1 }]).await;
    measure(source, &format!("{database}.series"), 0..6).await;
}

async fn change(source: &Deployment, database: &str) {
    let rename = |from: &str, to: &str| doc! { "renameCollection": format!("{database}.{from}"), "to": format!("{database}{to}") };
    for command in
        [rename("a", ".swap"), rename("b", ".a"), rename("swap", ".b"), rename("leaving", "_other.arrived")]
    {
        source.admin(command).await;
    }
    source.run(&format!("{database}_doomed"), doc! { "dropDatabase": 1 }).await;
    let mut commands = vec![
        doc! { "drop": "reborn" },
        doc! { "create": "reborn", "collation": { "locale": "fr", "strength": 1 } },
        doc! { "insert": "reborn", "documents": [{ "_id": "é" }] },
        doc! { "update": "reborn", "updates": [{ "q": { "_id": "E" }, "u": { "$set": { "found": true } } }] },
        doc! { "aggregate": "a", "pipeline": [{ "$limit": 4 }, { "$out": "replaced" }], "cursor": {} },
        doc! { "convertToCapped": "converted", "size": 8192 },
        doc! { "dropIndexes": "indexed", "index": "gone" },
        doc! { "createIndexes": "indexed", "indexes": [index("in", doc! { "sparse": true })] },
        doc! { "collMod": "indexed", "index": { "name": "k", "hidden": true } },
        doc! { "collMod": "indexed", "index": { "name": "at", "expireAfterSeconds": 5000 } },
        doc! { "collMod": "indexed", "validator": { "k": { "$gt": 5 } }, "validationAction": "warn" },
        doc! { "collMod": "view", "viewOn": "a", "pipeline": [{ "$match": { "k": 1 } }] },
        doc! { "drop": "old_view" },
        doc! { "create": "new_view", "viewOn": "view", "pipeline": [{ "$limit": 1 }] },
        doc! { "drop": "old_series" },
        doc! { "create": "new_series", "timeseries": { "timeField": "at", "metaField": "site" } },
        doc! { "createIndexes": "series", "indexes": [index("site", doc! {})] },
        // Evicts the four oldest, and brings one of their ids back at the end.
        doc! { "insert": "capped", "documents": [{ "_id": 30 }, { "_id": 20 }, { "_id": 40 }] },
        doc! { "insert": "capped", "documents": [{ "_id": 9 }] },
        doc! { "update": "capped", "updates": [{ "q": { "_id": 3 }, "u": { "$set": { "k": -1 } } }] },
        doc! { "dropUser": "bob" },
        doc! { "grantRolesToUser": "ann", "roles": ["clerk"] },
        doc! { "grantRolesToRole": "clerk", "roles": ["dbAdmin"] },
        doc! { "createUser": "cy", "pwd": "three", "roles": ["clerk"], "mechanisms": ["SCRAM-SHA-1"] },
    ];
    if source.version() >= (6, 0) {
        commands.extend([
            doc! { "collMod": "series", "timeseries": { "granularity": "minutes" } },
            doc! { "collMod": "capped", "cappedSize": 16_384 },
            doc! { "createIndexes": "a", "indexes": [index("k", doc! {})] },
            doc! { "collMod": "a", "index": { "name": "k", "prepareUnique": true } },
            doc! { "collMod": "a", "index": { "name": "k", "unique": true } },
            doc! { "create": "clustered", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            doc! { "insert": "clustered", "documents": [{ "_id": 2 }, { "_id": 1 }] },
        ]);
    }
    for command in commands {
        source.run(database, command).await;
    }
    let doomed = doc! { "createIndexes": "b", "indexes": [index("in", doc! { "unique": true })] };
    source.client().database(database).run_command(doomed).await.expect_err("the values repeat");
    for name in ["series", "new_series"] {
        measure(source, &format!("{database}.{name}"), 6..12).await;
    }

    let mut session = source.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let born = collection(source, &format!("{database}.born_in_transaction"));
    born.insert_one(doc! { "_id": 1 }).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
}
