//! The buffer protocol, in both directions.

use std::ffi::{CStr, CString, c_int};
use std::ptr;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use tensorfile::{ByteOrder, DType, Tensor};

use crate::error::raise;
use crate::memory::{address, span};

/// Native sizes and standard ones agree for all of these.
const CODES: &[(DType, &str)] = &[
    (DType::F32, "f"),
    (DType::F64, "d"),
    (DType::F16, "e"),
    (DType::U8, "B"),
    (DType::I8, "b"),
    (DType::U16, "H"),
    (DType::I16, "h"),
    (DType::U32, "I"),
    (DType::I32, "i"),
    (DType::U64, "Q"),
    (DType::I64, "q"),
    (DType::Bool, "?"),
    (DType::C64, "Zf"),
    (DType::C128, "Zd"),
];

/// Memory that a Python object has lent. It stays where it is until this is dropped.
pub(crate) struct Loan(
    /// Boxed, since exporters may point it at itself.
    Box<ffi::Py_buffer>,
);

// SAFETY: the description never changes, and is released only while attached to Python.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Sync for Loan {}

impl Loan {
    /// Borrows an object's bytes, which must be contiguous.
    pub fn bytes(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::request(object, ffi::PyBUF_SIMPLE)
    }

    /// Borrows an object's elements, with their type, shape and strides.
    pub fn elements(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::request(object, ffi::PyBUF_RECORDS_RO)
    }

    pub fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is alive, and we are attached.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    fn request(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, we are attached, and `view` is ours to fill.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub fn address(&self) -> *mut u8 {
        self.0.buf.cast()
    }

    pub fn byte_len(&self) -> usize {
        self.0.len as usize
    }

    pub fn is_writable(&self) -> bool {
        self.0.readonly == 0
    }

    /// # Safety
    ///
    /// The loan was made by [`bytes`](Self::bytes), and nothing writes them during the borrow.
    pub unsafe fn as_slice(&self) -> &[u8] {
        match self.byte_len() {
            0 => &[],
            // SAFETY: the exporter lent this many contiguous bytes.
            len => unsafe { std::slice::from_raw_parts(self.address(), len) },
        }
    }

    pub fn shape(&self) -> &[usize] {
        self.per_axis(self.0.shape.cast()).unwrap_or_default()
    }

    /// `None` means row-major.
    pub fn strides(&self) -> Option<&[isize]> {
        self.per_axis(self.0.strides)
    }

    /// `None` for records, text and whatever else is not a plain number.
    pub fn element(&self) -> Option<(DType, ByteOrder)> {
        let format = match self.0.format.is_null() {
            true => "B",
            // SAFETY: the exporter keeps this C string for as long as the loan.
            false => unsafe { CStr::from_ptr(self.0.format) }.to_str().ok()?,
        };
        let order = match format.as_bytes().first()? {
            b'<' => ByteOrder::Little,
            b'>' | b'!' => ByteOrder::Big,
            _ => ByteOrder::NATIVE,
        };
        let code = match (format.trim_start_matches(['@', '=', '<', '>', '!']), self.0.itemsize) {
            ("l" | "n", 4) => "i",
            ("l" | "n", 8) => "q",
            ("L" | "N", 4) => "I",
            ("L" | "N", 8) => "Q",
            (code, _) => code,
        };
        let &(dtype, _) = CODES.iter().find(|(_, known)| *known == code)?;
        (dtype.block_bytes() as isize == self.0.itemsize).then_some((dtype, order))
    }

    fn per_axis<T>(&self, numbers: *mut T) -> Option<&[T]> {
        // SAFETY: the exporter keeps one number for each axis for as long as the loan.
        (!numbers.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(numbers, self.0.ndim as _) })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: the view was filled by `PyObject_GetBuffer`, and is released once. If the
        // interpreter is gone, so is the exporter.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// A loan of bytes, as the library takes an owner of bytes.
#[derive(Clone)]
pub(crate) struct LentBytes(Arc<Loan>);

impl LentBytes {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Arc::new(Loan::bytes(object)?)))
    }

    pub fn is_writable(&self) -> bool {
        self.0.is_writable()
    }
}

impl AsRef<[u8]> for LentBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it is a loan of bytes. Like NumPy, we leave it to the user not to write them while
        // a call is reading them.
        unsafe { self.0.as_slice() }
    }
}

/// Some bytes of a tensor, lent through the buffer protocol.
#[pyclass(module = "tensorfile._native", frozen)]
pub(crate) struct Bytes {
    address: usize,
    len: usize,
    writable: bool,
    _keeper: Tensor,
}

