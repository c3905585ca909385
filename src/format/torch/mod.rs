//! PyTorch checkpoints: the zip form, TorchScript, and the legacy form.
//!
//! Each is a pickle and some storages. [`pickle`] turns the pickle into inert objects, [`walk`]
//! names what they hold, and [`rebuild`] recognises the tensors among them.

mod archive;
mod latin1;
mod legacy;
mod members;
mod numpy;
mod pickle;
mod plain;
mod rebuild;
mod storage;
#[cfg(test)]
mod tests;
mod view;
mod walk;

pub(crate) use archive::{is_checkpoint, parse};
pub(crate) use legacy::{is_legacy, parse_legacy};
