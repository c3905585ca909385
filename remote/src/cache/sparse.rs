//! One cached file: its bytes in a sparse file, and the record of which blocks are there.
//!
//! The record is a [`Header`], and then a slot for each block: zero, or the block's CRC-32 and a tag
//! that says why the block can be believed. A tag is a hash of the slot and of a salt:
//!
//! - The *synced* salt is used only after the data has been synced.
//! - The *written* salt also depends on this boot and this mount, so it lapses when the page cache
//!   is lost. Fetching uses it, and so never waits for the disk.
//!
//! Both depend on the header's epoch, which is replaced when the data file may have been changed by
//! anyone else. We tell that from its time of modification, which every write of ours sets back.
//! A block whose tag has lapsed is checked against its CRC before it is used or fetched again.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::locks::{Guard, Locks, REGION_LEN};
use super::{Key, lock, os, poll, random};

/// The unit in which bytes are fetched and recorded.
pub(super) const BLOCK: u64 = 8 << 10;

/// The locks of the blocks, and then that of the header.
const ALL_BLOCKS: Range<u64> = 0..REGION_LEN - 1;
const HEADER: Range<u64> = REGION_LEN - 1..REGION_LEN;

pub(super) const LONGEST_FILE: u64 = ALL_BLOCKS.end * BLOCK;

/// After this long the system has written a file back by itself, so that a sync is quick.
const WRITEBACK_DELAY: Duration = Duration::from_secs(60);

/// How many slots are read at once.
const SLOTS_AT_ONCE: u64 = 8 << 10;

/// How many blocks are read or recorded at once.
const BLOCKS_AT_ONCE: u64 = 128;

#[derive(Clone, Copy)]
struct Header {
    epoch: u64,
    /// The data file's time of modification, in seconds, while nobody is writing it.
    stamp: u32,
}

impl Header {
    const MAGIC: &[u8; 8] = b"TFBLOCK1";
    const LEN: usize = 24;

    fn read(record: &File) -> io::Result<Option<Self>> {
        let mut bytes = [0; Self::LEN];
        read_or_zero(record, 0, &mut bytes)?;
        let epoch = u64::from_le_bytes(bytes[8..16].try_into().expect("eight bytes"));
        let stamp = u32::from_le_bytes(bytes[16..20].try_into().expect("four bytes"));
        Ok(Some(Self { epoch, stamp }).filter(|header| header.to_bytes() == bytes))
    }

    fn to_bytes(self) -> Vec<u8> {
        let fields =
            [Self::MAGIC, &self.epoch.to_le_bytes()[..], &self.stamp.to_le_bytes()].concat();
        [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat()
    }

    fn time(self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.stamp.into())
    }
}

#[derive(Clone, Copy)]
struct Salt(u64);

impl Salt {
    fn slot(self, block: u64, crc: u32) -> u64 {
        let tag = mix(self.0 ^ (block << 32 | u64::from(crc))) | 1 << 63;
        tag & !0xffff_ffff | u64::from(crc)
    }

    fn made(self, block: u64, slot: u64) -> bool {
        self.slot(block, slot as u32) == slot
    }
}

/// The finalizer of SplitMix64.
fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// It holds no mutex, so a forked child can go on using it. Ranges are of blocks, but for `write`.
pub(super) struct SparseFile {
    data: File,
    record: File,
    len: u64,
    locks: Locks,
    inode: u64,
    page_cache: u64,
    epoch: AtomicU64,
    /// A bit for each block that this process has found to be there.
    present: Box<[AtomicU64]>,
}

impl SparseFile {
    /// Opens the file, or makes it, or repairs it. `len` is at most [`LONGEST_FILE`].
    pub fn open(folder: &Path, key: &Key, len: u64) -> io::Result<Self> {
        let record = os::open_in_use(&key.path(folder, "blocks"))?;
        let data = os::open_or_create(&key.path(folder, "data"))?;
        let file = Self {
            inode: os::inode(&data.metadata()?),
            page_cache: os::page_cache_id(&data),
            data,
            record,
            len,
            locks: Locks::new(folder, key),
            epoch: AtomicU64::new(0),
            present: (0..len.div_ceil(64 * BLOCK)).map(|_| AtomicU64::new(0)).collect(),
        };
        file.revalidate()?;
        file.sync_if_quick()?;
        Ok(file)
    }

