//! The library's limits, given by name, and a bound on the sequences that Python gives.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorfile::Limits;

use crate::error::raise;

/// New values for some of the limits.
pub(crate) type Changes = HashMap<String, u64>;

pub(crate) fn defaults_with(changes: &Changes) -> PyResult<Limits> {
    let mut limits = Limits::default();
    let mut fields = [
        ("header_bytes", &mut limits.header_bytes),
        ("tensors", &mut limits.tensors),
        ("rank", &mut limits.rank),
        ("nesting", &mut limits.nesting),
        ("inflated_bytes", &mut limits.inflated_bytes),
        ("broadcast_elements", &mut limits.broadcast_elements),
    ];
    for (name, &value) in changes {
        let Some((_, field)) = fields.iter_mut().find(|(known, _)| known == name) else {
            let known = fields.map(|(known, _)| known).join(", ");
            raise!(PyValueError, "no limit is called {name:?}; the limits are {known}");
        };
        **field = value;
    }
    Ok(limits)
}

/// Far more than any tensor has.
const MOST_AXES: usize = 1 << 16;

/// A number for each axis. Extracting a `Vec` would allocate for any length that a sequence claims,
/// and abort if it could not.
pub(crate) struct PerAxis<T>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for PerAxis<T> {
    type Error = PyErr;

    fn extract(numbers: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let number = |(axis, number): (usize, PyResult<Bound<'py, PyAny>>)| match axis {
            MOST_AXES => raise!(PyValueError, "no tensor has more than {MOST_AXES} axes"),
            _ => number?.extract().map_err(Into::into),
        };
        numbers.try_iter()?.enumerate().map(number).collect::<PyResult<_>>().map(Self)
    }
}

/// The items of a list, without trusting the length that a subclass claims.
pub(crate) fn items<'py, T: FromPyObjectOwned<'py>>(list: &Bound<'py, PyList>) -> PyResult<Vec<T>> {
    list.iter().map(|item| item.extract().map_err(Into::into)).collect()
}
