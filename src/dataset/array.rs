//! One part's share of a column: opened when first needed, and closed when too many are open.
//!
//! No lock here is ever waited for, since a forked child may have inherited it taken. Whoever finds
//! one taken opens the file for itself.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, Weak};

use super::folder::{self, COLUMN_LOCKING};
use super::manifest::ColumnFile;
use super::recovery;
use crate::dtype::ByteOrder;
use crate::error::{Result, error};
use crate::storage::{Buffer, Locking, MapPermit};
use crate::store::{Fallback, Meter, OpenOptions, Part, crc32_of};
use crate::tensor::{Provenance, Tensor, View};

/// A quarter of the mappings that Linux allows a process by default.
static MAPPINGS: Cap = Cap::new(if cfg!(target_pointer_width = "64") { 16_384 } else { 64 });

/// A quarter of the smallest limit on descriptors in common use.
static DESCRIPTORS: Cap = Cap::new(64);

/// The folder that some files are in, and how to open them.
pub(super) struct Home {
    folder: PathBuf,
    id: u128,
    options: OpenOptions,
    permit: Option<MapPermit>,
}

impl Home {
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
pub(super) enum Array {
    Ready(Arc<Open>),
    File(Arc<LazyFile>),
}

pub(super) struct Open {
    pub tensor: Tensor,
    /// The elements, if they are in memory, row-major and little-endian.
    pub bytes: Option<View<'static, u8>>,
    /// For a column's file: its bytes, and where among them the elements start.
    pub file: Option<(Part, u64)>,
    pub holds_descriptor: bool,
}

pub(super) struct LazyFile {
    home: Arc<Home>,
    file: ColumnFile,
    /// If only the first of the committed items are wanted, all of them, which the checksum covers.
    whole: Option<Arc<LazyFile>>,
    is_verified: AtomicBool,
    open: RwLock<Option<Arc<Open>>>,
}

impl Array {
    pub fn of(tensor: Tensor) -> Result<Self> {
        Ok(Self::Ready(Arc::new(Open::new(tensor, None)?)))
    }

    pub fn in_file(home: &Arc<Home>, file: &ColumnFile) -> Result<Self> {
        if file.is_blank() {
            let zeros = crate::storage::MemoryMut::zeroed(file.data_len() as usize)?.freeze();
            return Self::of(Tensor::over(zeros, file.item.layout(file.items)?));
        }
        Ok(Self::lazy(home, file.clone(), None))
    }

    fn lazy(home: &Arc<Home>, file: ColumnFile, whole: Option<Arc<LazyFile>>) -> Self {
        let (home, is_verified, open) = (home.clone(), AtomicBool::new(false), RwLock::default());
        Self::File(Arc::new(LazyFile { home, file, whole, is_verified, open }))
    }

    /// The first `items`, which must be no more than there are.
    pub fn prefix(&self, items: usize) -> Result<Self> {
        match self {
            Self::Ready(open) => Self::of(open.tensor.slice(0, ..items)?),
            Self::File(lazy) => {
                let file = ColumnFile { items, ..lazy.file.clone() };
                Ok(Self::lazy(&lazy.home, file, Some(lazy.clone())))
            }
        }
    }

    pub fn items(&self) -> usize {
        match self {
            Self::Ready(open) => open.tensor.shape()[0],
            Self::File(lazy) => lazy.file.items,
        }
    }

    pub fn crc32(&self) -> Option<u32> {
        match self {
            Self::Ready(open) => open.tensor.is_empty().then_some(0),
            Self::File(lazy) => lazy.whole.is_none().then_some(lazy.file.crc32),
        }
    }

    pub fn numpy_descr(&self) -> Option<&str> {
        match self {
            Self::Ready(open) => open.tensor.numpy_descr(),
            Self::File(_) => None,
        }
    }

    pub fn path(&self) -> Option<PathBuf> {
        match self {
            Self::Ready(_) => None,
            Self::File(lazy) => Some(lazy.path()),
        }
    }

