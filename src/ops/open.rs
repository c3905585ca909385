//! One way to open whatever a user may name.

use std::path::Path;

use crate::dataset::{Dataset, is_arrow_folder, is_dataset};
use crate::error::Result;
use crate::storage::MapPermit;
use crate::store::{OpenOptions, Store};

/// Opens and maps anything that [`Store::open`] does, or else a dataset as the store of its
/// columns that [`Dataset::to_store`] gives.
///
/// # Safety
///
/// As for [`Store::open`].
#[allow(unsafe_code)]
pub unsafe fn open(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Store> {
    // SAFETY: the contract is the same.
    open_with(path.as_ref(), options, Some(unsafe { MapPermit::new() }))
}

/// Like [`open`], but maps nothing.
pub fn open_unmapped(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Store> {
    open_with(path.as_ref(), options, None)
}

fn open_with(path: &Path, options: &OpenOptions, permit: Option<MapPermit>) -> Result<Store> {
    match is_dataset(path) || is_arrow_folder(path) {
        true => Dataset::open_with(&path.into(), options, permit)?.to_store(),
        false => options.open_with(path.into(), permit),
    }
}
