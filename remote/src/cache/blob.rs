//! A remote file as a blob with a local file, and the jobs that fill that file.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, mem};

use tensorfile::{Blob, Error, ErrorKind, Result};
use tokio::sync::OnceCell;
use tokio::task::{JoinError, JoinSet, spawn_blocking};

use super::sparse::{BLOCK, Claim, SparseFile, Writer, blocks_of, chunks, read_up_to};
use super::{Cache, Key, lock};
use crate::failure::Failure;
use crate::folder::{Opened, RemoteFolder};
use crate::object::{LARGEST_PIECE, Object, SMALLEST_PIECE, Sink, merge};
use crate::runtime::{PerProcess, Task};
use crate::session::{Meter, Session};

/// How often a job looks at the blocks that others are fetching.
const POLL: Duration = Duration::from_millis(3);

/// With more runs than this for each connection, gaps are fetched to save requests.
const RUNS_A_CONNECTION: usize = 32;
const WIDEST_GAP: u64 = 256 << 10;

/// The most that is fetched between two looks at the cache's size.
const TRIM_INTERVAL: u64 = 256 << 20;

pub(super) struct CachedBlob {
    // Dropped in this order: the limit applies to this file only once it is closed.
    prefetches: PerProcess<Mutex<Vec<Prefetch>>>,
    shared: Arc<Shared>,
    version: String,
}

struct Shared {
    file: Arc<SparseFile>,
    upstream: Upstream,
    session: Arc<Session>,
    size_limit: SizeLimit,
}

/// Where missing blocks come from.
pub(super) enum Upstream {
    Pinned(Object),
    /// The file was opened without its server, which is asked again when a block is missing.
    Unreached {
        folder: RemoteFolder,
        name: String,
        key: Key,
        object: PerProcess<OnceCell<Object>>,
    },
}

impl Upstream {
    pub fn unreached(folder: &RemoteFolder, name: &str, key: &Key) -> Self {
        let (folder, name, key) = (folder.clone(), name.to_owned(), key.clone());
        Self::Unreached { folder, name, key, object: PerProcess::new() }
    }

    /// The remote file, at the cached version. The caller holds a connection.
    async fn object(&self) -> Result<&Object, Failure> {
        let (folder, name, key, object) = match self {
            Self::Pinned(object) => return Ok(object),
            Self::Unreached { folder, name, key, object } => (folder, name, key, object),
        };
        let is_same = |object: &Object| object.version().is_some_and(|it| Key::of(&it) == *key);
        let pin = async || match folder.pin_on_connection(name, 1, false).await {
            Ok(Opened::Remote(object)) if is_same(&object) => Ok(object),
            Ok(_) => Err(Failure::changed("it is no longer the version that is cached")),
            Err(failure) if failure.is_not_found() => Err(Failure::changed(failure)),
            Err(failure) => Err(failure),
        };
        object.get().get_or_try_init(pin).await
    }
}

struct Prefetch {
    _task: Task<()>,
    is_running: Weak<()>,
}

/// Keeps the cache within its limit as one file grows, and when it is closed.
struct SizeLimit {
    cache: Cache,
    limit: u64,
    growth: AtomicU64,
}

impl SizeLimit {
    /// Makes room for `bytes`. Small amounts are saved up, since each look reads the whole folder.
    /// Says whether it looked.
    fn reserve(&self, bytes: u64) -> bool {
        let interval = (self.limit / 64).clamp(1, TRIM_INTERVAL);
        let before = self.growth.fetch_add(bytes, Relaxed);
        let is_due = before / interval != (before + bytes) / interval;
        if is_due {
            self.trim(self.limit.saturating_sub(bytes));
        }
        is_due
    }

    fn trim(&self, limit: u64) {
        if let Err(cause) = self.cache.trim(limit) {
            log::info!("{}", self.cache.error("trim", cause));
        }
    }
}

impl Drop for SizeLimit {
    fn drop(&mut self) {
        if *self.growth.get_mut() > 0 {
            self.trim(self.limit);
        }
    }
}

impl CachedBlob {
    pub fn new(
        session: &Arc<Session>,
        cache: &Cache,
        file: SparseFile,
        version: String,
        upstream: Upstream,
    ) -> Self {
        let limit = session.options.cache_limit;
        let size_limit = SizeLimit { cache: cache.clone(), limit, growth: AtomicU64::new(0) };
        let shared =
            Shared { file: Arc::new(file), upstream, session: Arc::clone(session), size_limit };
        Self { prefetches: PerProcess::new(), shared: Arc::new(shared), version }
    }

