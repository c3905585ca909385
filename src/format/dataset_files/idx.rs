//! IDX, the format of MNIST: two zeros, a type, a rank, the shape and the elements, big-endian.

use super::{Run, extension, push_runs};
use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::format::{Catalog, Format, Input, UNNAMED};

pub(super) fn parse(input: &Input<'_>, head: &[u8]) -> Option<Result<Catalog>> {
    let &[0, 0, code, rank] = head.first_chunk()? else { return None };
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0B => DType::I16,
        0x0C => DType::I32,
        0x0D => DType::F32,
        0x0E => DType::F64,
        _ => return None,
    };
    let parsed = read(input, dtype, rank.into());
    // Bare elements can start with these bytes by chance, and are then no damaged IDX file.
    let may_be_bare = rank == 0 || ["bin", "raw", "dat"].contains(&&*extension(input));
    (parsed.is_ok() || !may_be_bare).then_some(parsed)
}

fn read(input: &Input<'_>, dtype: DType, rank: u64) -> Result<Catalog> {
    let lengths = input.source.read_vec(4, 4 * rank)?;
    let shape: Vec<u64> =
        lengths.as_chunks().0.iter().map(|&len| u32::from_be_bytes(len).into()).collect();
    let run = Run { name: UNNAMED, dtype, shape: &shape };
    push_runs(Catalog::new(Format::Idx, input), input, 4 + 4 * rank, &[run], ByteOrder::Big)
}
