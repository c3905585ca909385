//! The page cache: hints to it, and questions about it.

pub(super) mod bulk;
mod footprint;
#[cfg(unix)]
pub(super) mod mincore;
#[cfg(target_os = "linux")]
mod probe;
pub(crate) mod read_ahead;
#[cfg(all(test, target_os = "linux"))]
pub(crate) mod test_folder;
#[cfg(all(test, target_os = "linux"))]
mod testing;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use self::bulk::BulkReader;
pub(crate) use self::footprint::Footprint;
use super::local::mapping::Mapping;
use super::{OpenFile, Origin};
use crate::error::{IoContext, Result};

/// How a tensor's bytes are about to be read. A hint changes speed, never results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Undoes the other hints.
    Normal,
    /// All of them, in any order, so that reading in huge pages pays.
    Whole,
    /// In order, so that reading far ahead pays.
    Sequential,
    /// Here and there, so that reading ahead is waste.
    Random,
}

/// How much of a tensor is in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Residency {
    /// Bytes that can be read without waiting for the disk.
    pub resident_bytes: u64,
    /// All the bytes from the tensor's lowest to its highest.
    pub total_bytes: u64,
}

/// A range of a file's pages.
pub(crate) enum Pages<'a> {
    /// The range counts from the start of the mapping.
    Mapped(&'a Arc<Mapping>, Range<usize>),
    Unmapped(&'a OpenFile, Range<u64>),
}

pub(in crate::storage) const HUGE_PAGE: usize = 2 << 20;

/// The kernel cuts each read-ahead request down to the device's window, which can be this small.
pub(in crate::storage) const READ_AHEAD_STEP: usize = 128 << 10;

impl Pages<'_> {
    pub fn advise(&self, advice: Advice) -> Result<()> {
        let hint = match advice {
            Advice::Normal | Advice::Whole => Hint::Normal,
            Advice::Sequential => Hint::Sequential,
            Advice::Random => Hint::Random,
        };
        let wants_huge = matches!(advice, Advice::Whole | Advice::Sequential);
        // `MADV_NOHUGEPAGE` is slower than the default, so it is used only to undo `MADV_HUGEPAGE`.
        if let Self::Mapped(mapping, range) = self
            && (mapping.has_wanted_huge_pages.fetch_or(wants_huge, Relaxed) || wants_huge)
        {
            fault_in_huge_pages(mapping, range, wants_huge);
        }
        self.hint(hint).while_trying("advise the system")
    }

    /// Whether the page in the middle, or the last one, may not be cached. The first may have come
    /// in with whatever lies before it.
    pub fn seem_cold(&self) -> bool {
        let is_cold = |at| self.part(at..at + 1).resident_bytes().is_ok_and(|bytes| bytes == 0);
        self.len() > 0
            && (self.hide_residency() || is_cold(self.len() - 1) || is_cold(self.len() / 2))
    }

    /// Whether the first page is not cached. Where the system will not say, this reads it to see.
    pub fn start_cold(&self) -> bool {
        let first = self.part(0..self.len().min(1));
        #[cfg(target_os = "linux")]
        if self.hide_residency() {
            return probe::waits_for_the_disk(&first);
        }
        first.residency().is_ok_and(|it| it.resident_bytes < it.total_bytes)
    }

    pub fn hide_residency(&self) -> bool {
        self.origin().hides_residency
    }

    /// Gets the pages cached by large reads, several at a time, and perhaps some beside them. It may
    /// wait for them. No advice stays behind, and failures are left for the real read to find.
    pub fn read_in(&self) {
        match self.bulk_reader() {
            Some(reader) => reader.read_in(self.in_file()),
            None => _ = self.prefetch(),
        }
    }

    /// [`read_in`](Self::read_in) as a task for another thread, which does nothing if the file has
    /// been closed and unmapped by then.
    pub fn read_in_later(&self) -> Option<impl FnOnce() + Send + 'static> {
        let (reader, range) = (Arc::downgrade(self.bulk_reader()?), self.in_file());
        Some(move || {
            if let Some(reader) = reader.upgrade() {
                reader.read_in(range);
            }
        })
    }

    /// Starts reading the pages, and does not wait for them.
    pub fn prefetch(&self) -> Result<()> {
        let mut steps = self.steps(READ_AHEAD_STEP);
        steps.try_for_each(|step| step.hint(Hint::WillNeed)).while_trying("read ahead")
    }

    /// Takes the pages out of this process, leaving them cached for whoever comes next.
    pub fn release(&self) -> Result<()> {
        match self {
            Self::Mapped(..) => self.hint(Hint::DontNeed).while_trying("release pages"),
            Self::Unmapped(..) => Ok(()),
        }
    }

    /// Takes the pages out of this process and, if they are clean and unused, out of the cache.
    pub fn evict(&self) -> Result<()> {
        self.hint(Hint::DontNeed).while_trying("evict pages")?;
        match self {
            Self::Mapped(mapping, _) => {
                mapping.file().map_or(Ok(()), |file| Pages::Unmapped(&file, self.in_file()).evict())
            }
            Self::Unmapped(..) => Ok(()),
        }
    }

    pub fn residency(&self) -> Result<Residency> {
        let total_bytes = self.len();
        let resident_bytes = if total_bytes == 0 { 0 } else { self.resident_bytes()? };
        Ok(Residency { resident_bytes, total_bytes })
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Mapped(_, range) => range.len() as u64,
            Self::Unmapped(_, range) => range.end - range.start,
        }
    }

    pub fn steps(&self, bytes: usize) -> impl Iterator<Item = Self> {
        let len = self.len();
        (0..len).step_by(bytes).map(move |start| self.part(start..len.min(start + bytes as u64)))
    }

    fn origin(&self) -> &Origin {
        match self {
            Self::Mapped(mapping, _) => mapping.origin(),
            Self::Unmapped(file, _) => file.origin(),
        }
    }

    fn bulk_reader(&self) -> Option<&Arc<BulkReader>> {
        match self {
            Self::Mapped(mapping, _) => mapping.bulk_reader.get(self.origin()),
            Self::Unmapped(file, _) => file.bulk_reader.get(self.origin()),
        }
    }

    fn in_file(&self) -> Range<u64> {
        match self {
            Self::Mapped(mapping, range) => {
                mapping.file_offset + range.start as u64..mapping.file_offset + range.end as u64
            }
            Self::Unmapped(_, range) => range.clone(),
        }
    }

    pub fn part(&self, part: Range<u64>) -> Self {
        match *self {
            Self::Mapped(mapping, Range { start, .. }) => {
                Self::Mapped(mapping, start + part.start as usize..start + part.end as usize)
            }
            Self::Unmapped(file, Range { start, .. }) => {
                Self::Unmapped(file, start + part.start..start + part.end)
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Hint {
    Normal,
    Sequential,
    Random,
    WillNeed,
    DontNeed,
}

#[cfg(unix)]
impl Pages<'_> {
    fn hint(&self, hint: Hint) -> std::io::Result<()> {
        use memmap2::{Advice, UncheckedAdvice};

        let (mapping, start, len) = match self {
            _ if self.len() == 0 => return Ok(()),
            Self::Mapped(mapping, range) => (mapping, range.start, range.len()),
            Self::Unmapped(file, range) => return hint_file(file, range, hint),
        };
        let advice = match hint {
            Hint::Normal => Advice::Normal,
            Hint::Sequential => Advice::Sequential,
            Hint::Random => Advice::Random,
            Hint::WillNeed => Advice::WillNeed,
            // A private page holds the only copy of what was written to it.
            Hint::DontNeed if mapping.sharing == super::Sharing::Private => return Ok(()),
            Hint::DontNeed => {
                // memmap2 checks the start and the length, but not their sum.
                assert!(start + len <= mapping.map.len());
                // SAFETY: the pages all belong to a shared file mapping, so they come back with the
                // same contents.
                return unsafe {
                    mapping.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len)
                };
            }
        };
        mapping.map.advise_range(advice, start, len)
    }

    fn resident_bytes(&self) -> Result<u64> {
        let counted = match self {
            Self::Mapped(mapping, range) => mincore::resident_bytes(&mapping.map, range.clone()),
            Self::Unmapped(file, range) => file.residency_map.resident_bytes(file, range.clone()),
        };
        counted.while_trying("ask which pages are cached")
    }
}

/// While this lasts, a fault in some pages reads huge ones. It does not keep them mapped.
struct HugeFaults(Weak<Mapping>, Range<usize>);

impl HugeFaults {
    /// `None` for pages that are not mapped, or whose owner has given advice about that.
    pub fn begin(pages: &Pages<'_>) -> Option<Self> {
        let Pages::Mapped(mapping, range) = pages else { return None };
        (!mapping.has_wanted_huge_pages.load(Relaxed)).then(|| {
            fault_in_huge_pages(mapping, range, true);
            Self(Arc::downgrade(mapping), range.clone())
        })
    }
}

impl Drop for HugeFaults {
    fn drop(&mut self) {
        if let Some(mapping) = self.0.upgrade().filter(|it| !it.has_wanted_huge_pages.load(Relaxed))
        {
            fault_in_huge_pages(&mapping, &self.1, false);
        }
    }
}

#[cfg(target_os = "linux")]
fn fault_in_huge_pages(mapping: &Mapping, range: &Range<usize>, wanted: bool) {
    use memmap2::Advice::{HugePage, NoHugePage};

    mapping.private.all().for_each(|private| fault_in_huge_pages(&private, range, wanted));
    if !range.is_empty() {
        let advice = if wanted { HugePage } else { NoHugePage };
        // The advice has no effect on a huge page that it covers only in part.
        let skew = (mapping.file_offset % HUGE_PAGE as u64) as usize;
        let start = range.start.saturating_sub((skew + range.start) % HUGE_PAGE);
        let end = ((skew + range.end).next_multiple_of(HUGE_PAGE) - skew).min(mapping.map.len());
        let _not_every_kernel_can = mapping.map.advise_range(advice, start, end - start);
    }
}

#[cfg(not(target_os = "linux"))]
fn fault_in_huge_pages(_: &Mapping, _: &Range<usize>, _: bool) {}

#[cfg(not(unix))]
impl Pages<'_> {
    fn hint(&self, _: Hint) -> std::io::Result<()> {
        Ok(())
    }

    fn resident_bytes(&self) -> Result<u64> {
        crate::error::bail!(Unsupported, "this platform does not tell which pages are cached")
    }
}

