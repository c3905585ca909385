//! GGUF, the format of llama.cpp: typed metadata, a list of tensors, then their bytes.

mod cursor;
mod read;
mod split;
#[cfg(test)]
mod tests;
mod types;
mod write;

pub(crate) use read::parse;
pub(crate) use split::{check_joined, check_split};
pub(crate) use write::plan;

pub(crate) const MAGIC: &[u8] = b"GGUF";

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u32 = 32;
