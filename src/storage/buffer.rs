//! The kinds of place that a tensor's bytes can be in.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use smallvec::SmallVec;

use super::page_cache::Pages;
use super::remote::{self, RemoteFile};
use super::{Extent, Memory, OpenFile, RawMemory, ReadAt, Run, Tiled};
use crate::error::Result;
use crate::kernel::Grid;

/// The bytes under a tensor. Cloning copies none of them.
#[derive(Clone)]
pub(crate) enum Buffer<'a> {
    /// Bytes that can be borrowed.
    Memory(Memory<'a>),
    /// Bytes that others may be writing.
    Raw(RawMemory),
    /// A file that is not mapped.
    File(Arc<OpenFile>),
    /// A file on another machine, whose bytes are fetched as they are needed.
    Remote(Arc<RemoteFile>),
    /// Bytes that lie in other buffers, a tile in each.
    Tiled(Arc<Tiled>),
    /// Bytes that are computed as they are read.
    Assembled(Arc<dyn ReadAt>),
    /// Bytes that are decoded whole when first needed.
    Deferred(Arc<Deferred>),
}

/// The way to a buffer's bytes.
pub(crate) enum Route<'b, 'a> {
    Borrow(&'b Memory<'a>),
    Read(&'b dyn ReadAt),
}

impl<'b> Route<'b, '_> {
    pub fn blob(&self) -> &'b dyn ReadAt {
        match *self {
            Self::Borrow(memory) => memory,
            Self::Read(blob) => blob,
        }
    }
}

impl<'a> Buffer<'a> {
    /// Decodes deferred bytes, and otherwise does nothing.
    #[inline]
    pub fn route(&self) -> Result<Route<'_, 'a>> {
        Ok(match self {
            Self::Memory(memory) => Route::Borrow(memory),
            Self::Deferred(deferred) => Route::Borrow(deferred.force()?),
            Self::Raw(raw) => Route::Read(raw),
            Self::File(file) => Route::Read(&**file),
            Self::Remote(file) => Route::Read(&**file),
            Self::Tiled(tiled) => Route::Read(&**tiled),
            Self::Assembled(source) => Route::Read(&**source),
        })
    }

    pub fn reader(&self) -> Result<&dyn ReadAt> {
        Ok(self.route()?.blob())
    }

    /// The bytes of `range` where they lie, if that is in memory: in one slice, or in a few tiles
    /// that meet at multiples of `block_bytes`.
    pub fn lend(
        &self,
        range: Range<u64>,
        block_bytes: usize,
    ) -> Result<Option<SmallVec<[&[u8]; 1]>>> {
        // A caller pays for each slice, as for a write, so many short ones are better copied.
        const MOST_TILES: usize = 16;
        let Self::Tiled(tiled) = self else {
            let Route::Borrow(memory) = self.route()? else { return Ok(None) };
            return Ok(Some([&memory[range.start as usize..range.end as usize]].into()));
        };
        if tiled.tiling.runs(range.clone()).nth(MOST_TILES).is_some() {
            return Ok(None);
        }
        // A tile that will not open is left for a read to report.
        let lend = |Run { tile, bytes }| {
            tiled.tiles.guess(tile, &[]).is_none().then_some(())?;
            let Extent { buffer, start, .. } = tiled.tiles.extent(tile).ok()?;
            let Cow::Borrowed(Buffer::Memory(memory)) = buffer else { return None };
            let slice = memory.get((start + bytes.start) as usize..(start + bytes.end) as usize);
            slice.filter(|_| (bytes.end - bytes.start).is_multiple_of(block_bytes as u64))
        };
        Ok(tiled.tiling.runs(range).map(lend).collect())
    }

    /// Where the bytes start, if they are in memory already.
    pub fn address(&self) -> Option<*const u8> {
        match self {
            Self::Memory(memory) => Some(memory.address()),
            Self::Raw(raw) if !raw.is_paged() => Some(raw.address()),
            _ => None,
        }
    }

    /// Equal for two live buffers and offsets only if they are the same byte.
    pub fn identify(&self, offset: u64) -> (usize, u64) {
        match self {
            Self::Memory(memory) => (0, memory.address().addr() as u64 + offset),
            Self::Raw(raw) => (0, raw.address().addr() as u64 + offset),
            Self::File(file) => (Arc::as_ptr(file).addr(), offset),
            Self::Remote(file) => (Arc::as_ptr(file).addr(), offset),
            Self::Tiled(tiled) => (Arc::as_ptr(tiled).addr(), offset),
            Self::Assembled(source) => (Arc::as_ptr(source).addr(), offset),
            Self::Deferred(deferred) => (Arc::as_ptr(deferred).addr(), offset),
        }
    }

