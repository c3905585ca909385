//! Python's nested values as the library's trees, and back.

mod shared;
mod wire;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMemoryView, PyString, PyTuple,
};
use tensorfile::Limits;
use tensorfile::tree::{Bytes, Int, Key, Map, Tree};

use self::shared::PySharedTensor;
use crate::buffer::LentBytes;
use crate::error::raise;
use crate::imports::{hooks, lookup, type_name};
use crate::tensor::{Hold, PyTensor};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PySharedTensor>()?;
    module.add_function(wrap_pyfunction!(wire::pack, module)?)?;
    module.add_function(wrap_pyfunction!(wire::unpack, module)?)
}

/// Only text, and arrays that are on a GPU, are copied.
pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Tree<'static>> {
    Reader::default().read(object)
}

#[derive(Default)]
struct Reader<'py> {
    /// The leaves of bytes that are not empty, in order, with their addresses.
    lenders: Vec<(*const u8, Bound<'py, PyAny>)>,
    hold: Hold,
    depth: u64,
    /// After a failure, the way from where it happened up to the root.
    way_out: Vec<String>,
}

impl<'py> Reader<'py> {
    fn read(&mut self, root: &Bound<'py, PyAny>) -> PyResult<Tree<'static>> {
        self.node(root).map_err(|error| {
            let (py, path) = (root.py(), self.way_out.iter().rev().map(|step| format!("[{step}]")));
            let message = format!("at tree{}: {}", path.collect::<String>(), error.value(py));
            let is_plain = |class| error.get_type(py).is(class);
            let plain = [
                lookup!(py, "builtins", "TypeError"),
                lookup!(py, "builtins", "ValueError"),
                lookup!(py, "tensorfile._errors", "LimitError"),
            ];
            match plain.into_iter().flatten().any(is_plain) {
                true => PyErr::from_type(error.get_type(py), message),
                false => error,
            }
        })
    }

    fn node(&mut self, node: &Bound<'py, PyAny>) -> PyResult<Tree<'static>> {
        let py = node.py();
        Ok(if node.is_exact_instance(lookup!(py, "numpy", "ndarray")?) {
            PyTensor::of_array(node, self.hold)?.host()?.clone().into()
        } else if let Ok(dict) = node.cast_exact::<PyDict>() {
            // A copy, since reading a leaf may run code that changes the dict.
            self.map(dict.copy()?.iter())?
        } else if let Ok(text) = node.cast::<PyString>() {
            text.to_str()?.into()
        } else if let Ok(truth) = node.cast::<PyBool>() {
            truth.is_true().into()
        } else if node.is_instance_of::<PyInt>() {
            integer(node)?.into()
        } else if let Ok(number) = node.cast::<PyFloat>() {
            number.value().into()
        } else if node.is_none() {
            Tree::None
        } else if let Ok(list) = node.cast::<PyList>() {
            Tree::List(self.items(list.iter())?.into())
        } else if let Ok(tuple) = node.cast::<PyTuple>() {
            Tree::Tuple(self.items(tuple.iter())?.into())
        } else if node.is_instance_of::<PyBytes>()
            || node.is_instance_of::<PyByteArray>()
            || node.is_instance_of::<PyMemoryView>()
        {
            self.bytes(node)?
        } else if let Ok(shared) = node.cast::<PySharedTensor>() {
            shared.get().shared.clone().into()
        } else {
            let plain = hooks().simplify.bind(py).call1((node,))?;
            match plain.is(node) {
                true => PyTensor::held_on_host(node, self.hold)?.into(),
                false => self.node(&plain)?,
            }
        })
    }

    fn child(
        &mut self,
        node: &Bound<'py, PyAny>,
        step: impl FnOnce() -> String,
    ) -> PyResult<Tree<'static>> {
        let deepest = Limits::default().nesting;
        if self.depth >= deepest {
            raise!(PyValueError, "the tree has over {deepest} levels; does it contain itself?");
        }
        self.depth += 1;
        let child = self.node(node).inspect_err(|_| self.way_out.push(step()));
        self.depth -= 1;
        child
    }

    fn items(
        &mut self,
        items: impl Iterator<Item = Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Tree<'static>>> {
        items.enumerate().map(|(at, item)| self.child(&item, || at.to_string())).collect()
    }

    fn map(
        &mut self,
        entries: impl Iterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    ) -> PyResult<Tree<'static>> {
        let mut map = Map::new();
        for (key, value) in entries {
            let (key, value) = (key_of(&key)?, self.child(&value, || format!("{key:?}"))?);
            if map.insert(key, value).is_some() {
                raise!(PyValueError, "two keys of the mapping would be stored as one");
            }
        }
        Ok(map.into())
    }

