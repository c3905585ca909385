//! The kinds of place that a tensor's bytes can be in.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::memory::Owner;
use super::page_cache::Pages;
use super::{Blob, Memory, OpenFile, RawMemory};
use crate::error::Result;

/// The bytes under a tensor. Cloning copies none of them.
#[derive(Clone)]
pub(crate) enum Buffer<'a> {
    /// Bytes that can be borrowed.
    Memory(Memory<'a>),
    /// Bytes that others may be writing.
    Raw(RawMemory),
    /// A file that is not mapped.
    File(Arc<OpenFile>),
    /// Bytes pieced together on demand.
    Assembled(Arc<dyn Blob>),
    /// Bytes that are decoded whole when first needed.
    Deferred(Arc<Deferred>),
}

/// The way to a buffer's bytes.
pub(crate) enum Route<'b, 'a> {
    Borrow(&'b Memory<'a>),
    Read(&'b dyn Blob),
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
            Self::Assembled(source) => Route::Read(&**source),
        })
    }

    pub fn reader(&self) -> Result<&dyn Blob> {
        Ok(match self.route()? {
            Route::Borrow(memory) => memory,
            Route::Read(source) => source,
        })
    }

    /// Where the bytes start, if they are in memory already.
    pub fn address(&self) -> Option<*const u8> {
        match self {
            Self::Memory(memory) => Some(memory.address()),
            Self::Raw(raw) => Some(raw.address()),
            _ => None,
        }
    }

    /// Equal for two live buffers and offsets only if they are the same byte.
    pub fn identify(&self, offset: u64) -> (usize, u64) {
        match self {
            Self::Memory(memory) => (0, memory.address().addr() as u64 + offset),
            Self::Raw(raw) => (0, raw.address().addr() as u64 + offset),
            Self::File(file) => (Arc::as_ptr(file).addr(), offset),
            Self::Assembled(source) => (Arc::as_ptr(source).addr(), offset),
            Self::Deferred(deferred) => (Arc::as_ptr(deferred).addr(), offset),
        }
    }

    /// [`pages`](Self::pages) for the whole buffer.
    pub fn all_pages(&self) -> Option<Pages<'_>> {
        self.pages(0..0)?;
        self.pages(0..self.reader().ok()?.len())
    }

    /// The page cache's side of `range`, if a file lies directly behind it.
    pub fn pages(&self, range: Range<u64>) -> Option<Pages<'_>> {
        let (address, owner): (_, &Owner) = match self {
            Self::Memory(memory) => (memory.address(), &memory.owner),
            Self::Raw(raw) => (raw.address().cast_const(), &raw.owner),
            Self::File(file) => return Some(Pages::Unmapped(file, range)),
            Self::Assembled(_) | Self::Deferred(_) => return None,
        };
        let mapping = owner.mapping()?;
        let skip = address.addr() - mapping.bytes().addr().get();
        Some(Pages::Mapped(mapping, skip + range.start as usize..skip + range.end as usize))
    }
}

/// Bytes that are made on first use and then kept.
pub(crate) struct Deferred {
    make: Box<dyn Fn() -> Result<Memory<'static>> + Send + Sync>,
    made: OnceLock<Memory<'static>>,
}

impl Deferred {
    pub fn new(make: impl Fn() -> Result<Memory<'static>> + Send + Sync + 'static) -> Self {
        Self { make: Box::new(make), made: OnceLock::new() }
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
