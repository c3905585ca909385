//! A file's metadata as Python values, and back.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple};
use tensorfile::{Array, DType, Metadata, Value, ops};

use crate::error::{OrRaise, raise};
use crate::imports::{hooks, lookup, type_name};
use crate::tensor::PyTensor;

pub(crate) fn to_dict<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (key, value) in metadata.iter() {
        dict.set_item(key, to_object(py, value)?)?;
    }
    Ok(dict)
}

/// The values of a GGUF file with their types, which Python's lack.
#[pyclass(module = "tensorfile._native", frozen)]
pub(crate) struct TypedValues(Metadata);

/// A plain dict, whose types `tensorfile._metadata.TypedMetadata` remembers.
pub(crate) fn to_typed_dict<'py>(
    py: Python<'py>,
    metadata: &Metadata,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = to_dict(py, metadata)?;
    hooks().typed_metadata.call_method1(py, "remember", (&dict, TypedValues(metadata.clone())))?;
    Ok(dict)
}

/// Like [`from_mapping`], with the types that the keys had in their file, or the standard ones.
pub(crate) fn for_gguf(mapping: &Bound<'_, PyMapping>) -> PyResult<Metadata> {
    const ARCHITECTURE: &str = "general.architecture";
    let typed = hooks().typed_metadata.bind(mapping.py()).call_method1("types_of", (mapping,))?;
    let typed = typed.cast_into::<TypedValues>().ok();
    let mut known = typed.map(|typed| typed.get().0.clone()).unwrap_or_default();
    if mapping.contains(ARCHITECTURE)? {
        known.insert(ARCHITECTURE, from_object(ARCHITECTURE, &mapping.get_item(ARCHITECTURE)?)?);
    }
    collect(mapping, |key, object| {
        // Python's values cannot say all that a file's can, such as the types in nested arrays.
        let is_list = object.is_exact_instance_of::<PyList>();
        if let Some(old) = known.get(key).filter(|_| is_list)
            && to_object(object.py(), old)?.eq(object)?
        {
            return Ok(old.clone());
        }
        let value = from_object(key, object)?;
        ops::gguf_value(key, value.clone(), &known).or_else(|error| {
            let warning = ("tensorfile", format!("{error}; it is saved as it is"));
            hooks().warn.call1(object.py(), warning).map(|_| value)
        })
    })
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
    mapping.map_or_else(|| Ok(Metadata::new()), |mapping| collect(mapping, from_object))
}

fn collect(
    mapping: &Bound<'_, PyMapping>,
    convert: impl Fn(&str, &Bound<'_, PyAny>) -> PyResult<Value>,
) -> PyResult<Metadata> {
    let mut metadata = Metadata::new();
    for item in mapping.items()? {
        let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
        let Ok(key) = key.extract::<String>() else {
            raise!(PyTypeError, "metadata keys must be str, not {}", type_name(&key));
        };
        let value = convert(&key, &value)?;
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
