//! The Python objects that the extension calls.
//!
//! PyO3's `PyOnceLock` lets go of the GIL while it is locked, so a forked child can inherit it locked.
//! The same goes for `pyo3::intern!` and for deriving `FromPyObject` on named fields, which use it.
//! This module has stand-ins for all three.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PySequence};

/// The object in `cell`, which `make` gives at the first use. Threads may race to make it: the cell
/// is locked only to store it, under the GIL.
pub(crate) fn cached<'a, 'py>(
    py: Python<'py>,
    cell: &'a OnceLock<Py<PyAny>>,
    make: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<&'a Bound<'py, PyAny>> {
    if let Some(object) = cell.get() {
        return Ok(object.bind(py));
    }
    let made = make()?.unbind();
    Ok(cell.get_or_init(|| made).bind(py))
}

/// An attribute of a module that the package has imported: `lookup!(py, "numpy", "ndarray")?`.
macro_rules! lookup {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: std::sync::OnceLock<Py<PyAny>> = std::sync::OnceLock::new();
        $crate::imports::cached($py, &FOUND, || $py.import($module)?.getattr($name))
    }};
}

/// An interned string.
macro_rules! intern {
    ($py:expr, $text:expr) => {{
        static TEXT: std::sync::OnceLock<Py<pyo3::types::PyString>> = std::sync::OnceLock::new();
        TEXT.get_or_init(|| pyo3::types::PyString::intern($py, $text).unbind()).bind($py)
    }};
}

/// Declares a struct that is extracted from an object's attributes.
macro_rules! from_attributes {
    ($(#[$doc:meta])* $vis:vis struct $name:ident { $($public:vis $field:ident: $type:ty,)+ }) => {
        $(#[$doc])* $vis struct $name { $($public $field: $type,)+ }

        impl FromPyObject<'_, '_> for $name {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
                let py = object.py();
                Ok(Self {$($field: {
                    let value = object.getattr($crate::imports::intern!(py, stringify!($field)))?;
                    let name = stringify!($field);
                    value.extract().map_err(|why| $crate::imports::bad_field(py, name, why))?
                },)+})
            }
        }
    };
}

pub(crate) use {from_attributes, intern, lookup};

pub(crate) fn bad_field(py: Python<'_>, name: &str, why: impl Into<PyErr>) -> PyErr {
    let why = why.into().into_value(py);
    pyo3::exceptions::PyTypeError::new_err(format!("{name}: {why}"))
}

/// Has PyO3 and the `numpy` crate fill the `PyOnceLock`s of their own that we would reach later.
pub(crate) fn warm_up(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    numpy::npyffi::is_numpy_2(py);
    let _ = (py.get_type::<PyMapping>(), py.get_type::<PySequence>());
    let _ = py.get_type::<crate::error::UnsupportedOperation>();
    let class = py.get_type::<pyo3::panic::PanicException>();
    let _ = (class.name(), class.qualname(), class.module(), class.fully_qualified_name());
    py.import("numpy")?.getattr("True_")?.extract::<bool>()?;
    let bad_argument = module.call_method1("set_threads", ("",));
    bad_argument.map_or_else(|error| error.add_note(py, ""), |_| Ok(()))
}

from_attributes! {
    /// `tensorfile._hooks.Hooks`: the package's own functions. If one is missing, importing it fails.
    pub(crate) struct Hooks {
        pub capsule_of: Py<PyAny>,
        pub coerce: Py<PyAny>,
        pub convert_on_gpu: Py<PyAny>,
        pub describe_array: Py<PyAny>,
        pub describe_dtype: Py<PyAny>,
        pub find_from_dlpack: Py<PyAny>,
        pub masked: Py<PyAny>,
        pub note_commit: Py<PyAny>,
        pub numpy_dtype: Py<PyAny>,
        pub open_tensor: Py<PyAny>,
        pub order_streams: Py<PyAny>,
        pub reduce_tensor: Py<PyAny>,
        pub simplify: Py<PyAny>,
        pub to_device: Py<PyAny>,
        pub to_jax: Py<PyAny>,
        pub torch_function: Py<PyAny>,
        pub torch_on_host: Py<PyAny>,
        pub typed_metadata: Py<PyAny>,
        pub warn: Py<PyAny>,
        pub warn_of_read_only: Py<PyAny>,
    }
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

#[pyfunction]
pub(crate) fn set_hooks(hooks: Hooks) {
    HOOKS.get_or_init(|| hooks);
}

pub(crate) fn hooks() -> &'static Hooks {
    HOOKS.get().expect("importing the package sets the hooks")
}

/// Whether `object` is a `torch.Tensor`. It neither imports torch nor waits for an import of it.
pub(crate) fn is_torch_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    let torch = lookup!(py, "sys", "modules")?.cast::<PyDict>()?.get_item(intern!(py, "torch"))?;
    let class = torch.and_then(|torch| torch.getattr(intern!(py, "Tensor")).ok());
    class.map_or(Ok(false), |class| object.is_instance(&class))
}

/// The name of an object's type, for messages.
pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().fully_qualified_name();
    name.map_or_else(|_| "object".to_owned(), |name| name.to_string())
}
