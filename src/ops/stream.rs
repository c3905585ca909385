//! One pass over a store, within a budget of memory.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use crate::dtype::DType;
use crate::error::Result;
use crate::format::Catalog;
use crate::storage::remote::Held;
use crate::storage::{Buffer, Footprint};
use crate::store::{Inventory, RawStore, Store};
use crate::tensor::ahead::{
    MOST_AHEAD_BYTES, ReadAhead, STEP_BYTES, Section, Sections, remote_bytes,
};
use crate::tensor::{Layout, Provenance, Tensor};

/// What may be cached beside the window: the rest of the huge page at each of its ends, and the
/// kernel's own read-ahead after it.
const OVERREAD_BYTES: u64 = STEP_BYTES + STEP_BYTES / 2;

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
    /// The entries in file order. Sections are numbered by their position here.
    order: Arc<[usize]>,
    yielded: usize,
    unseen: Sections,
    /// Sections that are in use or will be soon, and the bytes of all those before them.
    held: VecDeque<Section>,
    released_bytes: u64,
    /// The most that may be held.
    window: u64,
    ahead: ReadAhead,
    /// Remote bytes that have no local file to go to, each with the position at which they end.
    remote: VecDeque<(u64, Held)>,
    footprint: Footprint,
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
            unseen: Sections::new(stored),
            held: VecDeque::new(),
            released_bytes: 0,
            window: (budget - OVERREAD_BYTES.min(budget / 2)).min(MOST_AHEAD_BYTES),
            ahead: ReadAhead::default(),
            remote: VecDeque::new(),
            footprint: Footprint::default(),
        }
    }

    /// Moves the window so that it starts with the tensor at `number`.
    fn move_to(&mut self, number: usize) {
        let passed = self.held.partition_point(|section| section.number < number);
        let passed: Vec<_> = self.held.drain(..passed).collect();
        self.released_bytes += passed.iter().map(Section::byte_len).sum::<u64>();
        self.ahead.cancel_before(self.released_bytes);
        self.remote.retain(|&(end, _)| end > self.released_bytes);

        // Holding comes before releasing, so that pages that neighbours share are read only once.
        let steps = self.fill_window(number);
        for section in passed {
            section.for_each_pages(|pages| self.footprint.release(&pages, number - 1, 0));
        }
        steps.iter().for_each(|(position, sections)| self.ahead.request(*position, sections));
        if !steps.is_empty() {
            let remote = remote_bytes(steps.iter().flat_map(|(_, sections)| sections));
            self.remote.push_back((self.unseen.position(), remote.read_ahead()));
        }

        // If the caller skipped a tensor that was on its way, it would arrive after its eviction.
        let (held, mut bytes) = (&*self.held.make_contiguous(), 0);
        let current = held.iter().take_while(|section| {
            bytes += section.byte_len();
            section.number == number && bytes <= self.window
        });
        self.ahead.wait_for(&held[..current.count()]);
    }

    /// Holds all of the tensor at `number`, and what fits after it. Gives the new sections that are
    /// within the window, in steps, each with its position.
    fn fill_window(&mut self, number: usize) -> Vec<(u64, Vec<Section>)> {
        let (mut steps, step) = (Vec::new(), (self.window / 2).clamp(1, STEP_BYTES));
        // Waiting until half is free makes for fewer and larger requests.
        let has_enough = self.unseen.position() - self.released_bytes > self.window / 2;
        if has_enough && self.unseen.peek().is_none_or(|(next, _)| next > number) {
            return steps;
        }
        while let Some((next, _)) = self.unseen.peek() {
            let position = self.unseen.position();
            let fits = position + step <= self.released_bytes + self.window;
            let sections = match fits {
                true => self.unseen.take_bytes(step),
                false if next <= number => Vec::from_iter(self.unseen.take_blocks(usize::MAX)),
                false => break,
            };
            for section in &sections {
                section.for_each_pages(|pages| self.footprint.hold(&pages, section.number));
            }
            self.held.extend(sections.iter().cloned());
            steps.extend(fits.then_some((position, sections)));
        }
        steps
    }

    fn release_all(&mut self) {
        self.ahead = ReadAhead::default();
        self.remote.clear();
        for section in self.held.drain(..) {
            section.for_each_pages(|pages| self.footprint.release(&pages, usize::MAX, STEP_BYTES));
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
            self.release_all();
            return None;
        };
        self.move_to(self.yielded);
        self.yielded += 1;
        Some((self.tensor_at)(index).map(|it| (self.inventory.catalog.name(index).to_owned(), it)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.order.len() - self.yielded;
        (left, Some(left))
    }
}

impl ExactSizeIterator for Stream {}

impl Drop for Stream {
    fn drop(&mut self) {
        self.release_all();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory.describe("Stream", f)
    }
}
