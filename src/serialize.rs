//! serde for dtypes, specs and metadata.

use std::convert::identity;
use std::fmt;

use indexmap::IndexMap;
use serde::de::{self, SeqAccess, Visitor};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::dtype::DType;
use crate::format::{Array, Metadata, TensorSpec, Value, ValueKind};

/// As its name, such as `"bf16"`.
impl Serialize for DType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// From any name that `FromStr` reads.
impl<'de> Deserialize<'de> for DType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// As `{"name": "w", "dtype": "f32", "shape": [2, 3]}`, with `numpy_descr` if it has one.
impl Serialize for TensorSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A compact format may find fields by position, so there none is left out.
        let has_descr = self.numpy_descr.is_some() || !serializer.is_human_readable();
        let mut fields = serializer.serialize_struct("TensorSpec", 3 + usize::from(has_descr))?;
        fields.serialize_field("name", &self.name)?;
        fields.serialize_field("dtype", &self.dtype)?;
        fields.serialize_field("shape", &self.shape)?;
        if has_descr {
            fields.serialize_field("numpy_descr", &self.numpy_descr.as_deref())?;
        }
        fields.end()
    }
}

impl<'de> Deserialize<'de> for TensorSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename = "TensorSpec")]
        struct Fields {
            name: String,
            dtype: DType,
            shape: Vec<usize>,
            numpy_descr: Option<String>,
        }
        let Fields { name, dtype, shape, numpy_descr } = Fields::deserialize(deserializer)?;
        Ok(Self { name, dtype, shape, numpy_descr: numpy_descr.map(Into::into) })
    }
}

/// From a map of plain values, as `Serialize` writes it. Numbers get the width that the format
/// reports, which in JSON is 64 bits. [`TypedMetadata`] keeps every type.
impl<'de> Deserialize<'de> for Metadata {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(IndexMap::<String, Value>::deserialize(deserializer)?.into_iter().collect())
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PlainValue)
    }
}

struct PlainValue;

macro_rules! visits {
    ($($visit:ident($type:ty)),+) => {$(
        fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for PlainValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a boolean, a string, or an array of one of these")
    }

    visits! {
        visit_u8(u8), visit_i8(i8), visit_u16(u16), visit_i16(i16), visit_u32(u32), visit_i32(i32),
        visit_u64(u64), visit_i64(i64), visit_f32(f32), visit_f64(f64), visit_bool(bool),
        visit_str(&str), visit_string(String)
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Value, E> {
        Ok(Value::from_text(bytes.to_vec()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let values = std::iter::from_fn(|| items.next_element().transpose());
        let array = array_of(&values.collect::<Result<Vec<_>, _>>()?);
        array.map(Value::Array).ok_or_else(|| de::Error::custom("an array mixes types of value"))
    }
}

/// `values` in the type that they all have, or else in one that holds all their numbers.
fn array_of(values: &[Value]) -> Option<Array> {
    fn all<T>(values: &[Value], get: impl Fn(&Value) -> Option<T>) -> Option<Array>
    where
        Array: From<Vec<T>>,
    {
        values.iter().map(get).collect::<Option<Vec<_>>>().map(Array::from)
    }
    let kind = values.first().map_or(ValueKind::String, Value::kind);
    if values.iter().any(|value| value.kind() != kind) {
        let integers = all(values, Value::as_i64).or_else(|| all(values, Value::as_u64));
        return integers.or_else(|| all(values, as_float));
    }
    match kind {
        ValueKind::Array => all(values, |value| value.as_array().cloned()),
        ValueKind::String => Some(Array::from_texts(values.iter().filter_map(Value::as_bytes))),
        _ => {
            let mut bytes = Vec::new();
            values.iter().for_each(|value| value.pack(&mut bytes));
            Some(Array::packed(kind, values.len(), bytes))
        }
    }
}

/// A number, or the name of one that JSON lacks.
fn as_float(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(name @ ("NaN" | "Infinity" | "-Infinity")) => name.parse().ok(),
        _ => value.as_f64(),
    }
}

/// [`Metadata`] that is serialized with the type of each value, and so comes back the same from any
/// format. GGUF's readers insist on those types.
///
/// ```
/// use tensorfile::{Metadata, TypedMetadata};
///
/// let metadata = Metadata::from_iter([("llama.block_count", 32u32)]);
/// assert_eq!(serde_json::to_string(&metadata)?, r#"{"llama.block_count":32}"#);
///
/// let json = serde_json::to_string(&TypedMetadata(metadata.clone()))?;
/// assert_eq!(json, r#"{"llama.block_count":{"u32":32}}"#);
/// assert_eq!(serde_json::from_str::<TypedMetadata>(&json)?.0, metadata);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TypedMetadata(pub Metadata);

impl Serialize for TypedMetadata {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, Typed::from(value))))
    }
}

