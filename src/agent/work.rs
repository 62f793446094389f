//! The commands that agents run, and how each is stored as a job.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tidemark_coord::{Finding, Spec, Style};
use tidemark_history::state::State;
use tidemark_storage::Wanted;

use crate::{
    BackupOptions, CompactOptions, Consistency, Context, CopyOptions, Deployment, DrillOptions, Error,
    Moment, PruneOptions, Repository, RestoreOptions, Result, RewindOptions, UndoOptions, VerifyOptions,
};

/// Kept small, since every agent reads every waiting job twice a second.
const OPTIONS_BYTES_MAX: usize = 256 << 10;
/// A report must fit into its job's document.
const REPORT_BYTES_MAX: usize = 1 << 20;
const ITEMS_IN_A_LARGE_REPORT: usize = 100;

/// A command for the agents, with the options of the [`Repository`] method of the same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Work {
    /// Its replica sets are shared out among the agents.
    Backup(BackupOptions),
    /// Into the agents' own deployment. It lapses after waiting 10 minutes, and is never retried.
    Restore(RestoreOptions),
    /// On the agents' own deployment, between two fixed moments. It lapses as a restore does.
    Undo(UndoOptions),
    /// Of the agents' own deployment. It lapses as a restore does.
    Rewind(RewindOptions),
    /// Of the agents' repository.
    Prune(PruneOptions),
    /// Of what is stored, with no deployment to compare with.
    Verify(VerifyOptions),
    /// Of the agents' repository.
    Compact(CompactOptions),
    /// The agents reach the mirror with their own keys.
    Copy(CopyOptions),
    /// Into a throw-away `mongod` from the agent's `PATH`.
    Drill(DrillOptions),
}

