//! Models in shards, where renaming the index is the one step that changes which version is there.
//!
//! New shards take names that nothing uses. Those names, and the ones that they will supersede,
//! are first listed durably in a hidden file, so that whichever side loses can be found after a
//! crash and removed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::{Error, IoContext, Result, bail, error};
use crate::format::json::expect_room_to_parse;
use crate::format::shard_index::stays_inside;
use crate::format::{INDEX_SUFFIX, Input, ShardIndex, strip_suffix};
use crate::limits::Limits;
use crate::storage::{
    DiskFile, FolderLock, OpenFile, Replacement, Staged, disk, exclude_updaters, folder_of, lock,
};

const SHARD_SUFFIX: &str = ".safetensors";
const LIST_PREFIX: &str = ".tensorfile-";
const LIST_SUFFIX: &str = ".shards";
const LIST_VERSION: u64 = 1;

/// The file that an index stands for. Whoever looks for the model finds that first, if it exists.
pub(crate) fn plain_file_of(index_path: &Path) -> PathBuf {
    let name = index_path.file_name().and_then(|name| strip_suffix(name, INDEX_SUFFIX));
    index_path.with_file_name(name.unwrap_or_default())
}

/// A change of shards that is under way. Dropping it removes whichever shards lost.
pub(crate) struct ShardCommit {
    index_path: PathBuf,
    /// The new shards' numbers and names, and whether each is in place.
    new: Vec<(usize, String, bool)>,
    old: Vec<String>,
    /// Locked while we live, which keeps `repair` away from the shards that it names.
    list: DiskFile,
    list_path: PathBuf,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// The old shards are not ours to remove: another writer may be using their names.
    NotCommitted,
    /// It is unknown whether the new index would survive a crash.
    Undecided,
    Committed,
}

impl ShardCommit {
    /// Names the shards of these `numbers`, which are in order, out of `count`.
    pub fn begin(index_path: &Path, numbers: Vec<usize>, count: usize) -> Result<Self> {
        // A sweep would not find it, and so would take its shards for losers.
        let Some(stem) = index_path.file_name().and_then(index_stem) else {
            bail!(Unsupported, "the name of an index that we write must end in {INDEX_SUFFIX:?}");
        };
        let real_folder = |path: &Path| fs::canonicalize(folder_of(path)).ok();
        if real_folder(&Replacement::target_of(index_path)?) != real_folder(index_path) {
            bail!(
                Unsupported,
                "the index links to another folder, which would lack the new shards; use that \
                 folder, or another path"
            );
        }
        let stem = strip_suffix(stem, SHARD_SUFFIX).unwrap_or(stem);
        let stem = stem.to_str().filter(|stem| stays_inside(stem)).unwrap_or("model");
        let name = |number: usize, tag: &str| {
            format!("{stem}-{:05}-of-{count:05}{tag}{SHARD_SUFFIX}", number + 1)
        };
        let unique = format!("{:012x}", RandomState::new().hash_one(disk::process_id()) >> 16);
        let is_taken = |&number: &usize| {
            index_path.with_file_name(name(number, "")).symlink_metadata().is_ok()
        };
        let tag = if index_path.exists() || numbers.iter().any(is_taken) {
            format!(".{unique}")
        } else {
            String::new()
        };

        let new: Vec<_> =
            numbers.into_iter().map(|number| (number, name(number, &tag), false)).collect();
        let old = shards_of(index_path).unwrap_or_default();
        let files: Vec<&String> = new.iter().map(|(_, name, _)| name).chain(&old).collect();
        let json = serde_json::json!({ "version": LIST_VERSION, "files": files }).to_string();

        let list_path = index_path.with_file_name(format!("{LIST_PREFIX}{unique}{LIST_SUFFIX}"));
        let list = DiskFile::create(&list_path)
            .map_err(|error| error.instead_of(&list_path, index_path))?;
        let outcome = Outcome::NotCommitted;
        let commit = Self { index_path: index_path.to_owned(), new, old, list, list_path, outcome };
        lock::mark_in_use(commit.list.file().handle())?;
        commit.list.write_at(0, json.as_bytes())?;
        commit.list.sync()?;
        disk::sync_folder(commit.folder())?;
        Ok(commit)
    }

    pub fn name(&self, number: usize) -> &str {
        &self.new[self.position(number)].1
    }

    /// Puts a new shard under its name, where nothing refers to it yet.
    pub fn add(&mut self, number: usize, shard: Staged) -> Result<()> {
        let path = self.index_path.with_file_name(self.name(number));
        let lock = FolderLock::take(self.folder())?;
        if path.symlink_metadata().is_ok() {
            return Err(error!(Conflict, "another writer is saving the same model").in_file(&*path));
        }
        let forerunner =
            self.old.get(number).or(self.old.first()).map(|name| self.folder().join(name));
        shard.inherit_access(&forerunner.unwrap_or_else(|| plain_file_of(&self.index_path)));
        shard.install_as(&path, &lock)?;
        let position = self.position(number);
        self.new[position].2 = true;
        Ok(())
    }

