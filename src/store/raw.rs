//! Stores that hand out raw tensors.

use std::fmt;
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::Arc;

use super::{Fallback, Inventory, OpenOptions, StoreMut, listing_methods};
use crate::error::{Result, error};
use crate::format::TensorSpec;
use crate::storage::fork::Mutex;
use crate::tensor::{RawTensor, WholeRows};

/// A [`StoreMut`] that hands out [`RawTensor`]s, which any number of threads can hold and write.
///
/// It keeps the mode that it was opened in. Clones share the store, which closes when the last of
/// them and of its tensors is dropped. Copies that an unmapped store makes are kept until then.
///
/// Its tensors stay valid, and go on writing to the file, when it [grows](Self::resize).
#[derive(Clone)]
pub struct RawStore {
    inventory: Arc<Inventory>,
    store: Arc<Mutex<StoreMut>>,
}

listing_methods!(RawStore);

impl RawStore {
    /// Opens and maps a store in update mode, as one of any number of writers that each write their
    /// own rows. See [`OpenOptions::live`].
    ///
    /// # Safety
    ///
    /// Nothing that bypasses this crate's locks truncates the files.
    #[allow(unsafe_code)]
    pub unsafe fn open_live(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the bytes are only ever reached through raw tensors, which tolerate writes.
        unsafe { OpenOptions::new().live().open_mut(path.as_ref()) }.map(Self::new)
    }

    pub(super) fn new(store: StoreMut) -> Self {
        Self { inventory: store.store.inventory.clone(), store: Arc::new(Mutex::new(store)) }
    }

    /// The tensor called `name`, read-only. It sees every write.
    pub fn tensor(&self, name: &str) -> Result<RawTensor> {
        self.share(name, false)
    }

    /// The tensor called `name`, writable. It touches the disk as [`StoreMut::tensor_mut`] does.
    pub fn tensor_mut(&self, name: &str) -> Result<RawTensor> {
        self.share(name, true)
    }

    /// Like [`tensor_mut`](Self::tensor_mut), for writing rows so that readers get them whole. The
    /// store must be mapped. It opens or creates a hidden file.
    pub fn whole_rows(&self, name: &str) -> Result<WholeRows> {
        let mut store = self.store.lock();
        let (inventory, index) = (store.store.inventory.clone(), store.inventory().lookup(name)?);
        if !store.writes_back() || store.regions.mapping(inventory.catalog.file(index)).is_none() {
            let error = error!(Unsupported, "whole rows are written only through a shared mapping");
            return Err(inventory.blame(index, error));
        }
        let tensor = store.share(index, true, || self.store.clone())?;
        drop(store);
        inventory.whole_rows(index, tensor)
    }

    /// Like [`StoreMut::resize`]. It fails with [`Locked`](crate::ErrorKind::Locked) if it would
    /// move or cut the bytes of a tensor of which any part is still held. Tensors that were taken
    /// before keep their shape.
    pub fn resize(&mut self, name: &str, rows: usize) -> Result<()> {
        let resized = self.store.lock().resize(name, rows);
        self.refresh();
        resized
    }

    /// Like [`StoreMut::add`], and refused as [`resize`](Self::resize) is.
    pub fn add(&mut self, spec: TensorSpec) -> Result<()> {
        let added = self.store.lock().add(spec);
        self.refresh();
        added
    }

    /// Brings the [contents](#contents) that this clone lists up to date, after another has resized
    /// or added a tensor. The tensors that it hands out always are.
    pub fn refresh(&mut self) {
        self.inventory = self.store.lock().store.inventory.clone();
    }

    /// Like [`Store::prefetch`](crate::Store::prefetch).
    pub fn prefetch(&self) -> Result<()> {
        self.store.lock().prefetch()
    }

    /// Makes all writes so far durable, and blocks until they are.
    pub fn flush(&self) -> Result<()> {
        self.store.lock().write_and_sync()
    }

    /// Like [`StoreMut::flush_rows`].
    pub fn flush_rows(&self, name: &str, rows: impl RangeBounds<usize>) -> Result<()> {
        self.store.lock().flush_rows(name, rows)
    }

    /// Whether writes reach the file, as they do in update mode.
    pub fn writes_back(&self) -> bool {
        self.store.lock().writes_back()
    }

    /// Why the store, or a shard of it, is not mapped.
    pub fn fallback(&self) -> Option<Fallback> {
        self.store.lock().fallback()
    }

    fn share(&self, name: &str, writable: bool) -> Result<RawTensor> {
        let mut store = self.store.lock();
        let index = store.inventory().lookup(name)?;
        store.share(index, writable, || self.store.clone())
    }

    pub(crate) fn inventory(&self) -> &Arc<Inventory> {
        &self.inventory
    }
}

impl fmt::Debug for RawStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory.describe("RawStore", f)
    }
}
