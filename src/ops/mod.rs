//! Whole jobs over stores and datasets: what the `tensorfile` command does, for programs to call.
//!
//! All of them stream, so a store may be larger than memory, and block until they are done.

mod cache;
mod convert;
mod deviation;
mod diff;
mod edit;
mod glob;
mod header;
mod list;
mod loader;
mod open;
mod pipeline;
mod preview;
mod repair;
mod scan;
mod statistics;
mod stream;
mod verify;

pub use cache::{CacheReport, evict, residency, warm};
pub use convert::{ConvertOptions, convert, convert_path, convert_source};
pub use deviation::Deviation;
pub use diff::{Diff, DiffOptions, TensorDiff, Verdict, diff};
pub use edit::{checksum, parse_like, tensor_for};
pub use header::safetensors_header;
pub use list::{TensorInfo, list, only_name};
pub use loader::Loader;
pub use open::{open, open_unmapped};
pub use pipeline::{Component, components};
pub use preview::preview;
pub use repair::{repair, repair_with};
pub use statistics::{Bin, Statistics, histogram, statistics, summarize};
pub use stream::Stream;
pub use verify::{
    Integrity, TensorCheck, Verification, VerifyOptions, verify, verify_path, verify_source,
};

pub use crate::format::gguf::llama::gguf_value;
pub use crate::store::repair::Repair;
