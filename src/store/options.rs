//! The choices made when a store is opened.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::open::Opener;
use super::{Fallback, Source, Store, StoreMut};
use crate::dataset::{MANIFEST, is_dataset, is_dataset_in};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::format::Format;
use crate::limits::Limits;
use crate::model::locate::names_a_file;
use crate::storage::{Access, FileSystem, Locking, MapPermit};

/// Opens stores with other than the usual settings.
///
/// ```no_run
/// use tensorfile::OpenOptions;
///
/// let options = OpenOptions::new().copy_on_write(true).wait_for_lock(true);
/// // SAFETY: no other program changes this file.
/// let mut scratch = unsafe { options.open_mut("model.safetensors")? };
/// scratch.tensor_mut("bias")?.view_mut::<f32>()?.fill(0.0);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    pub(crate) limits: Limits,
    pub(crate) locking: Locking,
    pub(crate) verify: bool,
    pub(crate) variant: Option<String>,
    pub(super) detect_changes: Option<bool>,
    pub(super) copy_on_write: bool,
    pub(super) prepare_private: bool,
    pub(super) sparse: bool,
    pub(super) dequantize: bool,
    pub(super) headerless: Option<Headerless>,
    pub(crate) salvage: bool,
}

impl OpenOptions {
    /// The settings that [`Store::open`] and [`StoreMut::open`] use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bounds what a file may cost to open.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Blocks until a file's lock is free, where by default a conflict is an error.
    pub fn wait_for_lock(self, wait: bool) -> Self {
        Self { locking: if wait { Locking::Wait(Duration::MAX) } else { Locking::Try }, ..self }
    }

    /// Like [`wait_for_lock`](Self::wait_for_lock), but fails with
    /// [`Locked`](crate::ErrorKind::Locked) once `timeout` has passed.
    pub fn lock_timeout(self, timeout: Duration) -> Self {
        Self { locking: Locking::Wait(timeout), ..self }
    }

    /// Takes no locks, and heeds none.
    ///
    /// # Safety
    ///
    /// Nothing at all, this crate included, changes or truncates the file's bytes while they are
    /// viewed. [Raw tensors](crate::RawTensor) tolerate changes, but not truncation.
    #[allow(unsafe_code)]
    pub unsafe fn without_locks(self) -> Self {
        Self { locking: Locking::Skip, ..self }
    }

    /// For a caller that wants only names, shapes and metadata: takes no lock where that would drop
    /// the file's cached pages, as it does on NFS, unless it was asked to wait for one.
    ///
    /// # Safety
    ///
    /// No tensor of a mapped store is viewed or read.
    #[allow(unsafe_code)]
    pub unsafe fn for_listing(self) -> Self {
        let is_default = self.locking == Locking::Try;
        Self { locking: if is_default { Locking::IfCheap } else { self.locking }, ..self }
    }

    /// Shares the files with a live writer. A reader keeps no writer out, as in a
    /// [`LiveStore`](crate::LiveStore). A writer admits other live ones, each to write its own rows,
    /// and can resize and add only while it is alone. Other than on a local disk under Linux, it
    /// admits none.
    ///
    /// # Safety
    ///
    /// Nothing changes the file's bytes while they are viewed. [Raw tensors](crate::RawTensor)
    /// tolerate that.
    #[allow(unsafe_code)]
    pub unsafe fn live(self) -> Self {
        Self { locking: Locking::Live, ..self }
    }

    /// Makes a [`StoreMut`] reserve no blocks, whether it creates, grows or writes a tensor, so that
    /// its files take only the space that is written. A write through a mapping that finds the disk
    /// full then ends the process.
    pub fn sparse(self, sparse: bool) -> Self {
        Self { sparse, ..self }
    }

    /// Checks each tensor against its checksum, if it has one, when it is first asked for.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Makes each read of an unmapped file fail with [`Conflict`](crate::ErrorKind::Conflict) if the
    /// file has been written since it was opened, as by `cp`, which heeds no lock. It costs one
    /// system call a read. By default it is on if [`verify`](Self::verify) is.
    pub fn detect_changes(self, detect: bool) -> Self {
        Self { detect_changes: Some(detect), ..self }
    }

