//! The token files of llm.c: 256 words, of which three are used, then the tokens.

use super::{Run, push_runs};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Result, bail, error};
use crate::format::{Catalog, Format, Input, UNNAMED};

const HEADER_LEN: u64 = 1024;

pub(super) fn parse(input: &Input<'_>, head: &[u8]) -> Option<Result<Catalog>> {
    let other = match u32::from_le_bytes(*head.first_chunk()?) {
        20240520 => return Some(read(input, 1, DType::U16)),
        20240801 => return Some(read(input, 7, DType::U32)),
        20240326 | 20240803 => "model weights",
        20240327 => "debug state",
        20240328 => "a tokenizer",
        20240522 => "an evaluation set",
        _ => return None,
    };
    Some(Err(error!(
        Unsupported,
        "this llm.c file holds {other}; only its token files can be read"
    )))
}

fn read(input: &Input<'_>, known_version: u32, dtype: DType) -> Result<Catalog> {
    input.source.check_range(0, HEADER_LEN)?;
    let word = |index: u64| input.source.read_array(4 * index).map(u32::from_le_bytes);
    let (version, count) = (word(1)?, word(2)?);
    if version != known_version {
        bail!(Unsupported, "llm.c tokens of version {version} cannot be read; {known_version} can");
    }
    let run = Run { name: UNNAMED, dtype, shape: &[count.into()] };
    push_runs(Catalog::new(Format::Llmc, input), input, HEADER_LEN, &[run], ByteOrder::Little)
}
