//! Turns what a server listed of a collection into what `create` and `createIndexes` take.

mod expiry;
mod translate;

use crate::raw::{self, Element};
use crate::{BUCKET_OPTIONS, CollectionSpec, Namespace, Result, order};
use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};

pub use expiry::Expiry;
pub use translate::Translation;
use translate::{EXPIRY, Translator, seconds};

const FILTER: &str = "partialFilterExpression";
/// Options that name the state collections of Queryable Encryption. They contain the collection's own name,
/// so they are left out and the server derives them.
const STATE_COLLECTIONS: &[&str] = &["eccCollection", "ecocCollection", "escCollection"];
/// Options that make no difference to which documents a collection holds, or to what they mean.
const STORAGE_OPTIONS: &[&str] = &["indexOptionDefaults", "storageEngine"];

/// A collection or view, ready to be created.
#[derive(Clone, Debug)]
pub struct Definition {
    /// For a time series, its buckets.
    pub namespace: Namespace,
    /// Without the `_id` index, which comes with the collection.
    pub indexes: Vec<Index>,
    /// The collection's own expiry in seconds, which is set apart from its other options.
    pub expiry: Option<i64>,
    /// How it differs from what was listed.
    pub translations: Vec<Translation>,
    options: RawDocumentBuf,
}

#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub spec: RawDocumentBuf,
    /// Whether `spec` names the fields of a time series' measurements, not those of its buckets.
    pub is_in_series_fields: bool,
}

impl Definition {
    pub fn new(spec: &CollectionSpec) -> Result<Self> {
        let implied = if spec.is_time_series() { BUCKET_OPTIONS } else { &[] };
        let mut translator = Translator::new(&spec.namespace);
        let listed = raw::without(spec.options.as_bytes(), &[implied, &[EXPIRY]].concat())?;
        let options = translator.options(listed.as_bytes())?;
        let mut indexes: Vec<Index> = Vec::new();
        for listed in &spec.indexes {
            let index = Index::new(listed, spec.option("collation").is_some(), &mut translator)?;
            let name = &index.name;
            let what = format!("the index {}", index.name);
            if name == "_id_" || index.is_set("clustered") {
                continue;
            } else if index.key().any(|part| part.as_str() == Some("geoHaystack")) {
                translator.note(name, &what, "servers no longer build geoHaystack indexes");
            } else if index.is_on_id_alone() {
                translator.note(name, &what, "it is the same as _id_");
            } else if let Some(twin) = indexes.iter().find(|other| other.is_twin_of(&index)) {
                translator.note(name, &what, &format!("it is the same as {}", twin.name));
            } else {
                indexes.push(index);
            }
        }
        let expiry = spec.option(EXPIRY).and_then(seconds);
        Ok(Self {
            namespace: spec.namespace.clone(),
            indexes,
            expiry,
            translations: translator.done,
            options,
        })
    }

    /// Equal for definitions that differ only in their names.
    pub fn fingerprint(&self) -> Vec<u8> {
        let specs = self.indexes.iter().map(|index| &index.spec).chain([&self.options]);
        let expiry = self.expiry.into_iter().flat_map(i64::to_le_bytes);
        specs.flat_map(|spec| spec.as_bytes().iter().copied()).chain(expiry).collect()
    }

    pub fn remove_options(&mut self, names: &[String]) -> Result<()> {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        self.expiry = self.expiry.filter(|_| !names.contains(&EXPIRY));
        self.options = raw::without(self.options.as_bytes(), &names)?;
        Ok(())
    }

    pub fn set_number(&mut self, option: &'static bson::raw::CStr, number: u64) -> Result<()> {
        self.options = raw::without(self.options.as_bytes(), &[option.as_str()])?;
        self.options.append(option, number as i64);
        Ok(())
    }

    pub fn option_names(&self) -> Vec<String> {
        let options = raw::elements(self.options.as_bytes()).flatten();
        let names = options.map(|option| String::from_utf8_lossy(option.name).into_owned());
        names.chain(self.expiry.map(|_| EXPIRY.into())).collect()
    }

    pub fn renamed(&self, name: &Namespace) -> Self {
        let namespace = if self.namespace.is_buckets() { name.buckets() } else { name.clone() };
        Self { namespace, ..self.clone() }
    }

    /// Whether its inserts are checked against a rule that stored documents need not meet.
    pub fn validates(&self) -> bool {
        // Under a constraint every stored document meets it, and the server refuses to bypass it.
        let is_constraint =
            self.option("validationLevel").and_then(|level| level.as_str()) == Some("constraint");
        !is_constraint && (self.option("validator").is_some() || self.option("encryptedFields").is_some())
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

    pub fn option(&self, name: &str) -> Option<Element<'_>> {
        raw::path(self.options.as_bytes(), name).ok().flatten()
    }

