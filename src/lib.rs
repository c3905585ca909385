//! A memory-mapped tensor store.

#![deny(unsafe_code)]

pub mod dataset;
mod dtype;
mod error;
mod format;
#[allow(unsafe_code)]
mod kernel;
pub mod ops;
#[allow(unsafe_code)]
mod storage;
mod store;
mod tensor;
pub mod tree;

pub use dtype::*;
pub use error::{Error, ErrorKind, Result};
pub use format::*;
pub use half::{bf16, f16};
pub use kernel::pool::{set_threads, threads};
pub use storage::{Advice, Residency};
pub use store::*;
pub use tensor::*;