impl Work {
    /// The command's name.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Backup(_) => "backup",
            Self::Restore(_) => "restore",
            Self::Undo(_) => "undo",
            Self::Rewind(_) => "rewind",
            Self::Prune(_) => "prune",
            Self::Verify(_) => "verify",
            Self::Compact(_) => "compact",
            Self::Copy(_) => "copy",
            Self::Drill(_) => "drill",
        }
    }

    pub(super) fn spec(&self, deployment: &Deployment) -> Result<Spec> {
        let (style, lock, reads_members) = match self {
            Self::Backup(options) => {
                options.validate()?;
                let reads_sets = options.consistency.is_none_or(|asked| asked == Consistency::Oplog);
                (Style::PerSet, deployment.leading_lock(), reads_sets)
            }
            Self::Restore(options) if options.transform.is_some() => {
                return Err(Error::usage("a transform cannot be sent to the agents")
                    .with_hint("call Repository::restore"));
            }
            Self::Restore(options) if options.part.is_some() => {
                return Err(Error::usage("a job is run by one agent, so it cannot have --part")
                    .with_hint("start each part with `tidemark restore`"));
            }
            Self::Restore(options) => {
                options.validate()?;
                (Style::Once, deployment.leading_lock(), false)
            }
            Self::Undo(options) if options.conflicts_file.is_some() => {
                return Err(Error::usage(
                    "a queued undo cannot have --conflicts, since the file would be on an agent's machine",
                )
                .with_hint("run `tidemark undo --dry-run --conflicts FILE` itself"));
            }
            Self::Undo(UndoOptions { between: Some((_, Moment::Latest)), .. }) => {
                return Err(Error::usage(
                    "an undo for the agents needs two fixed moments, since latest moves while it waits",
                )
                .with_hint("give the point after the last change"));
            }
            Self::Undo(options) => {
                options.validate()?;
                (Style::Once, deployment.leading_lock(), false)
            }
            Self::Rewind(options) => {
                options.validate()?;
                (Style::Once, deployment.leading_lock(), false)
            }
            Self::Copy(options) if may_hold_a_login(&options.to) => {
                return Err(Error::usage("the mirror's location holds a login, and a job holds no secrets")
                    .with_hint(
                        "give a folder, s3://bucket/prefix, gs://… or az://…; the agents use their own keys",
                    ));
            }
            Self::Drill(options) if options.mongod.is_some() || options.keep => {
                return Err(Error::usage("a queued drill cannot have --mongod or --keep")
                    .with_hint("an agent drills into a throw-away mongod from its own PATH"));
            }
            // These are safe to run together on a repository, so a job waits only for another
            // of its own kind.
            _ => (Style::Repeatable, format!("${}", self.kind()), false),
        };
        Ok(Spec { kind: self.kind().into(), style, lock, reads_members, detail: encode(self)? })
    }

    /// Refuses options that this version would drop, since they may limit what the job does.
    pub(super) fn of(spec: &Spec) -> Result<Self> {
        let (work, stored): (Self, Value) = (decode(&spec.detail)?, decode(&spec.detail)?);
        let known = serde_json::to_value(&work).map_err(Error::failed)?;
        let mut names = stored[work.kind()].as_object().into_iter().flat_map(|options| options.keys());
        match names.find(|name| known[work.kind()].get(name).is_none()) {
            Some(name) => Err(too_new(format!("unknown option {name:?}"))),
            None => Ok(work),
        }
    }

    /// Replaces a restore's `latest` by what that is now, since it moves while the job waits.
    pub async fn fix_point(&mut self, repository: &Repository, context: &Context) -> Result<()> {
        let (true, Self::Restore(options)) = (self.restores_latest(), self) else { return Ok(()) };
        options.validate()?;
        let wanted = Wanted::new(options.backup.clone(), options.to).of(options.deployment.clone());
        let state = State::open(&repository.storage, wanted, &options.selection, context).await?;
        options.fix_state(state.deployment(), &state.manifest().id, state.point());
        Ok(())
    }

    /// Whether this needs [`fix_point`](Self::fix_point) before it can be submitted.
    pub fn restores_latest(&self) -> bool {
        let Self::Restore(options) = self else { return false };
        let is_latest = Wanted::new(options.backup.clone(), options.to).is_latest();
        // A resumed restore has the point of its first run, and an undelete first saves the newest deletes.
        is_latest && !options.resume && options.deleted_between.is_none()
    }

    /// Does a job that has one holder.
    pub(super) async fn run(
        &self,
        repository: &Repository,
        deployment: &Deployment,
        context: &Context,
    ) -> Result<Finding> {
        match self {
            Self::Backup(options) => finding(&repository.backup(deployment, options, context).await?),
            Self::Restore(options) => {
                let report = repository.restore(deployment, options, context).await?;
                finding_of(
                    &report,
                    (!report.is_complete()).then_some("the restore is not complete; its report lists why"),
                )
            }
            Self::Undo(options) => {
                let report = Box::pin(repository.undo(deployment, options, context)).await?;
                let is_done = report.dry_run || report.is_complete();
                finding_of(
                    &report,
                    (!is_done).then_some("the undo left conflicts or problems; its report lists them"),
                )
            }
            Self::Rewind(options) => {
                let report = Box::pin(repository.rewind(deployment, options, context)).await?;
                finding_of(
                    &report,
                    (!report.is_complete()).then_some("the rewind is not complete; its report lists why"),
                )
            }
            Self::Prune(options) => finding(&repository.prune(options, context).await?),
            Self::Verify(options) => {
                let report = repository.verify(options, None, context).await?;
                finding_of(
                    &report,
                    (!report.ok).then_some("the repository is damaged; `tidemark verify` lists how"),
                )
            }
            Self::Compact(options) => finding(&repository.compact(options, context).await?),
            Self::Copy(options) => finding(&repository.copy(options, context).await?),
            Self::Drill(options) => {
                let report = repository.drill(None, options, context).await?;
                let problem = format!("the backup {} failed its drill", report.backup);
                finding_of(&report, (!report.ok).then_some(&problem))
            }
        }
    }
}

fn may_hold_a_login(location: &str) -> bool {
    location.split_once("://").is_some_and(|(scheme, rest)| {
        let (path, options) = rest.split_once('?').unwrap_or((rest, ""));
        let may_be_signed = !options.is_empty() && !scheme.eq_ignore_ascii_case("s3");
        scheme.starts_with("mongodb")
            || may_be_signed
            || options.contains('@')
            || path.split('/').next().is_some_and(|host| host.contains('@'))
    })
}

pub(super) fn finding(report: &impl Serialize) -> Result<Finding> {
    finding_of(report, None)
}

fn finding_of(report: &impl Serialize, problem: Option<&str>) -> Result<Finding> {
    let mut report = serde_json::to_value(report).map_err(Error::failed)?;
    let failure = problem.map(|problem| Error::damaged(problem).into());
    if let (true, Some(fields)) = (report.to_string().len() > REPORT_BYTES_MAX, report.as_object_mut()) {
        fields
            .values_mut()
            .filter_map(Value::as_array_mut)
            .for_each(|list| list.truncate(ITEMS_IN_A_LARGE_REPORT));
        fields.insert("truncated".into(), true.into());
    }
    Ok(Finding { report: report.to_string(), failure })
}

pub(super) fn encode(options: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string(options).map_err(Error::usage)?;
    if text.len() > OPTIONS_BYTES_MAX {
        return Err(
            Error::usage("the options of a job are limited to 256 KiB").with_hint("use patterns with *")
        );
    }
    Ok(text)
}

pub(super) fn decode<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(too_new)
}

fn too_new(cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("this agent cannot read the job: {cause}"))
        .with_hint("upgrade the agents to the version that submitted it")
}
