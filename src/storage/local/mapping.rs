//! Memory maps of files.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use memmap2::{MmapOptions, MmapRaw};

use super::descriptors::GroupLock;
use super::lock::Lock;
use super::private::PrivateMaps;
use crate::error::{IoContext, Result};
use crate::storage::memory::Owner;
use crate::storage::page_cache::bulk::LazyBulkReader;
use crate::storage::{Memory, MemoryMut, OpenFile, Origin, ReadAt};

/// Proof that the caller of a public `unsafe fn` has accepted the contract of mapping.
///
/// It carries that promise down to where files are mapped, so the layers between need no `unsafe`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MapPermit {
    /// Whether a file that is mapped for reading gets its first private mapping at once.
    with_private: bool,
}

/// Whether writes to a mapping reach its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Shared,
    Private,
}

impl MapPermit {
    /// # Safety
    ///
    /// Nothing changes or truncates the bytes of a file mapped with this permit while they are
    /// borrowed, other than through that borrow.
    pub unsafe fn new() -> Self {
        Self { with_private: false }
    }

    pub fn with_private(self, with_private: bool) -> Self {
        Self { with_private }
    }

    /// Maps a range of `file` for reading. The mapping holds no descriptor, unless it needs one to
    /// keep the file's lock.
    pub fn map(self, file: &Arc<OpenFile>, range: Range<u64>) -> io::Result<Memory<'static>> {
        self.map_in_group(file, range, None)
    }

    /// Like [`map`](Self::map). A `group` in which the file is marked stands in for its lock.
    pub fn map_in_group(
        self,
        file: &Arc<OpenFile>,
        range: Range<u64>,
        group: Option<Arc<GroupLock>>,
    ) -> io::Result<Memory<'static>> {
        let map = options(file, &range)?.map_raw_read_only(file.handle())?;
        let mut mapping = Mapping::new(map, file, range.start, Sharing::Shared, group);
        // Windows keeps the file from being replaced, and would charge for every page.
        if self.with_private && cfg!(unix) {
            let spare = mapping.map_private(file, 0..mapping.map.len());
            mapping.private = PrivateMaps::with_spare(spare.ok());
        }
        let slice = mapping.bytes();
        Ok(Memory { slice, owner: Owner::Mapping(Arc::new(mapping)), borrow: PhantomData })
    }

    /// Like [`map`](Self::map) for a range that has grown since it was mapped as `earlier`. It maps
    /// beyond the file's end and uses that room later, so that mappings stay few however often.
    pub fn map_grown(
        self,
        file: &Arc<OpenFile>,
        range: Range<u64>,
        earlier: &Memory<'_>,
    ) -> io::Result<Memory<'static>> {
        let (mut options, len) = (options(file, &range)?, (range.end - range.start) as usize);
        let has_room = |it: &&Arc<Mapping>| {
            it.file_offset == range.start
                && it.map.len() >= len
                && it.origin().identity() == file.origin().identity()
                // It finds its file again by the path that it was made from.
                && it.origin().absolute_path() == file.origin().absolute_path()
        };
        let mapping = match earlier.owner.mapping().filter(has_room) {
            Some(mapping) => mapping.clone(),
            // Windows would extend the file, and a narrow address space has no room to spare.
            None if !cfg!(all(unix, target_pointer_width = "64")) => return self.map(file, range),
            None => match options.len((2 * len).max(1 << 20)).map_raw_read_only(file.handle()) {
                Ok(map) => Arc::new(Mapping::new(map, file, range.start, Sharing::Shared, None)),
                Err(_) => return self.map(file, range),
            },
        };
        let slice = NonNull::slice_from_raw_parts(mapping.bytes().cast(), len);
        Ok(Memory { slice, owner: Owner::Mapping(mapping), borrow: PhantomData })
    }

    /// Maps a file that is about to be `len` long for update, with room for it to double, so that
    /// mappings stay few however often it grows. Only Unix can map beyond a file's end.
    pub fn map_mut_with_room(self, file: &Arc<OpenFile>, len: u64) -> io::Result<MemoryMut> {
        let len = usize::try_from(len).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let map = |len| MmapOptions::new().len(len).map_raw(file.handle());
        let map = map(len.saturating_mul(2).max(1 << 20)).or_else(|_| map(len))?;
        // SAFETY: as in `map_mut`.
        let mut memory =
            unsafe { MemoryMut::from_mapping(Mapping::new(map, file, 0, Sharing::Shared, None)) };
        memory.resize(file.len().min(len as u64));
        Ok(memory)
    }

    /// Maps a range of `file` for reading and writing.
    pub fn map_mut(
        self,
        file: &Arc<OpenFile>,
        range: Range<u64>,
        sharing: Sharing,
    ) -> io::Result<MemoryMut> {
        let mut options = options(file, &range)?;
        let map = match sharing {
            Sharing::Shared => options.map_raw(file.handle())?,
            // SAFETY: the permit's contract; the slice that `map_copy` offers is never used.
            Sharing::Private => unsafe {
                options.no_reserve_swap().map_copy(file.handle())?.into()
            },
        };
        // SAFETY: the mapping is writable and new, and the permit covers other ways to the file.
        Ok(unsafe { MemoryMut::from_mapping(Mapping::new(map, file, range.start, sharing, None)) })
    }
}

