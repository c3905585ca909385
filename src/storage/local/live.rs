//! The locks of readers and writers that share a file while it changes.
//!
//! A file's own lock admits readers or one writer. Those who opt out of that announce themselves
//! with locks on single bytes, far beyond any file's end, which the system frees when they die:
//!
//! - A live reader shares `READERS`. A writer that would move or cut bytes must have it alone.
//! - A live writer shares the file's own lock, which keeps a sole writer out, and `WRITERS`, which
//!   ordinary readers look for.
//! - A live writer holds `GATE` while it joins the others, and while it changes the header.
//!
//! Only Linux has such locks, and only on a local disk are they apart from the file's own.

use std::fs::File;
use std::io;
use std::time::Duration;

use super::file::{Access, OpenFile};
use super::lock::{self, FOLDER_TIMEOUT, Lock, Locking};
use super::rules::Rules;
use crate::error::{IoContext, Result, bail};

const READERS: i64 = i64::MAX - 2;
const WRITERS: i64 = i64::MAX - 4;
const GATE: i64 = i64::MAX - 6;

fn is_supported(file: &File) -> bool {
    HAS_BYTE_LOCKS && Rules::of(file).folder_lock_binds_all
}

/// Joins a file's live readers or writers. A writer then holds the gate, until [`open_gate`].
pub(super) fn join(file: &File, access: Access) -> Result<Lock> {
    match (access, is_supported(file)) {
        (Access::Read, false) => Ok(Lock::Needless),
        (Access::Update, false) => lock::lock(file, access, Locking::Try),
        (Access::Read, true) => wait_for(file, READERS, Access::Read).map(|()| Lock::Held),
        (Access::Update, true) => {
            wait_for(file, GATE, Access::Update)?;
            wait_for(file, WRITERS, Access::Read)?;
            // The first makes sure that there is no ordinary reader. From then on none can come.
            if !is_held_by_another(file, WRITERS) {
                lock::lock(file, Access::Update, Locking::Try)?;
            }
            lock::lock_file_itself(file, Access::Read, Locking::Try)
        }
    }
}

pub(super) fn has_writers(file: &File) -> bool {
    is_held_by_another(file, WRITERS)
}

/// A byte's exclusive lock, which is given up on drop.
pub(crate) struct ByteLock<'f>(Option<(&'f File, i64)>);

impl<'f> ByteLock<'f> {
    pub(in crate::storage) fn take(file: &'f File, byte: i64) -> Result<Self> {
        wait_for(file, byte, Access::Update).map(|()| Self(Some((file, byte))))
    }
}

impl Drop for ByteLock<'_> {
    fn drop(&mut self) {
        self.0.inspect(|&(file, byte)| unlock(file, byte));
    }
}

impl OpenFile {
    /// Lets other live writers in, once this one has read the header and recovered the file.
    pub fn open_gate(&self) {
        if is_supported(self.handle()) {
            unlock(self.handle(), GATE);
        }
    }

    /// For a live writer: keeps others from joining, and fails if any has.
    pub fn exclude_live_writers(&self) -> Result<ByteLock<'_>> {
        if !is_supported(self.handle()) {
            return Ok(ByteLock(None));
        }
        let gate = ByteLock::take(self.handle(), GATE)?;
        let is_alone = || Ok((!has_writers(self.handle())).then_some(()));
        if lock::poll(Locking::Try.timeout(), is_alone)?.is_none() {
            bail!(Locked, "other writers have the file open, and would not learn of the change");
        }
        Ok(gate)
    }

    /// Keeps live readers from coming. `None` if there is one already.
    pub fn exclude_live_readers(&self) -> Option<ByteLock<'_>> {
        match is_supported(self.handle()).then(|| try_lock(self.handle(), READERS, Access::Update))
        {
            Some(Ok(is_free)) => is_free.then(|| ByteLock(Some((self.handle(), READERS)))),
            _ => Some(ByteLock(None)),
        }
    }
}

/// Waits for a byte's lock, which nobody keeps from others for long.
pub(in crate::storage) fn wait_for(file: &File, byte: i64, access: Access) -> Result<()> {
    const TIMEOUT: Duration = FOLDER_TIMEOUT;
    let attempt = || Ok(try_lock(file, byte, access).while_trying("lock the file")?.then_some(()));
    match lock::poll(TIMEOUT, attempt)? {
        Some(()) => Ok(()),
        None => bail!(Locked, "another process has kept the file locked for {TIMEOUT:?}"),
    }
}

pub(in crate::storage) const HAS_BYTE_LOCKS: bool =
    cfg!(all(target_os = "linux", target_pointer_width = "64", not(miri)));

pub(in crate::storage) use os::try_lock;
use os::{is_held_by_another, unlock};

/// Sets or asks about a lock of some `kind` on one byte.
#[cfg(target_os = "linux")]
pub(super) fn request(
    file: &File,
    command: i32,
    kind: i32,
    byte: libc::off_t,
) -> io::Result<libc::flock> {
    // SAFETY: the structure holds only integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte, 1);
    // SAFETY: the descriptor is open, and `lock` outlives the call.
    match unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(all(target_os = "linux", target_pointer_width = "64", not(miri)))]
mod os {
    use super::{Access, File, io, request};

    /// Takes a byte's lock or changes its kind, and says whether it was free.
    pub fn try_lock(file: &File, byte: i64, access: Access) -> io::Result<bool> {
        let kind = if access == Access::Read { libc::F_RDLCK } else { libc::F_WRLCK };
        match request(file, libc::F_OFD_SETLK, kind, byte) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }

    pub fn unlock(file: &File, byte: i64) {
        let _freed_on_closing = request(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte);
    }

    /// A lock on the whole file, which is what NFS makes of `flock`, does not count.
    pub fn is_held_by_another(file: &File, byte: i64) -> bool {
        request(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)
            .is_ok_and(|found| i32::from(found.l_type) != libc::F_UNLCK && found.l_start == byte)
    }
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", not(miri))))]
mod os {
    use super::{Access, File, io};

    pub fn try_lock(_: &File, _: i64, _: Access) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn unlock(_: &File, _: i64) {}

    pub fn is_held_by_another(_: &File, _: i64) -> bool {
        false
    }
}
