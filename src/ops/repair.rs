//! Clearing up after writers that were killed, in a model or in a dataset.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::dataset::{self, Leftover, LeftoverKind};
use crate::error::Result;
use crate::format::Limits;
use crate::store::repair as files;

/// One thing that a repair did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// An in-place edit of this file had committed, and was carried through.
    FinishedEdit(PathBuf),
    /// An in-place edit of this file had not committed, and was discarded.
    DiscardedEdit(PathBuf),
    /// This many zero bytes followed the last tensor of this file, and were cut off.
    CutZeros(PathBuf, u64),
    /// This file was left by a writer that is gone, and was removed.
    RemovedLeftover(PathBuf),
    /// This many bytes followed the committed rows in this file of a dataset, and were cut off.
    CutUncommitted(PathBuf, u64),
    /// This file of a dataset was given a header that describes its committed rows.
    WroteHeader(PathBuf),
    /// This folder of a dataset has a live appender, and was left alone.
    PassedOver(PathBuf),
}

/// Finishes or discards the interrupted edits of a file or a model, or brings a dataset's files
/// back in line with its manifest, and removes what killed writers left in the same folder.
///
/// It cuts only a tail that is ours or all zeros, and leaves the files of live writers alone. It
/// reads no tensor and cannot bring bytes back: a file that lacks some is an error. A file that
/// needs changing is locked exclusively. This blocks until all is durable.
pub fn repair(path: impl AsRef<Path>) -> Result<Vec<Repair>> {
    let path = path.as_ref();
    if !dataset::is_dataset(path) {
        return Ok(files::repair(path)?.into_iter().map(Repair::of_file).collect());
    }
    let found = dataset::repair(path, &Limits::default())?;
    let mended = found.leftovers.into_iter().map(Repair::of_dataset);
    let done = mended.chain(found.busy.into_iter().map(Repair::PassedOver)).collect();
    found.damage.into_iter().next().map_or(Ok(done), Err)
}

impl Repair {
    fn of_file(done: files::Repair) -> Self {
        match done {
            files::Repair::FinishedEdit(path) => Self::FinishedEdit(path),
            files::Repair::DiscardedEdit(path) => Self::DiscardedEdit(path),
            files::Repair::CutZeros(path, bytes) => Self::CutZeros(path, bytes),
            files::Repair::RemovedLeftover(path) => Self::RemovedLeftover(path),
        }
    }

    fn of_dataset(Leftover { path, kind }: Leftover) -> Self {
        match kind {
            LeftoverKind::Tail(bytes) => Self::CutUncommitted(path, bytes),
            LeftoverKind::Header | LeftoverKind::Missing => Self::WroteHeader(path),
            LeftoverKind::Draft => Self::RemovedLeftover(path),
        }
    }
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FinishedEdit(path) => write!(f, "finished an interrupted edit of {path:?}"),
            Self::DiscardedEdit(path) => write!(f, "discarded an uncommitted edit of {path:?}"),
            Self::CutZeros(path, bytes) => {
                write!(f, "cut {bytes} zero bytes from the end of {path:?}")
            }
            Self::RemovedLeftover(path) => write!(f, "removed the leftover {path:?}"),
            Self::CutUncommitted(path, bytes) => {
                write!(f, "cut {bytes} uncommitted bytes from the end of {path:?}")
            }
            Self::WroteHeader(path) => write!(f, "brought the header of {path:?} up to date"),
            Self::PassedOver(path) => write!(f, "passed over {path:?}, which is being appended to"),
        }
    }
}