    /// Makes a [`StoreMut`] keep its changes in memory, so that they never reach the file. Any
    /// source can be opened this way.
    pub fn copy_on_write(self, copy_on_write: bool) -> Self {
        Self { copy_on_write, ..self }
    }

    /// Has [`open`](Self::open) make each file's first mapping for
    /// [`map_private`](crate::Tensor::map_private) at once, which then works even if the file is
    /// replaced or removed. It costs address space, and no memory.
    pub fn prepare_private(self, prepare_private: bool) -> Self {
        Self { prepare_private, ..self }
    }

    /// Chooses among the weights in a folder: `fp16` opens `model.fp16.safetensors`, or the shards
    /// of `model.safetensors.index.fp16.json`. A path that is no folder is opened as it is.
    pub fn variant(self, variant: impl Into<String>) -> Self {
        Self { variant: Some(variant.into()), ..self }
    }

    /// Gives a quantized model as it would be unquantized, by the scheme that its `config.json`
    /// names. Each quantized weight is listed as `f32`, and is decoded, as far as it is asked for,
    /// whenever it is read. The scales are not listed. A model with no scheme opens as it is.
    ///
    /// Opening fails if the scheme is unknown, if the tensors do not fit it, or if it is for
    /// changing the files.
    pub fn dequantize(self, dequantize: bool) -> Self {
        Self { dequantize, ..self }
    }

    /// Opens for reading a safetensors file that has bytes after its last tensor, which is otherwise
    /// an error. They are listed as [unread](Store::unread).
    pub fn salvage(self, salvage: bool) -> Self {
        Self { salvage, ..self }
    }

    /// Takes the file to be bare elements, whatever it looks like.
    pub fn headerless(self, description: Headerless) -> Self {
        Self { headerless: Some(description), ..self }
    }

    /// Like [`Store::open`].
    ///
    /// # Safety
    ///
    /// As for [`Store::open`].
    #[allow(unsafe_code)]
    pub unsafe fn open<'s>(&self, source: impl Into<Source<'s>>) -> Result<Store> {
        // SAFETY: the contract is the same.
        let permit = unsafe { MapPermit::new() };
        self.open_with(source.into(), Some(permit.with_private(self.prepare_private)))
    }

    /// Like [`Store::open_unmapped`].
    pub fn open_unmapped<'s>(&self, source: impl Into<Source<'s>>) -> Result<Store> {
        self.open_with(source.into(), None)
    }

    /// Like [`StoreMut::open`].
    ///
    /// # Safety
    ///
    /// As for [`StoreMut::open`].
    #[allow(unsafe_code)]
    pub unsafe fn open_mut<'s>(&self, source: impl Into<Source<'s>>) -> Result<StoreMut> {
        // SAFETY: the contract is the same.
        self.open_mut_with(source.into(), Some(unsafe { MapPermit::new() }))
    }

    /// Like [`StoreMut::open_unmapped`].
    pub fn open_mut_unmapped<'s>(&self, source: impl Into<Source<'s>>) -> Result<StoreMut> {
        self.open_mut_with(source.into(), None)
    }

    pub(crate) fn open_with(&self, source: Source<'_>, permit: Option<MapPermit>) -> Result<Store> {
        let mut store = self.open_for(source, Access::Read, permit)?;
        if !self.dequantize {
            return Ok(store);
        }
        // Or every tensor would be checked now, when the weights are put together.
        let verified = store.verified.take();
        Ok(Store { verified, ..crate::model::quantization::dequantize(store)? })
    }

    /// Opens the files, and reports what the caller may not expect of them.
    fn open_for(
        &self,
        source: Source<'_>,
        access: Access,
        permit: Option<MapPermit>,
    ) -> Result<Store> {
        let path = source.path().map(Path::to_owned);
        let location = source.location().ok().flatten().filter(|_| path.is_none());
        let opened = Opener::new(self, access, permit).open(source);
        let store = match &path {
            Some(path) => point_to_dataset(path, opened)?,
            None => refuse_remote_dataset(location, opened)?,
        };
        if let Some(why) = store.fallback().filter(|&why| why != Fallback::Requested) {
            let name = path.as_deref().unwrap_or("the store".as_ref()).display();
            log::info!(target: "tensorfile", "{name} is not mapped, because {why}");
        }
        Ok(store)
    }

    pub(super) fn check_allows_changes(&self) -> Result<()> {
        if self.dequantize {
            bail!(ReadOnly, "dequantized weights cannot be changed in their files; convert them");
        }
        Ok(())
    }

    pub(super) fn open_mut_with(
        &self,
        source: Source<'_>,
        permit: Option<MapPermit>,
    ) -> Result<StoreMut> {
        if self.copy_on_write {
            return StoreMut::new(self.open_with(source, permit)?, Access::Read, permit);
        }
        self.check_allows_changes()?;
        let access = Access::Update;
        let store = self.open_for(source, access, None)?;
        StoreMut::with_options(store, access, permit, self.clone())
    }
}

