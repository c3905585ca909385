//! Edits that are described in words: by a path, or by a value's text.

use std::path::Path;

use serde_json::value::RawValue;

use crate::error::{Quoted, Result, bail, error};
use crate::format::{Array, Value, ValueKind};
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
    match like.as_array() {
        Some(array) if array.element_kind() == ValueKind::Array => {
            bail!(Unsupported, "arrays of arrays cannot be given as text")
        }
        Some(array) => parse_array(text, array.element_kind()).map(Value::Array),
        None => parse_scalar(text, like.kind()),
    }
}

fn parse_scalar(text: &str, kind: ValueKind) -> Result<Value> {
    fn parsed<T: std::str::FromStr + Into<Value>>(text: &str) -> Option<Value> {
        text.trim().parse().ok().map(T::into)
    }
    let value = match kind {
        ValueKind::String => return Ok(text.into()),
        ValueKind::Array => None,
        ValueKind::Bool => parsed::<bool>(&text.to_ascii_lowercase()),
        ValueKind::U8 => parsed::<u8>(text),
        ValueKind::I8 => parsed::<i8>(text),
        ValueKind::U16 => parsed::<u16>(text),
        ValueKind::I16 => parsed::<i16>(text),
        ValueKind::U32 => parsed::<u32>(text),
        ValueKind::I32 => parsed::<i32>(text),
        ValueKind::U64 => parsed::<u64>(text),
        ValueKind::I64 => parsed::<i64>(text),
        ValueKind::F32 => parsed::<f32>(text),
        ValueKind::F64 => parsed::<f64>(text),
    };
    // Digits too large for a float parse as infinity.
    let has_digits = text.contains(|c: char| c.is_ascii_digit());
    let overflowed = |value: &Value| has_digits && value.as_f64().is_some_and(f64::is_infinite);
    value.filter(|value| !overflowed(value)).ok_or_else(|| {
        error!(InvalidValue, "{} is no value of type {}", Quoted(text), name_of(kind))
    })
}

fn parse_array(text: &str, kind: ValueKind) -> Result<Array> {
    let refusal = |cause: serde_json::Error| {
        error!(InvalidValue, "{} is no JSON array of {}: {cause}", Quoted(text), name_of(kind))
    };
    if kind == ValueKind::String {
        return serde_json::from_str::<Vec<String>>(text).map(Array::from_texts).map_err(refusal);
    }
    let elements: Vec<&RawValue> = serde_json::from_str(text).map_err(refusal)?;
    let mut bytes = Vec::new();
    for element in &elements {
        // JSON has NaN and the infinities only as text.
        parse_scalar(element.get().trim_matches('"'), kind)?.pack(&mut bytes);
    }
    Ok(Array::packed(kind, elements.len(), bytes))
}

fn name_of(kind: ValueKind) -> String {
    format!("{kind:?}").to_ascii_lowercase()
}
