//! The order in which rows are visited.

use std::ops::Range;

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
    shuffle: Option<Shuffle>,
    /// What is left to visit is `left` positions, `step` apart, starting with `next`.
    next: usize,
    step: usize,
    left: usize,
}

impl Order {
    /// The rows from 0 up to `len`.
    pub fn sequential(len: usize) -> Self {
        Self { shuffle: None, next: 0, step: 1, left: len }
    }

    /// Each row below `len` once, in an order that `seed` and `epoch` pick.
    pub fn shuffled(len: usize, seed: u64, epoch: u64) -> Self {
        let rows = Permutation::new(len as u64, seed, epoch);
        Self { shuffle: Some(Shuffle::Rows(rows)), ..Self::sequential(len) }
    }

    /// Each row below `len` once, from a few blocks of neighbouring rows at a time: the blocks are
    /// shuffled, and then the rows within each window of them. It suits storage where each read is
    /// slow to start. [`Dataset::shuffled`](super::Dataset::shuffled) picks the sizes.
    pub fn shuffled_in_blocks(len: usize, seed: u64, epoch: u64, blocks: Blocks) -> Self {
        let shuffle = BlockShuffle::new(len, mix(mix(seed) ^ epoch), blocks);
        Self { shuffle: Some(Shuffle::Blocks(shuffle)), ..Self::sequential(len) }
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
        Some(match &self.shuffle {
            None => place,
            Some(Shuffle::Rows(rows)) => rows.get(place as u64) as usize,
            Some(Shuffle::Blocks(blocks)) => blocks.get(place),
        })
    }

    /// The window that has the row after `position` others. An order that jumps about has none.
    pub(super) fn window_at(&self, position: usize, sizes: Blocks) -> Option<Window> {
        self.window_of((position < self.left).then(|| self.next + position * self.step)?, sizes)
    }

    pub(super) fn window_after(&self, window: &Window, sizes: Blocks) -> Option<Window> {
        self.window_of(window.following?, sizes)
    }

    /// In sequence, windows double in size from one block of `sizes` to one of its windows.
    fn window_of(&self, place: usize, sizes: Blocks) -> Option<Window> {
        match &self.shuffle {
            None if self.step == 1 => {
                let size = (1 << place.max(1).ilog2()).clamp(sizes.rows, sizes.window_rows());
                let start = place - place % size;
                let end = start.saturating_add(size).min(self.bound());
                Some(Window { places: start..end, following: (end < self.bound()).then_some(end) })
            }
            Some(Shuffle::Blocks(blocks)) => Some(blocks.window(place).0),
            _ => None,
        }
    }

    /// The runs of rows that make up one of this order's windows.
    pub(super) fn runs(&self, Window { places, .. }: &Window) -> Vec<Range<usize>> {
        match &self.shuffle {
            Some(Shuffle::Blocks(blocks)) => blocks.runs(places.clone()).collect(),
            _ => std::iter::once(places.start.max(self.next)..places.end).collect(),
        }
    }

    /// A number that every row is below.
    pub(super) fn bound(&self) -> usize {
        match &self.shuffle {
            None => self.next.saturating_add(self.left.saturating_mul(self.step)),
            Some(Shuffle::Rows(rows)) => rows.len as usize,
            Some(Shuffle::Blocks(blocks)) => blocks.len,
        }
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

/// The sizes for [`Order::shuffled_in_blocks`].
///
/// ```
/// use tensorfile::dataset::{Blocks, Order};
///
/// // Each of 2 ranks has blocks of its own, and draws from 4 of them at a time.
/// let blocks = Blocks::new(100, 4)?.for_ranks(2)?;
/// let mine = Order::shuffled_in_blocks(8000, 42, 0, blocks).split(1, 2)?;
/// let touched: std::collections::HashSet<usize> = mine.take(400).map(|row| row / 100).collect();
/// assert_eq!(touched.len(), 4);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub(super) rows: usize,
    pub(super) window: usize,
    pub(super) ranks: usize,
}

impl Blocks {
    /// Blocks of so many `rows`, which are mixed a `window` of blocks at a time.
    pub fn new(rows: usize, window: usize) -> Result<Self> {
        if rows == 0 || window == 0 {
            bail!(InvalidInput, "a block must have at least one row, and a window one block");
        }
        Ok(Self { rows, window, ranks: 1 })
    }

