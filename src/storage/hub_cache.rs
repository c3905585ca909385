//! Recognising the Hugging Face cache, whose files are shared between models and revisions.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use super::replace::{folder_of, link_chain};
use crate::error::{Result, bail};

/// Fails if `path`, or any link on the way from it, lies in a cache.
pub(super) fn refuse_if_inside(path: &Path) -> Result<()> {
    let mut folders = link_chain(path).filter_map(|hop| fs::canonicalize(folder_of(&hop)).ok());
    if folders.any(|folder| folder.ancestors().any(is_cache_folder)) {
        bail!(
            ReadOnly,
            "the file is in a Hugging Face cache, where other models and revisions may share it; \
             write to a path outside the cache instead"
        );
    }
    Ok(())
}

/// Whether `folder` is in a cache's snapshot, and `file` among that cache's blobs. Both paths are
/// canonical.
pub(crate) fn is_blob_of(folder: &Path, file: &Path) -> bool {
    let snapshots = folder.ancestors().find(|it| it.ends_with("snapshots") && is_cache_folder(it));
    let repository_and_root = snapshots.into_iter().flat_map(|it| it.ancestors().skip(1).take(2));
    repository_and_root.map(|it| it.join("blobs")).any(|blobs| file.starts_with(blobs))
}

fn is_cache_folder(folder: &Path) -> bool {
    let (Some(name), Some(parent)) = (folder.file_name(), folder.parent()) else { return false };
    let in_repository = parent.file_name().is_some_and(is_repository);
    // Blobs that repositories share lie beside them, at the root of the cache.
    let beside_repositories = || {
        let siblings = fs::read_dir(parent).into_iter().flatten().flatten();
        siblings.map(|sibling| sibling.file_name()).any(|name| is_repository(&name))
    };
    (name == "snapshots" && in_repository)
        || (name == "blobs" && (in_repository || beside_repositories()))
}

fn is_repository(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    ["models--", "datasets--", "spaces--"].iter().any(|kind| name.starts_with(kind.as_bytes()))
}
