//! Everything that is decided and checked before a restore's first write.

use futures::TryStreamExt;
use tidemark_cluster::target::{Account, Definition, Standing, Target};
use tidemark_cluster::{Connection, Rights, Topology, Version};
use tidemark_model::{Context, Error, Moment, Purpose, Result, Sharding, raw};
use tidemark_storage::{Consistency, Origin, Repository, Wanted};

use super::journal::{self, Journal, Record};
use super::run::Work;
use super::step::{Start, Step};
use super::survey::Survey;
use super::tuning::Limits;
use super::{
    DroppedCollection, RestoreOptions, RestoreReport, RestoredAccounts, RestoredCollection, some_of,
};
use crate::naming;
use crate::query::Query;
use crate::spread::Spreader;
use crate::state::State;

/// A restore that has passed every check and has changed nothing yet.
pub struct Restore {
    pub(super) work: Work,
    pub(super) steps: Vec<Step>,
    /// The users and roles to add or replace.
    pub(super) accounts: Vec<Account>,
    pub(super) report: RestoreReport,
}

impl Restore {
    /// `target_id` stays the same for the life of the target; `resume` finds the earlier run by it.
    pub async fn plan(
        repository: &Repository,
        connection: &Connection,
        target_id: &str,
        options: &RestoreOptions,
        context: &Context,
    ) -> Result<Self> {
        options.validate()?;
        let query = options.query.as_deref().map(Query::parse).transpose()?;
        let target = Target::new(connection).await?;
        let key = journal::key(target_id, options)?;
        let earlier = earlier_run(repository, &key, options).await?;
        let state =
            open_state(repository, options, earlier.as_ref().filter(|_| options.resume), context).await?;
        let manifest = state.manifest();

        let mut omissions = manifest.omissions.clone();
        let mut steps = steps_of(&state, options, query.as_ref())?;
        let survey = Survey::take(&target, &steps, options).await?;
        survey.place(&target, &mut steps, options, earlier.as_ref()).await?;
        let target_only = if options.merges() { Vec::new() } else { survey.target_only(&steps, options) };
        let mut expiry_commands = Vec::new();
        for step in steps.iter_mut().filter(|step| options.no_expiry && step.is_defined_here()) {
            expiry_commands.extend(step.remove_expiry(connection.version())?);
        }
        steps.retain(|step| {
            let would_evict = !step.is_defined_here()
                && survey.get(step.namespace()).is_some_and(|found| found.is_capped());
            if would_evict {
                omissions.push(format!(
                    "{} is capped and in use: old documents would push out new ones",
                    step.namespace()
                ));
            }
            !would_evict
        });
        for step in &steps {
            let obsolete = step.definition.obsolete_indexes.iter();
            omissions.extend(obsolete.map(|name| {
                format!("the geoHaystack index {name} of {}: servers no longer build these", step.namespace())
            }));
        }

        let rights = Rights::of(target.connection()).await?;
        steps.iter().try_for_each(|step| step.require_rights(&rights))?;
        let spreader = plan_sharding(connection, &rights, &mut steps, &mut omissions).await?;
        let saved = if options.users { read_accounts(&state, context).await? } else { Vec::new() };
        saved.iter().try_for_each(|account| account.require_rights(&rights, connection.layout()))?;
        let (accounts, account_report) = plan_accounts(&target, saved, options.drop).await?;
        state.check_present().await?;
        warn_of_risks(&state, connection, &steps, options, context);

        let report = RestoreReport {
            backup: manifest.id.clone(),
            point: state.point(),
            consistency: manifest.consistency,
            target: connection.label().to_owned(),
            dry_run: true,
            documents: steps.iter().map(|step| step.documents).sum(),
            bytes: steps.iter().map(|step| step.bytes).sum(),
            collections: steps.iter().map(describe).collect(),
            dropped: steps.iter().filter_map(describe_drop).collect(),
            target_only,
            already_present: 0,
            clashes: 0,
            clash_examples: Vec::new(),
            accounts: account_report,
            expiry_commands,
            omissions,
        };
        let resumed = steps.iter().filter_map(|step| match &step.start {
            Start::Resume(entry) => Some(entry.clone()),
            _ => None,
        });
        let record =
            Record { backup: report.backup.clone(), point: report.point, collections: resumed.collect() };
        let is_resumable = !options.merges() && options.transform.is_none();
        let work = Work {
            state,
            target,
            spreader,
            query,
            transform: options.transform.clone(),
            limits: Limits::new(&context.budget(), options.writers),
            journal: Journal::new(repository, is_resumable.then_some(key), record, context),
            context: context.clone(),
        };
        Ok(Self { work, steps, accounts, report })
    }

