//! Clearing up after writers that were killed.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::recover::{self, Interruption};
use super::save::commit::{self, list, names};
use crate::error::{ErrorKind, IoContext, Result};
use crate::format::{self, Format, Input, Parsed};
use crate::limits::Limits;
use crate::model::locate;
use crate::storage::{
    Access, DiskFile, FolderLock, LockWait, Locking, OpenFile, ReadAt, Replacement, Temporary,
    disk, folder_of,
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
    /// The shard at the first path was given its usual name, the second.
    RenamedShard(PathBuf, PathBuf),
    /// The distributed checkpoint in this folder had committed, and its files were moved into place.
    FinishedCommit(PathBuf),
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
            Self::RenamedShard(from, to) => write!(f, "renamed the shard {from:?} to {to:?}"),
            Self::FinishedCommit(path) => write!(f, "finished an interrupted save to {path:?}"),
            Self::PassedOver(path) => write!(f, "passed over {path:?}, which is being appended to"),
        }
    }
}

/// Finishes or discards interrupted edits of a file, of an index's shards or of a folder's
/// safetensors files, removes what killed writers left beside them, and gives tagged shards their
/// usual names.
///
/// It cuts only a tail that is our journal or all zeros, and leaves the files of live writers
/// alone. A file that needs changing is locked exclusively. This blocks until all is durable.
/// A file that cannot be repaired is an error, which is reported once the others have been.
pub(crate) fn repair(path: &Path, wait: &LockWait) -> Result<Vec<Repair>> {
    repair_all(path, wait).map_err(|error| error.in_file(path))
}

fn repair_all(path: &Path, wait: &LockWait) -> Result<Vec<Repair>> {
    let mut done = if path.is_dir() { super::distributed::repair(path)? } else { Vec::new() };
    let (folder, files) = files_of(path)?;
    // A replacement is made beside the file itself, wherever links to it are.
    let real = |path: &Path| fs::canonicalize(path).ok();
    let mut others: BTreeSet<_> =
        files.iter().filter_map(|file| Some(real(file)?.parent()?.to_owned())).collect();
    others.remove(&real(&folder).unwrap_or_default());

    for folder in [&folder].into_iter().chain(&others) {
        done.extend(clear_leftovers(folder, wait)?);
    }
    // The first save of a file can leave a temporary one and nothing else.
    let (cleared, mut first_failure) = (!done.is_empty(), None);
    for file in files.iter().filter(|file| file.exists() || !cleared) {
        match repair_file(file) {
            Ok(repair) => done.extend(repair),
            Err(error)
                if error.kind() == ErrorKind::FileNotFound && !is_missing(file, path, wait)? => {}
            Err(error) => first_failure = first_failure.or(Some(error.in_file(&**file))),
        }
    }
    let indexes = if path.is_dir() { list::indexes_in(path)? } else { files };
    for index in indexes.iter().filter(|file| names::is_index(file)) {
        done.extend(rename_tagged_shards(index, wait)?);
    }
    first_failure.map_or(Ok(done), Err)
}

/// Whether the model at `path` lacks `file`, as opposed to a running save having replaced it.
fn is_missing(file: &Path, path: &Path, wait: &LockWait) -> Result<bool> {
    let _lock = wait.lock_folder(&files_of(path)?.0)?;
    Ok(!file.exists() && files_of(path)?.1.iter().any(|expected| expected == file))
}

fn rename_tagged_shards(index: &Path, wait: &LockWait) -> Result<Vec<Repair>> {
    // An index that cannot be read is for `verify` to report.
    let shards = commit::shards_of(index).unwrap_or_default();
    if !names::any_tagged(&shards) {
        return Ok(Vec::new());
    }
    let folder = folder_of(index);
    let live = shards_of_live_writers(folder, &wait.lock_folder(folder)?)?;
    if live.is_none_or(|live| shards.iter().any(|name| live.contains(name))) {
        return Ok(Vec::new());
    }
    let renamed = commit::rename_shards(index, wait);
    Ok(renamed.into_iter().map(|(from, to)| Repair::RenamedShard(from, to)).collect())
}

