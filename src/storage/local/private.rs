//! Copy-on-write mappings of a file that is mapped for reading.
//!
//! PyTorch has no read-only tensors, and a write to a read-only mapping ends the process. So such
//! consumers get the same bytes in a private mapping. A process has only so many mappings, so one
//! that covers the whole file lends each range once, and only a repeated range is mapped by itself.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::mapping::Mapping;
use crate::kernel::{LINE_BYTES, prefetch_line};
use crate::storage::RawMemory;
use crate::storage::fork::Mutex;
use crate::storage::memory::Owner;

/// Copying this much costs less than mapping it.
const SMALL_BYTES: usize = 256 << 10;

/// A mapping that has lent more than this lasts only as long as its tensors, so that the pages which
/// they wrote are freed.
const KEPT_BYTES: usize = 256 << 20;

/// A mapping lends no more ranges than this, which bounds the record of them.
const MOST_LOANS: usize = 1 << 20;

/// How much of a file is mapped at a time for ranges that come in order.
const WINDOW_BYTES: usize = 16 << 20;

/// A quarter of the mappings that Linux allows a process by default.
const MOST_RANGE_MAPPINGS: usize = 16_384;

static RANGE_MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Who else sees what is written to a tensor from [`map_private`](crate::Tensor::map_private).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isolation {
    /// Every tensor of the same store that asked for this. The same bytes always have one address.
    Shared,
    /// Nothing.
    Exclusive,
    /// Nothing. A small range that has been asked for before is not mapped, as a copy costs less.
    ExclusiveUnlessSmall,
    /// No other tensor that asked for this. Ranges that come in order share a mapping of some
    /// megabytes, which ends with their tensors, so that a pass over a large file does not make the
    /// process grow. If there is a `Shared` mapping, the file's first megabytes come from that, once.
    Streaming,
}

/// The private mappings that cover the whole of one read-only mapping.
#[derive(Default)]
pub(in crate::storage) struct PrivateMaps(Mutex<State>);

#[derive(Default)]
struct State {
    /// Made when the file was opened, for whoever asks first.
    spare: Option<Arc<Mapping>>,
    shared: Option<Arc<Mapping>>,
    lender: Lender,
    /// The latest window, and the part of it that follows all that it has lent.
    window: (Weak<Window>, Range<usize>),
    /// The end of the last range that `shared` has lent in place of a window.
    streamed: usize,
}

/// A private mapping of a range that starts at `start`.
struct Window {
    mapping: Arc<Mapping>,
    start: usize,
    _counted: Counted,
}

#[derive(Default)]
struct Lender {
    mapping: Weak<Mapping>,
    kept: Option<Arc<Mapping>>,
    /// The start and end of each range lent.
    loans: BTreeMap<usize, usize>,
    lent_bytes: usize,
}

impl PrivateMaps {
    pub fn with_spare(spare: Option<Mapping>) -> Self {
        Self(Mutex::new(State { spare: spare.map(Arc::new), ..State::default() }))
    }

    /// Whether the shared mapping or the latest window has any of `addresses`.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let state = self.0.lock();
        let window = state.window.0.upgrade();
        state.shared.iter().chain(window.iter().map(|window| &window.mapping)).any(|mapping| {
            let start = mapping.bytes().addr().get();
            start.max(addresses.start) < (start + mapping.map.len()).min(addresses.end)
        })
    }

    /// Those that exist. Their offsets are those of the read-only mapping.
    #[cfg(target_os = "linux")]
    pub fn all(&self) -> impl Iterator<Item = Arc<Mapping>> {
        let state = self.0.lock();
        [state.spare.clone(), state.shared.clone(), state.lender.mapping.upgrade()]
            .into_iter()
            .flatten()
    }
}

