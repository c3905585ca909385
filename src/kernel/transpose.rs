//! Reading a grid whose neighbours in memory land in different rows of the output.
//!
//! In plain order, each element would cost a cache line of its own. Instead a tile of elements is
//! read down its columns, turned in the cache, and written along its rows.

use super::cache::{LINE_BYTES, Stores, prefetch};
use super::conversion::Conversion;
use super::converter::{Converter, STAGE_BYTES, Stage};
use super::grid::{Axis, Grid};
use super::pool;
use super::strided::pack_and_convert;
use crate::error::Result;

const TILE_ROWS: usize = 128;
const LEAST_TILE_ROWS: usize = 16;
const TILE_ROW_BYTES: usize = 256;
const VECTOR_BYTES: usize = 16;
const PREFETCH_COLUMNS: usize = 16;
/// A smaller matrix stays in the cache whatever the order.
const LEAST_MATRIX_BYTES: usize = 32 << 10;
/// Bounds the list of rows that a task carries.
const MOST_TASK_ROWS: usize = 2048;

/// Rows are padded, or a column would crowd into a few sets of the cache.
#[repr(align(64))]
struct Tile([[u8; TILE_ROW_BYTES + VECTOR_BYTES]; TILE_ROWS]);

/// A grid seen as matrices whose columns are close to contiguous.
pub(super) struct Transposition<'a> {
    grid: &'a Grid,
    /// Which axis steps from row to row. Those before it choose a matrix, those after it a column.
    row_axis: usize,
}

/// A rectangle of one matrix.
struct Patch<'out> {
    /// The blocks of the top row.
    columns: Grid,
    rows: Vec<&'out mut [u8]>,
}

impl<'a> Transposition<'a> {
    /// `None` if plain order is as good.
    pub fn of(grid: &'a Grid) -> Option<Self> {
        let distance = |axis: &Axis| axis.stride.unsigned_abs();
        let (last, others) = grid.axes().split_last()?;
        let moving = others.iter().enumerate().filter(|(_, axis)| axis.stride != 0);
        let (row_axis, rows) = moving.min_by_key(|(_, axis)| distance(axis))?;
        let columns: usize = grid.axes()[row_axis + 1..].iter().map(|axis| axis.len).product();
        let pays = matches!(grid.block_bytes, 1 | 2 | 4 | 8 | 16)
            && distance(rows) < distance(last).min(LINE_BYTES)
            && columns >= 16
            && (rows.len * columns).saturating_mul(grid.block_bytes) >= LEAST_MATRIX_BYTES;
        pays.then_some(Self { grid, row_axis })
    }

    pub fn read(
        &self,
        src: &[u8],
        conversion: &Conversion,
        stores: Stores,
        out: &mut [u8],
    ) -> Result<()> {
        let Grid { offset, block_bytes, .. } = *self.grid;
        let (outer, inner) = self.grid.axes().split_at(self.row_axis);
        let (rows, matrices) = (inner[0], Grid::new(offset, block_bytes, outer.iter().copied()));
        let columns = &Grid::new(0, block_bytes, inner[1..].iter().copied());

        let (bytes, out_block_bytes) = (out.len(), conversion.output_block_bytes());
        let row_bytes = columns.blocks() * out_block_bytes;
        let task_tiles = (pool::task_bytes(bytes) / row_bytes / TILE_ROWS).max(1);
        let task_rows = (task_tiles * TILE_ROWS).min(MOST_TASK_ROWS).min(rows.len);
        let task_columns = pool::task_bytes(bytes) / task_rows / out_block_bytes;

        let bands =
            matrices.offsets().zip(out.chunks_mut(rows.len * row_bytes)).flat_map(|(top, out)| {
                let tops = (0..).map(move |band| step(top, band * task_rows, rows.stride));
                out.chunks_mut(task_rows * row_bytes).zip(tops)
            });
        let patches = bands.flat_map(|(band, top)| {
            let mut unclaimed: Vec<&mut [u8]> = band.chunks_mut(row_bytes).collect();
            // Offsets within `columns` are relative, and wrap if they are negative.
            columns.pieces(task_columns).map(move |piece| {
                let width = piece.blocks() * out_block_bytes;
                let rows = unclaimed.iter_mut().map(|row| take(row, width));
                Patch { columns: piece.at(piece.offset.wrapping_add(top)), rows: rows.collect() }
            })
        });
        let fill = match block_bytes {
            1 => fill_tile::<1, 16>,
            2 => fill_tile::<2, 8>,
            4 => fill_tile::<4, 4>,
            8 => fill_tile::<8, 2>,
            _ => fill_tile::<16, 1>,
        };
        pool::try_for_each(bytes as u64, patches, |patch| {
            let converter = &mut Converter::new(conversion, stores);
            match patch.rows.len() {
                ..LEAST_TILE_ROWS => read_in_strips(src, patch, rows.stride, converter),
                _ => read_in_tiles(src, patch, rows.stride, fill, converter),
            }
        })
    }
}

