//! The three-way merge of collections, views, options and indexes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bson::rawdoc;
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::{Alteration, Destination, differing_fields, is_modifiable};
use tidemark_history::between::{Between, ChangedCollection, End};
use tidemark_history::encrypted;
use tidemark_model::raw::{self, Element};
use tidemark_model::{CollectionId, CollectionSpec, Definition, Error, Index, Namespace, Result, order};

use super::UndoOptions;
use crate::in_place::{Expiries, InPlace};

const LISTINGS_AT_ONCE: usize = 16;

/// What an undo does beside merging documents. The names are those that users know.
#[derive(Default)]
pub(super) struct Catalog {
    pub merged: Vec<Merged>,
    /// The dropped collections whose name is free.
    pub reloaded: Vec<Namespace>,
    /// The collections that another was renamed over. Their name is free once that one is renamed back.
    pub displaced: Vec<Namespace>,
    pub dropped_views: Vec<Namespace>,
    pub created_views: Vec<Definition>,
    pub renames: Vec<(Namespace, Namespace)>,
    pub omissions: Vec<String>,
    pub problems: Vec<String>,
}

/// A live collection that changes are merged into.
pub(super) struct Merged {
    /// Its position among the changed collections.
    pub index: usize,
    pub spec: CollectionSpec,
    pub destination: Destination,
    pub live: Definition,
    pub wanted: Definition,
    pub expiries: Arc<Expiries>,
}

impl Merged {
    /// Leaves alone each unique index that would be dropped and built again, since the application could
    /// write duplicates in between. Returns a problem for each.
    pub fn keep_unique_indexes(&mut self) -> Vec<String> {
        let mut problems = Vec::new();
        for index in self.wanted.indexes.iter_mut().filter(|index| index.refuses_duplicates()) {
            let live = self.live.indexes.iter().find(|live| live.name == index.name);
            if let Some(live) = live.filter(|live| live.refuses_duplicates() && !is_modifiable(live, index)) {
                problems.push(format!(
                    "the unique index {} of {} stays, since it would have to be built again; `tidemark rewind` does that with the writers stopped",
                    index.name,
                    self.spec.namespace.logical()
                ));
                *index = live.clone();
            }
        }
        problems
    }

    pub fn alteration(&self) -> Result<Alteration> {
        Alteration::between(&self.live, &self.wanted, self.destination.shard_key.as_ref())
    }
}

/// The collections and views that the changed databases have now. A selected one may have been renamed since.
struct Live {
    by_name: HashMap<Namespace, CollectionSpec>,
    names: HashMap<CollectionId, Namespace>,
}

impl Live {
    async fn list(between: &Between, place: &InPlace) -> Result<Self> {
        let ends = between
            .collections()
            .iter()
            .flat_map(|changed| [spec_of(&changed.before), spec_of(&changed.after)]);
        let databases: BTreeSet<&str> = ends.flatten().map(|spec| spec.namespace.database()).collect();
        let listings: Vec<_> =
            databases.into_iter().map(|name| place.target.collections(name, rawdoc! {})).collect();
        let specs: Vec<CollectionSpec> =
            stream::iter(listings).buffer_unordered(LISTINGS_AT_ONCE).try_concat().await?;
        Ok(Self {
            names: specs.iter().filter_map(|spec| Some((spec.id?, spec.namespace.logical()))).collect(),
            by_name: specs.into_iter().map(|spec| (spec.namespace.logical(), spec)).collect(),
        })
    }

    /// The same collection under any name. With `or_successor`, else the one that has taken its name.
    fn find(&self, spec: &CollectionSpec, or_successor: bool) -> Option<&CollectionSpec> {
        match spec.id.and_then(|id| self.names.get(&id)) {
            Some(name) => self.by_name.get(name),
            None => self.by_name.get(&spec.namespace.logical()).filter(|_| or_successor),
        }
    }
}

impl Catalog {
    pub async fn new(between: &Between, place: &InPlace, options: &UndoOptions) -> Result<Self> {
        let live = Live::list(between, place).await?;
        let mut catalog = Self::default();
        let mut found = Vec::new();
        for (index, changed) in between.collections().iter().enumerate() {
            let (before, after) = (spec_of(&changed.before), spec_of(&changed.after));
            if before.into_iter().chain(after).any(CollectionSpec::is_view) {
                catalog.merge_view(changed, &live, options);
            } else if let Some(spec) = catalog.place(changed, between, &live, options)? {
                found.push((index, changed, spec));
            }
        }
        for name in std::mem::take(&mut catalog.displaced) {
            match catalog.renames.iter().any(|(from, _)| *from == name) {
                true => catalog.displaced.push(name),
                false => catalog.problems.push(taken(&name)),
            }
        }
        let listings: Vec<_> = found.iter().map(|(_, _, spec)| describe(spec, place)).collect();
        let described: Vec<_> = stream::iter(listings).buffered(LISTINGS_AT_ONCE).try_collect().await?;
        for ((index, changed, _), (spec, shard_key)) in found.into_iter().zip(described) {
            let name = spec.namespace.logical();
            if spec.is_time_series() && shard_key.is_some() && changed.may_differ && !changed.is_dropped() {
                return Err(refusal(&name, "it is a sharded time series"));
            }
            let live = Definition::new(&spec)?;
            let wanted = match spec_of(&changed.before).filter(|_| options.takes_definitions()) {
                Some(before) => catalog.merge_definition(before, spec_of(&changed.after), &spec, options)?,
                None => live.clone(),
            };
            let bypass_validation = live.validates() && place.rights.allow("bypassDocumentValidation", &name);
            let destination = Destination::new(&spec, shard_key, bypass_validation);
            let expiries = Arc::new(Expiries::new(&live, &wanted));
            catalog.merged.push(Merged { index, spec, destination, live, wanted, expiries });
        }
        Ok(catalog)
    }

