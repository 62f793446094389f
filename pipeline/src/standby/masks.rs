//! Keeps the masks of a standby in force when the source's collections change.

use std::collections::HashMap;

use tidemark_history::masking::Rules;
use tidemark_model::{Error, Result};

use super::catalog::{Changed, Kept};

/// Refuses a collection that cannot take its rules, or that a new name would take out of a mask.
pub(super) fn check_masks(old: &[Kept], new: &[Kept], changed: &Changed, rules: &Rules) -> Result<()> {
    let by_id = |all: &'_ [Kept]| -> HashMap<_, _> {
        all.iter().enumerate().filter_map(|(position, kept)| Some((kept.source.id?, position))).collect()
    };
    let (old_ids, new_ids) = (by_id(old), by_id(new));
    new.iter().try_for_each(|kept| rules.of(&kept.source).map(drop))?;
    let added: Vec<&Kept> =
        new.iter().filter(|kept| kept.source.id.is_some_and(|id| !old_ids.contains_key(&id))).collect();
    for before in old {
        let successors = match before.source.id.map(|id| new_ids.get(&id)) {
            Some(Some(&position)) => &[&new[position]][..],
            // A move to another database changes the UUID, and the oplog does not say where it came from.
            Some(None) if changed.has_move => &added,
            _ => continue,
        };
        for now in successors {
            if let Some(mask) = rules.mask_lost(&before.source, &now.source) {
                let (from, to) = (before.source.namespace.logical(), now.source.namespace.logical());
                return Err(Error::refused(format!(
                    "{from} was renamed to {to}, which {mask} does not cover"
                )));
            }
        }
    }
    Ok(())
}
