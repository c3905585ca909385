//! Verifying and repairing a whole dataset.

use std::path::{Path, PathBuf};

use super::array::{Array, Home};
use super::folder;
use super::manifest::Manifest;
use super::recovery::{self, Leftover, LeftoverKind};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Limits;
use crate::storage::disk;
use crate::store::{OpenOptions, Progress};

/// What [`verify`] or [`repair`] found.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// The files that match their checksums. `repair` reads none.
    pub verified: usize,
    /// Committed data that is wrong or missing. Each names its file and, unless that is a part's
    /// manifest, its column.
    pub damage: Vec<Error>,
    /// What `repair` would mend, or has mended.
    pub leftovers: Vec<Leftover>,
    /// Folders whose leftovers were passed over, because they are a live appender's work.
    pub busy: Vec<PathBuf>,
}

/// Compares every committed byte with its checksum. Changes nothing, and may run beside appenders.
pub(crate) fn verify(path: &Path, limits: &Limits, progress: &Progress) -> Result<Findings> {
    let mut findings = Findings::default();
    let folders = findings.read_folders(path, limits)?;
    let files = folders.iter().flat_map(|(_, manifest)| &manifest.files);
    let lengths = files.filter(|file| !file.is_blank()).map(|file| file.data_len());
    let meter = progress.start(lengths.fold(0, u64::saturating_add));

    for (folder, manifest) in &folders {
        let home = Home::new(folder, manifest.id, &OpenOptions::new().limits(*limits), None);
        let known_damage = findings.damage.len();
        for file in &manifest.files {
            match Array::in_file(&home, file).and_then(|array| array.verify(&meter)) {
                Ok(()) => findings.verified += 1,
                Err(error) => findings.note(error.in_tensor(manifest.column_name(file)))?,
            }
        }
        if findings.damage.len() == known_damage {
            findings.settle(folder, manifest, || {
                let _lock = folder::lock_for_inspection(folder)?;
                recovery::survey(folder, &folder::read_manifest(folder, limits)?.0)
            })?;
        }
    }
    Ok(findings)
}

/// Cuts uncommitted tails, mends headers and removes drafts. A folder that has a live appender, or
/// that lacks committed bytes, is left as it is.
pub(crate) fn repair(path: &Path, limits: &Limits) -> Result<Findings> {
    let mut findings = Findings::default();
    for (folder, manifest) in &findings.read_folders(path, limits)? {
        findings.settle(folder, manifest, || {
            if manifest.has_parts {
                let remove = |path: PathBuf| {
                    disk::remove(&path).map(|()| Leftover { path, kind: LeftoverKind::Draft })
                };
                return folder::abandoned_drafts(folder)?.into_iter().map(remove).collect();
            }
            let _lock = folder::lock_for_appending(folder)?;
            recovery::recover(folder, &folder::read_manifest(folder, limits)?.0)
        })?;
    }
    Ok(findings)
}

impl Findings {
    /// The dataset's own folder, and each of its parts that has a sound manifest.
    fn read_folders(&mut self, path: &Path, limits: &Limits) -> Result<Vec<(PathBuf, Manifest)>> {
        let root = folder::absolute(folder::root(path))?;
        let (manifest, _) = folder::read_manifest(&root, limits)?;
        let names = if manifest.has_parts { folder::part_names(&root)? } else { Vec::new() };
        let mut folders = vec![(root.clone(), manifest.clone())];
        for name in names {
            let folder = folder::part_folder(&root, &name)?;
            match folder::read_part(&folder, limits) {
                Ok(Some((part, _))) => match manifest.schema.expect_same(&part.schema) {
                    Ok(()) => folders.push((folder, part)),
                    Err(error) => self.damage.push(error.in_file(&*folder)),
                },
                Ok(None) => {}
                Err(error) => self.note(error)?,
            }
        }
        Ok(folders)
    }

    /// If a first look, which disturbs no appender, finds anything amiss, runs `under_lock`.
    fn settle(
        &mut self,
        folder: &Path,
        manifest: &Manifest,
        under_lock: impl FnOnce() -> Result<Vec<Leftover>>,
    ) -> Result<()> {
        if recovery::survey(folder, manifest).is_ok_and(|leftovers| leftovers.is_empty()) {
            return Ok(());
        }
        match under_lock() {
            Ok(leftovers) => self.leftovers.extend(leftovers),
            Err(error) if error.kind() == ErrorKind::Locked => self.busy.push(folder.to_owned()),
            Err(error) => self.note(error)?,
        }
        Ok(())
    }

    /// Records an error that tells of damage, and passes on any other.
    fn note(&mut self, error: Error) -> Result<()> {
        use ErrorKind::{Damaged, FileNotFound, Malformed, Truncated, UnknownFormat};
        if !matches!(error.kind(), Damaged | FileNotFound | Malformed | Truncated | UnknownFormat) {
            return Err(error);
        }
        self.damage.push(error);
        Ok(())
    }
}
