//! Clearing up after writers that were killed, in a model or in a dataset.

use std::path::Path;
use std::sync::Arc;

use crate::dataset::{self, Leftover, LeftoverKind};
use crate::error::Result;
use crate::limits::Limits;
use crate::storage::Locking;
use crate::store::Progress;
use crate::store::repair::{self as files, Repair};

/// Finishes or discards the interrupted edits of a file or a model, or brings a dataset's files
/// back in line with its manifest, and removes what killed writers left in the same folder.
/// Shards that still have tagged names are given their usual ones.
///
/// It cuts only a tail that is ours or all zeros, and leaves the files of live writers alone. It
/// reads no tensor and cannot bring bytes back: a file that lacks some is an error. A file that
/// needs changing is locked exclusively. This blocks until all is durable.
pub fn repair(path: impl AsRef<Path>) -> Result<Vec<Repair>> {
    repair_with(path, &Progress::default())
}

/// Like [`repair`]. `progress` counts no bytes, but can cancel a wait for a folder's lock. What has
/// been repaired by then stays repaired.
pub fn repair_with(path: impl AsRef<Path>, progress: &Progress) -> Result<Vec<Repair>> {
    let (path, wait) = (path.as_ref(), &Arc::new(progress.start(0)).lock_wait(Locking::Try));
    if !dataset::is_dataset(path) {
        return files::repair(path, wait);
    }
    let found = dataset::repair(path, &Limits::default())?;
    let repaired = found.leftovers.into_iter().map(Repair::of_dataset);
    let mut done = Vec::from_iter(repaired.chain(found.busy.into_iter().map(Repair::PassedOver)));
    for part in dataset::unfinished_parts(path)? {
        done.extend(files::clear_leftovers(&part, wait)?);
    }
    found.damage.into_iter().next().map_or(Ok(done), Err)
}

impl Repair {
    fn of_dataset(Leftover { path, kind }: Leftover) -> Self {
        match kind {
            LeftoverKind::Tail(bytes) => Self::CutUncommitted(path, bytes),
            LeftoverKind::Header | LeftoverKind::Missing => Self::WroteHeader(path),
            LeftoverKind::Draft => Self::RemovedLeftover(path),
        }
    }
}
