//! One value: a number, a boolean, a text or an array of them.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::Array;
use crate::error::{Quoted, Result, bail, error};

/// One value of a file's [`Metadata`](super::Metadata).
///
/// `Display` gives text as it is and anything else as JSON, which is how formats that hold only
/// text store it. Floats that JSON has no number for become the text `NaN`, `Infinity` or
/// `-Infinity`.
///
/// ```
/// use tensorfile::Value;
///
/// assert_eq!(Value::from(4096u32).as_u64(), Some(4096));
/// assert_eq!(Value::from(vec![0.5, f32::INFINITY]).to_string(), r#"[0.5,"Infinity"]"#);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are named for their types")]
pub enum Value {
    Bool(bool),
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    F64(f64),
    String(String),
    /// Text that is not UTF-8, as some tokens are. It is shown with U+FFFD for the bad bytes.
    Bytes(Vec<u8>),
    Array(Array),
}

/// The type of a [`Value`], or of the elements of an [`Array`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are named for their types")]
pub enum ValueKind {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F32,
    F64,
    /// Text, be it UTF-8 or not.
    String,
    Array,
}

impl Value {
    /// The text, if this is text and UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The bytes, if this is text, be it UTF-8 or not.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            _ => self.as_str().map(str::as_bytes),
        }
    }

    /// The value, if this is a boolean. Numbers are not.
    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Self::Bool(boolean) => Some(boolean),
            _ => None,
        }
    }

    /// The number, if this is an integer of any width and not negative.
    pub fn as_u64(&self) -> Option<u64> {
        self.as_integer()?.try_into().ok()
    }

    /// The number, if this is an integer of any width that fits.
    pub fn as_i64(&self) -> Option<i64> {
        self.as_integer()?.try_into().ok()
    }

    /// The number, if this is one. Integers beyond 2⁵³ are rounded.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(number) => Some(number.into()),
            Self::F64(number) => Some(number),
            _ => self.as_integer().map(|number| number as f64),
        }
    }

    /// The array, if this is one.
    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    /// Reads `text` as one value of `kind`, or as a JSON array of them.
    pub(crate) fn parse_as(text: &str, kind: ValueKind, is_array: bool) -> Result<Self> {
        match (kind, is_array) {
            (ValueKind::Array, _) => bail!(Unsupported, "arrays of arrays cannot be given as text"),
            (_, true) => parse_array(text, kind).map(Self::Array),
            (_, false) => parse_scalar(text, kind),
        }
    }

    /// Text from a file, with every byte kept.
    pub(crate) fn from_text(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::String)
    }

    fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(number) => number.into(),
            Self::I8(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I32(number) => number.into(),
            Self::U64(number) => number.into(),
            Self::I64(number) => number.into(),
            _ => return None,
        })
    }

    fn non_finite_name(&self) -> Option<&'static str> {
        match self.as_f64()? {
            f64::INFINITY => Some("Infinity"),
            f64::NEG_INFINITY => Some("-Infinity"),
            number => number.is_nan().then_some("NaN"),
        }
    }
}

macro_rules! numbers {
    ($($type:ty => $variant:ident),+) => {
        $(impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self::$variant(number)
            }
        }

        impl From<Vec<$type>> for Array {
            fn from(numbers: Vec<$type>) -> Self {
                let bytes = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
                Self::packed(ValueKind::$variant, numbers.len(), bytes)
            }
        })+

        impl ValueKind {
            /// The bytes that a value takes when packed, if all take the same.
            pub(crate) fn size(self) -> Option<usize> {
                match self {
                    Self::Bool => Some(1),
                    $(Self::$variant => Some(size_of::<$type>()),)+
                    Self::String | Self::Array => None,
                }
            }
        }

        impl Value {
            /// The type of this value.
            pub fn kind(&self) -> ValueKind {
                match self {
                    Self::Bool(_) => ValueKind::Bool,
                    $(Self::$variant(_) => ValueKind::$variant,)+
                    Self::String(_) | Self::Bytes(_) => ValueKind::String,
                    Self::Array(_) => ValueKind::Array,
                }
            }

            /// Decodes the little-endian bytes of a number or a boolean, or the bytes of a text.
            pub(crate) fn unpack(kind: ValueKind, bytes: &[u8]) -> Option<Self> {
                Some(match kind {
                    ValueKind::Bool => Self::Bool(*bytes.first()? != 0),
                    $(ValueKind::$variant => <$type>::from_le_bytes(*bytes.first_chunk()?).into(),)+
                    ValueKind::String => Self::from_text(bytes.to_vec()),
                    ValueKind::Array => return None,
                })
            }

            /// Appends the bytes that [`unpack`](Self::unpack) takes. An array has none.
            pub(crate) fn pack(&self, out: &mut Vec<u8>) {
                match self {
                    Self::Bool(boolean) => out.push((*boolean).into()),
                    $(Self::$variant(number) => out.extend(number.to_le_bytes()),)+
                    _ => out.extend_from_slice(self.as_bytes().unwrap_or_default()),
                }
            }
        }

        impl Serialize for Value {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if let Some(name) = self.non_finite_name().filter(|_| serializer.is_human_readable()) {
                    return serializer.serialize_str(name);
                }
                match self {
                    Self::Bool(boolean) => boolean.serialize(serializer),
                    $(Self::$variant(number) => number.serialize(serializer),)+
                    Self::String(_) | Self::Bytes(_) => serializer.collect_str(self),
                    Self::Array(array) => array.serialize(serializer),
                }
            }
        }
    };
}

numbers! {
    u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32,
    u64 => U64, i64 => I64, f32 => F32, f64 => F64
}

impl From<bool> for Value {
    fn from(boolean: bool) -> Self {
        Self::Bool(boolean)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}

impl<T> From<Vec<T>> for Value
where
    Array: From<Vec<T>>,
{
    fn from(elements: Vec<T>) -> Self {
        Self::Array(elements.into())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.non_finite_name()) {
            (_, Some(name)) => f.write_str(name),
            (Self::String(text), _) => f.write_str(text),
            (Self::Bytes(bytes), _) => f.write_str(&String::from_utf8_lossy(bytes)),
            _ => f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accessors_widen_but_never_wrap() {
        assert_eq!((Value::I8(-1).as_u64(), Value::I8(-1).as_i64()), (None, Some(-1)));
        assert_eq!((Value::U64(u64::MAX).as_i64(), Value::U16(7).as_f64()), (None, Some(7.0)));
        assert_eq!((Value::F32(1.0).as_u64(), Value::U8(1).as_bool()), (None, None));
    }

    #[test]
    fn floats_that_json_lacks_keep_their_names() {
        assert_eq!(Value::F32(0.1).to_string(), "0.1");
        assert_eq!(Value::F32(f32::NEG_INFINITY).to_string(), "-Infinity");
        assert_eq!(serde_json::to_string(&Value::F64(f64::NAN)).unwrap(), r#""NaN""#);
    }
}
