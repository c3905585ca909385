//! The wire format of Python's `portal` package, which `docs/trees.md` describes.

mod msgpack;
mod pack;
mod unpack;

use std::borrow::Cow;
use std::sync::Arc;

pub use pack::{Packed, Piece};
pub use unpack::UnpackOptions;

use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::npy::{parse_type_string, type_string};
use crate::tensor::TensorRef;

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

/// The name of a tensor's type, and the byte order that the name stands for. It is NumPy's where
/// there is one, and otherwise an extension.
fn type_name<'t>(tensor: &'t TensorRef<'_>) -> (Cow<'t, str>, ByteOrder) {
    let (dtype, order) = (tensor.dtype(), tensor.byte_order());
    let described = tensor.numpy_descr().map(|descr| descr.trim_matches(['\'', '"']));
    if let Some(name) =
        described.filter(|name| parse_type_name(name).is_ok_and(|read| read.0 == dtype))
    {
        return (name.into(), order);
    }
    // NumPy would take the `<V2` that stands for bf16 in its files to be mere bytes.
    match (type_string(dtype, order).filter(|_| dtype != DType::BF16), dtype.numpy_name()) {
        (Some(name), _) => (name.into(), order),
        (None, Some(name)) if dtype.size().is_some() => (name.into(), ByteOrder::Little),
        // Unmarked, `f4` would mean something else to NumPy.
        _ => (format!("{OUR_PREFIX}{dtype}").into(), ByteOrder::Little),
    }
}

/// The dtype and byte order that `name` stands for and, if it says more than they do, its `descr`.
fn parse_type_name(name: &str) -> Result<(DType, ByteOrder, Option<Arc<str>>)> {
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"<>|=?[]_.".contains(&byte)) {
        bail!(Malformed, "{} is not the name of a type", Quoted(name));
    }
    if let Some(ours) = name.strip_prefix(OUR_PREFIX) {
        return match DType::ALL.iter().find(|dtype| dtype.name() == ours) {
            Some(&dtype) => Ok((dtype, ByteOrder::Little, None)),
            None => Err(newer_extension(name)),
        };
    }
    let (dtype, order) = parse_type_string(name)?;
    let is_described = matches!(dtype, DType::Opaque(_)) && !name.starts_with("|V");
    let order = if name.starts_with(['<', '>', '=']) { order } else { ByteOrder::Little };
    Ok((dtype, order, is_described.then(|| format!("'{name}'").into())))
}
