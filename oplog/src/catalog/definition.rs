//! What each command does to one collection's options and indexes.

use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{CollectionSpec, Result};

use crate::entry::{lacks, unknown};
use crate::{Command, Operation};

/// Fails if `operation` could not be folded into any collection.
pub(crate) fn check(command: Command<'_>, operation: &Operation<'_>) -> Result<()> {
    let namespace = operation.namespace();
    let options = RawDocumentBuf::new();
    change(&mut CollectionSpec { namespace, id: None, options, indexes: Vec::new() }, command, operation)
}

pub(super) fn change(
    spec: &mut CollectionSpec,
    command: Command<'_>,
    operation: &Operation<'_>,
) -> Result<()> {
    let object = operation.object;
    match command {
        Command::Create => create(spec, object),
        Command::Modify => raw::elements(object).skip(1).try_for_each(|option| modify(spec, option?)),
        Command::CreateIndex => add_index(spec, raw::without(object, &["createIndexes"])?),
        Command::CommitIndexBuild => {
            let indexes = raw::field(object, "indexes")?.ok_or_else(|| lacks("the indexes of a build"))?;
            raw::elements(indexes.value).try_for_each(|index| add_index(spec, raw::to_owned(index?.value)?))
        }
        Command::DropIndex => {
            let name = raw::field(object, "index")?.and_then(|name| name.as_str());
            match name.ok_or_else(|| lacks("the name of a dropped index"))? {
                "*" => spec.indexes.retain(|index| {
                    name_of(index) == Some("_id_") || index.get_bool("clustered").unwrap_or(false)
                }),
                name => spec.indexes.retain(|index| name_of(index) != Some(name)),
            }
            Ok(())
        }
        Command::Truncate => Err(unknown(format_args!("truncateRange on {}", spec.namespace))),
        Command::Drop | Command::DropDatabase | Command::Rename(..) | Command::Empty => Ok(()),
    }
}

fn create(spec: &mut CollectionSpec, command: &[u8]) -> Result<()> {
    spec.options = raw::without(command, &["create", "idIndex"])?;
    spec.indexes.clear();
    if let Some(index) = raw::field(command, "idIndex")? {
        spec.indexes.push(raw::to_owned(index.value)?);
    } else if let Some(index) = raw::field(command, "clusteredIndex")?.and_then(|index| index.as_document()) {
        let mut index = raw::to_owned(index)?;
        raw::field(command, "collation")?.map(|collation| set(&mut index, collation)).transpose()?;
        set_all(&mut index, &rawdoc! { "clustered": true })?;
        spec.indexes.push(index);
    }
    Ok(())
}

fn name_of(index: &RawDocumentBuf) -> Option<&str> {
    raw::field(index.as_bytes(), "name").ok()??.as_str()
}

fn add_index(spec: &mut CollectionSpec, index: RawDocumentBuf) -> Result<()> {
    let name = name_of(&index).ok_or_else(|| unknown("an index with no name"))?;
    spec.indexes.retain(|other| name_of(other) != Some(name));
    spec.indexes.push(index);
    Ok(())
}

/// One option of `collMod`.
fn modify(spec: &mut CollectionSpec, option: Element<'_>) -> Result<()> {
    let options = &mut spec.options;
    match option.name {
        b"index" => modify_index(spec, option.value),
        b"timeseries" => modify_time_series(options, option.value),
        b"validator" | b"validationLevel" | b"validationAction" => {
            set_or_remove(options, option, raw::elements(option.value).next().is_some())?;
            // Once any of the three has been changed, the server lists the defaults too.
            for default in
                raw::elements(rawdoc! { "validationLevel": "strict", "validationAction": "error" }.as_bytes())
            {
                let default = default?;
                if raw::field(options.as_bytes(), &String::from_utf8_lossy(default.name))?.is_none() {
                    set(options, default)?;
                }
            }
            Ok(())
        }
        b"expireAfterSeconds" => set_or_remove(options, option, option.as_str() != Some("off")),
        b"recordPreImages" | b"recordIdsReplicated" => set_or_remove(options, option, option.is_true()),
        b"changeStreamPreAndPostImages" => {
            let is_on = raw::field(option.value, "enabled")?.is_some_and(|enabled| enabled.is_true());
            if is_on {
                remove(options, b"recordPreImages")?;
            }
            set_or_remove(options, option, is_on)
        }
        b"cappedSize" => set(options, Element { name: b"size", ..option }),
        b"cappedMax" if option.as_integer().is_some_and(|max| max <= 0) => {
            set_all(options, &rawdoc! { "max": i32::MAX })
        }
        b"cappedMax" => set(options, Element { name: b"max", ..option }),
        // Flags that a server works out for itself, and arguments that are no options.
        b"timeseriesBucketsMayHaveMixedSchemaData"
        | b"timeseriesBucketingParametersHaveChanged"
        | b"_removeLegacyTimeseriesBucketingParametersHaveChanged"
        | b"usePowerOf2Sizes"
        | b"noPadding"
        | b"collectionUUID"
        | b"isTimeseriesNamespace"
        | b"dryRun"
        | b"rawData"
        | b"writeConcern"
        | b"comment" => Ok(()),
        name => Err(unknown_option(name)),
    }
}

