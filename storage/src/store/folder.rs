//! A store in a folder: one file an object.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tempfile::NamedTempFile;
use tidemark_model::{Error, ErrorKind, Result};
use tokio::sync::mpsc;

use super::access::Access;
use super::ring::{PIECES_AT_ONCE, RingWriter};
use super::{ObjectInfo, Pieces, Store};
use crate::buffers::Buffer;

/// Files are written here, and renamed once they are whole and synced.
const PARTIAL: &str = ".partial";
const UPLOADING: &str = "writing to";
/// A call on a hung mount cannot be cancelled, so it is only reported.
const WARN_AFTER: Duration = Duration::from_secs(20);
/// What a timeout on a soft NFS mount gives, and a bad sector too.
const EIO: i32 = 5;
/// What a hard link gives on a file system that has none.
const EPERM: i32 = 1;

/// Keeps objects as files under a folder, which is made on the first write.
///
/// Files and folders are for their owner alone, unless the folder has the setgid bit. Its group then
/// gets the rights to them that it has to the folder.
#[derive(Clone)]
pub struct FolderStore {
    root: Arc<Path>,
    location: Arc<str>,
    ring: bool,
}

impl FolderStore {
    /// The store under `folder`. It writes through io_uring where the system allows that.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        let root: PathBuf = std::path::absolute(folder)
            .map_err(|error| Error::usage(format!("the repository's path cannot be used: {error}")))?
            .components()
            .collect();
        Ok(Self { location: root.to_string_lossy().into(), root: root.into(), ring: true })
    }

    /// Writes with plain system calls only.
    #[must_use]
    pub fn without_io_uring(self) -> Self {
        Self { ring: false, ..self }
    }

    /// Whether packs go through io_uring here: a kernel or a container may refuse it.
    pub fn uses_io_uring(&self) -> bool {
        self.ring && RingWriter::is_available()
    }

    /// Runs `work` on the file or folder of `key`, off the async threads.
    async fn on_path<T: Send + 'static>(
        &self,
        doing: &str,
        key: &str,
        work: impl FnOnce(&Self, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        if key.starts_with('/') || key.split('/').any(|word| word == "..") {
            return Err(Error::damaged(format!("the key {key:?} leads out of the repository")));
        }
        let store = self.clone();
        let path = self.root.join(key);
        let mut task = tokio::task::spawn_blocking(move || work(&store, &path));
        let result = match tokio::time::timeout(WARN_AFTER, &mut task).await {
            Ok(result) => result?,
            Err(_) => {
                // An upload waits for its pieces, so a long one is normal.
                if doing != UPLOADING {
                    tracing::warn!(
                        "{} is held up: {doing} {key} has not ended in {WARN_AFTER:?}",
                        self.location
                    );
                }
                task.await?
            }
        };
        result.map_err(|error| {
            explain(&error).with_source(error).context(format!("{doing} {}/{key}", self.location))
        })
    }

    fn begin_file(&self) -> io::Result<NamedTempFile> {
        let partial = self.root.join(PARTIAL);
        if !partial.is_dir() {
            make_root(&self.root)?;
        }
        let access = Access::of(&self.root)?;
        access.make_folder(&partial)?;
        // Opened by hand, since `tempfile_in` would hide the system's error code.
        let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
        let file = tempfile::Builder::new().make_in(partial, create)?;
        access.grant(file.as_file())?;
        Ok(file)
    }

    fn commit(&self, mut file: NamedTempFile, path: &Path, replace: bool) -> io::Result<()> {
        file.as_file().sync_data()?;
        let access = Access::of(&self.root)?;
        let folders = || path.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.root));
        // A delete removes a folder that it empties, perhaps just after it was made here.
        for attempts_left in (0..3).rev() {
            folders().take(1).try_for_each(|folder| access.make_folder(folder))?;
            match if replace { file.persist(path) } else { file.persist_noclobber(path) } {
                Ok(_) => break,
                Err(failed) if failed.error.kind() == io::ErrorKind::NotFound && attempts_left > 0 => {
                    file = failed.file;
                }
                Err(failed) if !replace => return Err(without_links(failed.error)),
                Err(failed) => return Err(failed.error),
            }
        }
        folders().try_for_each(sync_folder)
    }

    /// Writes what has arrived, a round at a time, until `None` ends the file.
    fn write_pieces(&self, mut file: &File, queue: &mut mpsc::Receiver<Option<Bytes>>) -> io::Result<()> {
        let mut ring = self.ring.then(|| RingWriter::new(file).ok()).flatten();
        let mut arrived = Vec::new();
        while queue.blocking_recv_many(&mut arrived, PIECES_AT_ONCE) > 0 {
            let ended = arrived.last().is_some_and(Option::is_none);
            let pieces: Vec<Bytes> = arrived.drain(..).flatten().collect();
            match &mut ring {
                Some(ring) => ring.append(pieces)?,
                None => pieces.iter().try_for_each(|piece| file.write_all(piece))?,
            }
            if ended {
                return Ok(());
            }
        }
        Err(io::Error::other("given up"))
    }
}

