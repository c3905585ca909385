//! File identity: which file this is, and whether it has changed.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{IoContext, Result};

/// Which file this is. Inode numbers are reused, so this holds only while the file is open or mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    device: u64,
    inode: u64,
}

#[cfg(unix)]
impl Identity {
    pub fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(Self::of)
    }

    pub fn of_file(file: &File) -> Option<Self> {
        file.metadata().ok().map(Self::of)
    }

    fn of(metadata: Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }

    /// Like [`of_file`](Self::of_file), for a caller that has the metadata already.
    pub(super) fn of_examined(_: &File, metadata: &Metadata) -> Option<Self> {
        Some(Self::of(metadata.clone()))
    }
}

#[cfg(not(unix))]
impl Identity {
    pub fn at(path: &Path) -> Option<Self> {
        Self::of_file(&File::open(path).ok()?)
    }

    pub(super) fn of_examined(file: &File, _: &Metadata) -> Option<Self> {
        Self::of_file(file)
    }

    #[cfg(windows)]
    pub fn of_file(file: &File) -> Option<Self> {
        let about = winapi_util::file::information(file).ok()?;
        Some(Self { device: about.volume_serial_number(), inode: about.file_index() })
    }

    #[cfg(not(windows))]
    pub fn of_file(_: &File) -> Option<Self> {
        None
    }
}

/// The inode's change time, which no program can set back, and the attributes whose change would
/// explain a new one: links, mode, owner and group.
#[derive(Clone, Copy, Debug, Default)]
struct Status {
    changed: (i64, i64),
    attributes: (u64, u32, u32, u32),
}

impl Status {
    #[cfg(unix)]
    fn of(file: &Metadata) -> Self {
        let attributes = (file.nlink(), file.mode(), file.uid(), file.gid());
        Self { changed: (file.ctime(), file.ctime_nsec()), attributes }
    }

    #[cfg(not(unix))]
    fn of(_: &Metadata) -> Self {
        Self::default()
    }
}

/// Where a file was found, and how it stood then.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// As the caller gave it, and made absolute in case the working directory changes. A remote
    /// file has no absolute path, so nothing looks for it on this machine.
    paths: Option<(PathBuf, Option<PathBuf>)>,
    /// For a remote file, hashes of which file it is and of its version, if it has one.
    remote: Option<(u64, Option<u64>)>,
    identity: Option<Identity>,
    pub(super) len: u64,
    created: Option<SystemTime>,
    modified: Option<SystemTime>,
    status: Status,
    /// Linux may report every page of another user's file as cached.
    pub(in crate::storage) hides_residency: bool,
}

impl Origin {
    pub(super) fn new(
        path: Option<&Path>,
        identity: Option<Identity>,
        metadata: &Metadata,
    ) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self {
            paths: path.map(|path| (path.to_owned(), Some(absolute(path)))),
            remote: None,
            identity,
            len: metadata.len(),
            created: metadata.created().ok(),
            modified: metadata.modified().ok(),
            status: Status::of(metadata),
            hides_residency: belongs_to_another(metadata),
        }
    }

    /// A file that is read through a caller's blob, which may know its `version`.
    pub(in crate::storage) fn remote(path: Option<&Path>, len: u64, version: Option<&str>) -> Self {
        let version = version.map(|text| stable_hash(text.bytes()));
        let file = match (path, version) {
            (Some(path), Some(_)) => stable_hash(path.to_string_lossy().bytes()),
            (None, Some(version)) => version,
            // Nothing says that it is the same as any other, so only contents can be compared.
            (_, None) => RandomState::new().hash_one(len),
        };
        Self {
            paths: path.map(|path| (path.to_owned(), None)),
            remote: Some((file, version)),
            identity: None,
            len,
            created: None,
            modified: None,
            status: Status::default(),
            hides_residency: false,
        }
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether the file is remote, and its blob named its version.
    pub fn has_remote_version(&self) -> bool {
        self.remote.is_some_and(|(_, version)| version.is_some())
    }

    pub(in crate::storage) fn is_remote_version(&self, len: u64, version: Option<&str>) -> bool {
        let version = version.map(|text| stable_hash(text.bytes()));
        self.len == len && self.remote.is_some_and(|(_, own)| own == version)
    }

    /// The file that is at the same path now.
    pub fn found_again(&self) -> Result<Self> {
        let path = self.absolute_path().unwrap_or(Path::new(""));
        let metadata = fs::metadata(path).while_trying("examine the file")?;
        Ok(Self { paths: self.paths.clone(), ..Self::new(None, Identity::at(path), &metadata) })
    }

    pub fn identity(&self) -> Option<Identity> {
        self.identity
    }

    pub fn path(&self) -> Option<&Path> {
        self.paths.as_ref().map(|(given, _)| given.as_path())
    }

    pub fn absolute_path(&self) -> Option<&Path> {
        self.paths.as_ref()?.1.as_deref()
    }

    /// Whether the path now leads to another file, or to none.
    pub fn is_replaced(&self) -> bool {
        self.absolute_path().is_some_and(|path| Identity::at(path) != self.identity)
    }

    /// Whether the path now leads to another file, a changed one, or none.
    pub fn is_stale(&self) -> bool {
        // A new file can get the number of one that was closed and removed, but not its birth time.
        let unchanged =
            |now: Metadata| self.created == now.created().ok() && !self.was_written(&now);
        self.is_replaced()
            || self.absolute_path().is_some_and(|path| !fs::metadata(path).is_ok_and(unchanged))
    }

    /// Whether the path still leads to this file, and it has been written.
    pub fn is_changed_in_place(&self) -> bool {
        self.is_stale() && !self.is_replaced()
    }

    /// Whether this file, which now has this metadata, has been written since it was found.
    pub(super) fn was_written(&self, now: &Metadata) -> bool {
        // `cp -p` leaves only the change time to go by. But that also moves when the file is renamed,
        // or when any link to it is, so it counts only for a file that has just its old name.
        let is_unexplained = || {
            let at_its_path = self.absolute_path().and_then(|path| fs::metadata(path).ok());
            let attributes = at_its_path.map(|later| Status::of(&later).attributes);
            let (links, ..) = self.status.attributes;
            links == 1 && attributes == Some(self.status.attributes) && !self.is_replaced()
        };
        (self.len, self.modified) != (now.len(), now.modified().ok())
            || self.status.changed != Status::of(now).changed && is_unexplained()
    }

    /// Numbers that tell this version of the file from others, even after it has been closed: its
    /// inode, length, and times of creation and modification. The device is left out, as it differs
    /// between machines that share a file system.
    pub fn stamp(&self) -> [u128; 4] {
        if let Some((file, version)) = self.remote {
            return [file, self.len, 0, version.unwrap_or(0)].map(u128::from);
        }
        let nanoseconds = |time: Option<SystemTime>| {
            time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
                .map_or(0, |elapsed| elapsed.as_nanos())
        };
        // Stored fingerprints from Windows were made without it.
        let inode = self.identity.filter(|_| cfg!(unix)).map_or(0, |identity| identity.inode);
        [inode.into(), self.len.into(), nanoseconds(self.created), nanoseconds(self.modified)]
    }
}

/// FNV-1a, since the standard library's hashes may differ between releases.
pub(crate) fn stable_hash(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[cfg(target_os = "linux")]
fn belongs_to_another(metadata: &Metadata) -> bool {
    let user = rustix::process::geteuid();
    !user.is_root() && user.as_raw() != metadata.uid()
}

#[cfg(not(target_os = "linux"))]
fn belongs_to_another(_: &Metadata) -> bool {
    false
}