impl<'de> Deserialize<'de> for TypedMetadata {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(IndexMap::<String, Typed>::deserialize(deserializer)?.into_iter().collect()))
    }
}

/// A float of either width, which is written by name where JSON has no number for it.
struct Float(f64);

impl Serialize for Float {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Value::F64(self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return f64::deserialize(deserializer).map(Self);
        }
        let number = as_float(&Value::deserialize(deserializer)?);
        number.map(Self).ok_or_else(|| de::Error::custom("a float must be a number"))
    }
}

/// Makes the tagged forms of a value and of an array. Compact formats store a variant's position,
/// so new ones go last.
macro_rules! typed {
    ($($variant:ident($type:ty): $encode:expr, $decode:expr;)+) => {
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Typed {
            $($variant($type),)+
            String(String),
            Bytes(Vec<u8>),
            Array(TypedArray),
        }

        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum TypedArray {
            $($variant(Vec<$type>),)+
            String(Vec<String>),
            /// Texts of which some are not UTF-8.
            Bytes(Vec<Vec<u8>>),
            Array(Vec<TypedArray>),
        }

        impl From<&Value> for Typed {
            fn from(value: &Value) -> Self {
                match value {
                    $(Value::$variant(value) => Self::$variant($encode(*value)),)+
                    Value::String(text) => Self::String(text.clone()),
                    Value::Bytes(bytes) => Self::Bytes(bytes.clone()),
                    Value::Array(array) => Self::Array(array.into()),
                }
            }
        }

        impl From<Typed> for Value {
            fn from(typed: Typed) -> Self {
                match typed {
                    $(Typed::$variant(value) => Self::$variant($decode(value)),)+
                    Typed::String(text) => Self::String(text),
                    Typed::Bytes(bytes) => Self::Bytes(bytes),
                    Typed::Array(array) => Self::Array(array.into()),
                }
            }
        }

        impl From<&Array> for TypedArray {
            fn from(array: &Array) -> Self {
                match array.element_kind() {
                    ValueKind::Array => {
                        let encode = |value: Value| value.as_array().map(Self::from);
                        Self::Array(array.iter().filter_map(encode).collect())
                    }
                    $(ValueKind::$variant => {
                        let encode = |value| match value {
                            Value::$variant(value) => Some($encode(value)),
                            _ => None,
                        };
                        Self::$variant(array.iter().filter_map(encode).collect())
                    })+
                    ValueKind::String => {
                        let text = |value: Value| value.as_str().map(str::to_owned);
                        let bytes = |value: Value| value.as_bytes().map(<[u8]>::to_vec);
                        match array.iter().map(text).collect() {
                            Some(texts) => Self::String(texts),
                            None => Self::Bytes(array.iter().filter_map(bytes).collect()),
                        }
                    }
                }
            }
        }

        impl From<TypedArray> for Array {
            fn from(typed: TypedArray) -> Self {
                match typed {
                    $(TypedArray::$variant(all) => {
                        Vec::from_iter(all.into_iter().map($decode)).into()
                    })+
                    TypedArray::String(texts) => Self::from_texts(texts),
                    TypedArray::Bytes(texts) => Self::from_texts(texts),
                    TypedArray::Array(all) => {
                        Vec::from_iter(all.into_iter().map(Self::from)).into()
                    }
                }
            }
        }
    };
}

typed! {
    Bool(bool): identity, identity;
    U8(u8): identity, identity;
    I8(i8): identity, identity;
    U16(u16): identity, identity;
    I16(i16): identity, identity;
    U32(u32): identity, identity;
    I32(i32): identity, identity;
    U64(u64): identity, identity;
    I64(i64): identity, identity;
    F32(Float): |number: f32| Float(number.into()), |number: Float| number.0 as f32;
    F64(Float): Float, |number: Float| number.0;
}
