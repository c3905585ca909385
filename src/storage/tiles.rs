//! Tiles: the row-major bytes of one tensor, stored as boxes in separate extents.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::read_at::VisitInput;
use super::{Buffer, ReadAt};
use crate::dtype::{DType, element_count};
use crate::error::{Result, bail};
use crate::kernel::Grid;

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

    /// If opening a tile would wait for another machine: the bytes that opening it and reading
    /// `ranges` of it will probably take, so that they can be asked for with those of other tiles.
    fn guess(
        &self,
        _tile: usize,
        _ranges: &[Range<u64>],
    ) -> Option<(&Buffer<'static>, Vec<Range<u64>>)> {
        None
    }
}

/// Bytes that are consecutive both in the whole tensor and in one tile.
pub(crate) struct Run {
    pub tile: usize,
    /// Counted from the start of the tile.
    pub bytes: Range<u64>,
}

/// How a tensor is cut into tiles.
pub(crate) enum Tiling {
    /// Along the first axis: the byte at which each tile starts, and at which the last one ends.
    Rows(Vec<u64>),
    Boxes(Boxes),
}

impl Tiling {
    /// Tiles of so many rows each, which may be none. The tensor's length fits an `isize`.
    pub fn rows(row_bytes: usize, rows: impl IntoIterator<Item = usize>) -> Self {
        let ends = rows.into_iter().scan(0, |end, rows| {
            *end += rows as u64 * row_bytes as u64;
            Some(*end)
        });
        Self::Rows([0].into_iter().chain(ends).collect())
    }

    /// Tiles that are boxes, each a range of every axis, in any order. Fails unless they cover each
    /// element exactly once, and says where with `describe`, which is given a box's number. Empty
    /// boxes are never opened.
    pub fn boxes(
        dtype: DType,
        shape: &[usize],
        boxes: &[impl AsRef<[Range<usize>]>],
        describe: impl Fn(usize) -> String,
    ) -> Result<Self> {
        let boxes: Vec<&[Range<usize>]> = boxes.iter().map(AsRef::as_ref).collect();
        let fits =
            |(range, &len): (&Range<usize>, &usize)| range.start <= range.end && range.end <= len;
        let is_outside =
            |b: &&[Range<usize>]| b.len() != shape.len() || !b.iter().zip(shape).all(fits);
        if let Some(outside) = boxes.iter().position(is_outside) {
            bail!(Malformed, "{} lies outside the shape {shape:?}", describe(outside));
        }
        if dtype.byte_len(element_count(shape)?)? == 0 {
            return Ok(Self::Rows(vec![0]));
        }
        let filled = (0..boxes.len()).filter(|&tile| !boxes[tile].iter().any(Range::is_empty));
        let filled: Vec<usize> = filled.collect();
        let is_cut =
            |&axis: &usize| filled.iter().any(|&tile| boxes[tile][axis].len() < shape[axis]);
        let last = (0..shape.len()).rfind(is_cut).unwrap_or(0);
        let mut sweep = Sweep {
            dtype,
            boxes: &boxes,
            slab: shape.iter().map(|&len| 0..len).collect(),
            last,
            inner: shape.iter().skip(last + 1).product(),
            // Grids and nested grids list each box once for each axis.
            budget: 16 * boxes.len() * (last + 1) + (1 << 18),
            describe: &describe,
        };
        let lens = (0..=last).map(|axis| sweep.scaled(axis, range_of(&sweep.slab, axis).end));
        let lens = lens.collect::<Result<Vec<_>>>()?;
        let mut index = sweep.slabs(0, filled)?;
        if last == 0 && index.tiles.iter().copied().eq(0..index.tiles.len()) {
            index.starts.push(lens[0]);
            return Ok(Self::Rows(index.starts));
        }
        let mut ranges = Vec::with_capacity(boxes.len() * (last + 1));
        for (one, axis) in boxes.iter().flat_map(|one| (0..=last).map(move |axis| (one, axis))) {
            let Range { start, end } = range_of(one, axis);
            ranges.push(sweep.scaled(axis, start)?..sweep.scaled(axis, end)?);
        }
        Ok(Self::Boxes(Boxes { lens, ranges, index }))
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Rows(starts) => starts[starts.len() - 1],
            Self::Boxes(boxes) => boxes.lens.iter().product(),
        }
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
        match self {
            Self::Rows(starts) => {
                let tile = starts.partition_point(|&start| start <= offset) - 1;
                Run { tile, bytes: offset - starts[tile]..starts[tile + 1] - starts[tile] }
            }
            Self::Boxes(boxes) => boxes.run_from(offset),
        }
    }
}

