//! Streaming tensors into one new file.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crc32fast::Hasher;

use super::lossy::Overflow;
use super::warn::Warn;
use crate::dtype::ByteOrder;
use crate::error::{Error, Result, bail};
use crate::format::{Format, Plan, TensorSpec};
use crate::kernel;
use crate::storage::{DiskFile, Locking, Replacement, Staged};
use crate::store::{Meter, Part};
use crate::tensor::TensorRef;

/// Writes smaller than this are gathered before they go to the file.
const GATHER_BYTES: usize = 256 << 10;

/// Write-back to the disk is started each time this much has been written.
const WRITE_BEHIND_BYTES: u64 = 8 << 20;

/// One new file, whose tensors are appended to in any order.
pub(crate) struct FileWriter {
    pub(super) format: Format,
    pub(super) specs: Vec<TensorSpec>,
    pub(super) plan: Plan,
    pub(super) out: Replacement,
    pub(super) meter: Arc<Meter>,
    by_name: HashMap<String, usize>,
    /// For each tensor: the bytes written so far, and their checksum.
    written: Vec<(u64, Hasher)>,
    /// The tensors in which a conversion has made finite values infinite.
    pub(super) overflowed: BTreeSet<usize>,
    gathered: WriteBuffer,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Open,
    /// Set while a write is under way, and so for good if one fails.
    Broken,
    /// The file is complete and on the disk. Only the rename remains.
    Synced,
    Finished,
}

impl State {
    pub fn check_open(self) -> Result<()> {
        match self {
            Self::Open => Ok(()),
            Self::Broken => bail!(Io, "an earlier write failed, so this file cannot be finished"),
            Self::Synced | Self::Finished => bail!(ReadOnly, "the file has been completed"),
        }
    }
}

impl FileWriter {
    pub(crate) fn new(
        path: &Path,
        format: Format,
        specs: Vec<TensorSpec>,
        plan: Plan,
        meter: Arc<Meter>,
        locking: Locking,
    ) -> Result<Self> {
        let out = Replacement::begin_waiting(path, meter.lock_wait(locking))?;
        let sized =
            out.file().reserve(0..plan.file_len).and_then(|_| out.file().set_len(plan.file_len));
        sized.map_err(|error| out.blame(error))?;
        let by_name = specs.iter().map(|spec| spec.name.clone()).zip(0..).collect();
        let written = vec![(0, Hasher::new()); specs.len()];
        Ok(Self {
            format,
            specs,
            plan,
            out,
            meter,
            by_name,
            written,
            overflowed: BTreeSet::new(),
            gathered: WriteBuffer::default(),
            state: State::Open,
        })
    }

    /// Like [`Writer::write`](super::Writer::write). Returns the bytes that it added.
    pub(super) fn write(&mut self, name: &str, part: &TensorRef<'_>) -> Result<u64> {
        let Some(&index) = self.by_name.get(name) else {
            let known = self.specs.iter().map(TensorSpec::name);
            return Err(self.out.blame(Error::unknown_name("tensor", name, known)));
        };
        let (known, before) = (self.overflowed.len(), self.written[index].0);
        self.append(index, part)?;
        Overflow::warn((self.overflowed.len() > known).then_some(name), &mut Warn::Log);
        Ok(self.written[index].0 - before)
    }

    /// Like [`Writer::try_finish`](super::Writer::try_finish).
    pub(super) fn try_finish(&mut self) -> Result<()> {
        if self.state != State::Synced {
            self.sync(&self.checksums()?)?;
        }
        self.out.try_install()?;
        self.state = State::Finished;
        self.out.sync_folder()
    }

    /// Each tensor's checksum. Fails if one is incomplete.
    pub(super) fn checksums(&self) -> Result<Vec<u32>> {
        self.check_complete().map_err(|error| self.out.blame(error))?;
        Ok(self.written.iter().map(|(_, hasher)| hasher.clone().finalize()).collect())
    }

    /// Returns the checksum of all that the tensor has been given, if the file needs one.
    pub(crate) fn append(&mut self, index: usize, part: &TensorRef<'_>) -> Result<u32> {
        let dtype = self.specs[index].dtype;
        let appended = self.check_fits(index, part).and_then(|()| {
            self.state = State::Broken;
            let mut overflow = Overflow::new(part.dtype(), dtype);
            part.for_each_chunk(dtype, |chunk| {
                overflow.see(chunk)?;
                self.put(index, self.written[index].0, chunk)?;
                let (written, hasher) = &mut self.written[index];
                *written += chunk.len() as u64;
                if self.plan.needs_checksums {
                    hasher.combine(&kernel::crc32(chunk));
                }
                Ok(())
            })?;
            self.overflowed.extend(overflow.happened(part)?.then_some(index));
            self.state = State::Open;
            Ok(self.written[index].1.clone().finalize())
        });
        appended.map_err(|error| self.out.blame(error.in_tensor(&self.specs[index].name)))
    }

