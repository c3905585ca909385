//! A dataset's folder: its manifest, its lock and its parts.

use std::ffi::OsString;
use std::fmt;
use std::fs::{self};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use super::manifest::{FORMAT, Manifest, id_text, is_blank, is_plain};
use crate::error::{Error, ErrorKind, IoContext, Quoted, Result, bail, error};
use crate::format::json::decode_text;
use crate::format::{Catalog, Format};
use crate::limits::{Limits, within};
use crate::storage::{
    Access, DiskFile, FileSystem, Locking, OpenFile, Origin, ReadAt, Replacement, Rules, disk,
    folder_of, lock,
};

pub(crate) const MANIFEST: &str = "dataset.json";
const LOCK: &str = "appender.lock";
const PART_PREFIX: &str = "part-";

/// Whether `path` is a dataset's folder, or the `dataset.json` in one, even if that is damaged.
/// Reads the start of that file.
pub fn is_dataset(path: impl AsRef<Path>) -> bool {
    let folder = root(path.as_ref());
    let has =
        |is_ours: &dyn Fn(&OsString) -> bool| list(folder).is_ok_and(|all| all.iter().any(is_ours));
    let is_part = |name: &OsString| name.as_encoded_bytes().starts_with(PART_PREFIX.as_bytes());
    // Other programs use the manifest's name too.
    folder.join(LOCK).is_file()
        || manifest_head(folder, 1 << 20).is_some_and(|head| match leading_text(&head, "format") {
            Some(format) => format == FORMAT,
            None if is_blank(&head) => has(&|name| is_column_file(name) || is_part(name)),
            None => has(&|name| is_part(name) && folder.join(name).join(LOCK).is_file()),
        })
}

/// Like [`is_dataset`], for a path that may be remote. There only the manifest tells.
pub(crate) fn is_dataset_in(files: &FileSystem, path: &Path) -> Result<bool> {
    if files.is_local() {
        return Ok(is_dataset(path));
    }
    match open_to_read(files, &root_in(files, path).join(MANIFEST)) {
        Err(error) if error.kind() == ErrorKind::FileNotFound => Ok(false),
        opened => {
            let head = head_of(&*opened?.0, 1 << 16)?;
            Ok(leading_text(&head, "format").is_some_and(|format| format == FORMAT))
        }
    }
}

/// The text under `key` in the JSON object that `head` starts. What follows it may be missing.
fn leading_text(head: &[u8], key: &str) -> Option<String> {
    struct Find<'a>(&'a str, &'a mut Option<String>);
    impl<'de> Visitor<'de> for Find<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
            while members.next_key::<String>()?.is_some_and(|key| key != self.0) {
                members.next_value::<IgnoredAny>()?;
            }
            members.next_value().map(|text| *self.1 = text)
        }
    }
    let (text, mut found) = (decode_text(head), None);
    let _rest_is_unread =
        serde_json::Deserializer::from_str(&text).deserialize_map(Find(key, &mut found));
    found
}

/// The folder that `path` means.
pub(super) fn root(path: &Path) -> &Path {
    root_in(&FileSystem::Local, path)
}

pub(super) fn root_in<'p>(files: &FileSystem, path: &'p Path) -> &'p Path {
    let is_folder = || if files.is_local() { path.is_dir() } else { files.is_root(path) };
    if path.ends_with(MANIFEST) && !is_folder() { folder_of(path) } else { path }
}

/// A path that stays good if the working directory changes.
pub(super) fn absolute_in(files: &FileSystem, path: &Path) -> Result<PathBuf> {
    if files.is_local() { absolute(path) } else { Ok(path.to_owned()) }
}

pub(super) fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).while_trying("resolve the path").map_err(|error| error.in_file(path))
}

/// Opens one of a dataset's files for reading.
pub(super) fn open_file(path: &Path, locking: Locking) -> Result<OpenFile> {
    // Opening a pipe would wait for ever.
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(error!(Malformed, "it should be a regular file").in_file(path));
    }
    OpenFile::open(path, Access::Read, locking)
}

