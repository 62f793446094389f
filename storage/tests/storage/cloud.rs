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
use tidemark_testbed::{Folder, Port, Process, S3Server, wait_until};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::keys;

const ACCOUNT: &str = "testing";
const KEY: &str = "testing-key";

fn azure(port: &Port, place: &str, key: &str) -> Result<Arc<dyn Store>> {
    let login = MicrosoftAzureBuilder::new().with_account(ACCOUNT).with_access_key(STANDARD.encode(key));
    let builder = login.with_endpoint(format!("http://{}/{ACCOUNT}", port.host())).with_allow_http(true);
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
}

/// Answers one request that has no body, and returns its head in lower case.
async fn answer(listener: &TcpListener, status: &str, body: &str) -> String {
    let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
    while stream.read_line(&mut head).await.unwrap() > 2 {}
    let reply =
        format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(reply.as_bytes()).await.unwrap();
    head.to_lowercase()
}

#[tokio::test]
async fn googles_refusals_keep_their_meaning() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = google(&format!("http://{}", listener.local_addr().unwrap()));
    let store = CloudStore::gcs("backups/prod", builder).unwrap();

    let (outcome, request) =
        tokio::join!(store.create("k", "".into()), answer(&listener, "412 Precondition Failed", ""));
    assert!(
        request.starts_with("put /backups/prod%2fk ") && request.contains("x-goog-if-generation-match: 0"),
        "{request}"
    );
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::AlreadyExists);

    let (outcome, _) = tokio::join!(store.read("k", None), answer(&listener, "404 Not Found", ""));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NotFound);
    let (outcome, _) = tokio::join!(
        store.read("k", Some(5..9)),
        answer(&listener, "416 Requested range not satisfiable", "")
    );
    assert_eq!(outcome.unwrap(), "");

    for (code, kind) in [("RetentionPolicyNotMet", ErrorKind::Refused), ("AccessDenied", ErrorKind::Denied)] {
        let body = format!("<Error><Code>{code}</Code></Error>");
        let (outcome, _) = tokio::join!(store.delete("k"), answer(&listener, "403 Forbidden", &body));
        assert_eq!(outcome.unwrap_err().kind(), kind);
    }
}
