//! Committing a checkpoint, and clearing up after saves that were killed.
//!
//! Locks only keep a live save from being cancelled. That no checkpoint is damaged rests on two rules:
//!
//! - A save commits by renaming its manifest out of its staging folder. Whoever would remove that
//!   folder first deletes the manifest in it, and then reads the one at the top. So either the save
//!   can no longer commit, or it is seen to have done so.
//! - A commit changes the top folder only by renames into and out of its staging folder. A later
//!   commit removes that folder first, which stops the earlier one however slow it is.

use std::fs;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::manifest::{Listing, NATIVE_METADATA, read_manifest};
use super::state::{PLANNER_DATA, VALUES};
use super::write::{PART, STAGING, new_id};
use crate::error::{Error, ErrorKind, IoContext, Quoted, Result, bail, error};
use crate::format::distributed::manifest::{
    MANIFEST, Manifest, is_id, is_shard_name, matches_pattern, shard_name,
};
use crate::storage::FileSystem::Local;
use crate::storage::{DiskFile, LockWait, Temporary, disk, lock};
use crate::store::Store;
use crate::store::repair::{Repair, clear_leftovers};
use crate::store::save::folder::FolderUpdate;
use crate::store::save::warn::{Warn, few};
use crate::tree::{Map, Tree, saved};

/// A file in the staging folder that is locked while its save lives.
const LOCK: &str = "lock";

/// An empty file that lies among the shards while they are exchanged. Torch reads every safetensors
/// file in a folder, so it fails on this one where it would have loaded a part or a mix.
const MARKER: &str = "checkpoint-is-being-replaced.safetensors";

/// The files of torch's native layout, with `#` for a number.
const NATIVE_FILES: &[&str] = &["__#_#.distcp", "__#.metadata", ".metadata.tmp"];

/// A save in progress, held by the one process that will commit it. Dropping it cancels the save.
#[derive(Debug)]
pub struct Commit {
    folder: PathBuf,
    id: String,
    /// The names that the folder had at the start.
    earlier: Vec<String>,
    /// The empty manifest in the staging folder.
    manifest: Option<DiskFile>,
    lock: Option<DiskFile>,
}

impl Commit {
    /// Creates `folder` if need be, and clears up after saves that were killed in it. Call it before
    /// any rank begins a [shard](super::shard_writer).
    pub fn begin(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        Self::begin_in(folder).map_err(|error| error.in_file(folder))
    }

    fn begin_in(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder).while_trying("resolve the path")?;
        if folder.is_file() {
            bail!(InvalidInput, "a checkpoint is a folder, but this is a file");
        }
        let mut update = FolderUpdate::new(&folder);
        let created = update.create_folder(&folder);
        update.finish(created)?;
        clear_leftovers(&folder, &LockWait::default())?;
        repair(&folder)?;
        let (id, earlier) = (new_id(), names_in(&folder)?);
        warn_of_other_models(&earlier);

