//! A local folder that is served as a remote one, and keeps count.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tensorfile::{Blob, Error, ErrorKind, Folder, FolderEntry, OpenOptions, Result, Source, Store};

/// What a local file has where nothing was fetched.
const POISON: u8 = 0xdb;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Uncached,
    Cached,
    CachedUnmapped,
}

pub const MODES: [Mode; 3] = [Mode::Uncached, Mode::Cached, Mode::CachedUnmapped];

#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// Every name that was opened, whether or not it was there.
    pub opened: Vec<String>,
    /// Calls that had to wait for bytes.
    pub round_trips: usize,
    /// Separate ranges in those calls.
    pub requests: usize,
    pub bytes: usize,
}

#[derive(Default)]
struct Shared {
    counts: Mutex<Counts>,
    opened: Condvar,
    failure: Mutex<Option<ErrorKind>>,
}

#[derive(Clone)]
pub struct Bucket {
    root: PathBuf,
    mode: Mode,
    shared: Arc<Shared>,
    pub can_list: bool,
    pub has_versions: bool,
    /// No shard opens until this many have been asked for.
    pub shards_at_once: usize,
}

impl Bucket {
    pub fn new(root: &Path, mode: Mode) -> Self {
        let (root, shared) = (root.to_owned(), Arc::default());
        Self { root, mode, shared, can_list: true, has_versions: true, shards_at_once: 0 }
    }

    pub fn unlistable(mut self) -> Self {
        self.can_list = false;
        self
    }

    pub fn source(&self, name: &str) -> Source<'static> {
        Source::in_folder(Arc::new(self.clone()), name)
    }

    pub fn store(&self, name: &str) -> Result<Store> {
        self.store_with(name, &OpenOptions::new())
    }

    pub fn store_with(&self, name: &str, options: &OpenOptions) -> Result<Store> {
        match self.mode {
            Mode::CachedUnmapped => options.open_unmapped(self.source(name)),
            // SAFETY: a range of a local file is written once, before it is used.
            _ => unsafe { options.open(self.source(name)) },
        }
    }

    /// The counts since this was last called.
    pub fn counts(&self) -> Counts {
        std::mem::take(&mut self.shared.counts.lock().unwrap())
    }

    /// Makes every request beyond a file's first bytes fail.
    pub fn fail_with(&self, kind: Option<ErrorKind>) {
        *self.shared.failure.lock().unwrap() = kind;
    }
}

impl Folder for Bucket {
    fn location(&self) -> String {
        "test://bucket/".into()
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Blob>> {
        let mut counts = self.shared.counts.lock().unwrap();
        counts.opened.push(name.into());
        self.shared.opened.notify_all();
        let is_alone = |counts: &mut Counts| {
            let shards = counts.opened.iter().filter(|name| name.contains("-of-"));
            name.contains("-of-") && shards.count() < self.shards_at_once
        };
        let patience = Duration::from_secs(30);
        let wait = self.shared.opened.wait_timeout_while(counts, patience, is_alone).unwrap().1;
        assert!(!wait.timed_out(), "the shards are opened one after another");

        let Ok(bytes) = fs::read(self.root.join(name)) else {
            return Err(Error::new(ErrorKind::FileNotFound, "there is no such object"));
        };
        let local = (self.mode != Mode::Uncached).then(|| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&vec![POISON; bytes.len()]).unwrap();
            (file, Mutex::new(vec![false; bytes.len()]))
        });
        let version = self.has_versions.then(|| format!("{name} {}", crc32fast::hash(&bytes)));
        Ok(Arc::new(Object { bytes, local, version, shared: self.shared.clone() }))
    }

    fn list(&self, name: &str) -> Result<Option<Vec<FolderEntry>>> {
        let entry = |entry: fs::DirEntry| {
            let (name, about) =
                (entry.file_name().into_string().unwrap(), entry.metadata().unwrap());
            if about.is_dir() {
                FolderEntry::folder(name)
            } else {
                FolderEntry::file(name, about.len())
            }
        };
        let entries = fs::read_dir(self.root.join(name)).into_iter().flatten().flatten();
        Ok(self.can_list.then(|| entries.map(entry).collect()))
    }
}

struct Object {
    bytes: Vec<u8>,
    /// With whether each byte has been fetched.
    local: Option<(File, Mutex<Vec<bool>>)>,
    version: Option<String>,
    shared: Arc<Shared>,
}

impl Object {
    fn request(&self, mut ranges: Vec<Range<usize>>) -> Result<()> {
        assert!(ranges.iter().all(|range| !range.is_empty() && range.end <= self.bytes.len()));
        if let Some(kind) = *self.shared.failure.lock().unwrap()
            && ranges.iter().any(|range| range.start > 0)
        {
            return Err(Error::new(kind, "the request failed").caused_by("status 503"));
        }
        ranges.sort_by_key(|range| range.start);
        let bytes: usize = ranges.iter().map(Range::len).sum();
        let mut counts = self.shared.counts.lock().unwrap();
        counts.round_trips += usize::from(bytes > 0);
        counts.requests += ranges.chunk_by(|a, b| a.end >= b.start).count();
        counts.bytes += bytes;
        Ok(())
    }
}

impl Blob for Object {
    fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_ranges(&mut [(offset, out)])
    }

    fn read_ranges(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        assert!(self.local.is_none(), "a blob with a local file is only asked to fetch");
        let range = |(start, out): &(u64, &mut [u8])| *start as usize..*start as usize + out.len();
        self.request(reads.iter().map(range).collect())?;
        for read in reads {
            let bytes = &self.bytes[range(read)];
            read.1.copy_from_slice(bytes);
        }
        Ok(())
    }

    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn local_file(&self) -> Option<&File> {
        self.local.as_ref().map(|(file, _)| file)
    }

    /// Fetches to the byte, so that reading one more than was asked for finds poison.
    fn fetch(&self, ranges: &[Range<u64>]) -> Result<()> {
        let (file, fetched) = self.local.as_ref().unwrap();
        let (mut file, mut fetched, mut missing) = (file, fetched.lock().unwrap(), Vec::new());
        for range in ranges {
            assert!(!range.is_empty());
            let (mut at, end) = (range.start as usize, range.end as usize);
            while at < end {
                let was_fetched = fetched[at];
                let len =
                    fetched[at..end].iter().position(|&it| it != was_fetched).unwrap_or(end - at);
                if !was_fetched {
                    fetched[at..at + len].fill(true);
                    missing.push(at..at + len);
                }
                at += len;
            }
        }
        if let Err(error) = self.request(missing.clone()) {
            missing.into_iter().for_each(|range| fetched[range].fill(false));
            return Err(error);
        }
        for range in missing {
            file.seek(SeekFrom::Start(range.start as u64))?;
            file.write_all(&self.bytes[range])?;
        }
        Ok(())
    }
}
