//! The growing end of one column's file.

use std::path::Path;

use crc32fast::Hasher;

use super::manifest::ColumnFile;
use super::recovery;
use crate::error::Result;
use crate::kernel;
use crate::storage::DiskFile;

/// Smaller appends are gathered into writes of about this size.
const BUFFER_BYTES: usize = 256 << 10;

/// How much is written between requests that the disk start on it.
const WRITE_BEHIND_BYTES: u64 = 8 << 20;

pub(super) struct ColumnWriter {
    pub file: DiskFile,
    header_len: u64,
    /// The bytes after the header that the file has been given. `buffer` follows them.
    written: u64,
    buffer: Vec<u8>,
    /// Whether the file may hold bytes, of a batch that was taken back, beyond those.
    has_excess: bool,
    checksum: Hasher,
}

/// A point that a writer can go back to.
pub(super) struct Mark(u64, Hasher);

impl ColumnWriter {
    pub fn open(folder: &Path, committed: &ColumnFile) -> Result<Self> {
        Ok(Self {
            file: recovery::open_for_appending(&folder.join(&committed.name))?,
            header_len: committed.header()?.len() as u64,
            written: committed.data_len(),
            buffer: Vec::new(),
            has_excess: false,
            checksum: Hasher::new_with_initial(committed.crc32),
        })
    }

    pub fn data_len(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub fn crc32(&self) -> u32 {
        self.checksum.clone().finalize()
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        if self.buffer.len() + bytes.len() > BUFFER_BYTES {
            self.write_buffer()?;
        }
        if bytes.len() > BUFFER_BYTES {
            self.write(bytes)?;
            self.checksum.combine(&kernel::crc32(bytes));
        } else {
            self.buffer.extend_from_slice(bytes);
            self.checksum.update(bytes);
        }
        Ok(())
    }

    pub fn mark(&self) -> Mark {
        Mark(self.data_len(), self.checksum.clone())
    }

    pub fn go_back(&mut self, Mark(len, checksum): Mark) {
        self.buffer.truncate(len.saturating_sub(self.written) as usize);
        (self.written, self.checksum, self.has_excess) = (self.written.min(len), checksum, true);
    }

    /// Makes the file hold just what has been pushed.
    pub fn flush(&mut self) -> Result<()> {
        self.write_buffer()?;
        if self.has_excess {
            self.file.set_len(self.header_len + self.written)?;
            self.has_excess = false;
        }
        Ok(())
    }

    /// Cuts off whatever has been written since `committed`.
    pub fn discard(&self, committed: &ColumnFile) -> Result<()> {
        match self.has_excess || self.written > committed.data_len() {
            true => self.file.set_len(self.header_len + committed.data_len()),
            false => Ok(()),
        }
    }

    fn write_buffer(&mut self) -> Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let outcome = if buffer.is_empty() { Ok(()) } else { self.write(&buffer) };
        if outcome.is_ok() {
            buffer.clear();
        }
        self.buffer = buffer;
        outcome
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let (start, end) = (self.written, self.written + bytes.len() as u64);
        self.file
            .write_at(self.header_len + start, bytes)
            .inspect_err(|_| self.has_excess = true)?;
        if start / WRITE_BEHIND_BYTES != end / WRITE_BEHIND_BYTES {
            self.file.write_behind();
        }
        self.written = end;
        Ok(())
    }
}
