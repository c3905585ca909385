//! A file's metadata as Python values, and back.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple};
use tensorfile::{Array, DType, Metadata, Value};

use crate::error::{OrRaise, raise};
use crate::imports::{lookup, type_name};
use crate::tensor::PyTensor;

pub(crate) fn to_dict<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (key, value) in metadata.iter() {
        dict.set_item(key, to_object(py, value)?)?;
    }
    Ok(dict)
}

pub(crate) fn to_object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Bool(truth) => truth.into_bound_py_any(py),
        Value::U64(number) => number.into_bound_py_any(py),
        Value::F32(_) | Value::F64(_) => value.as_f64().into_bound_py_any(py),
        Value::String(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::Array(array) => {
            let items = array.iter().map(|item| to_object(py, &item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        _ => value.as_i64().into_bound_py_any(py),
    }
}

pub(crate) fn from_mapping(mapping: Option<&Bound<'_, PyMapping>>) -> PyResult<Metadata> {
    let mut metadata = Metadata::new();
    for item in mapping.map(|mapping| mapping.items()).transpose()?.into_iter().flatten() {
        let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
        let Ok(key) = key.extract::<String>() else {
            raise!(PyTypeError, "metadata keys must be str, not {}", type_name(&key));
        };
        let value = from_object(&key, &value)?;
        metadata.insert(key, value);
    }
    Ok(metadata)
}

/// A NumPy scalar or array keeps its width, which matters to readers of GGUF.
pub(crate) fn from_object(key: &str, object: &Bound<'_, PyAny>) -> PyResult<Value> {
    if let Ok(text) = object.cast::<PyString>() {
        return Ok(text.to_str()?.into());
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        return Ok(Value::Bytes(bytes.as_bytes().to_vec()));
    } else if object.is_instance_of::<PyBool>() {
        return Ok(Value::Bool(object.is_truthy()?));
    } else if object.is_instance_of::<PyFloat>() {
        return Ok(Value::F64(object.extract()?));
    } else if object.is_instance_of::<PyInt>() {
        return object.extract().map(Value::I64).or_else(|_| object.extract().map(Value::U64));
    }
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let text = |item: PyResult<Bound<'_, PyAny>>| {
            let item = item.ok()?;
            let bytes = item.cast::<PyBytes>().map(|bytes| bytes.as_bytes().to_vec());
            bytes.ok().or_else(|| item.extract::<String>().ok().map(String::into_bytes))
        };
        if let Some(texts) = object.try_iter()?.map(text).collect::<Option<Vec<_>>>() {
            return Ok(Value::Array(Array::from_texts(texts)));
        }
    }
    match numbers(object).ok().flatten() {
        Some(value) => Ok(value),
        None => raise!(
            PyTypeError,
            "metadata {key:?} is a {}, but must be text, a number, a bool or a flat list of one \
             of those; json.dumps turns other values into text",
            type_name(object)
        ),
    }
}

fn numbers(object: &Bound<'_, PyAny>) -> PyResult<Option<Value>> {
    let array = lookup!(object.py(), "numpy", "asarray")?.call1((object,))?;
    let tensor = PyTensor::on_host(&array)?;
    macro_rules! collected {
        ($($dtype:ident => $type:ty),+) => {
            match tensor.dtype() {
                $(DType::$dtype => Array::from(tensor.to_vec::<$type>().or_raise()?),)+
                _ => return Ok(None),
            }
        };
    }
    let array = collected!(
        Bool => bool, U8 => u8, I8 => i8, U16 => u16, I16 => i16, U32 => u32, I32 => i32,
        U64 => u64, I64 => i64, F16 => f32, BF16 => f32, F32 => f32, F64 => f64
    );
    Ok(match tensor.shape() {
        [] => array.iter().next(),
        [_] => Some(Value::Array(array)),
        _ => None,
    })
}
