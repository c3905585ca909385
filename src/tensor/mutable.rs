//! Tensors that can be written.

use std::fmt;
use std::sync::Arc;

use super::{Layout, Provenance, TensorRef};
use crate::dtype::{ByteOrder, DTypeKind, Element};
use crate::error::{Error, Result, bail};
use crate::kernel;
use crate::storage::{Buffer, BytesMut, Deferred, Memory, zeroed_vec};

const READ_IN: &str = "the elements have been read in";

/// A tensor with sole access to its elements, no two of which share a byte.
///
/// Changing its layout consumes it; [`reborrow`](Self::reborrow) first to keep the whole.
///
/// ```
/// use tensorfile::TensorMut;
///
/// let mut elements = [0u16; 6];
/// let mut matrix = TensorMut::from_slice(&mut elements, &[2, 3])?;
/// matrix.reborrow().select(1, 2)?.view_mut::<u16>()?.fill(7);
/// matrix.view_mut::<u16>()?[[1, 0]] = 1;
/// assert_eq!(elements, [0, 0, 7, 1, 0, 7]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
///
/// Two views of the same tensor cannot live at once; [`split_at`](Self::split_at) it instead.
///
/// ```compile_fail,E0499
/// # let mut elements = [0u16; 6];
/// # let mut matrix = tensorfile::TensorMut::from_slice(&mut elements, &[2, 3])?;
/// let first = matrix.reborrow().view_mut::<u16>()?;
/// let second = matrix.reborrow().view_mut::<u16>()?;
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct TensorMut<'a> {
    bytes: BytesMut<'a>,
    /// Lies wholly within `bytes`.
    pub(super) layout: Layout,
    pub(super) provenance: Provenance,
}

impl<'a> TensorMut<'a> {
    /// The caller has checked that `layout` lies within `bytes`.
    pub(crate) fn new(
        bytes: impl Into<BytesMut<'a>>,
        layout: Layout,
        provenance: Provenance,
    ) -> Result<Self> {
        provenance.blame(refuse_overlap(&layout))?;
        Ok(Self { bytes: bytes.into(), layout, provenance })
    }

