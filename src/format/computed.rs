//! Entries whose elements are not stored, but computed from tensors that are.

use std::ops::Range;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
