//! The bytes of one of a store's files.

use std::fmt;
use std::io::Read;
use std::sync::Arc;

use super::decode::damaged_stream;
use crate::error::{Result, bail};
use crate::limits::{Limits, within};
use crate::storage::remote::{HeaderCache, RemoteFile, Wanted};
use crate::storage::{
    Buffer, ClosedFile, GroupLock, Locking, MapPermit, Memory, OpenFile, ReadAt, gunzip,
    read_stream,
};
use crate::tensor::CopyReason;

/// Why a store is not mapped. It offers the same calls and gives the same results all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fallback {
    /// It was opened by one of the `unmapped` constructors.
    Requested,
    /// The file system or the platform would not map the file, or not safely for writing.
    Unmappable,
    /// It came from a pipe or a reader, and is held in memory.
    Stream,
    /// It was gzipped, and is held in memory.
    Compressed,
    /// An in-place edit was interrupted, and is read through its journal until it is repaired.
    InterruptedEdit,
    /// Its tensors are pieced together from the parts of a dataset.
    Joined,
    /// Its weights are [dequantized](crate::OpenOptions::dequantize) as they are read.
    Dequantized,
    /// It is read through a [`Blob`](crate::Blob) that keeps no local file.
    Remote,
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "it was opened unmapped",
            Self::Unmappable => "the file cannot be mapped",
            Self::Stream => "it was read from a stream",
            Self::Compressed => "it is gzipped",
            Self::InterruptedEdit => "an edit of it was interrupted",
            Self::Joined => "it is joined from several parts",
            Self::Dequantized => "its weights are dequantized as they are read",
            Self::Remote => "it is remote, and has no local copy",
        })
    }
}

#[derive(Clone)]
pub(crate) struct Part {
    pub buffer: Buffer<'static>,
    pub fallback: Option<Fallback>,
}

impl Part {
    /// A regular file is left where it is. Anything else is read into memory.
    pub fn from_file(file: OpenFile) -> Result<Self> {
        match file.is_regular() {
            true => Ok(Self {
                buffer: Buffer::File(Arc::new(file)),
                fallback: Some(Fallback::Requested),
            }),
            false => Self::from_stream(file.handle()),
        }
    }

    /// `asks_for_mapping` says whether the file was opened with a permit.
    pub fn from_remote(file: Arc<RemoteFile>, asks_for_mapping: bool) -> Self {
        let fallback = match (file.has_local_file(), asks_for_mapping) {
            _ if file.is_mapped() => None,
            (_, false) => Some(Fallback::Requested),
            (true, true) => Some(Fallback::Unmappable),
            (false, true) => Some(Fallback::Remote),
        };
        Self { buffer: Buffer::Remote(file), fallback }
    }

    /// Has `parse` read the file, through a cache if it is remote.
    pub fn read_headers<T>(&self, parse: impl FnOnce(&dyn ReadAt) -> Result<T>) -> Result<T> {
        let Buffer::Remote(file) = &self.buffer else { return parse(self.buffer.reader()?) };
        let cache = HeaderCache::new(file.clone());
        cache.unless_failed(parse(&cache))
    }

    pub fn from_stream(stream: impl Read) -> Result<Self> {
        let memory = Memory::from_owner(read_stream(stream, u64::MAX)?);
        Ok(Self { buffer: Buffer::Memory(memory), fallback: Some(Fallback::Stream) })
    }

    pub fn gunzipped(&self, limits: &Limits) -> Result<Self> {
        if self.fallback == Some(Fallback::Compressed) {
            bail!(Unsupported, "the file is gzipped more than once");
        }
        let (source, mut bytes) = (self.buffer.reader()?, Vec::new());
        let _held = Wanted::of(|wanted| wanted.add(&self.buffer, 0..source.len())).fetch()?;
        let mut stream =
            gunzip(source.reader(0..source.len()))?.take(limits.inflated_bytes.saturating_add(1));
        stream.read_to_end(&mut bytes).map_err(damaged_stream)?;
        within!(limits.inflated_bytes, bytes.len(), "inflated bytes")?;
        Ok(Self {
            buffer: Buffer::Memory(Memory::from_owner(bytes)),
            fallback: Some(Fallback::Compressed),
        })
    }

    /// The file, if this is one and is not mapped.
    pub fn file(&self) -> Option<&Arc<OpenFile>> {
        match &self.buffer {
            Buffer::File(file) => Some(file),
            _ => None,
        }
    }

    /// The file, mapped or not, unless it has been closed and its path leads elsewhere.
    pub fn open_file(&self) -> Option<Arc<OpenFile>> {
        match &self.buffer {
            Buffer::Memory(memory) => memory.mapped_file(),
            _ => self.file().cloned(),
        }
    }

    /// Closes the file, if it is open and not mapped, and has each read open it again.
    pub fn close(&mut self, locking: Locking) {
        if let Some(file) = self.file() {
            self.buffer = Buffer::Assembled(Arc::new(ClosedFile::new(file, locking)));
        }
    }

    /// Maps the file if it can. A `group` in which the file is marked stands in for its lock.
    pub fn mapped(self, permit: Option<MapPermit>, group: Option<Arc<GroupLock>>) -> Self {
        let (Some(permit), Some(file)) = (permit, self.file()) else { return self };
        // A limit of zero refuses the file.
        match permit.map_in_group(file, 0..file.len().min(file.mappable_len().max(1)), group) {
            Ok(memory) => Self { buffer: Buffer::Memory(memory), fallback: None },
            Err(_) => Self { fallback: Some(Fallback::Unmappable), ..self },
        }
    }

    /// Why views of this part copy, whatever their layout.
    pub fn copy_reason(&self) -> Option<CopyReason> {
        (!self.buffer.is_mapped()).then_some(CopyReason::Unmapped)
    }
}

impl super::Store {
    /// Closes the unmapped files that took one of the process's last descriptors.
    pub(crate) fn close_scarce(&mut self, locking: Locking) {
        for part in Arc::make_mut(&mut self.parts) {
            if part.file().is_some_and(|file| file.holds_scarce_descriptor()) {
                part.close(locking);
            }
        }
    }
}
