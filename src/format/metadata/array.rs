//! Arrays of values, kept packed: a vocabulary has a quarter of a million strings.

use std::fmt;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::{Value, ValueKind};

/// A list of [`Value`]s of one type, which are decoded only when asked for. Clones share them.
///
/// ```
/// use tensorfile::{Array, Value, ValueKind};
///
/// let tokens = Array::from(vec!["<s>", "the"]);
/// assert_eq!((tokens.element_kind(), tokens.len()), (ValueKind::String, 2));
/// assert_eq!(tokens.iter().nth(1), Some(Value::from("the")));
/// ```
#[derive(Clone, PartialEq)]
pub struct Array(Arc<Elements>);

#[derive(PartialEq)]
pub(crate) enum Elements {
    /// End to end and little-endian. Each text follows its length, a `u64`.
    Packed {
        kind: ValueKind,
        len: usize,
        bytes: Vec<u8>,
    },
    Nested(Vec<Array>),
}

impl Array {
    /// An array of texts, which need not be UTF-8. Copies them.
    pub fn from_texts(texts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let (mut len, mut bytes) = (0, Vec::new());
        for text in texts {
            bytes.extend((text.as_ref().len() as u64).to_le_bytes());
            bytes.extend_from_slice(text.as_ref());
            len += 1;
        }
        Self::packed(ValueKind::String, len, bytes)
    }

    /// The type of the elements, which an empty array has too.
    pub fn element_kind(&self) -> ValueKind {
        match *self.0 {
            Elements::Packed { kind, .. } => kind,
            Elements::Nested(_) => ValueKind::Array,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        match &*self.0 {
            Elements::Packed { len, .. } => *len,
            Elements::Nested(arrays) => arrays.len(),
        }
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Decodes the elements in turn, copying each text. Those that are skipped are not decoded.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value> + Clone {
        Iter { array: self, index: 0, offset: 0 }
    }

    pub(crate) fn packed(kind: ValueKind, len: usize, bytes: Vec<u8>) -> Self {
        Self(Arc::new(Elements::Packed { kind, len, bytes }))
    }

    pub(crate) fn elements(&self) -> &Elements {
        &self.0
    }
}

#[derive(Clone)]
struct Iter<'a> {
    array: &'a Array,
    index: usize,
    /// Of the next packed element.
    offset: usize,
}

impl Iterator for Iter<'_> {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<Value> {
        let exists = skipped < self.len();
        self.index = if exists { self.index + skipped + 1 } else { self.array.len() };
        let (kind, bytes) = match self.array.elements() {
            _ if !exists => return None,
            Elements::Nested(arrays) => return Some(arrays[self.index - 1].clone().into()),
            Elements::Packed { kind, bytes, .. } => (*kind, bytes),
        };
        if let Some(size) = kind.size() {
            return Value::unpack(kind, bytes.get((self.index - 1) * size..)?);
        }
        let mut text = &[][..];
        for _ in 0..=skipped {
            let (len, rest) = bytes[self.offset..].split_first_chunk()?;
            text = rest.get(..usize::try_from(u64::from_le_bytes(*len)).ok()?)?;
            self.offset += len.len() + text.len();
        }
        Value::unpack(kind, text)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.array.len() - self.index;
        (left, Some(left))
    }
}

impl ExactSizeIterator for Iter<'_> {}

impl From<Vec<bool>> for Array {
    fn from(bools: Vec<bool>) -> Self {
        Self::packed(ValueKind::Bool, bools.len(), bools.into_iter().map(u8::from).collect())
    }
}

impl From<Vec<String>> for Array {
    fn from(texts: Vec<String>) -> Self {
        Self::from_texts(texts)
    }
}

impl From<Vec<&str>> for Array {
    fn from(texts: Vec<&str>) -> Self {
        Self::from_texts(texts)
    }
}

impl From<Vec<Array>> for Array {
    fn from(arrays: Vec<Array>) -> Self {
        Self(Arc::new(Elements::Nested(arrays)))
    }
}

impl Serialize for Array {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        write!(f, "[{:?}; {}] ", self.element_kind(), self.len())?;
        let mut list = f.debug_list();
        list.entries(self.iter().take(SHOWN));
        if self.len() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipping_agrees_with_stepping() {
        let texts = Array::from_texts([&b"a"[..], b"", b"\xFF", b"last"]);
        let numbers = Array::from(vec![-1i16, 2, -3, 4]);
        let nested = Array::from(vec![texts.clone(), numbers.clone(), vec![true].into()]);
        for array in [&texts, &numbers, &nested] {
            let all: Vec<_> = array.iter().collect();
            for skipped in [0, 1, 2, 3, 4, usize::MAX] {
                let mut iter = array.iter();
                assert_eq!(iter.nth(skipped).as_ref(), all.get(skipped));
                assert_eq!(
                    iter.collect::<Vec<_>>(),
                    all[skipped.saturating_add(1).min(all.len())..]
                );
            }
        }
        assert_eq!(texts.iter().nth(2), Some(Value::Bytes(vec![0xFF])));
        let shown = "[[\"a\",\"\",\"\u{FFFD}\",\"last\"],[-1,2,-3,4],[true]]";
        assert_eq!(Value::from(nested).to_string(), shown);
    }
}
