//! Turns what a server listed of a collection into what `create` and `createIndexes` take.

use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{BUCKET_OPTIONS, CollectionSpec, Error, Namespace, Result};

const EXPIRY: &str = "expireAfterSeconds";
/// Listed by some servers, and refused or meaningless in `create`.
const UNCREATABLE_OPTIONS: &[&str] = &[
    "autoIndexId",
    "flags",
    "idIndex",
    "noPadding",
    "recordIdsReplicated",
    "temp",
    "usePowerOf2Sizes",
    "uuid",
];
/// Options that make no difference to which documents a collection holds, or to what they mean.
const STORAGE_OPTIONS: &[&str] = &["indexOptionDefaults", "storageEngine"];

/// A collection or view, ready to be created.
#[derive(Clone, Debug)]
pub struct Definition {
    /// For a time series, its buckets.
    pub namespace: Namespace,
    /// Without the `_id` index, which comes with the collection.
    pub indexes: Vec<Index>,
    /// The collection's own expiry in seconds, which `create` leaves out.
    pub expiry: Option<i64>,
    /// The names of indexes of a kind that no supported server builds.
    pub obsolete_indexes: Vec<String>,
    options: RawDocumentBuf,
    /// Only if it differs from the one that the server makes.
    id_index: Option<RawDocumentBuf>,
}

#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub spec: RawDocumentBuf,
    /// Whether `spec` names the fields of a time series' measurements, not those of its buckets.
    pub(super) is_in_series_fields: bool,
}

impl Definition {
    pub fn new(spec: &CollectionSpec) -> Result<Self> {
        let implied = if spec.is_time_series() { BUCKET_OPTIONS } else { &[] };
        let mut definition = Self {
            namespace: spec.namespace.clone(),
            indexes: Vec::new(),
            expiry: spec.option(EXPIRY).and_then(|seconds| seconds.as_integer()),
            obsolete_indexes: Vec::new(),
            options: raw::without(
                spec.options.as_bytes(),
                &[UNCREATABLE_OPTIONS, implied, &[EXPIRY]].concat(),
            )?,
            id_index: None,
        };
        for listed in &spec.indexes {
            let index = Index::new(listed, spec.option("collation").is_some())?;
            if index.name == "_id_" || index.is_set("clustered") {
                let is_old = index.field("v").and_then(|v| v.as_integer()) == Some(1);
                definition.id_index = is_old.then(|| rawdoc! { "v": 1, "key": { "_id": 1 }, "name": "_id_" });
            } else if index.key().any(|part| part.as_str() == Some("geoHaystack")) {
                definition.obsolete_indexes.push(index.name);
            } else {
                definition.indexes.push(index);
            }
        }
        Ok(definition)
    }

    /// Whether its inserts are checked against a rule that stored documents need not meet.
    pub fn validates(&self) -> bool {
        self.option("validator").is_some() || self.option("encryptedFields").is_some()
    }

    /// The first option in which `other` would hold or treat documents differently.
    pub fn differing_option(&self, other: &Self) -> Option<String> {
        if other.expiry.is_some() && other.expiry != self.expiry {
            return Some(EXPIRY.into());
        }
        let options =
            [self, other].into_iter().flat_map(|side| raw::elements(side.options.as_bytes()).flatten());
        options
            .map(|option| String::from_utf8_lossy(option.name).into_owned())
            .find(|name| !STORAGE_OPTIONS.contains(&&**name) && self.option(name) != other.option(name))
    }

    fn option(&self, name: &str) -> Option<Element<'_>> {
        raw::path(self.options.as_bytes(), name).ok().flatten()
    }

    pub(super) fn is_plain(&self) -> bool {
        self.options.is_empty() && self.id_index.is_none()
    }

    pub(super) fn create_command(&self) -> Result<RawDocumentBuf> {
        let mut head = rawdoc! { "create": self.namespace.logical().collection() };
        if let Some(index) = &self.id_index {
            head.append(cstr!("idIndex"), index.clone());
        }
        raw::document_of(raw::elements(head.as_bytes()).chain(raw::elements(self.options.as_bytes())))
    }

    /// The name of the index that newer servers give a time series, if this one lacks it.
    pub(super) fn unwanted_automatic_index(&self) -> Option<String> {
        let meta = self.option("timeseries.metaField")?.as_str()?;
        let name = format!("{meta}_1_{}_1", self.option("timeseries.timeField")?.as_str()?);
        self.indexes.iter().all(|index| index.name != name).then_some(name)
    }
}

