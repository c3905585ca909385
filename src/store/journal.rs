//! Changing a safetensors file in place, through a journal at its end.

use std::ops::Range;

use crc32fast::Hasher;

use super::{Meter, recover};
use crate::error::Result;
use crate::format::safetensors::journal::{Journal, Trailer};
use crate::kernel;
use crate::storage::{DiskFile, ReadAt};

/// The most that is held at once on its way to the journal.
const CHUNK: u64 = 4 << 20;

/// Writes a journal that gives the file `new_len` and new bytes in `extents`, which `fill` supplies
/// in that order. If this fails, the file is as it was.
pub(super) fn seal<'f>(
    file: &'f DiskFile,
    new_len: u64,
    extents: Vec<Range<u64>>,
    meter: Meter,
    fill: impl FnOnce(&mut Payload<'_>) -> Result<()>,
) -> Result<Sealed<'f>> {
    let trailer = Trailer::new(file.file().len(), new_len, &extents)?;
    let journaled = begin(file, &trailer, &extents).and_then(|holds_room| {
        let mut payload = Payload { file, next: trailer.start, hasher: Hasher::new(), meter };
        fill(&mut payload)?;
        file.write_at(payload.next, &trailer.seal(payload.hasher, &extents)).map(|()| holds_room)
    });
    let holds_room = journaled.inspect_err(|_| {
        let _left_for_the_next_writer = recover::cut(file, trailer.old_len);
    })?;
    Ok(Sealed { file, trailer, extents, holds_room })
}

/// A journal that readers follow, whether or not it is durable yet.
pub(super) struct Sealed<'f> {
    file: &'f DiskFile,
    trailer: Trailer,
    extents: Vec<Range<u64>>,
    holds_room: bool,
}

impl Sealed<'_> {
    /// Makes the journal durable, carries it out and removes it.
    pub fn apply(self) -> Result<()> {
        let Self { file, trailer, extents, holds_room } = self;
        let apply = || {
            file.sync()?;
            if holds_room {
                // This frees the blocks past the end, for the writes that follow.
                file.set_len(trailer.file_len())?;
            }
            recover::apply(file, &Journal::new(trailer, extents)?)
        };
        apply().map_err(|error| {
            error.committed_as("the change is committed and `repair` will finish it")
        })
    }
}

/// Marks the tail as ours before anything else is there, and finds out now if the disk is full.
///
/// Where overwriting takes new blocks that cannot be reserved, as on Btrfs, as many are held past
/// the end of the file instead. Says whether any are.
fn begin(file: &DiskFile, trailer: &Trailer, extents: &[Range<u64>]) -> Result<bool> {
    const BLOCK: u64 = 4096;
    let (offset, bytes) = trailer.encode();
    file.write_at(offset, &bytes)?;
    file.sync()?;
    let end = trailer.file_len();
    file.reserve(trailer.start..end)?;

    // Cutting the journal off clears the rest of the last block.
    let last_block = trailer.new_len..trailer.new_len.next_multiple_of(BLOCK);
    let mut room = 0;
    for range in extents.iter().chain([&last_block]) {
        if !file.reserve_overwrite(range.clone())? {
            room += range.end - range.start + 2 * BLOCK;
        }
    }
    Ok(room > 0 && file.reserve(end..end + room)?)
}

/// The journal's payload as it is written.
pub(super) struct Payload<'f> {
    file: &'f DiskFile,
    next: u64,
    hasher: Hasher,
    meter: Meter,
}

impl Payload<'_> {
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.combine(&kernel::crc32(bytes));
        self.file.write_at(self.next, bytes)?;
        self.next += bytes.len() as u64;
        self.meter.advance(bytes.len() as u64)
    }

    pub fn push_stored(&mut self, range: Range<u64>) -> Result<()> {
        let mut starts = range.clone().step_by(CHUNK as usize);
        starts.try_for_each(|start| {
            self.push(&self.file.file().read_vec(start, CHUNK.min(range.end - start))?)
        })
    }

    pub fn push_zeros(&mut self, len: u64) -> Result<()> {
        let zeros = crate::storage::zeroed_vec(len.min(CHUNK) as usize)?;
        let mut starts = (0..len).step_by(CHUNK as usize);
        starts.try_for_each(|start| self.push(&zeros[..CHUNK.min(len - start) as usize]))
    }
}
