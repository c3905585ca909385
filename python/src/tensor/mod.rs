//! The `Tensor` class: a tensor of the library, and what Python may do with its memory.

mod class;
mod copy;
mod export;
mod import;
mod index;

use std::any::Any;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use tensorfile::{DType, RawTensor, Tensor, TensorRef};

pub(crate) use copy::copy_of;
pub(crate) use export::to_numpy;
pub(crate) use index::row_numbers;

use crate::dtype::{DTypeArg, PyDType};
use crate::error::raise;
use crate::store::Member;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyTensor>()?;
    module.add_function(wrap_pyfunction!(import::as_tensor, module)?)?;
    module.add_function(wrap_pyfunction!(copy::copies, module)?)?;
    module.add_function(wrap_pyfunction!(export::torch_capsule, module)?)?;
    module.add_function(wrap_pyfunction!(export::bytes_of, module)?)
}

/// Elements in a file, in memory or on a GPU, with their dtype and shape.
///
/// Slicing, reshaping and transposing read nothing. NumPy and PyTorch take the elements where they
/// are, through `numpy()`, `torch()`, DLPack, the buffer protocol or the array interfaces.
#[pyclass(name = "Tensor", module = "tensorfile", frozen, subclass, weakref)]
#[derive(Clone)]
pub(crate) struct PyTensor {
    /// On a GPU this serves for its layout only, so reading goes through [`host`](Self::host).
    tensor: Tensor,
    memory: Memory,
    /// Where the elements were put for NumPy, if not where they are. Addresses that were handed out
    /// must last as long as this object.
    exported: OnceLock<Box<Tensor>>,
}

/// Whose the memory is, which decides who may write it.
#[derive(Clone)]
enum Memory {
    Writable,
    /// A Python object's, lent for reading.
    ReadOnly,
    Stored(Member),
    Cuda(Arc<Cuda>),
}

struct Cuda {
    index: i32,
    writable: bool,
    /// The stream on which the producer may still be writing, as in `__cuda_array_interface__`.
    stream: Option<usize>,
    producer: Arc<Py<PyAny>>,
}

impl PyTensor {
    fn new(tensor: Tensor, memory: Memory) -> Self {
        Self { tensor, memory, exported: OnceLock::new() }
    }

    /// A tensor in memory that is Python's to write if `writable`, such as a raw tensor's.
    pub fn lent(tensor: Tensor, writable: bool) -> Self {
        Self::new(tensor, if writable { Memory::Writable } else { Memory::ReadOnly })
    }

    pub fn stored(tensor: Tensor, member: Member) -> Self {
        Self::new(tensor, Memory::Stored(member))
    }

    /// The library's tensor, unless it is on a GPU.
    pub fn host(&self) -> PyResult<&Tensor> {
        match &self.memory {
            Memory::Cuda(cuda) => {
                raise!(PyTypeError, "the tensor is on cuda:{}; use .to_device('cpu')", cuda.index)
            }
            _ => Ok(&self.tensor),
        }
    }

    pub fn is_writable(&self) -> bool {
        match &self.memory {
            Memory::Writable => true,
            Memory::ReadOnly => false,
            Memory::Stored(member) => member.is_writable(),
            Memory::Cuda(cuda) => cuda.writable,
        }
    }

    /// The name of the stored tensor that this is, or is a part of.
    fn stored_name(&self) -> Option<&str> {
        match &self.memory {
            Memory::Stored(member) => Some(member.name()),
            _ => None,
        }
    }

    fn cuda(&self) -> Option<&Cuda> {
        match &self.memory {
            Memory::Cuda(cuda) => Some(cuda),
            _ => None,
        }
    }

    /// Another layout over the same memory.
    fn derive(&self, tensor: tensorfile::Result<Tensor>) -> PyResult<Self> {
        Ok(Self::new(crate::error::OrRaise::or_raise(tensor)?, self.memory.clone()))
    }
}

/// Where the first element is, or null if the tensor is not in memory.
pub(crate) fn address(tensor: &TensorRef<'_>) -> *mut u8 {
    tensor.as_ptr().unwrap_or_default().cast_mut()
}

/// Gives a tensor the byte order and the NumPy description that a dtype argument carries.
pub(crate) fn labelled(tensor: Tensor, dtype: &DTypeArg) -> Tensor {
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
pub(crate) enum Steady {
    InMemory(RawTensor),
    OnDisk(Tensor),
}

impl Steady {
    pub fn new(tensor: &Tensor) -> Self {
        let raw = tensor.as_ptr().and_then(|_| tensor.to_raw().ok());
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
        Ok(labelled(tensor, &dtype))
    }
}
