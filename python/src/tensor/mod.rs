//! The `Tensor` class: a tensor of the library, and what Python may do with its memory.

mod class;
mod copy;
mod export;
mod import;
mod index;
mod repr;

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use tensorfile::Tensor;

pub(crate) use copy::copy_of;
pub(crate) use export::{empty_array, to_numpy};
pub(crate) use import::Hold;
pub(crate) use index::{is_integer, row_numbers};

use crate::error::raise;
use crate::gil::Keep;
use crate::opened::{Member, Opened};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyTensor>()?;
    module.add_function(wrap_pyfunction!(import::as_tensor, module)?)?;
    module.add_function(wrap_pyfunction!(import::on_host, module)?)?;
    module.add_function(wrap_pyfunction!(copy::copies, module)?)?;
    module.add_function(wrap_pyfunction!(export::to_torch_unwarned, module)?)?;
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
    producer: Arc<Keep>,
}

impl PyTensor {
    fn new(tensor: Tensor, memory: Memory) -> Self {
        Self { tensor, memory, exported: OnceLock::new() }
    }

    /// A tensor in memory that is Python's to write if `writable`, such as a raw tensor's.
    pub fn lent(tensor: Tensor, writable: bool) -> Self {
        Self::new(tensor, if writable { Memory::Writable } else { Memory::ReadOnly })
    }

    pub fn stored(store: Arc<Opened>, name: &str, tensor: Tensor) -> Self {
        Self::new(tensor, Memory::Stored(Member::new(store, name)))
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
