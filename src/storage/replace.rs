//! Putting a new file in an old one's place, so that a crash leaves one or the other.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::lock::{self, FolderLock, Locking};
use super::{Access, DiskFile, disk, hub_cache};
use crate::error::{Error, IoContext, Result, bail};

const TEMPORARY_PREFIX: &str = ".tensorfile-";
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

/// A temporary file that is to become another. Dropping it removes it.
///
/// It holds a lock while it lives, which tells it from one that a killed writer left.
#[derive(Debug)]
pub(crate) struct Replacement {
    file: DiskFile,
    temporary: PathBuf,
    /// Where the links from `shown` end: the file is replaced, and links to it survive.
    target: PathBuf,
    shown: PathBuf,
    installed: bool,
}

/// A [`Replacement`] whose bytes are all on the disk.
#[derive(Debug)]
pub(crate) struct Staged(Replacement);

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        Self::create_temporary(path).map_err(|error| error.in_file(path))
    }

    fn create_temporary(path: &Path) -> Result<Self> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            bail!(InvalidInput, "only a regular file can be replaced, not a folder or a device");
        }
        let target = Self::target_of(path)?;
        // Better to say so now than after writing it all.
        drop(exclude_updaters(path)?);

        let mut builder = tempfile::Builder::new();
        builder.prefix(TEMPORARY_PREFIX).suffix(TEMPORARY_SUFFIX).rand_bytes(12);
        // Making it ourselves gives a new file the umask's mode, where the default would be 0600.
        let mut options = File::options();
        options.read(true).write(true).create_new(true);
        #[cfg(unix)]
        if old.is_some() {
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        let made = builder.make_in(folder_of(&target), |path| options.open(path));
        let kept = made.and_then(|made| Ok(made.keep()?));
        let (file, temporary) = kept.while_trying("create a file in that folder")?;
        let file = DiskFile::created(file, &temporary)?;
        let new = Self { file, temporary, target, shown: path.to_owned(), installed: false };
        lock::mark_in_use(new.file.file().handle())?;
        old.iter().for_each(|old| inherit_access(new.file.file().handle(), old));
        Ok(new)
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
        &self.file
    }

    /// Blames the file that the caller named for what befell its temporary stand-in.
    pub fn blame(&self, error: Error) -> Error {
        error.instead_of(&self.temporary, &self.shown)
    }

    pub fn stage(self) -> Result<Staged> {
        self.file.sync().map_err(|error| self.blame(error))?;
        Ok(Staged(self))
    }

    /// Whether a file has a name that only our temporary files have.
    pub fn is_temporary(name: &OsStr) -> bool {
        let name = name.to_str().unwrap_or_default();
        name.starts_with(TEMPORARY_PREFIX) && name.ends_with(TEMPORARY_SUFFIX)
    }
}

impl Staged {
    pub fn folder(&self) -> &Path {
        folder_of(&self.0.target)
    }

    /// Takes the mode and owner of the file at `path`, which it succeeds under another name.
    pub fn inherit_access(&self, path: &Path) {
        if let Some(old) = fs::metadata(path).ok().filter(fs::Metadata::is_file) {
            inherit_access(self.0.file.file().handle(), &old);
        }
    }

    /// Renames the file into place and syncs the folder, if `check` passes under the folder's lock.
    pub fn commit_if(self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let folder = self.folder().to_owned();
        let lock = FolderLock::take(&folder)?;
        check()?;
        self.install(&lock)?;
        drop(lock);
        disk::sync_folder(&folder).map_err(Error::after_commit)
    }

    /// Renames the file into place. That is durable only once the folder has been synced.
    pub fn install(self, lock: &FolderLock) -> Result<()> {
        let target = self.0.target.clone();
        self.install_as(&target, lock)
    }

    /// Like [`install`](Self::install), under another name in the same folder.
    pub fn install_as(mut self, target: &Path, _: &FolderLock) -> Result<()> {
        let new = &mut self.0;
        new.file.check_usable()?;
        let old = exclude_updaters(target).map_err(|error| error.in_file(&*new.shown))?;
        // On FAT and many shares, Windows would refuse the rename for this very handle.
        let _held_over_the_rename = old.filter(|_| !cfg!(windows));
        disk::rename(&new.temporary, target).map_err(|error| new.blame(error))?;
        new.installed = true;
        Ok(())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if !self.installed && !self.file.is_inherited() {
            let _left_for_repair = disk::remove(&self.temporary);
        }
    }
}

/// Keeps writers out of the file at `path`, if there is one. Their writes would be lost with it.
pub(crate) fn exclude_updaters(path: &Path) -> Result<Option<File>> {
    let old = File::open(path).ok();
    old.iter().try_for_each(|old| lock::lock(old, Access::Read, Locking::Try).map(drop))?;
    Ok(old)
}

/// Gives `new` the mode of `old`, and its owner and group where we are allowed to.
fn inherit_access(new: &File, old: &fs::Metadata) {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _may_be_forbidden = fchown(new, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(new, None, Some(old.gid())));
    }
    let _some_file_systems_have_no_modes = new.set_permissions(old.permissions());
}
