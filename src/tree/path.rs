//! Where a walk has got to in a tree. Every recursive walk keeps one, and so has a bounded depth.

use std::fmt::{self, Write as _};

use smallvec::SmallVec;

use super::{Key, Tree};
use crate::error::{Error, Result};
use crate::format::UNNAMED;
use crate::limits::{Limits, within};

#[derive(Clone, Copy)]
enum Step<'t> {
    Key(&'t Key),
    Position(usize),
}

/// The way from the root to a node. It displays as `tree["layers"][0]`.
#[derive(Clone, Default)]
pub(super) struct Path<'t>(SmallVec<[Step<'t>; 8]>);

impl<'t> Path<'t> {
    /// Calls `visit` at each child of `node`, with its key if `node` is a map.
    pub fn each_child<'a>(
        &mut self,
        node: &'t Tree<'a>,
        mut visit: impl FnMut(&mut Self, Option<&'t Key>, &'t Tree<'a>) -> Result<()>,
    ) -> Result<()> {
        let limits = Limits::default();
        within!(limits.nesting, self.0.len() + 1, "levels of nesting")?;
        for (position, child) in node.children().enumerate() {
            let key = match node {
                Tree::Map(map) => map.entries.get_index(position).map(|(key, _)| key),
                _ => None,
            };
            self.0.push(key.map_or(Step::Position(position), Step::Key));
            visit(self, key, child)?;
            self.0.pop();
        }
        Ok(())
    }

    /// Calls `visit` at each leaf from `node` down.
    pub fn each_leaf<'a>(
        &mut self,
        node: &'t Tree<'a>,
        visit: &mut impl FnMut(&Self, &'t Tree<'a>) -> Result<()>,
    ) -> Result<()> {
        match node.is_leaf() {
            true => visit(self, node),
            false => self.each_child(node, |path, _, child| path.each_leaf(child, visit)),
        }
    }

    /// The name that a tensor here is saved under.
    pub fn dotted(&self) -> String {
        let mut name = String::new();
        for step in &self.0 {
            let _infallible = match step {
                Step::Key(key) => write!(name, "{key}."),
                Step::Position(position) => write!(name, "{position}."),
            };
        }
        if name.pop().is_some() { name } else { UNNAMED.to_owned() }
    }

    /// Says that `error` arose here.
    #[cold]
    pub fn locate(&self, error: Error) -> Error {
        Error::new(error.kind(), format!("at {self}: {}", error.message()))
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tree")?;
        self.0.iter().try_for_each(|step| match step {
            Step::Key(key) => write!(f, "[{key:?}]"),
            Step::Position(position) => write!(f, "[{position}]"),
        })
    }
}