impl Mapping {
    /// Writable memory that has the bytes of `range`, and where in it they start. It keeps this
    /// mapping, and so the file's lock. `None` if `isolation` prefers a copy.
    pub fn private_memory(
        self: &Arc<Self>,
        range: Range<usize>,
        isolation: Isolation,
    ) -> io::Result<Option<(RawMemory, usize)>> {
        if isolation == Isolation::ExclusiveUnlessSmall {
            // If it comes to a copy, a short row arrives while the loans are being searched.
            let lines = range.clone().step_by(LINE_BYTES).take(16);
            lines.for_each(|at| prefetch_line(self.map.as_ptr().wrapping_add(at)));
        }
        let mut state = self.private.0.lock();
        let State { spare, shared, lender, window: (latest, rest), streamed } = &mut *state;
        if isolation == Isolation::Streaming {
            let is_first = *streamed <= range.start && range.end <= WINDOW_BYTES;
            if let Some(shared) = shared.clone().filter(|_| is_first) {
                *streamed = range.end;
                return Ok(Some((writable(shared).guarded_by(self.clone()), range.start)));
            }
            let fits = rest.start <= range.start && range.end <= rest.end;
            let window = match latest.upgrade().filter(|_| fits) {
                Some(window) => window,
                None => {
                    let end = range.end.max(range.start.saturating_add(WINDOW_BYTES));
                    let window = self.map_window(range.start..end.min(self.map.len()))?;
                    (*latest, rest.end) = (Arc::downgrade(&window), end);
                    window
                }
            };
            rest.start = range.end;
            return Ok(Some(self.lend_from(window, range.start)));
        }
        let mut new_whole = || spare.take().map_or_else(|| self.map_again(0..self.map.len()), Ok);
        let whole = match (isolation, &*shared, lender.mapping.upgrade()) {
            (Isolation::Shared, Some(shared), _) => shared.clone(),
            (Isolation::Shared, None, _) => shared.insert(new_whole()?).clone(),
            (_, _, Some(_)) if lender.has_lent(&range) => {
                drop(state);
                let is_small = range.len() <= SMALL_BYTES;
                return match isolation == Isolation::ExclusiveUnlessSmall && is_small {
                    true => Ok(None),
                    false => Ok(Some(self.lend_from(self.map_window(range.clone())?, range.start))),
                };
            }
            (_, _, Some(whole)) if lender.loans.len() < MOST_LOANS => lender.lend(whole, &range),
            _ => {
                let whole = new_whole()?;
                *lender = Lender { mapping: Arc::downgrade(&whole), ..Lender::default() };
                lender.lend(whole, &range)
            }
        };
        Ok(Some((writable(whole).guarded_by(self.clone()), range.start)))
    }

    fn map_window(&self, range: Range<usize>) -> io::Result<Arc<Window>> {
        let _counted = Counted::new().ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Arc::new(Window { start: range.start, mapping: self.map_again(range)?, _counted }))
    }

    fn lend_from(self: &Arc<Self>, window: Arc<Window>, start: usize) -> (RawMemory, usize) {
        let (memory, offset) = (writable(window.mapping.clone()), start - window.start);
        (memory.guarded_by(Arc::new((self.clone(), window))), offset)
    }

    fn map_again(&self, range: Range<usize>) -> io::Result<Arc<Self>> {
        let gone = || io::Error::new(io::ErrorKind::NotFound, "it is no longer at its path");
        self.map_private(&self.file().ok_or_else(gone)?, range).map(Arc::new)
    }
}

impl Lender {
    fn has_lent(&self, range: &Range<usize>) -> bool {
        let last_before_end = self.loans.range(..range.end).next_back();
        !range.is_empty() && last_before_end.is_some_and(|(_, &end)| end > range.start)
    }

    fn lend(&mut self, whole: Arc<Mapping>, range: &Range<usize>) -> Arc<Mapping> {
        if !range.is_empty() {
            self.loans.insert(range.start, range.end);
        }
        self.lent_bytes += range.len();
        self.kept = (self.lent_bytes <= KEPT_BYTES).then(|| whole.clone());
        whole
    }
}

fn writable(private: Arc<Mapping>) -> RawMemory {
    // SAFETY: a private mapping is writable, and one made here is only ever reached as raw memory.
    unsafe { RawMemory::with_owner(private.bytes(), true, Owner::Mapping(private)) }
}

/// One of the [`RANGE_MAPPINGS`].
struct Counted;

impl Counted {
    fn new() -> Option<Self> {
        let counted = Self;
        (RANGE_MAPPINGS.fetch_add(1, Relaxed) < MOST_RANGE_MAPPINGS).then_some(counted)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        RANGE_MAPPINGS.fetch_sub(1, Relaxed);
    }
}
