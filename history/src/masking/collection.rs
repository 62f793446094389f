//! The filters and masks of one collection.

use std::sync::Arc;

use bson::RawDocumentBuf;
use serde::{Deserialize, Serialize};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Batch, CollectionSpec, Error, Namespace, Result, Sharding};
use tidemark_oplog::retain;

use super::indexes;
use super::parse::{Filter, Mask, Rule};
use super::pseudonym::Pseudonyms;
use super::rewrite::{Node, Rewriter, diff_touches};

/// What the filters and masks did to one collection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// The documents that a query left out.
    pub filtered_out: u64,
    /// The documents in which a mask matched a value.
    pub masked: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.filtered_out += other.filtered_out;
        self.masked += other.masked;
    }
}

/// A collection that a query or a mask applied to.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AlteredCollection {
    /// Its name in the backup.
    pub namespace: Namespace,
    /// How many documents were left out, and how many masked.
    #[serde(flatten)]
    pub counts: Counts,
}

impl AlteredCollection {
    #[doc(hidden)]
    pub fn new(namespace: &Namespace, counts: Counts) -> Self {
        Self { namespace: namespace.logical(), counts }
    }
}

pub struct CollectionRules {
    name: Namespace,
    filters: Vec<Arc<Filter>>,
    masks: Vec<Arc<Mask>>,
    root: Node,
    pseudonyms: Arc<Pseudonyms>,
}

impl CollectionRules {
    pub(super) fn new(
        spec: &CollectionSpec,
        filters: Vec<Arc<Filter>>,
        masks: Vec<Arc<Mask>>,
        pseudonyms: Arc<Pseudonyms>,
    ) -> Result<Self> {
        for filter in &filters {
            filter.query.check_applies(spec).map_err(|error| match &filter.text {
                Some(pattern) => {
                    error.context(format!("the --where for {pattern} has the limits of --query"))
                }
                None => error,
            })?;
        }
        let name = spec.namespace.logical();
        let mut root = Node::Fields(Vec::new());
        for (position, mask) in masks.iter().enumerate() {
            if let Some(other) = masks[..position].iter().find(|other| other.overlaps(&mask.path)) {
                return Err(Error::refused(format!(
                    "both {other} and {mask} would change one value of {name}"
                ))
                .with_hint("keep one of them, or narrow their patterns"));
            }
            let is_unique = indexes::check(mask, spec)?;
            root.add(&mask.path, Node::Masked { mask: Arc::clone(mask), is_unique });
        }
        Ok(Self { name, filters, masks, root, pseudonyms })
    }

    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    pub fn has_masks(&self) -> bool {
        !self.masks.is_empty()
    }

