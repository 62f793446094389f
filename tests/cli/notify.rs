use tidemark_testbed::Webhook;

use crate::{cli, with_dump};

#[tokio::test]
async fn a_webhook_hears_every_outcome_and_a_switch_only_success() {
    let hook = Webhook::start();
    let cli = with_dump(cli())
        .env("TIDEMARK_NOTIFY", hook.url("/all"))
        .env("TIDEMARK_NOTIFY_SUCCESS", hook.url("/ok"));
    let imported = cli.json(&["import", "dump"]).await;
    let failed = cli.run(&["import", "nothing"]).await;

    let [success, failure] = &hook.posts("/all")[..] else { panic!("{:?}", hook.posts("/all")) };
    assert_eq!((&success["ok"], &success["report"]["id"]), (&true.into(), &imported["id"]));
    assert_eq!((&failure["ok"], &failure["status"]), (&false.into(), &failed.status.into()));
    assert!(failure["error"].as_str().unwrap().contains("nothing"));
    assert_eq!(hook.posts("/ok"), std::slice::from_ref(success));
}

#[tokio::test]
async fn a_failed_notification_fails_nothing_and_shows_no_secret() {
    let (hook, cli) = (Webhook::start(), with_dump(cli()));
    for url in [hook.url("/broken/hunter2"), "hooks.example.com/hunter2".into()] {
        let run = cli.exits(0, &["import", "dump", "--notify", &url]).await;
        assert!(run.stderr.contains("not delivered") && !run.stderr.contains("hunter2"), "{}", run.stderr);
    }
    assert_eq!(cli.backups().await.len(), 2);
}
