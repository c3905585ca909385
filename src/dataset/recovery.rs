//! Bringing a folder's files back in line with its manifest.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder;
use super::manifest::{ColumnFile, Manifest};
use crate::error::{Result, bail};
use crate::storage::{Access, DiskFile, Locking, OpenFile, ReadAt, Temporary, disk, lock};

/// Something harmless to our readers that an interrupted writer left in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Leftover {
    pub path: PathBuf,
    pub kind: LeftoverKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeftoverKind {
    /// So many bytes follow the committed ones.
    Tail(u64),
    /// The `.npy` header lags or is torn, so NumPy does not see the committed rows.
    Header,
    /// The file of a column that is still empty was never made.
    Missing,
    /// A manifest that was never committed.
    Draft,
}

impl fmt::Display for LeftoverKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tail(bytes) => write!(f, "{bytes} uncommitted bytes at its end"),
            Self::Header => f.write_str("a header that does not describe the committed rows"),
            Self::Missing => f.write_str("an empty column's file that was never made"),
            Self::Draft => f.write_str("a manifest that was never committed"),
        }
    }
}

/// Fails if a file is too short for the bytes that are committed to it.
pub(super) fn expect_len(found: u64, needed: u64) -> Result<()> {
    if found < needed {
        bail!(
            Truncated,
            "the file is cut short: its committed rows need {needed} bytes, and it has {found}"
        );
    }
    Ok(())
}

/// Finds the leftovers in a folder that has no appender. Fails if committed bytes are missing, or
/// would be taken for leftovers.
pub(super) fn survey(folder: &Path, manifest: &Manifest) -> Result<Vec<Leftover>> {
    let drafts = folder::abandoned_drafts(folder)?.into_iter();
    let mut found: Vec<_> =
        drafts.map(|path| Leftover { path, kind: LeftoverKind::Draft }).collect();
    let locking = folder::column_locking(folder, Locking::Try);
    for file in &manifest.files {
        let path = folder.join(&file.name);
        let kinds = survey_file(&path, file, locking)
            .map_err(|e| e.in_tensor(manifest.column_name(file)))?;
        found.extend(kinds.into_iter().map(|kind| Leftover { path: path.clone(), kind }));
    }
    Ok(found)
}

fn survey_file(path: &Path, file: &ColumnFile, locking: Locking) -> Result<Vec<LeftoverKind>> {
    if file.is_blank() && !path.exists() {
        return Ok(vec![LeftoverKind::Missing]);
    }
    let (opened, start) = (folder::open_file(path, locking)?, rewritable_start(file)?);
    let end = committed_len(file)?;
    if !file.is_blank() {
        expect_len(opened.len(), end).map_err(|error| error.in_file(opened.path()))?;
    }
    let found = opened.read_vec(0, opened.len().min(start.len() as u64))?;
    let header = (found != start).then_some(LeftoverKind::Header);
    let tail = (opened.len() > end).then(|| LeftoverKind::Tail(opened.len() - end));
    if tail.is_some() {
        refuse_stale_manifest(file, &found).map_err(|error| error.in_file(path))?;
    }
    Ok(header.into_iter().chain(tail).collect())
}

/// A header is written only once its commit is durable, so it can lag but never lead. If it does,
/// an older manifest has been put back, and the file's tail holds rows that were committed.
fn refuse_stale_manifest(file: &ColumnFile, start: &[u8]) -> Result<()> {
    let header = start.get(..file.header()?.len());
    match header.and_then(|header| file.items_in(header)) {
        Some(items) if items > file.items => bail!(
            Damaged,
            "the manifest is older than this file: it counts {} items, but {items} were committed; \
             restore the newer manifest, or to give those rows up, cut the file to {} bytes",
            file.items,
            committed_len(file)?
        ),
        _ => Ok(()),
    }
}

/// Repairs every leftover, and says what they were. The caller holds the appender's lock.
pub(super) fn recover(folder: &Path, manifest: &Manifest) -> Result<Vec<Leftover>> {
    let mut leftovers = survey(folder, manifest)?;
    leftovers.retain(|leftover| leftover.kind != LeftoverKind::Draft);
    // The last writer may have died before it synced what we are about to take as committed.
    disk::sync_folder(folder)?;
    let drafts = remove_drafts(folder)?;

    let of_file = leftovers.chunk_by(|a, b| a.path == b.path);
    let mut files = manifest.files.iter();
    for Leftover { path, kind } in of_file.map(|leftovers| &leftovers[0]) {
        let file = files.find(|file| path.ends_with(&file.name));
        repair_file(path, file.expect("leftovers come in the files' order"), *kind)?;
    }
    if leftovers.iter().any(|leftover| leftover.kind == LeftoverKind::Missing) {
        disk::sync_folder(folder)?;
    }
    Ok([drafts, leftovers].concat())
}

/// Removes the drafts whose writers are gone, and says which they were.
pub(super) fn remove_drafts(folder: &Path) -> Result<Vec<Leftover>> {
    let mut removed = Vec::new();
    for path in folder::abandoned_drafts(folder)? {
        // A writer that had only just created it may have locked it since.
        if Temporary::remove_if_abandoned(&path)? {
            removed.push(Leftover { path, kind: LeftoverKind::Draft });
        }
    }
    Ok(removed)
}

fn repair_file(path: &Path, file: &ColumnFile, kind: LeftoverKind) -> Result<()> {
    let opened = match kind {
        LeftoverKind::Missing => DiskFile::create(path)?,
        _ => open_for_appending(path)?,
    };
    opened.write_at(0, &rewritable_start(file)?)?;
    let end = committed_len(file)?;
    if opened.file().len() > end {
        opened.set_len(end)?;
    }
    opened.sync()
}

/// Opens a column's file for writing, beside its readers.
pub(super) fn open_for_appending(path: &Path) -> Result<DiskFile> {
    let file = OpenFile::open(path, Access::Update, Locking::Skip)?;
    if !file.rules().has_mandatory_locks {
        lock::lock(file.handle(), Access::Read, Locking::Try)
            .map_err(|error| error.in_file(path))?;
    }
    Ok(DiskFile::new(Arc::new(file)))
}

/// The bytes that follow from the manifest alone: the header, and all the rest of a blank file.
fn rewritable_start(file: &ColumnFile) -> Result<Vec<u8>> {
    let mut bytes = file.header()?;
    if file.is_blank() {
        bytes.resize(bytes.len() + file.data_len() as usize, 0);
    }
    Ok(bytes)
}

fn committed_len(file: &ColumnFile) -> Result<u64> {
    Ok(file.header()?.len() as u64 + file.data_len())
}