#[async_trait]
impl Store for FolderStore {
    fn location(&self) -> &str {
        &self.location
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        self.on_path("writing", key, move |store, path| {
            let mut file = store.begin_file()?;
            file.as_file_mut().write_all(&content)?;
            store.commit(file, path, false)
        })
        .await
    }

    async fn upload(&self, key: &str, mut pieces: Pieces) -> Result<()> {
        // `None` ends the file. A channel that closes without it was given up.
        let (sender, mut queue) = mpsc::channel::<Option<Bytes>>(PIECES_AT_ONCE);
        let write = self.on_path(UPLOADING, key, move |store, path| {
            let file = store.begin_file()?;
            store.write_pieces(file.as_file(), &mut queue)?;
            store.commit(file, path, true)
        });
        let feed = async move {
            while let Some(piece) = tokio::select! {
                piece = pieces.try_next() => piece?,
                () = sender.closed() => None,
            } {
                let _ = sender.send(Some(piece)).await;
            }
            let _ = sender.send(None).await;
            Ok(())
        };
        let (fed, written): (Result<()>, _) = tokio::join!(feed, write);
        fed.and(written)
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.on_path("reading", key, move |_, path| {
            let mut file = File::open(path)?;
            let range = range.unwrap_or(0..u64::MAX);
            let file_bytes = file.metadata()?.len();
            let length = range.end.min(file_bytes).saturating_sub(range.start);
            let mut content = Buffer::with_capacity(length as usize);
            file.seek(io::SeekFrom::Start(range.start.min(file_bytes)))?;
            file.take(length).read_to_end(&mut content)?;
            Ok(content.freeze())
        })
        .await
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        self.list_after(prefix, "")
    }

    fn list_after<'a>(&'a self, prefix: &'a str, after: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        // A folder at a time, so that the first files of a huge foreign tree come at once.
        let folders = stream::try_unfold(vec![prefix.to_owned()], move |mut waiting| async move {
            let Some(prefix) = waiting.pop() else { return Ok(None) };
            let mut files = Vec::new();
            let floor =
                after.strip_prefix(&prefix).filter(|name| !name.contains('/')).unwrap_or_default().to_owned();
            for (name, metadata) in
                self.on_path("listing", &prefix, move |_, path| entries(path, &floor)).await?
            {
                if metadata.is_dir() {
                    waiting.push(format!("{prefix}{name}/"));
                } else if format!("{prefix}{name}").as_str() > after {
                    files.push(Ok(ObjectInfo::new(
                        prefix.clone() + &name,
                        metadata.len(),
                        modified(&metadata),
                    )));
                }
            }
            Ok::<_, Error>(Some((stream::iter(files), waiting)))
        });
        folders.try_flatten().boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let nested = key.matches('/').count() > 1;
        self.on_path("removing", key, move |_, path| {
            unless_gone(fs::remove_file(path))?;
            if let Some(folder) = path.parent().filter(|_| nested) {
                // Fails, rightly, while the folder holds other files.
                let _ = fs::remove_dir(folder);
            }
            Ok(())
        })
        .await
    }

    async fn clear_uploads(&self, before: Timestamp) -> Result<u64> {
        self.on_path("clearing", PARTIAL, move |_, partial| {
            let mut cleared = 0;
            for entry in unless_gone(fs::read_dir(partial))?.into_iter().flatten() {
                let path = entry?.path();
                if unless_gone(path.metadata())?.is_some_and(|metadata| modified(&metadata) < before) {
                    cleared += u64::from(unless_gone(fs::remove_file(path))?.is_some());
                }
            }
            Ok(cleared)
        })
        .await
    }
}

