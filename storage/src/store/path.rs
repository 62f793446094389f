//! A folder's path as a user gave it, which a shell may not have expanded.

use std::path::{Path, PathBuf};

use tidemark_model::text::shell_word;
use tidemark_model::{Error, Result};

/// Our URL schemes, and those of other backup tools.
const SCHEMES: [&str; 12] =
    ["s3", "s3a", "gs", "gcs", "az", "azure", "b2", "sftp", "rclone", "arn", "file", "mongodb"];

/// Expands `~`, and refuses what was meant for something other than a local folder of that name.
pub fn folder_path(text: &str) -> Result<PathBuf> {
    let (first, rest) = text.split_once('/').unwrap_or((text, ""));
    let local = "for a local folder of this name, put ./ in front";
    if first == "~" {
        // A second, empty repository must not take the place of one that is there.
        if Path::new(text).exists() {
            return Err(Error::usage(format!("{text} can mean the home folder, or the folder named ~ here"))
                .with_hint(format!("give the full path, or {}", shell_word(&format!("./{text}")))));
        }
        let home = std::env::home_dir().filter(|home| home.is_absolute());
        let home = home.ok_or_else(|| {
            Error::usage("~ has no home folder to stand for").with_hint("give the full path")
        })?;
        return Ok(home.join(rest.trim_start_matches('/')));
    }
    if first.starts_with(['~', '$', '%']) {
        return Err(Error::usage(format!("the location starts with {first}, which only a shell expands"))
            .with_hint(format!("give the full path; {local}")));
    }
    let is_scheme = |word: &str| SCHEMES.contains(&word.trim().to_ascii_lowercase().as_str());
    let names_a_store = match first.split_once(':') {
        // The other kinds are `user@host:path`, `host:/path`, or `C:\path`.
        Some((word, after)) => {
            is_scheme(word) || word.contains('@') || after.is_empty() || after.starts_with('\\')
        }
        None => is_scheme(first) && rest.starts_with('/'),
    };
    if names_a_store {
        // Not shown: it may hold a login.
        return Err(Error::usage("the location looks like a store's, but has no ://").with_hint(format!(
            "write s3://bucket/prefix, gs://bucket/prefix or az://container/prefix; {local}"
        )));
    }
    Ok(text.into())
}
