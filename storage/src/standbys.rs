//! What each standby says of itself. Like an unfinished restore's record, it keeps a backup and the
//! oplog after that from being pruned.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidemark_model::{Point, Result};

use crate::{BackupId, Repository};

/// A standby, as it last reported itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandbyRecord {
    /// The replica set's name, or else the first host, of the deployment that it keeps up to date.
    pub target: String,
    /// The id of the deployment that it follows.
    pub deployment: String,
    /// The backup whose oplog leads to its point.
    pub backup: BackupId,
    /// The state that the target has, or is being loaded with.
    pub point: Point,
    pub is_loaded: bool,
    pub delay_seconds: u64,
    pub seen: Timestamp,
    /// Why it stopped, if that was a failure.
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// A copy of the record's backup id, in the field that a prune reads from every restore record.
    backup: Option<BackupId>,
    standby: Option<StandbyRecord>,
}

impl Repository {
    /// `target_id` is the target deployment's id, so a standby that starts over replaces the old record.
    pub async fn save_standby(&self, target_id: &str, record: &StandbyRecord) -> Result<()> {
        let stored = Stored { backup: Some(record.backup.clone()), standby: Some(record.clone()) };
        self.save_restore_record(&name_of(target_id), &stored).await
    }

    /// Reading also notes the record's version, so that the next save can delete it.
    pub async fn standby(&self, target_id: &str) -> Result<Option<StandbyRecord>> {
        Ok(self.restore_record::<Stored>(&name_of(target_id)).await?.and_then(|stored| stored.standby))
    }

    pub async fn remove_standby(&self, target_id: &str) -> Result<()> {
        self.remove_restore_record(&name_of(target_id)).await
    }

    /// Sorted by target.
    pub async fn standbys(&self) -> Result<Vec<StandbyRecord>> {
        let stored = self.restore_records::<Stored>().await?;
        let mut standbys: Vec<_> = stored.into_iter().filter_map(|stored| stored.standby).collect();
        standbys.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(standbys)
    }
}

fn name_of(target_id: &str) -> String {
    format!("standby {target_id}")
}
