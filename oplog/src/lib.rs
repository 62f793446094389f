//! Oplog entries, and the fold that applies them to a copy. Nothing here knows a server or a store.
//!
//! A [`Capture`] picks the entries worth storing. A [`Window`] reads stored entries once, evolves the
//! catalog and sorts the writes by collection and `_id`. What it yields, [`Folded`], makes a [`Fold`]
//! for each touched collection, through which the documents of the copy then stream. Or it
//! makes a [`Lookup`], which folds only the documents of some [`Keys`].

mod capture;
mod catalog;
mod command;
mod committed;
mod entry;
mod filter;
mod fold;
mod join;
mod keys;
mod transactions;
mod update;
mod window;
mod writes;

pub use capture::{Capture, Rename, is_saved, no_op};
pub use command::Command;
pub use committed::{Committed, CommittedOperation, Evolved, evolve};
pub use entry::{Action, Entry, Operation};
pub use fold::{Fold, FoldOutput, MergedDocuments, retain};
pub use join::Lookup;
pub use keys::Keys;
pub use tidemark_model::push_key;
pub use transactions::{Step, Transactions};
pub use update::{apply_update, updated_paths};
pub use window::{Bounds, Folded, FoldedCollection, Window};
pub use writes::Tally;
