//! One way to open whatever a user may name.

use crate::dataset::{Dataset, is_arrow_folder, is_dataset};
use crate::error::Result;
use crate::storage::MapPermit;
use crate::store::{OpenOptions, Source, Store};

/// Opens and maps anything that [`Store::open`] does, or else a dataset as the store of its
/// columns that [`Dataset::to_store`] gives.
///
/// # Safety
///
/// As for [`Store::open`].
#[allow(unsafe_code)]
pub unsafe fn open<'s>(source: impl Into<Source<'s>>, options: &OpenOptions) -> Result<Store> {
    // SAFETY: the contract is the same.
    open_with(source.into(), options, Some(unsafe { MapPermit::new() }))
}

/// Like [`open`], but maps nothing.
pub fn open_unmapped<'s>(source: impl Into<Source<'s>>, options: &OpenOptions) -> Result<Store> {
    open_with(source.into(), options, None)
}

fn open_with(
    source: Source<'_>,
    options: &OpenOptions,
    permit: Option<MapPermit>,
) -> Result<Store> {
    match source.path().filter(|path| is_dataset(path) || is_arrow_folder(path)) {
        Some(path) => Dataset::open_with(&path.into(), options, permit)?.to_store(),
        None => options.open_with(source, permit),
    }
}
