//! A window that moves over many tensors, reading ahead and evicting behind.

use std::collections::VecDeque;

use super::Tensor;
use super::ahead::{MOST_AHEAD_BYTES, ReadAhead, STEP_BYTES, Section, Sections, remote_bytes};
use crate::storage::Footprint;
use crate::storage::remote::Held;

/// What may be cached beside the window: the rest of the huge page at each of its ends, and the
/// kernel's own read-ahead after it.
const OVERREAD_BYTES: u64 = STEP_BYTES + STEP_BYTES / 2;

/// Leaves the page cache as it found it, once it has been dropped.
pub(crate) struct Window {
    unseen: Sections,
    /// Sections that are in use or will be soon, and the bytes of all those before them.
    held: VecDeque<Section>,
    released_bytes: u64,
    /// The most that may be held.
    bytes: u64,
    ahead: ReadAhead,
    /// Remote bytes that have no local file to go to, each with the position at which they end.
    remote: VecDeque<(u64, Held)>,
    footprint: Footprint,
}

impl Window {
    /// Takes each tensor with its number, in order. Those that are used together share a number.
    pub fn new(
        tensors: impl Iterator<Item = (usize, Tensor)> + Send + Sync + 'static,
        budget: u64,
    ) -> Self {
        Self {
            unseen: Sections::new(tensors),
            held: VecDeque::new(),
            released_bytes: 0,
            bytes: (budget - OVERREAD_BYTES.min(budget / 2)).min(MOST_AHEAD_BYTES),
            ahead: ReadAhead::default(),
            remote: VecDeque::new(),
            footprint: Footprint::default(),
        }
    }

    /// Makes it start with the tensors that have `number`, and waits for the disk to give those.
    pub fn move_to(&mut self, number: usize) {
        let passed = self.held.partition_point(|section| section.number < number);
        let passed: Vec<_> = self.held.drain(..passed).collect();
        self.released_bytes += passed.iter().map(Section::byte_len).sum::<u64>();
        self.ahead.cancel_before(self.released_bytes);
        self.remote.retain(|&(end, _)| end > self.released_bytes);

        // Holding comes before releasing, so that pages that neighbours share are read only once.
        let steps = self.fill(number);
        for section in passed {
            section.for_each_pages(|pages| self.footprint.release(&pages, number - 1, 0));
        }
        steps.iter().for_each(|(position, sections)| self.ahead.request(*position, sections));
        if !steps.is_empty() {
            let remote = remote_bytes(steps.iter().flat_map(|(_, sections)| sections));
            self.remote.push_back((self.unseen.position(), remote.read_ahead()));
        }

        // If the caller skipped a tensor that was on its way, it would arrive after its eviction.
        let (held, mut bytes) = (&*self.held.make_contiguous(), 0);
        let current = held.iter().take_while(|section| {
            bytes += section.byte_len();
            section.number == number && bytes <= self.bytes
        });
        self.ahead.wait_for(&held[..current.count()]);
    }

    /// Holds all that has `number`, and what fits after it. Gives the new sections that are within
    /// the window, in steps, each with its position.
    fn fill(&mut self, number: usize) -> Vec<(u64, Vec<Section>)> {
        let (mut steps, step) = (Vec::new(), (self.bytes / 2).clamp(1, STEP_BYTES));
        // Waiting until half is free makes for fewer and larger requests.
        let has_enough = self.unseen.position() - self.released_bytes > self.bytes / 2;
        if has_enough && self.unseen.peek().is_none_or(|(next, _)| next > number) {
            return steps;
        }
        while let Some((next, _)) = self.unseen.peek() {
            let position = self.unseen.position();
            let fits = position + step <= self.released_bytes + self.bytes;
            let sections = match fits {
                true => self.unseen.take_bytes(step),
                false if next <= number => Vec::from_iter(self.unseen.take_blocks(usize::MAX)),
                false => break,
            };
            for section in &sections {
                section.for_each_pages(|pages| self.footprint.hold(&pages, section.number));
            }
            self.held.extend(sections.iter().cloned());
            steps.extend(fits.then_some((position, sections)));
        }
        steps
    }

    pub fn release_all(&mut self) {
        self.ahead = ReadAhead::default();
        self.remote.clear();
        for section in self.held.drain(..) {
            section.for_each_pages(|pages| self.footprint.release(&pages, usize::MAX, STEP_BYTES));
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.release_all();
    }
}
