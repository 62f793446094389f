//! A replica set: a whole deployment, a shard or the config servers.

use bson::doc;
use futures::future::join_all;
use mongodb::Client;

use crate::{
    Member,
    member::{admin, connect},
    security::{Security, create_user},
    wait_for, wait_until,
};

pub struct ReplicaSet {
    name: String,
    members: Vec<Member>,
    security: Security,
    uri: String,
    client: Client,
}

impl ReplicaSet {
    /// Returns once there is a primary and all others are secondaries.
    pub(crate) async fn form(name: &str, members: Vec<Member>, security: &Security) -> Self {
        let uri = security.uri(security.root(), &hosts(&members), &format!("replicaSet={name}"));
        if !members[0].is_reused {
            initiate(name, &members, security).await;
        }
        let set =
            Self { name: name.into(), members, security: security.clone(), client: connect(&uri).await, uri };
        set.wait_until_healthy().await;
        set
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// More options can be appended with `&`.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn hosts(&self) -> String {
        hosts(&self.members)
    }

    /// `NAME/HOST,HOST`, as `addShard` takes it.
    pub fn address(&self) -> String {
        format!("{}/{}", self.name, self.hosts())
    }

    /// Creates a user on this set alone, and returns a connection string that logs in as it.
    pub async fn create_user(&self, name: &str, password: &str, roles: &[&str]) -> String {
        create_user(&self.client, name, Some(password), roles).await;
        self.security.uri(Some((name, password)), &self.hosts(), &format!("replicaSet={}", self.name))
    }

    /// Waits for there to be one.
    pub async fn primary(&self) -> &Member {
        primary(&self.members).await
    }

    /// The members that are secondaries now.
    pub async fn secondaries(&self) -> Vec<&Member> {
        let states = join_all(self.members.iter().map(Member::is_secondary)).await;
        self.members.iter().zip(states).filter_map(|(member, is)| is.then_some(member)).collect()
    }

    /// Waits until every member is the primary or a secondary.
    pub async fn wait_until_healthy(&self) {
        self.primary().await;
        wait_until("the secondaries", || async { self.secondaries().await.len() + 1 == self.members.len() })
            .await;
    }

    /// Hands over to another member, and returns it once it takes writes.
    pub async fn step_down(&self) -> &Member {
        let old = self.primary().await;
        old.admin(doc! { "replSetStepDown": 60, "secondaryCatchUpPeriodSecs": 50 }).await;
        let new = self.primary().await;
        old.admin(doc! { "replSetFreeze": 0 }).await;
        new
    }
}

fn hosts(members: &[Member]) -> String {
    members.iter().map(Member::host).collect::<Vec<_>>().join(",")
}

async fn primary(members: &[Member]) -> &Member {
    wait_for("a primary", || async {
        let states = join_all(members.iter().map(Member::is_primary)).await;
        states.iter().position(|&is| is).map(|index| &members[index])
    })
    .await
}

async fn initiate(name: &str, members: &[Member], security: &Security) {
    let listed = members.iter().zip(0..).map(|(member, id)| doc! { "_id": id, "host": member.host() });
    // Any shorter, and a busy machine causes elections that no test asked for.
    let settings = doc! { "electionTimeoutMillis": 4000, "heartbeatIntervalMillis": 500 };
    let config = doc! { "_id": name, "members": listed.collect::<Vec<_>>(), "settings": settings };
    let first = &members[0];
    admin(&first.anonymous, doc! { "replSetInitiate": config }).await;
    wait_until("the first election", || async {
        // Spares the election timeout. It is refused until the others have the configuration.
        let _ = first.anonymous.database("admin").run_command(doc! { "replSetStepUp": 1 }).await;
        join_all(members.iter().map(Member::is_primary)).await.contains(&true)
    })
    .await;
    if let Some((name, password)) = security.root() {
        create_user(&primary(members).await.anonymous, name, Some(password), &["root"]).await;
    }
}
