//! Which range of keys goes to which shard of the target.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use bson::RawDocumentBuf;
use tidemark_model::raw::{self, kind};
use tidemark_model::{Chunk, Result, Sharding, order};

/// Each range costs a split and a migration, so a layout with more is given up for a simpler one.
const RANGES_MAX: usize = 128;

/// A shard of the target.
#[derive(Clone, Debug)]
pub struct Shard {
    pub name: String,
    pub zones: Vec<String>,
}

/// The keys from `min` up to the next placement's go to `shard`.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub min: RawDocumentBuf,
    pub shard: String,
}

/// A part of a backed-up chunk that lies wholly inside or outside each zone.
#[derive(Clone)]
struct Range<'a> {
    min: RawDocumentBuf,
    bytes: u64,
    source: &'a str,
    zone: Option<&'a str>,
}

/// The layout for `shards`, in key order; empty if the `present` chunks are as good.
///
/// An `_id` is unique only within a shard. So where the key lets one repeat and there are enough shards, each
/// shard of the backup gets shards of its own. Otherwise the bytes are spread evenly.
pub fn place(sharding: &Sharding, shards: &[Shard], present: &[Chunk]) -> Result<Vec<Placement>> {
    let key = raw::elements(sharding.key.as_bytes()).collect::<Result<Vec<_>>>()?;
    let is_hashed = key.first().is_some_and(|first| first.as_str() == Some("hashed"));
    let ranges = ranges(sharding, shards);
    let has_zones = ranges.iter().any(|range| range.zone.is_some());
    let target = Target { shards, present };

    if key.iter().any(|part| part.name != b"_id")
        && let Some(target_shards) = target.target_shards(&ranges)
    {
        let mut cut = Vec::new();
        for (position, range) in ranges.iter().enumerate() {
            let parts = if is_hashed { target_shards[range.source].len() } else { 1 };
            cut.extend(cut_by_hash(range, ranges.get(position + 1), parts)?);
        }
        let placements = target.assign(&cut, Some(&target_shards));
        if placements.len() <= RANGES_MAX {
            return Ok(placements);
        }
    }
    // The server has spread a hashed key evenly by itself.
    Ok(if shards.len() < 2 || (is_hashed && !has_zones) { Vec::new() } else { target.assign(&ranges, None) })
}

/// The shard of the placement that holds `key`.
pub(super) fn home_of<'a>(placements: &'a [Placement], key: &RawDocumentBuf) -> Option<&'a str> {
    last_from(placements, key, |placement| &placement.min).map(|placement| &*placement.shard)
}

/// The shard of the chunk that holds `key`.
pub(super) fn owner_of<'a>(chunks: &'a [Chunk], key: &RawDocumentBuf) -> Option<&'a str> {
    last_from(chunks, key, |chunk| &chunk.min).map(|chunk| &*chunk.shard)
}

pub(super) fn is_same(a: &RawDocumentBuf, b: &RawDocumentBuf) -> bool {
    compare(a, b).is_eq()
}

/// Bounds were validated when their layout was read, so the comparison cannot fail.
fn compare(a: &RawDocumentBuf, b: &RawDocumentBuf) -> Ordering {
    order::compare_documents(a.as_bytes(), b.as_bytes()).unwrap_or(Ordering::Equal)
}

/// The last of `sorted` that starts at or before `key`.
fn last_from<'a, T>(
    sorted: &'a [T],
    key: &RawDocumentBuf,
    min: impl Fn(&T) -> &RawDocumentBuf,
) -> Option<&'a T> {
    sorted[..sorted.partition_point(|item| compare(min(item), key).is_le())].last()
}

/// The chunks, cut at the bounds of those zones that the target has.
fn ranges<'a>(sharding: &'a Sharding, shards: &[Shard]) -> Vec<Range<'a>> {
    let exists = |name: &String| shards.iter().any(|shard| shard.zones.contains(name));
    let zones: Vec<_> = sharding.zones.iter().filter(|zone| exists(&zone.name)).collect();
    let mut bounds: Vec<_> = zones.iter().flat_map(|zone| [&zone.min, &zone.max]).collect();
    bounds.dedup_by(|a, b| is_same(a, b));
    let mut ranges = Vec::new();
    for chunk in &sharding.chunks {
        let inside = bounds
            .iter()
            .filter(|bound| compare(&chunk.min, bound).is_lt() && compare(bound, &chunk.max).is_lt());
        let starts: Vec<_> = [&chunk.min].into_iter().chain(inside.copied()).collect();
        for min in &starts {
            let zone =
                last_from(&zones, min, |zone| &zone.min).filter(|zone| compare(min, &zone.max).is_lt());
            ranges.push(Range {
                min: (*min).clone(),
                // Never 0, so that the chunks of an empty collection are spread by count.
                bytes: chunk.bytes / starts.len() as u64 + 1,
                source: &chunk.shard,
                zone: zone.map(|zone| &*zone.name),
            });
        }
    }
    ranges
}

