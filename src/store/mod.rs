//! Stores: files opened as named tensors, and the ways to write them.

mod align;
mod builder;
mod decode;
mod derived;
pub(crate) mod distributed;
mod edit;
mod file_tensor;
mod inventory;
mod join;
mod journal;
mod live;
mod open;
mod options;
mod part;
mod prefetch;
mod progress;
mod raw;
mod recover;
mod regions;
mod renaming;
pub(crate) mod repair;
pub(crate) mod save;
mod scope;
pub(crate) mod shadow;
mod source;
mod tree;
mod update;
mod version;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

pub(crate) use builder::StoreBuilder;
pub(crate) use derived::Derived;
pub use edit::Edit;
pub use file_tensor::FileTensor;
pub(crate) use inventory::Inventory;
use inventory::listing_methods;
pub use live::LiveStore;
pub use options::{Headerless, OpenOptions};
pub use part::Fallback;
pub(crate) use part::Part;
pub(crate) use progress::Meter;
pub use progress::Progress;
pub use raw::RawStore;
pub use renaming::Renaming;
pub use save::{Draft, SaveOptions, Snapshot, Writer, save, save_to};
pub use scope::Scope;
pub use source::Source;
pub(crate) use source::SourceMaker;
pub use update::StoreMut;
pub use version::StoreVersion;

use crate::dtype::{DType, DTypeKind};
use crate::error::{ErrorKind, Result, bail};
use crate::format::Catalog;
use crate::kernel;
use crate::limits::AllocBudget;
use crate::storage::fork::Mutex;
use crate::tensor::{Layout, Tensor};

/// A file, or a model's worth of files, open for reading as named tensors.
///
/// Opening reads only headers. The store and its tensors hold a shared lock on each file, which
/// keeps [`StoreMut`] and in-place edits out. Saving over the file is allowed and does not disturb
/// them; [`is_stale`](Self::is_stale) tells when it has happened. Clones share
/// everything, and copy nothing.
///
/// ```
/// use tensorfile::{Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tensorfile::save(&path, [("w", Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0], &[2, 2])?)])?;
///
/// // SAFETY: no other program changes this file.
/// let store = unsafe { Store::open(&path)? };
/// let row = store.tensor("w")?.select(0, 1)?.view::<f32>()?;
/// assert_eq!((&row[..], row.copy_reason()), (&[3.0, 4.0][..], None));
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone)]
pub struct Store {
    inventory: Arc<Inventory>,
    parts: Arc<Vec<Part>>,
    decoded: Arc<decode::Cache>,
    /// `None` unless checksums are checked on first use.
    verified: Option<Arc<Mutex<Verified>>>,
    derivation: Option<Arc<derived::Derivation>>,
}

/// The file and offset of each tensor that has passed its check.
type Verified = HashSet<(usize, u64)>;

listing_methods!(Store);