fn step(from: u64, steps: usize, stride: isize) -> u64 {
    from.wrapping_add_signed(steps as i64 * stride as i64)
}

/// For a few long rows, such as the channels of an image: reads the same stretch of each in turn, so
/// that all but the first find it in the cache.
fn read_in_strips<'a>(
    src: &[u8],
    Patch { columns, mut rows }: Patch<'a>,
    row_stride: isize,
    converter: &mut Converter<'a>,
) -> Result<()> {
    let (stage, out_block_bytes) = (&mut Stage::new(), converter.conversion().output_block_bytes());
    for stretch in columns.pieces(STAGE_BYTES / columns.block_bytes) {
        for (number, row) in rows.iter_mut().enumerate() {
            let strip = stretch.at(step(stretch.offset, number, row_stride));
            pack_and_convert(
                src,
                &strip,
                take(row, strip.blocks() * out_block_bytes),
                converter,
                stage,
            )?;
        }
    }
    Ok(())
}

/// Splits off the front of `row`.
#[inline]
fn take<'a>(row: &mut &'a mut [u8], bytes: usize) -> &'a mut [u8] {
    row.split_off_mut(..bytes).expect("a row has room for each of its columns")
}

/// Fills the top left of a tile, given where its columns start. After those come a few that later
/// tiles will need.
type Fill = fn(src: &[u8], tops: &[usize], width: usize, rows: Axis, tile: &mut Tile);

fn read_in_tiles<'a>(
    src: &[u8],
    Patch { columns, mut rows }: Patch<'a>,
    row_stride: isize,
    fill: Fill,
    converter: &mut Converter<'a>,
) -> Result<()> {
    let mut tile = Tile([[0; _]; _]);
    let mut tops = Vec::with_capacity(TILE_ROW_BYTES + PREFETCH_COLUMNS);
    let out_block_bytes = converter.conversion().output_block_bytes();
    let full_width = TILE_ROW_BYTES / columns.block_bytes;
    for (band, rows) in rows.chunks_mut(TILE_ROWS).enumerate() {
        let down = Axis { len: rows.len(), stride: row_stride };
        let mut coming =
            columns.offsets().map(|top| step(top, band * TILE_ROWS, row_stride) as usize);
        // A narrower first tile lets the others write whole cache lines.
        let skew = rows[0].as_ptr().addr() % LINE_BYTES / out_block_bytes % full_width;
        let mut width = if columns.blocks() > full_width { full_width - skew } else { full_width };
        while !rows[0].is_empty() {
            tops.extend(coming.by_ref().take(width + PREFETCH_COLUMNS - tops.len()));
            width = width.min(tops.len());
            fill(src, &tops, width, down, &mut tile);
            for (turned, row) in tile.0.iter().zip(&mut *rows) {
                let out = take(row, width * out_block_bytes);
                converter.convert(&turned[..width * columns.block_bytes], out)?;
            }
            tops.drain(..width);
            width = full_width;
        }
    }
    Ok(())
}

