//! The names of the deployments that a repository holds. Each is one line of history.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result};

use crate::catalog::Catalog;
use crate::format::keys::Key;
use crate::{BackupSummary, Group, Origin, Repository, Timeline};

const NAME_CHARACTERS_MAX: usize = 64;
/// What reports say in place of a deployment's name, for an import.
pub(crate) const IMPORT: &str = "import";
/// A record is changed by reading it and writing the next, and another writer can come between.
pub(crate) const TRIES_MAX: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeploymentRecord {
    /// As in [`Group`].
    pub id: String,
    pub name: String,
    /// Whether a user chose the name, and so knows of the deployment.
    pub is_named: bool,
    /// Counts the repository's deployments in the order that they came.
    pub number: u32,
    /// The id that its servers give, which their clones give too.
    pub server: String,
    /// As they were last seen; empty if they are not known.
    pub hosts: Vec<String>,
    pub retired: bool,
    /// The id of the deployment that it began as a copy of.
    pub forked_from: Option<String>,
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._:-".contains(character)
}

/// Refuses a name that could not be typed into a command as it is.
pub fn check_deployment_name(name: &str) -> Result<()> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= NAME_CHARACTERS_MAX
        && name.chars().all(is_name_character);
    if is_plain && name != IMPORT {
        return Ok(());
    }
    Err(Error::usage(format!("{name:?} cannot be a deployment's name")).with_hint(format!(
        "use up to {NAME_CHARACTERS_MAX} letters, digits, '.', '_', ':' and '-', start with a letter or a digit, and avoid {IMPORT:?}"
    )))
}

/// `wish`, made a name that none of `taken` has.
pub(crate) fn unique_name(wish: &str, taken: &[DeploymentRecord]) -> String {
    let plain = wish.chars().map(|character| if is_name_character(character) { character } else { '-' });
    let stem: String =
        plain.skip_while(|first| !first.is_ascii_alphanumeric()).take(NAME_CHARACTERS_MAX).collect();
    let stem = if stem.is_empty() { "deployment" } else { &stem };
    let mut name = stem.to_owned();
    for number in 2.. {
        if name != IMPORT && taken.iter().all(|other| other.name != name) {
            break;
        }
        name = format!("{stem}-{number}");
    }
    name
}

/// Oldest first. One that has backups and no record is named by their label.
pub(crate) fn all(catalog: &Catalog, backups: &[BackupSummary]) -> Vec<DeploymentRecord> {
    let mut recorded: Vec<_> = catalog.deployments.values().map(|(_, record)| record).collect();
    recorded.sort_by_key(|record| (record.number, &record.id));
    let mut all = Vec::new();
    for record in recorded {
        // Two writers can take one name at the same moment.
        all.push(DeploymentRecord { name: unique_name(&record.name, &all), ..record.clone() });
    }
    let labelled = backups.iter().filter(|backup| backup.origin != Origin::Import);
    let labelled = labelled.map(|backup| (&backup.group.deployment, backup.label.as_str()));
    let unlabelled = catalog.groups.values().map(|group| (&group.deployment, ""));
    for (id, label) in labelled.chain(unlabelled) {
        if all.iter().all(|known| known.id != *id) {
            all.push(DeploymentRecord::new(id.clone(), id.clone(), label, &all));
        }
    }
    all
}

impl DeploymentRecord {
    pub(crate) fn new(id: String, server: String, wished_name: &str, others: &[Self]) -> Self {
        Self {
            id,
            name: unique_name(wished_name, others),
            is_named: false,
            number: others.iter().map(|other| other.number.saturating_add(1)).max().unwrap_or(0),
            server,
            hosts: Vec::new(),
            retired: false,
            forked_from: None,
        }
    }
}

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
        let (catalog, token) = (&timeline.catalog, self.secrets.token(record.id.as_bytes()));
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

    /// Records the names and the oplog's groups that only backups imply, so that they outlast those.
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

    /// Says whose oplog the group's token stands for. It comes before the group's first segment.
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
