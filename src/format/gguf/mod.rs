//! GGUF, the format of llama.cpp: typed metadata, a list of tensors, then their bytes.

mod keys;
pub(crate) mod llama;
mod read;
mod split;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::parse;
pub(crate) use split::{check_joined, check_split};
pub(crate) use write::plan;

use crate::dtype::DType;
use crate::format::ValueKind;

pub(crate) const MAGIC: &[u8] = b"GGUF";

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u32 = 32;

/// The numbers that stand for types in a file. The gaps are types that ggml has retired.
const TENSOR_TYPES: &[(u32, DType)] = &[
    (0, DType::F32),
    (1, DType::F16),
    (2, DType::Q4_0),
    (3, DType::Q4_1),
    (6, DType::Q5_0),
    (7, DType::Q5_1),
    (8, DType::Q8_0),
    (9, DType::Q8_1),
    (10, DType::Q2K),
    (11, DType::Q3K),
    (12, DType::Q4K),
    (13, DType::Q5K),
    (14, DType::Q6K),
    (15, DType::Q8K),
    (16, DType::IQ2XXS),
    (17, DType::IQ2XS),
    (18, DType::IQ3XXS),
    (19, DType::IQ1S),
    (20, DType::IQ4NL),
    (21, DType::IQ3S),
    (22, DType::IQ2S),
    (23, DType::IQ4XS),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (29, DType::IQ1M),
    (30, DType::BF16),
    (34, DType::TQ1_0),
    (35, DType::TQ2_0),
    (39, DType::MXFP4),
    (40, DType::NVFP4),
    (41, DType::Q1_0),
    (42, DType::Q2_0),
];

/// In the order of their numbers.
const VALUE_TYPES: [ValueKind; 13] = {
    use ValueKind::*;
    [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64]
};

fn dtype(id: u32) -> Option<DType> {
    TENSOR_TYPES.iter().find(|&&(known, _)| known == id).map(|&(_, dtype)| dtype)
}

fn dtype_id(dtype: DType) -> Option<u32> {
    TENSOR_TYPES.iter().find(|&&(_, known)| known == dtype).map(|&(id, _)| id)
}

fn value_kind(id: u32) -> Option<ValueKind> {
    VALUE_TYPES.get(id as usize).copied()
}

fn value_kind_id(kind: ValueKind) -> u32 {
    let id = VALUE_TYPES.iter().position(|&known| known == kind);
    id.expect("GGUF has every kind of value") as u32
}

/// Whether each row is made of whole blocks, as ggml demands.
fn has_whole_rows(dtype: DType, shape: &[usize]) -> bool {
    shape.last().unwrap_or(&1).is_multiple_of(dtype.block_elements())
}
