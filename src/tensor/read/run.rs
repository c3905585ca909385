//! Running a read: runs of bytes are shared among threads, found in their tiles, and converted.

use std::ops::Range;

use crate::error::Result;
use crate::kernel::{self, Conversion, Grid, LINE_BYTES, pool};
use crate::storage::{Buffer, Extent, ReadAt, Route, Run, Tiled, zeroed_vec};

/// Bytes on their way to a conversion are read this many at a time, so that they stay cached.
const STAGED_BYTES: usize = 256 << 10;

/// How many tiles one thread keeps open, so that threads do not contend for them at every row.
const OPEN_TILES: usize = 256;

/// Converts `count` runs of whole blocks, one after another, into `out`.
pub(super) fn copy_runs(
    buffer: &Buffer<'_>,
    count: usize,
    run: impl Fn(usize) -> Range<u64> + Sync,
    conversion: Conversion,
    mut out: &mut [u8],
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    // However short a run is, finding it costs a cache line.
    let job_cost = out.len().max(count.saturating_mul(LINE_BYTES));
    let most = pool::task_bytes(job_cost).next_multiple_of(conversion.input_block_bytes()) as u64;
    let (mut next, mut done) = (0, 0);
    let tasks = std::iter::from_fn(|| {
        let (first, skip, mut bytes, mut cost) = (next, done, 0, 0);
        while next < count && cost < most {
            let left = len(&run(next)) - done;
            let taken = left.min(most);
            (bytes, cost) = (bytes + taken, cost + taken.max(LINE_BYTES as u64));
            (next, done) = if taken == left { (next + 1, 0) } else { (next, done + taken) };
        }
        let out = out.split_off_mut(..conversion.output_len(bytes as usize));
        (cost > 0).then(|| (first, skip, bytes, out.expect("the output has room for every run")))
    });
    pool::try_for_each(job_cost as u64, tasks, |(first, mut skip, mut left, mut out)| {
        let runs = (first..count).map(&run).map_while(move |run| {
            let start = run.start + std::mem::take(&mut skip);
            let taken = (left > 0).then(|| left.min(run.end - start))?;
            left -= taken;
            Some(start..start + taken)
        });
        let transfer = |run| Transfer::new(0, run, conversion, &mut out);
        match (buffer, buffer.route()?) {
            (Buffer::Tiled(tiled), _) => copy_from_tiles(tiled, runs, conversion, out),
            (_, Route::Borrow(memory)) => {
                let sources = runs.clone().map(|run| &memory[run.start as usize..run.end as usize]);
                kernel::convert_slices(
                    sources,
                    runs.map(transfer).map(|transfer| transfer.out),
                    conversion,
                )
            }
            (_, route) => copy_transfers(&[route], &mut runs.map(transfer).collect(), conversion),
        }
    })
}

/// Reads one run of whole blocks from a blob that is not in memory.
pub(super) fn read_run(
    blob: &dyn ReadAt,
    run: Range<u64>,
    conversion: Conversion,
    out: &mut [u8],
) -> Result<()> {
    if conversion.is_identity() {
        return blob.read_at(run.start, out);
    }
    let block_bytes = conversion.input_block_bytes();
    let step = (STAGED_BYTES / block_bytes).max(1) * block_bytes;
    let mut stage = zeroed_vec(step.min(len(&run) as usize))?;
    let outs = out.chunks_mut(conversion.output_len(step));
    run.clone().step_by(step).zip(outs).try_for_each(|(start, out)| {
        let staged = &mut stage[..step.min((run.end - start) as usize)];
        blob.read_at(start, staged)?;
        kernel::read(
            staged,
            &Grid::contiguous(0, block_bytes, staged.len() / block_bytes),
            conversion,
            out,
        )
    })
}

/// A run in one of several blobs, and where it goes.
struct Transfer<'o> {
    blob: usize,
    bytes: Range<u64>,
    out: &'o mut [u8],
}

