//! Rows as NumPy arrays, strings and bytes.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PySlice, PyString};
use tensorfile::dataset::{Batch, Column, ColumnKind, Dataset};
use tensorfile::{DType, DTypeKind, Isolation, RawTensor, Tensor};

use crate::buffer::Loan;
use crate::dtype::PyDType;
use crate::error::{self, OrRaise, raise};
use crate::gil::{self, CHUNK_BYTES};
use crate::imports::cached;
use crate::tensor::{copy_of, empty_array, to_numpy};

/// Each row may wait for the disk, so it counts as a page at least.
const PAGE_BYTES: usize = 4096;

/// A column, with the Python objects that every batch of it needs.
pub(super) struct Field {
    pub column: Column,
    pub dtype: PyDType,
    name: Py<PyString>,
    numpy_dtype: OnceLock<Py<PyAny>>,
}

impl Field {
    pub fn all_of(py: Python<'_>, dataset: &Dataset) -> Vec<Self> {
        let field = |column: &Column| {
            // The schema does not say what NumPy calls an opaque type, but a store's tensors do.
            let opaque = column.dtype().kind() == DTypeKind::Opaque;
            let nothing = opaque.then(|| py.detach(|| dataset.batch(&[]).ok())).flatten();
            let labelled =
                nothing.and_then(|batch| batch.tensor(column.name()).ok().map(PyDType::of));
            Self {
                column: column.clone(),
                dtype: labelled.unwrap_or(column.dtype().into()),
                name: PyString::new(py, column.name()).unbind(),
                numpy_dtype: OnceLock::new(),
            }
        };
        dataset.schema().columns().iter().map(field).collect()
    }

    fn numpy_dtype<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        let find = || match self.dtype.dtype.size() {
            Some(_) => self.dtype.numpy(py),
            None => raise!(
                PyTypeError,
                "the column {:?} holds {}, which NumPy has no type for; read it with \
                 gather(column, rows, dtype='float32'), and select the other columns",
                self.column.name(),
                self.column
            ),
        };
        cached(py, &self.numpy_dtype, find)
    }

    fn is_string(&self) -> bool {
        matches!(self.column.kind(), ColumnKind::Text | ColumnKind::Bytes)
    }

    /// The value of row number `row` in a text or bytes column.
    fn string<'py>(
        &self,
        py: Python<'py>,
        row: usize,
        bytes: &[u8],
    ) -> PyResult<Bound<'py, PyAny>> {
        if self.column.kind() == ColumnKind::Bytes {
            return Ok(PyBytes::new(py, bytes).into_any());
        }
        PyString::from_bytes(py, bytes).map(Bound::into_any).map_err(|why| {
            let name = self.column.name();
            error::own(
                "DamagedError",
                format!("row {row} of the column {name:?} is damaged: {why}"),
            )
        })
    }

    /// Cuts a ragged column's items into a list of rows.
    fn cut<'py>(
        &self,
        items: &Bound<'py, PyAny>,
        rows: &[usize],
        offsets: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = items.py();
        let loan = self.is_string().then(|| Loan::bytes(items)).transpose()?;
        let value = |(&row, ends): (&usize, &[usize])| match &loan {
            // SAFETY: it is a loan of bytes, from an array that no one else has.
            Some(loan) => self.string(py, row, &unsafe { loan.as_slice() }[ends[0]..ends[1]]),
            None => items.get_item(PySlice::new(py, ends[0] as isize, ends[1] as isize, 1)),
        };
        let values: PyResult<Vec<_>> = rows.iter().zip(offsets.windows(2)).map(value).collect();
        Ok(PyList::new(py, values?)?.into_any())
    }
}

/// Some rows of one column, about to be copied.
pub(super) struct Gather<'a> {
    dataset: &'a Dataset,
    field: &'a Field,
    rows: &'a [usize],
    /// For a ragged column, the item at which each row starts, and the one at which the last ends.
    offsets: Option<Vec<usize>>,
}

impl<'a> Gather<'a> {
    pub fn new(
        py: Python<'_>,
        dataset: &'a Dataset,
        field: &'a Field,
        rows: &'a [usize],
    ) -> PyResult<Self> {
        let offsets = || {
            let ends = lengths(py, dataset, field.column.name(), rows)?.into_iter();
            let ends = ends.scan(0usize, |end, length| {
                *end = end.saturating_add(length);
                Some(*end)
            });
            PyResult::Ok([0].into_iter().chain(ends).collect())
        };
        Ok(Self {
            dataset,
            field,
            rows,
            offsets: field.column.is_ragged().then(offsets).transpose()?,
        })
    }

    /// The shape of all the rows, end to end.
    pub fn shape(&self) -> Vec<usize> {
        [&[self.start_of(self.rows.len())], self.field.column.shape()].concat()
    }