/// Opens a small file, with no lock.
pub(super) fn open_to_read(files: &FileSystem, path: &Path) -> Result<(Arc<dyn ReadAt>, Origin)> {
    if let FileSystem::Remote(folder) = files {
        let file = folder.open(path, None)?;
        return Ok((file.clone(), file.origin().clone()));
    }
    let file = Arc::new(open_file(path, Locking::Skip)?);
    Ok((file.clone(), file.origin().clone()))
}

pub(super) fn read_manifest(folder: &Path, limits: &Limits) -> Result<(Manifest, Origin)> {
    read_manifest_in(&FileSystem::Local, folder, limits)
}

pub(super) fn read_manifest_in(
    files: &FileSystem,
    folder: &Path,
    limits: &Limits,
) -> Result<(Manifest, Origin)> {
    let path = folder.join(MANIFEST);
    let (file, origin) = open_to_read(files, &path)?;
    let read = || {
        within!(limits.header_bytes, file.len(), "bytes of manifest")?;
        Manifest::parse(&file.read_vec(0, file.len())?, limits)
    };
    Ok((read().map_err(|error| error.in_file(&*path))?, origin))
}

/// How to lock the columns under `folder`. A shared lock keeps update mode out of a column's file,
/// but where locks are mandatory it would stop the appender too.
pub(super) fn column_locking(folder: &Path, wanted: Locking) -> Locking {
    // Windows does not open folders, and its locks are all mandatory.
    let is_mandatory = || {
        cfg!(windows) || fs::File::open(folder).is_ok_and(|it| Rules::of(&it).has_mandatory_locks)
    };
    if wanted == Locking::Skip || is_mandatory() { Locking::Skip } else { wanted }
}

/// An appender rewrites a column's header and cuts its tail while readers hold their locks. So if a
/// store's file is a column, only committed bytes may be mapped, and none if a tensor has others.
pub(crate) fn limit_to_committed(file: &OpenFile, catalog: &Catalog) {
    let mut stored = (0..catalog.len()).map(|index| catalog.entry(index).stored);
    // A header never counts rows that are not committed.
    let is_plain_npy = catalog.len() == 1 && catalog.entry(0).stored.end == file.len();
    let committed = || {
        let path = file.origin().absolute_path()?.canonicalize().ok()?;
        let name = path.file_name()?.to_str().filter(|name| name.ends_with(".npy"))?;
        let (manifest, _) = read_manifest(path.parent()?, &Limits::default()).ok()?;
        let column = manifest.files.iter().find(|column| column.name == name)?;
        let start = column.header().ok()?.len() as u64;
        Some(start..start + column.data_len())
    };
    if (catalog.format == Format::Headerless || catalog.format == Format::Npy && !is_plain_npy)
        && let Some(committed) = committed()
    {
        let is_safe = stored.all(|it| committed.start <= it.start && it.end <= committed.end);
        file.limit_mappings(if is_safe { committed.end } else { 0 });
    }
}

pub(super) fn has_manifest(folder: &Path) -> bool {
    folder.join(MANIFEST).exists()
}

/// Writes a manifest beside the present one, to be committed in its place.
pub(super) fn draft_manifest(folder: &Path, manifest: &Manifest) -> Result<Replacement> {
    let text = manifest.to_text()?;
    let draft = Replacement::begin(&folder.join(MANIFEST))?;
    draft.file().write_at(0, text.as_bytes()).map_err(|error| draft.blame(error))?;
    Ok(draft)
}

/// Makes `folder` a dataset. Of several processes that try, one succeeds.
pub(super) fn create(folder: &Path, manifest: &Manifest) -> Result<()> {
    let is_vacant = || {
        let mut names = [MANIFEST].into_iter().chain(manifest.files.iter().map(|file| &*file.name));
        let Some(name) = names.find(|name| folder.join(name).symlink_metadata().is_ok()) else {
            return Ok(());
        };
        let error = error!(Io, "cannot create a dataset in a folder that has {}", Quoted(name));
        Err(error.caused_by(io::Error::from(io::ErrorKind::AlreadyExists)).in_file(folder))
    };
    is_vacant()?;
    create_with_ancestors(folder)?;
    draft_manifest(folder, manifest)?.stage()?.commit_if(is_vacant)
}

