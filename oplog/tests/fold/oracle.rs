//! The server is the judge: after random work, the fold must give its bytes.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use mongodb::ClientSession;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tidemark_model::{Batch, CollectionSpec, OpTime, Point, Purpose, Selection};
use tidemark_oplog::{Capture, FoldOutput};
use tidemark_testbed::{Deployment, documents};

use crate::history::{Collection, Snapshot, smeared_copy};
use crate::workload::Workload;
use crate::{batch, between, fold_documents, fold_window, sorted};

async fn start() -> Deployment {
    // Ordinary transactions then take the form of those over 16 MiB.
    let builder = Deployment::builder().parameter("maxNumberOfTransactionOperationsInSingleOplogEntry", "3");
    builder.replica_set(1).await
}

/// The whole oplog, as it would be stored.
async fn captured(server: &Deployment) -> Batch {
    let (mut capture, mut stored) = (Capture::new(OpTime::default(), &Selection::default()), Vec::new());
    let breaks =
        capture.accept(&batch(&documents(server, "local.oplog.rs", None).await), &mut stored).unwrap();
    assert_eq!(breaks, []);
    Batch::from_stream(stored).unwrap()
}

/// Options and indexes, apart from the order of their fields and the width of their numbers.
fn definition(spec: &CollectionSpec) -> BTreeSet<String> {
    let lines = |owner: &str, fields: &RawDocumentBuf| -> Vec<String> {
        let fields = Document::try_from(fields.as_ref()).unwrap().into_iter();
        fields
            .map(|(name, value): (_, Bson)| format!("{owner} {name}: {}", value.into_relaxed_extjson()))
            .collect()
    };
    let indexes = spec.indexes.iter().flat_map(|index| lines(index.get_str("name").unwrap(), index));
    indexes.chain(lines("option", &spec.options)).chain([format!("{:?}", spec.id)]).collect()
}

fn show(documents: &[RawDocumentBuf]) -> String {
    let line = |document: &RawDocumentBuf| {
        Document::try_from(document.as_ref()).unwrap().to_string().replace("pp", "")
    };
    documents.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn assert_folds_to(copy: &[Collection], copy_start: Point, oplog: &Batch, wanted: &Snapshot, case: &str) {
    let specs: Vec<_> = copy.iter().map(|collection| collection.spec.clone()).collect();
    let folded = fold_window(&specs, oplog, between(copy_start, wanted.point)).expect(case);
    let mut wanted: BTreeMap<_, _> = wanted.collections.iter().map(|it| (&it.spec.namespace, it)).collect();
    for (position, found) in folded.collections.iter().enumerate() {
        let name = &found.spec.namespace;
        assert!(!found.is_missing && found.spec.purpose() == Purpose::Data, "{case}: {found:?}");
        let wanted = wanted.remove(name).unwrap_or_else(|| panic!("{case}: {name} should not exist"));
        assert_eq!(definition(&found.spec), definition(&wanted.spec), "{case}: {name}");
        let copied = found.copy.map_or(&[][..], |at| &copy[at].documents);
        let documents = fold_documents(&folded, position, copied, FoldOutput::Present).expect(case);
        let in_order = |documents| {
            if found.spec.is_capped() && !found.spec.is_clustered() { documents } else { sorted(documents) }
        };
        let (documents, wanted) = (in_order(documents), in_order(wanted.documents.clone()));
        assert!(
            documents == wanted,
            "{case}: {name} is\n{}\nand should be\n{}",
            show(&documents),
            show(&wanted)
        );
    }
    assert!(wanted.is_empty(), "{case}: lost {:?}", wanted.keys());
}

async fn random_work_folds(server: &Deployment, seed: u64, steps: usize) {
    server.wipe().await;
    let (mut workload, mut history) =
        (Workload::new(server.client(), seed), vec![Snapshot::take(server).await]);
    workload.prepare().await;
    for _ in 0..steps {
        workload.step().await;
        history.push(Snapshot::take(server).await);
    }
    let (oplog, mut random) = (captured(server).await, StdRng::seed_from_u64(seed));
    for shape in ["diff", "partialTxn", "renameCollection", "collMod", "system.buckets.series"] {
        let is_in = |entry: &[u8]| entry.windows(shape.len()).any(|bytes| bytes == shape.as_bytes());
        assert!(oplog.documents().any(is_in), "the workload made no {shape}");
    }
    for start in 0..=steps {
        let end = (start + random.random_range(0..40)).min(steps);
        let copy = smeared_copy(&history, start..=end, &mut random);
        for point in [end, random.random_range(end..=steps)] {
            let case = format!("seed {seed}, a copy during steps {start} to {end}, folded to step {point}");
            assert_folds_to(&copy, history[start].point, &oplog, &history[point], &case);
        }
    }
}

#[tokio::test]
async fn random_work_folds_from_every_starting_state() {
    let server = start().await;
    prepared_transactions_count_from_their_commit_timestamp(&server).await;
    random_work_folds(&server, 1, 300).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn more_random_work_folds_from_every_starting_state() {
    for seed in 2..5 {
        random_work_folds(&start().await, seed, 600).await;
    }
}

async fn prepare(server: &Deployment, ids: std::ops::Range<i32>) -> (ClientSession, bson::Timestamp) {
    let (client, mut session) = (server.client(), server.client().start_session().await.unwrap());
    session.start_transaction().await.unwrap();
    let insert =
        doc! { "insert": "prepared", "documents": ids.map(|id| doc! { "_id": id }).collect::<Vec<_>>() };
    client.database("one").run_command(insert).session(&mut session).await.unwrap();
    let prepare = doc! { "prepareTransaction": 1, "writeConcern": { "w": "majority" } };
    let reply = client.database("admin").run_command(prepare).session(&mut session).await.unwrap();
    (session, reply.get_timestamp("prepareTimestamp").unwrap())
}

async fn prepared_transactions_count_from_their_commit_timestamp(server: &Deployment) {
    let plain = server.client().database("one").collection::<RawDocumentBuf>("prepared");
    plain.insert_one(rawdoc! { "_id": 0 }).await.unwrap();
    let before = Snapshot::take(server).await;
    let (mut committed, commit_at) = prepare(server, 10..18).await;
    let (mut aborted, _) = prepare(server, 20..28).await;
    plain.insert_one(rawdoc! { "_id": 1 }).await.unwrap();
    let specs = [before.collections[0].spec.clone()];
    let undecided = fold_window(&specs, &captured(server).await, between(before.point, commit_at.into()));
    assert!(undecided.is_err_and(|error| error.to_string().contains("prepared at")));

    let commit = doc! { "commitTransaction": 1, "commitTimestamp": commit_at };
    server.client().database("admin").run_command(commit).session(&mut committed).await.unwrap();
    aborted.abort_transaction().await.unwrap();
    plain.delete_one(doc! { "_id": 10 }).await.unwrap();
    let (oplog, mut sizes) = (captured(server).await, BTreeSet::new());
    for entry in oplog.documents() {
        let point = OpTime::of(entry).unwrap().point;
        if point > before.point {
            let documents = documents(server, "one.prepared", Some(point.into())).await;
            sizes.insert(documents.len());
            let wanted =
                Snapshot { point, collections: vec![Collection { spec: specs[0].clone(), documents }] };
            assert_folds_to(
                &before.collections,
                before.point,
                &oplog,
                &wanted,
                &format!("prepared, at {point}"),
            );
        }
    }
    assert_eq!(sizes, BTreeSet::from([1, 9, 10]));
}