        let staging = STAGING.path(&folder, &id);
        disk::create_folder(&staging)?;
        let mut commit = Self { folder, id, earlier, manifest: None, lock: None };
        let in_use = commit.lock.insert(DiskFile::create(&staging.join(LOCK))?);
        lock::mark_in_use(in_use.file().handle())?;
        commit.manifest = Some(DiskFile::create(&staging.join(MANIFEST))?);
        Ok(commit)
    }

    /// Makes the finished shards the folder's checkpoint, and removes the older one, be it ours or
    /// torch's. It blocks until that is durable. After a crash or an error the folder has one or the
    /// other; [`Error::is_committed`] says which.
    ///
    /// `ranks` has the ids of each rank's shards, and `shapes` the whole shape of each tensor.
    /// `values` are the plain values by name, and `planner_data` is whatever else loading needs.
    /// Neither may hold a tensor.
    pub fn finish(
        mut self,
        ranks: &[Vec<String>],
        shapes: impl IntoIterator<Item = (impl Into<String>, impl Into<Vec<usize>>)>,
        values: Map<'_>,
        planner_data: Tree<'_>,
    ) -> Result<()> {
        let state = Tree::from([(VALUES, values.into()), (PLANNER_DATA, planner_data)]);
        if let Some((name, _)) = state.named_tensors()?.first() {
            bail!(InvalidInput, "{} is a tensor, and not a plain value", Quoted(name));
        }
        let manifest = Manifest {
            id: self.id.clone(),
            files: name_files(ranks)?,
            shapes: shapes.into_iter().map(|(name, shape)| (name.into(), shape.into())).collect(),
            beside_model: Listing::of(&Local, &self.folder)?.has_torchs_model(),
            state: RawValue::from_string(saved::describe(&state)?).expect("a saved tree is JSON"),
        };
        let committed = self.stage(&manifest).map_err(|error| self.or_cancelled(error));
        committed.and_then(|()| self.commit(&manifest)).map_err(|e| e.in_file(&*self.folder))
    }

    /// Gathers the shards and the manifest in the staging folder, durably.
    fn stage(&mut self, manifest: &Manifest) -> Result<()> {
        let (folder, staging) = (&self.folder, self.staging());
        for (name, id) in &manifest.files {
            disk::rename(&PART.path(folder, id), &staging.join(name)).map_err(
                |error| match error.kind() {
                    ErrorKind::FileNotFound => error.noting("do all ranks share the folder?"),
                    _ => error,
                },
            )?;
        }
        let file = self.manifest.take().expect("a commit is finished once");
        file.write_at(0, &manifest.to_json())?;
        file.sync()?;
        drop(file);
        // The older checkpoint must not give way to one with a hole, or one that is past the limits.
        Store::open_unmapped(staging.join(MANIFEST))?;
        sync_renames(folder, &staging)
    }

    fn commit(&mut self, manifest: &Manifest) -> Result<()> {
        let (folder, staging) = (self.folder.clone(), self.staging());
        disk::rename(&staging.join(MANIFEST), &folder.join(MANIFEST))
            .map_err(|error| self.or_cancelled(error))?;
        // Torch's metadata wins over a manifest, so where there is one, its removal is the commit.
        for name in NATIVE_METADATA.into_iter().filter(|name| folder.join(name).exists()) {
            disk::sync_folder(&folder)?;
            retire(&folder, &staging, name)?;
        }
        // A save that failed on another rank may still hold its lock.
        let finished = sync_renames(&folder, &staging)
            .and_then(|()| remove_saves(&folder, &self.earlier))
            .and_then(|_| move_up(&folder, manifest));
        self.unlock();
        match finished {
            // A later commit has stopped this one.
            Err(_) if is_committed(&folder, &self.id).is_ok_and(|is| !is) => Ok(()),
            Err(error) => Err(error.after_commit()),
            Ok(()) => {
                remove_staging(&staging);
                Ok(())
            }
        }
    }

    fn staging(&self) -> PathBuf {
        STAGING.path(&self.folder, &self.id)
    }

    fn or_cancelled(&self, error: Error) -> Error {
        match error.kind() == ErrorKind::FileNotFound && !self.staging().join(MANIFEST).exists() {
            true => error!(Conflict, "a later save or a repair cancelled this save"),
            false => error,
        }
    }

    /// Says whether it had the lock. Closing would not do: a forked child would keep it.
    fn unlock(&mut self) -> bool {
        let file = self.lock.take().filter(|file| !file.is_inherited());
        file.map(|file| lock::unlock(file.file().handle())).is_some()
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        self.manifest = None;
        if self.unlock() {
            let _left_for_repair = remove_abandoned(&self.folder);
        }
    }
}

/// Finishes a commit that was interrupted in `folder`, and removes what other dead saves left.
pub(crate) fn repair(folder: &Path) -> Result<Vec<Repair>> {
    let mut done =
        Vec::from_iter(remove_abandoned(folder)?.into_iter().map(Repair::RemovedLeftover));
    let listing = Listing::of(&Local, folder)?;
    if listing.names.iter().any(|name| STAGING.id_in(name).is_some())
        && !listing.is_native()?
        && let Some(manifest) = read_manifest(&Local, folder)?
        && let staging = STAGING.path(folder, &manifest.id)
        && (staging.is_dir() && !staging.is_symlink() && !is_live(&staging))
    {
        // The commit itself may not be durable yet.
        sync_renames(folder, &staging)?;
        move_up(folder, &manifest)?;
        remove_staging(&staging);
        done.push(Repair::FinishedCommit(folder.to_owned()));
    }
    Ok(done)
}

