//! Servers that are managed, under pressure, short of a majority, or too new.

use bson::{doc, rawdoc};
use serde_json::json;
use tidemark_history::state::State;
use tidemark_storage::{OpenOptions, Repository};
use tidemark_testbed::{Deployment, assert_same, namespaces, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::{cli, items, wait_for_split, wait_for_words};

#[tokio::test]
async fn refusals_of_a_managed_service_and_its_settings_are_named() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    source.insert("shop.items", items(0..10)).await;
    let cli = cli();
    let refusal = |commands: &[&str], code: i32, namespace: &str| {
        doc! { "failCommands": commands, "errorCode": code, "appName": "tidemark", "namespace": namespace }
    };
    let backup = ["backup", "--uri", source.uri()];

    source.fail_point("failCommand", "alwaysOn", refusal(&["listCollections"], 8000, "admin")).await;
    let report = cli.json(&backup).await;
    assert_eq!(report["documents"], 10);
    assert!(report["omissions"][0].as_str().unwrap().starts_with("the database admin"), "{report}");
    let id = report["id"].as_str().unwrap();
    target.fail_point("failCommand", doc! { "times": 2 }, refusal(&["insert"], 365, "shop.items")).await;
    cli.text(&["restore", "--uri", target.uri(), "--backup", id]).await;
    assert_eq!(target.fail_point("failCommand", "off", doc! {}).await, 2);
    assert_same(&source, &target).await;

    source.fail_point("failCommand", "alwaysOn", refusal(&["find"], 8000, "config.transactions")).await;
    assert_eq!(cli.json(&backup).await["consistency"], "snapshot");
    source.fail_point("failCommand", "alwaysOn", refusal(&["listCollections"], 8000, "shop")).await;
    assert!(cli.fails(1, &backup).await.contains("Atlas"));
    source.fail_point("failCommand", "off", doc! {}).await;

    source.admin(doc! { "setDefaultRWConcern": 1, "defaultWriteConcern": { "w": 1 } }).await;
    let mut expected = vec!["the default read and write concerns"];
    if source.version() >= (8, 0) {
        let images = doc! { "preAndPostImages": { "expireAfterSeconds": 100 } };
        source.admin(doc! { "setClusterParameter": { "changeStreamOptions": images } }).await;
        let shape = doc! { "find": "other", "filter": { "a": 1 }, "$db": "shop" };
        source.admin(doc! { "setQuerySettings": shape, "settings": { "reject": true } }).await;
        expected = vec!["the cluster parameter changeStreamOptions", expected[0], "the query settings"];
    }
    assert_eq!(cli.json(&backup).await["omissions"], json!(expected));
    assert_eq!(cli.json(&[&backup[..], &["--include", "shop"]].concat()).await["omissions"], json!([]));
}

#[tokio::test]
async fn without_a_majority_commands_give_up_and_a_follower_warns() {
    let source = Deployment::replica_set(2).await;
    source.insert("shop.items", items(0..2000)).await;
    let (cli, uri) = (cli(), format!("{}&timeoutMS=2000", source.uri()));

    cli.text(&["backup", "--uri", &uri]).await;
    cli.text(&["schedule", "add", "yearly", "--uri", &uri, "--cron", "@yearly", "--", "verify"]).await;
    let mut following = cli.spawn(&["follow", "--uri", &uri]);
    wait_for_words(&mut following, "saving the oplog", 1).await;

    // The majority is lost during one backup's copy, and before the next begins.
    let mut backup = cli.spawn(&["backup", "--uri", &uri, "--limit-rate", "512KiB"]);
    wait_for_split(&mut backup).await;
    source.set().secondaries().await[0].fail_point("stopReplProducer", "alwaysOn", doc! {}).await;
    source.run("shop", doc! { "insert": "items", "documents": [{}], "writeConcern": { "w": 1 } }).await;
    let before = ["oplog", "snapshot"]
        .map(|consistency| cli.spawn(&["backup", "--uri", &uri, "--consistency", consistency]));
    let once = cli.spawn(&["follow", "--once", "--uri", &uri]);
    for mut backup in [backup, once].into_iter().chain(before) {
        let ended = backup.wait().await;
        assert_eq!(ended.status, Some(1), "{}", ended.stderr);
        assert!(ended.stderr.contains("have not reached a majority"), "{}", ended.stderr);
    }
    assert!(cli.fails(1, &["schedule", "remove", "yearly", "--uri", &uri]).await.contains("no majority"));
    let doctor = cli.run(&["doctor", "--uri", &uri, "--node", &source.primary().await.host()]).await;
    assert!(doctor.status != Some(0) && doctor.stdout.contains("a majority"), "{}", doctor.stdout);
    assert_eq!(cli.backups().await.len(), 1);

    wait_for_words(&mut following, "have not reached a majority", 1).await;
    assert_eq!(
        crate::cli().json(&["backup", "--uri", &uri, "--consistency", "none"]).await["consistency"],
        "none"
    );
    source.set().secondaries().await[0].fail_point("stopReplProducer", "off", doc! {}).await;
    let point = source.now().await;
    wait_until("the follower to go on", || cli.covers(point)).await;
    assert!(cli.text(&["schedule", "list", "--uri", &uri]).await.contains("yearly"));
}

