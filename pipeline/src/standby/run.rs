//! The loop of a standby: load once, then round after round, through outages.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use tidemark_cluster::Source;
use tidemark_cluster::target::{Control, Target};
use tidemark_history::feed::Reach;
use tidemark_history::masking::new_salt;
use tidemark_model::{Backoff, Context, Error, ErrorKind, Point, Result};
use tidemark_storage::{BackupId, Repository, StandbyRecord, TimelineWatch, Wanted};
use tokio::sync::Mutex;

use super::foreign::Oplogs;
use super::lifecycle::{FirstLoad, first_state, promote};
use super::next_point::{NextPoint, limit};
use super::position::{Position, Stage};
use super::round::Rounds;
use super::setting::Setting;
use super::{StandbyOptions, StandbyReport};

const POLL: Duration = Duration::from_millis(250);
/// How often the repository's record is renewed: while the point moves, and otherwise.
const REPORT_MOVING: Duration = Duration::from_secs(2);
const REPORT_IDLE: Duration = Duration::from_secs(30);
/// A running `follow` saves every 10 seconds by default.
const FOLLOWER_WAIT: Duration = Duration::from_secs(15);
/// How long a stop waits for the round that is writing, so that the target is left at a point.
const ROUND_LIMIT: Duration = Duration::from_secs(5);
/// A target that does not answer must not hold up the end. The lease lapses by itself.
const LEAVE_LIMIT: Duration = Duration::from_secs(3);

enum Progress {
    Moved,
    Idle,
    Done,
}

struct Run<'a> {
    setting: &'a Setting<'a>,
    /// Both are opened again after an error.
    watch: Option<TimelineWatch>,
    rounds: Option<Rounds<'a>>,
    /// Where a run that only catches up ends. Otherwise it would chase a busy source for ever.
    goal: Option<Point>,
    started: Instant,
    has_written: bool,
    report: StandbyReport,
    /// The standby's record for the repository, and the version that was last stored.
    record: Option<StandbyRecord>,
    reported: Option<(Instant, StandbyRecord)>,
    cannot_report: bool,
}

/// Runs a standby on `deployment`, whose collections under `control_database` hold its position.
/// It writes to no other database than `database`, if that is given.
pub async fn standby(
    repository: &Repository,
    deployment: &Source,
    control_database: &str,
    database: Option<&str>,
    options: &StandbyOptions,
    context: &Context,
) -> Result<StandbyReport> {
    options.validate()?;
    let (stop, context) = (context, &context.detached());
    let open = async {
        let target = Target::new(&deployment.connection().on_primary()).await?;
        let control = Control::new(&target, control_database, new_salt()?);
        // A promoted target is production, and not even the lease may be written there.
        Position::read(&control)
            .await?
            .map(|position| position.check_usable(options, &control))
            .transpose()?;
        let target_id = target.connection().backoff().retry(|| deployment.deployment_id()).await?;
        let oplogs = Oplogs::of(deployment).await?;
        let lease = control.acquire().await?;
        Ok((
            Setting {
                repository,
                deployment,
                target,
                target_id,
                database,
                control,
                oplogs,
                options,
                context,
                round: Mutex::new(()),
            },
            lease,
        ))
    };
    let (setting, lease) = stop.interruptible(Box::pin(open)).await?;
    let mut run = Run {
        setting: &setting,
        watch: None,
        rounds: None,
        goal: None,
        started: Instant::now(),
        has_written: false,
        report: StandbyReport { target: deployment.connection().label().into(), ..StandbyReport::default() },
        record: None,
        reported: None,
        cannot_report: false,
    };
    if setting.oplogs.is_empty() {
        let words = "the check for other writers: a standalone target has no oplog that would show them";
        context.warn(format!("this standby goes without {words}"));
        run.report.omissions.push(words.into());
    }
    let pass_stop_on = async {
        stop.cancelled().await;
        let _no_new_round = tokio::time::timeout(ROUND_LIMIT, setting.round.lock()).await;
        context.cancel();
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = Box::pin(run.keep_up()) => outcome,
        never = pass_stop_on => never,
    };
    let leave = async { tokio::join!(run.leave(outcome.as_ref().err()), setting.control.release(lease)) };
    let _ = tokio::time::timeout(LEAVE_LIMIT, leave).await;
    match outcome {
        Ok(()) => Ok(run.report),
        Err(error) if run.has_written => Err(error.after_a_write()),
        Err(error) => Err(error),
    }
}