    /// What [`run`](Self::run) would do.
    pub fn report(&self) -> &RestoreReport {
        &self.report
    }
}

async fn earlier_run(repository: &Repository, key: &str, options: &RestoreOptions) -> Result<Option<Record>> {
    let found = repository.restore_record::<Record>(key).await;
    if !options.resume {
        // It would only improve a hint.
        return Ok(found.unwrap_or_default());
    }
    let record = found?.ok_or_else(|| {
        Error::refused("the repository knows of no unfinished restore into this target with these options").with_hint(
            "repeat the first run's --include, --exclude, --rename, --query and --no-expiry, or start over with --drop in place of --resume",
        )
    })?;
    let names_another = options.backup.as_ref().is_some_and(|backup| *backup != record.backup)
        || matches!(options.to, Some(Moment::At(point)) if Some(point) != record.point);
    if names_another {
        let point = record.point.map(|point| format!(" at {point}")).unwrap_or_default();
        return Err(Error::refused(format!(
            "the unfinished restore is of another state: the backup {}{point}",
            record.backup
        ))
        .with_hint(
            "leave out --backup and --to to continue it, or start over with --drop in place of --resume",
        ));
    }
    Ok(Some(record))
}

async fn open_state(
    repository: &Repository,
    options: &RestoreOptions,
    resumed: Option<&Record>,
    context: &Context,
) -> Result<State> {
    let selection = &options.selection;
    let Some((from, to)) = options.deleted_between else {
        // By now `latest` may mean a later point.
        let wanted = match resumed {
            Some(record) => Wanted::new(Some(record.backup.clone()), record.point.map(Moment::At)),
            None => Wanted::new(options.backup.clone(), options.to),
        };
        return State::open(repository, wanted, selection, context).await;
    };
    let to = match to {
        Moment::At(point) => Some(point),
        _ => repository.timeline().await?.plan(&Wanted::default(), selection)?.point,
    };
    match (from, to) {
        (_, None) => Err(Error::refused("the latest backup has no oplog, so its deletes are unknown")),
        (Moment::At(from), Some(to)) if from < to => {
            State::open_deleted(repository, None, from, to, selection, context).await
        }
        _ => Err(Error::usage("the first moment of --deleted-between is not before the second")
            .with_hint("`tidemark log --op delete` shows the point before each delete")),
    }
}

fn steps_of(state: &State, options: &RestoreOptions, query: Option<&Query>) -> Result<Vec<Step>> {
    let data = || {
        state
            .collections()
            .iter()
            .enumerate()
            .filter(|(_, collection)| collection.spec.purpose() == Purpose::Data)
    };
    let renamed = naming::rename(data().map(|(_, collection)| &collection.spec), &options.renames)?;
    let is_by_id_alone = |sharding: &Sharding| {
        raw::elements(sharding.key.as_bytes()).flatten().all(|part| part.name == b"_id")
    };
    let mut steps = Vec::new();
    for ((index, collection), spec) in data().zip(renamed) {
        let is_empty = collection.spec.is_view() || (collection.is_count_exact && collection.documents == 0);
        if options.deleted_between.is_some() && is_empty {
            continue;
        }
        query.map_or(Ok(()), |query| query.check_applies(&collection.spec))?;
        let definition = Definition::new(&spec)?;
        steps.push(Step {
            index,
            source: collection.spec.namespace.clone(),
            sharding: collection.sharding.clone(),
            documents: collection.documents,
            bytes: collection.bytes,
            start: Start::Absent,
            bypass_validation: definition.validates(),
            may_repeat_ids: collection.sharding.as_ref().is_some_and(|sharding| !is_by_id_alone(sharding))
                || options.transform.is_some()
                || state.manifest().origin == Origin::Import,
            merges: options.merges(),
            definition,
            spec,
        });
    }
    Ok(steps)
}

