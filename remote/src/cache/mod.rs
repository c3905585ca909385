//! The cache: fetched ranges go to sparse local files, which stores map.
//!
//! This module decides what is cached, and answers for the server when that cannot be asked.
//! `docs/remote.md` describes the files.

mod blob;
mod folder;
mod locks;
mod os;
mod sparse;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};
use std::{io, process, thread};

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};
use tensorfile::{Blob, Error, ErrorKind, Folder, FolderEntry, Result};

use self::blob::{CachedBlob, Upstream};
pub use self::folder::{Cache, CachedFile};
use self::folder::{Description, Key, read_json, space_of, write_json};
use self::sparse::{LONGEST_FILE, SparseFile};
use crate::failure::Failure;
use crate::folder::{Opened, RemoteFolder, join};
use crate::object::{HEAD_LEN, Object};

pub(crate) const DEFAULT_LIMIT: u64 = 100_000_000_000;

/// What the server last said about a file's name.
#[derive(Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
enum Answer {
    File {
        key: Key,
        len: u64,
        /// The Hub's commit, so that files of different commits never make up one store.
        #[serde(skip_serializing_if = "Option::is_none")]
        commit: Option<String>,
    },
    Absent,
}

/// What the server last listed in a folder: names, each with a length unless it is a sub-folder.
#[derive(Serialize, Deserialize)]
struct Listing {
    entries: Option<Vec<(String, Option<u64>)>>,
}

/// A remote folder whose files go through the cache, if there is one.
pub(crate) struct CachedFolder {
    remote: RemoteFolder,
    /// Why the server is not asked, or not waited for again, about names that the cache knows.
    unreachable: OnceBox<String>,
    has_warned: AtomicBool,
}

impl Folder for CachedFolder {
    fn location(&self) -> String {
        self.remote.location()
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Blob>> {
        let Some(cache) = self.cache() else {
            return self.remote.open(name).map_err(Failure::into_not_found);
        };
        let path = cache.answer_path(&format!("file {}", self.remote.backend.identity(name)));
        let known = read_json(&path).filter(|answer| match answer {
            Answer::File { key, .. } => key.path(&cache.folder(), "data").exists(),
            _ => true,
        });
        // To check a version takes one byte.
        let head_len = if matches!(known, Some(Answer::File { .. })) { 1 } else { HEAD_LEN };
        let backend = &self.remote.backend;
        let known = known.filter(|answer| match (answer, backend.commit()) {
            (Answer::File { commit: Some(commit), .. }, Some(pinned)) => commit == pinned,
            _ => true,
        });
        let asked = self.ask(known, |is_cached| self.remote.pin(name, head_len, is_cached));
        let uncached: Arc<dyn Blob> = match asked {
            Ok(Asked::Server(Opened::Remote(object))) => match self.keep(&cache, name, &object) {
                Some((blob, answer)) => {
                    remember(&path, &answer);
                    return Ok(Arc::new(blob));
                }
                None => Arc::new(object),
            },
            Ok(Asked::Server(Opened::Local(file))) => Arc::new(file),
            Ok(Asked::Cache(Answer::File { key, len, commit }, _)) => {
                if commit.is_some_and(|commit| !backend.pin(&commit)) {
                    return Err(Failure::changed("the cache has it from another commit").into());
                }
                let upstream = Upstream::unreached(&self.remote, name, &key);
                let blob = self.open_entry(&cache, &key, len, name, upstream);
                return Ok(Arc::new(blob.map_err(|cause| cache.error("use", cause))?));
            }
            Ok(Asked::Cache(_, why)) => {
                let message = format!("there was no such file when last asked for, and {why}");
                return Err(Error::new(ErrorKind::FileNotFound, message));
            }
            Err(error) => {
                if error.kind() == ErrorKind::FileNotFound {
                    remember(&path, &Answer::Absent);
                }
                return Err(Failure::into_not_found(error));
            }
        };
        // An older version must not be taken for this one when the server is away.
        let _ = std::fs::remove_file(path);
        Ok(uncached)
    }

    fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>> {
        let Some(cache) = self.cache() else { return self.remote.list(name) };
        let path = cache.answer_path(&format!("folder {}", self.remote.backend.identity(name)));
        match self.ask(read_json(&path), |is_cached| self.remote.entries(name, is_cached))? {
            Asked::Server(listed) => {
                let pair = |entry: &FolderEntry| (entry.name().to_owned(), entry.file_len());
                let entries = listed.as_ref().map(|listed| listed.iter().map(pair).collect());
                remember(&path, &Listing { entries });
                Ok(listed)
            }
            Asked::Cache(Listing { entries }, _) => {
                let entry = |(name, len)| match len {
                    Some(len) => FolderEntry::file(name, len),
                    None => FolderEntry::folder(name),
                };
                Ok(entries.map(|entries| entries.into_iter().map(entry).collect()))
            }
        }
    }
}

/// Who answered.
enum Asked<'a, S, C> {
    Server(S),
    /// With the reason why the server did not.
    Cache(C, &'a str),
}

impl CachedFolder {
    pub fn new(remote: RemoteFolder) -> Self {
        let unreachable = OnceBox::new();
        if remote.session.options.offline || remote.backend.is_offline() {
            unreachable.get_or_init(|| Box::new("offline mode forbids requests".to_owned()));
        }
        Self { remote, unreachable, has_warned: false.into() }
    }

