//! Names that are unique without coordination.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result};

/// Names one backup, such as `20260131-120000-0a1b2c3d4e`. Ids sort by the time they were made.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BackupId(String);

impl BackupId {
    /// A new id: the time in UTC, its microseconds in hex, and five random digits.
    #[doc(hidden)]
    pub fn generate() -> Self {
        let now = jiff::Timestamp::now();
        let (second, micros) = (now.strftime("%Y%m%d-%H%M%S"), now.subsec_microsecond());
        Self(format!("{second}-{micros:05x}{:05x}", rand::random::<u32>() >> 12))
    }

    /// The id as it is written.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for BackupId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let id = text.trim().to_ascii_lowercase();
        let lengths = id.split('-').map(str::len);
        if lengths.eq([8, 6, 10]) && id.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit()) {
            return Ok(Self(id));
        }
        Err(Error::usage(format!("{text:?} is not a backup's id"))
            .with_hint("an id looks like 20260131-120000-0a1b2c3d4e; `tidemark list` shows them"))
    }
}

impl From<BackupId> for String {
    fn from(id: BackupId) -> Self {
        id.0
    }
}

impl TryFrom<String> for BackupId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// 128 random bits in hex.
pub(crate) fn random_name() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