/// Makes the repository's folder, for its owner alone, and makes its name durable.
fn make_root(root: &Path) -> io::Result<()> {
    let missing = root.ancestors().take_while(|folder| !folder.exists()).count();
    Access::Owner.make_folder(root)?;
    root.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    // A folder is gone only if what was just put into it has been deleted since.
    unless_gone(File::open(folder))?.map_or(Ok(()), |folder| folder.sync_all())
}

/// What `folder` holds, without what file systems and file managers put there.
/// Without the plain files whose names sort before `floor`, which saves asking for their sizes.
fn entries(folder: &Path, floor: &str) -> io::Result<Vec<(String, fs::Metadata)>> {
    let mut entries = Vec::new();
    for entry in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_earlier = name.as_str() < floor && entry.file_type().is_ok_and(|kind| kind.is_file());
        if !is_earlier && !matches!(&*name, PARTIAL | "lost+found" | ".DS_Store" | ".snapshot" | ".zfs") {
            entries.extend(unless_gone(entry.path().metadata())?.map(|metadata| (name, metadata)));
        }
    }
    Ok(entries)
}

fn modified(metadata: &fs::Metadata) -> Timestamp {
    metadata.modified().ok().and_then(|time| time.try_into().ok()).unwrap_or_else(Timestamp::now)
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Where a rename cannot refuse to replace a file, a hard link does it. Some mounts have neither.
fn without_links(error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::Unsupported && error.raw_os_error() != Some(EPERM) {
        return error;
    }
    let cause =
        format!("this file system has neither hard links nor a rename that refuses to replace: {error}");
    io::Error::new(io::ErrorKind::Unsupported, cause)
}

fn explain(error: &io::Error) -> Error {
    use io::ErrorKind as Io;
    match error.kind() {
        Io::NotFound => Error::new(ErrorKind::NotFound, error),
        Io::AlreadyExists => Error::new(ErrorKind::AlreadyExists, error),
        Io::PermissionDenied | Io::ReadOnlyFilesystem => Error::new(ErrorKind::Denied, error)
            .with_hint("run as a user with rights to the repository's folder, or choose another with --repo"),
        Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => Error::failed(error)
            .with_hint("free some space on the repository's disk, for example with `tidemark prune`"),
        Io::NotADirectory => Error::usage(error).with_hint("--repo must name a folder, not a file"),
        Io::Unsupported => Error::failed(error).with_hint(
            "choose a folder on a local disk or NFS; for a mounted bucket, give --repo its s3://, gs:// or az:// location",
        ),
        // The read itself failed, so this is no evidence that the data is damaged.
        kind if error.raw_os_error() == Some(EIO)
            || matches!(kind, Io::TimedOut | Io::StaleNetworkFileHandle | Io::HostUnreachable | Io::NotConnected) =>
        {
            Error::unavailable(error).with_hint(
                "check the disk or the mount, and try again; if one file stays unreadable, move it out of the repository and run `tidemark repair`",
            )
        }
        _ => Error::failed(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn failing_with(error: io::Error) -> Error {
        let store = FolderStore::new("unused").unwrap();
        store.on_path("reading", "key", |_, _| Err::<(), _>(error)).await.unwrap_err()
    }

    #[tokio::test]
    async fn a_mount_that_does_not_answer_is_no_damage() {
        let kinds = [io::ErrorKind::TimedOut, io::ErrorKind::StaleNetworkFileHandle].map(io::Error::from);
        for error in kinds.into_iter().chain([io::Error::from_raw_os_error(EIO)]) {
            let kind = error.kind();
            let error = failing_with(error).await;
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            let source = std::error::Error::source(&error).unwrap();
            assert_eq!(source.downcast_ref::<io::Error>().unwrap().kind(), kind);
        }
    }

    #[tokio::test]
    async fn a_mount_without_hard_links_is_named() {
        for error in [io::Error::from_raw_os_error(EPERM), io::ErrorKind::Unsupported.into()] {
            let error = failing_with(without_links(error)).await;
            assert!(error.to_string().contains("hard links") && error.hint().unwrap().contains("s3://"));
        }
        let taken = without_links(io::ErrorKind::AlreadyExists.into());
        assert_eq!(failing_with(taken).await.kind(), ErrorKind::AlreadyExists);
    }
}
