//! Reading text as a value of a given type.

use serde_json::value::RawValue;

use super::{Array, Value, ValueKind};
use crate::error::{Quoted, Result, bail, error};

impl Value {
    /// Reads `text` as one value of `kind`, or as a JSON array of them.
    pub(crate) fn parse_as(text: &str, kind: ValueKind, is_array: bool) -> Result<Self> {
        match (kind, is_array) {
            (ValueKind::Array, _) => bail!(Unsupported, "arrays of arrays cannot be given as text"),
            (_, true) => parse_array(text, kind).map(Self::Array),
            (_, false) => parse_scalar(text, kind),
        }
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