    /// Writes bytes at an offset of a tensor, for a caller that tracks lengths and checksums itself.
    pub(crate) fn put(&mut self, index: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let written =
            self.gathered.write(self.out.file(), self.plan.offsets[index] + offset, bytes);
        written.map_err(|error| self.out.blame(error))?;
        self.meter.advance(bytes.len() as u64)
    }

    /// Like [`put`](Self::put), for a range of another file. The kernel copies it where it can.
    pub(crate) fn put_copy(
        &mut self,
        index: usize,
        offset: u64,
        from: &Part,
        range: Range<u64>,
    ) -> Result<()> {
        const STEP: u64 = 4 * WRITE_BEHIND_BYTES;
        let file = self.out.file();
        range.clone().step_by(STEP as usize).try_for_each(|start| {
            let (len, to) = (
                STEP.min(range.end - start),
                self.plan.offsets[index] + offset + (start - range.start),
            );
            let copied = match from.file() {
                Some(source) => file.copy_from(source, start..start + len, to),
                None => file.write_from(from.buffer.reader()?, start..start + len, to),
            };
            copied.map_err(|error| self.out.blame(error))?;
            self.gathered.note_written(file, len);
            self.meter.advance(len)
        })
    }

    /// Completes and syncs the file, leaving only the rename. The caller vouches for the tensors.
    pub(crate) fn stage_with(mut self, checksums: &[u32]) -> Result<Staged> {
        self.write_frame(checksums)?;
        self.out.stage()
    }

    /// Like [`stage_with`](Self::stage_with), for [`try_finish`](Self::try_finish) to go on from.
    pub(super) fn sync(&mut self, checksums: &[u32]) -> Result<()> {
        self.state = State::Broken;
        self.write_frame(checksums)?;
        self.out.sync()?;
        self.state = State::Synced;
        Ok(())
    }

    fn write_frame(&mut self, checksums: &[u32]) -> Result<()> {
        self.gathered.flush(self.out.file()).map_err(|error| self.out.blame(error))?;
        for (offset, bytes) in (self.plan.frame)(checksums) {
            self.out.file().write_at(offset, &bytes).map_err(|error| self.out.blame(error))?;
        }
        Ok(())
    }

    fn check_fits(&self, index: usize, part: &TensorRef<'_>) -> Result<()> {
        self.state.check_open()?;
        let spec = &self.specs[index];
        part.conversion(spec.dtype, ByteOrder::Little)?;
        let len = spec.dtype.byte_len(part.len())?;
        let room = spec.byte_len()? - self.written[index].0;
        if len > room {
            let (given, room) = (elements_in(spec, len), elements_in(spec, room));
            bail!(
                ShapeMismatch,
                "{given} elements were given, but {:?} has room for {room} more",
                spec.shape
            );
        }
        Ok(())
    }

    fn check_complete(&self) -> Result<()> {
        self.state.check_open()?;
        for (spec, &(written, _)) in self.specs.iter().zip(&self.written) {
            let (had, needed) = (elements_in(spec, written), elements_in(spec, spec.byte_len()?));
            if had < needed {
                let error = crate::error::error!(
                    ShapeMismatch,
                    "only {had} of its {needed} elements were written"
                );
                return Err(error.in_tensor(&spec.name));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for FileWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileWriter").field("format", &self.format).finish_non_exhaustive()
    }
}

fn elements_in(spec: &TensorSpec, bytes: u64) -> u64 {
    bytes / spec.dtype.block_bytes().max(1) as u64 * spec.dtype.block_elements() as u64
}

/// Joins small writes that follow each other, and keeps the disk busy behind large ones.
#[derive(Default)]
struct WriteBuffer {
    offset: u64,
    bytes: Vec<u8>,
    not_yet_sent: u64,
}

impl WriteBuffer {
    fn write(&mut self, file: &DiskFile, offset: u64, bytes: &[u8]) -> Result<()> {
        let follows = offset == self.offset + self.bytes.len() as u64;
        if !follows || self.bytes.len() + bytes.len() > GATHER_BYTES {
            self.flush(file)?;
            self.offset = offset;
        }
        match bytes.len() < GATHER_BYTES {
            true => self.bytes.extend_from_slice(bytes),
            false => file.write_at(offset, bytes)?,
        }
        self.note_written(file, bytes.len() as u64);
        Ok(())
    }

    fn note_written(&mut self, file: &DiskFile, len: u64) {
        self.not_yet_sent += len;
        if self.not_yet_sent >= WRITE_BEHIND_BYTES {
            self.not_yet_sent = 0;
            file.write_behind();
        }
    }

    fn flush(&mut self, file: &DiskFile) -> Result<()> {
        if !self.bytes.is_empty() {
            file.write_at(self.offset, &self.bytes)?;
        }
        self.bytes.clear();
        Ok(())
    }
}
