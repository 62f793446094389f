//! Choosing and renaming collections by pattern.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{Error, Namespace, Result};

/// The longest namespace that MongoDB takes is 255 bytes; this leaves room for escapes.
const PATTERN_BYTES_MAX: usize = 1024;

/// `db.collection`, with `*` for any text and `\*` for a star. A bare `db` means `db.*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Pattern {
    text: String,
    /// The literal parts between the wildcards.
    database: Vec<String>,
    collection: Vec<String>,
}

impl Pattern {
    fn parse(text: &str) -> Result<Self> {
        if text.len() > PATTERN_BYTES_MAX {
            return Err(Error::usage(format!(
                "a pattern of {} bytes is longer than the limit of {PATTERN_BYTES_MAX}",
                text.len()
            )));
        }
        let (database, collection) = text.split_once('.').unwrap_or((text, "*"));
        if database.is_empty() || collection.is_empty() {
            return Err(Error::usage(format!("the pattern {text:?} lacks a database or a collection"))
                .with_hint("write DB, DB.COLLECTION or a pattern such as 'shop.orders_*'"));
        }
        Ok(Self {
            text: format!("{database}.{collection}"),
            database: literals(database),
            collection: literals(collection),
        })
    }

    /// What each wildcard stood for, if the name matches.
    fn captures<'a>(&self, database: &'a str, collection: &'a str) -> Option<Vec<&'a str>> {
        let mut captures = Vec::new();
        match_literals(&self.database, database, &mut |text| captures.push(text))?;
        match_literals(&self.collection, collection, &mut |text| captures.push(text))?;
        Some(captures)
    }

    fn matches(&self, database: &str, collection: &str) -> bool {
        self.matches_database(database) && match_literals(&self.collection, collection, &mut |_| ()).is_some()
    }

    fn matches_database(&self, database: &str) -> bool {
        match_literals(&self.database, database, &mut |_| ()).is_some()
    }

    /// Whether it matches every name that all of `region` match.
    fn covers(&self, region: &[&Self]) -> bool {
        region.iter().any(|other| literals_cover(&self.database, &other.database))
            && region.iter().any(|other| literals_cover(&self.collection, &other.collection))
    }

    fn is_apart_from(&self, other: &Self) -> bool {
        are_apart(&self.database, &other.database) || are_apart(&self.collection, &other.collection)
    }

    fn wildcards(&self) -> usize {
        self.database.len() + self.collection.len() - 2
    }

    fn fill(&self, captures: Vec<&str>) -> Namespace {
        let mut captures = captures.into_iter();
        let mut join = |parts: &[String]| {
            parts[1..]
                .iter()
                .fold(parts[0].clone(), |text, part| text + captures.next().unwrap_or_default() + part)
        };
        Namespace::new(join(&self.database), join(&self.collection))
    }
}

fn literals(text: &str) -> Vec<String> {
    let mut parts = Vec::new();
    let mut part = String::new();
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '*' => parts.push(std::mem::take(&mut part)),
            '\\' => part.push(characters.next_if(|next| matches!(next, '*' | '\\')).unwrap_or('\\')),
            _ => part.push(character),
        }
    }
    parts.push(part);
    parts
}

fn match_literals<'a>(parts: &[String], text: &'a str, capture: &mut dyn FnMut(&'a str)) -> Option<()> {
    let (first, rest) = parts.split_first()?;
    let mut text = text.strip_prefix(first.as_str())?;
    let Some((last, middle)) = rest.split_last() else {
        return text.is_empty().then_some(());
    };
    text = text.strip_suffix(last.as_str())?;
    for part in middle {
        let (captured, after) = text.split_once(part.as_str())?;
        capture(captured);
        text = after;
    }
    capture(text);
    Some(())
}

/// Whether `wide` matches every name that `narrow` does. Each wildcard of `narrow` becomes a zero byte, which
/// no name contains, so only a wildcard of `wide` can match it.
fn literals_cover(wide: &[String], narrow: &[String]) -> bool {
    match_literals(wide, &narrow.join("\0"), &mut |_| ()).is_some()
}

fn are_apart(a: &[String], b: &[String]) -> bool {
    match (a, b) {
        ([literal], parts) | (parts, [literal]) => match_literals(parts, literal, &mut |_| ()).is_none(),
        ([a_start, .., a_end], [b_start, .., b_end]) => {
            !(a_start.starts_with(b_start) || b_start.starts_with(a_start))
                || !(a_end.ends_with(b_end) || b_end.ends_with(a_end))
        }
        _ => false,
    }
}

/// The intersection of `selections`, as a union of regions. A region is the names that
/// match all its patterns.
fn regions<'a>(selections: &[&'a Selection]) -> Vec<Vec<&'a Pattern>> {
    static ALL: LazyLock<Pattern> =
        LazyLock::new(|| Pattern { text: "*.*".into(), database: literals("*"), collection: literals("*") });
    let mut regions = vec![vec![&*ALL]];
    for selection in selections.iter().filter(|selection| selection.has_includes()) {
        let narrowed = |region: Vec<&'a Pattern>| {
            selection.include.iter().filter_map(move |pattern| narrow(&region, pattern, selections))
        };
        regions = regions.into_iter().flat_map(narrowed).collect();
    }
    regions.retain(|region| !is_excluded(region, selections));
    regions
}

