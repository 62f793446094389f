//! With only one of its two names selected, a renamed collection would look created or dropped.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use tidemark_history::between::{Between, ChangedCollection};
use tidemark_history::log::ChangeKind;
use tidemark_model::{Context, Error, Namespace, Result, Selection};

use super::InPlace;

/// Refuses if a collection entered or left `selection` by a rename between the two ends.
pub(crate) async fn check_renames(
    between: &Between,
    place: &InPlace,
    selection: &Selection,
    context: &Context,
) -> Result<()> {
    let is_unpaired =
        |changed: &ChangedCollection| changed.is_created() || changed.is_dropped() || changed.is_replaced;
    let Some((one, other)) = between.before().point().zip(between.after().point()) else { return Ok(()) };
    if one == other || selection.is_everything() || !between.collections().iter().any(is_unpaired) {
        return Ok(());
    }
    // By its latest name, the name that a collection had at the earlier end; `None` if it began later.
    let mut origins = BTreeMap::<Namespace, Option<Namespace>>::new();
    let mut changes = place.search(one.min(other), one.max(other), vec![ChangeKind::Ddl], context).await?;
    let mut last_copy: Option<(Namespace, u32)> = None;
    while let Some(change) = changes.try_next().await? {
        let name = Namespace::from(change.namespace);
        let second = change.point.seconds();
        // A move to another database is logged as a copy that takes its name, and then a drop.
        if let Some((copy, at)) = last_copy.take()
            && change.command.as_deref() == Some("drop")
            && copy.database() != name.database()
            && second <= at + 1
        {
            let origin = origins.insert(name.clone(), None).unwrap_or(Some(name));
            origins.insert(copy, origin);
            continue;
        }
        if change.command.as_deref() == Some("renameCollection") && change.renamed_to.is_none() {
            last_copy = Some((name.clone(), second));
        }
        match (change.command.as_deref(), change.renamed_to) {
            (_, Some(to)) => {
                let origin = origins.remove(&name).unwrap_or(Some(name));
                origins.insert(to.into(), origin);
            }
            // A rename with one name is that of a temporary collection, as after `$out`.
            (Some("create" | "drop" | "renameCollection"), None) => drop(origins.insert(name, None)),
            _ => {}
        }
    }
    let mut renames = origins.into_iter().filter_map(|(new, old)| Some((old?, new)));
    let Some((old, new)) = renames.find(|(old, new)| selection.contains(old) != selection.contains(new))
    else {
        return Ok(());
    };
    Err(Error::refused(format!("{old} was renamed to {new} in that time, and only one of the two names is selected"))
        .with_hint(format!(
            "select both, as with --include {} --include {}, or neither; `tidemark restore --rename` puts a copy beside it",
            old.as_argument(),
            new.as_argument()
        )))
}