    /// Stores the whole blocks of the first reply, since the next open will not ask for them.
    pub fn keep_head(&self) -> io::Result<()> {
        let Shared { file, upstream: Upstream::Pinned(object), size_limit, .. } = &*self.shared
        else {
            return Ok(());
        };
        let head = object.head();
        let len = head.len() as u64;
        let blocks = 0..if len == file.len() { len.div_ceil(BLOCK) } else { len / BLOCK };
        for run in file.missing(blocks)? {
            let Some(claim) = file.claim(run.clone(), false) else { continue };
            let Range { start, end } = file.bytes_of(&run);
            size_limit.reserve(end - start);
            Arc::new(claim).writer(run.start).write(start, &head[start as usize..end as usize])?;
        }
        Ok(())
    }

    /// The runs of blocks that `ranges` still need.
    fn missing(&self, ranges: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
        let file = &self.shared.file;
        if let Some(range) = ranges.iter().find(|range| range.end > file.len()) {
            let message = format!("bytes {range:?} lie outside a file of {} bytes", file.len());
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        if ranges.iter().all(|range| file.has(&blocks_of(range))) {
            return Ok(Vec::new());
        }
        file.revalidate().map_err(|cause| self.shared.error(cause))?;
        self.shared.missing(merge(ranges.iter().map(blocks_of), 0))
    }

    /// Plans the fetching of `runs`. Only the first of several jobs at once adds to the bytes that
    /// are wanted, since the others mostly want the same.
    fn job(&self, runs: Vec<Range<u64>>) -> Result<Job> {
        let shared = Arc::clone(&self.shared);
        let connections = shared.session.options.connections;
        let is_online = matches!(shared.upstream, Upstream::Pinned(_));
        let runs = match runs.len() > connections * RUNS_A_CONNECTION && is_online {
            true => shared.missing(merge(runs, WIDEST_GAP / BLOCK))?,
            false => runs,
        };
        let total: u64 = runs.iter().map(|run| shared.len_of(run)).sum();
        let share = (total / connections as u64).clamp(SMALLEST_PIECE, LARGEST_PIECE);
        let step = share.next_power_of_two() / BLOCK;
        let cut = |run: Range<u64>| {
            // Long runs are cut on a grid, so that the pieces of different jobs coincide.
            let step = if run.end - run.start > step { step } else { run.end };
            chunks(run, step)
        };
        let pieces = runs.into_iter().flat_map(cut).collect();

        let mut prefetches = lock(self.prefetches.get());
        prefetches.retain(|prefetch| prefetch.is_running.strong_count() > 0);
        let meter = prefetches.is_empty().then(|| Meter::new(&shared.session, total));
        Ok(Job { shared, pieces, total, meter })
    }
}

impl Blob for CachedBlob {
    fn len(&self) -> u64 {
        self.shared.file.len()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_ranges(&mut [(offset, out)])
    }

    fn read_ranges(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        let range =
            |(offset, out): &(u64, &mut [u8])| *offset..offset.saturating_add(out.len() as _);
        self.fetch(&reads.iter().map(range).collect::<Vec<_>>())?;
        let read = |(offset, out): &mut (u64, &mut [u8])| {
            let is_whole = read_up_to(self.shared.file.data(), *offset, out)? == out.len();
            if is_whole { Ok(()) } else { Err(io::Error::other("a file was cut short while open")) }
        };
        reads.iter_mut().try_for_each(read).map_err(|cause| self.shared.error(cause))
    }

    fn version(&self) -> Option<String> {
        Some(self.version.clone())
    }

    fn local_file(&self) -> Option<&File> {
        Some(self.shared.file.data())
    }