    /// Whether the filters let a document through.
    pub fn keeps(&self, document: &[u8]) -> Result<bool> {
        for filter in &self.filters {
            if !filter.query.matches(document)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Filters and masks. The batch may come out empty.
    pub fn apply(&self, batch: Batch, counts: &mut Counts) -> Result<Batch> {
        let batch = self.filter(batch, counts)?;
        if !self.has_masks() {
            return Ok(batch);
        }
        let mut out = Vec::with_capacity(batch.document_bytes() + batch.document_bytes() / 8);
        for document in batch.documents() {
            counts.masked += u64::from(self.rewrite(document, Some(&self.pseudonyms), &mut out)?);
        }
        Batch::from_stream(out)
            .map_err(|_| Error::failed(format!("a masked document of {} is above 16 MiB", self.name)))
    }

    /// Counts and checks as [`apply`](Self::apply) does, in less time. Returns how many documents pass,
    /// and their size before masking.
    pub fn count(&self, batch: Batch, counts: &mut Counts) -> Result<(usize, usize)> {
        let batch = self.filter(batch, counts)?;
        let mut unused = Vec::new();
        for document in batch.documents().filter(|_| self.has_masks()) {
            unused.clear();
            counts.masked += u64::from(self.rewrite(document, None, &mut unused)?);
        }
        Ok((batch.len(), batch.document_bytes()))
    }

    /// Masks one document, ignoring the filters. Also returns whether a mask matched a value.
    pub fn mask(&self, document: &[u8]) -> Result<(Vec<u8>, bool)> {
        let mut out = Vec::with_capacity(document.len());
        let has_matched = self.rewrite(document, Some(&self.pseudonyms), &mut out)?;
        Ok((out, has_matched))
    }

    /// The `o` of an update entry, rewritten for the masked document. `None` if that needs the
    /// unmasked document.
    pub fn mask_update(&self, update: &[u8]) -> Result<Option<RawDocumentBuf>> {
        let Some(diff) = diff_of(update)? else { return Ok(None) };
        let mut out = Vec::new();
        let mut rewriter = Rewriter { pseudonyms: Some(&self.pseudonyms), out: &mut out, has_matched: false };
        if !rewriter.diff(&self.root, diff, 0)? {
            return Ok(None);
        }
        let version = Element { kind: kind::INT32, name: b"$v", value: &[2, 0, 0, 0] };
        let diff = Element { kind: kind::DOCUMENT, name: b"diff", value: &out };
        raw::document_of([Ok(version), Ok(diff)]).map(Some)
    }

    /// Whether `update` may change whether a document passes the filters.
    pub fn may_change_choice(&self, update: &[u8]) -> Result<bool> {
        let diff = diff_of(update)?;
        for path in self.filters.iter().flat_map(|filter| &filter.paths) {
            if diff.map_or(Ok(true), |diff| diff_touches(diff, path, 0))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the bounds of chunks and zones out of `sharding` if they are masked values, and
    /// returns a note on that.
    pub fn hide_bounds(&self, sharding: &mut Sharding) -> Result<Option<String>> {
        let is_in_key = |mask: &&Arc<Mask>| indexes::paths_of(&sharding.key).any(|path| mask.overlaps(&path));
        let masks: Vec<_> = self.masks.iter().filter(is_in_key).collect();
        if let Some(mask) = masks.iter().find(|mask| mask.rule != Rule::Pseudonym) {
            return Err(Error::refused(format!(
                "{mask} would give the documents of {} one shard key",
                self.name
            ))
            .with_hint("use the rule pseudonym"));
        }
        if masks.is_empty() {
            return Ok(None);
        }
        let bytes = sharding.chunks.iter().map(|chunk| chunk.bytes).sum();
        let end = sharding.chunks.last().map(|last| last.max.clone());
        sharding.chunks.truncate(1);
        if let Some((only, end)) = sharding.chunks.first_mut().zip(end) {
            only.max = end;
            only.bytes = bytes;
        }
        sharding.zones.clear();
        Ok(Some(format!("the chunks and zones of {}: their bounds are masked values", self.name)))
    }

    fn filter(&self, batch: Batch, counts: &mut Counts) -> Result<Batch> {
        if !self.has_filters() {
            return Ok(batch);
        }
        let before = batch.len();
        let batch = retain(batch, |document| self.keeps(document))?;
        counts.filtered_out += (before - batch.len()) as u64;
        Ok(batch)
    }

    fn rewrite(&self, document: &[u8], pseudonyms: Option<&Pseudonyms>, out: &mut Vec<u8>) -> Result<bool> {
        let mut rewriter = Rewriter { pseudonyms, out, has_matched: false };
        rewriter.container(&self.root, document, false, 0).map_err(|error| error.context(&self.name))?;
        Ok(rewriter.has_matched)
    }
}

fn diff_of(update: &[u8]) -> Result<Option<&[u8]>> {
    let is_diff = raw::field(update, "$v")?.and_then(|version| version.as_integer()) == Some(2);
    Ok(raw::field(update, "diff")?.filter(|_| is_diff).and_then(|diff| diff.as_document()))
}

#[cfg(test)]
mod tests {
    use bson::{Bson, Document, rawdoc};
    use tidemark_model::ErrorKind;
    use tidemark_oplog::apply_update;

    use super::super::{Masking, Rules};
    use super::*;

    fn rules(masks: &[&str], indexes: Vec<RawDocumentBuf>) -> Result<Arc<CollectionRules>> {
        let masking = Masking {
            filters: vec![r#"d.c:{"$or": [{"at.city": "Oslo"}, {"n": 1}]}"#.into()],
            masks: masks.iter().map(|mask| format!("d.c:{mask}")).collect(),
            key_file: None,
        };
        let namespace = Namespace::new("d", "c");
        let spec = CollectionSpec { namespace, id: None, options: RawDocumentBuf::new(), indexes };
        Rules::with_key(None, &masking, b"a key")?.of(&spec).map(Option::unwrap)
    }

    fn masked(rules: &CollectionRules, document: &RawDocumentBuf) -> Document {
        Document::from_reader(&rules.mask(document.as_bytes()).unwrap().0[..]).unwrap()
    }

    #[test]
    fn a_pseudonym_keeps_each_type_and_equal_numbers_stay_equal() {
        let rules = rules(&["v=pseudonym"], Vec::new()).unwrap();
        let json = serde_json::json!([
            7, { "$numberLong": "7" }, 7.0, { "$numberDecimal": "7.00" }, 0.5, { "$numberDecimal": "0.5" },
            "text", "a@b.c", true, { "$oid": "0123456789abcdef01234567" }, { "$date": "1950-01-01T00:00:00Z" },
            { "$binary": { "base64": "AAAA", "subType": "00" } }, { "$timestamp": { "t": 1, "i": 1 } },
            { "$regularExpression": { "pattern": "x", "options": "i" } }, { "$code": "f" }, { "$symbol": "s" },
            { "$code": "f", "$scope": { "a": 1 } }, { "inner": "text" },
        ]);
        let before = bson::doc! { "v": Bson::try_from(json).unwrap() };
        let after = masked(&rules, &RawDocumentBuf::try_from(&before).unwrap());
        let after = after.get_array("v").unwrap();
        for (real, hidden) in before.get_array("v").unwrap().iter().zip(after) {
            assert!(real.element_type() == hidden.element_type() && real != hidden, "{real} became {hidden}");
        }
        let number = |at: usize| match &after[at] {
            Bson::Decimal128(number) => number.to_string().parse::<f64>().unwrap(),
            number => number.to_string().parse().unwrap(),
        };
        assert_eq!(
            [number(1), number(2), number(3), number(5)],
            [number(0), number(0), number(0), number(4)]
        );
        assert!(after[7].as_str().unwrap().ends_with("@example.com"));
        assert_eq!(after[17].as_document().unwrap().get("inner"), Some(&after[6]));
    }

    #[test]
    fn a_masked_update_gives_the_masked_result() {
        let rules = rules(&["tags=pseudonym", "cards.number=remove", "note=set:0"], Vec::new()).unwrap();
        let mut real = rawdoc! {
            "_id": 1, "tags": ["a"], "cards": [{ "number": "1", "kind": "x" }, [{ "number": "2" }]], "note": { "a": 1 },
        }
        .into_bytes();
        let diffs = [
            rawdoc! { "stags": { "a": true, "u2": "b" }, "snote": { "u": { "a": 2 } } },
            rawdoc! { "scards": { "a": true, "s0": { "u": { "number": "3", "kind": "y" } }, "u2": { "number": "4" } } },
            rawdoc! { "d": { "note": false }, "u": { "tags": { "k": "c" } }, "i": { "other": "d" } },
            rawdoc! { "i": { "note": "e" }, "stags": { "i": { "l": "f" } } },
        ];
        for diff in diffs {
            let update = rawdoc! { "$v": 2, "diff": diff };
            let (mut next, mut copy) = (Vec::new(), Vec::new());
            apply_update(&real, update.as_bytes(), &mut next).unwrap();
            let hidden = rules.mask_update(update.as_bytes()).unwrap().unwrap();
            apply_update(&rules.mask(&real).unwrap().0, hidden.as_bytes(), &mut copy).unwrap();
            assert_eq!(copy, rules.mask(&next).unwrap().0, "{update:?}");
            assert!(!rules.may_change_choice(update.as_bytes()).unwrap());
            real = next;
        }
        let moves = rawdoc! { "$v": 2, "diff": { "sat": { "u": { "city": "Rome" } } } };
        assert!(rules.may_change_choice(moves.as_bytes()).unwrap());
    }

    #[test]
    fn a_mask_that_would_break_an_index_is_refused() {
        let unique = |rest: RawDocumentBuf| {
            let mut index = rawdoc! { "name": "one", "key": { "a.b": 1 }, "unique": true };
            rest.iter().flatten().for_each(|(name, value)| index.append(name, value));
            vec![index]
        };
        let typed = || rawdoc! { "partialFilterExpression": { "a.b": { "$type": "string" } } };
        let cases = [
            ("a.b=pseudonym", unique(rawdoc! {}), true),
            ("a.c=null", unique(rawdoc! {}), true),
            ("a=null", unique(rawdoc! {}), false),
            ("a.b=remove", unique(rawdoc! {}), false),
            ("a.b=remove", unique(rawdoc! { "sparse": true }), true),
            ("a.b=remove", unique(typed()), true),
            ("a.b=pseudonym", unique(typed()), true),
            ("live=set:true", unique(rawdoc! { "partialFilterExpression": { "live": true } }), false),
            ("_id=pseudonym", Vec::new(), true),
            ("_id.x=remove", Vec::new(), false),
            ("at=pseudonym", vec![rawdoc! { "name": "geo", "key": { "at": "2dsphere" } }], false),
        ];
        for (mask, indexes, is_allowed) in cases {
            let refusal = rules(&[mask], indexes).err().map(|error| error.kind());
            assert_eq!(refusal, (!is_allowed).then_some(ErrorKind::Refused), "{mask}");
        }
        assert!(rules(&["a=null", "a.b=remove"], Vec::new()).is_err());
        let rules = rules(&["a=pseudonym"], unique(rawdoc! {})).unwrap();
        assert!(rules.mask(rawdoc! { "a": { "b": true } }.as_bytes()).is_err());
    }
}
