//! Exit statuses.

use tidemark::ErrorKind;

/// How a command ended, once it has printed its result.
pub enum Outcome {
    Done,
    /// Damage or a difference was found, or a limit was passed.
    Problems,
    Status(u8),
}

impl Outcome {
    pub fn status(&self) -> u8 {
        match *self {
            Self::Done => 0,
            Self::Problems => status_of(ErrorKind::Damaged),
            Self::Status(status) => status,
        }
    }
}

pub fn status_of(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::Usage => 2,
        ErrorKind::Damaged => 3,
        ErrorKind::Refused => 4,
        ErrorKind::Interrupted => 130,
        _ => 1,
    }
}
