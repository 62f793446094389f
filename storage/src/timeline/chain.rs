//! One replica set's segments, and the stretches that they cover with no gap.

use tidemark_model::{OpTime, OplogSpan, Point};

use crate::SegmentRef;
use crate::segments::joins;

pub(crate) struct Chain {
    /// Sorted by start, and then longest first.
    pub segments: Vec<SegmentRef>,
    /// The spans of segments that join, oldest first.
    pub stretches: Vec<OplogSpan>,
}

impl Chain {
    pub fn new(mut segments: Vec<SegmentRef>) -> Self {
        segments.sort_by_key(|SegmentRef { span, .. }| {
            (span.after, std::cmp::Reverse((span.last, span.settled)))
        });
        let mut stretches: Vec<OplogSpan> = Vec::new();
        for SegmentRef { span, .. } in &segments {
            match stretches.last_mut() {
                Some(stretch) if joins(stretch.last, span.after) => extend(stretch, span),
                _ => stretches.push(*span),
            }
        }
        Self { segments, stretches }
    }

    /// The fewest segments that extend `own`, a backup's oplog, until `point` is settled, if any do.
    pub fn path(&self, mut own: OplogSpan, point: Point) -> Option<Vec<SegmentRef>> {
        let mut path = Vec::new();
        let mut rest = &self.segments[..];
        while own.settled.point < point {
            let (begun, later) =
                rest.split_at(rest.partition_point(|next| next.span.after.point <= own.last.point));
            let joining = begun.iter().filter(|next| continues(&own, &next.span));
            // The segment that reaches furthest adds the most entries, but another may
            // have a later `settled`.
            let most_settled = joining.clone().max_by_key(|next| (next.span.settled, next.span.last));
            let furthest = joining.max_by_key(|next| (next.span.last, next.span.settled));
            let steps = path.len();
            for next in most_settled.into_iter().chain(furthest) {
                if own.settled.point < point && continues(&own, &next.span) {
                    extend(&mut own, &next.span);
                    path.push(next.clone());
                }
            }
            if path.len() == steps {
                return None;
            }
            rest = later;
        }
        Some(path)
    }

    /// The segments that no other covers.
    pub fn widest(&self) -> impl Iterator<Item = &SegmentRef> {
        self.by_cover().map(|(cover, _)| cover)
    }

    /// Each segment that covers others, with the segments that it covers.
    pub fn covers(&self) -> impl Iterator<Item = (&SegmentRef, &[SegmentRef])> {
        self.by_cover().filter(|(_, covered)| !covered.is_empty())
    }

    fn by_cover(&self) -> impl Iterator<Item = (&SegmentRef, &[SegmentRef])> {
        let mut rest = &self.segments[..];
        std::iter::from_fn(move || {
            let (cover, later) = rest.split_first()?;
            let covered;
            (covered, rest) =
                later.split_at(later.iter().take_while(|next| covers(&cover.span, &next.span)).count());
            Some((cover, covered))
        })
    }

    /// The stretch that `time` is in.
    pub fn stretch_at(&self, time: OpTime) -> Option<&OplogSpan> {
        self.stretches.iter().find(|stretch| (stretch.after..=stretch.last).contains(&time))
    }

    pub fn settled(&self) -> Option<OpTime> {
        self.stretches.iter().map(|stretch| stretch.settled).max()
    }
}

/// The last point to which `stretches` extend `own`, a backup's oplog.
pub(crate) fn reach(mut own: OplogSpan, mut stretches: Vec<&OplogSpan>) -> Point {
    stretches.sort_by_key(|stretch| stretch.after);
    for stretch in stretches {
        if continues(&own, stretch) {
            extend(&mut own, stretch);
        }
    }
    own.settled.point
}

/// Whether `wide` holds every entry of `narrow`, and is settled at least as far.
pub(crate) fn covers(wide: &OplogSpan, narrow: &OplogSpan) -> bool {
    joins(narrow.after, wide.after) && joins(wide.last, narrow.last) && wide.settled >= narrow.settled
}

fn continues(own: &OplogSpan, next: &OplogSpan) -> bool {
    joins(own.last, next.after)
        && (next.last.point <= own.last.point || next.last.term >= own.last.term)
        && (next.last.point > own.last.point || next.settled.point > own.settled.point)
}

pub(crate) fn extend(span: &mut OplogSpan, by: &OplogSpan) {
    span.last = span.last.max(by.last);
    span.settled = span.settled.max(by.settled);
}
