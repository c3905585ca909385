//! Reading rows whole while they are written: a sequence lock, in a hidden file beside the tensor's.
//!
//! One writer at a time copies its row to the log, makes the sequence number odd, writes the row in
//! place, and makes the number even. Readers take no lock and never wait. They read as usual, and
//! then read again any row that was stamped meanwhile, from the log if that is where it is whole. So
//! a writer that dies leaves a row that is still read whole, and that the next writer completes.
//!
//! ```text
//! | magic | version | row length | sequence | row number | CRC-32 | stamps | new row | old row |
//! ```
//!
//! Numbers are native `u64`s. The last user removes the file, unless a row in it is unfinished.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use memmap2::MmapOptions;

use super::disk::process_id;
use super::fork::Mutex;
use super::local::live::{self, ByteLock};
use super::{Access, Identity, Origin, RawMemory, folder_of, lock, zeroed_vec};
use crate::error::{IoContext, Result, bail, check_version, error};

const MAGIC: &[u8; 16] = b"tensorfile rows\n";
const VERSION: u64 = 1;

// Places, in words.
const SEQUENCE: usize = 4;
const ROW: usize = 5;
const CRC32: usize = 6;
/// Each holds the sequence number of the last write to any of the rows that share it.
const STAMPS: std::ops::Range<usize> = 16..16 + 1024;
const NEW_ROW: usize = STAMPS.end * size_of::<u64>();

// The bytes that are locked.
const USERS: i64 = 0;
const WRITER: i64 = 1;

/// The rows themselves.
pub(crate) trait Rows {
    /// `false` if there is no such row.
    fn read(&self, row: usize, out: &mut [u8]) -> Result<bool>;

    fn write(&self, row: usize, bytes: &[u8]) -> Result<()>;
}

pub(crate) struct RowLog {
    // Dropped in this order: what removes the file must find it closed.
    memory: RawMemory,
    file: File,
    remover: Remover,
    row_len: usize,
    /// The file's lock does not tell one thread from another.
    writing: Mutex<()>,
}

/// The sequence number before a read.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot(u64);

impl RowLog {
    /// The log of the rows that start at `offset` of a file.
    pub fn open(of: &Origin, offset: u64, row_len: usize, rows: &dyn Rows) -> Result<Self> {
        if !live::HAS_BYTE_LOCKS {
            bail!(Unsupported, "whole rows need Linux on a 64-bit machine");
        }
        let Some(data) = of.absolute_path() else {
            bail!(Unsupported, "whole rows need a file that was opened by its path");
        };
        // A shard may have been renumbered since, which leaves it in its folder.
        let data = data.canonicalize().unwrap_or_else(|_| data.to_owned());
        let [inode, _, created, _] = of.stamp();
        let name = format!(".tensorfile-{inode:x}-{created:x}-{offset:x}-{row_len:x}.rows");
        let path = folder_of(&data).join(name);
        let opened =
            lock::poll(lock::FOLDER_TIMEOUT, || Self::attempt(&path, &data, row_len, rows));
        let opened = opened.map_err(|error| error.in_file(&*path))?;
        opened
            .ok_or_else(|| error!(Conflict, "the log of rows keeps being removed").in_file(&*path))
    }

