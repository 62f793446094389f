//! Everything that is decided and checked before a restore changes its target.

use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::Target;
use tidemark_cluster::{Connection, Rights, Source};
use tidemark_history::masking::{Counts, Rules, new_salt};
use tidemark_history::state::State;
use tidemark_history::{encrypted, naming};
use tidemark_model::{
    Account, Context, Definition, Error, ErrorKind, Layout, Purpose, Result, Sharding, Version, raw, text,
};
use tidemark_storage::{Consistency, Origin, Repository};

use super::documents::Documents;
use super::journal::{self, Record};
use super::role::{Role, Task};
use super::step::{Start, Step};
use super::survey::Survey;
use super::tuning::{COLLECTIONS_AT_ONCE, Limits};
use super::{RestoreOptions, RestoreReport, accounts, choose, eviction, merge, prove, some_of, undelete};
use crate::presplit::Presplitter;

/// A longer list would make the hint hard to see.
const REFUSALS_SHOWN_MAX: usize = 20;

/// What is to be restored, and where.
pub struct Request<'a> {
    pub repository: &'a Repository,
    pub target: &'a Source,
    pub options: &'a RestoreOptions,
    /// The only database that may be written.
    pub database: Option<&'a str>,
    /// The state to load, if the caller has opened it. Otherwise `options` choose one.
    pub state: Option<State>,
}

/// A restore that has passed every check and has changed nothing yet.
pub struct Restore {
    pub(super) repository: Repository,
    pub(super) target: Target,
    pub(super) options: RestoreOptions,
    pub(super) documents: Documents,
    pub(super) presplitter: Option<Presplitter>,
    /// Names its record in the repository; `None` if it keeps none.
    pub(super) key: Option<String>,
    pub(super) record: Record,
    /// The target, if the time of the writes is to be recorded. A merge needs no record, since it leaves no
    /// collection half loaded.
    pub(super) marked: Option<Source>,
    pub(super) task: Task,
    pub(super) steps: Vec<Step>,
    /// The users and roles to add or update.
    pub(super) accounts: Vec<Account>,
    pub(super) report: RestoreReport,
    rights: Rights,
    /// Set if each mask must match a value.
    unproved_rules: Option<Rules>,
    /// The refusals that stop the restore unless `skip_refused` is set.
    refusals: Vec<String>,
}

impl Restore {
    /// Cancel it through `context`. Dropping the future early can leave a scratch collection.
    pub async fn plan(request: Request<'_>, context: &Context) -> Result<Self> {
        Self::plan_as(request, Role::default(), context).await
    }

    pub(crate) async fn plan_as(request: Request<'_>, role: Role, context: &Context) -> Result<Self> {
        let mut plan = context.interruptible(Box::pin(Self::draft(request, role, context))).await?;
        if let Task::Load(_) = plan.task {
            // The part that prepared the target has checked the rest.
            plan.report.describe(&plan.steps);
            return Ok(plan);
        }
        let Self { target, rights, documents, steps, report, refusals, .. } = &mut plan;
        refusals.extend(
            Box::pin(prove::try_definitions(
                target,
                rights,
                documents,
                steps,
                &mut report.omissions,
                context,
            ))
            .await?,
        );
        plan.accept_refusals()?;
        context.interruptible(Box::pin(plan.complete(context))).await?;
        plan.accept_refusals()?;
        plan.report.describe(&plan.steps);
        plan.report.warnings.iter().for_each(|warning| context.warn(warning));
        Ok(plan)
    }

    /// For a caller that keeps its own records, and is run again instead of using `--resume`.
    #[must_use]
    pub fn without_resume(self) -> Self {
        Self { key: None, marked: None, ..self }
    }

    /// What [`run`](Self::run) would do.
    pub fn report(&self) -> &RestoreReport {
        &self.report
    }

    /// The users and roles that [`run`](Self::run) would add or update.
    pub fn accounts(&self) -> &[Account] {
        &self.accounts
    }

    /// Refuses if the target has changed since the plan was made, as it may during a confirmation prompt.
    pub async fn check_still_holds(&self) -> Result<()> {
        Survey::take(&self.target, &self.steps, &self.options)
            .await?
            .check_unchanged(&self.target, &self.steps)
            .await
    }

