//! The cache's folder: the names and descriptions of its files, listing them, and removing them.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tensorfile::{Error, ErrorKind, Result};

use super::{os, sparse};
use crate::options::parse_flag;

/// Everything of ours is in this sub-folder. A format that this code would misread gets another.
const SUB_FOLDER: &str = "remote-v1";

/// The version of the JSON files.
const VERSION: u32 = 1;

/// The files of one entry. The record goes last, since its lock keeps others from opening them.
const ENTRY_FILES: [&str; 3] = ["data", "json", "blocks"];

/// The folder that fetched files are kept in, for listing and clearing it.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// let cache = tensorfile_remote::Cache::new(folder.path());
/// for file in cache.list()? {
///     println!("{}: {} of {} bytes", file.location, file.cached, file.len);
/// }
/// assert_eq!(cache.clear()?, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cache {
    root: PathBuf,
}

/// One version of a remote file, of which the [`Cache`] has some or all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CachedFile {
    /// Where it came from, with no password and no query.
    pub location: String,
    /// Its length in bytes.
    pub len: u64,
    /// How many of those have been fetched.
    pub cached: u64,
    /// When it was last opened.
    pub used: SystemTime,
}

/// What `KEY.json` holds. Its time of modification is the entry's last use.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Description {
    pub location: String,
    pub len: u64,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Half of a SHA-256 in hexadecimal, which names files without showing what it was made from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Key(String);

impl Key {
    pub fn of(text: &str) -> Self {
        Self(hex::encode(&Sha256::digest(text)[..16]))
    }

    /// The blob's version, which is the same with the server and without.
    pub fn version(&self) -> String {
        self.0.clone()
    }

    pub fn short(&self) -> u64 {
        u64::from_str_radix(&self.0[..16], 16).expect("a key is hexadecimal")
    }

    pub fn path(&self, folder: &Path, extension: &str) -> PathBuf {
        folder.join(format!("{}.{extension}", self.0))
    }
}

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_key = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_key { Ok(Self(text)) } else { Err("not a key") }
    }
}

impl Cache {
    /// The cache in `folder`, which need not exist. This does not touch the disk.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let root = folder.into();
        Self { root: std::path::absolute(&root).unwrap_or(root) }
    }

    /// The cache that `$TENSORFILE_CACHE` names, or else `tensorfile` in the user's cache folder.
    /// The latter is also given if the variable turns caching off.
    pub fn from_env() -> Result<Self> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let named = variable("TENSORFILE_CACHE");
        if let Some(folder) = named.filter(|path| path.to_str().and_then(parse_flag).is_none()) {
            return Ok(Self::new(folder));
        }
        let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
        let usual = variable(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" });
        let usual = usual.or_else(|| Some(env::home_dir()?.join(in_home))).ok_or_else(|| {
            let message = "there is no home folder to keep a cache in; set TENSORFILE_CACHE";
            Error::new(ErrorKind::FileNotFound, message)
        })?;
        Ok(Self::new(usual.join("tensorfile")))
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Reads what is there from the disk, most recently used first.
    pub fn list(&self) -> Result<Vec<CachedFile>> {
        let folder = self.folder();
        let describe = |key: &Key| {
            let Description { location, len } = read_json(&key.path(&folder, "json"))?;
            let cached = sparse::recorded_bytes(&key.path(&folder, "blocks"), len).ok()?;
            Some(CachedFile { location, len, cached, used: last_use(&folder, key) })
        };
        let keys = keys(&folder).map_err(|cause| self.error("list", cause))?;
        let mut files: Vec<_> = keys.iter().filter_map(describe).collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.used));
        Ok(files)
    }

    /// Deletes the cache's own files, and says how many bytes they took. Stores that are open go on
    /// working, and keep their space until they close. On Windows their files stay.
    pub fn clear(&self) -> Result<u64> {
        let folder = self.folder();
        let clear = || {
            let mut freed = 0;
            for key in keys(&folder)? {
                let (space, remove) = (space_of(&folder, &key), || remove_entry(&folder, &key));
                let is_removed = match cfg!(windows) {
                    true => os::if_unused(&key.path(&folder, "blocks"), remove)?,
                    false => remove().map(|()| true)?,
                };
                freed += if is_removed { space } else { 0 };
            }
            let names = folder.join("names");
            for name in file_names(&names)?.iter().filter(|name| key_of(name).is_some()) {
                remove_if_there(&names.join(name))?;
            }
            Ok(freed)
        };
        clear().map_err(|cause| self.error("clear", cause))
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.root.join(SUB_FOLDER)
    }

    pub(super) fn create(&self) -> io::Result<()> {
        os::create_private_folder(&self.folder())?;
        os::create_private_folder(&self.folder().join("names"))
    }

    /// Where the server's last answer about `name` is kept.
    pub(super) fn answer_path(&self, name: &str) -> PathBuf {
        Key::of(name).path(&self.folder().join("names"), "json")
    }

    /// Writes an entry's description, and marks the entry as just used.
    pub(super) fn describe(&self, key: &Key, description: &Description) -> io::Result<()> {
        let path = key.path(&self.folder(), "json");
        write_json(&path, description)?;
        os::open_or_create(&path)?.set_modified(SystemTime::now())
    }

    /// Removes the least recently used entries that nobody has open, until `limit` bytes remain.
    pub(super) fn trim(&self, limit: u64) -> io::Result<()> {
        let folder = self.folder();
        let measure = |key| (last_use(&folder, &key), space_of(&folder, &key), key);
        let mut entries: Vec<_> = keys(&folder)?.into_iter().map(measure).collect();
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, space, _)| space).sum();
        for (_, space, key) in entries {
            if total > limit
                && os::if_unused(&key.path(&folder, "blocks"), || remove_entry(&folder, &key))?
            {
                log::info!("removed {space} bytes from the cache, to keep it within its limit");
                total -= space;
            }
        }
        Ok(())
    }

    pub(super) fn error(&self, action: &str, cause: io::Error) -> Error {
        let mut message = format!("cannot {action} the cache in {}", self.root.display());
        if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            message += " (free some space, or set TENSORFILE_CACHE to another folder or to off)";
        }
        Error::new(ErrorKind::Io, message).caused_by(cause)
    }
}

