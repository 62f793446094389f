//! The names that collections have in a dump's folder.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tidemark_model::{Error, Namespace, Result};

/// With `.metadata.json.gz` after it, a stem still fits the 255 bytes of a file's name.
const STEM_BYTES_MAX: usize = 238;
const KEPT_BYTES: usize = 208;
/// An escaped `$`, which no collection's name holds.
const HASH_MARK: &str = "%24";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b' ');

/// The name of a collection's files, before their suffixes. It holds no separator of paths.
pub fn stem_of(collection: &str) -> String {
    let escaped = utf8_percent_encode(collection, ESCAPED).to_string().replace(' ', "+");
    if escaped.len() <= STEM_BYTES_MAX {
        return escaped;
    }
    let hash = URL_SAFE_NO_PAD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, collection.as_bytes()));
    format!("{}{HASH_MARK}{hash}", &escaped[..KEPT_BYTES])
}

/// The collection that `stem` names, or `None` if it was shortened and only the metadata can tell.
pub fn collection_of(stem: &str) -> Option<String> {
    if stem.len() == STEM_BYTES_MAX && stem.contains(HASH_MARK) {
        return None;
    }
    percent_decode_str(&stem.replace('+', " ")).decode_utf8().ok().map(Into::into)
}

/// Refuses a name that no server takes. A database's name becomes a folder's unescaped, so this is
/// also what keeps an export inside its folder.
pub fn check(namespace: &Namespace) -> Result<()> {
    let (database, collection) = (namespace.database(), namespace.collection());
    if !is_database(database) {
        return Err(Error::refused(format!("{database:?} cannot be the name of a database")));
    }
    if collection.is_empty() || collection.contains('\0') {
        return Err(Error::refused(format!("{collection:?} cannot be the name of a collection")));
    }
    Ok(())
}

pub fn is_database(name: &str) -> bool {
    !name.is_empty() && !name.contains(['/', '\\', '.', '\0'])
}
