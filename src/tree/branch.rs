//! What lists, tuples and maps hold. However deep they nest, dropping them does not recurse.

use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::{fmt, mem, vec};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::{Key, Tree};

/// The items of a list or a tuple. It derefs to a `Vec`.
#[derive(Clone, Default)]
pub struct List<'a>(Vec<Tree<'a>>);

impl<'a> Deref for List<'a> {
    type Target = Vec<Tree<'a>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for List<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<'a> From<Vec<Tree<'a>>> for List<'a> {
    fn from(items: Vec<Tree<'a>>) -> Self {
        Self(items)
    }
}

impl<'a, T: Into<Tree<'a>>> FromIterator<T> for List<'a> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().map(Into::into).collect())
    }
}

impl<'a> IntoIterator for List<'a> {
    type Item = Tree<'a>;
    type IntoIter = vec::IntoIter<Tree<'a>>;

    fn into_iter(mut self) -> Self::IntoIter {
        mem::take(&mut self.0).into_iter()
    }
}

impl fmt::Debug for List<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Drop for List<'_> {
    fn drop(&mut self) {
        dismantle(self.0.iter_mut());
    }
}

/// Trees under distinct keys, in the order that the keys were first inserted.
#[derive(Clone, Default)]
pub struct Map<'a> {
    entries: Vec<(Key, Tree<'a>)>,
    /// Made once there are too many entries to scan.
    lookup: Option<Box<Lookup>>,
}

#[derive(Clone, Default)]
struct Lookup {
    positions: HashTable<usize>,
    hasher: DefaultHashBuilder,
}

const MOST_TO_SCAN: usize = 16;

impl<'a> Map<'a> {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The tree under `key`.
    pub fn get(&self, key: &Key) -> Option<&Tree<'a>> {
        self.position(key).map(|position| &self.entries[position].1)
    }

    /// The tree under `key`, to change.
    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Tree<'a>> {
        self.position(key).map(|position| &mut self.entries[position].1)
    }

    /// Adds an entry at the end. A key that is there already keeps its place, and its old tree is
    /// returned.
    pub fn insert(&mut self, key: impl Into<Key>, value: impl Into<Tree<'a>>) -> Option<Tree<'a>> {
        let (key, value) = (key.into(), value.into());
        if let Some(old) = self.get_mut(&key) {
            return Some(mem::replace(old, value));
        }
        self.entries.push((key, value));
        if self.len() > MOST_TO_SCAN {
            let Lookup { positions, hasher } = &mut **self.lookup.get_or_insert_default();
            let hash = |&position: &usize| hasher.hash_one(&self.entries[position].0);
            for position in positions.len()..self.entries.len() {
                positions.insert_unique(hash(&position), position, hash);
            }
        }
        None
    }

    /// The entries, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Key, &Tree<'a>)> + DoubleEndedIterator {
        self.entries.iter().map(|(key, value)| (key, value))
    }

    pub(super) fn position(&self, key: &Key) -> Option<usize> {
        match self.lookup.as_deref() {
            Some(Lookup { positions, hasher }) => {
                positions.find(hasher.hash_one(key), |&at| self.entries[at].0 == *key).copied()
            }
            None => self.entries.iter().position(|(known, _)| known == key),
        }
    }

    pub(super) fn entries(&self) -> &[(Key, Tree<'a>)] {
        &self.entries
    }

    /// The caller leaves the keys alone.
    pub(super) fn entries_mut(&mut self) -> &mut [(Key, Tree<'a>)] {
        &mut self.entries
    }

    /// The same keys, each with `None`.
    pub(super) fn hollow<'b>(&self) -> Map<'b> {
        let entries = self.entries.iter().map(|(key, _)| (key.clone(), Tree::None)).collect();
        Map { entries, lookup: self.lookup.clone() }
    }
}

impl<'a, K: Into<Key>, V: Into<Tree<'a>>> FromIterator<(K, V)> for Map<'a> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let entries = entries.into_iter();
        let mut map = Self { entries: Vec::with_capacity(entries.size_hint().0), lookup: None };
        for (key, value) in entries {
            map.insert(key, value);
        }
        map
    }
}

impl<'a> IntoIterator for Map<'a> {
    type Item = (Key, Tree<'a>);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(mut self) -> Self::IntoIter {
        mem::take(&mut self.entries).into_iter()
    }
}

impl fmt::Debug for Map<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Drop for Map<'_> {
    fn drop(&mut self) {
        dismantle(self.entries.iter_mut().map(|(_, value)| value));
    }
}

/// Drops the branches among `children`, each only after its own branches have been taken from it.
fn dismantle<'t, 'a: 't>(children: impl Iterator<Item = &'t mut Tree<'a>>) {
    let detach = |child: &mut Tree<'a>| (!child.is_leaf()).then(|| mem::take(child));
    let mut pending: Vec<_> = children.filter_map(detach).collect();
    while let Some(mut branch) = pending.pop() {
        pending.extend(branch.children_mut().filter_map(detach));
    }
}
