//! Putting a new file in an old one's place, so that a crash leaves one or the other.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::lock::{self, FOLDER_TIMEOUT, FolderLock, Locking};
use super::temporary::{Claim, Temporary};
use super::{DiskFile, attributes, disk, hub_cache};
use crate::error::{Error, ErrorKind, IoContext, Result, bail};

const TEMPORARY_SUFFIX: &str = ".tmp";

/// The folder that holds `path`, which is `.` for a bare name.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// `path`, then what it links to, and so on to a file or to nothing.
pub(super) fn link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS)
}

/// How long a commit waits for locks, and what can cancel it meanwhile.
#[derive(Clone, Default)]
pub(crate) struct LockWait {
    pub locking: Locking,
    /// Called during a wait, which ends if it fails.
    pub cancel: Option<Arc<dyn Fn() -> Result<()> + Send + Sync>>,
}

impl LockWait {
    pub fn check_cancelled(&self) -> Result<()> {
        self.cancel.iter().try_for_each(|cancel| cancel())
    }

    pub fn lock_folder(&self, folder: &Path) -> Result<FolderLock> {
        let timeout = if self.waits() { self.locking.timeout() } else { FOLDER_TIMEOUT };
        FolderLock::take_within(folder, timeout, || self.check_cancelled())
    }

    /// Runs `commit` under the folder's lock, and again for as long as it finds a file open for
    /// update. The folder is unlocked in between, so that other writers can go on.
    pub fn under_folder_lock<T>(
        &self,
        folder: &Path,
        mut commit: impl FnMut(&FolderLock) -> Result<T>,
    ) -> Result<T> {
        self.until_unlocked(|| Ok(commit(&self.lock_folder(folder)?)))
    }

    /// Repeats `attempt` while its inner error is a file's lock.
    fn until_unlocked<T>(&self, mut attempt: impl FnMut() -> Result<Result<T>>) -> Result<T> {
        let mut refusal = None;
        let done = lock::poll(self.locking.timeout(), || match attempt()? {
            // What Windows refuses for a mapping's sake has no lock to wait for.
            Err(error) if error.kind() == ErrorKind::Locked && error.io_error().is_none() => {
                if refusal.is_none() && self.waits() {
                    log::info!("waiting for a lock: {error}");
                }
                refusal = Some(error);
                self.check_cancelled().map(|()| None)
            }
            outcome => outcome.map(Some),
        })?;
        done.ok_or_else(|| refusal.expect("an attempt was refused"))
    }

    fn waits(&self) -> bool {
        matches!(self.locking, Locking::Wait(_))
    }
}

impl fmt::Debug for LockWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockWait").field("locking", &self.locking).finish_non_exhaustive()
    }
}

/// A temporary file that is to become another. Dropping it removes it.
#[derive(Debug)]
pub(crate) struct Replacement {
    temporary: Temporary,
    /// Where the links from `shown` end: the file is replaced, and links to it survive.
    target: PathBuf,
    shown: PathBuf,
    wait: LockWait,
    is_set_aside: bool,
}

