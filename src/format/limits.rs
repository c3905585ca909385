//! Bounds on what a file may make us do.

use std::fmt::Display;

use crate::error::{Result, bail};

/// Bounds on the memory and time that opening a file may cost.
///
/// The defaults lie above what real files need. Lower them for files that strangers send.
///
/// ```
/// let mut limits = tensorfile::Limits::default();
/// limits.tensors = 10_000;
/// let options = tensorfile::OpenOptions::new().limits(limits);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of a header, an index or a pickle. The default is 1 GiB.
    pub header_bytes: u64,
    /// Tensors in a store. The default is ten million.
    pub tensors: u64,
    /// Axes of a tensor. The default is 64, as in NumPy.
    pub rank: u64,
    /// Depth of nested values. The default is 100.
    pub nesting: u64,
    /// Bytes that one compressed file or member may inflate to. The default is 64 GiB.
    pub inflated_bytes: u64,
    /// Elements of a tensor that repeats its bytes through zero or overlapping strides, and so can
    /// be far larger than its file. The default is 2³².
    pub broadcast_elements: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            header_bytes: 1 << 30,
            tensors: 10_000_000,
            rank: 64,
            nesting: 100,
            inflated_bytes: 64 << 30,
            broadcast_elements: 1 << 32,
        }
    }
}

/// Fails if `$found`, described by `$what`, is past the limit named: `within!(limits.rank, n, "axes")`.
macro_rules! within {
    ($limits:ident . $field:ident, $found:expr, $what:expr) => {
        $crate::format::limits::check(stringify!($field), $limits.$field, $found as u64, $what)
    };
}

pub(crate) use within;

#[inline]
pub(crate) fn check(name: &str, limit: u64, found: u64, what: impl Display) -> Result<()> {
    if found > limit {
        bail!(LimitExceeded, "{found} {what} are more than the limit `{name}` allows ({limit})");
    }
    Ok(())
}
