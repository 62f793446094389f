//! What `undo` and `rewind` share: both change the deployment that the backups were taken from.

mod changes;
mod expiry;
mod renames;

use bson::rawdoc;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use tidemark_cluster::target::{Target, Trials};
use tidemark_cluster::{Rights, Source, SourceSet};
use tidemark_history::log::{self, Change, ChangeKind, LogOptions};
use tidemark_history::state::State;
use tidemark_model::{
    Context, Definition, Error, ErrorKind, Moment, Namespace, Point, Result, Selection, text,
};
use tidemark_storage::{Group, Recognition, Repository, Timeline, Wanted};

pub(crate) use changes::{changed_accounts, read_changes};
pub(crate) use expiry::{Expiries, ExpiryNotes};
pub(crate) use renames::check_renames;

use crate::follow::{FollowOptions, follow_all};
use crate::identity::{Asked, recognise_by};
use crate::restore::{self, Restore, RestoreOptions, some_of};

const ROLE_HINT: &str = r#"grant the roles: db.getSiblingDB("admin").grantRolesToUser("USER", ["backup", "restore", "readWriteAnyDatabase"])"#;

/// The deployment that an undo or a rewind is to change.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub repository: &'a Repository,
    pub target: &'a Source,
    /// The only database that may be written.
    pub database: Option<&'a str>,
}

/// A deployment that the repository knows, and whose oplog continues the repository's.
pub(crate) struct InPlace {
    pub repository: Repository,
    pub target: Target,
    pub rights: Rights,
    /// Its name in the repository.
    pub deployment: String,
    /// What its oplog is saved under.
    pub group: Group,
    source: Source,
    sets: Vec<SourceSet>,
    database: Option<String>,
}

impl InPlace {
    /// Refuses any other deployment. `earlier` is the state that it is to go back to.
    pub async fn open(request: Request<'_>, earlier: &Wanted, selection: &Selection) -> Result<Self> {
        let Request { repository, target: source, database } = request;
        let connection = source.connection();
        let timeline = repository.timeline().await?;
        let target = Target::new(connection).await?;
        let sets =
            connection.backoff().retry(|| source.readable_sets()).await.map_err(|error| {
                match error.kind() {
                    ErrorKind::Denied => error.with_kind(ErrorKind::Refused),
                    _ => error,
                }
            })?;
        let asked = Asked::for_oplog(&sets);
        let recognised =
            connection.backoff().retry(|| recognise_by(repository, &timeline, source, &asked)).await?;
        let other = |words: String| {
            Error::refused(format!("{} {words}", connection.label()))
                .with_hint("check the URI and the repository; `tidemark restore` writes to any deployment")
        };
        let known = match (recognised, &earlier.deployment) {
            (Recognition::Known(known), Some(name)) if known.name != *name => {
                return Err(other(format!("is the repository's deployment {}, and not {name}", known.name)));
            }
            (Recognition::Known(known), _) => known,
            (Recognition::Forked(parent), _) => {
                let words =
                    format!("began as a copy of {}, and has another history or other hosts", parent.name);
                return Err(other(words));
            }
            (Recognition::New, _) => {
                return Err(other("is not a deployment that this repository has backups of".into()));
            }
        };
        let saved = saved_selection(&timeline, &earlier.clone().of(Some(known.name.clone())), selection)?;
        Ok(Self {
            repository: repository.clone(),
            rights: Rights::of(connection).await?,
            target,
            deployment: known.name.clone(),
            group: Group::of(&known.id, &saved),
            source: source.clone(),
            sets,
            database: database.map(Into::into),
        })
    }

    pub fn wanted_at(&self, point: Point) -> Wanted {
        Wanted::at(point).of(Some(self.deployment.clone()))
    }

    pub async fn now(&self) -> Result<Point> {
        let members = self.source.whole().members;
        self.source.connection().backoff().retry(|| members.now()).await
    }

    /// Advances the cluster time past `moment`. On an idle deployment it stays at the last write, which can
    /// be earlier than a moment that has already passed.
    pub async fn move_past(&self, moment: Option<Moment>) -> Result<()> {
        match moment.and_then(Moment::point) {
            Some(point) if point > self.now().await? => self.push_past(point).await,
            _ => Ok(()),
        }
    }

    async fn push_past(&self, point: Point) -> Result<()> {
        let backoff = self.source.connection().backoff();
        let pushes: Vec<_> =
            self.sets.iter().map(|set| backoff.retry(move || self.source.push_past(set, point))).collect();
        try_join_all(pushes).await.map(drop)
    }

    /// Saves the oplog up to the present, and returns that point.
    pub async fn save_oplog(&self, context: &Context) -> Result<Point> {
        let now = self.now().await?;
        // Without this no-op, the follower would wait for an idle shard to log something by itself.
        self.push_past(now).await?;
        context.phase("saving the oplog", 0);
        let options = FollowOptions { selection: self.group.selection.clone(), ..FollowOptions::default() };
        Box::pin(follow_all(&self.repository, &self.source, self.sets.clone(), &options, Some(now), context))
            .await?;
        self.repository.timeline().await?.check_reaches(&self.group, now)?;
        Ok(now)
    }