    /// `None` if the last user removed the file meanwhile.
    fn attempt(path: &Path, data: &Path, row_len: usize, rows: &dyn Rows) -> Result<Option<Self>> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW);
        let (file, is_writable) =
            match options.read(true).clone().write(true).create(true).open(path) {
                Ok(file) => (file, true),
                Err(cause) => {
                    let file = options.open(path).map_err(|_| cause);
                    (file.while_trying("create the log of rows")?, false)
                }
            };
        let is_first =
            is_writable && live::try_lock(&file, USERS, Access::Update).while_trying("lock it")?;
        if !is_first {
            live::wait_for(&file, USERS, Access::Read)?;
        }
        if Identity::at(path) != Identity::of_file(&file) {
            return Ok(None);
        }
        let numbers = [VERSION, row_len as u64].map(u64::to_ne_bytes);
        let (header, len) = ([&MAGIC[..], numbers.as_flattened()].concat(), NEW_ROW + 2 * row_len);
        let mut found = Vec::new();
        (&file).take(header.len() as u64).read_to_end(&mut found).while_trying("read it")?;
        let version = found.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
        let version = version.map_or(0, |&bytes| u64::from_ne_bytes(bytes));
        check_version("this log of rows has", version, VERSION)?;
        if found != header || file.metadata().while_trying("examine it")?.len() != len as u64 {
            if !is_first {
                return Ok(None);
            }
            initialize(&file, data, &header, len).while_trying("create the log of rows")?;
        }

        let mut options = MmapOptions::new();
        let map = match is_writable {
            true => options.len(len).map_raw(&file),
            false => options.len(len).map_raw_read_only(&file),
        };
        let map = Arc::new(map.while_trying("map it")?);
        let start = NonNull::new(map.as_mut_ptr()).expect("a mapping is not null");
        // SAFETY: the file is ours, and is cut only by one who has it alone. It is reached only
        // through atomics.
        let memory =
            unsafe { RawMemory::new(NonNull::slice_from_raw_parts(start, len), is_writable, map) };
        let remover = Remover { path: path.to_owned(), opener: process_id() };
        let log = Self { memory, file, remover, row_len, writing: Mutex::default() };
        if is_first {
            if log.sequence() % 2 == 1 && log.unfinished_row(rows)?.is_none() {
                log.word(SEQUENCE).fetch_add(1, Release);
            }
            live::wait_for(&log.file, USERS, Access::Read)?;
        }
        Ok(Some(log))
    }

    /// Call this before reading rows in place.
    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.sequence())
    }

    /// Call this after reading: whether any row was being written since `snapshot`.
    #[inline]
    pub fn any_written_since(&self, Snapshot(before): Snapshot) -> bool {
        fence(Acquire);
        before % 2 == 1 || self.word(SEQUENCE).load(Relaxed) != before
    }

    /// If any was, whether this one may have been.
    #[inline]
    pub fn was_written_since(&self, row: usize, Snapshot(before): Snapshot) -> bool {
        // Stamps are odd, so an even number equals none but that of a row never written.
        self.stamp(row).load(Relaxed) >= before | 1
    }

    /// Reads one row whole. It goes round again only because a writer has got further.
    pub fn read(&self, row: usize, rows: &dyn Rows, out: &mut [u8]) -> Result<()> {
        loop {
            let before = self.sequence();
            if before % 2 == 1 {
                let is_in_log = self.word(ROW).load(Relaxed) == row as u64;
                if is_in_log {
                    self.memory.load(NEW_ROW, out);
                }
                fence(Acquire);
                match self.word(SEQUENCE).load(Relaxed) == before {
                    true if is_in_log => return Ok(()),
                    true => {}
                    false => continue,
                }
            }
            rows.read(row, out)?;
            fence(Acquire);
            if self.stamp(row).load(Relaxed) <= before {
                return Ok(());
            }
        }
    }

    /// Writes rows, each with its bytes, after completing any that a dead writer left.
    pub fn write<'b>(
        &self,
        rows: &dyn Rows,
        new: impl Iterator<Item = (usize, &'b [u8])>,
    ) -> Result<()> {
        if self.remover.opener != process_id() {
            bail!(ReadOnly, "a forked child cannot use its parent's writer; open the file anew");
        }
        if !self.memory.is_writable() {
            bail!(ReadOnly, "the log of rows, {:?}, is another user's", self.remover.path);
        }
        let (_thread, _process) = (self.writing.lock(), ByteLock::take(&self.file, WRITER)?);
        if self.sequence() % 2 == 1 {
            match self.unfinished_row(rows)? {
                Some((row, bytes)) => {
                    log::info!(target: "tensorfile", "completing row {row} for a writer that died");
                    self.finish(row, &bytes, rows)?;
                }
                None => drop(self.word(SEQUENCE).fetch_add(1, Release)),
            }
        }
        let mut old = zeroed_vec(self.row_len)?;
        for (row, bytes) in new {
            rows.read(row, &mut old)?;
            self.begin(row, bytes, &old);
            self.finish(row, bytes, rows)?;
        }
        Ok(())
    }

    fn begin(&self, row: usize, new: &[u8], old: &[u8]) {
        // A reader that sees any of this must also see that the last write is over.
        fence(Release);
        self.memory.store(NEW_ROW, new);
        self.memory.store(NEW_ROW + self.row_len, old);
        self.word(ROW).store(row as u64, Relaxed);
        self.word(CRC32).store(checksum(row as u64, new, old), Relaxed);
        self.word(SEQUENCE).fetch_add(1, Release);
    }

    fn finish(&self, row: usize, bytes: &[u8], rows: &dyn Rows) -> Result<()> {
        self.stamp(row).store(self.sequence(), Release);
        // A reader that sees any of the row must also see its stamp.
        fence(Release);
        rows.write(row, bytes)?;
        self.word(SEQUENCE).fetch_add(1, Release);
        Ok(())
    }

    /// The row in the log, unless a power cut tore the log or the row has since been written by
    /// other means. Nobody else is writing.
    fn unfinished_row(&self, rows: &dyn Rows) -> Result<Option<(usize, Vec<u8>)>> {
        let (row, len) = (self.word(ROW).load(Relaxed), self.row_len);
        let (mut new, mut old, mut now) = (zeroed_vec(len)?, zeroed_vec(len)?, zeroed_vec(len)?);
        self.memory.load(NEW_ROW, &mut new);
        self.memory.load(NEW_ROW + len, &mut old);
        let is_unfinished = self.word(CRC32).load(Relaxed) == checksum(row, &new, &old)
            && rows.read(row as usize, &mut now)?
            && (0..len).all(|at| now[at] == new[at] || now[at] == old[at]);
        Ok(is_unfinished.then_some((row as usize, new)))
    }

    #[inline]
    fn sequence(&self) -> u64 {
        // Only a relaxed load is allowed on read-only memory.
        let sequence = self.word(SEQUENCE).load(Relaxed);
        fence(Acquire);
        sequence
    }

    #[inline]
    fn stamp(&self, row: usize) -> &AtomicU64 {
        self.word(STAMPS.start + row % STAMPS.len())
    }

    #[inline]
    fn word(&self, place: usize) -> &AtomicU64 {
        assert!(place < STAMPS.end);
        // SAFETY: the mapping starts on a page, holds these words, and is only reached atomically.
        unsafe { AtomicU64::from_ptr(self.memory.address().cast::<u64>().add(place)) }
    }
}

