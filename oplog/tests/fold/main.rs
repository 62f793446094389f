//! The fold against real servers, and against entries that no server writes on demand.

mod entries;
mod history;
mod oracle;
mod spill;
mod workload;

use bson::RawDocumentBuf;
use tidemark_model::sort::Scratch;
use tidemark_model::{Batch, CollectionSpec, Point, Result, Selection};
use tidemark_oplog::{Bounds, FoldOutput, Folded, Window};

const AMPLE_MEMORY: usize = 256 << 20;

fn batch<'a>(documents: impl IntoIterator<Item = &'a RawDocumentBuf>) -> Batch {
    Batch::from_stream(documents.into_iter().map(|one| one.as_bytes()).collect::<Vec<_>>().concat()).unwrap()
}

fn scratch() -> Scratch {
    Scratch::new(&std::env::temp_dir(), None)
}

fn between(copy_start: Point, point: Point) -> Bounds {
    Bounds { copy_start, mark: point, point }
}

fn fold_window(specs: &[CollectionSpec], entries: &Batch, bounds: Bounds) -> Result<Folded> {
    let mut window = Window::new(specs, bounds, &Selection::default(), &scratch(), AMPLE_MEMORY);
    window.accept(entries)?;
    window.finish()
}

fn fold_batches(
    folded: &Folded,
    position: usize,
    copy: &[Batch],
    wanted: FoldOutput,
    memory: usize,
) -> Result<Vec<Batch>> {
    let mut fold = folded.fold(position, wanted, memory)?;
    let mut batches =
        copy.iter().map(|batch| fold.pass_untouched(batch.clone())).collect::<Result<Vec<_>>>()?;
    let mut rest = fold.finish()?;
    while let Some(batch) = rest.next_batch()? {
        batches.push(batch);
    }
    Ok(batches)
}

fn unpack(batches: &[Batch]) -> Vec<RawDocumentBuf> {
    let documents = batches.iter().flat_map(Batch::documents);
    documents.map(|bytes| RawDocumentBuf::from_bytes(bytes.to_vec()).unwrap()).collect()
}

fn fold_documents(
    folded: &Folded,
    position: usize,
    copy: &[RawDocumentBuf],
    wanted: FoldOutput,
) -> Result<Vec<RawDocumentBuf>> {
    Ok(unpack(&fold_batches(folded, position, &[batch(copy)], wanted, AMPLE_MEMORY)?))
}

fn sorted(mut documents: Vec<RawDocumentBuf>) -> Vec<RawDocumentBuf> {
    documents.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
    documents
}
