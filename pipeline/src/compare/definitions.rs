//! Compares options and indexes. It shares no code with the restore, whose mistakes it must find.

use std::collections::{BTreeMap, BTreeSet};

use tidemark_dump::Metadata;
use tidemark_model::json::describe;
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{CollectionSpec, Result, order};

/// Ignored options: servers list them inconsistently, or no longer support them.
const MEANINGLESS: &[&str] = &[
    "autoIndexId",
    "background",
    "dropDups",
    "flags",
    "idIndex",
    "noPadding",
    "ns",
    "recordIdsReplicated",
    "temp",
    "usePowerOf2Sizes",
    "uuid",
    "v",
];
/// Boolean options that old tools wrote as numbers, and for which absent means false.
const SWITCHES: &[&str] = &["capped", "hidden", "prepareUnique", "sparse", "unique"];
/// Options that are themselves sets of options, in no order.
const NESTED: &[&str] = &["clusteredIndex", "collation", "timeseries"];
const ON: Element<'static> = Element { kind: kind::BOOLEAN, name: b"", value: &[1] };

type Settings<'a> = BTreeMap<String, Element<'a>>;

/// One sentence for each difference.
pub fn differences(
    expected: &CollectionSpec,
    found: &CollectionSpec,
    ignore_expiry: bool,
) -> Result<Vec<String>> {
    let (expected, found) = (Metadata::of(expected)?, Metadata::of(found)?);
    if expected.kind() != found.kind() {
        return Ok(vec![format!(
            "it is a {} in the backup and a {} in the deployment",
            expected.kind(),
            found.kind()
        )]);
    }
    let mut lines = Vec::new();
    let mut compare = |owner: &str, expected: &[u8], found: &[u8]| -> Result<()> {
        let (expected, found) = (settings(expected, ignore_expiry)?, settings(found, ignore_expiry)?);
        for name in expected.keys().chain(found.keys()).collect::<BTreeSet<_>>() {
            let values = [expected.get(name).copied(), found.get(name).copied()];
            // By value: servers keep a size or a number of seconds in whichever type they choose.
            if !matches!(values, [Some(a), Some(b)] if order::compare(a, b)?.is_eq()) {
                let [was, is] = values.map(|value| value.map_or_else(|| "unset".into(), describe));
                lines.push(format!("{name}{owner} is {was} in the backup and {is} in the deployment"));
            }
        }
        Ok(())
    };
    compare("", expected.options.as_bytes(), found.options.as_bytes())?;
    let (expected, mut found) = (indexes(&expected)?, indexes(&found)?);
    let mut absent = Vec::new();
    for (name, index) in expected {
        match found.remove(name) {
            Some(other) => compare(&format!(" of the index {name}"), index, other)?,
            None => absent.push(format!("the index {name} is missing from the deployment")),
        }
    }
    lines.extend(absent);
    lines.extend(found.keys().map(|name| format!("the index {name} is not in the backup")));
    Ok(lines)
}

fn indexes(metadata: &Metadata) -> Result<BTreeMap<&str, &[u8]>> {
    metadata.indexes.iter().map(|index| Ok((index.get_str("name")?, index.as_bytes()))).collect()
}

fn settings(document: &[u8], ignore_expiry: bool) -> Result<Settings<'_>> {
    let mut settings = Settings::new();
    for field in raw::elements(document) {
        let field = field?;
        let name = String::from_utf8_lossy(field.name).into_owned();
        if NESTED.contains(&&*name) && field.kind == kind::DOCUMENT {
            for inner in raw::elements(field.value) {
                let inner = inner?;
                settings.insert(format!("{name}.{}", String::from_utf8_lossy(inner.name)), inner);
            }
        } else if SWITCHES.contains(&&*name) {
            settings.extend(field.is_true().then_some((name, ON)));
        } else if !(MEANINGLESS.contains(&&*name) || ignore_expiry && name == "expireAfterSeconds") {
            settings.insert(name, field);
        }
    }
    if settings.get("collation.locale").and_then(Element::as_str) == Some("simple") {
        settings.remove("collation.locale");
    }
    Ok(settings)
}
