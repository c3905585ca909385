//! Opening a file, knowing it again, and reading it by position.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::lock::{self, Locking};
use crate::error::{Error, ErrorKind, IoContext, Result, bail};
use crate::storage::page_cache::bulk::LazyBulkReader;
use crate::storage::{Blob, hub_cache};

/// What a file is opened for, which also decides its lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Update,
}

/// Which file this is. Numbers recur, so this holds only while the file is open or mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    #[cfg(unix)]
    device_and_inode: (u64, u64),
    #[cfg(not(unix))]
    created: Option<SystemTime>,
}

impl Identity {
    /// The file at `path`, on platforms that can tell any two files apart.
    pub fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().filter(|_| cfg!(unix)).as_ref().map(Self::of)
    }

    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            #[cfg(unix)]
            device_and_inode: (metadata.dev(), metadata.ino()),
            #[cfg(not(unix))]
            created: metadata.created().ok(),
        }
    }
}

/// Where a file was found, and how it stood then.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// As the caller gave it, and made absolute in case the working directory changes.
    paths: Option<(PathBuf, PathBuf)>,
    identity: Identity,
    len: u64,
    created: Option<SystemTime>,
    modified: Option<SystemTime>,
    /// Linux may report every page of another user's file as cached.
    pub(in crate::storage) hides_residency: bool,
}

impl Origin {
    fn new(path: Option<&Path>, metadata: &Metadata) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self {
            paths: path.map(|path| (path.to_owned(), absolute(path))),
            identity: Identity::of(metadata),
            len: metadata.len(),
            created: metadata.created().ok(),
            modified: metadata.modified().ok(),
            hides_residency: belongs_to_another(metadata),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        self.paths.as_ref().map(|(given, _)| given.as_path())
    }

    pub fn absolute_path(&self) -> Option<&Path> {
        self.paths.as_ref().map(|(_, absolute)| absolute.as_path())
    }

    /// Whether the path now leads to another file, a changed one, or none.
    pub fn is_stale(&self) -> bool {
        let unchanged =
            |now: Metadata| self.is(&now) && self.stamp() == Self::new(None, &now).stamp();
        self.absolute_path().is_some_and(|path| !fs::metadata(path).is_ok_and(unchanged))
    }

    /// Bytes that tell this version of the file from others, even after it has been closed.
    /// The device is left out, as it differs between machines that share a file system.
    pub fn stamp(&self) -> [u128; 4] {
        let nanoseconds = |time: Option<SystemTime>| {
            time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
                .map_or(0, |elapsed| elapsed.as_nanos())
        };
        #[cfg(unix)]
        let inode = self.identity.device_and_inode.1;
        #[cfg(not(unix))]
        let inode = 0u64;
        [inode.into(), self.len.into(), nanoseconds(self.created), nanoseconds(self.modified)]
    }

    fn is(&self, metadata: &Metadata) -> bool {
        self.identity == Identity::of(metadata)
    }

    /// Opens the same file for reading, with no lock, if its path still leads to it.
    pub fn reopen(&self) -> Option<OpenFile> {
        let file = File::open(self.absolute_path()?).ok()?;
        let same = self.is(&file.metadata().ok()?);
        same.then(|| OpenFile {
            file,
            origin: self.clone(),
            regular: true,
            bulk_reader: Default::default(),
        })
    }
}

#[cfg(target_os = "linux")]
fn belongs_to_another(metadata: &Metadata) -> bool {
    let user = rustix::process::geteuid();
    !user.is_root() && user.as_raw() != std::os::unix::fs::MetadataExt::uid(metadata)
}

#[cfg(not(target_os = "linux"))]
fn belongs_to_another(_: &Metadata) -> bool {
    false
}

/// An open file. Its lock, if it took one, lasts until it is closed and unmapped.
#[derive(Debug)]
pub(crate) struct OpenFile {
    file: File,
    origin: Origin,
    regular: bool,
    pub(in crate::storage) bulk_reader: LazyBulkReader,
}

impl OpenFile {
    pub fn open(path: &Path, access: Access, locking: Locking) -> Result<Self> {
        Self::open_and_lock(path, access, locking).map_err(|error| error.in_file(path))
    }

