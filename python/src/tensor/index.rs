//! What goes between square brackets.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyInt, PyList, PySlice, PyTuple};
use tensorfile::{DTypeKind, Subscript};

use super::PyTensor;
use crate::error::{OrRaise, raise};
use crate::imports::{intern, lookup, type_name};
use crate::limits::items;
use crate::memory::ReadGuard;

/// `None` if `key` is not a basic index, in NumPy's sense.
pub(super) fn subscripts(key: &Bound<'_, PyAny>) -> PyResult<Option<Vec<Subscript>>> {
    let Ok(parts) = key.cast::<PyTuple>() else {
        return Ok(subscript(key)?.map(|only| vec![only]));
    };
    let part = |part: Bound<'_, PyAny>| match subscript(&part)? {
        Some(part) => Ok(part),
        None => raise!(
            PyTypeError,
            "a {} cannot be one of several indices; those are integers, slices, None and ...",
            type_name(&part)
        ),
    };
    parts.iter().map(part).collect::<PyResult<_>>().map(Some)
}

fn subscript(part: &Bound<'_, PyAny>) -> PyResult<Option<Subscript>> {
    let py = part.py();
    if let Some(index) = integer(part)? {
        return Ok(Some(index));
    }
    if part.is_instance_of::<PySlice>() {
        let bound = |name| {
            let bound = part.getattr(name)?;
            if bound.is_none() { Ok(None) } else { clamped(&bound).map(Some) }
        };
        let (start, stop) = (bound(intern!(py, "start"))?, bound(intern!(py, "stop"))?);
        return Ok(Some(Subscript::Range {
            start,
            stop,
            step: bound(intern!(py, "step"))?.unwrap_or(1),
        }));
    }
    Ok(if part.is_none() {
        Some(Subscript::NewAxis)
    } else if part.is_instance_of::<PyEllipsis>() {
        Some(Subscript::Ellipsis)
    } else if part.is_instance_of::<PyBool>() || part.len().is_ok() {
        // A torch tensor of one element would pass for an integer, and lose its axis.
        None
    } else {
        clamped(part).ok().map(Subscript::Index)
    })
}

/// `key` as an index, if it [is an integer](is_integer).
pub(super) fn integer(key: &Bound<'_, PyAny>) -> PyResult<Option<Subscript>> {
    is_integer(key)?.then(|| clamped(key).map(Subscript::Index)).transpose()
}

/// Whether `key` is one of the usual integers. Any other test would raise and catch an exception.
pub(crate) fn is_integer(key: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(key.is_exact_instance_of::<PyInt>()
        || key.is_exact_instance(lookup!(key.py(), "numpy", "int64")?))
}

fn clamped(number: &Bound<'_, PyAny>) -> PyResult<isize> {
    match number.extract::<isize>() {
        Err(error) if error.is_instance_of::<PyOverflowError>(number.py()) => {
            Ok(if number.lt(0)? { -isize::MAX } else { isize::MAX })
        }
        other => other,
    }
}

/// A list or an array of positions along an axis of `len`. Negative ones count from the end.
pub(crate) fn row_numbers(rows: &Bound<'_, PyAny>, len: usize) -> PyResult<Vec<usize>> {
    if let Ok(array) = rows.cast_exact::<PyArray1<i64>>()
        && let Ok(numbers) = array.to_vec()
    {
        return positions(numbers, len);
    }
    let numbers: Vec<i64> = match rows.cast::<PyList>() {
        Ok(list) if !list.iter().any(|row| row.is_instance_of::<PyBool>()) => items(list)?,
        _ => {
            let array = PyTensor::on_host(rows)?;
            let integers = matches!(array.dtype().kind(), DTypeKind::Signed | DTypeKind::Unsigned);
            if array.shape().len() != 1 || !(integers || array.is_empty()) {
                let (dtype, shape) = (array.dtype(), array.shape());
                raise!(PyTypeError, "rows must be integers along one axis, not {dtype} {shape:?}");
            }
            ReadGuard::new(&array).get().to_vec().or_raise()?
        }
    };
    positions(numbers, len)
}

fn positions(rows: Vec<i64>, len: usize) -> PyResult<Vec<usize>> {
    let from_start = |row: i64| if row < 0 { row + len as i64 } else { row } as u64;
    if let Some(row) = rows.iter().find(|&&row| from_start(row) >= len as u64) {
        raise!(PyIndexError, "row {row} is outside the first axis, of length {len}");
    }
    // With nothing to fail, this is a vector loop that reuses the allocation.
    Ok(rows.into_iter().map(|row| from_start(row) as usize).collect())
}