impl Run<'_> {
    async fn keep_up(&mut self) -> Result<()> {
        let Setting { options, context, target, .. } = self.setting;
        let mut retries =
            if options.is_once() { target.connection().backoff() } else { Backoff::for_up_to(Duration::MAX) };
        let mut has_looked_again = false;
        let runs_until_stopped = !options.is_once() && options.to.is_none();
        loop {
            let progress = match Box::pin(self.step()).await {
                Ok(progress) => progress,
                Err(error) => {
                    let was_loaded = self.rounds.is_some();
                    let is_at_a_point =
                        self.rounds.take().is_some_and(|rounds| rounds.position.next.is_none());
                    self.watch = None;
                    match error.kind() {
                        ErrorKind::Unavailable => {
                            if !retries.is_failing() {
                                context.warn(format!("the standby waits: {error}"));
                            }
                            context.interruptible(retries.wait(error)).await?;
                        }
                        ErrorKind::Interrupted if runs_until_stopped && is_at_a_point => return Ok(()),
                        // A prune may have merged the segments, or `follow` filled a hole.
                        ErrorKind::Damaged | ErrorKind::Refused if was_loaded && !has_looked_again => {
                            has_looked_again = true
                        }
                        _ => return Err(error),
                    }
                    continue;
                }
            };
            retries.reset();
            has_looked_again = false;
            self.tell_repository(false).await;
            let pause = match progress {
                Progress::Done => return Ok(()),
                Progress::Moved => Duration::ZERO,
                Progress::Idle => POLL,
            };
            let paused = context.interruptible(async {
                tokio::time::sleep(pause).await;
                Ok(())
            });
            match paused.await {
                Err(_) if runs_until_stopped && self.rounds.is_some() => return Ok(()),
                paused => paused?,
            }
        }
    }

    async fn step(&mut self) -> Result<Progress> {
        let Setting { repository, options, context, control, .. } = self.setting;
        let watch = match (self.watch.take(), &self.rounds) {
            (Some(mut watch), Some(rounds)) => {
                context.interruptible(watch.refresh(&rounds.position.deployment)).await?;
                watch
            }
            _ => context.interruptible(TimelineWatch::open(repository)).await?,
        };
        let timeline = self.watch.insert(watch).timeline();
        let Some(rounds) = &mut self.rounds else {
            let position = Position::read(control).await?;
            position.as_ref().map(|position| position.check_usable(options, control)).transpose()?;
            let load = match position {
                Some(position) if position.stage == Stage::Loading => {
                    FirstLoad::plan_again(self.setting, position).await?
                }
                Some(position) => {
                    self.rounds = Some(Rounds::open(self.setting, position).await?);
                    return Box::pin(self.step()).await;
                }
                None => match first_state(self.setting, timeline)? {
                    Some(wanted) => FirstLoad::plan(self.setting, wanted).await?,
                    None => return Ok(Progress::Idle),
                },
            };
            self.record = Some(record_of(self.setting, &load.position, &load.position.backup));
            self.tell_repository(true).await;
            self.has_written = true;
            let position = Box::pin(load.run(self.setting, &mut self.report)).await?;
            // A time can stand for the backup of that second, whose point is a little later.
            self.goal = options
                .to
                .is_some_and(|to| to.point().is_some_and(|to| to < position.point))
                .then_some(position.point);
            self.rounds = Some(Rounds::open(self.setting, position).await?);
            self.watch = None;
            return Box::pin(self.step()).await;
        };

        let NextPoint { here, reach, obstacle } = NextPoint::of(timeline, &rounds.position, options)?;
        let (point, next) = (rounds.position.point, rounds.position.next);
        self.report.deployment = here.deployment.clone();
        self.report.point = point;
        let limit = self.goal.or(limit(options));
        let is_exact = options.to.is_some_and(|to| to.point().is_some());
        if is_exact && limit < Some(next.unwrap_or(point)) {
            let at = next.unwrap_or(point);
            return Err(Error::refused(format!("the standby is at {at} already, and cannot go back"))
                .with_hint("restore the earlier point onto another target"));
        }
        self.record = Some(record_of(self.setting, &rounds.position, &here.base.id));
        let obstacle = obstacle.filter(|_| limit.is_none_or(|limit| limit > reach));
        let mut goal = limit.map_or(reach, |limit| limit.min(reach)).max(point);
        if rounds.position.stage == Stage::Promoting {
            goal = point;
        } else if options.is_once() && self.goal.is_none() {
            match obstacle {
                Some(obstacle) if obstacle.may_pass && self.started.elapsed() < FOLLOWER_WAIT => {
                    return Ok(Progress::Idle);
                }
                Some(obstacle) => return Err(obstacle.error),
                None if is_exact && limit > Some(reach) => {
                    return Err(Error::refused(format!("the saved oplog ends at {reach} ({})", reach.utc()))
                        .with_hint("give an earlier --to, or run `tidemark follow --once` first"));
                }
                None => self.goal = Some(goal),
            }
        } else if let Some(obstacle) = obstacle.filter(|obstacle| goal == point && !obstacle.may_pass) {
            return Err(obstacle.error);
        }

        let is_first = rounds.position.needed_after.is_empty();
        if rounds.position.stage == Stage::Following && (goal > point || next.is_some() || is_first) {
            let (to, how) = match next {
                Some(next) => (next, Reach::Whole),
                None => (goal, if is_exact && limit == Some(goal) { Reach::Exact } else { Reach::Near }),
            };
            let plan = timeline.plan(&here.wanted_at(to), &options.selection)?;
            let is_last = Box::pin(rounds.run(&plan, how, &mut self.report, &mut self.has_written)).await?;
            self.report.point = rounds.position.point;
            // A newer backup may lead to the new point, and then the old one can go.
            let reached = Wanted::at(rounds.position.point).of(Some(here.deployment.clone()));
            let base = timeline.plan(&reached, &options.selection)?.base.head.id;
            self.record = Some(record_of(self.setting, &rounds.position, &base));
            if !is_last || next.is_some() {
                return Ok(Progress::Moved);
            }
        } else if rounds.position.stage == Stage::Following {
            rounds.check_untouched(options.is_once()).await?;
        }
        let has_arrived = is_exact && limit <= Some(rounds.position.point);
        if !options.is_once() && !has_arrived {
            return Ok(Progress::Idle);
        }
        // Not a refusal: a standby cannot go back, and after a disaster this state must still be promoted.
        let Position { deployment, point, .. } = &rounds.position;
        if let Err(error) = timeline.check_not_half_written(deployment, Some(*point), &options.selection) {
            self.report.problems.push(error.to_string());
        }
        if options.promote {
            let wanted = here.wanted_at(rounds.position.point);
            let promoted =
                promote(self.setting, &mut rounds.position, &rounds.catalog, wanted, &mut self.report).await;
            self.has_written |= rounds.position.stage != Stage::Following;
            promoted?;
            self.report.promoted = true;
        }
        Ok(Progress::Done)
    }

    /// A failure only warns: a standby must work with read-only credentials.
    async fn tell_repository(&mut self, is_due: bool) {
        let Setting { repository, target_id, context, .. } = self.setting;
        let Some(record) = self.record.clone().filter(|_| !self.report.promoted) else { return };
        let is_fresh = self.reported.as_ref().is_some_and(|(at, told)| {
            let has_moved = told.point != record.point || told.is_loaded != record.is_loaded;
            at.elapsed() < if has_moved { REPORT_MOVING } else { REPORT_IDLE }
        });
        if is_fresh && !is_due {
            return;
        }
        let save = async {
            if self.reported.is_none() {
                repository.standby(target_id).await?;
            }
            repository
                .save_standby(target_id, &StandbyRecord { seen: Timestamp::now(), ..record.clone() })
                .await
        };
        let failure = save.await.err();
        if let Some(error) = failure.as_ref().filter(|_| !self.cannot_report) {
            context.warn(format!(
                "`status` will not show this standby, and `prune` will not wait for it: {error}"
            ));
        }
        self.cannot_report = failure.is_some();
        self.reported = Some((Instant::now(), record));
    }

    async fn leave(&mut self, error: Option<&Error>) {
        let Setting { repository, target_id, context, .. } = self.setting;
        if self.report.promoted {
            if let Err(error) = repository.remove_standby(target_id).await {
                context.warn(format!("the repository still lists this standby: {error}"));
            }
        } else if let Some(record) = &mut self.record {
            record.failure =
                error.filter(|error| error.kind() != ErrorKind::Interrupted).map(ToString::to_string);
            self.tell_repository(true).await;
        }
    }
}

fn record_of(setting: &Setting<'_>, position: &Position, base: &BackupId) -> StandbyRecord {
    StandbyRecord {
        target: setting.target.connection().label().into(),
        deployment: position.deployment.clone(),
        backup: base.clone(),
        point: position.point,
        is_loaded: position.stage != Stage::Loading,
        delay_seconds: setting.options.delay.map_or(0, |delay| delay.as_secs()),
        seen: Timestamp::now(),
        failure: None,
    }
}
