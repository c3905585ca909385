//! Finding out whether a page is cached by trying to read it, for files that `mincore` hides.

use std::io::IoSliceMut;

use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::Pages;

/// Whether reading `page` has to wait. It may be cached afterwards.
pub(in crate::storage) fn waits_for_the_disk(page: &Pages<'_>) -> bool {
    match page {
        Pages::Mapped(mapping, range) => {
            let before = major_faults();
            let advice = memmap2::Advice::PopulateRead;
            mapping.map.advise_range(advice, range.start, range.len()).is_ok()
                && major_faults() > before
        }
        Pages::Unmapped(file, range) => {
            let (byte, flags) = (&mut [0], ReadWriteFlags::NOWAIT);
            preadv2(file.handle(), &mut [IoSliceMut::new(byte)], range.start, flags)
                == Err(Errno::AGAIN)
        }
    }
}

fn major_faults() -> libc::c_long {
    // SAFETY: the structure holds only integers, and the call writes nothing else.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_majflt
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::page_cache::testing::{ColdFile, LEN};

    #[test]
    fn a_probe_agrees_with_the_system() {
        let Some(cold) = ColdFile::new() else { return };
        let mapped = cold.map();
        let pages = mapped.pages(0..LEN).unwrap();
        let page = pages.part(LEN / 2..LEN / 2 + 1);
        assert!(page.start_cold() && waits_for_the_disk(&page));
        assert!(!waits_for_the_disk(&page));
        assert!(!waits_for_the_disk(&Pages::Unmapped(&cold.file, LEN / 2..LEN / 2 + 1)));
    }
}
