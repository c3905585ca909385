//! Committing a model in shards, where renaming the index is the one step that changes its version.
//!
//! New shards take names that nothing uses, and are [listed](list) first with the ones that they
//! replace. If those are tagged names, a second commit moves the shards to their usual ones.

pub(crate) mod list;
pub(crate) mod names;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) use self::list::shards_of;
use self::names::Numbered;
pub(crate) use self::names::plain_file_of;
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::format::INDEX_SUFFIX;
use crate::storage::{
    Access, FolderLock, Identity, LockWait, Locking, OpenFile, ReadAt, Replacement, Staged,
    Temporary, disk, exclude_updaters, folder_of,
};
use crate::store::repair::clear_leftovers;

/// A change of shards that is under way. Dropping it before the commit removes the new shards.
pub(crate) struct ShardCommit {
    index_path: PathBuf,
    /// The new shards' names, by number.
    names: BTreeMap<usize, String>,
    /// The files that we have made, until the commit.
    added: Vec<String>,
    old: Vec<String>,
    list: Temporary,
    wait: LockWait,
}

impl ShardCommit {
    /// Names the shards of these `numbers`, out of `count`.
    pub fn begin(
        index_path: &Path,
        numbers: Vec<usize>,
        count: usize,
        wait: LockWait,
    ) -> Result<Self> {
        let old = shards_of(index_path).unwrap_or_default();
        // Beside shards that stay, a new one follows their scheme of names, whoever chose that.
        let is_partial = numbers.len() < count && old.len() == count;
        let name = |number: usize| {
            let own = old.get(number).filter(|_| is_partial).and_then(|old| Numbered::parse(old));
            own.map_or_else(|| names::usual(index_path, number, count), |own| own.untagged)
        };
        let mut new: BTreeMap<_, _> = numbers.into_iter().map(|n| (n, name(n))).collect();
        if index_path.exists() || new.values().any(|name| exists(index_path, name)) {
            let tag = names::new_tag();
            new.values_mut().for_each(|name| *name = names::tagged(name, &tag));
        }
        let mut commit = Self::listing(index_path, new.values(), old, wait)?;
        commit.names = new;
        Ok(commit)
    }

    /// Names shard `number`, to follow those that the caller has open for update.
    pub fn begin_one_more(index_path: &Path, number: usize) -> Result<Self> {
        let mut usual = (number..).map(|last| names::usual(index_path, last, last + 1));
        let name = usual.find(|name| !exists(index_path, name)).expect("files are finite");
        let mut commit =
            Self::listing(index_path, [&name].into_iter(), Vec::new(), LockWait::default())?;
        commit.names.insert(number, name);
        Ok(commit)
    }

    /// Like [`add`](Self::add), for a caller that will go on to update the shard.
    pub fn add_for_update(
        &mut self,
        number: usize,
        shard: Staged,
        locking: Locking,
        lock: &FolderLock,
    ) -> Result<OpenFile> {
        shard.inherit_access(&self.index_path);
        let file = shard.install_for_update(locking, lock)?;
        self.added.push(self.name(number).to_owned());
        Ok(file)
    }

    /// Ends a commit that only adds a shard.
    pub fn finish_one_more(mut self, mut index: Staged, lock: &FolderLock) -> Result<()> {
        disk::sync_folder(self.folder())?;
        index.install(lock)?;
        self.added.clear();
        // Until the folder is synced, a crash could bring back the index that lacks the shard.
        disk::sync_folder(self.folder())
            .inspect_err(|_| self.list.release())
            .map_err(Error::after_commit)
    }