/// `None` if the file is absent, damaged or of another version.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let found: Versioned<T> = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (found.version == VERSION).then_some(found.content)
}

/// Replaces the file if it differs. It is not synced: one that is lost is written again.
pub(super) fn write_json(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_vec(&Versioned { version: VERSION, content })?;
    if fs::read(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    // It starts with the key, so that whatever a killed process leaves is known to be ours.
    let (folder, name) = path.parent().zip(path.file_name()).expect("a file in the cache");
    let mut file = tempfile::Builder::new().prefix(name).suffix(".tmp").tempfile_in(folder)?;
    file.write_all(&text)?;
    Ok(file.persist(path).map(drop)?)
}

fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    let names = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    names.map(|found| Ok(found?.file_name().to_string_lossy().into_owned())).collect()
}

/// The key in the name of one of our files.
fn key_of(name: &str) -> Option<Key> {
    let (key, extension) = name.split_once('.')?;
    let is_ours = ENTRY_FILES.contains(&extension) || is_temporary(name);
    key.to_owned().try_into().ok().filter(|_| is_ours)
}

fn is_temporary(name: &str) -> bool {
    name.contains(".json") && name.ends_with(".tmp")
}

/// The entries of which any file is there. Temporary files are swept up on the way.
fn keys(folder: &Path) -> io::Result<BTreeSet<Key>> {
    let mut keys = BTreeSet::new();
    for name in file_names(folder)? {
        let Some(key) = key_of(&name) else { continue };
        if !is_temporary(&name) {
            keys.insert(key);
        } else if modified(&folder.join(&name)).elapsed().is_ok_and(|age| age.as_secs() > 60) {
            let _ = fs::remove_file(folder.join(name));
        }
    }
    Ok(keys)
}

fn modified(path: &Path) -> SystemTime {
    path.metadata().and_then(|found| found.modified()).unwrap_or(UNIX_EPOCH)
}

fn last_use(folder: &Path, key: &Key) -> SystemTime {
    modified(&key.path(folder, "json"))
}

/// The space that an entry's data takes on the disk.
pub(super) fn space_of(folder: &Path, key: &Key) -> u64 {
    let Ok(data) = key.path(folder, "data").metadata() else { return 0 };
    let recorded = || sparse::recorded_bytes(&key.path(folder, "blocks"), data.len()).ok();
    os::allocated(&data).or_else(recorded).unwrap_or(0).min(data.len())
}

fn remove_entry(folder: &Path, key: &Key) -> io::Result<()> {
    ENTRY_FILES.iter().try_for_each(|extension| remove_if_there(&key.path(folder, extension)))
}

fn remove_if_there(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
