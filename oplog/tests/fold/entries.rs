//! Entries that are old, rare, damaged or unknown.

use bson::{RawDocumentBuf, Timestamp, raw::cstr, rawdoc};
use tidemark_model::sort::Sorter;
use tidemark_model::{
    Batch, CollectionId, CollectionSpec, ErrorKind, Namespace, OpTime, Point, Result, Selection,
};
use tidemark_oplog::{Bounds, Capture, FoldOutput, Keys, apply_update};

use crate::{AMPLE_MEMORY, batch, between, fold_documents, fold_window, scratch, unpack};

pub const ID: CollectionId = CollectionId([1; 16]);

pub fn at(step: u32) -> Point {
    Point::new(1000, step)
}

pub fn spec(options: RawDocumentBuf) -> CollectionSpec {
    CollectionSpec { namespace: Namespace::parse("shop.orders"), id: Some(ID), options, indexes: Vec::new() }
}

pub fn write(op: &str, object: RawDocumentBuf) -> RawDocumentBuf {
    rawdoc! { "op": op, "ns": "shop.orders", "ui": ID.to_binary(), "o": object }
}

pub fn update(id: i32, change: RawDocumentBuf) -> RawDocumentBuf {
    let mut entry = write("u", change);
    entry.append(cstr!("o2"), rawdoc! { "_id": id });
    entry
}

fn command(object: RawDocumentBuf) -> RawDocumentBuf {
    rawdoc! { "op": "c", "ns": "shop.$cmd", "ui": ID.to_binary(), "o": object }
}

fn part(previous: u32, object: RawDocumentBuf) -> RawDocumentBuf {
    let previous = Timestamp::from(if previous == 0 { Point::MIN } else { at(previous) });
    rawdoc! { "op": "c", "ns": "admin.$cmd", "o": object, "lsid": { "id": 1 }, "txnNumber": 1, "prevOpTime": { "ts": previous } }
}

/// Gives the entries the points `at(1)`, `at(2)` and so on.
pub fn oplog(entries: impl IntoIterator<Item = RawDocumentBuf>) -> Batch {
    let stamp = |(step, mut entry): (u32, RawDocumentBuf)| {
        entry.append(cstr!("ts"), Timestamp::from(at(step)));
        entry
    };
    batch(&(1..).zip(entries).map(stamp).collect::<Vec<_>>())
}

fn fold(copy: &[RawDocumentBuf], entries: &Batch, copy_start: Point) -> Result<Vec<RawDocumentBuf>> {
    let folded = fold_window(&[spec(rawdoc! {})], entries, between(copy_start, Point::MAX))?;
    fold_documents(&folded, 0, copy, FoldOutput::Present)
}

fn capture(selection: &Selection, entries: &Batch) -> (Capture, Vec<RawDocumentBuf>, Vec<String>) {
    let (mut capture, mut out) = (Capture::new(OpTime::default(), selection), Vec::new());
    let reasons = capture.accept(entries, &mut out).unwrap().into_iter().map(|found| found.reason).collect();
    (capture, unpack(&[Batch::from_stream(out).unwrap()]), reasons)
}

#[test]
fn what_is_unknown_is_named() {
    let cases = [
        (write("zz", rawdoc! {}), "zz", true),
        (command(rawdoc! { "importCollection": "orders" }), "importCollection", true),
        (command(rawdoc! { "applyOps": [command(rawdoc! { "novel": 1 })] }), "novel", true),
        (command(rawdoc! { "collMod": "orders", "shiny": true }), "shiny", true),
        (update(1, rawdoc! { "$v": 2, "diff": { "zip": {} } }), "zip", false),
        (update(1, rawdoc! { "$v": 3 }), "version 3", false),
        (update(1, rawdoc! { "$inc": { "n": 1 } }), "$inc", false),
    ];
    for (entry, name, breaks_capture) in cases {
        let entries = oplog([entry]);
        let error = fold(&[rawdoc! { "_id": 1 }], &entries, Point::MIN).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
        let (_, stored, reasons) = capture(&Selection::default(), &entries);
        assert_eq!((stored.len(), reasons.iter().any(|reason| reason.contains(name))), (1, breaks_capture));
    }
}

