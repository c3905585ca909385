//! Slices that keep their owner alive, so that they need no lifetime.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::checked::CheckedCastError;
use bytemuck::{CheckedBitPattern, NoUninit};

use super::local::mapping::Mapping;
use super::{Blob, Pages, RawMemory, zeroed_vec};
use crate::error::Result;

/// What keeps some memory valid.
#[derive(Clone)]
pub(super) enum Owner {
    Borrower,
    Mapping(Arc<Mapping>),
    Other(#[expect(dead_code, reason = "held to be dropped")] Arc<dyn Any + Send + Sync>),
}

impl Owner {
    pub fn mapping(&self) -> Option<&Arc<Mapping>> {
        match self {
            Self::Mapping(mapping) => Some(mapping),
            _ => None,
        }
    }
}

/// A shared slice: mapped, on the heap, or borrowed for `'a`. Cloning copies no elements.
pub(crate) struct Memory<'a, T = u8> {
    /// Valid, aligned and unchanging for as long as both `owner` and `'a` last.
    pub(super) slice: NonNull<[T]>,
    pub(super) owner: Owner,
    pub(super) borrow: PhantomData<&'a [T]>,
}

// SAFETY: this is a `&[T]` beside an owner that is itself `Send + Sync`.
unsafe impl<T: Sync> Send for Memory<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Memory<'_, T> {}

impl Memory<'static> {
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        // The `Arc` pins the owner and lends it to nobody else, so this borrow holds while it lives.
        let slice = NonNull::from((*owner).as_ref());
        Self { slice, owner: Owner::Other(owner), borrow: PhantomData }
    }

    pub fn from_vec<T: NoUninit + Send + Sync>(elements: Vec<T>) -> Self {
        struct AsBytes<T>(Vec<T>);
        impl<T: NoUninit> AsRef<[u8]> for AsBytes<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        Self::from_owner(AsBytes(elements))
    }
}

impl<'a> Memory<'a> {
    pub fn borrowed(bytes: &'a [u8]) -> Self {
        Self { slice: bytes.into(), owner: Owner::Borrower, borrow: PhantomData }
    }

    /// A part of the bytes, as elements, if they are aligned and valid as such.
    pub fn cast<T: CheckedBitPattern>(
        &self,
        range: Range<usize>,
    ) -> Result<Memory<'a, T>, CheckedCastError> {
        let elements = match &self[range] {
            [] => &[],
            bytes => bytemuck::checked::try_cast_slice(bytes)?,
        };
        Ok(Memory { slice: elements.into(), owner: self.owner.clone(), borrow: PhantomData })
    }

    /// Where the bytes start, found without reading them or claiming that they hold still.
    pub fn address(&self) -> *const u8 {
        self.slice.as_ptr().cast()
    }
}

impl<T> Deref for Memory<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the field's invariant, and `self` holds the owner for the whole borrow.
        unsafe { self.slice.as_ref() }
    }
}

impl<T> Clone for Memory<'_, T> {
    fn clone(&self) -> Self {
        Self { slice: self.slice, owner: self.owner.clone(), borrow: PhantomData }
    }
}

impl Blob for Memory<'_> {
    fn len(&self) -> u64 {
        self.slice.len() as u64
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        (&self[..]).read_within(offset, out)
    }
}

/// Writable bytes with one holder, until [`share`](Self::share) gives that up for good.
pub(crate) struct MemoryMut {
    /// Valid for reads and writes while `owner` lasts, and reached only through `self` unless
    /// `shared`.
    slice: NonNull<[u8]>,
    owner: Owner,
    shared: bool,
}

// SAFETY: this is a `Box<[u8]>` in all but name until it is shared, and a `RawMemory` after.
unsafe impl Send for MemoryMut {}
// SAFETY: as above.
unsafe impl Sync for MemoryMut {}

impl MemoryMut {
    /// Zeroed heap memory, aligned for any element.
    pub fn zeroed(len: usize) -> Result<Self> {
        struct Words(Vec<u64>, usize);
        impl AsMut<[u8]> for Words {
            fn as_mut(&mut self) -> &mut [u8] {
                &mut bytemuck::cast_slice_mut(&mut self.0)[..self.1]
            }
        }
        Ok(Self::from_owner(Words(zeroed_vec(len.div_ceil(8))?, len)))
    }

    /// A heap copy of a range of `source`.
    pub fn copied(source: &dyn Blob, range: Range<u64>) -> Result<Self> {
        let mut copy = Self::zeroed(super::addressable(range.end - range.start)?)?;
        source.read_at(range.start, copy.bytes_mut())?;
        Ok(copy)
    }

    pub fn from_owner(owner: impl AsMut<[u8]> + Send + Sync + 'static) -> Self {
        let mut owner = Arc::new(owner);
        let unique = Arc::get_mut(&mut owner).expect("the Arc is new");
        // The `Arc` pins the owner and nothing looks inside it again until it is dropped.
        Self { slice: unique.as_mut().into(), owner: Owner::Other(owner), shared: false }
    }

    /// # Safety
    ///
    /// `mapping` is writable, and nothing else reads or changes its bytes while they are borrowed.
    pub(super) unsafe fn from_mapping(mapping: Mapping) -> Self {
        Self { slice: mapping.bytes(), owner: Owner::Mapping(Arc::new(mapping)), shared: false }
    }

    /// Lends the bytes. Panics once they are shared.
    pub fn lend(&self) -> Memory<'_> {
        assert!(!self.shared, "shared memory cannot be borrowed");
        Memory { slice: self.slice, owner: self.owner.clone(), borrow: PhantomData }
    }

    /// Lends the bytes for writing. Panics once they are shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(!self.shared, "shared memory cannot be borrowed");
        // SAFETY: the field's invariant; `&mut self` excludes every loan.
        unsafe { self.slice.as_mut() }
    }

    /// Gives up writing. Panics once the bytes are shared.
    pub fn freeze(self) -> Memory<'static> {
        assert!(!self.shared, "shared memory cannot be frozen");
        Memory { slice: self.slice, owner: self.owner, borrow: PhantomData }
    }

    /// Lets any number of holders read and write the bytes, by copying. No loan can follow.
    pub fn share(&mut self) -> RawMemory {
        self.shared = true;
        self.as_raw()
    }

    /// Passes the bytes to `visit` in order, as they are or, once shared, through a copy.
    pub fn for_each_chunk(&self, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        const CHUNK: usize = 1 << 20;
        if !self.shared {
            return visit(0, &self.lend());
        }
        let (raw, len) = (self.as_raw(), self.slice.len());
        let mut copy = zeroed_vec(len.min(CHUNK))?;
        (0..len).step_by(CHUNK).try_for_each(|start| {
            let chunk = &mut copy[..CHUNK.min(len - start)];
            raw.read_within(start as u64, chunk)?;
            visit(start as u64, chunk)
        })
    }

    /// Writes a shared mapping's changed pages to its file. Does nothing for other memory.
    pub fn flush(&self) -> Result<()> {
        self.owner.mapping().map_or(Ok(()), |mapping| mapping.flush())
    }

    /// All the pages, if this is a mapping.
    pub fn pages(&self) -> Option<Pages<'_>> {
        self.owner.mapping().map(|mapping| Pages::Mapped(mapping, 0..self.slice.len()))
    }

    fn as_raw(&self) -> RawMemory {
        debug_assert!(self.shared);
        // SAFETY: the bytes are valid for writes while the owner lives, and `shared` ends all loans.
        unsafe { RawMemory::with_owner(self.slice, true, self.owner.clone()) }
    }
}
