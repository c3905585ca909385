//! Writing new files.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMapping};
use tensorfile::tree::Tree;
use tensorfile::{Format, Progress, SaveOptions, TensorSpec, ops};

use crate::dtype::DTypeArg;
use crate::error::{OrRaise, raise};
use crate::gil::{self, Exclusive};
use crate::imports::from_attributes;
use crate::location::LocalPath;
use crate::memory::ReadGuard;
use crate::tensor::PyTensor;
use crate::{metadata, tree};

/// A part of fewer elements is written in a moment, and is not worth a thread to watch it.
const BRIEF_ELEMENTS: usize = 4 << 20;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Writer>()?;
    module.add_class::<metadata::TypedValues>()?;
    module.add_function(wrap_pyfunction!(safetensors_header, module)?)?;
    module.add_function(wrap_pyfunction!(save, module)?)
}

from_attributes! {
    /// `tensorfile._io.Settings`.
    pub(crate) struct Settings {
        metadata: Option<Py<PyMapping>>,
        format: Option<String>,
        checksums: bool,
        dtype: Option<DTypeArg>,
        max_shard_size: Option<u64>,
        duplicate_tied: bool,
        no_clobber: bool,
        wait: f64,
    }
}

impl Settings {
    pub fn for_library(&self, py: Python<'_>, path: &Path) -> PyResult<SaveOptions> {
        let format = self.format.as_deref().or(Format::for_path(path).map(Format::name));
        let metadata = match self.metadata.as_ref().map(|mapping| mapping.bind(py)) {
            Some(mapping) if format == Some(Format::Gguf.name()) => metadata::for_gguf(mapping)?,
            mapping => metadata::from_mapping(mapping)?,
        };
        let mut options = SaveOptions::new()
            .metadata(metadata)
            .checksums(self.checksums)
            .no_clobber(self.no_clobber)
            .duplicate_tied(self.duplicate_tied);
        if let Some(name) = &self.format {
            let Some(&format) = Format::WRITABLE.iter().find(|format| format.name() == name) else {
                raise!(
                    PyValueError,
                    "format is 'safetensors', 'npy', 'npz' or 'gguf', not {name:?}"
                );
            };
            options = options.format(format);
        }
        if let Some(dtype) = &self.dtype {
            options = options.float_dtype(dtype.native()?);
        }
        options = gil::timeout(self.wait).into_iter().fold(options, SaveOptions::lock_timeout);
        Ok(self.max_shard_size.into_iter().fold(options, SaveOptions::max_shard_size))
    }
}

/// If `flat`, only the tensors' names are recorded, and nothing of the tree's shape.
#[pyfunction]
fn save(
    path: LocalPath,
    tree: &Bound<'_, PyAny>,
    settings: Settings,
    flat: bool,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let (py, options) = (tree.py(), settings.for_library(tree.py(), &path.0)?);
    with_tree(tree, |tree| {
        gil::committing(py, progress, |progress| match flat {
            true => options.progress(progress).save(path, tree.named_tensors()?),
            false => options.progress(progress).save_tree(path, tree),
        })
    })
}

/// Lends `work` a Python tree as the library's, with its tensors ready to be read at full speed.
pub(crate) fn with_tree<T>(
    tree: &Bound<'_, PyAny>,
    work: impl FnOnce(&Tree<'_>) -> PyResult<T>,
) -> PyResult<T> {
    let tree = tree::from_python(tree)?;
    let tensors: Vec<_> = tree.leaves().map(|leaf| leaf.as_tensor().map(ReadGuard::new)).collect();
    let leaves = tree.leaves().zip(&tensors).map(|(leaf, tensor)| match tensor {
        Some(tensor) => Tree::from(tensor.get()),
        None => leaf.clone(),
    });
    work(&tree.unflatten(leaves).or_raise()?)
}

/// What precedes the bytes of these tensors, in this order, in a safetensors file.
#[pyfunction]
fn safetensors_header<'py>(
    py: Python<'py>,
    tensors: Vec<(String, Bound<'py, PyTensor>)>,
    metadata: Option<&Bound<'py, PyMapping>>,
) -> PyResult<Bound<'py, PyBytes>> {
    let specs = tensors.into_iter().map(|(name, tensor)| Ok(tensor.get().host()?.spec(name)));
    let (specs, metadata) =
        (specs.collect::<PyResult<Vec<_>>>()?, metadata::from_mapping(metadata)?);
    Ok(PyBytes::new(py, &gil::released(py, || ops::safetensors_header(&specs, &metadata))?))
}

