//! Named POSIX shared memory, laid out and named as Python's `multiprocessing.shared_memory` has it.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use super::RawMemory;
use super::disk::process_id;
use crate::error::{Error, Quoted, Result, bail};

/// A mapped segment. It holds no descriptor.
pub(crate) struct Segment {
    /// Dropped before the mapping, which keeps the segment's identity from being used again.
    claim: Option<OwnedName>,
    map: MmapRaw,
    name: String,
}

/// A name that we created and must remove, on drop at the latest.
struct OwnedName {
    name: String,
    creator: u32,
    /// Tells our segment from a later one, should someone else remove the name and use it again.
    identity: u64,
    released: AtomicBool,
}

impl Segment {
    /// Makes a segment of zeros that only this user can open, under `name` or else a random one.
    pub fn create(name: Option<&str>, len: usize) -> Result<Self> {
        let name = match name {
            Some(name) => checked_name(name)?.to_owned(),
            // A forked child has its parent's random keys, but not its id. macOS allows 30 bytes.
            None => format!("tf_{:016x}", RandomState::new().hash_one(process_id())),
        };
        // Nothing can map a segment of no bytes.
        let len = len.max(1);
        let created = os::create(&name).and_then(|file| {
            let claim = OwnedName {
                name: name.clone(),
                creator: process_id(),
                identity: os::identity(&file)?,
                released: AtomicBool::new(false),
            };
            file.set_len(len as u64)?;
            Ok((reserve_and_map(&file, len)?, claim))
        });
        let (map, claim) = created.map_err(|cause| failed("create", &name, cause))?;
        Ok(Self { map, name, claim: Some(claim) })
    }

