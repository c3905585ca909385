//! Appending rows.

use std::sync::Mutex;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyList;
use tensorfile::dataset::{Appender, ColumnKind, Rows, Schema};

use super::schema::{self, Described};
use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, raise};
use crate::gil;
use crate::gil::lock;
use crate::location::LocalPath;
use crate::memory::ReadGuard;
use crate::tensor::PyTensor;

/// The library's appender, for one Python thread at a time.
#[pyclass(module = "tensorfile._native_dataset", frozen)]
pub(super) struct Writer {
    /// Locked only while the GIL is released, or each would wait for the other.
    appender: Mutex<Option<Appender>>,
    schema: Schema,
    process: u32,
}

/// One column's share of a batch, kept alive while the GIL is released.
enum ColumnRows {
    Stacked(Box<ReadGuard>),
    Each(Vec<ReadGuard>),
    Text(Vec<PyBackedStr>),
    Bytes(Vec<PyBackedBytes>),
}

impl ColumnRows {
    fn new(kind: ColumnKind, rows: &Bound<'_, PyAny>) -> PyResult<Self> {
        let guard = |array: &Bound<'_, PyAny>| Ok(ReadGuard::new(&PyTensor::on_host(array)?));
        Ok(match (kind, rows.cast::<PyList>()) {
            (ColumnKind::Text, _) => Self::Text(rows.extract()?),
            (ColumnKind::Bytes, _) => Self::Bytes(rows.extract()?),
            (_, Ok(list)) => {
                Self::Each(list.iter().map(|row| guard(&row)).collect::<PyResult<_>>()?)
            }
            (_, Err(_)) => Self::Stacked(Box::new(guard(rows)?)),
        })
    }

    fn rows(&self) -> Rows<'_> {
        match self {
            Self::Stacked(tensor) => Rows::Stacked(tensor.get()),
            Self::Each(tensors) => Rows::Each(tensors.iter().map(ReadGuard::get).collect()),
            Self::Text(texts) => Rows::Text(texts.iter().map(|text| &**text).collect()),
            Self::Bytes(rows) => Rows::Bytes(rows.iter().map(|bytes| &**bytes).collect()),
        }
    }
}

/// Names the column in a complaint about its values.
fn in_column(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    let message = format!("column {name:?}: {}", error.value(py));
    if error.is_instance_of::<PyValueError>(py) {
        PyValueError::new_err(message)
    } else if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else {
        error
    }
}

impl Writer {
    fn new(
        py: Python<'_>,
        open: impl FnOnce() -> tensorfile::Result<Appender> + Send,
    ) -> PyResult<Self> {
        let appender = gil::released(py, open)?;
        let schema = appender.schema().clone();
        Ok(Self { appender: Mutex::new(Some(appender)), schema, process: std::process::id() })
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Appender) -> tensorfile::Result<T> + Send,
    ) -> PyResult<T> {
        if self.is_inherited() {
            raise!(
                PyValueError,
                "an appender cannot be used in a forked child; give each process a part of its own"
            );
        }
        match gil::released(py, || lock(&self.appender).as_mut().map(work).transpose())? {
            Some(outcome) => Ok(outcome),
            None => raise!(PyValueError, "the appender is closed"),
        }
    }

    /// A forked child must not wait for the mutex, whose holder may not have come along.
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

#[pymethods]
impl Writer {
    #[staticmethod]
    fn create(
        py: Python<'_>,
        path: LocalPath,
        part: Option<&str>,
        columns: Vec<Described<DTypeArg>>,
    ) -> PyResult<Self> {
        let schema = schema::parse(columns)?;
        Self::new(py, || match part {
            Some(part) => Appender::create_part(path, part, &schema),
            None => Appender::create(path, &schema),
        })
    }

    #[staticmethod]
    fn open(py: Python<'_>, path: LocalPath, part: Option<&str>) -> PyResult<Self> {
        Self::new(py, || match part {
            Some(part) => Appender::open_part(path, part),
            None => Appender::open(path),
        })
    }

    #[staticmethod]
    fn resume_part(
        py: Python<'_>,
        path: LocalPath,
        part: &str,
        columns: Vec<Described<DTypeArg>>,
    ) -> PyResult<Self> {
        let schema = schema::parse(columns)?;
        Self::new(py, || Appender::resume_part(path, part, &schema))
    }

    /// Each column's rows are an array, or a list of arrays, of `str` or of `bytes`.
    fn append<'py>(
        &self,
        py: Python<'py>,
        batch: Vec<(String, Bound<'py, PyAny>)>,
    ) -> PyResult<()> {
        let hold = |(name, rows): (String, Bound<'py, PyAny>)| {
            let held = ColumnRows::new(self.schema.column(&name).or_raise()?.kind(), &rows);
            held.map_err(|error| in_column(py, &name, error)).map(|held| (name, held))
        };
        let held = batch.into_iter().map(hold).collect::<PyResult<Vec<_>>>()?;
        self.with(py, |appender| {
            appender.append(held.iter().map(|(name, held)| (name, held.rows())))
        })
    }

    fn commit(&self, py: Python<'_>, state: Option<&str>) -> PyResult<()> {
        self.with(py, |appender| match state {
            Some(state) => appender.commit_with_state(state),
            None => appender.commit(),
        })
    }

    /// The rows in all, the committed rows, and the committed state.
    fn status(&self, py: Python<'_>) -> PyResult<(usize, usize, Option<String>)> {
        self.with(py, |appender| {
            Ok((appender.len(), appender.committed(), appender.state().map(str::to_owned)))
        })
    }

    fn columns(&self) -> Vec<Described<PyDType>> {
        let columns = self.schema.columns().iter();
        columns.map(|column| schema::describe(column, column.dtype().into())).collect()
    }

    /// Lets go of the dataset, even if the commit fails. In a forked child it does nothing.
    fn close(&self, py: Python<'_>, commit: bool) -> PyResult<()> {
        if self.is_inherited() {
            return Ok(());
        }
        gil::released(py, || match lock(&self.appender).take() {
            Some(mut appender) if commit => appender.commit(),
            _ => Ok(()),
        })
    }
}
