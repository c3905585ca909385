//! Slices that keep their owner alive, so that they need no lifetime.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::checked::CheckedCastError;
use bytemuck::{CheckedBitPattern, NoUninit};

use super::file_copy::Loan;
use super::local::mapping::Mapping;
use super::{Pages, RawMemory, ReadAt, zeroed_vec};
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

    /// The pages of `range`, counted from `address`, which is in the mapping if this is one.
    pub fn pages(&self, address: *const u8, range: Range<u64>) -> Option<Pages<'_>> {
        let mapping = self.mapping()?;
        let skip = address.addr() - mapping.bytes().addr().get();
        Some(Pages::Mapped(mapping, skip + range.start as usize..skip + range.end as usize))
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

    /// A part of the bytes. Unlike indexing, it makes no reference to the others, which may be
    /// changing. Panics if it is out of bounds.
    pub fn part(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.slice.len());
        // SAFETY: the offset is within the slice, or just past it.
        let start = unsafe { self.slice.cast::<u8>().add(range.start) };
        Self { slice: NonNull::slice_from_raw_parts(start, range.len()), ..self.clone() }
    }

    /// The page cache's side of `range`, if this is a mapping.
    pub fn pages(&self, range: Range<u64>) -> Option<Pages<'_>> {
        self.owner.pages(self.address(), range)
    }

    /// Whether any of `addresses` are in these bytes, or in the private pages that stand for them.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let start = self.address().addr();
        start.max(addresses.start) < (start + self.slice.len()).min(addresses.end)
            || self.owner.mapping().is_some_and(|mapping| mapping.private.overlaps(addresses))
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

impl ReadAt for Memory<'_> {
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

    /// Zeroed memory of at least `len` bytes, and of `room` more where those cost nothing until
    /// they are used.
    pub fn zeroed_with_room(len: usize, room: u64) -> Result<Self> {
        #[cfg(all(unix, target_pointer_width = "64", not(miri)))]
        {
            use rustix::process::{Resource, getrlimit};
            // An allocator would have to promise this much, even if little of it were ever touched.
            const LARGE: usize = 64 << 20;
            if (room > 0 || len >= LARGE) && getrlimit(Resource::As).current.is_none() {
                let mut options = memmap2::MmapOptions::new();
                options.len(len.saturating_add(room as usize)).no_reserve_swap();
                if let Ok(map) = options.map_anon() {
                    // A small tensor would otherwise cost a whole huge page.
                    #[cfg(target_os = "linux")]
                    let _only_a_hint =
                        (len < LARGE).then(|| map.advise(memmap2::Advice::NoHugePage));
                    return Ok(Self::from_owner(map));
                }
            }
        }
        let _unused_elsewhere = room;
        Self::zeroed(len)
    }

    /// A heap copy of a range of `source`.
    pub fn copied(source: &dyn ReadAt, range: Range<u64>) -> Result<Self> {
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

    /// How long a mapping can become, as its file grows.
    pub fn capacity(&self) -> u64 {
        self.owner.mapping().map_or(self.slice.len(), |mapping| mapping.bytes().len()) as u64
    }

    /// Follows a mapped file, which is now `len` long. Panics if that is beyond the capacity.
    pub fn resize(&mut self, len: u64) {
        assert!(len <= self.capacity());
        self.slice = NonNull::slice_from_raw_parts(self.slice.cast(), len as usize);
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
        // SAFETY: the bytes are valid for writes while the owner lives, and `shared` ends all loans.
        unsafe { RawMemory::with_owner(self.slice, true, self.owner.clone()) }
    }

    /// Writes a shared mapping's changed pages in `range` to its file, and waits for them. Does
    /// nothing for other memory.
    pub fn flush(&self, range: Range<u64>) -> Result<()> {
        let within = |at: u64| at.min(self.slice.len() as u64) as usize;
        let range = within(range.start)..within(range.end);
        self.owner.mapping().map_or(Ok(()), |mapping| mapping.flush(range))
    }

    /// All the pages, if this is a mapping.
    pub fn pages(&self) -> Option<Pages<'_>> {
        self.owner.mapping().map(|mapping| Pages::Mapped(mapping, 0..self.slice.len()))
    }
}

/// Bytes that are lent for writing. Those of an unmapped file are read in only when asked for.
pub(crate) enum BytesMut<'a> {
    Slice(&'a mut [u8]),
    Paged(Loan<'a>),
}

impl<'a> BytesMut<'a> {
    #[inline]
    pub fn reborrow(&mut self) -> BytesMut<'_> {
        match self {
            Self::Slice(bytes) => BytesMut::Slice(bytes),
            Self::Paged(loan) => BytesMut::Paged(loan.reborrow()),
        }
    }

    /// Gives up the first `len` bytes. Panics if there are fewer.
    pub fn split_off(&mut self, len: usize) -> Self {
        match self {
            Self::Slice(bytes) => Self::Slice(bytes.split_off_mut(..len).expect("they are there")),
            Self::Paged(loan) => Self::Paged(loan.split_off(len)),
        }
    }

    /// Once this has succeeded for a span, it always does, and so does [`into_mut`](Self::into_mut).
    #[inline]
    pub fn get(&self, span: Range<usize>) -> Result<&[u8]> {
        match self {
            Self::Slice(bytes) => Ok(&bytes[span]),
            Self::Paged(loan) => loan.get(span),
        }
    }

    #[inline]
    pub fn into_mut(self, span: Range<usize>) -> Result<&'a mut [u8]> {
        match self {
            Self::Slice(bytes) => Ok(&mut bytes[span]),
            Self::Paged(loan) => loan.into_mut(span),
        }
    }
}

impl<'a> From<&'a mut [u8]> for BytesMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::Slice(bytes)
    }
}