pub(super) fn already_exists(error: &Error) -> bool {
    error.io_error().is_some_and(|cause| cause.kind() == io::ErrorKind::AlreadyExists)
}

/// Sees that `folder` exists and is durable. The deepest folder that was there already is synced
/// too, since whoever made it may have stopped just short of that.
fn create_with_ancestors(folder: &Path) -> Result<()> {
    let Some(parent) = folder.parent() else { return Ok(()) };
    if !folder.is_dir() {
        create_with_ancestors(parent)?;
        disk::create_folder(folder).or_else(|error| folder.is_dir().then_some(()).ok_or(error))?;
    }
    disk::sync_folder(parent)
}

/// Fails if the dataset in `folder` is no longer the one that has `id`.
pub(super) fn expect_id(folder: &Path, id: u128, limits: &Limits) -> Result<()> {
    expect_id_in(&FileSystem::Local, folder, id, limits)
}

pub(super) fn expect_id_in(
    files: &FileSystem,
    folder: &Path,
    id: u128,
    limits: &Limits,
) -> Result<()> {
    let head = files.is_local().then(|| manifest_head(folder, 128)).flatten();
    if head.and_then(|head| leading_text(&head, "id")) == Some(id_text(id)) {
        return Ok(());
    }
    match read_manifest_in(files, folder, limits) {
        Ok((manifest, _)) if manifest.id == id => Ok(()),
        Err(error) if error.kind() != ErrorKind::FileNotFound => Err(error),
        _ => Err(replaced(folder)),
    }
}

pub(super) fn replaced(path: &Path) -> Error {
    error!(Conflict, "the dataset has been replaced or removed since it was opened").in_file(path)
}

fn manifest_head(folder: &Path, most_bytes: u64) -> Option<Vec<u8>> {
    head_of(&open_file(&folder.join(MANIFEST), Locking::Skip).ok()?, most_bytes).ok()
}

fn head_of(file: &dyn ReadAt, most_bytes: u64) -> Result<Vec<u8>> {
    file.read_vec(0, file.len().min(most_bytes))
}

/// What whoever changes a folder's files must hold.
pub(super) struct AppendLock {
    file: OpenFile,
    /// The present manifest, with a shared lock. The lock's own file can be deleted unnoticed, but
    /// this one cannot. `None` where a lock on it would get in the way of commits.
    manifest: Option<Arc<OpenFile>>,
}

impl AppendLock {
    pub fn take(folder: &Path) -> Result<Self> {
        let taken = open_lock_file(folder).and_then(|file| {
            let manifest = match file.rules().has_mandatory_locks {
                true => None,
                false => claim_manifest(folder)?,
            };
            Ok(Self { file, manifest })
        });
        taken.map_err(|error| match error.kind() {
            ErrorKind::Locked => error!(
                Locked,
                "another appender has it open, here or in another process; it stays locked while \
                 that appender or its forked workers remain, so give each writer a part of its own"
            )
            .in_file(folder),
            _ => error,
        })
    }

    /// Commits `draft` if `check` passes. A draft is locked from the start, so there is no gap.
    pub fn commit(&mut self, draft: Replacement, check: impl FnMut() -> Result<()>) -> Result<()> {
        let next = self.manifest.as_ref().map(|_| draft.file().file().clone());
        draft.stage()?.commit_if(check)?;
        self.manifest = next;
        Ok(())
    }

    /// Fails if another appender could have come in.
    pub fn check(&self) -> Result<()> {
        if self.manifest.is_none() && self.file.origin().is_replaced() {
            let error = error!(Conflict, "the appender's lock was removed; open the appender anew");
            return Err(error.in_file(self.file.path()));
        }
        Ok(())
    }
}

fn claim_manifest(folder: &Path) -> Result<Option<Arc<OpenFile>>> {
    match OpenFile::open(&folder.join(MANIFEST), Access::Update, Locking::Try) {
        Err(error) if error.kind() == ErrorKind::ReadOnly => Ok(None),
        claimed => {
            let manifest = claimed?;
            lock::lock(manifest.handle(), Access::Read, Locking::Try)?;
            Ok(Some(Arc::new(manifest)))
        }
    }
}

