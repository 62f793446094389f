//! Records that an object was stored. Nothing else refers to the newest backup or segment, so without
//! these their loss would make an older state pass for the latest.
//!
//! They are written after what they name. Not writing one loses nothing, so a failure is only logged.

use tidemark_model::{OpTime, Result};

use crate::format::keys::Key;
use crate::segments::Track;
use crate::{BackupSummary, Group, Repository};

impl Repository {
    /// Records that the set's oplog was saved through `through`, in place of an `earlier` record of the
    /// same stretch.
    pub async fn note_oplog(&self, group: &Group, set: &str, through: OpTime, earlier: Option<OpTime>) {
        let track = Track::new(&self.secrets, group, set);
        if self.note_track(&track, through).await {
            self.tidy(
                earlier.filter(|&earlier| earlier != through).map(|at| track.seen(at)).into_iter().collect(),
            )
            .await;
        }
    }

    pub(crate) async fn note_track(&self, track: &Track, through: OpTime) -> bool {
        is_noted(self.stamp(&track.seen(through)).await)
    }

    pub(crate) async fn note_backup(&self, backup: &BackupSummary) {
        is_noted(self.create(&Key::SeenBackup(backup.id.clone()), backup).await.map(drop));
    }
}

fn is_noted(written: Result<()>) -> bool {
    written.inspect_err(|error| tracing::debug!(%error, "cannot record what is stored")).is_ok()
}
