//! Many allocations side by side, so that huge pages lie under small ones too.
//!
//! Touching new memory for the first time costs several times as much as filling it, unless it
//! comes in huge pages. Each allocation still gives its own pages back when it is dropped.

use super::MemoryMut;
use crate::error::Result;

impl MemoryMut {
    /// Like [`zeroed`](Self::zeroed) for each of `lens`, for a caller that will fill them all.
    pub fn zeroed_together(lens: &[usize]) -> Result<Vec<Self>> {
        #[cfg(all(target_os = "linux", not(miri)))]
        if let Some(arena) = linux::Arena::holding(lens) {
            return arena.divide(lens);
        }
        lens.iter().map(|&len| Self::zeroed(len)).collect()
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
mod linux {
    use std::sync::Arc;

    use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

    use super::{MemoryMut, Result};
    use crate::storage::page_cache::HUGE_PAGE;

    /// The whole pages that an allocation takes: none if it is so small that they would be waste.
    fn room_for(len: usize) -> usize {
        let page = rustix::param::page_size();
        if len < 8 * page { 0 } else { len.next_multiple_of(page) }
    }

    pub struct Arena(Arc<MmapRaw>);

    impl Arena {
        pub fn holding(lens: &[usize]) -> Option<Self> {
            let total = lens.iter().try_fold(0usize, |sum, &len| sum.checked_add(room_for(len)));
            let map = MmapMut::map_anon(total.filter(|&total| total >= HUGE_PAGE)?).ok()?;
            map.advise(Advice::HugePage).ok()?;
            Some(Self(Arc::new(map.into())))
        }

        /// Takes the lengths that the arena was made to hold.
        pub fn divide(self, lens: &[usize]) -> Result<Vec<MemoryMut>> {
            let mut end = 0;
            let allocate = |&len: &usize| {
                let start = end;
                end += room_for(len);
                assert!(end <= self.0.len());
                match end == start {
                    true => MemoryMut::zeroed(len),
                    false => Ok(MemoryMut::from_owner(Share { map: self.0.clone(), start, len })),
                }
            };
            lens.iter().map(allocate).collect()
        }
    }

    /// Bytes of an arena, on pages that no other share touches.
    struct Share {
        map: Arc<MmapRaw>,
        start: usize,
        len: usize,
    }

    impl AsMut<[u8]> for Share {
        fn as_mut(&mut self) -> &mut [u8] {
            // SAFETY: the bytes are mapped, writable and initialised, and are this share's alone.
            unsafe {
                std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.start), self.len)
            }
        }
    }

    impl Drop for Share {
        fn drop(&mut self) {
            // SAFETY: the pages that this clears are this share's alone, and nothing borrows them.
            let _freed_with_the_arena_otherwise = unsafe {
                self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, self.start, self.len)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocations_start_zeroed_and_outlive_their_neighbours() {
        let lens = [(1 << 20) + 1, 0, 100_001, 7, 3 << 20, 40_000, 1 << 16, 1 << 16];
        let mut memories = MemoryMut::zeroed_together(&lens).unwrap();
        for ((memory, len), mark) in memories.iter_mut().zip(lens).zip(1..) {
            assert!(memory.bytes_mut() == vec![0; len]);
            assert!(memory.bytes_mut().as_ptr().addr().is_multiple_of(8));
            memory.bytes_mut().fill(mark);
        }
        let every_other: Vec<_> = memories.into_iter().zip(lens).zip(1..).step_by(2).collect();
        for ((mut memory, len), mark) in every_other {
            assert!(memory.bytes_mut() == vec![mark; len]);
        }
    }
}
