//! An `_id` as a user types it.

use bson::{Bson, RawDocumentBuf, doc, oid::ObjectId};
use tidemark_model::{Error, Result, raw};
use tidemark_oplog::push_key;

/// Reads Extended JSON, `ObjectId("…")` and `UUID("…")` as mongosh prints them, or a bare word. 24 hex digits may be
/// an object id or a string, so the result is a list of `{_id: …}`.
pub fn parse(text: &str) -> Result<Vec<RawDocumentBuf>> {
    let text = text.trim();
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::usage(format!("--id is not an _id in JSON: {cause}"))
            .with_hint(r#"for example 42, '"alice"', '{"$oid": "65f1…"}' or 'ObjectId("65f1…")'"#)
    };
    let values: Vec<Bson> = if let Some(inner) =
        text.strip_prefix("ObjectId(").and_then(|rest| rest.strip_suffix(')'))
    {
        vec![ObjectId::parse_str(inner.trim_matches(['"', '\''])).map_err(|error| unreadable(&error))?.into()]
    } else if let Some(inner) = text.strip_prefix("UUID(").and_then(|rest| rest.strip_suffix(')')) {
        vec![
            bson::Uuid::parse_str(inner.trim_matches(['"', '\'']))
                .map_err(|error| unreadable(&error))?
                .into(),
        ]
    } else if let Ok(object_id) = ObjectId::parse_str(text) {
        vec![object_id.into(), text.into()]
    } else {
        match serde_json::from_str::<serde_json::Value>(text) {
            Ok(json) => vec![Bson::try_from(json).map_err(|error| unreadable(&error))?],
            Err(error) if text.is_empty() || text.contains(['{', '[', '(', '"', '\'']) => {
                return Err(unreadable(&error));
            }
            Err(_) => vec![text.into()],
        }
    };
    let holder =
        |value: Bson| RawDocumentBuf::try_from(&doc! { "_id": value }).map_err(|error| unreadable(&error));
    values.into_iter().map(holder).collect()
}

/// The key of each `_id` that `text` may mean.
pub fn keys_of(text: &str) -> Result<Vec<Vec<u8>>> {
    let key_of = |holder: RawDocumentBuf| -> Result<Vec<u8>> {
        let mut key = Vec::new();
        raw::elements(holder.as_bytes()).try_for_each(|id| push_key(id?, &mut key))?;
        Ok(key)
    };
    parse(text)?.into_iter().map(key_of).collect()
}
