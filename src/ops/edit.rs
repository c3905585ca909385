//! Edits that are described in words: by a path, or by a value's text.

use std::path::Path;

use crate::error::Result;
use crate::format::{Array, Value};
use crate::store::{Edit, Meter, Progress, Store};
use crate::tensor::Tensor;

/// Gives a checksum to each tensor of a safetensors model that lacks one, and returns how many did.
/// Checksums that exist are kept, and if none is missing nothing is written.
///
/// This commits by replacement. To do it in place, see [`Edit::add_checksums`].
pub fn checksum(path: impl AsRef<Path>, progress: &Progress) -> Result<usize> {
    let mut edit = Edit::open(path)?;
    let added = edit.add_checksums()?;
    edit.set_progress(progress.clone());
    edit.commit().map(|()| added)
}

/// The tensor that `source` offers under `name`: its only one, or else the one so called. It is
/// read through and checked against its checksum, if it has one, since an edit gives it a new one.
pub fn tensor_for(source: &Store, name: &str) -> Result<Tensor> {
    let is_lone = source.len() == 1 && source.unreadable().len() == 0;
    let index = if is_lone { 0 } else { source.inventory().lookup(name)? };
    source.verify_at(index, &Meter::silent())?;
    source.tensor_at(index)
}

/// Reads `text` as a value of the same type as `like`. An array is written as JSON.
///
/// ```
/// use tensorfile::{Value, ops};
///
/// assert_eq!(ops::parse_like("8192", &Value::U32(4096))?, Value::U32(8192));
/// assert_eq!(ops::parse_like("[1, 2]", &vec![0i8].into())?, vec![1i8, 2].into());
/// assert!(ops::parse_like("-1", &Value::U32(4096)).is_err());
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn parse_like(text: &str, like: &Value) -> Result<Value> {
    let elements = like.as_array().map(Array::element_kind);
    Value::parse_as(text, elements.unwrap_or(like.kind()), elements.is_some())
}
