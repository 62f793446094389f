//! Azure against its emulator, and Google Cloud Storage against MinIO and scripted answers.

use std::sync::Arc;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::TryStreamExt;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, StaticCredentialProvider};
use tidemark_model::{ErrorKind, Result};
use tidemark_storage::{CloudStore, Store};
use tidemark_testbed::{Direction, Fault, Folder, Port, Process, Proxy, S3Server, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::{keys, noise, replace};
use crate::scripted::Scripted;

const ACCOUNT: &str = "testing";
const KEY: &str = "testing-key";

fn azure(port: &Port, place: &str, key: &str) -> Result<Arc<dyn Store>> {
    azure_at(&port.host(), place, key)
}

fn azure_at(host: &str, place: &str, key: &str) -> Result<Arc<dyn Store>> {
    let login = MicrosoftAzureBuilder::new().with_account(ACCOUNT).with_access_key(STANDARD.encode(key));
    let builder = login.with_endpoint(format!("http://{host}/{ACCOUNT}")).with_allow_http(true);
    Ok(Arc::new(CloudStore::azure(place, builder)?))
}

/// By hand, since the client library has no call for it.
async fn create_container(port: &Port, name: &str) {
    let now = jiff::Timestamp::now().strftime("%a, %d %b %Y %H:%M:%S GMT");
    let headers = [format!("x-ms-date:{now}"), "x-ms-version:2023-11-03".into()];
    let signed = format!(
        "PUT{}{}\n/{ACCOUNT}/{ACCOUNT}/{name}\nrestype:container",
        "\n".repeat(12),
        headers.join("\n")
    );
    let signature =
        STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY.as_bytes()), signed.as_bytes()));
    let request = format!(
        "PUT /{ACCOUNT}/{name}?restype=container HTTP/1.0\r\nHost: {}\r\n{}\r\nAuthorization: SharedKey {ACCOUNT}:{signature}\r\n\r\n",
        port.host(),
        headers.join("\r\n"),
    );
    let (mut stream, mut reply) = (TcpStream::connect(port.host()).await.unwrap(), String::new());
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 201"), "{reply}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn azure_on_its_emulator() {
    let (port, folder) = (Port::reserve(), Folder::create());
    let mut server = Process::start("azurite-blob", |command| {
        command.args(["--blobHost", "127.0.0.1", "--blobPort", &port.number().to_string()]);
        command.args(["--inMemoryPersistence", "--disableTelemetry", "--silent"]).current_dir(folder.path());
        command.env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{}", STANDARD.encode(KEY)))
    });
    wait_until("azurite", || {
        server.assert_running();
        async { TcpStream::connect(port.host()).await.is_ok() }
    })
    .await;
    create_container(&port, "backups").await;
    crate::contract::holds(azure(&port, "backups/contract", KEY).unwrap()).await;

    let proxy = Proxy::start(&port.host()).await;
    every_request_outlasts_a_fault(&proxy, azure_at(proxy.host(), "backups/faults?timeout=2s", KEY).unwrap())
        .await;

    azure(&port, "backups/p é+", KEY).unwrap().create("k", "x".into()).await.unwrap();
    for (place, expected) in [("backups/p é+/", 1), ("backups/p", 0)] {
        assert_eq!(keys(&azure(&port, place, KEY).unwrap(), "").await.len(), expected, "{place}");
    }
    let stranger = azure(&port, "backups/contract", "another key").unwrap();
    for error in [
        stranger.create("new", "x".into()).await.unwrap_err(),
        stranger.read("pa", None).await.unwrap_err(),
        stranger.list("").try_next().await.unwrap_err(),
        stranger.delete("pa").await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    }
    let nowhere = azure(&port, "absent/prefix", KEY).unwrap();
    for error in
        [nowhere.create("k", "x".into()).await.unwrap_err(), nowhere.list("").try_next().await.unwrap_err()]
    {
        assert_eq!(error.hint(), Some("create the bucket or container first"), "{error}");
    }
}

#[test]
fn a_signature_in_the_location_is_refused_and_not_repeated() {
    for place in ["backups/prod?sig=secret", "user:secret@backups/prod", "", "backups/../secret"] {
        let error = azure(&Port::reserve(), place, KEY).err().unwrap();
        assert!(error.kind() == ErrorKind::Usage && !error.to_string().contains("secret"), "{error}");
    }
}

fn google(endpoint: &str) -> GoogleCloudStorageBuilder {
    GoogleCloudStorageBuilder::new()
        .with_credentials(Arc::new(StaticCredentialProvider::new(GcpCredential { bearer: "testing".into() })))
        .with_base_url(endpoint)
        .with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true")
}

/// Google's XML API is that of S3, but for the login and the condition on a create.
#[tokio::test(flavor = "multi_thread")]
async fn googles_client_on_an_open_s3_bucket() {
    let server = S3Server::start().await;
    let everything = r#"{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*",
        "Action": "s3:*", "Resource": ["arn:aws:s3:::backups", "arn:aws:s3:::backups/*"]}]}"#;
    let owner = crate::s3::client(&server.endpoint()).await;
    owner.put_bucket_policy().bucket(S3Server::BUCKET).policy(everything).send().await.unwrap();
    let store = CloudStore::gcs("backups/contract", google(&server.endpoint()).with_skip_signature(true));
    crate::contract::holds_with_one_writer(Arc::new(store.unwrap())).await;

    let (proxy, _) = server.behind_proxy().await;
    let builder = google(&format!("http://{}", proxy.host())).with_skip_signature(true);
    every_request_outlasts_a_fault(
        &proxy,
        Arc::new(CloudStore::gcs("backups/faults?timeout=2s", builder).unwrap()),
    )
    .await;
}

