//! Checks, before the first drop, that the target accepts what the restore will ask of it.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::{StreamExt, stream};
use tidemark_cluster::Rights;
use tidemark_cluster::target::{Refused, Target, Trials, Tried};
use tidemark_model::{Context, Definition, Error, ErrorKind, Result};

use super::documents::Documents;
use super::step::{Start, Step};
use super::tuning::COLLECTIONS_AT_ONCE;

/// How long the trials under way get to drop their scratch collections after a cancellation.
const CLEANUP_LIMIT: Duration = Duration::from_secs(3);

/// Checks the majority, and tries each distinct definition once. Takes what the target refuses out of
/// `steps`, and returns it in words.
pub(super) async fn try_definitions(
    target: &Target,
    rights: &Rights,
    documents: &Documents,
    steps: &mut Vec<Step>,
    omissions: &mut Vec<String>,
    context: &Context,
) -> Result<Vec<String>> {
    let needs_trial = |step: &Step| step.is_defined_here() && !step.is_bare();
    let databases: BTreeSet<&str> = steps.iter().map(|step| step.namespace().database()).collect();
    let Some(trials) = Trials::new(target, rights, &Vec::from_iter(databases)) else {
        let at_risk = steps.iter().find(|step| matches!(step.start, Start::Replace(_)) && needs_trial(step));
        return at_risk.map_or(Ok(Vec::new()), |step| {
            let name = step.namespace().logical();
            Err(Error::refused(format!("this user may not make a scratch collection, on which to try the definition of {name} before dropping it"))
                .with_hint("grant the role readWrite on its database, or restore beside it with --rename"))
        });
    };
    let distinct: HashMap<Vec<u8>, &Definition> = steps
        .iter()
        .filter(|step| needs_trial(step))
        .map(|step| (step.definition.fingerprint(), &step.definition))
        .collect();
    context.phase("trying the target", 0);
    let work = async {
        let outcome = async {
            let outcomes = run(&trials, distinct, context).await?;
            check_validators(&trials, documents, steps, &outcomes, context).await.map(|()| outcomes)
        };
        let outcome = outcome.await;
        trials.remove().await;
        outcome
    };
    let give_up = async {
        context.cancelled().await;
        tokio::time::sleep(CLEANUP_LIMIT).await;
    };
    let outcomes = tokio::select! {
        outcomes = work => outcomes?,
        () = give_up => HashMap::new(),
    };
    if context.is_cancelled() {
        return Err(Error::new(ErrorKind::Interrupted, "interrupted"));
    }

    let mut refusals = Vec::new();
    for mut step in std::mem::take(steps) {
        let tried = outcomes.get(&step.definition.fingerprint()).filter(|_| needs_trial(&step));
        let Tried { refused, has_other_collation } = tried.cloned().unwrap_or_default();
        let name = step.namespace().logical();
        let mut is_kept = true;
        if has_other_collation {
            omissions.push(format!("the version of a collation of {name}: the target's own may order a few characters differently"));
        }
        for (part, words) in refused {
            let what = match part {
                Refused::Whole => {
                    is_kept = false;
                    name.to_string()
                }
                Refused::Options(options) => {
                    step.definition.remove_options(&options)?;
                    format!("the option {} of {name}", options.join(" with "))
                }
                Refused::Index(index) => {
                    step.definition.indexes.retain(|other| other.name != index);
                    format!("the index {index} of {name}")
                }
            };
            refusals.push(format!("{what}: the target refuses it: {words}"));
        }
        if is_kept {
            steps.push(step);
        } else if !step.spec.is_view() {
            return Err(Error::refused(format!("cannot restore {}", refusals.pop().unwrap_or_default()))
                .with_hint(format!(
                    "its measurements cannot be loaded without it; leave it out with --exclude {}",
                    step.source.logical().as_argument()
                )));
        }
    }
    Ok(refusals)
}

async fn run(
    trials: &Trials<'_>,
    distinct: HashMap<Vec<u8>, &Definition>,
    context: &Context,
) -> Result<HashMap<Vec<u8>, Tried>> {
    trials.require_majority().await?;
    let mut tries = Vec::new();
    for (fingerprint, definition) in distinct {
        tries.push(async move {
            let tried = if context.is_cancelled() { Tried::default() } else { trials.of(definition).await? };
            Ok((fingerprint, tried))
        });
    }
    // Each runs to its end, also after another has failed, and so drops what it made.
    let outcomes: Vec<Result<_>> = stream::iter(tries).buffer_unordered(COLLECTIONS_AT_ONCE).collect().await;
    outcomes
        .into_iter()
        .collect::<Result<_>>()
        .map_err(|error| error.context("cannot try the definitions on the target"))
}

/// A stored document need not pass its collection's validator. A user who may not bypass that would
/// lose such a document with the drop.
async fn check_validators(
    trials: &Trials<'_>,
    documents: &Documents,
    steps: &[Step],
    outcomes: &HashMap<Vec<u8>, Tried>,
    context: &Context,
) -> Result<()> {
    let is_validator = |part: &(Refused, String)| matches!(&part.0, Refused::Options(names) if names.iter().any(|name| name == "validator"));
    for step in steps.iter().filter(|step| matches!(step.start, Start::Replace(_)) && !step.bypass_validation)
    {
        let is_refused = || {
            outcomes
                .get(&step.definition.fingerprint())
                .is_some_and(|tried| tried.refused.iter().any(is_validator))
        };
        if !step.definition.validates() || is_refused() {
            continue;
        }
        let batches = documents.of(step).take_while(|_| std::future::ready(!context.is_cancelled())).boxed();
        if !trials.validates(&step.definition, batches).await? {
            return Err(Error::refused(format!(
                "some documents of {} fail its validator, and this user may not bypass that",
                step.namespace()
            ))
            .with_hint("grant the role restore, or the action bypassDocumentValidation"));
        }
    }
    Ok(())
}