    /// Maps the first `len` bytes of a segment that exists.
    ///
    /// # Safety
    ///
    /// Nothing shrinks the segment while it is mapped.
    pub unsafe fn attach(name: &str, len: usize) -> Result<Self> {
        let name = checked_name(name)?;
        let cannot = |cause| failed("attach", name, cause);
        let file = os::open(name).map_err(cannot)?;
        // It may well be longer: macOS rounds a segment up to whole pages.
        let found = file.metadata().map_err(cannot)?.len();
        if found < len as u64 {
            bail!(
                ShapeMismatch,
                "the tensor needs {len} bytes, but the shared memory {} has {found}",
                Quoted(name)
            );
        }
        Ok(Self {
            map: reserve_and_map(&file, len).map_err(cannot)?,
            name: name.into(),
            claim: None,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_creator(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.creator == process_id())
    }

    /// Removes the name now, if this is the segment's creator.
    pub fn unlink(&self) -> Result<()> {
        let released = self.claim.as_ref().map_or(Ok(()), OwnedName::release);
        released.map_err(|cause| failed("remove", &self.name, cause))
    }

    /// The bytes, which keep the segment and its name alive.
    pub fn memory(self: &Arc<Self>) -> RawMemory {
        let start = NonNull::new(self.map.as_mut_ptr()).unwrap_or(NonNull::dangling());
        let bytes = NonNull::slice_from_raw_parts(start, self.map.len());
        // SAFETY: the mapping is writable and lasts as long as the segment, which lends no
        // reference to its bytes.
        unsafe { RawMemory::new(bytes, true, self.clone()) }
    }
}

impl OwnedName {
    fn release(&self) -> io::Result<()> {
        if self.creator != process_id() || self.released.load(Ordering::Relaxed) {
            return Ok(());
        }
        let removed = match os::open(&self.name).and_then(|file| os::identity(&file)) {
            Ok(identity) if identity != self.identity => Ok(()),
            // Failing to look, for want of a descriptor say, is no reason to leak the segment.
            _ => os::unlink(&self.name),
        };
        match removed {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => self.released.store(true, Ordering::Relaxed),
        }
        Ok(())
    }
}

impl Drop for OwnedName {
    fn drop(&mut self) {
        let _nobody_to_tell = self.release();
    }
}

/// Python makes its segments sparse, so an attacher has to reserve their pages too.
fn reserve_and_map(file: &File, len: usize) -> io::Result<MmapRaw> {
    os::reserve(file, len as u64)?;
    MmapOptions::new().len(len).map_raw(file)
}

/// The name without the slash that POSIX puts before it and Python leaves out.
fn checked_name(name: &str) -> Result<&str> {
    let bare = name.strip_prefix('/').unwrap_or(name);
    if matches!(bare, "" | "." | "..") || bare.contains(['/', '\0']) {
        bail!(InvalidInput, "{} cannot name shared memory: it is empty or a path", Quoted(name));
    }
    Ok(bare)
}

#[cold]
fn failed(verb: &str, name: &str, cause: io::Error) -> Error {
    let action = format!("{verb} the shared memory {}", Quoted(name));
    match cause.kind() {
        io::ErrorKind::Unsupported => {
            Error::new(crate::ErrorKind::Unsupported, format!("cannot {action}")).caused_by(cause)
        }
        _ => Error::io(&action, cause),
    }
}

#[cfg(all(unix, not(target_os = "android")))]
mod os {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::Mode;
    use rustix::shm::{self, OFlags};

    use super::{File, io};

    pub fn create(name: &str) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        Ok(shm::open(format!("/{name}"), flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    pub fn open(name: &str) -> io::Result<File> {
        // On Linux the name is a file in a folder where anyone can plant a link.
        let no_links = if cfg!(target_os = "linux") { libc::O_NOFOLLOW } else { 0 };
        let flags = OFlags::RDWR | OFlags::from_bits_retain(no_links as _);
        Ok(shm::open(format!("/{name}"), flags, Mode::empty())?.into())
    }

    pub fn unlink(name: &str) -> io::Result<()> {
        Ok(shm::unlink(format!("/{name}"))?)
    }

    pub fn identity(file: &File) -> io::Result<u64> {
        Ok(file.metadata()?.ino())
    }

    /// Claims the pages now, since touching one when `/dev/shm` is full would raise SIGBUS.
    #[cfg(target_os = "linux")]
    pub fn reserve(file: &File, len: u64) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};
        use rustix::io::{Errno, retry_on_intr};

        // A signal undoes the whole call, so under a profiler's timer a large one would never end.
        const STEP: u64 = 2 << 20;
        let room = rustix::fs::fstatvfs(file)?;
        let metadata = file.metadata()?;
        // The pages that it has may lie beyond `len`, so more than this may be missing.
        let missing = len.saturating_sub(metadata.blocks() * 512);
        // Refusing now spares others the moment in which we would have taken all that there is.
        if room.f_blocks > 0 && missing > room.f_bavail.saturating_mul(room.f_frsize) {
            return Err(Errno::NOSPC.into());
        }
        let is_sparse = metadata.blocks() * 512 < metadata.len();
        for start in (0..len).step_by(STEP as usize).take_while(|_| is_sparse) {
            let step = STEP.min(len - start);
            match retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, start, step)) {
                Err(Errno::OPNOTSUPP | Errno::NOSYS) => break,
                reserved => reserved?,
            }
        }
        Ok(())
    }

    /// Elsewhere a segment is ordinary memory, with no file system of its own to fill.
    #[cfg(not(target_os = "linux"))]
    pub fn reserve(_: &File, _: u64) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(not(all(unix, not(target_os = "android"))))]
mod os {
    use super::{File, io};

    fn unsupported<T>() -> io::Result<T> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "this platform has no POSIX shared memory"))
    }

    pub fn create(_: &str) -> io::Result<File> {
        unsupported()
    }

    pub fn open(_: &str) -> io::Result<File> {
        unsupported()
    }

    pub fn unlink(_: &str) -> io::Result<()> {
        unsupported()
    }

    pub fn identity(_: &File) -> io::Result<u64> {
        unsupported()
    }

    pub fn reserve(_: &File, _: u64) -> io::Result<()> {
        unsupported()
    }
}
