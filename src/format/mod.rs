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
#[cfg(test)]
mod testing;
mod torch;
mod zip;

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;

pub(crate) use catalog::{Catalog, Checksum, Companions, Deflated, Entry, Extracted, Placement};
pub(crate) use detect::{Parsed, parse};
pub use metadata::{Array, Metadata, Value, ValueKind};
pub use plan::TensorSpec;
pub(crate) use plan::{Contents, Patch, Plan};
pub(crate) use shard_index::{INDEX_SUFFIX, ShardIndex};

use crate::error::{Result, bail};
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

/// A kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// safetensors, in one file or in shards.
    Safetensors,
    /// One NumPy array.
    Npy,
    /// A zip of NumPy arrays.
    Npz,
    /// GGUF, in one file or split.
    Gguf,
    /// A PyTorch checkpoint: zip, legacy or TorchScript.
    Torch,
    /// IDX, the format of MNIST.
    Idx,
    /// `.fvecs`, `.ivecs` or `.bvecs`.
    Vecs,
    /// `.fbin`, `.ibin`, `.u8bin` or `.i8bin`.
    Fbin,
    /// llm.c tokens.
    Llmc,
    /// A Megatron `.idx` with its `.bin`.
    Megatron,
    /// Elements with no header, described by the caller.
    Headerless,
    /// The columns of an append-only dataset.
    Dataset,
}

impl Format {
    /// The formats that can be written. Each one's name is also its extension.
    pub const WRITABLE: &[Self] = &[Self::Safetensors, Self::Npy, Self::Npz, Self::Gguf];

    /// A short name in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Npy => "npy",
            Self::Npz => "npz",
            Self::Gguf => "gguf",
            Self::Torch => "torch",
            Self::Idx => "idx",
            Self::Vecs => "vecs",
            Self::Fbin => "fbin",
            Self::Llmc => "llmc",
            Self::Megatron => "megatron",
            Self::Headerless => "headerless",
            Self::Dataset => "dataset",
        }
    }

    /// The writable format that a path's extension names, in any case.
    pub fn for_path(path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        let path = strip_suffix(path.file_name()?, INDEX_SUFFIX).map_or(path, Path::new);
        let extension = path.extension()?;
        Self::WRITABLE.iter().copied().find(|format| extension.eq_ignore_ascii_case(format.name()))
    }

    /// Whether files of this format can be written with [`Metadata`].
    pub const fn holds_metadata(self) -> bool {
        matches!(self, Self::Safetensors | Self::Gguf)
    }

    pub(crate) fn plan(self, contents: &Contents<'_>) -> Result<Plan> {
        match self {
            Self::Safetensors => safetensors::plan(contents),
            Self::Npy => npy::plan(contents),
            Self::Npz => npz::plan(contents),
            Self::Gguf => gguf::plan(contents),
            _ => bail!(
                Unsupported,
                "{self} files cannot be written; safetensors, npy, npz and gguf can"
            ),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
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
