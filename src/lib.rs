//! A memory-mapped tensor store. It opens safetensors, GGUF, PyTorch, ONNX, NumPy, Arrow and
//! dataset files, hands out typed views of their bytes, and changes them safely.
//!
//! ```
//! use tensorfile::{Store, StoreMut, Tensor};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.safetensors");
//! tensorfile::save(&path, [("bias", Tensor::from_vec(vec![0f32; 6], &[2, 3])?)])?;
//!
//! // SAFETY: no other program changes this file.
//! let mut store = unsafe { StoreMut::open(&path)? };
//! store.tensor_mut("bias")?.view_mut::<f32>()?[[1, 2]] = 5.0;
//! store.close()?;
//!
//! // SAFETY: as above.
//! let bias = unsafe { Store::open(&path)? }.tensor("bias")?;
//! assert_eq!(bias.select(0, 1)?.view::<f32>()?[..], [0.0, 0.0, 5.0]);
//! # Ok::<(), tensorfile::Error>(())
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! | --- | --- |
//! | read a file, a shard index or a model's folder | [`Store`], [`OpenOptions`], [`Scope`] |
//! | read from somewhere other than a local disk | [`Blob`], [`Folder`], [`Source`] |
//! | slice, view or convert elements | [`Tensor`], [`View`] |
//! | read a model within a budget, or into your own memory | [`Store::stream`], [`ops::Loader`] |
//! | write through the mapping | [`StoreMut`], [`ViewMut`] |
//! | create a store that grows, and read it meanwhile | [`StoreMut::create`], [`LiveStore`] |
//! | write a new file | [`save`], [`save_to`], [`Writer`], [`Draft`] |
//! | change a file, all or nothing | [`Edit`] |
//! | wrap bytes, or an open file at its cursor | [`TensorRef::from_buffer`], [`FileTensor`] |
//! | share memory with other writers | [`RawTensor`] |
//! | append rows and read them shuffled | [`dataset`] |
//! | save a checkpoint from several processes | [`distributed`] |
//! | save or send nested values | [`tree`] |
//! | convert, compare or verify whole files | [`ops`] |
//!
//! # Safety
//!
//! Whatever maps a file is `unsafe`, with one contract: nothing that bypasses this crate's locks
//! changes or truncates the bytes while they are viewed. Saving and editing by path heed those locks.
//! Each such call has a safe `_unmapped` twin that reads instead, and offers the same API.
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `parallel` (default) | threads for large copies; see [`set_threads`] |
//! | `deflate` (default) | gzip files and deflated zip members |
//! | `ndarray-0_17` | `ndarray` views of a [`View`], with no copy |
//! | `bytes-1` | a tensor as `bytes::Bytes` |

#![deny(unsafe_code)]

pub mod dataset;
pub mod distributed;
mod dtype;
mod error;
mod format;
#[allow(unsafe_code)]
mod kernel;
mod limits;
#[cfg(doctest)]
mod misuse;
mod model;
pub mod ops;
mod serialize;
#[allow(unsafe_code)]
mod storage;
mod store;
mod tensor;
mod text;
pub mod tree;

pub use dtype::{
    ByteOrder, C64, C128, DType, DTypeKind, Element, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0,
};
pub use error::{Error, ErrorKind, Result};
pub use format::{Array, Format, Metadata, TensorSpec, Unread, Value, ValueKind};
pub use half::{bf16, f16};
pub use kernel::pool::{set_threads, threads};
pub use limits::Limits;
pub use serialize::TypedMetadata;
pub use storage::remote::{Blob, Folder, FolderEntry};
pub use storage::{Advice, Isolation, Residency};
pub use store::{
    Draft, Edit, Fallback, FileTensor, Headerless, LiveStore, OpenOptions, Progress, RawStore,
    Renaming, SaveOptions, Scope, Snapshot, Source, Store, StoreMut, StoreVersion, Writer, save,
    save_to,
};
pub use tensor::{
    ByteCursor, CopyReason, PodView, RawTensor, Subscript, Tensor, TensorMut, TensorRef, View,
    ViewMut, WholeRows,
};

/// Runs the manual's Rust examples as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/safety.md")]
    struct Safety;
    #[doc = include_str!("../docs/editing.md")]
    struct Editing;
    #[doc = include_str!("../docs/growing.md")]
    struct Growing;
    #[doc = include_str!("../docs/limits.md")]
    struct Limits;
}
