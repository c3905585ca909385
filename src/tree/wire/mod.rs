//! The wire format of Python's `portal` package, which `docs/trees.md` describes.

mod element_type;
mod msgpack;
mod pack;
mod unpack;

pub use pack::{Packed, Piece};
pub use unpack::UnpackOptions;

use crate::error::{Error, Quoted, error};

/// The bytes of the count of buffers, and of each one's size.
const WORD: usize = 8;

/// The buffer of a leaf that has nothing to send.
const FILLER: &[u8] = &[0];

/// Starts the name of each of our extensions. The wire has no place for a version, so a name never
/// changes its meaning, and a later version takes a new one.
const OUR_PREFIX: &str = "tensorfile.";

fn newer_extension(name: &str) -> Error {
    error!(
        Unsupported,
        "the packed tree uses the extension {}, which this release lacks; upgrade tensorfile",
        Quoted(name)
    )
}

/// The word that starts each leaf's spec.
mod kind {
    pub const NONE: &str = "none";
    pub const TEXT: &str = "utf8";
    pub const BYTES: &str = "bytes";
    pub const ARRAY: &str = "array";
    pub const SHARED: &str = "sharray";
    /// Ours: an integer too wide for NumPy, in decimal.
    pub const WIDE_INT: &str = "tensorfile.int";
}