impl<'o> Transfer<'o> {
    /// Takes its share from the start of `out`.
    #[inline]
    fn new(blob: usize, bytes: Range<u64>, conversion: Conversion, out: &mut &'o mut [u8]) -> Self {
        let out = out.split_off_mut(..conversion.output_len(len(&bytes) as usize));
        Self { blob, bytes, out: out.expect("the output has room for every run") }
    }
}

fn copy_from_tiles(
    tiled: &Tiled,
    runs: impl Iterator<Item = Range<u64>>,
    conversion: Conversion,
    mut out: &mut [u8],
) -> Result<()> {
    let copy = |open: &[(usize, Extent<'_>)], transfers: &mut Vec<Transfer<'_>>| {
        let routes = open.iter().map(|(_, extent)| extent.buffer.route());
        copy_transfers(&routes.collect::<Result<Vec<_>>>()?, transfers, conversion)
    };
    let mut transfers = Vec::with_capacity(runs.size_hint().1.unwrap_or(0).min(4096));
    // By the low bits of a tile's number, where in `open` it was last put.
    let (mut open, mut places) = (Vec::<(usize, Extent<'_>)>::new(), [0u8; OPEN_TILES]);
    for run in runs {
        for Run { tile, bytes } in tiled.tiling.runs(run) {
            let mut place = usize::from(places[tile % OPEN_TILES]);
            if open.get(place).is_none_or(|(known, _)| *known != tile) {
                if open.len() == OPEN_TILES
                    || open.last().is_some_and(|(_, last)| last.is_transient)
                {
                    copy(&open, &mut transfers)?;
                    open.clear();
                }
                place = open.len();
                places[tile % OPEN_TILES] = place as u8;
                open.push((tile, tiled.tiles.extent(tile)?));
            }
            let start = open[place].1.start;
            transfers.push(Transfer::new(
                place,
                start + bytes.start..start + bytes.end,
                conversion,
                &mut out,
            ));
        }
    }
    copy(&open, &mut transfers)
}

/// Copies the transfers, and leaves the list empty.
fn copy_transfers(
    blobs: &[Route<'_, '_>],
    transfers: &mut Vec<Transfer<'_>>,
    conversion: Conversion,
) -> Result<()> {
    let in_memory = |transfer: &Transfer<'_>| match blobs[transfer.blob] {
        Route::Borrow(memory) => {
            memory.get(transfer.bytes.start as usize..transfer.bytes.end as usize)
        }
        Route::Read(_) => None,
    };
    if let Some(sources) = transfers.iter().map(in_memory).collect::<Option<Vec<_>>>() {
        let outs = transfers.drain(..).map(|transfer| transfer.out);
        return kernel::convert_slices(sources.into_iter(), outs, conversion);
    }
    // Runs that are neighbours in one blob take one read, even if they are apart in the output.
    transfers.sort_by_key(|transfer| transfer.blob);
    let follows = |a: &Transfer<'_>, b: &Transfer<'_>| {
        a.blob == b.blob
            && a.bytes.end == b.bytes.start
            && len(&a.bytes).max(len(&b.bytes)) < STAGED_BYTES as u64
    };
    for group in transfers.chunk_by_mut(follows) {
        let (blob, start) = (blobs[group[0].blob].blob(), group[0].bytes.start);
        if let [only] = group {
            read_run(blob, only.bytes.clone(), conversion, only.out)?;
            continue;
        }
        let staged = blob.read_vec(start, group[group.len() - 1].bytes.end - start)?;
        let source = |transfer: &Transfer<'_>| {
            &staged[(transfer.bytes.start - start) as usize..][..len(&transfer.bytes) as usize]
        };
        let sources: Vec<_> = group.iter().map(source).collect();
        kernel::convert_slices(
            sources.into_iter(),
            group.iter_mut().map(|transfer| &mut *transfer.out),
            conversion,
        )?;
    }
    transfers.clear();
    Ok(())
}

#[inline]
fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}
