//! Where blocks lie in a run of bytes, in the simplest form that says so.

use std::ops::Range;

use smallvec::SmallVec;

/// One direction of a [`Grid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub len: usize,
    /// Bytes from one step to the next; may be zero or negative.
    pub stride: isize,
}

impl Axis {
    /// The bytes that blocks reach along `axes`, none of them empty, from the one at `offset`.
    #[inline]
    pub fn span(offset: u64, block_bytes: usize, axes: impl Iterator<Item = Self>) -> Range<u64> {
        let mut span = offset..offset + block_bytes as u64;
        for axis in axes {
            let reach = axis.stride.unsigned_abs() as u64 * (axis.len as u64 - 1);
            if axis.stride < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }
}

/// Blocks of equal size at regular distances, visited in row-major order.
///
/// A block is one element for ordinary dtypes. Axes of length one are dropped and neighbours that
/// step as one are merged, so contiguous blocks have at most one axis, whatever their shape was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    /// Where the first block starts. With negative strides, others start before it.
    pub offset: u64,
    pub block_bytes: usize,
    axes: SmallVec<[Axis; 6]>,
}

impl Grid {
    /// Takes axes outermost first. The caller has checked that nothing about them overflows.
    pub fn new(offset: u64, block_bytes: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut merged = SmallVec::<[Axis; 6]>::new();
        for axis in axes {
            if axis.len == 0 || block_bytes == 0 {
                return Self::contiguous(offset, block_bytes, 0);
            }
            match merged.last_mut() {
                _ if axis.len == 1 => {}
                Some(outer) if axis.stride.checked_mul(axis.len as isize) == Some(outer.stride) => {
                    *outer = Axis { len: outer.len * axis.len, stride: axis.stride };
                }
                _ => merged.push(axis),
            }
        }
        Self { offset, block_bytes, axes: merged }
    }

    pub fn contiguous(offset: u64, block_bytes: usize, blocks: usize) -> Self {
        let axis = Axis { len: blocks, stride: block_bytes as isize };
        Self { offset, block_bytes, axes: (blocks != 1).then_some(axis).into_iter().collect() }
    }

    /// Outermost first. None means a single block.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    pub fn blocks(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    pub fn is_contiguous(&self) -> bool {
        match self.axes[..] {
            [] => true,
            [only] => only.stride == self.block_bytes as isize,
            _ => false,
        }
    }

    /// Whether the gaps between runs of blocks cost less to read through than to skip.
    pub fn is_dense(&self) -> bool {
        const SMALL_GAP: u64 = 4096;
        let (span, runs) = (self.span(), self.runs());
        span.end - span.start
            <= (runs.blocks() as u64).saturating_mul(runs.block_bytes as u64 + SMALL_GAP)
    }

    /// From the lowest byte of any block to just past the highest.
    pub fn span(&self) -> Range<u64> {
        if self.blocks() == 0 {
            return self.offset..self.offset;
        }
        Axis::span(self.offset, self.block_bytes, self.axes.iter().copied())
    }

    /// The same blocks, moved so that the first starts at `offset`.
    pub fn at(&self, offset: u64) -> Self {
        Self { offset, ..self.clone() }
    }

    /// The longest run of blocks that starts with block number `first`, has at most `most` of them
    /// (and at least one), and is itself a grid.
    pub fn piece(&self, first: usize, most: usize) -> Self {
        debug_assert!(first < self.blocks());
        let (mut offset, mut rest, mut inner_blocks) = (self.offset, first, self.blocks());
        for (depth, axis) in self.axes.iter().enumerate() {
            inner_blocks /= axis.len;
            let step = rest / inner_blocks;
            rest %= inner_blocks;
            offset = offset.wrapping_add_signed(step as i64 * axis.stride as i64);
            if rest == 0 && inner_blocks <= most {
                let outer = Axis { len: (axis.len - step).min(most / inner_blocks), ..*axis };
                let inner = self.axes[depth + 1..].iter().copied();
                return Self::new(offset, self.block_bytes, [outer].into_iter().chain(inner));
            }
        }
        Self::contiguous(offset, self.block_bytes, 1)
    }

    /// Cuts the grid into consecutive pieces of at most `most` blocks.
    pub fn pieces(&self, most: usize) -> impl Iterator<Item = Self> + '_ {
        let (mut done, blocks) = (0, self.blocks());
        std::iter::from_fn(move || {
            let piece = (done < blocks).then(|| self.piece(done, most))?;
            done += piece.blocks();
            Some(piece)
        })
    }

    /// Where each block starts, in row-major order.
    pub fn offsets(&self) -> impl Iterator<Item = u64> + '_ {
        let mut steps: SmallVec<[usize; 6]> = self.axes.iter().map(|_| 0).collect();
        let mut next = self.offset;
        (0..self.blocks()).map(move |_| {
            let offset = next;
            for (step, axis) in steps.iter_mut().zip(&self.axes).rev() {
                if *step + 1 < axis.len {
                    *step += 1;
                    next = next.wrapping_add_signed(axis.stride as i64);
                    break;
                }
                next = next.wrapping_add_signed(-(*step as i64 * axis.stride as i64));
                *step = 0;
            }
            offset
        })
    }

    /// The same bytes, with each contiguous run of blocks taken as one block.
    pub fn runs(&self) -> Self {
        match self.axes.split_last() {
            Some((last, outer)) if last.stride == self.block_bytes as isize => {
                Self::new(self.offset, last.len * self.block_bytes, outer.iter().copied())
            }
            _ => self.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(offset: u64, axes: &[(usize, isize)]) -> Grid {
        Grid::new(offset, 4, axes.iter().map(|&(len, stride)| Axis { len, stride }))
    }

    #[test]
    fn axes_that_step_as_one_merge() {
        assert_eq!(grid(0, &[(2, 12), (1, 99), (3, 4)]), Grid::contiguous(0, 4, 6));
        assert!(!grid(0, &[(3, 4), (2, 12)]).is_contiguous());
        assert_eq!(grid(8, &[(3, 4), (0, 12)]).span(), 8..8);
    }

    #[test]
    fn pieces_visit_every_block_once_and_in_order() {
        let whole = grid(100, &[(3, -40), (2, 0), (5, 8)]);
        assert_eq!(whole.span(), 20..136);
        let expected: Vec<u64> = (0..30).map(|i| 100 - i / 10 * 40 + i % 5 * 8).collect();
        for most in 0..32 {
            let pieces: Vec<Grid> = whole.pieces(most).collect();
            assert!(pieces.iter().all(|piece| piece.blocks() <= most.max(1)));
            assert_eq!(pieces.iter().flat_map(Grid::offsets).collect::<Vec<_>>(), expected);
        }
    }
}
