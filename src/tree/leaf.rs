//! Plain values: the leaves that Rust has no one type for, and the keys of maps.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use crate::error::{Error, Quoted, Result, error};

/// An integer from `i128::MIN` to `u128::MAX`. NumPy's random generators need all of that.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Int {
    negative: bool,
    /// Two's complement. As bytes, it does not raise the alignment of every tree to 16.
    bits: [u8; 16],
}

impl Int {
    /// The value as any of Rust's integers, if it fits.
    pub fn get<T: TryFrom<i128> + TryFrom<u128>>(self) -> Option<T> {
        match self.negative {
            true => T::try_from(i128::from_ne_bytes(self.bits)).ok(),
            false => T::try_from(u128::from_ne_bytes(self.bits)).ok(),
        }
    }
}

macro_rules! ints_from {
    ($($signed:ty, $unsigned:ty;)+) => {$(
        impl From<$signed> for Int {
            fn from(value: $signed) -> Self {
                Self { negative: value < 0, bits: (value as i128).to_ne_bytes() }
            }
        }

        impl From<$unsigned> for Int {
            fn from(value: $unsigned) -> Self {
                Self { negative: false, bits: (value as u128).to_ne_bytes() }
            }
        }
    )+};
}

ints_from! { i8, u8; i16, u16; i32, u32; i64, u64; i128, u128; isize, usize; }

impl FromStr for Int {
    type Err = Error;

    /// Reads decimal digits, with or without a sign.
    fn from_str(text: &str) -> Result<Self> {
        (text.parse::<u128>().map(Self::from).or_else(|_| text.parse::<i128>().map(Self::from)))
            .map_err(|_| error!(InvalidValue, "{} is no integer of up to 128 bits", Quoted(text)))
    }
}

impl fmt::Display for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.negative {
            true => i128::from_ne_bytes(self.bits).fmt(f),
            false => u128::from_ne_bytes(self.bits).fmt(f),
        }
    }
}

impl fmt::Debug for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Bytes that are borrowed, owned, or part of what a tree was unpacked from. Clones share them.
#[derive(Clone)]
pub struct Bytes<'a>(Arc<dyn AsRef<[u8]> + Send + Sync + 'a>);

impl<'a> Bytes<'a> {
    /// Takes over the owner of some bytes, or a reference to them, without copying.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'a) -> Self {
        Self(Arc::new(owner))
    }
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes)
    }
}

impl From<Vec<u8>> for Bytes<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(bytes)
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl fmt::Debug for Bytes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.escape_ascii())
    }
}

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
