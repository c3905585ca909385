//! Locks on files and folders.
//!
//! On Unix a file's lock is released by closing, never by unlocking: a forked child shares it, and
//! by unlocking would free its parent's too.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::file::Access;
use super::live;
use super::origin::Identity;
use super::rules::Rules;
use crate::error::{Error, ErrorKind, IoContext, Result, bail};

/// What to do about a file's lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Locking {
    /// Fail if it is held.
    #[default]
    Try,
    /// Fail if it is still held after so long.
    Wait(Duration),
    /// Like `Try`, but skip it where taking it would drop the file's cached pages.
    IfCheap,
    /// Keep out no other [live](super::live) reader or writer.
    Live,
    Skip,
}

/// How a request for a lock ended, short of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lock {
    Held,
    /// None was asked for, or the file system has none, so that no writer of ours can hold one.
    Needless,
    /// The system had no lock to give. A writer may hold one, so the file must not be mapped.
    Unavailable,
}

/// A process that spawns a program lends it every descriptor until `exec`, locks included. So a
/// file that was just closed can stay locked for an instant.
const SPAWN_GRACE: Duration = Duration::from_millis(100);

/// A folder is locked only for a commit, or while a model's shards are opened for update.
pub(crate) const FOLDER_TIMEOUT: Duration = Duration::from_secs(60);

impl Locking {
    pub fn timeout(self) -> Duration {
        if let Self::Wait(timeout) = self { timeout.max(SPAWN_GRACE) } else { SPAWN_GRACE }
    }
}

/// Takes a shared lock for reading or an exclusive one for updating.
pub(crate) fn lock(file: &File, access: Access, locking: Locking) -> Result<Lock> {
    if locking == Locking::Live {
        return live::join(file, access);
    }
    match lock_file_itself(file, access, locking)? {
        Lock::Held if access == Access::Read && live::has_writers(file) => Err(in_use(access)),
        lock => Ok(lock),
    }
}

/// Like [`lock`], with no regard for live writers, who share this lock.
pub(super) fn lock_file_itself(file: &File, access: Access, locking: Locking) -> Result<Lock> {
    if locking == Locking::Skip || locking == Locking::IfCheap && Rules::of(file).lock_drops_cache {
        return Ok(Lock::Needless);
    }
    let mut is_unlogged = matches!(locking, Locking::Wait(_));
    let taken = poll(locking.timeout(), || match (attempt(file, access), access) {
        (Ok(false), _) if std::mem::take(&mut is_unlogged) => {
            log::info!(target: "tensorfile", "waiting for a lock: {}", in_use(access));
            Ok(None)
        }
        (Ok(taken), _) => Ok(taken.then_some(Lock::Held)),
        (Err(cause), Access::Update) => Err(cause).while_trying("lock the file for update"),
        (Err(cause), Access::Read) => without_lock(cause).map(Some),
    })?;
    taken.ok_or_else(|| in_use(access))
}

/// What a failure to lock means for whoever can go on without.
fn without_lock(cause: io::Error) -> Result<Lock> {
    match cause.raw_os_error() {
        Some(code) if os::NO_LOCKS.contains(&code) => Ok(Lock::Needless),
        #[cfg(unix)]
        Some(libc::ENOLCK) => Ok(Lock::Unavailable),
        _ => Err(cause).while_trying("lock the file (it can be read without a lock: `--no-lock`)"),
    }
}

pub(super) fn in_use(access: Access) -> Error {
    let message = match access {
        Access::Read => {
            "the file is open for update, here or in another process; it stays locked while that \
             store, its live views or its forked workers remain"
        }
        Access::Update => {
            "the file is in use, here or in another process; it stays locked while a store, its \
             live views and tensors, or its forked workers remain"
        }
    };
    Error::new(ErrorKind::Locked, message)
}