impl Index {
    fn new(listed: &RawDocumentBuf, inherits_collation: bool) -> Result<Self> {
        const FILTER: &str = "partialFilterExpression";
        let field = |name| raw::path(listed.as_bytes(), name);
        // An imported time series has its filters only as the user wrote them.
        let is_untranslated =
            field("originalSpec.partialFilterExpression")?.is_some() && field(FILTER)?.is_none();
        let original = field("originalSpec")?.filter(|_| is_untranslated);
        let key = |spec| raw::field(spec, "key")?.ok_or_else(|| Error::damaged("an index has no key"));
        let source = original.map_or(listed.as_bytes(), |original| original.value);
        let key = raw::document_of(raw::elements(key(source)?.value).map(|part| part.map(modern_key_part)))?;
        let fields = raw::elements(source).filter_map(|field| match field {
            Ok(Element { name: b"ns", .. }) => None,
            Ok(field @ Element { name: b"v", .. }) if field.as_integer() == Some(0) => None,
            Ok(field @ Element { name: b"key", .. }) => Some(Ok(Element { value: key.as_bytes(), ..field })),
            field => Some(field),
        });
        let mut index = Self {
            name: listed.get_str("name")?.to_owned(),
            spec: raw::document_of(fields)?,
            is_in_series_fields: original.is_some(),
        };
        // What a listed index leaves unsaid, a new one would take from newer defaults.
        if inherits_collation && index.field("collation").is_none() {
            index.spec.append(cstr!("collation"), rawdoc! { "locale": "simple" });
        }
        if index.key().any(|part| part.as_str() == Some("2dsphere"))
            && index.field("2dsphereIndexVersion").is_none()
        {
            index.spec.append(cstr!("2dsphereIndexVersion"), 1);
        }
        Ok(index)
    }

    /// The seconds after which it deletes documents.
    pub fn expiry(&self) -> Option<i64> {
        self.field(EXPIRY)?.as_integer()
    }

    pub fn without_expiry(&self) -> Result<Self> {
        // `listIndexes` shows a time series' original spec, so that must lose the expiry too.
        let original = self.field("originalSpec");
        Ok(Self {
            name: self.name.clone(),
            spec: raw::without(original.map_or(self.spec.as_bytes(), |original| original.value), &[EXPIRY])?,
            is_in_series_fields: self.is_in_series_fields || original.is_some(),
        })
    }

    /// Whether it refuses some documents. With `prepareUnique`, stored ones may be among those.
    pub fn refuses_duplicates(&self) -> bool {
        self.is_set("unique") || self.is_set("prepareUnique")
    }

    /// Whether it can be the index of a collection that is sharded by `shard_key`.
    pub fn supports(&self, shard_key: &RawDocumentBuf) -> bool {
        let mut key = self.key();
        let is_same = |a: Element, b: Element| a.name == b.name && a.as_str() == b.as_str();
        raw::elements(shard_key.as_bytes())
            .flatten()
            .all(|part| key.next().is_some_and(|own| is_same(own, part)))
    }

    fn key(&self) -> impl Iterator<Item = Element<'_>> {
        raw::elements(self.field("key").map_or(&[], |key| key.value)).flatten()
    }

    fn field(&self, name: &str) -> Option<Element<'_>> {
        raw::field(self.spec.as_bytes(), name).ok().flatten()
    }

    fn is_set(&self, name: &str) -> bool {
        self.field(name).is_some_and(|option| option.is_true())
    }
}

/// Old servers took `0`, `""` or `true` for "ascending".
fn modern_key_part(part: Element<'_>) -> Element<'_> {
    let is_modern = match part.kind {
        kind::INT32 | kind::INT64 | kind::DOUBLE => part.value.iter().any(|&byte| byte != 0),
        kind::STRING => part.as_str() != Some(""),
        other => other == kind::DECIMAL,
    };
    if is_modern { part } else { Element { kind: kind::INT32, value: &[1, 0, 0, 0], ..part } }
}
