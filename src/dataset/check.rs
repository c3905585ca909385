//! Verifying and repairing a whole dataset.

use std::path::{Path, PathBuf};

use super::folder;
use super::lazy::{ColumnOpener, LazyTensor};
use super::manifest::Manifest;
use super::recovery::{self, Leftover};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::Limits;
use crate::storage::FileSystem;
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
        let mut options = OpenOptions::new().limits(*limits);
        options.locking = folder::column_locking(folder, options.locking);
        let opener = ColumnOpener::new(&FileSystem::Local, folder, manifest.id, &options, None);
        let known_damage = findings.damage.len();
        for file in &manifest.files {
            match LazyTensor::in_file(&opener, file, None).and_then(|array| array.verify(&meter)) {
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
                return recovery::remove_drafts(folder);
            }
            let _lock = folder::AppendLock::take(folder)?;
            recovery::recover(folder, &folder::read_manifest(folder, limits)?.0)
        })?;
    }
    Ok(findings)
}

/// The folders of parts that have no manifest, as when their writer was killed while creating them.
pub(crate) fn unfinished_parts(path: &Path) -> Result<Vec<PathBuf>> {
    let (root, mut parts) = (folder::root(path), Vec::new());
    for name in folder::part_names(&FileSystem::Local, root)? {
        let part = folder::part_folder(root, &name)?;
        if part.is_dir() && !folder::is_dataset(&part) {
            parts.push(part);
        }
    }
    Ok(parts)
}

impl Findings {
    /// The dataset's own folder, and each of its parts that has a sound manifest.
    fn read_folders(&mut self, path: &Path, limits: &Limits) -> Result<Vec<(PathBuf, Manifest)>> {
        let (files, root) = (&FileSystem::Local, folder::absolute(folder::root(path))?);
        let (manifest, _) = folder::read_manifest(&root, limits)?;
        let names = if manifest.has_parts { folder::part_names(files, &root)? } else { Vec::new() };
        let mut folders = vec![(root.clone(), manifest.clone())];
        for name in names {
            let folder = folder::part_folder(&root, &name)?;
            match folder::read_part(files, &folder, limits) {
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::dataset::testing::{HUGE, append, is_intact, schema};
    use crate::dataset::{Appender, Dataset, LeftoverKind};
    use crate::storage::simulator::scratch;
    use crate::store::Meter;

    fn write_part(root: &Path, part: &str, ids: std::ops::Range<usize>) -> Appender {
        let mut appender = Appender::create_part(root, part, &schema()).unwrap();
        append(&mut appender, ids).unwrap();
        appender.commit().unwrap();
        appender
    }

    fn change(path: PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }

    fn verified(root: &Path) -> Findings {
        verify(root, &Limits::default(), &Progress::default()).unwrap()
    }

    #[test]
    fn each_damaged_column_is_named_and_repair_leaves_it_alone() {
        let folder = scratch();
        let root = folder.path();
        (0..4).for_each(|n| drop(write_part(root, &n.to_string(), n * 3..n * 3 + 3)));
        assert_eq!(verified(root).verified, 12);
        change(root.join("part-0/x.npy"), |bytes| bytes[300] ^= 1);
        change(root.join("part-0/blob.offsets.npy"), |bytes| bytes[136] ^= 1);
        change(root.join("part-1/blob.npy"), |bytes| bytes.truncate(130));
        change(root.join("part-1/x.npy"), |bytes| bytes.push(7));
        fs::remove_file(root.join("part-2/x.npy")).unwrap();
        fs::remove_file(root.join("part-3/dataset.json")).unwrap();

        let found = verified(root);
        let place = |error: &Error| error.path().unwrap().strip_prefix(root).unwrap().to_owned();
        let damage: Vec<_> =
            found.damage.iter().map(|e| (e.kind(), e.tensor_name(), place(e))).collect();
        let expected = [
            (ErrorKind::FileNotFound, None, "part-3/dataset.json".into()),
            (ErrorKind::Damaged, Some("x"), "part-0/x.npy".into()),
            (ErrorKind::Damaged, Some("blob"), "part-0/blob.offsets.npy".into()),
            (ErrorKind::Truncated, Some("blob"), "part-1/blob.npy".into()),
            (ErrorKind::FileNotFound, Some("x"), "part-2/x.npy".into()),
        ];
        assert_eq!((&damage[..], found.verified), (&expected[..], 5));

        let repaired = repair(root, &Limits::default()).unwrap();
        assert_eq!((repaired.damage.len(), repaired.leftovers.len()), (3, 0));
        assert_eq!(fs::read(root.join("part-1/x.npy")).unwrap().last(), Some(&7));
        assert_eq!(Appender::open_part(root, "1").unwrap_err().kind(), ErrorKind::Truncated);
    }

    #[test]
    fn repair_mends_what_is_left_over_unless_an_appender_is_live() {
        let folder = scratch();
        let root = folder.path();
        drop(write_part(root, "0", 0..3));
        let mut live = write_part(root, "1", 3..5);
        append(&mut live, HUGE..HUGE + 1).unwrap();
        let sound = fs::read(root.join("part-0/x.npy")).unwrap();
        change(root.join("part-0/x.npy"), |bytes| {
            bytes[20..70].fill(0);
            bytes.extend([1; 77]);
        });
        fs::write(root.join(".tensorfile-abc.tmp"), "{").unwrap();
        assert!(is_intact(&Dataset::open_unmapped(root).unwrap()).unwrap());

        for found in [verified(root), repair(root, &Limits::default()).unwrap()] {
            let kinds: Vec<_> = found.leftovers.iter().map(|leftover| leftover.kind).collect();
            assert_eq!(kinds, [LeftoverKind::Draft, LeftoverKind::Header, LeftoverKind::Tail(77)]);
            assert_eq!((found.damage.len(), found.busy), (0, vec![root.join("part-1")]));
        }
        assert_eq!(fs::read(root.join("part-0/x.npy")).unwrap(), sound);
        live.commit().unwrap();
        let found = verified(root);
        assert!(found.damage.is_empty() && found.leftovers.is_empty() && found.busy.is_empty());
    }

    #[test]
    #[cfg(unix)]
    fn mandatory_locks_do_not_stop_the_appender() {
        use crate::storage::injection::{self, Mount};

        let root = scratch();
        injection::on(Mount::Smb, || {
            let mut appender = write_part(root.path(), "a", 0..3);
            let reader = Dataset::open_unmapped(root.path()).unwrap();
            assert!(is_intact(&reader).unwrap());
            append(&mut appender, 3..5).and_then(|()| appender.commit()).unwrap();

            fs::remove_file(root.path().join("part-a/appender.lock")).unwrap();
            assert_eq!(append(&mut appender, 5..6).unwrap_err().kind(), ErrorKind::Conflict);
        });
    }

    #[test]
    fn checksums_combine_across_appends_and_parts() {
        let root = scratch();
        drop(write_part(root.path(), "a", 0..3));
        let mut appender = write_part(root.path(), "b", HUGE - 2..HUGE + 2);
        append(&mut appender, HUGE..HUGE + 2).and_then(|()| appender.commit()).unwrap();
        let store = Dataset::open_unmapped(root.path()).unwrap().to_store().unwrap();
        let checked = [0, 1, 2].map(|index| store.verify_at(index, &Meter::silent()).unwrap());
        assert_eq!(checked, [true, true, false], "joined offsets are computed, not stored");
    }
}
