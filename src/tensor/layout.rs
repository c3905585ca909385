//! The arithmetic of shapes and strides.

use std::fmt;
use std::ops::{Bound, Range};

use smallvec::SmallVec;

use crate::dtype::{ByteOrder, DType, element_count};
use crate::error::{Result, bail, error};
use crate::kernel::{Axis, Grid};

/// One number for each axis. Ordinary ranks need no allocation.
pub(super) type PerAxis<T> = SmallVec<[T; 6]>;

/// Where each element of a tensor lies in some bytes.
///
/// A layout upholds these, and every change to one keeps within the bytes that it had:
/// 1. The element count and the length in bytes fit an `isize`.
/// 2. Strides count bytes or, for dtypes whose elements have no address, elements.
/// 3. No block is split, so the layout is always a [`Grid`] of whole blocks.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    dtype: DType,
    byte_order: ByteOrder,
    shape: PerAxis<usize>,
    strides: PerAxis<isize>,
    /// Where the first element starts, in bytes.
    offset: u64,
}

/// `SmallVec` clones one item at a time, which would be much of the cost of taking a row.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        let (shape, strides) =
            (PerAxis::from_slice(&self.shape), PerAxis::from_slice(&self.strides));
        Self { shape, strides, ..*self }
    }
}

impl Layout {
    /// Row-major and native-order, from byte zero.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        if isize::try_from(dtype.byte_len(element_count(shape)?)?).is_err() {
            bail!(ShapeMismatch, "{dtype} {shape:?} has more bytes than can be addressed");
        }
        let (strides, shape) = (row_major(dtype, shape), PerAxis::from_slice(shape));
        Ok(Self { dtype, byte_order: ByteOrder::NATIVE, shape, strides, offset: 0 })
    }

    /// The caller has checked that the strides keep within the bytes, and split no block.
    pub fn with_strides(mut self, strides: &[isize]) -> Self {
        if self.len() > 0 {
            self.strides.copy_from_slice(strides);
        }
        self
    }

    pub fn with_byte_order(self, byte_order: ByteOrder) -> Self {
        let byte_order = if self.dtype.has_byte_order() { byte_order } else { ByteOrder::NATIVE };
        Self { byte_order, ..self }
    }

    pub fn at(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// The same layout over bytes that start `skipped` later.
    pub fn skipping(self, skipped: u64) -> Self {
        Self { offset: self.offset - skipped, ..self }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn byte_order(&self) -> ByteOrder {
        self.byte_order
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn byte_len(&self) -> usize {
        self.len() / self.dtype.block_elements() * self.dtype.block_bytes()
    }

    pub fn grid(&self) -> Grid {
        self.try_grid().expect("a layout splits no block")
    }

    pub fn span(&self) -> Range<u64> {
        match self.dtype.size() {
            Some(size) if self.len() > 0 => Axis::span(self.offset, size, self.axes()),
            _ => self.grid().span(),
        }
    }

    /// The span as indices of the memory that this lies within. An empty one may claim any place.
    pub fn byte_span(&self) -> Range<usize> {
        let span = self.span();
        if span.is_empty() { 0..0 } else { span.start as usize..span.end as usize }
    }

    /// Whether two elements might share bytes, as they do through a zero stride.
    pub fn may_overlap_itself(&self) -> bool {
        let grid = self.grid();
        let mut axes = PerAxis::from_slice(grid.axes());
        axes.sort_unstable_by_key(|axis| axis.stride.unsigned_abs());
        let mut reach = grid.block_bytes;
        axes.iter().filter(|axis| axis.len > 0).any(|axis| {
            let overlaps = axis.stride.unsigned_abs() < reach;
            reach += axis.stride.unsigned_abs() * (axis.len - 1);
            overlaps
        })
    }

    pub fn axis_len(&self, axis: usize) -> Result<usize> {
        let len = self.shape.get(axis).copied();
        len.ok_or_else(|| error!(OutOfBounds, "there is no axis {axis} in shape {:?}", self.shape))
    }

    /// A negative step walks the range from its end.
    pub fn slice(
        &self,
        axis: usize,
        range: (Bound<usize>, Bound<usize>),
        step: isize,
    ) -> Result<Self> {
        let len = self.axis_len(axis)?;
        let start = match range.0 {
            Bound::Included(start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.1 {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len {
            bail!(OutOfBounds, "range {start}..{end} does not fit axis {axis}, of length {len}");
        }
        let mut cut = Cut::of(self);
        cut.step(axis, start..end, step)?;
        cut.finish()
    }

    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let len = self.axis_len(axis)?;
        if index >= len {
            bail!(OutOfBounds, "index {index} is outside axis {axis}, of length {len}");
        }
        let mut cut = Cut::of(self);
        cut.select(axis, index);
        cut.finish()
    }

    pub fn split(&self, axis: usize, rank: usize, ranks: usize) -> Result<Self> {
        let len = self.axis_len(axis)?;
        if rank >= ranks {
            bail!(OutOfBounds, "there is no rank {rank} among {ranks}");
        }
        // Shares of the last axis are whole blocks.
        let block = self.dtype.block_elements();
        let unit =
            if axis + 1 == self.shape.len() && len.is_multiple_of(block) { block } else { 1 };
        let (share, extra) = (len / unit / ranks, len / unit % ranks);
        let start = |rank: usize| (rank * share + rank.min(extra)) * unit;
        self.slice(axis, (Bound::Included(start(rank)), Bound::Excluded(start(rank + 1))), 1)
    }

    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.axis_len(a.max(b))?;
        let mut axes: PerAxis<usize> = (0..self.shape.len()).collect();
        axes.swap(a, b);
        self.permute(&axes)
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            bail!(InvalidInput, "{axes:?} does not name each axis of {:?} once", self.shape);
        }
        let shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        let strides = axes.iter().map(|&axis| self.strides[axis]).collect();
        Self { shape, strides, ..*self }.checked()
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let (had, wanted) = (self.len(), element_count(shape)?);
        if had != wanted {
            bail!(ShapeMismatch, "{:?} has {had} elements, but {shape:?} has {wanted}", self.shape);
        }
        let mut strides = row_major(self.dtype, shape);
        // Each new axis must be carved from one run of evenly spaced elements.
        let runs = Grid::new(0, 1, self.axes());
        let mut runs = runs.axes().iter().rev().copied();
        let mut run = Axis { len: 1, stride: 0 };
        for (&len, stride) in
            shape.iter().zip(&mut strides).rev().filter(|(len, _)| **len > 1 && had > 0)
        {
            if run.len == 1 {
                run = runs.next().expect("the element counts are equal");
            }
            if !run.len.is_multiple_of(len) {
                let Self { shape: from, strides, .. } = self;
                bail!(
                    WouldCopy,
                    "{from:?} with strides {strides:?} cannot become {shape:?} without a copy"
                );
            }
            *stride = run.stride;
            run = Axis { len: run.len / len, stride: run.stride.wrapping_mul(len as isize) };
        }
        Ok(Self { shape: shape.into(), strides, ..*self })
    }

    pub fn reinterpret(&self, dtype: DType) -> Result<Self> {
        let from = self.dtype;
        let block = |dtype: DType| (dtype.block_elements(), dtype.block_bytes());
        if block(from) == block(dtype) {
            return Ok(Self { dtype, ..self.clone() }.with_byte_order(self.byte_order));
        }
        let (&row, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        if row > 1 && self.len() > 0 && self.strides[outer.len()] != unit(from) {
            bail!(WouldCopy, "{from} can be seen as {dtype} only when its last axis is contiguous");
        }
        let row_bytes = from.byte_len(row)?;
        let to_bytes = dtype.block_bytes() as u64;
        if to_bytes == 0 || !row_bytes.is_multiple_of(to_bytes) {
            bail!(
                ShapeMismatch,
                "a last axis of {row_bytes} bytes is no multiple of {dtype}'s {to_bytes}"
            );
        }
        let row = usize::try_from(row_bytes / to_bytes).unwrap_or(usize::MAX);
        let shape: PerAxis<usize> =
            outer.iter().copied().chain([row.saturating_mul(dtype.block_elements())]).collect();
        let mut layout = Self::contiguous(dtype, &shape)?.at(self.offset);
        for axis in (0..outer.len()).filter(|&axis| outer[axis] > 1 && self.len() > 0) {
            let bytes = stride_in_bytes(from, self.strides[axis]);
            let stride = bytes.and_then(|bytes| stride_from_bytes(dtype, bytes));
            layout.strides[axis] = stride.ok_or_else(|| layout.splits_a_block())?;
        }
        Ok(layout.with_byte_order(self.byte_order))
    }

    /// One step along the first axis, and the bytes from each step to the next.
    pub fn rows(&self) -> Result<(Self, isize)> {
        if self.shape.is_empty() {
            bail!(ShapeMismatch, "a scalar has no rows");
        }
        let row =
            Self { shape: self.shape[1..].into(), strides: self.strides[1..].into(), ..*self };
        let stride = if self.shape[0] > 1 && self.len() > 0 { self.strides[0] } else { 0 };
        let stride = stride_in_bytes(self.dtype, stride).ok_or_else(|| row.splits_a_block())?;
        Ok((row.checked()?, stride))
    }

    pub fn describe(&self, what: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(what)
            .field("dtype", &self.dtype)
            .field("shape", &self.shape)
            .field("strides", &self.strides)
            .field("byte_order", &self.byte_order)
            .finish_non_exhaustive()
    }

    fn axes(&self) -> impl Iterator<Item = Axis> {
        self.shape.iter().zip(&self.strides).map(|(&len, &stride)| Axis { len, stride })
    }

    fn try_grid(&self) -> Option<Grid> {
        let (elements, bytes) = (self.dtype.block_elements(), self.dtype.block_bytes());
        if elements == 1 || self.len() == 0 {
            return Some(Grid::new(self.offset, bytes, self.axes()));
        }
        let runs = Grid::new(0, 1, self.axes()).runs();
        let in_bytes =
            |axis: &Axis| Some(Axis { stride: stride_in_bytes(self.dtype, axis.stride)?, ..*axis });
        let mut axes: PerAxis<Axis> = runs.axes().iter().map(in_bytes).collect::<Option<_>>()?;
        axes.push(Axis { len: runs.block_bytes / elements, stride: bytes as isize });
        runs.block_bytes.is_multiple_of(elements).then(|| Grid::new(self.offset, bytes, axes))
    }

    fn checked(self) -> Result<Self> {
        match self.dtype.size().is_some() || self.try_grid().is_some() {
            true => Ok(self),
            false => Err(self.splits_a_block()),
        }
    }

    #[cold]
    fn splits_a_block(&self) -> crate::Error {
        let (dtype, block) = (self.dtype, self.dtype.block_elements());
        error!(
            ShapeMismatch,
            "that would split a block: {dtype} is stored in blocks of {block} elements"
        )
    }
}

/// A layout that is being narrowed. It may split blocks on the way, so long as its end does not.
pub(super) struct Cut {
    layout: Layout,
    /// How far the first element has moved, in the unit of the strides.
    shift: isize,
}

impl Cut {
    pub fn of(layout: &Layout) -> Self {
        Self { layout: layout.clone(), shift: 0 }
    }

    /// `range` lies within the axis.
    pub fn step(&mut self, axis: usize, range: Range<usize>, step: isize) -> Result<()> {
        if step == 0 {
            bail!(InvalidInput, "a slice's step cannot be zero");
        }
        let len = range.len().div_ceil(step.unsigned_abs());
        if len > 0 {
            self.advance(axis, if step > 0 { range.start } else { range.end - 1 });
        }
        if len > 1 {
            self.layout.strides[axis] = self.layout.strides[axis].wrapping_mul(step);
        }
        self.layout.shape[axis] = len;
        Ok(())
    }

    /// `index` lies within the axis.
    pub fn select(&mut self, axis: usize, index: usize) {
        self.advance(axis, index);
        self.layout.shape.remove(axis);
        self.layout.strides.remove(axis);
    }

    pub fn insert_axis(&mut self, axis: usize) {
        self.layout.shape.insert(axis, 1);
        self.layout.strides.insert(axis, 0);
    }

    pub fn finish(self) -> Result<Layout> {
        let Self { mut layout, shift } = self;
        // An empty tensor stays where its parent began, which is surely within the bytes.
        if layout.len() == 0 {
            layout.strides = row_major(layout.dtype, &layout.shape);
            return Ok(layout);
        }
        let bytes = stride_in_bytes(layout.dtype, shift).ok_or_else(|| layout.splits_a_block())?;
        layout.offset = layout.offset.wrapping_add_signed(bytes as i64);
        layout.checked()
    }

    // Only the strides of an empty tensor can wrap, and `finish` discards those.
    fn advance(&mut self, axis: usize, steps: usize) {
        self.shift =
            self.shift.wrapping_add(self.layout.strides[axis].wrapping_mul(steps as isize));
    }
}

/// The stride from one element to its neighbour.
fn unit(dtype: DType) -> isize {
    dtype.size().unwrap_or(1) as isize
}

fn row_major(dtype: DType, shape: &[usize]) -> PerAxis<isize> {
    let mut strides = PerAxis::from_elem(0, shape.len());
    let mut next = unit(dtype);
    for (stride, &len) in strides.iter_mut().zip(shape).rev() {
        *stride = next;
        next = next.saturating_mul(len.max(1) as isize);
    }
    strides
}

fn stride_in_bytes(dtype: DType, stride: isize) -> Option<isize> {
    match dtype.block_elements() as isize {
        1 => Some(stride),
        block => (stride % block == 0).then(|| stride / block * dtype.block_bytes() as isize),
    }
}

fn stride_from_bytes(dtype: DType, bytes: isize) -> Option<isize> {
    let block_bytes = dtype.block_bytes() as isize;
    match dtype.block_elements() as isize {
        1 => Some(bytes),
        block if bytes % block_bytes == 0 => (bytes / block_bytes).checked_mul(block),
        _ => None,
    }
}
