//! Clearing up after writers that were killed.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::locate;
use super::recover::{self, Interruption};
use super::save::commit;
use crate::error::{IoContext, Result};
use crate::format::{self, Format, Input, Parsed};
use crate::limits::Limits;
use crate::storage::{
    Access, Blob, DiskFile, FolderLock, Locking, OpenFile, Replacement, disk, folder_of, lock,
};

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

/// Finishes or discards interrupted edits of a file, of an index's shards or of a folder's
/// safetensors files, and removes what killed writers left beside them.
///
/// It cuts only a tail that is our journal or all zeros, and leaves the files of live writers
/// alone. A file that needs changing is locked exclusively. This blocks until all is durable.
/// A file that cannot be repaired is an error, which is reported once the others have been.
pub fn repair(path: impl AsRef<Path>) -> Result<Vec<Repair>> {
    let path = path.as_ref();
    repair_all(path).map_err(|error| error.in_file(path))
}

fn repair_all(path: &Path) -> Result<Vec<Repair>> {
    let (folder, files) = files_of(path)?;
    // A replacement is made beside the file itself, wherever links to it are.
    let real = |path: &Path| fs::canonicalize(path).ok();
    let mut others: BTreeSet<_> =
        files.iter().filter_map(|file| Some(real(file)?.parent()?.to_owned())).collect();
    others.remove(&real(&folder).unwrap_or_default());

    let mut done = clear_leftovers(&folder)?;
    for folder in others {
        done.extend(clear_leftovers(&folder)?);
    }
    // The first save of a file can leave a temporary one and nothing else.
    let (cleared, mut first_failure) = (!done.is_empty(), None);
    for file in files.iter().filter(|file| file.exists() || !cleared) {
        match repair_file(file) {
            Ok(repair) => done.extend(repair),
            Err(error) => first_failure = first_failure.or(Some(error.in_file(&**file))),
        }
    }
    first_failure.map_or(Ok(done), Err)
}

/// The folder that `path` is or is in, and the files that it stands for.
fn files_of(path: &Path) -> Result<(PathBuf, Vec<PathBuf>)> {
    if path.is_dir() {
        let is_safetensors = |file: &PathBuf| {
            Format::for_path(file) == Some(Format::Safetensors) && !locate::is_index_name(file)
        };
        return Ok((path.to_owned(), list(path)?.into_iter().filter(is_safetensors).collect()));
    }
    let found = locate::file_or_index(path).unwrap_or(path.to_owned());
    let folder = folder_of(&found).to_owned();
    let shards = if locate::is_index_name(&found) { commit::shards_of(&found)? } else { vec![] };
    let files = shards.iter().map(|name| folder.join(name)).chain([found]).collect();
    Ok((folder, files))
}

enum Need {
    Resolve(Interruption),
    CutAt(u64),
}

fn repair_file(path: &Path) -> Result<Option<Repair>> {
    // A sound file may be read-only or in use, so it is looked at before it is locked.
    if diagnose(&OpenFile::open(path, Access::Read, Locking::Try)?)?.is_none() {
        return Ok(None);
    }
    let file = DiskFile::new(Arc::new(OpenFile::open(path, Access::Update, Locking::Try)?));
    let (path, len) = (path.to_owned(), file.file().len());
    Ok(Some(match diagnose(file.file())? {
        None => return Ok(None),
        Some(Need::CutAt(end)) => {
            recover::cut(&file, end).map(|()| Repair::CutZeros(path, len - end))?
        }
        Some(Need::Resolve(interruption)) => {
            interruption.resolve(&file)?;
            match interruption {
                Interruption::Begun(_) => Repair::DiscardedEdit(path),
                Interruption::Committed(_) => Repair::FinishedEdit(path),
            }
        }
    }))
}

fn diagnose(file: &OpenFile) -> Result<Option<Need>> {
    let limits = &Limits::default();
    if let Some(interruption) = Interruption::find(file, limits)? {
        return Ok(Some(Need::Resolve(interruption)));
    }
    let file_name = file.path().and_then(Path::file_name);
    match format::parse(&Input { source: file, file_name, limits })? {
        Parsed::Tensors(catalog) => {
            Ok(recover::start_of_zero_tail(&catalog, file)?.map(Need::CutAt))
        }
        Parsed::Index(_) | Parsed::Gzip => Ok(None),
    }
}

/// Removes the temporary files and lists of shards in `folder` whose writers are gone.
pub(crate) fn clear_leftovers(folder: &Path) -> Result<Vec<Repair>> {
    let lock = FolderLock::take(folder)?;
    let is_abandoned = |path: &Path| lock::claim(path).is_some();
    let (mut removed, mut dead_lists, mut wanted) = (Vec::new(), Vec::new(), BTreeSet::new());
    for path in list(folder)? {
        let name = path.file_name().unwrap_or_default();
        if Replacement::is_temporary(name) && is_abandoned(&path) {
            disk::remove(&path)?;
            removed.push(path);
        } else if commit::is_list(name) && is_abandoned(&path) {
            dead_lists.push(path);
        } else if commit::is_list(name) {
            wanted.extend(commit::read_list(&path)?);
        }
    }
    for list in dead_lists {
        // The index that makes these shards losers must not be able to give way to its forerunner.
        disk::sync_folder(folder)?;
        let mut names = commit::read_list(&list)?;
        names.retain(|name| !wanted.contains(name));
        removed.extend(commit::sweep(&list, &names, &lock)?);
    }
    Ok(removed.into_iter().map(Repair::RemovedLeftover).collect())
}

/// The regular files in `folder`, in order.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).while_trying("list the folder")?.flatten();
    let mut files: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.retain(|path| {
        !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"))
    });
    files.sort();
    Ok(files)
}
