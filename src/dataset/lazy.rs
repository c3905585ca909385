//! A column's files: opened when first needed, and closed when too many are open.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, RwLock, Weak};

use super::folder;
use super::manifest::ColumnFile;
use super::recovery;
use crate::dtype::ByteOrder;
use crate::error::{ErrorKind, Result, error};
use crate::storage::fork::Mutex;
use crate::storage::{Buffer, Extent, FileSystem, MapPermit, MemoryMut, ReadAt, descriptor_limit};
use crate::store::{Meter, OpenOptions, crc32_of};
use crate::tensor::{Provenance, Tensor};

/// A quarter of the mappings that Linux allows a process by default.
const MOST_MAPPINGS: usize = if cfg!(target_pointer_width = "64") { 16_384 } else { 64 };

static MAPPINGS: Cap = Cap::new(|| MOST_MAPPINGS);

/// Files that are not mapped, and those whose mapping needs a descriptor to keep its lock.
static DESCRIPTORS: Cap = Cap::new(|| (descriptor_limit() / 4).min(MOST_MAPPINGS as u64) as usize);

/// Each may hold a few descriptors, and the bytes that opening it brought.
static REMOTE_FILES: Cap = Cap::new(|| (descriptor_limit() / 8).min(512) as usize);

/// The folder that some files are in, and how to open them.
pub(super) struct ColumnOpener {
    files: FileSystem,
    folder: PathBuf,
    id: u128,
    options: OpenOptions,
    permit: Option<MapPermit>,
}

