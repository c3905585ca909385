//! Bytes and the operating system: map, read, inflate, lock, advise, reserve, replace.

mod arena;
mod attributes;
mod buffer;
pub(crate) mod disk;
mod file_copy;
mod file_system;
pub(crate) mod fork;
pub(crate) mod hub_cache;
mod inflate;
mod local;
mod memory;
mod page_cache;
mod raw_memory;
mod read_at;
pub(crate) mod remote;
mod replace;
mod row_log;
pub(crate) mod shared_memory;
#[cfg(test)]
pub(crate) mod simulator;
mod temporary;
mod tiles;

use std::io::Read;

pub(crate) use buffer::{Buffer, Deferred, Route};
pub(crate) use disk::DiskFile;
pub(crate) use file_copy::FileCopy;
pub(crate) use file_system::FileSystem;
pub(crate) use inflate::{gunzip, inflate};
pub(crate) use local::descriptors::{ClosedFile, GroupLock, descriptor_limit};
pub(crate) use local::file::{Access, OpenFile};
pub(crate) use local::lock::{self, FolderLock, Locking};
pub(crate) use local::mapping::{MapPermit, Sharing};
pub(crate) use local::origin::{Identity, Origin, stable_hash};
pub use local::private::Isolation;
pub(crate) use local::rules::Rules;
#[cfg(all(test, unix))]
pub(crate) use local::rules::injection;
pub(crate) use memory::{BytesMut, Memory, MemoryMut};
#[cfg(all(test, target_os = "linux"))]
pub(crate) use page_cache::test_folder;
pub use page_cache::{Advice, Residency};
pub(crate) use page_cache::{Footprint, Pages, read_ahead};
pub(crate) use raw_memory::RawMemory;
pub(crate) use read_at::{ReadAt, VisitInput};
pub(crate) use replace::{LockWait, Replacement, Staged, exclude_updaters, folder_of};
pub(crate) use row_log::{RowLog, Rows};
pub(crate) use temporary::Temporary;
pub(crate) use tiles::{Extent, Run, Tiled, Tiles, Tiling};

use crate::error::{Error, IoContext, Result};

/// Allocates `len` zeroed elements, failing rather than aborting when memory is short.
pub(crate) fn zeroed_vec<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let mut elements = bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::out_of_memory(len as u128 * size_of::<T>() as u128))?;
    page_cache::prefer_huge(&mut elements);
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
