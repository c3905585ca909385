//! Clearing up after writers that were killed, in a model or in a dataset.

use std::path::Path;

use crate::dataset::{self, Leftover, LeftoverKind};
use crate::error::Result;
use crate::limits::Limits;
use crate::storage::LockWait;
use crate::store::repair::{self as files, Repair};

/// Finishes or discards the interrupted edits of a file or a model, or brings a dataset's files
/// back in line with its manifest, and removes what killed writers left in the same folder.
/// Shards that still have tagged names are given their usual ones.
///
/// It cuts only a tail that is ours or all zeros, and leaves the files of live writers alone. It
/// reads no tensor and cannot bring bytes back: a file that lacks some is an error. A file that
/// needs changing is locked exclusively. This blocks until all is durable.
pub fn repair(path: impl AsRef<Path>) -> Result<Vec<Repair>> {
    let path = path.as_ref();
    if !dataset::is_dataset(path) {
        return files::repair(path);
    }
    let found = dataset::repair(path, &Limits::default())?;
    let repaired = found.leftovers.into_iter().map(Repair::of_dataset);
    let mut done = Vec::from_iter(repaired.chain(found.busy.into_iter().map(Repair::PassedOver)));
    for part in dataset::unfinished_parts(path)? {
        done.extend(files::clear_leftovers(&part, &LockWait::default())?);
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
