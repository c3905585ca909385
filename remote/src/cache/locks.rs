//! Locks on ranges of blocks, so that one thread of one process fetches each.
//!
//! They are the kernel's locks on bytes of one empty file, in which each cached file has a region.
//! They end with their process, and a forked child does not inherit them. But they do not keep a
//! process's threads apart, and closing any descriptor of the file releases them all. So a process
//! opens the file once, and keeps its own list of what it holds.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Key, lock, os};
use crate::runtime::PerProcess;

/// The locks that one cached file has.
pub(super) const REGION_LEN: u64 = 1 << 32;

static OPEN: PerProcess<Mutex<HashMap<PathBuf, Weak<LockFile>>>> = PerProcess::new();

struct LockFile {
    /// `None` if it cannot be opened, as when the cache was deleted.
    file: Option<File>,
    held: Mutex<Vec<Range<u64>>>,
}

/// The locks of one cached file. Two files that get the same region only wait for each other.
pub(super) struct Locks {
    path: PathBuf,
    start: u64,
    file: PerProcess<OnceLock<Arc<LockFile>>>,
}

/// A range that is locked until this is dropped.
pub(super) struct Guard {
    process: u32,
    file: Arc<LockFile>,
    range: Range<u64>,
}

impl Locks {
    pub fn new(folder: &Path, key: &Key) -> Self {
        let start = (key.short() >> 34) * REGION_LEN;
        Self { path: folder.join("locks"), start, file: PerProcess::new() }
    }

    /// Locks `range` unless another thread or process has any of it.
    pub fn try_lock(&self, range: Range<u64>) -> Option<Guard> {
        self.take(range, false)
    }

    /// Like [`try_lock`](Self::try_lock), with no regard for other processes.
    pub fn seize(&self, range: Range<u64>) -> Option<Guard> {
        self.take(range, true)
    }

    fn take(&self, range: Range<u64>, is_forced: bool) -> Option<Guard> {
        let range = self.start + range.start..self.start + range.end;
        let file = self.file.get().get_or_init(|| LockFile::shared(&self.path));
        let mut held = lock(&file.held);
        if held.iter().any(|other| other.start < range.end && range.start < other.end) {
            return None;
        }
        // Where the file system has no locks, processes may write the same bytes twice.
        let taken = file.file.as_ref().map(|file| os::try_lock_range(file, &range));
        if matches!(taken, Some(Ok(false))) && !is_forced {
            return None;
        }
        held.push(range.clone());
        Some(Guard { process: process::id(), file: Arc::clone(file), range })
    }
}

impl LockFile {
    /// This process's one descriptor of the file at `path`.
    fn shared(path: &Path) -> Arc<Self> {
        let mut open = lock(OPEN.get());
        open.retain(|_, file| file.strong_count() > 0);
        let known = open.get(path).and_then(Weak::upgrade).filter(|file| file.is_at(path));
        known.unwrap_or_else(|| {
            let file =
                Arc::new(Self { file: os::open_or_create(path).ok(), held: Mutex::default() });
            open.insert(path.to_owned(), Arc::downgrade(&file));
            file
        })
    }

    fn is_at(&self, path: &Path) -> bool {
        match (self.file.as_ref().map(File::metadata), path.metadata()) {
            (Some(Ok(ours)), Ok(named)) => os::inode(&ours) == os::inode(&named),
            _ => false,
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.process == process::id() {
            let mut held = lock(&self.file.held);
            let _ = self.file.file.as_ref().map(|file| os::unlock_range(file, &self.range));
            held.retain(|other| *other != self.range);
        }
    }
}
