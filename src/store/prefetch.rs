//! Reading a whole store ahead of its use.

use super::regions::Key;
use super::{Store, StoreMut};
use crate::error::Result;
use crate::kernel::pool;
use crate::storage::{Pages, read_ahead_budget};
use crate::tensor;

impl Store {
    /// Starts reading the store's files from the disk, in order, for a caller that will view every
    /// tensor. Threads do it in the background, and stop once the store and its tensors are gone.
    ///
    /// It reads at most half as much as there is memory on Linux, and 4 GiB elsewhere. With
    /// [one thread](crate::set_threads), or other than on Linux, it blocks until the system has
    /// taken the last request.
    pub fn prefetch(&self) -> Result<()> {
        prefetch_files(self.files()).map_err(|error| error.in_file(self.path()))
    }

    /// Keeps the disk busy while tensors are being copied.
    pub(super) fn prefetch_for_copying(&self) {
        if pool::threads() > 1 {
            let _only_a_hint = prefetch_files(self.files());
        }
    }

    fn files(&self) -> impl Iterator<Item = Pages<'_>> {
        self.parts.iter().filter_map(|part| part.buffer.all_pages())
    }
}

impl StoreMut {
    /// Like [`Store::prefetch`].
    pub fn prefetch(&self) -> Result<()> {
        let files = self.store.parts.iter().enumerate().filter_map(|(file, part)| {
            match self.regions.loaded.get(&Key::Mapped { file }) {
                Some(region) => region.memory.pages(),
                None => part.buffer.all_pages(),
            }
        });
        prefetch_files(files).map_err(|error| error.in_file(self.path()))
    }
}

fn prefetch_files<'a>(mut files: impl Iterator<Item = Pages<'a>>) -> Result<()> {
    let mut budget = read_ahead_budget();
    files.try_for_each(|file| {
        let len = file.len().min(budget);
        budget -= len;
        tensor::prefetch(file.part(0..len))
    })
}
