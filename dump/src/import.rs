//! Makes a backup of a dump.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use futures::TryStreamExt;
use tidemark_history::state::State;
use tidemark_model::priority::spawn_bulk;
use tidemark_model::{Context, Error, ErrorKind, Layout, Result, SetRole};
use tidemark_storage::{
    BackupHead, BackupId, CollectionCopy, Consistency, FrameRef, Group, Manifest, Origin, PendingFrame,
    Repository, SetCopy, SetOplog, checked_label,
};
use tokio::sync::mpsc;

use super::collector::Collector;
use super::input::cannot_read;
use super::oplog::cannot_fold;
use super::{ImportOptions, Slot, archive, directory};

/// Where a dump is read from.
#[non_exhaustive]
pub enum Source {
    /// An archive, a dump's folder, one database's folder in it, or one collection's `.bson` file.
    Path(PathBuf),
    /// An archive. It is read on a thread that may block.
    Stream(Box<dyn Read + Send>),
}

impl Source {
    fn label(&self) -> String {
        match self {
            Self::Path(path) => path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
            Self::Stream(_) => "stream".into(),
        }
    }

    fn read(self, collector: &mut Collector) -> Result<Option<String>> {
        match self {
            Self::Stream(stream) => archive::read(stream, "the input", collector),
            Self::Path(path) if path.is_dir() => directory::read(&path, collector),
            Self::Path(path) if directory::is_collection_file(&path) => {
                directory::read_collection(&path, collector).map(|()| None)
            }
            Self::Path(path) => {
                let file = File::open(&path).map_err(|error| cannot_read(path.display(), &error))?;
                archive::read(Box::new(file), &path.display().to_string(), collector)
            }
        }
    }
}

/// Publishes the backup only once all of the dump has been read and its oplog has been folded.
pub async fn import(
    repository: &Repository,
    source: Source,
    options: &ImportOptions,
    context: &Context,
) -> Result<Manifest> {
    if let Some(taken) = options.taken.filter(|&taken| taken > jiff::Timestamp::now()) {
        return Err(Error::usage(format!(
            "a dump cannot have been taken at {taken}, which is in the future"
        )));
    }
    checked_label(options.label.as_deref())?;
    let id = BackupId::generate();
    let activity = repository.begin_activity("import", vec![id.clone()]).await;
    let stored = context.interruptible(async {
        let manifest = store(repository, &id, source, options, context).await?;
        prove_foldable(repository, &manifest, context).await?;
        Ok(manifest)
    });
    let outcome = match stored.await {
        Ok(manifest) => repository.publish(&manifest).await.map(|()| manifest),
        failed => failed,
    };
    if outcome.is_err() {
        // An import cannot resume. If this fails too, `prune` still finds the packs.
        let _ = repository.abandon(&id).await;
    }
    activity.end().await;
    outcome
}

async fn store(
    repository: &Repository,
    id: &BackupId,
    source: Source,
    options: &ImportOptions,
    context: &Context,
) -> Result<Manifest> {
    let started = jiff::Timestamp::now();
    let label = source.label();
    let budget = context.budget();
    context.phase("importing", 0);
    let (sender, mut filled) = mpsc::channel(1);
    let mut collector =
        Collector::new(options.clone(), budget.part(1, 4), budget.part(1, 4), sender, context.clone());
    let reading = spawn_bulk(move || {
        let version = source.read(&mut collector)?;
        Ok::<_, Error>((version, collector.specs, collector.oplog, collector.omissions))
    });

    let writer = repository.frame_writer(id, budget.part(1, 2));
    let mut pending: Vec<(Slot, PendingFrame)> = Vec::new();
    while let Some((slot, batch)) = filled.recv().await {
        context.progress(batch.len() as u64, batch.document_bytes() as u64);
        pending.push((slot, writer.write(batch).await?));
    }
    let (server_version, specs, oplog, omissions) = reading.await??;
    options.selection.require_matches(specs.iter().map(|spec| &spec.namespace))?;
    if specs.is_empty() && !omissions.is_empty() {
        return Err(Error::refused("the dump holds nothing that can be imported; it would leave out")
            .with_lines(&omissions));
    }
    let mut frames: BTreeMap<Slot, Vec<FrameRef>> = BTreeMap::new();
    for (slot, frame) in pending {
        frames.entry(slot).or_default().push(frame.await?);
    }
    writer.flush().await?;

    let mut frames_of = |slot| frames.remove(&slot).unwrap_or_default();
    let oplog = oplog.map(|oplog| {
        let (copy_start, span) = oplog.bounds();
        SetOplog { copy_start, span, frames: frames_of(Slot::Oplog) }
    });
    let copy = |(position, spec)| CollectionCopy::new(spec, frames_of(Slot::Collection(position)));
    let collections = specs.into_iter().enumerate().map(copy).collect();
    // A dump does not say whether it is complete, so it is a group of its own and stands in
    // for no other backup.
    let deployment = format!("{:032x}", rand::random::<u128>());
    Ok(Manifest {
        head: BackupHead {
            id: id.clone(),
            group: Group { deployment, selection: options.selection.clone() },
            label,
            layout: if oplog.is_some() { Layout::ReplicaSet } else { Layout::Standalone },
            consistency: if oplog.is_some() { Consistency::Oplog } else { Consistency::None },
            server_version: server_version.unwrap_or_else(|| "unknown".into()),
            started,
            taken: options.taken,
            order: None,
            note: checked_label(options.label.as_deref())?,
        },
        origin: Origin::Import,
        point: oplog.as_ref().map(|oplog| oplog.span.last.point),
        finished: jiff::Timestamp::now(),
        sets: vec![SetCopy { name: "dump".into(), role: SetRole::Whole, collections, oplog }],
        omissions,
        layer: None,
    })
}

/// A dump's oplog comes from a server of any age, and may not fit the documents beside it.
async fn prove_foldable(repository: &Repository, manifest: &Manifest, context: &Context) -> Result<()> {
    if manifest.sets.iter().flat_map(|set| &set.oplog).all(|oplog| oplog.frames.is_empty()) {
        return Ok(());
    }
    let fold = async {
        let state = State::of_manifest(repository, manifest.clone(), context).await?;
        let touched =
            || state.collections().iter().enumerate().filter(|(_, collection)| !collection.is_count_exact);
        context.phase("checking the oplog", touched().map(|(_, collection)| collection.bytes).sum());
        for position in touched().map(|(position, _)| position).collect::<Vec<_>>() {
            let mut batches = state.read(position, context.budget().part(3, 4));
            while let Some(batch) = batches.try_next().await? {
                context.progress(batch.len() as u64, batch.document_bytes() as u64);
            }
        }
        Ok(())
    };
    fold.await.map_err(|error: Error| match error.kind() {
        ErrorKind::Failed | ErrorKind::Damaged | ErrorKind::Refused => cannot_fold(error),
        _ => error,
    })
}