    /// Chooses the state and compares it with the target, without writing.
    async fn draft(request: Request<'_>, role: Role, context: &Context) -> Result<Self> {
        let Request { repository, target: source, options, database, state } = request;
        options.validate()?;
        let connection = source.connection();
        let target = Target::new(connection).await?;
        let target_id = connection.backoff().retry(|| source.deployment_id()).await?;
        let key = journal::key(&target_id, options)?;
        let earlier = choose::earlier_run(repository, &key, options).await?;
        let resumed: Option<&Record> = earlier.as_ref().filter(|_| options.resume);
        let state = match state {
            Some(state) => state,
            None => choose::open_state(repository, source, options, resumed, context).await?,
        };

        let mut report = RestoreReport::new(&state, connection.label());
        let salt = resumed.map(|record| record.salt.clone()).or_else(|| role.salt.clone());
        let salt = salt.map_or_else(new_salt, Ok)?;
        let rules = Rules::new(options.query.as_deref(), &options.masking, repository, &salt)?;
        let proves_rules = role.only.is_none() && matches!(role.task, Task::Whole | Task::Prepare);
        if proves_rules {
            rules.require_collections(state.collections().iter().map(|collection| &collection.spec))?;
        }
        let mut steps = steps_of(&state, options, &rules, &role, &mut report.omissions)?;
        if let Some(from) = state.deleted_after() {
            undelete::examine(repository, &state, from, &options.selection, context).await?;
        }
        let rights = Rights::of(connection).await?;
        let accounts = match options.users {
            true => accounts::plan(&state, &target, &rights, options, &mut report, context).await?,
            false => Vec::new(),
        };
        database.map_or(Ok(()), |database| check_within(database, &steps, &accounts))?;
        state.check_present().await?;
        note_risks(&state, connection, &mut report, context);
        let refusals =
            if options.deleted_between.is_some() { Vec::new() } else { encrypted::missing_state(&state) };

        let limits = Limits::new(&context.budget(), options.writers, state.collections());
        let part = if let Task::Load(part) = role.task { Some(part) } else { None };
        let documents = Documents { state, part, transform: options.transform.clone(), limits };
        let survey = Survey::take(&target, &steps, options).await?;
        let collections = match role.task {
            Task::Whole | Task::Prepare => {
                survey.place(&target, &documents, &mut steps, options, earlier.as_ref()).await?;
                steps.iter().filter_map(|step| step.resumed().cloned()).collect()
            }
            Task::Load(_) | Task::Finish => role.place(&survey, &mut steps)?,
        };
        if !options.merges() {
            report.target_only = survey.target_only(&steps, options);
        }
        let record = Record { backup: report.backup.clone(), point: report.point, salt, collections };
        let is_resumable = role.task == Task::Whole
            && role.only.is_none()
            && !options.merges()
            && options.transform.is_none();
        let repository = repository.clone();
        let options = options.clone();
        let mut plan = Self {
            marked: (!options.merges()).then(|| source.clone()),
            repository,
            target,
            options,
            documents,
            presplitter: None,
            key: role.journal.or(is_resumable.then_some(key)),
            record,
            task: role.task,
            steps,
            accounts,
            report,
            rights,
            unproved_rules: proves_rules.then_some(rules),
            refusals,
        };
        plan.check_rights()?;
        plan.plan_sharding().await?;
        plan.plan_search_indexes().await?;
        Ok(plan)
    }

    fn check_rights(&mut self) -> Result<()> {
        let (mut validated, mut unchecked) = (Vec::new(), Vec::new());
        for step in &mut self.steps {
            step.require_rights(&self.target, &self.rights)?;
            step.may_modify = self.rights.allow("collMod", step.namespace());
            if step.bypass_validation && !self.rights.allow("bypassDocumentValidation", step.namespace()) {
                // The server rejects documents with encrypted fields unless validation is bypassed.
                if encrypted::is_encrypted(&step.spec) {
                    self.rights.require("bypassDocumentValidation", step.namespace())?;
                }
                step.bypass_validation = false;
                // A collection that is replaced needs no warning: its documents are validated
                // before the drop.
                if !matches!(step.start, Start::Replace(_)) {
                    validated.push(step.namespace().logical());
                }
            }
            if matches!(&step.start, Start::Resume { entry, is_checked: false } if entry.position.documents > 0)
            {
                unchecked.push(step.namespace().logical());
            }
            if step.is_defined_here() {
                let translations = step.definition.translations.iter();
                self.report.omissions.extend(translations.map(|translation| translation.text.clone()));
            }
        }
        let risks = [
            (
                validated,
                "this user may not bypass validation, so a document that fails the validator is refused",
            ),
            (
                unchecked,
                "this user may not read what the stopped restore left, so those documents are sent again; what other writers added or changed meanwhile goes unnoticed",
            ),
        ];
        let risks = risks.into_iter().filter(|(names, _)| !names.is_empty());
        self.report.warnings.extend(risks.map(|(names, risk)| format!("{}: {risk}", some_of(&names))));
        Ok(())
    }

