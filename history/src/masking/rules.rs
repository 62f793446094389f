//! All filters and masks of one command.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use tidemark_model::{CollectionSpec, Error, Purpose, Result, Selection};
use tidemark_storage::Repository;

use super::collection::CollectionRules;
use super::parse::{Filter, Mask, Rule};
use super::pseudonym::Pseudonyms;

const KEY_BYTES_MIN: usize = 16;
const KEY_BYTES_MAX: usize = 64 << 10;

/// Which documents a copy gets, and which of their values it must not see. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Masking {
    /// Each is `PATTERN:JSON`: of the matching collections, only the documents that match the query.
    pub filters: Vec<String>,
    /// Each is `PATTERN:PATH=RULE`. The rules are `remove`, `null`, `set:JSON` and `pseudonym`.
    pub masks: Vec<String>,
    /// A file of at least 16 bytes. With the same file, pseudonyms are the same in every run.
    pub key_file: Option<PathBuf>,
}

impl Masking {
    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Fails if a filter or a mask cannot be read.
    pub fn validate(&self) -> Result<()> {
        self.filters.iter().try_for_each(|text| Filter::parse(text).map(drop))?;
        self.masks.iter().try_for_each(|text| Mask::parse(text).map(drop))
    }

    /// Whether another run would give other pseudonyms.
    #[doc(hidden)]
    pub fn differs_between_runs(&self) -> bool {
        let is_pseudonym = |text: &String| Mask::parse(text).is_ok_and(|mask| mask.rule == Rule::Pseudonym);
        self.key_file.is_none() && self.masks.iter().any(is_pseudonym)
    }

    /// Equal for rules that give the same documents with the same salt. It does not reveal the key.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> Result<String> {
        let key = self.key_file.as_deref().map(read_key).transpose()?;
        let key = key.map(|key| Pseudonyms::new(&key).fingerprint());
        let [filters, masks] = [&self.filters, &self.masks].map(BTreeSet::from_iter);
        let all = serde_json::to_vec(&(filters, masks, key)).map_err(Error::failed)?;
        Ok(format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&all)))
    }
}

/// A random salt that makes one run's pseudonyms unique. Without the repository it reveals nothing.
pub fn new_salt() -> Result<String> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Error::failed("the system gave no random numbers"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

pub struct Rules {
    filters: Vec<Arc<Filter>>,
    masks: Vec<Arc<Mask>>,
    pseudonyms: Arc<Pseudonyms>,
}

impl Rules {
    /// `query` is for every collection. With no key file, the key comes from `repository` and `salt`, so
    /// that a run can be continued though its key is stored nowhere.
    pub fn new(query: Option<&str>, masking: &Masking, repository: &Repository, salt: &str) -> Result<Self> {
        let key = match &masking.key_file {
            Some(file) => read_key(file)?,
            None => repository.pseudonym_key(salt),
        };
        Self::with_key(query, masking, &key)
    }

    pub(super) fn with_key(query: Option<&str>, masking: &Masking, key: &[u8]) -> Result<Self> {
        let filters = masking.filters.iter().map(|text| Filter::parse(text));
        let filters = query.map(Filter::of_all).into_iter().chain(filters);
        Ok(Self {
            filters: filters.map(|filter| filter.map(Arc::new)).collect::<Result<_>>()?,
            masks: masking.masks.iter().map(|text| Mask::parse(text).map(Arc::new)).collect::<Result<_>>()?,
            pseudonyms: Arc::new(Pseudonyms::new(key)),
        })
    }

    /// `None` if the documents of `spec` pass unchanged. Refuses rules that cannot be applied to it.
    pub fn of(&self, spec: &CollectionSpec) -> Result<Option<Arc<CollectionRules>>> {
        let filters = self.filters.iter().filter(|filter| reaches(&filter.collections, spec));
        let filters: Vec<_> = filters.cloned().collect();
        let masks: Vec<_> =
            self.masks.iter().filter(|mask| reaches(&mask.collections, spec)).cloned().collect();
        if filters.is_empty() && masks.is_empty() {
            return Ok(None);
        }
        CollectionRules::new(spec, filters, masks, Arc::clone(&self.pseudonyms)).map(Arc::new).map(Some)
    }

    /// Refuses a rule that matches none of `specs`, since the data that it was meant for would
    /// be copied as is.
    pub fn require_collections<'a>(
        &self,
        specs: impl Iterator<Item = &'a CollectionSpec> + Clone,
    ) -> Result<()> {
        let filters = self.filters.iter().filter_map(|filter| {
            Some((format!("the --where for {}", filter.text.as_ref()?), &filter.collections))
        });
        let masks = self.masks.iter().map(|mask| (mask.to_string(), &mask.collections));
        let mut all = filters.chain(masks);
        match all.find(|(_, collections)| !specs.clone().any(|spec| reaches(collections, spec))) {
            Some((rule, _)) => Err(Error::refused(format!("{rule} matches no selected collection")).with_hint(
                "it takes the names in the backup, before --rename, and no views; `tidemark show` lists them",
            )),
            None => Ok(()),
        }
    }

    /// A mask of the collection `before` whose path nothing masks in `after`.
    pub fn mask_lost(&self, before: &CollectionSpec, after: &CollectionSpec) -> Option<String> {
        let of = |spec| self.masks.iter().filter(move |mask| reaches(&mask.collections, spec));
        let mut lost = of(before).filter(|mask| !of(after).any(|other| mask.path.starts_with(&other.path)));
        lost.next().map(ToString::to_string)
    }

    /// Whether a mask changes what `spec` has at `path`.
    pub fn changes(&self, spec: &CollectionSpec, path: &[String]) -> bool {
        self.masks.iter().any(|mask| reaches(&mask.collections, spec) && mask.overlaps(path))
    }

    /// Refuses a mask that has matched no value so far: its path is most likely misspelt.
    pub fn require_values(&self) -> Result<()> {
        match self.masks.iter().find(|mask| !mask.has_matched.load(Ordering::Relaxed)) {
            Some(mask) => Err(Error::refused(format!("{mask} matches no value in the chosen documents"))
                .with_hint(
                    "names are case-sensitive, and a path goes through arrays without their positions",
                )),
            None => Ok(()),
        }
    }
}

/// Whether a rule for `collections` applies to `spec`. Queryable Encryption's state collections are exempt.
fn reaches(collections: &Selection, spec: &CollectionSpec) -> bool {
    spec.purpose() == Purpose::Data
        && !spec.is_view()
        && spec.namespace.encrypted_owner().is_none()
        && collections.contains(&spec.namespace)
}

/// Reads a key file, without the line end that editors add.
fn read_key(file: &Path) -> Result<Vec<u8>> {
    let mut key = Vec::new();
    let read =
        std::fs::File::open(file).and_then(|open| open.take(KEY_BYTES_MAX as u64 + 1).read_to_end(&mut key));
    read.map_err(|error| Error::usage(format!("cannot read the mask key {}: {error}", file.display())))?;
    let is_too_long = key.len() > KEY_BYTES_MAX;
    while key.pop_if(|last| matches!(*last, b'\n' | b'\r')).is_some() {}
    if is_too_long || key.len() < KEY_BYTES_MIN {
        return Err(Error::usage(format!(
            "the mask key {} must have from 16 bytes to 64 KiB",
            file.display()
        ))
        .with_hint("make one with `openssl rand -base64 32`"));
    }
    Ok(key)
}