impl ColumnOpener {
    pub fn new(
        files: &FileSystem,
        folder: &Path,
        id: u128,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Arc<Self> {
        let (files, folder, options) = (files.clone(), folder.to_owned(), options.clone());
        Arc::new(Self { files, folder, id, options, permit })
    }
}

/// A tensor that may not be open yet.
#[derive(Clone)]
pub(super) enum LazyTensor {
    Ready(Arc<Tensor>),
    File(Arc<LazyFile>),
}

pub(super) struct LazyFile {
    opener: Arc<ColumnOpener>,
    file: ColumnFile,
    /// If only the first of the committed items are wanted, all of them, which the checksum covers.
    whole: Option<Arc<LazyFile>>,
    is_verified: AtomicBool,
    open: Arc<Slot>,
}

/// A file while it is open, and how many bytes of items it had then. All the lengths that a column
/// has had share one. Its lock is never waited for, since a forked child may find it taken.
type Slot = RwLock<Option<(Extent<'static>, u64)>>;

impl LazyTensor {
    pub fn of(tensor: Tensor) -> Self {
        Self::Ready(Arc::new(tensor))
    }

    /// `earlier` is the same file before it grew, whose mapping may have room for the rest.
    pub fn in_file(
        opener: &Arc<ColumnOpener>,
        file: &ColumnFile,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        if file.is_blank() {
            let zeros = MemoryMut::zeroed(file.data_len() as usize)?.freeze();
            return Ok(Self::of(Tensor::over(zeros, file.item.layout(file.items)?)));
        }
        let open = match earlier {
            Some(Self::File(earlier)) if earlier.file.name == file.name => earlier.open.clone(),
            _ => Arc::default(),
        };
        let (opener, file, is_verified) = (opener.clone(), file.clone(), false.into());
        Ok(Self::File(Arc::new(LazyFile { opener, file, whole: None, is_verified, open })))
    }

    /// The first `items`, which must be no more than there are.
    pub fn prefix(&self, items: usize) -> Result<Self> {
        match self {
            Self::Ready(tensor) => tensor.slice(0, ..items).map(Self::of),
            Self::File(lazy) => {
                let file = ColumnFile { items, ..lazy.file.clone() };
                let (opener, whole, open) =
                    (lazy.opener.clone(), Some(lazy.clone()), lazy.open.clone());
                Ok(Self::File(Arc::new(LazyFile {
                    opener,
                    file,
                    whole,
                    is_verified: false.into(),
                    open,
                })))
            }
        }
    }

    pub fn items(&self) -> usize {
        match self {
            Self::Ready(tensor) => tensor.shape()[0],
            Self::File(lazy) => lazy.file.items,
        }
    }

    pub fn crc32(&self) -> Option<u32> {
        match self {
            Self::Ready(tensor) => tensor.is_empty().then_some(0),
            Self::File(lazy) => lazy.whole.is_none().then_some(lazy.file.crc32),
        }
    }

    pub fn numpy_descr(&self) -> Option<&str> {
        match self {
            Self::Ready(tensor) => tensor.numpy_descr(),
            Self::File(_) => None,
        }
    }

    pub fn path(&self) -> Option<PathBuf> {
        match self {
            Self::Ready(_) => None,
            Self::File(lazy) => Some(lazy.path()),
        }
    }

    /// Whether opening it takes a request.
    pub fn is_remote_file(&self) -> bool {
        matches!(self, Self::File(lazy) if !lazy.opener.files.is_local())
    }

    pub fn is_open(&self) -> bool {
        match self {
            Self::Ready(_) => true,
            Self::File(lazy) => lazy.open.try_read().is_ok_and(|open| open.is_some()),
        }
    }

    pub fn open(&self) -> Result<Tensor> {
        match self {
            Self::Ready(tensor) => Ok(Tensor::clone(tensor)),
            Self::File(lazy) => lazy.tensor(self.extent()?),
        }
    }

    pub fn extent(&self) -> Result<Extent<'_>> {
        let lazy = match self {
            Self::Ready(tensor) => return tensor.extent(),
            Self::File(lazy) => lazy,
        };
        let extent = match lazy.open.try_read().ok().and_then(|open| open.clone()) {
            Some((extent, len)) if len >= lazy.file.data_len() => extent,
            shorter => {
                let extent = lazy.open_anew(shorter.as_ref().map(|(extent, _)| &*extent.buffer))?;
                let cap = match &*extent.buffer {
                    Buffer::Memory(memory) if !memory.holds_descriptor() => &MAPPINGS,
                    Buffer::Remote(_) => &REMOTE_FILES,
                    _ => &DESCRIPTORS,
                };
                drop(shorter);
                cap.keep(&lazy.open, extent, lazy.file.data_len())
            }
        };
        if lazy.opener.options.verify && !lazy.is_verified.load(Relaxed) {
            lazy.verify(extent.clone(), &Meter::silent())?;
        }
        Ok(extent)
    }

    /// Whether the memory that it lies in has any of `addresses`. It opens nothing.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let overlaps =
            |buffer: &Buffer<'_>| matches!(buffer, Buffer::Memory(it) if it.overlaps(addresses));
        match self {
            Self::Ready(tensor) => overlaps(tensor.buffer()),
            Self::File(lazy) => (lazy.open.try_read()).is_ok_and(|open| {
                open.as_ref().is_some_and(|(extent, _)| overlaps(&extent.buffer))
            }),
        }
    }

    /// Reads a file through, and compares it with its checksum.
    pub fn verify(&self, meter: &Meter) -> Result<()> {
        match self {
            Self::Ready(_) => Ok(()),
            Self::File(lazy) => lazy.verify(lazy.open_anew(None)?, meter),
        }
    }
}

impl LazyFile {
    fn path(&self) -> PathBuf {
        self.opener.folder.join(&self.file.name)
    }

