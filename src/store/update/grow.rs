//! Resizing and adding the tensors of an open store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::StoreMut;
use super::change::{Change, cannot_grow};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::{Catalog, Entry, Format, ShardIndex, TensorSpec};
use crate::storage::{
    Buffer, DiskFile, FolderLock, LockWait, Locking, OpenFile, Origin, ReadAt, Replacement, Staged,
    disk, folder_of,
};
use crate::store::save::check_specs;
use crate::store::save::commit::{ShardCommit, rename_shards};
use crate::store::save::plan::stored_totals;
use crate::store::{Fallback, Inventory, Part};

/// # Growing
///
/// These work on `.npy` files, safetensors files and models in shards, and block until the new
/// shape is durable. After a crash it is the old one or the new one. A failure, such as a full
/// disk, changes nothing, unless the error [says so](Error::is_committed).
///
/// The last tensor of a file grows at the cost of the change. In safetensors, which allows no holes,
/// resizing an earlier one moves all that follows it. The whole file is copied and replaced if its
/// header has no room left, or if bytes that a [`LiveStore`](crate::LiveStore) has would move.
impl StoreMut {
    /// Gives the first axis of a tensor, and of those tied to it, a new length. New rows are zero.
    pub fn resize(&mut self, name: &str, rows: usize) -> Result<()> {
        let (index, inventory) = (self.inventory().lookup(name)?, self.store.inventory.clone());
        let mut spec = inventory.catalog.entry(index).spec();
        let resized = self.check_can_grow().and_then(|()| {
            let Some(first) = spec.shape.first_mut() else {
                bail!(ShapeMismatch, "a scalar has no axis to resize");
            };
            match std::mem::replace(first, rows) == rows {
                true => Ok(()),
                false => self.change(inventory.catalog.file(index), &spec),
            }
        });
        resized.map_err(|error| inventory.blame(index, error))
    }

    /// Adds a tensor of zeros: to a model in shards as a new shard, and otherwise to the file.
    ///
    /// The last tensors of the file may be moved so that it is aligned. Where that would cost much,
    /// it is left misaligned, with a warning.
    pub fn add(&mut self, spec: TensorSpec) -> Result<()> {
        let inventory = self.store.inventory.clone();
        let added = self.check_can_grow().and_then(|()| {
            if self.contains(&spec.name) || self.unreadable().any(|(name, _)| name == spec.name) {
                bail!(InvalidInput, "the name {} is taken", Quoted(&spec.name));
            }
            if self.format() == Format::Npy {
                bail!(Unsupported, "an npy file holds one tensor; safetensors holds any number");
            }
            match inventory.index {
                Some(_) => self.add_shard(&spec),
                None => self.change(0, &spec),
            }
        });
        added.map_err(|error| error.in_tensor(&spec.name).in_file(inventory.path()))
    }

    fn check_can_grow(&self) -> Result<()> {
        self.check_in_step()?;
        match self.format() {
            _ if !self.writes_back() => bail!(ReadOnly, "a copy-on-write store cannot grow"),
            Format::Npy | Format::Safetensors => {
                self.files.iter().try_for_each(DiskFile::check_usable)
            }
            format => Err(cannot_grow(format)),
        }
    }

    /// Gives file `number` a tensor of this name and shape.
    fn change(&mut self, number: usize, spec: &TensorSpec) -> Result<()> {
        check_specs(std::slice::from_ref(spec), self.len())?;
        let (old, limits) = (self.files[number].file().clone(), self.store.catalog().limits);
        let (first, mut folder_lock) = (self.files[0].file().clone(), self.lock_index()?);
        let _alone = self.is_live().then(|| first.exclude_live_writers()).transpose()?;
        if old.duplicate()?.len() != old.len() {
            bail!(Conflict, "the file's length has changed behind this store; open it anew");
        }

        // Windows cuts no file that is mapped, so there the mapping must go.
        let must_unmap = cfg!(windows) && self.regions.mapping(number).is_some();
        let change = Change::plan(&old, spec, self.claims.end_in(number), &limits)?;
        let harms_readers = change.intact_until < u64::MAX;
        let no_readers = harms_readers.then(|| old.exclude_live_readers());
        let in_place = change.fits_in_place() && !matches!(no_readers, Some(None));
        let intact_until = if in_place && !must_unmap { change.intact_until } else { 0 };
        let inventory = self.relisted(number, &change.catalog, spec)?;
        let intact_until = self.regions.intact_until(&inventory, number, intact_until)?;
        self.refuse_if_claimed(number, intact_until, in_place)?;

        let index = self.stage_index(&inventory)?;
        self.regions.write_back_from(number, intact_until, &self.files)?;
        if must_unmap {
            self.regions.unmap(number);
        }
        let outcome = match in_place {
            true => {
                self.regions.make_room(number, &old, change.len, self.permit).and_then(|room| {
                    change.apply(&self.files[number], self.options.sparse)?;
                    Ok((old.resized(change.len), room))
                })
            }
            false => self.replace(&old, &change, &mut folder_lock).map(|new| (new, None)),
        };
        let mut mapping = None;
        let outcome = outcome.map(|(new, room)| {
            self.adopt(number, new, inventory);
            mapping = room;
        });
        self.is_out_of_step |= outcome.as_ref().is_err_and(Error::is_committed);
        if must_unmap || outcome.is_ok() && !in_place {
            self.regions.unmap(number);
            mapping = self.map(number);
        }
        if must_unmap || outcome.is_ok() {
            self.regions.follow(&self.store, number, intact_until, mapping)?;
        }
        outcome?;
        if !in_place {
            // The copy may share its blocks with the old file.
            let catalog = self.store.catalog();
            (0..catalog.len())
                .filter(|&i| catalog.file(i) == number)
                .for_each(|i| self.prepared[i] = false);
        }
        if let Some(warning) = &change.warning {
            log::warn!(target: "tensorfile", "{}: {warning}", old.path().unwrap_or("".as_ref()).display());
        }
        index
            .zip(folder_lock)
            .map_or(Ok(()), |(index, lock)| self.install_index(index, &lock))
            .map_err(Error::after_commit)
    }

