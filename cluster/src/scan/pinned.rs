//! Makes sure that record ids are used only on the server process that gave them.
//!
//! Recovery after a crash or a rollback renumbers the newest records, and each member has its own numbers. A
//! host name can move between members, even while older connections stay open, so the process's identity is
//! checked on the same connection that reads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bson::rawdoc;
use mongodb::event::EventHandler;
use mongodb::event::cmap::CmapEvent;
use mongodb::options::ServerMonitoringMode;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result, raw};

use crate::Connection;

/// One run of a server process, between two rollbacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    id: String,
    /// `None` on a standalone server.
    rollback_id: Option<i64>,
}

impl Process {
    pub async fn of(connection: &Connection) -> Result<Self> {
        // `replSetGetRBID` gives the same number, but only to other members.
        let hello = connection.command("admin", rawdoc! { "hello": 1, "$oplogQueryData": 1 }).await?;
        Ok(Self {
            id: hello.get_document("topologyVersion")?.get_object_id("processId")?.to_hex(),
            rollback_id: raw::path(hello.as_bytes(), "$oplogQueryData.rbid")?.and_then(|id| id.as_integer()),
        })
    }
}

/// A pool of one connection, which notices when that connection is replaced.
pub(crate) struct Pinned {
    pub connection: Connection,
    connections_made: Arc<AtomicU64>,
}

impl Pinned {
    pub fn new(member: &Connection) -> Result<Self> {
        let connections_made = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&connections_made);
        let connection = member.with_own_pool(|options| {
            options.max_pool_size = Some(1);
            options.min_pool_size = None;
            options.max_idle_time = None;
            options.server_monitoring_mode = Some(ServerMonitoringMode::Poll);
            options.cmap_event_handler = Some(EventHandler::callback(move |event| {
                if matches!(event, CmapEvent::ConnectionCreated(_)) {
                    counter.fetch_add(1, Ordering::SeqCst);
                }
            }));
        })?;
        Ok(Self { connection, connections_made })
    }

    /// Runs `work`, and fails unless it used the same connection as the command before it.
    pub async fn without_reconnecting<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let before = self.connections_made.load(Ordering::SeqCst);
        let outcome = work.await;
        if self.connections_made.load(Ordering::SeqCst) != before {
            return Err(Error::unavailable(format!(
                "the connection to {} was lost",
                self.connection.label()
            )));
        }
        outcome
    }

    /// Runs `work` on `process`. `None` means that another process answers now.
    pub async fn on<T>(&self, process: &Process, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        if Process::of(&self.connection).await? != *process {
            return Ok(None);
        }
        // A rollback can leave the connection open. It ends every cursor, so later batches need no check.
        let checked = async {
            let done = work.await?;
            Ok((Process::of(&self.connection).await? == *process).then_some(done))
        };
        self.without_reconnecting(checked).await
    }
}