    fn fetch(&self, ranges: &[Range<u64>]) -> Result<()> {
        // A job's blocks are missing after it only if the file was changed meanwhile.
        for _ in 0..8 {
            let runs = self.missing(ranges)?;
            if runs.is_empty() {
                return Ok(());
            }
            self.shared.session.block_on(self.job(runs)?.run()).inspect_err(|error| {
                if error.kind() == ErrorKind::Cancelled {
                    lock(self.prefetches.get()).clear();
                }
            })?;
        }
        Err(self.shared.error(io::Error::other("another program keeps changing its files")))
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        // Whatever fails here fails again in `fetch`, where it is reported.
        let Some(runs) = self.missing(ranges).ok().filter(|runs| !runs.is_empty()) else { return };
        let Ok(job) = self.job(runs) else { return };
        let running = Arc::new(());
        let is_running = Arc::downgrade(&running);
        let work = async move {
            let _running = running;
            job.run().await
        };
        if let Ok(_task) = Task::spawn(work) {
            lock(self.prefetches.get()).push(Prefetch { _task, is_running });
        }
    }
}

/// The work of getting some blocks, be it by fetching them or by waiting for whoever does.
struct Job {
    shared: Arc<Shared>,
    pieces: Vec<Range<u64>>,
    total: u64,
    meter: Option<Meter>,
}

impl Job {
    /// A piece is claimed only when a connection is free for it, and one that is taken is put off.
    /// So processes that want the same file share the work.
    async fn run(mut self) -> Result<()> {
        let (shared, total) = (Arc::clone(&self.shared), self.total);
        let has_trimmed = shared.size_limit.reserve(total);
        // A process that is stopped keeps its locks, so they are respected only for so long.
        let lock_timeout = shared.session.options.timeout.saturating_mul(3);
        let (mut running, mut last_change) = (JoinSet::new(), Instant::now());
        while !self.pieces.is_empty() {
            let force = last_change.elapsed() > lock_timeout;
            for piece in mem::take(&mut self.pieces) {
                if !shared.missing([piece.clone()])?.is_empty() {
                    let connection = shared.session.connection().await;
                    while let Some(ended) = running.try_join_next() {
                        ended.unwrap_or_else(panicked)?;
                    }
                    let Some(claim) = shared.file.claim(piece.clone(), force) else {
                        self.pieces.push(piece);
                        continue;
                    };
                    let fill = Arc::clone(&shared).fill(claim, piece.clone());
                    running.spawn(async move {
                        let _connection = connection;
                        fill.await
                    });
                }
                // A request counts its own bytes.
                self.meter.iter().for_each(|meter| meter.forgo(shared.len_of(&piece)));
                last_change = Instant::now();
            }
            if !self.pieces.is_empty() {
                tokio::time::sleep(POLL).await;
            }
        }
        while let Some(ended) = running.join_next().await {
            ended.unwrap_or_else(panicked)?;
        }
        if has_trimmed {
            // Other files may have grown into the same room.
            shared.size_limit.trim(shared.size_limit.limit);
        }
        Ok(())
    }
}

fn panicked<T>(_: JoinError) -> Result<T> {
    Err(Error::new(ErrorKind::Io, "a task of the cache panicked"))
}

impl Shared {
    /// Gets what is missing of `piece`, on one connection.
    async fn fill(self: Arc<Self>, claim: Claim, piece: Range<u64>) -> Result<()> {
        let claim = Arc::new(claim);
        for run in self.missing([piece.clone()])? {
            if self.file.was_recorded(&run).map_err(|cause| self.error(cause))? {
                let claim = Arc::clone(&claim);
                let recovered = spawn_blocking(move || claim.recover(run)).await;
                recovered.or_else(panicked)?.map_err(|cause| self.error(cause))?;
            }
        }
        for run in self.missing([piece])? {
            let bytes = self.file.bytes_of(&run);
            let object = self.upstream.object().await.map_err(|failure| Failure {
                message: format!("bytes {bytes:?} are not in the cache: {failure}"),
                ..failure
            })?;
            let sink =
                FileSink { writer: claim.writer(run.start), cache: self.size_limit.cache.clone() };
            object.fetch_piece(bytes, Arc::new(sink)).await?;
        }
        Ok(())
    }

    fn missing(&self, runs: impl IntoIterator<Item = Range<u64>>) -> Result<Vec<Range<u64>>> {
        let mut missing = Vec::new();
        for run in runs {
            missing.extend(self.file.missing(run).map_err(|cause| self.error(cause))?);
        }
        Ok(missing)
    }

    fn len_of(&self, blocks: &Range<u64>) -> u64 {
        let bytes = self.file.bytes_of(blocks);
        bytes.end - bytes.start
    }

    fn error(&self, cause: io::Error) -> Error {
        self.size_limit.cache.error("use", cause)
    }
}

struct FileSink {
    writer: Writer,
    cache: Cache,
}

impl Sink for FileSink {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.writer.write(offset, bytes).map_err(|cause| self.cache.error("write to", cause))
    }

    fn complete(&self, _piece: Range<u64>) -> Result<()> {
        self.writer.record().map_err(|cause| self.cache.error("write to", cause))
    }
}