/// Takes a shared lock, and does not wait even an instant.
pub(crate) fn share_now(file: &File) -> Result<()> {
    match attempt(file, Access::Read) {
        Ok(true) if !live::has_writers(file) => Ok(()),
        Ok(_) => Err(in_use(Access::Read)),
        Err(cause) => without_lock(cause).map(drop),
    }
}

/// Marks a file that we are making as having a live writer, so that nobody can [`claim`] it.
pub(crate) fn mark_in_use(file: &File) -> Result<()> {
    // A shared lock lets readers in the moment that the file gets its name.
    let access = if Rules::of(file).has_mandatory_locks { Access::Update } else { Access::Read };
    let marked = poll(SPAWN_GRACE, || match attempt(file, access) {
        Ok(taken) => Ok(taken.then_some(Lock::Held)),
        Err(cause) => without_lock(cause).map(Some),
    });
    marked?.map(drop).ok_or_else(|| in_use(Access::Update))
}

/// Opens and locks the file at `path`, if nobody holds a lock on it.
pub(crate) fn claim(path: &Path) -> Option<File> {
    // NFS gives an exclusive lock only to a descriptor that is open for writing.
    let file = File::options().read(true).write(true).open(path).or_else(|_| File::open(path));
    file.ok().filter(|file| attempt(file, Access::Update).unwrap_or(false))
}

/// Gives up a lock for every holder of the descriptor, forked children included.
pub(crate) fn unlock(file: &File) {
    os::unlock(file);
}

/// Repeats `attempt`, with pauses, until it gives something, fails, or `timeout` has passed.
pub(crate) fn poll<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut started = None;
    loop {
        if let Some(done) = attempt()? {
            return Ok(Some(done));
        }
        let waited = started.get_or_insert_with(Instant::now).elapsed();
        if waited >= timeout {
            return Ok(None);
        }
        let pause = (waited / 16).clamp(Duration::from_micros(200), Duration::from_millis(50));
        std::thread::sleep(pause);
    }
}

/// Tries for the lock once, and says whether it was free.
fn attempt(file: &File, access: Access) -> io::Result<bool> {
    use io::ErrorKind::{Interrupted, PermissionDenied, WouldBlock};

    let outcome = || os::try_lock(file, access);
    #[cfg(all(test, unix))]
    let outcome = || tests::as_on_the_imposed_mount(file, access, outcome);
    match outcome() {
        Ok(()) => Ok(true),
        Err(e) if matches!(e.kind(), WouldBlock | Interrupted) || os::is_contended(&e) => Ok(false),
        // This is how SMB reports another machine's lock.
        Err(e) if e.kind() == PermissionDenied && Rules::of(file).has_mandatory_locks => Ok(false),
        Err(e) => Err(e),
    }
}

/// The brief lock that writers take on a folder to change its files. Readers never take it.
///
/// Where a folder's own lock binds only one machine, a file in it is locked too, and is removed
/// afterwards. Where neither can be locked, it holds nothing.
pub(crate) struct FolderLock {
    folder: Option<File>,
    file: Option<(File, PathBuf)>,
}

impl FolderLock {
    pub const FILE_NAME: &str = ".tensorfile.lock";

    pub fn take(folder: &Path) -> Result<Self> {
        Self::take_within(folder, FOLDER_TIMEOUT, || Ok(()))
    }

    /// Waits for as long as `timeout`, unless `keep_waiting` fails first.
    pub fn take_within(
        folder: &Path,
        timeout: Duration,
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let mut is_unlogged = true;
        let attempt = || match Self::attempt(folder) {
            None => {
                if std::mem::take(&mut is_unlogged) {
                    log::info!(target: "tensorfile", "waiting for the lock on the folder {folder:?}");
                }
                keep_waiting().map(|()| None)
            }
            taken => Ok(taken),
        };
        match poll(timeout, attempt)? {
            Some(lock) => Ok(lock),
            None => bail!(Locked, "another process keeps the folder {folder:?} locked"),
        }
    }

