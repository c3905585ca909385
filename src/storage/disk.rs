//! The write seam. Every change to a file or a folder passes through here, where tests can watch
//! it, fail it, and work out what a power cut would have left.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::local::file;
use super::page_cache::read_ahead;
use super::{OpenFile, ReadAt, zeroed_vec};
use crate::error::{Error, Result, bail, error};

/// One change, as it is about to be made.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only tests look inside"))]
pub(crate) enum Step<'a> {
    /// Announced just after the fact, since a temporary file's name is not known before.
    CreateFile,
    /// The same, for a file that is known by its path but is not there until `GiveName`.
    CreateUnnamed,
    GiveName,
    CreateFolder,
    Write {
        file: &'a File,
        offset: u64,
        bytes: &'a [u8],
    },
    Copy {
        offset: u64,
        source: &'a OpenFile,
        start: u64,
        len: u64,
    },
    SetLen(u64),
    Reserve,
    Sync,
    SyncFolder,
    RenameTo(&'a Path),
    LinkTo(&'a Path),
    Remove,
}

/// Does `act`, which carries out `step` on `path`.
fn perform<T>(
    path: Option<&Path>,
    step: Step<'_>,
    act: impl FnOnce() -> io::Result<T>,
) -> Result<T> {
    #[cfg(test)]
    let act = || super::simulator::observe(path, step).and_then(|()| act());
    act().map_err(|cause| failure(step, cause, cfg!(windows)).in_file(path))
}

/// Words the failure of `step`. The platform is an argument so that tests can try both anywhere.
#[cold]
fn failure(step: Step<'_>, cause: io::Error, on_windows: bool) -> Error {
    let action = match step {
        Step::CreateFile | Step::CreateUnnamed => "create the file",
        Step::GiveName | Step::LinkTo(_) => "link the file",
        Step::CreateFolder => "create the folder",
        Step::Write { .. } | Step::Copy { .. } => "write the file",
        Step::SetLen(_) => "set the file's length",
        Step::Reserve => "reserve space for the file",
        Step::Sync => "sync the file",
        Step::SyncFolder => "sync the folder",
        Step::RenameTo(_) => "move the new file into place",
        Step::Remove => "remove the file",
    };
    match windows_refusal(step, &cause).filter(|_| on_windows) {
        Some(refusal) => error!(
            Locked,
            "cannot {action}, because Windows refuses to {refusal}; drop its stores, tensors and \
             arrays in every process, or save under another name"
        )
        .caused_by(cause),
        None => Error::io(action, cause),
    }
}

/// What Windows would not do to a file that is in use, if that is what `cause` means there.
fn windows_refusal(step: Step<'_>, cause: &io::Error) -> Option<&'static str> {
    const ACCESS_DENIED: i32 = 5;
    const SHARING_VIOLATION: i32 = 32;
    const USER_MAPPED_FILE: i32 = 1224;
    // A mapped file mostly gives the first of these, and so does one that we may not change.
    Some(match (step, cause.raw_os_error()?) {
        (Step::RenameTo(_), ACCESS_DENIED | SHARING_VIOLATION | USER_MAPPED_FILE) => {
            "replace a file that is mapped, open or write-protected"
        }
        (Step::Remove, ACCESS_DENIED | SHARING_VIOLATION | USER_MAPPED_FILE) => {
            "delete a file that is mapped, open or write-protected"
        }
        (Step::SetLen(_), USER_MAPPED_FILE) => "shorten a file that is mapped",
        _ => return None,
    })
}

pub(crate) fn create_folder(path: &Path) -> Result<()> {
    perform(Some(path), Step::CreateFolder, || fs::create_dir(path))
}

pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    let attempt = || perform(Some(from), Step::RenameTo(to), || fs::rename(from, to));
    // Windows may refuse while a reader or a virus scanner has either file open for a moment.
    let unless_in_use = || match attempt() {
        Err(error) if error.kind() == crate::ErrorKind::Locked => Ok(None),
        renamed => renamed.map(Some),
    };
    super::lock::poll(std::time::Duration::from_secs(2), unless_in_use)?.map_or_else(attempt, Ok)
}

/// Gives a file a further name, and says whether the system could. If not, copying it may work, and
/// otherwise says why.
pub(crate) fn link(from: &Path, to: &Path) -> Result<bool> {
    #[cfg(all(test, unix))]
    if super::injection::imposed() == Some(super::injection::Mount::Smb) {
        return Ok(false);
    }
    perform(Some(from), Step::LinkTo(to), || Ok(fs::hard_link(from, to).is_ok()))
}

/// Makes a file in `folder` that has no name, where the system can.
pub(super) fn open_unnamed(folder: &Path, mode: u32) -> io::Result<File> {
    #[cfg(all(test, unix))]
    if super::injection::imposed().is_some() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    os::open_unnamed(folder, mode)
}

/// A path that leads to a file that [`open_unnamed`] made.
pub(super) fn path_of_unnamed(file: &OpenFile) -> PathBuf {
    os::path_of(file.handle())
}

/// Removes a file, unless it is gone already.
pub(crate) fn remove(path: &Path) -> Result<()> {
    perform(Some(path), Step::Remove, || match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    })
}

