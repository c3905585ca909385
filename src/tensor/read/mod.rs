//! Copying elements out of a tensor, converting them on the way.

mod many;
mod plan;
mod run;

use std::io::Write;
use std::ops::Range;

use super::{Layout, Provenance, Tensor, TensorRef};
use crate::dtype::{ByteOrder, DType, Element};
use crate::error::{IoContext, Result, bail};
use crate::kernel::{Conversion, Grid};
use crate::storage::{Buffer, MemoryMut, read_ahead, zeroed_vec};

/// How much of a tensor is held at once when it is streamed.
const CHUNK_BYTES: usize = 8 << 20;

/// # Copying out
///
/// These copy, and block on the disk for bytes that are not cached. Conversion, byte swapping and
/// de-striding happen in one pass, on several threads when the tensor is large.
///
/// Floats round to nearest even. Converting to an integer drops the fraction, and fails with
/// [`InvalidValue`](crate::ErrorKind::InvalidValue) for a value that does not fit.
impl TensorRef<'_> {
    /// Fills `out` with all the elements in row-major order.
    pub fn read_into<T: Element>(&self, out: &mut [T]) -> Result<()> {
        self.provenance.blame(expect_len(self.len(), out.len(), "elements"))?;
        self.fill(out, |tensor, bytes| tensor.read_bytes_into(T::DTYPE, bytes))
    }

    /// Like [`read_into`](Self::read_into) for a dtype known only at run time. `out` need not be
    /// aligned, and receives native-order bytes.
    pub fn read_bytes_into(&self, dtype: DType, out: &mut [u8]) -> Result<()> {
        self.read_ordered(dtype, ByteOrder::NATIVE, out)
    }

    /// Collects all the elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.conversion(T::DTYPE, ByteOrder::NATIVE)?;
        let mut elements = self.provenance.blame(zeroed_vec(self.len()))?;
        self.read_into(&mut elements)?;
        Ok(elements)
    }

    /// Copies the elements into a new row-major, native-order tensor of `dtype`, which may be the
    /// dtype that they have. The result depends on no file.
    pub fn to_dtype(&self, dtype: DType) -> Result<Tensor> {
        self.collect(dtype, self.shape(), |out| self.read_bytes_into(dtype, out))
    }

    /// Fills `out` with the given positions of the first axis, in the order given.
    ///
    /// When the rows are not cached, their pages, and no others, are all requested at once.
    pub fn gather_into<T: Element>(&self, rows: &[usize], out: &mut [T]) -> Result<()> {
        let wanted = self.shape().iter().skip(1).product::<usize>().saturating_mul(rows.len());
        self.provenance.blame(expect_len(wanted, out.len(), "elements"))?;
        self.fill(out, |tensor, bytes| tensor.gather_bytes_into(rows, T::DTYPE, bytes))
    }

    /// Like [`gather_into`](Self::gather_into) for a dtype known only at run time. `out` need not
    /// be aligned, and receives native-order bytes.
    pub fn gather_bytes_into(&self, rows: &[usize], dtype: DType, out: &mut [u8]) -> Result<()> {
        let conversion = self.conversion(dtype, ByteOrder::NATIVE)?;
        let gathered = self.layout.rows().and_then(|(row, stride)| {
            check_rows(rows, self.shape()[0])?;
            let row = row.grid();
            let blocks = row.blocks().saturating_mul(rows.len());
            expect_len(blocks.saturating_mul(conversion.output_block_bytes()), out.len(), "bytes")?;
            plan::gather(&self.buffer, (&row, stride), rows, conversion, out)
        });
        self.provenance.blame(gathered)
    }

    /// Copies the given positions of the first axis into a new tensor of the same dtype.
    pub fn gather(&self, rows: &[usize]) -> Result<Tensor> {
        let shape: Vec<usize> =
            [rows.len()].iter().chain(self.shape().iter().skip(1)).copied().collect();
        self.collect(self.dtype(), &shape, |out| self.gather_bytes_into(rows, self.dtype(), out))
    }

    /// Writes the elements as `dtype`, row-major and little-endian, holding a few megabytes at most.
    pub fn write_to(&self, dtype: DType, mut out: impl Write) -> Result<()> {
        self.for_each_chunk(dtype, |chunk| out.write_all(chunk).while_trying("write the elements"))
    }

    /// Passes the elements to `visit` as `dtype`, row-major and little-endian, some at a time.
    pub(crate) fn for_each_chunk(
        &self,
        dtype: DType,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let conversion = self.conversion(dtype, ByteOrder::Little)?;
        let (grid, block_bytes) = (self.layout.grid(), conversion.output_block_bytes());
        let (mut scratch, _held) = (Vec::new(), self.read_ahead()?);
        grid.pieces(CHUNK_BYTES / block_bytes.max(1)).try_for_each(|piece| {
            let len = piece.blocks() * block_bytes;
            if conversion.is_identity()
                && piece.is_contiguous()
                && let Some(slices) =
                    self.provenance.blame(self.buffer.lend(piece.span(), block_bytes))?
            {
                if read_ahead::is_cold_bulk(&self.buffer, &piece) {
                    read_ahead::read_in(&self.buffer, &piece);
                }
                return slices.into_iter().try_for_each(&mut visit);
            }
            if scratch.len() < len {
                scratch = zeroed_vec(len)?;
            }
            self.read_grid(&piece, conversion, &mut scratch[..len])?;
            visit(&scratch[..len])
        })
    }

    /// Fills `out` with the bytes from `start` on, as row-major, little-endian `dtype`.
    pub(crate) fn read_at(&self, dtype: DType, start: u64, mut out: &mut [u8]) -> Result<()> {
        let (conversion, grid) = (self.conversion(dtype, ByteOrder::Little)?, self.layout.grid());
        let block_bytes = conversion.output_block_bytes().max(1);
        let mut next = (start / block_bytes as u64) as usize;
        while !out.is_empty() {
            let piece = grid.piece(next, out.len() / block_bytes);
            let (filled, rest) = out.split_at_mut(piece.blocks() * block_bytes);
            self.read_grid(&piece, conversion, filled)?;
            (next, out) = (next + piece.blocks(), rest);
        }
        Ok(())
    }

    /// Fails, without reading anything, if the elements cannot be given as `dtype`.
    pub(crate) fn conversion(&self, dtype: DType, byte_order: ByteOrder) -> Result<Conversion> {
        self.provenance.blame(Conversion::new(self.dtype(), self.byte_order(), dtype, byte_order))
    }

    pub(super) fn read_ordered(
        &self,
        dtype: DType,
        byte_order: ByteOrder,
        out: &mut [u8],
    ) -> Result<()> {
        let (conversion, grid) = (self.conversion(dtype, byte_order)?, self.layout.grid());
        let wanted = grid.blocks().saturating_mul(conversion.output_block_bytes());
        self.provenance.blame(expect_len(wanted, out.len(), "bytes"))?;
        self.read_grid(&grid, conversion, out)
    }

    pub(super) fn read_grid(
        &self,
        grid: &Grid,
        conversion: Conversion,
        out: &mut [u8],
    ) -> Result<()> {
        self.provenance.blame(plan::read(&self.buffer, grid, conversion, out))
    }

    /// Has `read` fill the bytes of `out`, by way of a buffer if not every byte is a valid `T`.
    fn fill<T: Element>(
        &self,
        out: &mut [T],
        read: impl FnOnce(&Self, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if let Some(bytes) = T::plain_bytes_mut(out) {
            return read(self, bytes);
        }
        // Converting from bytes makes each 0 or 1, where a plain copy of bools would not.
        let as_bytes =
            (self.dtype() == DType::Bool).then(|| self.reinterpret(DType::U8)).transpose()?;
        let mut bytes = zeroed_vec(out.len())?;
        read(as_bytes.as_ref().unwrap_or(self), &mut bytes)?;
        out.copy_from_slice(bytemuck::checked::cast_slice(&bytes));
        Ok(())
    }

    fn collect(
        &self,
        dtype: DType,
        shape: &[usize],
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        self.conversion(dtype, ByteOrder::NATIVE)?;
        let layout = self.provenance.blame(Layout::contiguous(dtype, shape))?;
        let mut memory = self.provenance.blame(MemoryMut::for_filling_one(layout.byte_len()))?;
        read(memory.bytes_mut())?;
        Ok(Tensor::new(Buffer::Memory(memory.freeze()), layout, self.provenance.of_copy()))
    }
}