async fn every_request_outlasts_a_fault(proxy: &Proxy, store: Arc<dyn Store>) {
    let content = noise(1, 9 << 20);
    // The last is a lost reply: the store has done what the client thinks has failed.
    let faults = [
        Fault::Status(500),
        Fault::Status(503),
        Fault::Cut(Direction::ToServer, 10),
        Fault::Cut(Direction::ToClient, 100_000),
        Fault::Cut(Direction::ToClient, 0),
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        let [small, large] = ["small", "large"].map(|name| format!("{number}/{name}"));
        proxy.spoil_first_attempts(Some(fault));
        let created = store.create(&small, "x".into()).await.map_err(|error| error.kind());
        assert!(matches!(created, Ok(()) | Err(ErrorKind::AlreadyExists)), "{fault:?}: {created:?}");
        replace(&store, &large, &content).await;
        assert!(store.read(&large, None).await.unwrap() == content, "{fault:?}");
        assert_eq!(keys(&store, &format!("{number}/")).await, [&*large, &*small]);
        store.delete(&large).await.unwrap();
        assert!(proxy.take_fault_count() > 0, "{fault:?} never happened");
    }
    proxy.spoil_first_attempts(None);
    proxy.inject([Fault::Stall(Direction::ToServer, 10), Fault::Stall(Direction::ToClient, 4 << 20)]);
    replace(&store, "stalled", &content).await;
    assert!(store.read("stalled", None).await.unwrap() == content);
    assert_eq!(proxy.pending(), []);
}

#[tokio::test]
async fn an_external_account_trades_its_token_for_a_service_accounts() {
    let (server, folder) = (Scripted::start().await, Folder::create());
    let (token, login) = (folder.path().join("token"), folder.path().join("login.json"));
    let open = |source: serde_json::Value| {
        let account = serde_json::json!({
            "type": "external_account",
            "audience": "//pool",
            "subject_token_type": "jwt",
            "token_url": format!("{}/exchange", server.url),
            "service_account_impersonation_url": format!("{}/impersonate", server.url),
            "credential_source": source,
        });
        std::fs::write(&login, account.to_string()).unwrap();
        let builder = GoogleCloudStorageBuilder::new().with_application_credentials(login.to_str().unwrap());
        let builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true");
        CloudStore::gcs("backups", builder.with_base_url(&server.url))
    };
    let store = open(serde_json::json!({ "file": token })).unwrap();
    // The first token has expired on arrival, so the file is read again.
    for (subject, end) in [("first", "2020-01-01T00:00:00Z"), ("second", "2999-01-01T00:00:00Z")] {
        std::fs::write(&token, format!("{subject}\n")).unwrap();
        let answers = async {
            let exchange =
                server.answer("200 OK", r#"{"access_token": "federated", "expires_in": 3600}"#).await;
            assert!(
                exchange.ends_with(&format!(
                    "audience=%2F%2Fpool&subject_token_type=jwt&subject_token={subject}"
                )),
                "{exchange}"
            );
            let granted = format!(r#"{{"accessToken": "for-{subject}", "expireTime": "{end}"}}"#);
            assert!(server.answer("200 OK", granted).await.contains("authorization: bearer federated"));
            assert!(server.answer("204 No Content", "").await.contains(&format!("bearer for-{subject}")));
        };
        tokio::join!(store.delete("k"), answers).0.unwrap();
    }
    assert!(tokio::join!(store.delete("k"), server.answer("204 No Content", "")).1.starts_with("delete"));

    let format = serde_json::json!({ "type": "json", "subject_token_field_name": "value" });
    let store =
        open(serde_json::json!({ "url": server.url, "headers": { "Metadata": "True" }, "format": format }))
            .unwrap();
    let answers = async {
        assert!(server.answer("200 OK", r#"{"value": "third"}"#).await.contains("metadata: true"));
        assert!(
            server
                .answer("400 Bad Request", r#"{"error_description": "wrong audience"}"#)
                .await
                .ends_with("=third")
        );
    };
    let error = tokio::join!(store.delete("k"), answers).0.unwrap_err();
    assert!(error.kind() == ErrorKind::Denied && error.to_string().contains("wrong audience"), "{error}");
    let error = open(serde_json::json!({ "executable": { "command": "true" } })).err().unwrap();
    assert!(error.kind() == ErrorKind::Usage && error.hint().unwrap().contains("--credential-source-file"));
}

#[tokio::test]
async fn googles_refusals_keep_their_meaning() {
    let server = Scripted::start().await;
    let builder = google(&server.url);
    let store = CloudStore::gcs("backups/prod", builder).unwrap();

    let (outcome, request) =
        tokio::join!(store.create("k", "".into()), server.answer("412 Precondition Failed", ""));
    assert!(
        request.starts_with("put /backups/prod%2fk ") && request.contains("x-goog-if-generation-match: 0"),
        "{request}"
    );
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::AlreadyExists);

    let (outcome, _) = tokio::join!(store.read("k", None), server.answer("404 Not Found", ""));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NotFound);
    let (outcome, _) =
        tokio::join!(store.read("k", Some(5..9)), server.answer("416 Requested range not satisfiable", ""));
    assert_eq!(outcome.unwrap(), "");

    for (code, kind) in [("RetentionPolicyNotMet", ErrorKind::Refused), ("AccessDenied", ErrorKind::Denied)] {
        let body = format!("<Error><Code>{code}</Code></Error>");
        let (outcome, _) = tokio::join!(store.delete("k"), server.answer("403 Forbidden", &body));
        assert_eq!(outcome.unwrap_err().kind(), kind);
    }
}
