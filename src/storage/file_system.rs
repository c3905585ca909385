//! Where a model's files are looked for: on this machine, or in a caller's folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use super::remote::{RemoteFolder, side_by_side};
use super::{Access, Buffer, Locking, OpenFile};
use crate::error::{IoContext, Result};

/// What paths are relative to. The path of a remote file is its folder's location and its name, and
/// means something only here.
///
/// A local file that cannot be examined counts as absent. For a remote one that is an error.
#[derive(Clone, Default)]
pub(crate) enum FileSystem {
    #[default]
    Local,
    Remote(Arc<RemoteFolder>),
}

impl FileSystem {
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local)
    }

    /// Whether `path` is the caller's folder itself.
    pub fn is_root(&self, path: &Path) -> bool {
        matches!(self, Self::Remote(folder) if folder.root() == path)
    }

    /// Whether anything is at `path`. A remote folder is only a prefix, and does not count.
    pub fn exists(&self, path: &Path) -> Result<bool> {
        if self.is_local() { Ok(path.exists()) } else { self.is_file(path) }
    }

    pub fn is_file(&self, path: &Path) -> Result<bool> {
        Ok(self.file_len(path)?.is_some())
    }

    /// `None` unless it is a regular file.
    pub fn file_len(&self, path: &Path) -> Result<Option<u64>> {
        match self {
            Self::Local => Ok(fs::metadata(path).ok().filter(|it| it.is_file()).map(|it| it.len())),
            Self::Remote(folder) => folder.file_len(path),
        }
    }

    pub fn is_dir(&self, path: &Path) -> Result<bool> {
        match self {
            Self::Local => Ok(path.is_dir()),
            Self::Remote(folder) => folder.is_dir(path),
        }
    }

    /// Everything in `folder`, in no order. `None` if it is remote and cannot be listed.
    pub fn list(&self, folder: &Path) -> Result<Option<Vec<PathBuf>>> {
        if let Self::Remote(remote) = self {
            return remote.list(folder);
        }
        let entries = fs::read_dir(folder).while_trying("list the folder");
        let entries = entries.map_err(|error| error.in_file(folder))?.flatten();
        Ok(Some(entries.map(|entry| entry.path()).collect()))
    }

    /// Opens a file to be read, with no lock and no mapping.
    pub fn open(&self, path: &Path) -> Result<Buffer<'static>> {
        Ok(match self {
            Self::Local => Buffer::File(OpenFile::open(path, Access::Read, Locking::Skip)?.into()),
            Self::Remote(folder) => Buffer::Remote(folder.open(path, None)?),
        })
    }

    /// The same for every path that leads to one place, if it exists.
    pub fn canonical(&self, path: &Path) -> Option<PathBuf> {
        if self.is_local() { fs::canonicalize(path).ok() } else { Some(path.to_owned()) }
    }

    /// Maps `items`, each of which takes a request if the files are remote, and then many at once.
    pub fn map<T: Sync, R: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        if self.is_local() { items.iter().map(work).collect() } else { side_by_side(items, work) }
    }
}

impl fmt::Debug for FileSystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_local() { "Local" } else { "Remote" })
    }
}
