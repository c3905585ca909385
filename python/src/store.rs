//! Open files. `tensorfile.Store` adds the mapping's methods to the class here.

mod loader;

use std::collections::hash_map::{Entry, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use tensorfile::dataset::is_dataset;
use tensorfile::tree::Tree;
use tensorfile::{
    Headerless, OpenOptions, Progress, RawStore, Source, StoreMut, Tensor, TensorSpec,
};

use crate::buffer::LentBytes;
use crate::dtype::{self, DTypeArg, PyDType};
use crate::error::{OrRaise, raise};
use crate::gil::lock;
use crate::imports::from_attributes;
use crate::location::{LocalPath, Location};
use crate::opened::Opened;
use crate::save::{Spec, spec};
use crate::tensor::PyTensor;
use crate::whole_rows::PyWholeRows;
use crate::{gil, limits, metadata};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    loader::register(module)?;
    module.add_class::<PyWholeRows>()?;
    module.add_class::<PyStore>()
}

/// Evaluates an expression that both kinds of store accept.
macro_rules! either {
    ($opened:expr, $store:ident => $expression:expr) => {
        match &*$opened {
            Opened::Read($store) => $expression,
            Opened::Write($store) => $expression,
        }
    };
}

#[pyclass(name = "Store", module = "tensorfile._native", frozen, subclass)]
pub(crate) struct PyStore {
    /// Locked only under the GIL, so never during a fork.
    opened: Mutex<Option<Arc<Opened>>>,
    /// Whether getting a tensor may read it.
    slow: bool,
}

from_attributes! {
    /// `tensorfile._store.Options`.
    struct Options {
        mode: String,
        lock: bool,
        wait: f64,
        verify: bool,
        mmap: bool,
        dtype: Option<DTypeArg>,
        shape: Option<Vec<usize>>,
        offset: u64,
        byte_order: String,
        limits: limits::Changes,
        detect_changes: bool,
        variant: Option<String>,
        dequantize: bool,
        live: bool,
        sparse: bool,
    }
}

impl Options {
    fn for_library(&self) -> PyResult<OpenOptions> {
        let mut options = OpenOptions::new().verify(self.verify).copy_on_write(self.mode == "c");
        options = options.prepare_private(true).limits(limits::defaults_with(&self.limits)?);
        options = options.dequantize(self.dequantize).sparse(self.sparse);
        if self.detect_changes {
            options = options.detect_changes(true);
        }
        options = self.variant.iter().fold(options, OpenOptions::variant);
        if self.live {
            // SAFETY: as below.
            options = unsafe { options.live() };
        } else if !self.lock {
            // SAFETY: by the user's promise (see the crate's docs), nothing changes bytes in use.
            options = unsafe { options.without_locks() };
        }
        if let Some(dtype) = &self.dtype {
            let order = dtype::byte_order(&self.byte_order)?;
            let bare = Headerless::new(dtype.native()?).offset(self.offset).byte_order(order);
            options =
                options.headerless(self.shape.iter().fold(bare, |bare, shape| bare.shape(shape)));
        }
        Ok(options)
    }

    fn open(&self, options: &OpenOptions, place: &Place) -> tensorfile::Result<Opened> {
        let source = match place {
            Place::Named(location) => location.source()?,
            Place::New(path, specs) => {
                let store = if self.mmap {
                    // SAFETY: as in `for_library`.
                    unsafe { options.create(path, specs.clone()) }
                } else {
                    options.create_unmapped(path, specs.clone())
                };
                return store.map(StoreMut::into_raw).map(Opened::Write);
            }
            Place::Bytes(bytes) => Source::bytes(bytes.clone()),
        };
        if self.mode == "r" {
            let store = if self.mmap {
                // SAFETY: as in `for_library`.
                unsafe { options.open(source) }
            } else {
                options.open_unmapped(source)
            }?;
            return Ok(Opened::Read(store));
        }
        let store = if self.mmap {
            // SAFETY: as in `for_library`.
            unsafe { options.open_mut(source) }
        } else {
            options.open_mut_unmapped(source)
        };
        store.map(StoreMut::into_raw).map(Opened::Write)
    }
}

enum Place {
    Named(Location),
    New(PathBuf, Vec<TensorSpec>),
    Bytes(LentBytes),
}