const ADVICE: &str =
    "it is a dataset; open it with `Dataset::open`, or `tensorfile.Dataset` in Python";

/// Tells someone who took a dataset for a model how to open it.
fn point_to_dataset(path: &Path, opened: Result<Store>) -> Result<Store> {
    match &opened {
        // The file of a lone column passes for the folder's model.
        Ok(store) if store.format() == Format::Npy && path.is_dir() && is_dataset(path) => {
            log::warn!(target: "tensorfile", "{path:?} was opened as one array, but {ADVICE}");
        }
        Err(error) if error.may_mean_a_dataset() && is_dataset(path) => {
            return Err(Error::new(error.kind(), ADVICE).in_file(path));
        }
        _ => {}
    }
    opened
}

/// Looking for a manifest takes a request, so it is done only where the outcome suggests one.
fn refuse_remote_dataset(
    location: Option<(FileSystem, PathBuf)>,
    opened: Result<Store>,
) -> Result<Store> {
    let may_be_dataset = match &opened {
        Ok(store) => store.format() == Format::Npy && store.inventory().folder().is_some(),
        Err(error) => error.may_mean_a_dataset(),
    };
    let is_dataset = |(files, path): &(FileSystem, PathBuf)| {
        may_be_dataset
            && (!names_a_file(path) || path.ends_with(MANIFEST))
            && is_dataset_in(files, path).unwrap_or(false)
    };
    match location.filter(is_dataset) {
        Some((_, path)) => Err(Error::new(ErrorKind::InvalidInput, ADVICE).in_file(&*path)),
        None => opened,
    }
}

impl Error {
    /// Whether opening a dataset's folder as a model could fail so.
    pub(crate) fn may_mean_a_dataset(&self) -> bool {
        use ErrorKind::{FileNotFound, InvalidInput, Malformed, UnknownFormat};
        matches!(self.kind(), FileNotFound | InvalidInput | Malformed | UnknownFormat)
    }
}

/// Describes a file that is bare elements. Its one tensor is called `data`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Headerless {
    pub(super) dtype: DType,
    pub(super) shape: Option<Vec<usize>>,
    pub(super) offset: u64,
    pub(super) byte_order: ByteOrder,
}

impl Headerless {
    /// Little-endian elements from the file's start to its end, as one axis.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, shape: None, offset: 0, byte_order: ByteOrder::Little }
    }

    /// The row-major shape of the elements.
    pub fn shape(self, shape: &[usize]) -> Self {
        Self { shape: Some(shape.to_vec()), ..self }
    }

    /// The bytes to skip before the first element.
    pub fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// The order of the bytes in each element.
    pub fn byte_order(self, byte_order: ByteOrder) -> Self {
        Self { byte_order, ..self }
    }
}
