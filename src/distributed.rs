//! Saving a checkpoint from several processes, in torch's sharded safetensors layout.
//!
//! This is the storage under Python's `tensorfile.distributed`. The processes must share the folder,
//! and need some way to send the ids of their shards to one of them.
//!
//! ```
//! use tensorfile::distributed::{Commit, shard_writer};
//! use tensorfile::tree::{Map, Tree};
//! use tensorfile::{DType, Store, TensorRef, TensorSpec};
//!
//! # let scratch = tempfile::tempdir().unwrap();
//! # let folder = scratch.path().join("checkpoint");
//! let commit = Commit::begin(&folder)?;
//! let mut ranks = Vec::new();
//! for rank in 0..2 {
//!     let chunk = (TensorSpec::new("w", DType::F32, &[1, 3]), vec![rank, 0]);
//!     let (id, mut writer) = shard_writer(&folder, [chunk])?;
//!     writer.write("w", &TensorRef::from_slice(&[rank as f32; 3], &[3])?)?;
//!     writer.finish()?;
//!     ranks.push(vec![id]);
//! }
//! commit.finish(&ranks, [("w", [2, 3])], Map::from_iter([("step", 100)]), Tree::None)?;
//!
//! let store = Store::open_unmapped(&folder)?;
//! assert_eq!(store.tensor("w")?.to_vec::<f32>()?, [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
//! assert_eq!(store.metadata().get("step"), Some(&100i64.into()));
//! # Ok::<(), tensorfile::Error>(())
//! ```

pub use crate::store::distributed::{Commit, State, shard_writer, state};
