//! Keeps expiry and caps from deleting what a restore has just loaded.

use bson::raw::cstr;
use tidemark_cluster::Rights;
use tidemark_cluster::target::Target;
use tidemark_model::{Definition, Error, Expiry, Index, Namespace, Result, Version};

use super::step::{Cap, Start, Step};
use super::{RestoreOptions, RestoreReport, some_of};

/// Servers before 6.2 round a cap up to this, and to a multiple of the step.
const OLD_CAP_BYTES_MIN: u64 = 4096;
const OLD_CAP_BYTES_STEP: u64 = 256;

/// Finds the expiry that the restore would add to `step`, and the one that the target has already.
/// Returns its name if the target has indexes that the user cannot see.
pub(super) async fn find_expiry(
    target: &Target,
    step: &mut Step,
    options: &RestoreOptions,
) -> Result<Option<String>> {
    let kept =
        step.found.as_ref().filter(|_| !matches!(step.start, Start::Replace(_)) && !step.spec.is_view());
    let mut doubt = None;
    if let Some(found) = kept {
        let listed = target.with_indexes(found).await?;
        let own = Definition::new(listed.as_ref().unwrap_or(found))?;
        let is_unseen = listed.is_none() && !step.is_defined_here() && !options.expire;
        if is_unseen && target.count_indexes(found).await? != Some(0) {
            doubt = Some(step.namespace().logical().to_string());
        }
        step.target_expiry = Expiry::all_of(&own);
        // An expiry that the target already has can be neither postponed nor added.
        let has = |wanted: &Index| {
            own.indexes.iter().any(|index| index.name == wanted.name && index.expiry() == wanted.expiry())
        };
        step.definition.indexes.retain(|index| index.expiry().is_none() || !has(index));
        step.definition.expiry = step.definition.expiry.filter(|_| own.expiry.is_none());
    }
    if step.is_defined_here() {
        step.expiry = Expiry::all_of(&step.definition);
    }
    Ok(doubt)
}

/// Refuses where the target's own expiry would delete restored documents, or may.
pub(super) fn check_target_expiry(
    steps: &[Step],
    unseen: &[String],
    now: i64,
    options: &RestoreOptions,
) -> Result<()> {
    let due = |step: &Step| {
        let due = step.target_expiry.iter().filter(|expiry| expiry.is_due(now));
        due.map(|expiry| expiry.describe(step.namespace())).collect::<Vec<_>>()
    };
    let due: Vec<String> = steps.iter().flat_map(due).collect();
    if !due.is_empty() && !options.expire {
        return Err(Error::refused(format!("the target would delete restored documents at once, by {}", some_of(&due)))
            .with_hint("drop or lengthen that expiry first, restore beside it with --rename, leave it out with --exclude, or accept the deletes with --expire"));
    }
    if !unseen.is_empty() {
        return Err(Error::refused(format!(
            "this user may not list the indexes of {}, and one of them could expire the restored documents",
            some_of(unseen)
        ))
        .with_hint("grant the role read on the database, or go on regardless with --expire"));
    }
    Ok(())
}

/// Takes any expiry that must wait out of the definition. `step.expiry` keeps those that are
/// turned on at the end.
pub(super) fn hold_expiry(
    step: &mut Step,
    now: i64,
    options: &RestoreOptions,
    server: Version,
    report: &mut RestoreReport,
) -> Result<()> {
    let name = step.namespace().clone();
    report.warnings.extend(step.target_expiry.iter().filter_map(|expiry| expiry.warning(&name)));
    for expiry in std::mem::take(&mut step.expiry) {
        let is_held = options.no_expiry || (!options.expire && expiry.is_due(now));
        let position = expiry
            .index
            .as_ref()
            .and_then(|own| step.definition.indexes.iter().position(|index| index.name == own.name));
        if is_held {
            report.note_held(&expiry, &name, options.no_expiry, server)?;
            match position {
                Some(position) => {
                    step.definition.indexes[position] = step.definition.indexes[position].without_expiry()?
                }
                None => step.definition.expiry = None,
            }
            continue;
        }
        report.warnings.extend(expiry.warning(&name));
        // Sharding needs its index first, and without `collMod` the option can only be given to `create`.
        match position {
            Some(position) if step.is_shard_index(&step.definition.indexes[position]) => continue,
            None if !step.may_modify && step.is_created() => continue,
            Some(position) => drop(step.definition.indexes.remove(position)),
            None => step.definition.expiry = None,
        }
        step.expiry.push(expiry);
    }
    Ok(())
}

/// The omission of a capped collection that has one document more than its `max`.
pub fn evicted(name: &Namespace) -> String {
    format!("the oldest document of {name}: it is one above the cap, so the newest one evicts it")
}

/// A capped collection can be above its cap, after updates or a `collMod`. Its cap is then raised for
/// the load. Returns the refusal if it cannot be lowered again.
pub(super) fn fit_cap(
    step: &mut Step,
    rights: &Rights,
    server: Version,
    omissions: &mut Vec<String>,
) -> Result<Option<String>> {
    let number =
        |name| step.definition.option(name).and_then(|value| u64::try_from(value.as_integer()?).ok());
    let is_capped = step.definition.option("capped").is_some_and(|capped| capped.is_true());
    let Some(mut bytes) = number("size").filter(|_| is_capped && step.is_defined_here()) else {
        return Ok(None);
    };
    if server < Version::new(6, 2, 0) {
        bytes = bytes.max(OLD_CAP_BYTES_MIN).next_multiple_of(OLD_CAP_BYTES_STEP);
    }
    let wanted = Cap { bytes, documents: number("max").filter(|&max| max > 0) };
    // A server logs an insert before the eviction that it causes, and a point can fall between them.
    let is_evicting = wanted.documents.is_some_and(|max| step.documents == max + 1);
    if is_evicting {
        omissions.push(evicted(step.namespace()));
    }
    let needed = Cap {
        bytes: wanted.bytes.max(step.bytes),
        documents: wanted.documents.map(|max| if is_evicting { max } else { max.max(step.documents) }),
    };
    step.cap = Some(needed);
    if needed == wanted {
        return Ok(None);
    }
    if server >= Version::new(6, 0, 0) && rights.allow("collMod", step.namespace()) {
        step.final_cap = Some(wanted);
        return Ok(None);
    }
    let name = step.namespace().clone();
    if !step.is_created() {
        return Err(Error::refused(format!(
            "the documents of {name} do not fit under the cap that it has on the target"
        ))
        .with_hint("add --drop and --skip-refused, which make it with a higher cap"));
    }
    step.definition.set_number(cstr!("size"), needed.bytes)?;
    needed.documents.map(|max| step.definition.set_number(cstr!("max"), max)).transpose()?;
    Ok(Some(format!(
        "the cap of {name}: its documents need {} bytes, and a cap can be lowered after the load only with MongoDB 6.0 and the action collMod",
        needed.bytes
    )))
}
