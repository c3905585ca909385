//! The two kinds of computed `f32` tensor that every scheme is built from: [`unpack`] gives packed
//! codes their values, and [`blockwise`] applies one number, such as a scale, to each block.
//!
//! Their inputs are any tensors, so a scheme that is stored by columns passes it [`transposed`].

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;

use crate::dtype::{ByteOrder, DType};
use crate::error::{Result, bail};
use crate::kernel::scaled::{self, Codebook, Operator};
use crate::storage::zeroed_vec;
use crate::tensor::{Compute, Tensor};

/// As the length of a block: all of an axis.
pub(super) const WHOLE: usize = usize::MAX;

/// So many elements go through every step before the next ones start, and stay cached meanwhile.
const PATCH_ELEMENTS: usize = 64 << 10;

/// Where codes lie in the words, of 8 or 32 bits, that hold them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// Each row is a stream of codes of so many bits, from the low end of each word.
    Rows(usize),
    /// Each row is bytes of two codes, the first in the high half.
    HighNibbleFirst,
    /// Each column is a stream like that of [`Rows`](Self::Rows), in 32-bit words.
    Columns(usize),
    /// Like `Columns(4)`, but a word holds its four even codes and then its four odd ones.
    InterleavedColumns,
}

impl Packing {
    fn bits(self) -> usize {
        if let Self::Rows(bits) | Self::Columns(bits) = self { bits } else { 4 }
    }

    fn is_of_rows(self) -> bool {
        matches!(self, Self::Rows(_) | Self::HighNibbleFirst)
    }

    fn axis(self, rank: usize) -> usize {
        rank - if self.is_of_rows() { 1 } else { 2 }
    }

    /// The words that hold `codes`, from a word that starts with a code, and that code's number.
    fn words(self, codes: &Range<usize>, word_bits: usize) -> (Range<usize>, usize) {
        let (bits, word_bits) = (self.bits() as u128, word_bits as u128);
        let period = word_bits >> bits.trailing_zeros();
        let first = codes.start as u128 / period * period;
        let end = (codes.end as u128 * bits).div_ceil(word_bits);
        ((first * bits / word_bits) as usize..end as usize, first as usize)
    }
}

/// A tensor of `shape`, which has two axes or more, whose codes are packed in `words`.
pub(super) fn unpack(
    words: Tensor,
    packing: Packing,
    codebook: Codebook,
    shape: &[usize],
) -> Result<Tensor> {
    let word_bits = match words.dtype() {
        DType::I32 | DType::U32 => 32,
        DType::I8 | DType::U8 if packing.is_of_rows() => 8,
        other => bail!(Malformed, "its dtype is {other}, which cannot hold this scheme's codes"),
    };
    let (axis, mut wanted) = (packing.axis(shape.len()), shape.to_vec());
    wanted[axis] = packing.words(&(0..shape[axis]), word_bits).0.end;
    if words.shape() != wanted {
        let (bits, found) = (packing.bits(), words.shape());
        bail!(Malformed, "{shape:?} codes of {bits} bits pack into {wanted:?}, not {found:?}");
    }
    let unpacked = Unpacked { words, word_bits, packing, codebook, shape: shape.into() };
    Tensor::computed(DType::F32, shape, 1, unpacked)
}

struct Unpacked {
    words: Tensor,
    word_bits: usize,
    packing: Packing,
    codebook: Codebook,
    shape: Box<[usize]>,
}

impl Unpacked {
    /// The words of a patch, and how many codes before the patch's they start with.
    fn words_of(&self, patch: &Patch) -> Result<(Tensor, usize)> {
        let (axis, mut words) = (self.packing.axis(self.shape.len()), patch.clone());
        let (range, first) = self.packing.words(&patch.0[axis], self.word_bits);
        words.0[axis] = range;
        Ok((words.of(&self.words)?, patch.0[axis].start - first))
    }

