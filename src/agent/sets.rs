//! The deployment's replica sets, and whether this agent has a member of each to read from.

use std::time::Duration;

use bson::rawdoc;
use tidemark_cluster::{Source, SourceSet};
use tidemark_coord::Fitness;
use tidemark_model::SetRole;
use tokio::sync::Mutex;

use crate::{Error, ErrorKind, Result};

const PROBE_LIMIT: Duration = Duration::from_secs(8);

pub(super) struct Sets {
    source: Source,
    /// Kept for their open connections.
    known: Mutex<Vec<SourceSet>>,
}

impl Sets {
    pub fn new(source: Source) -> Self {
        Self { source, known: Mutex::default() }
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        Ok(self.source.sets().await?.into_iter().map(|set| set.name).collect())
    }

    /// The set of the member that `--node` names, if it names one.
    pub async fn of_node(&self) -> Result<Option<String>> {
        let Some(node) = &self.source.policy().node else { return Ok(None) };
        let mut trouble = None;
        for set in self.source.sets().await? {
            match set.members.fit_members().await {
                Ok(_) => return Ok(Some(set.name)),
                Err(error) if error.kind() == ErrorKind::Refused => {}
                Err(error) => trouble = Some(error),
            }
        }
        Err(trouble.unwrap_or_else(|| {
            Error::refused(format!("{node} is not a member of this deployment"))
                .with_hint("give --node the HOST:PORT of one of its mongod processes")
        }))
    }

    pub async fn fitness(&self, name: &str) -> Fitness {
        let probed = tokio::time::timeout(PROBE_LIMIT, self.probe(name)).await;
        probed.unwrap_or_else(|_| Err(Error::unavailable("no answer"))).unwrap_or_else(|error| {
            tracing::warn!(set = name, %error, "leaving a replica set to other agents");
            Fitness::Unfit
        })
    }

    async fn probe(&self, name: &str) -> Result<Fitness> {
        let set = self.find(name).await?;
        let hello = set.members.connection().command("admin", rawdoc! { "hello": 1 });
        let hello = match tokio::time::timeout(PROBE_LIMIT / 2, hello).await {
            Ok(Ok(hello)) => hello,
            failed => {
                // Its members may all have moved.
                self.known.lock().await.clear();
                // With only mongos in reach, the leader can still take a snapshot, or say why not.
                if set.role == SetRole::Config {
                    return Ok(Fitness::LastResort);
                }
                failed.map_err(|_| Error::unavailable("no member answers"))??
            }
        };
        let member = set.members.pick_member().await?;
        let has_others = hello.get_array("hosts").is_ok_and(|hosts| hosts.into_iter().nth(1).is_some());
        let is_bound_to_primary = self.source.policy().node.is_some() && !member.is_secondary;
        Ok(if is_bound_to_primary && has_others { Fitness::LastResort } else { Fitness::Fit })
    }

    async fn find(&self, name: &str) -> Result<SourceSet> {
        let mut known = self.known.lock().await;
        if !known.iter().any(|set| set.name == name) {
            *known = self.source.sets().await?;
        }
        let set = known.iter().find(|set| set.name == name).cloned();
        set.ok_or_else(|| Error::new(ErrorKind::NotFound, "it is not in the deployment"))
    }
}
