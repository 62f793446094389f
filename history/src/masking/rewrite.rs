//! Copies a document, or an update of one, with its masked values replaced.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Error, Result};

use super::parse::{Mask, Rule};
use super::pseudonym::Pseudonyms;

/// The masked paths of a collection. No path lies inside another.
pub(super) enum Node {
    /// A document with masked values somewhere in these fields, or an array of such.
    Fields(Vec<(String, Node)>),
    Masked {
        mask: Arc<Mask>,
        is_unique: bool,
    },
}

impl Node {
    pub fn add(&mut self, path: &[String], leaf: Self) {
        let (Self::Fields(fields), Some((name, rest))) = (&mut *self, path.split_first()) else {
            *self = leaf;
            return;
        };
        let position = fields.iter().position(|(own, _)| own == name).unwrap_or_else(|| {
            fields.push((name.clone(), Self::Fields(Vec::new())));
            fields.len() - 1
        });
        fields[position].1.add(rest, leaf);
    }

    /// The node for a field or an array item of this node's value.
    fn inside(&self, name: &[u8], is_item: bool) -> Option<&Self> {
        match self {
            Self::Fields(fields) if !is_item => {
                // A field that is called `a.b` counts as that path.
                let mut parts = name.splitn(2, |&byte| byte == b'.');
                let first = parts.next()?;
                let (_, node) = fields.iter().find(|(own, _)| own.as_bytes() == first)?;
                parts.next().map_or(Some(node), |rest| node.inside(rest, false))
            }
            _ => Some(self),
        }
    }

    /// Whether the masked value does not depend on the real one.
    fn is_constant(&self) -> bool {
        matches!(self, Self::Masked { mask, .. } if mask.rule != Rule::Pseudonym)
    }
}

pub(super) struct Rewriter<'a> {
    /// `None` to go through the values without working out their pseudonyms.
    pub pseudonyms: Option<&'a Pseudonyms>,
    pub out: &'a mut Vec<u8>,
    /// Whether a mask has matched a value.
    pub has_matched: bool,
}

impl Rewriter<'_> {
    /// Appends a document or an array.
    pub fn container(&mut self, node: &Node, bytes: &[u8], is_array: bool, depth: usize) -> Result<()> {
        check_depth(depth)?;
        let start = raw::open_document(self.out);
        for field in raw::elements(bytes) {
            let field = field?;
            match node.inside(field.name, is_array) {
                Some(inner) => self.field(inner, field, depth)?,
                None => self.copy(field),
            }
        }
        raw::close_document(self.out, start);
        Ok(())
    }

    pub fn field(&mut self, node: &Node, field: Element<'_>, depth: usize) -> Result<()> {
        if let Node::Masked { mask, is_unique } = node {
            self.has_matched = true;
            // Load before storing, so that threads do not contend for the cache line.
            if !mask.has_matched.load(Ordering::Relaxed) {
                mask.has_matched.store(true, Ordering::Relaxed);
            }
            match &mask.rule {
                Rule::Remove => return Ok(()),
                Rule::Set { kind, value } => {
                    raw::push_element(self.out, *kind, field.name, value);
                    return Ok(());
                }
                Rule::Pseudonym if field.as_document().is_some() => {}
                Rule::Pseudonym if *is_unique && field.kind == kind::BOOLEAN => {
                    return Err(Error::refused(format!("{mask} meets a boolean in a unique index"))
                        .with_hint("every boolean becomes false, so mask only the other fields"));
                }
                Rule::Pseudonym => {
                    self.copy(Element { value: &[], ..field });
                    return self.pseudonyms.map_or(Ok(()), |pseudonyms| pseudonyms.push(field, self.out));
                }
            }
        }
        let Some(inner) = field.as_document() else {
            self.copy(field);
            return Ok(());
        };
        self.copy(Element { value: &[], ..field });
        self.container(node, inner, field.kind == kind::ARRAY, depth + 1)
    }

    /// Appends the `$v: 2` diff that does to a masked document what `diff` does to the real one.
    /// Returns false if there is none.
    pub fn diff(&mut self, node: &Node, diff: &[u8], depth: usize) -> Result<bool> {
        check_depth(depth)?;
        let start = raw::open_document(self.out);
        let is_array = is_array_diff(diff)?;
        for part in raw::elements(diff) {
            let part = part?;
            match (part.name, is_array) {
                ([b's', name @ ..], _) => match node.inside(name, is_array) {
                    None => self.copy(part),
                    Some(inner) if inner.is_constant() => {}
                    Some(inner) => {
                        self.copy(Element { value: &[], ..part });
                        if !self.diff(inner, part.value, depth + 1)? {
                            return Ok(false);
                        }
                    }
                },
                ([b'u', ..], true) => self.field(node, part, depth)?,
                (b"u" | b"i", false) => {
                    self.copy(Element { value: &[], ..part });
                    self.container(node, part.value, false, depth + 1)?;
                }
                (b"a" | b"l", true) | (b"d", false) => self.copy(part),
                _ => return Ok(false),
            }
        }
        raw::close_document(self.out, start);
        Ok(true)
    }

    fn copy(&mut self, field: Element<'_>) {
        raw::push_element(self.out, field.kind, field.name, field.value);
    }
}

/// Whether a `$v: 2` diff may change what a query finds at `path`.
pub(super) fn diff_touches(diff: &[u8], path: &[String], depth: usize) -> Result<bool> {
    check_depth(depth)?;
    let Some((first, rest)) = path.split_first() else { return Ok(true) };
    if is_array_diff(diff)? {
        return Ok(true);
    }
    for part in raw::elements(diff) {
        let part = part?;
        let touches = match part.name {
            [b's', name @ ..] => name == first.as_bytes() && diff_touches(part.value, rest, depth + 1)?,
            _ => raw::field(part.value, first)?.is_some(),
        };
        if touches {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_array_diff(diff: &[u8]) -> Result<bool> {
    Ok(raw::field(diff, "a")?.is_some())
}

fn check_depth(depth: usize) -> Result<()> {
    if depth > 2 * raw::NESTING_MAX {
        return Err(Error::damaged("a document is nested too deeply to be masked"));
    }
    Ok(())
}
