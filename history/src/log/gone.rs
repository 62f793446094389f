//! Finds out what became of collections that a state lacks.

use tidemark_model::{Context, Moment, Namespace, Point, Result, Selection};
use tidemark_storage::{Repository, Timeline};

use super::{ChangeKind, Found, LogOptions, Sink, scan, stretches};

/// Each backup that is searched costs the read of a manifest.
const BACKUPS_SEARCHED_MAX: usize = 40;

/// The last drop or rename that took a name out of the selection.
struct LastRemoval {
    selection: Selection,
    found: Option<(Point, Point, String)>,
}

impl Sink for LastRemoval {
    const WANTS_DETAILS: bool = false;

    fn take(&mut self, found: &Found) -> Result<()> {
        let name = &found.namespace;
        let what = match (found.command.as_deref(), &found.renamed_to) {
            (Some("drop"), _) => format!("{name} was dropped"),
            // For a pattern that names one collection, that collection's own drop is the better explanation.
            (Some("dropDatabase"), _)
                if self.selection.contains_name(name, "any") && self.found.is_some() =>
            {
                format!("the database {name} was dropped")
            }
            (_, Some(to)) if self.selection.contains(&Namespace::parse(name)) => {
                format!("{name} was renamed to {to}")
            }
            _ => return Ok(()),
        };
        if self.found.as_ref().is_none_or(|(last, ..)| *last < found.point) {
            self.found = Some((found.point, found.before, what));
        }
        Ok(())
    }
}

/// Says when the collections of `selection` were dropped or renamed before `point`, and which
/// state still has them.
pub(crate) async fn explain(
    repository: &Repository,
    timeline: &Timeline,
    deployment: &str,
    point: Point,
    selection: &Selection,
    context: &Context,
) -> Result<Option<String>> {
    let filter = LogOptions::default()
        .with_selection(selection.clone())
        .with_kinds(vec![ChangeKind::Ddl])
        .with_until(Moment::At(point))
        .with_deployment(timeline.name_of(deployment).to_owned());
    let search = async {
        // A default context hides the notices, which are meant for a search that the user asked for.
        let stretches = stretches(timeline, &filter, &Context::default())?;
        let sink = LastRemoval { selection: selection.clone(), found: None };
        scan(repository, &filter, stretches, sink, context).await
    };
    if let Ok((LastRemoval { found: Some((at, before, what)), .. }, unsafe_points)) = search.await {
        let before = unsafe_points.avoid(before);
        return Ok(Some(format!("{what} at {}; --to {before} is the point before", at.utc())));
    }
    let older = timeline.backups().iter().rev().filter(|backup| {
        backup.group.deployment == deployment && backup.point.is_some_and(|own| own < point)
    });
    for backup in older.take(BACKUPS_SEARCHED_MAX) {
        let manifest = repository.manifest(&backup.id).await?;
        let names = manifest.sets.iter().flat_map(|set| &set.collections).map(|copy| &copy.spec.namespace);
        if selection.unmatched(names).is_none() {
            let time = backup.point.unwrap_or(point).utc();
            return Ok(Some(format!(
                "it was dropped or renamed after {time}; --backup {} still has it",
                backup.id
            )));
        }
    }
    Ok(None)
}
