//! Durations as users write them.

use std::time::Duration;

use crate::{Error, Result};

/// Reads `15m`, `26h` or `1h 30min`. The unit `M` is refused: some mean minutes by it, and some months.
pub fn parse_duration(text: &str) -> Result<Duration> {
    if text.split(|character: char| !character.is_alphabetic()).any(|unit| unit == "M") {
        return Err(Error::usage(format!("the unit M in {text:?} is ambiguous"))
            .with_hint("write min for minutes, or months"));
    }
    humantime::parse_duration(text.trim()).map_err(|_| {
        Error::usage(format!("{text:?} is not a duration"))
            .with_hint("write a duration with its unit, such as 500ms, 10s, 5m, 26h or 7d")
    })
}