fn options(file: &OpenFile, range: &Range<u64>) -> io::Result<MmapOptions> {
    if file.lock() == Lock::Unavailable {
        let path = file.path().unwrap_or("".as_ref());
        log::warn!(target: "tensorfile", "{path:?} cannot be locked, so it is read and not mapped");
        return Err(io::ErrorKind::Unsupported.into());
    }
    // The system would map past the end, and fault only when those bytes are touched.
    if range.end > file.handle().metadata()?.len().min(file.mappable_len()) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let len = isize::try_from(range.end - range.start).map_err(|_| io::ErrorKind::OutOfMemory)?;
    let mut options = MmapOptions::new();
    options.offset(range.start).len(len as usize);
    Ok(options)
}

/// A mapped range of a file.
pub(crate) struct Mapping {
    pub(in crate::storage) map: MmapRaw,
    pub(in crate::storage) file_offset: u64,
    pub(in crate::storage) sharing: Sharing,
    pub(in crate::storage) has_wanted_huge_pages: AtomicBool,
    file: Result<Arc<OpenFile>, Origin>,
    _group: Option<Arc<GroupLock>>,
    pub(in crate::storage) bulk_reader: LazyBulkReader,
    pub(in crate::storage) private: PrivateMaps,
}

impl Mapping {
    fn new(
        map: MmapRaw,
        file: &Arc<OpenFile>,
        file_offset: u64,
        sharing: Sharing,
        _group: Option<Arc<GroupLock>>,
    ) -> Self {
        // A file with no path could not be opened again to be advised on.
        let stays_open =
            file.path().is_none() || _group.is_none() && file.mapping_needs_descriptor();
        let file = if stays_open { Ok(file.clone()) } else { Err(file.origin().clone()) };
        let (has_wanted_huge_pages, bulk_reader, private) = Default::default();
        Self {
            map,
            file_offset,
            sharing,
            has_wanted_huge_pages,
            file,
            _group,
            bulk_reader,
            private,
        }
    }

    /// A copy-on-write mapping of a range of this one, whose file `file` is.
    pub(super) fn map_private(
        &self,
        file: &Arc<OpenFile>,
        range: Range<usize>,
    ) -> io::Result<Self> {
        let range = self.file_offset + range.start as u64..self.file_offset + range.end as u64;
        // It may reach beyond the file's end, as this one does if it has room to grow.
        let mut options = options(file, &(range.start..range.start))?;
        options.len((range.end - range.start) as usize);
        // SAFETY: this mapping was made under a permit; the slice that `map_copy` offers is never used.
        let map = unsafe { options.no_reserve_swap().map_copy(file.handle())? };
        Ok(Self::new(map.into(), file, range.start, Sharing::Private, self._group.clone()))
    }

    pub(in crate::storage) fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.map.as_mut_ptr()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.map.len())
    }

    /// The mapped file, opened again if its descriptor was let go and it is still at its path.
    pub(in crate::storage) fn file(&self) -> Option<Arc<OpenFile>> {
        self.file
            .as_ref()
            .map_or_else(|origin| OpenFile::reopen(origin).map(Arc::new), |f| Some(f.clone()))
    }

    pub(in crate::storage) fn origin(&self) -> &Origin {
        self.file.as_ref().map_or_else(|origin| origin, |file| file.origin())
    }

    pub(in crate::storage) fn flush(&self, range: Range<usize>) -> Result<()> {
        if self.sharing == Sharing::Private || range.is_empty() {
            return Ok(());
        }
        self.map.flush_range(range.start, range.len()).while_trying("write the mapped pages back")
    }
}

impl OpenFile {
    /// Whether a mapping would lose this file's lock if the descriptor were closed.
    pub fn mapping_needs_descriptor(&self) -> bool {
        self.lock() == Lock::Held && !self.rules().mapping_keeps_lock
    }
}

impl Memory<'_> {
    /// Whether this is a mapping that keeps its file open.
    pub fn holds_descriptor(&self) -> bool {
        self.owner.mapping().is_some_and(|mapping| mapping.file.is_ok())
    }

    /// The file that this maps, if it is still open or still at its path.
    pub fn mapped_file(&self) -> Option<Arc<OpenFile>> {
        self.owner.mapping()?.file()
    }
}
