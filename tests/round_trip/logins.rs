//! Company set-ups: certificates as openssl's defaults make them, a SOCKS proxy, and cloud identities.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use bson::{Document, doc};
use tidemark_testbed::{Cli, Deployment, Port, Process, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::{cli, load_orders};

fn shell(cli: &Cli, script: &str) {
    let run = Command::new("sh").args(["-ec", script]).current_dir(cli.folder()).output().unwrap();
    assert!(run.status.success(), "{script}\n{}", String::from_utf8_lossy(&run.stderr));
}

/// The command that a failure's hint ends in.
async fn mending_command(cli: &Cli, status: i32, uri: &str) -> String {
    let error =
        cli.fails(status, &["backup", "--uri", &format!("{uri}&serverSelectionTimeoutMS=1000")]).await;
    let command = error.lines().last().unwrap().trim();
    assert!(command.contains("openssl"), "{error}");
    command.into()
}

async fn server_with(cli: &Cli, port: &Port, certificate: &str) -> Process {
    let data = cli.folder().join(format!("data-{certificate}"));
    fs::create_dir(&data).unwrap();
    let mut server = Process::start("mongod", |command| {
        command.current_dir(cli.folder()).arg("--dbpath").arg(data);
        command.args(["--port", &port.number().to_string(), "--bind_ip=127.0.0.1", "--nounixsocket"]);
        command.args([
            "--tlsMode=requireTLS",
            "--tlsCAFile=server.pem",
            "--tlsCertificateKeyFile",
            certificate,
        ])
    });
    wait_until("a server with TLS", || {
        server.assert_running();
        async { TcpStream::connect(port.host()).await.is_ok() }
    })
    .await;
    server
}

#[tokio::test]
async fn each_tls_set_up_connects_or_gets_the_command_that_converts_it() {
    let (cli, port) = (cli(), Port::reserve());
    shell(
        &cli,
        "new='-config /dev/null -newkey rsa:2048 -nodes'
         openssl req -x509 $new -subj /CN=db -keyout ca.key -out ca.pem \
           -addext basicConstraints=critical,CA:TRUE -addext subjectAltName=DNS:db.example.test,IP:127.0.0.1
         cat ca.pem ca.key > server.pem
         openssl req $new -subj /CN=client -keyout client.key -out client.csr
         openssl x509 -req -in client.csr -CA ca.pem -CAkey ca.key -out old.crt
         cat old.crt client.key > old.pem
         openssl req -x509 -config /dev/null -key client.key -subj /CN=client -CA ca.pem -CAkey ca.key \
           -addext extendedKeyUsage=clientAuth -out client.crt
         cat client.crt client.key > client.pem
         (cat client.crt; openssl rsa -in client.key -traditional -aes256 -passout pass:word) > traditional.pem
         (cat client.crt; openssl pkcs8 -topk8 -in client.key -v1 PBE-SHA1-3DES -passout pass:word) > des.pem",
    );
    let untrusting =
        |client: &str| format!("mongodb://{}/?tls=true&tlsCertificateKeyFile={client}", port.host());
    let uri = |client: &str| untrusting(client) + "&tlsCAFile=ca.pem&tlsCertificateKeyFilePassword=word";

    let mut own_authority = server_with(&cli, &port, "server.pem").await;
    shell(&cli, &mending_command(&cli, 1, &uri("client.pem")).await);
    shell(&cli, "openssl x509 -in new-server.pem -noout -text | grep -q DNS:db.example.test");
    own_authority.kill();
    let _server = server_with(&cli, &port, "new-server.pem").await;
    cli.text(&["backup", "--uri", &uri("client.pem")]).await;

    let unknown = cli
        .fails(1, &["backup", "--uri", &(untrusting("client.pem") + "&serverSelectionTimeoutMS=1000")])
        .await;
    assert!(unknown.contains("system's store"), "{unknown}");
    cli.clone().env("SSL_CERT_FILE", "ca.pem").text(&["backup", "--uri", &untrusting("client.pem")]).await;

    // OpenSSL 3.2 and later no longer make a certificate of version 1.
    let text =
        Command::new("openssl").args(["x509", "-text", "-in", "old.crt"]).current_dir(cli.folder()).output();
    let is_old = String::from_utf8(text.unwrap().stdout).unwrap().contains("Version: 1");
    for client in ["traditional.pem", "des.pem"].into_iter().chain(is_old.then_some("old.pem")) {
        let command = mending_command(&cli, 2, &uri(client)).await;
        let made = command.rsplit(' ').next().unwrap().trim_end_matches(')');
        assert!(!cli.folder().join(made).exists(), "{command}");
        shell(&cli, &command.replace("-topk8", "-topk8 -passin pass:word -passout pass:word"));
        cli.text(&["backup", "--uri", &uri(made)]).await;
    }
}

/// A SOCKS5 proxy for the login `me:word`. It notes its own end of each connection that it makes.
async fn serve_socks(mut client: TcpStream, ends: Arc<Mutex<BTreeSet<String>>>) -> std::io::Result<()> {
    async fn counted(client: &mut TcpStream) -> std::io::Result<Vec<u8>> {
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await.map(|_| bytes)
    }
    client.read_u8().await?;
    assert!(counted(&mut client).await?.contains(&2), "no login is offered");
    client.write_all(&[5, 2]).await?;
    client.read_u8().await?;
    assert_eq!([counted(&mut client).await?, counted(&mut client).await?], [&b"me"[..], b"word"]);
    client.write_all(&[1, 0]).await?;
    // The address is loopback, as four bytes or as a name.
    match client.read_u32().await? & 0xff {
        1 => drop(client.read_u32().await?),
        _ => drop(counted(&mut client).await?),
    }
    let mut server = TcpStream::connect(("127.0.0.1", client.read_u16().await?)).await?;
    ends.lock().unwrap().insert(server.local_addr()?.to_string());
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_connection_goes_through_the_socks_proxy() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 10).await;
    let (proxy, ends) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<BTreeSet<String>>>::default());
    let (port, noted) = (proxy.local_addr().unwrap().port(), Arc::clone(&ends));
    tokio::spawn(async move {
        while let Ok((client, _)) = proxy.accept().await {
            tokio::spawn(serve_socks(client, Arc::clone(&noted)));
        }
    });
    let options =
        format!("proxyHost=127.0.0.1&proxyPort={port}&proxyUsername=me&proxyPassword=word&appName=proxied");
    assert_eq!(
        cli().json(&["backup", "--uri", &format!("{}&{options}", source.uri())]).await["documents"],
        10
    );

    let log = source.admin(doc! { "getLog": "global" }).await;
    let lines = log.get_array("log").unwrap().iter().filter_map(|line| line.as_str());
    let greetings = lines.filter(|line| line.contains("client metadata") && line.contains("proxied"));
    let remote = |line: &str| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()["attr"]["remote"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let remotes: BTreeSet<String> = greetings.map(remote).collect();
    assert!(remotes.len() > 2 && remotes.is_subset(&ends.lock().unwrap()), "{remotes:?}");
}

