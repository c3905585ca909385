//! Nested values with tensor leaves: checkpoints that need no pickle, and samples that cross from
//! one process to another without being copied.
//!
//! A [`Tree`] is saved by [`SaveOptions::save_tree`](crate::SaveOptions::save_tree) and comes back
//! from [`Store::tree`](crate::Store::tree). For a pipe or a socket, [`pack`](Tree::pack) it in the
//! wire format of Python's `portal` package. A [`SharedTensor`] in it travels as a name.
//!
//! ```
//! use tensorfile::Tensor;
//! use tensorfile::tree::Tree;
//!
//! let tokens = Tensor::from_vec(vec![5u16, 1, 9], &[3])?;
//! let sample = Tree::from([("tokens", Tree::from(tokens)), ("source", "wiki".into())]);
//! let message = sample.pack()?.to_vec()?;
//! assert_eq!(Tree::unpack(&message)?, sample);
//! # Ok::<(), tensorfile::Error>(())
//! ```

mod branch;
mod leaf;
mod path;
pub(crate) mod renamed;
pub(crate) mod saved;
mod shared;
mod walk;
mod wire;

use std::fmt;
use std::ops::Index;

pub use branch::{List, Map};
pub use leaf::{Bytes, Int, Key};
pub use shared::SharedTensor;
pub use wire::{Packed, Piece, UnpackOptions};

use crate::dtype::{DType, DTypeKind, Element};
use crate::limits::Limits;
use crate::tensor::TensorRef;

#[cfg(all(doctest, unix))]
#[doc = include_str!("../../docs/trees.md")]
struct Manual;

