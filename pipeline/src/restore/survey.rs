//! What the target holds, and what that means for each collection of a restore.

use std::collections::{BTreeSet, HashMap, HashSet};

use bson::rawdoc;
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::Target;
use tidemark_history::{naming, views};
use tidemark_model::{
    CollectionSpec, Definition, Error, ErrorKind, Layout, Namespace, Purpose, Renames, Result,
    is_server_database,
};

use super::documents::Documents;
use super::journal::{JournalEntry, Record};
use super::step::{Start, Step};
use super::tuning::COLLECTIONS_AT_ONCE;
use super::{RestoreOptions, resume, some_of};

/// The target's collections and views, by the names that users know.
pub(super) struct Survey(HashMap<Namespace, CollectionSpec>);

/// Where the work on a collection starts, or else why it cannot.
type Verdict = std::result::Result<Start, String>;

impl Survey {
    /// Lists the databases that `steps` write to, and for a restore of everything all others too.
    pub async fn take(target: &Target, steps: &[Step], options: &RestoreOptions) -> Result<Self> {
        let written: BTreeSet<&str> = steps.iter().map(|step| step.namespace().database()).collect();
        let present = target.databases().await?;
        naming::check_case(present.iter().map(String::as_str).chain(written.iter().copied()))?;

        let is_whole = options.selection.is_everything() && options.renames == Renames::default();
        let is_compared = |name: &&str| is_whole && !written.contains(name) && !is_server_database(name);
        let others = present.iter().map(String::as_str).filter(is_compared);
        let list = async |database: &str| match target.collections(database, rawdoc! {}).await {
            Err(error) if error.kind() == ErrorKind::Denied && !written.contains(database) => Ok(Vec::new()),
            listed => listed,
        };
        let listings: Vec<_> = written.iter().copied().chain(others).map(list).collect();
        let specs: Vec<CollectionSpec> =
            stream::iter(listings).buffer_unordered(COLLECTIONS_AT_ONCE).try_concat().await?;
        Ok(Self(specs.into_iter().map(|spec| (spec.namespace.logical(), spec)).collect()))
    }

    pub fn get(&self, namespace: &Namespace) -> Option<&CollectionSpec> {
        self.0.get(&namespace.logical())
    }

    /// The collections that the restore could have brought, had the backup held them.
    pub fn target_only(&self, steps: &[Step], options: &RestoreOptions) -> Vec<Namespace> {
        let known: HashSet<Namespace> =
            steps.iter().flat_map(|step| [step.source.logical(), step.namespace().logical()]).collect();
        let sources: HashSet<&str> = steps.iter().map(|step| step.source.database()).collect();
        let is_in_scope =
            |name: &Namespace| options.selection.contains(name) || !sources.contains(name.database());
        let mut names: Vec<Namespace> = (self.0.iter())
            .filter(|(name, spec)| {
                spec.purpose() == Purpose::Data && !known.contains(name) && is_in_scope(name)
            })
            .map(|(name, _)| name.clone())
            .collect();
        names.sort();
        names
    }

    /// Sets where each step starts, or refuses with the collections that are in the way.
    pub async fn place(
        &self,
        target: &Target,
        documents: &Documents,
        steps: &mut [Step],
        options: &RestoreOptions,
        earlier: Option<&Record>,
    ) -> Result<()> {
        let resumed = earlier.filter(|_| options.resume).map_or(&[][..], |record| &record.collections);
        let entries: HashMap<&Namespace, &JournalEntry> =
            resumed.iter().map(|entry| (&entry.namespace, entry)).collect();
        let verdicts: Vec<_> = steps
            .iter()
            .map(|step| {
                self.start_of(target, documents, step, options, entries.get(step.namespace()).copied())
            })
            .collect();
        // Checking a resumed collection keeps hashes and a reply outside the memory budget, so
        // check one at a time.
        let at_once = if options.resume { 1 } else { COLLECTIONS_AT_ONCE };
        let verdicts: Vec<Verdict> = stream::iter(verdicts).buffered(at_once).try_collect().await?;

        let mut conflicts = Vec::new();
        for (step, verdict) in steps.iter_mut().zip(verdicts) {
            match verdict {
                Ok(start) => step.start = start,
                Err(reason) => conflicts.push(format!("{} {reason}", step.namespace().logical())),
            }
            step.found = self.get(step.namespace()).cloned();
            if let (Start::InUse, Some(found)) = (&step.start, &step.found) {
                step.bypass_validation = Definition::new(found)?.validates();
            }
        }
        if conflicts.is_empty() {
            return self.check_views(steps).and(check_droppable(target, steps));
        }
        let hint = match earlier {
            _ if options.merges() => {
                "restore under another name with --rename, or leave it out with --exclude"
            }
            _ if options.resume => "add --drop to restore just these anew; the others continue",
            Some(_) => {
                "--resume continues the unfinished restore into this target, and --drop starts it over"
            }
            None => {
                "--drop replaces them, --rename restores beside them, and --only-missing adds what they lack"
            }
        };
        Err(Error::refused(format!("the target is not empty: {}", some_of(&conflicts))).with_hint(hint))
    }

