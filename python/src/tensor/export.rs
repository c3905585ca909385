//! Handing a tensor's memory to other libraries.

use std::borrow::Cow;
use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object};
use numpy::{
    PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use tensorfile::{ByteOrder, DTypeKind, Isolation, RawTensor, Tensor};

use super::{Memory, PyTensor, copy_of};
use crate::buffer::{self, Bytes};
use crate::dlpack;
use crate::dtype::{PyDType, no_array_type};
use crate::error::{self, raise};
use crate::imports::{cached, hooks};
use crate::memory::address;
use crate::{gil, network};

/// A NumPy array over the elements of `tensor`, which are read first if they are not in memory.
/// `writable` is a promise that they may be written, as those of a writable raw tensor may.
pub(crate) fn to_numpy(
    py: Python<'_>,
    tensor: Tensor,
    writable: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let dtype = numpy_dtype(py, &tensor)?;
    let has_address = tensor.is_in_memory() || tensor.as_ptr().is_some();
    let tensor = if has_address { tensor } else { read(py, &tensor)? };
    let (shape, strides) = (tensor.shape().as_ptr().cast_mut(), tensor.strides().as_ptr());
    let flags = if writable { NPY_ARRAY_WRITEABLE } else { 0 };
    // NumPy's C interface is several times faster than `numpy.ndarray`, which counts for small arrays.
    // SAFETY: the layout, which NumPy only reads, describes memory that the array's base will keep.
    // Each function takes over the reference that `into_ptr` gives up, even if it fails.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_ptr().cast(),
            tensor.shape().len() as c_int,
            shape.cast(),
            strides.cast_mut().cast(),
            address(&tensor).cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let base = Bound::new(py, Bytes::spanning(tensor, writable))?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// A new, row-major NumPy array, once `fill` has written its bytes.
pub(crate) fn empty_array<'py>(
    dtype: Bound<'py, PyAny>,
    shape: &[usize],
    fill: impl FnOnce(&mut [u8]) -> PyResult<()>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = dtype.py();
    // SAFETY: NumPy only reads the shape, and takes over the reference that `into_ptr` gives up.
    let array = unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_ptr().cast(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            ptr::null_mut(),
            ptr::null_mut(),
            0,
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked::<PyUntypedArray>()
    };
    let len = array.len() * array.dtype().itemsize();
    // SAFETY: the array is this many writable bytes, never at null, and no one else has it yet.
    fill(unsafe {
        let data = array.cast_unchecked::<PyArrayDyn<u8>>().data();
        std::slice::from_raw_parts_mut(data, len)
    })?;
    Ok(array.into_any())
}

fn numpy_dtype<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let dtype = PyDType::of(tensor).numpy(py)?;
    match tensor.byte_order() == ByteOrder::NATIVE {
        true => Ok(dtype),
        false => dtype.call_method0("newbyteorder"),
    }
}

fn read(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    copy_of(py, tensor, tensor.dtype())
}

/// The elements as one run of bytes, row-major and in native order, and whether that took a copy.
#[pyfunction]
pub(super) fn bytes_of(py: Python<'_>, tensor: &PyTensor) -> PyResult<(Bytes, bool)> {
    let host = tensor.host()?;
    // Asking a store for writable memory would mark its checksum unknown.
    let writable = matches!(tensor.memory, Memory::Writable);
    match host.is_contiguous() && host.byte_order() == ByteOrder::NATIVE && host.as_ptr().is_some()
    {
        true if tensor.is_writable() && !writable => {
            Ok((Bytes::spanning(host.clone(), false), false))
        }
        true => Ok((Bytes::spanning(tensor.in_memory(py)?.clone(), writable), false)),
        false => Ok((Bytes::spanning(read(py, host)?, true), true)),
    }
}

/// A torch tensor over the elements, for callers that only read it or give a warning of their own.
#[pyfunction]
pub(super) fn to_torch_unwarned<'py>(
    py: Python<'py>,
    tensor: &PyTensor,
) -> PyResult<Bound<'py, PyAny>> {
    Ok(tensor.to_torch(py)?.0)
}

