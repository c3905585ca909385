//! Clearing up after writers that were killed, in a model or in a dataset.

use std::fs;
use std::path::{Path, PathBuf};

use crate::dataset::{self, Leftover, LeftoverKind};
use crate::error::{IoContext, Result};
use crate::limits::Limits;
use crate::storage::{LockWait, folder_of};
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
    for part in unfinished_parts(path)? {
        done.extend(files::clear_leftovers(&part, &LockWait::default())?);
    }
    found.damage.into_iter().next().map_or(Ok(done), Err)
}

/// The folders of parts that have no manifest, as when their writer was killed while creating them.
fn unfinished_parts(dataset: &Path) -> Result<Vec<PathBuf>> {
    let root = if dataset.is_dir() { dataset } else { folder_of(dataset) };
    let entries =
        fs::read_dir(root).while_trying("list the folder").map_err(|e| e.in_file(root))?;
    let parts =
        entries.flatten().filter(|e| e.file_name().as_encoded_bytes().starts_with(b"part-"));
    let is_unfinished = |part: &PathBuf| part.is_dir() && !dataset::is_dataset(part);
    Ok(parts.map(|entry| entry.path()).filter(is_unfinished).collect())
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
