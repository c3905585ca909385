//! Bytes and the operating system.

mod inflate;
mod read_at;

pub(crate) use inflate::{gunzip, inflate};
pub(crate) use read_at::ReadAt;

use crate::error::{Error, Result};

/// Allocates `len` zeroed elements, failing rather than aborting when memory is short.
pub(crate) fn zeroed_vec<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::out_of_memory(len as u128 * size_of::<T>() as u128))
}
