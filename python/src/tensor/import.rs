//! Wrapping other libraries' arrays where they are.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tensorfile::Tensor;

use super::{Cuda, Memory, PyTensor};
use crate::buffer::Loan;
use crate::dlpack;
use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, raise};
use crate::gil::Keep;
use crate::imports::{from_attributes, hooks, intern, is_torch_tensor, lookup, type_name};
use crate::limits::PerAxis;
use crate::memory::Foreign;

/// Wraps an array without copying it, however it is laid out and whether or not it can be written.
/// Lists and numbers go through `numpy.asarray`.
#[pyfunction]
pub(super) fn as_tensor<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyTensor>> {
    match array.cast::<PyTensor>() {
        Ok(tensor) => Ok(tensor.clone()),
        Err(_) => Bound::new(array.py(), PyTensor::of_any(array, Hold::Lasting)?),
    }
}

/// Any array on the CPU, for use during the caller's own call.
#[pyfunction]
pub(super) fn on_host(array: &Bound<'_, PyAny>) -> PyResult<PyTensor> {
    Ok(PyTensor::lent(PyTensor::on_host(array)?, false))
}

/// How long an array's memory is used.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Hold {
    /// During one call, in which the user has promised to leave it alone.
    #[default]
    ForCall,
    /// Beyond the call, so that its owner must be kept from freeing it.
    Lasting,
}

from_attributes! {
    /// `tensorfile._arrays.Description`.
    struct Description {
        address: usize,
        dtype: Py<PyAny>,
        shape: PerAxis<usize>,
        strides: Option<PerAxis<isize>>,
        writable: bool,
        cuda_index: Option<i32>,
        stream: Option<usize>,
        owner: Py<PyAny>,
    }
}

impl PyTensor {
    /// Any array, list or number as a tensor of the library's. Only what is on a GPU is copied.
    pub fn on_host(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        Self::held_on_host(object, Hold::ForCall)
    }

    pub fn held_on_host(object: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Tensor> {
        let py = object.py();
        if is_torch_tensor(object)? {
            let on_host = hooks().torch_on_host.bind(py).call1((object,))?;
            return Ok(Self::of_any(&on_host, hold)?.tensor);
        }
        let wrapped = Self::of_any(object, hold)?;
        match wrapped.cuda() {
            Some(_) => Self::on_host(&Bound::new(py, wrapped)?.call_method0("torch")?),
            None => Ok(wrapped.tensor),
        }
    }

    /// Wraps any array, list or number.
    pub fn of_any(object: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Self> {
        match Self::of_array_if_any(object, hold)? {
            Some(tensor) => Ok(tensor),
            None => {
                let coerce = hooks().coerce.bind(object.py());
                Self::of_array(&coerce.call1((object,))?, hold)
            }
        }
    }

    /// Wraps an object that has memory to share.
    pub fn of_array(object: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Self> {
        match Self::of_array_if_any(object, hold)? {
            Some(tensor) => Ok(tensor),
            None => raise!(
                PyValueError,
                "a {} is not an array: it has no buffer, no array interface and no __dlpack__",
                type_name(object)
            ),
        }
    }

    /// `None` if `object` has no memory to share.
    pub fn of_array_if_any(object: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Option<Self>> {
        let py = object.py();
        if let Ok(tensor) = object.cast::<Self>() {
            return Ok(Some(tensor.get().clone()));
        }
        if object.is_exact_instance(lookup!(py, "numpy", "ndarray")?)
            && let Some(tensor) = Self::of_buffer(object)?
        {
            return Ok(Some(tensor));
        }
        let described = hooks().describe_array.bind(py).call1((object, hold == Hold::Lasting))?;
        if !described.is_none() {
            return Self::of_description(described.extract()?, object).map(Some);
        }
        if object.hasattr(intern!(py, "__dlpack__"))? {
            return Self::of_dlpack(object).map(Some);
        }
        if !Loan::is_offered_by(object) {
            return Ok(None);
        }
        match Self::of_buffer(object)? {
            Some(tensor) => Ok(Some(tensor)),
            None => {
                let view = pyo3::types::PyMemoryView::from(object)?;
                Self::of_array_if_any(&lookup!(py, "numpy", "asarray")?.call1((view,))?, hold)
            }
        }
    }

    /// `None` unless the buffer holds plain numbers.
    fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Ok(loan) = Loan::elements(object).map(Arc::new) else { return Ok(None) };
        let Some((dtype, byte_order)) = loan.element() else { return Ok(None) };
        let dtype = DTypeArg { element: PyDType::from(dtype), byte_order };
        let foreign =
            Foreign { first: loan.address(), dtype, shape: loan.shape(), strides: loan.strides() };
        // SAFETY: the loan keeps the elements that it describes.
        let tensor = unsafe { foreign.into_tensor(loan.clone()) }.or_raise()?;
        Ok(Some(Self::lent(tensor, loan.is_writable())))
    }

    fn of_description(described: Description, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let Description { address, dtype, shape, strides, writable, cuda_index, stream, owner } =
            described;
        let (shape, strides) = (shape.0, strides.map(|strides| strides.0));
        if strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
            raise!(PyValueError, "the shape {shape:?} and the strides {strides:?} do not match");
        }
        let (first, dtype) =
            (std::ptr::with_exposed_provenance_mut(address), dtype.extract(object.py())?);
        let foreign = Foreign { first, dtype, shape: &shape, strides: strides.as_deref() };
        let (producer, owner) = (Arc::new(Keep::new(object)), owner.bind(object.py()));
        let owner = (!owner.is(object)).then(|| Keep::new(owner));
        // SAFETY: an array interface promises that the elements last as long as its object. Those
        // on a GPU are marked so below, and never read.
        let tensor = unsafe { foreign.into_tensor((producer.clone(), owner)) }.or_raise()?;
        Ok(Self::placed(tensor, writable, cuda_index, stream, producer))
    }

    fn of_dlpack(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = hooks().capsule_of.bind(object.py()).call1((object,))?;
        let producer = Arc::new(Keep::new(object));
        let (tensor, writable, cuda_index) =
            dlpack::import(capsule.cast::<PyCapsule>()?, producer.clone())?;
        // Asked for no stream, the producer has ordered its work before the legacy default one.
        Ok(Self::placed(tensor, writable, cuda_index, Some(1), producer))
    }

    fn placed(
        tensor: Tensor,
        writable: bool,
        cuda_index: Option<i32>,
        stream: Option<usize>,
        producer: Arc<Keep>,
    ) -> Self {
        match cuda_index {
            Some(index) => Self::new(
                tensor,
                Memory::Cuda(Arc::new(Cuda { index, writable, stream, producer })),
            ),
            None => Self::lent(tensor, writable),
        }
    }

    pub(super) fn check_writable_and_contiguous(&self, what: &str) -> PyResult<()> {
        let fault = match (self.is_writable(), self.tensor.is_contiguous()) {
            (true, true) => return Ok(()),
            (false, true) => "read-only",
            (true, false) => "not contiguous",
            (false, false) => "read-only and not contiguous",
        };
        raise!(PyValueError, "{what} is {fault}")
    }
}