    fn decode_rows(&self, patch: &Patch, out: &mut [u8]) -> Result<()> {
        let ((words, skip), width) = (self.words_of(patch)?, patch.columns().len());
        let mut bytes = zeroed_vec(words.byte_len())?;
        words.read_at(words.dtype(), 0, &mut bytes)?;
        let mut codes = zeroed_vec::<[u8; 8]>((skip + width).div_ceil(8))?;
        let rows = bytes.chunks(bytes.len() / patch.rows().len());
        for (row, out) in rows.zip(out.chunks_mut(4 * width)) {
            match self.packing {
                Packing::HighNibbleFirst => scaled::unpack_nibbles(row, [4, 0], &mut codes),
                packing => scaled::unpack(row, packing.bits(), &mut codes),
            }
            self.codebook.decode(&codes.as_flattened()[skip..][..width], out);
        }
        Ok(())
    }

    fn decode_columns(&self, patch: &Patch, out: &mut [u8]) -> Result<()> {
        let ((words, skip), width) = (self.words_of(patch)?, patch.columns().len());
        let mut read = zeroed_vec::<u32>(words.len())?;
        words.read_bytes_into(words.dtype(), bytemuck::cast_slice_mut(&mut read))?;
        let (mut codes, bits) = (zeroed_vec(width)?, self.packing.bits());
        for (row, out) in (skip..).zip(out.chunks_mut(4 * width)) {
            let first = bits
                * match self.packing {
                    Packing::InterleavedColumns => row / 8 * 8 + row % 8 / 2 + row % 2 * 4,
                    _ => row,
                };
            let words = [first, first + bits - 1].map(|bit| &read[bit / 32 * width..][..width]);
            scaled::extract(words, first % 32, bits, &mut codes);
            self.codebook.decode(&codes, out);
        }
        Ok(())
    }
}

impl Compute for Unpacked {
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let decode =
            if self.packing.is_of_rows() { Self::decode_rows } else { Self::decode_columns };
        for_each_patch(&self.shape, elements, out, |patch, out| decode(self, patch, out))
    }

    fn inputs(&self, elements: Range<usize>) -> Result<Vec<Tensor>> {
        Patch::around(&self.shape, elements).iter().map(|all| Ok(self.words_of(all)?.0)).collect()
    }
}

/// How a tensor is divided among its scales, or among its zero points.
#[derive(Clone)]
pub(super) struct Blocks {
    /// The length of a block along each axis. The last block of an axis may be shorter.
    pub lens: Vec<usize>,
    /// For each column, the number of its block, if columns are not simply taken in order.
    pub of_columns: Option<Tensor>,
}

impl Blocks {
    /// Blocks of so many rows and columns, in each matrix of a tensor of two axes or more.
    pub fn new(rank: usize, block: [usize; 2]) -> Self {
        Self { lens: std::iter::repeat_n(1, rank - 2).chain(block).collect(), of_columns: None }
    }

    pub fn single(rank: usize) -> Self {
        Self { lens: vec![WHOLE; rank], of_columns: None }
    }

    /// How many blocks lie along each axis of `shape`.
    pub fn grid(&self, shape: &[usize]) -> Vec<usize> {
        let count =
            |(&len, &block): (&usize, _)| if block == WHOLE { 1 } else { len.div_ceil(block) };
        shape.iter().zip(&self.lens).map(count).collect()
    }

    /// Whether there is one of `operands` for each block of `shape`. Writers differ in the axes of
    /// length one that they add or leave out.
    pub fn fit(&self, shape: &[usize], operands: &[usize]) -> bool {
        let (grid, is_long) = (self.grid(shape), |len: &&usize| **len != 1);
        match grid.len() == operands.len() {
            true => grid == operands,
            false => grid.iter().filter(is_long).eq(operands.iter().filter(is_long)),
        }
    }
}

/// `values`, of two axes or more, with one of `operands` applied to each of their `blocks`.
pub(super) fn blockwise(
    values: Tensor,
    operator: Operator,
    operands: Tensor,
    blocks: &Blocks,
) -> Result<Tensor> {
    let (shape, grid) = (values.shape().to_vec(), blocks.grid(values.shape()));
    if !blocks.fit(&shape, operands.shape()) {
        bail!(Malformed, "its shape is {:?}, but {shape:?} values need {grid:?}", operands.shape());
    }
    operands.conversion(DType::F32, operands.byte_order())?;
    let (operands, blocks) = (operands.reshape(&grid)?, blocks.clone());
    Tensor::computed(DType::F32, &shape, 1, Blockwise { values, operator, operands, blocks })
}

