//! What stands in for a mapping: memory that is read from a file block by block as it is used, and
//! that knows which blocks have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::fork::Mutex;
use super::{Buffer, MemoryMut, RawMemory, ReadAt, VisitInput, addressable};
use crate::error::Result;

/// The unit of reading and of finding changes.
const BLOCK: usize = 4096;

/// The most that is held twice on its way to or from the file.
const CHUNK: usize = 1 << 20;

/// A copy of a range of a file. It has one holder, until [`share`](Self::share) gives that up.
pub(crate) struct FileCopy {
    blocks: Arc<Blocks>,
    shared: bool,
}

impl FileCopy {
    /// Reads nothing yet. The copy can grow by `room` bytes without moving, if the system has that
    /// much address space to spare.
    ///
    /// If the file `has_other_writers`, blocks are read afresh unless they are being written, and
    /// only the very bytes that changed are written back.
    pub fn new(
        source: Buffer<'static>,
        range: Range<u64>,
        room: u64,
        has_other_writers: bool,
    ) -> Result<Self> {
        let len = addressable(range.end - range.start)?;
        let (loaded, watched, hasher) = Default::default();
        let blocks = Blocks {
            memory: MemoryMut::zeroed_with_room(len, room)?.share(),
            start: range.start,
            has_other_writers,
            hasher,
            state: Mutex::new(State {
                source,
                len,
                loaded,
                watched,
                has_writers: false,
                fills_holes: false,
            }),
        };
        Ok(Self { blocks: Arc::new(blocks), shared: false })
    }

    /// Lends the bytes. Panics once they are shared.
    pub fn lend(&self) -> Buffer<'_> {
        assert!(!self.shared, "shared memory cannot be borrowed");
        Buffer::Raw(self.as_raw().into_read_only())
    }

    /// Lends the bytes for writing. Panics once they are shared.
    pub fn lend_mut(&mut self) -> Loan<'_> {
        assert!(!self.shared, "shared memory cannot be borrowed");
        let range = 0..self.blocks.state.lock().len;
        Loan { blocks: &self.blocks, range, exclusive: PhantomData }
    }

    /// Lets any number of holders read the bytes, and write them if `writable`. No loan can follow.
    pub fn share(&mut self, writable: bool) -> RawMemory {
        self.shared = true;
        self.blocks.state.lock().has_writers |= writable;
        if writable { self.as_raw() } else { self.as_raw().into_read_only() }
    }

    /// From now on, a block of zeros that is handed out for writing is written back even if it has
    /// not changed. It may be a hole, and nothing else would tell whether the disk has room for it.
    pub fn fill_holes(&self) {
        self.blocks.state.lock().fills_holes = true;
    }

    /// The length that the copy can grow to.
    pub fn capacity(&self) -> u64 {
        self.blocks.memory.len()
    }

    /// Follows the file, now `source`, whose range has been cut or extended with zeros to `len`.
    pub fn resize(&mut self, source: Buffer<'static>, len: usize) {
        let (Blocks { memory, .. }, mut state) = (&*self.blocks, self.blocks.state.lock());
        assert!(len as u64 <= memory.len());
        if len < state.len {
            for &block in state.loaded.range(len / BLOCK..) {
                let cut = len.max(block * BLOCK)..self.blocks.bytes_of(block).end;
                memory.store(cut.start, &[0; BLOCK][..cut.len()]);
            }
            state.loaded.split_off(&len.div_ceil(BLOCK));
            state.watched.split_off(&len.div_ceil(BLOCK));
            match state.watched.get_mut(&(len / BLOCK)).map(|last| &mut last.original) {
                Some(BlockSnapshot::Bytes(bytes)) => bytes[len % BLOCK..].fill(0),
                Some(original) => *original = BlockSnapshot::Unknown,
                None => {}
            }
        }
        (state.source, state.len) = (source, len);
    }

    /// Passes what has changed in or near `range` of the file to `write`, with its offset there.
    pub fn write_back(
        &self,
        range: Range<u64>,
        mut write: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (blocks, mut state) = (&*self.blocks, self.blocks.state.lock());
        let len = state.len;
        let within = |at: u64| at.saturating_sub(blocks.start).min(len as u64) as usize;
        let numbers = blocks_of(within(range.start)..within(range.end));
        let numbers: Vec<usize> = state.watched.range(numbers).map(|(&block, _)| block).collect();
        let mut now = Vec::new();
        for run in runs(numbers) {
            let bytes = blocks.bytes_of(run.start).start..blocks.bytes_of(run.end - 1).end;
            now.resize(bytes.len(), 0);
            blocks.memory.load(bytes.start, &mut now);
            let (mut changes, mut originals) = (Vec::<Range<usize>>::new(), Vec::new());
            for (block, now) in run.clone().zip(now.chunks(BLOCK)) {
                let (original, at) = (blocks.original(now), (block - run.start) * BLOCK);
                for change in original.changes_from(&state.watched[&block].original, now.len()) {
                    match changes.last_mut().filter(|last| last.end == at + change.start) {
                        Some(last) => last.end = at + change.end,
                        None => changes.push(at + change.start..at + change.end),
                    }
                }
                originals.push(original);
                // A write that fails may leave any mix of the two versions in the file.
                if let Some(WatchedBlock { original: old @ BlockSnapshot::Hash(_), .. }) =
                    state.watched.get_mut(&block)
                {
                    *old = BlockSnapshot::Unknown;
                }
            }
            for change in changes.into_iter().filter(|change| bytes.start + change.start < len) {
                let changed = &now[change.start..change.end.min(len - bytes.start)];
                write(blocks.start + (bytes.start + change.start) as u64, changed)?;
            }
            for (block, original) in run.zip(originals) {
                match state.watched[&block].is_pinned {
                    true => state.watched.insert(block, WatchedBlock { original, is_pinned: true }),
                    false => state.watched.remove(&block),
                };
            }
        }
        Ok(())
    }

    fn as_raw(&self) -> RawMemory {
        let len = self.blocks.state.lock().len;
        self.blocks.memory.paged_by(self.blocks.clone(), len)
    }
}

