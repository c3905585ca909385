//! Steering the page cache, a tensor at a time.

use super::TensorRef;
use crate::error::Result;
use crate::storage::{Advice, Buffer, Pages, Residency, read_ahead};

/// # The page cache
///
/// These change how fast elements are read, and never what is read. They do nothing for a tensor
/// that is not backed by a file, or on platforms without such hints.
impl TensorRef<'_> {
    /// Tells the system how these bytes are about to be read. It holds for every tensor over the
    /// same pages, until other advice is given.
    pub fn advise(&self, advice: Advice) -> Result<()> {
        self.with_pages(|pages| pages.advise(advice))
    }

    /// Starts reading the elements from the disk, and returns without waiting for them. Threads
    /// read a large tensor in the background, after those given earlier, and stop only if its file
    /// is closed. A [`Blob`](crate::Blob) with a local file is told to start fetching them.
    pub fn prefetch(&self) -> Result<()> {
        if self.start_fetching() {
            return Ok(());
        }
        let grid = self.layout.grid();
        // A box that is sparse in the whole tensor may be dense in its tiles.
        if grid.is_dense() || self.buffer.skips_gaps_of(&grid) {
            return self.with_pages(read_ahead::prefetch);
        }
        let runs = grid.runs();
        self.provenance.blame(runs.offsets().try_for_each(|start| {
            let run = start..start + runs.block_bytes as u64;
            self.buffer.for_each_pages(run, &mut |pages| pages.prefetch())
        }))
    }

    /// Drops these bytes from this process's memory and from the page cache. Pages stay if they
    /// have unsaved changes, if another process maps them, or if the store is copy-on-write.
    pub fn evict(&self) -> Result<()> {
        self.with_pages(|pages| pages.evict())
    }

    /// How many of these bytes are in memory. Linux tells the truth only about files that the user
    /// owns or may write; it reports any other as wholly resident.
    pub fn residency(&self) -> Result<Residency> {
        let span = self.layout.span();
        let total_bytes = span.end - span.start;
        let (mut resident, mut stored) = (0, 0);
        self.with_pages(|pages| {
            (resident, stored) =
                (resident + pages.residency()?.resident_bytes, stored + pages.len());
            Ok(())
        })?;
        let resident_bytes = match (stored, &self.buffer) {
            (0, Buffer::Memory(_) | Buffer::Raw(_)) => total_bytes,
            // A computed tensor is as resident as what it is computed from.
            _ => {
                (u128::from(total_bytes) * u128::from(resident) / u128::from(stored.max(1))) as u64
            }
        };
        Ok(Residency { resident_bytes, total_bytes })
    }

    /// Drops these bytes from this process's memory, but leaves them in the page cache.
    pub(crate) fn release(&self) -> Result<()> {
        self.with_pages(|pages| pages.release())
    }

    fn with_pages(&self, mut act: impl FnMut(Pages<'_>) -> Result<()>) -> Result<()> {
        self.provenance.blame(self.buffer.for_each_pages_of(&self.layout.grid(), &mut act))
    }
}
