//! Asking which of a file's pages are cached. Only a mapping can be asked.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use memmap2::{MmapOptions, MmapRaw};

use super::has_address_space_to_spare;
use crate::storage::fork::Section;
use crate::storage::{OpenFile, ReadAt};

/// For a file that is not mapped, a mapping to ask. Making one for each question would take a tenth
/// as long as loading a cached model. It is never read, so it needs no permit.
#[derive(Debug, Default)]
pub(in crate::storage) struct ResidencyMap(OnceLock<Option<MmapRaw>>);

impl ResidencyMap {
    pub(super) fn count_resident(&self, file: &OpenFile, range: Range<u64>) -> io::Result<u64> {
        let narrow = |at| usize::try_from(at).map_err(|_| io::ErrorKind::OutOfMemory);
        if let Some(whole) = self.whole(file).filter(|map| range.end <= map.len() as u64) {
            return count_resident(whole, narrow(range.start)?..narrow(range.end)?);
        }
        let len = narrow(range.end - range.start)?;
        let part = MmapOptions::new().offset(range.start).len(len).map_raw_read_only(file.handle());
        count_resident(&part?, 0..len)
    }

    fn whole(&self, file: &OpenFile) -> Option<&MmapRaw> {
        // A process has only so many mappings, and a small file is seldom asked about.
        const LEAST_BYTES: u64 = 8 << 20;
        let make = || {
            let is_worth_it = file.len() >= LEAST_BYTES && has_address_space_to_spare();
            let len = is_worth_it.then(|| file.len() as usize);
            let map = len.map(|len| MmapOptions::new().len(len).map_raw_read_only(file.handle()));
            let _no_fork = Section::enter();
            self.0.get_or_init(|| map?.ok())
        };
        self.0.get().unwrap_or_else(make).as_ref()
    }
}

pub(super) fn count_resident(map: &MmapRaw, range: Range<usize>) -> io::Result<u64> {
    const BATCH: usize = 1024;
    let page = rustix::param::page_size();
    let (start, end) = (map.as_ptr().addr() + range.start, map.as_ptr().addr() + range.end);
    let (mut resident, mut flags) = (0, [0u8; BATCH]);
    for first in (start / page * page..end).step_by(BATCH * page) {
        let len = (end - first).min(BATCH * page);
        let address = map.as_mut_ptr().with_addr(first);
        // SAFETY: the pages belong to `map`, and `flags` has a byte for each of them.
        if unsafe { libc::mincore(address.cast(), len, flags.as_mut_ptr().cast()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let pages = (first..first + len).step_by(page).zip(flags);
        let cached = pages.filter(|(_, flag)| flag & 1 == 1);
        resident += cached.map(|(at, _)| (end.min(at + page) - start.max(at)) as u64).sum::<u64>();
    }
    Ok(resident)
}