/// Boxes over the axes up to the last one that is cut, which is measured in bytes.
pub(crate) struct Boxes {
    lens: Vec<u64>,
    /// For each tile in turn, a range of each axis.
    ranges: Vec<Range<u64>>,
    index: Slabs,
}

/// One axis, cut wherever a box starts.
#[derive(Default)]
struct Slabs {
    starts: Vec<u64>,
    /// The next axis within each slab, unless this is the last axis.
    inner: Vec<Slabs>,
    /// On the last axis, the tile that each slab is.
    tiles: Vec<usize>,
}

type Point = SmallVec<[u64; 4]>;

impl Boxes {
    /// If the blocks at `offset`, repeated by each `(len, stride)`, all lie in one tile, gives the
    /// run of the first block, and changes the strides to those within the tile.
    pub fn fit(
        &self,
        offset: u64,
        block: u64,
        lens: &[usize],
        strides: &mut [isize],
    ) -> Option<Run> {
        let (first, run) = (self.point(offset), self.run_from(offset));
        // How far the blocks may still reach along each axis, backward and forward.
        let room = self.of(run.tile).iter().zip(&first);
        let mut room: Vec<_> =
            room.map(|(range, at)| (at - range.start, range.end - 1 - at)).collect();
        room.last_mut()?.1 = (run.bytes.end - run.bytes.start).checked_sub(block)?;
        for (&len, stride) in lens.iter().zip(strides).filter(|(len, _)| **len > 1) {
            let second = self.point(offset.wrapping_add_signed(*stride as i64));
            for ((back, forth), (&from, &to)) in room.iter_mut().zip(first.iter().zip(&second)) {
                let side = if to < from { back } else { forth };
                *side = side.checked_sub(to.abs_diff(from).checked_mul(len as u64 - 1)?)?;
            }
            *stride = self.offset_in(run.tile, &second).wrapping_sub(run.bytes.start) as isize;
        }
        Some(run)
    }

    fn run_from(&self, offset: u64) -> Run {
        let (point, mut slabs) = (self.point(offset), &self.index);
        let slab = |slabs: &Slabs, at| slabs.starts.partition_point(|&start| start <= at) - 1;
        let last = point.len() - 1;
        for &at in &point[..last] {
            slabs = &slabs.inner[slab(slabs, at)];
        }
        let tile = slabs.tiles[slab(slabs, point[last])];
        let start = self.offset_in(tile, &point);
        Run { tile, bytes: start..start + self.of(tile)[last].end - point[last] }
    }

    fn of(&self, tile: usize) -> &[Range<u64>] {
        &self.ranges[tile * self.lens.len()..][..self.lens.len()]
    }

    fn point(&self, mut offset: u64) -> Point {
        let mut point = Point::from_elem(0, self.lens.len());
        for (at, len) in point.iter_mut().zip(&self.lens).skip(1).rev() {
            (*at, offset) = (offset % len, offset / len);
        }
        point[0] = offset;
        point
    }

    fn offset_in(&self, tile: usize, point: &[u64]) -> u64 {
        let step = |offset, (range, at): (&Range<u64>, _)| {
            offset * (range.end - range.start) + at - range.start
        };
        self.of(tile).iter().zip(point).fold(0, step)
    }
}

/// A scalar is taken to have one axis, of length one.
fn range_of(ranges: &[Range<usize>], axis: usize) -> Range<usize> {
    ranges.get(axis).cloned().unwrap_or(0..1)
}

/// Sweeps each axis in turn, to index boxes and to check that they fill the tensor.
struct Sweep<'a> {
    dtype: DType,
    boxes: &'a [&'a [Range<usize>]],
    /// The part of the tensor that is being swept.
    slab: Vec<Range<usize>>,
    /// The last axis that is cut, and the elements in one step of it.
    last: usize,
    inner: usize,
    /// How many more times a box may be listed. Boxes that are no grid could take quadratic time.
    budget: usize,
    describe: &'a dyn Fn(usize) -> String,
}

