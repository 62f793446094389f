//! Converts between two definitions of a time series: a dump has the user's, and a backup
//! that of the buckets.

use bson::raw::{CStr, cstr};
use bson::{RawBsonRef, RawDocumentBuf};
use tidemark_model::{BUCKET_OPTIONS, CollectionSpec, Error, Namespace, Result, raw};

const ORIGINAL: &str = "originalSpec";
const FILTER: &str = "partialFilterExpression";
/// An index's original spec may lack these: the server adds the version, and `collMod` changes the others.
const CHANGEABLE: [&str; 3] = ["hidden", "expireAfterSeconds", "2dsphereIndexVersion"];

struct Fields<'a> {
    time: &'a str,
    meta: Option<&'a str>,
}

impl<'a> Fields<'a> {
    fn of(namespace: &Namespace, options: &'a RawDocumentBuf) -> Result<Self> {
        let name = |path| Ok::<_, Error>(raw::path(options.as_bytes(), path)?.and_then(|name| name.as_str()));
        let time = name("timeseries.timeField")?.ok_or_else(|| {
            Error::damaged(format!("the buckets {namespace} have no definition as a time series"))
        })?;
        Ok(Self { time, meta: name("timeseries.metaField")? })
    }
}

/// What follows `field` in `path`, if the path is that field or lies inside it.
fn within<'a>(path: &'a str, field: &str) -> Option<&'a str> {
    path.strip_prefix(field).filter(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn append(document: &mut RawDocumentBuf, name: &str, value: RawBsonRef<'_>) -> Result<()> {
    document.append(<&CStr>::try_from(name)?, value);
    Ok(())
}

/// `index` with another key, and without the fields in `left_out`.
fn with_key(index: &RawDocumentBuf, key: &RawDocumentBuf, left_out: &[&str]) -> Result<RawDocumentBuf> {
    let mut changed = RawDocumentBuf::new();
    for field in index {
        match field? {
            (name, _) if name == "key" => changed.append(name, key),
            (name, value) if !left_out.contains(&name.as_str()) => changed.append(name, value),
            _ => {}
        }
    }
    Ok(changed)
}

/// The definition of the buckets of the time series that has these options and indexes.
pub fn as_buckets(
    namespace: Namespace,
    options: &RawDocumentBuf,
    indexes: &[RawDocumentBuf],
) -> Result<CollectionSpec> {
    let fields = Fields::of(&namespace, options)?;
    let indexes = indexes.iter().map(|index| bucket_index(index, &fields)).collect::<Result<_>>()?;
    let mut options = raw::without(options.as_bytes(), BUCKET_OPTIONS)?;
    options.append(cstr!("clusteredIndex"), true);
    Ok(CollectionSpec { namespace, id: None, options, indexes })
}

/// A filter stays only in the original spec, from which a restore then has the server translate it.
fn bucket_index(index: &RawDocumentBuf, fields: &Fields<'_>) -> Result<RawDocumentBuf> {
    let mut key = RawDocumentBuf::new();
    let mut keeps_original = index.get(FILTER)?.is_some();
    for part in index.get_document("key")? {
        let (path, direction) = part?;
        let path = path.as_str();
        if let Some(rest) = fields.meta.and_then(|meta| within(path, meta)) {
            append(&mut key, &format!("meta{rest}"), direction)?;
            continue;
        }
        keeps_original |= path != fields.time;
        let bounds = match direction {
            RawBsonRef::String(kind) => {
                append(&mut key, &format!("data.{path}"), RawBsonRef::String(&format!("{kind}_bucket")))?;
                continue;
            }
            RawBsonRef::Int32(..0) | RawBsonRef::Int64(..0) | RawBsonRef::Double(..0.0) => ["max", "min"],
            _ => ["min", "max"],
        };
        for bound in bounds {
            append(&mut key, &format!("control.{bound}.{path}"), direction)?;
        }
    }
    let mut translated = with_key(index, &key, &[FILTER])?;
    if keeps_original {
        append(&mut translated, ORIGINAL, index.into())?;
    }
    Ok(translated)
}

/// The options and indexes of the time series whose buckets `spec` defines.
pub fn as_users_see(spec: &CollectionSpec) -> Result<(RawDocumentBuf, Vec<RawDocumentBuf>)> {
    let fields = Fields::of(&spec.namespace, &spec.options)?;
    let indexes = spec.indexes.iter().map(|index| user_index(index, &fields)).collect::<Result<_>>()?;
    Ok((raw::without(spec.options.as_bytes(), BUCKET_OPTIONS)?, indexes))
}

fn user_index(index: &RawDocumentBuf, fields: &Fields<'_>) -> Result<RawDocumentBuf> {
    if let Ok(original) = index.get_document(ORIGINAL) {
        let mut original = raw::without(original.as_bytes(), &CHANGEABLE)?;
        for name in CHANGEABLE {
            index.get(name)?.map(|value| append(&mut original, name, value)).transpose()?;
        }
        return Ok(original);
    }
    let mut key = RawDocumentBuf::new();
    for part in index.get_document("key")? {
        let (path, direction) = part?;
        let path = path.as_str();
        let measured =
            ["control.min.", "control.max.", "data."].iter().find_map(|start| path.strip_prefix(start));
        let path = match (fields.meta, within(path, "meta")) {
            (Some(meta), Some(rest)) => format!("{meta}{rest}"),
            _ => measured.unwrap_or(path).to_owned(),
        };
        let kind = direction.as_str().and_then(|kind| kind.strip_suffix("_bucket"));
        if key.get(&path)?.is_none() {
            append(&mut key, &path, kind.map_or(direction, RawBsonRef::String))?;
        }
    }
    with_key(index, &key, &[])
}
