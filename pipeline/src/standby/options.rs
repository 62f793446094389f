//! What a standby is asked for, and what it reports.

use std::time::Duration;

use derive_setters::Setters;
use serde::Serialize;
use tidemark_history::masking::{AlteredCollection, Counts, Masking};
use tidemark_model::{Error, Moment, Namespace, Point, Renames, Result, Selection};

use crate::restore::RestoreOptions;

/// The default keeps everything at the latest point until it is cancelled.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct StandbyOptions {
    /// The name of the deployment, where the repository holds several.
    pub deployment: Option<String>,
    /// The collections to keep, by their names in the backup. It must be the same in every run.
    pub selection: Selection,
    /// The names that they get on the target. It must be the same in every run.
    pub renames: Renames,
    /// Queries for some collections, and the values to hide. It must be the same in every run.
    pub masking: Masking,
    /// Catch up with what is saved now, and return.
    pub once: bool,
    /// Go no further than this moment, and return there.
    pub to: Option<Moment>,
    /// Stay this far behind the present.
    pub delay: Option<Duration>,
    /// Catch up as `once` does, turn expiry on, and end the standby for good.
    pub promote: bool,
    /// With `promote`: also restore the users and roles of the selected databases.
    pub users: bool,
    /// Writes under way at once, from 1 to 64. The default follows the number of cores.
    pub writers: Option<usize>,
}

impl StandbyOptions {
    /// Fails if options contradict each other or cannot be read.
    pub fn validate(&self) -> Result<()> {
        if self.delay.is_some() && (self.promote || self.to.is_some()) {
            return Err(Error::usage("--delay does not go with --to or --promote").with_hint(
                "leave out --delay; to stop a delayed standby before a mistake, give --to POINT",
            ));
        }
        if self.users && !self.promote {
            return Err(
                Error::usage("a standby gets its users when it is promoted").with_hint("add --promote")
            );
        }
        self.for_restore().validate()
    }

    /// Whether it must not wait for oplog that is still to be saved.
    pub(super) fn is_once(&self) -> bool {
        self.once || self.promote
    }

    /// The options of the standby's loads. Expiry stays off, since it would delete documents
    /// that later oplog updates.
    pub(super) fn for_restore(&self) -> RestoreOptions {
        RestoreOptions {
            selection: self.selection.clone(),
            renames: self.renames.clone(),
            masking: self.masking.clone(),
            no_expiry: true,
            writers: self.writers,
            ..RestoreOptions::default()
        }
    }
}

/// What one run of a standby did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct StandbyReport {
    /// The name of the deployment that it follows.
    pub deployment: String,
    /// The target's replica set name, or else its first host.
    pub target: String,
    /// The state that the target has.
    pub point: Point,
    /// Whether the standby has ended for good.
    pub promoted: bool,
    /// The documents that were loaded with whole collections.
    pub loaded: u64,
    /// The documents that the oplog added.
    pub inserted: u64,
    /// The documents that it changed.
    pub updated: u64,
    /// The documents that it removed.
    pub deleted: u64,
    /// The collections that were loaded again, since the oplog alone could not carry them on.
    pub reloaded: Vec<Namespace>,
    /// The collections that a query or a mask applied to. A document counts in each round that writes it.
    pub altered: Vec<AlteredCollection>,
    /// What the source had and the target does not get, or gets in another form.
    pub omissions: Vec<String>,
    /// What is wrong with the state that it ended at.
    pub problems: Vec<String>,
}

impl StandbyReport {
    /// Whether the target has a whole state, and not one that a restore or a rewind had half written.
    pub fn is_complete(&self) -> bool {
        self.problems.is_empty()
    }

    pub(super) fn count(&mut self, source: &Namespace, counts: Counts) {
        match self.altered.iter_mut().find(|known| known.namespace == source.logical()) {
            Some(known) => known.counts += counts,
            None if counts == Counts::default() => {}
            None => self.altered.push(AlteredCollection::new(source, counts)),
        }
    }
}
