//! Why a request has no state, in words, with the flags for each state that could be meant.

use std::collections::BTreeMap;

use tidemark_model::text::escaped;
use tidemark_model::{Error, Point};

use super::{Range, Request, Timeline};
use crate::{BackupId, BackupSummary, DeploymentRecord};

/// A refusal names at most this many ranges or backups, the nearest ones.
const SHOWN_MAX: usize = 6;

pub(super) const FILL_OR_BACK_UP: &str = "`tidemark follow --once` fills a gap while the server still has that oplog, and else a new backup is needed";

pub(super) fn no_backup() -> Error {
    Error::refused("the repository holds no backup")
        .with_hint("check --repo, or take one with `tidemark backup`")
}

pub(super) fn unknown_deployment(name: &str, known: &[DeploymentRecord]) -> Error {
    let names: Vec<_> = known.iter().map(|known| known.name.as_str()).collect();
    Error::refused(format!("the repository has no deployment named {name:?}")).with_hint(match names[..] {
        [] => "it has none yet; check --repo".into(),
        _ => format!("it has {}", names.join(", ")),
    })
}

pub(super) fn of_another(backup: &BackupSummary, its: &str, named: &DeploymentRecord) -> Error {
    Error::refused(format!("backup {} is of {its}, not of {}", backup.id, named.name))
        .with_hint("leave out --deployment, or choose another backup from `tidemark list`")
}

pub(super) fn several_deployments(timeline: &Timeline, deployments: &[&DeploymentRecord]) -> Error {
    Error::refused(format!(
        "the repository holds {} deployments, and the command names none",
        deployments.len()
    ))
    .with_hint(format!(
        "add one of\n{}\nor run `tidemark deployment retire NAME` for one that is gone",
        deployment_flags(timeline, deployments)
    ))
}

pub(super) fn only_retired(timeline: &Timeline, deployments: &[&DeploymentRecord]) -> Error {
    Error::refused("every deployment in the repository is retired, and answers only by name")
        .with_hint(format!("add one of\n{}", deployment_flags(timeline, deployments)))
}

fn deployment_flags(timeline: &Timeline, deployments: &[&DeploymentRecord]) -> String {
    lines(deployments.iter().map(|known| {
        let last = match timeline.backups_of(&known.id).next_back() {
            Some(last) => format!("last backed up at {:.0}, with {} documents", last.time(), last.documents),
            None => "no backup yet".into(),
        };
        let fork = known.forked_from.as_ref().map(|id| format!("; a fork of {}", timeline.name_of(id)));
        format!("--deployment {}  ({last}{})", known.name, fork.unwrap_or_default())
    }))
}

pub(super) fn several_imports(imports: &[&BackupSummary]) -> Error {
    let flags = imports.iter().rev().take(SHOWN_MAX).map(|import| {
        format!(
            "--backup {}  ({:?}, of {:.0})",
            import.id,
            import.note.as_ref().unwrap_or(&import.label),
            import.time()
        )
    });
    Error::refused("the repository holds only imported dumps, and the command names none")
        .with_hint(format!("add one of\n{}", lines(flags)))
}

pub(super) fn nothing_held(request: &Request<'_>) -> Error {
    let (timeline, name) = (request.timeline, request.name());
    match timeline.backups_of(request.deployment).next_back() {
        Some(last) => Error::refused(format!("no backup of {name} holds {}", request.need[0])).with_hint(
            format!("names are case-sensitive; its last backup holds {}", escaped(&last.group.selection)),
        ),
        None => Error::refused(format!("the repository holds no backup of {name}"))
            .with_hint("take one with `tidemark backup`; saved oplog alone restores nothing"),
    }
}

pub(super) fn inexact(request: &Request<'_>, newest: &BackupSummary, exact: &BackupSummary) -> Error {
    let flags = [request.flags_for(newest), request.flags_for(exact)];
    Error::refused(format!(
        "the newest backup of {} is not of one moment, and an older one is",
        request.name()
    ))
    .with_hint(format!("add one of\n{}", lines(flags)))
}

pub(super) fn lost_backup(request: &Request<'_>, id: &BackupId, older: &BackupSummary) -> Error {
    Error::refused(format!("the newest backup, {id}, cannot be read: its outcome is damaged or missing"))
        .with_hint(format!(
            "`tidemark repair` heals it; for the state before it, add\n{}",
            lines([request.flags_for(older)])
        ))
}

