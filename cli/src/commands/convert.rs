use std::path::PathBuf;

use clap::Args;
use tensorfile::ops::{self, ConvertOptions};
use tensorfile::{DType, Source};

use crate::input::{Opening, require_path};
use crate::outcome::{Outcome, Status};
use crate::progress;
use crate::renaming::Rules;
use crate::writing::Writing;

#[derive(Args)]
pub struct Convert {
    /// A file, a model's or a pipeline's folder, a dataset, a URL, or - for standard input
    src: PathBuf,
    /// A .safetensors, .npy, .npz or .gguf file, or a folder for a safetensors model
    dst: PathBuf,
    /// Convert floating-point and quantized tensors to this dtype; others are left alone
    #[arg(long, value_name = "T")]
    dtype: Option<DType>,
    /// Keep only the tensors whose names match; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Leave out the tensors whose names match; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    #[command(flatten)]
    renames: Rules,
    /// Write tied weights once for each name, so that other readers see them all
    #[arg(long)]
    duplicate_tied: bool,
    /// Do not check the source's checksums, to salvage a damaged file
    #[arg(long)]
    no_verify: bool,
    #[command(flatten)]
    writing: Writing,
    #[command(flatten)]
    opening: Opening,
}

impl Convert {
    pub fn run(self) -> Outcome {
        require_path(&self.dst)?;
        let mut options = ConvertOptions::new()
            .rename(self.renames.renaming()?)
            .duplicate_tied(self.duplicate_tied)
            .verify(!self.no_verify)
            .no_clobber(self.writing.no_clobber)
            .weights_only(self.writing.weights_only)
            .drop_unread(self.writing.drop_unread)
            .progress(progress::writing_bar("converting"));
        options = self.only.into_iter().fold(options, ConvertOptions::only);
        options = self.exclude.into_iter().fold(options, ConvertOptions::exclude);
        if let Some(timeout) = self.opening.access.lock_timeout() {
            options = options.lock_timeout(timeout);
        }
        if let Some(dtype) = self.dtype {
            options = options.float_dtype(dtype);
        }
        if let Some(bytes) = self.writing.max_shard_size {
            options = options.max_shard_size(bytes);
        }
        let open = |source: Source<'_>, options: &_| self.opening.open_with(source, options);
        let source = self.opening.source(&self.src)?;
        ops::convert_source(source, &self.dst, &self.opening.options(), open, &options)?;
        Ok(Status::Fine)
    }
}
