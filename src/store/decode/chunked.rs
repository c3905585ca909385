//! The elements of entries that lie in many chunks of one file, as Arrow's columns do.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::format::{Chunk, Encoding};
use crate::storage::{Buffer, Extent, Tiles, Tiling};
use crate::tensor::{Compute, Layout, Provenance, Tensor};

/// Plain chunks become tiles, which can be viewed in place. The others are decoded as they are read.
pub(super) fn tensor(
    (dtype, shape): (DType, &[usize]),
    encoding: Encoding,
    chunks: Arc<Vec<Chunk>>,
    file: Buffer<'static>,
) -> Result<Tensor> {
    if encoding == Encoding::Plain {
        let tiling = Tiling::rows(dtype.block_bytes(), chunks.iter().map(|chunk| chunk.len));
        return Tensor::tiled(dtype, shape, tiling, Plain { chunks, file });
    }
    let ends = chunks.iter().scan([0, 0], |[elements, items], chunk| {
        (*elements, *items) = (*elements + chunk.len, *items + chunk.items);
        Some([*elements, *items])
    });
    let starts = [[0, 0]].into_iter().chain(ends).collect();
    Tensor::computed(dtype, shape, 1, Encoded { dtype, encoding, chunks, starts, file })
}

struct Plain {
    chunks: Arc<Vec<Chunk>>,
    file: Buffer<'static>,
}

impl Tiles for Plain {
    fn extent(&self, tile: usize) -> Result<Extent<'_>> {
        Ok(Extent::new(Cow::Borrowed(&self.file), self.chunks[tile].start))
    }
}

struct Encoded {
    dtype: DType,
    encoding: Encoding,
    chunks: Arc<Vec<Chunk>>,
    /// The elements and the items that come before each chunk, and after the last.
    starts: Vec<[usize; 2]>,
    file: Buffer<'static>,
}

impl Encoded {
    /// The chunks that have `elements`, each by number and with its share of them.
    fn shares(&self, elements: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let first = self.starts.partition_point(|&[start, _]| start <= elements.start) - 1;
        (first..self.chunks.len()).map_while(move |number| {
            let ([start, _], [end, _]) = (self.starts[number], self.starts[number + 1]);
            let share =
                elements.start.max(start) - start..elements.end.min(end).checked_sub(start)?;
            (!share.is_empty()).then_some((number, share))
        })
    }

    /// Decodes in place: the stored bytes are read into the start of `out`, and widened from the end.
    fn decode(&self, number: usize, share: Range<usize>, out: &mut [u8]) -> Result<()> {
        let (chunk, [rows_before, items_before]) = (&self.chunks[number], self.starts[number]);
        let (file, stored) =
            (self.file.reader()?, chunk.bytes(self.encoding, self.dtype, share.clone()));
        let stored_len = (stored.end - stored.start) as usize;
        if self.encoding == Encoding::Bits {
            // Bits never span more bytes than there are bits.
            file.read_at(stored.start, &mut out[..stored_len])?;
            let skip = (chunk.skip as usize + share.start) % 8;
            for at in (0..out.len()).rev() {
                out[at] = out[(skip + at) / 8] >> ((skip + at) % 8) & 1;
            }
            return Ok(());
        }
        if stored_len > 0 {
            file.read_at(stored.start, &mut out[..stored_len])?;
        }
        for (at, row) in share.enumerate().rev() {
            let offset = match self.encoding {
                Encoding::Offsets { width: 4 } => {
                    u64::from(u32::from_le_bytes(out.as_chunks().0[at])).wrapping_sub(chunk.skip)
                }
                Encoding::Offsets { .. } => {
                    u64::from_le_bytes(out.as_chunks().0[at]).wrapping_sub(chunk.skip)
                }
                _ => (row * (chunk.items / chunk.len)) as u64,
            };
            if offset > chunk.items as u64 {
                let row = rows_before + row;
                bail!(Malformed, "the offsets are damaged: they start row {row} outside its batch");
            }
            out.as_chunks_mut().0[at] = (items_before as u64 + offset).to_le_bytes();
        }
        Ok(())
    }
}

impl Compute for Encoded {
    fn compute(&self, elements: Range<usize>, mut out: &mut [u8]) -> Result<()> {
        for (number, share) in self.shares(elements) {
            let part = out.split_off_mut(..share.len() * self.dtype.block_bytes());
            self.decode(number, share, part.expect("the shares are within the elements"))?;
        }
        // Offsets have one element more than their chunks do.
        if let Ok(last) = <&mut [u8; 8]>::try_from(out) {
            *last = (self.starts[self.chunks.len()][1] as u64).to_le_bytes();
        }
        Ok(())
    }

    fn inputs(&self, elements: Range<usize>) -> Result<Vec<Tensor>> {
        let input = |(number, share): (usize, _)| {
            let Range { start, end } = self.chunks[number].bytes(self.encoding, self.dtype, share);
            let layout = Layout::contiguous(DType::U8, &[(end - start) as usize])?.at(start);
            Ok(Tensor::new(self.file.clone(), layout, Provenance::default()))
        };
        self.shares(elements).map(input).collect()
    }
}
