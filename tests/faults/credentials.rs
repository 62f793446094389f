//! AWS logins that change under a running command, or that go through a role.

use std::fs;

use tidemark_testbed::{Cli, Port, Process, S3Server, wait_until};

use crate::{BINARY, Scene};

/// A server on the data in `cli`'s folder that knows only the key `name`.
fn server_for(cli: &Cli, port: &Port, name: &str) -> Process {
    let data = cli.folder().join("data");
    fs::create_dir_all(data.join(S3Server::BUCKET)).unwrap();
    Process::start("minio", |command| {
        command.args(["server", "--quiet", "--address", &port.host()]).arg(&data).env("HOME", cli.folder());
        command.envs([("MINIO_ROOT_USER", name), ("MINIO_ROOT_PASSWORD", S3Server::SECRET)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
    })
}

fn save_key(cli: &Cli, name: &str) {
    fs::create_dir_all(cli.folder().join(".aws")).unwrap();
    let profile =
        format!("[default]\naws_access_key_id = {name}\naws_secret_access_key = {}\n", S3Server::SECRET);
    fs::write(cli.folder().join(".aws/credentials"), profile).unwrap();
}

#[tokio::test]
async fn follow_takes_up_a_rotated_credentials_file() {
    let (scene, port) = (Scene::start().await, Port::reserve());
    let cli = scene.cli().env("TIDEMARK_REPO", "s3://backups/prod").env("AWS_REGION", S3Server::REGION);
    let cli = cli.env("AWS_ENDPOINT_URL", format!("http://{}", port.host()));
    save_key(&cli, "old-key");
    let mut server = server_for(&cli, &port, "old-key");
    wait_until("a backup", || async { cli.run(&["backup"]).await.status == Some(0) }).await;
    let mut follow = cli.spawn(&["follow", "--interval", "200ms", "--verbose"]);
    let before = scene.change().await;
    wait_until("follow to be under way", || cli.covers(before)).await;

    // The old key ends before the new one is in the file.
    server.kill();
    let _server = server_for(&cli, &port, "new-key");
    let after = scene.change().await;
    wait_until("the old key to be refused", || {
        follow.assert_running();
        std::future::ready(follow.stderr().contains("InvalidAccessKeyId"))
    })
    .await;
    save_key(&cli, "new-key");
    wait_until("follow to go on", || {
        follow.assert_running();
        cli.covers(after)
    })
    .await;
}

/// Stands in for STS, since the SDK does not take MinIO's answer. It grants the key that the server knows.
async fn assume_role(headers: axum::http::HeaderMap, form: String) -> String {
    let signature = headers["authorization"].to_str().unwrap();
    assert!(signature.contains("=source-key/") && signature.contains("/us-east-1/sts/"), "{signature}");
    assert!(form.contains("role%2Fbackup"), "{form}");
    format!(
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{}</AccessKeyId>\
         <SecretAccessKey>{}</SecretAccessKey><SessionToken></SessionToken>\
         <Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
        S3Server::KEY,
        S3Server::SECRET
    )
}

#[tokio::test]
async fn a_profile_in_the_location_assumes_its_role() {
    let server = S3Server::start().await;
    let sts = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sts_url = format!("http://{}", sts.local_addr().unwrap());
    tokio::spawn(axum::serve(sts, axum::Router::new().fallback(assume_role)).into_future());
    let cli = Cli::new(BINARY).env("AWS_ENDPOINT_URL", server.endpoint());
    let cli = cli.env("AWS_ENDPOINT_URL_STS", sts_url);
    // The profile wins over these.
    let cli = cli.env("AWS_ACCESS_KEY_ID", "unknown").env("AWS_SECRET_ACCESS_KEY", "unknown");
    save_key(&cli, "source-key");
    let role = "role_arn = arn:aws:iam::123456789012:role/backup\nsource_profile = default";
    fs::write(cli.folder().join(".aws/config"), format!("[profile saver]\nregion = us-east-1\n{role}\n"))
        .unwrap();
    fs::create_dir(cli.folder().join("shop")).unwrap();
    fs::write(cli.folder().join("shop/orders.bson"), "").unwrap();

    cli.text(&["import", "shop", "--repo", "s3://backups/prod?profile=saver"]).await;
    cli.fails(1, &["list", "--repo", "s3://backups/prod?profile=default&region=us-east-1"]).await;
}
