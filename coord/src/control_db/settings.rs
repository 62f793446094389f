//! The cluster's shared configuration: its repository, oplog capture, and a copy of the backup list.

use bson::{DateTime, Document, doc, serialize_to_document};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result};

use super::{ControlDb, SETTINGS};

/// The format version of all the control collections.
const FORMAT: i32 = 1;
const REPOSITORY: &str = "repository";
const FOLLOW: &str = "follow";
const BACKUPS: &str = "backups";

/// The repository that a cluster's agents work on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub location: String,
    pub id: String,
    /// What follows the location when it is opened, such as `?sse=AES256`.
    pub options: String,
}

impl Registration {
    /// A mirror has its original's id, so the location must match too.
    pub fn is_of(&self, other: &Self) -> bool {
        self.location == other.location && self.id == other.id
    }
}

impl ControlDb {
    /// The registration, and the options of oplog capture if it is on. Reads once, with no retry.
    pub async fn settings(&self) -> Result<(Option<Registration>, Option<String>)> {
        let (mut registration, mut follow) = (None, None);
        let query = doc! { "filter": { "_id": { "$in": [REPOSITORY, FOLLOW] } } };
        for setting in self.find::<Document>(SETTINGS, query).await? {
            let format = setting.get_i32("format").unwrap_or_default();
            if format != FORMAT {
                return Err(Error::refused(format!(
                    "the control collections have format {format}, and this Tidemark knows format {FORMAT}"
                ))
                .with_hint("upgrade Tidemark"));
            } else if setting.get_str("_id")? == FOLLOW {
                follow = Some(setting.get_str("options")?.to_owned());
            } else {
                registration = Some(bson::deserialize_from_document(setting)?);
            }
        }
        Ok((registration, follow))
    }

    /// Whether an agent has ever run here. Any member can say, also one with no majority.
    pub async fn exists(&self) -> Result<bool> {
        let query = doc! { "filter": { "_id": REPOSITORY }, "readConcern": { "level": "local" } };
        Ok(!self.find::<Document>(SETTINGS, query).await?.is_empty())
    }

    pub async fn registration(&self) -> Result<Option<Registration>> {
        Ok(self.with_retry(|| self.settings()).await?.0)
    }

    /// Registers `repository` if none is registered or with `replace`, and returns the one that is.
    pub async fn register(&self, repository: &Registration, replace: bool) -> Result<Registration> {
        // This also refuses collections of another format.
        let is_vacant = self.registration().await?.is_none();
        let mut fields = doc! { "format": FORMAT };
        fields.extend(serialize_to_document(repository)?);
        if is_vacant || replace {
            let update = if replace {
                doc! { "$set": fields }
            } else {
                doc! { "$setOnInsert": fields }
            };
            self.with_retry(|| self.update(SETTINGS, doc! { "_id": REPOSITORY }, update.clone(), true))
                .await?;
        }
        self.registration().await?.ok_or_else(|| Error::failed("the registration was removed as it was made"))
    }

    /// `None` turns oplog capture off.
    pub async fn set_follow(&self, options: Option<&str>) -> Result<()> {
        let attempt = || async {
            let Some(options) = options else { return self.delete(SETTINGS, FOLLOW).await };
            self.update(SETTINGS, doc! { "_id": FOLLOW }, doc! { "format": FORMAT, "options": options }, true)
                .await
        };
        self.commit(attempt).await.map(drop)
    }

    /// The copy of the backup list. Reads once, with no retry.
    pub async fn backups<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.find_by_id(SETTINGS, BACKUPS).await
    }

    /// `as_of` is from before the repository was read, so a late writer cannot put an older list back.
    pub async fn copy_backups(&self, as_of: DateTime, list: &impl Serialize) -> Result<()> {
        let mut document = serialize_to_document(list)?;
        document.insert("as_of", as_of);
        let older = doc! { "_id": BACKUPS, "as_of": { "$lte": as_of } };
        // With `$set` the oplog gets only the fields that changed.
        self.update(SETTINGS, older, doc! { "$set": document }, true).await.map(drop)
    }
}
