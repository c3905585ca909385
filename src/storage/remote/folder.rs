//! A caller's folder, whose files are given paths so that they are found as local ones are.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Blob, Folder, FolderEntry, RemoteFile};
use crate::error::{ErrorKind, Result, error};
use crate::storage::fork::Mutex;
use crate::storage::{MapPermit, Origin};

/// Its paths start with the folder's location. They never reach the operating system.
pub(crate) struct RemoteFolder {
    folder: Arc<dyn Folder>,
    root: PathBuf,
    /// Files that were looked for: those that are absent, and those found and not opened since.
    probed: Mutex<HashMap<String, Option<Arc<dyn Blob>>>>,
    listings: Mutex<HashMap<String, Option<Listing>>>,
}

/// The length of each file, and `None` for each sub-folder.
type Listing = Arc<HashMap<String, Option<u64>>>;

impl RemoteFolder {
    pub fn new(folder: Arc<dyn Folder>) -> Self {
        let location = folder.location();
        let root = Some(location.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(".");
        Self { root: root.into(), folder, probed: Mutex::default(), listings: Mutex::default() }
    }

    /// The same folder, with nothing remembered of what it held.
    pub fn anew(&self) -> Self {
        Self::new(self.folder.clone())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The path of a name that the caller gave, which is empty for the folder itself.
    pub fn path_of(&self, name: &str) -> Result<PathBuf> {
        match name.trim_end_matches('/') {
            "" if name.is_empty() => Ok(self.root.clone()),
            name if name.split('/').all(is_plain) => Ok(self.root.join(name)),
            _ => Err(error!(InvalidInput, "{name:?} is not a name within it").in_file(&*self.root)),
        }
    }

    /// The caller's folder, and the name in it of a path that is within it.
    pub fn parts_of(&self, path: &Path) -> (Arc<dyn Folder>, String) {
        (self.folder.clone(), self.name_of(path).expect("the path was found in this folder"))
    }

    /// Makes one request, unless the file was just looked for.
    pub fn open(&self, path: &Path, permit: Option<MapPermit>) -> Result<Arc<RemoteFile>> {
        let Some(name) = self.name_of(path).filter(|name| !name.is_empty()) else {
            return Err(error!(Malformed, "it is no file within {:?}", self.root).in_file(path));
        };
        let probed = self.probed.lock().remove(&name);
        let blob = match probed {
            Some(Some(blob)) => blob,
            _ => self.folder.open(&name).map_err(|error| error.in_file(path))?,
        };
        RemoteFile::new(blob, Some(path), permit)
    }

    /// `None` if there is no such file. Unless its folder has been listed, this opens it.
    pub fn file_len(&self, path: &Path) -> Result<Option<u64>> {
        let Some(name) = self.name_of(path).filter(|it| !it.is_empty()) else { return Ok(None) };
        if let Some(listed) = self.listed(&name) {
            return Ok(listed.flatten());
        }
        let known = self.probed.lock().get(&name).cloned();
        let blob = known.map_or_else(|| self.try_open(&name).map_err(|e| e.in_file(path)), Ok)?;
        let len = blob.as_ref().map(|blob| blob.len());
        let _earlier = self.probed.lock().insert(name, blob);
        Ok(len)
    }

    /// Where nothing can be listed, whatever is no file may be a folder.
    pub fn is_dir(&self, path: &Path) -> Result<bool> {
        let Some(name) = self.name_of(path) else { return Ok(false) };
        Ok(match self.listed(&name) {
            _ if name.is_empty() => true,
            Some(listed) => listed == Some(None),
            None if self.file_len(path)?.is_some() => false,
            None => self.list(path)?.is_none_or(|entries| !entries.is_empty()),
        })
    }

    /// `None` if the folder cannot be listed.
    pub fn list(&self, path: &Path) -> Result<Option<Vec<PathBuf>>> {
        let Some(name) = self.name_of(path) else { return Ok(Some(Vec::new())) };
        let known = self.listings.lock().get(&name).cloned();
        let listing = match known {
            Some(listing) => listing,
            None => self.folder.list(&name).map_err(|error| error.in_file(path))?.map(|entries| {
                // Side files are written under these names, so a server must not choose the place.
                let entries = entries.into_iter().map(|FolderEntry { name, len }| (name, len));
                Arc::new(entries.filter(|(name, _)| !name.contains('/') && is_safe(name)).collect())
            }),
        };
        self.listings.lock().insert(name, listing.clone());
        Ok(listing.map(|listing| listing.keys().map(|name| path.join(name)).collect()))
    }

    /// Whether the file is gone, or is at another version. One that cannot be reached is neither.
    pub fn has_changed(&self, origin: &Origin) -> bool {
        let Some(name) = origin.path().and_then(|path| self.name_of(path)) else { return false };
        self.try_open(&name).is_ok_and(|now| {
            now.is_none_or(|now| !origin.is_remote_version(now.len(), now.version().as_deref()))
        })
    }

    /// Lets go of the files that were found and never opened.
    pub fn close_probed(&self) {
        let found: Vec<_> = self.probed.lock().extract_if(|_, blob| blob.is_some()).collect();
        drop(found);
    }

    fn try_open(&self, name: &str) -> Result<Option<Arc<dyn Blob>>> {
        match self.folder.open(name) {
            Err(error) if error.kind() == ErrorKind::FileNotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// What the listing of its folder has for `name`, if that is known.
    fn listed(&self, name: &str) -> Option<Option<Option<u64>>> {
        let (folder, name) = name.rsplit_once('/').unwrap_or(("", name));
        Some(self.listings.lock().get(folder)?.as_ref()?.get(name).copied())
    }

    /// Every name that the folder is given comes from here. `None` if `path` is not within it.
    fn name_of(&self, path: &Path) -> Option<String> {
        let parts = path.strip_prefix(&self.root).ok()?.components();
        let parts = parts.map(|part| part.as_os_str().to_str().filter(|part| is_plain(part)));
        Some(parts.collect::<Option<Vec<_>>>()?.join("/"))
    }
}

fn is_plain(part: &str) -> bool {
    !matches!(part, "" | "." | "..") && !part.contains(|c: char| c == '\\' || c.is_control())
}

/// Whether a relative name that a file or a server chose stays within its folder, even if it is
/// joined to a URL as it is.
pub(crate) fn is_safe(name: &str) -> bool {
    let (mut parts, lower) =
        (name.split('/').filter(|part| *part != "."), name.to_ascii_lowercase());
    parts.next().is_some_and(is_plain)
        && parts.all(is_plain)
        && ![":", "%2e", "%2f", "%5c"].iter().any(|text| lower.contains(text))
}
