//! Reading rows. A reader never changes, so it needs no lock that a fork could inherit taken.

use std::ffi::OsStr;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyInt, PyList, PySlice, PyString, PyTuple};
use tensorfile::dataset::{Dataset, Reference};
use tensorfile::{Error, ErrorKind, OpenOptions};

use super::arrays::{self, Field, Gather};
use super::iter::Pass;
use super::order::OrderArg;
use super::schema::{self, Described};
use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, raise};
use crate::gil;
use crate::imports::lookup;
use crate::location::Location;
use crate::memory::span;
use crate::opened::Opened;
use crate::store::PyStore;
use crate::tensor::{Hold, PyTensor, is_integer, row_numbers};

/// The rows that a dataset had at one moment.
#[pyclass(module = "tensorfile._native_dataset", frozen)]
pub(super) struct Reader {
    dataset: Dataset,
    fields: Arc<[Field]>,
    options: Options,
    /// A function and its arguments that make this reader again, if no reference names its rows.
    recipe: Option<Py<PyAny>>,
    /// The `Url` of each remote dataset in it, whose options a reference does not hold.
    urls: Arc<[Py<PyAny>]>,
}

/// `mmap`, `verify` and `lock`, as `tensorfile.Dataset` takes them.
#[derive(Clone, Copy, FromPyObject, IntoPyObject)]
pub(super) struct Options(bool, bool, bool);

impl Options {
    fn open(self, py: Python<'_>, what: Reference) -> PyResult<Reader> {
        let Self(mmap, verify, lock) = self;
        let mut options = OpenOptions::new().verify(verify);
        if !lock {
            // SAFETY: by the user's promise (see the crate's docs), nothing changes bytes in use.
            options = unsafe { options.without_locks() };
        }
        let dataset = gil::released(py, || match mmap {
            // SAFETY: by the same promise, nothing truncates them either.
            true => unsafe { options.open_dataset(what) },
            false => options.open_dataset_unmapped(what),
        })?;
        Ok(Reader::new(py, dataset, self))
    }
}

/// `source` is what `tensorfile._remote.locate` gave.
#[pyfunction]
pub(super) fn open(source: &Bound<'_, PyAny>, options: Options) -> PyResult<Reader> {
    let py = source.py();
    match source.extract()? {
        Location::Path(path) => options.open(py, path.into()),
        url => {
            let reader = options.open(py, gil::released(py, || url.source().map(Into::into))?)?;
            Ok(Reader { urls: [source.clone().unbind()].into(), ..reader })
        }
    }
}

/// Opens the reference that a pickle holds. `urls` are those of its remote datasets, in order.
#[pyfunction]
#[pyo3(signature = (reference, options, urls = Vec::new()))]
pub(super) fn reopen(
    py: Python<'_>,
    reference: &[u8],
    options: Options,
    urls: Vec<Py<PyAny>>,
) -> PyResult<Reader> {
    let reference = Reference::from_bytes(reference).or_raise()?;
    let locations = urls.iter().map(|url| url.extract(py)).collect::<PyResult<Vec<Location>>>()?;
    let mut locations = locations.iter();
    let next_source = |_: &str| match locations.next() {
        Some(location) => location.source(),
        None => Err(Error::new(ErrorKind::InvalidInput, "the pickle lacks a dataset's URL")),
    };
    let reference = gil::released(py, || reference.with_sources(next_source))?;
    Ok(Reader { urls: urls.into(), ..options.open(py, reference)? })
}

#[pyfunction]
pub(super) fn from_store(store: &Bound<'_, PyStore>, options: Options) -> PyResult<Reader> {
    let (py, opened) = (store.py(), store.get().opened()?);
    let Opened::Read(readable) = &*opened else {
        raise!(PyValueError, "only a store in mode 'r' can be read as a dataset");
    };
    let reader = Reader::new(py, gil::released(py, || Dataset::from_store(readable))?, options);
    reader.made_by(&exported(py, "from_store")?, (store, options))
}

#[pyfunction]
pub(super) fn join<'py>(py: Python<'py>, readers: Vec<Bound<'py, Reader>>) -> PyResult<Reader> {
    let datasets: Vec<_> = readers.iter().map(|reader| reader.get().dataset.clone()).collect();
    let joined = gil::released(py, || Dataset::join(datasets))?;
    let urls = readers.iter().flat_map(|reader| &*reader.get().urls).map(|url| url.clone_ref(py));
    let reader =
        Reader { urls: urls.collect(), ..Reader::new(py, joined, readers[0].get().options) };
    reader.made_by(&exported(py, "join")?, (readers,))
}

