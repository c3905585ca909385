//! Memory for large copies: on huge pages, and reused where a process keeps asking for more.
//!
//! Touching new memory for the first time costs several times as much as filling it, unless it
//! comes in huge pages. So many allocations lie side by side in one arena, and each still gives its
//! own pages back when it is dropped.
//!
//! Even a huge page takes as long to clear as to fill. So once a process has freed one arena, later
//! ones are kept for the next copy, up to a limit. Their pages are marked free, and the system
//! takes them whenever it runs short.

use super::MemoryMut;
use crate::error::Result;

impl MemoryMut {
    /// Memory of each of `lens`, for a caller that will write all of it before reading any. Until
    /// then it may hold earlier copies, which may turn to zeros at any moment.
    pub fn for_filling(lens: &[usize]) -> Result<Vec<Self>> {
        #[cfg(all(target_os = "linux", not(miri)))]
        if let Some(arena) = linux::Arena::holding(lens) {
            return arena.divide(lens);
        }
        lens.iter().map(|&len| Self::zeroed(len)).collect()
    }

    /// Like [`for_filling`](Self::for_filling) for one length.
    pub fn for_filling_one(len: usize) -> Result<Self> {
        // The allocator reuses smaller blocks by itself.
        const LEAST_BYTES: usize = 8 << 20;
        match len {
            ..LEAST_BYTES => Self::zeroed(len),
            _ => Ok(Self::for_filling(&[len])?.swap_remove(0)),
        }
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
mod linux {
    use std::ops::Range;
    use std::sync::Arc;
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::{AcqRel, Relaxed};

    use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
    use rustix::process::{Resource, getrlimit};

    use super::{MemoryMut, Result};
    use crate::storage::fork::Mutex;
    use crate::storage::page_cache::{HUGE_PAGE, read_ahead};

    static SPARES: Mutex<Spares> = Mutex::new(Spares { maps: Vec::new(), limit: None });

    /// Arenas that nothing uses, the oldest first.
    struct Spares {
        maps: Vec<Arc<MmapRaw>>,
        /// The most bytes to keep. `None` until the first arena has been freed.
        limit: Option<usize>,
    }

    impl Spares {
        /// One that is about `len` long. If none is, all go, so that they add nothing to the peak.
        fn take(&mut self, len: usize) -> Option<Arc<MmapRaw>> {
            let fits = |map: &Arc<MmapRaw>| (len..len.saturating_mul(2)).contains(&map.len());
            let found = self.maps.iter().rposition(fits).map(|at| self.maps.remove(at));
            if found.is_none() {
                self.maps.clear();
            }
            found
        }

        fn give_back(&mut self, map: Option<Arc<MmapRaw>>) {
            let limit = *self.limit.get_or_insert_with(limit);
            self.maps.extend(map);
            while self.maps.iter().map(|map| map.len()).sum::<usize>() > limit {
                self.maps.remove(0);
            }
        }
    }

    /// `TENSORFILE_KEEP_BYTES`, or else an eighth of the memory, up to 4 GiB.
    fn limit() -> usize {
        let given = std::env::var("TENSORFILE_KEEP_BYTES").ok();
        given.and_then(|text| text.trim().parse().ok()).unwrap_or_else(|| {
            // These limits count pages that are marked free.
            match [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current) {
                [None, None] => (read_ahead::budget() / 4).min(u32::MAX.into()) as usize,
                _ => 0,
            }
        })
    }

    /// The whole pages that an allocation takes: none if it is so small that they would be waste.
    fn room_for(len: usize) -> usize {
        let page = rustix::param::page_size();
        if len < 8 * page { 0 } else { len.next_multiple_of(page) }
    }

    pub struct Arena {
        map: Arc<MmapRaw>,
        /// If the arena will be kept, how many shares lie on each huge page. Marking a part of one
        /// as free would split it.
        users: Option<Box<[AtomicU32]>>,
    }

    impl Arena {
        pub fn holding(lens: &[usize]) -> Option<Self> {
            let total = lens.iter().try_fold(0usize, |sum, &len| sum.checked_add(room_for(len)));
            // Linux aligns a mapping to huge pages only if its length is a multiple of them.
            let len = total.filter(|&total| total >= HUGE_PAGE)?;
            let len = len.checked_next_multiple_of(HUGE_PAGE)?;
            let (spare, limit) = {
                let mut spares = SPARES.lock();
                (spares.take(len), spares.limit.unwrap_or(0))
            };
            let map = spare.or_else(|| {
                let map = MmapMut::map_anon(len).ok()?;
                map.advise(Advice::HugePage).ok().map(|()| Arc::new(map.into()))
            })?;
            let users = || (0..len / HUGE_PAGE).map(|_| AtomicU32::new(0)).collect();
            Some(Self { users: (map.len() <= limit).then(users), map })
        }

        /// Takes the lengths that the arena was made to hold.
        pub fn divide(self, lens: &[usize]) -> Result<Vec<MemoryMut>> {
            let (arena, mut end) = (Arc::new(self), 0);
            let allocate = |&len: &usize| {
                let start = end;
                end += room_for(len);
                assert!(end <= arena.map.len());
                match end == start {
                    true => MemoryMut::zeroed(len),
                    false => Ok(MemoryMut::from_owner(Share::new(&arena, start..start + len))),
                }
            };
            lens.iter().map(allocate).collect()
        }
    }

    impl Drop for Arena {
        fn drop(&mut self) {
            SPARES.lock().give_back(self.users.is_some().then(|| self.map.clone()));
        }
    }

    /// Bytes of an arena, on pages that no other share touches.
    struct Share {
        arena: Arc<Arena>,
        bytes: Range<usize>,
    }

    impl Share {
        fn new(arena: &Arc<Arena>, bytes: Range<usize>) -> Self {
            let share = Self { arena: arena.clone(), bytes };
            share.users().for_each(|(_, users)| _ = users.fetch_add(1, Relaxed));
            share
        }

        /// The start of each huge page that this lies on, with its count, if they are counted.
        fn users(&self) -> impl Iterator<Item = (usize, &AtomicU32)> {
            let pages = self.bytes.start / HUGE_PAGE..self.bytes.end.div_ceil(HUGE_PAGE);
            pages.map_while(|page| Some((page * HUGE_PAGE, &self.arena.users.as_ref()?[page])))
        }
    }

    impl AsMut<[u8]> for Share {
        fn as_mut(&mut self) -> &mut [u8] {
            let (base, Range { start, end }) = (self.arena.map.as_mut_ptr(), self.bytes.clone());
            // SAFETY: the bytes are mapped, writable and initialised, and are this share's alone. A
            // page that is marked free holds still from its first write, and none is read before.
            unsafe { std::slice::from_raw_parts_mut(base.add(start), end - start) }
        }
    }

    impl Drop for Share {
        fn drop(&mut self) {
            let (advice, unused) = match self.arena.users {
                None => (UncheckedAdvice::DontNeed, Some(self.bytes.clone())),
                Some(_) => {
                    // Only the first and last can have other users, so the rest are consecutive.
                    let last = self.users().filter(|(_, users)| users.fetch_sub(1, AcqRel) == 1);
                    let pages = last.map(|(start, _)| start..start + HUGE_PAGE);
                    (UncheckedAdvice::Free, pages.reduce(|first, last| first.start..last.end))
                }
            };
            if let Some(unused) = unused {
                // SAFETY: no other share lies on the pages that this clears, and nothing borrows them.
                let _freed_with_the_arena_otherwise = unsafe {
                    self.arena.map.unchecked_advise_range(advice, unused.start, unused.len())
                };
            }
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn spares_stay_within_their_limit_and_go_when_none_fits() {
            let map = |pages| Some(Arc::new(MmapMut::map_anon(pages * HUGE_PAGE).unwrap().into()));
            let pages = |spares: &Spares| Vec::from_iter(spares.maps.iter().map(|m| m.len() >> 21));
            let mut spares = Spares { maps: Vec::new(), limit: Some(10 * HUGE_PAGE) };
            [4, 2, 6, 1].into_iter().for_each(|len| spares.give_back(map(len)));
            assert_eq!(pages(&spares), [2, 6, 1]);
            assert_eq!(spares.take(4 * HUGE_PAGE).unwrap().len(), 6 * HUGE_PAGE);
            assert_eq!(pages(&spares), [2, 1]);
            assert!(spares.take(3 * HUGE_PAGE).is_none());
            assert!(spares.maps.is_empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has the system take the pages around `bytes` that are marked free, as if it had run short.
    fn reclaim(_bytes: &mut [u8]) {
        #[cfg(all(target_os = "linux", not(miri)))]
        if _bytes.len() >= 1 << 16 {
            // SAFETY: this advice changes no page that holds data.
            unsafe { libc::madvise(_bytes.as_mut_ptr().cast(), _bytes.len(), libc::MADV_PAGEOUT) };
        }
    }

    #[test]
    fn allocations_outlive_their_neighbours_in_new_memory_and_in_reused() {
        let lens = [(1 << 20) + 1, 0, 100_001, 7, 5 << 20, 40_000, 3 << 20, 1 << 16, 1 << 16];
        for round in 0..4 {
            let mut memories = MemoryMut::for_filling(&lens).unwrap();
            for ((memory, len), mark) in memories.iter_mut().zip(lens).zip(10 * round + 1..) {
                assert_eq!(memory.bytes_mut().len(), len);
                assert!(memory.bytes_mut().as_ptr().addr().is_multiple_of(8));
                memory.bytes_mut().fill(mark);
            }
            let marked = memories.into_iter().zip(lens).zip(10 * round + 1..);
            let every_other: Vec<_> = marked.skip(usize::from(round % 2)).step_by(2).collect();
            for ((mut memory, len), mark) in every_other {
                reclaim(memory.bytes_mut());
                assert!(memory.bytes_mut() == vec![mark; len]);
            }
        }
    }
}