struct Blockwise {
    values: Tensor,
    operator: Operator,
    operands: Tensor,
    blocks: Blocks,
}

impl Blockwise {
    /// The blocks that a patch reaches into.
    fn blocks_of(&self, patch: &Patch) -> Patch {
        let blocks = |(at, len): (&Range<usize>, &usize)| at.start / len..(at.end - 1) / len + 1;
        let mut blocks = Patch(patch.0.iter().zip(&self.blocks.lens).map(blocks).collect());
        if self.blocks.of_columns.is_some() {
            let last = blocks.0.len() - 1;
            blocks.0[last] = 0..self.operands.shape()[last];
        }
        blocks
    }

    /// The block of each of the patch's columns, unless that is the one that it would be in order.
    fn reordered_columns(&self, patch: &Patch, width: usize) -> Result<Option<Vec<usize>>> {
        let Some(of_columns) = &self.blocks.of_columns else { return Ok(None) };
        let count = self.operands.shape()[patch.0.len() - 1];
        let numbers = of_columns.slice(0, patch.columns())?.to_vec::<i64>()?;
        if let Some(stray) = numbers.iter().find(|&&number| number as u64 >= count as u64) {
            bail!(Malformed, "its g_idx names group {stray}, but there are {count} groups");
        }
        let is_in_order = patch.columns().zip(&numbers).all(|(column, &number)| {
            column.wrapping_sub((number as usize).wrapping_mul(width)) < width
        });
        Ok((!is_in_order).then(|| numbers.into_iter().map(|number| number as usize).collect()))
    }

    fn compute_patch(&self, patch: &Patch, out: &mut [u8]) -> Result<()> {
        patch.of(&self.values)?.read_bytes_into(DType::F32, out)?;
        let (blocks, columns) = (self.blocks_of(patch), patch.columns());
        let &[.., height, width] = &self.blocks.lens[..] else { unreachable!("it has two axes") };
        let operands = blocks.of(&self.operands)?.to_vec::<f32>()?;
        let (reordered, mut gathered) = (self.reordered_columns(patch, width)?, Vec::new());
        for (row, out) in patch.rows().zip(out.chunks_mut(4 * columns.len())) {
            let (band, count) = (row / height - blocks.rows().start, blocks.columns().len());
            let operands = &operands[band * count..][..count];
            if let Some(numbers) = &reordered {
                gathered.clear();
                gathered.extend(numbers.iter().map(|&number| operands[number]));
                self.operator.apply(out, &gathered, 1, 0);
            } else {
                let reached = columns.start / width - blocks.columns().start..;
                self.operator.apply(out, &operands[reached], width, columns.start % width);
            }
        }
        Ok(())
    }
}

impl Compute for Blockwise {
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let shape = self.values.shape();
        for_each_patch(shape, elements, out, |patch, out| self.compute_patch(patch, out))
    }

    fn inputs(&self, elements: Range<usize>) -> Result<Vec<Tensor>> {
        let Some(all) = Patch::around(self.values.shape(), elements) else { return Ok(Vec::new()) };
        let read = [all.of(&self.values)?, self.blocks_of(&all).of(&self.operands)?];
        Ok(read.into_iter().chain(self.blocks.of_columns.clone()).collect())
    }
}

/// `stored` with its last two axes swapped, for reading a few rows at a time.
pub(super) fn transposed(stored: &Tensor) -> Result<Tensor> {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
    const BAND_BYTES: usize = 1 << 20;
    let rank = stored.shape().len();
    let view = stored.transpose(rank - 2, rank - 1)?;
    if view.as_ptr().is_some() || view.byte_len() == 0 {
        return Ok(view);
    }
    let row_bytes = view.dtype().byte_len(view.shape()[rank - 1])? as usize;
    let band_bytes = BAND_BYTES - BAND_BYTES % row_bytes.min(BAND_BYTES);
    let banded = Banded { view: view.clone(), band_bytes, id: NEXT_ID.fetch_add(1, Relaxed) };
    Ok(Tensor::computed(view.dtype(), view.shape(), 1, banded)?.with_byte_order(ByteOrder::Little))
}

