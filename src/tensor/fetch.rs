//! Planning reads: which bytes to ask a buffer for, and in what order.

use std::cmp::Reverse;
use std::ops::Range;

use super::layout::PerAxis;
use super::warmth;
use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::kernel::{self, Axis, Conversion, Grid, pool};
use crate::storage::{Blob, Buffer, Pages, Route, addressable, zeroed_vec};

/// The most that one task reads from an unmapped buffer at a time.
const READ_BYTES: usize = 2 << 20;

/// Bytes on their way to a conversion are read this many at a time, so that they stay cached.
const STAGED_BYTES: usize = 256 << 10;

/// A cold read this large is worth huge pages, which bring in up to as much again beside it.
pub(super) const BULK_BYTES: usize = 4 << 20;

/// A gap this small costs less to read through than to skip with another call.
const SMALL_GAP: u64 = 4096;

/// Fewer rows than this are not worth asking the system about.
const MANY_ROWS: usize = 16;

/// Copies the blocks of `grid`, converted, to `out`.
pub(super) fn read(
    buffer: &Buffer<'_>,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let route = buffer.route()?;
    let copy = |grid: &Grid, out: &mut [u8]| match route {
        Route::Borrow(memory) => kernel::read(memory, grid, conversion, out),
        Route::Read(source) => read_unmapped(source, grid, conversion, out),
    };
    match cold_bulk(buffer, grid) {
        None => copy(grid, out),
        // One thread copies while another waits for the disk.
        Some(_) if grid.is_contiguous() => {
            let bytes = grid.span().end - grid.offset;
            let tasks = pieces(grid, 2 * BULK_BYTES / grid.block_bytes, conversion, out);
            pool::try_for_each(bytes, tasks, |(piece, out)| {
                buffer.pages(piece.span()).inspect(Pages::read_in);
                copy(&piece, out)
            })
        }
        Some(pages) => {
            pages.read_in();
            copy(grid, out)
        }
    }
}

/// The pages of `grid`, if they are many, nearly all needed, and not cached.
pub(super) fn cold_bulk<'b>(buffer: &'b Buffer<'_>, grid: &Grid) -> Option<Pages<'b>> {
    cold_pages(buffer, grid, BULK_BYTES as u64..u64::MAX)
}

/// Treats as bulk a grid that is too small for that, since what lies beside it will be read too.
pub(super) fn read_in_with_neighbours(buffer: &Buffer<'_>, grid: &Grid) {
    const WORTH_ASKING_ABOUT: u64 = 64 << 10;
    let pages = cold_pages(buffer, grid, WORTH_ASKING_ABOUT..BULK_BYTES as u64);
    // Reading in what is cached already would take as long as copying this little.
    pages.filter(|pages| !pages.hide_residency()).inspect(Pages::read_in);
}

#[inline]
fn cold_pages<'b>(buffer: &'b Buffer<'_>, grid: &Grid, sizes: Range<u64>) -> Option<Pages<'b>> {
    let span = grid.span();
    let qualifies = sizes.contains(&(span.end - span.start)) && is_dense(grid);
    qualifies.then(|| buffer.pages(span))?.filter(Pages::seem_cold)
}

