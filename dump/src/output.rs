//! Where an export goes. A file or folder gets its name only once it is whole and durable.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::{TempDir, TempPath};
use tidemark_model::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;
/// An export is not encrypted, and may hold password hashes.
const PRIVATE_FILE: u32 = 0o600;
const PRIVATE_FOLDER: u32 = 0o700;
const STAGING_PREFIX: &str = "unfinished-export-";

/// Where an export is written.
#[non_exhaustive]
pub enum Destination {
    /// A new file, or a new or empty folder. JSON lines go into a folder, a file for each
    /// collection, unless the name ends in `.json`, `.jsonl` or `.ndjson`.
    Path(PathBuf),
    /// Takes an archive, or one collection's JSON lines. It is written on a thread that may block.
    Stream(Box<dyn Write + Send>),
}

pub fn cannot_write(error: io::Error) -> Error {
    Error::failed(format!("cannot write the export: {error}")).with_source(error)
}

fn cannot_create(path: &Path, error: &io::Error) -> Error {
    Error::failed(format!("cannot create {}: {error}", path.display()))
}

fn taken(path: &Path) -> Error {
    Error::refused(format!("{} exists already", path.display()))
        .with_hint("an export replaces nothing: remove it, or give --out another name")
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(cannot_write)
}

type Sink = BufWriter<Box<dyn Write + Send>>;

enum Encoder {
    Plain(Sink),
    Gzip(Box<BufWriter<GzEncoder<Sink>>>),
}

/// One stream of bytes. Dropped before [`finish`](Self::finish), it leaves no file.
pub struct Output {
    encoder: Encoder,
    /// A second handle on a regular file, to make it durable.
    file: Option<File>,
    staged: Option<(TempPath, PathBuf)>,
}

impl Output {
    pub fn open(destination: Destination, gzip: bool) -> Result<Self> {
        let path = match destination {
            Destination::Stream(stream) => return Ok(Self::on(stream, gzip)),
            Destination::Path(path) => path,
        };
        match fs::metadata(&path) {
            Ok(found) if found.is_file() || found.is_dir() => return Err(taken(&path)),
            // A pipe or a device, as from a shell's `>(…)`.
            Ok(_) => {
                let pipe =
                    File::options().write(true).open(&path).map_err(|error| cannot_create(&path, &error))?;
                return Ok(Self::on(Box::new(pipe), gzip));
            }
            Err(_) => {}
        }
        let staged = tempfile::Builder::new()
            .prefix(STAGING_PREFIX)
            .permissions(Permissions::from_mode(PRIVATE_FILE))
            .tempfile_in(parent_of(&path));
        let (file, staged) = staged.map_err(|error| cannot_create(&path, &error))?.into_parts();
        Ok(Self { staged: Some((staged, path)), ..Self::on_file(file, gzip)? })
    }

    fn on_file(file: File, gzip: bool) -> Result<Self> {
        Ok(Self { file: Some(file.try_clone().map_err(cannot_write)?), ..Self::on(Box::new(file), gzip) })
    }

    fn on(stream: Box<dyn Write + Send>, gzip: bool) -> Self {
        let sink = BufWriter::with_capacity(BUFFER_BYTES, stream);
        let encoder = if gzip {
            let encoder = GzEncoder::new(sink, Compression::default());
            Encoder::Gzip(Box::new(BufWriter::with_capacity(BUFFER_BYTES, encoder)))
        } else {
            Encoder::Plain(sink)
        };
        Self { encoder, file: None, staged: None }
    }

    pub fn finish(self) -> Result<()> {
        let sink = match self.encoder {
            Encoder::Plain(sink) => Ok(sink),
            Encoder::Gzip(encoder) => encoder.into_inner().map_err(Into::into).and_then(GzEncoder::finish),
        };
        sink.and_then(|mut sink| sink.flush()).map_err(cannot_write)?;
        self.file.as_ref().map_or(Ok(()), File::sync_all).map_err(cannot_write)?;
        let Some((staged, path)) = self.staged else { return Ok(()) };
        staged.persist_noclobber(&path).map_err(|failure| cannot_create(&path, &failure.error))?;
        sync_folder(parent_of(&path))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.encoder {
            Encoder::Plain(sink) => sink.write(bytes),
            Encoder::Gzip(encoder) => encoder.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut self.encoder {
            Encoder::Plain(sink) => sink.flush(),
            Encoder::Gzip(encoder) => encoder.flush(),
        }
    }
}

/// A folder of folders, one for each database. Dropped before [`finish`](Self::finish), it is removed.
pub struct Folder {
    staged: TempDir,
    path: PathBuf,
    /// Whether `path` is an empty folder of the user's. It may be a mount point, so it is
    /// filled, not replaced.
    exists: bool,
    gzip: bool,
}

impl Folder {
    pub fn create(path: PathBuf, gzip: bool) -> Result<Self> {
        let exists = path.exists();
        if exists && !fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()) {
            return Err(taken(&path));
        }
        let staged = tempfile::Builder::new()
            .prefix(STAGING_PREFIX)
            .permissions(Permissions::from_mode(PRIVATE_FOLDER))
            .tempdir_in(if exists { &path } else { parent_of(&path) })
            .map_err(|error| cannot_create(&path, &error))?;
        Ok(Self { staged, path, exists, gzip })
    }

    /// A new file in the folder of `database`, or at the top with `""`. Neither name may hold a `/`.
    pub fn file(&self, database: &str, name: &str) -> Result<Output> {
        let folder = self.staged.path().join(database);
        let name = format!("{name}{}", if self.gzip { ".gz" } else { "" });
        let file = DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(&folder).and_then(|()| {
            File::options().write(true).create_new(true).mode(PRIVATE_FILE).open(folder.join(&name))
        });
        let file = file.map_err(|error| {
            let failure = cannot_create(&self.path.join(database).join(&name), &error);
            match error.kind() {
                io::ErrorKind::AlreadyExists => failure.with_hint(
                    "this file system takes two names that differ only in case for one; use --format archive",
                ),
                _ => failure,
            }
        })?;
        Output::on_file(file, self.gzip)
    }

    pub fn finish(mut self) -> Result<()> {
        let entries = fs::read_dir(self.staged.path()).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(cannot_write)?;
        entries.iter().try_for_each(|entry| sync_folder(&entry.path()))?;
        if self.exists {
            for entry in entries {
                fs::rename(entry.path(), self.path.join(entry.file_name())).map_err(cannot_write)?;
            }
            return sync_folder(&self.path);
        }
        sync_folder(self.staged.path())?;
        fs::rename(self.staged.path(), &self.path).map_err(|error| cannot_create(&self.path, &error))?;
        self.staged.disable_cleanup(true);
        sync_folder(parent_of(&self.path))
    }
}
