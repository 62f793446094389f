//! A window far larger than its memory gives the same batches as one that fits.

use std::collections::BTreeMap;

use bson::{RawDocumentBuf, rawdoc};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tidemark_model::sort::{Cipher, Scratch};
use tidemark_model::{Batch, Point, Result, Selection};
use tidemark_oplog::{FoldOutput, Window};

use crate::entries::{oplog, spec, update, write};
use crate::{AMPLE_MEMORY, batch, between, fold_batches, fold_window, sorted, unpack};

const SCANT_MEMORY: usize = 128 << 10;

/// Fails unless each block comes back whole, with its own serial number.
struct Envelope;

impl Cipher for Envelope {
    fn seal(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        block.extend(serial.to_le_bytes());
        block[0] ^= 0xFF;
        Ok(())
    }

    fn open(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        assert_eq!(block.split_off(block.len() - 8), serial.to_le_bytes());
        block[0] ^= 0xFF;
        Ok(())
    }
}

fn document(id: i32, version: i32, padding: usize) -> RawDocumentBuf {
    rawdoc! { "_id": id, "version": version, "padding": "p".repeat(padding) }
}

/// The copy, the oplog, and the documents at its end in natural order.
fn history() -> (Vec<Batch>, Batch, Vec<RawDocumentBuf>) {
    let (mut random, mut entries) = (StdRng::seed_from_u64(1), Vec::new());
    let copy: Vec<_> = (0..8000).map(|id| document(id, 0, 200)).collect();
    // By `_id`: the time of the insert, the version and the padding.
    let mut model: BTreeMap<i32, (i32, i32, usize)> = (0..8000).map(|id| (id, (id, 0, 200))).collect();
    for version in 10_000..50_000 {
        let id = if version % 4 == 0 { 5000 } else { random.random_range(4000..12_000) };
        entries.push(match model.get_mut(&id) {
            None => {
                let padding = if random.random_range(0..50) == 0 { 70_000 } else { 200 };
                model.insert(id, (version, version, padding));
                write("i", document(id, version, padding))
            }
            Some(_) if random.random_range(0..5) == 0 => {
                model.remove(&id);
                write("d", rawdoc! { "_id": id })
            }
            Some((_, own, _)) => {
                *own = version;
                update(id, rawdoc! { "$v": 2, "diff": { "u": { "version": version } } })
            }
        });
    }
    let by_insert: BTreeMap<_, _> = model
        .into_iter()
        .map(|(id, (inserted, version, padding))| (inserted, document(id, version, padding)))
        .collect();
    (copy.chunks(1000).map(batch).collect(), oplog(entries), by_insert.into_values().collect())
}

#[test]
fn a_spilled_fold_equals_one_in_memory() {
    let (copy, entries, wanted) = history();
    assert!(entries.document_bytes() > 100 * SCANT_MEMORY);
    for is_capped in [false, true] {
        let (specs, bounds) = ([spec(rawdoc! { "capped": is_capped })], between(Point::MIN, Point::MAX));
        let scratch = Scratch::new(&std::env::temp_dir(), Some(Box::new(Envelope)));
        let mut window = Window::new(&specs, bounds, &Selection::default(), &scratch, SCANT_MEMORY);
        window.accept(&entries).unwrap();
        let (spilled, held) = (window.finish().unwrap(), fold_window(&specs, &entries, bounds).unwrap());
        assert!(spilled.has_spilled() && !held.has_spilled());

        let spilled = fold_batches(&spilled, 0, &copy, FoldOutput::Present, SCANT_MEMORY).unwrap();
        let held = fold_batches(&held, 0, &copy, FoldOutput::Present, AMPLE_MEMORY).unwrap();
        assert!(spilled.iter().map(Batch::as_stream).eq(held.iter().map(Batch::as_stream)));
        let in_order = |documents| if is_capped { documents } else { sorted(documents) };
        assert!(in_order(unpack(&spilled)) == in_order(wanted.clone()));
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_named() {
    let scratch = Scratch::new("/no/such/folder".as_ref(), None);
    let (specs, bounds) = ([spec(rawdoc! {})], between(Point::MIN, Point::MAX));
    let mut window = Window::new(&specs, bounds, &Selection::default(), &scratch, SCANT_MEMORY);
    let entries = oplog((0..10).map(|id| write("i", document(id, 0, 50_000))));
    let error = window.accept(&entries).and_then(|()| window.finish().map(drop)).unwrap_err();
    assert!(error.to_string().contains("/no/such/folder") && error.hint().unwrap().contains("--temp-dir"));
}

#[test]
fn a_copy_with_no_oplog_yields_each_id_once() {
    let folded =
        fold_window(&[spec(rawdoc! {})], &Batch::default(), between(Point::MIN, Point::MAX)).unwrap();
    let first: Vec<_> = (0..20_000).map(|id| document(id, 0, 0)).collect();
    let again: Vec<_> = (0..20_000).step_by(7).map(|id| document(id, 1, 0)).collect();
    // Too small a count fills the filter, so that false hits are put to the test too.
    let found =
        fold_batches(&folded, 0, &[batch(&first), batch(&again)], FoldOutput::Distinct(5000), SCANT_MEMORY);
    assert!(sorted(unpack(&found.unwrap())) == sorted(first));
}
