//! What lists, tuples and maps hold. However deep they nest, dropping them does not recurse.

use std::ops::{Deref, DerefMut};
use std::{fmt, mem, vec};

use hashbrown::DefaultHashBuilder;
use indexmap::IndexMap;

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
        drop_iteratively(self.0.iter_mut());
    }
}

/// Trees under distinct keys, in the order that the keys were first inserted.
#[derive(Clone, Default)]
pub struct Map<'a> {
    pub(super) entries: IndexMap<Key, Tree<'a>, DefaultHashBuilder>,
}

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
        self.entries.get(key)
    }

    /// The tree under `key`, to change.
    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Tree<'a>> {
        self.entries.get_mut(key)
    }

    /// Adds an entry at the end. A key that is there already keeps its place, and its old tree is
    /// returned.
    pub fn insert(&mut self, key: impl Into<Key>, value: impl Into<Tree<'a>>) -> Option<Tree<'a>> {
        self.entries.insert(key.into(), value.into())
    }

    /// The entries, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Key, &Tree<'a>)> + DoubleEndedIterator {
        self.entries.iter()
    }
}

impl<'a, K: Into<Key>, V: Into<Tree<'a>>> FromIterator<(K, V)> for Map<'a> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (key.into(), value.into()));
        Self { entries: entries.collect() }
    }
}

impl<'a> IntoIterator for Map<'a> {
    type Item = (Key, Tree<'a>);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(mut self) -> Self::IntoIter {
        Vec::from_iter(mem::take(&mut self.entries)).into_iter()
    }
}

impl fmt::Debug for Map<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Drop for Map<'_> {
    fn drop(&mut self) {
        drop_iteratively(self.entries.values_mut());
    }
}

/// Drops the branches among `children`, each only after its own branches have been taken from it.
fn drop_iteratively<'t, 'a: 't>(children: impl Iterator<Item = &'t mut Tree<'a>>) {
    let detach = |child: &mut Tree<'a>| (!child.is_leaf()).then(|| mem::take(child));
    let mut pending: Vec<_> = children.filter_map(detach).collect();
    while let Some(mut branch) = pending.pop() {
        pending.extend(branch.children_mut().filter_map(detach));
    }
}