/// Memory for a consumer that may write it whatever it is told.
struct Export {
    tensor: Tensor,
    /// Whether writes are seen by no one else.
    is_private: bool,
    is_copy: bool,
}

impl PyTensor {
    /// The elements at an address that lasts as long as `self`, ready to be written if `self` is
    /// writable.
    pub fn in_memory(&self, py: Python<'_>) -> PyResult<&Tensor> {
        Ok(match self.to_export(py)? {
            Cow::Borrowed(tensor) => tensor,
            Cow::Owned(tensor) => self.exported.get_or_init(|| Box::new(tensor)),
        })
    }

    fn to_export(&self, py: Python<'_>) -> PyResult<Cow<'_, Tensor>> {
        let tensor = self.host()?;
        if let Some(exported) = self.exported.get() {
            return Ok(Cow::Borrowed(exported));
        }
        Ok(Cow::Owned(match &self.memory {
            _ if self.may_be_remote() => match map_fetched(py, tensor, Isolation::Shared)? {
                Some(private) => private,
                None => read(py, tensor)?,
            },
            _ if tensor.as_ptr().is_none() => read(py, tensor)?,
            Memory::Stored(member) if member.is_writable() => {
                gil::released(py, || member.prepare_to_write().map(|()| tensor.clone()))?
            }
            // A read-only array may yet reach `torch.from_numpy`, so it is never a read-only mapping.
            Memory::Stored(_) => match tensor.map_private(Isolation::Shared) {
                Ok(private) => private.map_or_else(|| tensor.clone(), RawTensor::into_tensor),
                Err(_) => read(py, tensor)?,
            },
            _ => return Ok(Cow::Borrowed(tensor)),
        }))
    }

    pub fn to_numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = match self.host()?.is_in_memory() && !self.is_writable() {
            // It will be at the same address next time, so it need not be remembered.
            true => self.to_export(py)?.into_owned(),
            false => {
                // Fail before reading anything.
                numpy_dtype(py, self.host()?)?;
                self.in_memory(py)?.clone()
            }
        };
        to_numpy(py, tensor, self.is_writable())
    }

