//! A deployment's name and servers, as the repository stores them. Each is one line of history.

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result};

const NAME_CHARACTERS_MAX: usize = 64;
/// What reports say in place of a deployment's name, for an import.
pub(crate) const IMPORT: &str = "import";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeploymentRecord {
    /// As in [`Group`](crate::Group).
    pub id: String,
    pub name: String,
    /// Whether a user chose the name, and so knows of the deployment.
    pub is_named: bool,
    /// Numbers the repository's deployments in the order that they were added.
    pub number: u32,
    /// The id that its servers report. Their clones report the same one.
    pub server: String,
    /// Its hosts when last seen; empty if they are not known.
    pub hosts: Vec<String>,
    pub retired: bool,
    /// The id of the deployment that it began as a copy of.
    pub forked_from: Option<String>,
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._:-".contains(character)
}

/// Refuses a name that could not be typed into a command as it is.
pub fn check_deployment_name(name: &str) -> Result<()> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= NAME_CHARACTERS_MAX
        && name.chars().all(is_name_character);
    if is_plain && name != IMPORT {
        return Ok(());
    }
    Err(Error::usage(format!("{name:?} cannot be a deployment's name")).with_hint(format!(
        "use up to {NAME_CHARACTERS_MAX} letters, digits, '.', '_', ':' and '-', start with a letter or a digit, and avoid {IMPORT:?}"
    )))
}

/// A name based on `wish` that none of `taken` has.
pub(crate) fn unique_name(wish: &str, taken: &[DeploymentRecord]) -> String {
    let plain = wish.chars().map(|character| if is_name_character(character) { character } else { '-' });
    let stem: String =
        plain.skip_while(|first| !first.is_ascii_alphanumeric()).take(NAME_CHARACTERS_MAX).collect();
    let stem = if stem.is_empty() { "deployment" } else { &stem };
    let mut name = stem.to_owned();
    for number in 2.. {
        if name != IMPORT && taken.iter().all(|other| other.name != name) {
            break;
        }
        name = format!("{stem}-{number}");
    }
    name
}

impl DeploymentRecord {
    pub(crate) fn new(id: String, server: String, wished_name: &str, others: &[Self]) -> Self {
        Self {
            id,
            name: unique_name(wished_name, others),
            is_named: false,
            number: others.iter().map(|other| other.number.saturating_add(1)).max().unwrap_or(0),
            server,
            hosts: Vec::new(),
            retired: false,
            forked_from: None,
        }
    }
}