/// Cuts a grid into pieces of at most `most` blocks, each with its part of the output.
fn pieces<'o>(
    grid: &Grid,
    most: usize,
    conversion: Conversion,
    mut out: &'o mut [u8],
) -> impl Iterator<Item = (Grid, &'o mut [u8])> {
    grid.pieces(most).map(move |piece| {
        let part = out.split_off_mut(..piece.blocks() * conversion.output_block_bytes());
        (piece, part.expect("the output has room for every block"))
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
    let row_at =
        |index: usize| row.at(row.offset.wrapping_add_signed(index as i64 * stride as i64));
    if rows.len() >= MANY_ROWS && is_dense(row) {
        read_ahead_if_cold(buffer, rows, |index| row_at(index).span());
    }
    let source = match buffer.route()? {
        Route::Borrow(memory) => return kernel::gather(memory, row, stride, rows, conversion, out),
        Route::Read(source) => source,
    };
    let (bytes, row_bytes) = (out.len() as u64, out.len() / rows.len());
    let batch = (READ_BYTES / 16 / row_bytes).max(1);
    pool::try_for_each(
        bytes,
        rows.chunks(batch).zip(out.chunks_mut(batch * row_bytes)),
        |(rows, out)| {
            let mut pairs = rows.iter().zip(out.chunks_mut(row_bytes));
            pairs.try_for_each(|(&index, out)| {
                read_unmapped(source, &row_at(index), conversion, out)
            })
        },
    )
}

/// Asks for every row's pages at once if a few samples are not cached. Left to fault, each row
/// would wait its turn and bring in far more than itself.
fn read_ahead_if_cold(buffer: &Buffer<'_>, rows: &[usize], span: impl Fn(usize) -> Range<u64>) {
    const SAMPLES: usize = 4;
    const FEW_ROWS: usize = 1024;
    let is_cold = |&row: &usize| buffer.pages(span(row)).is_some_and(|pages| pages.start_cold());
    let ask = || rows.iter().step_by(rows.len().div_ceil(SAMPLES)).any(is_cold);
    let is_cold = match rows.len() {
        _ if !cfg!(unix) || buffer.pages(0..0).is_none() => false,
        ..=FEW_ROWS => warmth::is_cold(buffer.identify(span(0).start), ask),
        _ => ask(),
    };
    if is_cold {
        for pages in rows.iter().filter_map(|&row| buffer.pages(span(row))) {
            let _only_a_hint = pages.prefetch();
        }
    }
}

fn read_unmapped(
    source: &dyn Blob,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let is_sorted = grid.axes().is_sorted_by_key(|axis| Reverse(axis.stride.unsigned_abs()));
    if !is_sorted && !grid.axes().iter().any(|axis| axis.stride == 0) {
        return read_transposed(source, grid, conversion, out);
    }
    let most = (READ_BYTES / grid.block_bytes).max(1);
    if grid.blocks() <= most {
        return read_piece(source, grid, conversion, out);
    }
    let (bytes, tasks) = (out.len() as u64, pieces(grid, most, conversion, out));
    pool::try_for_each(bytes, tasks, |(piece, out)| read_piece(source, &piece, conversion, out))
}

/// Reads in one call if little of that is waste, and otherwise in halves.
fn read_piece(
    source: &dyn Blob,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let span = grid.span();
    if grid.is_contiguous() && conversion.is_identity() {
        return source.read_at(span.start, out);
    }
    if grid.is_contiguous() {
        let most = (STAGED_BYTES / grid.block_bytes).max(1);
        let mut stage = zeroed_vec(grid.blocks().min(most) * grid.block_bytes)?;
        return pieces(grid, most, conversion, out).try_for_each(|(piece, out)| {
            let staged = &mut stage[..piece.blocks() * grid.block_bytes];
            source.read_at(piece.offset, staged)?;
            kernel::read(staged, &piece.at(0), conversion, out)
        });
    }
    if is_dense(grid) && span.end - span.start <= 2 * READ_BYTES as u64 {
        let bytes = source.read_vec(span.start, span.end - span.start)?;
        return kernel::read(&bytes, &grid.at(grid.offset - span.start), conversion, out);
    }
    pieces(grid, grid.blocks().div_ceil(2), conversion, out)
        .try_for_each(|(piece, out)| read_piece(source, &piece, conversion, out))
}

/// Reads the blocks in the order in which they are stored, then rearranges them in memory.
fn read_transposed(
    source: &dyn Blob,
    grid: &Grid,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    let mut axes = PerAxis::from_slice(grid.axes());
    let mut order: PerAxis<usize> = (0..axes.len()).collect();
    order.sort_by_key(|&axis| Reverse(axes[axis].stride.unsigned_abs()));
    let stored = Grid::new(grid.offset, grid.block_bytes, order.iter().map(|&axis| axes[axis]));

    let bytes = DType::Opaque(grid.block_bytes as u32);
    let unchanged = Conversion::new(bytes, ByteOrder::NATIVE, bytes, ByteOrder::NATIVE)?;
    let mut staged = zeroed_vec(addressable(grid.blocks() as u64 * grid.block_bytes as u64)?)?;
    read_unmapped(source, &stored, unchanged, &mut staged)?;

    let mut stride = grid.block_bytes as isize;
    for &axis in order.iter().rev() {
        axes[axis] = Axis { stride, ..axes[axis] };
        stride *= axes[axis].len as isize;
    }
    kernel::read(&staged, &Grid::new(0, grid.block_bytes, axes), conversion, out)
}

/// Whether the gaps between the grid's runs of blocks are, on average, small.
pub(super) fn is_dense(grid: &Grid) -> bool {
    let (span, runs) = (grid.span(), grid.runs());
    span.end - span.start
        <= (runs.blocks() as u64).saturating_mul(runs.block_bytes as u64 + SMALL_GAP)
}