    fn listing<'n>(
        index_path: &Path,
        new: impl Iterator<Item = &'n String>,
        old: Vec<String>,
        wait: LockWait,
    ) -> Result<Self> {
        // A clean-up would not find such an index, and so would remove its shards.
        if !names::is_index(index_path) {
            bail!(Unsupported, "the name of an index that we write must end in {INDEX_SUFFIX:?}");
        }
        let real_folder = |path: &Path| fs::canonicalize(folder_of(path)).ok();
        if real_folder(&Replacement::target_of(index_path)?) != real_folder(index_path) {
            bail!(
                Unsupported,
                "the index links to another folder, which would lack the new shards; use that \
                 folder, or another path"
            );
        }
        let mut shards: Vec<&String> = new.collect();
        shards.extend(&old);
        let (list, index_path) = (list::create(index_path, &shards)?, index_path.to_owned());
        Ok(Self { index_path, names: BTreeMap::new(), added: Vec::new(), old, list, wait })
    }

    pub fn name(&self, number: usize) -> &str {
        &self.names[&number]
    }

    /// Puts a new shard under its name, where nothing refers to it yet.
    pub fn add(&mut self, number: usize, shard: Staged) -> Result<()> {
        let old = self.old.get(number).or(self.old.first()).map(|name| self.folder().join(name));
        shard.inherit_access(&old.unwrap_or_else(|| plain_file_of(&self.index_path)));
        self.add_as(self.name(number).to_owned(), shard)
    }

    fn add_as(&mut self, name: String, mut shard: Staged) -> Result<()> {
        let (path, lock) = (self.folder().join(&name), self.wait.lock_folder(self.folder())?);
        if exists(&self.index_path, &name) {
            return Err(error!(Conflict, "another writer is saving the same model").in_file(&*path));
        }
        shard.install(&lock)?;
        self.added.push(name);
        Ok(())
    }

    /// Replaces the index, and removes `superseded`, if `check` passes under the folder's lock.
    /// Then gives the shards their usual names.
    pub fn finish(
        mut self,
        index: &[u8],
        superseded: Option<&Path>,
        check: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        self.try_finish(index, superseded, check)
    }

    /// Like [`finish`](Self::finish), but can be called again after a lock or a cancelled wait.
    pub fn try_finish(
        &mut self,
        index: &[u8],
        superseded: Option<&Path>,
        mut check: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let index = self.stage_index(index)?;
        disk::sync_folder(self.folder())?;
        self.commit(index, superseded, |_| check())?;
        // The list is still there, which keeps `repair` from renaming them too.
        rename_shards(&self.index_path, &self.wait);
        Ok(())
    }

    fn stage_index(&self, json: &[u8]) -> Result<Staged> {
        let index = Replacement::begin_waiting(&self.index_path, self.wait.clone())?;
        index.fill(|file| file.write_at(0, json))
    }

    /// Replaces the index and removes the old shards. First, under the same lock, `prepare` checks
    /// that it may, and adds to the names that it is given those of any files that it makes.
    fn commit(
        &mut self,
        mut index: Staged,
        superseded: Option<&Path>,
        mut prepare: impl FnMut(&mut Vec<String>) -> Result<()>,
    ) -> Result<()> {
        let (folder, wait) = (&self.folder().to_owned(), self.wait.clone());
        let exclude = |path: &Path| exclude_updaters(path).map_err(|error| error.in_file(path));
        wait.under_folder_lock(folder, |lock| {
            // Another save may have come and gone since we began.
            let current = shards_of(&self.index_path).unwrap_or_default();
            current.iter().try_for_each(|name| exclude(&folder.join(name)).map(drop))?;
            // Unlike shards, a plain file is opened for update without the folder's lock.
            let superseded = superseded.filter(|path| path.is_file());
            let _held_until_removed = superseded.map(exclude).transpose()?;
            prepare(&mut self.added)?;
            index.install(lock)?;

            self.old.extend(current);
            self.old.append(&mut self.added);
            // Readers prefer a plain file, so if there is one, its removal is the commit.
            let remove = |path| disk::sync_folder(folder).and_then(|()| disk::remove(path));
            let removed = superseded.map_or(Ok(()), remove);
            let durable =
                removed.and_then(|()| disk::sync_folder(folder).map_err(Error::after_commit));
            // Until the folder is synced, a crash could bring back the index that names the old shards.
            if durable.is_err() || list::remove_unused(folder, &self.old).is_err() {
                self.list.release();
            }
            durable
        })
    }

    /// Gives the shard `old` the further name `new`, or copies it where there are no hard links.
    fn add_link(&mut self, old: &str, new: &str) -> Result<()> {
        const STEP: u64 = 32 << 20;
        let [from, to] = [old, new].map(|name| self.folder().join(name));
        if disk::link(&from, &to)? {
            self.added.push(new.to_owned());
            return Ok(());
        }
        let source = OpenFile::open(&from, Access::Read, Locking::Try)?;
        let copy = Replacement::begin(&to)?.fill(|copy| {
            (0..source.len()).step_by(STEP as usize).try_for_each(|start| {
                self.wait.check_cancelled()?;
                copy.copy_from(&source, start..source.len().min(start + STEP), start)
            })
        })?;
        copy.inherit_access(&from);
        self.add_as(new.to_owned(), copy)
    }

    fn folder(&self) -> &Path {
        folder_of(&self.index_path)
    }
}

