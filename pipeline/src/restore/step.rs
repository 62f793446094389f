//! What a restore does for one collection or view.

use bson::RawDocumentBuf;
use serde_json::json;
use tidemark_cluster::target::{Definition, Index};
use tidemark_cluster::{Rights, Version};
use tidemark_model::{CollectionSpec, Error, Namespace, Result, Sharding};

use super::journal::{Entry, Position, Stage};
use super::tuning::{BUILDS_AT_ONCE, INDEXES_FIRST_DOCUMENTS_MAX, SEPARATE_BUILDS_DOCUMENTS_MIN};

/// What the target has under the name, and so where the work begins.
#[derive(Clone, Debug)]
pub(super) enum Start {
    Absent,
    /// It is dropped first. Holds the estimate of its documents.
    Replace(Option<u64>),
    /// It has the right options and no documents. It may have been sharded in advance.
    Empty,
    /// It is in use, and gets nothing but the documents that it lacks.
    InUse,
    /// An earlier run made it.
    Resume(Entry),
}

pub(super) struct Step {
    /// The position among the state's collections.
    pub index: usize,
    pub source: Namespace,
    /// Under the target's name.
    pub spec: CollectionSpec,
    pub definition: Definition,
    /// Only if the target is sharded too.
    pub sharding: Option<Sharding>,
    pub documents: u64,
    pub bytes: u64,
    pub start: Start,
    pub bypass_validation: bool,
    /// Whether two of its documents can have one `_id`.
    pub may_repeat_ids: bool,
    /// Whether a duplicate is expected and left out, rather than a failure.
    pub merges: bool,
}

impl Step {
    pub fn namespace(&self) -> &Namespace {
        &self.spec.namespace
    }

    /// How far an earlier run got.
    pub fn resumed(&self) -> Option<(Stage, Position)> {
        match &self.start {
            Start::Resume(entry) => Some((entry.stage, entry.position)),
            _ => None,
        }
    }

    /// Whether its options, sharding and indexes are the restore's to make.
    pub fn is_defined_here(&self) -> bool {
        !matches!(self.start, Start::InUse)
    }

    fn is_built_first(&self, index: &Index) -> bool {
        let is_cheaper_first = self.documents <= INDEXES_FIRST_DOCUMENTS_MAX && !index.refuses_duplicates();
        // Otherwise `shardCollection` would make an index of its own, under another name.
        let is_shard_index = self.sharding.as_ref().is_some_and(|sharding| index.supports(&sharding.key));
        // A merge that is run again finds the collection in use, and would never add the index.
        self.merges || is_shard_index || (is_cheaper_first && index.expiry().is_none())
    }

    /// The indexes to create while the collection is empty.
    pub fn first_indexes(&self) -> Vec<&Index> {
        self.definition.indexes.iter().filter(|index| self.is_built_first(index)).collect()
    }

    /// The other indexes, in groups that are built side by side.
    pub fn later_indexes(&self) -> Vec<Vec<&Index>> {
        // An earlier run may have had other estimates, and a build of what exists costs nothing.
        let is_due = |index: &&Index| self.resumed().is_some() || !self.is_built_first(index);
        let later: Vec<&Index> = self.definition.indexes.iter().filter(is_due).collect();
        let builds = if self.documents >= SEPARATE_BUILDS_DOCUMENTS_MIN { BUILDS_AT_ONCE } else { 1 };
        later.chunks(later.len().div_ceil(builds).max(1)).map(<[_]>::to_vec).collect()
    }

    pub fn has_expiry(&self) -> bool {
        self.definition.expiry.is_some()
            || self.definition.indexes.iter().any(|index| index.expiry().is_some())
    }

    /// Takes every expiry out of the definition, and returns the mongosh commands that put it back.
    pub fn remove_expiry(&mut self, server: Version) -> Result<Vec<String>> {
        let name = self.spec.namespace.logical();
        let collection = name.collection();
        let mut commands = Vec::new();
        if let Some(seconds) = self.definition.expiry.take() {
            commands.push(json!({ "collMod": collection, "expireAfterSeconds": seconds }));
        }
        for index in &mut self.definition.indexes {
            let Some(seconds) = index.expiry() else { continue };
            if server >= Version::new(5, 1, 0) {
                commands.push(json!({ "collMod": collection, "index": { "name": index.name, "expireAfterSeconds": seconds } }));
            } else {
                commands.push(json!({ "dropIndexes": collection, "index": index.name }));
                commands.push(json!({ "createIndexes": collection, "indexes": [to_json(&index.spec)?] }));
            }
            *index = index.without_expiry()?;
        }
        let database = json!(name.database());
        let to_shell = |command: &serde_json::Value| match command.get("createIndexes") {
            Some(_) => format!("db.getSiblingDB({database}).runCommand(EJSON.deserialize({command}))"),
            None => format!("db.getSiblingDB({database}).runCommand({command})"),
        };
        Ok(commands.iter().map(to_shell).collect())
    }

    pub fn require_rights(&self, rights: &Rights) -> Result<()> {
        let (is_view, is_defined_here) = (self.spec.is_view(), self.is_defined_here());
        let is_created = matches!(self.start, Start::Absent | Start::Replace(_));
        let needs = [
            ("insert", !is_view),
            ("createCollection", is_view && is_created),
            ("dropCollection", matches!(self.start, Start::Replace(_))),
            ("convertToCapped", is_created && self.spec.is_capped()),
            ("createIndex", is_defined_here && !self.definition.indexes.is_empty()),
            ("collMod", is_defined_here && self.definition.expiry.is_some()),
            ("bypassDocumentValidation", self.bypass_validation),
        ];
        needs
            .iter()
            .filter(|(_, is_needed)| *is_needed)
            .try_for_each(|(action, _)| rights.require(action, self.namespace()))
    }
}

fn to_json(document: &RawDocumentBuf) -> Result<serde_json::Value> {
    let document = bson::Document::try_from(&**document).map_err(Error::from)?;
    Ok(bson::Bson::Document(document).into_relaxed_extjson())
}
