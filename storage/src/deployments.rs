//! Changing the records of a repository's deployments.

use std::collections::BTreeSet;

use tidemark_model::{Error, Result};

use crate::format::keys::Key;
use crate::{DeploymentRecord, Group, Repository, Timeline, check_deployment_name};

/// A change is a read and then a write of the next version, which can lose a race with another writer.
pub(crate) const TRIES_MAX: usize = 8;

impl Repository {
    pub async fn rename_deployment(&self, name: &str, new_name: &str) -> Result<()> {
        check_deployment_name(new_name)?;
        self.change_deployment(name, |record, timeline| {
            if timeline.deployments().iter().any(|other| other.name == new_name && other.id != record.id) {
                return Err(Error::refused(format!("another deployment is named {new_name}"))
                    .with_hint("rename that one first, or choose another name"));
            }
            (record.name, record.is_named) = (new_name.into(), true);
            Ok(())
        })
        .await
    }

    pub async fn set_retired(&self, name: &str, retired: bool) -> Result<()> {
        self.change_deployment(name, |record, _| {
            record.retired = retired;
            Ok(())
        })
        .await
    }

    async fn change_deployment(
        &self,
        name: &str,
        change: impl Fn(&mut DeploymentRecord, &Timeline) -> Result<()>,
    ) -> Result<()> {
        for _ in 0..TRIES_MAX {
            let timeline = self.timeline().await?;
            let mut record = timeline.deployment_named(name)?.clone();
            change(&mut record, &timeline)?;
            if self.save_deployment(&record, &timeline).await? {
                return self.record_implied(&timeline, Some(&record.id)).await;
            }
        }
        Err(contended())
    }

    /// Returns `false` if the record has changed since `timeline` was read.
    pub(crate) async fn save_deployment(
        &self,
        record: &DeploymentRecord,
        timeline: &Timeline,
    ) -> Result<bool> {
        let catalog = &timeline.catalog;
        let token = self.secrets.token(record.id.as_bytes());
        if catalog.deployments.get(&token).is_some_and(|(_, stored)| stored == record) {
            return Ok(true);
        }
        let damaged = catalog.unreadable.iter().filter_map(|(key, _)| match key {
            Key::Deployment { token: other, serial } if *other == token => Some(*serial),
            _ => None,
        });
        let last = damaged.chain(catalog.deployments.get(&token).map(|(serial, _)| *serial)).max();
        self.create(&Key::Deployment { token, serial: last.map_or(0, |last| last.saturating_add(1)) }, record)
            .await
    }

    /// Writes records for the deployments and groups that are known only from backups, so
    /// that they outlast them.
    pub(crate) async fn record_implied(&self, timeline: &Timeline, except: Option<&str>) -> Result<()> {
        for record in timeline.deployments().iter().filter(|record| Some(&*record.id) != except) {
            self.save_deployment(record, timeline).await?;
        }
        let followed: BTreeSet<_> = timeline.chains.keys().map(|track| &track.group).collect();
        for group in followed.into_iter().filter_map(|token| timeline.groups.get(token)) {
            self.record_group(group, timeline).await?;
        }
        Ok(())
    }

    /// Records which group a token stands for. It must be written before the group's first segment.
    pub async fn record_group(&self, group: &Group, timeline: &Timeline) -> Result<()> {
        let token = group.token(&self.secrets);
        if !timeline.catalog.groups.contains_key(&token) {
            self.create(&Key::Group(token), &group.canonical()).await?;
        }
        Ok(())
    }
}

pub(crate) fn contended() -> Error {
    Error::unavailable("other commands keep changing the deployment's record").with_hint("run this again")
}