    pub fn data(&self) -> &File {
        &self.data
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn bytes_of(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK..self.len.min(blocks.end * BLOCK)
    }

    /// Whether this process has already found these blocks. It makes no system call.
    pub fn has(&self, blocks: &Range<u64>) -> bool {
        words(blocks).all(|(word, mask)| self.present[word].load(Acquire) & mask == mask)
    }

    /// Reads the record, and gives the runs of `blocks` that cannot be used as they are.
    pub fn missing(&self, blocks: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let (synced, written) = self.salts();
        let mut runs = Vec::new();
        for chunk in chunks(blocks, SLOTS_AT_ONCE).filter(|chunk| !self.has(chunk)) {
            let mut run_start = chunk.start;
            for (block, slot) in chunk.clone().zip(read_slots(&self.record, &chunk)?) {
                if !written.made(block, slot) && !synced.made(block, slot) {
                    self.mark_present(&(run_start..block));
                    run_start = block + 1;
                    if !self.has(&(block..block + 1)) {
                        push_block(&mut runs, block);
                    }
                }
            }
            self.mark_present(&(run_start..chunk.end));
        }
        Ok(runs)
    }

    /// Whether any of `blocks` was ever recorded.
    pub fn was_recorded(&self, blocks: &Range<u64>) -> io::Result<bool> {
        Ok(read_slots(&self.record, blocks)?.iter().any(|&slot| slot != 0))
    }

    /// Locks `blocks`, unless someone else is at work on any of them. With `force`, only a thread
    /// of this process counts.
    pub fn claim(self: &Arc<Self>, blocks: Range<u64>, force: bool) -> Option<Claim> {
        let guard = if force { self.locks.seize(blocks) } else { self.locks.try_lock(blocks) }?;
        Some(Claim { file: Arc::clone(self), _guard: guard })
    }

    /// Starts a new epoch if the data file or the header is not as we left it.
    pub fn revalidate(&self) -> io::Result<()> {
        if self.is_unchanged()? {
            return Ok(());
        }
        let _header = poll(|| Ok(self.locks.try_lock(HEADER)))?;
        // While a block is locked, its writer explains the time of modification.
        let no_writers = self.locks.try_lock(ALL_BLOCKS);
        let is_whole = Header::read(&self.record)?.is_some() && self.has_its_len()?;
        if self.is_unchanged()? || is_whole && no_writers.is_none() {
            return Ok(());
        }
        self.start_epoch()
    }

    fn is_unchanged(&self) -> io::Result<bool> {
        let Some(header) = Header::read(&self.record)? else { return Ok(false) };
        self.adopt(header.epoch);
        let found = self.data.metadata()?;
        Ok(found.len() == self.len && found.modified()? == header.time())
    }

    fn has_its_len(&self) -> io::Result<bool> {
        Ok(self.data.metadata()?.len() == self.len)
    }

    /// Makes every tag lapse.
    fn start_epoch(&self) -> io::Result<()> {
        let has_slots = self.record.metadata()?.len() > Header::LEN as u64;
        // No later write can get this time, which even FAT can store.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let header = Header { epoch: random(), stamp: now.saturating_sub(2) as u32 & !1 };
        os::write_all_at(&self.record, 0, &header.to_bytes())?;
        self.adopt(header.epoch);
        if has_slots {
            // Or a power cut could bring the old epoch back, with the signs of the change gone.
            self.record.sync_data()?;
            log::info!("a cached file was changed or left unfinished; its blocks will be checked");
        }
        if !self.has_its_len()? {
            os::set_sparse_len(&self.data, self.len)?;
        }
        self.data.set_modified(header.time())
    }

    fn adopt(&self, epoch: u64) {
        if self.epoch.load(Acquire) != epoch {
            self.epoch.store(epoch, Release);
            self.present.iter().for_each(|word| word.store(0, Release));
        }
    }

    /// Syncs a file that has not been written lately, so that its blocks outlast this boot.
    fn sync_if_quick(&self) -> io::Result<()> {
        let Some(header) = Header::read(&self.record)? else { return Ok(()) };
        let recorded = self.record.metadata()?.modified()?;
        if recorded == header.time() || recorded.elapsed().unwrap_or_default() < WRITEBACK_DELAY {
            return Ok(());
        }
        let Some(_no_writers) = self.locks.try_lock(ALL_BLOCKS) else { return Ok(()) };
        if self.data.sync_data().is_err() {
            return self.start_epoch();
        }
        let (synced, written) = self.salts();
        for chunk in chunks(0..self.len.div_ceil(BLOCK), SLOTS_AT_ONCE) {
            let old = read_slots(&self.record, &chunk)?;
            let promote = |(block, &slot): (u64, &u64)| match written.made(block, slot) {
                true => synced.slot(block, slot as u32),
                false => slot,
            };
            let new: Vec<_> = chunk.clone().zip(&old).map(promote).collect();
            if new != old {
                self.write_slots(chunk.start, &new)?;
            }
        }
        self.record.set_modified(header.time())
    }

    /// The synced salt, and the written one.
    fn salts(&self) -> (Salt, Salt) {
        let synced = mix(self.epoch.load(Acquire) ^ mix(self.inode));
        (Salt(synced), Salt(mix(synced ^ self.page_cache)))
    }

    fn mark_present(&self, blocks: &Range<u64>) {
        for (word, mask) in words(blocks) {
            self.present[word].fetch_or(mask, Release);
        }
    }

    fn write_slots(&self, first: u64, slots: &[u64]) -> io::Result<()> {
        let bytes: Vec<_> = slots.iter().flat_map(|slot| slot.to_le_bytes()).collect();
        os::write_all_at(&self.record, slot_offset(first), &bytes)
    }
}

/// The right to fill some blocks.
pub(super) struct Claim {
    file: Arc<SparseFile>,
    _guard: Guard,
}

impl Claim {
    /// Checks blocks whose tags have lapsed, and records the sound ones anew. Waits for the disk.
    pub fn recover(&self, blocks: Range<u64>) -> io::Result<()> {
        let (file, mut bytes) = (&self.file, Vec::new());
        let (synced, _) = file.salts();
        file.data.sync_data()?;
        for chunk in chunks(blocks, BLOCKS_AT_ONCE) {
            let Range { start, end } = file.bytes_of(&chunk);
            bytes.resize((end - start) as usize, 0);
            read_or_zero(&file.data, start, &mut bytes)?;
            let mut slots = read_slots(&file.record, &chunk)?;
            for ((block, slot), bytes) in
                (chunk.start..).zip(&mut slots).zip(bytes.chunks(BLOCK as _))
            {
                let is_sound = *slot != 0 && crc32fast::hash(bytes) == *slot as u32;
                *slot = if is_sound { synced.slot(block, *slot as u32) } else { 0 };
            }
            file.write_slots(chunk.start, &slots)?;
        }
        Ok(())
    }

