//! Mirrors, and healing from them.

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_history::state::RepeatedIds;
use tidemark_storage::open_store;

use crate::{Context, CopyReport, Error, ErrorKind, OpenOptions, RepairReport, Repository, Result};

/// Where [`Repository::copy`] keeps its mirror.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct CopyOptions {
    /// A location, as for [`Repository::open`].
    pub to: String,
    /// Fail if the mirror does not exist.
    pub no_create: bool,
}

/// What [`Repository::repair`] heals from.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct RepairOptions {
    /// A mirror's location. Without one, only small records that others imply are made again.
    pub from: Option<String>,
}

impl Repository {
    /// Brings a mirror up to date: first what it lacks, then the deletions. It has the same passwords.
    ///
    /// Damage is never copied. It fails with [`ErrorKind::Damaged`] after all undamaged objects are copied.
    pub async fn copy(&self, options: &CopyOptions, context: &Context) -> Result<CopyReport> {
        if options.to.is_empty() {
            return Err(
                Error::usage("the mirror has no location").with_hint("give --to-repo a folder or a URL")
            );
        }
        context
            .interruptible(async {
                self.storage.copy(open_store(&options.to).await?, !options.no_create, context).await
            })
            .await
    }

    /// Verifies everything, heals what it can, and verifies that again.
    pub async fn repair(&self, options: &RepairOptions, context: &Context) -> Result<RepairReport> {
        let repair = async {
            let mirror = match &options.from {
                Some(location) => Some(open_store(location).await?),
                None => None,
            };
            let repeats = RepeatedIds { repository: &self.storage, context };
            self.storage.repair_with(mirror, Some(&repeats), context).await
        };
        context.interruptible(repair).await
    }

    /// As [`open`](Self::open), but a damaged marker or key file is read from `mirror` instead.
    pub async fn open_for_repair(location: &str, mirror: &str, options: &OpenOptions) -> Result<Self> {
        match Self::open(location, options).await {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                let (store, mirror) = (open_store(location).await?, open_store(mirror).await?);
                // A repair only reads the mirror.
                let mut options = options.clone();
                options.undelete_keys = false;
                Ok(Self {
                    store_options: String::new(),
                    storage: tidemark_storage::Repository::on_damaged_store(store, mirror, &options).await?,
                })
            }
            opened => opened,
        }
    }
}
