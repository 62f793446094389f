//! What a restore did, or would do.

use serde::Serialize;
use tidemark_history::masking::Counts;
use tidemark_history::state::{Part, State};
use tidemark_model::{Expiry, Namespace, Point, Result, Version};
use tidemark_storage::{BackupId, Consistency};

use super::step::{Start, Step};
use crate::apply;

/// The result of a restore. In a plan, the counts of collections that the oplog changed can be estimates.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RestoreReport {
    /// The name of the deployment that the backup is of.
    pub deployment: String,
    /// The backup that the restore starts from.
    pub backup: BackupId,
    /// The moment restored; `None` for a backup that is not of one moment.
    pub point: Option<Point>,
    /// How exactly the backup shows one moment.
    pub consistency: Consistency,
    /// The target's replica set name, or else its first host.
    pub target: String,
    /// Whether this is only a plan.
    pub dry_run: bool,
    /// The documents restored, with those of the run that was resumed. A time series counts in buckets.
    pub documents: u64,
    /// Their size as BSON.
    pub bytes: u64,
    /// The collections and views restored, by name.
    pub collections: Vec<RestoredCollection>,
    /// What `drop` removes from the target.
    pub dropped: Vec<DroppedCollection>,
    /// Collections that only the target has. They stay.
    pub target_only: Vec<Namespace>,
    /// With `only_missing`: documents left out because the target holds their `_id`.
    pub already_present: u64,
    /// With `only_missing`: documents that are missing, and that a unique index refused.
    pub clashes: u64,
    /// The server's messages for the first few clashes.
    pub clash_examples: Vec<String>,
    /// With `users`: what became of the backup's users and roles.
    pub accounts: RestoredAccounts,
    /// The mongosh commands that turn on the expiry that was held off.
    pub expiry_commands: Vec<String>,
    /// What the source had and the target does not get, or gets in another form.
    pub omissions: Vec<String>,
    /// What may need action, such as an expiry that is on.
    pub warnings: Vec<String>,
    /// The documents, indexes, collections and users that should have been restored and were not.
    pub problems: Vec<String>,
    /// For one part of a shared restore. `documents` and `bytes` then count what this part loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<PartReport>,
}

/// Where a shared restore stood when one of its parts ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PartReport {
    /// The part that ended.
    pub part: Part,
    /// The parts that had not loaded their documents yet.
    pub waiting_for: Vec<u32>,
    /// Whether the whole restore was finished, with its indexes.
    pub finished: bool,
}

impl RestoreReport {
    /// Whether the target has all that was asked for, apart from the `omissions`.
    pub fn is_complete(&self) -> bool {
        self.problems.is_empty() && self.clashes == 0
    }

    pub(super) fn new(state: &State, target: &str) -> Self {
        let manifest = state.manifest();
        Self {
            deployment: state.deployment().into(),
            backup: manifest.id.clone(),
            point: state.point(),
            consistency: manifest.consistency,
            target: target.to_owned(),
            dry_run: true,
            documents: 0,
            bytes: 0,
            collections: Vec::new(),
            dropped: Vec::new(),
            target_only: Vec::new(),
            already_present: 0,
            clashes: 0,
            clash_examples: Vec::new(),
            accounts: RestoredAccounts::default(),
            expiry_commands: Vec::new(),
            omissions: [&manifest.omissions, state.omissions()].concat(),
            warnings: Vec::new(),
            problems: Vec::new(),
            part: None,
        }
    }

    pub(super) fn describe(&mut self, steps: &[Step]) {
        for step in steps {
            let (namespace, documents, bytes) = (step.namespace().logical(), step.documents, step.bytes);
            if let Start::Replace(documents) = step.start {
                self.dropped.push(DroppedCollection { namespace: namespace.clone(), documents });
            }
            self.collections.push(RestoredCollection {
                namespace,
                source: step.source.logical(),
                documents,
                bytes,
                counts: step.counts,
                writes: apply::Counts::default(),
            });
            self.documents += documents;
            self.bytes += bytes;
        }
    }

    pub(super) fn note_held(
        &mut self,
        expiry: &Expiry,
        namespace: &Namespace,
        was_asked: bool,
        server: Version,
    ) -> Result<()> {
        let why = if was_asked {
            "it is held off as asked"
        } else {
            "it would delete restored documents at once, and is held off"
        };
        self.omissions.push(format!("{}: {why}", expiry.describe(namespace)));
        self.expiry_commands.extend(expiry.commands(namespace, server)?);
        Ok(())
    }
}

/// One collection or view of a restore.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RestoredCollection {
    /// Its name on the target.
    pub namespace: Namespace,
    /// Its name in the backup.
    pub source: Namespace,
    /// The documents restored.
    pub documents: u64,
    /// Their size as BSON.
    pub bytes: u64,
    /// What queries and masks did to it, in all parts together.
    #[serde(flatten)]
    pub counts: Counts,
    /// What the load wrote to the target's oplog.
    #[serde(skip)]
    pub(crate) writes: apply::Counts,
}

/// A collection or view of the target that is replaced.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DroppedCollection {
    /// Its name.
    pub namespace: Namespace,
    /// The server's estimate; `None` if the user may not read it.
    pub documents: Option<u64>,
}

/// Users and roles, each written as `user NAME@DATABASE` or `role NAME@DATABASE`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RestoredAccounts {
    /// Those that the target lacked.
    pub added: Vec<String>,
    /// Those that `drop` sets back to the backup's password and rights, in place.
    pub replaced: Vec<String>,
    /// Those that stay as the target has them. Any that differ from the backup's are among the omissions.
    pub kept: Vec<String>,
    /// The users that only the target has. They stay.
    pub target_only: Vec<String>,
}
