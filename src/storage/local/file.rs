//! Opening a file, and reading it by position.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::descriptors::GroupLock;
use super::lock::{self, Lock, Locking};
use super::origin::{Identity, Origin};
use super::rules::Rules;
use crate::error::{Error, ErrorKind, IoContext, Result, bail};
use crate::storage::page_cache::bulk::LazyBulkReader;
use crate::storage::{ReadAt, hub_cache};

/// What a file is opened for, which also decides its lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Update,
}

/// An open file. Its lock, if it took one, lasts until it is closed and unmapped.
#[derive(Debug)]
pub(crate) struct OpenFile {
    handle: Arc<Handle>,
    origin: Origin,
    regular: bool,
    /// Whether each read is followed by a check that the file has not been written.
    detects_changes: bool,
    /// How far it may be mapped, which is less than all if an appender may cut it.
    mappable_len: AtomicU64,
    pub(in crate::storage) bulk_reader: LazyBulkReader,
    #[cfg(unix)]
    pub(in crate::storage) residency_map: crate::storage::page_cache::mincore::ResidencyMap,
}

#[derive(Debug)]
struct Handle {
    file: File,
    lock: Lock,
}

// Windows frees the lock of a closed file when it sees fit.
#[cfg(windows)]
impl Drop for Handle {
    fn drop(&mut self) {
        if self.lock == Lock::Held {
            lock::unlock(&self.file);
        }
    }
}

impl OpenFile {
    pub fn open(path: &Path, access: Access, locking: Locking) -> Result<Self> {
        Self::open_and_lock(path, access, locking).map_err(|error| error.in_file(path))
    }

    fn open_and_lock(path: &Path, access: Access, locking: Locking) -> Result<Self> {
        // More than this means that the file system has no stable inode numbers.
        const MOST_REPLACEMENTS: usize = 1000;
        if access == Access::Update {
            refuse_unless_updatable(path)?;
        }
        for _ in 0..MOST_REPLACEMENTS {
            let file = File::options().read(true).write(access == Access::Update).open(path);
            let file = file.map_err(|cause| cannot_open(access, cause))?;
            if locking == Locking::Skip || !file.metadata().is_ok_and(|it| it.is_file()) {
                return Self::new(file, Some(path));
            }
            let lock = lock::lock(&file, access, locking)?;
            let opened = Self::over(Handle { file, lock }.into(), Some(path))?;
            if access == Access::Update {
                let unmarked = || Ok((!GroupLock::is_marked(&opened)).then_some(()));
                lock::poll(locking.timeout(), unmarked)?.ok_or_else(|| lock::in_use(access))?;
            }
            // A lock follows the file, which may have been replaced before we got it.
            if !opened.origin.is_replaced() {
                return Ok(opened);
            }
        }
        bail!(Conflict, "the file keeps being replaced while it is opened")
    }

    /// Wraps a file that the caller opened. It is not locked.
    pub fn new(file: File, path: Option<&Path>) -> Result<Self> {
        Self::over(Handle { file, lock: Lock::Needless }.into(), path)
    }

    /// Opens the same file for reading, with no lock, if its path still leads to it.
    pub fn reopen(origin: &Origin) -> Option<Self> {
        let file = Self::new(File::open(origin.absolute_path()?).ok()?, None).ok()?;
        let is_same = origin.identity() == file.origin.identity();
        is_same.then(|| Self { origin: origin.clone(), ..file })
    }

    /// The same file and lock, with the file's present length.
    pub fn duplicate(&self) -> Result<Self> {
        Self::over(self.handle.clone(), self.path())
    }

    /// The same file and lock, taken to be `len` long.
    pub fn resized(&self, len: u64) -> Self {
        let (handle, mut origin) = (self.handle.clone(), self.origin.clone());
        origin.len = len;
        let mappable_len = self.mappable_len().into();
        Self {
            handle,
            origin,
            mappable_len,
            bulk_reader: Default::default(),
            #[cfg(unix)]
            residency_map: Default::default(),
            ..*self
        }
    }

