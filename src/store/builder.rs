//! Stores that no parser describes: datasets, and other tensors that are tiled or computed.

use std::collections::HashMap;

use super::{Fallback, Inventory, Part, Store};
use crate::error::Result;
use crate::format::{Catalog, Checksum, Entry, Format, Placement};
use crate::limits::Limits;
use crate::storage::{Buffer, Origin};
use crate::tensor::Tensor;

/// Makes a [`Store`] of any tensors. It reads nothing, and opens no tile.
pub(crate) struct StoreBuilder {
    /// Set its metadata and unreadable members directly.
    pub catalog: Catalog,
    parts: Vec<Part>,
    /// The number of the part that each buffer has become.
    numbers: HashMap<((usize, u64), usize), usize>,
    unmapped: Fallback,
}

impl StoreBuilder {
    /// `unmapped` is the reason to give for a tensor in a file that is not mapped.
    pub fn new(format: Format, limits: &Limits, unmapped: Fallback) -> Self {
        // A tensor is known to lie within its buffer.
        let catalog = Catalog::of_len(format, u64::MAX, limits);
        Self { catalog, parts: Vec::new(), numbers: HashMap::new(), unmapped }
    }

    /// Makes these the first parts: the files that tiles lie in. No tensor has been pushed.
    pub fn set_files(&mut self, files: Vec<Part>) {
        self.parts = files;
    }

    /// `crc32`, if it is known, is that of the bytes that the tensor spans.
    pub fn push(&mut self, name: &str, tensor: &Tensor, crc32: Option<u32>) -> Result<()> {
        let (buffer, layout) = (tensor.buffer(), tensor.layout());
        let len = if let Buffer::Memory(memory) = buffer { memory[..].len() } else { 0 };
        let file = *self.numbers.entry((buffer.identify(0), len)).or_insert_with(|| {
            let fallback = match buffer {
                _ if buffer.is_mapped() => None,
                Buffer::Remote(file) if !file.has_local_file() => Some(Fallback::Remote),
                Buffer::File(_) | Buffer::Remote(_) => Some(self.unmapped),
                _ => (tensor.byte_len() > 0).then_some(Fallback::Joined),
            };
            self.parts.push(Part { buffer: buffer.clone(), fallback });
            self.parts.len() - 1
        });
        let (dtype, shape, stored) = (tensor.dtype(), tensor.shape(), layout.span());
        let placement = Placement::of(tensor);
        let entry = Entry { name, dtype, shape, stored, placement: Some(&placement) };
        let index = self.catalog.push_in_file(entry, file)?;
        crc32.map_or(Ok(()), |crc32| {
            self.catalog.set_checksum(index, Checksum { crc32, flag_offset: None })
        })
    }

    /// Like [`finish`](Self::finish), given the origin of each of the [files](Self::set_files).
    pub fn finish_over_files(
        self,
        mut origins: Vec<Option<Origin>>,
        others: Vec<Origin>,
    ) -> (Inventory, Vec<Part>) {
        origins.resize(self.parts.len(), None);
        origins.extend(others.into_iter().map(Some));
        (Inventory::new(self.catalog, origins), self.parts)
    }

    /// Errors name `origin`. The store is stale once that or any of `others` has changed.
    pub fn finish(self, origin: Option<Origin>, others: impl IntoIterator<Item = Origin>) -> Store {
        let mut origins = vec![origin; self.parts.len().max(1)];
        origins.extend(others.into_iter().map(Some));
        Store::new(Inventory::new(self.catalog, origins), self.parts, false)
    }
}