#[test]
fn an_update_of_a_document_that_the_copy_lacks_needs_a_later_delete() {
    let change = || update(7, rawdoc! { "$v": 2, "diff": { "u": { "n": 1 } } });
    assert_eq!(fold(&[], &oplog([change()]), Point::MIN).unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(fold(&[], &oplog([change(), write("d", rawdoc! { "_id": 7 })]), Point::MIN).unwrap(), []);
}

#[test]
fn a_collection_that_the_copy_lacks_needs_a_later_drop() {
    let entries = oplog([write("i", rawdoc! { "_id": 1 }), command(rawdoc! { "drop": "orders" })]);
    assert!(fold_window(&[], &entries, between(Point::MIN, at(1))).unwrap().collections[0].is_missing);
    assert!(fold_window(&[], &entries, between(Point::MIN, at(2))).unwrap().collections.is_empty());
}

#[test]
fn a_commit_with_no_first_part_is_harmless_only_before_the_copy() {
    let last_part = part(900, rawdoc! { "applyOps": [write("i", rawdoc! { "_id": 1 })], "count": 5 });
    let commit = part(900, rawdoc! { "commitTransaction": 1, "commitTimestamp": Timestamp::from(at(1)) });
    for entries in [oplog([last_part]), oplog([commit])] {
        assert_eq!(fold(&[], &entries, Point::MIN).unwrap_err().kind(), ErrorKind::Damaged);
        assert_eq!(fold(&[], &entries, at(1)).unwrap(), []);
    }
}

#[test]
fn repeated_entries_are_applied_once() {
    let entries = oplog([write("i", rawdoc! { "_id": 1 }), write("d", rawdoc! { "_id": 1 })]);
    let entries = unpack(&[entries]);
    assert_eq!(fold(&[], &batch([&entries[0], &entries[1], &entries[0]]), Point::MIN).unwrap(), []);
}

#[test]
fn modifiers_of_old_servers_apply() {
    let document = rawdoc! { "_id": 1, "list": [1, 2], "gone": 1, "inner": { "a": 1 } };
    let change = rawdoc! {
        "$v": 1,
        "$unset": { "gone": true, "list.0": true, "absent.deep": true },
        "$set": { "z": 1, "list.3": 4, "inner.a": 2, "new.deep": 3 },
    };
    let wanted =
        rawdoc! { "_id": 1, "list": [null, 2, null, 4], "inner": { "a": 2 }, "new": { "deep": 3 }, "z": 1 };
    assert_eq!(fold(&[document], &oplog([update(1, change)]), Point::MIN).unwrap(), [wanted]);
}

#[test]
fn a_diff_past_the_limits_is_refused() {
    let nest = |name: &'static str| {
        (0..300).fold(rawdoc! {}, |inner, _| {
            let mut outer = rawdoc! {};
            outer.append(<&bson::raw::CStr>::try_from(name).unwrap(), inner);
            outer
        })
    };
    let cases = [
        (nest("x"), nest("sx")),
        (rawdoc! { "x": [] }, rawdoc! { "sx": { "a": true, "l": i32::MAX } }),
        (rawdoc! { "x": [] }, rawdoc! { "sx": { "a": true, "u2000000000": 1 } }),
    ];
    for (document, diff) in cases {
        let change = rawdoc! { "$v": 2, "diff": diff };
        assert!(apply_update(document.as_bytes(), change.as_bytes(), &mut Vec::new()).is_err());
    }
}

#[test]
fn deleted_documents_come_as_they_last_were() {
    let delete = |id: i32| write("d", rawdoc! { "_id": id });
    let mut cleanup = delete(4);
    cleanup.append(cstr!("fromMigrate"), true);
    let entries = oplog([
        delete(1),
        part(0, rawdoc! { "applyOps": [delete(5)], "prepare": true }),
        update(2, rawdoc! { "$v": 2, "diff": { "i": { "n": 1 } } }),
        delete(2),
        part(2, rawdoc! { "commitTransaction": 1, "commitTimestamp": Timestamp::from(at(4)) }),
        delete(3),
        write("i", rawdoc! { "_id": 3 }),
        cleanup,
        delete(6),
    ]);
    let bounds = Bounds { copy_start: Point::MIN, mark: at(3), point: at(8) };
    let folded = fold_window(&[spec(rawdoc! {})], &entries, bounds).unwrap();
    let keys =
        Keys::written(&[(&folded, 0)], &scratch(), AMPLE_MEMORY).unwrap().list(9, 999).unwrap().unwrap();
    let mut copies = Sorter::new(&scratch(), AMPLE_MEMORY);
    for (key, id) in keys.iter().zip(2..=5) {
        copies.push(0, key, &[], rawdoc! { "_id": id }.as_bytes()).unwrap();
    }
    let mut lookup = folded.lookup(0, copies.finish().unwrap().read(0).unwrap()).unwrap();
    let last_versions = keys.iter().map(|key| {
        lookup.seek(key).unwrap();
        lookup.deleted().map(|(_, document)| RawDocumentBuf::from_bytes(document.to_vec()).unwrap())
    });
    let expected = [Some(rawdoc! { "_id": 2, "n": 1 }), None, None, Some(rawdoc! { "_id": 5 })];
    assert_eq!(last_versions.collect::<Vec<_>>(), expected);
}

