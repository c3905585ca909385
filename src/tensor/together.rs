//! Copying many tensors in one job, which is faster than copying each in its turn.

use super::{Layout, Provenance, RawTensor, Tensor, TensorRef, fetch};
use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::kernel::pool;
use crate::storage::{Buffer, MemoryMut};

/// A thread takes neighbours up to about this size, so that threads seldom share a huge page.
const RUN_BYTES: usize = 8 << 20;

impl RawTensor {
    /// Copies each tensor, as the dtype beside it, into writable row-major memory of its own.
    ///
    /// This is how [`Store::load`](crate::Store::load) copies. It blocks on the disk, and uses
    /// several threads however small each tensor is.
    pub fn copies_of(sources: &[(TensorRef<'_>, DType)]) -> Result<Vec<Self>> {
        copy_all(sources, |mut memory, layout, origin| Self::new(memory.share(), layout, origin))
    }
}

impl Tensor {
    /// Like [`to_dtype`](Self::to_dtype) for each tensor.
    pub(crate) fn copies_of(sources: &[(Self, DType)]) -> Result<Vec<Self>> {
        copy_all(sources, |memory, layout, origin| {
            Self::new(Buffer::Memory(memory.freeze()), layout, origin)
        })
    }
}

fn copy_all<T>(
    sources: &[(TensorRef<'_>, DType)],
    finish: impl Fn(MemoryMut, Layout, Provenance) -> T,
) -> Result<Vec<T>> {
    let layout_of = |(tensor, dtype): &(TensorRef<'_>, DType)| {
        tensor.conversion(*dtype, ByteOrder::NATIVE)?;
        tensor.provenance.blame(Layout::contiguous(*dtype, tensor.shape()))
    };
    let layouts = sources.iter().map(layout_of).collect::<Result<Vec<_>>>()?;
    let lens: Vec<usize> = layouts.iter().map(Layout::byte_len).collect();
    let mut memories = MemoryMut::zeroed_together(&lens)?;

    let mut copies = sources.iter().zip(memories.iter_mut().map(MemoryMut::bytes_mut));
    let runs = std::iter::from_fn(|| {
        let (mut run, mut bytes) = (Vec::new(), 0);
        while bytes < RUN_BYTES
            && let Some((source, out)) = copies.next()
        {
            bytes += out.len();
            run.push((source, out));
        }
        (!run.is_empty()).then_some(run)
    });
    pool::try_for_each(lens.iter().map(|&len| len as u64).sum(), runs, |run| {
        run.into_iter().try_for_each(|((tensor, dtype), out)| {
            fetch::read_in_with_neighbours(&tensor.buffer, &tensor.layout.grid());
            tensor.read_bytes_into(*dtype, out)
        })
    })?;

    let copies = memories.into_iter().zip(layouts).zip(sources);
    let finish = |((memory, layout), (tensor, _)): (_, &(TensorRef<'_>, _))| {
        finish(memory, layout, tensor.provenance.of_copy())
    };
    Ok(copies.map(finish).collect())
}
