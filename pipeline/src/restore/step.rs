//! What a restore does for one collection or view.

use std::sync::Arc;

use bson::RawDocumentBuf;
use tidemark_cluster::Rights;
use tidemark_cluster::target::Target;
use tidemark_history::masking::{CollectionRules, Counts};
use tidemark_model::{Batch, CollectionSpec, Definition, Expiry, Index, Namespace, Result, Sharding};

use super::journal::JournalEntry;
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
    /// An earlier run made it. If it could not be checked, that run's documents are sent again.
    Resume {
        entry: JournalEntry,
        is_checked: bool,
    },
}

/// The limits of a capped collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cap {
    pub bytes: u64,
    pub documents: Option<u64>,
}

pub(super) struct Step {
    /// The position among the state's collections.
    pub index: usize,
    pub source: Namespace,
    /// The collection, under its name on the target.
    pub spec: CollectionSpec,
    /// What is made before or right after the load.
    pub definition: Definition,
    /// Only if the target is sharded too.
    pub sharding: Option<Sharding>,
    /// Only if the target can make them.
    pub search_indexes: Vec<RawDocumentBuf>,
    pub documents: u64,
    pub bytes: u64,
    /// Whether the plan has read its documents, and so counted them.
    pub was_read: bool,
    pub rules: Option<Arc<CollectionRules>>,
    /// Set once `was_read` is true.
    pub counts: Counts,
    /// What the target had under the name when the plan was made.
    pub found: Option<CollectionSpec>,
    pub start: Start,
    pub bypass_validation: bool,
    /// Whether the user may run `collMod` on it.
    pub may_modify: bool,
    /// Whether two of its documents can validly have the same `_id`.
    pub may_repeat_ids: bool,
    /// Whether a duplicate is expected and left out, rather than a problem.
    pub merges: bool,
    pub is_undelete: bool,
    /// Whether each `_id` is looked for first, since it could be on another shard.
    pub looks_first: bool,
    /// Turned on once all else is done, unless it is due by then.
    pub expiry: Vec<Expiry>,
    pub target_expiry: Vec<Expiry>,
    /// The cap during the load.
    pub cap: Option<Cap>,
    /// The cap afterwards, if that is lower.
    pub final_cap: Option<Cap>,
}

impl Step {
    pub fn namespace(&self) -> &Namespace {
        &self.spec.namespace
    }

    /// How far an earlier run got.
    pub fn resumed(&self) -> Option<&JournalEntry> {
        match &self.start {
            Start::Resume { entry, .. } => Some(entry),
            _ => None,
        }
    }

    /// Whether the restore creates its options, sharding and indexes.
    pub fn is_defined_here(&self) -> bool {
        !matches!(self.start, Start::InUse)
    }

    pub fn is_created(&self) -> bool {
        matches!(self.start, Start::Absent | Start::Replace(_))
    }

    /// Whether it has nothing that a server could refuse.
    pub fn is_bare(&self) -> bool {
        self.definition.is_plain() && self.definition.indexes.is_empty() && self.definition.expiry.is_none()
    }

    /// False for the state of Queryable Encryption, which no query or transform may touch.
    pub fn holds_user_documents(&self) -> bool {
        self.source.encrypted_owner().is_none()
    }

    pub fn observe(&self, batch: &Batch) -> Result<()> {
        self.expiry.iter().chain(&self.target_expiry).try_for_each(|expiry| expiry.observe(batch))
    }

    /// Whether `index` supports the shard key. Unless it exists first, `shardCollection` makes an index of
    /// its own, under another name.
    pub fn is_shard_index(&self, index: &Index) -> bool {
        self.sharding.as_ref().is_some_and(|sharding| index.supports(&sharding.key))
    }

    fn is_built_first(&self, index: &Index) -> bool {
        let is_cheaper_first = self.documents <= INDEXES_FIRST_DOCUMENTS_MAX && !index.refuses_duplicates();
        // A merge that is run again finds the collection in use, and would never add the index.
        self.merges || self.is_shard_index(index) || is_cheaper_first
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

    pub fn require_rights(&self, target: &Target, rights: &Rights) -> Result<()> {
        let is_view = self.spec.is_view();
        let is_defined_here = self.is_defined_here();
        if !is_view {
            target.require_on_documents(rights, "insert", self.namespace())?;
        }
        let needs = [
            ("createCollection", is_view && self.is_created()),
            ("dropCollection", matches!(self.start, Start::Replace(_))),
            ("convertToCapped", self.is_created() && self.spec.is_capped()),
            ("createIndex", is_defined_here && !self.definition.indexes.is_empty()),
        ];
        needs
            .iter()
            .filter(|(_, is_needed)| *is_needed)
            .try_for_each(|(action, _)| rights.require(action, self.namespace()))
    }
}
