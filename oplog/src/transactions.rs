//! Ties together the entries of large and prepared transactions.
//!
//! No operation is buffered here, so a transaction of any size costs nothing: the caller deals with
//! each part as it comes, and notes in a `T` what it needs to know when the outcome arrives.

use std::collections::HashMap;

use tidemark_model::{OpTime, Point, Result, raw};

use crate::entry::lacks;
use crate::{Action, Entry};

/// The only kind of grouped write whose entries each stand alone.
const APPLIED_SEPARATELY: i64 = 1;

/// What to do with an entry's operations.
pub enum Step<'t, T> {
    /// They take effect at the entry's own time.
    Apply,
    /// They take effect if their transaction commits.
    Hold(&'t mut T),
    /// They and the `held` ones take effect at `point`.
    Commit {
        held: T,
        point: Point,
        /// False if the transaction began before the first entry that was seen.
        is_whole: bool,
    },
    /// The held operations are discarded.
    Abort(T),
}

struct Open<T> {
    held: T,
    is_whole: bool,
    /// The entry before its first.
    after: OpTime,
    /// Its prepare entry, and the one before that.
    prepared: Option<(Point, OpTime)>,
}

pub struct Transactions<T> {
    /// By session and transaction number.
    open: HashMap<(Vec<u8>, i64), Open<T>>,
    /// Chains that a new attempt under the same number replaced.
    superseded: Vec<T>,
    last: OpTime,
}

impl<T: Default> Transactions<T> {
    pub fn new(after: OpTime) -> Self {
        Self { open: HashMap::new(), superseded: Vec::new(), last: after }
    }

    /// The last entry that was seen.
    pub fn last(&self) -> OpTime {
        self.last
    }

    /// Advances past an entry that cannot be read.
    pub fn pass(&mut self, time: OpTime) {
        self.last = self.last.max(time);
    }

    /// `None` for an entry that is not newer than the last, since stored stretches can overlap.
    #[inline]
    pub fn step(&mut self, entry: &Entry<'_>) -> Result<Option<Step<'_, T>>> {
        if entry.time.point <= self.last.point {
            return Ok(None);
        }
        let before = std::mem::replace(&mut self.last, entry.time);
        match entry.operation.action {
            Action::Group(_) if entry.link.grouping != Some(APPLIED_SEPARATELY) => {
                self.part(entry, before).map(Some)
            }
            Action::Commit => {
                let point = raw::field(entry.operation.object, "commitTimestamp")?;
                let point = point.and_then(|at| at.as_point()).ok_or_else(|| lacks("a commitTimestamp"))?;
                Ok(Some(self.commit(entry, point)))
            }
            Action::Abort => {
                Ok(Some(Step::Abort(self.open.remove(&key(entry)).map(|open| open.held).unwrap_or_default())))
            }
            _ => Ok(Some(Step::Apply)),
        }
    }

    fn part(&mut self, entry: &Entry<'_>, before: OpTime) -> Result<Step<'_, T>> {
        let (mut is_partial, mut is_prepare, mut ends_chain) = (false, false, false);
        for field in raw::elements(entry.operation.object) {
            let field = field?;
            match field.name {
                b"partialTxn" => is_partial = field.is_true(),
                b"prepare" => is_prepare = field.is_true(),
                b"count" => ends_chain = true,
                _ => {}
            }
        }
        let is_first = entry.link.previous == Point::MIN;
        if !is_partial && !is_prepare {
            let continues = !is_first && (ends_chain || self.open.contains_key(&key(entry)));
            return Ok(if continues { self.commit(entry, entry.time.point) } else { Step::Apply });
        }
        if is_first {
            self.superseded.extend(self.open.remove(&key(entry)).map(|open| open.held));
        }
        let open = self.open.entry(key(entry)).or_insert_with(|| Open {
            held: T::default(),
            is_whole: is_first || entry.link.grouping.is_some(),
            after: before,
            prepared: None,
        });
        if is_prepare {
            open.prepared = Some((entry.time.point, before));
        }
        Ok(Step::Hold(&mut open.held))
    }

    fn commit(&mut self, entry: &Entry<'_>, point: Point) -> Step<'_, T> {
        let open = self.open.remove(&key(entry));
        let (held, is_whole) = open.map(|open| (open.held, open.is_whole)).unwrap_or_default();
        Step::Commit { held, point, is_whole }
    }

    /// The oldest undecided prepare entry, and the entry before it.
    pub fn oldest_prepared(&self) -> Option<(Point, OpTime)> {
        self.open.values().filter_map(|open| open.prepared).min()
    }

    /// The entry before the oldest part of any unfinished transaction.
    pub fn before_oldest_open(&self) -> Option<OpTime> {
        self.open.values().map(|open| open.after).min()
    }

    /// What was held for transactions that never ended.
    pub fn into_unfinished(self) -> impl Iterator<Item = T> {
        self.open.into_values().map(|open| open.held).chain(self.superseded)
    }
}

fn key(entry: &Entry<'_>) -> (Vec<u8>, i64) {
    (entry.link.session.to_vec(), entry.link.number)
}
