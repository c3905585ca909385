//! Copies between the blocks of a grid and consecutive bytes.

use super::conversion::{Conversion, Scratch};
use super::grid::Grid;
use super::pool::{self, TASK_BYTES};
use crate::error::Result;

/// Converts the blocks of `grid` within `src` into `out`, in row-major order.
pub(crate) fn read(src: &[u8], grid: &Grid, conversion: Conversion, out: &mut [u8]) -> Result<()> {
    let out_block_bytes = conversion.output_block_bytes();
    assert_eq!(out.len(), grid.blocks() * out_block_bytes);
    if out.is_empty() {
        return Ok(());
    }
    let (bytes, mut rest) = (out.len() as u64, out);
    let tasks = grid.pieces(TASK_BYTES / out_block_bytes).map_while(|piece| {
        rest.split_off_mut(..piece.blocks() * out_block_bytes).map(|out| (piece, out))
    });
    pool::try_for_each(bytes, tasks, |(piece, out)| {
        read_runs(src, &piece, &conversion, out, &mut Scratch::default())
    })
}

fn read_runs(
    src: &[u8],
    grid: &Grid,
    conversion: &Conversion,
    out: &mut [u8],
    scratch: &mut Scratch,
) -> Result<()> {
    let runs = grid.runs();
    let outs = out.chunks_exact_mut(out.len() / runs.blocks());
    runs.offsets().zip(outs).try_for_each(|(at, out)| {
        conversion.apply(&src[at as usize..][..runs.block_bytes], out, scratch)
    })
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
    let row_bytes = row.blocks() * conversion.output_block_bytes();
    assert_eq!(out.len(), rows.len() * row_bytes);
    if out.is_empty() {
        return Ok(());
    }
    rows.iter().zip(out.chunks_exact_mut(row_bytes)).try_for_each(|(&number, out)| {
        let moved = row.at(row.offset.wrapping_add_signed(number as i64 * row_stride as i64));
        read(src, &moved, conversion, out)
    })
}

/// Copies the consecutive blocks of `src` to the places that `grid` gives them in `dst`.
pub(crate) fn scatter(src: &[u8], grid: &Grid, dst: &mut [u8]) {
    assert_eq!(src.len(), grid.blocks() * grid.block_bytes);
    if src.is_empty() {
        return;
    }
    let runs = grid.runs();
    for (at, run) in runs.offsets().zip(src.chunks_exact(runs.block_bytes)) {
        dst[at as usize..][..run.len()].copy_from_slice(run);
    }
}