    /// The same elements, for reading. Those of an unmapped store are read in now.
    pub fn as_tensor(&self) -> TensorRef<'_> {
        let (buffer, layout) = match &self.bytes {
            BytesMut::Slice(all) => (Buffer::Memory(Memory::borrowed(all)), self.layout.clone()),
            paged => {
                let span = self.layout.byte_span();
                let layout = self.layout.clone().skipping(span.start as u64);
                let memory = paged.get(span).map(Memory::borrowed);
                (memory.map_or_else(unreadable, Buffer::Memory), layout)
            }
        };
        TensorRef::new(buffer, layout, self.provenance.clone())
    }

    /// The same elements, for a shorter while.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut {
            bytes: self.bytes.reborrow(),
            layout: self.layout.clone(),
            provenance: self.provenance.clone(),
        }
    }

    /// The address of the first element. The elements of an unmapped store are read in now. If that
    /// fails, it logs a warning and gives null. [`view_mut`](Self::view_mut) returns the error.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        let (span, offset) = (self.layout.byte_span(), self.layout.offset() as usize);
        let (bytes, offset) = match self.bytes.reborrow() {
            BytesMut::Slice(all) => (all, offset),
            paged => match self.provenance.blame(paged.into_mut(span.clone())) {
                Ok(bytes) => (bytes, offset - span.start),
                Err(error) => return no_address(error),
            },
        };
        bytes.as_mut_ptr().wrapping_add(offset)
    }

    /// Splits the tensor before `index` of `axis`, so that both sides can be written at once.
    ///
    /// Fails with [`Overlap`](crate::ErrorKind::Overlap) if the sides interleave in memory, as the
    /// columns of a row-major matrix do.
    pub fn split_at(mut self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let before = self.reborrow().slice(axis, ..index)?.layout;
        let after = self.reborrow().slice(axis, index..)?.layout;
        let provenance = self.provenance;
        let parted =
            Self::disjoint(self.bytes, vec![(before, provenance.clone()), (after, provenance)])?;
        let [before, after] = parted.try_into().expect("two were asked for");
        Ok((before, after))
    }

    /// Overwrites the elements with those of `source`, converting them as
    /// [`read_into`](TensorRef::read_into) does. If a value fails to, some may have been written.
    pub fn copy_from(&mut self, source: &TensorRef<'_>) -> Result<()> {
        self.provenance.blame(expect_shape(self.shape(), source.shape()))?;
        let (dtype, byte_order, grid) = (self.dtype(), self.byte_order(), self.layout.grid());
        self.provenance.blame(self.bytes.get(self.layout.byte_span()))?;
        if grid.is_contiguous() {
            return source.read_ordered(dtype, byte_order, self.reborrow().into_span());
        }
        let mut staged = zeroed_vec(self.byte_len())?;
        source.read_ordered(dtype, byte_order, &mut staged)?;
        self.scatter(&staged);
        Ok(())
    }

    /// Cuts `bytes` between layouts that lie within it. Fails unless their spans are apart.
    pub(crate) fn disjoint(
        bytes: BytesMut<'a>,
        parts: Vec<(Layout, Provenance)>,
    ) -> Result<Vec<Self>> {
        let mut parts: Vec<_> = parts.into_iter().enumerate().collect();
        parts.sort_by_cached_key(|(_, (layout, _))| layout.span().start);
        let (mut rest, mut taken) = (bytes, 0);
        let mut tensors = Vec::with_capacity(parts.len());
        for (position, (layout, provenance)) in parts {
            let span = layout.span();
            let mut own = BytesMut::Slice(&mut []);
            if !span.is_empty() {
                let Some(gap) = span.start.checked_sub(taken) else {
                    return provenance.blame(Err(shares_bytes()));
                };
                rest.split_off(gap as usize);
                own = rest.split_off((span.end - span.start) as usize);
                taken = span.end;
            }
            tensors.push((position, Self::new(own, layout.skipping(span.start), provenance)?));
        }
        tensors.sort_by_key(|&(position, _)| position);
        Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }

    /// The caller has seen the elements read in.
    pub(super) fn into_span(self) -> &'a mut [u8] {
        self.bytes.into_mut(self.layout.byte_span()).expect(READ_IN)
    }

    /// Stores a view's copy, which it may byte-swap in place. Nothing here allocates or can fail.
    pub(super) fn write_back<T: Element>(&mut self, elements: &mut [T]) {
        if let (Some(bytes), true) =
            (T::plain_bytes_mut(elements), self.byte_order() != ByteOrder::NATIVE)
        {
            let parts = if T::DTYPE.kind() == DTypeKind::Complex { 2 } else { 1 };
            bytes.chunks_exact_mut(size_of::<T>() / parts).for_each(<[u8]>::reverse);
        }
        self.scatter(bytemuck::cast_slice(elements));
    }

    fn scatter(&mut self, elements: &[u8]) {
        let (grid, span) = (self.layout.grid(), self.layout.byte_span());
        if !span.is_empty() {
            let grid = grid.at(grid.offset - span.start as u64);
            kernel::scatter(elements, &grid, self.bytes.reborrow().into_mut(span).expect(READ_IN));
        }
    }

    pub(super) fn relayout(self, change: impl FnOnce(&Layout) -> Result<Layout>) -> Result<Self> {
        Ok(Self { layout: self.provenance.blame(change(&self.layout))?, ..self })
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }
}

impl fmt::Debug for TensorMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.describe("TensorMut", f)
    }
}

/// A buffer that fails each read with `error`.
#[cold]
fn unreadable<'a>(error: Error) -> Buffer<'a> {
    Buffer::Deferred(Arc::new(Deferred::new(move || {
        Err(Error::new(error.kind(), error.message()))
    })))
}

/// The pointer to elements that could not be read in.
#[cold]
pub(super) fn no_address(error: Error) -> *mut u8 {
    log::warn!(target: "tensorfile", "{error}");
    std::ptr::null_mut()
}

#[cold]
fn shares_bytes() -> Error {
    crate::error::error!(
        Overlap,
        "it shares or interleaves bytes with another that was asked for, so they cannot be \
         written at once"
    )
}

pub(super) fn refuse_overlap(layout: &Layout) -> Result<()> {
    if layout.may_overlap_itself() {
        let (shape, strides) = (layout.shape(), layout.strides());
        bail!(
            Overlap,
            "{shape:?} with strides {strides:?} repeats its bytes, so it cannot be written"
        );
    }
    Ok(())
}

pub(super) fn expect_shape(wanted: &[usize], found: &[usize]) -> Result<()> {
    if wanted != found {
        bail!(ShapeMismatch, "wanted values of shape {wanted:?}, but found {found:?}");
    }
    Ok(())
}
