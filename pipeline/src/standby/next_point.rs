//! How far the repository can carry a standby, and what stands in the way of going further.

use jiff::Timestamp;
use tidemark_model::{Error, Moment, Point, Result};
use tidemark_storage::{Plan, Timeline, Wanted, point_at};

use super::StandbyOptions;
use super::position::Position;

const NEW_STANDBY: &str = "if `tidemark follow` cannot fill the gap, start a new standby on an empty target";

pub(super) struct NextPoint {
    /// The plan for the standby's current point. Its base is the newest backup that leads there.
    pub here: Plan,
    /// The last point that saved oplog leads to with no gap.
    pub reach: Point,
    /// Why `reach` is not the latest state.
    pub obstacle: Option<Obstacle>,
}

pub(super) struct Obstacle {
    pub error: Error,
    /// Whether it may be temporary, as with a newer backup whose oplog `follow` has yet to save.
    pub may_pass: bool,
}

impl NextPoint {
    pub fn of(timeline: &Timeline, position: &Position, options: &StandbyOptions) -> Result<Self> {
        let own = timeline.deployment(&position.deployment).ok_or_else(|| {
            Error::refused("the repository does not hold the deployment that this standby follows")
                .with_hint("give the --repo that the standby was started with")
        })?;
        if options.deployment.as_ref().is_some_and(|name| *name != own.name) {
            return Err(Error::refused(format!("this standby follows the deployment {}", own.name)));
        }
        let here = timeline.plan(&Wanted::at(position.point).of(Some(own.name.clone())), &options.selection);
        let here = here.map_err(|error| {
            error
                .context(format!("there is a gap at the standby's point {}", position.point))
                .with_hint(NEW_STANDBY)
        })?;
        let reach = here.range.as_ref().map_or(position.point, |range| range.to);
        let stop_here = format!("--to {reach} goes as far as the oplog does");
        let gap = |why: String, may_pass| Obstacle {
            error: Error::refused(format!("there is a gap in the saved oplog after {reach}: {why}"))
                .with_hint(format!("{stop_here}; {NEW_STANDBY}")),
            may_pass,
        };
        let latest = timeline.plan(&Wanted::default().of(options.deployment.clone()), &options.selection);
        let is_forked = timeline.deployments().iter().any(|other| other.id != own.id && !other.retired);
        let of_own = || timeline.plan(&Wanted::default().of(Some(own.name.clone())), &options.selection);
        let fork = || Obstacle {
            error: Error::refused(format!(
                "the repository has another deployment beside {}: its history may have forked",
                own.name
            ))
            .with_hint(format!(
                "--deployment {} stays with it; `tidemark deployment list` shows both",
                own.name
            )),
            may_pass: false,
        };
        let obstacle = match (latest, here.range.as_ref().and_then(|range| range.ended_by.clone())) {
            (_, Some(reason)) => Some(gap(reason, false)),
            (Ok(latest), _) if latest.base.group.deployment != own.id => Some(fork()),
            (Err(_), _) if is_forked && of_own().is_ok() => Some(fork()),
            (Err(error), _) => Some(gap(error.to_string(), false)),
            (Ok(Plan { point: Some(point), .. }), _) if point <= reach => None,
            (Ok(latest), _) => {
                let own_ends = latest.base.sets.iter().filter_map(|set| Some(set.span?.last.point));
                let may_pass = latest.point <= own_ends.max().max(latest.base.point);
                Some(gap(format!("it does not lead to the newer backup {}", latest.base.id), may_pass))
            }
        };
        Ok(Self { here, reach, obstacle })
    }
}

/// The point that a standby must not pass now, if there is one.
pub(super) fn limit(options: &StandbyOptions) -> Option<Point> {
    let delayed = |delay| point_at(Timestamp::now().checked_sub(delay).unwrap_or(Timestamp::UNIX_EPOCH));
    options.to.and_then(Moment::point).or(options.delay.map(delayed))
}