    /// Whether it has no options.
    pub fn is_plain(&self) -> bool {
        self.options.is_empty()
    }

    pub fn create_command(&self) -> Result<RawDocumentBuf> {
        let mut head = rawdoc! { "create": self.namespace.logical().collection() };
        if let Some(seconds) = self.expiry {
            head.append(cstr!("expireAfterSeconds"), seconds);
        }
        if let Some(fields) = self.option("encryptedFields") {
            head.append(cstr!("encryptedFields"), raw::without(fields.value, STATE_COLLECTIONS)?);
        }
        let options = raw::without(self.options.as_bytes(), &["encryptedFields"])?;
        raw::document_of(raw::elements(head.as_bytes()).chain(raw::elements(options.as_bytes())))
    }

    /// The name of the index that newer servers create on a time series, unless this
    /// definition has exactly that index.
    pub fn unwanted_automatic_index(&self) -> Option<String> {
        let meta = self.option("timeseries.metaField")?.as_str()?;
        let time = self.option("timeseries.timeField")?.as_str()?;
        let name = format!("{meta}_1_{time}_1");
        // Servers differ in the collation that they give it, and a user's index can have its name.
        let automatic_key = ["meta".to_owned(), format!("control.min.{time}"), format!("control.max.{time}")];
        let is_automatic = |index: &Index| {
            let mut fields = raw::elements(index.spec.as_bytes()).flatten();
            let key = index.key().map(|part| (part.name, part.as_integer()));
            index.name == name
                && fields.all(|field| matches!(field.name, b"name" | b"key"))
                && key.eq(automatic_key.iter().map(|path| (path.as_bytes(), Some(1))))
        };
        (!self.indexes.iter().any(is_automatic)).then_some(name)
    }
}

impl Index {
    fn new(listed: &RawDocumentBuf, inherits_collation: bool, translator: &mut Translator) -> Result<Self> {
        let field = |name| raw::path(listed.as_bytes(), name);
        // An imported time series has its filters only as the user wrote them.
        let is_untranslated =
            field("originalSpec.partialFilterExpression")?.is_some() && field(FILTER)?.is_none();
        let original = field("originalSpec")?.filter(|_| is_untranslated);
        let source = original.map_or(listed.as_bytes(), |original| original.value);
        let name = listed.get_str("name")?.to_owned();
        let mut index =
            Self { spec: translator.index(&name, source)?, name, is_in_series_fields: original.is_some() };
        // Spell out what the listed index omits, or the new index would get different defaults.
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
        seconds(self.field(EXPIRY)?)
    }

    /// The path of its first field.
    pub fn first_path(&self) -> String {
        self.key().next().map(|part| String::from_utf8_lossy(part.name).into_owned()).unwrap_or_default()
    }

    /// The filter of a partial index, unless it uses a collation or names measurement
    /// fields, not bucket fields.
    pub fn plain_filter(&self) -> Option<&[u8]> {
        let locale =
            raw::path(self.spec.as_bytes(), "collation.locale").ok()?.and_then(|locale| locale.as_str());
        let is_plain = !self.is_in_series_fields && locale.is_none_or(|locale| locale == "simple");
        self.field(FILTER)?.as_document().filter(|_| is_plain)
    }

    fn is_on_id_alone(&self) -> bool {
        let parts = self.key().map(|part| (part.name, part.as_integer()));
        parts.eq([(&b"_id"[..], Some(1))]) && self.field(FILTER).is_none() && self.expiry().is_none()
    }

    /// Whether a server treats the two as the same index. Old servers distinguished `1`, `1.0` and `true`.
    fn is_twin_of(&self, other: &Self) -> bool {
        let is_same = |name: &str| match (self.field(name), other.field(name)) {
            (Some(own), Some(its)) => order::compare(own, its).is_ok_and(|order| order.is_eq()),
            (own, its) => own.is_none() && its.is_none(),
        };
        ["key", "collation", FILTER, "wildcardProjection", "weights", EXPIRY].into_iter().all(is_same)
            && ["unique", "sparse"].into_iter().all(|name| self.is_set(name) == other.is_set(name))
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

    /// Whether it rejects duplicate keys. With `prepareUnique`, the stored documents may include duplicates.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constraint_is_never_bypassed() {
        let validates = |level: &str| {
            let options = rawdoc! { "validator": { "a": 1 }, "validationLevel": level };
            let spec = CollectionSpec {
                namespace: Namespace::new("d", "c"),
                id: None,
                options,
                indexes: Vec::new(),
            };
            Definition::new(&spec).unwrap().validates()
        };
        assert!(validates("strict") && !validates("constraint"));
    }
}
