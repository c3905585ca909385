//! Tensors that are not one extent: those stored as tiles, and those computed from others.
//!
//! Their buffer stands for their row-major bytes, so a layout over it slices like any other.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::{CopyReason, Layout, Provenance, Tensor, TensorRef};
use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::storage::{Buffer, Extent, ReadAt, Run, Tiled, Tiles, Tiling, VisitInput, zeroed_vec};

/// Makes a tensor's elements on demand, in row-major order, from any thread.
pub(crate) trait Compute: Send + Sync + 'static {
    /// Writes `elements` to `out` in native order. They are whole groups, but for the tensor's last.
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()>;

    /// What those elements are made from, so that prefetching and evicting reach it.
    fn inputs(&self, _elements: Range<usize>) -> Result<Vec<Tensor>> {
        Ok(Vec::new())
    }
}

impl Tensor {
    /// A tensor whose tiles are opened when they are read. `tiling` is of this dtype and shape.
    pub(crate) fn tiled(
        dtype: DType,
        shape: &[usize],
        tiling: Tiling,
        tiles: impl Tiles + 'static,
    ) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?.with_byte_order(ByteOrder::Little);
        assert_eq!(tiling.len(), layout.byte_len() as u64);
        let tiled = Tiled { tiling, tiles: Box::new(tiles), block_bytes: dtype.block_bytes() };
        Ok(Self::unmapped(Buffer::Tiled(Arc::new(tiled)), layout))
    }

    /// A tensor that computes just the groups of `group` elements that are read.
    pub(crate) fn computed(
        dtype: DType,
        shape: &[usize],
        group: usize,
        compute: impl Compute,
    ) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        let (len, group_bytes) = (layout.len(), dtype.byte_len(group)?.max(1));
        let computed = ComputedBytes { compute, dtype, len, group, group_bytes };
        Ok(Self::unmapped(Buffer::Assembled(Arc::new(computed)), layout))
    }

    /// This tensor as a tile. One that is strided or big-endian is rearranged as it is read.
    pub(crate) fn extent(&self) -> Result<Extent<'_>> {
        let is_little = self.byte_order() == ByteOrder::Little || !self.dtype().has_byte_order();
        if is_little && self.is_contiguous() {
            return Ok(Extent::new(Cow::Borrowed(&self.buffer), self.layout.offset()));
        }
        let group = self.dtype().block_elements();
        let plain = Self::computed(self.dtype(), self.shape(), group, LittleEndian(self.clone()))?;
        Ok(Extent::new(Cow::Owned(plain.buffer), 0))
    }

    fn unmapped(buffer: Buffer<'static>, layout: Layout) -> Self {
        let provenance =
            Provenance { detached: Some(CopyReason::Unmapped), ..Provenance::default() };
        Self { buffer, layout, provenance }
    }
}

impl TensorRef<'_> {
    /// If the elements all lie in one tile, the same tensor over that tile, where it can be viewed
    /// in place. A tile that will not open is left for a read to report.
    #[inline(never)]
    pub(super) fn within_one_tile(&self, tiled: &Tiled) -> Option<Self> {
        let (layout, span) = (&self.layout, self.layout.span());
        let (tile, layout) = match (tiled.tiling.single_run(span.clone()), &tiled.tiling) {
            (Some(Run { tile, bytes }), _) => {
                (tile, layout.clone().at(layout.offset() - span.start + bytes.start))
            }
            (None, Tiling::Boxes(boxes)) if !span.is_empty() => {
                let (size, mut strides) = (layout.dtype().size()?, layout.strides().to_vec());
                let first =
                    boxes.fit(layout.offset(), size as u64, layout.shape(), &mut strides)?;
                (first.tile, layout.clone().with_strides(&strides).at(first.bytes.start))
            }
            (None, _) => return None,
        };
        // Slicing makes no request.
        tiled.tiles.guess(tile, &[]).is_none().then_some(())?;
        let extent = tiled.tiles.extent(tile).ok().filter(|extent| !extent.is_transient)?;
        let offset = extent.start + layout.offset();
        let (buffer, layout) = (extent.buffer.into_owned(), layout.at(offset));
        let detached = match &buffer {
            // A pointer is about to be handed out, so check that the tile really is this long.
            Buffer::Memory(memory) => {
                memory.check_range(0, layout.span().end).map(|()| None).ok()?
            }
            Buffer::Remote(file) if file.is_mapped() => None,
            _ => self.provenance.detached,
        };
        Some(Self::new(buffer, layout, Provenance { detached, ..self.provenance.clone() }))
    }
}

impl Tiles for Vec<Tensor> {
    fn extent(&self, tile: usize) -> Result<Extent<'_>> {
        self[tile].extent()
    }
}

/// Serves any range of bytes from a [`Compute`], which deals in whole groups.
struct ComputedBytes<C> {
    compute: C,
    dtype: DType,
    len: usize,
    group: usize,
    group_bytes: u64,
}

impl<C> ComputedBytes<C> {
    /// The elements of the groups that `bytes` touch.
    fn elements(&self, bytes: Range<u64>) -> Range<usize> {
        let (first, end) = (bytes.start / self.group_bytes, bytes.end.div_ceil(self.group_bytes));
        first as usize * self.group..self.len.min(end as usize * self.group)
    }
}

impl<C: Compute> ReadAt for ComputedBytes<C> {
    fn len(&self) -> u64 {
        self.dtype.byte_len(self.len).expect("the layout was checked")
    }

    fn read_within(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let (skip, left) = (offset % self.group_bytes, out.len() as u64);
            let is_partial = skip > 0 || left < self.group_bytes;
            let len = if is_partial {
                left.min(self.group_bytes - skip)
            } else {
                left - left % self.group_bytes
            };
            let part = out.split_off_mut(..len as usize).expect("it is no more than is left");
            let elements = self.elements(offset..offset + len);
            if is_partial {
                let mut group = zeroed_vec(self.dtype.byte_len(elements.len())? as usize)?;
                self.compute.compute(elements, &mut group)?;
                part.copy_from_slice(&group[skip as usize..][..part.len()]);
            } else {
                self.compute.compute(elements, part)?;
            }
            offset += len;
        }
        Ok(())
    }

    fn for_each_input(&self, range: Range<u64>, visit: VisitInput<'_>) -> Result<()> {
        let inputs = self.compute.inputs(self.elements(range))?;
        inputs.iter().try_for_each(|input| visit(&input.buffer, input.layout.span()))
    }
}

/// A tensor's elements, row-major and little-endian whatever this machine's order is.
struct LittleEndian(Tensor);

impl Compute for LittleEndian {
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let dtype = self.0.dtype();
        self.0.read_at(dtype, dtype.byte_len(elements.start)?, out)
    }

    fn inputs(&self, elements: Range<usize>) -> Result<Vec<Tensor>> {
        let part = self.0.reshape(&[self.0.len()]).and_then(|flat| flat.slice(0, elements));
        Ok(part.into_iter().collect())
    }
}

#[cfg(test)]
mod tests;
