//! PyTorch checkpoints: the zip form, TorchScript, and the legacy form.
//!
//! Each is a pickle and some storages. [`pickle`] turns the pickle into inert objects, [`walk`]
//! names what they hold, and [`rebuild`] recognises the tensors among them.

mod container;
mod latin1;
mod members;
mod numpy;
mod pickle;
mod plain;
mod rebuild;
mod storage;
#[cfg(test)]
mod tests;
mod walk;

pub(super) use container::{detect, parse};
