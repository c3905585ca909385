//! Entries whose elements are not stored, but computed from tensors that are.

use std::ops::Range;
use std::sync::Arc;

use super::onnx::Repeated;
use super::{Catalog, Checksum, Entry, Placement};
use crate::dtype::{DType, DTypeKind};
use crate::error::Result;

/// How an entry's elements are made. The parser has checked the operands' shapes against it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Computed {
    pub formula: Formula,
    /// They are in the entry's file. The entry's own stored bytes are those of the first.
    pub operands: Vec<Operand>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Formula {
    /// `(code - zero) * scale`, as `f32`. The operand is the codes, of `bits` each.
    PerTensor { bits: usize, scale_bits: u32, zero: i64 },
    /// The same, from codes, and scales and zeros for each position along `axis`.
    PerChannel { bits: usize, axis: usize },
    /// Sparse values, and their coordinates.
    Coordinates,
    /// Sparse blocks of values, where each row or column of blocks starts, and their places in it.
    Compressed { block: [usize; 2], by_column: bool },
    /// The numbers in a field of the operand, which is a protobuf message.
    Protobuf(Repeated),
    /// Chunks of the file, none empty, end to end. The parser has checked that they lie within it.
    /// There are no operands, and the entry's stored bytes span the chunks.
    Chunks { encoding: Encoding, chunks: Arc<Vec<Chunk>> },
}

impl Formula {
    /// Whether sparse values may be of this type.
    pub fn can_sum(dtype: DType) -> bool {
        use DTypeKind::{Bool, Complex, Float, Signed, Unsigned};
        match dtype.kind() {
            Float => matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64),
            kind => matches!(kind, Bool | Signed | Unsigned | Complex),
        }
    }
}

/// How a chunk holds its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    /// As they are.
    Plain,
    /// Booleans, eight to a byte, the first in the lowest bit.
    Bits,
    /// The item at which each row starts, in `width` bytes. The entry counts items over all its
    /// chunks, as `i64`, and ends with their total.
    Offsets { width: usize },
    /// The same for rows of equal length, with nothing stored.
    EvenOffsets,
}

/// Some consecutive elements of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chunk {
    /// The byte of the file that has the first.
    pub start: u64,
    pub len: usize,
    /// The bits of that byte before the first boolean, or the value of the first offset.
    pub skip: u64,
    /// For offsets, the items in all the chunk's rows.
    pub items: usize,
}

impl Chunk {
    /// The bytes of the file that hold some of the chunk's elements.
    pub fn bytes(&self, encoding: Encoding, dtype: DType, elements: Range<usize>) -> Range<u64> {
        let (start, end) = (elements.start as u64, elements.end as u64);
        let width = match encoding {
            Encoding::Plain => dtype.block_bytes() as u64,
            Encoding::Offsets { width } => width as u64,
            Encoding::EvenOffsets => 0,
            Encoding::Bits => {
                let (start, end) = (self.skip + start, self.skip + end);
                return self.start + start / 8..self.start + end.div_ceil(8);
            }
        };
        self.start + start * width..self.start + end * width
    }
}

/// An entry that has no name yet.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub stored: Range<u64>,
    pub placement: Placement,
    pub crc32: Option<u32>,
}

impl Operand {
    pub fn entry<'a>(&'a self, name: &'a str) -> Entry<'a> {
        let Self { dtype, shape, stored, placement, .. } = self;
        Entry { name, dtype: *dtype, shape, stored: stored.clone(), placement: Some(placement) }
    }

    pub fn add_to(&self, catalog: &mut Catalog, name: &str) -> Result<()> {
        let index = catalog.push(self.entry(name))?;
        self.crc32.map_or(Ok(()), |crc32| {
            catalog.set_checksum(index, Checksum { crc32, flag_offset: None })
        })
    }
}
