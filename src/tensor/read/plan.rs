//! Planning a read: from a grid, or from rows, to the way that its buffer serves them fastest.

use std::cmp::Reverse;
use std::ops::Range;

use super::run::{self, copy_runs};
use crate::error::Result;
use crate::kernel::{self, Axis, Conversion, Grid, pool};
use crate::storage::read_ahead::{self, BULK_BYTES};
use crate::storage::remote::{Held, Wanted};
use crate::storage::{Buffer, Extent, ReadAt, Route, Tiled, addressable, zeroed_vec};
use crate::tensor::layout::PerAxis;

/// The most that one task reads from an unmapped buffer at a time.
const READ_BYTES: usize = 2 << 20;

/// Shorter runs in a tiled tensor are not worth finding one by one.
const LEAST_RUN_BYTES: usize = 64;

/// Fewer rows than this are not worth asking the system about.
const MANY_ROWS: usize = 16;

/// Copies the blocks of `grid`, converted, to `out`.
pub(super) fn read(
    buffer: &Buffer<'_>,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    if buffer.may_be_remote() && !out.is_empty() {
        return fetch_and_read(buffer, grid, conversion, out);
    }
    read_stored(buffer, grid, conversion, out)
}

/// Asks for all of the grid's remote bytes at once, before the work is shared among threads.
fn fetch_and_read(
    buffer: &Buffer<'_>,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    if let Buffer::Remote(file) = buffer {
        let span = grid.span();
        if grid.is_dense()
            && let Some(memory) = file.borrow(span.clone())?
        {
            let grid = grid.at(grid.offset - span.start);
            return read_stored(&Buffer::Memory(memory), &grid, conversion, out);
        }
        if !file.has_local_file() && grid.is_contiguous() && conversion.is_identity() {
            return file.read_at(span.start, out);
        }
    }
    let _held = Wanted::of(|wanted| wanted.add_grid(buffer, grid)).fetch()?;
    read_stored(buffer, grid, conversion, out)
}

fn read_stored(
    buffer: &Buffer<'_>,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    if !read_ahead::is_cold_bulk(buffer, grid) {
        return copy(buffer, grid, conversion, out);
    }
    if !grid.is_contiguous() {
        read_ahead::read_in(buffer, grid);
        return copy(buffer, grid, conversion, out);
    }
    // One thread copies while another waits for the disk.
    let tasks = kernel::pieces(
        grid,
        2 * BULK_BYTES / grid.block_bytes,
        conversion.output_block_bytes(),
        out,
    );
    pool::try_for_each(grid.span().end - grid.offset, tasks, |(piece, out)| {
        read_ahead::read_in(buffer, &piece);
        copy(buffer, &piece, conversion, out)
    })
}

/// Copies `row`, moved by each of `rows` times `stride`, to `out`.
pub(super) fn gather(
    buffer: &Buffer<'_>,
    (row, stride): (&Grid, isize),
    rows: &[usize],
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    if let Some(only) = sole_tile(buffer)? {
        return gather(
            &only.buffer,
            (&row.at(only.start + row.offset), stride),
            rows,
            conversion,
            out,
        );
    }
    let (first, shift) = (row.span(), |row: usize| row as i64 * stride as i64);
    let span = |index: usize| {
        let shift = shift(rows[index]);
        first.start.wrapping_add_signed(shift)..first.end.wrapping_add_signed(shift)
    };
    let moved = |index: usize| row.at(row.offset.wrapping_add_signed(shift(index)));
    let _held =
        fetch(buffer, |wanted| rows.iter().for_each(|&at| wanted.add_grid(buffer, &moved(at))))?;
    if rows.len() >= MANY_ROWS && row.is_dense() {
        read_ahead::prefetch_if_cold(buffer, first.start, rows.len(), span);
    }
    if let Route::Borrow(memory) = buffer.route()? {
        return kernel::gather(memory, row, stride, rows, conversion, out);
    }
    if row.is_contiguous() && has_whole_blocks(buffer, row, stride) {
        return copy_runs(buffer, rows.len(), span, conversion, out);
    }
    let (bytes, row_bytes) = (out.len() as u64, out.len() / rows.len());
    let batch = (READ_BYTES / 16 / row_bytes).max(1);
    let tasks = rows.chunks(batch).zip(out.chunks_mut(batch * row_bytes));
    pool::try_for_each(bytes, tasks, |(rows, out)| {
        rows.iter()
            .zip(out.chunks_mut(row_bytes))
            .try_for_each(|(&index, out)| copy(buffer, &moved(index), conversion, out))
    })
}