#[test]
fn a_filtered_capture_stores_nothing_of_other_collections() {
    let secret = rawdoc! { "op": "i", "ns": "shop.cards", "o": { "_id": "secret" } };
    let kept = write("i", rawdoc! { "_id": 1 });
    let entries = oplog([
        secret.clone(),
        command(rawdoc! { "applyOps": [secret.clone()] }),
        part(0, rawdoc! { "applyOps": [secret.clone()], "partialTxn": true }),
        part(3, rawdoc! { "applyOps": [secret, kept], "count": 3 }),
        command(rawdoc! { "renameCollection": "shop.cards", "to": "shop.orders" }),
    ]);
    let (_, stored, reasons) = capture(&Selection::new(&["shop.orders"], &[]).unwrap(), &entries);
    // The first leaves only its digest.
    assert_eq!((stored.len(), stored[0].get_str("op").unwrap()), (4, "n"));
    assert!(!stored.iter().any(|entry| entry.as_bytes().windows(6).any(|bytes| bytes == b"secret")));
    assert_eq!(fold(&[], &batch(&stored[..3]), Point::MIN).unwrap(), [rawdoc! { "_id": 1 }]);
    assert_eq!(reasons, ["shop.cards, which is not backed up, was renamed to shop.orders"]);
}

#[test]
fn a_span_is_settled_only_before_an_undecided_transaction() {
    let idle = || rawdoc! { "op": "n", "ns": "", "o": {} };
    let entries = oplog([
        idle(),
        part(0, rawdoc! { "applyOps": [], "prepare": true }),
        idle(),
        part(2, rawdoc! { "abortTransaction": 1 }),
    ]);
    let span = |count| capture(&Selection::default(), &entries.slice(0..count)).0.span();
    assert_eq!((span(3).settled.point, span(3).last.point), (at(1), at(3)));
    assert_eq!(span(4).settled.point, at(4));
}

/// A catalog that searched all it has ever held would take minutes over this.
#[test]
fn many_replaced_collections_and_dropped_databases_leave_only_the_last() {
    const ROUNDS: u128 = 30_000;
    let id = |n: u128| CollectionId(n.to_be_bytes());
    let on = |database: &str, n: u128, object: RawDocumentBuf| {
        rawdoc! { "op": "c", "ns": format!("{database}.$cmd"), "ui": id(n).to_binary(), "o": object }
    };
    let round = |n: u128| {
        let target =
            if n.is_multiple_of(2) { id(n - 1).to_binary().into() } else { bson::RawBson::Boolean(true) };
        [
            on("shop", n, rawdoc! { "create": format!("new{n}") }),
            on(
                "shop",
                n,
                rawdoc! { "renameCollection": format!("shop.new{n}"), "to": "shop.orders", "dropTarget": target },
            ),
            on("sho", ROUNDS + n, rawdoc! { "create": "scratch" }),
            rawdoc! { "op": "c", "ns": "sho.$cmd", "o": { "dropDatabase": 1 } },
        ]
    };
    let entries = oplog((1..=ROUNDS).flat_map(round));
    let folded = fold_window(&[spec(rawdoc! {})], &entries, between(Point::MIN, Point::MAX)).unwrap();
    let [last] = &folded.collections[..] else { panic!("{} collections", folded.collections.len()) };
    assert_eq!((last.spec.namespace.to_string(), last.spec.id), ("shop.orders".into(), Some(id(ROUNDS))));
}
