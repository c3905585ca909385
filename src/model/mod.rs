//! What a model's folder means to the libraries that load it: transformers, peft and diffusers.
//!
//! This reads folders and small JSON files, and writes nothing. Only [`quantization`] uses a store.

pub(crate) mod config;
pub(crate) mod locate;
pub(crate) mod names;
pub(crate) mod quantization;
pub(crate) mod side_files;
pub(crate) mod ties;
