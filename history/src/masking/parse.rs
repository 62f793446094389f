//! The text of `--where` and `--mask`.

use std::fmt::{self, Display};
use std::sync::atomic::AtomicBool;

use bson::{Bson, RawDocumentBuf, doc};
use tidemark_model::query::Query;
use tidemark_model::{Error, Result, Selection, raw, text};

const PATH_PARTS_MAX: usize = 100;
const MASK_FORM: &str = "write PATTERN:PATH=RULE, such as 'shop.users:email=pseudonym'; the rules are remove, null, set:JSON and pseudonym";
const FILTER_FORM: &str = r#"write PATTERN:JSON, such as 'shop.orders:{"status": "paid"}'"#;

/// The names of a field and of the documents that it is in, outermost first.
pub(super) type Path = Vec<String>;

/// A query, and the collections that it is for.
pub(super) struct Filter {
    /// As the user wrote it; `None` for `--query`.
    pub text: Option<String>,
    pub collections: Selection,
    pub query: Query,
    /// The fields that the query reads.
    pub paths: Vec<Path>,
}

pub(super) struct Mask {
    text: String,
    pub collections: Selection,
    pub path: Path,
    pub rule: Rule,
    /// Whether any document has had a value at the path.
    pub has_matched: AtomicBool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Rule {
    Remove,
    /// Also used for the rule `null`.
    Set {
        kind: u8,
        value: Vec<u8>,
    },
    Pseudonym,
}

impl Filter {
    pub fn of_all(json: &str) -> Result<Self> {
        let query = Query::parse(json)?;
        let mut paths = Vec::new();
        add_paths(
            &serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(Error::usage)?,
            &mut paths,
        );
        Ok(Self { text: None, collections: Selection::default(), query, paths })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let is_query = |(_, json): &(String, &str)| json.trim_start().starts_with('{');
        let (pattern, json) = split_pattern(text).filter(is_query).ok_or_else(|| {
            Error::usage("a --where lacks its collections or its query").with_hint(FILTER_FORM)
        })?;
        let filter = Self::of_all(json).map_err(|error| error.context(format!("--where for {pattern}")))?;
        Ok(Self { collections: Selection::new(&[&pattern], &[])?, text: Some(pattern), ..filter })
    }
}

fn add_paths(filter: &serde_json::Value, paths: &mut Vec<Path>) {
    for (name, test) in filter.as_object().into_iter().flatten() {
        match test.as_array().filter(|_| name.starts_with('$')) {
            Some(branches) => branches.iter().for_each(|branch| add_paths(branch, paths)),
            None => paths.push(split_path(name)),
        }
    }
}

impl Mask {
    pub fn parse(text: &str) -> Result<Self> {
        let mistake = |what: &str| Error::usage(format!("the mask {text:?} {what}")).with_hint(MASK_FORM);
        let (pattern, rest) = split_pattern(text).ok_or_else(|| mistake("names no collections"))?;
        let (path, rule) = rest.split_once('=').ok_or_else(|| mistake("has no rule"))?;
        let path = split_path(path);
        if path.iter().any(String::is_empty) || path.len() > PATH_PARTS_MAX {
            return Err(mistake("has no valid path"));
        }
        let rule = match (rule, rule.strip_prefix("set:")) {
            ("remove", _) => Rule::Remove,
            ("null", _) => Rule::Set { kind: raw::kind::NULL, value: Vec::new() },
            ("pseudonym", _) => Rule::Pseudonym,
            (_, Some(json)) => constant(json).map_err(|error| {
                Error::usage(format!("the mask {text:?} does not set valid JSON: {error}"))
                    .with_hint(r#"a string needs its quotes, as in 'shop.users:name=set:"unknown"'"#)
            })?,
            _ => return Err(mistake("has an unknown rule")),
        };
        let collections = Selection::new(&[&pattern], &[])?;
        Ok(Self { text: text.into(), collections, path, rule, has_matched: AtomicBool::new(false) })
    }

    /// Whether it changes the value at `path`, or a part of that.
    pub fn overlaps(&self, path: &[String]) -> bool {
        self.path.iter().zip(path).all(|(own, other)| own == other)
    }

    /// Whether nothing is left at `path`.
    pub fn removes(&self, path: &[String]) -> bool {
        self.rule == Rule::Remove && path.starts_with(&self.path)
    }
}

impl Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--mask {}", text::shell_word(&self.text))
    }
}

fn constant(json: &str) -> Result<Rule> {
    let json: serde_json::Value = serde_json::from_str(json).map_err(Error::usage)?;
    let value = Bson::try_from(json).map_err(Error::usage)?;
    let holder = RawDocumentBuf::try_from(&doc! { "value": value }).map_err(Error::usage)?;
    let value = raw::field(holder.as_bytes(), "value")?.unwrap_or(raw::Element::NULL);
    Ok(Rule::Set { kind: value.kind, value: value.value.to_vec() })
}

pub(super) fn split_path(dotted: &str) -> Path {
    dotted.split('.').map(Into::into).collect()
}

/// Splits at the first colon. `\:` is a colon in a name.
fn split_pattern(text: &str) -> Option<(String, &str)> {
    let at = text.match_indices(':').map(|(at, _)| at).find(|&at| !text[..at].ends_with('\\'))?;
    Some((text[..at].replace("\\:", ":"), &text[at + 1..])).filter(|(pattern, _)| !pattern.starts_with('{'))
}