/// The intersection of `region` and `pattern`, or `None` if it is provably empty or excluded by `selections`.
fn narrow<'a>(
    region: &[&'a Pattern],
    pattern: &'a Pattern,
    selections: &[&Selection],
) -> Option<Vec<&'a Pattern>> {
    if region.iter().any(|other| other.is_apart_from(pattern)) {
        return None;
    }
    Some([region, &[pattern]].concat()).filter(|region| !is_excluded(region, selections))
}

fn is_excluded(region: &[&Pattern], selections: &[&Selection]) -> bool {
    selections.iter().flat_map(|selection| &selection.exclude).any(|excluded| excluded.covers(region))
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

const STATE_PREFIX: &str = "enxcol_.";

/// The name of a state collection of Queryable Encryption, as its owner's name and the ending.
fn split_state_name(collection: &str) -> Option<(&str, &str)> {
    let name = collection.strip_prefix(STATE_PREFIX)?;
    [".esc", ".ecoc", ".ecoc.compact", ".ecc"]
        .into_iter()
        .find_map(|end| Some((name.strip_suffix(end)?, end)))
}

impl Namespace {
    /// The collection with Queryable Encryption whose state this one holds.
    #[doc(hidden)]
    pub fn encrypted_owner(&self) -> Option<Self> {
        split_state_name(self.collection()).map(|(owner, _)| Self::new(self.database(), owner))
    }
}

/// The collections that a command works on. The default is all of them.
///
/// A pattern is `db.collection`, with `*` for any text and `\*` for a star; a bare `db` means
/// `db.*`. A time series goes by the name that users know it by, and the state collections of
/// Queryable Encryption go wherever their collection goes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selection {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

impl Selection {
    /// What matches one of `include`, or everything if that is empty, and none of `exclude`.
    pub fn new<S: AsRef<str>>(include: &[S], exclude: &[S]) -> Result<Self> {
        // Sorted, so that the same flags in another order give the same group of backups.
        let parse = |texts: &[S]| -> Result<Vec<Pattern>> {
            let patterns: Result<std::collections::BTreeSet<_>> =
                texts.iter().map(|text| Pattern::parse(text.as_ref())).collect();
            Ok(patterns?.into_iter().collect())
        };
        Ok(Self { include: parse(include)?, exclude: parse(exclude)? })
    }

    /// Whether nothing is filtered out.
    pub fn is_everything(&self) -> bool {
        self.exclude.is_empty()
            && (self.include.is_empty() || self.include.iter().any(|pattern| pattern.text == "*.*"))
    }

    #[doc(hidden)]
    pub fn has_includes(&self) -> bool {
        !self.include.is_empty()
    }

    /// Whether all of `needed` is sure to be selected.
    #[doc(hidden)]
    pub fn covers(&self, needed: &Self) -> bool {
        self.covers_shared(&[needed])
    }

    /// Whether every name that is in all of `needed` is sure to be selected.
    #[doc(hidden)]
    pub fn covers_shared(&self, needed: &[&Self]) -> bool {
        let holds = |region: &Vec<&Pattern>| {
            (!self.has_includes() || self.include.iter().any(|own| own.covers(region)))
                && self.exclude.iter().all(|excluded| narrow(region, excluded, needed).is_none())
        };
        self.is_everything() || needed.contains(&self) || regions(needed).iter().all(holds)
    }

    /// Whether a name may be in this selection and in all of `others`.
    #[doc(hidden)]
    pub fn overlaps(&self, others: &[&Self]) -> bool {
        !regions(&[others, &[self]].concat()).is_empty()
    }

    /// The part of the selection that lies in `databases`, of which there must be at least one.
    #[doc(hidden)]
    pub fn within_databases(&self, databases: &[String]) -> Result<Self> {
        let all = [Pattern::parse("*")?];
        let mut include = Vec::new();
        for pattern in if self.has_includes() { &self.include[..] } else { &all } {
            let collection = pattern.text.split_once('.').map_or("*", |(_, collection)| collection);
            for database in databases.iter().filter(|database| pattern.matches_database(database)) {
                include.push(format!("{}.{collection}", database.replace('*', "\\*")));
            }
        }
        Ok(Self { exclude: self.exclude.clone(), ..Self::new(&include, &[])? })
    }

    /// Whether `namespace` is selected.
    pub fn contains(&self, namespace: &Namespace) -> bool {
        self.contains_name(namespace.database(), namespace.collection())
    }

    /// Whether an exclude matches `namespace`.
    #[doc(hidden)]
    pub fn excludes(&self, namespace: &Namespace) -> bool {
        !Self { include: Vec::new(), exclude: self.exclude.clone() }.contains(namespace)
    }

    #[doc(hidden)]
    pub fn contains_name(&self, database: &str, collection: &str) -> bool {
        let collection = collection.strip_prefix("system.buckets.").unwrap_or(collection);
        let collection = split_state_name(collection).map_or(collection, |(owner, _)| owner);
        let matches = |pattern: &Pattern| pattern.matches(database, collection);
        (self.include.is_empty() || self.include.iter().any(matches)) && !self.exclude.iter().any(matches)
    }

    /// Whether any collection of `database` could be selected.
    #[doc(hidden)]
    pub fn touches_database(&self, database: &str) -> bool {
        let whole = |pattern: &Pattern| pattern.collection == ["", ""] && pattern.matches_database(database);
        (self.include.is_empty() || self.include.iter().any(|pattern| pattern.matches_database(database)))
            && !self.exclude.iter().any(whole)
    }

    /// The first include that matches none of `known`, as a selection of its own.
    #[doc(hidden)]
    pub fn unmatched<'a>(&self, known: impl IntoIterator<Item = &'a Namespace>) -> Option<Self> {
        let known: Vec<Namespace> = known.into_iter().map(Namespace::logical).collect();
        let matches =
            |pattern: &Pattern| known.iter().any(|name| pattern.matches(name.database(), name.collection()));
        let pattern = self.include.iter().find(|pattern| !matches(pattern))?;
        Some(Self { include: vec![pattern.clone()], exclude: Vec::new() })
    }

    /// Refuses an include that matches none of `known`: it is most likely a typing error.
    #[doc(hidden)]
    pub fn require_matches<'a>(&self, known: impl IntoIterator<Item = &'a Namespace>) -> Result<()> {
        self.unmatched(known).map_or(Ok(()), |include| {
            Err(Error::refused(format!("--include {include} matches no collection"))
                .with_hint("names are case-sensitive, and each pattern needs its own --include"))
        })
    }
}