/// Leaves `sharding` only in the steps that will shard their collection.
async fn plan_sharding(
    connection: &Connection,
    rights: &Rights,
    steps: &mut [Step],
    omissions: &mut Vec<String>,
) -> Result<Option<Spreader>> {
    steps.iter_mut().filter(|step| !step.is_defined_here()).for_each(|step| step.sharding = None);
    let sharded: Vec<_> =
        steps.iter().filter_map(|step| Some((step.namespace().clone(), step.sharding.as_ref()?))).collect();
    if sharded.is_empty() {
        return Ok(None);
    }
    if connection.layout() != Topology::Sharded {
        let names: Vec<_> = sharded.iter().map(|(name, _)| name.logical()).collect();
        omissions.push(format!("the sharding of {}: the target has no shards", some_of(&names)));
        steps.iter_mut().for_each(|step| step.sharding = None);
        return Ok(None);
    }
    let spreader = Spreader::new(connection).await?;
    spreader.require_rights(rights, &sharded)?;
    for (name, sharding) in &sharded {
        let zones = spreader.missing_zones(sharding).into_iter();
        omissions.extend(
            zones.map(|zone| {
                format!("the zone {zone} of {}: no shard of the target is in it", name.logical())
            }),
        );
    }
    Ok(Some(spreader))
}

async fn read_accounts(state: &State, context: &Context) -> Result<Vec<Account>> {
    let mut accounts = Vec::new();
    for (index, collection) in state.collections().iter().enumerate() {
        if collection.spec.purpose() != Purpose::Auth {
            continue;
        }
        let mut batches = state.read(index, context.budget().part(1, 4));
        while let Some(batch) = batches.try_next().await? {
            for document in batch.documents() {
                accounts.push(Account::new(&collection.spec.namespace, document)?);
            }
        }
    }
    if accounts.is_empty() {
        context.warn("the backup holds no users or roles");
    }
    Ok(accounts)
}

async fn plan_accounts(
    target: &Target,
    saved: Vec<Account>,
    replaces: bool,
) -> Result<(Vec<Account>, RestoredAccounts)> {
    let (mut accounts, mut report) = (Vec::new(), RestoredAccounts::default());
    let standings = if saved.is_empty() { Vec::new() } else { target.standings(&saved).await? };
    for (account, standing) in saved.into_iter().zip(standings) {
        match standing {
            Standing::Absent => report.added.push(account.to_string()),
            Standing::Present if replaces => report.replaced.push(account.to_string()),
            Standing::Present | Standing::InUse => {
                report.kept.push(account.to_string());
                continue;
            }
        }
        accounts.push(account);
    }
    Ok((accounts, report))
}

fn warn_of_risks(
    state: &State,
    connection: &Connection,
    steps: &[Step],
    options: &RestoreOptions,
    context: &Context,
) {
    let warn = |applies: &dyn Fn(&Step) -> bool, risk: &str| {
        let names: Vec<_> = steps
            .iter()
            .filter(|step| step.documents > 0 && applies(step))
            .map(|step| step.namespace().logical())
            .collect();
        if !names.is_empty() {
            context.warn(format!("{}: {risk}", some_of(&names)));
        }
    };
    warn(
        &|step| step.has_expiry() && step.is_defined_here(),
        "expiry (TTL) will delete the restored documents that are past their time; --no-expiry keeps them",
    );
    warn(
        &|step| step.has_expiry() && !step.is_defined_here(),
        "the target's expiry (TTL) will delete the restored documents that are past their time",
    );
    warn(
        &|step| !step.is_defined_here() && step.spec.is_time_series(),
        "a time series gets back only whole buckets, not measurements deleted from a bucket that it still has",
    );
    warn(
        &|step| options.query.is_some() && step.spec.option("collation").is_some(),
        "--query compares strings by their bytes, not by the collation",
    );

    let manifest = state.manifest();
    if manifest.consistency == Consistency::None {
        context.notice("This backup is not of one moment: each document is as the copy found it");
    }
    let (source, target) = (Version::parse(&manifest.server_version), connection.version());
    if (source.major, source.minor) > (target.major, target.minor) {
        context.warn(format!("the backup is from MongoDB {source}, and the older {target} may refuse some options, indexes or time series"));
    }
}

fn describe(step: &Step) -> RestoredCollection {
    RestoredCollection {
        namespace: step.namespace().logical(),
        source: step.source.logical(),
        documents: step.documents,
        bytes: step.bytes,
    }
}

fn describe_drop(step: &Step) -> Option<DroppedCollection> {
    let Start::Replace(documents) = step.start else { return None };
    Some(DroppedCollection { namespace: step.namespace().logical(), documents })
}