impl PyStore {
    pub fn opened(&self) -> PyResult<Arc<Opened>> {
        match &*lock(&self.opened) {
            Some(opened) => Ok(opened.clone()),
            None => raise!(PyValueError, "the store is closed"),
        }
    }

    /// Has later calls use `new`, unless the store has been closed meanwhile.
    fn replace(&self, new: Opened) {
        let old = lock(&self.opened).as_mut().map(|old| std::mem::replace(old, Arc::new(new)));
        drop(old);
    }

    fn grow(
        &self,
        py: Python<'_>,
        change: impl FnOnce(&mut RawStore) -> tensorfile::Result<()> + Send,
    ) -> PyResult<()> {
        let mut store = self.opened()?.writable()?.clone();
        let changed = gil::released(py, || change(&mut store));
        // Under the GIL, so that the listing of a thread that changed it later is not undone.
        store.refresh();
        self.replace(Opened::Write(store));
        changed
    }
}

#[pymethods]
impl PyStore {
    /// `source` is a path as `str`, a URL, or a file's contents as `bytes`. With `specs`, it is created.
    #[new]
    #[pyo3(signature = (source, options, specs = None))]
    fn new(
        source: &Bound<'_, PyAny>,
        options: Options,
        specs: Option<Vec<Spec>>,
    ) -> PyResult<Self> {
        let place = match (specs, source.is_instance_of::<PyBytes>()) {
            (Some(specs), _) => {
                let LocalPath(path) = source.extract()?;
                Place::New(path, specs.into_iter().map(spec).collect::<PyResult<_>>()?)
            }
            (None, false) => Place::Named(source.extract()?),
            (None, true) => Place::Bytes(LentBytes::of(source)?),
        };
        if let Place::Named(Location::Path(path)) | Place::New(path, _) = &place
            && is_dataset(path)
        {
            raise!(PyValueError, "{path:?} is a dataset; open it with tensorfile.Dataset");
        }
        let (py, for_library) = (source.py(), options.for_library()?);
        let opened = gil::until_unlocked(py, options.wait, || options.open(&for_library, &place))?;
        let slow = options.verify || matches!(opened, Opened::Write(_));
        Ok(Self { opened: Mutex::new(Some(Arc::new(opened))), slow })
    }

    fn __getitem__(&self, name: &Bound<'_, PyAny>) -> PyResult<PyTensor> {
        let store = self.opened()?;
        let Ok(text) = name.extract::<&str>() else {
            raise!(PyKeyError, "tensors are named by str, and {} is none", name.repr()?);
        };
        let tensor = match self.slow {
            true => gil::released(name.py(), || store.tensor(text))?,
            false => store.tensor(text).or_raise()?,
        };
        Ok(PyTensor::stored(store, text, tensor))
    }

