//! Running as a service: agents, their queue, and the view of both.

mod coverage;
mod doctor;
mod one_shot_lock;
mod queue;
mod schedules;
mod service;
mod sets;
mod status;
mod waiting;
mod work;
mod worker;

pub use coverage::{Coverage, StandbyInfo};
pub use doctor::{Checkup, Diagnosis, Grade};
pub(crate) use one_shot_lock::exclusively;
pub use queue::{JobInfo, Queue};
pub use schedules::{ScheduleInfo, ScheduledWork, Schedules};
pub use service::{Agent, AgentOptions};
pub use status::{AgentInfo, LockInfo, Status, StatusOptions};
use tidemark_coord::ControlDb;
pub use tidemark_coord::JobState;
use tidemark_model::Layout;
pub use work::Work;

use crate::Deployment;

impl Deployment {
    fn control_db(&self) -> ControlDb {
        ControlDb::new(self.connection.clone(), self.control_database.as_deref().unwrap_or("admin"))
    }

    /// The lock whose holder leads a backup or a restore.
    fn leading_lock(&self) -> String {
        match self.connection.layout() {
            Layout::Sharded => tidemark_model::CONFIG_SET.into(),
            _ => self.source.whole().name,
        }
    }
}
