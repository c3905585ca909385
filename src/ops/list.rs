//! What a store's headers say about its tensors.

use std::collections::HashMap;
use std::path::Path;

use crate::dtype::{ByteOrder, DType};
use crate::error::{Quoted, Result, error};
use crate::format::Format;
use crate::limits::AllocBudget;
use crate::store::{Fallback, Store};

/// What a tensor is and how it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo<'s> {
    /// Its name in the store.
    pub name: &'s str,
    /// The type of its elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: &'s [usize],
    /// The bytes that its elements take when laid end to end.
    pub byte_len: u64,
    /// The file or the shard that holds it, unless that has no path or it is a dataset's column.
    pub file: Option<&'s Path>,
    /// Where in that file its first element is, unless the bytes there must be decoded.
    pub offset: Option<u64>,
    /// The order of the bytes in each stored element.
    pub byte_order: ByteOrder,
    /// Whether its elements are row-major, with no gaps.
    pub contiguous: bool,
    /// Whether it is a deflated member of a zip.
    pub compressed: bool,
    /// The CRC-32 that the file records. In a zip, it covers the whole member.
    pub crc32: Option<u32>,
    /// The first tensor of the store that is the very same elements, if this is a later one.
    pub tied_to: Option<&'s str>,
}

/// Describes every tensor, in the store's order. Reads nothing.
pub fn list(store: &Store) -> Result<Vec<TensorInfo<'_>>> {
    let (catalog, inventory) = (store.catalog(), store.inventory());
    // A dataset's columns are all credited to its manifest, and a checkpoint's tensors to no file.
    let knows_files = !matches!(catalog.format, Format::Dataset | Format::Distributed);
    let (mut firsts, mut budget) = (HashMap::new(), AllocBudget::default());
    let describe = |index| {
        budget.claim(size_of::<TensorInfo<'_>>() + AllocBudget::ITEM)?;
        let (entry, layout) = (catalog.entry(index), inventory.layout(index)?);
        let placement = entry.placement.cloned().unwrap_or_default();
        let (file, byte_len, offset) = (catalog.file(index), layout.byte_len(), layout.offset());
        let (byte_order, contiguous) = (layout.byte_order(), layout.grid().is_contiguous());
        let decoding = entry.placement.filter(|placement| placement.needs_decoding());
        let decoding = decoding.map(|it| (&it.extracted, &it.computed, it.conjugated, it.negated));
        let identity = (file, entry.stored, layout, decoding);
        let first = if byte_len > 0 { *firsts.entry(identity).or_insert(index) } else { index };
        let is_indirect = matches!(
            store.parts()[file].fallback,
            Some(Fallback::Compressed | Fallback::InterruptedEdit | Fallback::Dequantized)
        );
        Ok(TensorInfo {
            name: entry.name,
            dtype: entry.dtype,
            shape: entry.shape,
            byte_len: byte_len as u64,
            file: inventory.file_path(file).filter(|_| knows_files),
            offset: (knows_files && !is_indirect && !placement.needs_decoding()).then_some(offset),
            byte_order,
            contiguous,
            compressed: placement.deflated.is_some(),
            crc32: catalog.checksum(index).map(|checksum| checksum.crc32),
            tied_to: (first != index).then(|| catalog.name(first)),
        })
    };
    (0..catalog.len()).map(describe).collect()
}

/// The name of a store's one tensor. Fails if it has more, or none.
pub fn only_name(store: &Store) -> Result<&str> {
    let mut names = store.names();
    let error = match (names.next(), names.next()) {
        (Some(only), None) => return Ok(only),
        (Some(first), Some(second)) => {
            let (count, first, second) = (store.len(), Quoted(first), Quoted(second));
            error!(InvalidInput, "there are {count} tensors; name one, such as {first} or {second}")
        }
        _ => match store.unreadable().next() {
            Some((_, why)) => why,
            None => error!(UnknownName, "there are no tensors"),
        },
    };
    Err(error.in_file(store.path()))
}
