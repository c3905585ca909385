//! File formats: header bytes to a checked catalog, and back. Nothing here opens a file.

mod catalog;
mod dataset_files;
mod gguf;
pub(crate) mod limits;
mod metadata;
pub(crate) mod npy;
mod npz;
mod plan;
mod torch;
mod zip;

use std::ffi::OsStr;

pub(crate) use catalog::{Catalog, Checksum, Companions, Deflated, Entry, Placement};
pub use limits::Limits;
pub use metadata::*;
pub use plan::TensorSpec;
pub(crate) use plan::{Contents, Patch, Plan};

use crate::storage::ReadAt;

/// The name of the one tensor in a file that has no names.
pub(crate) const UNNAMED: &str = "data";

/// What a parser is given.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub source: &'a dyn ReadAt,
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
}