    /// Replaces the index, and removes `superseded`, if `check` passes under the folder's lock.
    pub fn finish(
        mut self,
        index: &[u8],
        superseded: Option<&Path>,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let new_index = Replacement::begin(&self.index_path)?;
        new_index.file().write_at(0, index).map_err(|error| new_index.blame(error))?;
        let new_index = new_index.stage()?;
        disk::sync_folder(self.folder())?;

        let lock = FolderLock::take(self.folder())?;
        check()?;
        // Another save may have come and gone since we began.
        let current = shards_of(&self.index_path).unwrap_or_default();
        let superseded = superseded.filter(|path| path.is_file());
        let exclude = |path: &Path| exclude_updaters(path).map_err(|error| error.in_file(path));
        current.iter().try_for_each(|name| exclude(&self.folder().join(name)).map(drop))?;
        // Unlike shards, a plain file is opened without the folder's lock.
        let _held_until_removed = superseded.map(exclude).transpose()?;
        self.old.extend(current);
        new_index.install(&lock)?;
        self.outcome = Outcome::Undecided;
        // Readers prefer a plain file, so if there is one, its removal is the commit.
        let mark = |error: Error| if superseded.is_none() { error.after_commit() } else { error };
        disk::sync_folder(self.folder()).map_err(mark)?;
        self.outcome = Outcome::Committed;
        if let Some(path) = superseded {
            disk::remove(path)?;
            disk::sync_folder(self.folder()).map_err(Error::after_commit)?;
        }
        Ok(())
    }

    fn position(&self, number: usize) -> usize {
        self.new
            .binary_search_by_key(&number, |&(number, ..)| number)
            .expect("the shard was announced")
    }

    fn folder(&self) -> &Path {
        folder_of(&self.index_path)
    }
}

impl Drop for ShardCommit {
    fn drop(&mut self) {
        if self.outcome != Outcome::Undecided && !self.list.is_inherited() {
            let added = self.new.iter().filter(|(.., added)| *added).map(|(_, name, _)| name);
            let losers = if self.outcome == Outcome::Committed { &self.old[..] } else { &[] };
            let names: Vec<String> = added.chain(losers).cloned().collect();
            let lock = FolderLock::take(self.folder());
            let _left_for_repair = lock.and_then(|lock| sweep(&self.list_path, &names, &lock));
        }
    }
}

/// An index's name without its ending. The `._name` that macOS leaves beside a file is no index.
fn index_stem(name: &OsStr) -> Option<&OsStr> {
    strip_suffix(name, INDEX_SUFFIX).filter(|_| !name.as_encoded_bytes().starts_with(b"._"))
}

/// Whether a file has a name that only our lists of shards have.
pub(crate) fn is_list(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with(LIST_PREFIX) && name.ends_with(LIST_SUFFIX))
}

/// The shards that a list names. One that was torn by a crash was never acted on, and names none.
pub(crate) fn read_list(path: &Path) -> Result<Vec<String>> {
    let bytes =
        fs::read(path).while_trying("read the list of shards").map_err(|e| e.in_file(path))?;
    expect_room_to_parse(&bytes)?;
    let list: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
    if let Some(version) = list["version"].as_u64().filter(|&version| version > LIST_VERSION) {
        let error = error!(
            Unsupported,
            "this list of shards has version {version}, but this release reads only up to version \
             {LIST_VERSION}; upgrade tensorfile"
        );
        return Err(error.in_file(path));
    }
    let names = list["files"].as_array().into_iter().flatten().filter_map(|name| name.as_str());
    Ok(names.map(str::to_owned).collect())
}

/// Removes those of `names` that no index beside the list refers to, and then the list.
pub(crate) fn sweep(list_path: &Path, names: &[String], _: &FolderLock) -> Result<Vec<PathBuf>> {
    let folder = folder_of(list_path);
    let mut in_use = HashSet::new();
    for entry in fs::read_dir(folder).while_trying("list the folder")? {
        let path = entry.while_trying("list the folder")?.path();
        if path.file_name().and_then(index_stem).is_some() {
            in_use.extend(shards_of(&path)?.iter().map(|name| folder.join(name)));
        }
    }
    // Indexes and lists come from anywhere, so they get nothing removed that is not a shard.
    let is_shard = |name: &&String| {
        stays_inside(name)
            && !name.contains('/')
            && strip_suffix(name.as_ref(), SHARD_SUFFIX).is_some()
    };
    let unused = names.iter().filter(is_shard).map(|name| folder.join(name));
    let mut removed: Vec<_> =
        unused.filter(|path| !in_use.contains(path) && path.exists()).collect();
    removed.sort();
    removed.dedup();
    removed.iter().try_for_each(|path| disk::remove(path))?;
    if !removed.is_empty() {
        disk::sync_folder(folder)?;
    }
    disk::remove(list_path)?;
    removed.push(list_path.to_owned());
    Ok(removed)
}

/// The shards that an index names. Other JSON names none.
pub(crate) fn shards_of(index_path: &Path) -> Result<Vec<String>> {
    let file = match fs::File::open(index_path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => OpenFile::new(file.while_trying("open the index")?, Some(index_path))?,
    };
    match ShardIndex::parse(&Input { source: &file, file_name: None, limits: &Limits::default() }) {
        Ok(index) => Ok(index.shards().into_iter().map(str::to_owned).collect()),
        Err(error) if error.kind() == crate::ErrorKind::UnknownFormat => Ok(Vec::new()),
        Err(error) => Err(error.in_file(index_path)),
    }
}
