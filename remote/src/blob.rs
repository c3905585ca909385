//! The blobs that need no cache: a remote file read into the caller's buffers, and a local copy.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};

use tensorfile::{Blob, Result};

use crate::object::{Object, Sink, merge};

/// Ranges this close are fetched together. A request takes as long as a far wider gap would, but
/// many run at once, and a rank that wants a quarter of each tensor should fetch little more.
const GAP: u64 = 64 << 10;

impl Blob for Object {
    fn len(&self) -> u64 {
        self.len()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_ranges(&mut [(offset, out)])
    }

    fn read_ranges(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        let mut targets = Vec::with_capacity(reads.len());
        for (offset, out) in reads {
            let in_head = usize::try_from(*offset)
                .ok()
                .and_then(|at| self.head().get(at..)?.get(..out.len()));
            match in_head {
                Some(bytes) => out.copy_from_slice(bytes),
                None => targets.push(Target::new(*offset, out)),
            }
        }
        if targets.is_empty() {
            return Ok(());
        }
        targets.sort_unstable_by_key(|target| target.start);
        let mut reach = 0;
        for target in &mut targets {
            reach = reach.max(target.end);
            target.reach = reach;
        }
        let ranges = merge(targets.iter().map(|target| target.start..target.end), GAP);
        let guard = BufferGuard(Arc::new(Buffers(RwLock::new(targets))));
        self.transfer(&ranges, guard.0.clone())
    }

    fn version(&self) -> Option<String> {
        self.version()
    }
}

/// The caller's buffers, in the order of their offsets. The runtime's threads copy into them straight
/// from each connection's buffer.
struct Buffers(RwLock<Vec<Target>>);

struct Target {
    start: u64,
    end: u64,
    /// The furthest end of this target and those before it.
    reach: u64,
    out: *mut u8,
}

impl Target {
    fn new(start: u64, out: &mut [u8]) -> Self {
        Self { start, end: start.saturating_add(out.len() as u64), reach: 0, out: out.as_mut_ptr() }
    }
}

// SAFETY: a target stands for a `&mut [u8]`, which may go to another thread.
unsafe impl Send for Target {}
// SAFETY: threads that share a target write different bytes of it, as `write` explains.
unsafe impl Sync for Target {}

impl Sink for Buffers {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (targets, end) =
            (self.0.read().unwrap_or_else(PoisonError::into_inner), offset + bytes.len() as u64);
        let first = targets.partition_point(|target| target.reach <= offset);
        for target in targets[first..].iter().take_while(|target| target.start < end) {
            let (from, to) = (target.start.max(offset), target.end.min(end));
            if from < to {
                let part = &bytes[(from - offset) as usize..(to - offset) as usize];
                // SAFETY: `from..to` lies within the target, whose buffer stays borrowed until the
                // guard has emptied the list, and that waits for our lock. A transfer delivers each
                // offset once, so no other thread writes these bytes.
                unsafe {
                    target
                        .out
                        .add((from - target.start) as usize)
                        .copy_from_nonoverlapping(part.as_ptr(), part.len())
                };
            }
        }
        Ok(())
    }
}

/// Takes the buffers back, since a transfer that was cancelled may run a little longer.
struct BufferGuard(Arc<Buffers>);

impl Drop for BufferGuard {
    fn drop(&mut self) {
        self.0.0.write().unwrap_or_else(PoisonError::into_inner).clear();
    }
}

/// A whole file that another program has downloaded. A store maps it.
pub(crate) struct LocalFile {
    path: PathBuf,
    file: File,
    pub len: u64,
    version: String,
}

impl LocalFile {
    pub fn open(path: PathBuf, version: String) -> io::Result<Self> {
        if !path.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = File::open(&path)?;
        Ok(Self { len: file.metadata()?.len(), path, file, version })
    }
}

impl Blob for LocalFile {
    fn len(&self) -> u64 {
        self.len
    }

    /// A store reads the local file itself, so this is seldom called.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.read_exact(out)?)
    }

    fn version(&self) -> Option<String> {
        Some(self.version.clone())
    }

    fn local_file(&self) -> Option<&File> {
        Some(&self.file)
    }
}
