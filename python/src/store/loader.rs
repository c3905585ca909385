//! Reading many tensors: into memory that torch has, or one after another within a budget.

use std::ops::Range;

use pyo3::prelude::*;
use tensorfile::RawTensor;
use tensorfile::ops::{Loader, Stream};

use super::PyStore;
use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, raise};
use crate::gil::{self, CHUNK_BYTES};
use crate::memory::{source_span, with_dtype_details};
use crate::opened::Opened;
use crate::tensor::PyTensor;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyLoader>()?;
    module.add_class::<PyStream>()?;
    module.add_function(wrap_pyfunction!(file_order, module)?)?;
    module.add_function(wrap_pyfunction!(addresses, module)?)
}

/// The positions of `tensors`, in the order in which their files have them.
#[pyfunction]
fn file_order(tensors: Vec<Bound<'_, PyTensor>>) -> PyResult<Vec<usize>> {
    let tensors = tensors.iter().map(|tensor| tensor.get().host());
    Ok(Loader::file_order(tensors.collect::<PyResult<Vec<_>>>()?))
}

/// Where a tensor's elements start and end, if they are in memory.
#[pyfunction]
fn addresses(tensor: &PyTensor) -> PyResult<(usize, usize)> {
    let Range { start, end } = source_span(tensor.host()?);
    Ok((start, end))
}

/// The library's loader, for `tensorfile._transfer`.
#[pyclass(name = "Loader", module = "tensorfile._native")]
struct PyLoader(Loader);

#[pymethods]
impl PyLoader {
    #[new]
    fn new(sources: Vec<(Bound<'_, PyTensor>, DTypeArg)>) -> PyResult<Self> {
        let sources =
            sources.iter().map(|(it, dtype)| Ok((it.get().host()?.clone(), dtype.native()?)));
        Loader::new(sources.collect::<PyResult<Vec<_>>>()?).or_raise().map(Self)
    }

    /// Fills memory, given as addresses and lengths, that the caller keeps, that is writable, and
    /// that is apart from the sources. Where two parts overlap, the later wins.
    fn read(&mut self, py: Python<'_>, outs: Vec<(usize, usize)>) -> PyResult<()> {
        let mut sorted = outs.clone();
        sorted.sort_unstable();
        let are_apart = sorted.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0);
        let bytes = |&(address, len): &(usize, usize)| {
            // SAFETY: the caller's promise, and slices that overlap are never alive together.
            unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), len)
            }
        };
        let mut batches = outs.chunks(if are_apart { usize::MAX } else { 1 });
        gil::released(py, || {
            batches.try_for_each(|outs| self.0.read(outs.iter().filter(|out| out.1 > 0).map(bytes)))
        })
    }

    /// Warns of what the conversions did. `names` are those of the whole model.
    fn finish(&self, py: Python<'_>, names: Vec<String>) -> PyResult<()> {
        gil::released(py, || {
            self.0.finish(names.iter().map(String::as_str));
            Ok(())
        })
    }
}

/// The library's stream, for `Store.stream`.
#[pyclass(name = "Stream", module = "tensorfile._native")]
struct PyStream {
    stream: Option<Stream>,
    store: Py<PyStore>,
}

#[pymethods]
impl PyStream {
    #[new]
    fn new(store: Bound<'_, PyStore>, budget: u64) -> PyResult<Self> {
        let stream = match &*store.get().opened()? {
            Opened::Read(store) => store.stream(budget),
            Opened::Write(store) => store.stream(budget),
        };
        Ok(Self { stream: Some(stream), store: store.unbind() })
    }

    /// The next tensor's name, and a copy of it in the dtype that `dtype_of` gives for its own.
    fn next(&mut self, dtype_of: &Bound<'_, PyAny>) -> PyResult<Option<(String, PyTensor)>> {
        let (py, opened) = (dtype_of.py(), self.store.get().opened()?);
        let Some(stream) = &mut self.stream else { raise!(PyValueError, "the stream is closed") };
        let Some((name, tensor)) = gil::released(py, || stream.next().transpose())? else {
            return Ok(None);
        };
        let wanted: DTypeArg = dtype_of.call1((PyDType::of(&tensor),))?.extract()?;
        let dtype = wanted.native()?;
        let mut loader = Loader::new([(tensor.clone(), dtype)]).or_raise()?;
        let copy = RawTensor::zeros(dtype, tensor.shape()).or_raise()?;
        // SAFETY: the memory is writable, initialised and this long, and no one else has it yet.
        let out = unsafe { std::slice::from_raw_parts_mut(copy.as_ptr(), copy.byte_len()) };
        let block_bytes = dtype.byte_len(tensor.dtype().block_elements()).or_raise()? as usize;
        for chunk in out.chunks_mut(CHUNK_BYTES.next_multiple_of(block_bytes.max(1))) {
            gil::released(py, || loader.read([chunk]))?;
            py.check_signals()?;
        }
        gil::released_if_large(py, 0, || {
            match &*opened {
                Opened::Read(store) => loader.finish(store.names()),
                Opened::Write(store) => loader.finish(store.names()),
            }
            Ok(())
        })?;
        let copy = with_dtype_details(copy.as_tensor().clone(), &wanted);
        Ok(Some((name, PyTensor::lent(copy, true))))
    }

    /// Stops reading ahead, and releases what was read.
    fn close(&mut self, py: Python<'_>) {
        py.detach(|| self.stream = None);
    }
}
