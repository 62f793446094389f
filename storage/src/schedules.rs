//! The agents' schedules, saved so that they outlive their cluster. Earlier versions stay.

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, ErrorKind, Result};

use crate::Repository;
use crate::format::keys::{self, Key};

#[derive(Serialize, Deserialize)]
struct Saved {
    /// Opaque here: only the agents' code parses it.
    schedules: String,
}

impl Repository {
    /// Writes nothing if the newest version for the deployment with this id is the same.
    pub async fn save_schedules(&self, deployment: &str, schedules: &str) -> Result<()> {
        let newest = self.newest_schedules(deployment).await?;
        let mut serial = 0;
        if let Some(key @ Key::Schedules { serial: last, .. }) = &newest {
            match self.read::<Saved>(key).await {
                Ok(Some(saved)) if saved.schedules == schedules => return Ok(()),
                Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
                _ => serial = last.saturating_add(1),
            }
        }
        let key = Key::Schedules { token: self.secrets.token(deployment.as_bytes()), serial };
        self.create(&key, &Saved { schedules: schedules.into() }).await.map(drop)
    }

    /// The schedules of the deployment `name`, or of the only one that has any.
    pub async fn saved_schedules(&self, name: Option<&str>) -> Result<String> {
        let timeline = self.timeline().await?;
        let candidates = match name {
            Some(name) => std::slice::from_ref(timeline.deployment_named(name)?),
            None => timeline.deployments(),
        };
        let mut found = Vec::new();
        for deployment in candidates {
            found.extend(self.newest_schedules(&deployment.id).await?.map(|key| (deployment, key)));
        }
        // Those of a retired deployment serve until its successor has its own.
        if found.iter().any(|(deployment, _)| !deployment.retired) {
            found.retain(|(deployment, _)| !deployment.retired);
        }
        let saved = match &found[..] {
            [] => None,
            [(_, key)] => self.read::<Saved>(key).await?,
            _ => {
                let flags: Vec<_> =
                    found.iter().map(|(own, _)| format!("--deployment {}", own.name)).collect();
                return Err(Error::refused("several deployments have saved schedules")
                    .with_hint(format!("choose with {}", flags.join(" or "))));
            }
        };
        saved.map(|saved| saved.schedules).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "no schedules are saved")
                .with_hint("agents save them within a minute, once their deployment has a backup")
        })
    }

    async fn newest_schedules(&self, deployment: &str) -> Result<Option<Key>> {
        let wanted = self.secrets.token(deployment.as_bytes());
        let serials = self.list(keys::SCHEDULES).await?.into_iter().filter_map(|object| match object.key {
            Key::Schedules { token, serial } if token == wanted => Some(serial),
            _ => None,
        });
        Ok(serials.max().map(|serial| Key::Schedules { token: wanted.clone(), serial }))
    }
}
