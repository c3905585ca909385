//! The keys of maps.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::Int;
use crate::error::Quoted;

/// A key of a [`Map`](super::Map). Keys of different kinds are never equal, and floats are equal
/// when their bits are.
///
/// `Display` gives the key as it appears in a tensor's dotted name.
#[derive(Clone)]
#[non_exhaustive]
pub enum Key {
    /// Text.
    Text(String),
    /// An integer, as in the state of a PyTorch optimizer.
    Int(Int),
    /// Bytes.
    Bytes(Vec<u8>),
    /// True or false.
    Bool(bool),
    /// A float.
    Float(f64),
    /// No value.
    None,
}

/// What of a key is compared and hashed.
#[derive(PartialEq, Hash)]
enum Identity<'k> {
    Text(&'k str),
    Int(Int),
    Bytes(&'k [u8]),
    Bool(bool),
    Float(u64),
    None,
}

impl Key {
    fn identity(&self) -> Identity<'_> {
        match self {
            Self::Text(text) => Identity::Text(text),
            Self::Int(value) => Identity::Int(*value),
            Self::Bytes(bytes) => Identity::Bytes(bytes),
            Self::Bool(value) => Identity::Bool(*value),
            Self::Float(value) => Identity::Float(value.to_bits()),
            Self::None => Identity::None,
        }
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.identity().hash(hasher);
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Int(value) => write!(f, "{value}"),
            Self::Bytes(bytes) => write!(f, "{}", bytes.escape_ascii()),
            Self::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::None => f.write_str("None"),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "{}", Quoted(text)),
            Self::Bytes(bytes) => write!(f, "b{}", Quoted(&String::from_utf8_lossy(bytes))),
            _ => write!(f, "{self}"),
        }
    }
}

macro_rules! keys_from {
    ($($($type:ty),+ => $variant:ident;)+) => {$($(
        impl From<$type> for Key {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

keys_from! {
    &str, String => Text;
    Int, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize => Int;
    &[u8], Vec<u8> => Bytes;
    bool => Bool;
    f64 => Float;
}
