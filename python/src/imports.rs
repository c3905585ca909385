//! The Python objects that the extension calls.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

/// `tensorfile._hooks.Hooks`: the package's own functions. If one is missing, importing it fails.
#[derive(FromPyObject)]
pub(crate) struct Hooks {
    pub capsule_of: Py<PyAny>,
    pub coerce: Py<PyAny>,
    pub convert_on_gpu: Py<PyAny>,
    pub describe_array: Py<PyAny>,
    pub describe_dtype: Py<PyAny>,
    pub numpy_dtype: Py<PyAny>,
    pub open_tensor: Py<PyAny>,
    pub order_streams: Py<PyAny>,
    pub reduce_tensor: Py<PyAny>,
    pub simplify: Py<PyAny>,
    pub to_device: Py<PyAny>,
    pub to_torch: Py<PyAny>,
    pub torch_on_host: Py<PyAny>,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

#[pyfunction]
pub(crate) fn set_hooks(hooks: Hooks) {
    HOOKS.get_or_init(|| hooks);
}

pub(crate) fn hooks() -> &'static Hooks {
    HOOKS.get().expect("importing the package sets the hooks")
}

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