    /// A view is tried alone, but the server also checks it against the views that stay on the target.
    fn check_views(&self, steps: &[Step]) -> Result<()> {
        let mut all: HashMap<Namespace, &CollectionSpec> =
            self.0.iter().map(|(name, spec)| (name.clone(), spec)).collect();
        let made = || steps.iter().filter(|step| step.is_created());
        all.extend(made().map(|step| (step.namespace().logical(), &step.spec)));
        all.retain(|_, spec| spec.is_view());
        let new: HashSet<&Namespace> = made().map(Step::namespace).collect();
        views::conflict(&all, &new)?.map_or(Ok(()), |words| {
            Err(Error::refused(words)
                .with_hint("drop that view on the target, or leave the restored one out with --exclude"))
        })
    }

    /// Refuses if a collection that `steps` write to has come, gone, been replaced or been filled.
    pub async fn check_unchanged(&self, target: &Target, steps: &[Step]) -> Result<()> {
        for step in steps {
            let found = self.get(step.namespace());
            let was_filled = matches!(step.start, Start::Empty)
                && !step.spec.is_view()
                && target.holds_documents(step.namespace()).await? != Some(false);
            if was_filled || found.map(|spec| spec.id) != step.found.as_ref().map(|spec| spec.id) {
                let name = step.namespace().logical();
                return Err(Error::refused(format!(
                    "{name} has changed on the target since the plan was made"
                ))
                .with_hint("nothing was changed; run the restore again"));
            }
        }
        Ok(())
    }

    async fn start_of(
        &self,
        target: &Target,
        documents: &Documents,
        step: &Step,
        options: &RestoreOptions,
        entry: Option<&JournalEntry>,
    ) -> Result<Verdict> {
        let Some(found) = self.get(step.namespace()) else { return Ok(Ok(Start::Absent)) };
        if options.merges() {
            let is_alike = found.is_view() == step.spec.is_view()
                && found.is_time_series() == step.spec.is_time_series();
            return Ok(if is_alike { Ok(Start::InUse) } else { Err("is another kind of collection".into()) });
        }
        let mut doubt = None;
        if let Some(entry) = entry {
            doubt = Some("has been replaced since the restore stopped");
            if found.id == Some(entry.id) {
                match resume::is_untouched(target, documents, step, entry.position).await? {
                    Some(false) => {
                        doubt = Some("has had documents added, changed or deleted since the restore stopped")
                    }
                    checked => {
                        return Ok(Ok(Start::Resume { entry: entry.clone(), is_checked: checked.is_some() }));
                    }
                }
            }
        }
        if options.drop {
            let documents = if found.is_view() { Some(0) } else { target.estimate(&found.namespace).await? };
            return Ok(Ok(Start::Replace(documents)));
        }
        let holds_documents =
            if found.is_view() { Some(false) } else { target.holds_documents(&found.namespace).await? };
        let reason = match holds_documents {
            Some(true) => "holds documents".into(),
            None => "exists, and this user may not see whether it holds documents".into(),
            Some(false) if options.no_expiry && found.option("expireAfterSeconds").is_some() => {
                "exists, with an expiry".into()
            }
            Some(false) => match step.definition.differing_option(&Definition::new(found)?) {
                Some(option) => format!("exists, and differs in its option {option}"),
                None => return Ok(Ok(Start::Empty)),
            },
        };
        Ok(Err(doubt.map_or(reason, Into::into)))
    }
}

/// mongos drops nothing in `admin`, and by the time it says so other collections would be gone.
fn check_droppable(target: &Target, steps: &[Step]) -> Result<()> {
    let replaced = steps.iter().filter(|step| matches!(step.start, Start::Replace(_)));
    let stuck: Vec<Namespace> = (replaced.map(|step| step.namespace().logical()))
        // `system.js` is emptied instead.
        .filter(|name| name.database() == "admin" && name.collection() != "system.js")
        .collect();
    if stuck.is_empty() || target.connection().layout() != Layout::Sharded {
        return Ok(());
    }
    Err(Error::refused(format!("a sharded cluster cannot drop collections in admin: {}", some_of(&stuck)))
        .with_hint("leave them out with --exclude, or drop them on the primary of the config servers first"))
}
