//! File formats: header bytes to a checked catalog, and back. Nothing here opens a file.

mod catalog;
pub(crate) mod dataset_files;
mod detect;
pub(crate) mod gguf;
pub(crate) mod json;
mod metadata;
pub(crate) mod npy;
mod npz;
mod plan;
pub(crate) mod safetensors;
pub(crate) mod shard_index;
mod table;
#[cfg(test)]
mod testing;
mod torch;
mod zip;

use std::ffi::OsStr;
use std::path::Path;

pub use catalog::Unread;
pub(crate) use catalog::{
    Catalog, Checksum, Companions, Deflated, Entry, External, Extracted, Placement,
};
pub(crate) use detect::{Parsed, check_container, parse};
pub use metadata::{Array, Metadata, Value, ValueKind};
pub use plan::TensorSpec;
pub(crate) use plan::{Contents, Patch, Plan};
pub(crate) use shard_index::{INDEX_SUFFIX, ShardIndex};
pub use table::Format;

use crate::limits::Limits;
use crate::storage::Blob;

/// The name of the one tensor in a file that has no names.
pub(crate) const UNNAMED: &str = "data";

/// What a parser is given.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub source: &'a dyn Blob,
    /// The last part of the path as the caller gave it, less any `.gz`; a pipe has none.
    pub file_name: Option<&'a OsStr>,
    pub limits: &'a Limits,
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
