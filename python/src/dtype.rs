//! Element types, as arguments and as objects.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
use tensorfile::{ByteOrder, DType, DTypeKind, TensorRef};

use crate::error::{OrRaise, raise};
use crate::imports::{cached, hooks};

/// The type of a tensor's elements. It is equal to any name, NumPy dtype or torch dtype that means
/// the same type.
#[pyclass(name = "DType", module = "tensorfile", frozen)]
#[derive(Clone, PartialEq)]
pub(crate) struct PyDType {
    pub dtype: DType,
    /// What an opaque type is to NumPy, as in the header of an `.npy` file.
    pub numpy_descr: Option<Arc<str>>,
}

/// A dtype argument: a name, or a NumPy, torch or tensorfile dtype.
#[derive(Clone)]
pub(crate) struct DTypeArg {
    pub element: PyDType,
    pub byte_order: ByteOrder,
}

impl DTypeArg {
    /// For results, which are always in native order.
    pub fn native(&self) -> PyResult<DType> {
        if self.byte_order != ByteOrder::NATIVE {
            raise!(PyValueError, "the dtype must be in this machine's byte order");
        }
        Ok(self.element.dtype)
    }
}

impl From<PyDType> for DTypeArg {
    fn from(element: PyDType) -> Self {
        Self { element, byte_order: ByteOrder::NATIVE }
    }
}

impl From<DType> for PyDType {
    fn from(dtype: DType) -> Self {
        Self { dtype, numpy_descr: None }
    }
}

impl FromPyObject<'_, '_> for DTypeArg {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(dtype) = object.cast::<PyDType>() {
            return Ok(dtype.get().clone().into());
        }
        // A mark of byte order shows NumPy's notation, in which "i8" and "f4" mean other types.
        if let Ok(name) = object.cast::<PyString>()
            && !name.to_str()?.starts_with(['<', '>', '=', '|'])
        {
            return Ok(PyDType::from(name.to_str()?.parse::<DType>().or_raise()?).into());
        }
        let (name, native, descr): (String, bool, Option<String>) =
            hooks().describe_dtype.bind(object.py()).call1((object,))?.extract()?;
        let Ok(dtype) = name.parse() else {
            raise!(PyTypeError, "tensorfile has no dtype for {}", object.repr()?);
        };
        let byte_order = match (native, ByteOrder::NATIVE) {
            (true, order) => order,
            (false, ByteOrder::Little) => ByteOrder::Big,
            (false, ByteOrder::Big) => ByteOrder::Little,
        };
        Ok(Self { element: PyDType { dtype, numpy_descr: descr.map(Arc::from) }, byte_order })
    }
}

impl PyDType {
    pub fn of(tensor: &TensorRef<'_>) -> Self {
        Self { dtype: tensor.dtype(), numpy_descr: tensor.numpy_descr().map(Arc::from) }
    }

    /// The `numpy.dtype`, in native order.
    pub fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        const KNOWN: usize = DType::ALL.len();
        static FOUND: [OnceLock<Py<PyAny>>; KNOWN] = [const { OnceLock::new() }; KNOWN];

        let Some(size) = self.dtype.size() else { return Err(no_array_type(self.dtype)) };
        let find = || {
            let arguments = (self.dtype.numpy_name(), size, self.numpy_descr.as_deref());
            hooks().numpy_dtype.bind(py).call1(arguments)
        };
        match DType::ALL.iter().position(|&known| known == self.dtype) {
            Some(at) => cached(py, &FOUND[at], find).cloned(),
            None => find(),
        }
    }
}

pub(crate) fn no_array_type(dtype: DType) -> PyErr {
    PyTypeError::new_err(format!(
        "{dtype} elements are stored in blocks, which no array type describes; \
         use .to('float32') for the values or .view('uint8') for the bytes"
    ))
}

#[pymethods]
impl PyDType {
    #[new]
    fn new(dtype: DTypeArg) -> Self {
        dtype.element
    }

    /// NumPy's spelling, such as "float32", or the short name of a type that NumPy lacks.
    #[getter]
    pub fn name(&self, py: Python<'_>) -> PyResult<String> {
        match (self.dtype.numpy_name(), &self.numpy_descr) {
            (Some(name), _) => Ok(name.to_owned()),
            (None, Some(_)) => self.numpy(py)?.getattr("name")?.extract(),
            (None, None) => Ok(self.short_name()),
        }
    }

    /// The safetensors or ggml name in lower case, such as "f32" or "q4_k".
    #[getter]
    fn short_name(&self) -> String {
        self.dtype.to_string()
    }

    /// "bool", "unsigned", "signed", "float", "complex", "quantized" or "opaque".
    #[getter]
    fn kind(&self) -> &'static str {
        match self.dtype.kind() {
            DTypeKind::Bool => "bool",
            DTypeKind::Unsigned => "unsigned",
            DTypeKind::Signed => "signed",
            DTypeKind::Float => "float",
            DTypeKind::Complex => "complex",
            DTypeKind::Quantized => "quantized",
            _ => "opaque",
        }
    }

    /// The bytes of one element, or None for packed and quantized types.
    #[getter]
    fn itemsize(&self) -> Option<usize> {
        self.dtype.size()
    }

    /// How many elements are stored together.
    #[getter]
    fn block_elements(&self) -> usize {
        self.dtype.block_elements()
    }

    /// How many bytes a block takes.
    #[getter]
    fn block_bytes(&self) -> usize {
        self.dtype.block_bytes()
    }

    /// The NumPy dtype. Under this name it lets NumPy take this object as a dtype.
    #[getter(dtype)]
    fn as_numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.numpy(py)
    }

    fn __eq__(&self, other: DTypeArg) -> bool {
        *self == other.element
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, &self.name(py)?).hash()
    }

    fn __str__(&self, py: Python<'_>) -> PyResult<String> {
        self.name(py)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("DType('{}')", self.name(py)?))
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyType>, (Bound<'py, PyAny>,))> {
        let argument = match self.numpy_descr {
            Some(_) => self.numpy(py)?,
            None => PyString::new(py, &self.short_name()).into_any(),
        };
        Ok((py.get_type::<Self>(), (argument,)))
    }
}

/// Parses "little", "big" or "native".
pub(crate) fn byte_order(name: &str) -> PyResult<ByteOrder> {
    match name {
        "little" => Ok(ByteOrder::Little),
        "big" => Ok(ByteOrder::Big),
        "native" => Ok(ByteOrder::NATIVE),
        _ => raise!(PyValueError, "byte_order must be 'little', 'big' or 'native', not {name:?}"),
    }
}