    /// Decides what becomes of the collection itself, and returns the live one that takes its documents.
    fn place<'a>(
        &mut self,
        changed: &ChangedCollection,
        between: &Between,
        live: &'a Live,
        options: &UndoOptions,
    ) -> Result<Option<&'a CollectionSpec>> {
        let (before, after) = (spec_of(&changed.before), spec_of(&changed.after));
        let Some(last) = after.or(before) else { return Ok(None) };
        let name = last.namespace.logical();
        let found = match changed.is_dropped() {
            true => live.by_name.get(&name),
            false => live.find(last, options.overwrites()),
        };
        let Some(found) = found else {
            match (before, after) {
                (None, _) => {}
                (_, Some(_)) => {
                    self.problems.push(format!("{name} was dropped or replaced later; {}", rescue(&name)))
                }
                _ if options.takes_definitions() => self.reloaded.push(name),
                _ if options.kinds.is_empty() && options.fields.is_empty() => {
                    self.problems.push(format!("{name} was dropped, and comes back only without --query"));
                }
                _ => self.omissions.push(format!("the drop of {name}: it comes back with --op ddl")),
            }
            return Ok(None);
        };
        // Its documents must not be mixed into a collection that was renamed over it.
        let is_taken = changed.is_dropped()
            && between
                .collections()
                .iter()
                .any(|other| other.is_renamed() && other.namespace().logical() == name)
            && between
                .before()
                .collections()
                .iter()
                .any(|other| other.spec.id == found.id && other.spec.id != last.id);
        if is_taken {
            self.displaced.push(name);
            return Ok(None);
        }
        let is_alike = |spec: &CollectionSpec| spec.is_time_series() == found.is_time_series();
        if found.is_view() || !before.is_none_or(is_alike) || !is_alike(last) {
            self.problems.extend(before.map(|_| taken(&name)));
            return Ok(None);
        }
        if encrypted::is_encrypted(found) || name.encrypted_owner().is_some() {
            return Err(refusal(&name.encrypted_owner().unwrap_or(name), "it has Queryable Encryption"));
        }
        let own = found.namespace.logical();
        if options.selection.excludes(&own) {
            self.problems.push(format!("{name} was renamed to {own} later, and that name is excluded"));
            return Ok(None);
        }
        match before.map(|spec| spec.namespace.logical()) {
            None if options.takes_definitions() => {
                self.omissions
                    .push(format!("the creation of {own}: it stays, since a drop could lose a later write"));
            }
            Some(old) if changed.is_renamed() && own != old && options.takes_definitions() => {
                if own == name && old.database() == own.database() && !live.by_name.contains_key(&old) {
                    self.renames.push((own, old));
                } else {
                    self.problems.push(format!("{old} was renamed to {name}, and cannot get its name back: that is in use, or it was renamed again"));
                }
            }
            _ if !options.takes_definitions() && (changed.is_redefined() || changed.is_renamed()) => {
                self.omissions.push(format!(
                    "the changes of the name, options and indexes of {own}: only documents are chosen"
                ));
            }
            _ => {}
        }
        if before.is_some()
            && after.is_some()
            && options.takes_definitions()
            && shard_key_of(&changed.before) != shard_key_of(&changed.after)
        {
            self.problems.push(format!(
                "the shard key of {name} was changed, and stays; `tidemark rewind` puts it back"
            ));
        }
        Ok(Some(found))
    }

    fn merge_view(&mut self, changed: &ChangedCollection, live: &Live, options: &UndoOptions) {
        let before = spec_of(&changed.before);
        let after = spec_of(&changed.after);
        let name = changed.namespace().logical();
        let found = live.by_name.get(&name);
        let is_live = |spec: Option<&CollectionSpec>| {
            spec.map(|spec| &spec.options) == found.map(|found| &found.options)
        };
        if is_live(before) {
            return;
        }
        if !options.takes_definitions() {
            self.omissions.push(format!("the change of the view {name}: only documents are chosen"));
            return;
        }
        let wanted = before.filter(|spec| spec.is_view()).and_then(|spec| Definition::new(spec).ok());
        // A stopped undo can have dropped the view and not made it again.
        let may_replace =
            found.is_none_or(|found| found.is_view() && (is_live(after) || options.overwrites()));
        if !may_replace || (before.is_some() && wanted.is_none()) {
            self.problems.push(format!(
                "{name} stays as it is: it was changed later, or was a view at only one of the two points"
            ));
            return;
        }
        self.dropped_views.extend(found.map(|_| name));
        self.created_views.extend(wanted);
    }

    /// `live`, with each option and index that changed from `before` to `after` set back,
    /// unless it has changed again.
    fn merge_definition(
        &mut self,
        before: &CollectionSpec,
        after: Option<&CollectionSpec>,
        live: &CollectionSpec,
        options: &UndoOptions,
    ) -> Result<Definition> {
        let name = live.namespace.logical();
        let mut note_conflict = |what: String| {
            self.problems.push(format!("{what} of {name} stays, since it was changed again later"))
        };
        let specs = [Some(before), after, Some(live)];
        let all_options =
            specs.into_iter().flatten().flat_map(|spec| raw::elements(spec.options.as_bytes()).flatten());
        let mut merged = Vec::new();
        for option in
            BTreeSet::from_iter(all_options.map(|option| String::from_utf8_lossy(option.name).into_owned()))
        {
            let values = specs.map(|spec| spec?.option(&option));
            let is_same = |one: &Element<'_>, other: &Element<'_>| {
                order::compare(*one, *other).is_ok_and(|order| order.is_eq())
            };
            let is_held = option == "expireAfterSeconds" && values[2].is_none();
            let (value, is_conflict) = choose(values, is_same, is_held || options.overwrites());
            merged.extend(value.map(Ok));
            if is_conflict {
                note_conflict(format!("the option {option}"));
            }
        }
        let mut wanted =
            Definition::new(&CollectionSpec { options: raw::document_of(merged)?, ..live.clone() })?;

        let mut indexes: [Vec<Index>; 3] = Default::default();
        for (list, spec) in indexes.iter_mut().zip(specs) {
            *list =
                spec.map(Definition::new).transpose()?.map_or_else(Vec::new, |definition| definition.indexes);
        }
        wanted.indexes.clear();
        for index in BTreeSet::from_iter(indexes.iter().flatten().map(|index| &index.name)) {
            let values = indexes.each_ref().map(|list| list.iter().find(|own| own.name == *index));
            let is_same = |one: &&Index, other: &&Index| differing_fields(one, other).is_empty();
            // An earlier run can have brought it back with its expiry held off.
            let held = values[0].map(Index::without_expiry).transpose()?;
            let is_held = held.zip(values[2]).is_some_and(|(held, own)| is_same(&&held, &own));
            let (value, is_conflict) =
                choose(values, is_same, is_held || values[2].is_none() || options.overwrites());
            wanted.indexes.extend(value.cloned());
            if is_conflict {
                note_conflict(format!("the index {index}"));
            }
        }
        Ok(wanted)
    }
}