    fn bytes(&mut self, lender: &Bound<'py, PyAny>) -> PyResult<Tree<'static>> {
        let Ok(lent) = LentBytes::of(lender) else {
            return self.bytes(&lender.call_method0("tobytes")?);
        };
        if !lent.as_ref().is_empty() {
            self.lenders.push((lent.as_ref().as_ptr(), lender.clone()));
        }
        Ok(Bytes::new(lent).into())
    }
}

fn integer(number: &Bound<'_, PyAny>) -> PyResult<Int> {
    let narrow = number.extract::<i64>().map(Int::from);
    match narrow.or_else(|_| number.extract::<i128>().map(Int::from)) {
        Ok(number) => Ok(number),
        Err(_) => match number.extract::<u128>() {
            Ok(number) => Ok(number.into()),
            Err(_) => raise!(PyValueError, "an integer must fit in 128 bits"),
        },
    }
}

fn key_of(key: &Bound<'_, PyAny>) -> PyResult<Key> {
    Ok(if let Ok(text) = key.cast::<PyString>() {
        Key::Text(text.to_str()?.to_owned())
    } else if let Ok(truth) = key.cast::<PyBool>() {
        Key::Bool(truth.is_true())
    } else if let Ok(number) = key.cast::<PyFloat>() {
        Key::Float(number.value())
    } else if let Ok(bytes) = key.cast::<PyBytes>() {
        Key::Bytes(bytes.as_bytes().to_vec())
    } else if key.is_none() {
        Key::None
    } else if key.hasattr("__index__")? {
        Key::Int(integer(&key.call_method0("__index__")?)?)
    } else {
        // A path, a dtype or a member of an enum is a key if its plain value is.
        let plain = hooks().simplify.bind(key.py()).call1((key,)).ok();
        match plain.filter(|plain| !plain.is(key)).and_then(|plain| key_of(&plain).ok()) {
            Some(key) => key,
            None => raise!(
                PyTypeError,
                "a key is text, bytes, a number or None, not a {}",
                type_name(key)
            ),
        }
    })
}

/// `leaf` makes the tensors, and may make any other leaf. The library bounds the depth of `tree`.
pub(crate) fn to_python<'py>(
    py: Python<'py>,
    tree: &Tree<'static>,
    leaf: &mut impl FnMut(&Tree<'static>) -> PyResult<Option<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyAny>> {
    if tree.is_leaf()
        && let Some(made) = leaf(tree)?
    {
        return Ok(made);
    }
    match tree {
        Tree::Map(map) => {
            let dict = PyDict::new(py);
            for (key, value) in map.iter() {
                dict.set_item(key_to_python(py, key)?, to_python(py, value, leaf)?)?;
            }
            Ok(dict.into_any())
        }
        Tree::List(items) | Tree::Tuple(items) => {
            let items = items.iter().map(|item| to_python(py, item, leaf));
            let items = items.collect::<PyResult<Vec<_>>>()?;
            match tree {
                Tree::List(_) => items.into_bound_py_any(py),
                _ => PyTuple::new(py, items).map(Bound::into_any),
            }
        }
        Tree::None => Ok(py.None().into_bound(py)),
        Tree::Bool(truth) => truth.into_bound_py_any(py),
        Tree::Int(number) => integer_to_python(py, *number),
        Tree::Float(number) => number.into_bound_py_any(py),
        Tree::Text(text) => text.into_bound_py_any(py),
        Tree::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Tree::Shared(shared) => PySharedTensor::wrap(py, shared.clone()).map(Bound::into_any),
        other => raise!(PyTypeError, "Python has no value for {other:?}"),
    }
}

fn integer_to_python(py: Python<'_>, number: Int) -> PyResult<Bound<'_, PyAny>> {
    match (number.get::<i64>(), number.get::<i128>()) {
        (Some(narrow), _) => narrow.into_bound_py_any(py),
        (_, Some(wide)) => wide.into_bound_py_any(py),
        _ => number.get::<u128>().into_bound_py_any(py),
    }
}

fn key_to_python<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    match key {
        Key::Text(text) => text.into_bound_py_any(py),
        Key::Int(number) => integer_to_python(py, *number),
        Key::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Key::Bool(truth) => truth.into_bound_py_any(py),
        Key::Float(number) => number.into_bound_py_any(py),
        Key::None => Ok(py.None().into_bound(py)),
        other => raise!(PyTypeError, "Python has no value for the key {other:?}"),
    }
}
