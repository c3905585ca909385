//! Bounds on what a file may make us do.

use std::fmt::Display;
use std::hint::black_box;

use crate::error::{Error, Result, bail};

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
        $crate::limits::check(stringify!($field), $limits.$field, $found as u64, $what)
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

/// A process that cannot find this much could not go on to report it.
const NEGLIGIBLE: u64 = 64 << 10;

/// Fails unless `bytes` more could be allocated now.
pub(crate) fn expect_room(bytes: u64) -> Result<()> {
    if bytes <= NEGLIGIBLE {
        return Ok(());
    }
    let mut trial = Vec::<u8>::new();
    let reserved = trial.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX));
    // An allocation that nothing uses may be optimized away.
    black_box(&mut trial);
    reserved.map_err(|_| Error::out_of_memory(bytes))
}

/// A running count of what one job has allocated, so that it fails before memory runs out.
///
/// A parser makes many small things, and neither `Box` nor serde can report that one did not fit.
/// So it counts them, and from time to time asks the allocator for more than it will need before it
/// next asks. That block is given back untouched, and so costs no real memory.
#[derive(Debug, Default)]
pub(crate) struct AllocBudget {
    claimed: u64,
    /// How far the count may go before the allocator is asked again.
    granted: u64,
}

impl AllocBudget {
    /// Roughly what a small thing costs with its name, its place in a list and that in a table.
    pub const ITEM: usize = 192;

    /// Call this before allocating about `bytes` more.
    #[inline]
    pub fn claim(&mut self, bytes: usize) -> Result<()> {
        self.reach(self.claimed.saturating_add(bytes as u64))
    }

    /// Like [`claim`](Self::claim), for a job that keeps its own total.
    #[inline]
    pub fn reach(&mut self, total: u64) -> Result<()> {
        self.claimed = total;
        if total > self.granted {
            self.granted = total.saturating_add(total / 4);
            // All of it may be in one list that is about to move to a place of twice the size.
            expect_room(self.granted.saturating_mul(2))?;
        }
        Ok(())
    }
}