#[cfg(target_os = "linux")]
fn hint_file(file: &OpenFile, range: &Range<u64>, hint: Hint) -> std::io::Result<()> {
    use rustix::fs::Advice;

    let advice = match hint {
        Hint::Normal => Advice::Normal,
        Hint::Sequential => Advice::Sequential,
        Hint::Random => Advice::Random,
        Hint::WillNeed => Advice::WillNeed,
        Hint::DontNeed => Advice::DontNeed,
    };
    // Pages that are covered only in part would be kept.
    let page = rustix::param::page_size() as u64;
    let start = range.start / page * page;
    let len = std::num::NonZero::new(range.end.next_multiple_of(page) - start);
    Ok(rustix::fs::fadvise(file.handle(), start, len, advice)?)
}

#[cfg(all(unix, not(target_os = "linux")))]
fn hint_file(_: &OpenFile, _: &Range<u64>, _: Hint) -> std::io::Result<()> {
    Ok(())
}

/// Whether a whole file may be mapped just for speed. Under `ulimit -v`, that could leave no room
/// for its copy.
#[cfg(unix)]
fn has_address_space_to_spare() -> bool {
    use rustix::process::{Resource, getrlimit};
    cfg!(target_pointer_width = "64") && getrlimit(Resource::As).current.is_none()
}

/// Asks for huge pages under a large new allocation: first touches cost far more than the copy.
pub(in crate::storage) fn prefer_huge<T>(allocation: &mut [T]) {
    let Range { start, end } = allocation.as_mut_ptr_range();
    let (first, last) =
        (start.addr().next_multiple_of(HUGE_PAGE), end.addr() / HUGE_PAGE * HUGE_PAGE);
    if size_of_val(allocation) >= HUGE_PAGE && first < last {
        #[cfg(target_os = "linux")]
        // SAFETY: the range lies inside the allocation, and this advice changes no contents.
        let _only_a_hint = unsafe {
            libc::madvise(start.with_addr(first).cast(), last - first, libc::MADV_HUGEPAGE)
        };
    }
}