    /// Deals the blocks out, so that after a [`split`](Order::split) among so many `ranks` each reads
    /// only its own share. The order depends on this number: to resume on another number of ranks,
    /// keep it, and change only the split.
    pub fn for_ranks(self, ranks: usize) -> Result<Self> {
        if ranks == 0 {
            bail!(InvalidInput, "there must be at least one rank");
        }
        Ok(Self { ranks, ..self })
    }

    /// The rows in a block.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The blocks in a window.
    pub fn window(&self) -> usize {
        self.window
    }

    /// The ranks that the blocks are dealt to.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub(super) fn window_rows(&self) -> usize {
        self.rows.saturating_mul(self.window)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shuffle {
    Rows(Permutation),
    Blocks(BlockShuffle),
}

/// Rows that an order visits together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Window {
    /// Where they are once the blocks have been shuffled.
    places: Range<usize>,
    /// A position, in the whole order, of the window that takes this one's place.
    following: Option<usize>,
}

impl Window {
    pub fn len(&self) -> usize {
        self.places.len()
    }
}

/// The blocks are shuffled and laid end to end. That line is cut into a share for each rank, and
/// each share into even windows. Positions go to the ranks in turn, as a split deals them.
#[derive(Clone, Debug, PartialEq, Eq)]
struct BlockShuffle {
    len: usize,
    key: u64,
    sizes: Blocks,
    whole_blocks: Permutation,
    /// The place of the rows that are too few for a block.
    short_block: Range<usize>,
}

impl BlockShuffle {
    fn new(len: usize, key: u64, sizes: Blocks) -> Self {
        let whole = (len / sizes.rows) as u64;
        let start = (key % whole.saturating_add(1)) as usize * sizes.rows;
        let short_block = start..start + len % sizes.rows;
        Self { len, key, sizes, whole_blocks: Permutation::new(whole, key, 0), short_block }
    }

    fn get(&self, position: usize) -> usize {
        let (Window { places, .. }, within) = self.window(position);
        let rows = Permutation::new(places.len() as u64, self.key, places.start as u64 + 1);
        self.run_from(places.start + rows.get(within as u64) as usize).start
    }

    /// The window of a position, and how many of its rows come before that one.
    fn window(&self, position: usize) -> (Window, usize) {
        let ranks = self.sizes.ranks;
        let (rank, turn) = (position % ranks, position / ranks);
        let first = rank * (self.len / ranks) + rank.min(self.len % ranks);
        let share = (self.len - rank).div_ceil(ranks);
        let size = share.div_ceil(share.div_ceil(self.sizes.window_rows()));
        let start = turn - turn % size;
        let end = start + size.min(share - start);
        let following = (end < share).then(|| end * ranks + rank);
        (Window { places: first + start..first + end, following }, turn % size)
    }

    /// The row at `place`, and those after it in its block.
    fn run_from(&self, place: usize) -> Range<usize> {
        let (short, rows) = (&self.short_block, self.sizes.rows);
        if short.contains(&place) {
            return self.len - (short.end - place)..self.len;
        }
        let place = if place < short.start { place } else { place - short.len() };
        let first = self.whole_blocks.get((place / rows) as u64) as usize * rows;
        first + place % rows..first + rows
    }

    fn runs(&self, mut places: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let run = (!places.is_empty()).then(|| self.run_from(places.start))?;
            let len = run.len().min(places.len());
            places.start += len;
            Some(run.start..run.start + len)
        })
    }
}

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
