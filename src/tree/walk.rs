//! Flattening trees, and mapping over them.

use std::collections::HashSet;

use smallvec::SmallVec;

use super::Tree;
use super::path::Path;
use crate::error::{Quoted, Result, bail, error};
use crate::tensor::TensorRef;

/// # Walking
///
/// Leaves come depth first, and those of a map in its own order. None of these reads or copies a
/// tensor. The ones that can fail refuse a tree that is deeper than the default
/// [`nesting`](crate::Limits::nesting) limit.
impl<'a> Tree<'a> {
    /// The leaves, in order.
    pub fn leaves(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    leaf if leaf.is_leaf() => return Some(leaf),
                    branch => pending.extend(branch.children().rev()),
                }
            }
        })
    }

    /// The leaves, and the tree's structure: a tree like it with `None` for each leaf. A branch for
    /// which `is_leaf` holds counts as a leaf; [`Tree::is_leaf`] is the test that adds none.
    pub fn flatten(
        &self,
        is_leaf: impl FnMut(&Self) -> bool,
    ) -> Result<(Vec<&Self>, Tree<'static>)> {
        let mut leaves = Vec::new();
        let structure = Self::map_many(&[self], is_leaf, |found| {
            leaves.push(found[0]);
            Ok(Tree::None)
        })?;
        Ok((leaves, structure))
    }

    /// A tree like this one with `leaves`, which must be as many, in place of its own.
    pub fn unflatten<'b>(
        &self,
        leaves: impl IntoIterator<Item = impl Into<Tree<'b>>>,
    ) -> Result<Tree<'b>> {
        let mut leaves = leaves.into_iter().fuse();
        let (mut wanted, mut given) = (0, 0);
        let tree = self.map(|_| {
            wanted += 1;
            Ok(leaves.next().inspect(|_| given += 1).map_or(Tree::None, Into::into))
        })?;
        if given < wanted {
            bail!(ShapeMismatch, "the tree has {wanted} leaves, but only {given} were given");
        }
        if leaves.next().is_some() {
            bail!(ShapeMismatch, "the tree has {wanted} leaves, but more were given");
        }
        Ok(tree)
    }

    /// A tree like this one, with what `change` makes of each leaf.
    pub fn map<'t, 'b>(
        &'t self,
        mut change: impl FnMut(&'t Self) -> Result<Tree<'b>>,
    ) -> Result<Tree<'b>> {
        Self::map_many(&[self], Self::is_leaf, |leaves| change(leaves[0]))
    }

    /// A tree like each of `trees`, with what `combine` makes of the leaves that they have at each
    /// place. Where `is_leaf` holds for a branch of the first tree, `combine` gets whatever all of
    /// them have there.
    ///
    /// Maps may list their keys in different orders, and the result has the first tree's. Any other
    /// difference is a [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) that names its path.
    pub fn map_many<'t, 'b>(
        trees: &[&'t Self],
        mut is_leaf: impl FnMut(&Self) -> bool,
        mut combine: impl FnMut(&[&'t Self]) -> Result<Tree<'b>>,
    ) -> Result<Tree<'b>> {
        if trees.is_empty() {
            bail!(InvalidInput, "there are no trees to map over");
        }
        map_at(&mut Path::default(), trees, &mut is_leaf, &mut combine)
    }

    /// The tensors, shared ones too, under the names that they are saved by: keys and positions
    /// joined with dots. Fails if two paths give one name.
    pub fn named_tensors(&self) -> Result<Vec<(String, &TensorRef<'a>)>> {
        let mut tensors = Vec::new();
        Path::default().each_leaf(self, &mut |path, leaf| {
            tensors.extend(leaf.as_tensor().map(|tensor| (path.dotted(), tensor)));
            Ok(())
        })?;
        let mut seen = HashSet::with_capacity(tensors.len());
        if let Some((name, _)) = tensors.iter().find(|(name, _)| !seen.insert(name)) {
            let mut paths = Vec::new();
            Path::default().each_leaf(self, &mut |path, leaf| {
                if leaf.as_tensor().is_some() && path.dotted() == *name {
                    paths.push(path.to_string());
                }
                Ok(())
            })?;
            let (first, second, name) = (&paths[0], &paths[1], Quoted(name));
            bail!(InvalidInput, "{first} and {second} would both be named {name}");
        }
        Ok(tensors)
    }
}

fn map_at<'t, 'a, 'b>(
    path: &mut Path<'t>,
    nodes: &[&'t Tree<'a>],
    is_leaf: &mut impl FnMut(&Tree<'a>) -> bool,
    combine: &mut impl FnMut(&[&'t Tree<'a>]) -> Result<Tree<'b>>,
) -> Result<Tree<'b>> {
    let first = nodes[0];
    if !first.is_leaf() && is_leaf(first) {
        return combine(nodes);
    }
    for (number, other) in nodes.iter().enumerate().skip(1) {
        // A leaf pairs with whatever the caller counts as one.
        if !(first.is_leaf() && (other.is_leaf() || is_leaf(other))) {
            expect_alike(first, other, number).map_err(|error| path.locate(error))?;
        }
    }
    if first.is_leaf() {
        return combine(nodes);
    }
    let mut mapped = first.empty_like();
    let mut slots = mapped.children_mut().enumerate();
    path.each_child(first, |path, key, _| {
        let (position, slot) = slots.next().expect("an empty copy has as many children");
        let child = |node: &&'t Tree<'a>| match (node, key) {
            (Tree::Map(map), Some(key)) => map.get(key),
            _ => node.child(position),
        };
        let children: SmallVec<[_; 4]> = nodes.iter().filter_map(child).collect();
        *slot = map_at(path, &children, is_leaf, combine)?;
        Ok(())
    })?;
    drop(slots);
    Ok(mapped)
}

/// Fails unless `other`, of tree `number`, is a branch with the same places as `first`.
fn expect_alike(first: &Tree<'_>, other: &Tree<'_>, number: usize) -> Result<()> {
    let unshared = |has: usize, key, lacks: usize| {
        Err(error!(ShapeMismatch, "tree {has} has the key {key:?}, but tree {lacks} does not"))
    };
    match (first, other) {
        (Tree::List(a), Tree::List(b)) | (Tree::Tuple(a), Tree::Tuple(b)) if a.len() == b.len() => {
            Ok(())
        }
        (Tree::Map(a), Tree::Map(b)) => {
            if let Some((key, _)) = a.iter().find(|(key, _)| b.get(key).is_none()) {
                return unshared(0, key, number);
            }
            let extra = b.iter().find(|(key, _)| a.get(key).is_none());
            extra.map_or(Ok(()), |(key, _)| unshared(number, key, 0))
        }
        _ => {
            let (first, other) = (first.describe(), other.describe());
            bail!(ShapeMismatch, "tree 0 has {first}, but tree {number} has {other}")
        }
    }
}