fn open_lock_file(folder: &Path) -> Result<OpenFile> {
    let path = folder.join(LOCK);
    if !path.exists() {
        Replacement::target_of(&folder.join(MANIFEST))?;
        DiskFile::create(&path).map(drop).or_else(|e| already_exists(&e).then_some(()).ok_or(e))?;
    }
    OpenFile::open(&path, Access::Update, Locking::Try)
}

/// Keeps appenders out while the result lives, and writes nothing.
pub(super) fn lock_for_inspection(folder: &Path) -> Result<Option<OpenFile>> {
    let path = folder.join(LOCK);
    path.exists().then(|| open_file(&path, Locking::Try)).transpose()
}

/// The manifests that killed writers never committed.
pub(super) fn abandoned_drafts(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = list(folder)?.into_iter().filter(|name| Replacement::is_temporary(name));
    let is_abandoned = |path: &PathBuf| path.is_file() && lock::claim(path).is_some();
    Ok(names.map(|name| folder.join(name)).filter(is_abandoned).collect())
}

pub(super) fn part_folder(root: &Path, part: &str) -> Result<PathBuf> {
    if !is_plain(part) {
        bail!(
            InvalidInput,
            "a part cannot be called {}; use 1 to 100 ASCII letters, digits, `-` and `_`",
            Quoted(part)
        );
    }
    Ok(root.join(format!("{PART_PREFIX}{part}")))
}

/// The names of the parts, in the order in which they are joined.
pub(super) fn part_names(files: &FileSystem, root: &Path) -> Result<Vec<String>> {
    let Some(listed) = list_in(files, root)? else {
        let error = error!(
            Unsupported,
            "the dataset is in parts, and the server cannot list them; open each part's folder, \
             such as {:?}, and join them, or serve it from a bucket",
            part_folder(root, "0")?
        );
        return Err(error.in_file(root));
    };
    let part = |name: OsString| Some(name.to_str()?.strip_prefix(PART_PREFIX)?.to_owned());
    let mut names: Vec<String> = listed.into_iter().filter_map(part).collect();
    // The listing answers this, with no request.
    let is_file = |folder: &Path| files.is_file(folder).is_ok_and(|is_file| is_file);
    names.retain(|name| part_folder(root, name).is_ok_and(|folder| !is_file(&folder)));
    names.sort_by_cached_key(|name| (natural_order(name), name.clone()));
    Ok(names)
}

/// A part's manifest, or `None` if the part is still being created.
pub(super) fn read_part(
    files: &FileSystem,
    folder: &Path,
    limits: &Limits,
) -> Result<Option<(Manifest, Origin)>> {
    // The manifest is the first file to be made, so any other says that it should be there.
    if !files.exists(&folder.join(MANIFEST))?
        && list_in(files, folder)?.is_some_and(|names| !names.iter().any(is_column_file))
    {
        return Ok(None);
    }
    let (manifest, origin) = read_manifest_in(files, folder, limits)?;
    if manifest.has_parts {
        return Err(error!(Malformed, "a part cannot have parts of its own").in_file(folder));
    }
    Ok(Some((manifest, origin)))
}

fn is_column_file(name: &OsString) -> bool {
    name.as_encoded_bytes().ends_with(b".npy")
}

pub(super) fn list(folder: &Path) -> Result<Vec<OsString>> {
    let names = fs::read_dir(folder).and_then(|list| list.map(|e| Ok(e?.file_name())).collect());
    names.while_trying("list the folder").map_err(|error| error.in_file(folder))
}

/// `None` if the folder is remote, and cannot be listed.
pub(super) fn list_in(files: &FileSystem, folder: &Path) -> Result<Option<Vec<OsString>>> {
    if files.is_local() {
        return list(folder).map(Some);
    }
    let name = |path: PathBuf| Some(path.file_name()?.to_owned());
    Ok(files.list(folder)?.map(|paths| paths.into_iter().filter_map(name).collect()))
}

/// Sorts runs of digits by their value, so that `2` comes before `10`.
fn natural_order(name: &str) -> Vec<u8> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let keys = runs.map(|run| match run[0].is_ascii_digit() {
        true => {
            let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            [&[b'0', digits.len() as u8], digits].concat()
        }
        false => run.to_vec(),
    });
    keys.flatten().collect()
}
