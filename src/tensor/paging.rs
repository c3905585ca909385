//! Steering the page cache, a tensor at a time.

use super::{TensorRef, fetch};
use crate::error::Result;
use crate::kernel::pool;
use crate::storage::{Advice, Buffer, HugeFaults, Pages, Residency};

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
    /// is closed.
    pub fn prefetch(&self) -> Result<()> {
        self.prefetch_with(prefetch)
    }

    /// Like [`prefetch`](Self::prefetch), with no thread and no page beside the elements' own.
    pub(crate) fn prefetch_exactly(&self) -> Result<()> {
        self.prefetch_with(|pages| pages.prefetch())
    }

    /// Whether the lowest byte would have to come from the disk.
    pub(crate) fn starts_cold(&self) -> bool {
        self.buffer.pages(self.layout.span()).is_some_and(|pages| pages.start_cold())
    }

    fn prefetch_with(&self, if_dense: fn(Pages<'_>) -> Result<()>) -> Result<()> {
        let grid = self.layout.grid();
        if fetch::is_dense(&grid) {
            return self.with_pages(if_dense);
        }
        let runs = grid.runs();
        let run = |start| self.buffer.pages(start..start + runs.block_bytes as u64);
        self.provenance.blame(runs.offsets().map_while(run).try_for_each(|pages| pages.prefetch()))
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
        match (self.buffer.pages(span), &self.buffer) {
            (Some(pages), _) => self.provenance.blame(pages.residency()),
            (None, Buffer::Memory(_) | Buffer::Raw(_)) => {
                Ok(Residency { resident_bytes: total_bytes, total_bytes })
            }
            (None, _) => Ok(Residency { resident_bytes: 0, total_bytes }),
        }
    }

    /// Drops these bytes from this process's memory, but leaves them in the page cache.
    pub(crate) fn release(&self) -> Result<()> {
        self.with_pages(|pages| pages.release())
    }

    fn with_pages(&self, act: impl FnOnce(Pages<'_>) -> Result<()>) -> Result<()> {
        self.provenance.blame(self.buffer.pages(self.layout.span()).map_or(Ok(()), act))
    }
}

/// Starts reading pages that will all be needed.
pub(crate) fn prefetch(pages: Pages<'_>) -> Result<()> {
    const STEP_BYTES: usize = 2 * fetch::BULK_BYTES;
    if pages.len() < fetch::BULK_BYTES as u64 {
        return pages.prefetch();
    }
    // Asking about every page would take a tenth as long as reading a cached file.
    let seems_cold = |step: &Pages<'_>| step.steps(STEP_BYTES / 4).any(|part| part.seem_cold());
    let mut steps = pages.steps(STEP_BYTES).filter(seems_cold).peekable();
    if steps.peek().is_none() {
        return Ok(());
    }
    // A caller who overtook the threads would read small pages, and then stay ahead of them.
    let huge_faults = (pool::threads() > 1).then(|| HugeFaults::begin(&pages)).flatten();
    steps.try_for_each(|step| {
        let is_queued = step.read_in_later().is_some_and(pool::in_background);
        if is_queued { Ok(()) } else { step.prefetch() }
    })?;
    huge_faults.map(|until_the_last_step| pool::in_background(|| drop(until_the_last_step)));
    Ok(())
}