/// The folder that `path` is or is in, and the files that it stands for.
fn files_of(path: &Path) -> Result<(PathBuf, Vec<PathBuf>)> {
    if path.is_dir() {
        let is_safetensors = |file: &PathBuf| {
            Format::for_path(file) == Some(Format::Safetensors) && !locate::is_index_name(file)
        };
        return Ok((path.to_owned(), files_in(path)?.into_iter().filter(is_safetensors).collect()));
    }
    let found = locate::file_or_index(path).unwrap_or(path.to_owned());
    let folder = folder_of(&found).to_owned();
    let shards = if locate::is_index_name(&found) { commit::shards_of(&found)? } else { vec![] };
    let files = shards.iter().map(|name| folder.join(name)).chain([found]).collect();
    Ok((folder, files))
}

enum Remedy {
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
        Some(Remedy::CutAt(end)) => {
            recover::cut(&file, end).map(|()| Repair::CutZeros(path, len - end))?
        }
        Some(Remedy::Resolve(interruption)) => {
            interruption.resolve(&file)?;
            match interruption {
                Interruption::Begun(_) => Repair::DiscardedEdit(path),
                Interruption::Committed(_) => Repair::FinishedEdit(path),
            }
        }
    }))
}

fn diagnose(file: &OpenFile) -> Result<Option<Remedy>> {
    let limits = &Limits::default();
    if let Some(interruption) = Interruption::find(file, limits)? {
        return Ok(Some(Remedy::Resolve(interruption)));
    }
    let file_name = file.path().and_then(Path::file_name);
    match format::parse(&Input { source: file, file_name, limits })? {
        Parsed::Tensors(catalog) => {
            Ok(recover::start_of_zero_tail(&catalog, file)?.map(Remedy::CutAt))
        }
        Parsed::Index(_) | Parsed::Gzip => Ok(None),
    }
}

/// Removes the temporary files and lists of shards in `folder` whose writers are gone.
pub(crate) fn clear_leftovers(folder: &Path, wait: &LockWait) -> Result<Vec<Repair>> {
    let (lock, mut removed) = (wait.lock_folder(folder)?, Vec::new());
    let live = shards_of_live_writers(folder, &lock)?;
    for path in files_in(folder)? {
        let name = path.file_name().unwrap_or_default();
        if Replacement::is_temporary(name) && Temporary::remove_if_abandoned(&path)? {
            removed.push(path);
        } else if list::is_list(name)
            && let Some(live) = &live
            && let Some(claim) = Temporary::claim_abandoned(&path)
        {
            // Sync the folder before deleting old shards, or a crash could bring back the index that
            // names them.
            disk::sync_folder(folder)?;
            let mut shards = list::read(claim.file()).map_err(|error| error.in_file(&*path))?;
            shards.retain(|name| !live.contains(name));
            removed.extend(list::remove_unused(folder, &shards)?);
            disk::remove(&path)?;
            removed.push(path);
        }
    }
    Ok(removed.into_iter().map(Repair::RemovedLeftover).collect())
}

/// The shards that running commits have listed. `None` if a list cannot be read, as where locks are
/// mandatory.
fn shards_of_live_writers(folder: &Path, _: &FolderLock) -> Result<Option<BTreeSet<String>>> {
    let mut shards = BTreeSet::new();
    for path in files_in(folder)? {
        let is_list = list::is_list(path.file_name().unwrap_or_default());
        if is_list && Temporary::claim_abandoned(&path).is_none() {
            match File::open(&path).while_trying("open the list").and_then(|list| list::read(&list))
            {
                Ok(listed) => shards.extend(listed),
                Err(error) if error.kind() == ErrorKind::FileNotFound => {}
                Err(_) => return Ok(None),
            }
        }
    }
    Ok(Some(shards))
}

/// The regular files in `folder`, in order.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).while_trying("list the folder")?.flatten();
    let mut files: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.retain(|path| {
        !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"))
    });
    files.sort();
    Ok(files)
}
