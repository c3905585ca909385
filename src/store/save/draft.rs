//! A new file that is filled through views.

use std::path::Path;

use super::SaveOptions;
use super::file_writer::FileWriter;
use crate::error::{Error, Result, error};
use crate::format::{Catalog, Entry, TensorSpec};
use crate::limits::Limits;
use crate::storage::{Access, Buffer, MapPermit, OpenFile};
use crate::store::{Fallback, Inventory, Part, Store, StoreMut, crc32_of};
use crate::tensor::{TensorMut, TensorRef};

/// A new file whose tensors are declared first, start as zeros, and are filled through views.
///
/// The file appears under its name at [`finish`](Self::finish), as with [`save`](crate::save).
/// Dropping the draft discards it.
///
/// ```
/// use tensorfile::{DType, Draft, Store, TensorSpec};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("identity.npy");
/// // SAFETY: no other program knows of the draft's temporary file.
/// let mut draft = unsafe { Draft::create(&path, [TensorSpec::new("data", DType::U8, &[2, 2])])? };
/// let mut matrix = draft.tensor_mut("data")?.view_mut::<u8>()?;
/// (0..2).for_each(|i| matrix[[i, i]] = 1);
/// drop(matrix);
/// draft.finish()?;
///
/// assert_eq!(Store::open_unmapped(&path)?.tensor("data")?.to_vec::<u8>()?, [1, 0, 0, 1]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Debug)]
pub struct Draft {
    /// `None` once the file has been completed.
    store: Option<StoreMut>,
    writer: FileWriter,
}

impl Draft {
    /// Creates and maps a temporary file beside `path`, and reserves all of its space.
    ///
    /// # Safety
    ///
    /// Nothing else changes or truncates the temporary file while its bytes are viewed.
    #[allow(unsafe_code)]
    pub unsafe fn create(
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { SaveOptions::new().draft(path, specs) }
    }

    /// Like [`create`](Self::create), but each tensor is filled in memory, and stays there until
    /// [`flush`](Self::flush).
    pub fn create_unmapped(
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Self> {
        SaveOptions::new().draft_unmapped(path, specs)
    }

    /// Like [`StoreMut::tensor`].
    pub fn tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        let store = self.store.as_ref().ok_or_else(completed);
        store.and_then(|store| store.tensor(name)).map_err(|error| self.writer.out.blame(error))
    }

    /// Like [`StoreMut::tensor_mut`].
    pub fn tensor_mut(&mut self, name: &str) -> Result<TensorMut<'_>> {
        self.change(|store| store.tensor_mut(name))
    }

    /// Like [`StoreMut::disjoint_mut`].
    pub fn disjoint_mut<const N: usize>(&mut self, names: [&str; N]) -> Result<[TensorMut<'_>; N]> {
        self.change(|store| store.disjoint_mut(names))
    }

    /// Like [`StoreMut::tensors_mut`].
    pub fn tensors_mut(
        &mut self,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Vec<TensorMut<'_>>> {
        self.change(|store| store.tensors_mut(names))
    }

    /// Why the draft is not mapped.
    pub fn fallback(&self) -> Option<Fallback> {
        self.store.as_ref()?.fallback()
    }

    /// Writes out what has been filled so far, which frees an unmapped draft's memory.
    pub fn flush(&mut self) -> Result<()> {
        self.change(StoreMut::flush)
    }

    /// Reads the tensors back for their checksums, then syncs the file and renames it into place.
    /// If the target is locked, the file is kept, as by [`Writer::finish`](crate::Writer::finish).
    pub fn finish(mut self) -> Result<()> {
        self.try_finish()
    }

    /// Like [`Writer::try_finish`](crate::Writer::try_finish). The tensors can no longer be viewed once it has synced them.
    pub fn try_finish(&mut self) -> Result<()> {
        if self.store.is_some() {
            self.flush()?;
            let checksum = |spec: &TensorSpec| match self.writer.plan.needs_checksums {
                true => crc32_of(&self.tensor(&spec.name)?, &self.writer.meter),
                false => Ok(0),
            };
            let checksums = self.writer.specs.iter().map(checksum).collect::<Result<Vec<_>>>();
            let checksums = checksums.map_err(|error| self.writer.out.blame(error))?;
            self.store = None;
            self.writer.sync(&checksums)?;
        }
        self.writer.try_finish()
    }

    /// Like [`Writer::discard`](crate::Writer::discard).
    pub fn discard(self) {
        drop(self.store);
        self.writer.out.discard();
    }

    fn change<'s, T>(&'s mut self, act: impl FnOnce(&'s mut StoreMut) -> Result<T>) -> Result<T> {
        let store = self.store.as_mut().ok_or_else(completed);
        store.and_then(act).map_err(|error| self.writer.out.blame(error))
    }

    pub(super) fn new(
        options: &SaveOptions,
        path: &Path,
        specs: Vec<TensorSpec>,
        permit: Option<MapPermit>,
    ) -> Result<Self> {
        if options.max_shard_size.is_some() {
            let error = error!(Unsupported, "a draft is one file; `save` and a writer make shards");
            return Err(error.in_file(path));
        }
        let writer = options.file_writer(path, specs)?;
        let file: OpenFile = writer.out.file().file().duplicate()?;
        let mut catalog = Catalog::of_len(writer.format, writer.plan.file_len, &Limits::default());
        for (spec, &start) in writer.specs.iter().zip(&writer.plan.offsets) {
            let (TensorSpec { name, dtype, shape, .. }, stored) =
                (spec, start..start + spec.byte_len()?);
            catalog.push(Entry { name, dtype: *dtype, shape, stored, placement: None })?;
        }
        // Its checksums are not yet written, so even a zip may be changed.
        catalog.format = crate::Format::Headerless;
        let part = Part { buffer: Buffer::File(file.into()), fallback: Some(Fallback::Requested) };
        let store = Store::new(Inventory::new(catalog, vec![None]), vec![part], false);
        Ok(Self { store: Some(StoreMut::new(store, Access::Update, permit)?), writer })
    }
}

fn completed() -> Error {
    error!(ReadOnly, "the file has been completed")
}