    fn attempt(folder: &Path) -> Option<Self> {
        let mut lock = Self { folder: None, file: None };
        if let Ok(handle) = File::open(folder) {
            match attempt(&handle, Access::Update) {
                Ok(true) => lock.folder = Some(handle),
                Ok(false) => return None,
                Err(_) => {}
            }
        }
        if lock.folder.as_ref().is_some_and(|handle| Rules::of(handle).folder_lock_binds_all) {
            return Some(lock);
        }

        let path = folder.join(Self::FILE_NAME);
        let mut options = File::options();
        // The mode is changed below, which must not reach a file that a link leads to.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW);
        let Ok(file) = options.read(true).write(true).create(true).open(&path) else {
            // Either another writer is making or removing it, or nobody can write here at all.
            return path.symlink_metadata().is_err().then_some(lock);
        };
        // If we are killed, the next writer must be able to lock it, whoever that is.
        #[cfg(unix)]
        let _only_its_owner_can = rustix::fs::fchmod(&file, 0o666.into());
        // The last holder removed its file before unlocking, so this may be a file that has gone.
        let is_ours = attempt(&file, Access::Update).unwrap_or(true)
            && Identity::at(&path) == Identity::of_file(&file);
        is_ours.then(|| {
            lock.file = Some((file, path));
            lock
        })
    }
}

impl Drop for FolderLock {
    // The exception to the rule above. This guard lives on one stack for the length of a call, so
    // no child ever drops it, but a child forked meanwhile would hold the folder for life.
    fn drop(&mut self) {
        if let Some((file, path)) = &self.file {
            let _left_for_the_next_writer = fs::remove_file(path);
            unlock(file);
        }
        self.folder.iter().for_each(unlock);
    }
}

#[cfg(any(unix, windows))]
mod os {
    use super::{Access, File, io};

    #[cfg(unix)]
    pub const NO_LOCKS: &[i32] = &[libc::ENOSYS, libc::EOPNOTSUPP, libc::ENOTSUP, libc::EINVAL];
    /// `ERROR_INVALID_FUNCTION` and `ERROR_NOT_SUPPORTED`.
    #[cfg(windows)]
    pub const NO_LOCKS: &[i32] = &[1, 50];

    pub fn try_lock(file: &File, access: Access) -> io::Result<()> {
        match access {
            Access::Read => fs2::FileExt::try_lock_shared(file),
            Access::Update => fs2::FileExt::try_lock_exclusive(file),
        }
    }

    pub fn is_contended(error: &io::Error) -> bool {
        error.raw_os_error() == fs2::lock_contended_error().raw_os_error()
    }

    pub fn unlock(file: &File) {
        let _closing_follows = fs2::FileExt::unlock(file);
    }
}

#[cfg(not(any(unix, windows)))]
mod os {
    use super::{Access, File, io};

    pub const NO_LOCKS: &[i32] = &[];

    pub fn try_lock(_: &File, _: Access) -> io::Result<()> {
        Ok(())
    }

    pub fn is_contended(_: &io::Error) -> bool {
        false
    }

    pub fn unlock(_: &File) {}
}

#[cfg(all(test, unix))]
pub(crate) mod tests {
    use std::cell::RefCell;
    use std::collections::HashSet;

    use rustix::fs::OFlags;

    use super::*;
    use crate::storage::injection::{self, Mount};
    use crate::{Fallback, OpenOptions, Store, StoreMut, Tensor};

    thread_local!(static SHARED: RefCell<HashSet<Option<Identity>>> = RefCell::default());

    pub fn as_on_the_imposed_mount(
        file: &File,
        access: Access,
        try_lock: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let fail = |code| Err(io::Error::from_raw_os_error(code));
        let is_read_only = rustix::fs::fcntl_getfl(file)? & OFlags::RWMODE == OFlags::RDONLY;
        match injection::imposed() {
            Some(Mount::FailingLocks(code)) => fail(code),
            Some(_) if file.metadata()?.is_dir() => Ok(()),
            Some(Mount::Nfs) if access == Access::Update && is_read_only => fail(libc::EBADF),
            Some(Mount::Smb) => {
                try_lock().or_else(|_| fail(libc::EACCES))?;
                SHARED.with_borrow_mut(|shared| match access {
                    Access::Read => shared.insert(Identity::of_file(file)),
                    Access::Update => shared.remove(&Identity::of_file(file)),
                });
                Ok(())
            }
            _ => try_lock(),
        }
    }

