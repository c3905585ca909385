//! The order in which rows are visited.

use crate::error::{Result, bail};

/// Row numbers in sequence or shuffled. It keeps no table, and finds any position at once.
///
/// A shuffle depends on the length, the seed and the epoch alone. It is the same on every platform
/// and in every release; `docs/datasets.md` defines it.
///
/// ```
/// use tensorfile::dataset::Order;
///
/// let whole: Vec<usize> = Order::shuffled(10, 42, 0).collect();
/// // Resume after 4 rows, as the second of 3 ranks.
/// let mine: Vec<usize> = Order::shuffled(10, 42, 0).resume(4).split(1, 3)?.collect();
/// assert_eq!(mine, [whole[5], whole[8]]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Order {
    permutation: Option<Permutation>,
    /// What is left to visit is `left` positions, `step` apart, starting with `next`.
    next: usize,
    step: usize,
    left: usize,
}

impl Order {
    /// The rows from 0 up to `len`.
    pub fn sequential(len: usize) -> Self {
        Self { permutation: None, next: 0, step: 1, left: len }
    }

    /// Each row below `len` once, in an order that `seed` and `epoch` pick.
    pub fn shuffled(len: usize, seed: u64, epoch: u64) -> Self {
        Self {
            permutation: Some(Permutation::new(len as u64, seed, epoch)),
            ..Self::sequential(len)
        }
    }

    /// Passes over `position` rows. Before a [`split`](Self::split) they count for all ranks
    /// together, so a run can resume with another number of ranks.
    pub fn resume(mut self, position: usize) -> Self {
        self.advance(position);
        self
    }

    /// Keeps every `ranks`th row, starting with the one at `rank`. The shares differ in length by
    /// one at most. A share can be split again, among workers.
    pub fn split(self, rank: usize, ranks: usize) -> Result<Self> {
        if rank >= ranks {
            bail!(OutOfBounds, "there is no rank {rank} among {ranks}");
        }
        let share = self.resume(rank);
        Ok(Self {
            step: share.step.saturating_mul(ranks),
            left: share.left.div_ceil(ranks),
            ..share
        })
    }

    /// Drops the last few rows, so that a multiple of `count` is left. With the number of ranks
    /// times the batch size, every rank gets the same number of full batches.
    pub fn whole_multiple_of(self, count: usize) -> Self {
        Self { left: self.left - self.left.checked_rem(count).unwrap_or(0), ..self }
    }

    /// The row that comes after `position` others, if there are that many.
    pub fn get(&self, position: usize) -> Option<usize> {
        let place = (position < self.left).then(|| self.next + position * self.step)?;
        Some(self.permutation.as_ref().map_or(place, |rows| rows.get(place as u64) as usize))
    }

    fn advance(&mut self, count: usize) {
        let count = count.min(self.left);
        self.next = self.next.saturating_add(count.saturating_mul(self.step));
        self.left -= count;
    }
}

impl Iterator for Order {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        self.nth(0)
    }

    fn nth(&mut self, position: usize) -> Option<usize> {
        let row = self.get(position);
        self.advance(position.saturating_add(1));
        row
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Order {}

/// A Feistel network, applied again for as long as its result is out of range.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; 6],
}

impl Permutation {
    fn new(len: u64, seed: u64, epoch: u64) -> Self {
        // Narrower halves would favour some orders of a few rows over others.
        const LEAST_HALF_BITS: u32 = 4;
        let bits = u64::BITS - len.saturating_sub(1).leading_zeros();
        let mut key = mix(seed) ^ epoch;
        let keys = std::array::from_fn(|_| {
            key = mix(key);
            key
        });
        Self { len, half_bits: bits.div_ceil(2).max(LEAST_HALF_BITS), keys }
    }

    fn get(&self, mut place: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        loop {
            let round =
                |(left, right): (u64, u64), key: &u64| (right, left ^ mix(right ^ key) & mask);
            let (left, right) =
                self.keys.iter().fold((place >> self.half_bits, place & mask), round);
            place = left << self.half_bits | right;
            if place < self.len {
                return place;
            }
        }
    }
}

/// One step of SplitMix64.
pub(super) fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