/// Removes an empty folder.
pub(crate) fn remove_folder(path: &Path) -> Result<()> {
    perform(Some(path), Step::Remove, || fs::remove_dir(path))
}

/// Makes the creations, renames and removals in a folder durable.
pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    let sync = |folder: File| sync_or_fsync(&folder, File::sync_all, cfg!(target_vendor = "apple"));
    perform(Some(path), Step::SyncFolder, || match File::open(path).and_then(sync) {
        // Windows, some network file systems and write-only folders offer no way to ask.
        Err(cause) if matches!(cause.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        synced => synced,
    })
}

/// On macOS `sync` is `F_FULLFSYNC`, which SMB and some other file systems lack.
#[cfg_attr(not(unix), expect(unused_variables))]
fn sync_or_fsync(file: &File, sync: fn(&File) -> io::Result<()>, on_macos: bool) -> io::Result<()> {
    #[cfg(unix)]
    const MISSING: [i32; 4] = [libc::ENOTSUP, libc::EOPNOTSUPP, libc::ENOTTY, libc::EINVAL];
    match sync(file) {
        #[cfg(unix)]
        Err(cause) if on_macos && MISSING.contains(&cause.raw_os_error().unwrap_or(0)) => {
            Ok(rustix::fs::fsync(file)?)
        }
        synced => synced,
    }
}

/// The process's id, on platforms where a fork could change it.
pub(crate) fn process_id() -> u32 {
    if cfg!(unix) { std::process::id() } else { 0 }
}

/// A file being written. It does nothing in a forked child, nor after a sync has failed.
#[derive(Debug)]
pub(crate) struct DiskFile {
    file: Arc<OpenFile>,
    opener: u32,
    sync_failed: AtomicBool,
}

impl DiskFile {
    pub fn new(file: Arc<OpenFile>) -> Self {
        Self { file, opener: process_id(), sync_failed: AtomicBool::new(false) }
    }

