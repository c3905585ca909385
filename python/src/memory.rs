//! Tensors as addresses: where their elements are, and making one from someone else's.

use std::any::Any;
use std::ops::Range;

use pyo3::PyResult;
use tensorfile::{DType, RawTensor, Tensor, TensorRef};

use crate::dtype::{DTypeArg, PyDType};
use crate::error::raise;

/// Where the first element is, or null if the tensor is not in memory.
pub(crate) fn address(tensor: &TensorRef<'_>) -> *mut u8 {
    tensor.as_ptr().unwrap_or_default().cast_mut()
}

/// The addresses from the lowest element to the end of the highest. Empty if it is not in memory.
pub(crate) fn span(tensor: &Tensor) -> Range<usize> {
    span_from(address(tensor), tensor)
}

/// Like [`span`], only for comparing addresses: it does not read an unmapped tensor in.
pub(crate) fn source_span(tensor: &Tensor) -> Range<usize> {
    // An empty slice starts where its tensor does.
    let empty = (!tensor.is_in_memory()).then(|| tensor.slice(0, ..0).ok()).flatten();
    span_from(address(empty.as_ref().unwrap_or(tensor)), tensor)
}

fn span_from(first: *mut u8, tensor: &Tensor) -> Range<usize> {
    let first = first.expose_provenance();
    if first == 0 || tensor.is_empty() {
        return first..first;
    } else if tensor.is_contiguous() {
        return first..first + tensor.byte_len();
    }
    // The strides of a packed dtype count elements.
    let (block_bytes, block) = (tensor.dtype().block_bytes(), tensor.dtype().block_elements());
    let in_bytes = |reach| if block > 1 { reach / block * block_bytes } else { reach };
    let (mut before, mut after) = (0, 0);
    for (&len, &stride) in tensor.shape().iter().zip(tensor.strides()) {
        *(if stride < 0 { &mut before } else { &mut after }) += (len - 1) * stride.unsigned_abs();
    }
    first - in_bytes(before)..first + in_bytes(after) + block_bytes
}

/// Fails if the addresses that a call would read and write have any in common.
pub(crate) fn refuse_overlap(read: &Range<usize>, written: &Range<usize>) -> PyResult<()> {
    if read.start.max(written.start) < read.end.min(written.end) {
        raise!(PyValueError, "out shares memory with the tensor that is read");
    }
    Ok(())
}

/// Gives a tensor the byte order and the NumPy description that a dtype argument carries.
pub(crate) fn with_dtype_details(tensor: Tensor, dtype: &DTypeArg) -> Tensor {
    let tensor = match tensor.byte_order() == dtype.byte_order {
        true => tensor,
        false => tensor.with_byte_order(dtype.byte_order),
    };
    match &dtype.element.numpy_descr {
        Some(descr) => tensor.with_numpy_descr(descr),
        None => tensor,
    }
}

/// A tensor made ready to be read at full speed.
///
/// The library reads memory that Python can write through atomics, which is slow. Like NumPy, we
/// leave it to the user not to write an array while a call reads it: that gives a mix of values.
pub(crate) enum ReadGuard {
    InMemory(RawTensor),
    OnDisk(Tensor),
}

impl ReadGuard {
    pub fn new(tensor: &Tensor) -> Self {
        let raw = tensor.is_in_memory().then(|| tensor.to_raw().ok()).flatten();
        raw.map_or_else(|| Self::OnDisk(tensor.clone()), Self::InMemory)
    }

    pub fn get(&self) -> TensorRef<'_> {
        match self {
            // SAFETY: by the user's promise (see the crate's docs), nothing writes it meanwhile.
            Self::InMemory(raw) => unsafe { raw.assume_unchanged() },
            Self::OnDisk(tensor) => tensor.clone(),
        }
    }
}

/// Elements that someone else keeps. For a packed dtype, the shape and the strides are of bytes.
pub(crate) struct Foreign<'a> {
    pub first: *mut u8,
    pub dtype: DTypeArg,
    pub shape: &'a [usize],
    /// In bytes. `None` means row-major.
    pub strides: Option<&'a [isize]>,
}

impl<'a> Foreign<'a> {
    pub fn bytes(first: *mut u8, shape: &'a [usize]) -> Self {
        Self { first, dtype: PyDType::from(DType::U8).into(), shape, strides: None }
    }

    /// # Safety
    ///
    /// The elements stay where they are until `owner` is dropped. They can be read, or else the
    /// result is never read.
    pub unsafe fn into_tensor(self, owner: impl Any + Send + Sync) -> tensorfile::Result<Tensor> {
        let Self { first, dtype, shape, strides } = self;
        let element = dtype.element.dtype;
        let unit = if element.size().is_some() { element } else { DType::U8 };
        // SAFETY: the caller's promise. The library itself is not allowed to write.
        let raw = unsafe { RawTensor::from_raw_parts(first, unit, shape, strides, false, owner) }?;
        let tensor = match unit == element {
            true => raw.as_tensor().clone(),
            false => raw.as_tensor().reinterpret(element)?,
        };
        Ok(with_dtype_details(tensor, &dtype))
    }
}
