//! What the cache needs from each operating system.

pub(super) use imp::*;

/// Stands for the page cache through which `file` is written. Writes that were not synced can be
/// relied on only while this stays the same.
pub(super) fn page_cache_id(file: &std::fs::File) -> u64 {
    use std::sync::OnceLock;

    use crate::runtime::PerProcess;

    #[cfg(target_os = "linux")]
    if let Ok(boot) = std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        use rustix::fs::{AtFlags, StatxFlags, statx};
        // Before Linux 6.8 the kernel gives the id that a later mount may take over.
        const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
        let mount = statx(file, "", AtFlags::EMPTY_PATH, MNT_ID_UNIQUE).map_or(0, |s| s.stx_mnt_id);
        return super::Key::of(&format!("{boot} {mount}")).short();
    }
    let _ = file;
    static THIS_PROCESS: PerProcess<OnceLock<u64>> = PerProcess::new();
    *THIS_PROCESS.get().get_or_init(super::random)
}

#[cfg(unix)]
mod imp {
    use std::fs::{DirBuilder, File, Metadata, OpenOptions, TryLockError};
    use std::ops::Range;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
    use std::path::Path;
    use std::{io, mem};

    /// Makes a folder that only its owner can enter, or checks that the one there is ours alone.
    pub fn create_private_folder(path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let found = path.metadata()?;
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o002 != 0 {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "others can write to it"));
        }
        Ok(())
    }

    pub fn open_or_create(path: &Path) -> io::Result<File> {
        OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)
    }

    /// Opens a file that [`if_unused`] then leaves alone, until all processes have closed it.
    pub fn open_in_use(path: &Path) -> io::Result<File> {
        let opened = super::super::poll(|| {
            let file = open_or_create(path)?;
            let is_being_removed = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
            Ok((!is_being_removed && file.metadata()?.nlink() > 0).then_some(file))
        });
        opened?.ok_or_else(|| io::ErrorKind::ResourceBusy.into())
    }

    /// Calls `remove` unless `path` is [in use](open_in_use), and says whether it did.
    pub fn if_unused(path: &Path, remove: impl FnOnce() -> io::Result<()>) -> io::Result<bool> {
        let file = open_or_create(path)?;
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(false);
        }
        remove().map(|()| true)
    }

    pub fn set_sparse_len(file: &File, len: u64) -> io::Result<()> {
        file.set_len(len)
    }

    pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        file.read_at(out, offset)
    }

    pub fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }

    pub fn inode(found: &Metadata) -> u64 {
        found.ino()
    }

    /// The space that a sparse file takes, if the system says.
    pub fn allocated(found: &Metadata) -> Option<u64> {
        Some(found.blocks() * 512)
    }

    /// Takes a lock that belongs to the process, so that a forked child does not share it.
    pub fn try_lock_range(file: &File, range: &Range<u64>) -> io::Result<bool> {
        match set_lock(file, range, libc::F_WRLCK as _) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    pub fn unlock_range(file: &File, range: &Range<u64>) -> io::Result<()> {
        set_lock(file, range, libc::F_UNLCK as _)
    }

    fn set_lock(file: &File, range: &Range<u64>, kind: libc::c_short) -> io::Result<()> {
        // SAFETY: `flock` holds only integers.
        let mut lock: libc::flock = unsafe { mem::zeroed() };
        lock.l_type = kind;
        lock.l_whence = libc::SEEK_SET as _;
        lock.l_start = libc::off_t::try_from(range.start).map_err(io::Error::other)?;
        lock.l_len = libc::off_t::try_from(range.end - range.start).map_err(io::Error::other)?;
        // SAFETY: the descriptor is open, and `F_SETLK` only reads the `flock`.
        match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

#[cfg(windows)]
mod imp {
    use std::fs::{self, File, Metadata, OpenOptions};
    use std::ops::Range;
    use std::os::windows::fs::{FileExt, MetadataExt, OpenOptionsExt};
    use std::os::windows::io::AsRawHandle;
    use std::path::Path;
    use std::{io, ptr};

    use windows_sys::Win32::Foundation::{ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION};
    use windows_sys::Win32::Storage::FileSystem::{
        FILE_SHARE_READ, FILE_SHARE_WRITE, LockFile, UnlockFile,
    };
    use windows_sys::Win32::System::IO::DeviceIoControl;
    use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

    /// It inherits the permissions of its parent, which is private under the user's profile.
    pub fn create_private_folder(path: &Path) -> io::Result<()> {
        fs::create_dir_all(path)
    }

    fn options() -> OpenOptions {
        OpenOptions::new().read(true).write(true).create(true).truncate(false).clone()
    }

    pub fn open_or_create(path: &Path) -> io::Result<File> {
        options().open(path)
    }

    /// Opens a file that cannot be deleted until all processes have closed it.
    pub fn open_in_use(path: &Path) -> io::Result<File> {
        options().share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE).open(path)
    }

    pub fn if_unused(path: &Path, remove: impl FnOnce() -> io::Result<()>) -> io::Result<bool> {
        match fs::remove_file(path) {
            Err(cause) if cause.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32) => Ok(false),
            _ => remove().map(|()| true),
        }
    }

    pub fn set_sparse_len(file: &File, len: u64) -> io::Result<()> {
        let (handle, null, mut returned) = (file.as_raw_handle(), ptr::null_mut(), 0);
        // SAFETY: the handle is open, and this request takes no buffers. Where it fails, the file
        // is merely not sparse.
        unsafe {
            DeviceIoControl(handle, FSCTL_SET_SPARSE, null, 0, null, 0, &mut returned, null.cast())
        };
        file.set_len(len)
    }

    pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        file.seek_read(out, offset)
    }

    pub fn write_all_at(file: &File, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match file.seek_write(bytes, offset)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => (offset, bytes) = (offset + written as u64, &bytes[written..]),
            }
        }
        Ok(())
    }

    /// The time of creation stands in for it.
    pub fn inode(found: &Metadata) -> u64 {
        found.creation_time()
    }

    pub fn allocated(_found: &Metadata) -> Option<u64> {
        None
    }

    pub fn try_lock_range(file: &File, range: &Range<u64>) -> io::Result<bool> {
        let [low, high, len_low, len_high] = halves(range);
        // SAFETY: the handle is open, and the rest are integers.
        if unsafe { LockFile(file.as_raw_handle(), low, high, len_low, len_high) } != 0 {
            return Ok(true);
        }
        let cause = io::Error::last_os_error();
        if cause.raw_os_error() == Some(ERROR_LOCK_VIOLATION as i32) {
            Ok(false)
        } else {
            Err(cause)
        }
    }

    pub fn unlock_range(file: &File, range: &Range<u64>) -> io::Result<()> {
        let [low, high, len_low, len_high] = halves(range);
        // SAFETY: the handle is open, and the rest are integers.
        match unsafe { UnlockFile(file.as_raw_handle(), low, high, len_low, len_high) } {
            0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    fn halves(range: &Range<u64>) -> [u32; 4] {
        let len = range.end - range.start;
        [range.start as u32, (range.start >> 32) as u32, len as u32, (len >> 32) as u32]
    }
}