/// Maps, lists and tuples, nested, with tensors and plain values as their leaves.
///
/// Cloning a tree copies its keys and text, but no tensor or bytes. Comparing two reads their
/// tensors: floats and elements are equal when their bits are, and the order of a map's keys does
/// not count. A tensor that cannot be read equals nothing.
#[derive(Default)]
#[non_exhaustive]
pub enum Tree<'a> {
    /// No value. It is a leaf like any other.
    #[default]
    None,
    /// True or false.
    Bool(bool),
    /// An integer of up to 128 bits.
    Int(Int),
    /// A float. Infinities and every NaN are kept bit for bit.
    Float(f64),
    /// Text.
    Text(String),
    /// Bytes, borrowed or owned.
    Bytes(Bytes<'a>),
    /// A tensor, borrowed or owned.
    Tensor(Box<TensorRef<'a>>),
    /// A tensor in shared memory, which is packed as its name alone.
    Shared(SharedTensor),
    /// Trees in order.
    List(List<'a>),
    /// Trees in order, which Python tells from a list.
    Tuple(List<'a>),
    /// Trees under keys, in the order given.
    Map(Map<'a>),
}

impl<'a> Tree<'a> {
    /// Makes a list.
    pub fn list(items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::List(items.into_iter().collect())
    }

    /// Makes a tuple.
    pub fn tuple(items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::Tuple(items.into_iter().collect())
    }

    /// Whether this is anything but a map, a list or a tuple.
    pub fn is_leaf(&self) -> bool {
        !matches!(self, Self::List(_) | Self::Tuple(_) | Self::Map(_))
    }

    /// What a map has under `key`, or a list or tuple at that position. Indexing does the same, and
    /// panics if there is nothing.
    pub fn get(&self, key: impl Into<Key>) -> Option<&Self> {
        self.position(&key.into()).and_then(|position| self.child(position))
    }

    /// The tensor, shared or not, if this is one.
    pub fn as_tensor(&self) -> Option<&TensorRef<'a>> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Shared(shared) => Some(shared.as_tensor()),
            _ => None,
        }
    }

    /// The text, if this is text.
    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The value of a bool, or of a `bool` tensor with no axes, which is how one unpacks.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { self.scalar(DTypeKind::Bool) }
    }

    /// The value of an integer, or of an integer tensor with no axes, if it fits `T`.
    pub fn as_int<T: TryFrom<i128> + TryFrom<u128>>(&self) -> Option<T> {
        match *self {
            Self::Int(value) => value.get(),
            _ => (self.scalar::<i64>(DTypeKind::Signed).map(Int::from))
                .or_else(|| self.scalar::<u64>(DTypeKind::Unsigned).map(Int::from))?
                .get(),
        }
    }

    /// The value of a float, or of a floating-point tensor with no axes.
    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(value) = *self { Some(value) } else { self.scalar(DTypeKind::Float) }
    }

    fn scalar<T: Element + Default>(&self, kind: DTypeKind) -> Option<T> {
        let tensor = self.as_tensor().filter(|t| t.shape().is_empty() && t.dtype().kind() == kind);
        let mut value = [T::default()];
        tensor?.read_into(&mut value).ok().map(|()| value[0])
    }

    fn position(&self, key: &Key) -> Option<usize> {
        match (self, key) {
            (Self::Map(map), _) => map.entries.get_index_of(key),
            (Self::List(items) | Self::Tuple(items), Key::Int(position)) => {
                position.get().filter(|&position| position < items.len())
            }
            _ => None,
        }
    }

    fn child(&self, position: usize) -> Option<&Self> {
        match self {
            Self::List(items) | Self::Tuple(items) => items.get(position),
            Self::Map(map) => map.entries.get_index(position).map(|(_, value)| value),
            _ => None,
        }
    }

    fn child_mut(&mut self, position: usize) -> Option<&mut Self> {
        match self {
            Self::List(items) | Self::Tuple(items) => items.get_mut(position),
            Self::Map(map) => map.entries.get_index_mut(position).map(|(_, value)| value),
            _ => None,
        }
    }

    fn children(&self) -> impl DoubleEndedIterator<Item = &Self> {
        let (items, values): (&[Self], _) = match self {
            Self::List(items) | Self::Tuple(items) => (items, Default::default()),
            Self::Map(map) => (&[], map.entries.values()),
            _ => Default::default(),
        };
        items.iter().chain(values)
    }

    fn children_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        let (items, values): (&mut [Self], _) = match self {
            Self::List(items) | Self::Tuple(items) => (items, Default::default()),
            Self::Map(map) => (&mut [], map.entries.values_mut()),
            _ => Default::default(),
        };
        items.iter_mut().chain(values)
    }

    /// A branch like this one with `None` for each child, or for a leaf just `None`.
    fn empty_like<'b>(&self) -> Tree<'b> {
        match self {
            Self::List(items) => Tree::list(items.iter().map(|_| Tree::None)),
            Self::Tuple(items) => Tree::tuple(items.iter().map(|_| Tree::None)),
            Self::Map(map) => map.iter().map(|(key, _)| (key.clone(), Tree::None)).collect(),
            _ => Tree::None,
        }
    }

    /// What this is, in words for a message.
    fn describe(&self) -> String {
        match self {
            Self::List(items) => format!("a list of {}", items.len()),
            Self::Tuple(items) => format!("a tuple of {}", items.len()),
            Self::Map(map) => format!("a map of {}", map.len()),
            _ => "a leaf".to_owned(),
        }
    }
}

impl Clone for Tree<'_> {
    fn clone(&self) -> Self {
        let (mut copy, mut pending) = (Self::None, Vec::new());
        let mut next = Some((self, &mut copy));
        while let Some((from, to)) = next {
            *to = match from {
                Self::None | Self::List(_) | Self::Tuple(_) | Self::Map(_) => from.empty_like(),
                Self::Bool(value) => Self::Bool(*value),
                Self::Int(value) => Self::Int(*value),
                Self::Float(value) => Self::Float(*value),
                Self::Text(text) => Self::Text(text.clone()),
                Self::Bytes(bytes) => Self::Bytes(bytes.clone()),
                Self::Tensor(tensor) => Self::Tensor(tensor.clone()),
                Self::Shared(shared) => Self::Shared(shared.clone()),
            };
            pending.extend(from.children().zip(to.children_mut()));
            next = pending.pop();
        }
        copy
    }
}

