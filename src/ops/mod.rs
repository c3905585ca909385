//! Whole jobs over stores: what the `tensorfile` command does, for programs to call.
//!
//! All of them stream, so a store may be larger than memory, and block until they are done.

mod convert;
mod glob;
mod list;

pub use convert::{ConvertOptions, convert};
pub use list::{TensorInfo, list, only_name};
