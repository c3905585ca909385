//! Copies between the blocks of a grid and consecutive bytes.

use smallvec::SmallVec;

use super::cache::{LINE_BYTES, Stores};
use super::conversion::Conversion;
use super::converter::{Converter, Stage};
use super::gather::convert_runs;
use super::grid::{Axis, Grid};
use super::pack::{pack_and_convert, pieces, unpack};
use super::pool;
use super::transpose::Transposition;
use crate::error::Result;

/// Shorter runs of blocks are packed together before they are converted.
const LEAST_RUN_BYTES: usize = 64;

/// Converts the blocks of `grid` within `src` into `out`, in row-major order.
///
/// After an error, `out` is partly written.
pub(crate) fn read(src: &[u8], grid: &Grid, conversion: Conversion, out: &mut [u8]) -> Result<()> {
    read_with(src, grid, &conversion, Stores::best_for(out), out)
}

fn read_with(
    src: &[u8],
    grid: &Grid,
    conversion: &Conversion,
    stores: Stores,
    out: &mut [u8],
) -> Result<()> {
    let out_block_bytes = conversion.output_block_bytes();
    assert_eq!(out.len(), grid.blocks() * out_block_bytes);
    if out.is_empty() {
        return Ok(());
    }
    if let Some(transposition) = Transposition::of(grid) {
        return transposition.read(src, conversion, stores, out);
    }
    let work = |piece: &Grid, out: &mut [u8]| {
        read_piece(src, piece, out, &mut Converter::new(conversion, stores), &mut Stage::new())
    };
    let block_bytes = grid.block_bytes.max(out_block_bytes);
    let bytes = grid.blocks().saturating_mul(block_bytes);
    if bytes <= pool::task_bytes(bytes) {
        return work(grid, out);
    }
    let tasks = pieces(grid, pool::task_bytes(bytes) / block_bytes, out_block_bytes, out);
    pool::try_for_each(bytes as u64, tasks, |(piece, out)| work(&piece, out))
}

/// Reads a grid that is not empty, on this thread.
fn read_piece<'a>(
    src: &[u8],
    grid: &Grid,
    out: &'a mut [u8],
    converter: &mut Converter<'a>,
    stage: &mut Stage,
) -> Result<()> {
    if grid.is_contiguous() {
        return converter
            .convert(&src[grid.offset as usize..][..grid.blocks() * grid.block_bytes], out);
    }
    let runs = grid.runs();
    if runs.block_bytes >= LEAST_RUN_BYTES {
        let outs = out.chunks_exact_mut(out.len() / runs.blocks());
        return convert_runs(src, runs.offsets(), runs.block_bytes, outs, converter);
    }
    pack_and_convert(src, grid, out, converter, stage)
}

/// Converts `row`, moved by each of `rows` times `row_stride` bytes, into consecutive parts of `out`.
pub(crate) fn gather(
    src: &[u8],
    row: &Grid,
    row_stride: isize,
    rows: &[usize],
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let out_row_bytes = row.blocks() * conversion.output_block_bytes();
    assert_eq!(out.len(), rows.len() * out_row_bytes);
    if out.is_empty() {
        return Ok(());
    }
    let start = |&number: &usize| row.offset.wrapping_add_signed(number as i64 * row_stride as i64);
    let (stores, src_row_bytes) =
        (Stores::best_for(out), row.blocks().saturating_mul(row.block_bytes));
    // However short a row is, finding it costs a cache line.
    let row_cost = src_row_bytes.max(out_row_bytes).max(LINE_BYTES);
    let bytes = rows.len().saturating_mul(row_cost);
    let task_rows = (pool::task_bytes(bytes) / row_cost).max(1);
    let tasks = rows.chunks(task_rows).zip(out.chunks_mut(task_rows * out_row_bytes));
    pool::try_for_each(bytes as u64, tasks, |(rows, out)| {
        let outs = out.chunks_exact_mut(out_row_bytes);
        let starts = rows.iter().map(start);
        if task_rows == 1 || Transposition::of(row).is_some() {
            return (starts.zip(outs)).try_for_each(|(start, out)| {
                read_with(src, &row.at(start), &conversion, stores, out)
            });
        }
        let (converter, stage) = (&mut Converter::new(&conversion, stores), &mut Stage::new());
        if row.is_contiguous() {
            return convert_runs(src, starts, src_row_bytes, outs, converter);
        }
        (starts.zip(outs))
            .try_for_each(|(start, out)| read_piece(src, &row.at(start), out, converter, stage))
    })
}

/// Copies the consecutive blocks of `src` to the places that `grid` gives them in `dst`.
pub(crate) fn scatter(src: &[u8], grid: &Grid, dst: &mut [u8]) {
    assert_eq!(src.len(), grid.blocks() * grid.block_bytes);
    if src.is_empty() {
        return;
    }
    if let Some(inverse) = inverse(grid) {
        let dst = &mut dst[grid.span().start as usize..][..src.len()];
        return read(src, &inverse, Conversion::identity(grid.block_bytes), dst)
            .expect("copying cannot fail");
    }
    unpack(src, grid, dst);
}

/// If the blocks of `grid` fill its span, the grid that visits its packed form in the order of that
/// span. Scattering is then reading, with its tiles and threads.
fn inverse(grid: &Grid) -> Option<Grid> {
    let (mut offset, mut packed_stride) = (0, grid.block_bytes as isize);
    let mut axes = SmallVec::<[(usize, Axis); 6]>::new();
    for &Axis { len, stride } in grid.axes().iter().rev() {
        if stride < 0 {
            offset += (len as u64 - 1) * packed_stride as u64;
        }
        axes.push((stride.unsigned_abs(), Axis { len, stride: stride.signum() * packed_stride }));
        packed_stride *= len as isize;
    }
    axes.sort_unstable_by_key(|&(distance, _)| distance);
    axes.iter().try_fold(grid.block_bytes, |filled, (distance, axis)| {
        (*distance == filled).then(|| filled * axis.len)
    })?;
    Some(Grid::new(offset, grid.block_bytes, axes.iter().rev().map(|&(_, axis)| axis)))
}

#[cfg(test)]
mod tests;
