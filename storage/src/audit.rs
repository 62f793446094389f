//! The record of who took data out of the repository or removed it. No command removes these records.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidemark_model::Result;

use crate::Repository;
use crate::format::keys::{self, Key};
use crate::id::random_name;
use crate::repository::each;

/// A store that hangs must not keep a command from ending after SIGTERM.
const WRITE_LIMIT: std::time::Duration = std::time::Duration::from_secs(5);

/// One restore, export, deletion or the like.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// The command's name.
    pub command: String,
    /// The account and the machine that it ran on, as `USER@HOST`. They are not authenticated.
    pub who: String,
    /// What it was asked to work on, in words.
    pub what: String,
    /// When it began, by that machine's clock.
    pub began: Timestamp,
    /// When it ended; `None` while it runs, or if it was killed.
    pub ended: Option<Timestamp>,
    /// How it ended, in words.
    pub outcome: Option<String>,
}

impl Repository {
    /// Runs `work`, and writes a record before and after. With read-only credentials the work still runs.
    pub async fn audited<T>(
        &self,
        command: &str,
        what: String,
        work: impl Future<Output = Result<T>>,
        outcome: impl FnOnce(&T) -> String,
    ) -> Result<T> {
        let name = random_name();
        let mut record = AuditRecord {
            command: command.into(),
            who: who(),
            what,
            began: Timestamp::now(),
            ended: None,
            outcome: None,
        };
        let is_recorded = self.write_audit(&name, &record).await;
        let result = work.await;
        if is_recorded {
            record.ended = Some(Timestamp::now());
            // An error's text can quote documents.
            record.outcome = Some(
                result.as_ref().map_or_else(|error| format!("{:?}", error.kind()).to_lowercase(), outcome),
            );
            self.write_audit(&name, &record).await;
        }
        result
    }

    async fn write_audit(&self, name: &str, record: &AuditRecord) -> bool {
        let key = Key::Audit { name: name.into(), has_ended: record.ended.is_some() };
        let written = tokio::time::timeout(WRITE_LIMIT, self.create(&key, record)).await;
        let is_written = matches!(written, Ok(Ok(_)));
        if !is_written {
            tracing::debug!(?written, "cannot write the audit record");
        }
        is_written
    }

    /// Oldest first.
    pub async fn audit_records(&self) -> Result<Vec<AuditRecord>> {
        // A record's end is listed after its beginning, and takes its place.
        let newest = self.list(keys::AUDIT).await?.into_iter().filter_map(|object| match &object.key {
            Key::Audit { name, .. } => Some((name.clone(), object.key)),
            _ => None,
        });
        let keys = newest.collect::<BTreeMap<_, _>>().into_values().collect();
        let records = each(keys, |key: Key| async move { self.read::<AuditRecord>(&key).await }).await?;
        let mut records: Vec<_> = records.into_iter().flatten().collect();
        records.sort_by_key(|record| record.began);
        Ok(records)
    }
}

fn who() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    format!("{}@{}", user.as_deref().unwrap_or("unknown"), host_name())
}

/// This machine's name, as far as the system gives it.
pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").map_or("unknown".into(), |name| name.trim().into())
}