/// An empty list with room for a batch's row numbers.
fn room_for_rows(count: usize) -> PyResult<Vec<usize>> {
    let mut numbers = Vec::new();
    match numbers.try_reserve_exact(count) {
        Ok(()) => Ok(numbers),
        Err(_) => raise!(PyMemoryError, "a batch of {count} rows does not fit in memory"),
    }
}

/// One of the functions above, as the object that `pickle` finds under its name.
fn exported<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import(super::NAME)?.getattr(name)
}

impl Reader {
    fn new(py: Python<'_>, dataset: Dataset, options: Options) -> Self {
        let fields = Field::all_of(py, &dataset).into();
        Self { fields, dataset, options, recipe: None, urls: [].into() }
    }

    /// A reader of `dataset`, which has the same sources as this one.
    fn derived(&self, py: Python<'_>, dataset: Dataset) -> Self {
        Self { urls: self.urls.clone(), ..Self::new(py, dataset, self.options) }
    }

    fn made_by<'py>(
        mut self,
        function: &Bound<'py, PyAny>,
        arguments: impl IntoPyObject<'py, Target = PyTuple>,
    ) -> PyResult<Self> {
        if function.py().detach(|| self.dataset.reference().is_err()) {
            self.recipe = Some((function, arguments).into_py_any(function.py())?);
        }
        Ok(self)
    }

    fn field(&self, name: &str) -> PyResult<&Field> {
        let field = self.fields.iter().find(|field| field.column.name() == name);
        if field.is_none() {
            // Its error says whether the column is unknown or unreadable.
            self.dataset.select([name]).or_raise()?;
        }
        Ok(field.expect("each column has a field"))
    }

    /// The row that an integer means. Negative ones count from the end.
    fn row_number(&self, index: &Bound<'_, PyAny>) -> PyResult<usize> {
        let index = match is_integer(index)? {
            true => index.clone(),
            false => lookup!(index.py(), "operator", "index")?.call1((index,))?,
        };
        let len = self.dataset.len() as isize;
        match index.extract::<isize>() {
            Ok(row) if (-len..len).contains(&row) => Ok(row.rem_euclid(len) as usize),
            _ => raise!(PyIndexError, "row {index} is outside the dataset, of length {len}"),
        }
    }

    /// The rows that a slice, a list or an array means.
    fn row_numbers(&self, rows: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
        let Ok(slice) = rows.cast::<PySlice>() else {
            return row_numbers(rows, self.dataset.len()).or_else(|error| {
                // An integer too wide to be read is out of range like any other.
                let listed = rows.cast::<PyList>().into_iter().flatten();
                for row in listed.filter(|row| row.is_exact_instance_of::<PyInt>()) {
                    self.row_number(&row)?;
                }
                Err(error)
            });
        };
        let slice = slice.indices(self.dataset.len() as isize)?;
        let mut numbers = room_for_rows(slice.slicelength)?;
        let row = |at: usize| (slice.start + at as isize * slice.step) as usize;
        numbers.extend((0..slice.slicelength).map(row));
        Ok(numbers)
    }
}

#[pymethods]
impl Reader {
    fn __len__(&self) -> usize {
        self.dataset.len()
    }

