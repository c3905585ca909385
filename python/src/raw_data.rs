//! Bare bytes as a tensor, and a tensor as bare bytes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use pyo3::prelude::*;
use tensorfile::{ByteCursor, Error, ErrorKind, FileTensor, TensorRef};

use crate::buffer::Loan;
use crate::dtype::{self, DTypeArg};
use crate::error::{OrRaise, raise};
use crate::gil;
use crate::imports::type_name;
use crate::memory::{Foreign, refuse_overlap, source_span, with_dtype_details};
use crate::tensor::PyTensor;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Cursor>()?;
    module.add_function(wrap_pyfunction!(frombuffer, module)?)?;
    module.add_function(wrap_pyfunction!(from_descriptor, module)?)
}

/// Takes `count` elements, or all that there are, `offset` bytes into a buffer. Nothing is copied,
/// and the tensor is writable if the buffer is.
#[pyfunction]
#[pyo3(signature = (buffer, dtype, count = -1, offset = 0))]
#[pyo3(text_signature = "(buffer, dtype, count=-1, offset=0)")]
fn frombuffer(
    buffer: &Bound<'_, PyAny>,
    dtype: DTypeArg,
    count: i128,
    offset: i128,
) -> PyResult<PyTensor> {
    if !Loan::is_offered_by(buffer) {
        raise!(PyValueError, "a {} does not implement the buffer protocol", type_name(buffer));
    }
    let loan = match Loan::bytes(buffer) {
        Ok(loan) => loan,
        Err(why) => raise!(PyValueError, "the buffer must be contiguous bytes: {why}"),
    };
    let Ok(offset) = usize::try_from(offset) else {
        let len = loan.byte_len();
        raise!(PyValueError, "offset {offset} is outside the buffer, which has {len} bytes");
    };
    let element = dtype.element.dtype;
    // SAFETY: these are contiguous bytes, and only their number is looked at.
    let found = TensorRef::from_buffer(unsafe { loan.as_slice() }, element, offset, counted(count));
    let found = found.or_raise()?;
    let whole = [found.byte_len()];
    let bytes = Foreign::bytes(loan.address().wrapping_add(offset), &whole);
    let (len, writable) = (found.len(), loan.is_writable());
    // SAFETY: the loan keeps the bytes, and these were just found to lie among them.
    let bytes = unsafe { bytes.into_tensor(loan) }.or_raise()?;
    let tensor = bytes.reinterpret(element).and_then(|all| all.reshape(&[len])).or_raise()?;
    Ok(PyTensor::lent(with_dtype_details(tensor, &dtype), writable))
}

/// Takes elements at the cursor of an open file, and moves the cursor past them.
#[pyfunction]
fn from_descriptor(
    py: Python<'_>,
    descriptor: isize,
    dtype: DTypeArg,
    count: i128,
    byte_order: &str,
) -> PyResult<PyTensor> {
    let (file, order) = (duplicate(descriptor)?, dtype::byte_order(byte_order)?);
    let taken = gil::released(py, || {
        // SAFETY: it becomes a raw tensor, which tolerates other writers. As with `mmap`, not
        // truncating the file is left to the user.
        let taken =
            unsafe { FileTensor::from_file(&file, dtype.element.dtype, order, counted(count)) };
        taken?.into_raw().tensor_mut("data")
    })?;
    Ok(PyTensor::lent(with_dtype_details(taken.as_tensor().clone(), &dtype.element.into()), true))
}

/// A negative count means all.
fn counted(count: i128) -> Option<usize> {
    (count >= 0).then(|| usize::try_from(count).unwrap_or(usize::MAX))
}

#[cfg(unix)]
fn duplicate(descriptor: isize) -> io::Result<File> {
    let descriptor = i32::try_from(descriptor).ok().filter(|&descriptor| descriptor >= 0);
    let descriptor = descriptor.ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the caller's file object keeps it open during this call.
    Ok(unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}

#[cfg(windows)]
fn duplicate(handle: isize) -> io::Result<File> {
    // SAFETY: the caller's file object keeps it open during this call.
    let handle = unsafe { std::os::windows::io::BorrowedHandle::borrow_raw(handle as _) };
    Ok(handle.try_clone_to_owned()?.into())
}

/// Reads and seeks in a tensor's row-major, little-endian bytes.
#[pyclass(module = "tensorfile._native")]
struct Cursor {
    cursor: ByteCursor<'static>,
    source: Range<usize>,
}

#[pymethods]
impl Cursor {
    #[new]
    fn new(tensor: &PyTensor) -> PyResult<Self> {
        Ok(Self { cursor: tensor.host()?.cursor(), source: source_span(tensor.host()?) })
    }

    fn readinto(&mut self, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        let loan = Loan::bytes(buffer)?;
        if !loan.is_writable() {
            raise!(PyTypeError, "readinto needs a writable buffer");
        }
        if loan.byte_len() == 0 {
            return Ok(0);
        }
        let start = loan.address().addr();
        refuse_overlap(&self.source, &(start..start + loan.byte_len()))?;
        // SAFETY: the loan is of this many writable bytes, which are not the tensor's own. By the
        // user's promise nothing else touches them.
        let out = unsafe { std::slice::from_raw_parts_mut(loan.address(), loan.byte_len()) };
        gil::released_if_large(buffer.py(), out.len(), || self.cursor.read(out).map_err(ours))
    }

    fn seek(&mut self, offset: i64, whence: i32) -> PyResult<u64> {
        let to = match (whence, u64::try_from(offset)) {
            (0, Ok(position)) => SeekFrom::Start(position),
            (0, Err(_)) => raise!(PyValueError, "cannot seek before the start"),
            (1, _) => SeekFrom::Current(offset),
            (2, _) => SeekFrom::End(offset),
            _ => raise!(PyValueError, "whence must be 0, 1 or 2, not {whence}"),
        };
        self.cursor.seek(to).map_err(ours).or_raise()
    }
}

fn ours(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::new(ErrorKind::InvalidInput, other.to_string()))
}
