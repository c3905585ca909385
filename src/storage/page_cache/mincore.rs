//! Asking which of a file's pages are cached. Only a mapping can be asked.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use memmap2::MmapRaw;
use rustix::mm::{MapFlags, ProtFlags};

use super::has_address_space_to_spare;
use crate::storage::fork::Section;
use crate::storage::{OpenFile, ReadAt};

pub(super) fn resident_bytes(map: &MmapRaw, range: Range<usize>) -> io::Result<u64> {
    let base = map.as_ptr().addr();
    count_resident(base + range.start..base + range.end)
}

/// For a file that is not mapped, a mapping to ask. Making one for each question would take a tenth
/// as long as loading a cached model.
#[derive(Debug, Default)]
pub(in crate::storage) struct ResidencyMap(OnceLock<Option<Unreadable>>);

impl ResidencyMap {
    pub(super) fn resident_bytes(&self, file: &OpenFile, range: Range<u64>) -> io::Result<u64> {
        match self.whole(file).filter(|_| range.end <= file.len()) {
            Some(whole) => whole.resident_bytes(range),
            None => Unreadable::new(file, range.clone())?.resident_bytes(range),
        }
    }

    fn whole(&self, file: &OpenFile) -> Option<&Unreadable> {
        // A process has only so many mappings, and a small file is seldom asked about.
        const LEAST_BYTES: u64 = 8 << 20;
        let make = || {
            let is_worth_it = file.len() >= LEAST_BYTES && has_address_space_to_spare();
            let map = is_worth_it.then(|| Unreadable::new(file, 0..file.len()));
            let _no_fork = Section::enter();
            self.0.get_or_init(|| map?.ok())
        };
        self.0.get().unwrap_or_else(make).as_ref()
    }
}

/// A mapping that allows no access, so it needs no permit, and `mlockall` does not read it in.
#[derive(Debug)]
struct Unreadable {
    addresses: Range<usize>,
    file_offset: u64,
}

impl Unreadable {
    fn new(file: &OpenFile, range: Range<u64>) -> io::Result<Self> {
        let file_offset = range.start - range.start % rustix::param::page_size() as u64;
        let len = usize::try_from(range.end - file_offset).or(Err(io::ErrorKind::OutOfMemory))?;
        let (anywhere, no_access) = (std::ptr::null_mut(), ProtFlags::empty());
        // SAFETY: the system chooses the addresses, so this replaces nothing.
        let start = unsafe {
            rustix::mm::mmap(anywhere, len, no_access, MapFlags::SHARED, file.handle(), file_offset)
        }?;
        Ok(Self { addresses: start.addr()..start.addr() + len, file_offset })
    }

    /// The mapping must cover this range of the file.
    fn resident_bytes(&self, range: Range<u64>) -> io::Result<u64> {
        let address = |at: u64| self.addresses.start + (at - self.file_offset) as usize;
        count_resident(address(range.start)..address(range.end))
    }
}

impl Drop for Unreadable {
    fn drop(&mut self) {
        let start = std::ptr::without_provenance_mut(self.addresses.start);
        // SAFETY: these are the pages that `new` mapped, and nothing refers to them.
        let _cannot_fail = unsafe { rustix::mm::munmap(start, self.addresses.len()) };
    }
}

fn count_resident(Range { start, end }: Range<usize>) -> io::Result<u64> {
    const BATCH: usize = 1024;
    let page = rustix::param::page_size();
    let (mut resident, mut flags) = (0, [0u8; BATCH]);
    for first in (start / page * page..end).step_by(BATCH * page) {
        let len = (end - first).min(BATCH * page);
        let address = std::ptr::without_provenance_mut(first);
        // SAFETY: the call reads none of the pages, and `flags` has a byte for each of them.
        if unsafe { libc::mincore(address, len, flags.as_mut_ptr().cast()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let pages = (first..first + len).step_by(page).zip(flags);
        let cached = pages.filter(|(_, flag)| flag & 1 == 1);
        resident += cached.map(|(at, _)| (end.min(at + page) - start.max(at)) as u64).sum::<u64>();
    }
    Ok(resident)
}
