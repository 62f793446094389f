//! The source's collections and views at the end of a stretch.

use std::collections::HashSet;

use tidemark_history::feed::Stretch;
use tidemark_history::naming;
use tidemark_history::routing::{MARKER_COLLECTIONS, marks_ddl};
use tidemark_history::state::State;
use tidemark_model::{
    CollectionId, CollectionSpec, Definition, Namespace, Purpose, Renames, Result, Selection,
};
use tidemark_oplog::{Action, Command, Operation, evolve};

use super::setting::LazyState;

/// A collection or view of the source, and what it is on the target.
#[derive(Clone)]
pub(super) struct Kept {
    pub source: CollectionSpec,
    pub target: CollectionSpec,
}

/// A catalog that may differ from the one before.
pub(super) struct Changed {
    pub specs: Vec<CollectionSpec>,
    /// The collections that were created within the stretch.
    pub new: HashSet<CollectionId>,
    /// The collections whose documents cannot be derived from their writes.
    pub unexplained: HashSet<CollectionId>,
    /// Whether a collection was renamed into another database.
    pub has_move: bool,
}

impl Kept {
    pub fn all(specs: Vec<CollectionSpec>, renames: &Renames) -> Result<Vec<Self>> {
        let renamed = naming::rename_each(&specs, renames, &mut Vec::new())?;
        Ok(specs.into_iter().zip(renamed).map(|(source, target)| Self { source, target }).collect())
    }

    /// The definition that the target has until it is promoted.
    pub fn without_expiry(&self) -> Result<Definition> {
        let mut definition = Definition::new(&self.target)?;
        definition.expiry = None;
        for index in definition.indexes.iter_mut().filter(|index| index.expiry().is_some()) {
            *index = index.without_expiry()?;
        }
        Ok(definition)
    }
}

pub(super) fn specs_of(state: &State) -> impl Iterator<Item = &CollectionSpec> {
    state
        .collections()
        .iter()
        .map(|collection| &collection.spec)
        .filter(|spec| spec.purpose() == Purpose::Data)
}

/// `None` if the stretch only writes documents of known collections.
///
/// One replica set's commands say what they do. Shards each log their own, and what a client sees
/// depends on the routing, so there the state at the point decides.
pub(super) async fn after(
    kept: &[Kept],
    stretch: &Stretch,
    is_sharded: bool,
    selection: &Selection,
    source: &mut LazyState<'_>,
) -> Result<Option<Changed>> {
    let mut known: HashSet<CollectionId> = kept.iter().filter_map(|kept| kept.source.id).collect();
    let mut commands = Vec::new();
    let mut emptied = HashSet::new();
    let mut named = HashSet::<Namespace>::new();
    let mut unknown_ids = HashSet::new();
    let mut needs_state = false;
    for operation in stretch.operations() {
        let operation = operation?;
        match (
            Purpose::of(operation.database, operation.collection),
            operation.action,
            operation.collection_id,
        ) {
            (Purpose::Routing, ..) => needs_state |= changes_routing(&operation, selection)?,
            (_, Action::Command(command), id) => {
                emptied.extend(id.filter(|_| matches!(command, Command::Drop | Command::Empty)));
                known.extend(id.filter(|_| command == Command::Create));
                commands.push(operation);
            }
            (Purpose::Views, ..) => commands.push(operation),
            (_, _, None) => drop(named.insert(operation.namespace())),
            (Purpose::Data, _, Some(id)) if !known.contains(&id) && unknown_ids.insert(id) => {
                needs_state |= source.holds(&operation.namespace());
            }
            _ => {}
        }
    }
    named.retain(|name| source.holds(name));
    if commands.is_empty() && named.is_empty() && !needs_state {
        return Ok(None);
    }
    // The server copies such a collection under a temporary name, and then renames the copy.
    let has_move = commands.iter().any(|command| {
        matches!(command.action, Action::Command(Command::Rename(..)))
            && command.collection.ends_with(".renameCollection")
    });
    if !is_sharded && named.is_empty() && !needs_state {
        let mut evolved = evolve(kept.iter().map(|kept| &kept.source), &commands)?;
        evolved.retain(|one| one.spec.purpose() == Purpose::Data && source.holds(&one.spec.namespace));
        if evolved.iter().all(|one| !one.is_unknown) {
            let new = evolved.iter().filter(|one| one.is_new).filter_map(|one| one.spec.id).collect();
            let specs = evolved.into_iter().map(|one| one.spec).collect();
            return Ok(Some(Changed { specs, new, unexplained: emptied, has_move }));
        }
    }
    let state = source.get().await?;
    let specs: Vec<_> = specs_of(&state).filter(|spec| source.holds(&spec.namespace)).cloned().collect();
    // A write with no UUID goes by a name, which may have changed since.
    let is_in_doubt =
        |spec: &&CollectionSpec| named.iter().any(|name| name.database() == spec.namespace.database());
    emptied.extend(specs.iter().filter(is_in_doubt).filter_map(|spec| spec.id));
    Ok(Some(Changed { specs, new: HashSet::new(), unexplained: emptied, has_move }))
}

/// Whether a write to `config` can change which collections a client sees.
fn changes_routing(operation: &Operation<'_>, selection: &Selection) -> Result<bool> {
    match (operation.collection, operation.action) {
        (_, Action::Command(_)) | ("collections", Action::Update) => Ok(false),
        (marker, _) if MARKER_COLLECTIONS.contains(&marker) => marks_ddl(marker, operation.object, selection),
        _ => Ok(true),
    }
}
