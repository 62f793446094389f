//! What all steps of a standby work with.

use std::collections::HashSet;

use tidemark_cluster::Source;
use tidemark_cluster::target::{Control, Target};
use tidemark_history::state::State;
use tidemark_model::{Context, Error, Namespace, Point, Result};
use tidemark_storage::{Plan, Repository};
use tokio::sync::Mutex;

use super::foreign::Oplogs;
use super::{StandbyOptions, StandbyReport};
use crate::restore::{Request, Restore, RestoreOptions, Role};

pub(super) struct Setting<'a> {
    pub repository: &'a Repository,
    /// The target, as a restore takes it.
    pub deployment: &'a Source,
    /// It reads only from primaries, since an older version of a document would be written back.
    pub target: Target,
    pub target_id: String,
    /// The only database that may be written.
    pub database: Option<&'a str>,
    pub control: Control,
    pub oplogs: Oplogs,
    pub options: &'a StandbyOptions,
    pub context: &'a Context,
    /// Held while a round writes. A stop waits a little for it before it cancels `context`.
    pub round: Mutex<()>,
}

impl Setting<'_> {
    /// With `only`, just those collections of `state`, by their names in it.
    pub async fn plan_restore(
        &self,
        state: &State,
        options: &RestoreOptions,
        salt: &str,
        only: Option<HashSet<Namespace>>,
    ) -> Result<Restore> {
        let request = Request {
            repository: self.repository,
            target: self.deployment,
            options,
            database: self.database,
            state: Some(state.clone()),
        };
        Box::pin(Restore::plan_as(request, Role::of_standby(salt, only), self.context)).await
    }

    /// Returns the restore's omissions.
    pub async fn run_restore(&self, restore: Restore, report: &mut StandbyReport) -> Result<Vec<String>> {
        let restored = Box::pin(restore.run(self.context)).await?;
        if !restored.is_complete() {
            return Err(
                Error::damaged("the standby could not be loaded whole:").with_lines(&restored.problems)
            );
        }
        report.loaded += restored.documents;
        restored
            .collections
            .iter()
            .for_each(|collection| report.count(&collection.source, collection.counts));
        Ok(restored.omissions)
    }
}

/// The source at the end of a round. Opening it reads the oplog from the base on, so most rounds do not.
pub(super) struct LazyState<'a> {
    setting: &'a Setting<'a>,
    plan: &'a Plan,
    point: Point,
    state: Option<State>,
}

impl<'a> LazyState<'a> {
    pub fn new(setting: &'a Setting<'a>, plan: &'a Plan, point: Point) -> Self {
        Self { setting, plan, point, state: None }
    }

    /// Whether the standby keeps a collection of this name.
    pub fn holds(&self, name: &Namespace) -> bool {
        let own = [&self.setting.options.selection, &self.plan.base.group.selection];
        own.into_iter().chain(&self.plan.selections).all(|selection| selection.contains(name))
    }

    pub async fn get(&mut self) -> Result<State> {
        if let Some(state) = &self.state {
            return Ok(state.clone());
        }
        let Setting { repository, options, context, .. } = self.setting;
        let wanted = self.plan.wanted_at(self.point);
        let state = Box::pin(State::open_unchecked(repository, &wanted, &options.selection, context)).await?;
        Ok(self.state.insert(state).clone())
    }
}
