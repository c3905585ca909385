//! One pass over a store, within a budget of memory.

use std::fmt;
use std::sync::Arc;

use crate::dtype::DType;
use crate::error::Result;
use crate::format::Catalog;
use crate::storage::Buffer;
use crate::store::{Inventory, RawStore, Store};
use crate::tensor::window::Window;
use crate::tensor::{Layout, Provenance, Tensor};

impl Store {
    /// Every tensor with its name, in file order, read ahead and released behind.
    ///
    /// The tensor last yielded and those that are read ahead take about `budget` bytes of memory and
    /// page cache at most, or a few megabytes if it is smaller. A larger tensor still comes. Asking
    /// for the next one unmaps the last and evicts it, but for pages that were cached before or that
    /// others have mapped. It stays valid, and is read from the disk again if it is used.
    ///
    /// Nothing is copied. `next` may block on the disk, and dropping the stream stops the reading.
    /// Only Linux evicts, and only from files that the user owns or may write.
    ///
    /// ```
    /// use tensorfile::{Store, Tensor};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// tensorfile::save(&path, [("w", Tensor::from_vec(vec![1f32, 2.0], &[2])?)])?;
    /// for named in Store::open_unmapped(&path)?.stream(1 << 30) {
    ///     let (name, tensor) = named?;
    ///     assert_eq!((name.as_str(), tensor.to_vec::<f32>()?), ("w", vec![1.0, 2.0]));
    /// }
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn stream(&self, budget: u64) -> Stream {
        let (store, unverified) = (self.clone(), self.unverified());
        let stored = move |index| unverified.stored_at(index);
        let contents = (self.inventory(), self.stored().parts().len());
        Stream::new(contents, budget, move |index| store.tensor_at(index), stored)
    }

    /// What reading an entry reads: the tensor itself, unless it is decoded whole from other bytes.
    fn stored_at(&self, index: usize) -> Result<Tensor> {
        let tensor = self.tensor_at(index)?;
        let Buffer::Deferred(_) = tensor.buffer() else { return Ok(tensor) };
        let (stored, file) = (self.catalog().entry(index).stored, self.catalog().file(index));
        let len = crate::storage::addressable(stored.end - stored.start)?;
        let layout = Layout::contiguous(DType::U8, &[len])?.at(stored.start);
        Ok(Tensor::new(self.parts()[file].buffer.clone(), layout, Provenance::default()))
    }
}

impl RawStore {
    /// Like [`Store::stream`]. Pages that have been written are kept.
    pub fn stream(&self, budget: u64) -> Stream {
        let store = self.clone();
        let tensor = move |index| {
            Ok(store.tensor(store.inventory().catalog.name(index))?.as_tensor().clone())
        };
        Stream::new((self.inventory(), usize::MAX), budget, tensor.clone(), tensor)
    }
}

/// A store's tensors in file order, each with its name. See [`Store::stream`].
pub struct Stream {
    inventory: Arc<Inventory>,
    tensor_at: Box<dyn Fn(usize) -> Result<Tensor> + Send + Sync>,
    /// The entries in file order. The window numbers them by their position here.
    order: Arc<[usize]>,
    yielded: usize,
    window: Window,
}

impl Stream {
    fn new(
        (inventory, files): (&Arc<Inventory>, usize),
        budget: u64,
        tensor_at: impl Fn(usize) -> Result<Tensor> + Send + Sync + 'static,
        stored_at: impl Fn(usize) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let order = file_order(&inventory.catalog, files);
        let entries = order.clone();
        // A tensor that cannot be had gives its error in its turn.
        let stored =
            (0..order.len()).filter_map(move |at| Some((at, stored_at(entries[at]).ok()?)));
        Self {
            inventory: inventory.clone(),
            tensor_at: Box::new(tensor_at),
            order,
            yielded: 0,
            window: Window::new(stored, budget),
        }
    }
}

/// The entries by file and offset. One that is in none of the first `files` is computed from others,
/// and is listed where they were, so it follows the entry before it.
fn file_order(catalog: &Catalog, files: usize) -> Arc<[usize]> {
    let places = (0..catalog.len()).scan((0, 0), |place, index| {
        if catalog.file(index) < files {
            *place = (catalog.file(index), catalog.entry(index).stored.start);
        }
        Some((*place, index))
    });
    let mut places: Vec<_> = places.collect();
    places.sort_unstable();
    places.into_iter().map(|(_, index)| index).collect()
}

impl Iterator for Stream {
    type Item = Result<(String, Tensor)>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(&index) = self.order.get(self.yielded) else {
            self.window.release_all();
            return None;
        };
        self.window.move_to(self.yielded);
        self.yielded += 1;
        Some((self.tensor_at)(index).map(|it| (self.inventory.catalog.name(index).to_owned(), it)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.order.len() - self.yielded;
        (left, Some(left))
    }
}

impl ExactSizeIterator for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory.describe("Stream", f)
    }
}