    /// Writes the next version beside the file, and renames it into place with our lock on it.
    fn replace(
        &self,
        old: &OpenFile,
        change: &Change,
        lock: &mut Option<FolderLock>,
    ) -> Result<OpenFile> {
        let Some(path) = old.origin().absolute_path() else {
            bail!(
                Unsupported,
                "the file would have to be replaced, but was not opened by its path"
            );
        };
        log::info!(target: "tensorfile", "copying {path:?}, as it cannot be changed in place");
        let new = Replacement::begin_own(path)?;
        let new = new.fill(|file| change.write(file, Some(old), self.options.sparse))?;
        let folder = folder_of(&Replacement::target_of(path)?).to_owned();
        let lock = match lock {
            Some(lock) => lock,
            None => lock.insert(FolderLock::take(&folder)?),
        };
        if old.origin().is_replaced() {
            bail!(Conflict, "the file is no longer at its path");
        }
        let new = new.install_for_update(self.options.locking, lock)?;
        disk::sync_folder(&folder).map(|()| new).map_err(Error::after_commit)
    }

    fn add_shard(&mut self, spec: &TensorSpec) -> Result<()> {
        let shard = Change::new_file(Format::Safetensors, std::slice::from_ref(spec), 0)?;
        let (number, lock) = (self.files.len(), self.lock_index()?.expect("there is an index"));
        let first = self.files.first().map(|file| file.file().clone()).filter(|_| self.is_live());
        let _alone = first.as_deref().map(OpenFile::exclude_live_writers).transpose()?;
        let index_path = self.index_path().expect("there is an index").to_owned();

        let mut commit = ShardCommit::begin_one_more(&index_path, number)?;
        let (name, mut inventory) =
            (commit.name(number), self.relisted(number, &shard.catalog, spec)?);
        let path = index_path.with_file_name(name);
        let (_, index) = inventory.index.as_mut().expect("there is an index");
        index.weight_map.push((spec.name.clone(), name.to_owned()));
        let index = self.stage_index(&inventory)?.expect("the index has changed");
        let zeros = |file: &DiskFile| shard.write(file, None, self.options.sparse);
        let new = Replacement::begin(&path)?.fill(zeros)?;
        let file = commit.add_for_update(number, new, self.options.locking, &lock)?;
        let committed = commit.finish_one_more(index, &lock);
        committed.inspect_err(|error| self.is_out_of_step |= error.is_committed())?;

        self.renumbering
            .get_or_insert_with(|| Renumbering { index: index_path, process: disk::process_id() });
        self.adopt(number, file, inventory);
        let mapped = self.map(number);
        self.regions.follow(&self.store, number, 0, mapped)?;
        self.note_new_index()
    }

    /// Fails if a raw tensor has bytes of file `number` from `offset` on.
    fn refuse_if_claimed(&self, number: usize, offset: u64, in_place: bool) -> Result<()> {
        let Some(name) = self.claims.holder_from(number, offset) else { return Ok(()) };
        let why = match in_place {
            true => "",
            false => " (the file must be copied, as its header is full or a live reader has it)",
        };
        bail!(
            Locked,
            "this would move or cut the bytes of {}, which tensors or arrays still use{why}; drop \
             them first",
            Quoted(name)
        )
    }