impl Bytes {
    /// The bytes from the lowest element of `tensor`, which is in memory, to its highest.
    pub fn spanning(tensor: Tensor, writable: bool) -> Self {
        let span = span(&tensor);
        Self { address: span.start, len: span.len(), writable, _keeper: tensor }
    }
}

#[pymethods]
impl Bytes {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let &Self { address, len, writable, .. } = this.get();
        let (start, read_only) =
            (ptr::with_exposed_provenance_mut(address), c_int::from(!writable));
        // SAFETY: Python gave us `view` to fill, and it will hold `this`, which keeps the bytes.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as _, read_only, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    fn __len__(&self) -> usize {
        self.len
    }
}

/// What a lent view points to, besides the elements.
struct Description {
    format: CString,
    shape: Vec<isize>,
    strides: Vec<isize>,
}

/// The format of a tensor's elements, if the protocol has one.
pub(crate) fn format_of(tensor: &Tensor) -> Option<CString> {
    let (_, code) = CODES.iter().find(|(dtype, _)| *dtype == tensor.dtype())?;
    // `memoryview` indexes only formats that have no prefix.
    let prefix = match tensor.byte_order() {
        order if order == ByteOrder::NATIVE => "",
        ByteOrder::Little => "<",
        ByteOrder::Big => ">",
    };
    CString::new([prefix, code].concat()).ok()
}

/// Fails unless `tensor` can be described in the way that `flags` ask.
pub(crate) fn check_request(tensor: &Tensor, writable: bool, flags: c_int) -> PyResult<()> {
    let asks = |flag| flags & flag == flag;
    if asks(ffi::PyBUF_WRITABLE) && !writable {
        raise!(PyBufferError, "the tensor is read-only");
    }
    if asks(ffi::PyBUF_FORMAT) && format_of(tensor).is_none() {
        let dtype = tensor.dtype();
        raise!(
            PyBufferError,
            "buffers have no format for {dtype}; use .view('uint8') for the bytes"
        );
    }
    let reversed: Vec<usize> = (0..tensor.shape().len()).rev().collect();
    let column_major = || tensor.permute(&reversed).is_ok_and(|tensor| tensor.is_contiguous());
    let suits = if asks(ffi::PyBUF_F_CONTIGUOUS) {
        column_major()
    } else if asks(ffi::PyBUF_ANY_CONTIGUOUS) {
        tensor.is_contiguous() || column_major()
    } else {
        tensor.is_contiguous() || (asks(ffi::PyBUF_STRIDES) && !asks(ffi::PyBUF_C_CONTIGUOUS))
    };
    if !suits {
        raise!(PyBufferError, "the tensor is not contiguous; use .copy()");
    }
    if asks(ffi::PyBUF_ND) && tensor.dtype().size().is_none() {
        raise!(PyBufferError, "{} elements have no size; use .view('uint8')", tensor.dtype());
    }
    Ok(())
}

/// Describes `tensor` in `view`, for a request that [`check_request`] has passed.
///
/// # Safety
///
/// `view` is valid for writes and will be given to [`release`]. `exporter` keeps the tensor's memory.
pub(crate) unsafe fn lend(
    view: *mut ffi::Py_buffer,
    flags: c_int,
    exporter: Bound<'_, PyAny>,
    tensor: &Tensor,
    writable: bool,
) {
    let asks = |flag| flags & flag == flag;
    let mut described = Box::new(Description {
        format: format_of(tensor).unwrap_or_default(),
        shape: tensor.shape().iter().map(|&len| len as isize).collect(),
        strides: tensor.strides().to_vec(),
    });
    let has_axes = !described.shape.is_empty();
    let mut filled = ffi::Py_buffer::new();
    filled.buf = address(tensor).cast();
    filled.obj = exporter.into_ptr();
    filled.len = tensor.byte_len() as isize;
    filled.itemsize = tensor.dtype().size().unwrap_or(1) as isize;
    filled.readonly = c_int::from(!writable);
    filled.ndim = if asks(ffi::PyBUF_ND) { described.shape.len() as c_int } else { 1 };
    if asks(ffi::PyBUF_FORMAT) {
        filled.format = described.format.as_ptr().cast_mut();
    }
    if asks(ffi::PyBUF_ND) && has_axes {
        filled.shape = described.shape.as_mut_ptr();
    }
    if asks(ffi::PyBUF_STRIDES) && has_axes {
        filled.strides = described.strides.as_mut_ptr();
    }
    filled.internal = Box::into_raw(described).cast();
    // SAFETY: the caller's promise.
    unsafe { view.write(filled) };
}

/// # Safety
///
/// `view` was filled by [`lend`], and is released once.
pub(crate) unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `lend` put this box there.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Description>()) });
}