    /// The saved changes of `kinds` after one point and through another, in all collections that are saved.
    pub async fn search(
        &self,
        after: Point,
        through: Point,
        kinds: Vec<ChangeKind>,
        context: &Context,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        let mut options = LogOptions::default();
        options.selection = self.group.selection.clone();
        options.deployment = Some(self.deployment.clone());
        options.kinds = kinds;
        options.since = Some(Moment::At(after.next()));
        options.until = Some(Moment::At(through));
        // Hide the search's notices, which are meant for users of `log`.
        let silent = context.clone().with_listener(|_| ());
        Box::pin(log::changes(&self.repository, &options, &silent)).await
    }

    /// Refuses unless the user has each of `actions` on the collection.
    pub fn require(&self, actions: &[&str], name: &Namespace) -> Result<()> {
        let require = |action: &&str| match *action {
            "find" | "insert" | "update" | "remove" => {
                self.target.require_on_documents(&self.rights, action, name)
            }
            _ => self.rights.require(action, name),
        };
        actions.iter().try_for_each(require).map_err(|error| error.with_hint(ROLE_HINT))
    }

    /// Refuses names outside the URI's database. As with a restore, users rely on no other being written.
    pub fn check_within(&self, names: &[Namespace]) -> Result<()> {
        let Some(database) = &self.database else { return Ok(()) };
        let outside: Vec<_> = names.iter().filter(|name| name.database() != database).collect();
        if outside.is_empty() {
            return Ok(());
        }
        let include = text::shell_word(&text::literal_pattern(database));
        Err(Error::refused(format!(
            "the URI names the database {database}, and this would write outside of it: {}",
            some_of(&outside)
        ))
        .with_hint(format!(
            "add --include {include}; if it is only where the user logs in, give it as authSource in the URI"
        )))
    }

    /// Refuses unless a majority acknowledges a write, and the server takes each of `definitions`.
    pub async fn prove(
        &self,
        names: &[Namespace],
        definitions: &[&Definition],
        context: &Context,
    ) -> Result<()> {
        let databases: Vec<&str> = names.iter().map(Namespace::database).collect();
        let trials = Trials::new(&self.target, &self.rights, &databases).filter(|_| !names.is_empty());
        let Some(trials) = trials else { return Ok(()) };
        context.phase("trying the target", 0);
        let work = async {
            trials.require_majority().await?;
            for definition in definitions.iter().take_while(|_| !context.is_cancelled()) {
                if let Some((_, words)) = trials.of(definition).await?.refused.first() {
                    let name = definition.namespace.logical();
                    return Err(Error::refused(format!(
                        "the server no longer takes the definition of {name}: {words}"
                    ))
                    .with_hint(format!(
                        "leave it out with --exclude {}, and restore it with --skip-refused",
                        name.as_argument()
                    )));
                }
            }
            Ok(())
        };
        let outcome = work.await;
        trials.remove().await;
        outcome
    }

    /// Plans to load `names` as `from` has them. `options` need not choose the state or the collections.
    pub async fn plan_load(
        &self,
        names: &[Namespace],
        from: Wanted,
        options: RestoreOptions,
        context: &Context,
    ) -> Result<Option<Restore>> {
        if names.is_empty() {
            return Ok(None);
        }
        let pattern = |name: &Namespace| {
            text::literal_pattern(&name.encrypted_owner().unwrap_or_else(|| name.logical()).to_string())
        };
        let patterns: Vec<String> = names.iter().map(pattern).collect();
        let options = RestoreOptions {
            deployment: from.deployment,
            backup: from.backup,
            to: from.to,
            selection: Selection::new(&patterns, &[])?,
            ..options
        };
        let request = restore::Request {
            repository: &self.repository,
            target: &self.source,
            options: &options,
            database: None,
            state: None,
        };
        Ok(Some(Box::pin(Restore::plan(request, context)).await?.without_resume()))
    }

    /// The collection or view that has `name` now, with its indexes.
    pub async fn definition_of(&self, name: &Namespace) -> Result<Option<Definition>> {
        let names = rawdoc! { "name": { "$in": [name.collection(), name.logical().collection()] } };
        let Some(spec) = self.target.collections(name.database(), names).await?.pop() else {
            return Ok(None);
        };
        Definition::new(&self.target.with_indexes(&spec).await?.unwrap_or(spec)).map(Some)
    }
}

/// The request that gives `state` again.
pub(crate) fn wanted_as(state: &State) -> Wanted {
    Wanted::new(Some(state.manifest().id.clone()), state.point().map(Moment::At))
        .of(Some(state.deployment().into()))
}

/// Keeps a failure that concerns one collection among `problems`, and passes on one that would fail
/// all others too.
pub(crate) fn tolerate(outcome: Result<()>, problems: &mut Vec<String>) -> Result<()> {
    match outcome {
        Err(error) if tidemark_cluster::target::is_about_content(&error) => problems.push(error.to_string()),
        outcome => outcome?,
    }
    Ok(())
}

/// The selection of the saved oplog that new entries continue.
fn saved_selection(timeline: &Timeline, earlier: &Wanted, needed: &Selection) -> Result<Selection> {
    let latest = Wanted::default().of(earlier.deployment.clone());
    // A hole makes the latest state unreachable until saving the oplog fills it.
    let plan =
        timeline.plan(&latest, needed).or_else(|error| timeline.plan(earlier, needed).map_err(|_| error))?;
    let followed = plan.selections.into_iter().find(|saved| saved.covers(needed));
    Ok(followed.unwrap_or(plan.base.head.group.selection))
}
