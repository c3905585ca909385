//! The table of formats. Everything else that depends on which formats there are asks it.
//!
//! To add a format, write a module with a `parse` function and add a row at the end of the table.
//! `parse` checks the header and pushes an entry for each tensor into a [`Catalog`]. Tensors that
//! lie in other files go into its [`companions`](Catalog::companions).

use std::fmt;
use std::path::Path;

use super::dataset_files::{self, megatron};
use super::detect::{Evidence, Probe};
use super::{
    Catalog, Contents, INDEX_SUFFIX, Plan, arrow, gguf, npy, npz, onnx, safetensors, torch,
};
use crate::error::{Result, bail};

/// What is known of one format.
pub(super) struct Row {
    pub name: &'static str,
    /// In lower case. They choose the format to write, and `detect` may ask for them.
    pub extensions: &'static [&'static str],
    /// How the model in a folder may end, each with a rank. The lowest rank that is found wins.
    pub model_endings: &'static [(u8, &'static str)],
    /// What says that a file is of this format, if anything does.
    pub detect: fn(&Probe<'_>) -> Option<Evidence>,
    pub parse: fn(&Probe<'_>) -> Result<Catalog>,
    /// Lays out a new file, if the format can be written.
    pub plan: Option<fn(&Contents<'_>) -> Result<Plan>>,
    pub holds_metadata: bool,
    /// Whether a file may hold one tensor with no name, which is then listed as `data`.
    pub may_lack_names: bool,
    /// Whether elements may be overwritten where they lie, or else why not.
    pub update: Result<(), &'static str>,
    /// For a format with no `plan`: whether saving under its extensions is an error. Otherwise that
    /// writes safetensors, as it did before the format could be read.
    pub refuses_save: bool,
}

/// What a row leaves out.
const DEFAULT: Row = Row {
    name: "",
    extensions: &[],
    model_endings: &[],
    detect: |_| None,
    parse: |_| bail!(Unsupported, "files of this format do not describe themselves"),
    plan: None,
    holds_metadata: false,
    may_lack_names: false,
    update: Err("files of this format are read-only"),
    refuses_save: false,
};

/// Makes [`Format`] and `TABLE`, in the same order.
macro_rules! formats {
    ($($(#[$doc:meta])+ $format:ident { $($field:ident: $value:expr),+ $(,)? })+) => {
        /// A kind of file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$doc])+ $format),+
        }

        pub(super) const TABLE: &[(Format, Row)] =
            &[$((Format::$format, Row { $($field: $value,)+ ..DEFAULT })),+];
    };
}

formats! {
    /// safetensors, in one file or in shards.
    Safetensors {
        name: "safetensors",
        extensions: &["safetensors"],
        model_endings: &[(0, ".safetensors.index.json"), (0, ".safetensors")],
        detect: |file| safetensors::is_likely(&file.head).then_some(Evidence::Structure),
        parse: |file| safetensors::parse(file.input),
        plan: Some(safetensors::plan),
        holds_metadata: true,
        update: Ok(()),
    }
    /// NumPy's `.npy`.
    Npy {
        name: "npy",
        may_lack_names: true,
        extensions: &["npy"],
        model_endings: &[(5, ".npy")],
        detect: |file| file.has_magic(npy::MAGIC),
        parse: |file| npy::parse(file.input),
        plan: Some(npy::plan),
        update: Ok(()),
    }
    /// A zip of NumPy arrays.
    Npz {
        name: "npz",
        extensions: &["npz"],
        model_endings: &[(4, ".npz")],
        detect: |file| file.is_zip().then_some(Evidence::Container),
        parse: |file| npz::parse(file.input, file.zip()?),
        plan: Some(npz::plan),
        update: Err("a zip cannot be updated, as its CRCs would go stale"),
    }
    /// GGUF, in one file or split.
    Gguf {
        name: "gguf",
        extensions: &["gguf"],
        model_endings: &[(2, ".gguf")],
        detect: |file| file.has_magic(gguf::MAGIC),
        parse: |file| gguf::parse(file.input),
        plan: Some(gguf::plan),
        holds_metadata: true,
        update: Ok(()),
    }
    /// A PyTorch checkpoint: zip, legacy, tar or TorchScript.
    Torch {
        name: "torch",
        may_lack_names: true,
        extensions: &["pt", "pth", "ckpt", "bin"],
        model_endings: &[
            (1, "pytorch_model.bin.index.json"),
            (1, "pytorch_model.bin"),
            (1, ".bin.index.json"),
            (1, "adapter_model.bin"),
            (3, ".pt"),
            (3, ".pth"),
            (3, ".ckpt"),
        ],
        detect: torch::detect,
        parse: torch::parse,
        update: Err("a PyTorch checkpoint cannot be updated, as a zip's CRCs would go stale"),
        refuses_save: true,
    }
    /// IDX, the format of MNIST.
    Idx {
        name: "idx",
        may_lack_names: true,
        detect: dataset_files::detect_idx,
        parse: dataset_files::parse_idx,
        update: Ok(()),
    }
    /// `.fvecs`, `.ivecs` or `.bvecs`.
    Vecs {
        name: "vecs",
        may_lack_names: true,
        extensions: &["fvecs", "ivecs", "bvecs"],
        detect: |file| file.has_extension_of(Format::Vecs),
        parse: dataset_files::parse_vecs,
        update: Ok(()),
        refuses_save: true,
    }
    /// `.fbin`, `.ibin`, `.u8bin` or `.i8bin`.
    Fbin {
        name: "fbin",
        may_lack_names: true,
        extensions: &["fbin", "f16bin", "ibin", "u8bin", "i8bin"],
        detect: |file| file.has_extension_of(Format::Fbin),
        parse: dataset_files::parse_fbin,
        update: Ok(()),
        refuses_save: true,
    }
    /// llm.c tokens.
    Llmc {
        name: "llmc",
        may_lack_names: true,
        detect: dataset_files::detect_llmc,
        parse: dataset_files::parse_llmc,
        update: Ok(()),
    }
    /// A Megatron `.idx` with its `.bin`.
    Megatron {
        name: "megatron",
        extensions: &["idx"],
        detect: |file| file.has_magic(megatron::MAGIC).or(file.has_magic(megatron::OLD_MAGIC)),
        parse: megatron::parse,
        update: Ok(()),
        refuses_save: true,
    }
    /// Elements with no header, described by the caller.
    Headerless { name: "headerless", may_lack_names: true, update: Ok(()) }
    /// The columns of an append-only dataset.
    Dataset { name: "dataset" }
    /// A pickle of arrays or tensors: a `.pkl`, or an `.npy` of Python objects.
    Pickle {
        name: "pickle",
        extensions: &["pkl", "pickle"],
        detect: torch::detect_pickle,
        parse: torch::parse_pickle,
    }
    /// The weights of an ONNX model, with its external data.
    Onnx {
        name: "onnx",
        extensions: &["onnx"],
        model_endings: &[(6, ".onnx")],
        detect: onnx::detect,
        parse: onnx::parse,
    }
    /// Arrow IPC, as a stream or as a file, which Feather also is.
    Arrow {
        name: "arrow",
        extensions: &["arrow", "arrows", "feather"],
        detect: arrow::detect,
        parse: arrow::parse,
    }
    /// A checkpoint of `torch.distributed.checkpoint`: its own layout, or sharded safetensors.
    Distributed { name: "distributed", update: Err("a distributed checkpoint cannot be updated") }
}

impl Format {
    /// The formats that can be written. Each one's name is also its extension.
    pub const WRITABLE: &[Self] = {
        const FOUND: &([Format; TABLE.len()], usize) = &{
            let (mut found, mut count, mut row) = ([Format::Safetensors; TABLE.len()], 0, 0);
            while row < TABLE.len() {
                found[count] = TABLE[row].0;
                count += TABLE[row].1.plan.is_some() as usize;
                row += 1;
            }
            (found, count)
        };
        FOUND.0.split_at(FOUND.1).0
    };

    pub(super) const fn row(self) -> &'static Row {
        &TABLE[self as usize].1
    }

    /// A short name in lower case.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    /// Whether files of this format can be written with [`Metadata`](crate::Metadata).
    pub const fn holds_metadata(self) -> bool {
        self.row().holds_metadata
    }

    /// The writable format that a path's extension names, in any case.
    pub fn for_path(path: impl AsRef<Path>) -> Option<Self> {
        let name = path.as_ref().file_name()?;
        let name = super::strip_suffix(name, INDEX_SUFFIX).unwrap_or(name);
        Self::named_by(Path::new(name)).filter(|format| format.row().plan.is_some())
    }

    /// The format, writable or not, that a path's extension names, in any case.
    pub(crate) fn named_by(path: &Path) -> Option<Self> {
        let extension = path.extension()?;
        let is_it = |known: &&str| extension.eq_ignore_ascii_case(known);
        TABLE.iter().find(|(_, row)| row.extensions.iter().any(is_it)).map(|&(format, _)| format)
    }

    /// Whether a path's extension promises what we read but do not write, so that saving is refused.
    pub(crate) fn refuses_save(path: &Path) -> bool {
        Self::named_by(path).is_some_and(|format| format.row().refuses_save)
            || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
    }

    /// How the model in a folder may end, best first.
    pub(crate) fn model_endings() -> impl Iterator<Item = &'static str> {
        let mut endings: Vec<_> = TABLE.iter().flat_map(|(_, row)| row.model_endings).collect();
        endings.sort_by_key(|(rank, _)| rank);
        endings.into_iter().map(|&(_, ending)| ending)
    }

    pub(crate) fn may_lack_names(self) -> bool {
        self.row().may_lack_names
    }

    /// Whether elements may be overwritten where they lie, or else why not.
    pub(crate) fn check_updatable(self) -> Result<(), &'static str> {
        self.row().update
    }

    pub(crate) fn plan(self, contents: &Contents<'_>) -> Result<Plan> {
        let Some(plan) = self.row().plan else {
            let mut names: Vec<_> = Self::WRITABLE.iter().map(|format| format.name()).collect();
            let last = names.pop().unwrap_or_default();
            bail!(
                Unsupported,
                "{self} files cannot be written; {} and {last} can",
                names.join(", ")
            );
        };
        plan(contents)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
