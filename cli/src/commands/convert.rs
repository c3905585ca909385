use std::path::PathBuf;

use clap::Args;
use tensorfile::DType;
use tensorfile::dataset::is_dataset;
use tensorfile::ops::{self, ConvertOptions};

use crate::input::{Opening, require_path};
use crate::outcome::{Outcome, Status, warn};
use crate::renaming::Rules;
use crate::{parse, progress};

#[derive(Args)]
pub struct Convert {
    /// A file, a model's folder, a dataset, or - for standard input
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
    /// Write safetensors in shards of at most this size, such as 5GB or 500MiB
    #[arg(long, value_name = "N", value_parser = parse::size)]
    max_shard_size: Option<u64>,
    /// Write tied weights once for each name, so that other readers see them all
    #[arg(long)]
    duplicate_tied: bool,
    /// Do not check the source's checksums, to salvage a damaged file
    #[arg(long)]
    no_verify: bool,
    /// Replace SRC itself even if it has bytes that were not read, which are then lost
    #[arg(long)]
    drop_unread: bool,
    #[command(flatten)]
    opening: Opening,
}

impl Convert {
    pub fn run(self) -> Outcome {
        require_path(&self.dst)?;
        // Offsets that span a dataset's parts have no checksum, but the files behind them do.
        let checks_files = !self.no_verify && is_dataset(&self.src);
        let store =
            self.opening.open_with(&self.src, &self.opening.options().verify(checks_files))?;
        let mut options = ConvertOptions::new()
            .rename(self.renames.renaming()?)
            .duplicate_tied(self.duplicate_tied)
            .verify(!self.no_verify)
            .drop_unread(self.drop_unread)
            .progress(progress::writing_bar("converting"));
        options = self.only.into_iter().fold(options, ConvertOptions::only);
        options = self.exclude.into_iter().fold(options, ConvertOptions::exclude);
        if let Some(timeout) = self.opening.access.lock_timeout() {
            options = options.lock_timeout(timeout);
        }
        if let Some(dtype) = self.dtype {
            options = options.float_dtype(dtype);
        }
        if let Some(bytes) = self.max_shard_size {
            options = options.max_shard_size(bytes);
        }
        ops::convert(&store, &self.dst, &options, |warning| warn(warning))?;
        Ok(Status::Fine)
    }
}