    /// Starts to write at the block `first`.
    pub fn writer(self: &Arc<Self>, first: u64) -> Writer {
        let pending = Pending { first, slots: Vec::new(), crc: crc32fast::Hasher::new() };
        Writer { claim: Arc::clone(self), salt: self.file.salts().1, pending: Mutex::new(pending) }
    }
}

/// Writes consecutive bytes, and records each block some time after its last byte.
pub(super) struct Writer {
    claim: Arc<Claim>,
    salt: Salt,
    pending: Mutex<Pending>,
}

/// The blocks that are written but not recorded.
struct Pending {
    first: u64,
    slots: Vec<u64>,
    /// Of the block that follows them, so far.
    crc: crc32fast::Hasher,
}

impl Writer {
    /// Takes the next bytes, which lie at the byte `offset`.
    pub fn write(&self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        let file = &self.claim.file;
        os::write_all_at(&file.data, offset, bytes)?;
        let mut pending = lock(&self.pending);
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min((BLOCK - offset % BLOCK) as usize));
            pending.crc.update(part);
            let block = offset / BLOCK;
            (offset, bytes) = (offset + part.len() as u64, rest);
            if offset.is_multiple_of(BLOCK) || offset == file.len {
                let crc = std::mem::take(&mut pending.crc).finalize();
                pending.slots.push(self.salt.slot(block, crc));
            }
        }
        let is_due = pending.slots.len() as u64 >= BLOCKS_AT_ONCE;
        drop(pending);
        if is_due { self.record() } else { Ok(()) }
    }

    /// Records the whole blocks that have been written.
    pub fn record(&self) -> io::Result<()> {
        let (file, mut pending) = (&self.claim.file, lock(&self.pending));
        // Look now, since a write to the end would hide that the file was cut short.
        if !file.has_its_len()? {
            file.start_epoch()?;
        }
        file.write_slots(pending.first, &pending.slots)?;
        pending.first += pending.slots.len() as u64;
        pending.slots.clear();
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // If either step fails, blocks are only fetched or checked once more.
        let _ = self.record();
        let file = &self.claim.file;
        if let Ok(Some(header)) = Header::read(&file.record) {
            let _ = file.data.set_modified(header.time());
        }
    }
}

