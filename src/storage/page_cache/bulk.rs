//! Getting long stretches of a file cached, by whichever reads its file system serves fastest.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use memmap2::MmapRaw;

use crate::storage::Origin;
use crate::storage::fork::Section;

/// A [`BulkReader`] that is made when it is first needed.
#[derive(Debug, Default)]
pub(in crate::storage) struct LazyBulkReader(OnceLock<Arc<BulkReader>>);

impl LazyBulkReader {
    /// Opens the file anew, so that a thread that is still reading holds none of our locks, and
    /// only once, since FUSE may forget all of a file's pages each time.
    pub fn get(&self, origin: &Origin) -> Option<&Arc<BulkReader>> {
        self.0.get().or_else(|| {
            let reader = Arc::new(BulkReader::new(origin)?);
            let _no_fork = Section::enter();
            Some(self.0.get_or_init(|| reader))
        })
    }
}

/// A mapping of a whole file that only takes advice, so that none stays behind on the mapping that
/// is read. It is never read itself, and so needs no permit.
#[derive(Debug)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(in crate::storage) struct BulkReader {
    map: MmapRaw,
    has_huge_pages: bool,
}

#[cfg(target_os = "linux")]
impl BulkReader {
    fn new(origin: &Origin) -> Option<Self> {
        let file = super::has_address_space_to_spare()
            .then(|| crate::storage::OpenFile::reopen(origin))??;
        let map = memmap2::MmapOptions::new().map_raw_read_only(file.handle()).ok()?;
        let has_huge_pages =
            !file.rules().has_slow_faults && map.advise(memmap2::Advice::HugePage).is_ok();
        Some(Self { map, has_huge_pages })
    }

    /// Gets a range of the file cached, and some beside it. It may wait for the disk. Failures are
    /// left for the real read to find.
    pub fn read_in(&self, range: Range<u64>) {
        use super::{HUGE_PAGE, READ_AHEAD_STEP};
        use memmap2::{Advice, UncheckedAdvice};

        let within = |at: u64| at.min(self.map.len() as u64) as usize;
        let (start, end) = (within(range.start) / HUGE_PAGE * HUGE_PAGE, within(range.end));
        if self.has_huge_pages {
            // Each fault reads two huge pages at once, however small the device's own read-ahead
            // is, and the cache has far fewer pages to keep track of.
            let len = within(end.next_multiple_of(HUGE_PAGE) as u64) - start;
            let populated = self.map.advise_range(Advice::PopulateRead, start, len);
            // Pages that stayed mapped here could not be evicted. A fault also maps cached pages
            // beside its own, which lie outside the range where the mapping is not aligned.
            let first = start.saturating_sub(HUGE_PAGE);
            let len = within((start + len + HUGE_PAGE) as u64) - first;
            // SAFETY: the range lies within this mapping, which nothing reads.
            let _ =
                unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, first, len) };
            if populated.is_ok() {
                return;
            }
        }
        // A fault would wait for one small read at a time. These are all under way at once.
        let end = within(end as u64 + 2 * HUGE_PAGE as u64);
        for at in (start..end).step_by(READ_AHEAD_STEP) {
            let _ = self.map.advise_range(Advice::WillNeed, at, READ_AHEAD_STEP.min(end - at));
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl BulkReader {
    fn new(_: &Origin) -> Option<Self> {
        None
    }

    pub fn read_in(&self, _: Range<u64>) {}
}

#[cfg(all(test, target_os = "linux", target_pointer_width = "64"))]
mod tests {
    use super::BulkReader;
    use crate::storage::page_cache::HUGE_PAGE;
    use crate::storage::page_cache::testing::{ColdFile, LEN};
    use crate::storage::{Access, Locking, OpenFile, Pages, ReadAt};

    /// On overlayfs a mapping may start at any address. Here an offset has the same effect.
    #[test]
    fn a_misaligned_reader_leaves_no_page_mapped() {
        let Some(ColdFile { file, _folder, .. }) = ColdFile::new() else { return };
        let (pages, huge) = (Pages::Unmapped(&file, 0..LEN), HUGE_PAGE as u64);
        let cached = || pages.residency().unwrap().resident_bytes;
        let before = cached();
        for skew in [1, 2].map(|count| count * rustix::param::page_size() as u64) {
            file.read_vec(0, LEN).unwrap();
            let map = memmap2::MmapOptions::new().offset(skew).map_raw_read_only(file.handle());
            let reader = BulkReader { map: map.unwrap(), has_huge_pages: true };
            reader.read_in(huge..2 * huge);
            // A page that has only just been read may be on a list that keeps it for a moment.
            let evicted = || pages.evict().map(|()| (cached() <= before).then_some(()));
            let evicted = crate::storage::lock::poll(std::time::Duration::from_secs(10), evicted);
            assert!(evicted.unwrap().is_some(), "{} bytes are still cached", cached());
        }
    }

    #[test]
    fn a_reader_at_work_holds_no_lock() {
        let Some(ColdFile { file, name, _folder }) = ColdFile::new() else { return };
        let update = || OpenFile::open(name.path(), Access::Update, Locking::default());
        let _reader = file.bulk_reader.get(file.origin()).unwrap().clone();
        assert!(update().is_err());
        drop(file);
        update().unwrap();
    }

    #[test]
    fn a_queued_read_happens_only_if_the_file_is_still_open() {
        let Some(ColdFile { file, name, _folder }) = ColdFile::new() else { return };
        let watcher = OpenFile::open(name.path(), Access::Read, Locking::Skip).unwrap();
        let cached = || Pages::Unmapped(&watcher, 0..LEN).residency().unwrap().resident_bytes;
        let (before, task) = (cached(), Pages::Unmapped(&file, 0..LEN).read_in_later().unwrap());
        drop(file);
        task();
        assert_eq!(cached(), before);
    }
}
