//! The order in which collections can be renamed.

use tidemark_model::Namespace;

/// Takes renames out of `waiting`, in an order in which each finds its new name free. Those of
/// collections that trade names stay there.
pub(crate) fn take_in_order(waiting: &mut Vec<(Namespace, Namespace)>) -> Vec<(Namespace, Namespace)> {
    let mut ordered = Vec::new();
    while let Some(next) = waiting.iter().position(|(_, to)| waiting.iter().all(|(from, _)| from != to)) {
        ordered.push(waiting.remove(next));
    }
    ordered
}
