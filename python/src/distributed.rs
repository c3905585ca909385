//! The storage under `tensorfile.distributed`.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tensorfile::distributed;
use tensorfile::tree::Tree;

use crate::error::raise;
use crate::gil::{self, Exclusive};
use crate::memory::ReadGuard;
use crate::save::{Spec, spec};
use crate::store::PyStore;
use crate::tensor::PyTensor;
use crate::tree;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Commit>()?;
    module.add_function(wrap_pyfunction!(checkpoint_state, module)?)?;
    module.add_function(wrap_pyfunction!(write_shard, module)?)
}

/// The save's id, the plain values, why the other values cannot be read, and the planner's data.
#[pyfunction]
fn checkpoint_state<'py>(store: &Bound<'py, PyStore>) -> PyResult<Bound<'py, PyTuple>> {
    let (py, opened) = (store.py(), store.get().opened()?);
    let store = opened.read_only()?;
    let state = gil::released(py, || Ok(distributed::state(store)))?;
    let to_python = |tree: &Tree<'static>| tree::to_python(py, tree, &mut |_| Ok(None));
    let (values, unreadable) = (PyDict::new(py), PyDict::new(py));
    for (name, value) in &state.values {
        match value {
            Ok(value) => values.set_item(name, to_python(value)?)?,
            Err(why) => unreadable.set_item(name, why.to_string())?,
        }
    }
    (&state.id, values, unreadable, to_python(&state.planner_data)?).into_pyobject(py)
}

/// Writes one file of a rank, and gives its id. `elements` is asked for each chunk in turn, by its
/// name, so that only one at a time need be in the host's memory.
#[pyfunction]
fn write_shard(
    folder: PathBuf,
    chunks: Vec<(Spec, Vec<usize>)>,
    elements: &Bound<'_, PyAny>,
) -> PyResult<String> {
    let py = elements.py();
    let chunks = chunks.into_iter().map(|(declared, offsets)| Ok((spec(declared)?, offsets)));
    let chunks = chunks.collect::<PyResult<Vec<_>>>()?;
    let (id, mut writer) = gil::released(py, || distributed::shard_writer(folder, chunks.clone()))?;
    for (spec, _) in &chunks {
        let guard = ReadGuard::new(&PyTensor::on_host(&elements.call1((spec.name(),))?)?);
        let chunk = guard.get();
        gil::released(py, || writer.write(spec.name(), &chunk))?;
        py.check_signals()?;
    }
    gil::released(py, || writer.finish())?;
    Ok(id)
}

/// A save in progress, on the coordinator.
#[pyclass(module = "tensorfile._native", frozen)]
struct Commit(Exclusive<distributed::Commit>);

#[pymethods]
impl Commit {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        gil::released(py, || distributed::Commit::begin(folder)).map(Exclusive::new).map(Self)
    }

    fn finish(
        &self,
        ranks: Vec<Vec<String>>,
        shapes: Vec<(String, Vec<usize>)>,
        values: &Bound<'_, PyDict>,
        planner_data: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let py = values.py();
        let Tree::Map(values) = tree::from_python(values)? else {
            unreachable!("a dict becomes a map")
        };
        let planner_data = tree::from_python(planner_data)?;
        let Some(commit) = gil::released(py, || Ok(self.0.lock()?.take()))? else {
            raise!(PyValueError, "the save has been finished");
        };
        gil::released(py, || commit.finish(&ranks, shapes, values, planner_data))
    }
}