    /// Leaves `sharding` only in the steps that will shard their collection.
    async fn plan_sharding(&mut self) -> Result<()> {
        let connection = self.target.connection();
        let omissions = &mut self.report.omissions;
        self.steps.iter_mut().filter(|step| !step.is_defined_here()).for_each(|step| step.sharding = None);
        for step in self.steps.iter_mut().filter(|_| connection.layout() == Layout::Sharded) {
            if let (Some(rules), Some(sharding)) = (&step.rules, &mut step.sharding) {
                omissions.extend(rules.hide_bounds(sharding)?);
            }
        }
        let sharded: Vec<_> = self
            .steps
            .iter()
            .filter_map(|step| Some((step.namespace().clone(), step.sharding.as_ref()?)))
            .collect();
        if sharded.is_empty() {
            return Ok(());
        }
        let prepare = async || {
            let presplitter = Presplitter::new(connection).await?;
            presplitter.require_rights(&self.rights, &sharded).map(|()| presplitter)
        };
        let obstacle = match connection.layout() {
            Layout::Sharded => match prepare().await {
                Ok(presplitter) => {
                    for (name, sharding) in &sharded {
                        let describe = |zone| {
                            format!("the zone {zone} of {}: no shard of the target is in it", name.logical())
                        };
                        omissions.extend(presplitter.missing_zones(sharding).into_iter().map(describe));
                    }
                    self.presplitter = Some(presplitter);
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::Refused && self.options.skip_refused => {
                    error.to_string()
                }
                Err(error) if error.kind() == ErrorKind::Refused => {
                    let hint = format!(
                        "{}\n--skip-refused loads the documents unsharded",
                        error.hint().unwrap_or_default()
                    );
                    return Err(error.with_hint(hint));
                }
                Err(error) => return Err(error),
            },
            _ => "the target has no shards".into(),
        };
        omissions.extend(
            sharded.iter().map(|(name, _)| format!("the sharding of {}: {obstacle}", name.logical())),
        );
        self.steps.iter_mut().for_each(|step| step.sharding = None);
        Ok(())
    }

    /// Leaves `search_indexes` only in the steps that will make them.
    async fn plan_search_indexes(&mut self) -> Result<()> {
        self.steps
            .iter_mut()
            .filter(|step| !step.is_defined_here())
            .for_each(|step| step.search_indexes.clear());
        let Some(first) = self.steps.iter().find(|step| !step.search_indexes.is_empty()) else {
            return Ok(());
        };
        let Some(words) = self.target.search_obstacle(first.namespace().database()).await? else {
            return Ok(());
        };
        for step in &mut self.steps {
            for index in std::mem::take(&mut step.search_indexes) {
                let index = naming::search_index(&index, step.namespace());
                self.report.omissions.push(format!("{index}: the target cannot make it: {words}"));
            }
        }
        Ok(())
    }

    fn accept_refusals(&mut self) -> Result<()> {
        let refusals = std::mem::take(&mut self.refusals);
        if refusals.is_empty() || self.options.skip_refused {
            self.report.omissions.extend(refusals);
            return Ok(());
        }
        let more = (refusals.len() > REFUSALS_SHOWN_MAX)
            .then(|| format!("and {} more", refusals.len() - REFUSALS_SHOWN_MAX));
        Err(Error::refused(
            "a part of the backup cannot be restored on this target, and nothing was changed:",
        )
        .with_lines(refusals.into_iter().take(REFUSALS_SHOWN_MAX).chain(more))
        .with_hint("--skip-refused loads the documents without these, and --exclude leaves a collection out"))
    }

    /// Decides what depends on the documents themselves.
    async fn complete(&mut self, context: &Context) -> Result<()> {
        let Self {
            target, options, documents, steps, report, rights, refusals, unproved_rules, task, ..
        } = self;
        let searches: Vec<_> =
            steps.iter_mut().map(|step| eviction::find_expiry(target, step, options)).collect();
        let unseen: Vec<Option<String>> =
            stream::iter(searches).buffered(COLLECTIONS_AT_ONCE).try_collect().await?;

        // A fold can fail on its temporary files, which must not come after a drop.
        let proves_folds = steps.iter().any(|step| matches!(step.start, Start::Replace(_)))
            || tempfile::tempfile_in(context.temp_dir()).is_err();
        let is_wanted = |step: &Step| {
            let is_folded = !documents.state.collections()[step.index].is_count_exact;
            (step.rules.is_some() && (*task != Task::Finish || step.spec.is_capped()))
                || !step.target_expiry.is_empty()
                || (!step.expiry.is_empty() && !options.no_expiry)
                || (is_folded && (proves_folds || step.is_undelete || step.spec.is_capped()))
        };
        documents.read_ahead(steps, is_wanted, context).await?;
        unproved_rules.as_ref().map(Rules::require_values).transpose()?;

        let unseen = steps.iter().zip(unseen).filter(|(step, _)| step.documents > 0);
        let unseen: Vec<String> = unseen.filter_map(|(_, name)| name).collect();
        let (now, server) = (target.clock().await?, target.connection().version());
        eviction::check_target_expiry(steps, &unseen, now, options)?;
        for mut step in std::mem::take(steps) {
            if step.merges && !merge::plan(target, rights, documents, &mut step).await? {
                continue;
            }
            if step.is_undelete && step.is_created() && step.source == *step.namespace() {
                let name = step.namespace().logical();
                report
                    .warnings
                    .push(format!("the target has no {name}, so it is made for the deleted documents alone"));
            }
            eviction::hold_expiry(&mut step, now, options, server, report)?;
            refusals.extend(eviction::fit_cap(&mut step, rights, server, &mut report.omissions)?);
            steps.push(step);
        }
        Ok(())
    }
}

fn steps_of(
    state: &State,
    options: &RestoreOptions,
    rules: &Rules,
    role: &Role,
    omissions: &mut Vec<String>,
) -> Result<Vec<Step>> {
    let data = || {
        state
            .collections()
            .iter()
            .enumerate()
            .filter(|(_, collection)| collection.spec.purpose() == Purpose::Data)
    };
    let specs = data().map(|(_, collection)| &collection.spec);
    let renamed = match role.only {
        Some(_) => naming::rename_each(specs, &options.renames, omissions)?,
        None => naming::rename(specs, &options.renames, omissions)?,
    };
    let is_by_id_alone = |sharding: &Sharding| {
        raw::elements(sharding.key.as_bytes()).flatten().all(|part| part.name == b"_id")
    };
    let mut steps = Vec::new();
    let is_undelete = options.deleted_between.is_some();
    for ((index, collection), spec) in data().zip(renamed) {
        let is_empty = collection.spec.is_view() || (collection.is_count_exact && collection.documents == 0);
        let is_left_out = role.only.as_ref().is_some_and(|only| !only.contains(&collection.spec.namespace));
        if (is_undelete && is_empty) || is_left_out {
            continue;
        }
        let definition = Definition::new(&spec)?;
        steps.push(Step {
            index,
            source: collection.spec.namespace.clone(),
            sharding: collection.sharding.clone(),
            search_indexes: collection.search_indexes.clone(),
            documents: collection.documents,
            bytes: collection.bytes,
            was_read: false,
            rules: rules.of(&collection.spec)?,
            counts: Counts::default(),
            found: None,
            start: Start::Absent,
            bypass_validation: definition.validates(),
            may_modify: false,
            may_repeat_ids: collection.sharding.as_ref().is_some_and(|sharding| !is_by_id_alone(sharding))
                || options.transform.is_some()
                || state.manifest().origin == Origin::Import,
            merges: options.merges(),
            is_undelete,
            looks_first: false,
            expiry: Vec::new(),
            target_expiry: Vec::new(),
            cap: None,
            final_cap: None,
            definition,
            spec,
        });
    }
    Ok(steps)
}

/// With a database in its URI, mongorestore writes to no other, and users may rely on that here too.
fn check_within(database: &str, steps: &[Step], accounts: &[Account]) -> Result<()> {
    let outside: Vec<&Step> = steps.iter().filter(|step| step.namespace().database() != database).collect();
    let names = outside.iter().map(|step| step.namespace().logical().to_string());
    let others = accounts.iter().filter(|account| account.database() != database);
    let names: Vec<String> = names.chain(others.map(|account| format!("the {account}"))).collect();
    if names.is_empty() {
        return Ok(());
    }
    let from = text::literal_pattern(outside.first().map_or("DATABASE", |step| step.source.database()));
    let rule = format!("{from}.*={}.*", text::literal_pattern(database));
    Err(Error::refused(format!("the URI names the database {database}, and the restore would write outside of it: {}", some_of(&names)))
        .with_hint(format!(
            "restore into it with --include {} --rename {}; if it is only where the user logs in, give it as authSource in the URI",
            text::shell_word(&from),
            text::shell_word(&rule)
        )))
}

fn note_risks(state: &State, connection: &Connection, report: &mut RestoreReport, context: &Context) {
    match encrypted::key_vault(state) {
        Some((words, true)) => report.warnings.push(words),
        Some((words, false)) => report.omissions.push(words),
        None => {}
    }
    let manifest = state.manifest();
    if manifest.consistency == Consistency::None {
        context.notice("This backup is not of one moment: each document is as the copy found it");
    }
    let source = Version::parse(&manifest.server_version);
    let target = connection.version();
    if (source.major, source.minor) > (target.major, target.minor) {
        report.warnings.push(format!("the backup is from MongoDB {source}, and the older {target} may refuse some documents or time series"));
    }
}