/// How many bytes of a file of `len` bytes a record names, believed or not.
pub(super) fn recorded_bytes(record: &Path, len: u64) -> io::Result<u64> {
    let (record, mut total) = (File::open(record)?, 0);
    let slots = record.metadata()?.len() / 8;
    for chunk in chunks(0..slots.min(len.div_ceil(BLOCK)), SLOTS_AT_ONCE) {
        let named = chunk.clone().zip(read_slots(&record, &chunk)?).filter(|&(_, slot)| slot != 0);
        total += named.map(|(block, _)| BLOCK.min(len - block * BLOCK)).sum::<u64>();
    }
    Ok(total)
}

/// The blocks that hold `bytes`.
pub(super) fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    if bytes.is_empty() { 0..0 } else { bytes.start / BLOCK..bytes.end.div_ceil(BLOCK) }
}

/// Cuts `range` at the multiples of `step`.
pub(super) fn chunks(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let cut = move |index| range.start.max(index * step)..range.end.min((index + 1) * step);
    (range.start / step..range.end.div_ceil(step)).map(cut).filter(|chunk| !chunk.is_empty())
}

/// The words of a bitmap that `bits` lie in, each with its mask.
fn words(bits: &Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    chunks(bits.clone(), 64).map(|Range { start, end }| {
        ((start / 64) as usize, u64::MAX >> (64 - (end - start)) << (start % 64))
    })
}

fn push_block(runs: &mut Vec<Range<u64>>, block: u64) {
    match runs.last_mut() {
        Some(last) if last.end == block => last.end += 1,
        _ => runs.push(block..block + 1),
    }
}

fn slot_offset(block: u64) -> u64 {
    Header::LEN as u64 + block * 8
}