    /// Copies one row for an integer, and otherwise a batch.
    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let py = key.py();
        // A torch tensor of one element would pass for an integer, so what has a length goes first.
        let is_batch = !is_integer(key)? && (key.is_instance_of::<PySlice>() || key.len().is_ok());
        if key.is_instance_of::<PyString>()
            || key.is_instance_of::<PyTuple>()
            || key.is_instance_of::<PyBool>()
        {
            raise!(
                PyTypeError,
                "a dataset is indexed by an integer, a slice, or a list or an array of integers, \
                 not by {}; `select` picks columns",
                key.repr()?
            );
        }
        match is_batch {
            true => arrays::copy_batch(py, &self.dataset, &self.fields, &self.row_numbers(key)?),
            false => arrays::copy_row(py, &self.dataset, &self.fields, self.row_number(key)?),
        }
    }

    fn view<'py>(&self, row: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        arrays::view_row(row.py(), &self.dataset, &self.fields, self.row_number(row)?)
    }

    fn gather<'py>(
        &self,
        column: &str,
        rows: &Bound<'py, PyAny>,
        dtype: Option<DTypeArg>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, rows) = (rows.py(), self.row_numbers(rows)?);
        dtype.as_ref().map(DTypeArg::native).transpose()?;
        let gather = Gather::new(py, &self.dataset, self.field(column)?, &rows)?;
        gather.to_array(py, dtype.as_ref().map(|dtype| &dtype.element))
    }

    fn gather_into(
        &self,
        column: &str,
        rows: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, rows, lent) =
            (rows.py(), self.row_numbers(rows)?, PyTensor::of_array(out, Hold::ForCall)?);
        let gather = Gather::new(py, &self.dataset, self.field(column)?, &rows)?;
        if self.dataset.overlaps(column, span(lent.host()?)).or_raise()? {
            raise!(PyValueError, "out shares memory with the dataset");
        }
        lent.fill(py, &gather.shape(), &(0..0), |dtype, out| gather.fill(py, dtype, out))
    }

    fn lengths(&self, column: &str, rows: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
        arrays::lengths(rows.py(), &self.dataset, column, &self.row_numbers(rows)?)
    }

    fn prefetch(&self, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let numbers = self.row_numbers(rows)?;
        gil::released(rows.py(), || self.dataset.prefetch(&numbers))
    }

    fn batches(
        &self,
        order: OrderArg,
        size: usize,
        worker: usize,
        workers: usize,
    ) -> PyResult<Pass> {
        room_for_rows(size.min(order.0.len()))?;
        let batches =
            self.dataset.batches(order.0, size).and_then(|all| all.split(worker, workers));
        Ok(Pass::of_batches(batches.or_raise()?, self.fields.clone()))
    }

    fn scan(&self, size: usize) -> PyResult<Pass> {
        room_for_rows(size.min(self.dataset.len()))?;
        Ok(Pass::of_scan(self.dataset.scan(size).or_raise()?, self.fields.clone()))
    }

    fn select(this: &Bound<'_, Self>, columns: Vec<String>) -> PyResult<Self> {
        let selected = this.get().dataset.select(&columns).or_raise()?;
        let reader = this.get().derived(this.py(), selected);
        reader.made_by(&this.getattr("select")?, (columns,))
    }

    fn windows(
        this: &Bound<'_, Self>,
        column: &str,
        length: usize,
        stride: usize,
    ) -> PyResult<Self> {
        let windows = this.get().dataset.windows(column, length, stride).or_raise()?;
        let reader = this.get().derived(this.py(), windows);
        reader.made_by(&this.getattr("windows")?, (column, length, stride))
    }

    fn refreshed(&self, py: Python<'_>) -> PyResult<Self> {
        let mut dataset = self.dataset.clone();
        let gained = gil::released(py, || dataset.refresh())?;
        // The recipe makes the rows that there were.
        let recipe =
            self.recipe.as_ref().filter(|_| gained == 0).map(|recipe| recipe.clone_ref(py));
        let (fields, urls) = (self.fields.clone(), self.urls.clone());
        Ok(Self { dataset, fields, options: self.options, recipe, urls })
    }

    fn columns(&self) -> Vec<Described<PyDType>> {
        self.fields
            .iter()
            .map(|field| schema::describe(&field.column, field.dtype.clone()))
            .collect()
    }

    /// The name of each, and the reason.
    fn unreadable(&self) -> Vec<(&str, String)> {
        self.dataset.unreadable().map(|(name, why)| (name, why.to_string())).collect()
    }

    /// The name, the first row, the end and the state of each.
    fn parts(&self) -> Vec<(Option<&str>, usize, usize, Option<&str>)> {
        self.dataset
            .parts()
            .map(|part| (part.name, part.rows.start, part.rows.end, part.state))
            .collect()
    }

    fn path(&self) -> Option<&OsStr> {
        self.dataset.path().map(|path| path.as_os_str())
    }

    fn is_remote(&self) -> bool {
        self.dataset.is_remote()
    }

    fn block_rows(&self) -> usize {
        self.dataset.blocks().rows()
    }

    fn __reduce__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if let Some(recipe) = &self.recipe {
            return Ok(recipe.clone_ref(py));
        }
        let reference =
            PyBytes::new(py, &gil::released(py, || self.dataset.reference())?.to_bytes());
        if self.urls.is_empty() {
            return (exported(py, "reopen")?, (reference, self.options)).into_py_any(py);
        }
        let reopen = lookup!(py, "tensorfile.dataset", "_reopen_remote")?;
        (reopen, (reference, self.options, PyList::new(py, &*self.urls)?)).into_py_any(py)
    }
}
