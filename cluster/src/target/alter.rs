//! Changes the options, the indexes and the name of a collection that keeps its documents.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::raw::{self, Element};
use tidemark_model::{Definition, Error, Index, Layout, Namespace, Result, order};

use super::{INDEX_NOT_FOUND, Target};
use crate::code;

const EXPIRY: &str = "expireAfterSeconds";

/// What turns one definition into another without loading the documents again.
#[derive(Clone, Debug)]
pub struct Alteration {
    /// What it does, in words.
    pub steps: Vec<String>,
    /// An option that differs, and that only loading the collection again can change.
    pub fixed_option: Option<String>,
    /// Whether the server will go on listing the defaults of validation, which the wanted definition lacks.
    pub lists_defaults: bool,
    namespace: Namespace,
    dropped: Vec<String>,
    /// Indexes that support the shard key, and so can be dropped only after another is built.
    dropped_last: Vec<String>,
    built: Vec<Index>,
    /// The arguments of each `collMod` of an index or of the expiry.
    modified: Vec<RawDocumentBuf>,
    /// The arguments of the `collMod` of other options.
    options: RawDocumentBuf,
}

impl Alteration {
    pub fn between(
        live: &Definition,
        wanted: &Definition,
        shard_key: Option<&RawDocumentBuf>,
    ) -> Result<Self> {
        let mut alteration = Self {
            steps: Vec::new(),
            fixed_option: None,
            lists_defaults: false,
            namespace: wanted.namespace.clone(),
            dropped: Vec::new(),
            dropped_last: Vec::new(),
            built: Vec::new(),
            modified: Vec::new(),
            options: RawDocumentBuf::new(),
        };
        alteration.compare_options(live, wanted)?;
        for index in &live.indexes {
            alteration.compare_index(index, wanted, shard_key.is_some_and(|key| index.supports(key)));
        }
        for index in &wanted.indexes {
            let is_kept = live.indexes.iter().any(|own| own.name == index.name)
                && !alteration.dropped.contains(&index.name);
            if !is_kept {
                alteration.steps.push(format!(
                    "build the index {} of {}",
                    index.name,
                    wanted.namespace.logical()
                ));
                alteration.built.push(index.clone());
            }
        }
        Ok(alteration)
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether it adds anything that the server may refuse.
    pub fn adds_anything(&self) -> bool {
        !self.built.is_empty() || !self.options.is_empty()
    }

    /// The rights that it needs.
    pub fn actions(&self) -> Vec<&'static str> {
        let needs = [
            ("dropIndex", !self.dropped.is_empty() || !self.dropped_last.is_empty()),
            ("createIndex", !self.built.is_empty()),
            ("collMod", !self.modified.is_empty() || !self.options.is_empty()),
        ];
        needs.into_iter().filter_map(|(action, is_needed)| is_needed.then_some(action)).collect()
    }

    fn compare_options(&mut self, live: &Definition, wanted: &Definition) -> Result<()> {
        // The options that `collMod` takes, each with the value that stands for its absence.
        let defaults = rawdoc! {
            "validator": {},
            "validationLevel": "strict",
            "validationAction": "error",
            "changeStreamPreAndPostImages": { "enabled": false },
            "recordPreImages": false,
        };
        let collection = wanted.namespace.logical();
        let mut changed = Vec::new();
        let names: BTreeSet<String> = live.option_names().into_iter().chain(wanted.option_names()).collect();
        for name in names.iter().filter(|name| *name != EXPIRY) {
            let default = raw::field(defaults.as_bytes(), name)?;
            let new = wanted.option(name).or(default);
            self.lists_defaults |= name.starts_with("validation") && wanted.option(name).is_none();
            if is_same(live.option(name).or(default), new) {
                continue;
            }
            if default.is_none() {
                self.fixed_option = Some(name.clone());
                continue;
            }
            self.lists_defaults |= name.starts_with("validat")
                && ["validationLevel", "validationAction"].iter().any(|name| wanted.option(name).is_none());
            self.steps.push(format!("set the option {name} of {collection}"));
            changed.extend(new.map(Ok));
        }
        self.options = raw::document_of(changed)?;
        if live.expiry != wanted.expiry {
            self.steps.push(format!("set the expiry (TTL) of {collection}"));
            self.modified.push(match wanted.expiry {
                Some(seconds) => rawdoc! { "expireAfterSeconds": seconds },
                None => rawdoc! { "expireAfterSeconds": "off" },
            });
        }
        Ok(())
    }

    fn compare_index(&mut self, live: &Index, wanted: &Definition, is_for_shard_key: bool) {
        let what = format!("the index {} of {}", live.name, wanted.namespace.logical());
        let new = wanted.indexes.iter().find(|index| index.name == live.name);
        let Some(new) = new.filter(|new| is_modifiable(live, new)) else {
            match (new, is_for_shard_key) {
                // The index would have to be dropped before it is rebuilt, but the shard key needs it.
                (Some(new), true) => {
                    let field = differing_fields(live, new).pop().unwrap_or_default();
                    self.fixed_option =
                        Some(format!("{} of the index {}", String::from_utf8_lossy(field), live.name));
                    return;
                }
                (None, true) => self.dropped_last.push(live.name.clone()),
                (_, false) => self.dropped.push(live.name.clone()),
            }
            self.steps.push(format!("drop {what}"));
            return;
        };
        let is_hidden = |index: &Index| index.spec.get_bool("hidden").unwrap_or(false);
        if is_hidden(live) != is_hidden(new) {
            self.steps.push(format!("{} {what}", if is_hidden(new) { "hide" } else { "unhide" }));
            self.modified.push(rawdoc! { "index": { "name": &*new.name, "hidden": is_hidden(new) } });
        }
        if let Some(seconds) = new.expiry().filter(|_| new.expiry() != live.expiry()) {
            self.steps.push(format!("set the expiry (TTL) of {what}"));
            self.modified.push(rawdoc! { "index": { "name": &*new.name, "expireAfterSeconds": seconds } });
        }
    }
}

