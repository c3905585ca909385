//! The hidden files that writers work in, and telling a live writer's from a dead one's.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{DiskFile, Identity, ReadAt, disk, folder_of, lock};
use crate::error::{ErrorKind, IoContext, Result, bail};

const PREFIX: &str = ".tensorfile-";

/// A larger file is written out before it gets its name, since it may take a while.
const QUICK_SYNC_BYTES: u64 = 8 << 20;

/// A hidden file that is locked while its writer lives. Dropping it removes it.
///
/// On Linux it has no name until it is [synced](Self::sync), so a kill before then leaves nothing.
#[derive(Debug)]
pub(crate) struct Temporary {
    file: DiskFile,
    path: PathBuf,
    suffix: &'static str,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Unnamed,
    Named,
    /// It is no longer ours to remove.
    Released,
}

impl Temporary {
    /// A file that is `private` is its owner's alone. Others get the umask's mode.
    pub fn create(folder: &Path, suffix: &'static str, private: bool) -> Result<Self> {
        let mode = if private { 0o600 } else { 0o666 };
        let unnamed = |_: &Path| disk::open_unnamed(folder, mode);
        match with_new_name(folder, suffix, unnamed) {
            Ok((file, path)) => {
                Self::locked(DiskFile::created_unnamed(file, &path)?, path, suffix, State::Unnamed)
            }
            Err(_) => Self::create_named(folder, suffix, mode),
        }
    }

    #[cfg_attr(not(unix), expect(unused_variables))]
    fn create_named(folder: &Path, suffix: &'static str, mode: u32) -> Result<Self> {
        const ATTEMPTS: usize = 100;
        let mut options = File::options();
        options.read(true).write(true).create_new(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
        // Until the file is locked, `repair` can take it for a dead writer's and remove it.
        for _ in 0..ATTEMPTS {
            let (file, path) = with_new_name(folder, suffix, |path| options.open(path))?;
            match Self::locked(DiskFile::created(file, &path)?, path, suffix, State::Named) {
                Ok(new) if new.path.exists() => return Ok(new),
                Err(error) if error.kind() != ErrorKind::Locked => return Err(error),
                _ => {}
            }
        }
        bail!(Conflict, "another process keeps removing our temporary files")
    }

    fn locked(file: DiskFile, path: PathBuf, suffix: &'static str, state: State) -> Result<Self> {
        let new = Self { file, path, suffix, state };
        lock::mark_in_use(new.file.file().handle())?;
        Ok(new)
    }

    pub fn file(&self) -> &DiskFile {
        &self.file
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the file's bytes durable, and sees that it is at its [`path`](Self::path).
    pub fn sync(&mut self) -> Result<()> {
        if self.state != State::Unnamed {
            return self.file.sync();
        }
        let written = self.file.file().duplicate()?;
        if written.len() > QUICK_SYNC_BYTES {
            self.file.sync()?;
        }
        if self.file.give_name()? {
            self.state = State::Named;
            // Btrfs does not log a file that has no name, and others must record the new link.
            return self.file.sync_all();
        }
        // A sandbox may forbid links.
        let copy = Self::create_named(folder_of(&self.path), self.suffix, 0o600)?;
        copy.file.copy_from(&written, 0..written.len(), 0)?;
        super::attributes::inherit(copy.file.file().handle(), &disk::path_of_unnamed(&written));
        *self = copy;
        self.file.sync()
    }

    /// Gives a file that has been synced a name of its own, and [releases](Self::release) it.
    pub fn rename(&mut self, to: &Path) -> Result<()> {
        self.file.check_usable()?;
        disk::rename(&self.path, to)?;
        to.clone_into(&mut self.path);
        self.release();
        Ok(())
    }

    /// Leaves the file where it is, and unlocks it, unless the caller has kept a handle to it.
    pub fn release(&mut self) {
        self.state = State::Released;
        // Closing would not do: a child that was forked meanwhile would keep the lock.
        if Arc::strong_count(self.file.file()) == 1 {
            lock::unlock(self.file.file().handle());
        }
    }

    /// Whether `name` is one that only our files with this `suffix` have.
    pub fn is_name(name: &OsStr, suffix: &str) -> bool {
        name.to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(suffix))
    }

    /// Removes the file at `path` if its writer is gone, and says whether it did.
    pub fn remove_if_abandoned(path: &Path) -> Result<bool> {
        Self::claim_abandoned(path).map_or(Ok(false), |_claim| disk::remove(path).map(|()| true))
    }

    /// Locks the file at `path` if its writer is gone. Keep the lock until the file is removed.
    pub fn claim_abandoned(path: &Path) -> Option<Claim> {
        let claim = Claim(lock::claim(path)?);
        // Its writer may have renamed or removed it before unlocking.
        (path.exists() && Identity::at(path) == Identity::of_file(&claim.0)).then_some(claim)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if self.state == State::Named && !self.file.is_inherited() {
            let _left_for_repair = disk::remove(&self.path);
            self.release();
        }
    }
}

/// A brief lock on a file. It is given up on drop, even if a forked child has the descriptor.
pub(crate) struct Claim(pub(super) File);

impl Claim {
    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock::unlock(&self.0);
    }
}

fn with_new_name(
    folder: &Path,
    suffix: &str,
    open: impl FnMut(&Path) -> std::io::Result<File>,
) -> Result<(File, PathBuf)> {
    let made =
        tempfile::Builder::new().prefix(PREFIX).suffix(suffix).rand_bytes(12).make_in(folder, open);
    made.and_then(|made| Ok(made.keep()?)).while_trying("create a file in that folder")
}
