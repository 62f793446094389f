//! Oplog that was saved and is gone, which is damage, and oplog that was never saved, which is not.

use std::collections::BTreeSet;

use tidemark_model::{Error, OpTime, OplogSpan};

use super::examine::Flaw;
use super::survey::Survey;
use super::verify::Period;
use crate::SegmentRef;
use crate::format::keys::Key;
use crate::repository::{Listed, missing};
use crate::segments::Track;

impl Survey {
    /// The stretches that are gone, as the segment after them or a record of their end shows.
    pub fn holes(&self) -> Vec<(Track, OplogSpan)> {
        let timeline = &self.timeline;
        let mut holes = Vec::new();
        let tracks: BTreeSet<_> =
            timeline.chains.keys().chain(timeline.seen_ends().map(|(track, _)| track)).collect();
        for track in tracks {
            let chain = timeline.chains.get(track);
            let starts = self.starts(track);
            let stretches = chain.map_or(&[][..], |chain| &chain.stretches);
            let unmarked = stretches.iter().map(|stretch| stretch.after).filter(|after| {
                !starts.contains(after) && !timeline.catalog.is_trimmed(&track.group, after.point)
            });
            let seen = timeline.seen_ends().filter(|(other, _)| *other == track).map(|(_, end)| end);
            let gone = seen.filter(|&seen| chain.and_then(|chain| chain.stretch_at(seen)).is_none());
            let mut spans: Vec<OplogSpan> = Vec::new();
            for last in unmarked.chain(gone).collect::<BTreeSet<_>>() {
                let saved_from = self.end_before(track, last).max(starts.range(..last).next_back().copied());
                let after =
                    saved_from.or_else(|| timeline.backup_end_before(track, last)).unwrap_or_default();
                spans.pop_if(|shorter| shorter.after == after);
                spans.push(OplogSpan { after, last, settled: last });
            }
            holes.extend(spans.into_iter().map(|span| (track.clone(), span)));
        }
        holes
    }

    pub fn hole_flaws(&self) -> Vec<Flaw> {
        let flaw = |(track, span): (Track, OplogSpan)| {
            let hint = "`tidemark follow --once` saves it again if the server still has it; else repair from a mirror";
            let is_in_it = |damaged: &&SegmentRef| {
                damaged.track == track && damaged.span.after < span.last && span.after < damaged.span.last
            };
            if let Some(key) = self.timeline.damaged.iter().find(is_in_it).map(SegmentRef::key) {
                return Flaw::new(&key, Error::damaged(format!("{key} is damaged")).with_hint(hint), None);
            }
            let (from, to) = (span.after.point, span.last.point);
            let lost = missing(format!("the oplog from {from} to {to} under {}", track.folder()));
            Flaw::new(&track.segment(span), lost.with_hint(hint), None)
        };
        self.holes().into_iter().map(flaw).collect()
    }

    /// Adds the holes that `flaws` do not name already.
    pub fn add_holes(&self, flaws: &mut Vec<Flaw>) {
        let new: Vec<_> = self
            .hole_flaws()
            .into_iter()
            .filter(|hole| flaws.iter().all(|flaw| flaw.key != hole.key))
            .collect();
        flaws.extend(new);
    }

    /// Where `follow` had to go on without the oplog after a backup or a segment.
    pub fn gaps(&self) -> Vec<Period> {
        let timeline = &self.timeline;
        let mut gaps = BTreeSet::new();
        let ranges = timeline.ranges();
        for (track, chain) in &timeline.chains {
            let starts = self.starts(track);
            let group = timeline.groups.get(&track.group);
            for after in
                chain.stretches.iter().map(|stretch| stretch.after).filter(|after| starts.contains(after))
            {
                let end = self.end_before(track, after).or_else(|| timeline.backup_end_before(track, after));
                let Some(end) = end.filter(|end| end.point < after.point) else { continue };
                let gap = Period { from: end.point.next(), to: after.point };
                // Another selection's oplog may have that time.
                let mut own = ranges
                    .iter()
                    .filter(|range| group.is_some_and(|group| group.deployment == range.group.deployment));
                gaps.extend((!own.any(|range| range.from <= gap.from && gap.to <= range.to)).then_some(gap));
            }
        }
        gaps.into_iter().collect()
    }

    /// The end of the last stretch before `time`.
    fn end_before(&self, track: &Track, time: OpTime) -> Option<OpTime> {
        let stretches = &self.timeline.chains.get(track)?.stretches;
        stretches.iter().filter(|stretch| stretch.after < time).map(|stretch| stretch.last).next_back()
    }

    fn starts(&self, track: &Track) -> BTreeSet<OpTime> {
        let start = |object: &Listed| match object.key {
            Key::Start { after, .. } => Some(after),
            _ => None,
        };
        self.under(&track.folder()).iter().filter_map(start).collect()
    }

    /// Whether a later `seen/` record of the same stretch makes the one for `through` redundant.
    pub fn is_seen_later(&self, track: &Track, through: OpTime) -> bool {
        let stretch = self.timeline.chains.get(track).and_then(|chain| chain.stretch_at(through));
        let mut seen = self.timeline.catalog.seen.get(track).into_iter().flatten();
        stretch.is_some_and(|stretch| seen.any(|&later| through < later && later <= stretch.last))
    }
}
