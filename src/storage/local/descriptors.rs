//! Reading more files than the process may keep open.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::file::{Access, OpenFile};
use super::lock::Locking;
use super::origin::Origin;
use crate::error::{ErrorKind, Result, error};
use crate::storage::ReadAt;

/// How many descriptors the process may have.
pub(crate) fn descriptor_limit() -> u64 {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return limit;
    }
    u64::MAX
}

impl OpenFile {
    /// Whether this file took one of the last quarter of the process's descriptors, which are left
    /// to the rest of the program. The system hands out the lowest that is free.
    pub fn holds_scarce_descriptor(&self) -> bool {
        #[cfg(unix)]
        let number = std::os::fd::AsRawFd::as_raw_fd(self.handle()) as u64;
        #[cfg(not(unix))]
        let number = 0;
        number >= descriptor_limit() / 4 * 3
    }
}

/// A file that holds no descriptor, and is opened and locked for each read.
pub(crate) struct ClosedFile {
    origin: Origin,
    locking: Locking,
}

impl ClosedFile {
    pub fn new(file: &OpenFile, locking: Locking) -> Self {
        Self { origin: file.origin().clone(), locking }
    }
}

impl ReadAt for ClosedFile {
    fn len(&self) -> u64 {
        self.origin.len
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let path = self.origin.absolute_path().unwrap_or(Path::new(""));
        let read = match OpenFile::open(path, Access::Read, self.locking) {
            Ok(file) => file.read_at(offset, out),
            Err(error) if error.kind() == ErrorKind::Locked => return Err(error),
            Err(error) => Err(error),
        };
        if self.origin.is_stale() {
            let error = error!(
                Conflict,
                "the file has changed, and the old one could not be kept open; open the model again, \
                 and if it has many shards, raise the limit on open files"
            );
            return Err(error.in_file(path));
        }
        read
    }
}

/// Keeps updaters out of any number of files in one folder, with one descriptor.
///
/// It stands in for the files' own locks where a mapping does not keep them. A file is marked by a
/// shared lock on the byte of the folder that has its inode's number, which updaters look for.
#[derive(Debug)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) struct GroupLock {
    folder: File,
    path: std::path::PathBuf,
}

#[cfg(target_os = "linux")]
impl GroupLock {
    /// Marks a file that is locked for reading, in `group` or else in a new one that takes its place.
    /// Says whether it could.
    pub fn mark(group: &mut Option<Arc<Self>>, file: &OpenFile) -> bool {
        let mut mark = || {
            use std::os::unix::fs::MetadataExt;
            // An updater could come by another link, or from another machine.
            let is_sole_link = file.handle().metadata().ok()?.nlink() == 1;
            let path = Self::folder_of(file).filter(|_| is_sole_link)?;
            if group.as_ref().is_none_or(|group| group.path != path) {
                *group = Some(Arc::new(Self { folder: File::open(&path).ok()?, path }));
            }
            Self::request(&group.as_ref()?.folder, libc::F_OFD_SETLK, libc::F_RDLCK, file)
        };
        file.rules().folder_lock_binds_all && mark().is_some()
    }

    /// Whether a reader has marked `file`, which the caller has locked for update.
    pub(super) fn is_marked(file: &OpenFile) -> bool {
        let in_the_way = || {
            let folder = File::open(Self::folder_of(file)?).ok()?;
            Self::request(&folder, libc::F_OFD_GETLK, libc::F_WRLCK, file)
        };
        !file.rules().mapping_keeps_lock && in_the_way() == Some(libc::F_RDLCK)
    }

    fn folder_of(file: &OpenFile) -> Option<std::path::PathBuf> {
        Some(file.origin().absolute_path()?.canonicalize().ok()?.parent()?.to_owned())
    }

    /// Sets or asks about a lock of some `kind` on the file's byte. Gives the kind that came back.
    fn request(folder: &File, command: i32, kind: i32, file: &OpenFile) -> Option<i32> {
        let [inode, ..] = file.origin().stamp();
        let byte = (inode % libc::off_t::MAX as u128) as libc::off_t;
        super::live::request(folder, command, kind, byte).ok().map(|lock| lock.l_type.into())
    }
}

#[cfg(not(target_os = "linux"))]
impl GroupLock {
    pub fn mark(_: &mut Option<Arc<Self>>, _: &OpenFile) -> bool {
        false
    }

    pub(super) fn is_marked(_: &OpenFile) -> bool {
        false
    }
}