    /// Fails as a write would on an imposed SMB mount, if the file has a shared lock.
    pub fn check_write(file: &File) -> io::Result<()> {
        let was_shared = injection::imposed() == Some(Mount::Smb)
            && SHARED.with_borrow(|shared| shared.contains(&Identity::of_file(file)));
        let again = || File::open(format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)));
        match was_shared && again()?.try_lock().is_err() {
            true => Err(io::Error::from_raw_os_error(libc::EACCES)),
            false => Ok(()),
        }
    }

    fn model(folder: &Path) -> PathBuf {
        let path = folder.join("model.safetensors");
        crate::save(&path, [("w", Tensor::from_vec(vec![1u8, 2], &[2]).unwrap())]).unwrap();
        path
    }

    fn map(path: &Path) -> Result<Store> {
        // SAFETY: nothing writes the file while it is viewed.
        unsafe { Store::open(path) }
    }

    #[test]
    fn a_reader_that_cannot_lock_maps_only_if_no_writer_could_either() {
        let folder = tempfile::tempdir().unwrap();
        let path = model(folder.path());
        let failing = |code| injection::on(Mount::FailingLocks(code), || map(&path));
        assert_eq!(failing(libc::ENOSYS).unwrap().fallback(), None);
        assert_eq!(failing(libc::ENOLCK).unwrap().fallback(), Some(Fallback::Unmappable));
        let error = failing(libc::EIO).unwrap_err();
        assert_eq!(error.io_error().unwrap().raw_os_error(), Some(libc::EIO));
        assert!(error.to_string().contains("--no-lock"), "{error}");
    }

    #[test]
    fn on_smb_a_save_works_and_contention_is_a_lock() {
        let folder = tempfile::tempdir().unwrap();
        injection::on(Mount::Smb, || {
            let path = model(folder.path());
            let _writer = StoreMut::open_unmapped(&path).unwrap();
            assert_eq!(map(&path).unwrap_err().kind(), ErrorKind::Locked);
        });
    }

    #[test]
    fn on_nfs_a_listing_takes_no_lock() {
        let folder = tempfile::tempdir().unwrap();
        let path = model(folder.path());
        // SAFETY: nothing is mapped.
        let list = || unsafe { OpenOptions::new().for_listing() }.open_unmapped(&path);
        let _writer = StoreMut::open_unmapped(&path).unwrap();
        assert_eq!(list().unwrap_err().kind(), ErrorKind::Locked);
        assert!(injection::on(Mount::Nfs, list).unwrap().contains("w"));
    }

    #[test]
    fn on_nfs_an_abandoned_file_can_be_claimed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(injection::on(Mount::Nfs, || claim(file.path())).is_some());
    }

    #[test]
    fn a_folders_lock_follows_no_link() {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let (folder, private) =
            (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        symlink(&private, folder.path().join(FolderLock::FILE_NAME)).unwrap();
        let take = || FolderLock::take_within(folder.path(), Duration::ZERO, || Ok(()));
        assert!(injection::on(Mount::Nfs, take).is_err());
        assert_eq!(fs::metadata(&private).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_folders_lock_binds_other_machines_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let take = || FolderLock::take_within(folder.path(), Duration::ZERO, || Ok(()));
        for mount in [Mount::Nfs, Mount::Smb] {
            injection::on(mount, || {
                let held = take().unwrap();
                assert_eq!(take().err().unwrap().kind(), ErrorKind::Locked);
                drop(held);
                assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
                take().unwrap();
            });
        }
    }
}