/// The refusal when no complete base can restore `target`.
pub(super) fn not_given(request: &Request<'_>, target: Point, is_latest: bool) -> Error {
    let (timeline, name) = (request.timeline, request.name());
    if request.bases.is_empty() && request.known_backups().next().is_none() {
        return nothing_held(request);
    }
    if let Some(refusal) = only_a_part(request, target, is_latest) {
        return refusal;
    }
    if !is_latest {
        return not_covered(request, target);
    }
    let last = request.last_reachable();
    let lost = timeline.lost_of(request.deployment).find(|lost| request.gives(lost, target, true));
    let ended_by = last.and_then(|(base, _)| timeline.range_for(base, &request.need)?.ended_by);
    let (reason, fix) = match (lost, ended_by) {
        (Some(lost), _) => {
            (format!("the outcome of backup {} is damaged or missing", lost.id), "`tidemark repair` heals it")
        }
        (None, Some(reason)) => (reason, "a new backup makes the present restorable"),
        (None, None) if !request.bases.iter().any(|base| base.is_base()) => (
            "saved oplog continues only a backup with consistency oplog".into(),
            "choose or take such a backup",
        ),
        (None, None) => ("the saved oplog has a gap before it".into(), FILL_OR_BACK_UP),
    };
    let older = last.map(|(base, end)| match base.point {
        Some(_) => {
            format!("\nThe last state that can be restored is of {}; for that one, add --to {end}", end.utc())
        }
        None => format!("\nFor the last state that can be restored, add {}", request.flags_for(base)),
    });
    Error::refused(format!("the latest state of {name}, of {}, cannot be restored: {reason}", target.utc()))
        .with_hint(format!("{fix}{}", older.unwrap_or_default()))
}

/// The refusal when `target` can be restored for only some of the collections that the backups hold.
pub(super) fn only_a_part(request: &Request<'_>, target: Point, is_latest: bool) -> Option<Error> {
    let timeline = request.timeline;
    let of_backup = request.bases.iter().rfind(|base| request.gives(base, target, is_latest));
    let of_oplog = || {
        timeline.groups_of(request.deployment).map(|group| &group.selection).find(|selection| {
            let need = [&request.need[..], &[selection]].concat();
            let gives = |base: &&BackupSummary| {
                base.group.selection.overlaps(&need)
                    && timeline.range_for(base, &need).is_some_and(|range| range.contains(target))
            };
            request.bases.iter().any(gives)
        })
    };
    let part = of_backup.map(|base| &base.group.selection).or_else(of_oplog)?;
    let earlier = request.bases.iter().filter(|base| base.position() <= target);
    let newest_of_each: BTreeMap<_, _> = earlier.map(|base| (&base.group.selection, base)).collect();
    let flags = newest_of_each.into_values().take(SHOWN_MAX).map(|base| request.flags_until(base, target));
    let when = if is_latest { "the latest state".into() } else { format!("the state at {target}") };
    let refusal = format!("{when} of {} holds only {part}, and an older one holds more", request.name());
    let hint = format!(
        "add one of\n{}\nor, to read that part, name its collections with --include and --exclude",
        lines(flags)
    );
    Some(Error::refused(refusal).with_hint(hint))
}

fn not_covered(request: &Request<'_>, point: Point) -> Error {
    let ranges = request.bases.iter().filter_map(|base| request.timeline.range_for(base, &request.need));
    let mut ranges = super::ranges::merged(ranges.collect());
    let is_later = ranges.iter().all(|range| range.to < point);
    let first = ranges.partition_point(|range| range.from <= point).saturating_sub(SHOWN_MAX / 2);
    let shown: Vec<String> =
        ranges.drain(first..).take(SHOWN_MAX).map(|range: Range| range.to_string()).collect();
    let refusal = format!("the point {point} ({}) of {} is not covered", point.utc(), request.name());
    if shown.is_empty() {
        return Error::refused(format!("{refusal}: no backup here has a point"))
            .with_hint("restore a backup as it is with --backup ID; points need backups of a replica set or a sharded cluster");
    }
    Error::refused(format!("{refusal}; what can be restored: {}", shown.join("; "))).with_hint(if is_later {
        "`tidemark follow --once` saves the oplog that the server still has; `--to latest` takes the newest point"
    } else {
        "choose a point in one of these ranges; `tidemark list` shows them all"
    })
}

fn lines(choices: impl IntoIterator<Item = String>) -> String {
    choices.into_iter().map(|choice| format!("  {}", escaped(choice))).collect::<Vec<_>>().join("\n")
}

impl Request<'_> {
    pub(super) fn name(&self) -> &str {
        self.timeline.name_of(self.deployment)
    }

    /// The flags for the last state that `base` gives.
    fn flags_for(&self, base: &BackupSummary) -> String {
        self.flags_until(base, Point::MAX)
    }

    fn flags_until(&self, base: &BackupSummary, limit: Point) -> String {
        let end = self.end_of(base).min(limit);
        let selection = &base.group.selection;
        match base.point {
            Some(_) => format!("--backup {} --to {end}  ({selection}, as of {})", base.id, end.utc()),
            None => format!("--backup {}  ({selection}, copied from {:.0} on)", base.id, base.time()),
        }
    }
}
