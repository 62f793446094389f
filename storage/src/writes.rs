//! Records of when a restore or a rewind was writing to a deployment that the repository follows.
//!
//! The oplog saves those writes like any others, and a point among them is a state that nobody wanted.

use serde::{Deserialize, Serialize};
use tidemark_model::{Namespace, Point, Result};

use crate::Repository;
use crate::format::keys::Key;
use crate::id::random_name;

/// It is stored once before the first write, and once more after the last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteStretch {
    pub(crate) name: String,
    /// The deployment's id.
    pub deployment: String,
    /// `restore` or `rewind`.
    pub command: String,
    /// The point that the command was bringing back.
    pub goal: Option<Point>,
    /// The collections written, with a time series under its own name, not its buckets'.
    pub collections: Vec<Namespace>,
    /// The last point before the writes.
    pub before: Point,
    /// The first point that holds them all. `None` while the command runs, or if it was stopped.
    pub after: Option<Point>,
}

impl WriteStretch {
    pub fn new(
        deployment: &str,
        command: &str,
        goal: Option<Point>,
        collections: Vec<Namespace>,
        before: Point,
    ) -> Self {
        Self {
            name: random_name(),
            deployment: deployment.into(),
            command: command.into(),
            goal,
            collections,
            before,
            after: None,
        }
    }
}

impl Repository {
    pub async fn record_writes(&self, stretch: &WriteStretch) -> Result<()> {
        let key = Key::Writes { name: stretch.name.clone(), has_ended: stretch.after.is_some() };
        self.create(&key, stretch).await.map(drop)
    }
}
