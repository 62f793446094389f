//! Finds what would make a backup fail or fall short, before one does.

use std::time::Duration;

use bson::rawdoc;
use futures::future::join_all;
use humantime::format_duration;
use serde::Serialize;
use tidemark_cluster::{Member, SourceSet, catalog};
use tidemark_coord::{timestamp, unique_name};
use tidemark_model::{Layout, is_server_database, raw};

use crate::{Deployment, Error, ErrorKind, Point, Repository, Result};

const CHECK_LIMIT: Duration = Duration::from_secs(20);
/// Time to notice on the next working day that capture has stopped.
const OPLOG_WINDOW_MIN: Duration = Duration::from_secs(24 * 3600);
const CLOCK_SKEW_SECONDS_MAX: u64 = 60;

/// The results of a series of checks. It changes nothing, but for one small object that it writes
/// to a repository and removes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checkup {
    /// Whether no check failed.
    pub ok: bool,
    /// In the order that they ran.
    pub checks: Vec<Diagnosis>,
}

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// What was checked.
    pub check: String,
    /// How it went.
    pub grade: Grade,
    /// What was found.
    pub message: String,
    /// What to do about it.
    pub fix: Option<String>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Grade {
    /// Nothing to do.
    Ok,
    /// Backups work, with a limit or a risk.
    Warning,
    /// Backups fail, or hold less than they should.
    Failed,
}

/// An error fails the check; a finding with a fix is a warning.
type Found = Result<(String, Option<String>)>;

fn fine(message: impl Into<String>) -> Found {
    Ok((message.into(), None))
}

fn risky(message: impl Into<String>, fix: impl Into<String>) -> Found {
    Ok((message.into(), Some(fix.into())))
}

async fn in_time<T>(check: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || {
        Error::unavailable(format!("no answer in {CHECK_LIMIT:?}"))
            .with_hint("check that it is running and in reach")
    };
    tokio::time::timeout(CHECK_LIMIT, check).await.unwrap_or_else(|_| Err(late()))
}

impl Checkup {
    /// Checks a deployment and a repository. Each is given as the outcome of opening it, since a
    /// failure to open one is a finding, and the other can still be checked.
    pub async fn run(
        deployment: Result<&Deployment, &Error>,
        repository: Result<&Repository, &Error>,
    ) -> Self {
        let mut checkup = Self { ok: true, checks: Vec::new() };
        match deployment {
            Ok(deployment) => checkup.examine(deployment, repository.ok()).await,
            Err(error) => checkup.note("connection", Err(error.clone())),
        }
        let storage = match repository {
            Ok(repository) => in_time(storage(repository)).await,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                risky(error.to_string(), error.hint().unwrap_or("check --repo"))
            }
            Err(error) => Err(error.clone()),
        };
        checkup.note("storage", storage);
        checkup
    }

    fn note(&mut self, check: impl Into<String>, found: Found) {
        let (grade, message, fix) = match found {
            Ok((message, None)) => (Grade::Ok, message, None),
            Ok((message, fix)) => (Grade::Warning, message, fix),
            Err(error) => (Grade::Failed, error.to_string(), error.hint().map(Into::into)),
        };
        self.ok &= grade != Grade::Failed;
        self.checks.push(Diagnosis { check: check.into(), grade, message, fix });
    }

    async fn examine(&mut self, deployment: &Deployment, repository: Option<&Repository>) {
        let connection = &deployment.connection;
        let layout = match connection.layout() {
            Layout::Standalone => "a standalone server",
            Layout::ReplicaSet => "a replica set",
            _ => "a sharded cluster",
        };
        self.note(
            "connection",
            fine(format!("{} is {layout} on MongoDB {}", deployment.label(), connection.version())),
        );
        self.note("rights", in_time(rights(deployment)).await);
        self.note("clock", in_time(clock(deployment)).await);
        match in_time(deployment.source.readable_sets()).await {
            Ok(sets) => {
                let found = join_all(sets.iter().map(|set| async move {
                    match in_time(set.members.pick_member()).await {
                        Ok(member) => {
                            (in_time(health(&member)).await, Some(in_time(oplog(set, &member)).await))
                        }
                        Err(error) => (Err(error), None),
                    }
                }));
                for (set, (health, oplog)) in sets.iter().zip(found.await) {
                    self.note(format!("members of {}", set.name), health);
                    oplog.into_iter().for_each(|oplog| self.note(format!("oplog of {}", set.name), oplog));
                }
            }
            Err(error) if connection.layout() == Layout::Standalone => {
                self.note(
                    "oplog",
                    risky(
                        format!("{error}, so a copy is not of one moment"),
                        error.hint().unwrap_or_default(),
                    ),
                );
            }
            Err(error) => self.note("oplog", Err(error.context("backups can only be snapshots"))),
        }
        self.note("agents", in_time(agents(deployment, repository)).await);
    }
}

