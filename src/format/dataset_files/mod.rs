//! The simple formats that datasets come in: a short header, or none, and then elements.

mod headerless;
mod idx;
mod llmc;
mod megatron;
#[cfg(test)]
mod tests;
mod vectors;

use std::cmp::Ordering;
use std::path::Path;

pub(crate) use headerless::parse_headerless;

use super::{Catalog, Entry, Input, Placement};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, Result, bail};

/// Parses a file that starts with `head`, unless it is in none of these formats.
pub(crate) fn parse(input: &Input<'_>, head: &[u8]) -> Option<Result<Catalog>> {
    // The stronger the evidence, the earlier: a row count can spell either of the short magics.
    megatron::parse(input, head)
        .or_else(|| vectors::parse(input))
        .or_else(|| llmc::parse(input, head))
        .or_else(|| idx::parse(input, head))
}

/// The file's extension in lower case, or nothing.
fn extension(input: &Input<'_>) -> String {
    let extension = input.file_name.and_then(|name| Path::new(name).extension()?.to_str());
    extension.unwrap_or_default().to_ascii_lowercase()
}

/// A tensor whose elements lie in order, right after those of the one before.
struct Run<'a> {
    name: &'a str,
    dtype: DType,
    shape: &'a [u64],
}

impl Run<'_> {
    /// Saturates, since no file is that long.
    fn byte_len(&self) -> u64 {
        let size = self.dtype.block_bytes() as u64;
        self.shape.iter().fold(size, |bytes, &len| bytes.saturating_mul(len))
    }
}

fn end_of(start: u64, runs: &[Run<'_>]) -> u64 {
    runs.iter().fold(start, |end, run| end.saturating_add(run.byte_len()))
}

/// Adds tensors that must fill the file from `start` on. With so little header, the length is the
/// only check that the file is what it seems.
fn push_runs(
    mut catalog: Catalog,
    input: &Input<'_>,
    mut start: u64,
    runs: &[Run<'_>],
    byte_order: ByteOrder,
) -> Result<Catalog> {
    let (needed, found) = (end_of(start, runs), input.source.len());
    match needed.cmp(&found) {
        Ordering::Equal => {}
        Ordering::Greater => return Err(Error::truncated(needed, found)),
        Ordering::Less => bail!(
            Malformed,
            "the header describes a file of {needed} bytes, but it has {found}; to read it anyway, \
             give its dtype, shape and offset"
        ),
    }
    for run @ &Run { name, dtype, shape } in runs {
        let stored = start..start + run.byte_len();
        start = stored.end;
        let shape: Vec<_> = shape.iter().copied().map(axis_len).collect();
        let placement = Some(&in_order(dtype, byte_order));
        catalog.push(Entry { name, dtype, shape: &shape, stored, placement })?;
    }
    Ok(catalog)
}

fn in_order(dtype: DType, order: ByteOrder) -> Placement {
    let byte_order = if dtype.has_byte_order() { order } else { ByteOrder::Little };
    Placement { byte_order, ..Placement::default() }
}

/// A length that does not fit becomes one that is refused as too long to address.
fn axis_len(len: u64) -> usize {
    usize::try_from(len).unwrap_or(usize::MAX)
}
