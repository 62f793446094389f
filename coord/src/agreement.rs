//! How the replica sets of one backup agree on its end point.
//!
//! A set first proposes the end of its copy. Once all have, the greatest proposal is the
//! candidate. Each set is asked to save its oplog through it, and either confirms it or proposes
//! a later point. A set that is taken over has no proposal until its new holder makes one.

use serde::{Deserialize, Serialize};
use tidemark_model::Point;

/// The earliest point at which, as far as one set knows, the backup can end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    point: Point,
    /// The set was asked for `point`, and has saved all that it takes to restore it.
    confirmed: bool,
}

impl Proposal {
    /// A set's first proposal: the end of its copy.
    pub fn copied(end: Point) -> Self {
        Self { point: end, confirmed: false }
    }

    /// A set's `answer` to `candidate`: the same point to confirm it, else a later one.
    pub fn answered(candidate: Point, answer: Point) -> Self {
        Self { point: answer.max(candidate), confirmed: answer == candidate }
    }

    /// Whether the set has yet to be asked for `candidate`.
    pub fn must_answer(self, candidate: Point) -> bool {
        candidate > self.point || (candidate == self.point && !self.confirmed)
    }
}

/// The state of the agreement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    /// A set is still copying.
    Waiting,
    /// Ask each set that [must answer](Proposal::must_answer) to save through this point.
    Candidate(Point),
    /// Every set has confirmed this point.
    Agreed(Point),
}

impl Agreement {
    /// Judges the newest proposal of every set; `None` stands for a set that has made none.
    pub fn of(proposals: impl IntoIterator<Item = Option<Proposal>>) -> Self {
        let proposals = proposals.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        match proposals.iter().map(|proposal| proposal.point).max() {
            None => Self::Waiting,
            Some(point) if proposals.iter().any(|one| one.must_answer(point)) => Self::Candidate(point),
            Some(point) => Self::Agreed(point),
        }
    }
}