    /// Copies the rows into a new array, of the column's dtype unless another is given.
    pub fn to_array<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&PyDType>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.to_array_of(py, dtype, &self.shape())
    }

    /// `shape` has as many elements as the rows have.
    fn to_array_of<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&PyDType>,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let (dtype, numpy_dtype) = match dtype {
            Some(dtype) => (dtype.dtype, dtype.numpy(py)?),
            None => (self.field.dtype.dtype, self.field.numpy_dtype(py)?.clone()),
        };
        empty_array(numpy_dtype, shape, |out| self.fill(py, dtype, out))
    }

    /// Copies the rows into `out`, as `dtype`.
    pub fn fill(&self, py: Python<'_>, dtype: DType, out: &mut [u8]) -> PyResult<()> {
        self.fill_in_chunks(py, 0, self.rows, dtype, out)
    }

    /// `rows` are ours from the one at `skipped`.
    fn fill_in_chunks(
        &self,
        py: Python<'_>,
        skipped: usize,
        rows: &[usize],
        dtype: DType,
        out: &mut [u8],
    ) -> PyResult<()> {
        let items = |count| self.start_of(skipped + count) - self.start_of(skipped);
        if out.len() > CHUNK_BYTES && rows.len() > 1 {
            let (head, tail) = rows.split_at(rows.len() / 2);
            let head_bytes = out.len() / items(rows.len()) * items(head.len());
            let (head_out, tail_out) = out.split_at_mut(head_bytes);
            self.fill_in_chunks(py, skipped, head, dtype, head_out)?;
            py.check_signals()?;
            return self.fill_in_chunks(py, skipped + head.len(), tail, dtype, tail_out);
        }
        let (dataset, name) = (self.dataset, self.field.column.name());
        let bytes = out.len().max(rows.len().saturating_mul(PAGE_BYTES));
        released_if_slow(py, dataset, bytes, || dataset.gather_bytes_into(name, rows, dtype, out))
    }

    fn start_of(&self, index: usize) -> usize {
        self.offsets.as_ref().map_or(index, |offsets| offsets[index])
    }
}

pub(super) fn lengths(
    py: Python<'_>,
    dataset: &Dataset,
    column: &str,
    rows: &[usize],
) -> PyResult<Vec<usize>> {
    let bytes = rows.len().saturating_mul(PAGE_BYTES);
    released_if_slow(py, dataset, bytes, || dataset.lengths(column, rows))
}

/// Runs `work` without the GIL, unless it reads few `bytes` and they are on this machine.
fn released_if_slow<T: Send>(
    py: Python<'_>,
    dataset: &Dataset,
    bytes: usize,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    gil::released_if_large(py, if dataset.is_remote() { usize::MAX } else { bytes }, work)
}

/// Copies `rows` straight into new arrays.
pub(super) fn copy_batch<'py>(
    py: Python<'py>,
    dataset: &Dataset,
    fields: &[Field],
    rows: &[usize],
) -> PyResult<Bound<'py, PyDict>> {
    if dataset.is_remote() {
        // The library asks for all the columns at once.
        return wrap_batch(py, fields, &gil::released(py, || dataset.batch(rows))?, true);
    }
    by_name(py, fields, |field| {
        let gather = Gather::new(py, dataset, field, rows)?;
        let items = gather.to_array(py, None)?;
        match &gather.offsets {
            Some(offsets) => field.cut(&items, rows, offsets),
            None => Ok(items),
        }
    })
}

pub(super) fn copy_row<'py>(
    py: Python<'py>,
    dataset: &Dataset,
    fields: &[Field],
    row: usize,
) -> PyResult<Bound<'py, PyDict>> {
    if dataset.is_remote() {
        let batch = copy_batch(py, dataset, fields, &[row])?;
        return by_name(py, fields, |field| batch.as_any().get_item(&field.name)?.get_item(0));
    }
    by_name(py, fields, |field| {
        let rows = [row];
        let gather = Gather::new(py, dataset, field, &rows)?;
        if gather.offsets.is_none() && !field.column.shape().is_empty() {
            return gather.to_array_of(py, None, field.column.shape());
        }
        let items = gather.to_array(py, None)?;
        match &gather.offsets {
            Some(offsets) if field.is_string() => field.cut(&items, &rows, offsets)?.get_item(0),
            Some(_) => Ok(items),
            None => items.get_item(0),
        }
    })
}

/// Read-only arrays over the row, wherever it is.
pub(super) fn view_row<'py>(
    py: Python<'py>,
    dataset: &Dataset,
    fields: &[Field],
    row: usize,
) -> PyResult<Bound<'py, PyDict>> {
    let values = gil::released(py, || dataset.row(row))?;
    by_name(py, fields, |field| {
        let tensor = values.tensor(field.column.name()).or_raise()?;
        match field.is_string() {
            true => field.string(py, row, &gil::released(py, || tensor.view_bytes())?),
            false => wrap(py, field, tensor, Some(Isolation::Shared)),
        }
    })
}

/// Arrays over the memory of `batch`. `writable` promises that no one else has that memory.
pub(super) fn wrap_batch<'py>(
    py: Python<'py>,
    fields: &[Field],
    batch: &Batch,
    writable: bool,
) -> PyResult<Bound<'py, PyDict>> {
    by_name(py, fields, |field| {
        let name = field.column.name();
        let items = wrap(
            py,
            field,
            batch.tensor(name).or_raise()?,
            (!writable).then_some(Isolation::Streaming),
        )?;
        match field.column.is_ragged() {
            true => field.cut(&items, batch.indices(), batch.offsets(name).or_raise()?),
            false => Ok(items),
        }
    })
}

/// With an `isolation` the array is read-only. It may yet reach `torch.from_numpy`, so it never lies
/// in a read-only mapping.
fn wrap<'py>(
    py: Python<'py>,
    field: &Field,
    tensor: &Tensor,
    isolation: Option<Isolation>,
) -> PyResult<Bound<'py, PyAny>> {
    // Its refusal says what to do with a dataset.
    field.numpy_dtype(py)?;
    let tensor = match isolation.map_or(Ok(None), |isolation| tensor.map_private(isolation)) {
        Ok(private) => private.as_ref().map_or(tensor, RawTensor::as_tensor).clone(),
        Err(_) => copy_of(py, tensor, tensor.dtype())?,
    };
    to_numpy(py, tensor, isolation.is_none())
}

fn by_name<'py>(
    py: Python<'py>,
    fields: &[Field],
    value: impl Fn(&Field) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let values = PyDict::new(py);
    fields.iter().try_for_each(|field| values.set_item(&field.name, value(field)?))?;
    Ok(values)
}