/// Copies `count` runs of whole blocks, which lie after `base`, to `out`.
pub(super) fn gather_runs(
    buffer: &Buffer<'_>,
    base: u64,
    count: usize,
    run: impl Fn(usize) -> Range<u64> + Sync,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let _held = fetch(buffer, |wanted| (0..count).for_each(|at| wanted.add(buffer, run(at))))?;
    if count >= MANY_ROWS {
        read_ahead::prefetch_if_cold(buffer, base, count, &run);
    }
    let only = sole_tile(buffer)?;
    let (buffer, skip) = only.as_ref().map_or((buffer, 0), |only| (&*only.buffer, only.start));
    let in_tile = |Range { start, end }| skip + start..skip + end;
    copy_runs(buffer, count, |at| in_tile(run(at)), conversion, out)
}

/// Waits for what `add` names, if `buffer` may have remote bytes.
#[inline]
fn fetch(buffer: &Buffer<'_>, add: impl FnOnce(&mut Wanted)) -> Result<Held> {
    if buffer.may_be_remote() { Wanted::of(add).fetch() } else { Ok(Held::default()) }
}

/// The tile of a tiled buffer that has just one, as a dataset with no parts does.
fn sole_tile<'b>(buffer: &'b Buffer<'_>) -> Result<Option<Extent<'b>>> {
    let Buffer::Tiled(tiled) = buffer else { return Ok(None) };
    tiled.tiling.single_run(0..tiled.len()).map(|run| tiled.tiles.extent(run.tile)).transpose()
}

fn copy(buffer: &Buffer<'_>, grid: &Grid, conversion: Conversion, out: &mut [u8]) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let blob = match buffer.route()? {
        Route::Borrow(memory) => return kernel::read(memory, grid, conversion, out),
        Route::Read(blob) => blob,
    };
    let is_sorted = grid.axes().is_sorted_by_key(|axis| Reverse(axis.stride.unsigned_abs()));
    if let Buffer::Tiled(tiled) = buffer
        && let runs = grid.runs()
        && (runs.block_bytes >= LEAST_RUN_BYTES
            || runs.blocks() == 1
            || is_sorted && tiled.skips_gaps_of(grid))
        && has_whole_blocks(buffer, grid, 0)
    {
        return copy_runs(buffer, runs.blocks(), |run| runs.piece(run, 1).span(), conversion, out);
    }
    if !is_sorted && !grid.axes().iter().any(|axis| axis.stride == 0) {
        return copy_transposed(buffer, grid, conversion, out);
    }
    let most = (READ_BYTES / grid.block_bytes).max(1);
    if grid.blocks() <= most {
        return copy_piece(blob, grid, conversion, out);
    }
    let bytes = out.len() as u64;
    let tasks = kernel::pieces(grid, most, conversion.output_block_bytes(), out);
    pool::try_for_each(bytes, tasks, |(piece, out)| copy_piece(blob, &piece, conversion, out))
}

/// Whether no block straddles two tiles, as one can after `reinterpret`.
fn has_whole_blocks(buffer: &Buffer<'_>, grid: &Grid, row_stride: isize) -> bool {
    let Buffer::Tiled(tiled) = buffer else { return true };
    let Tiled { block_bytes, .. } = **tiled;
    let strides = grid.axes().iter().map(|axis| axis.stride).chain([row_stride]);
    let distances = strides.map(|stride| stride.unsigned_abs() as u64);
    distances
        .chain([grid.offset, block_bytes as u64])
        .all(|bytes| bytes.is_multiple_of(grid.block_bytes as u64))
}

/// Reads in one call if little of that is waste, and otherwise in halves.
fn copy_piece(
    blob: &dyn ReadAt,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let span = grid.span();
    if grid.is_contiguous() {
        return run::read_run(blob, span, conversion, out);
    }
    if grid.is_dense() && span.end - span.start <= 2 * READ_BYTES as u64 {
        let bytes = blob.read_vec(span.start, span.end - span.start)?;
        return kernel::read(&bytes, &grid.at(grid.offset - span.start), conversion, out);
    }
    kernel::pieces(grid, grid.blocks().div_ceil(2), conversion.output_block_bytes(), out)
        .try_for_each(|(piece, out)| copy_piece(blob, &piece, conversion, out))
}

/// Reads the blocks in the order in which they are stored, then rearranges them in memory.
fn copy_transposed(
    buffer: &Buffer<'_>,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let mut axes = PerAxis::from_slice(grid.axes());
    let mut order: PerAxis<usize> = (0..axes.len()).collect();
    order.sort_by_key(|&axis| Reverse(axes[axis].stride.unsigned_abs()));
    let stored = Grid::new(grid.offset, grid.block_bytes, order.iter().map(|&axis| axes[axis]));

    let mut staged = zeroed_vec(addressable(grid.blocks() as u64 * grid.block_bytes as u64)?)?;
    copy(buffer, &stored, Conversion::identity(grid.block_bytes), &mut staged)?;

    let mut stride = grid.block_bytes as isize;
    for &axis in order.iter().rev() {
        axes[axis] = Axis { stride, ..axes[axis] };
        stride *= axes[axis].len as isize;
    }
    kernel::read(&staged, &Grid::new(0, grid.block_bytes, axes), conversion, out)
}
