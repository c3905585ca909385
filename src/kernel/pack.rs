//! Moving small blocks, one at a time, between a grid and consecutive bytes.

use super::converter::{Converter, STAGE_BYTES, Stage};
use super::grid::{Axis, Grid};
use crate::error::Result;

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
pub(super) fn unpack(mut src: &[u8], grid: &Grid, dst: &mut [u8]) {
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
mod tests {
    use super::*;

    #[test]
    fn a_line_that_leaves_its_slice_is_noticed() {
        let lies_within = |start, stride, len| Line { start, stride }.lies_within(&[0; 20], len, 4);
        assert!(lies_within(0, 8, 3) && lies_within(16, -8, 3) && lies_within(16, 0, 99));
        assert!(!lies_within(1, 8, 3) && !lies_within(15, -8, 3) && !lies_within(17, -8, 2));
        assert!(!lies_within(0, isize::MIN, 3) && !lies_within(usize::MAX, 0, 1));
    }
}
