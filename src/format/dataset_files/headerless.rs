//! Files of bare elements, which only the caller can describe.

use super::{axis_len, in_order};
use crate::dtype::{ByteOrder, DType, element_count};
use crate::error::{Result, bail};
use crate::format::{Catalog, Entry, Format, Input, UNNAMED};

/// Takes a tensor from `offset`. Without a shape, it has one axis over the rest of the file.
pub(crate) fn parse_headerless(
    input: &Input<'_>,
    dtype: DType,
    shape: Option<&[usize]>,
    offset: u64,
    order: ByteOrder,
) -> Result<Catalog> {
    let (file_len, block) = (input.source.len(), dtype.block_bytes() as u64);
    let Some(rest) = file_len.checked_sub(offset) else {
        bail!(OffsetOutsideBuffer, "offset {offset} lies outside the file of {file_len} bytes");
    };
    let shape = match shape {
        Some(shape) => shape,
        None if block == 0 => bail!(InvalidInput, "{dtype} has no size, so it needs a shape"),
        None if rest % block != 0 => bail!(
            PartialElement,
            "the {rest} bytes after offset {offset} are no multiple of {block}, the size of {dtype}"
        ),
        None => &[axis_len(rest / block).saturating_mul(dtype.block_elements())],
    };
    let len = dtype.byte_len(element_count(shape)?)?;
    if len > rest {
        bail!(
            CountTooLarge,
            "{dtype} {shape:?} needs {len} bytes, but only {rest} follow offset {offset}"
        );
    }
    let mut catalog = Catalog::new(Format::Headerless, input);
    let placement = Some(&in_order(dtype, order));
    catalog.push(Entry { name: UNNAMED, dtype, shape, stored: offset..offset + len, placement })?;
    Ok(catalog)
}
