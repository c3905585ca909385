//! Pickles of tensors and arrays: PyTorch's checkpoints in all their forms, and bare pickles.
//!
//! A checkpoint is a pickle and some storages. [`pickle`] turns the pickle into inert objects,
//! [`walk`] names what they hold, and [`rebuild`] recognises the tensors among them.

mod bare;
mod computed;
mod container;
mod inline;
mod members;
mod numpy;
pub(super) mod pickle;
mod plain;
mod rebuild;
mod storage;
mod tar;
#[cfg(test)]
mod tests;
mod walk;

pub(super) use bare::{ZippedObjects, detect_pickle, parse_objects, parse_pickle};
pub(super) use container::{detect, parse};
pub(super) use inline::latin1_text;
pub(super) use numpy::is_array as is_numpy_array;
pub(super) use plain::scalar;
pub(super) use rebuild::dtype;
pub(super) use storage::axes;
pub(super) use walk::Budget;