fn modify_index(spec: &mut CollectionSpec, change: &[u8]) -> Result<()> {
    let (name, pattern) = (raw::field(change, "name")?, raw::field(change, "keyPattern")?);
    let is_it = |index: &&mut RawDocumentBuf| match (name, pattern) {
        (Some(name), _) => name_of(index) == name.as_str(),
        (None, pattern) => {
            index.get_document("key").ok().map(|key| key.as_bytes()) == pattern.map(|key| key.value)
        }
    };
    // The copy lacks an index that a later entry drops.
    let mut absent = RawDocumentBuf::new();
    let index = spec.indexes.iter_mut().find(is_it).unwrap_or(&mut absent);
    for option in raw::elements(change) {
        let option = option?;
        match option.name {
            b"name" | b"keyPattern" => {}
            b"expireAfterSeconds" => set(index, option)?,
            b"hidden" | b"prepareUnique" => set_or_remove(index, option, option.is_true())?,
            b"unique" if option.is_true() => {
                set(index, option)?;
                remove(index, b"prepareUnique")?;
            }
            b"forceNonUnique" if option.is_true() => remove(index, b"unique")?,
            b"unique" | b"forceNonUnique" => {}
            name => return Err(unknown_option(name)),
        }
    }
    Ok(())
}

fn modify_time_series(options: &mut RawDocumentBuf, change: &[u8]) -> Result<()> {
    let Some(current) = raw::field(options.as_bytes(), "timeseries")? else { return Ok(()) };
    let mut series = raw::to_owned(current.value)?;
    for option in raw::elements(change) {
        let option = option?;
        match option.name {
            b"granularity" => {
                let span_seconds = match option.as_str() {
                    Some("seconds") => 3600,
                    Some("minutes") => 24 * 3600,
                    Some("hours") => 30 * 24 * 3600,
                    other => return Err(unknown(format_args!("the granularity {other:?}"))),
                };
                remove(&mut series, b"bucketRoundingSeconds")?;
                set_all(&mut series, &rawdoc! { "bucketMaxSpanSeconds": span_seconds })?;
            }
            b"bucketMaxSpanSeconds" | b"bucketRoundingSeconds" => remove(&mut series, b"granularity")?,
            name => return Err(unknown_option(name)),
        }
        set(&mut series, option)?;
    }
    set(options, Element { kind: kind::DOCUMENT, name: b"timeseries", value: series.as_bytes() })
}

fn unknown_option(name: &[u8]) -> tidemark_model::Error {
    unknown(format_args!("collMod with the option {:?}", String::from_utf8_lossy(name)))
}

fn set(document: &mut RawDocumentBuf, field: Element<'_>) -> Result<()> {
    set_or_remove(document, field, true)
}

fn set_all(document: &mut RawDocumentBuf, fields: &RawDocumentBuf) -> Result<()> {
    raw::elements(fields.as_bytes()).try_for_each(|field| set(document, field?))
}

fn remove(document: &mut RawDocumentBuf, name: &[u8]) -> Result<()> {
    set_or_remove(document, Element { kind: kind::NULL, name, value: &[] }, false)
}

/// A field that is set keeps its place, if it has one.
fn set_or_remove(document: &mut RawDocumentBuf, field: Element<'_>, is_set: bool) -> Result<()> {
    let mut out = Vec::new();
    let mut pending = is_set.then_some(field);
    let start = raw::open_document(&mut out);
    for own in raw::elements(document.as_bytes()) {
        let own = own?;
        if let Some(kept) = if own.name == field.name { pending.take() } else { Some(own) } {
            raw::push_element(&mut out, kept.kind, kept.name, kept.value);
        }
    }
    if let Some(field) = pending {
        raw::push_element(&mut out, field.kind, field.name, field.value);
    }
    raw::close_document(&mut out, start);
    *document = RawDocumentBuf::from_bytes(out)?;
    Ok(())
}