/// Every byte is written, so that a full disk is an error here and not a signal later.
fn initialize(mut file: &File, data: &Path, header: &[u8], len: usize) -> io::Result<()> {
    let _only_its_owner_can =
        fs::metadata(data).and_then(|it| file.set_permissions(it.permissions()));
    file.set_len(0)?;
    io::Seek::rewind(&mut file)?;
    file.write_all(header)?;
    io::copy(&mut io::repeat(0).take((len - header.len()) as u64), &mut file).map(drop)
}

fn checksum(row: u64, new: &[u8], old: &[u8]) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    [&row.to_ne_bytes(), new, old].into_iter().for_each(|bytes| hasher.update(bytes));
    hasher.finalize().into()
}

struct Remover {
    path: PathBuf,
    opener: u32,
}

impl Drop for Remover {
    // It is opened anew, as a lock through the old descriptor would not conflict with a forked child's.
    fn drop(&mut self) {
        let Ok(mut file) = File::options().read(true).write(true).open(&self.path) else { return };
        let mut words = [0u64; SEQUENCE + 1];
        let is_done = live::try_lock(&file, USERS, Access::Update).unwrap_or(false)
            && Identity::at(&self.path) == Identity::of_file(&file)
            && file.read_exact(bytemuck::cast_slice_mut(&mut words)).is_ok()
            && words[SEQUENCE] % 2 == 0;
        if is_done {
            let _left_for_the_next_user = fs::remove_file(&self.path);
        }
    }
}

#[cfg(all(test, target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Row 1 was going from `[1, 2, 3, 4]` to `[5, 6, 7, 8]` when its writer was killed.
    const VERSION_1: &[u8] = include_bytes!("../../tests/store/fixtures/v1.rows");

    struct Table(RefCell<[[u8; 4]; 2]>);

    impl Rows for Table {
        fn read(&self, row: usize, out: &mut [u8]) -> Result<bool> {
            Ok(self.0.borrow().get(row).map(|row| out.copy_from_slice(row)).is_some())
        }

        fn write(&self, row: usize, bytes: &[u8]) -> Result<()> {
            self.0.borrow_mut()[row].copy_from_slice(bytes);
            Ok(())
        }
    }

    /// What a reader gets of row 1, and then what the table holds after a writer has come.
    fn after_a_kill(log: &[u8], row: [u8; 4]) -> Result<([u8; 4], [u8; 4])> {
        let (folder, table) = (tempfile::tempdir().unwrap(), Table(RefCell::new([[0; 4], row])));
        let (path, mut read) = (folder.path().join("log"), [0; 4]);
        fs::write(&path, log).unwrap();
        let log = RowLog::attempt(&path, &path, 4, &table)?.unwrap();
        log.read(1, &table, &mut read)?;
        log.write(&table, std::iter::empty())?;
        Ok((read, table.0.borrow()[1]))
    }

    #[test]
    fn a_half_written_row_is_read_whole_and_completed() {
        assert_eq!(after_a_kill(VERSION_1, [5, 6, 3, 4]).unwrap(), ([5, 6, 7, 8], [5, 6, 7, 8]));
    }

    #[test]
    fn a_log_that_is_outdated_or_torn_is_ignored() {
        assert_eq!(after_a_kill(VERSION_1, [9; 4]).unwrap(), ([9; 4], [9; 4]));
        let mut torn = VERSION_1.to_vec();
        torn[NEW_ROW + 3] = 0;
        for log in [&torn, &VERSION_1[..100]] {
            assert_eq!(after_a_kill(log, [1, 2, 3, 4]).unwrap(), ([1, 2, 3, 4], [1, 2, 3, 4]));
        }
    }

    #[test]
    fn a_later_version_is_refused() {
        let mut later = VERSION_1.to_vec();
        later[MAGIC.len()] = 2;
        assert!(after_a_kill(&later, [0; 4]).unwrap_err().to_string().contains("upgrade"));
    }
}