/// A transposed view of a file that is not mapped. One of its rows costs nearly as much to read as
/// hundreds do, so it is read in bands of rows, and each thread keeps the last few.
struct Banded {
    view: Tensor,
    band_bytes: usize,
    id: usize,
}

struct Band {
    /// The tensor's `id`, and where in it the bytes start.
    key: (usize, usize),
    bytes: Vec<u8>,
}

impl Compute for Banded {
    fn compute(&self, elements: Range<usize>, mut out: &mut [u8]) -> Result<()> {
        /// A weight's codes, zero points and scales take turns.
        const KEPT: usize = 3;
        thread_local!(static RECENT: Cell<Vec<Band>> = const { Cell::new(Vec::new()) });
        let (dtype, mut recent) = (self.view.dtype(), RECENT.take());
        let mut at = elements.start * dtype.block_bytes();
        while !out.is_empty() {
            let (skip, start) = (at % self.band_bytes, at - at % self.band_bytes);
            let band = match recent.iter().position(|band| band.key == (self.id, start)) {
                Some(place) => recent.remove(place),
                None => {
                    recent.truncate(KEPT - 1);
                    let mut bytes = zeroed_vec(self.band_bytes.min(self.view.byte_len() - start))?;
                    self.view.read_at(dtype, start as u64, &mut bytes)?;
                    Band { key: (self.id, start), bytes }
                }
            };
            let len = out.len().min(band.bytes.len() - skip);
            let part = out.split_off_mut(..len).expect("it is no more than is left");
            part.copy_from_slice(&band.bytes[skip..][..len]);
            recent.insert(0, band);
            at += len;
        }
        RECENT.set(recent);
        Ok(())
    }

    fn inputs(&self, elements: Range<usize>) -> Result<Vec<Tensor>> {
        Patch::around(self.view.shape(), elements).iter().map(|all| all.of(&self.view)).collect()
    }
}

/// A box of a tensor that has two axes or more. It is never empty.
#[derive(Clone)]
struct Patch(SmallVec<[Range<usize>; 4]>);

impl Patch {
    /// The smallest box that holds these row-major elements, if there are any.
    fn around(shape: &[usize], elements: Range<usize>) -> Option<Self> {
        let (mut first, mut last) = (elements.start, elements.last()?);
        let range = |&len: &usize| {
            let within = first % len..last % len + 1;
            (first, last) = (first / len, last / len);
            if first == last { within } else { 0..len }
        };
        let mut ranges: SmallVec<_> = shape.iter().rev().map(range).collect();
        ranges.reverse();
        Some(Self(ranges))
    }

    fn rows(&self) -> Range<usize> {
        self.0[self.0.len() - 2].clone()
    }

    fn columns(&self) -> Range<usize> {
        self.0[self.0.len() - 1].clone()
    }

    fn of(&self, tensor: &Tensor) -> Result<Tensor> {
        let mut ranges = self.0.iter().cloned().enumerate();
        ranges.try_fold(tensor.clone(), |part, (axis, range)| part.slice(axis, range))
    }
}

/// Cuts row-major `elements` into patches that are whole rows of one matrix, or part of one row.
fn for_each_patch(
    shape: &[usize],
    mut elements: Range<usize>,
    mut out: &mut [u8],
    mut work: impl FnMut(&Patch, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let &[.., height, width] = shape else { unreachable!("it has two axes") };
    while !elements.is_empty() {
        let (start, most) = (elements.start, elements.len().min(PATCH_ELEMENTS));
        let len = match start % width {
            0 if most >= width => (most / width).min(height - start / width % height) * width,
            column => most.min(width - column),
        };
        let patch = Patch::around(shape, start..start + len).expect("it is not empty");
        work(&patch, out.split_off_mut(..4 * len).expect("there is room for every element"))?;
        elements.start += len;
    }
    Ok(())
}