impl<'b> PartialEq<Tree<'b>> for Tree<'_> {
    fn eq(&self, other: &Tree<'b>) -> bool {
        let mut pending = vec![(self, other)];
        while let Some(pair) = pending.pop() {
            let equal = match pair {
                (Tree::None, Tree::None) => true,
                (Tree::Bool(a), Tree::Bool(b)) => a == b,
                (Tree::Int(a), Tree::Int(b)) => a == b,
                (Tree::Float(a), Tree::Float(b)) => a.to_bits() == b.to_bits(),
                (Tree::Text(a), Tree::Text(b)) => a == b,
                (Tree::Bytes(a), Tree::Bytes(b)) => a[..] == b[..],
                (Tree::Tensor(a), Tree::Tensor(b)) => same_type(a, b) && same_elements(a, b),
                (Tree::Shared(a), Tree::Shared(b)) => {
                    a.name() == b.name()
                        && a.byte_order() == b.byte_order()
                        && same_type(a.as_tensor(), b.as_tensor())
                }
                (Tree::List(a), Tree::List(b)) | (Tree::Tuple(a), Tree::Tuple(b)) => {
                    pending.extend(a.iter().zip(b.iter()));
                    a.len() == b.len()
                }
                (Tree::Map(a), Tree::Map(b)) => {
                    let before = pending.len();
                    pending.extend(a.iter().map_while(|(key, value)| Some((value, b.get(key)?))));
                    a.len() == b.len() && pending.len() - before == a.len()
                }
                _ => false,
            };
            if !equal {
                return false;
            }
        }
        true
    }
}

fn same_type(a: &TensorRef<'_>, b: &TensorRef<'_>) -> bool {
    (a.dtype(), a.shape(), a.numpy_descr()) == (b.dtype(), b.shape(), b.numpy_descr())
}

fn same_elements(a: &TensorRef<'_>, b: &TensorRef<'_>) -> bool {
    a.is_empty()
        || a.dtype() == DType::Opaque(0)
        || matches!((a.view_bytes(), b.view_bytes()), (Ok(a), Ok(b)) if a[..] == b[..])
}

impl<K: Into<Key>> Index<K> for Tree<'_> {
    type Output = Self;

    #[track_caller]
    fn index(&self, key: K) -> &Self {
        let key = key.into();
        match self.position(&key).and_then(|position| self.child(position)) {
            Some(child) => child,
            None => panic!("{} has nothing at {key:?}", self.describe()),
        }
    }
}

impl fmt::Debug for Tree<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Shown { tree: self, levels: Limits::default().nesting }.fmt(f)
    }
}

/// The first so many levels of a tree.
struct Shown<'t> {
    tree: &'t Tree<'t>,
    levels: u64,
}

impl fmt::Debug for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let below = |tree| Shown { tree, levels: self.levels - 1 };
        match self.tree {
            Tree::None => f.write_str("None"),
            Tree::Bool(value) => value.fmt(f),
            Tree::Int(value) => value.fmt(f),
            Tree::Float(value) => value.fmt(f),
            Tree::Text(text) => text.fmt(f),
            Tree::Bytes(bytes) => bytes.fmt(f),
            Tree::Tensor(tensor) => tensor.fmt(f),
            Tree::Shared(shared) => shared.fmt(f),
            _ if self.levels == 0 => f.write_str(".."),
            Tree::List(items) => f.debug_list().entries(items.iter().map(below)).finish(),
            Tree::Tuple(items) => {
                f.write_str("Tuple")?;
                f.debug_list().entries(items.iter().map(below)).finish()
            }
            Tree::Map(map) => {
                f.debug_map().entries(map.iter().map(|(key, value)| (key, below(value)))).finish()
            }
        }
    }
}

macro_rules! trees_from {
    ($($($type:ty),+ => $variant:ident;)+) => {$($(
        impl<'a> From<$type> for Tree<'a> {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

trees_from! {
    bool => Bool;
    Int, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize => Int;
    f32, f64 => Float;
    &str, String => Text;
    Bytes<'a>, &'a [u8], Vec<u8> => Bytes;
    TensorRef<'a> => Tensor;
    SharedTensor => Shared;
    Map<'a> => Map;
}

/// Makes a map.
impl<'a, K: Into<Key>, V: Into<Tree<'a>>> FromIterator<(K, V)> for Tree<'a> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self::Map(entries.into_iter().collect())
    }
}

/// Makes a map.
impl<'a, K: Into<Key>, V: Into<Tree<'a>>, const N: usize> From<[(K, V); N]> for Tree<'a> {
    fn from(entries: [(K, V); N]) -> Self {
        Self::from_iter(entries)
    }
}
