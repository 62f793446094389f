//! A collection's `metadata.json`, which an archive holds as a string.

use std::fmt::Display;

use bson::{Bson, RawArrayBuf, RawDocumentBuf, raw::cstr, rawdoc};
use serde_json::{Value, json};
use tidemark_model::json::JsonWriter;
use tidemark_model::{CollectionId, CollectionSpec, Error, Namespace, Result, raw};

use super::series;

/// Parsed JSON can take this many times the bytes of its text.
const PARSED_GROWTH: usize = 128;
/// Metadata of up to this size is accepted, however small the budget.
const TEXT_BYTES_ALWAYS: usize = 512 << 10;

/// The longest JSON text that can be parsed in `memory_bytes`.
#[derive(Clone, Copy)]
pub struct TextLimit(pub usize);

impl TextLimit {
    pub fn within(memory_bytes: usize) -> Self {
        Self(TEXT_BYTES_ALWAYS.max(memory_bytes / PARSED_GROWTH))
    }

    pub fn check(self, text: &[u8], name: impl Display) -> Result<()> {
        if text.len() <= self.0 {
            return Ok(());
        }
        Err(Error::refused(format!("{name} is longer than the limit of {} KiB", self.0 >> 10)).with_hint(
            format!("raise --memory: the limit on one collection's metadata is 1/{PARSED_GROWTH} of it"),
        ))
    }
}

/// What mongodump records of a collection, in the terms that users know a time series by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub options: RawDocumentBuf,
    pub indexes: Vec<RawDocumentBuf>,
    pub id: Option<CollectionId>,
    /// Old dumps lack it.
    pub name: Option<String>,
}

impl Metadata {
    /// Reads canonical Extended JSON, and the plain numbers of old dumps.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let mut json = parse_json(text)?;
        let fields = json.as_object_mut().ok_or_else(|| Error::damaged("it is not a JSON object"))?;
        let mut take = |name: &str| fields.get_mut(name).map(Value::take).filter(|value| !value.is_null());
        // Very old servers kept the `create` command itself as the options.
        let options = take("options").map(|options| to_bson(options, &["create"])).transpose()?;
        let indexes = match take("indexes") {
            None => Vec::new(),
            Some(Value::Array(indexes)) => indexes.into_iter().map(parse_index).collect::<Result<_>>()?,
            Some(_) => return Err(Error::damaged("its indexes are not a list")),
        };
        let mut text = |name: &str| Some(take(name)?.as_str()?.to_owned()).filter(|text| !text.is_empty());
        let id = text("uuid").map(CollectionId::try_from).transpose()?;
        Ok(Self { options: options.unwrap_or_default(), indexes, id, name: text("collectionName") })
    }

    pub fn of(spec: &CollectionSpec) -> Result<Self> {
        let name = Some(spec.namespace.logical().collection().to_owned());
        if !spec.is_time_series() {
            return Ok(Self {
                options: spec.options.clone(),
                indexes: spec.indexes.clone(),
                id: spec.id,
                name,
            });
        }
        let (options, indexes) = series::as_users_see(spec)?;
        Ok(Self { options, indexes, id: None, name })
    }

    /// `collection`, `view` or `timeseries`.
    pub fn kind(&self) -> &'static str {
        let has = |option| matches!(raw::field(self.options.as_bytes(), option), Ok(Some(_)));
        match (has("timeseries"), has("viewOn")) {
            (true, _) => "timeseries",
            (_, true) => "view",
            _ => "collection",
        }
    }

    pub fn to_json(&self) -> Result<String> {
        let mut document = RawDocumentBuf::new();
        if !self.options.is_empty() {
            document.append(cstr!("options"), &self.options);
        }
        document.append(cstr!("indexes"), self.indexes.iter().cloned().collect::<RawArrayBuf>());
        if let Some(id) = self.id {
            document.append(cstr!("uuid"), id.to_string());
        }
        document.append(cstr!("collectionName"), self.name.as_deref().unwrap_or_default());
        document.append(cstr!("type"), self.kind());
        let mut writer = JsonWriter::default();
        writer.document(document.as_bytes())?;
        String::from_utf8(writer.text).map_err(Error::failed)
    }

    /// The definition as a backup holds it. A collection's id is `None` where the dump has none.
    pub fn into_spec(mut self, namespace: Namespace) -> Result<CollectionSpec> {
        if self.kind() == "timeseries" || namespace.is_buckets() {
            return series::as_buckets(namespace.buckets(), &self.options, &self.indexes);
        }
        let is_id_index = |index: &RawDocumentBuf| index.get_str("name").is_ok_and(|name| name == "_id_");
        let is_clustered = raw::field(self.options.as_bytes(), "clusteredIndex")?.is_some();
        if self.kind() == "collection" && !is_clustered && !self.indexes.iter().any(is_id_index) {
            let mut index = rawdoc! { "v": 2, "key": { "_id": 1 }, "name": "_id_" };
            if let Ok(collation) = self.options.get_document("collation") {
                index.append(cstr!("collation"), collation);
            }
            self.indexes.insert(0, index);
        }
        Ok(CollectionSpec { namespace, id: self.id, options: self.options, indexes: self.indexes })
    }
}

/// Reads JSON that an editor may have saved with a byte order mark.
pub fn parse_json(text: &[u8]) -> Result<Value> {
    serde_json::from_slice(text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text)).map_err(Error::damaged)
}

fn parse_index(index: Value) -> Result<RawDocumentBuf> {
    // Servers before 4.4 put the collection's name in, which would undo a rename.
    let index = to_bson(index, &["ns"])?;
    if index.get_str("name").is_err() || index.get_document("key").is_err() {
        return Err(Error::damaged("an index has no name or no key"));
    }
    Ok(index)
}

fn to_bson(mut json: Value, left_out: &[&str]) -> Result<RawDocumentBuf> {
    modernise(&mut json);
    let Bson::Document(document) = Bson::try_from(json).map_err(Error::damaged)? else {
        return Err(Error::damaged("options or an index are not a JSON object"));
    };
    raw::without(RawDocumentBuf::try_from(&document)?.as_bytes(), left_out)
}

/// Rewrites the forms that only the first version of Extended JSON has.
fn modernise(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(modernise),
        Value::Object(fields) => match (fields.get("$binary"), fields.get("$type"), fields.get("$date")) {
            (Some(Value::String(content)), Some(subtype), _) => {
                *json = json!({ "$binary": { "base64": content, "subType": subtype } });
            }
            (_, _, Some(Value::Number(millis))) => {
                *json = json!({ "$date": { "$numberLong": millis.to_string() } });
            }
            _ => fields.values_mut().for_each(modernise),
        },
        _ => {}
    }
}
