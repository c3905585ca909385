//! Copy-on-write mappings of a file that is open for reading.
//!
//! PyTorch has no read-only tensors, and a write to a read-only mapping ends the process. So Python
//! is never shown the store's own mapping. NumPy arrays, which may yet reach `torch.from_numpy`,
//! share one private mapping. A DLPack consumer gets bytes of another that no one has had before,
//! so that what it writes is seen by it alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use tensorfile::{Advice, DType, OpenOptions, RawStore, Store, Tensor};

use super::Member;
use crate::dtype::{DTypeArg, PyDType};
use crate::gil::lock;
use crate::memory::{Foreign, address, span};

/// Copying this much costs less than opening the file again.
const SMALL_BYTES: usize = 256 << 10;

/// A mapping that has lent more than this lasts only as long as its tensors, so that the pages which
/// they wrote are freed.
const KEPT_BYTES: usize = 256 << 20;

/// A mapping lends no more ranges than this, which bounds the record of them.
const MOST_LOANS: usize = 1 << 20;

pub(crate) struct PrivateMaps {
    /// `None` if the store did not map a path.
    path: Option<PathBuf>,
    options: OpenOptions,
    for_reading: OnceLock<Option<Arc<RawStore>>>,
    for_writing: Mutex<Lender>,
    /// Whether the next mapping to hand out a tensor should read the whole store ahead.
    wants_prefetch: AtomicBool,
}

#[derive(Default)]
struct Lender {
    mapping: Weak<RawStore>,
    kept: Option<Arc<RawStore>>,
    /// The start and end of each range lent, as addresses in the store's own mapping.
    loans: BTreeMap<usize, usize>,
    lent_bytes: usize,
}

impl Lender {
    fn has_lent(&self, range: &Range<usize>) -> bool {
        self.loans.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
    }
}

impl PrivateMaps {
    pub fn new(path: Option<&Path>, options: &OpenOptions) -> Self {
        Self {
            path: path.and_then(|path| std::path::absolute(path).ok()),
            options: options.clone().verify(false).copy_on_write(true),
            for_reading: OnceLock::new(),
            for_writing: Mutex::default(),
            wants_prefetch: AtomicBool::new(false),
        }
    }

    /// Reading ahead lasts as long as the mapping that began it. So it is left to the mapping that
    /// the arrays will keep, since they outlive the store.
    pub fn expect_whole(&self) {
        self.wants_prefetch.store(true, Relaxed);
    }

    pub fn for_reading(&self, store: &Store, member: &Member, part: &Tensor) -> Option<Tensor> {
        let mapping = self.reading(store)?;
        self.prefetch_if_wanted(mapping);
        relocate(store, member, part, mapping)
    }

    pub fn for_writing(
        &self,
        store: &Store,
        member: &Member,
        part: &Tensor,
        may_copy: bool,
    ) -> Option<Tensor> {
        part.as_ptr()?;
        let range = span(part);
        let mut lender = lock(&self.for_writing);
        let mapping = match lender.mapping.upgrade() {
            Some(mapping) if !lender.has_lent(&range) && lender.loans.len() < MOST_LOANS => mapping,
            Some(_) if may_copy && part.byte_len() <= SMALL_BYTES => return None,
            _ => {
                let mapping = self.map(store)?;
                *lender = Lender { mapping: Arc::downgrade(&mapping), ..Lender::default() };
                mapping
            }
        };
        if !range.is_empty() {
            lender.loans.insert(range.start, range.end);
        }
        lender.lent_bytes = lender.lent_bytes.saturating_add(range.len());
        lender.kept = (lender.lent_bytes <= KEPT_BYTES).then(|| mapping.clone());
        self.prefetch_if_wanted(&mapping);
        relocate(store, member, part, &mapping)
    }

    /// Advises on the whole tensor, where NumPy sees it.
    pub fn advise(&self, store: &Store, member: &Member, advice: Advice) -> tensorfile::Result<()> {
        match self.reading(store).filter(|_| member.start != 0) {
            Some(mapping) => mapping.tensor(&member.name)?.as_tensor().advise(advice),
            None => Ok(()),
        }
    }

    fn prefetch_if_wanted(&self, mapping: &RawStore) {
        if self.wants_prefetch.swap(false, Relaxed) {
            let _only_a_hint = mapping.prefetch();
        }
    }

    fn reading(&self, store: &Store) -> Option<&Arc<RawStore>> {
        self.for_reading.get_or_init(|| self.map(store)).as_ref()
    }

    /// `None` if the path no longer leads to the store's files, or they cannot be mapped.
    fn map(&self, store: &Store) -> Option<Arc<RawStore>> {
        let path =
            self.path.as_ref().filter(|_| store.fallback().is_none() && !store.is_stale())?;
        // SAFETY: the store was opened on the same terms.
        let again = unsafe { self.options.open_mut(path) }.ok()?;
        // A folder may have gained a file that is now preferred.
        let same_name =
            again.path().and_then(Path::file_name) == store.path().and_then(Path::file_name);
        (same_name && again.fallback().is_none() && !store.is_stale())
            .then(|| Arc::new(again.into_raw()))
    }
}

/// The same elements, with a dtype whose strides are in bytes.
fn sized(part: &Tensor) -> Option<Tensor> {
    match part.dtype().size() {
        Some(_) => Some(part.clone()),
        None => part.reinterpret(DType::U8).ok(),
    }
}

/// The elements of `part` in another mapping of the same file.
fn relocate(store: &Store, member: &Member, part: &Tensor, to: &Arc<RawStore>) -> Option<Tensor> {
    let (old, new) = (store.tensor(&member.name).ok()?, to.tensor(&member.name).ok()?);
    if (old.dtype(), old.shape(), old.strides()) != (new.dtype(), new.shape(), new.strides()) {
        return None;
    }
    let layout = sized(part)?;
    let foreign = Foreign {
        first: new.as_ptr().wrapping_add(address(part).addr().wrapping_sub(member.start)),
        dtype: DTypeArg { element: PyDType::of(part), byte_order: part.byte_order() },
        shape: layout.shape(),
        strides: Some(layout.strides()),
    };
    // SAFETY: `part` lies within `old`, so this lies within `new`, which has the same layout.
    unsafe { foreign.into_tensor((new, to.clone())) }.ok()
}