/// A [`Fill`] for blocks of `N` bytes, of which `K` make a vector.
fn fill_tile<const N: usize, const K: usize>(
    src: &[u8],
    tops: &[usize],
    width: usize,
    rows: Axis,
    tile: &mut Tile,
) {
    let is_contiguous = rows.stride == N as isize;
    let whole_squares = if is_contiguous { rows.len / K } else { 0 };
    for (group, group_tops) in tops[..width].chunks(K).enumerate() {
        if is_contiguous {
            let later = tops.iter().skip(group * K + PREFETCH_COLUMNS).take(K);
            later.for_each(|&top| prefetch(&src[top..top + rows.len * N]));
        }
        let squares = if group_tops.len() == K { whole_squares } else { 0 };
        if squares > 0 {
            let columns: [&[[u8; VECTOR_BYTES]]; K] =
                std::array::from_fn(|i| &src[group_tops[i]..].as_chunks().0[..squares]);
            for (square, tile_rows) in (0..squares).zip(tile.0.as_chunks_mut::<K>().0) {
                let turned = turn::<N, K>(std::array::from_fn(|i| columns[i][square]));
                for (tile_row, vector) in tile_rows.iter_mut().zip(turned) {
                    tile_row.as_chunks_mut().0[group] = vector;
                }
            }
        }
        for row in squares * K..rows.len {
            let cells = &mut tile.0[row].as_chunks_mut::<N>().0[group * K..];
            for (cell, &top) in cells.iter_mut().zip(group_tops) {
                let at = top.wrapping_add_signed(row as isize * rows.stride);
                cell.copy_from_slice(&src[at..at + N]);
            }
        }
    }
}

/// Transposes a square of `K` vectors. Each round is a perfect shuffle, which rotates the bits of an
/// element's index by one, so that in the end its row and column have changed places.
#[inline(always)]
fn turn<const N: usize, const K: usize>(
    mut square: [[u8; VECTOR_BYTES]; K],
) -> [[u8; VECTOR_BYTES]; K] {
    for _ in 0..K.ilog2() {
        let before = square;
        for (i, pair) in square.as_chunks_mut().0.iter_mut().enumerate() {
            *pair = interleave::<N>(before[i], before[i + K / 2]);
        }
    }
    square
}

/// Alternates the `N`-byte elements of `a` and `b`.
#[inline(always)]
#[allow(unreachable_code)]
fn interleave<const N: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    #[cfg(target_arch = "x86_64")]
    return super::x86::interleave::<N>(a, b);
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    return super::neon::interleave::<N>(a, b);
    interleave_portably::<N>(a, b)
}

#[inline(always)]
fn interleave_portably<const N: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    let mut both = [[0; 16]; 2];
    let pairs = both.as_flattened_mut().as_chunks_mut::<N>().0.as_chunks_mut().0;
    for (pair, (&a, &b)) in pairs.iter_mut().zip(a.as_chunks().0.iter().zip(b.as_chunks().0)) {
        *pair = [a, b];
    }
    both
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_to_interleave_agree() {
        let [a, b]: [[u8; 16]; 2] = bytemuck::cast::<[u8; 32], _>(std::array::from_fn(|i| i as u8));
        assert_eq!(interleave_portably::<4>(a, b)[1][2..10], [10, 11, 24, 25, 26, 27, 12, 13]);
        assert_eq!(interleave::<1>(a, b), interleave_portably::<1>(a, b));
        assert_eq!(interleave::<2>(a, b), interleave_portably::<2>(a, b));
        assert_eq!(interleave::<4>(a, b), interleave_portably::<4>(a, b));
        assert_eq!(interleave::<8>(a, b), interleave_portably::<8>(a, b));
    }
}
