//! New stores of zeros.

use std::path::Path;

use super::change::{Change, cannot_grow};
use crate::error::{Result, bail};
use crate::format::{Format, ShardIndex, TensorSpec};
use crate::model::locate;
use crate::model::names::index_beside;
use crate::storage::{LockWait, MapPermit, Replacement, Staged, disk, folder_of};
use crate::store::save::check_specs;
use crate::store::save::commit::ShardCommit;
use crate::store::save::target::names_folder;
use crate::store::{OpenOptions, StoreMut};

/// How many tensors can be added to a new safetensors file before its header is full.
const SPARE_LINES: usize = 64;

impl StoreMut {
    /// Makes a store of zeros, and opens and maps it in update mode. No two tensors are tied.
    ///
    /// A path that ends in `.npy` or `.safetensors` is that file. A folder, or a path with no
    /// extension, becomes a model in shards with one tensor in each, so that every one can
    /// [grow](Self::resize) cheaply. What was at the path is replaced, as by [`save`](crate::save).
    ///
    /// It writes only headers, and blocks until they are durable. The tensors' blocks are reserved,
    /// unless the store is [`sparse`](OpenOptions::sparse).
    ///
    /// ```
    /// use tensorfile::{DType, StoreMut, TensorSpec};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("cache");
    /// let specs = ["k", "v"].map(|name| TensorSpec::new(name, DType::F32, &[0, 128]));
    /// // SAFETY: no other program changes these files.
    /// let mut cache = unsafe { StoreMut::create(&path, specs)? };
    /// cache.resize("k", 100)?;
    /// cache.tensor_mut("k")?.select(0, 5)?.view_mut::<f32>()?.fill(1.0);
    /// cache.flush_rows("k", 5..6)?;
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open).
    #[allow(unsafe_code)]
    pub unsafe fn create(
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { OpenOptions::new().create(path, specs) }
    }

    /// Like [`create`](Self::create), but maps nothing and works on copies.
    pub fn create_unmapped(
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Self> {
        OpenOptions::new().create_unmapped(path, specs)
    }
}

impl OpenOptions {
    /// Like [`StoreMut::create`].
    ///
    /// # Safety
    ///
    /// As for [`StoreMut::open`].
    #[allow(unsafe_code)]
    pub unsafe fn create(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<StoreMut> {
        // SAFETY: the contract is the same.
        let permit = unsafe { MapPermit::new() };
        self.create_with(path.as_ref(), &Vec::from_iter(specs), Some(permit))
    }

    /// Like [`StoreMut::create_unmapped`].
    pub fn create_unmapped(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<StoreMut> {
        self.create_with(path.as_ref(), &Vec::from_iter(specs), None)
    }

    fn create_with(
        &self,
        path: &Path,
        specs: &[TensorSpec],
        permit: Option<MapPermit>,
    ) -> Result<StoreMut> {
        self.write_zeros(path, specs).map_err(|error| error.in_file(path))?;
        let mut store = self.open_mut_with(path.into(), permit)?;
        if store.format() == Format::Npy {
            store.rename_lone_tensor(&specs[0].name)?;
        }
        Ok(store)
    }

    fn write_zeros(&self, path: &Path, specs: &[TensorSpec]) -> Result<()> {
        self.check_allows_changes()?;
        if self.copy_on_write || self.headerless.is_some() {
            bail!(InvalidInput, "a new store can be neither copy-on-write nor headerless");
        }
        match Format::for_path(path).filter(|_| !locate::is_index_name(path)) {
            _ if names_folder(path) || path.extension().is_none() => self.write_folder(path, specs),
            Some(format @ (Format::Npy | Format::Safetensors)) => self
                .stage(path, &Change::new_file(format, specs, SPARE_LINES)?)?
                .commit_if(|| Ok(())),
            Some(format) => Err(cannot_grow(format)),
            None => bail!(
                Unsupported,
                "the extension names no format that can grow; use .safetensors or .npy, or end a \
                 folder's name with a slash"
            ),
        }
    }

    fn write_folder(&self, folder: &Path, specs: &[TensorSpec]) -> Result<()> {
        check_specs(specs, 0)?;
        let shards = specs.chunks(1).map(|spec| Change::new_file(Format::Safetensors, spec, 0));
        let shards = shards.collect::<Result<Vec<_>>>()?;
        if folder.is_file() {
            bail!(InvalidInput, "a path with no extension names a folder, but this is a file");
        }
        let is_new = !folder.exists();
        if is_new {
            disk::create_folder(folder)?;
        }
        let plain = folder.join("model.safetensors");
        let commit = || {
            disk::sync_folder(folder_of(folder))?;
            let (mut index, numbers) = (ShardIndex::default(), (0..specs.len()).collect());
            let path = index_beside(&plain);
            let mut commit = ShardCommit::begin(&path, numbers, specs.len(), self.lock_wait())?;
            for (number, (spec, shard)) in specs.iter().zip(&shards).enumerate() {
                index.weight_map.push((spec.name.clone(), commit.name(number).to_owned()));
                commit.add(number, self.stage(&folder.join(commit.name(number)), shard)?)?;
            }
            index.total_size = Some(specs.iter().map(TensorSpec::byte_len).sum::<Result<_>>()?);
            commit.finish(&index.to_json()?, Some(&plain), || Ok(()))
        };
        commit().inspect_err(|_| {
            let _only_if_it_is_empty = is_new.then(|| std::fs::remove_dir(folder));
        })
    }

    fn stage(&self, path: &Path, zeros: &Change) -> Result<Staged> {
        let new = Replacement::begin_waiting(path, self.lock_wait())?;
        new.fill(|file| zeros.write(file, None, self.sparse))
    }

    fn lock_wait(&self) -> LockWait {
        LockWait { locking: self.locking, cancel: None }
    }
}
