//! A whole store in the page cache.

use std::hint::black_box;
use std::ops::Range;

use super::scan::total;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::format::Format;
use crate::storage::{Residency, addressable};
use crate::store::{Part, Progress, Store};
use crate::tensor::{Layout, Provenance, Tensor};

/// How much of a store is in the page cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheReport {
    /// Each tensor's bytes in its file, in the store's order. A compressed one counts as stored.
    pub tensors: Vec<Residency>,
    /// All the bytes of all the files.
    pub files: Residency,
}

/// Asks the system which of a store's pages are cached, and reads none. See
/// [`TensorRef::residency`](crate::TensorRef::residency) for when Linux will not tell.
pub fn residency(store: &Store) -> Result<CacheReport> {
    let mut files = Residency::default();
    for file in whole_files(store)? {
        let Residency { resident_bytes, total_bytes } = file.residency()?;
        files.resident_bytes += resident_bytes;
        files.total_bytes += total_bytes;
    }
    let of_tensor = |index| {
        let entry = store.catalog().entry(index);
        let range = match entry.placement.is_some_and(|placement| placement.needs_decoding()) {
            true => entry.stored,
            false => store.inventory().layout(index)?.span(),
        };
        bytes_of(&store.parts()[store.catalog().file(index)], range)?.residency()
    };
    Ok(CacheReport { tensors: (0..store.len()).map(of_tensor).collect::<Result<_>>()?, files })
}

/// Reads a store's files into the page cache, and returns once every page has been there. The
/// system may drop pages again, and must if they do not all fit.
pub fn warm(store: &Store, progress: &Progress) -> Result<()> {
    const STEP: usize = 32 << 20;
    const SMALLEST_PAGE: usize = 4096;
    let files = whole_files(store)?;
    let meter = progress.start(total(files.iter().map(|file| file.len() as u64)));
    for file in &files {
        let step =
            |start: usize| file.slice(0, start.min(file.len())..file.len().min(start + STEP));
        step(0)?.prefetch()?;
        for start in (0..file.len()).step_by(STEP) {
            // The disk works on the next step while we wait for this one.
            step(start + STEP)?.prefetch()?;
            step(start)?.for_each_chunk(DType::U8, |chunk| {
                black_box(chunk.iter().step_by(SMALLEST_PAGE).fold(0, |all, byte| all ^ byte));
                meter.advance(chunk.len() as u64)
            })?;
            step(start)?.release()?;
        }
    }
    Ok(())
}

/// Drops a store's files from the page cache. Pages stay if they have unsaved changes, if another
/// process maps them, or if the file system lives in memory.
pub fn evict(store: &Store) -> Result<()> {
    whole_files(store)?.iter().try_for_each(Tensor::evict)
}

fn whole_files(store: &Store) -> Result<Vec<Tensor>> {
    let whole = |part: &Part| {
        let len = part.buffer.reader()?.len();
        if len > 0 && part.buffer.pages(0..0).is_none() {
            let reason = match part.fallback {
                _ if store.format() == Format::Dataset => {
                    "it has parts; name one of them".to_owned()
                }
                Some(fallback) => fallback.to_string(),
                None => "it is in memory".to_owned(),
            };
            let error = error!(Unsupported, "it has no pages of its own: {reason}");
            return Err(error.in_file(store.path()));
        }
        bytes_of(part, 0..len)
    };
    store.files().iter().map(whole).collect()
}

fn bytes_of(part: &Part, range: Range<u64>) -> Result<Tensor> {
    let layout = Layout::contiguous(DType::U8, &[addressable(range.end - range.start)?])?;
    Ok(Tensor::new(part.buffer.clone(), layout.at(range.start), Provenance::default()))
}