impl std::fmt::Display for Selection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let join = |patterns: &[Pattern]| {
            patterns.iter().map(|pattern| &*pattern.text).collect::<Vec<_>>().join(", ")
        };
        f.write_str(&if self.include.is_empty() { "everything".into() } else { join(&self.include) })?;
        if self.exclude.is_empty() { Ok(()) } else { write!(f, " except {}", join(&self.exclude)) }
    }
}

/// Rules of the form `FROM=TO`, such as `shop.*=copy.*`. The first that matches a name decides.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renames(Vec<(Pattern, Pattern)>);

impl Renames {
    /// Reads the rules. Each side is a pattern as in [`Selection`]; `\=` is an equals sign in a name.
    pub fn new<S: AsRef<str>>(rules: &[S]) -> Result<Self> {
        rules.iter().map(|rule| parse_rule(rule.as_ref())).collect::<Result<_>>().map(Self)
    }

    /// The name that `namespace` gets.
    pub fn apply(&self, namespace: &Namespace) -> Namespace {
        if let Some((owner, end)) = split_state_name(namespace.collection()).filter(|_| !self.0.is_empty()) {
            let owner = self.apply(&Namespace::new(namespace.database(), owner));
            return Namespace::new(owner.database(), format!("{STATE_PREFIX}{}{end}", owner.collection()));
        }
        let logical = namespace.logical();
        let renamed = self
            .0
            .iter()
            .find_map(|(from, to)| Some(to.fill(from.captures(logical.database(), logical.collection())?)));
        match renamed {
            Some(renamed) if namespace.is_buckets() => renamed.buckets(),
            Some(renamed) => renamed,
            None => namespace.clone(),
        }
    }

    /// Refuses a rule that matches none of `known`, since the data would land under its old name.
    #[doc(hidden)]
    pub fn require_matches<'a>(&self, known: impl IntoIterator<Item = &'a Namespace>) -> Result<()> {
        let known: Vec<Namespace> = known.into_iter().map(Namespace::logical).collect();
        let unmatched = self
            .0
            .iter()
            .find(|(from, _)| !known.iter().any(|name| from.matches(name.database(), name.collection())));
        unmatched.map_or(Ok(()), |(from, to)| {
            Err(Error::refused(format!("--rename {}={} matches no selected collection", from.text, to.text))
                .with_hint("`tidemark show` lists the names in a backup"))
        })
    }
}

fn parse_rule(rule: &str) -> Result<(Pattern, Pattern)> {
    let mut separators = rule.match_indices('=').map(|(at, _)| at).filter(|&at| !rule[..at].ends_with('\\'));
    let (Some(at), None) = (separators.next(), separators.next()) else {
        return Err(Error::usage(format!("the rename {rule:?} is not of the form FROM=TO"))
            .with_hint("for example --rename 'shop.*=copy.*'; write \\= for an equals sign in a name"));
    };
    let side = |text: &str| Pattern::parse(&text.replace("\\=", "="));
    let (from, to) = (side(&rule[..at])?, side(&rule[at + 1..])?);
    if from.wildcards() != to.wildcards() {
        return Err(Error::usage(format!(
            "the two sides of the rename {}={} differ in their number of wildcards",
            from.text, to.text
        ))
        .with_hint("each * on the right takes the text of the * in the same position on the left"));
    }
    Ok((from, to))
}