    fn open_anew(&self, shorter: Option<&Buffer<'_>>) -> Result<Extent<'static>> {
        let ColumnOpener { files, folder, id, options, permit } = &*self.opener;
        // Asked after opening, so that the answer holds for the file that we got.
        let expect_id = || folder::expect_id_in(files, folder, *id, &options.limits);
        // Only committed bytes are mapped: the header and the tail may change.
        let start = self.file.header()?.len() as u64;
        let committed = start..start + self.file.data_len();
        if let FileSystem::Remote(remote) = files {
            let file = match remote.open(&self.path(), *permit) {
                Err(error) if error.kind() != ErrorKind::FileNotFound => return Err(error),
                file => expect_id().and(file)?,
            };
            recovery::expect_len(file.len(), committed.end)
                .map_err(|e| e.in_file(&*self.path()))?;
            return Ok(Extent::new(Cow::Owned(Buffer::Remote(file)), start));
        }
        let file = folder::open_file(&self.path(), options.locking);
        let file = Arc::new(expect_id().and(file)?);
        recovery::expect_len(file.len(), committed.end).map_err(|e| e.in_file(file.path()))?;
        let map = |permit: MapPermit| match shorter {
            Some(Buffer::Memory(earlier)) => permit.map_grown(&file, committed, earlier),
            _ => permit.map(&file, committed),
        };
        Ok(match permit.map(map) {
            Some(Ok(memory)) => Extent::new(Cow::Owned(Buffer::Memory(memory)), 0),
            _ => Extent::new(Cow::Owned(Buffer::File(file)), start),
        })
    }

    fn tensor(&self, extent: Extent<'_>) -> Result<Tensor> {
        let layout = self.file.item.layout(self.file.items)?;
        let layout = layout.with_byte_order(ByteOrder::Little).at(extent.start);
        Ok(Tensor::new(extent.buffer.into_owned(), layout, Provenance::default()))
    }

    fn verify(&self, extent: Extent<'_>, meter: &Meter) -> Result<()> {
        if let Some(whole) = &self.whole {
            whole.verify(whole.open_anew(None)?, meter)?;
        } else {
            let (recorded, found) = (self.file.crc32, crc32_of(&self.tensor(extent)?, meter)?);
            if recorded != found {
                let error =
                    error!(Damaged, "it is damaged: its CRC-32 is {found:08x}, not {recorded:08x}");
                return Err(error.in_file(&*self.path()));
            }
        }
        self.is_verified.store(true, Relaxed);
        Ok(())
    }
}

/// The files that this process has open for all its datasets, oldest first. A file counts for as
/// long as anything holds it, such as a row that the caller has kept.
struct Cap {
    most: fn() -> usize,
    kept: Mutex<VecDeque<Kept>>,
}

struct Kept {
    slot: Weak<Slot>,
    holders: Weak<dyn Send + Sync>,
}

impl Cap {
    const fn new(most: fn() -> usize) -> Self {
        Self { most, kept: Mutex::new(VecDeque::new()) }
    }

    /// Puts `extent`, which has `len` bytes, in `slot`. Past the cap it comes back as transient,
    /// unless it is remote: opening that again for each row would cost too much.
    fn keep(&self, slot: &Arc<Slot>, extent: Extent<'static>, len: u64) -> Extent<'static> {
        /// How many of the oldest files are looked at, for one that nobody is using.
        const CANDIDATES: usize = 16;
        let holders = extent.buffer.downgrade().expect("it is a file or a mapping");
        // Declared first, so that the slow work of closing is done after the locks are let go.
        let (mut closed, most) = (Vec::new(), (self.most)());
        let mut kept = self.kept.lock();
        for _ in 0..CANDIDATES {
            let is_full = kept.len() >= most;
            let Some(oldest) = kept.pop_front_if(|_| is_full) else { break };
            let owner = oldest.slot.upgrade();
            let open = owner.as_ref().and_then(|owner| owner.try_write().ok());
            match (open.filter(|open| holds(open, &oldest.holders)), oldest.holders.strong_count())
            {
                (_, 0) => {}
                (Some(mut open), 1) => closed.push(open.take()),
                _ => kept.push_back(oldest),
            }
        }
        if let Ok(mut open) = slot.try_write() {
            if let Some((raced, _)) = open.as_ref().filter(|(_, has)| *has >= len) {
                return raced.clone();
            }
            let is_counted = holds(&open, &holders);
            if is_counted || kept.len() < most || matches!(*extent.buffer, Buffer::Remote(_)) {
                kept.extend((!is_counted).then(|| Kept { slot: Arc::downgrade(slot), holders }));
                closed.push(open.replace((extent.clone(), len)));
                return extent;
            }
        }
        Extent { is_transient: true, ..extent }
    }
}

fn holds(open: &Option<(Extent<'_>, u64)>, file: &Weak<dyn Send + Sync>) -> bool {
    open.as_ref()
        .and_then(|(extent, _)| extent.buffer.downgrade())
        .is_some_and(|it| it.ptr_eq(file))
}
