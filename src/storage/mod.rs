//! Bytes and the operating system: map, read, inflate, lock, advise, reserve, replace.

mod arena;
mod buffer;
mod bulk;
pub(crate) mod disk;
mod file;
mod hub_cache;
mod inflate;
pub(crate) mod lock;
mod mapping;
mod memory;
mod pages;
#[cfg(target_os = "linux")]
mod probe;
mod raw_memory;
mod read_at;
mod replace;
pub(crate) mod shared_memory;
#[cfg(test)]
pub(crate) mod simulator;
#[cfg(all(test, target_os = "linux"))]
mod testing;

use std::io::Read;

pub(crate) use buffer::{Buffer, Deferred, Route};
pub(crate) use bulk::read_ahead_budget;
pub(crate) use disk::DiskFile;
pub(crate) use file::{Access, Identity, OpenFile, Origin};
pub(crate) use inflate::{gunzip, inflate};
pub(crate) use lock::{FolderLock, Locking};
pub(crate) use mapping::{MapPermit, Sharing};
pub(crate) use memory::{Memory, MemoryMut};
pub use pages::{Advice, Residency};
pub(crate) use pages::{HugeFaults, Pages};
pub(crate) use raw_memory::RawMemory;
pub(crate) use read_at::ReadAt;
pub(crate) use replace::{Replacement, Staged, exclude_updaters, folder_of};

use crate::error::{Error, IoContext, Result};

/// Allocates `len` zeroed elements, failing rather than aborting when memory is short.
pub(crate) fn zeroed_vec<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let mut elements = bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::out_of_memory(len as u128 * size_of::<T>() as u128))?;
    pages::prefer_huge(&mut elements);
    Ok(elements)
}

/// Reads a stream to its end, or to `most` bytes. Memory grows only as bytes arrive.
pub(crate) fn read_stream(stream: impl Read, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(most).read_to_end(&mut bytes).while_trying("read")?;
    Ok(bytes)
}

/// Narrows a length that is about to be allocated or mapped.
pub(crate) fn addressable(len: u64) -> Result<usize> {
    isize::try_from(len).map(|len| len as usize).map_err(|_| Error::out_of_memory(len))
}
