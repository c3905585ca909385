//! Reading a whole store ahead of its use.

use super::{Store, StoreMut};
use crate::error::Result;
use crate::kernel::pool;
use crate::storage::remote::Wanted;
use crate::storage::{Buffer, Pages, read_ahead};

impl Store {
    /// Starts reading the store's files from the disk, in order, for a caller that will view every
    /// tensor. Threads do it in the background, and stop once the store and its tensors are gone.
    ///
    /// It reads at most half as much as there is memory on Linux, and 4 GiB elsewhere. With
    /// [one thread](crate::set_threads), or other than on Linux, it blocks until the system has
    /// taken the last request.
    ///
    /// A [`Blob`](crate::Blob) with a local file is told to start fetching all of its bytes.
    pub fn prefetch(&self) -> Result<()> {
        self.start_fetching();
        self.prefetch_local()
    }

    fn start_fetching(&self) {
        let remote = self.parts.iter().filter(|part| matches!(part.buffer, Buffer::Remote(_)));
        Wanted::of(|wanted| remote.for_each(|it| wanted.add(&it.buffer, 0..u64::MAX))).prefetch();
    }

    fn prefetch_local(&self) -> Result<()> {
        let mut prefetch = read_ahead::prefetcher();
        let started = self.files().iter().try_for_each(|part| whole(&part.buffer, &mut prefetch));
        started.map_err(|error| error.in_file(self.path()))
    }

    /// Adds the remote bytes that reading or checking an entry takes.
    pub(crate) fn want(&self, index: usize, wanted: &mut Wanted) {
        // In a zip, a checksum covers more than the elements.
        if self.catalog().checksum(index).is_some() {
            let stored = self.catalog().entry(index).stored;
            wanted.add(&self.parts[self.catalog().file(index)].buffer, stored);
        }
        if let Ok(tensor) = self.unverified().tensor_at(index) {
            tensor.want(wanted);
        }
    }

    /// The same store, whose tensors can be had for reading ahead without being read and checked.
    pub(crate) fn unverified(&self) -> Self {
        Self { verified: None, ..self.clone() }
    }

    /// Keeps the disk busy while tensors are being copied.
    pub(super) fn prefetch_for_copying(&self) {
        if pool::threads() > 1 {
            let _only_a_hint = self.prefetch_local();
        }
    }
}

impl StoreMut {
    /// Like [`Store::prefetch`].
    pub fn prefetch(&self) -> Result<()> {
        self.store.start_fetching();
        let mut prefetch = read_ahead::prefetcher();
        let started = self.store.parts.iter().enumerate().try_for_each(|(file, part)| {
            match self.regions.mapping(file) {
                Some(memory) => memory.pages().map_or(Ok(()), &mut prefetch),
                None => whole(&part.buffer, &mut prefetch),
            }
        });
        started.map_err(|error| error.in_file(self.path()))
    }
}

fn whole(buffer: &Buffer<'_>, visit: &mut dyn FnMut(Pages<'_>) -> Result<()>) -> Result<()> {
    match buffer {
        // Asking its length would decode it.
        Buffer::Deferred(_) => Ok(()),
        // Reading ahead would fill the page cache with the holes of its local file.
        Buffer::Remote(_) => Ok(()),
        _ => buffer.for_each_pages(0..buffer.reader()?.len(), visit),
    }
}
