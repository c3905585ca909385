//! Giving back the pages that one pass over some files has cached, and no others.

use std::collections::HashMap;
use std::ops::Range;

use super::{HUGE_PAGE, Pages};
use crate::storage::{Identity, ReadAt};

/// The cache holds pages up to this size, and evicts one only if it is asked to drop all of it.
const BLOCK_BYTES: u64 = HUGE_PAGE as u64;

/// How finely a block that was partly cached is remembered.
const SLOT_BYTES: u64 = BLOCK_BYTES / u32::BITS as u64;

/// The pages that a pass is using. Its steps are numbered, and release their pages in order.
#[derive(Default)]
pub(crate) struct Footprint {
    /// By file, and by the part of it that is mapped.
    files: HashMap<(Option<Identity>, Range<u64>), Vec<Block>>,
}

struct Block {
    /// A bit for each slot that had a page cached before the pass first read the file.
    was_cached: u32,
    /// The last step that needs it, until that has released it.
    held_until: Option<usize>,
}

impl Footprint {
    /// Notes that `step` needs `pages`. Call it before reading them: reads bring in their
    /// neighbours, so the first call for a file asks what is cached in all of it.
    pub fn hold(&mut self, pages: &Pages<'_>, step: usize) {
        let file = Blocks::of(pages);
        let blocks = self.files.entry(file.key()).or_insert_with(|| {
            let block = |number| Block { was_cached: file.cached_slots(number), held_until: None };
            file.touched_by(&file.0).map(block).collect()
        });
        blocks[file.touched_by(pages)].iter_mut().for_each(|block| block.held_until = Some(step));
    }

    /// Unmaps the blocks under `pages` that no step after `step` holds, and evicts what was not
    /// cached before. So many bytes `beyond` them go too. The system keeps what others have mapped.
    pub fn release(&mut self, pages: &Pages<'_>, step: usize, beyond: u64) {
        let file = Blocks::of(pages);
        let Some(blocks) = self.files.get_mut(&file.key()) else { return };
        let Range { start, end } = file.touched_by(pages);
        if !blocks[start..end].iter().any(|block| block.held_until.is_some_and(|it| it <= step)) {
            return;
        }
        // A fault also maps pages just before its own, which may have been released already.
        let end = blocks.len().min(end.saturating_add((beyond / BLOCK_BYTES) as usize));
        for (number, block) in blocks[..end].iter_mut().enumerate().skip(start.saturating_sub(1)) {
            if block.held_until.is_none_or(|last| last <= step) {
                block.held_until = None;
                file.give_back(number, block.was_cached);
            }
        }
    }
}

/// The whole of a mapping or a file, cut at the file's multiples of [`BLOCK_BYTES`].
struct Blocks<'a>(Pages<'a>);

impl<'a> Blocks<'a> {
    fn of(pages: &Pages<'a>) -> Self {
        Self(match *pages {
            Pages::Mapped(mapping, _) => Pages::Mapped(mapping, 0..mapping.map.len()),
            Pages::Unmapped(file, _) => Pages::Unmapped(file, 0..file.len()),
        })
    }

    fn key(&self) -> (Option<Identity>, Range<u64>) {
        (self.0.origin().identity(), self.0.in_file())
    }

    /// The numbers of the blocks that `pages` have a part of.
    fn touched_by(&self, pages: &Pages<'_>) -> Range<usize> {
        let (whole, Range { start, end }) = (self.0.in_file(), pages.in_file());
        let (first, end) = (whole.start / BLOCK_BYTES, end.min(whole.end));
        let number = |block: u64| (block - first) as usize;
        if start < end {
            number(start / BLOCK_BYTES)..number(end.div_ceil(BLOCK_BYTES))
        } else {
            0..0
        }
    }

    fn slots(&self, block: usize, slots: Range<u32>) -> Pages<'a> {
        let whole = self.0.in_file();
        let start = (whole.start / BLOCK_BYTES + block as u64) * BLOCK_BYTES;
        let at = |slot| (start + u64::from(slot) * SLOT_BYTES).clamp(whole.start, whole.end);
        self.0.part(at(slots.start) - whole.start..at(slots.end) - whole.start)
    }

    /// Where the system will not say, everything counts as cached, so that nothing is evicted.
    fn cached_slots(&self, block: usize) -> u32 {
        let cached = |slots| self.slots(block, slots).residency().ok();
        match cached(0..u32::BITS) {
            Some(all) if all.resident_bytes == 0 => 0,
            Some(all) if all.resident_bytes < all.total_bytes => (0..u32::BITS)
                .filter(|&slot| cached(slot..slot + 1).is_none_or(|it| it.resident_bytes > 0))
                .fold(0, |bits, slot| bits | 1 << slot),
            _ => u32::MAX,
        }
    }

    fn give_back(&self, block: usize, was_cached: u32) {
        let _only_a_hint = self.slots(block, 0..u32::BITS).release();
        let mut slot = was_cached.trailing_ones();
        while slot < u32::BITS {
            let end = u32::BITS.min(slot + (was_cached >> slot).trailing_zeros());
            let _only_a_hint = self.slots(block, slot..end).evict();
            slot = end + was_cached.unbounded_shr(end).trailing_ones();
        }
    }
}
