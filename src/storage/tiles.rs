//! Tiles: the row-major bytes of one tensor, stored in separate extents.

use std::borrow::Cow;
use std::ops::Range;

use super::blob::VisitInput;
use super::{Blob, Buffer};
use crate::error::Result;

/// Where a tile's elements are: row-major and little-endian, from `start`.
#[derive(Clone)]
pub(crate) struct Extent<'t> {
    pub buffer: Cow<'t, Buffer<'static>>,
    pub start: u64,
    /// Its file was opened beyond a cap, so it must be read and dropped, and never lent out.
    pub is_transient: bool,
}

impl<'t> Extent<'t> {
    pub fn new(buffer: Cow<'t, Buffer<'static>>, start: u64) -> Self {
        Self { buffer, start, is_transient: false }
    }
}

/// Opens tiles by number. It is asked at each use, from any thread, so it caches what is costly.
pub(crate) trait Tiles: Send + Sync {
    fn extent(&self, tile: usize) -> Result<Extent<'_>>;
}

/// Bytes that are consecutive both in the whole tensor and in one tile.
pub(crate) struct Run {
    pub tile: usize,
    /// Counted from the start of the tile.
    pub bytes: Range<u64>,
}

/// How a tensor is cut into tiles: along the first axis. Readers know it only by its
/// [`runs`](Self::runs), so another kind of cut would change nothing outside this type.
pub(crate) struct Tiling {
    /// The byte at which each tile starts, and at which the last one ends.
    starts: Vec<u64>,
}

impl Tiling {
    /// Tiles of so many rows each, which may be none. The tensor's length fits an `isize`.
    pub fn rows(row_bytes: usize, rows: impl IntoIterator<Item = usize>) -> Self {
        let ends = rows.into_iter().scan(0, |end, rows| {
            *end += rows as u64 * row_bytes as u64;
            Some(*end)
        });
        Self { starts: [0].into_iter().chain(ends).collect() }
    }

    pub fn len(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    /// Cuts `range`, which lies within the tensor, wherever it passes from one tile to another.
    #[inline]
    pub fn runs(&self, mut range: Range<u64>) -> impl Iterator<Item = Run> {
        std::iter::from_fn(move || {
            let Run { tile, bytes } = (!range.is_empty()).then(|| self.run_from(range.start))?;
            let len = (bytes.end - bytes.start).min(range.end - range.start);
            range.start += len;
            Some(Run { tile, bytes: bytes.start..bytes.start + len })
        })
    }

    /// All of `range` as one run, if it is one.
    pub fn single_run(&self, range: Range<u64>) -> Option<Run> {
        let len = range.end - range.start;
        self.runs(range).next().filter(|run| run.bytes.end - run.bytes.start == len)
    }

    #[inline]
    fn run_from(&self, offset: u64) -> Run {
        let starts = &self.starts;
        let tile = starts.partition_point(|&start| start <= offset) - 1;
        Run { tile, bytes: offset - starts[tile]..starts[tile + 1] - starts[tile] }
    }
}

/// The row-major, little-endian bytes of a tensor that is stored as tiles.
pub(crate) struct Tiled {
    pub tiling: Tiling,
    pub tiles: Box<dyn Tiles>,
    /// Tiles meet only at multiples of this.
    pub block_bytes: usize,
}

impl Blob for Tiled {
    fn len(&self) -> u64 {
        self.tiling.len()
    }

    fn read_within(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        self.tiling.runs(offset..offset + out.len() as u64).try_for_each(|Run { tile, bytes }| {
            let (extent, len) = (self.tiles.extent(tile)?, (bytes.end - bytes.start) as usize);
            let out = out.split_off_mut(..len).expect("the runs add up to the range");
            extent.buffer.reader()?.read_at(extent.start + bytes.start, out)
        })
    }

    fn for_each_input(&self, range: Range<u64>, visit: VisitInput<'_>) -> Result<()> {
        self.tiling.runs(range).try_for_each(|Run { tile, bytes }| {
            let Extent { buffer, start, .. } = self.tiles.extent(tile)?;
            visit(&buffer, start + bytes.start..start + bytes.end)
        })
    }
}
