//! Advisory locks on files and folders.
//!
//! A file's lock is released by closing, never by unlocking: a forked child shares it, and by
//! unlocking would free its parent's too.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use crate::error::{IoContext, Result, bail};
use crate::storage::Access;

/// What to do about a file's lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Locking {
    /// Fail if it is held.
    #[default]
    Try,
    Wait,
    Skip,
}

/// A process that spawns a program lends it every descriptor until `exec`, locks included. So a
/// file that was just closed can stay locked for an instant.
const SPAWN_GRACE: Duration = Duration::from_millis(100);

/// A folder is only ever locked for a rename, or while a model's shards are opened.
const FOLDER_PATIENCE: Duration = Duration::from_secs(60);

/// Takes a shared lock for reading or an exclusive one for updating.
pub(crate) fn lock(file: &File, access: Access, locking: Locking) -> Result<()> {
    let taken = match locking {
        Locking::Skip => return Ok(()),
        Locking::Try => poll(file, access, SPAWN_GRACE),
        Locking::Wait => os::wait(file, access).map(|()| true),
    };
    match (taken, access) {
        (Ok(true), _) => Ok(()),
        // Where there are no locks, no writer of ours can hold one.
        (Err(_), Access::Read) => Ok(()),
        (Err(cause), Access::Update) => Err(cause).while_trying("lock the file for update"),
        (Ok(false), Access::Read) => bail!(
            Locked,
            "the file is open for update, here or in another process; it stays locked while that \
             store, its live views or its forked workers remain"
        ),
        (Ok(false), Access::Update) => bail!(
            Locked,
            "the file is in use, here or in another process; it stays locked while a store, its \
             live views and tensors, or its forked workers remain"
        ),
    }
}

/// Marks a file that we are making as having a live writer, so that nobody can [`claim`] it.
pub(crate) fn mark_in_use(file: &File) -> Result<()> {
    // A shared lock lets readers in the moment that the file gets its name. But on Windows it
    // forbids writes even by its holder.
    lock(file, if cfg!(windows) { Access::Update } else { Access::Read }, Locking::Try)
}

/// Whether nobody holds a lock on `file`, which is then ours until it is closed.
pub(crate) fn claim(file: &File) -> bool {
    os::attempt(file, Access::Update).unwrap_or(false)
}

fn poll(file: &File, access: Access, patience: Duration) -> io::Result<bool> {
    let (mut waited, mut pause) = (Duration::ZERO, Duration::from_micros(100));
    while !os::attempt(file, access)? {
        if waited >= patience {
            return Ok(false);
        }
        std::thread::sleep(pause);
        waited += pause;
        pause = (pause * 2).min(Duration::from_millis(5));
    }
    Ok(true)
}

/// A brief lock on a folder: shared to see one version of its files, exclusive to change them.
///
/// Where folders cannot be opened or locked, it holds nothing.
pub(crate) struct FolderLock(Option<File>);

impl FolderLock {
    pub fn take(folder: &Path, access: Access) -> Result<Self> {
        let Ok(handle) = File::open(folder) else { return Ok(Self(None)) };
        match poll(&handle, access, FOLDER_PATIENCE) {
            Ok(true) => Ok(Self(Some(handle))),
            Ok(false) => bail!(Locked, "another process keeps the folder {folder:?} locked"),
            Err(_) => Ok(Self(None)),
        }
    }
}

impl Drop for FolderLock {
    // The exception to the rule above. This guard lives on one stack for the length of a call, so
    // no child ever drops it, but a child forked meanwhile would hold the folder for life.
    fn drop(&mut self) {
        self.0.iter().for_each(os::unlock);
    }
}

#[cfg(any(unix, windows))]
mod os {
    use super::{Access, File, io};

    pub fn attempt(file: &File, access: Access) -> io::Result<bool> {
        let attempt = match access {
            Access::Read => fs2::FileExt::try_lock_shared(file),
            Access::Update => fs2::FileExt::try_lock_exclusive(file),
        };
        match attempt {
            Ok(()) => Ok(true),
            Err(e) if e.raw_os_error() == fs2::lock_contended_error().raw_os_error() => Ok(false),
            Err(e) => Err(e),
        }
    }

    pub fn wait(file: &File, access: Access) -> io::Result<()> {
        loop {
            let waited = match access {
                Access::Read => fs2::FileExt::lock_shared(file),
                Access::Update => fs2::FileExt::lock_exclusive(file),
            };
            if !matches!(&waited, Err(e) if e.kind() == io::ErrorKind::Interrupted) {
                return waited;
            }
        }
    }

    pub fn unlock(file: &File) {
        let _closing_follows = fs2::FileExt::unlock(file);
    }
}

#[cfg(not(any(unix, windows)))]
mod os {
    use super::{Access, File, io};

    pub fn attempt(_: &File, _: Access) -> io::Result<bool> {
        Ok(true)
    }

    pub fn wait(_: &File, _: Access) -> io::Result<()> {
        Ok(())
    }

    pub fn unlock(_: &File) {}
}
