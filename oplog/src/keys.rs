//! A set of `_id`s, of any size, for which documents are looked up.

use tidemark_model::sort::{Cursor, Scratch, Sorted, Sorter};
use tidemark_model::{Batch, Result, raw};

use crate::filter::Filter;
use crate::writes::Write;
use crate::{Folded, push_key, retain};

/// Keys as [`push_key`] makes them.
pub struct Keys {
    sorted: Sorted,
    filter: Filter,
    count: u64,
    bytes: u64,
}

impl Keys {
    /// The keys written after the mark, in the collections at these positions.
    pub fn written(collections: &[(&Folded, usize)], scratch: &Scratch, memory_bytes: usize) -> Result<Self> {
        let mut sorter = Sorter::new(scratch, memory_bytes);
        let mut last = Vec::new();
        for &(folded, position) in collections {
            let mut writes = folded.writes.of(folded.collections[position].number)?;
            while let Some((key, value)) = writes.record()? {
                let Write { serial, .. } = Write::decode(value)?;
                if key != last && folded.writes.is_after_mark(serial) && !folded.writes.void.contains(serial)
                {
                    sorter.push(0, key, &[], &[])?;
                    key.clone_into(&mut last);
                }
                writes.advance()?;
            }
        }
        Self::sorted(sorter)
    }

    /// A set of one key.
    pub fn one(key: &[u8], scratch: &Scratch) -> Result<Self> {
        let mut sorter = Sorter::new(scratch, 0);
        sorter.push(0, key, &[], &[])?;
        Self::sorted(sorter)
    }

    fn sorted(sorter: Sorter) -> Result<Self> {
        let sorted = sorter.finish()?;
        let (mut count, mut bytes) = (0, 0);
        for_each(&sorted, |key| {
            count += 1;
            bytes += key.len() as u64;
        })?;
        let mut filter = Filter::for_keys(count);
        for_each(&sorted, |key| {
            filter.insert(key);
        })?;
        Ok(Self { sorted, filter, count, bytes })
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// All of them, unless there are more than `count_max` or they take more than `bytes_max`.
    pub fn list(&self, count_max: u64, bytes_max: u64) -> Result<Option<Vec<Vec<u8>>>> {
        if self.count > count_max || self.bytes > bytes_max {
            return Ok(None);
        }
        let mut list = Vec::new();
        for_each(&self.sorted, |key| list.push(key.to_vec()))?;
        Ok(Some(list))
    }

    /// In order. A key that several collections wrote comes once for each.
    pub fn cursor(&self) -> Result<Cursor> {
        self.sorted.read(0)
    }

    /// True for each of them, and for a few others.
    #[inline]
    pub fn may_contain(&self, key: &[u8]) -> bool {
        self.filter.may_contain(key)
    }

    /// The documents that have one of the keys, and a few others.
    pub fn candidates(&self, batch: Batch) -> Result<Batch> {
        let mut key = Vec::new();
        retain(batch, |document| {
            let Some(id) = raw::field(document, "_id")? else { return Ok(false) };
            key.clear();
            push_key(id, &mut key)?;
            Ok(self.filter.may_contain(&key))
        })
    }
}

fn for_each(keys: &Sorted, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let mut cursor = keys.read(0)?;
    while let Some(key) = cursor.key() {
        visit(key);
        cursor.advance()?;
    }
    Ok(())
}