/// Stands in for a server that has these mechanisms, which the community's lacks. It refuses each login
/// once it has the proof, and returns that.
async fn proof_of_login(mut client: TcpStream) -> std::io::Result<Document> {
    loop {
        let mut message = vec![0; client.read_u32_le().await? as usize - 4];
        client.read_exact(&mut message).await?;
        assert_eq!(message[8..12], 2013_u32.to_le_bytes(), "only OP_MSG is spoken here");
        let command = Document::from_reader(&message[17..]).unwrap();
        let payload = command
            .get_binary_generic("payload")
            .ok()
            .map(|bytes| Document::from_reader(&bytes[..]).unwrap());
        let binary = |bytes| bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes };
        let (reply, proof) = match payload {
            None => (
                doc! { "ok": 1, "ismaster": true, "isWritablePrimary": true, "minWireVersion": 0, "maxWireVersion": 25, "maxBsonObjectSize": 16 << 20, "maxMessageSizeBytes": 48_000_000, "maxWriteBatchSize": 100_000 },
                None,
            ),
            Some(first) if first.contains_key("r") => {
                let nonce = binary(first.get_binary_generic("r").unwrap().repeat(2));
                let challenge = doc! { "s": nonce, "h": "sts.invalid" }.to_vec().unwrap();
                (doc! { "ok": 1, "conversationId": 1, "done": false, "payload": binary(challenge) }, None)
            }
            proof => {
                (doc! { "ok": 0, "code": 18, "codeName": "AuthenticationFailed", "errmsg": "refused" }, proof)
            }
        };
        let body = reply.to_vec().unwrap();
        let length = (21 + body.len() as u32).to_le_bytes();
        client
            .write_all(&[&length[..], &[0; 4], &message[..4], &message[8..12], &[0; 5], &body].concat())
            .await?;
        if let Some(proof) = proof {
            return Ok(proof);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cloud_identity_is_proved_to_the_server() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let uri = format!("mongodb://{}/?authMechanism=", listener.local_addr().unwrap());
    let (sender, mut proofs) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let sender = sender.clone();
            tokio::spawn(async move { proof_of_login(client).await.map(|proof| sender.send(proof).is_ok()) });
        }
    });
    let cli = cli().env("AWS_ACCESS_KEY_ID", "testing").env("AWS_SECRET_ACCESS_KEY", "testing-secret");
    let cli = cli.env("AWS_SESSION_TOKEN", "session").env("AWS_REGION", "us-east-1");
    let cli = cli.env("AWS_ENDPOINT_URL", format!("http://{}", Port::reserve().host()));
    let mut proof = async |cli: &Cli, mechanism: &str| {
        let error = cli.fails(1, &["backup", "--uri", &format!("{uri}{mechanism}")]).await;
        assert!(error.contains("refused"), "{error}");
        proofs.recv().await.unwrap()
    };

    let signed = proof(&cli, "MONGODB-AWS").await;
    assert!(
        signed.get_str("a").unwrap().contains("Credential=testing/")
            && signed.get_str("t").unwrap() == "session"
    );
    fs::write(cli.folder().join("token"), "a.b.c").unwrap();
    let pod = cli.clone().env("AZURE_FEDERATED_TOKEN_FILE", "token");
    assert_eq!(
        proof(&pod, "MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:k8s").await,
        doc! { "jwt": "a.b.c" }
    );

    assert!(
        cli.fails(2, &["backup", "--uri", &format!("{uri}MONGODB-OIDC")]).await.contains("ENVIRONMENT:k8s")
    );
    if !cfg!(feature = "kerberos") {
        assert!(
            cli.fails(2, &["backup", "--uri", &format!("{uri}GSSAPI")]).await.contains("--features kerberos")
        );
    }
}
