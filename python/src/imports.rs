//! Reaching Python objects by name.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

/// An attribute of a module, which is imported at the first use: `lookup!(py, "numpy", "ndarray")?`.
macro_rules! lookup {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, $module, $name)
    }};
}

pub(crate) use lookup;

/// Whether `object` is a `torch.Tensor`. It never imports torch.
pub(crate) fn is_torch_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    if !is_imported(pyo3::intern!(py, "torch"))? {
        return Ok(false);
    }
    object.is_instance(lookup!(py, "torch", "Tensor")?)
}

fn is_imported(module: &Bound<'_, PyString>) -> PyResult<bool> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let found = MODULES.import(module.py(), "sys", "modules")?.get_item(module)?;
    Ok(found.is_some_and(|module| !module.is_none()))
}

/// The name of an object's type, for messages.
pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().fully_qualified_name();
    name.map_or_else(|_| "object".to_owned(), |name| name.to_string())
}
