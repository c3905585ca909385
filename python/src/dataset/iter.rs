//! Iterators over batches.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorfile::dataset::{Batch, Batches, Scan};

use super::arrays::{self, Field};
use crate::gil;

/// A pass over a dataset, which yields each batch as a dict.
#[pyclass(module = "tensorfile._native_dataset")]
pub(super) struct Pass {
    batches: Box<dyn ExactSizeIterator<Item = tensorfile::Result<Batch>> + Send + Sync>,
    fields: Arc<[Field]>,
    /// Whether each batch is in memory of its own.
    copies: bool,
}

impl Pass {
    pub fn of_batches(batches: Batches, fields: Arc<[Field]>) -> Self {
        Self { batches: Box::new(batches), fields, copies: true }
    }

    pub fn of_scan(scan: Scan, fields: Arc<[Field]>) -> Self {
        Self { batches: Box::new(scan), fields, copies: false }
    }
}

#[pymethods]
impl Pass {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        // A loop in C, such as `list(...)`, would not look.
        py.check_signals()?;
        let batch = gil::released(py, || self.batches.next().transpose())?;
        batch.map(|batch| arrays::wrap_batch(py, &self.fields, &batch, self.copies)).transpose()
    }

    fn __len__(&self) -> usize {
        self.batches.len()
    }
}
