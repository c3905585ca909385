//! Copying elements into new memory, or into the caller's.

use std::ops::Range;

use pyo3::prelude::*;
use tensorfile::{ByteOrder, DType, RawTensor, Tensor, TensorRef};

use super::PyTensor;
use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, raise};
use crate::gil::{self, CHUNK_BYTES};
use crate::memory::{ReadGuard, address, refuse_overlap, source_span, span, with_dtype_details};

/// Copies `tensor` into new, writable, row-major memory, without the GIL and answering Ctrl-C.
pub(crate) fn copy_of(py: Python<'_>, tensor: &Tensor, dtype: DType) -> PyResult<Tensor> {
    let source = ReadGuard::new(tensor);
    fill_new(tensor, dtype, tensor.shape(), |out| read_in_chunks(py, &source.get(), dtype, out))
}

/// Like `Tensor.to` for each pair of a tensor on the CPU and a dtype, and faster for many.
#[pyfunction]
pub(super) fn copies(
    py: Python<'_>,
    pairs: Vec<(Bound<'_, PyTensor>, DTypeArg)>,
) -> PyResult<Vec<PyTensor>> {
    let sources = pairs.iter().map(|(tensor, dtype)| Ok((tensor.get().host()?, dtype.native()?)));
    let sources = sources.collect::<PyResult<Vec<_>>>()?;
    let (mut rest, mut copies) = (&sources[..], Vec::new());
    while let Some(&(first, dtype)) = rest.first() {
        let totals = rest.iter().scan(0usize, |total, (tensor, _)| {
            *total = total.saturating_add(tensor.byte_len());
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= CHUNK_BYTES).count();
        match count {
            0 => copies.push(copy_of(py, first, dtype)?),
            _ => copies.extend(copy_together(py, &rest[..count])?),
        }
        rest = &rest[count.max(1)..];
        py.check_signals()?;
    }
    Ok(copies.into_iter().map(|copy| PyTensor::lent(copy, true)).collect())
}

fn copy_together(py: Python<'_>, sources: &[(&Tensor, DType)]) -> PyResult<Vec<Tensor>> {
    let guard: Vec<_> = sources.iter().map(|(tensor, _)| ReadGuard::new(tensor)).collect();
    let pairs: Vec<_> = guard.iter().map(ReadGuard::get).zip(sources.iter().map(|s| s.1)).collect();
    let copies = gil::released(py, || RawTensor::copies_of(&pairs))?;
    Ok(copies.iter().map(|copy| copy.as_tensor().clone()).collect())
}

/// Converts to the dtype of `out`.
pub(super) fn read_into(py: Python<'_>, tensor: &Tensor, out: &PyTensor) -> PyResult<()> {
    out.fill(py, tensor.shape(), &source_span(tensor), |dtype, out| {
        read_in_chunks(py, &ReadGuard::new(tensor).get(), dtype, out)
    })
}

fn read_in_chunks(
    py: Python<'_>,
    source: &TensorRef<'_>,
    dtype: DType,
    out: &mut [u8],
) -> PyResult<()> {
    let bytes = out.len().max(source.byte_len());
    if bytes > CHUNK_BYTES
        && let Some(axis) = source.shape().iter().position(|&len| len > 1)
    {
        // A cut at a multiple of the largest block splits none.
        let len = source.shape()[axis];
        let middle = if len >= 512 { len / 512 * 256 } else { len / 2 };
        if let (Ok(head), Ok(tail)) = (source.slice(axis, ..middle), source.slice(axis, middle..))
            && let Ok(head_bytes) = dtype.byte_len(head.len())
        {
            let (head_out, tail_out) = out.split_at_mut(head_bytes as usize);
            read_in_chunks(py, &head, dtype, head_out)?;
            py.check_signals()?;
            return read_in_chunks(py, &tail, dtype, tail_out);
        }
    }
    gil::released_if_large(py, bytes, || source.read_bytes_into(dtype, out))
}

pub(super) fn gather(py: Python<'_>, tensor: &Tensor, rows: &[usize]) -> PyResult<Tensor> {
    let dtype = tensor.dtype();
    fill_new(tensor, dtype, &gathered_shape(tensor, rows), |out| {
        gather_in_chunks(py, tensor, rows, dtype, out)
    })
}

/// Converts to the dtype of `out`.
pub(super) fn gather_into(
    py: Python<'_>,
    tensor: &Tensor,
    rows: &[usize],
    out: &PyTensor,
) -> PyResult<()> {
    out.fill(py, &gathered_shape(tensor, rows), &source_span(tensor), |dtype, out| {
        gather_in_chunks(py, tensor, rows, dtype, out)
    })
}

impl PyTensor {
    /// Has `fill` write this array, if it has the `wanted` shape and lies apart from the `source`.
    pub fn fill(
        &self,
        py: Python<'_>,
        wanted: &[usize],
        source: &Range<usize>,
        fill: impl FnOnce(DType, &mut [u8]) -> PyResult<()>,
    ) -> PyResult<()> {
        self.check_writable_and_contiguous("out")?;
        let out = self.in_memory(py)?;
        if out.shape() != wanted {
            raise!(
                PyValueError,
                "out must have the shape {wanted:?}, but it has {:?}",
                out.shape()
            );
        }
        if out.byte_order() != ByteOrder::NATIVE {
            raise!(PyValueError, "out must be in this machine's byte order");
        }
        refuse_overlap(source, &span(out))?;
        // SAFETY: `out` is this many writable bytes, apart from the source, and given to us to fill.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address(out), out.byte_len()) };
        fill(out.dtype(), bytes)
    }
}

fn gather_in_chunks(
    py: Python<'_>,
    tensor: &Tensor,
    rows: &[usize],
    dtype: DType,
    out: &mut [u8],
) -> PyResult<()> {
    if out.len() > CHUNK_BYTES && rows.len() > 1 && out.len().is_multiple_of(rows.len()) {
        let (head, tail) = rows.split_at(rows.len() / 2);
        let (head_out, tail_out) = out.split_at_mut(out.len() / rows.len() * head.len());
        gather_in_chunks(py, tensor, head, dtype, head_out)?;
        py.check_signals()?;
        return gather_in_chunks(py, tensor, tail, dtype, tail_out);
    }
    // Each row may wait for the disk, so it counts as a page at least.
    let (source, bytes) = (ReadGuard::new(tensor), out.len().max(rows.len().saturating_mul(4096)));
    gil::released_if_large(py, bytes, || source.get().gather_bytes_into(rows, dtype, out))
}

fn gathered_shape(tensor: &Tensor, rows: &[usize]) -> Vec<usize> {
    [rows.len()].iter().chain(tensor.shape().iter().skip(1)).copied().collect()
}

fn fill_new(
    source: &Tensor,
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(&mut [u8]) -> PyResult<()>,
) -> PyResult<Tensor> {
    let new = RawTensor::empty(dtype, shape).or_raise()?;
    // SAFETY: the memory is writable, initialised and this long, and no one else has it yet.
    fill(unsafe { std::slice::from_raw_parts_mut(new.as_ptr(), new.byte_len()) })?;
    Ok(with_dtype_details(new.into_tensor(), &PyDType::of(source).into()))
}