/// Ranges of the first axis, which the caller has checked.
impl Tensor {
    /// The bytes that each position of the first axis takes as `dtype`.
    pub(crate) fn row_bytes_as(&self, dtype: DType) -> Result<usize> {
        let blocks = self.shape()[1..].iter().product::<usize>() / self.dtype().block_elements();
        Ok(blocks.saturating_mul(self.conversion(dtype, ByteOrder::NATIVE)?.output_block_bytes()))
    }

    /// Fills `out`, which is just long enough, with `count` ranges, end to end.
    pub(crate) fn gather_ranges_into(
        &self,
        count: usize,
        range: impl Fn(usize) -> Range<usize> + Sync,
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        let extent = self.extent()?;
        let run = self.runs_from(extent.start, range)?;
        let conversion =
            Conversion::new(self.dtype(), ByteOrder::Little, dtype, ByteOrder::NATIVE)?;
        self.provenance.blame(plan::gather_runs(
            &extent.buffer,
            extent.start,
            count,
            run,
            conversion,
            out,
        ))
    }

    /// Copies the ranges, end to end, into a new tensor.
    pub(crate) fn gather_ranges(&self, ranges: &[Range<usize>]) -> Result<Self> {
        let rows = ranges.iter().map(Range::len).fold(0, usize::saturating_add);
        self.collect(self.dtype(), &[&[rows], &self.shape()[1..]].concat(), |out| {
            self.gather_ranges_into(ranges.len(), |at| ranges[at].clone(), self.dtype(), out)
        })
    }

