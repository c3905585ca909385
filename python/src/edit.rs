//! Transactions. `tensorfile.Edit` wraps the class here as a mapping.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorfile::{DType, DTypeKind, Element, Error, ErrorKind, OpenOptions, TensorRef, TensorSpec};

use crate::error::{OrRaise, raise};
use crate::gil::{Exclusive, Keep, lock};
use crate::imports::from_attributes;
use crate::location::LocalPath;
use crate::tensor::{Hold, PyTensor, copy_of, to_numpy};
use crate::{gil, metadata};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Edit>()
}

from_attributes! {
    /// `tensorfile._edit.Choices`.
    struct Choices {
        variant: Option<String>,
        keep_ties: bool,
        max_shard_size: Option<u64>,
        no_clobber: bool,
        weights_only: bool,
        drop_unread: bool,
    }
}

#[pyclass(module = "tensorfile._native", frozen)]
struct Edit {
    edit: Exclusive<tensorfile::Edit<'static>>,
    /// What a function given to `map` raised during the commit.
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl Edit {
    fn with<T: Send>(
        &self,
        act: impl FnOnce(&mut tensorfile::Edit<'static>) -> tensorfile::Result<T> + Send,
    ) -> PyResult<T> {
        let act = || self.edit.lock()?.as_mut().map(act).transpose();
        Python::attach(|py| gil::released(py, act))?.ok_or_else(ended)
    }

    fn map_as<T: Element>(&self, spec: TensorSpec, function: Keep) -> PyResult<()> {
        let (name, raised) = (spec.name().to_owned(), self.raised.clone());
        let call = move |py: Python<'_>, first: usize, values: &mut [T]| {
            let mut shape = spec.shape().to_vec();
            if let Some((rows, row)) = shape.split_first_mut() {
                *rows = values.len() / row.iter().product::<usize>().max(1);
            }
            let given = TensorRef::from_slice(values, &shape).and_then(|t| t.to_dtype(T::DTYPE));
            let given = to_numpy(py, copy_of(py, &given.or_raise()?, T::DTYPE)?, true)?;
            let returned = function.bind(py).call1((first, &given))?;
            let kept = PyTensor::on_host(if returned.is_none() { &given } else { &returned })?;
            if kept.shape() != shape {
                raise!(
                    PyValueError,
                    "the function was given {shape:?} and returned {:?}",
                    kept.shape()
                );
            }
            kept.read_into(values).or_raise()
        };
        self.with(|edit| {
            edit.map(&name, move |first, values| {
                Python::attach(|py| call(py, first, values)).map_err(|error| {
                    *lock(&raised) = Some(error);
                    Error::new(ErrorKind::Cancelled, "the function failed")
                })
            })
        })
    }
}

#[pymethods]
impl Edit {
    #[new]
    fn new(
        py: Python<'_>,
        path: LocalPath,
        in_place: bool,
        wait: f64,
        asked: Choices,
    ) -> PyResult<Self> {
        let opening = || asked.variant.iter().fold(OpenOptions::new(), OpenOptions::variant);
        let open = |options: OpenOptions| match in_place {
            true => options.edit_in_place(&path),
            false => options.edit(&path),
        };
        let mut edit = gil::until_unlocked(py, wait, || open(opening()))?;
        // The commit should wait too. The library's own wait at opening would not answer Ctrl-C.
        if let Some(timeout) = gil::timeout(wait).filter(|_| !in_place) {
            drop(edit);
            edit = gil::released(py, || open(opening().lock_timeout(timeout)))?;
        }
        edit.set_keep_ties(asked.keep_ties);
        edit.set_no_clobber(asked.no_clobber);
        edit.set_weights_only(asked.weights_only);
        edit.set_drop_unread(asked.drop_unread);
        asked.max_shard_size.into_iter().for_each(|bytes| edit.set_max_shard_size(bytes));
        Ok(Self { edit: Exclusive::new(edit), raised: Arc::default() })
    }