/// Replaces the older checkpoint's files with those in the staging folder. It can be repeated.
fn move_up(folder: &Path, manifest: &Manifest) -> Result<()> {
    let staging = STAGING.path(folder, &manifest.id);
    // Earlier commits may still be moving their own files.
    let mut stopped = names_in(folder)?;
    stopped.retain(|name| {
        let is_other = STAGING.id_in(name).is_some_and(|id| id != manifest.id);
        is_other && !folder.join(name).join(MANIFEST).exists()
    });
    remove_saves(folder, &stopped)?;

    let is_old = |name: &String| {
        let is_native = NATIVE_FILES.iter().any(|pattern| matches_pattern(name, pattern));
        (is_native || is_shard_name(name)) && !manifest.files.contains_key(name)
    };
    let old = Vec::from_iter(names_in(folder)?.into_iter().filter(is_old));
    let new = Vec::from_iter(manifest.files.keys().filter(|name| staging.join(name).exists()));
    // One rename needs no marker.
    if old.len() + new.len() > 1 {
        disk::remove(&staging.join(MARKER))?;
        DiskFile::create(&staging.join(MARKER))?;
        disk::rename(&staging.join(MARKER), &folder.join(MARKER))?;
        disk::sync_folder(folder)?;
    }
    old.iter().try_for_each(|name| retire(folder, &staging, name))?;
    new.iter().try_for_each(|name| disk::rename(&staging.join(name), &folder.join(name)))?;
    sync_renames(folder, &staging)?;
    if folder.join(MARKER).exists() {
        retire(folder, &staging, MARKER)?;
        sync_renames(folder, &staging)?;
    }
    Ok(())
}

/// Makes the renames between the two folders durable.
fn sync_renames(folder: &Path, staging: &Path) -> Result<()> {
    disk::sync_folder(staging).and_then(|()| disk::sync_folder(folder))
}

/// Moves a file of the top folder into the staging folder, to be removed with it.
fn retire(folder: &Path, staging: &Path, name: &str) -> Result<()> {
    disk::rename(&folder.join(name), &staging.join(format!("{name}.old")))
}

/// Removes the files of saves that have no living owner and did not commit.
fn remove_abandoned(folder: &Path) -> Result<Vec<PathBuf>> {
    let (live, mut names): (Vec<_>, Vec<_>) = (names_in(folder)?.into_iter())
        .partition(|name| STAGING.id_in(name).is_some() && is_live(&folder.join(name)));
    // A part does not say which save it is for.
    names.retain(|name| live.is_empty() || PART.id_in(name).is_none());
    remove_saves(folder, &names)
}

/// Removes the parts and the staging folders among `names`, but for that of the current checkpoint.
/// A save that loses one fails before it commits.
fn remove_saves(folder: &Path, names: &[String]) -> Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    for name in names {
        let path = folder.join(name);
        let Ok(found) = fs::symlink_metadata(&path) else { continue };
        if PART.id_in(name).is_some() && found.is_file() {
            disk::remove(&path)?;
            removed.push(path);
        } else if let Some(id) = STAGING.id_in(name).filter(|_| found.is_dir()) {
            disk::remove(&path.join(MANIFEST))?;
            if !is_committed(folder, id)? {
                // Or a crash could bring back a manifest that needs these files.
                disk::sync_folder(folder)?;
                removed.extend(remove_staging(&path).then_some(path));
            }
        }
    }
    Ok(removed)
}

/// Says whether it could. NFS and Windows keep files that are open, which a later save then removes.
fn remove_staging(staging: &Path) -> bool {
    let remove = || {
        names_in(staging)?.iter().try_for_each(|name| disk::remove(&staging.join(name)))?;
        disk::remove_folder(staging)
    };
    // A commit that is being stopped may have moved another file in.
    let removed = remove().or_else(|_| remove());
    removed.inspect_err(|error| log::info!(target: "tensorfile", "left behind: {error}")).is_ok()
}

fn is_live(staging: &Path) -> bool {
    let lock = staging.join(LOCK);
    lock.exists() && Temporary::claim_abandoned(&lock).is_none()
}

fn is_committed(folder: &Path, id: &str) -> Result<bool> {
    Ok(read_manifest(&Local, folder)?.is_some_and(|manifest| manifest.id == id))
}

/// Ranks that have no files get no number, since a gap in the numbers means a lost file.
fn name_files(ranks: &[Vec<String>]) -> Result<IndexMap<String, String>> {
    let mut files = IndexMap::new();
    for (rank, ids) in ranks.iter().filter(|ids| !ids.is_empty()).enumerate() {
        for (file, id) in ids.iter().enumerate() {
            if !is_id(id) {
                bail!(InvalidInput, "{} is not the id of a shard", Quoted(id));
            }
            files.insert(shard_name(rank, file, ids.len()), id.clone());
        }
    }
    Ok(files)
}

fn warn_of_other_models(names: &[String]) {
    let is_other =
        |name: &&String| name.ends_with(".safetensors") && !is_shard_name(name) && *name != MARKER;
    if let Some(others) = few(names.iter().filter(is_other).map(String::as_str)) {
        Warn::Log.replace(format!(
            "the checkpoint will shadow {others} in its folder; torch's HuggingFaceStorageReader \
             would mix the two"
        ));
    }
}

pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    Ok(Listing::of(&Local, folder)?.names)
}
