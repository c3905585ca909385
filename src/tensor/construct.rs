//! Tensors over memory that the caller already has.

use super::{Layout, Provenance, Tensor, TensorMut, TensorRef};
use crate::dtype::{DType, Element};
use crate::error::{Result, bail};
use crate::storage::{Buffer, Memory};

impl Tensor {
    /// Takes over a vector of row-major elements, without copying it.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        let layout = filled_layout::<T>(elements.len(), shape)?;
        Ok(Self::over(Memory::from_vec(elements), layout))
    }

    /// Like [`from_buffer`](Self::from_buffer), but takes over the owner of the bytes.
    pub fn from_owner(
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        offset: usize,
        count: Option<usize>,
    ) -> Result<Self> {
        let memory = Memory::from_owner(owner);
        let layout = raw_extent(memory.len() as u64, dtype, offset as u64, count)?;
        Ok(Self::over(memory, layout))
    }
}

impl<'a> TensorRef<'a> {
    /// Borrows a slice of row-major elements, which must outlive the tensor and its views.
    ///
    /// ```compile_fail,E0505
    /// let elements = vec![1u8, 2];
    /// let view = tensorfile::TensorRef::from_slice(&elements, &[2])?.view::<u8>()?;
    /// drop(elements);
    /// println!("{view}");
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        let layout = filled_layout::<T>(elements.len(), shape)?;
        Ok(Self::over(Memory::borrowed(bytemuck::cast_slice(elements)), layout))
    }

    /// Borrows `count` native-order elements, `offset` bytes into `buffer`, as one axis. With no
    /// count it takes the rest of the buffer. Nothing is copied, and nothing need be aligned.
    ///
    /// # Errors
    ///
    /// [`EmptyBuffer`], [`OffsetOutsideBuffer`], [`PartialElement`] or [`CountTooLarge`].
    ///
    /// ```
    /// use tensorfile::{DType, TensorRef};
    ///
    /// let packet = [[0xff; 2], 7u16.to_ne_bytes(), 8u16.to_ne_bytes()].concat();
    /// let payload = TensorRef::from_buffer(&packet, DType::U16, 2, None)?;
    /// assert_eq!(payload.to_vec::<u16>()?, [7, 8]);
    /// assert_eq!(payload.as_ptr(), Some(packet[2..].as_ptr()));
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    ///
    /// [`EmptyBuffer`]: crate::ErrorKind::EmptyBuffer
    /// [`OffsetOutsideBuffer`]: crate::ErrorKind::OffsetOutsideBuffer
    /// [`PartialElement`]: crate::ErrorKind::PartialElement
    /// [`CountTooLarge`]: crate::ErrorKind::CountTooLarge
    pub fn from_buffer(
        buffer: &'a [u8],
        dtype: DType,
        offset: usize,
        count: Option<usize>,
    ) -> Result<Self> {
        let layout = raw_extent(buffer.len() as u64, dtype, offset as u64, count)?;
        Ok(Self::over(Memory::borrowed(buffer), layout))
    }

    /// The caller has checked that `layout` lies within `memory`.
    pub(crate) fn over(memory: Memory<'a>, layout: Layout) -> Self {
        Self::new(Buffer::Memory(memory), layout, Provenance::default())
    }
}

impl<'a> TensorMut<'a> {
    /// Borrows a slice of row-major elements for writing.
    ///
    /// A slice of `bool` is refused, since a tensor could write other bytes than 0 and 1 to it.
    pub fn from_slice<T: Element>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let layout = filled_layout::<T>(elements.len(), shape)?;
        let Some(bytes) = T::plain_bytes_mut(elements) else {
            bail!(Unsupported, "a slice of bool cannot be written as a tensor; lend bytes instead");
        };
        Self::new(bytes, layout, Provenance::default())
    }

    /// Like [`TensorRef::from_buffer`], and writes go to `buffer`.
    pub fn from_buffer(
        buffer: &'a mut [u8],
        dtype: DType,
        offset: usize,
        count: Option<usize>,
    ) -> Result<Self> {
        let layout = raw_extent(buffer.len() as u64, dtype, offset as u64, count)?;
        Self::new(buffer, layout, Provenance::default())
    }
}

fn filled_layout<T: Element>(given: usize, shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(T::DTYPE, shape)?;
    if layout.len() != given {
        bail!(
            ShapeMismatch,
            "shape {shape:?} needs {} elements, but {given} were given",
            layout.len()
        );
    }
    Ok(layout)
}

/// The layout of `count` elements, or of all that there are, `offset` bytes into `len`.
pub(crate) fn raw_extent(
    len: u64,
    dtype: DType,
    offset: u64,
    count: Option<usize>,
) -> Result<Layout> {
    let size = dtype.block_bytes() as u64;
    if size == 0 {
        bail!(InvalidInput, "{dtype} elements take no bytes, so they cannot be counted");
    }
    if len == 0 || count == Some(0) {
        let count = count.map(|count| format!(" and the count is {count}")).unwrap_or_default();
        bail!(EmptyBuffer, "there is nothing to take: the buffer has {len} bytes{count}");
    }
    if offset >= len {
        bail!(OffsetOutsideBuffer, "offset {offset} is outside the buffer, which has {len} bytes");
    }
    let (left, block) = (len - offset, dtype.block_elements());
    let count = match count {
        None if !left.is_multiple_of(size) => bail!(
            PartialElement,
            "the {left} bytes after offset {offset} in a buffer of {len} are no multiple of \
             {dtype}'s {size}"
        ),
        None => usize::try_from(left / size).unwrap_or(usize::MAX).saturating_mul(block),
        Some(count) => match count.div_ceil(block) as u128 * u128::from(size) {
            needed if needed > left.into() => bail!(
                CountTooLarge,
                "{count} {dtype} elements need {needed} bytes, but only {left} follow offset \
                 {offset} in a buffer of {len}"
            ),
            _ => count,
        },
    };
    Ok(Layout::contiguous(dtype, &[count])?.at(offset))
}