    /// The tree that `save` was given, with tensors as its leaves; for any other file, a dict of
    /// its tensors. It reads no more than getting each tensor does.
    fn tree<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let opened = self.opened()?;
        let store = opened.read_only()?;
        let tree = gil::released(py, || store.tree())?;
        with_leaves(py, &tree, |name, tensor| {
            PyTensor::stored(opened.clone(), name, tensor.clone()).into_bound_py_any(py)
        })
    }

    /// Like `tree`, through the library's loader. `dtype_of` gives the dtype to copy a stored one as,
    /// or None to leave it. `finish` makes each leaf, once for all the tensors that are tied.
    fn _load<'py>(
        &self,
        dtype_of: &Bound<'py, PyAny>,
        finish: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, opened) = (finish.py(), self.opened()?);
        let store = opened.read_only()?;
        let listed = tensorfile::ops::list(store).or_raise()?;
        let mut copied_as = HashMap::new();
        for tensor in &listed {
            if let Entry::Vacant(slot) = copied_as.entry(tensor.dtype) {
                let wanted = dtype_of.call1((PyDType::from(tensor.dtype),))?;
                slot.insert(wanted.extract::<Option<DTypeArg>>()?.map(|it| it.element.dtype));
            }
        }
        let load = |progress| store.load_tree_with(|stored| copied_as[&stored], &progress);
        let copied = listed.iter().filter(|tensor| copied_as[&tensor.dtype].is_some());
        let tree = match copied.map(|tensor| tensor.byte_len).sum::<u64>() > gil::CHUNK_BYTES as u64
        {
            true => gil::interruptible(py, None, load)?,
            false => gil::released(py, || load(Progress::default()))?,
        };
        let listed: HashMap<_, _> = listed.iter().map(|tensor| (tensor.name, tensor)).collect();
        let mut leaves = HashMap::<_, Bound<'py, PyAny>>::new();
        with_leaves(py, &tree, |name, tensor| {
            let stored = listed[name];
            let slot = match leaves.entry(stored.tied_to.unwrap_or(stored.name)) {
                Entry::Occupied(tied) => return Ok(tied.get().clone()),
                Entry::Vacant(slot) => slot,
            };
            let tensor = match copied_as[&stored.dtype] {
                Some(_) => PyTensor::lent(tensor.clone(), true),
                None => PyTensor::stored(opened.clone(), name, tensor.clone()),
            };
            Ok(slot.insert(finish.call1((tensor,))?).clone())
        })
    }

    /// Starts reading the whole store from the disk, in the background while it stays open.
    fn prefetch(&self, py: Python<'_>) -> PyResult<()> {
        let opened = self.opened()?;
        gil::released(py, || either!(opened, store => store.prefetch()))
    }

    /// Each tensor's name, its offset in its file, and the earlier tensor that it is tied to.
    fn _placements<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let opened = self.opened()?;
        let listed = tensorfile::ops::list(opened.read_only()?).or_raise()?;
        PyList::new(py, listed.iter().map(|tensor| (tensor.name, tensor.offset, tensor.tied_to)))
    }

    fn __contains__(&self, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        let opened = self.opened()?;
        Ok(name.extract().is_ok_and(|name| either!(opened, store => store.contains(name))))
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(either!(self.opened()?, store => store.len()))
    }

    fn _names<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        either!(self.opened()?, store => PyList::new(py, store.names()))
    }

    /// The name, dtype and shape of the first `count` tensors, which are not touched.
    fn _specs(&self, count: usize) -> PyResult<Vec<(String, PyDType, Vec<usize>)>> {
        let specs: tensorfile::Result<Vec<_>> = either!(self.opened()?, store => {
            store.names().take(count).map(|name| store.spec(name)).collect()
        });
        let fields =
            |it: &tensorfile::TensorSpec| (it.name().into(), it.dtype().into(), it.shape().into());
        Ok(specs.or_raise()?.iter().map(fields).collect())
    }

    /// Not `_metadata`, which torch's `load_state_dict` takes for its own.
    fn _read_metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        either!(self.opened()?, store => match store.format() {
            tensorfile::Format::Gguf => metadata::to_typed_dict(py, store.metadata()),
            _ => metadata::to_dict(py, store.metadata()),
        })
    }

    /// Names the version of the files, in a way that holds on other machines.
    fn _version(&self, py: Python<'_>) -> PyResult<String> {
        let opened = self.opened()?;
        let store = opened.read_only()?;
        gil::released(py, || Ok(store.version()?.to_string()))
    }

    /// Takes what `_version` gave, or a fingerprint.
    fn _has_version(&self, version: &Bound<'_, PyAny>) -> PyResult<bool> {
        let opened = self.opened()?;
        let store = opened.read_only()?;
        match version.extract::<&str>() {
            Ok(text) => gil::released(version.py(), || store.has_version(&text.parse()?)),
            Err(_) => Ok(version.extract::<u64>()? == store.fingerprint()),
        }
    }

    /// The format's name, such as "safetensors".
    #[getter]
    fn format(&self) -> PyResult<&'static str> {
        Ok(either!(self.opened()?, store => store.format().name()))
    }

    /// Why the file is not mapped, or None if it is.
    #[getter]
    fn fallback(&self) -> PyResult<Option<String>> {
        Ok(either!(self.opened()?, store => store.fallback().map(|why| why.to_string())))
    }

    /// Members that cannot be given as tensors, each with the reason.
    #[getter]
    fn unreadable<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (opened, reasons) = (self.opened()?, PyDict::new(py));
        either!(opened, store => {
            store.unreadable().try_for_each(|(name, why)| reasons.set_item(name, why.to_string()))
        })?;
        Ok(reasons)
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        lock(&self.opened).is_none()
    }

    /// Whether the path of a read-only store now leads to another file, a changed one, or none.
    fn is_stale(&self, py: Python<'_>) -> PyResult<bool> {
        let opened = self.opened()?;
        let store = opened.read_only()?;
        gil::released(py, || Ok(store.is_stale()))
    }

    /// Whether the path of a read-only store now leads to other files, or to none. Unlike for
    /// `is_stale`, files that were written or have grown do not count.
    fn is_replaced(&self, py: Python<'_>) -> PyResult<bool> {
        let opened = self.opened()?;
        let store = opened.read_only()?;
        gil::released(py, || Ok(store.is_replaced()))
    }

    /// Whether any file of a read-only store has been written in place since it was opened.
    fn _was_written(&self, py: Python<'_>) -> PyResult<bool> {
        let opened = self.opened()?;
        let store = opened.read_only()?;
        gil::released(py, || Ok(store.was_written()))
    }

    /// A tensor's rows, each read as one write left it, if its readers and writers all use this.
    /// Readers never wait, and a writer that is killed leaves no torn row. It opens or creates a
    /// hidden file beside the tensor's, so keep the result. It needs Linux.
    fn whole_rows(&self, py: Python<'_>, name: &str) -> PyResult<PyWholeRows> {
        let opened = self.opened()?;
        gil::released(py, || either!(opened, store => store.whole_rows(name))).map(PyWholeRows)
    }

    fn _refresh(&self, py: Python<'_>, source: Location, options: Options) -> PyResult<bool> {
        let (opened, for_library) = (self.opened()?, options.for_library()?);
        let earlier = opened.read_only()?;
        let store = gil::until_unlocked(py, options.wait, || match (options.mmap, &source) {
            // SAFETY: as in `for_library`.
            (true, Location::Path(_)) => unsafe { for_library.reopen(earlier) },
            // SAFETY: as above.
            (true, Location::Url(..)) => unsafe { for_library.open(source.source()?) },
            (false, _) => for_library.open_unmapped(source.source()?),
        })?;
        let has_changed = !store.has_layout_of(earlier);
        self.replace(Opened::Read(store));
        Ok(has_changed)
    }

    fn _shape(&self, name: &str) -> PyResult<Vec<usize>> {
        Ok(either!(self.opened()?, store => store.spec(name)).or_raise()?.shape().to_vec())
    }

    fn _resize(&self, py: Python<'_>, name: &str, rows: usize) -> PyResult<()> {
        self.grow(py, |store| store.resize(name, rows))
    }

    fn _add(&self, py: Python<'_>, declared: Spec) -> PyResult<()> {
        let spec = spec(declared)?;
        self.grow(py, |store| store.add(spec))
    }

    fn _flush(&self, py: Python<'_>) -> PyResult<()> {
        let opened = self.opened()?;
        gil::released(py, || flush(&opened))
    }

    fn _flush_rows(&self, py: Python<'_>, name: &str, start: usize, end: usize) -> PyResult<()> {
        match &*self.opened()? {
            Opened::Read(_) => Ok(()),
            Opened::Write(store) => gil::released(py, || store.flush_rows(name, start..end)),
        }
    }

    /// Flushes, and lets go of the file. Tensors and arrays stay valid, and keep the file open and
    /// any lock held until the last of them is gone.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let opened = lock(&self.opened).take();
        gil::released(py, move || opened.map_or(Ok(()), |opened| flush(&opened)))
    }
}

/// `tree` as Python's values, with what `leaf` makes of each tensor and its name.
fn with_leaves<'py>(
    py: Python<'py>,
    tree: &Tree<'static>,
    mut leaf: impl FnMut(&str, &Tensor) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut named = tree.named_tensors().or_raise()?.into_iter();
    crate::tree::to_python(py, tree, &mut |node| {
        let tensor = matches!(node, Tree::Tensor(_)).then(|| named.next()).flatten();
        tensor.map(|(name, tensor)| leaf(&name, tensor)).transpose()
    })
}

fn flush(opened: &Opened) -> tensorfile::Result<()> {
    match opened {
        Opened::Read(..) => Ok(()),
        Opened::Write(store) => store.flush(),
    }
}