    fn names(&self) -> PyResult<Vec<String>> {
        self.with(|edit| Ok(edit.specs().map(|spec| spec.name().to_owned()).collect()))
    }

    /// A copy, since the file's own tensor would keep its lock beyond the commit.
    fn original(&self, py: Python<'_>, name: &str) -> PyResult<PyTensor> {
        let tensor = self.with(|edit| edit.original().tensor(name))?;
        Ok(PyTensor::lent(copy_of(py, &tensor, tensor.dtype())?, true))
    }

    fn set(&self, name: &str, array: &Bound<'_, PyAny>) -> PyResult<()> {
        let tensor = PyTensor::held_on_host(array, Hold::Lasting)?;
        self.with(|edit| {
            edit.set(name, &tensor);
            Ok(())
        })
    }

    fn remove(&self, name: &str) -> PyResult<()> {
        self.with(|edit| edit.remove(name))
    }

    fn rename(&self, old: &str, new: &str) -> PyResult<()> {
        self.with(|edit| edit.rename(old, new))
    }

    fn rename_all(&self, renaming: crate::ops::Renaming) -> PyResult<()> {
        let renaming = renaming.for_library()?;
        self.with(|edit| edit.rename_all(&renaming))
    }

    fn overwrite(&self, name: &str, corner: Vec<usize>, values: &Bound<'_, PyAny>) -> PyResult<()> {
        let values = PyTensor::held_on_host(values, Hold::Lasting)?;
        self.with(|edit| edit.overwrite(name, &corner, &values))
    }

    fn append(&self, name: &str, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let rows = PyTensor::held_on_host(rows, Hold::Lasting)?;
        self.with(|edit| edit.append(name, &rows))
    }

    fn map(&self, name: &str, function: &Bound<'_, PyAny>) -> PyResult<()> {
        let function = Keep::new(function);
        let spec = self.with(|edit| Ok(edit.specs().find(|spec| spec.name() == name).cloned()))?;
        // The library has the words for a name that is not there.
        let spec = spec.unwrap_or_else(|| TensorSpec::new(name, DType::F32, &[]));
        match (spec.dtype(), spec.dtype().kind()) {
            (DType::F64, _) => self.map_as::<f64>(spec, function),
            (DType::U64, _) => self.map_as::<u64>(spec, function),
            (_, DTypeKind::Bool) => self.map_as::<bool>(spec, function),
            (_, DTypeKind::Signed | DTypeKind::Unsigned) => self.map_as::<i64>(spec, function),
            (_, DTypeKind::Complex) => self.map_as::<tensorfile::C128>(spec, function),
            _ => self.map_as::<f32>(spec, function),
        }
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metadata::to_dict(py, &self.with(|edit| Ok(edit.metadata().clone()))?)
    }

    fn set_metadata(&self, key: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let value = metadata::from_object(key, value)?;
        self.with(|edit| edit.set_metadata(key, value))
    }

    fn remove_metadata(&self, key: &str) -> PyResult<()> {
        self.with(|edit| edit.remove_metadata(key))
    }

    fn add_checksums(&self) -> PyResult<usize> {
        self.with(tensorfile::Edit::add_checksums)
    }

    fn commit(
        &self,
        py: Python<'_>,
        output: Option<PathBuf>,
        progress: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let mut edit = gil::released(py, || Ok(self.edit.lock()?.take()))?.ok_or_else(ended)?;
        let committed = gil::committing(py, progress, |progress| {
            edit.set_progress(progress);
            match output {
                Some(output) => edit.commit_to(output),
                None => edit.commit(),
            }
        });
        committed.map_err(|error| lock(&self.raised).take().unwrap_or(error))
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| drop(self.edit.lock().map(|mut edit| edit.take())));
    }

    #[getter]
    fn closed(&self, py: Python<'_>) -> bool {
        py.detach(|| !self.edit.lock().is_ok_and(|edit| edit.is_some()))
    }
}

fn ended() -> PyErr {
    pyo3::exceptions::PyValueError::new_err("the edit has been committed or aborted")
}