    fn open_and_lock(path: &Path, access: Access, locking: Locking) -> Result<Self> {
        // Beyond this many, the file system is not giving a file the same number twice.
        const MOST_REPLACEMENTS: usize = 1000;
        if access == Access::Update {
            refuse_unless_updatable(path)?;
        }
        for _ in 0..MOST_REPLACEMENTS {
            let file = File::options().read(true).write(access == Access::Update).open(path);
            let file = file.map_err(|cause| cannot_open(access, cause))?;
            let opened = Self::new(file, Some(path))?;
            if !opened.regular || locking == Locking::Skip {
                return Ok(opened);
            }
            lock::lock(&opened.file, access, locking)?;
            // A lock follows the file, which may have been replaced or changed before we got it.
            if fs::metadata(path).is_ok_and(|now| opened.origin.is(&now)) {
                return Self::new(opened.file, Some(path));
            }
        }
        bail!(Conflict, "the file keeps being replaced while it is opened")
    }

    /// Wraps a file that the caller opened. It is not locked.
    pub fn new(file: File, path: Option<&Path>) -> Result<Self> {
        let metadata = file.metadata().while_trying("examine the file")?;
        Ok(Self {
            file,
            origin: Origin::new(path, &metadata),
            regular: metadata.is_file(),
            bulk_reader: Default::default(),
        })
    }

    /// Another handle to the same file and lock, which knows the file's present length.
    pub fn duplicate(&self) -> Result<Self> {
        Self::new(self.file.try_clone().while_trying("duplicate the file's handle")?, self.path())
    }

    pub fn handle(&self) -> &File {
        &self.file
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn path(&self) -> Option<&Path> {
        self.origin.path()
    }

    /// Pipes and devices are not: they can only be read in order.
    pub fn is_regular(&self) -> bool {
        self.regular
    }

    /// Whether the file can be both read and written by position. Appending ignores positions.
    pub fn is_updatable(&self) -> bool {
        #[cfg(unix)]
        let opened_for_update = {
            use rustix::fs::OFlags;
            let flags = rustix::fs::fcntl_getfl(&self.file);
            flags.is_ok_and(|flags| flags & (OFlags::RWMODE | OFlags::APPEND) == OFlags::RDWR)
        };
        #[cfg(not(unix))]
        let opened_for_update = io::Write::write(&mut &self.file, &[]).is_ok();
        self.regular && opened_for_update
    }
}

fn refuse_unless_updatable(path: &Path) -> Result<()> {
    let metadata = fs::metadata(path).while_trying("open the file")?;
    hub_cache::refuse_if_inside(path)?;
    if !metadata.is_file() {
        bail!(ReadOnly, "only a regular file can be updated, not a pipe, a device or a folder");
    }
    // The superuser could write it all the same, but somebody meant it to stay as it is.
    if metadata.permissions().readonly() {
        return Err(cannot_open(Access::Update, io::ErrorKind::PermissionDenied.into()));
    }
    Ok(())
}

fn cannot_open(access: Access, cause: io::Error) -> Error {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    match (access, cause.kind()) {
        (Access::Update, PermissionDenied | ReadOnlyFilesystem) => {
            Error::new(ErrorKind::ReadOnly, "cannot update a read-only file").caused_by(cause)
        }
        _ => Error::io("open the file", cause),
    }
}

impl Blob for OpenFile {
    fn len(&self) -> u64 {
        self.origin.len
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let read = read_exact_at(&self.file, offset, out).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::new(ErrorKind::Truncated, "the file was cut short after it was opened")
            }
            _ => Error::io("read the file", cause),
        });
        read.map_err(|error| error.in_file(self.path()))
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(unix)]
pub(in crate::storage) fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(not(unix))]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    at_offset(file, offset, |mut file| io::Read::read_exact(&mut file, out))
}

#[cfg(not(unix))]
pub(in crate::storage) fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    at_offset(file, offset, |mut file| io::Write::write_all(&mut file, bytes))
}

/// Stands in for positioned I/O where every read moves the cursor, which a caller may share.
#[cfg(not(unix))]
fn at_offset(
    mut file: &File,
    offset: u64,
    act: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    use std::io::{Seek, SeekFrom};
    use std::sync::{Mutex, PoisonError};

    static CURSORS: Mutex<()> = Mutex::new(());
    let _guard = CURSORS.lock().unwrap_or_else(PoisonError::into_inner);
    let before = file.stream_position()?;
    file.seek(SeekFrom::Start(offset))?;
    let outcome = act(file);
    file.seek(SeekFrom::Start(before))?;
    outcome
}
