//! One way to open whatever a user may name.

use crate::dataset::Dataset;
use crate::error::Result;
use crate::format::Format;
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
    let Some((files, path)) = source.location()?.filter(|(files, _)| !files.is_local()) else {
        return match Dataset::in_folder(&source, options, permit)? {
            Some(dataset) => dataset.to_store(),
            None => options.open_with(source, permit),
        };
    };
    // Each look for a dataset's files is a request, so they come last. A lone Arrow file passes for
    // its folder's model.
    let opened = options.open_with(source, permit);
    let may_be_dataset = match &opened {
        Ok(store) => store.inventory().folder().is_some() && store.format() == Format::Arrow,
        Err(error) => error.may_mean_a_dataset(),
    };
    let dataset = || Dataset::in_folder(&Source::at(&files, &path), options, permit);
    match may_be_dataset.then(dataset).transpose()?.flatten() {
        Some(dataset) => dataset.to_store(),
        None => opened,
    }
}