/// A [`Replacement`] whose bytes are all on the disk.
#[derive(Debug)]
pub(crate) struct Staged(Replacement);

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        Self::begin_waiting(path, LockWait::default())
    }

    pub fn begin_waiting(path: &Path, wait: LockWait) -> Result<Self> {
        Self::create_temporary(path, wait).map_err(|error| error.in_file(path))
    }

    /// Like [`begin`](Self::begin), but replaces a link itself, and not the file that it leads to.
    pub fn over_link(path: &Path) -> Result<Self> {
        if !path.is_symlink() {
            return Self::begin(path);
        }
        let unused = path.with_added_extension(&TEMPORARY_SUFFIX[1..]);
        hub_cache::refuse_if_inside(&unused).map_err(|error| error.in_file(path))?;
        let target = std::path::absolute(path).while_trying("resolve the path")?;
        Ok(Self { target, shown: path.to_owned(), ..Self::begin(&unused)? })
    }

    /// Like [`begin`](Self::begin), for the writer that has the old file open for update.
    pub fn begin_own(path: &Path) -> Result<Self> {
        // A waiting writer skips the early check for updaters, which would find our own lock.
        let locking = Locking::Wait(std::time::Duration::ZERO);
        Self::begin_waiting(path, LockWait { locking, cancel: None })
    }

    fn create_temporary(path: &Path, wait: LockWait) -> Result<Self> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            bail!(InvalidInput, "only a regular file can be replaced, not a folder or a device");
        }
        let target = Self::target_of(path)?;
        if !wait.waits() {
            // Better to say so now than after writing it all.
            LockWait::default().until_unlocked(|| Ok(exclude_updaters(path)))?;
        }
        let temporary = Temporary::create(folder_of(&target), TEMPORARY_SUFFIX, old.is_some())?;
        attributes::inherit(temporary.file().file().handle(), path);
        Ok(Self { temporary, target, shown: path.to_owned(), wait, is_set_aside: false })
    }

    /// The file that replacing `path` would replace. Fails if that must not be changed.
    pub fn target_of(path: &Path) -> Result<PathBuf> {
        if path.exists() {
            hub_cache::refuse_if_inside(path).map_err(|error| error.in_file(path))?;
        }
        let last = link_chain(path).last().unwrap_or_default();
        if last.is_symlink() {
            bail!(InvalidInput, "the path is a loop of symbolic links");
        }
        std::path::absolute(last).while_trying("resolve the path")
    }

    pub fn file(&self) -> &DiskFile {
        self.temporary.file()
    }

    /// Makes an error name the caller's path, and not the temporary file.
    pub fn blame(&self, error: Error) -> Error {
        error.instead_of(self.temporary.path(), &self.shown)
    }

    pub fn stage(mut self) -> Result<Staged> {
        self.sync()?;
        Ok(Staged(self))
    }

    /// Has `write` fill the file, and [stages](Self::stage) it.
    pub fn fill(self, write: impl FnOnce(&DiskFile) -> Result<()>) -> Result<Staged> {
        write(self.file()).map_err(|error| self.blame(error))?;
        self.stage()
    }

    /// Like [`stage`](Self::stage), for a caller that may [`try_install`](Self::try_install) twice.
    pub fn sync(&mut self) -> Result<()> {
        self.temporary.sync().map_err(|error| self.blame(error))
    }

    /// Renames a file that has been synced into place. If that fails the target is as it was, and if
    /// the cause is a lock, the file is set aside: dropping no longer removes it.
    pub fn try_install(&mut self) -> Result<()> {
        let folder = folder_of(&self.target).to_owned();
        match self.install_under(&folder, || Ok(())) {
            Err(error) if error.kind() == ErrorKind::Locked => {
                self.set_aside();
                let kept = self.temporary.path();
                Err(error.noting(&format!("the new file is complete and was kept as {kept:?}")))
            }
            installed => installed.inspect(|()| self.is_set_aside = false),
        }
    }

    /// Makes the rename durable.
    pub fn sync_folder(&self) -> Result<()> {
        disk::sync_folder(folder_of(&self.target)).map_err(Error::after_commit)
    }

    /// Removes the file, even if it was set aside.
    pub fn discard(self) {
        if self.is_set_aside && !self.file().is_inherited() {
            let _may_have_been_moved = disk::remove(self.temporary.path());
        }
    }

    /// Gives the file a visible name, which `repair` leaves alone.
    fn set_aside(&mut self) {
        if std::mem::replace(&mut self.is_set_aside, true) {
            return;
        }
        let hidden = self.temporary.path().file_stem().unwrap_or_default().to_string_lossy();
        let unique = hidden.rsplit('-').next().unwrap_or_default();
        let kept = self.target.with_added_extension(format!("{unique}.unsaved"));
        if self.temporary.rename(&kept).and_then(|()| self.sync_folder()).is_err() {
            self.temporary.release();
        }
    }

    fn install_under(
        &mut self,
        folder: &Path,
        mut check: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (wait, target) = (self.wait.clone(), self.target.clone());
        let install = |lock: &_| check().and_then(|()| self.install_as(&target, lock));
        wait.under_folder_lock(folder, install).map_err(|error| self.blame(error))
    }

    fn install_as(&mut self, target: &Path, _: &FolderLock) -> Result<()> {
        let old = exclude_updaters(target).map_err(|error| error.in_file(&*self.shown))?;
        // On FAT and many shares, Windows would refuse the rename for this very handle.
        let _held_over_the_rename = old.filter(|_| !cfg!(windows));
        self.temporary.rename(target).map_err(|error| self.blame(error))
    }

    /// Whether a file has a name that only our temporary files have.
    pub fn is_temporary(name: &OsStr) -> bool {
        Temporary::is_name(name, TEMPORARY_SUFFIX)
    }
}

impl Staged {
    /// Takes the owner, mode and attributes of the file at `path`, which it replaces under another
    /// name.
    pub fn inherit_access(&self, path: &Path) {
        attributes::inherit(self.0.file().file().handle(), path);
    }

    /// Renames the file into place and syncs the folder, if `check` passes under the folder's lock.
    pub fn commit_if(self, check: impl FnMut() -> Result<()>) -> Result<()> {
        let folder = folder_of(&self.0.target).to_owned();
        self.commit_under(&folder, check)
    }

    /// Like [`commit_if`](Self::commit_if), under the lock of a folder that may not be the file's.
    pub fn commit_under(mut self, folder: &Path, check: impl FnMut() -> Result<()>) -> Result<()> {
        self.0.install_under(folder, check)?;
        self.0.sync_folder()
    }

    /// Like [`install`](Self::install), but the file gets its name already locked for update, and
    /// the caller answers for updaters of the old one.
    pub fn install_for_update(
        mut self,
        locking: Locking,
        _: &FolderLock,
    ) -> Result<super::OpenFile> {
        // While this is held, the rename leaves the lock alone.
        let staged = self.0.file().file().clone();
        let installed = staged.locked_for_update(&self.0.shown, locking);
        let installed =
            installed.and_then(|new| self.0.temporary.rename(&self.0.target).map(|()| new));
        installed.map_err(|error| self.0.blame(error))
    }

    /// Renames the file into place. That is durable only once the folder has been synced.
    pub fn install(&mut self, lock: &FolderLock) -> Result<()> {
        let target = self.0.target.clone();
        self.0.install_as(&target, lock)
    }
}

/// Keeps updaters out of the file at `path`, if there is one, since their writes would be lost with
/// it. Fails at once if one has it open.
pub(crate) fn exclude_updaters(path: &Path) -> Result<Option<Claim>> {
    let Ok(old) = File::open(path) else { return Ok(None) };
    lock::share_now(&old)?;
    Ok(Some(Claim(old)))
}