/// Sole access to some of a [`FileCopy`]'s bytes.
pub(crate) struct Loan<'a> {
    blocks: &'a Blocks,
    range: Range<usize>,
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> Loan<'a> {
    pub fn reborrow(&mut self) -> Loan<'_> {
        Loan { blocks: self.blocks, range: self.range.clone(), exclusive: PhantomData }
    }

    /// Gives up the first `len` bytes to a loan of their own.
    pub fn split_off(&mut self, len: usize) -> Self {
        let range = self.part(0..len);
        self.range.start = range.end;
        Self { blocks: self.blocks, range, exclusive: PhantomData }
    }

    /// Reads `span` in, unless that has been done.
    pub fn get(&self, span: Range<usize>) -> Result<&[u8]> {
        let range = self.part(span);
        // A block that is watched is never read again, so no neighbour's loan can change these.
        self.blocks.watch(&mut self.blocks.state.lock(), range.clone(), false)?;
        // SAFETY: the bytes are this loan's alone, and it is borrowed.
        Ok(unsafe { self.blocks.memory.part(range).as_ref() })
    }

    /// Like [`get`](Self::get), for writing.
    pub fn into_mut(self, span: Range<usize>) -> Result<&'a mut [u8]> {
        self.get(span.clone())?;
        // SAFETY: the memory is writable, the bytes are this loan's alone, and it is used up.
        Ok(unsafe { self.blocks.memory.part(self.part(span)).as_mut() })
    }

    fn part(&self, span: Range<usize>) -> Range<usize> {
        assert!(span.start <= span.end && span.end <= self.range.len());
        self.range.start + span.start..self.range.start + span.end
    }
}

/// The part of a [`FileCopy`] that its holders share.
pub(super) struct Blocks {
    /// Zero wherever no block has been loaded.
    memory: RawMemory,
    /// Where in the source the copy starts.
    start: u64,
    has_other_writers: bool,
    /// A collision would lose a write, so this is a keyed SipHash. Faster hashes collide far more
    /// often on some changes, such as inverting two words.
    hasher: RandomState,
    state: Mutex<State>,
}

struct State {
    source: Buffer<'static>,
    len: usize,
    loaded: BTreeSet<usize>,
    /// The loaded blocks that may have been written.
    watched: BTreeMap<usize, WatchedBlock>,
    /// Whether any holder may write. All holders have the same addresses, so any pointer may then be
    /// written through.
    has_writers: bool,
    /// See [`FileCopy::fill_holes`].
    fills_holes: bool,
}

