//! Memory that others may write at any moment, and so is only ever copied in and out.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use super::file_copy::Blocks;
use super::memory::Owner;
use super::{Memory, ReadAt, VisitInput};
use crate::error::Result;

const WORD: usize = size_of::<usize>();

/// Bytes reached only through relaxed atomics: a race may tear a value, but is not undefined.
///
/// Atomics of different sizes must not race either, so every byte belongs to one fixed cell: its
/// aligned word, or a byte of its own at the two ragged ends.
#[derive(Clone)]
pub(crate) struct RawMemory {
    slice: NonNull<[u8]>,
    writable: bool,
    pub(super) owner: Owner,
    /// Present if the bytes are those of a [`FileCopy`](super::FileCopy), and are reached through it.
    pager: Option<Arc<Blocks>>,
    /// Dropped after the last user of the bytes, to write them back for instance.
    _guardian: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the bytes are only reached atomically, and both owners are `Send + Sync`.
unsafe impl Send for RawMemory {}
// SAFETY: as above.
unsafe impl Sync for RawMemory {}

impl RawMemory {
    /// # Safety
    ///
    /// `slice` stays valid for reads, and for writes if `writable`, until `owner` is dropped. No
    /// Rust reference to those bytes is in use while they are written, nor a mutable one at all.
    pub unsafe fn new(slice: NonNull<[u8]>, writable: bool, owner: impl Any + Send + Sync) -> Self {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::with_owner(slice, writable, Owner::Other(Arc::new(owner))) }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub(super) unsafe fn with_owner(slice: NonNull<[u8]>, writable: bool, owner: Owner) -> Self {
        Self { slice, writable, owner, pager: None, _guardian: None }
    }

    /// The first `len` bytes, which `pager` reads in and watches.
    pub(super) fn paged_by(&self, pager: Arc<Blocks>, len: usize) -> Self {
        Self { slice: self.part(0..len), pager: Some(pager), ..self.clone() }
    }

    pub fn read_only(memory: Memory<'static>) -> Self {
        // SAFETY: a `Memory<'static>` is readable while its owner lives, and nothing is written.
        unsafe { Self::with_owner(memory.slice, false, memory.owner) }
    }

    pub fn guarded_by(self, guardian: Arc<dyn Any + Send + Sync>) -> Self {
        Self { _guardian: Some(guardian), ..self }
    }

    pub fn into_read_only(self) -> Self {
        Self { writable: false, ..self }
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the bytes are read from a file as they are needed.
    pub fn is_paged(&self) -> bool {
        self.pager.is_some()
    }

    /// Where the bytes start. To reach them there, [`expose`](Self::expose) them.
    pub fn address(&self) -> *mut u8 {
        self.slice.as_ptr().cast()
    }

    /// The address, once `range` can be read through it, and written if any holder may.
    pub fn expose(&self, range: Range<usize>) -> Result<*mut u8> {
        if let Some(pager) = &self.pager {
            pager.expose(range)?;
        }
        Ok(self.address())
    }

    /// # Safety
    ///
    /// Nothing writes these bytes while the result, or anything made from it, is in use.
    pub unsafe fn assume_still(&self, range: Range<usize>) -> Result<Memory<'_>> {
        if let Some(pager) = &self.pager {
            pager.refresh(range.clone())?;
        }
        Ok(Memory { slice: self.part(range), owner: self.owner.clone(), borrow: PhantomData })
    }

    /// # Safety
    ///
    /// The memory is writable, and nothing else reads or writes these bytes during the borrow.
    #[expect(clippy::mut_from_ref, reason = "exclusiveness is the caller's promise")]
    pub unsafe fn assume_exclusive(&self, range: Range<usize>) -> Result<&mut [u8]> {
        self.expose(range.clone())?;
        // SAFETY: the range is inside valid memory, and the caller answers for the rest.
        Ok(unsafe { self.part(range).as_mut() })
    }

    /// Panics if the memory is read-only or the range lies outside it.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(self.writable && offset + bytes.len() <= self.slice.len());
        match &self.pager {
            Some(pager) => pager.write(offset, bytes)?,
            None => self.store(offset, bytes),
        }
        Ok(())
    }