    /// Asks for the pages of `count` ranges, and no others, unless they seem to be cached.
    pub(crate) fn prefetch_ranges(
        &self,
        count: usize,
        range: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let extent = self.extent()?;
        let run = self.runs_from(extent.start, range)?;
        read_ahead::prefetch_if_cold(&extent.buffer, extent.start, count, run);
        Ok(())
    }

    /// Turns ranges of rows into ranges of bytes.
    fn runs_from<F: Fn(usize) -> Range<usize>>(
        &self,
        base: u64,
        range: F,
    ) -> Result<impl Fn(usize) -> Range<u64> + use<F>> {
        let row_bytes = self.row_bytes_as(self.dtype())? as u64;
        Ok(move |at| {
            let Range { start, end } = range(at);
            base + start as u64 * row_bytes..base + end as u64 * row_bytes
        })
    }
}

impl Provenance {
    /// What still holds for a copy of the elements.
    pub(super) fn of_copy(&self) -> Self {
        Self { numpy_descr: self.numpy_descr.clone(), ..Self::default() }
    }
}

pub(super) fn check_rows(rows: &[usize], len: usize) -> Result<()> {
    match rows.iter().find(|&&row| row >= len) {
        Some(row) => bail!(OutOfBounds, "row {row} is outside the first axis, of length {len}"),
        None => Ok(()),
    }
}

pub(super) fn expect_len(wanted: usize, given: usize, unit: &str) -> Result<()> {
    if wanted != given {
        bail!(ShapeMismatch, "the buffer must hold {wanted} {unit}, but it holds {given}");
    }
    Ok(())
}