struct WatchedBlock {
    original: BlockSnapshot,
    /// Whether a pointer to the block was handed out, which keeps it watched after a write-back.
    is_pinned: bool,
}

/// What a block held when it last matched the file. A write through a pointer leaves no other trace.
enum BlockSnapshot {
    Hash(u64),
    Bytes(Box<[u8]>),
    /// The whole block counts as changed.
    Unknown,
}

impl BlockSnapshot {
    /// Where a block of `len` bytes differs between two versions.
    fn changes_from(&self, old: &Self, len: usize) -> Vec<Range<usize>> {
        match (old, self) {
            (Self::Bytes(old), Self::Bytes(new)) => differences(old, new),
            (Self::Hash(old), Self::Hash(new)) if old == new => Vec::new(),
            _ => std::iter::once(0..len).collect(),
        }
    }
}

impl Blocks {
    /// Copies bytes out: from memory where that is up to date, and otherwise from the source.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (range, state) = (offset..offset + out.len(), self.state.lock());
        let in_memory = match self.has_other_writers {
            true => runs(state.watched.range(blocks_of(range.clone())).map(|(&block, _)| block)),
            false => runs(state.loaded.range(blocks_of(range.clone())).copied()),
        };
        let source = state.source.clone();
        drop(state);
        let mut next = offset;
        let in_memory = in_memory.into_iter().map(|run| run.start * BLOCK..run.end * BLOCK);
        for run in in_memory.chain(std::iter::once(range.end..range.end)) {
            let (start, end) = (run.start.max(offset), run.end.min(range.end));
            if next < start {
                let gap = &mut out[next - offset..start - offset];
                source.reader()?.read_at(self.start + next as u64, gap)?;
            }
            self.memory.load(start, &mut out[start - offset..end - offset]);
            next = end;
        }
        Ok(())
    }

    pub fn visit_source(&self, range: Range<u64>, visit: VisitInput<'_>) -> Result<()> {
        let source = self.state.lock().source.clone();
        visit(&source, self.start + range.start..self.start + range.end)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // Under the lock, so that no write-back comes between and stops watching.
        let mut state = self.state.lock();
        self.watch(&mut state, offset..offset + bytes.len(), false)?;
        self.memory.store(offset, bytes);
        Ok(())
    }

    /// Readies `range` to be reached through a pointer, for as long as the copy lives.
    pub fn expose(&self, range: Range<usize>) -> Result<()> {
        let mut state = self.state.lock();
        match state.has_writers {
            true => self.watch(&mut state, range, true),
            false => self.load(&mut state, range),
        }
    }

    /// Readies `range` to be borrowed, with what others have written to the file by now.
    pub fn refresh(&self, range: Range<usize>) -> Result<()> {
        let mut state = self.state.lock();
        self.reload_unwatched(&state, range.clone())?;
        self.load(&mut state, range)
    }

    fn reload_unwatched(&self, state: &State, range: Range<usize>) -> Result<()> {
        if !self.has_other_writers {
            return Ok(());
        }
        let loaded = state.loaded.range(blocks_of(range)).copied();
        for run in runs(loaded.filter(|block| !state.watched.contains_key(block))) {
            let (start, end) = (run.start * BLOCK, state.len.min(run.end * BLOCK));
            let source = state.source.reader()?;
            let new = source.read_vec(self.start + start as u64, (end - start) as u64)?;
            // Bytes that have not changed may be borrowed, so they must not even be rewritten.
            for change in differences(&self.memory.read_vec(start as u64, new.len() as u64)?, &new)
            {
                self.memory.store(start + change.start, &new[change]);
            }
        }
        Ok(())
    }

    fn load(&self, state: &mut State, range: Range<usize>) -> Result<()> {
        for run in runs(blocks_of(range).filter(|block| !state.loaded.contains(block))) {
            let bytes = run.start * BLOCK..state.len.min(run.end * BLOCK);
            let offset = self.start + bytes.start as u64;
            // SAFETY: nobody is given a block before it is loaded, and the lock is held.
            let out = unsafe { self.memory.part(bytes).as_mut() };
            state.source.reader()?.read_at(offset, out).inspect_err(|_| out.fill(0))?;
            state.loaded.extend(run);
        }
        Ok(())
    }

    fn watch(&self, state: &mut State, range: Range<usize>, is_pinned: bool) -> Result<()> {
        self.reload_unwatched(state, range.clone())?;
        self.load(state, range.clone())?;
        // Writing a whole block could undo another writer's rows.
        let fills_holes = state.fills_holes && !self.has_other_writers;
        for block in blocks_of(range) {
            let watch = state.watched.entry(block).or_insert_with(|| {
                // SAFETY: nobody writes a block that is not watched, and the lock is held.
                let bytes = unsafe { self.memory.part(self.bytes_of(block)).as_ref() };
                let original = match fills_holes && bytes.iter().all(|&byte| byte == 0) {
                    true => BlockSnapshot::Unknown,
                    false => self.original(bytes),
                };
                WatchedBlock { original, is_pinned }
            });
            watch.is_pinned |= is_pinned;
        }
        Ok(())
    }

    fn original(&self, block: &[u8]) -> BlockSnapshot {
        match self.has_other_writers {
            true => BlockSnapshot::Bytes(block.into()),
            false => BlockSnapshot::Hash(self.hasher.hash_one(block)),
        }
    }

    /// A block's place in memory. It does not depend on the copy's length, so it outlasts growth.
    fn bytes_of(&self, block: usize) -> Range<usize> {
        block * BLOCK..((block + 1) * BLOCK).min(self.memory.len() as usize)
    }
}

