//! `verify`, `copy` and `repair`.

use bson::doc;
use serde_json::{Value, json};
use tidemark_testbed::{Deployment, S3Server, assert_same};

use crate::{backup, catch_up, cli, files, hire};

#[tokio::test]
async fn damage_is_named_and_a_mirror_on_s3_heals_it_with_the_right_to_read_alone() {
    let (source, target, server) =
        tokio::join!(Deployment::replica_set(1), Deployment::standalone(), S3Server::start());
    let (proxy, environment) = server.behind_proxy().await;
    let (cli, mirror) =
        (cli().envs(environment).env("TIDEMARK_PASSWORD", "correct horse"), server.url("mirror"));
    hire(&source, 0..100).await;
    let id = backup(&cli, &source).await;
    for batch in 1..3 {
        hire(&source, batch * 100..batch * 100 + 100).await;
        catch_up(&cli, &source).await;
    }
    assert!(cli.fails(1, &["copy", "--to-repo", &mirror, "--no-create"]).await.contains("no mirror"));
    assert!(cli.fails(2, &["copy", "--to-repo", "./repo/"]).await.contains("itself"));
    assert_eq!(cli.json(&["copy", "--to-repo", &mirror]).await["copied"], json!([id]));
    assert_eq!(cli.json(&["copy", "--to-repo", &mirror]).await["objects"], 0);

    proxy.set_read_only(true);
    for path in files(&cli.repo()) {
        let (key, sound) =
            (path.strip_prefix(cli.repo()).unwrap().to_str().unwrap(), std::fs::read(&path).unwrap());
        let mut damaged = sound.clone();
        damaged[sound.len() / 2] ^= 1;
        std::fs::write(&path, damaged).unwrap();
        let report: Value = serde_json::from_str(&cli.exits(3, &["verify", "--json"]).await.stdout).unwrap();
        let problem = &report["problems"][0];
        assert!(
            report["ok"] == false && problem["message"].as_str().unwrap().contains(key),
            "{key}: {report}"
        );
        assert_eq!(
            problem["backups"] == json!([id]),
            key.contains(&id) && !key.starts_with("seen/"),
            "{key}: {report}"
        );
        if key.starts_with("backups/") || (key.starts_with("oplog/") && !key.contains("start")) {
            assert_eq!(problem["ranges"].as_array().unwrap().len(), 1, "{key}: {report}");
        }
        assert_eq!(cli.json(&["repair", "--from-repo", &mirror]).await["healed"], json!([key]));
        // The mirror has only the last record of how far the oplog went; an earlier one is made anew.
        assert!(std::fs::read(&path).unwrap() == sound || key.starts_with("seen/oplog/"), "{key}");
    }
    assert!(cli.text(&["verify"]).await.contains("No problem"));
    assert_eq!(cli.json(&["list"]).await["backups"][0]["verified"]["ok"], true);

    assert_eq!(cli.json(&["list", "--repo", &mirror]).await["ranges"], cli.json(&["list"]).await["ranges"]);
    assert!(cli.exits(0, &["verify", "--repo", &mirror]).await.stderr.contains("not recorded"));
    cli.text(&["restore", "--repo", &mirror, "--uri", target.uri()]).await;
    assert_same(&source, &target).await;
    assert!(cli.fails(1, &["delete", &id, "--yes", "--repo", &mirror]).await.contains("s3:PutObject"));

    let profile = format!(
        "[offsite]\naws_access_key_id={}\naws_secret_access_key={}\n",
        S3Server::KEY,
        S3Server::SECRET
    );
    std::fs::write(cli.folder().join("credentials"), profile).unwrap();
    let other_account = cli
        .clone()
        .envs([("AWS_SECRET_ACCESS_KEY", "other"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]);
    other_account.exits(1, &["list", "--repo", &mirror]).await;
    other_account.text(&["list", "--repo", &format!("{mirror}?profile=offsite")]).await;

    assert_eq!(cli.json(&["verify", "--against", target.uri()]).await["comparison"]["documents"], 300);
    target
        .run(
            "payroll",
            doc! { "update": "salaries", "updates": [{ "q": { "_id": 7 }, "u": { "note": "other" } }] },
        )
        .await;
    assert!(cli.exits(3, &["verify", "--against", target.uri()]).await.stdout.contains("payroll.salaries"));
    assert_eq!(cli.json(&["list"]).await["backups"][0]["verified"]["ok"], true);
}