    /// Creates a file, which must not exist yet. It is not locked.
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(path);
        Self::created(file.map_err(|e| Error::io("create the file", e).in_file(path))?, path)
    }

    pub(super) fn created(file: File, path: &Path) -> Result<Self> {
        perform(Some(path), Step::CreateFile, || Ok(()))
            .inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(Self::new(Arc::new(OpenFile::new(file, Some(path))?)))
    }

    pub(super) fn created_unnamed(file: File, path: &Path) -> Result<Self> {
        perform(Some(path), Step::CreateUnnamed, || Ok(()))?;
        Ok(Self::new(Arc::new(OpenFile::new(file, Some(path))?)))
    }

    /// Puts a file that has no name at its path, and says whether the system could.
    pub(super) fn give_name(&self) -> Result<bool> {
        let path = self.file.path().unwrap_or(Path::new(""));
        self.perform(Step::GiveName, |file| Ok(os::give_name(file, path).is_ok()))
    }

    pub fn file(&self) -> &Arc<OpenFile> {
        &self.file
    }

    pub fn is_inherited(&self) -> bool {
        self.opener != process_id()
    }

    /// Fails if this writer may no longer write.
    pub fn check_usable(&self) -> Result<()> {
        let checked = (|| {
            if self.is_inherited() {
                bail!(
                    ReadOnly,
                    "a forked child cannot use its parent's writer; open the file anew"
                );
            }
            if self.sync_failed.load(Ordering::Relaxed) {
                bail!(Io, "an earlier sync failed, so what is on disk is unknown; open it anew");
            }
            Ok(())
        })();
        checked.map_err(|error| error.in_file(self.file.path()))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let step = Step::Write { file: self.file.handle(), offset, bytes };
        self.perform(step, |file| file::write_all_at(file, offset, bytes))
    }

    /// Copies a range of `source` to `offset`, inside the kernel where it can.
    pub fn copy_from(&self, source: &OpenFile, range: Range<u64>, offset: u64) -> Result<()> {
        let (start, len) = (range.start, range.end - range.start);
        let step = Step::Copy { offset, source, start, len };
        let copied =
            self.perform(step, |file| os::copy(source.handle(), range.clone(), file, offset))?;
        self.write_from(source, start + copied..range.end, offset + copied)
    }

    /// Copies a range of `source` to `offset` through a buffer.
    pub fn write_from(&self, source: &dyn ReadAt, range: Range<u64>, offset: u64) -> Result<()> {
        const CHUNK: u64 = 4 << 20;
        let mut buffer = zeroed_vec((range.end - range.start).min(CHUNK) as usize)?;
        range.clone().step_by(CHUNK as usize).try_for_each(|start| {
            let chunk = &mut buffer[..(range.end - start).min(CHUNK) as usize];
            source.read_at(start, chunk)?;
            self.write_at(offset + (start - range.start), chunk)
        })
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.perform(Step::SetLen(len), |file| file.set_len(len))
    }

    /// Sets blocks aside for `range`, leaving the length alone. Says whether the system could.
    pub fn reserve(&self, range: Range<u64>) -> Result<bool> {
        Ok(range.is_empty() || self.perform(Step::Reserve, |file| os::reserve(file, range))?)
    }

    /// Sees that overwriting `range` will not need free space, as it would if another file shared
    /// its blocks. Says whether that is sure.
    pub fn reserve_overwrite(&self, range: Range<u64>) -> Result<bool> {
        let rules = self.file.rules();
        let is_own = !rules.may_share_blocks
            || range.is_empty()
            || self.perform(Step::Reserve, |file| os::unshare(file, range.clone()))?
            || !(rules.copies_on_write || os::shares_blocks(self.file.handle(), range.clone()));
        self.reserve(range).map(|_| is_own)
    }

    /// Reserves `range` for writes through a mapping, where a full disk would be a signal. Says
    /// whether the system could.
    pub fn reserve_mapped(&self, range: Range<u64>) -> Result<bool> {
        // A fault dirties its whole folio, which can be this large.
        const FOLIO: u64 = 2 << 20;
        if !range.is_empty() && self.file.rules().may_share_blocks {
            let end = range.end.next_multiple_of(FOLIO).min(self.file.len());
            self.perform(Step::Reserve, |file| {
                os::unshare(file, range.start / FOLIO * FOLIO..end)
            })?;
        }
        self.reserve(range)
    }

    /// Whether a write through a mapping could find the disk full, with no way to ask beforehand.
    pub fn could_fault_when_full(&self) -> bool {
        let (file, len) = (self.file.handle(), self.file.len());
        // Unmapped tensors are copied into memory, so a file that might not fit there takes the risk.
        let cannot_unshare = self.file.rules().copies_on_write && len <= read_ahead::budget();
        (cannot_unshare && os::shares_blocks(file, 0..len))
            || (is_sparse(file) && matches!(self.reserve(0..1), Ok(false)))
    }

    /// Starts sending what has been written to the disk, so that a sync has less to wait for.
    pub fn write_behind(&self) {
        os::write_behind(self.file.handle());
    }

    /// Makes the file's bytes and its length durable.
    pub fn sync(&self) -> Result<()> {
        self.sync_with(|| Ok(()), File::sync_data)
    }

    /// Makes the rest of the file's metadata durable too.
    pub(super) fn sync_all(&self) -> Result<()> {
        self.sync_with(|| Ok(()), File::sync_all)
    }

    /// Makes durable the pages of a mapping that `flush` writes. Its failure counts as a failed sync.
    pub fn sync_mapped(&self, flush: impl FnOnce() -> Result<()>) -> Result<()> {
        // On Linux that is a sync of its own, and another would write every other page too.
        self.sync_with(flush, if cfg!(target_os = "linux") { |_| Ok(()) } else { File::sync_data })
    }

    fn sync_with(
        &self,
        first: impl FnOnce() -> Result<()>,
        sync: fn(&File) -> io::Result<()>,
    ) -> Result<()> {
        self.check_usable()?;
        let sync = |file: &File| sync_or_fsync(file, sync, cfg!(target_vendor = "apple"));
        // The system drops the pages that it failed to write, so trying again would seem to succeed.
        let synced = first().and_then(|()| self.perform(Step::Sync, sync));
        synced.inspect_err(|_| self.sync_failed.store(true, Ordering::Relaxed))
    }

    fn perform<T>(&self, step: Step<'_>, act: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        self.check_usable()?;
        perform(self.file.path(), step, || act(self.file.handle()))
    }
}