async fn rights(deployment: &Deployment) -> Found {
    let connection = deployment.source.connection();
    let lacking = |what: &str| {
        Error::new(ErrorKind::Denied, format!("the user may not {what}"))
            .with_hint(r#"grant the role: db.getSiblingDB("admin").grantRolesToUser("USER", ["backup"])"#)
    };
    let (databases, is_complete) = catalog::databases(connection).await?;
    if !is_complete {
        return Err(lacking("list every database"));
    }
    // The rights are checked whether or not the collection exists.
    let probes = databases.iter().filter(|name| !is_server_database(name));
    let probes = probes.map(|name| (name.as_str(), "tidemark.doctor")).chain([("admin", "system.users")]);
    for (database, collection) in probes {
        match connection
            .query(database, rawdoc! { "find": collection, "limit": 1, "projection": { "_id": 1 } })
            .await
        {
            Err(error) if error.kind() == ErrorKind::Denied => {
                return Err(lacking(&format!("read all of {database}")));
            }
            found => found?,
        };
    }
    fine("the user may read every database, and the users and roles")
}

async fn clock(deployment: &Deployment) -> Found {
    let hello = deployment.source.connection().command("admin", rawdoc! { "hello": 1 }).await?;
    let theirs = timestamp(hello.get_datetime("localTime")?);
    match theirs.as_second().abs_diff(jiff::Timestamp::now().as_second()) {
        skew if skew > CLOCK_SKEW_SECONDS_MAX => risky(
            format!(
                "this machine's clock is {skew} s from the server's, which shifts retention and \"15m ago\""
            ),
            "run NTP on both",
        ),
        _ => fine("this machine's clock agrees with the server's"),
    }
}

async fn health(member: &Member) -> Found {
    // As a backup does. A set that has just lost its majority shows no lag yet.
    let committed = member.catch_up(member.last_applied().await?.point);
    tokio::time::timeout(CHECK_LIMIT / 2, committed).await.map_err(|_| {
        Error::unavailable("the last write does not reach a majority, and a backup waits for that")
            .with_hint("bring back enough data-bearing members for a majority")
    })??;
    fine(format!(
        "backups read from the {} {}",
        if member.is_secondary { "secondary" } else { "primary" },
        member.host
    ))
}

async fn oplog(set: &SourceSet, member: &Member) -> Found {
    let newest = member.newest_entry().await?;
    let oldest = member.first_entry_from(Point::new(0, 1)).await?.unwrap_or(newest);
    let window = Duration::from_secs(newest.point.seconds().saturating_sub(oldest.point.seconds()).into());
    let stats = member.connection.command("local", rawdoc! { "collStats": "oplog.rs" }).await?;
    let number =
        |name| raw::field(stats.as_bytes(), name).map(|field| field.and_then(|field| field.as_integer()));
    let (bytes, capacity) = (number("size")?.unwrap_or(0), number("maxSize")?.unwrap_or(0));
    let message = format!("it reaches back {}", format_duration(window));
    // The server trims in steps, so a full oplog can be a little below its size.
    match bytes >= capacity / 10 * 8 {
        false => fine(format!("{message}, and is not full yet")),
        true if window >= OPLOG_WINDOW_MIN => fine(message),
        true => risky(
            format!("{message}, so a longer pause in capture leaves a gap"),
            format!(
                "on each member of {}, run db.adminCommand({{ replSetResizeOplog: 1, minRetentionHours: 24 }})",
                set.name
            ),
        ),
    }
}

async fn agents(deployment: &Deployment, repository: Option<&Repository>) -> Found {
    let control_db = deployment.control_db();
    let missing_right = control_db.missing_right().await?;
    let view = match control_db.view().await {
        Err(error) if error.kind() == ErrorKind::Denied => Default::default(),
        view => view?,
    };
    let now = control_db.rough_now().await?;
    let alive = view.agents.iter().filter(|agent| agent.is_alive(now)).count();
    if alive == 0 && view.has_work() {
        return Err(Error::failed("there is work, and no agent is alive")
            .with_hint("start one with `tidemark agent`"));
    }
    let Some(registered) = &view.registration else {
        return match missing_right {
            Some(right) => fine(format!("none is in sight, and this user could not run one: {right}")),
            None => fine("none has run here, and this user may run one"),
        };
    };
    let is_theirs =
        |ours: &Repository| ours.location() == registered.location && ours.storage.id() == registered.id;
    if let Some(right) = missing_right {
        risky(
            format!("{right}, so it can neither queue jobs nor take the agents' lock"),
            control_db.how_to_grant(),
        )
    } else if repository.is_some_and(|ours| !is_theirs(ours)) {
        risky(
            format!("they use another repository, at {}", registered.location),
            "leave out --repo to check that one",
        )
    } else {
        fine(format!("{alive} alive"))
    }
}

async fn storage(repository: &Repository) -> Found {
    let storage = &repository.storage;
    let name = unique_name("doctor");
    let timeline = storage.timeline().await?;
    if let Some(damage) = timeline.damage().pop() {
        return Err(damage);
    }
    storage.save_restore_record(&name, &name).await?;
    if storage.restore_record::<String>(&name).await?.as_ref() != Some(&name) {
        return Err(Error::failed("an object that was just written cannot be found")
            .with_hint("use a store whose reads and listings are strongly consistent"));
    }
    if let Err(error) = storage.remove_restore_record(&name).await {
        return risky(
            format!("backups work, but nothing can be deleted: {error}"),
            "prune with credentials that may delete",
        );
    }
    let kind = if repository.is_encrypted() { "encrypted" } else { "not encrypted" };
    fine(format!(
        "{} can be read and written, is {kind}, and holds {} backups",
        repository.location(),
        timeline.backups().len()
    ))
}
