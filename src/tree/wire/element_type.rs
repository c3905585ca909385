//! How the wire names a type of element: as NumPy does where it can, and by extension elsewhere.

use std::borrow::Cow;
use std::sync::Arc;

use super::{OUR_PREFIX, newer_extension};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Quoted, Result, bail};
use crate::format::npy::{parse_type_string, type_string};
use crate::tensor::TensorRef;

/// The name of a tensor's type, and the byte order that the name stands for.
pub(super) fn name_of<'t>(tensor: &'t TensorRef<'_>) -> (Cow<'t, str>, ByteOrder) {
    let (dtype, order) = (tensor.dtype(), tensor.byte_order());
    let described = tensor.numpy_descr().map(|descr| descr.trim_matches(['\'', '"']));
    if let Some(name) = described.filter(|name| parse(name).is_ok_and(|read| read.0 == dtype)) {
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
pub(super) fn parse(name: &str) -> Result<(DType, ByteOrder, Option<Arc<str>>)> {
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
