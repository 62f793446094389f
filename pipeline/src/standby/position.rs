//! A standby's position. It is stored on the target, so that it stays consistent with the data there.

use serde::{Deserialize, Serialize};
use tidemark_cluster::target::Control;
use tidemark_model::{CollectionSpec, Error, Namespace, Point, Result};
use tidemark_storage::BackupId;
use xxhash_rust::xxh3::xxh3_128;

use super::StandbyOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    Loading,
    Following,
    /// Expiry may be on, so no more oplog can be applied.
    Promoting,
    Promoted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Position {
    pub stage: Stage,
    /// A fingerprint of the options that decide which documents the target has.
    pub options: String,
    /// The salt of the standby's pseudonyms.
    pub salt: String,
    /// The id of the deployment that it follows.
    pub deployment: String,
    /// The backup that it was, or is being, loaded from.
    pub backup: BackupId,
    pub point: Point,
    /// Set while a round is writing: each document is then as at `point` or as at this.
    pub next: Option<Point>,
    /// The source's collections that this round has begun to reload. Any of them can be half loaded.
    pub reloading: Vec<Namespace>,
    /// For each replica set of the source, the entry after which reading goes on.
    pub needed_after: Vec<(String, Point)>,
    /// For each replica set of the target, the entry up to which all writes were the standby's own.
    pub checked: Vec<(String, Point)>,
    /// The name of the attachment that lists the source's collections at `point`. It is
    /// separate since it can be large.
    pub catalog: String,
    /// Why the standby has stopped permanently.
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Catalog {
    collections: Vec<CollectionSpec>,
}

impl Position {
    pub async fn read(control: &Control) -> Result<Option<Self>> {
        let Some(record) = control.record().await? else { return Ok(None) };
        bson::deserialize_from_slice(record.as_bytes()).map(Some).map_err(|error| {
            Error::refused(format!("the record in {} cannot be read: {error}", control.namespace()))
                .with_hint("use the version of Tidemark that wrote it")
        })
    }

    pub async fn save(&self, control: &Control) -> Result<()> {
        control.save(bson::serialize_to_raw_document_buf(self)?).await
    }

    pub async fn save_with_catalog(
        &mut self,
        control: &Control,
        collections: Vec<CollectionSpec>,
    ) -> Result<()> {
        let bytes = bson::serialize_to_vec(&Catalog { collections })?;
        let old = std::mem::replace(&mut self.catalog, name_of(&bytes));
        control.save_attachment(&self.catalog, &bytes).await?;
        self.save(control).await?;
        if old.is_empty() || old == self.catalog { Ok(()) } else { control.remove_attachment(&old).await }
    }

    pub async fn catalog(&self, control: &Control) -> Result<Vec<CollectionSpec>> {
        let bytes = control.attachment(&self.catalog).await?;
        if name_of(&bytes) != self.catalog {
            return Err(Error::refused(format!("{} has been changed", control.namespace()))
                .with_hint(start_over(control)));
        }
        Ok(bson::deserialize_from_slice::<Catalog>(&bytes)?.collections)
    }

    /// Refuses a target that this command must leave alone.
    pub fn check_usable(&self, options: &StandbyOptions, control: &Control) -> Result<()> {
        let (words, hint) = match (self.stage, &self.failure) {
            (Stage::Promoted, _) => (
                format!("this standby was promoted at {}", self.point),
                "it is an ordinary deployment now; a new standby needs an empty target".into(),
            ),
            (Stage::Promoting, _) if !options.promote => {
                ("this standby is being promoted".into(), "finish that with --promote".into())
            }
            (_, Some(failure)) => {
                (format!("this standby has failed for good: {failure}"), start_over(control))
            }
            _ if self.options != fingerprint(options)? => (
                "this standby was started with other collections, names or masks".into(),
                "repeat its --include, --exclude, --rename, --where, --mask and --mask-key-file".into(),
            ),
            _ => return Ok(()),
        };
        Err(Error::refused(words).with_hint(hint))
    }
}

pub(super) fn fingerprint(options: &StandbyOptions) -> Result<String> {
    let all = (&options.selection, &options.renames, options.masking.fingerprint()?);
    Ok(format!("{:032x}", xxh3_128(&serde_json::to_vec(&all).map_err(Error::failed)?)))
}

pub(super) fn start_over(control: &Control) -> String {
    format!("to start over, drop the standby's collections and {} on the target", control.namespace())
}

fn name_of(catalog: &[u8]) -> String {
    format!("catalog {:032x}", xxh3_128(catalog))
}