    /// Asks the server, and takes what is `known` if it cannot be reached. `ask` is told whether
    /// anything is.
    fn ask<S, C>(
        &self,
        known: Option<C>,
        ask: impl FnOnce(bool) -> Result<S>,
    ) -> Result<Asked<'_, S, C>> {
        let known = match (known, self.unreachable.get()) {
            (Some(known), Some(why)) => return Ok(Asked::Cache(known, why)),
            (known, _) => known,
        };
        ask(known.is_some()).map(Asked::Server).or_else(|error| {
            let failure = Failure::behind(&error).filter(|failure| failure.is_unreachable());
            let Some((known, failure)) = known.zip(failure) else { return Err(error) };
            let why = format!("the server could not be reached: {failure}");
            log::info!("{}: using what is cached, since {why}", self.location());
            Ok(Asked::Cache(known, self.unreachable.get_or_init(|| Box::new(why))))
        })
    }

    /// Gives `object` a place in the cache, if it can have one.
    fn keep(&self, cache: &Cache, name: &str, object: &Object) -> Option<(CachedBlob, Answer)> {
        let location = join(&self.location(), name);
        let Some(version) = object.version() else {
            log::info!("{location} is not cached: the server gives neither ETag nor date");
            return None;
        };
        let (key, len) = (Key::of(&version), object.len());
        let kept = self.check_room(cache, &key, len).and_then(|()| {
            let blob = self.open_entry(cache, &key, len, name, Upstream::Pinned(object.clone()))?;
            let commit = self.remote.backend.commit().map(str::to_owned);
            blob.keep_head().map(|()| (blob, Answer::File { key, len, commit }))
        });
        kept.inspect_err(|cause| self.warn(format_args!("{location} is not cached: {cause}"))).ok()
    }

    /// The cache, with its folder made, unless it is off or cannot be used.
    fn cache(&self) -> Option<Cache> {
        let cache =
            self.remote.session.options.cache.find()?.and_then(|cache| match cache.create() {
                Ok(()) => Ok(cache),
                Err(cause) => Err(cache.error("use", cause)),
            });
        cache.inspect_err(|error| self.warn(format_args!("nothing is cached: {error}"))).ok()
    }

    fn check_room(&self, cache: &Cache, key: &Key, len: u64) -> io::Result<()> {
        let (folder, limit) = (cache.folder(), self.remote.session.options.cache_limit);
        if len > limit.min(LONGEST_FILE) {
            let message =
                format!("its {len} bytes exceed TENSORFILE_CACHE_LIMIT, which is {limit}");
            return Err(io::Error::other(message));
        }
        let needed = len.saturating_sub(space_of(&folder, key));
        if fs2::available_space(&folder).is_ok_and(|free| free < needed) {
            let message = format!("there is no space for {needed} bytes in {}", folder.display());
            return Err(io::Error::other(message));
        }
        Ok(())
    }

    fn open_entry(
        &self,
        cache: &Cache,
        key: &Key,
        len: u64,
        name: &str,
        upstream: Upstream,
    ) -> io::Result<CachedBlob> {
        if len > LONGEST_FILE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = SparseFile::open(&cache.folder(), key, len)?;
        cache.describe(key, &Description { location: join(&self.location(), name), len })?;
        Ok(CachedBlob::new(&self.remote.session, cache, file, key.version(), upstream))
    }

    /// A model's shards mostly fail alike, so only the first failure is a warning.
    fn warn(&self, message: std::fmt::Arguments<'_>) {
        let is_first = !self.has_warned.swap(true, Relaxed);
        let level = if is_first { log::Level::Warn } else { log::Level::Info };
        log::log!(target: "tensorfile", level, "{message}");
    }
}

/// An answer that cannot be stored is only missed offline.
fn remember(path: &Path, answer: &impl Serialize) {
    if let Err(cause) = write_json(path, answer) {
        log::info!("cannot write {}: {cause}", path.display());
    }
}

/// Which cache to use.
#[derive(Clone, Debug)]
pub(crate) enum Setting {
    Off,
    /// The one that the environment names.
    Default,
    In(Cache),
}

impl Setting {
    /// Takes a folder, or a word such as `off`.
    pub fn parse(text: &str) -> Self {
        match crate::options::parse_flag(text) {
            Some(false) => Self::Off,
            None if !text.is_empty() => Self::In(Cache::new(text)),
            _ => Self::Default,
        }
    }

    fn find(&self) -> Option<Result<Cache>> {
        match self {
            Self::Off => None,
            Self::Default => Some(Cache::from_env()),
            Self::In(cache) => Some(Ok(cache.clone())),
        }
    }
}

/// What these mutexes guard stays sound if a holder panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tries for a lock that is only ever held briefly. It gives up on a holder that has been stopped.
fn poll<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt()? {
            None if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
            outcome => return Ok(outcome),
        }
    }
}

/// A number that differs between a parent and its forked child, whose generators are alike.
fn random() -> u64 {
    RandomState::new().hash_one((process::id(), SystemTime::now()))
}
