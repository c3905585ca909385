//! Stores that hand out raw tensors.

use std::fmt;
use std::sync::Arc;

use super::{Fallback, Inventory, StoreMut, listing_methods};
use crate::error::Result;
use crate::storage::fork::Mutex;
use crate::tensor::RawTensor;

/// A [`StoreMut`] that hands out [`RawTensor`]s, which any number of threads can hold and write.
///
/// It keeps the mode that it was opened in. Clones share the store, which closes when the last of
/// them and of its tensors is dropped. Copies that an unmapped store makes are kept until then.
#[derive(Clone)]
pub struct RawStore {
    inventory: Arc<Inventory>,
    store: Arc<Mutex<StoreMut>>,
}

listing_methods!(RawStore);

impl RawStore {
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

    /// Like [`Store::prefetch`](crate::Store::prefetch).
    pub fn prefetch(&self) -> Result<()> {
        self.store.lock().prefetch()
    }

    /// Makes all writes so far durable, and blocks until they are.
    pub fn flush(&self) -> Result<()> {
        self.store.lock().write_and_sync()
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
        let (memory, layout, provenance) = self.store.lock().share(name, writable)?;
        Ok(RawTensor::new(memory.guarded_by(self.store.clone()), layout, provenance))
    }

    fn inventory(&self) -> &Inventory {
        &self.inventory
    }
}

impl fmt::Debug for RawStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory.describe("RawStore", f)
    }
}
