//! An agent whose user is replaced under it.

use bson::doc;
use tidemark_testbed::Deployment;

use crate::fleet::{Fleet, SHORT_LEASE, cli, load_orders};

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_logs_in_again_once_its_user_is_back() {
    let source = Deployment::builder().auth().replica_set(1).await;
    load_orders(&source, 10).await;
    let uri = source.create_user("agent", "s3cret-word", &["root"]).await;
    let mut fleet = Fleet::new(cli(&uri));
    fleet.add(1, &SHORT_LEASE).await;
    // This opens the connections to the member too.
    fleet.cli.json(&["submit", "backup", "--wait"]).await;

    source.admin(doc! { "dropUser": "agent" }).await;
    fleet.wait_for_log(0, "cannot use the control collections").await;
    source.create_user("agent", "s3cret-word", &["root"]).await;
    let job = fleet.submit(&["backup"]).await;
    assert_eq!(fleet.ends(&job, "succeeded").await["attempt"], 1, "{}", fleet.logs());
}