impl Sweep<'_> {
    fn scaled(&self, axis: usize, at: usize) -> Result<u64> {
        if axis == self.last { self.dtype.byte_len(at * self.inner) } else { Ok(at as u64) }
    }

    /// Indexes `tiles`, which share a slab of each earlier axis.
    fn slabs(&mut self, axis: usize, mut tiles: Vec<usize>) -> Result<Slabs> {
        let (boxes, len) = (self.boxes, range_of(&self.slab, axis).end);
        let range = |tile: usize| range_of(boxes[tile], axis);
        tiles.sort_by_key(|&tile| range(tile).start);
        let (mut waiting, mut open) = (tiles.into_iter().peekable(), Vec::new());
        let (mut slabs, mut at) = (Slabs::default(), 0);
        while at < len {
            open.retain(|&tile| range(tile).end > at);
            open.extend(std::iter::from_fn(|| waiting.next_if(|&tile| range(tile).start == at)));
            let Some(left) = self.budget.checked_sub(open.len()) else {
                bail!(Unsupported, "its chunks are cut too irregularly to be indexed");
            };
            self.budget = left;
            let next_start = waiting.peek().map_or(len, |&tile| range(tile).start);
            let end = open.iter().map(|&tile| range(tile).end).fold(next_start, usize::min);
            self.narrow(axis, at..end);
            match open[..] {
                [] => bail!(Malformed, "its chunks leave a hole at {:?}", self.slab),
                _ if axis < self.last => slabs.inner.push(self.slabs(axis + 1, open.clone())?),
                [tile] => slabs.tiles.push(tile),
                [one, other, ..] => {
                    let (one, other) = ((self.describe)(one), (self.describe)(other));
                    bail!(Malformed, "{one} overlaps {other}")
                }
            }
            slabs.starts.push(self.scaled(axis, at)?);
            at = end;
        }
        self.narrow(axis, 0..len);
        Ok(slabs)
    }

    fn narrow(&mut self, axis: usize, range: Range<usize>) {
        if let Some(slab) = self.slab.get_mut(axis) {
            *slab = range;
        }
    }
}

/// The row-major, little-endian bytes of a tensor that is stored as tiles.
pub(crate) struct Tiled {
    pub tiling: Tiling,
    pub tiles: Box<dyn Tiles>,
    /// Tiles meet only at multiples of this.
    pub block_bytes: usize,
}

impl ReadAt for Tiled {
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
        match self.tiling {
            Tiling::Rows(_) => (self.tiling.runs(range))
                .try_for_each(|Run { tile, bytes }| self.visit_tile(tile, &[bytes], visit)),
            Tiling::Boxes(_) => self.visit_runs([range].into_iter(), visit),
        }
    }
}

impl Tiled {
    /// Whether `grid` is to be read run by run, however short they are. The gaps of a box are other
    /// tiles, which need not be opened, and may be on another machine.
    pub fn skips_gaps_of(&self, grid: &Grid) -> bool {
        const WIDE_GAP: u64 = 64;
        let span = grid.span();
        matches!(self.tiling, Tiling::Boxes(_))
            && (grid.runs().block_bytes > grid.block_bytes
                || (span.end - span.start) / WIDE_GAP >= grid.blocks() as u64)
    }

    /// Visits the stored bytes that a read of `grid` takes.
    pub fn for_each_input_of(&self, grid: &Grid, visit: VisitInput<'_>) -> Result<()> {
        if grid.is_dense() && !self.skips_gaps_of(grid) {
            return self.for_each_input(grid.span(), visit);
        }
        let runs = grid.runs();
        self.visit_runs(runs.offsets().map(|start| start..start + runs.block_bytes as u64), visit)
    }

    /// Boxes take turns row by row, so their runs are merged, for a band of rows at a time.
    fn visit_runs(
        &self,
        ranges: impl Iterator<Item = Range<u64>>,
        visit: VisitInput<'_>,
    ) -> Result<()> {
        const BAND_BYTES: u64 = 32 << 20;
        const SMALL_GAP: u64 = 4096;
        let mut runs = ranges.flat_map(|range| self.tiling.runs(range)).peekable();
        while runs.peek().is_some() {
            let (mut band, mut cost) = (BTreeMap::<_, Vec<Range<u64>>>::new(), 0);
            while cost < BAND_BYTES
                && let Some(Run { tile, bytes }) = runs.next()
            {
                cost += (bytes.end - bytes.start).max(size_of::<Run>() as u64);
                let known = band.entry(tile).or_default();
                match known.last_mut() {
                    Some(last)
                        if bytes.start <= last.end + SMALL_GAP
                            && last.start <= bytes.end + SMALL_GAP =>
                    {
                        *last = last.start.min(bytes.start)..last.end.max(bytes.end);
                    }
                    _ => known.push(bytes),
                }
            }
            band.into_iter().try_for_each(|(tile, all)| self.visit_tile(tile, &all, visit))?;
        }
        Ok(())
    }

    fn visit_tile(&self, tile: usize, ranges: &[Range<u64>], visit: VisitInput<'_>) -> Result<()> {
        if let Some((buffer, guessed)) = self.tiles.guess(tile, ranges) {
            return guessed.into_iter().try_for_each(|range| visit(buffer, range));
        }
        let Extent { buffer, start, .. } = self.tiles.extent(tile)?;
        ranges.iter().try_for_each(|range| visit(&buffer, start + range.start..start + range.end))
    }
}

#[cfg(test)]
mod tests;
