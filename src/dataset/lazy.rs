//! A column's files: opened when first needed, and closed when too many are open.
//!
//! No lock here is ever waited for, since a forked child may have inherited it taken. Whoever finds
//! one taken opens the file for itself.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, Weak};

use super::folder;
use super::manifest::ColumnFile;
use super::recovery;
use crate::dtype::ByteOrder;
use crate::error::{Result, error};
use crate::storage::{Buffer, Extent, MapPermit, MemoryMut};
use crate::store::{Meter, OpenOptions, crc32_of};
use crate::tensor::{Provenance, Tensor};

/// A quarter of the mappings that Linux allows a process by default.
static MAPPINGS: Cap = Cap::new(if cfg!(target_pointer_width = "64") { 16_384 } else { 64 });

/// A quarter of the smallest limit on descriptors in common use.
static DESCRIPTORS: Cap = Cap::new(64);

/// The folder that some files are in, and how to open them.
pub(super) struct ColumnOpener {
    folder: PathBuf,
    id: u128,
    options: OpenOptions,
    permit: Option<MapPermit>,
}

impl ColumnOpener {
    pub fn new(
        folder: &Path,
        id: u128,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Arc<Self> {
        Arc::new(Self { folder: folder.to_owned(), id, options: options.clone(), permit })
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
    open: RwLock<Option<Extent<'static>>>,
}

impl LazyTensor {
    pub fn of(tensor: Tensor) -> Self {
        Self::Ready(Arc::new(tensor))
    }

    pub fn in_file(opener: &Arc<ColumnOpener>, file: &ColumnFile) -> Result<Self> {
        if file.is_blank() {
            let zeros = MemoryMut::zeroed(file.data_len() as usize)?.freeze();
            return Ok(Self::of(Tensor::over(zeros, file.item.layout(file.items)?)));
        }
        Ok(Self::lazy(opener, file.clone(), None))
    }

    fn lazy(opener: &Arc<ColumnOpener>, file: ColumnFile, whole: Option<Arc<LazyFile>>) -> Self {
        let (opener, is_verified, open) =
            (opener.clone(), AtomicBool::new(false), RwLock::default());
        Self::File(Arc::new(LazyFile { opener, file, whole, is_verified, open }))
    }

    /// The first `items`, which must be no more than there are.
    pub fn prefix(&self, items: usize) -> Result<Self> {
        match self {
            Self::Ready(tensor) => tensor.slice(0, ..items).map(Self::of),
            Self::File(lazy) => {
                let file = ColumnFile { items, ..lazy.file.clone() };
                Ok(Self::lazy(&lazy.opener, file, Some(lazy.clone())))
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
        if let Some(extent) = lazy.open.try_read().ok().and_then(|open| open.clone()) {
            return Ok(extent);
        }
        let extent = lazy.open_anew()?;
        if lazy.opener.options.verify && !lazy.is_verified.load(Relaxed) {
            lazy.verify(extent.clone(), &Meter::silent())?;
        }
        let holds_descriptor = match &*extent.buffer {
            Buffer::Memory(memory) => memory.holds_descriptor(),
            _ => true,
        };
        let cap = if holds_descriptor { &DESCRIPTORS } else { &MAPPINGS };
        Ok(cap.keep(lazy, &extent).unwrap_or(Extent { is_transient: true, ..extent }))
    }

    /// Whether the memory that it lies in has any of `addresses`. It opens nothing.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let overlaps = |buffer: &Buffer<'_>| {
            let Buffer::Memory(memory) = buffer else { return false };
            let bytes = memory.as_ptr_range();
            bytes.start.addr().max(addresses.start) < bytes.end.addr().min(addresses.end)
        };
        match self {
            Self::Ready(tensor) => overlaps(tensor.buffer()),
            Self::File(lazy) => (lazy.open.try_read())
                .is_ok_and(|open| open.as_ref().is_some_and(|extent| overlaps(&extent.buffer))),
        }
    }

    /// Reads a file through, and compares it with its checksum.
    pub fn verify(&self, meter: &Meter) -> Result<()> {
        match self {
            Self::Ready(_) => Ok(()),
            Self::File(lazy) => lazy.verify(lazy.open_anew()?, meter),
        }
    }
}

impl LazyFile {
    fn path(&self) -> PathBuf {
        self.opener.folder.join(&self.file.name)
    }

    fn open_anew(&self) -> Result<Extent<'static>> {
        let ColumnOpener { folder, id, options, permit } = &*self.opener;
        let file = folder::open_file(&self.path(), options.locking);
        // Asked after opening, so that the answer holds for the file that we got.
        folder::expect_id(folder, *id, &options.limits)?;
        let file = Arc::new(file?);

        // Only committed bytes are mapped: the header and the tail may change.
        let start = self.file.header()?.len() as u64;
        let committed = start..start + self.file.data_len();
        recovery::expect_len(&file, committed.end)?;
        Ok(match permit.map(|permit| permit.map(&file, committed)) {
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
            whole.verify(whole.open_anew()?, meter)?;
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
    most: usize,
    kept: Mutex<VecDeque<Kept>>,
}

struct Kept {
    file: Weak<LazyFile>,
    holders: Weak<dyn Send + Sync>,
}

impl Cap {
    const fn new(most: usize) -> Self {
        Self { most, kept: Mutex::new(VecDeque::new()) }
    }

    /// Keeps `file` open as `extent`, unless that would pass the cap, and gives what is kept.
    fn keep(&self, file: &Arc<LazyFile>, extent: &Extent<'static>) -> Option<Extent<'static>> {
        /// How many of the oldest files are looked at, for one that nobody is using.
        const CANDIDATES: usize = 16;
        // Declared first, so that the slow work of closing is done after the locks are let go.
        let mut closed = Vec::new();
        let mut kept = self.kept.try_lock().ok()?;
        for _ in 0..CANDIDATES {
            if kept.len() < self.most {
                break;
            }
            let oldest = kept.pop_front()?;
            let owner = oldest.file.upgrade();
            let slot = owner.as_ref().and_then(|owner| owner.open.try_write().ok());
            match (slot, oldest.holders.strong_count()) {
                (_, 0) => {}
                (Some(mut slot), 1) => closed.push(slot.take()),
                _ => kept.push_back(oldest),
            }
        }
        let mut slot = file.open.try_write().ok()?;
        if slot.is_none() && kept.len() < self.most {
            kept.push_back(Kept {
                file: Arc::downgrade(file),
                holders: extent.buffer.downgrade()?,
            });
            *slot = Some(extent.clone());
        }
        slot.clone()
    }
}