impl Store {
    /// Opens and maps a file of any format, a shard index, a model's folder or another [`Source`].
    /// What cannot be mapped is read instead; see [`fallback`](Self::fallback).
    ///
    /// # Safety
    ///
    /// Nothing that bypasses this crate's locks changes or truncates the file's bytes while they
    /// are viewed. A [`Source::file`] is not locked, so for one of those nothing at all does.
    #[allow(unsafe_code)]
    pub unsafe fn open<'s>(source: impl Into<Source<'s>>) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { OpenOptions::new().open(source) }
    }

    /// Like [`open`](Self::open), but maps nothing: each call reads just the bytes that it needs.
    pub fn open_unmapped<'s>(source: impl Into<Source<'s>>) -> Result<Self> {
        OpenOptions::new().open_unmapped(source)
    }

    /// Takes over the bytes of a file. Views alias them.
    pub fn from_bytes(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::open_unmapped(Source::bytes(owner))
    }

    /// Reads a file from a stream into memory.
    pub fn from_reader(reader: impl std::io::Read) -> Result<Self> {
        Self::open_unmapped(Source::reader(reader))
    }

    /// The tensor called `name`. Reads nothing, unless the store was opened to
    /// [`verify`](OpenOptions::verify) tensors.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.tensor_at(self.inventory.lookup(name)?)
    }

    /// Every tensor with its name, as [`save`] takes them.
    pub fn tensors(&self) -> Result<Vec<(&str, Tensor)>> {
        let mut budget = AllocBudget::default();
        let named = |(index, name)| {
            budget.claim(size_of::<(&str, Tensor)>())?;
            Ok((name, self.tensor_at(index)?))
        };
        self.names().enumerate().map(named).collect()
    }

    /// Copies every tensor into memory of its own, row-major and native-order, on several threads.
    /// Floating-point and quantized tensors become `float_dtype` if one is given. Tied tensors
    /// share their copy.
    ///
    /// The files stay in the page cache, unless they and the copies together would take over three
    /// quarters of the memory. Then, on Linux, it evicts what it has read as it goes, unless that
    /// was read to [`verify`](OpenOptions::verify) it.
    pub fn load(&self, float_dtype: Option<DType>) -> Result<Vec<(&str, Tensor)>> {
        self.load_with(|stored| Some(converted_dtype(stored, float_dtype)), &Progress::default())
    }

    /// Why the store, or a shard of it, is not mapped. `None` if views can alias its bytes.
    pub fn fallback(&self) -> Option<Fallback> {
        self.parts.iter().find_map(|part| part.fallback)
    }

    /// Whether any of the store's paths now leads to a different file, a changed one, or none.
    /// Asks the file system about each.
    pub fn is_stale(&self) -> bool {
        self.inventory.is_stale()
    }

    /// Whether any of the store's files has been written in place since it was opened, so that what
    /// was read may mix two versions. Asks the file system about each file that is still at its path.
    pub fn was_written(&self) -> bool {
        self.inventory.written_file().is_some()
    }

    /// Each entry of the inventory lies within the part that it names.
    pub(crate) fn new(inventory: Inventory, parts: Vec<Part>, verify: bool) -> Self {
        let verified = verify.then(Arc::default);
        let parts = Arc::new(parts);
        let (inventory, decoded) = (Arc::new(inventory), Arc::default());
        Self { inventory, parts, decoded, verified, derivation: None }
    }

    pub(crate) fn inventory(&self) -> &Arc<Inventory> {
        &self.inventory
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.inventory.catalog
    }

    pub(crate) fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub(crate) fn tensor_at(&self, index: usize) -> Result<Tensor> {
        self.verify_once(index)?;
        let (layout, mut provenance) =
            (self.inventory.layout(index)?, self.inventory.provenance(index));
        let part = &self.parts[self.catalog().file(index)];
        let buffer = match decode::Recipe::of(self.catalog(), index) {
            Some(recipe) => {
                provenance.detached = Some(recipe.copy_reason());
                self.decoded.get(recipe, &part.buffer)
            }
            None => {
                provenance.detached = part.copy_reason();
                part.buffer.clone()
            }
        };
        Ok(Tensor::new(buffer, layout, provenance))
    }

    /// The bytes that an entry's checksum covers: those stored, once inflated.
    pub(crate) fn checksummed_bytes(&self, index: usize) -> Result<Tensor> {
        let (stored, part) =
            (self.catalog().entry(index).stored, &self.parts[self.catalog().file(index)]);
        let (buffer, range) = match decode::Recipe::of(self.catalog(), index)
            .and_then(decode::Recipe::inflate_only)
        {
            Some(recipe) => (self.decoded.get(recipe.clone(), &part.buffer), 0..recipe.len()),
            None => (part.buffer.clone(), stored),
        };
        let len = crate::storage::addressable(range.end - range.start)?;
        let layout = Layout::contiguous(DType::U8, &[len])?.at(range.start);
        Ok(Tensor::new(buffer, layout, self.inventory.provenance(index)))
    }

    /// Reads an entry and compares it with its checksum. Says whether it has one.
    pub(crate) fn verify_at(&self, index: usize, meter: &Meter) -> Result<bool> {
        if let Some(chunks) = self.chunks(index) {
            return chunks.verify(meter).map_err(|error| self.inventory.blame(index, error));
        }
        let Some(checksum) = self.catalog().checksum(index) else {
            return self.verify_inputs(index);
        };
        let checked = check_crc32(&self.checksummed_bytes(index)?, checksum.crc32, meter);
        checked.map(|()| true).map_err(|error| match error.kind() {
            ErrorKind::Damaged => self.inventory.blame(index, error),
            _ => error,
        })
    }

    fn verify_once(&self, index: usize) -> Result<()> {
        let Some(verified) = &self.verified else { return Ok(()) };
        let (stored, file) = (self.catalog().entry(index).stored, self.catalog().file(index));
        if !stored.is_empty() && !verified.lock().contains(&(file, stored.start)) {
            self.verify_at(index, &Meter::silent())?;
            verified.lock().insert((file, stored.start));
        }
        Ok(())
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory.describe("Store", f)
    }
}

/// The CRC-32 of a tensor's row-major, little-endian bytes.
pub(crate) fn crc32_of(tensor: &crate::TensorRef<'_>, meter: &Meter) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    tensor.for_each_chunk(tensor.dtype(), |chunk| {
        hasher.combine(&kernel::crc32(chunk));
        meter.advance(chunk.len() as u64)
    })?;
    Ok(hasher.finalize())
}

fn check_crc32(tensor: &Tensor, recorded: u32, meter: &Meter) -> Result<()> {
    match crc32_of(tensor, meter)? {
        found if found == recorded => Ok(()),
        found => bail!(Damaged, "it is damaged: its CRC-32 is {found:08x}, not {recorded:08x}"),
    }
}

/// For each key, the position of the first that equals it. This is how tied tensors are found.
/// `None` equals nothing.
pub(crate) fn first_of_each<K: Hash + Eq>(keys: impl Iterator<Item = Option<K>>) -> Vec<usize> {
    let mut firsts = HashMap::new();
    let first = |(at, key): (usize, Option<K>)| key.map_or(at, |k| *firsts.entry(k).or_insert(at));
    keys.enumerate().map(first).collect()
}

/// What `dtype` becomes when a whole store is converted: only real numbers change.
pub(crate) fn converted_dtype(dtype: DType, float_dtype: Option<DType>) -> DType {
    float_dtype
        .filter(|_| matches!(dtype.kind(), DTypeKind::Float | DTypeKind::Quantized))
        .unwrap_or(dtype)
}
