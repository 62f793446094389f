//! Leaves documents out and hides values, on the way from a state to a copy of it.
//!
//! [`Masking`] is what a user writes. [`Rules`] is that, parsed, and gives each collection its
//! [`CollectionRules`], which filter first and mask second.

mod collection;
mod indexes;
mod parse;
mod pseudonym;
mod rewrite;
mod rules;

pub use collection::{AlteredCollection, CollectionRules, Counts};
pub use rules::{Masking, Rules, new_salt};
