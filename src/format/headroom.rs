//! Failing before memory runs out, where running out would abort.
//!
//! A parser makes many small things, and neither `Box` nor serde can report that one did not fit.
//! So it counts them, and from time to time asks the allocator for more than it will need before it
//! next asks. That block is given back untouched, and so costs no real memory.

use std::hint::black_box;

use crate::error::{Error, Result};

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

/// A running count of what one job has allocated.
#[derive(Debug, Default)]
pub(crate) struct Headroom {
    claimed: u64,
    /// How far the count may go before the allocator is asked again.
    granted: u64,
}

impl Headroom {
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