/// Writes a file a part at a time. `tensorfile.Writer` makes it a context manager.
#[pyclass(module = "tensorfile._native", frozen, subclass)]
struct Writer {
    writer: Exclusive<tensorfile::Writer>,
    cancelled: Arc<AtomicBool>,
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python<'_>,
        path: LocalPath,
        specs: Vec<Spec>,
        settings: Settings,
    ) -> PyResult<Self> {
        let specs = specs.into_iter().map(spec).collect::<PyResult<Vec<_>>>()?;
        let cancelled = Arc::new(AtomicBool::new(false));
        let flag = cancelled.clone();
        let progress = Progress::new(move |_, _| gil::until_cancelled(&flag));
        let options = settings.for_library(py, &path.0)?.progress(progress);
        let writer = gil::released(py, || options.writer(path, specs))?;
        Ok(Self { writer: Exclusive::new(writer), cancelled })
    }

    /// Appends the elements of `part`, in row-major order, to the tensor called `name`, converting
    /// them to its dtype. Ctrl-C during a long write aborts the writer.
    fn write(&self, name: &str, part: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, guard) = (part.py(), ReadGuard::new(&PyTensor::on_host(part)?));
        let part = guard.get();
        let write = || self.writer.lock()?.as_mut().map(|w| w.write(name, &part)).transpose();
        let written = match part.len() < BRIEF_ELEMENTS {
            true => gil::released(py, write),
            false => gil::watched(py, None, self.cancelled.clone(), |_| write()).flatten(),
        };
        if self.cancelled.load(Relaxed) {
            self.abort(py);
        }
        written?.ok_or_else(ended)
    }

    /// Checks that every tensor is complete, then makes the file durable under its name. If
    /// that name is locked, the file is kept beside it, and the error says where.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let writer = gil::released(py, || Ok(self.writer.lock()?.take()))?.ok_or_else(ended)?;
        gil::after_commit(py, gil::watched(py, None, self.cancelled.clone(), |_| writer.finish())?)
    }

    /// Like `finish`, but the writer stays open if a tensor is incomplete, the name is locked or a
    /// wait is interrupted, so that it can be called again.
    fn try_finish(&self, py: Python<'_>) -> PyResult<()> {
        let finished = gil::watched(py, None, self.cancelled.clone(), |_| {
            let mut slot = self.writer.lock()?;
            let finished = slot.as_mut().map(tensorfile::Writer::try_finish).transpose()?;
            Ok(finished.map(|()| *slot = None))
        });
        self.cancelled.store(false, Relaxed);
        let late = finished?.transpose().ok_or_else(ended)?;
        gil::after_commit(py, late)
    }

    /// Discards what has been written.
    fn abort(&self, py: Python<'_>) {
        py.detach(|| drop(self.writer.lock().map(|mut writer| writer.take())));
    }

    /// Whether it has been finished or aborted.
    #[getter]
    fn closed(&self, py: Python<'_>) -> bool {
        py.detach(|| !self.writer.lock().is_ok_and(|writer| writer.is_some()))
    }
}

fn ended() -> PyErr {
    pyo3::exceptions::PyValueError::new_err("the writer has been finished or aborted")
}

/// The name, dtype and shape of a tensor whose elements come later.
pub(crate) type Spec = (String, DTypeArg, Vec<usize>);

pub(crate) fn spec((name, dtype, shape): Spec) -> PyResult<TensorSpec> {
    if dtype.element.numpy_descr.is_some() {
        raise!(PyTypeError, "a writer takes numbers, as does `create`; `save` takes {name:?} too");
    }
    Ok(TensorSpec::new(name, dtype.native()?, &shape))
}