fn read_slots(record: &File, blocks: &Range<u64>) -> io::Result<Vec<u64>> {
    let mut bytes = vec![0; (blocks.end - blocks.start) as usize * 8];
    read_or_zero(record, slot_offset(blocks.start), &mut bytes)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

/// Fills `out`, with zeros beyond the end of the file.
fn read_or_zero(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let read = read_up_to(file, offset, out)?;
    out[read..].fill(0);
    Ok(())
}

/// Reads until `out` is full or the file ends, and says how much it read.
pub(super) fn read_up_to(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    let mut done = 0;
    while done < out.len() {
        match os::read_at(file, offset + done as u64, &mut out[done..]) {
            Ok(0) => break,
            Ok(read) => done += read,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(done)
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "they are lists of runs")]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const BLOCKS: u64 = 200;
    const LEN: u64 = BLOCKS * BLOCK - 5;

    struct Disk(TempDir, Vec<u8>);

    impl Disk {
        fn new() -> Self {
            let mut rng = fastrand::Rng::with_seed(1);
            Self(TempDir::new().unwrap(), (0..LEN).map(|_| rng.u8(1..)).collect())
        }

        fn path(&self, extension: &str) -> std::path::PathBuf {
            Key::of("k").path(self.0.path(), extension)
        }

        /// Opens the file as a process would during the boot numbered `boot`.
        fn open(&self, boot: u64) -> Arc<SparseFile> {
            let file = SparseFile::open(self.0.path(), &Key::of("k"), LEN).unwrap();
            Arc::new(SparseFile { page_cache: boot, ..file })
        }

        fn fill(&self, file: &Arc<SparseFile>, blocks: Range<u64>) {
            let Range { start, end } = file.bytes_of(&blocks);
            let writer = Arc::new(file.claim(blocks.clone(), false).unwrap()).writer(blocks.start);
            for part in chunks(start..end, 5000) {
                writer.write(part.start, &self.1[part.start as usize..part.end as usize]).unwrap();
            }
        }

        /// Changes a file and leaves no sign of that, as a power cut does.
        fn lose(&self, extension: &str, pages: impl Iterator<Item = u64>) {
            let file = os::open_or_create(&self.path(extension)).unwrap();
            let before = file.metadata().unwrap();
            for start in pages.map(|page| page * 512).filter(|&start| start < before.len()) {
                let zeros = &[0; 512][..512.min(before.len() - start) as usize];
                os::write_all_at(&file, start, zeros).unwrap();
            }
            file.set_modified(before.modified().unwrap()).unwrap();
        }

        /// Recovers what it can, checks every block that is then believed, and counts the rest.
        fn lost_blocks(&self, file: &Arc<SparseFile>) -> u64 {
            for run in file.missing(0..BLOCKS).unwrap() {
                file.claim(run.clone(), false).unwrap().recover(run).unwrap();
            }
            let lost = file.missing(0..BLOCKS).unwrap().iter().map(|r| r.end - r.start).sum();
            let found = fs::read(self.path("data")).unwrap();
            let pairs = found.chunks(BLOCK as _).zip(self.1.chunks(BLOCK as _));
            for (block, (found, wanted)) in (0..).zip(pairs) {
                assert!(!file.has(&(block..block + 1)) || found == wanted, "block {block}");
            }
            lost
        }
    }

    #[test]
    fn blocks_are_shared_at_once_and_checked_after_a_restart() {
        let disk = Disk::new();
        disk.fill(&disk.open(0), 3..150);
        disk.fill(&disk.open(0), 199..200);
        assert_eq!(disk.open(0).missing(0..BLOCKS).unwrap(), [0..3, 150..199]);
        assert_eq!(disk.open(1).missing(0..BLOCKS).unwrap(), [0..BLOCKS]);
        assert_eq!(disk.lost_blocks(&disk.open(1)), 52);
        // The check synced them.
        assert_eq!(disk.open(2).missing(0..BLOCKS).unwrap(), [0..3, 150..199]);
    }

    #[test]
    fn a_power_cut_that_loses_any_sectors_exposes_no_hole() {
        for seed in 0..12 {
            let (disk, mut rng) = (Disk::new(), fastrand::Rng::with_seed(seed));
            disk.fill(&disk.open(0), 0..BLOCKS);
            disk.lose("data", (0..LEN / 512).filter(|_| rng.u8(..) < 8));
            disk.lose("blocks", (0..4).filter(|_| rng.u8(..4) == 0));
            assert!(disk.lost_blocks(&disk.open(1)) > 0);
        }
    }

    #[test]
    fn a_block_is_recorded_only_when_all_of_it_is_written() {
        let disk = Disk::new();
        let file = disk.open(0);
        let writer = Arc::new(file.claim(0..4, false).unwrap()).writer(0);
        writer.write(0, &disk.1[..3 * BLOCK as usize - 1]).unwrap();
        assert!(file.claim(3..9, true).is_none());
        drop(writer);
        assert_eq!(file.missing(0..4).unwrap(), [2..4]);
        assert!(file.claim(3..9, false).is_some());
    }

    #[test]
    fn a_file_at_rest_is_synced_and_then_needs_no_check() {
        let disk = Disk::new();
        let file = disk.open(0);
        disk.fill(&file, 0..100);
        file.sync_if_quick().unwrap();
        assert_eq!(disk.open(1).missing(0..BLOCKS).unwrap(), [0..BLOCKS]);
        file.record.set_modified(SystemTime::now() - 2 * WRITEBACK_DELAY).unwrap();
        file.sync_if_quick().unwrap();
        assert_eq!(disk.open(1).missing(0..BLOCKS).unwrap(), [100..BLOCKS]);
    }

    #[test]
    fn a_file_that_is_cut_short_while_it_is_filled_is_noticed() {
        let disk = Disk::new();
        let file = disk.open(0);
        disk.fill(&file, 0..10);
        assert_eq!(file.missing(0..10).unwrap(), []);
        file.data.set_len(BLOCK).unwrap();
        disk.fill(&file, 20..30);
        assert_eq!(disk.lost_blocks(&file), BLOCKS - 11);
    }
}
