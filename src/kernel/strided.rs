//! Copies between the blocks of a grid and consecutive bytes.

use smallvec::SmallVec;

use super::cache::{LINE_BYTES, Stores};
use super::conversion::Conversion;
use super::converter::{Converter, STAGE_BYTES, Stage};
use super::gather::convert_runs;
use super::grid::{Axis, Grid};
use super::pool;
use super::transpose::Transposition;
use crate::error::Result;

/// Shorter runs of blocks are packed together before they are converted.
const LEAST_RUN_BYTES: usize = 64;

/// Converts the blocks of `grid` within `src` into `out`, in row-major order.
///
/// After an error, `out` is partly written.
pub(crate) fn read(src: &[u8], grid: &Grid, conversion: Conversion, out: &mut [u8]) -> Result<()> {
    read_with(src, grid, &conversion, Stores::best_for(out, &conversion), out)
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
        (Stores::best_for(out, &conversion), row.blocks().saturating_mul(row.block_bytes));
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

/// Cuts `grid` into pieces of at most `most` blocks, each with its share of `out`.
pub(crate) fn pieces<'out>(
    grid: &Grid,
    most: usize,
    out_block_bytes: usize,
    mut out: &'out mut [u8],
) -> impl Iterator<Item = (Grid, &'out mut [u8])> {
    grid.pieces(most).map_while(move |piece| {
        out.split_off_mut(..piece.blocks() * out_block_bytes).map(|share| (piece, share))
    })
}

/// Packs the blocks of `grid` a stage at a time, and converts them into `out`.
pub(super) fn pack_and_convert<'a>(
    src: &[u8],
    grid: &Grid,
    out: &'a mut [u8],
    converter: &mut Converter<'a>,
    stage: &mut Stage,
) -> Result<()> {
    let conversion = converter.conversion();
    let most = STAGE_BYTES / grid.block_bytes;
    for (piece, out) in pieces(grid, most, conversion.output_block_bytes(), out) {
        if conversion.is_identity() {
            pack(src, &piece.runs(), out);
        } else {
            let packed = stage.first(piece.blocks() * piece.block_bytes);
            pack(src, &piece.runs(), packed);
            converter.convert(packed, out)?;
        }
    }
    Ok(())
}

fn pack(src: &[u8], grid: &Grid, out: &mut [u8]) {
    for_each_line(grid, |strided, packed, len| {
        copy_line((src, strided), (out, packed), len, grid.block_bytes)
    });
}

/// Copies the consecutive blocks of `src` to the places that `grid` gives them in `dst`.
fn unpack(mut src: &[u8], grid: &Grid, dst: &mut [u8]) {
    let runs = grid.runs();
    for piece in runs.pieces(STAGE_BYTES / runs.block_bytes) {
        for_each_line(&piece, |strided, packed, len| {
            copy_line((src, packed), (dst, strided), len, runs.block_bytes);
        });
        src = &src[piece.blocks() * runs.block_bytes..];
    }
}

/// Where evenly spaced blocks lie.
#[derive(Clone, Copy)]
struct Line {
    start: usize,
    stride: isize,
}

impl Line {
    /// Whether `len` blocks, which is at least one, all lie within `bytes`.
    fn lies_within(self, bytes: &[u8], len: usize, block_bytes: usize) -> bool {
        let reach = isize::try_from(len - 1).ok().and_then(|steps| steps.checked_mul(self.stride));
        let last = reach.and_then(|reach| self.start.checked_add_signed(reach));
        let end = last.and_then(|last| last.max(self.start).checked_add(block_bytes));
        end.is_some_and(|end| end <= bytes.len())
    }
}

/// Covers a grid that fits the cache with lines, each given as it lies in the grid and as it lies
/// when packed, and with its number of blocks.
fn for_each_line(grid: &Grid, mut visit: impl FnMut(Line, Line, usize)) {
    const SINGLE: Axis = Axis { len: 1, stride: 0 };
    let (outer, rows, columns) = match *grid.axes() {
        [] => (&[][..], SINGLE, SINGLE),
        [columns] => (&[][..], SINGLE, columns),
        [ref outer @ .., rows, columns] => (outer, rows, columns),
    };
    let row_bytes = columns.len * grid.block_bytes;
    // Lines run along the longer axis, so that there are fewer.
    let (down, across) = ((rows, row_bytes), (columns, grid.block_bytes));
    let ((slow, slow_step), (fast, fast_step)) =
        if rows.len > columns.len { (across, down) } else { (down, across) };
    let matrices = Grid::new(grid.offset, grid.block_bytes, outer.iter().copied());
    for (matrix, corner) in matrices.offsets().enumerate() {
        for line in 0..slow.len {
            let strided = (corner as usize).wrapping_add_signed(line as isize * slow.stride);
            let packed = matrix * rows.len * row_bytes + line * slow_step;
            visit(
                Line { start: strided, stride: fast.stride },
                Line { start: packed, stride: fast_step as isize },
                fast.len,
            );
        }
    }
}

fn copy_line(src: (&[u8], Line), dst: (&mut [u8], Line), len: usize, block_bytes: usize) {
    // With a constant size, a copy is one move rather than a call.
    match block_bytes {
        1 => copy_blocks(src, dst, len, 1),
        2 => copy_blocks(src, dst, len, 2),
        4 => copy_blocks(src, dst, len, 4),
        8 => copy_blocks(src, dst, len, 8),
        16 => copy_blocks(src, dst, len, 16),
        _ => copy_blocks(src, dst, len, block_bytes),
    }
}

/// Checks bounds once, since checking each block would cost more than copying it.
#[inline(always)]
fn copy_blocks(
    (src, from): (&[u8], Line),
    (dst, to): (&mut [u8], Line),
    len: usize,
    block_bytes: usize,
) {
    assert!(
        len > 0 && from.lies_within(src, len, block_bytes) && to.lies_within(dst, len, block_bytes)
    );
    let (src, dst) =
        (src.as_ptr().wrapping_add(from.start), dst.as_mut_ptr().wrapping_add(to.start));
    for step in 0..len as isize {
        // SAFETY: the first and last blocks of each line lie within its slice, so those between do
        // too. The slices cannot overlap, since one is borrowed mutably.
        unsafe {
            let (from, to) = (src.offset(step * from.stride), dst.offset(step * to.stride));
            std::ptr::copy_nonoverlapping(from, to, block_bytes);
        }
    }
}

#[cfg(test)]
mod tests;