    /// A torch tensor over the elements, and whether torch must not write it.
    pub(super) fn to_torch<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, bool)> {
        static FROM_DLPACK: OnceLock<Py<PyAny>> = OnceLock::new();
        let dtype = self.tensor.dtype();
        match dtype.size() {
            _ if dlpack::has_type_for(dtype) => {}
            Some(_) => raise!(PyTypeError, "torch has no dtype for {dtype}; use .numpy()"),
            None => return Err(no_array_type(dtype)),
        }
        let handed = self.for_dlpack(py, None)?;
        let capsule = dlpack::export(py, handed.tensor, self.dlpack_device(), 0, false)?;
        let from_dlpack = cached(py, &FROM_DLPACK, || hooks().find_from_dlpack.bind(py).call0())?;
        Ok((from_dlpack.call1((capsule,))?, !self.is_writable() && !handed.is_private))
    }

    /// Whether mapping the elements may have to wait for the network.
    fn may_be_remote(&self) -> bool {
        network::is_in_use() && !self.tensor.is_in_memory() && !self.is_writable()
    }

    pub(super) fn dlpack_device(&self) -> [i32; 2] {
        self.cuda().map_or([dlpack::CPU, 0], |cuda| [dlpack::CUDA, cuda.index])
    }

    pub(super) fn to_capsule<'py>(
        &self,
        py: Python<'py>,
        versioned: bool,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if !dlpack::has_type_for(self.tensor.dtype()) {
            raise!(PyBufferError, "DLPack has no type for {}", self.tensor.dtype());
        }
        let Export { tensor, is_private, is_copy } = self.for_dlpack(py, copy)?;
        let read_only = !self.is_writable() && copy != Some(true);
        if read_only && !is_private && !versioned {
            raise!(PyBufferError, "the tensor is read-only, which DLPack before 1.0 cannot say");
        }
        let flag = |flag, is_set: bool| if is_set { flag } else { 0 };
        let flags = flag(dlpack::READ_ONLY, read_only) | flag(dlpack::IS_COPY, is_copy);
        dlpack::export(py, tensor, self.dlpack_device(), flags, versioned)
    }

    /// `copy` is as in `__dlpack__`: always, never, or where it must.
    fn for_dlpack(&self, py: Python<'_>, copy: Option<bool>) -> PyResult<Export> {
        let shared =
            |tensor: &Tensor| Export { tensor: tensor.clone(), is_private: false, is_copy: false };
        let why = match (dlpack::obstacle(&self.tensor), &self.memory) {
            _ if copy == Some(true) => "a copy was asked for",
            (Some(why), _) if self.is_writable() || self.cuda().is_some() => raise!(
                PyBufferError,
                "the tensor cannot be shared, as {why}, and writes to a copy would be lost; \
                 use .copy()"
            ),
            (Some(why), _) => why,
            (None, Memory::Writable | Memory::ReadOnly | Memory::Cuda(_)) => {
                return Ok(shared(&self.tensor));
            }
            (None, _) if self.is_writable() => return Ok(shared(self.in_memory(py)?)),
            (None, _) if !is_aligned(&self.tensor) => "it is misaligned",
            (None, Memory::Stored(_)) => {
                let isolation =
                    copy.map_or(Isolation::ExclusiveUnlessSmall, |_| Isolation::Exclusive);
                let private = match self.may_be_remote() {
                    true => map_fetched(py, &self.tensor, isolation)?,
                    false => self
                        .tensor
                        .map_private(isolation)
                        .ok()
                        .flatten()
                        .map(RawTensor::into_tensor),
                };
                match private.filter(is_aligned) {
                    Some(tensor) => return Ok(Export { tensor, is_private: true, is_copy: false }),
                    None => "its file cannot be mapped again",
                }
            }
        };
        if copy == Some(false) {
            raise!(PyBufferError, "the tensor cannot be shared without a copy, as {why}");
        }
        Ok(Export { tensor: read(py, self.host()?)?, is_private: true, is_copy: true })
    }

    /// `__array_interface__` or `__cuda_array_interface__`, for whichever device this is on.
    pub(super) fn interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dtype = self.tensor.dtype();
        if buffer::format_of(&self.tensor).is_none() && dtype.kind() != DTypeKind::Opaque {
            let message = format!(
                "the array interface has no type string for {}; use .numpy(), .torch() or \
                 .to('float32')",
                PyDType::from(dtype).name(py)?
            );
            return Err(match dtype.size().is_some() && self.cuda().is_none() {
                true => error::own("NoInterfaceError", message),
                false => PyRuntimeError::new_err(message),
            });
        }
        let tensor = if self.cuda().is_some() { &self.tensor } else { self.in_memory(py)? };
        let (numpy, interface) = (numpy_dtype(py, tensor)?, PyDict::new(py));
        let is_null = self.cuda().is_some() && tensor.is_empty();
        let first = if is_null { 0 } else { address(tensor).expose_provenance() };
        let strides = (!tensor.is_contiguous()).then(|| PyTuple::new(py, tensor.strides()));
        interface.set_item("data", (first, !self.is_writable()))?;
        interface.set_item("strides", strides.transpose()?)?;
        interface.set_item("descr", numpy.getattr("descr")?)?;
        interface.set_item("typestr", numpy.getattr("str")?)?;
        interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
        interface.set_item("version", 3)?;
        if let Some(cuda) = self.cuda() {
            interface.set_item("stream", cuda.stream)?;
        }
        Ok(interface)
    }
}

/// Fetches a remote tensor, and maps it from the cache. `None` if it is better to read a copy, as
/// for a strided one, whose gaps need not be fetched.
fn map_fetched(py: Python<'_>, tensor: &Tensor, isolation: Isolation) -> PyResult<Option<Tensor>> {
    if !tensor.is_contiguous() {
        return Ok(None);
    }
    gil::fetching(py, || match tensor.map_private(isolation) {
        // The system refused a mapping.
        Err(error) if error.raw_os_error().is_some() => Ok(None),
        mapped => Ok(mapped?.map(RawTensor::into_tensor)),
    })
}

fn is_aligned(tensor: &Tensor) -> bool {
    address(tensor).addr().is_multiple_of(tensor.dtype().block_bytes())
}