#[cfg(unix)]
fn is_sparse(file: &File) -> bool {
    use std::os::unix::fs::MetadataExt;
    file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 < metadata.len())
}

#[cfg(not(unix))]
fn is_sparse(_: &File) -> bool {
    false
}

#[cfg(target_os = "linux")]
mod os {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    use rustix::fs::{AtFlags, CWD, FallocateFlags};
    use rustix::io::{Errno, retry_on_intr};

    use super::{File, Path, PathBuf, Range, io};

    pub fn open_unnamed(folder: &Path, mode: u32) -> io::Result<File> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).custom_flags(libc::O_TMPFILE).mode(mode).open(folder)?;
        // Without `/proc` it could never be given a name.
        path_of(&file).metadata().map(|_| file)
    }

    pub fn path_of(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub fn give_name(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, path_of(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub fn reserve(file: &File, range: Range<u64>) -> io::Result<bool> {
        allocate(file, FallocateFlags::KEEP_SIZE, range)
    }

    pub fn unshare(file: &File, range: Range<u64>) -> io::Result<bool> {
        allocate(file, FallocateFlags::KEEP_SIZE | FallocateFlags::UNSHARE_RANGE, range)
    }

    /// Whether another file or a snapshot is known to share a block of `range`.
    pub fn shares_blocks(file: &File, mut range: Range<u64>) -> bool {
        /// `struct fiemap` and `struct fiemap_extent`, from `linux/fiemap.h`.
        #[repr(C)]
        struct Request {
            start: u64,
            len: u64,
            flags: u32,
            found: u32,
            room: u32,
            reserved: u32,
            extents: [Extent; ROOM],
        }
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        struct Extent {
            start: u64,
            physical: u64,
            len: u64,
            reserved: [u64; 2],
            flags: u32,
            more_reserved: [u32; 3],
        }
        const FS_IOC_FIEMAP: u32 = 0xc020_660b;
        const SHARED: u32 = 0x2000;
        const ROOM: usize = 128;

        while !range.is_empty() {
            let (start, len, extents) =
                (range.start, range.end - range.start, [Extent::default(); ROOM]);
            let mut request =
                Request { start, len, flags: 0, found: 0, room: ROOM as u32, reserved: 0, extents };
            // SAFETY: the descriptor is open, and the kernel fills at most `room` extents.
            unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &mut request) };
            let found = &request.extents[..ROOM.min(request.found as usize)];
            if found.iter().any(|extent| extent.flags & SHARED != 0) {
                return true;
            }
            range.start =
                found.last().map_or(range.end, |last| (last.start + last.len).max(start + 1));
        }
        false
    }

    fn allocate(file: &File, flags: FallocateFlags, range: Range<u64>) -> io::Result<bool> {
        let len = range.end.saturating_sub(range.start);
        match retry_on_intr(|| rustix::fs::fallocate(file, flags, range.start, len)) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => Ok(false),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Returns how much it copied, which is less than all where the kernel will not do it.
    pub fn copy(from: &File, range: Range<u64>, to: &File, mut offset: u64) -> io::Result<u64> {
        let mut next = range.start;
        while next < range.end {
            let len = (range.end - next).min(1 << 30) as usize;
            match rustix::fs::copy_file_range(from, Some(&mut next), to, Some(&mut offset), len) {
                Err(cause @ (Errno::NOSPC | Errno::DQUOT | Errno::IO)) => return Err(cause.into()),
                Ok(0) | Err(_) => break,
                Ok(_) => {}
            }
        }
        Ok(next - range.start)
    }

    pub fn write_behind(file: &File) {
        // SAFETY: the call takes no pointers and the descriptor is open. It does not wait, so it
        // leaves any error for the next sync to report.
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use super::{File, Path, PathBuf, Range, io};

    pub fn open_unnamed(_: &Path, _: u32) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn path_of(_: &File) -> PathBuf {
        PathBuf::new()
    }

    pub fn give_name(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn unshare(_: &File, _: Range<u64>) -> io::Result<bool> {
        Ok(false)
    }

    pub fn shares_blocks(_: &File, _: Range<u64>) -> bool {
        false
    }

    pub fn reserve(_: &File, _: Range<u64>) -> io::Result<bool> {
        Ok(false)
    }

    pub fn copy(_: &File, _: Range<u64>, _: &File, _: u64) -> io::Result<u64> {
        Ok(0)
    }

    pub fn write_behind(_: &File) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn windows_says_that_it_refuses_to_change_a_mapped_file() {
        let rename = Step::RenameTo(Path::new("model.safetensors"));
        let refusals = [
            (rename, &[5, 32, 1224][..], "replace"),
            (Step::Remove, &[5, 32, 1224], "delete"),
            (Step::SetLen(0), &[1224], "shorten"),
        ];
        for (step, codes, verb) in refusals {
            for &code in codes {
                let [windows, unix] =
                    [true, false].map(|is| failure(step, io::Error::from_raw_os_error(code), is));
                let wanted = format!("Windows refuses to {verb} a file that is mapped");
                assert!(windows.message().contains(&wanted), "{windows}");
                assert_eq!(windows.io_error().and_then(io::Error::raw_os_error), Some(code));
                assert_eq!((windows.kind(), unix.kind()), (ErrorKind::Locked, ErrorKind::Io));
            }
        }
    }

    #[cfg(unix)]
    #[test]
    fn macos_falls_back_to_fsync_only_where_a_full_sync_is_missing() {
        let file = tempfile::tempfile().unwrap();
        let missing = |_: &File| Err(io::Error::from_raw_os_error(libc::ENOTSUP));
        let failing = |_: &File| Err(io::Error::from_raw_os_error(libc::EIO));
        assert!(sync_or_fsync(&file, missing, true).is_ok());
        assert!(sync_or_fsync(&file, missing, false).is_err());
        assert!(sync_or_fsync(&file, failing, true).is_err());
    }

    #[test]
    fn other_failures_on_windows_are_not_blamed_on_a_mapping() {
        const DISK_FULL: i32 = 112;
        for (step, code) in
            [(Step::CreateFolder, 5), (Step::SetLen(0), 5), (Step::Remove, DISK_FULL)]
        {
            let error = failure(step, io::Error::from_raw_os_error(code), true);
            assert_eq!(error.kind(), ErrorKind::Io, "{error}");
        }
    }
}