/// Cuts a range of a key that starts with a hash into equal parts.
fn cut_by_hash<'a>(range: &Range<'a>, next: Option<&Range<'_>>, parts: usize) -> Result<Vec<Range<'a>>> {
    let hash_of = |range: &Range<'_>| raw::elements(range.min.as_bytes()).next()?.ok()?.as_integer();
    let from = hash_of(range).unwrap_or(i64::MIN);
    let to = next.and_then(hash_of).unwrap_or(i64::MAX);
    let step = (i128::from(to) - i128::from(from)) / parts as i128;
    let mut cut = vec![Range { bytes: range.bytes / parts as u64 + 1, ..range.clone() }];
    for part in (1..parts).filter(|_| step > 0) {
        let hash = ((i128::from(from) + step * part as i128) as i64).to_le_bytes();
        let mut min = Vec::new();
        let start = raw::open_document(&mut min);
        for (position, field) in raw::elements(range.min.as_bytes()).enumerate() {
            let (kind, value) =
                if position == 0 { (kind::INT64, &hash[..]) } else { (kind::MIN_KEY, &[][..]) };
            raw::push_element(&mut min, kind, field?.name, value);
        }
        raw::close_document(&mut min, start);
        cut.push(Range { min: RawDocumentBuf::from_bytes(min)?, ..cut[0].clone() });
    }
    Ok(cut)
}

/// For each shard of the backup, the shards of the target that share its documents.
type TargetShards<'a> = BTreeMap<&'a str, Vec<&'a Shard>>;

struct Target<'a> {
    shards: &'a [Shard],
    present: &'a [Chunk],
}

impl<'a> Target<'a> {
    fn holds(&self, shard: &Shard, range: &Range<'_>) -> bool {
        owner_of(self.present, &range.min) == Some(&shard.name)
    }

    /// `None` if the backup has one shard, or more than the target.
    fn target_shards(&self, ranges: &[Range<'a>]) -> Option<TargetShards<'a>> {
        let mut bytes = BTreeMap::<&str, u64>::new();
        ranges.iter().for_each(|range| *bytes.entry(range.source).or_default() += range.bytes);
        if !(2..=self.shards.len()).contains(&bytes.len()) {
            return None;
        }
        // First the pairs that zones ask for, then those that spare a migration.
        let fit = |source: &str, shard: &Shard| {
            let own = || ranges.iter().filter(|range| range.source == source);
            let zoned = own().filter(|range| range.zone.is_some_and(|zone| is_in(shard, zone))).count();
            (zoned, own().filter(|range| self.holds(shard, range)).count())
        };
        let mut pairs: Vec<_> =
            bytes.keys().flat_map(|&source| self.shards.iter().map(move |shard| (source, shard))).collect();
        pairs.sort_by_cached_key(|&(source, shard)| Reverse(fit(source, shard)));
        let mut target_shards = TargetShards::new();
        let mut spare = self.shards.iter().collect::<Vec<_>>();
        for (source, shard) in pairs {
            let free = spare.iter().position(|other| other.name == shard.name);
            if let Some(position) = free.filter(|_| !target_shards.contains_key(source)) {
                target_shards.insert(source, vec![spare.remove(position)]);
            }
        }
        for shard in spare {
            let neediest = target_shards
                .iter_mut()
                .max_by_key(|(source, team)| (fit(source, shard).0, bytes[*source] / team.len() as u64));
            neediest?.1.push(shard);
        }
        Some(target_shards)
    }

    /// Groups the ranges by source shard and zone, and divides each group among its target
    /// shards in runs of about equal size.
    fn assign(&self, ranges: &[Range<'a>], target_shards: Option<&TargetShards<'a>>) -> Vec<Placement> {
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (position, range) in ranges.iter().enumerate() {
            groups.entry((target_shards.map(|_| range.source), range.zone)).or_default().push(position);
        }
        let mut homes = vec![""; ranges.len()];
        for ((source, zone), members) in groups {
            let team =
                source.zip(target_shards).map_or(&[][..], |(source, target_shards)| &target_shards[source]);
            let is_allowed = |shard: &&Shard| zone.is_none_or(|zone| is_in(shard, zone));
            let mut free: Vec<_> = team.iter().copied().filter(is_allowed).collect();
            if free.is_empty() {
                free = self.shards.iter().filter(is_allowed).collect();
            }
            let runs = free.len() as u128;
            let total = members.iter().map(|&at| u128::from(ranges[at].bytes)).sum::<u128>();
            let mut dealt = 0;
            let mut current = (u128::MAX, "");
            for position in members {
                let range = &ranges[position];
                let run = (dealt + u128::from(range.bytes) / 2) * runs / total;
                dealt += u128::from(range.bytes);
                if run != current.0 && !free.is_empty() {
                    let nearest = free.iter().position(|shard| self.holds(shard, range)).unwrap_or(0);
                    current = (run, &free.remove(nearest).name);
                }
                homes[position] = current.1;
            }
        }
        let mut placed: Vec<_> = ranges.iter().zip(homes).collect();
        placed.dedup_by_key(|(range, home)| (range.zone, *home));
        placed
            .into_iter()
            .map(|(range, home)| Placement { min: range.min.clone(), shard: home.into() })
            .collect()
    }
}

fn is_in(shard: &Shard, zone: &str) -> bool {
    shard.zones.iter().any(|name| name == zone)
}