/// The value to keep, and whether a later change conflicts with restoring the earlier one.
fn choose<T: Copy>(
    [before, after, live]: [Option<T>; 3],
    is_same: impl Fn(&T, &T) -> bool,
    overwrites: bool,
) -> (Option<T>, bool) {
    let are_same = |one: Option<T>, other: Option<T>| match (one, other) {
        (Some(one), Some(other)) => is_same(&one, &other),
        _ => one.is_none() && other.is_none(),
    };
    if are_same(before, after) || are_same(before, live) {
        (live, false)
    } else if are_same(after, live) || overwrites {
        (before, false)
    } else {
        (live, true)
    }
}

/// `spec` with its indexes, and its shard key.
async fn describe(
    spec: &CollectionSpec,
    place: &InPlace,
) -> Result<(CollectionSpec, Option<bson::RawDocumentBuf>)> {
    place.require(&["listIndexes"], &spec.namespace)?;
    let (listed, shard_key) =
        tokio::try_join!(place.target.with_indexes(spec), place.target.shard_key(&spec.namespace))?;
    let listed = listed
        .ok_or_else(|| Error::refused(format!("this user may not list the indexes of {}", spec.namespace)))?;
    Ok((listed, shard_key))
}

/// For a collection whose changes no write can take back.
pub(super) fn refusal(name: &Namespace, why: &str) -> Error {
    Error::refused(format!("cannot take back the changes of {name}: {why}")).with_hint(format!(
        "leave it out with --exclude {}; `tidemark rewind` puts it back whole, and `tidemark restore --rename` beside the others",
        name.as_argument()
    ))
}

fn taken(name: &Namespace) -> String {
    format!("another collection or view has the name {name} now; {}", rescue(name))
}

fn rescue(name: &Namespace) -> String {
    format!(
        "`tidemark restore --to POINT --include {0} --rename {0}=DB.NAME` puts a copy beside the others",
        name.as_argument()
    )
}

fn spec_of(end: &Option<End>) -> Option<&CollectionSpec> {
    end.as_ref().map(|end| &end.collection.spec)
}

fn shard_key_of(end: &Option<End>) -> Option<&bson::RawDocumentBuf> {
    Some(&end.as_ref()?.collection.sharding.as_ref()?.key)
}
