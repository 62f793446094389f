//! Which member a backup reads from.

use bson::doc;
use tidemark_testbed::{Deployment, Member, wait_until};

use crate::{cli, load_orders};

#[tokio::test]
async fn hidden_and_tagged_members_serve_on_request_and_lagging_ones_never() {
    let set = Deployment::replica_set(2).await;
    load_orders(&set, 10).await;
    let (primary, spare) = (set.primary().await, set.set().secondaries().await[0]);
    let mut config = set.admin(doc! { "replSetGetConfig": 1 }).await.get_document("config").unwrap().clone();
    config.insert("version", config.get_i32("version").unwrap() + 1);
    for member in
        config.get_array_mut("members").unwrap().iter_mut().filter_map(|member| member.as_document_mut())
    {
        if member.get_str("host").unwrap() == spare.host() {
            member.extend(doc! { "hidden": true, "priority": 0, "votes": 0, "tags": { "use": "backup" } });
        }
    }
    set.admin(doc! { "replSetReconfig": config }).await;
    wait_until("the new settings", || async {
        spare.admin(doc! { "hello": 1 }).await.contains_key("hidden")
    })
    .await;

    let (cli, uri) = (cli(), format!("{}&timeoutMS=300", set.uri()));
    let is_read_from_spare = async |flags: &[&str]| {
        let listings = async || {
            let status = spare.admin(doc! { "serverStatus": 1 }).await;
            let commands = status.get_document("metrics").unwrap().get_document("commands").unwrap();
            commands.get_document("listIndexes").unwrap().get_i64("total").unwrap()
        };
        let before = listings().await;
        cli.text(&[&["backup", "--uri", &uri], flags].concat()).await;
        listings().await > before
    };
    assert!(!is_read_from_spare(&[]).await);
    assert!(is_read_from_spare(&["--hidden", "--tag", "use=backup"]).await);
    assert!(is_read_from_spare(&["--node", &spare.host()]).await);
    assert!(cli.fails(1, &["backup", "--uri", &uri, "--tag", "use=nothing"]).await.contains("--tag"));

    spare.fail_point("rsSyncApplyStop", "alwaysOn", doc! {}).await;
    let last_write = async |member: &Member| {
        let hello = member.admin(doc! { "hello": 1 }).await;
        hello
            .get_document("lastWrite")
            .unwrap()
            .get_document("opTime")
            .unwrap()
            .get_timestamp("ts")
            .unwrap()
            .time
    };
    wait_until("the spare to lag", || async {
        primary.admin(doc! { "appendOplogNote": 1, "data": {} }).await;
        last_write(primary).await > last_write(spare).await + 4
    })
    .await;
    assert!(!is_read_from_spare(&["--hidden", "--max-lag", "1s"]).await);
}