    /// Copies out of the memory itself, whether or not it is paged.
    pub(super) fn load(&self, offset: usize, out: &mut [u8]) {
        self.visit(offset..offset + out.len(), |at, cells| match cells {
            Cells::Byte(cell) => out[at] = cell.load(Relaxed),
            Cells::Words(words) => {
                for (word, out) in words.iter().zip(out[at..].as_chunks_mut().0) {
                    *out = word.load(Relaxed).to_ne_bytes();
                }
            }
            Cells::PartOfWord(word, part) => {
                out[at..][..part.len()].copy_from_slice(&word.load(Relaxed).to_ne_bytes()[part]);
            }
        });
    }

    /// Like [`load`](Self::load), for writing.
    pub(super) fn store(&self, offset: usize, bytes: &[u8]) {
        assert!(self.writable, "the memory is read-only");
        self.visit(offset..offset + bytes.len(), |at, cells| match cells {
            Cells::Byte(cell) => cell.store(bytes[at], Relaxed),
            Cells::Words(words) => {
                for (word, new) in words.iter().zip(bytes[at..].as_chunks().0) {
                    word.store(usize::from_ne_bytes(*new), Relaxed);
                }
            }
            // The rest of the word may belong to a neighbour whom someone else is writing.
            Cells::PartOfWord(word, part) => {
                let _always_ok = word.fetch_update(Relaxed, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[part.clone()].copy_from_slice(&bytes[at..][..part.len()]);
                    Some(usize::from_ne_bytes(new))
                });
            }
        });
    }

    pub(super) fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.slice.len());
        // SAFETY: the start was just checked to be within the allocation.
        let start = unsafe { self.slice.cast::<u8>().add(range.start) };
        NonNull::slice_from_raw_parts(start, range.len())
    }

    /// Calls `visit` with the cells that cover `range`, each with its distance from the start.
    #[inline]
    fn visit(&self, range: Range<usize>, mut visit: impl FnMut(usize, Cells<'_>)) {
        assert!(range.end <= self.slice.len());
        // SAFETY: the bytes are valid while `self` is, atomics have the layout of integers, and
        // relaxed loads no wider than a pointer are allowed on read-only memory.
        let (bytes, (head, words, _)) = unsafe {
            let bytes = &*(self.slice.as_ptr() as *const [AtomicU8]);
            (bytes, bytes.align_to::<AtomicUsize>())
        };
        let body = head.len()..head.len() + words.len() * WORD;
        let mut at = range.start;
        while at < range.end {
            let (cells, len) = if body.contains(&at) {
                let (word, skip) = ((at - body.start) / WORD, (at - body.start) % WORD);
                let left = range.end.min(body.end) - at;
                if skip == 0 && left >= WORD {
                    (Cells::Words(&words[word..][..left / WORD]), left / WORD * WORD)
                } else {
                    let len = left.min(WORD - skip);
                    (Cells::PartOfWord(&words[word], skip..skip + len), len)
                }
            } else {
                (Cells::Byte(&bytes[at]), 1)
            };
            visit(at - range.start, cells);
            at += len;
        }
    }
}

enum Cells<'a> {
    Byte(&'a AtomicU8),
    Words(&'a [AtomicUsize]),
    PartOfWord(&'a AtomicUsize, Range<usize>),
}

impl ReadAt for RawMemory {
    fn len(&self) -> u64 {
        self.slice.len() as u64
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.pager {
            Some(pager) => pager.read(offset as usize, out)?,
            None => self.load(offset as usize, out),
        }
        Ok(())
    }

    fn for_each_input(&self, range: Range<u64>, visit: VisitInput<'_>) -> Result<()> {
        self.pager.as_ref().map_or(Ok(()), |pager| pager.visit_source(range, visit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::MemoryMut;

    #[test]
    fn every_range_at_every_alignment_copies_exactly() {
        struct Skewed([u64; 5], usize);
        impl AsMut<[u8]> for Skewed {
            fn as_mut(&mut self) -> &mut [u8] {
                &mut bytemuck::cast_slice_mut(&mut self.0)[self.1..][..30]
            }
        }
        for (skew, start) in (0..8).flat_map(|skew| (0..30).map(move |start| (skew, start))) {
            for end in start..=30 {
                let raw = MemoryMut::from_owner(Skewed([0; 5], skew)).share();
                let written: Vec<u8> = (1..=(end - start) as u8).collect();
                raw.write_at(start, &written).unwrap();
                let expected = [&vec![0; start][..], &written, &vec![0; 30 - end]].concat();
                assert_eq!(raw.read_vec(0, 30).unwrap(), expected);
                assert_eq!(raw.read_vec(start as u64, written.len() as u64).unwrap(), written);
            }
        }
    }
}