/// Compares by value, since servers keep a number in whichever type they choose.
fn is_same(one: Option<Element<'_>>, other: Option<Element<'_>>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => order::compare(one, other).is_ok_and(|order| order.is_eq()),
        _ => one.is_none() && other.is_none(),
    }
}

/// Whether `collMod` turns one index into the other. It cannot take an expiry away, nor add one on every server.
pub fn is_modifiable(live: &Index, new: &Index) -> bool {
    live.expiry().is_some() == new.expiry().is_some()
        && differing_fields(live, new).iter().all(|name| [b"hidden", EXPIRY.as_bytes()].contains(name))
}

/// The fields in which the specs of two indexes differ.
pub fn differing_fields<'a>(one: &'a Index, other: &'a Index) -> Vec<&'a [u8]> {
    let mut values: BTreeMap<&[u8], [Option<Element<'_>>; 2]> = BTreeMap::new();
    for (side, index) in [one, other].into_iter().enumerate() {
        for field in raw::elements(index.spec.as_bytes()).flatten() {
            values.entry(field.name).or_default()[side] = Some(field);
        }
    }
    values.into_iter().filter(|(_, [one, other])| !is_same(*one, *other)).map(|(name, _)| name).collect()
}

impl Target {
    /// The steps that run before the documents change, since an index could refuse or expire them.
    pub async fn begin_alteration(&self, alteration: &Alteration) -> Result<()> {
        self.drop_indexes(&alteration.namespace, &alteration.dropped).await?;
        for arguments in &alteration.modified {
            self.modify(&alteration.namespace, arguments).await?;
        }
        Ok(())
    }

    /// The steps that run after the documents have changed.
    pub async fn finish_alteration(&self, alteration: &Alteration) -> Result<()> {
        if !alteration.options.is_empty() {
            self.modify(&alteration.namespace, &alteration.options).await?;
        }
        self.create_indexes(&alteration.namespace, &Vec::from_iter(&alteration.built)).await?;
        self.drop_indexes(&alteration.namespace, &alteration.dropped_last).await
    }

    /// Gives an index an expiry without building it again. It needs MongoDB 5.1.
    pub async fn add_index_expiry(&self, namespace: &Namespace, index: &str, seconds: i64) -> Result<()> {
        let seconds = i32::try_from(seconds).unwrap_or(i32::MAX);
        self.modify(namespace, &rawdoc! { "index": { "name": index, "expireAfterSeconds": seconds } }).await
    }

    async fn drop_indexes(&self, namespace: &Namespace, indexes: &[String]) -> Result<()> {
        let name = namespace.logical();
        for index in indexes {
            let command = rawdoc! { "dropIndexes": name.collection(), "index": &**index };
            match self.write(name.database(), command).await {
                Err(error) if error.server_code() != Some(INDEX_NOT_FOUND) => {
                    return Err(error.context(format!("cannot drop the index {index} of {name}")));
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn modify(&self, namespace: &Namespace, arguments: &RawDocumentBuf) -> Result<()> {
        let name = namespace.logical();
        let head = rawdoc! { "collMod": name.collection() };
        let command =
            raw::document_of(raw::elements(head.as_bytes()).chain(raw::elements(arguments.as_bytes())))?;
        let failure = |error: Error| error.context(format!("cannot change the options of {name}"));
        self.write(name.database(), command).await.map(drop).map_err(failure)
    }

    /// Fails if a collection has the name `to`.
    pub async fn rename(&self, from: &Namespace, to: &Namespace) -> Result<()> {
        let command = rawdoc! { "renameCollection": from.to_string(), "to": to.to_string() };
        let Err(error) = self.write("admin", command).await else { return Ok(()) };
        // After a lost reply, the second attempt finds the work done.
        let is_done = error.server_code() == Some(code::NAMESPACE_NOT_FOUND)
            && !self.collections(to.database(), rawdoc! { "name": to.collection() }).await?.is_empty();
        if is_done { Ok(()) } else { Err(error.context(format!("cannot rename {from} to {to}"))) }
    }

    /// `None` for a collection that is not sharded.
    pub async fn shard_key(&self, namespace: &Namespace) -> Result<Option<RawDocumentBuf>> {
        if self.connection.layout() != Layout::Sharded {
            return Ok(None);
        }
        // A time series is tracked under either of its names.
        let names = rawdoc! { "$in": [namespace.to_string(), namespace.logical().to_string()] };
        let find =
            rawdoc! { "find": "collections", "filter": { "_id": names, "unsplittable": { "$ne": true } } };
        let entries =
            self.connection.backoff().retry(|| self.connection.query("config", find.clone())).await?;
        entries.first().map(|entry| Ok(entry.get_document("key")?.to_owned())).transpose()
    }
}
