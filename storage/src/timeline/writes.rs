//! The points at which a restore or a rewind had written only a part of its collections.

use tidemark_model::{Error, Namespace, Point, Result, Selection};

use super::Timeline;
use crate::{Origin, WriteStretch};

impl Timeline {
    /// Oldest first. An interrupted command's stretch gets an end once each of its collections has one.
    pub fn write_stretches(&self) -> Vec<WriteStretch> {
        let with_end = |stretch: &WriteStretch| {
            let ends: Option<Vec<Point>> =
                stretch.collections.iter().map(|name| self.end_for(stretch, name)).collect();
            WriteStretch { after: ends.and_then(|ends| ends.into_iter().max()), ..stretch.clone() }
        };
        let mut stretches: Vec<_> = self.catalog.writes.values().map(with_end).collect();
        stretches.sort_by_key(|stretch| stretch.before);
        stretches
    }

    /// The stretches that contain `point`, oldest first, each narrowed to the collections
    /// of `needed` that were half written then.
    pub fn writes_around(&self, deployment: &str, point: Point, needed: &Selection) -> Vec<WriteStretch> {
        let narrow = |stretch: &WriteStretch| {
            let is_unfinished = |name: &&Namespace| {
                needed.contains(name) && self.end_for(stretch, name).is_none_or(|end| point < end)
            };
            let collections: Vec<_> = stretch.collections.iter().filter(is_unfinished).cloned().collect();
            (!collections.is_empty()).then(|| WriteStretch { collections, ..stretch.clone() })
        };
        let begun = self
            .catalog
            .writes
            .values()
            .filter(|stretch| stretch.deployment == deployment && stretch.before < point);
        let mut stretches: Vec<_> = begun.filter_map(narrow).collect();
        stretches.sort_by_key(|stretch| stretch.before);
        stretches
    }

    /// Refuses a point at which a collection of `needed` was half restored or half rewound.
    /// `deployment` is an id.
    pub fn check_not_half_written(
        &self,
        deployment: &str,
        point: Option<Point>,
        needed: &Selection,
    ) -> Result<()> {
        let Some(point) = point else { return Ok(()) };
        let Some(stretch) = self.writes_around(deployment, point, needed).into_iter().next() else {
            return Ok(());
        };
        let WriteStretch { command, collections, before, .. } = &stretch;
        let more = if collections.len() > 1 {
            format!(" and {} more", collections.len() - 1)
        } else {
            String::new()
        };
        let (state, way_out) = match self.end_for(&stretch, &collections[0]) {
            Some(after) => ("was writing", format!("{after} is the first point after it")),
            None => (
                "has not finished writing",
                "if it was stopped, run it again, or take a backup to accept what it left".into(),
            ),
        };
        Err(Error::refused(format!("at {point}, a {command} {state} {}{more}", collections[0])).with_hint(
            format!(
                "{before} is the last point before it, and {way_out}; --exclude leaves those collections out"
            ),
        ))
    }

    /// When `name` stops being half written. After an interrupted command, that is when another command
    /// finishes writing it, or a new backup copies it.
    fn end_for(&self, stretch: &WriteStretch, name: &Namespace) -> Option<Point> {
        stretch.after.or_else(|| {
            let others = self.catalog.writes.values();
            let others = others
                .filter(|other| other.deployment == stretch.deployment && other.collections.contains(name));
            let backups = self.backups_of(&stretch.deployment);
            let backups = backups
                .filter(|backup| backup.origin == Origin::Server && backup.group.selection.contains(name));
            let ends =
                others.filter_map(|other| other.after).chain(backups.filter_map(|backup| backup.point));
            ends.filter(|&end| end > stretch.before).min()
        })
    }

    /// Whether the record can be deleted: its end record replaces it, or it ended before the oldest backup.
    pub(crate) fn is_writes_record_spent(&self, name: &str, has_ended: bool) -> bool {
        let Some(stretch) = self.catalog.writes.get(name) else { return false };
        let first = self.backups_of(&stretch.deployment).filter_map(|backup| backup.point).min();
        let has_ended_by_then =
            |name| self.end_for(stretch, name).zip(first).is_some_and(|(end, first)| end <= first);
        (!has_ended && stretch.after.is_some()) || stretch.collections.iter().all(has_ended_by_then)
    }
}
