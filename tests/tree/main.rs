//! Trees as a user meets them: walked, saved, packed and shared.

mod random;
mod saving;
#[cfg(unix)]
mod sharing;
mod walking;
mod wire;

use tensorfile::tree::Tree;
use tensorfile::{Element, ErrorKind, Result, Tensor};

fn vector<T: Element>(elements: &[T]) -> Tree<'static> {
    Tensor::from_vec(elements.to_vec(), &[elements.len()]).unwrap().into()
}

/// `leaf` inside so many lists and maps by turns.
fn nested(depth: usize, leaf: Tree<'static>) -> Tree<'static> {
    (0..depth).fold(leaf, |tree, level| match level % 2 {
        0 => Tree::list([tree]),
        _ => Tree::from([("k", tree)]),
    })
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Equality leaves out the order of keys, which the debugging form shows.
#[track_caller]
fn assert_identical(found: &Tree<'_>, expected: &Tree<'_>) {
    assert_eq!(found, expected);
    assert_eq!(format!("{found:?}"), format!("{expected:?}"));
}
