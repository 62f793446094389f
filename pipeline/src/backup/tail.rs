//! Saves a set's oplog into its backup while the copy runs, so that a short oplog fails no long backup.

use std::sync::Arc;

use tidemark_cluster::{ReplicaSet, Tailed, Tailer};
use tidemark_model::{Batch, Error, OplogSpan, Point, Result};
use tidemark_oplog::Capture;
use tidemark_storage::{Group, SetOplog};
use tokio::sync::{Mutex, watch};
use tokio_util::task::AbortOnDropHandle;

use super::Resources;
use crate::follow::OPLOG_FRAME_BYTES;

pub(super) struct Tail {
    held: Arc<Mutex<Held>>,
    /// How far the oplog is settled, or why it will get no further.
    settled: watch::Receiver<Result<Point>>,
    _task: AbortOnDropHandle<()>,
}

struct Held {
    resources: Resources,
    /// Its span already includes `entries`, but its frames do not.
    oplog: SetOplog,
    entries: Vec<u8>,
}

impl Tail {
    /// Continues `oplog`, which at the start of a backup is empty.
    pub fn start(resources: &Resources, set: &ReplicaSet, group: &Group, oplog: SetOplog) -> Self {
        let (report, settled) = watch::channel(Ok(oplog.span.settled.point));
        let held = Arc::new(Mutex::new(Held { resources: resources.clone(), oplog, entries: Vec::new() }));
        let set = set.clone();
        let group = group.clone();
        let shared = Arc::clone(&held);
        let task = tokio::spawn(async move {
            let Err(error) = run(&set, &group, &shared, &report).await;
            report.send_modify(|settled| *settled = Err(error));
        });
        Self { held, settled, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits until the oplog is read and settled up to `point`. With [`Point::MAX`], waits for a failure.
    pub async fn reach(&self, point: Point) -> Result<()> {
        let mut settled = self.settled.clone();
        let reached =
            settled.wait_for(|settled| !settled.as_ref().is_ok_and(|&settled| settled < point)).await;
        reached.map_err(|_| Error::failed("the reader of the oplog ended early"))?.clone().map(drop)
    }

    /// All that has been read, in frames that the writer's next flush makes durable.
    pub async fn in_frames(&self) -> Result<SetOplog> {
        let mut held = self.held.lock().await;
        held.write().await?;
        Ok(held.oplog.clone())
    }
}

impl Held {
    /// Keeps the entries until their frame is recorded, since a caller may drop this future half way.
    async fn write(&mut self) -> Result<()> {
        if !self.entries.is_empty() {
            let frame =
                self.resources.oplog_writer.write(Batch::from_stream(self.entries.clone())?).await?.await?;
            self.oplog.frames.push(frame);
            self.entries = Vec::new();
        }
        Ok(())
    }
}

async fn run(
    set: &ReplicaSet,
    group: &Group,
    held: &Mutex<Held>,
    report: &watch::Sender<Result<Point>>,
) -> Result<std::convert::Infallible> {
    let (start, copy_start, repository) = {
        let held = held.lock().await;
        (held.oplog.span, held.oplog.copy_start, held.resources.repository.clone())
    };
    let mut tailer = Tailer::new(set.clone(), start.settled);
    let mut capture = Capture::new(start.settled, &group.selection);
    let mut backoff = set.connection().backoff();
    loop {
        let batch = match tailer.next().await {
            Ok(Tailed::Entries(batch)) => batch,
            Ok(Tailed::Gap { .. }) => return Err(lost(set, capture.span().last.point)),
            Err(error) => {
                backoff.wait(error).await.map_err(|error| error.context("cannot read the oplog"))?;
                continue;
            }
        };
        backoff.reset();
        let mut entries = Vec::new();
        for found in capture.accept(&batch, &mut entries)? {
            repository.record_break(group, found.clone()).await?;
            if found.at > copy_start {
                return Err(Error::failed(format!(
                    "the backup cannot be carried past {}: {}",
                    found.at, found.reason
                ))
                .with_hint("take a new backup"));
            }
        }
        drop(batch);
        let mut held = held.lock().await;
        let span = capture.span();
        held.entries.append(&mut entries);
        held.oplog.span =
            OplogSpan { after: start.after, last: span.last.max(start.last), settled: span.settled };
        report.send_modify(|settled| *settled = Ok(span.settled.point));
        if held.entries.len() >= OPLOG_FRAME_BYTES {
            held.write().await?;
        }
    }
}

fn lost(set: &ReplicaSet, last: Point) -> Error {
    Error::refused(format!(
        "the oplog of {} lacks the backup's entry at {last}: it no longer reaches back that far, or the \
         server's history has changed, as after a reverted disk",
        set.connection().label()
    ))
    .with_hint(
        "take a new backup; if the oplog rolls over while one runs, enlarge it with replSetResizeOplog",
    )
}