    /// The store's listing once file `number`, which has the tensor `spec`, holds `new`. Entries
    /// keep their numbers.
    fn relisted(&self, number: usize, new: &Catalog, spec: &TensorSpec) -> Result<Inventory> {
        let old = self.store.catalog();
        let mut all = Catalog::of_len(old.format, u64::MAX, &old.limits);
        let added = (!self.contains(&spec.name)).then_some((&*spec.name, number));
        let names = old.names().enumerate().map(|(entry, name)| (name, old.file(entry)));
        for (entry, (name, file)) in names.chain(added).enumerate() {
            // An npy file does not record the name that `create` was given.
            let (from, entry) =
                if file == number { (new, new.find(name).unwrap_or(0)) } else { (old, entry) };
            let pushed = all.push_in_file(Entry { name, ..from.entry(entry) }, file)?;
            from.checksum(entry).map_or(Ok(()), |checksum| all.set_checksum(pushed, checksum))?;
        }
        old.unreadable().try_for_each(|(name, why)| all.push_unreadable(name, &why))?;
        (all.aliases, all.metadata, all.tree) =
            (old.aliases.clone(), old.metadata.clone(), old.tree.clone());

        let mut next = self.inventory().with_catalog(all);
        if let Some((_, index)) = &mut next.index {
            let ((_, elements_before), (bytes, elements)) =
                (stored_totals(old), stored_totals(&next.catalog));
            index.total_size = index.total_size.map(|_| bytes);
            if let Some(count) = index.total_parameters() {
                index.set_total_parameters(
                    count.saturating_add(elements).saturating_sub(elements_before),
                );
            }
        }
        Ok(next)
    }

    /// Lists the one tensor of an npy file under `name`.
    pub(super) fn rename_lone_tensor(&mut self, name: &str) -> Result<()> {
        let old = self.store.catalog();
        let mut catalog = Catalog::of_len(old.format, u64::MAX, &old.limits);
        catalog.push(Entry { name, ..old.entry(0) })?;
        self.store.inventory = Arc::new(self.inventory().with_catalog(catalog));
        Ok(())
    }

    /// Takes `file` as the store's file `number`, which may be one more than it had.
    fn adopt(&mut self, number: usize, file: OpenFile, mut inventory: Inventory) {
        fn put<T>(all: &mut Vec<T>, number: usize, new: T) {
            all.splice(number..all.len().min(number + 1), [new]);
        }
        let file = Arc::new(file);
        put(&mut inventory.origins, number, Some(file.origin().clone()));
        let buffer = Buffer::File(file.clone());
        put(
            Arc::make_mut(&mut self.store.parts),
            number,
            Part { buffer, fallback: Some(Fallback::Requested) },
        );
        put(&mut self.files, number, DiskFile::new(file));
        self.prepared.resize(inventory.catalog.len(), false);
        self.store.inventory = Arc::new(inventory);
        self.store
            .verified
            .iter()
            .for_each(|verified| verified.lock().retain(|key| key.0 != number));
    }

    fn index_path(&self) -> Option<&Path> {
        self.inventory().index.as_ref()?.0.absolute_path()
    }

    /// Locks the folder of the index, if there is one. A writer that opens the model holds this
    /// lock while it waits for the others, so it is taken first.
    fn lock_index(&self) -> Result<Option<FolderLock>> {
        self.index_path().map(|path| FolderLock::take(folder_of(path))).transpose()
    }

    /// Writes the index of `next` beside the present one, unless they are the same.
    fn stage_index(&self, next: &Inventory) -> Result<Option<Staged>> {
        let (Some((origin, old)), Some((_, new)), Some(path)) =
            (&self.inventory().index, &next.index, self.index_path())
        else {
            return Ok(None);
        };
        let summary = |it: &ShardIndex| (it.weight_map.len(), it.total_size, it.total_parameters());
        if summary(old) == summary(new) {
            return Ok(None);
        }
        if origin.is_stale() {
            return Err(error!(Conflict, "another writer has changed the index").in_file(path));
        }
        Replacement::begin(path)?.fill(|file| file.write_at(0, &new.to_json()?)).map(Some)
    }

    /// Only the index's totals have changed, so nothing is lost if a crash undoes this.
    fn install_index(&mut self, mut index: Staged, lock: &FolderLock) -> Result<()> {
        index.install(lock)?;
        self.note_new_index()
    }

    fn note_new_index(&mut self) -> Result<()> {
        let inventory = Arc::get_mut(&mut self.store.inventory).expect("it was just made");
        let (origin, _) = inventory.index.as_mut().expect("there is an index");
        *origin = Origin::found_again(origin)?;
        Ok(())
    }

    fn is_live(&self) -> bool {
        self.options.locking == Locking::Live
    }
}

/// Gives the shards names that count them all, once they are closed. Doing so at each `add` would
/// cost a link for every shard.
pub(super) struct Renumbering {
    index: PathBuf,
    process: u32,
}

impl Drop for Renumbering {
    fn drop(&mut self) {
        if self.process == disk::process_id() && self.index.exists() {
            rename_shards(&self.index, &LockWait::default());
        }
    }
}
