//! File formats: header bytes to a checked catalog, and back. Nothing here opens a file.

mod arrow;
mod catalog;
mod computed;
pub(crate) mod dataset_files;
mod detect;
pub(crate) mod distributed;
pub(crate) mod gguf;
pub(crate) mod json;
mod metadata;
pub(crate) mod npy;
mod npz;
pub(crate) mod onnx;
pub(crate) mod safetensors;
pub(crate) mod shard_index;
mod table;
#[cfg(test)]
mod testing;
mod torch;
mod zip;

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

pub use catalog::Unread;
pub(crate) use catalog::{
    Catalog, Checksum, Companions, Deflated, Entry, External, Extracted, Placement,
};
pub(crate) use computed::{Chunk, Computed, Encoding, Formula, Operand};
pub(crate) use detect::{Parsed, check_container, parse, salvage};
pub use metadata::{Array, Metadata, Value, ValueKind};
pub(crate) use shard_index::{INDEX_SUFFIX, ShardIndex};
pub use table::Format;

use crate::dtype::{DType, element_count};
use crate::error::Result;
use crate::limits::Limits;
use crate::storage::ReadAt;

/// The name of the one tensor in a file that has no names.
pub(crate) const UNNAMED: &str = "data";

/// Added to a ragged column's name, it names the tensor that says where each row starts.
pub(crate) const OFFSETS_SUFFIX: &str = ".offsets";

/// Before a ragged column's name, the key under which a store's metadata gives its kind.
pub(crate) const KIND_PREFIX: &str = "dataset.column.";

/// What a parser is given.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub source: &'a dyn ReadAt,
    /// The last part of the path as the caller gave it, less any `.gz`; a pipe has none.
    pub file_name: Option<&'a OsStr>,
    pub limits: &'a Limits,
}

/// The name, dtype and shape of a tensor whose elements come later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// For an opaque dtype, NumPy's `descr` as a Python literal.
    pub(crate) numpy_descr: Option<Arc<str>>,
}

impl TensorSpec {
    /// Declares a tensor. Whether it can be stored is checked by whoever is given it.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec(), numpy_descr: None }
    }

    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn byte_len(&self) -> Result<u64> {
        let len = element_count(&self.shape).and_then(|elements| self.dtype.byte_len(elements));
        len.map_err(|error| error.in_tensor(&self.name))
    }
}

/// Everything that goes into one file, but for the elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Contents<'a> {
    /// Names are distinct, ranks are within the default limit, and the lengths sum to under 2^62.
    pub tensors: &'a [TensorSpec],
    /// Further names for tensors, by position. Empty unless the format can record them.
    pub aliases: &'a [(String, usize)],
    /// Empty unless the format has room for metadata.
    pub metadata: &'a Metadata,
    /// Whether to record checksums, where the format leaves a choice.
    pub checksums: bool,
}

/// Bytes that belong at an offset of a file.
pub(crate) type Patch = (u64, Vec<u8>);

/// Given each tensor's CRC-32, makes the bytes around the tensors: headers, directories.
pub(crate) type Framer = Box<dyn Fn(&[u32]) -> Vec<Patch> + Send + Sync>;

/// The layout of a file to be written. Bytes that nothing claims are zero.
pub(crate) struct Plan {
    /// Where each tensor's row-major, little-endian bytes go, in the order of the contents.
    pub offsets: Vec<u64>,
    pub file_len: u64,
    /// Whether `frame` looks at the checksums. If not, they are not computed.
    pub needs_checksums: bool,
    pub frame: Framer,
}

/// A file's name less the extensions in `suffix`, such as `.index.json`, matched in any case.
pub(crate) fn strip_suffix<'a>(name: &'a OsStr, suffix: &str) -> Option<&'a OsStr> {
    suffix.rsplit('.').filter(|extension| !extension.is_empty()).try_fold(
        name,
        |name, extension| {
            let name = Path::new(name);
            name.extension()?.eq_ignore_ascii_case(extension).then(|| name.file_stem())?
        },
    )
}