impl Drop for ShardCommit {
    // No other writer refers to the shards that we added, so this need not wait for the folder.
    fn drop(&mut self) {
        let has_shards = !self.added.is_empty() && !self.list.file().is_inherited();
        if has_shards && list::remove_unused(self.folder(), &self.added).is_err() {
            self.list.release();
        }
    }
}

/// Moves an index's shards to their usual names, and returns each one's old and new path.
///
/// The model is whole under either set of names, so a failure is only a warning.
pub(crate) fn rename_shards(index_path: &Path, wait: &LockWait) -> Vec<(PathBuf, PathBuf)> {
    const ATTEMPTS: usize = 3;
    // An updater may have come since the commit, and may stay for hours.
    let wait = LockWait { locking: Locking::Try, ..wait.clone() };
    for attempt in 1..=ATTEMPTS {
        match try_rename_shards(index_path, &wait) {
            Ok(renamed) => return renamed,
            Err(error) if error.kind() == ErrorKind::Conflict && attempt < ATTEMPTS => {}
            Err(error) => {
                log::warn!(
                    target: "tensorfile",
                    "the shards of {index_path:?} lack their usual names until `repair` can \
                     rename them: {error}"
                );
                break;
            }
        }
    }
    Vec::new()
}

fn try_rename_shards(index_path: &Path, wait: &LockWait) -> Result<Vec<(PathBuf, PathBuf)>> {
    let Some((file, mut index)) = list::read_index(index_path)? else { return Ok(Vec::new()) };
    let (folder, renames) = (folder_of(index_path), names::renames(index_path, &index.shards()));
    if renames.is_empty() {
        return Ok(Vec::new());
    }
    let origin = file.origin().clone();
    // While it is open no later index can pass for it, but Windows might refuse to replace it.
    let _held = (!cfg!(windows)).then_some(file);
    let (old, usual): (Vec<_>, Vec<_>) = renames.iter().cloned().unzip();
    // A link changes what `Origin` goes by.
    let version = |name: &String| {
        let (path, metadata) = (folder.join(name), fs::metadata(folder.join(name)).ok()?);
        Some((Identity::at(&path), metadata.len(), metadata.modified().ok()))
    };
    let versions: Vec<_> = old.iter().map(version).collect();
    let check_unchanged = || {
        if origin.is_stale() || !old.iter().map(version).eq(versions.iter().copied()) {
            bail!(Conflict, "another writer changed the model");
        }
        Ok(())
    };
    let blame = |error: Error| check_unchanged().err().unwrap_or(error);
    if check_free(index_path, &usual).is_err() {
        clear_leftovers(folder, wait)?;
        check_free(index_path, &usual).map_err(blame)?;
    }

    // A copy can take long, so it is made under a tagged name, before the folder is locked.
    let tag = names::new_tag();
    let links: Vec<_> = usual.iter().map(|name| names::tagged(name, &tag)).collect();
    let new = links.iter().chain(&usual);
    let mut commit = ShardCommit::listing(index_path, new, old.clone(), wait.clone())?;
    old.iter().zip(&links).try_for_each(|(old, link)| commit.add_link(old, link)).map_err(blame)?;

    let by_old_name: HashMap<_, _> = old.iter().zip(&usual).collect();
    for (_, shard) in &mut index.weight_map {
        by_old_name.get(shard).into_iter().for_each(|usual| shard.clone_from(usual));
    }
    let index = commit.stage_index(&index.to_json()?)?;
    commit.commit(index, None, |added| {
        check_unchanged()?;
        check_free(index_path, &usual)?;
        for (link, usual) in links.iter().zip(&usual) {
            disk::rename(&folder.join(link), &folder.join(usual))?;
            added.push(usual.clone());
        }
        disk::sync_folder(folder)
    })?;
    Ok(renames.iter().map(|(old, usual)| (folder.join(old), folder.join(usual))).collect())
}

/// Fails if a file has one of these `names`, or an index in the folder uses one.
fn check_free(index_path: &Path, names: &[String]) -> Result<()> {
    for index in list::indexes_in(folder_of(index_path))? {
        let shards = shards_of(&index)?;
        if let Some(name) = names.iter().find(|name| shards.binary_search(name).is_ok()) {
            bail!(InvalidInput, "{index:?} uses the name {}", Quoted(name));
        }
    }
    match names.iter().find(|name| exists(index_path, name)) {
        Some(name) => bail!(InvalidInput, "the file {} is in the way", Quoted(name)),
        None => Ok(()),
    }
}

fn exists(index_path: &Path, name: &str) -> bool {
    index_path.with_file_name(name).symlink_metadata().is_ok()
}
