//! Rows that are read whole while other processes write them.

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};
use tensorfile::{RawTensor, WholeRows};

use crate::dtype::PyDType;
use crate::error::{OrRaise, raise};
use crate::gil;
use crate::memory::{ReadGuard, with_dtype_details};
use crate::tensor::{PyTensor, row_numbers};

/// A stored tensor each of whose rows is read as one write left it. See `Store.whole_rows`.
///
/// Index it with a row, a slice, or a list or an array of rows. Reading gives a copy.
#[pyclass(name = "WholeRows", module = "tensorfile", frozen)]
pub(crate) struct PyWholeRows(pub WholeRows);

impl PyWholeRows {
    /// The rows that `key` names, and the shape of their elements.
    fn choose(&self, key: &Bound<'_, PyAny>) -> PyResult<(Vec<usize>, Vec<usize>)> {
        let (len, mut shape) = (self.__len__(), self.0.as_raw().shape().to_vec());
        let rows = if let Ok(slice) = key.cast::<PySlice>() {
            let found = slice.indices(len as isize)?;
            (0..found.slicelength as isize)
                .map(|at| (found.start + at * found.step) as usize)
                .collect()
        } else if key.is_instance_of::<PyTuple>() {
            raise!(PyTypeError, "whole rows take one index, which is of the first axis");
        } else if key.len().is_ok() {
            row_numbers(key, len)?
        } else {
            let rows = row_numbers(pyo3::types::PyList::new(key.py(), [key])?.as_any(), len)?;
            return Ok((rows, shape.split_off(1)));
        };
        shape[0] = rows.len();
        Ok((rows, shape))
    }
}

#[pymethods]
impl PyWholeRows {
    /// The tensor's shape when this was made.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.as_raw().shape())
    }

    fn __len__(&self) -> usize {
        self.0.as_raw().shape()[0]
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<PyTensor> {
        let ((rows, shape), all) = (self.choose(key)?, self.0.as_raw().as_tensor());
        let new = RawTensor::zeros(all.dtype(), &shape).or_raise()?;
        // SAFETY: the memory is writable, initialised and this long, and no one else has it yet.
        let out = unsafe { std::slice::from_raw_parts_mut(new.as_ptr(), new.byte_len()) };
        // Each row may wait for the disk, so it counts as a page at least.
        let (source, bytes) = (ReadGuard::new(all), out.len().max(rows.len().saturating_mul(4096)));
        gil::released_if_large(key.py(), bytes, || {
            self.0.gather_bytes_through(&source.get(), &rows, all.dtype(), out)
        })?;
        let new = with_dtype_details(new.as_tensor().clone(), &PyDType::of(all).into());
        Ok(PyTensor::lent(new, true))
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, (rows, shape), all) = (key.py(), self.choose(key)?, self.0.as_raw());
        if !all.is_writable() {
            raise!(PyValueError, "the tensor is read-only");
        }
        // This broadcasts and converts as assigning to any tensor does.
        let new = RawTensor::zeros(all.dtype(), &shape).or_raise()?;
        let new = with_dtype_details(new.as_tensor().clone(), &PyDType::of(all.as_tensor()).into());
        Bound::new(py, PyTensor::lent(new.clone(), true))?.set_item(py.Ellipsis(), value)?;
        let values = ReadGuard::new(&new);
        gil::released(py, || self.0.scatter_from(&rows, &values.get()))
    }
}
