//! Divides a state among processes, so that each document goes to one and each reads its own frames.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;

use futures::stream::{BoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use tidemark_model::{Batch, Budget, Error, Result};
use tidemark_oplog::FoldOutput;
use tidemark_storage::FrameRef;

use super::sets::{Place, Sets};
use super::stream;

const PARTS_MAX: u32 = 1000;

/// One of the processes that share a restore. It is written as `K/N`, from `1/N` to `N/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Part {
    number: u32,
    count: u32,
}

impl Part {
    /// Part `number` of `count`. There are at most 1,000.
    pub fn new(number: u32, count: u32) -> Result<Self> {
        if !(1..=count).contains(&number) || count > PARTS_MAX {
            return Err(Error::usage(format!("there is no part {number}/{count}"))
                .with_hint(format!("parts count from 1/N to N/N, and N is at most {PARTS_MAX}")));
        }
        Ok(Self { number, count })
    }

    /// Which part it is, from 1.
    pub fn number(self) -> u32 {
        self.number
    }

    /// How many parts there are.
    pub fn count(self) -> u32 {
        self.count
    }

    /// Whether this part gets the piece with this number, when pieces are assigned round-robin.
    pub(super) fn gets(self, piece: u64) -> bool {
        piece % u64::from(self.count) + 1 == u64::from(self.number)
    }

    /// This part's run of `frames`. `turn` rotates which part gets the first frame, so that collections of
    /// one frame are spread over the parts.
    fn frames(self, frames: &[FrameRef], turn: u64) -> Vec<FrameRef> {
        let total = u128::from(frames.iter().map(|frame| frame.bytes).sum::<u64>().max(1));
        let mut offset = 0;
        let is_own = |frame: &&FrameRef| {
            let run = offset * u128::from(self.count) / total;
            offset += u128::from(frame.bytes);
            self.gets(run as u64 + turn)
        };
        frames.iter().filter(is_own).cloned().collect()
    }

    /// This part's documents of one replica set's copy.
    pub(super) fn read(
        self,
        sets: &Sets,
        place: Place,
        wanted: Option<FoldOutput>,
        turn: u64,
        budget: Budget,
    ) -> BoxStream<'static, Result<Batch>> {
        let own = self.frames(sets.frames(place), turn);
        match wanted {
            None => stream::filled(sets.repository.read_frames(own, budget)),
            // A duplicate `_id` can be in any frame, so one part reads them all.
            Some(FoldOutput::Distinct(_)) if self.gets(turn) => sets.read(place, wanted, budget),
            Some(FoldOutput::Distinct(_)) => futures::stream::empty().boxed(),
            Some(_) => {
                let copy = sets.repository.read_frames(own, budget.part(1, 4));
                let wanted = FoldOutput::Part { index: self.number - 1, count: self.count };
                stream::folded(copy, Arc::clone(&sets.folded[place.set]), place.position, wanted, &budget)
            }
        }
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.count)
    }
}

impl FromStr for Part {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers =
            text.split_once('/').and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()));
        let (number, count) = numbers.ok_or_else(|| {
            Error::usage(format!("{text:?} is no part")).with_hint("write K/N, such as 2/3")
        })?;
        Self::new(number, count)
    }
}

impl From<Part> for String {
    fn from(part: Part) -> Self {
        part.to_string()
    }
}

impl TryFrom<String> for Part {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