fn blocks_of(bytes: Range<usize>) -> Range<usize> {
    if bytes.is_empty() { 0..0 } else { bytes.start / BLOCK..bytes.end.div_ceil(BLOCK) }
}

/// Joins rising numbers of blocks into runs of at most a [`CHUNK`].
fn runs(blocks: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    consecutive(blocks, CHUNK / BLOCK)
}

fn differences(old: &[u8], new: &[u8]) -> Vec<Range<usize>> {
    let blocks = old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate();
    let changed = blocks.filter(|(_, (old, new))| old != new).flat_map(|(block, (old, new))| {
        (0..old.len()).filter(move |&at| old[at] != new[at]).map(move |at| block * BLOCK + at)
    });
    consecutive(changed, usize::MAX)
}

fn consecutive(numbers: impl IntoIterator<Item = usize>, longest: usize) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for number in numbers {
        match runs.last_mut().filter(|run| run.end == number && run.len() < longest) {
            Some(run) => run.end += 1,
            None => runs.push(number..number + 1),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;
    use crate::storage::Memory;

    fn copy_of(file: &[u8]) -> FileCopy {
        let source = Buffer::Memory(Memory::from_vec(file.to_vec()));
        FileCopy::new(source, 0..file.len() as u64, 0, false).unwrap()
    }

    /// Where a write-back writes.
    fn written(copy: &FileCopy) -> Vec<(u64, usize)> {
        let mut writes = Vec::new();
        let write = |offset, bytes: &[u8]| {
            writes.push((offset, bytes.len()));
            Ok(())
        };
        copy.write_back(0..u64::MAX, write).unwrap();
        writes
    }

    #[test]
    fn a_change_that_is_undone_after_a_failed_write_is_written() {
        let mut copy = copy_of(&[1; 8]);
        copy.lend_mut().into_mut(0..8).unwrap().fill(2);
        assert!(copy.write_back(0..8, |_, _| Err(error!(Io, "half of it was written"))).is_err());
        copy.lend_mut().into_mut(0..8).unwrap().fill(1);
        assert_eq!(written(&copy), [(0, 8)]);
    }

    #[test]
    fn only_the_holes_that_were_lent_are_filled() {
        let mut copy = copy_of(&[[1; BLOCK], [0; BLOCK], [0; BLOCK]].concat());
        copy.lend_mut().into_mut(0..2 * BLOCK).unwrap();
        assert_eq!(written(&copy), []);
        copy.fill_holes();
        copy.lend_mut().into_mut(0..2 * BLOCK).unwrap();
        assert_eq!(written(&copy), [(BLOCK as u64, BLOCK)]);
    }
}