    pub fn open(&self) -> Result<Arc<Open>> {
        let lazy = match self {
            Self::Ready(open) => return Ok(open.clone()),
            Self::File(lazy) => lazy,
        };
        if let Some(open) = lazy.open.try_read().ok().and_then(|open| open.clone()) {
            return Ok(open);
        }
        let open = Arc::new(lazy.open_anew()?);
        if lazy.home.options.verify && !lazy.is_verified.load(Relaxed) {
            lazy.verify(&open, &Meter::silent())?;
        }
        if open.holds_descriptor { &DESCRIPTORS } else { &MAPPINGS }.keep(lazy, &open);
        Ok(open)
    }

    /// Reads a file through, and compares it with its checksum.
    pub fn verify(&self, meter: &Meter) -> Result<()> {
        match self {
            Self::Ready(_) => Ok(()),
            Self::File(lazy) => lazy.verify(&lazy.open_anew()?, meter),
        }
    }
}

impl Open {
    fn new(tensor: Tensor, file: Option<(Part, u64)>) -> Result<Self> {
        let is_plain = tensor.as_ptr().is_some()
            && tensor.is_contiguous()
            && tensor.byte_order() == ByteOrder::Little;
        let bytes = is_plain.then(|| tensor.view_bytes()).transpose()?;
        let holds_descriptor = file.as_ref().is_some_and(|(part, _)| match &part.buffer {
            Buffer::Memory(memory) => memory.holds_descriptor(),
            _ => true,
        });
        Ok(Self { tensor, bytes, file, holds_descriptor })
    }
}

impl LazyFile {
    fn path(&self) -> PathBuf {
        self.home.folder.join(&self.file.name)
    }

    fn open_anew(&self) -> Result<Open> {
        let Home { folder, id, options, permit } = &*self.home;
        let locking = if COLUMN_LOCKING == Locking::Skip { Locking::Skip } else { options.locking };
        let file = folder::open_file(&self.path(), locking);
        // Asked after opening, so that the answer holds for the file that we got.
        folder::expect_id(folder, *id, &options.limits)?;
        let file = Arc::new(file?);

        // Only committed bytes are mapped: the header and the tail may change.
        let start = self.file.header()?.len() as u64;
        let committed = start..start + self.file.data_len();
        recovery::expect_len(&file, committed.end)?;
        let unmapped =
            |why| (Part { buffer: Buffer::File(file.clone()), fallback: Some(why) }, start);
        let (part, start) = match permit.map(|permit| permit.map(&file, committed)) {
            Some(Ok(memory)) => (Part { buffer: Buffer::Memory(memory), fallback: None }, 0),
            Some(Err(_)) => unmapped(Fallback::Unmappable),
            None => unmapped(Fallback::Requested),
        };
        let layout = self.file.item.layout(self.file.items)?;
        let layout = layout.with_byte_order(ByteOrder::Little).at(start);
        let provenance = Provenance { detached: part.copy_reason(), ..Provenance::default() };
        Open::new(Tensor::new(part.buffer.clone(), layout, provenance), Some((part, start)))
    }

    fn verify(&self, open: &Open, meter: &Meter) -> Result<()> {
        if let Some(whole) = &self.whole {
            whole.verify(&whole.open_anew()?, meter)?;
        } else {
            let (recorded, found) = (self.file.crc32, crc32_of(&open.tensor, meter)?);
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

/// The files that this process keeps open for all its datasets, oldest first.
struct Cap {
    most: usize,
    kept: Mutex<VecDeque<Weak<LazyFile>>>,
}

impl Cap {
    const fn new(most: usize) -> Self {
        Self { most, kept: Mutex::new(VecDeque::new()) }
    }

    /// Keeps `open` for the next reader of `file` if it can, and lets the oldest file go if it must.
    fn keep(&self, file: &Arc<LazyFile>, open: &Arc<Open>) {
        // Declared first, so that the slow work of closing is done after the locks are let go.
        let _closed;
        let Ok(mut kept) = self.kept.try_lock() else { return };
        if kept.len() >= self.most
            && let Some(oldest) = kept.pop_front().and_then(|oldest| oldest.upgrade())
        {
            match oldest.open.try_write() {
                Ok(mut slot) => _closed = slot.take(),
                Err(_) => return kept.push_back(Arc::downgrade(&oldest)),
            }
        }
        if let Ok(mut slot) = file.open.try_write()
            && slot.is_none()
        {
            *slot = Some(open.clone());
            kept.push_back(Arc::downgrade(file));
        }
    }
}
