//! What a restore takes from a larger flow that it is a step of: a restore in parts, or a standby.

use std::collections::{HashMap, HashSet};

use tidemark_history::state::Part;
use tidemark_model::{Error, Namespace, Result};

use super::journal::JournalEntry;
use super::step::{Start, Step};
use super::survey::Survey;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Task {
    #[default]
    Whole,
    /// Checks, drops and creates, and loads nothing.
    Prepare,
    /// Inserts into prepared collections, and does nothing else.
    Load(Part),
    /// Does all that follows the loads.
    Finish,
}

/// The default is a restore that is not part of a larger flow.
#[derive(Default)]
pub(crate) struct Role {
    /// The salt of the pseudonyms, where they must match those of other restores.
    pub(super) salt: Option<String>,
    /// The only collections to restore, by their names in the backup. Rules may then match nothing.
    pub(super) only: Option<HashSet<Namespace>>,
    pub(super) task: Task,
    /// The collections that were prepared, each with how far this task has come.
    pub(super) prepared: Vec<JournalEntry>,
    /// Whether this task may have stored documents before.
    pub(super) is_repeat: bool,
    /// The name of a record for this task's progress.
    pub(super) journal: Option<String>,
}

impl Role {
    pub fn of_standby(salt: &str, only: Option<HashSet<Namespace>>) -> Self {
        Self { salt: Some(salt.into()), only, ..Self::default() }
    }

    /// Starts each step on its prepared collection, and returns the entries of those.
    pub(super) fn place(&self, survey: &Survey, steps: &mut Vec<Step>) -> Result<Vec<JournalEntry>> {
        let entries: HashMap<&Namespace, &JournalEntry> =
            self.prepared.iter().map(|entry| (&entry.namespace, entry)).collect();
        steps.retain(|step| self.task == Task::Finish || !step.spec.is_view());
        for step in steps {
            step.found = survey.get(step.namespace()).cloned();
            let found = step.found.as_ref().and_then(|spec| spec.id);
            step.start = match entries.get(step.namespace()) {
                None if step.spec.is_view() => Start::Empty,
                Some(&entry) if found == Some(entry.id) && self.is_repeat => {
                    Start::Resume { entry: entry.clone(), is_checked: true }
                }
                Some(entry) if found == Some(entry.id) => Start::Empty,
                _ => return Err(replaced(step.namespace())),
            };
        }
        Ok(self.prepared.clone())
    }
}

pub(super) fn replaced(name: &Namespace) -> Error {
    Error::failed(format!("{} was dropped or replaced after the parts began", name.logical())).with_hint(
        "keep other clients away from the target, and start all parts again with a new --run NAME and --drop",
    )
}