    /// Counts the holders of the mapping or the open file, without being one.
    pub fn downgrade(&self) -> Option<Weak<dyn Send + Sync>> {
        match self {
            Self::Memory(memory) => Some(Arc::downgrade(memory.owner.mapping()?) as _),
            Self::File(file) => Some(Arc::downgrade(file) as _),
            Self::Remote(file) => Some(Arc::downgrade(file) as _),
            _ => None,
        }
    }

    /// Visits the pages of every file that `range` is stored in or computed from.
    pub fn for_each_pages(
        &self,
        range: Range<u64>,
        visit: &mut dyn FnMut(Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        let blob: &dyn ReadAt = match self {
            Self::Tiled(tiled) => &**tiled,
            Self::Assembled(blob) => &**blob,
            Self::Raw(raw) if raw.is_paged() => raw,
            _ => return self.pages(range).map_or(Ok(()), visit),
        };
        blob.for_each_input(range, &mut |input, range| input.for_each_pages(range, visit))
    }

    /// See [`Tiled::skips_gaps_of`].
    pub fn skips_gaps_of(&self, grid: &Grid) -> bool {
        matches!(self, Self::Tiled(tiled) if tiled.skips_gaps_of(grid))
    }

    /// Like [`for_each_pages`](Self::for_each_pages) for the span of `grid`, less the tiles that
    /// lie only in its gaps.
    pub fn for_each_pages_of(
        &self,
        grid: &Grid,
        visit: &mut dyn FnMut(Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Tiled(tiled) if tiled.skips_gaps_of(grid) => tiled
                .for_each_input_of(grid, &mut |input, range| input.for_each_pages(range, visit)),
            _ => self.for_each_pages(grid.span(), visit),
        }
    }

    /// The page cache's side of `range`, if a file lies directly behind it.
    pub fn pages(&self, range: Range<u64>) -> Option<Pages<'_>> {
        match self {
            Self::Memory(memory) => memory.pages(range),
            Self::Raw(raw) => raw.owner.pages(raw.address(), range),
            Self::File(file) => Some(Pages::Unmapped(file, range)),
            Self::Remote(file) => file.pages(range),
            Self::Tiled(_) | Self::Assembled(_) | Self::Deferred(_) => None,
        }
    }

    /// Whether the bytes can be lent in place, at once or when they have been fetched.
    pub fn is_mapped(&self) -> bool {
        matches!(self, Self::Memory(_)) || matches!(self, Self::Remote(file) if file.is_mapped())
    }

    /// `false` if no read can lead to a request. It costs next to nothing.
    #[inline]
    pub fn may_be_remote(&self) -> bool {
        !matches!(self, Self::Memory(_) | Self::File(_)) && remote::any_open()
    }
}

/// Bytes that are made on first use and then kept.
pub(crate) struct Deferred {
    make: Box<dyn Fn() -> Result<Memory<'static>> + Send + Sync>,
    made: OnceLock<Memory<'static>>,
    input: Option<(Buffer<'static>, Range<u64>)>,
}

impl Deferred {
    pub fn new(make: impl Fn() -> Result<Memory<'static>> + Send + Sync + 'static) -> Self {
        Self { make: Box::new(make), made: OnceLock::new(), input: None }
    }

    /// Says which stored bytes these are made from, so that a job can ask for them early.
    pub fn with_input(self, buffer: Buffer<'static>, range: Range<u64>) -> Self {
        Self { input: Some((buffer, range)), ..self }
    }

    /// The stored bytes that are still to be read.
    pub(super) fn input(&self) -> Option<&(Buffer<'static>, Range<u64>)> {
        self.input.as_ref().filter(|_| self.made.get().is_none())
    }

    fn force(&self) -> Result<&Memory<'static>> {
        if let Some(made) = self.made.get() {
            return Ok(made);
        }
        // Racing threads may each do the work. Making one wait could deadlock the thread pool.
        let made = (self.make)()?;
        let _no_fork = super::fork::Section::enter();
        Ok(self.made.get_or_init(|| made))
    }
}