/// Passes one connection on to `host`, and makes the server's version start with 99.
async fn relay_as_future_version(client: TcpStream, host: String) -> std::io::Result<()> {
    const FIELD: &[u8] = b"\x02version\0";
    let (mut requests, mut to_client) = client.into_split();
    let (mut replies, mut to_server) = TcpStream::connect(host).await?.into_split();
    let rewrite = async {
        loop {
            let length = replies.read_u32_le().await?;
            let mut reply = vec![0; length as usize - 4];
            replies.read_exact(&mut reply).await?;
            if let Some(at) = reply.windows(FIELD.len()).position(|bytes| bytes == FIELD) {
                reply[at + FIELD.len() + 4..][..4].copy_from_slice(b"99.0");
            }
            to_client.write_all(&[&length.to_le_bytes(), &reply[..]].concat()).await?;
        }
    };
    tokio::select! {
        ended = tokio::io::copy(&mut requests, &mut to_server) => ended.map(drop),
        failed = rewrite => failed,
    }
}

#[tokio::test]
async fn a_server_newer_than_any_known_is_refused_before_any_change() {
    let server = Deployment::standalone().await;
    server.insert("shop.items", items(0..10)).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (uri, host) = (format!("mongodb://{}", listener.local_addr().unwrap()), server.members()[0].host());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay_as_future_version(client, host.clone()));
        }
    });
    let cli = cli();
    assert!(cli.fails(4, &["backup", "--uri", &uri]).await.contains("newer than"));
    assert!(!cli.repo().exists());
    cli.text(&["backup", "--uri", server.uri()]).await;
    let restore = ["restore", "--uri", &uri, "--rename", "shop.*=copy.*"];
    assert!(cli.fails(4, &restore).await.contains("newer than"));
    assert_eq!(namespaces(&server).await, ["shop.items"]);
}

/// Passes one connection on to `host`, and answers `$listSearchIndexes` from the collection `mongot.indexes`.
async fn relay_with_search(client: TcpStream, host: String) -> std::io::Result<()> {
    /// The rest of a message's header, its flags, and the kind of its first section.
    const BODY_AT: usize = 17;
    let (mut requests, mut to_client) = client.into_split();
    let (mut replies, mut to_server) = TcpStream::connect(host).await?.into_split();
    let rewrite = async {
        loop {
            let mut request = vec![0; requests.read_u32_le().await? as usize - 4];
            requests.read_exact(&mut request).await?;
            let mut command = bson::Document::from_reader(&request[BODY_AT..]).unwrap();
            if command.get("pipeline").is_some_and(|stages| stages.to_string().contains("$listSearchIndexes"))
            {
                let of = doc! { "$match": { "of": command.get_str("aggregate").unwrap() } };
                command.extend(doc! { "aggregate": "indexes", "pipeline": [of], "$db": "mongot" });
                request = [&request[..BODY_AT], &command.to_vec().unwrap()].concat();
            }
            to_server.write_all(&[&(request.len() as u32 + 4).to_le_bytes(), &request[..]].concat()).await?;
        }
    };
    tokio::select! {
        ended = tokio::io::copy(&mut replies, &mut to_client) => ended.map(drop),
        failed = rewrite => failed,
    }
}

#[tokio::test]
async fn search_indexes_are_saved_and_follow_their_collection() {
    let source = Deployment::replica_set(1).await;
    for name in ["shop.items", "shop.plain"] {
        source.insert(name, items(0..3)).await;
    }
    let text = || rawdoc! { "mappings": { "dynamic": true } };
    let vector = || rawdoc! { "fields": [{ "type": "vector", "path": "v", "numDimensions": 2 }] };
    let listed = [
        rawdoc! { "of": "items", "name": "text", "status": "READY", "latestDefinition": text() },
        rawdoc! { "of": "items", "name": "near", "type": "vectorSearch", "latestDefinition": vector() },
    ];
    source.insert("mongot.indexes", listed).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let uri = format!("mongodb://{}/?directConnection=true", listener.local_addr().unwrap());
    let host = source.members()[0].host();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay_with_search(client, host.clone()));
        }
    });

    let cli = cli();
    assert_eq!(cli.json(&["backup", "--uri", &uri, "--include", "shop"]).await["omissions"], json!([]));
    source.admin(doc! { "renameCollection": "shop.items", "to": "shop.goods" }).await;
    cli.text(&["follow", "--uri", source.uri(), "--include", "shop", "--once"]).await;
    let compacted = cli.json(&["compact"]).await;
    let storage = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let manifest = storage.manifest(&compacted["id"].as_str().unwrap().parse().unwrap()).await.unwrap();
    let state = State::of_manifest(&storage, manifest, &tidemark::Context::default()).await.unwrap();
    let saved: Vec<_> = state
        .collections()
        .iter()
        .map(|one| (one.spec.namespace.collection(), one.search_indexes.clone()))
        .collect();
    let expected = vec![
        rawdoc! { "name": "text", "definition": text() },
        rawdoc! { "name": "near", "type": "vectorSearch", "definition": vector() },
    ];
    assert_eq!(saved, [("goods", expected), ("plain", Vec::new())]);

    if source.version() < (8, 0) {
        // It rejects the stage before it reaches the fail point.
        return;
    }
    let down = doc! { "failCommands": ["aggregate"], "errorCode": 125, "appName": "tidemark" };
    source.fail_point("failCommand", "alwaysOn", down).await;
    let backup = cli.json(&["backup", "--uri", source.uri(), "--include", "shop"]).await;
    let omission = backup["omissions"][0].as_str().unwrap();
    assert!(
        omission.starts_with("any search indexes, which could not be listed from shop.goods on"),
        "{omission}"
    );
}
