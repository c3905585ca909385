//! safetensors: the length of a JSON header, the header, then tensors with no gaps between them.

mod compact;
pub(crate) mod extras;
pub(crate) mod journal;
mod read;
mod write;

pub(crate) use read::{is_likely, parse, salvage};
pub(crate) use write::{Header, Slot, plan};

use crate::dtype::DType;
use crate::error::Result;
use crate::storage::ReadAt;

/// The bytes that give the header's length.
pub(crate) const PREFIX_LEN: u64 = 8;

/// The reference library neither reads nor writes a longer header.
const LONGEST_HEADER: u64 = 100_000_000;

const METADATA_KEY: &str = "__metadata__";

/// Commonest first, since they are searched in order.
const DTYPES: [(&str, DType); 22] = [
    ("F32", DType::F32),
    ("BF16", DType::BF16),
    ("F16", DType::F16),
    ("I64", DType::I64),
    ("I32", DType::I32),
    ("U8", DType::U8),
    ("I8", DType::I8),
    ("F8_E4M3", DType::F8E4M3),
    ("F8_E5M2", DType::F8E5M2),
    ("BOOL", DType::Bool),
    ("F64", DType::F64),
    ("I16", DType::I16),
    ("U16", DType::U16),
    ("U32", DType::U32),
    ("U64", DType::U64),
    ("C64", DType::C64),
    ("F8_E8M0", DType::F8E8M0),
    ("F8_E4M3FNUZ", DType::F8E4M3Fnuz),
    ("F8_E5M2FNUZ", DType::F8E5M2Fnuz),
    ("F4", DType::F4),
    ("F6_E2M3", DType::F6E2M3),
    ("F6_E3M2", DType::F6E3M2),
];

/// Where the header ends, in a file that has been parsed.
pub(crate) fn data_start(source: &dyn ReadAt) -> Result<u64> {
    Ok(PREFIX_LEN.saturating_add(u64::from_le_bytes(source.read_array(0)?)))
}