    /// The same file, which we made and is about to be at `path`, locked for update.
    pub fn locked_for_update(&self, path: &Path, locking: Locking) -> Result<Self> {
        let file = self.handle().try_clone().while_trying("duplicate the file")?;
        lock::unlock(&file);
        let lock = lock::lock(&file, Access::Update, locking)?;
        let locked = Self::over(Handle { file, lock }.into(), Some(path))?;
        locked.open_gate();
        Ok(locked)
    }

    /// Makes reads fail with `Conflict` once the file has been written, for one more call each.
    pub fn detecting_changes(self, detects_changes: bool) -> Self {
        Self { detects_changes, ..self }
    }

    fn over(handle: Arc<Handle>, path: Option<&Path>) -> Result<Self> {
        let metadata = handle.file.metadata().while_trying("examine the file")?;
        let origin = Origin::new(path, Identity::of_examined(&handle.file, &metadata), &metadata);
        let regular = metadata.is_file();
        Ok(Self {
            handle,
            origin,
            regular,
            detects_changes: false,
            mappable_len: u64::MAX.into(),
            bulk_reader: Default::default(),
            #[cfg(unix)]
            residency_map: Default::default(),
        })
    }

    /// Refuses any later mapping that reaches beyond `len`.
    pub fn limit_mappings(&self, len: u64) {
        self.mappable_len.store(len, Relaxed);
    }

    pub fn mappable_len(&self) -> u64 {
        self.mappable_len.load(Relaxed)
    }

    pub fn handle(&self) -> &File {
        &self.handle.file
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn path(&self) -> Option<&Path> {
        self.origin.path()
    }

    pub fn rules(&self) -> Rules {
        Rules::of(self.handle())
    }

    pub(super) fn lock(&self) -> Lock {
        self.handle.lock
    }

    /// Pipes and devices are not: they can only be read in order.
    pub fn is_regular(&self) -> bool {
        self.regular
    }

    /// Whether the file can be both read and written by position. Appending ignores positions.
    pub fn is_updatable(&self) -> bool {
        self.regular && is_open_for_update(self.handle())
    }
}

#[cfg(unix)]
fn is_open_for_update(file: &File) -> bool {
    use rustix::fs::OFlags;
    let flags = rustix::fs::fcntl_getfl(file);
    flags.is_ok_and(|flags| flags & (OFlags::RWMODE | OFlags::APPEND) == OFlags::RDWR)
}

#[cfg(windows)]
fn is_open_for_update(file: &File) -> bool {
    use std::os::windows::io::{AsRawHandle, RawHandle};

    const FILE_ACCESS_INFORMATION: u32 = 8;
    const READ_AND_WRITE_DATA: u32 = 0b11;
    #[link(name = "ntdll")]
    unsafe extern "system" {
        fn NtQueryInformationFile(
            file: RawHandle,
            status: *mut [usize; 2],
            information: *mut u32,
            len: u32,
            class: u32,
        ) -> i32;
    }
    let (handle, mut status, mut access) = (file.as_raw_handle(), [0; 2], 0);
    // SAFETY: the handle is open, and this class of information is one `u32`.
    unsafe { NtQueryInformationFile(handle, &mut status, &mut access, 4, FILE_ACCESS_INFORMATION) };
    access & READ_AND_WRITE_DATA == READ_AND_WRITE_DATA
}

#[cfg(not(any(unix, windows)))]
fn is_open_for_update(_: &File) -> bool {
    false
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

impl ReadAt for OpenFile {
    fn len(&self) -> u64 {
        self.origin.len
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let read = read_exact_at(self.handle(), offset, out).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::new(ErrorKind::Truncated, "the file was cut short after it was opened")
            }
            _ => Error::io("read the file", cause),
        });
        // Asked afterwards, since a writer moves the file's times before it moves its bytes.
        let was_written =
            || self.handle().metadata().is_ok_and(|now| self.origin.was_written(&now));
        let read = match self.detects_changes && was_written() {
            true => {
                Err(Error::new(ErrorKind::Conflict, "the file was written after it was opened"))
            }
            false => read,
        };
        read.map_err(|error| error.in_file(self.path()))
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(unix)]
pub(in crate::storage) fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    #[cfg(test)]
    lock::tests::check_write(file)?;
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
