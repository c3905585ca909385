//! The attributes and methods that Python sees.

use std::ffi::c_int;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple, PyType};
use tensorfile::{Advice, ByteOrder, Isolation, Tensor};

use super::{Hold, PyTensor, copy, copy_of, index, repr, row_numbers};
use crate::dtype::{self, DTypeArg, PyDType};
use crate::error::raise;
use crate::imports::{hooks, lookup};
use crate::limits::PerAxis;
use crate::memory::with_dtype_details;
use crate::{buffer, gil};

#[pymethods]
impl PyTensor {
    /// Wraps a writable, contiguous array, on the CPU or on CUDA, without copying it. The tensor
    /// holds one reference to the array. `as_tensor` takes any other array too.
    #[staticmethod]
    fn from_array(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let tensor = Self::of_array(array, Hold::Lasting)?;
        tensor.check_writable_and_contiguous("the array")?;
        Ok(tensor)
    }

    /// The type of the elements.
    #[getter]
    fn dtype(&self) -> PyDType {
        PyDType::of(&self.tensor)
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The bytes between neighbours along each axis; for packed and quantized dtypes, the elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.strides())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor.shape().len()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.tensor.len()
    }

    /// The bytes that the elements take when laid end to end.
    #[getter]
    fn nbytes(&self) -> usize {
        self.tensor.byte_len()
    }

    /// "little" or "big".
    #[getter]
    fn byte_order(&self) -> &'static str {
        if self.tensor.byte_order() == ByteOrder::Little { "little" } else { "big" }
    }

    /// Whether the elements may be written.
    #[getter]
    fn writable(&self) -> bool {
        self.is_writable()
    }

    /// Whether the elements are row-major, with no gaps.
    #[getter]
    fn contiguous(&self) -> bool {
        self.tensor.is_contiguous()
    }

    /// "cpu" or "cuda".
    #[getter]
    fn device(&self) -> &'static str {
        self.cuda().map_or("cpu", |_| "cuda")
    }

    /// Which GPU the elements are on; 0 on the CPU.
    #[getter]
    fn device_index(&self) -> i32 {
        self.cuda().map_or(0, |cuda| cuda.index)
    }

    /// The name in its store of the tensor that this is, or is a part of; otherwise None.
    #[getter]
    fn name(&self) -> Option<&str> {
        self.stored_name()
    }

    /// The same elements with the axes reversed.
    #[getter(T)]
    fn reversed(&self) -> PyResult<Self> {
        self.derive(self.tensor.permute(&(0..self.ndim()).rev().collect::<Vec<_>>()))
    }

    /// The same elements in another shape, of which one length may be -1. It never copies, and
    /// fails where it would have to.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let asked = integers(shape)?;
        let known = asked.iter().filter_map(|&len| usize::try_from(len).ok());
        let rest = self.tensor.len().checked_div(known.fold(1, usize::saturating_mul));
        let unknown = asked.iter().filter(|&&len| len < 0).count();
        let length = |&len: &isize| match len {
            -1 if unknown == 1 => rest,
            _ => usize::try_from(len).ok(),
        };
        match asked.iter().map(length).collect::<Option<Vec<_>>>() {
            Some(shape) => self.derive(self.tensor.reshape(&shape)),
            None => raise!(PyValueError, "{:?} cannot become {asked:?}", self.tensor.shape()),
        }
    }

    /// The same elements with the axes in the order given, as in NumPy; by default reversed.
    /// So `transpose(0, 1)` leaves a matrix as it is, where torch's is our `swapaxes`.
    #[pyo3(signature = (*axes))]
    fn transpose(&self, axes: &Bound<'_, PyTuple>) -> PyResult<Self> {
        if axes.is_empty() { self.reversed() } else { self.permute(axes) }
    }

    /// The same elements with two axes swapped.
    fn swapaxes(&self, axis1: isize, axis2: isize) -> PyResult<Self> {
        self.derive(self.tensor.transpose(self.axis(axis1)?, self.axis(axis2)?))
    }

    /// The same elements with the axes in the order given.
    #[pyo3(signature = (*axes))]
    fn permute(&self, axes: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let axes: PyResult<Vec<_>> = integers(axes)?.into_iter().map(|a| self.axis(a)).collect();
        self.derive(self.tensor.permute(&axes?))
    }

    /// The share of one axis that falls to `rank` of `ranks`. Where the length does not divide
    /// evenly, the first ranks get one position more.
    fn split(&self, axis: isize, rank: usize, ranks: usize) -> PyResult<Self> {
        self.derive(self.tensor.split(self.axis(axis)?, rank, ranks))
    }

    /// The same bytes as elements of another dtype, or in another byte order.
    #[pyo3(signature = (dtype, byte_order = None))]
    fn view(&self, mut dtype: DTypeArg, byte_order: Option<&str>) -> PyResult<Self> {
        if let Some(name) = byte_order {
            dtype.byte_order = dtype::byte_order(name)?;
        }
        self.derive(
            self.tensor.reinterpret(dtype.element.dtype).map(|t| with_dtype_details(t, &dtype)),
        )
    }

    /// Converts the elements into new memory: writable, row-major and in native byte order.
    fn to(this: &Bound<'_, Self>, dtype: DTypeArg) -> PyResult<Self> {
        let (py, target) = (this.py(), dtype.native()?);
        if this.get().cuda().is_some() {
            let convert = hooks().convert_on_gpu.bind(py);
            return Self::of_array(&convert.call1((this, dtype.element))?, Hold::Lasting);
        }
        if target.kind() == tensorfile::DTypeKind::Opaque && dtype.element != this.get().dtype() {
            raise!(PyTypeError, "nothing converts to {}", dtype.element.name(py)?);
        }
        Ok(Self::lent(copy_of(py, this.get().host()?, target)?, true))
    }

    /// Copies the elements into new memory: writable, row-major and in native byte order.
    fn copy(this: &Bound<'_, Self>) -> PyResult<Self> {
        Self::to(this, this.get().dtype().into())
    }

    /// Copies the elements into the array `out`, whose dtype they are converted to, and returns it.
    fn read_into<'py>(&self, out: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        copy::read_into(out.py(), self.host()?, &Self::of_array(&out, Hold::ForCall)?).map(|()| out)
    }

    /// Copies the given rows into a new tensor, or into the array `out`, whose dtype they are
    /// converted to, and returns that.
    #[pyo3(signature = (rows, out = None))]
    fn gather<'py>(
        &self,
        rows: &Bound<'py, PyAny>,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, tensor) = (rows.py(), self.host()?);
        let rows = row_numbers(rows, self.__len__()?)?;
        match out {
            Some(out) => {
                copy::gather_into(py, tensor, &rows, &Self::of_array(&out, Hold::ForCall)?)
                    .map(|()| out)
            }
            None => {
                Ok(Bound::new(py, Self::lent(copy::gather(py, tensor, &rows)?, true))?.into_any())
            }
        }
    }

    /// A NumPy array over the same memory, writable if the tensor is. bfloat16 and the 8-bit floats
    /// need the package ml_dtypes.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.to_numpy(py)
    }

    /// A torch tensor over the same memory. From a file that is open for reading, torch gets a
    /// private mapping, so that writing to it changes nothing else.
    #[pyo3(signature = (*, requires_grad = false))]
    fn torch<'py>(&self, py: Python<'py>, requires_grad: bool) -> PyResult<Bound<'py, PyAny>> {
        self.order_before(py, None)?;
        let (result, is_read_only) = self.to_torch(py)?;
        if is_read_only {
            hooks().warn_of_read_only.call0(py)?;
        }
        if requires_grad { result.call_method0("requires_grad_") } else { Ok(result) }
    }

    /// Copies the elements into a JAX array on JAX's default device.
    fn jax<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hooks().to_jax.bind(this.py()).call1((this,))
    }

    /// The elements on "cpu", "cuda" or "cuda:1", copied there by PyTorch unless they are there.
    #[pyo3(signature = (device, index = None))]
    fn to_device<'py>(
        this: &Bound<'py, Self>,
        device: &Bound<'py, PyAny>,
        index: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        hooks().to_device.bind(this.py()).call1((this, device, index))
    }

    /// The elements as nested lists.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        super::to_numpy(py, self.host()?.clone(), false)?.call_method0("tolist")
    }

    /// The only element, as a Python number.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.size() != 1 {
            raise!(PyValueError, "shape {:?} is not one element", self.tensor.shape());
        }
        super::to_numpy(py, self.host()?.clone(), false)?.call_method0("item")
    }

    /// A seekable binary file that reads the elements' row-major, little-endian bytes.
    fn open<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hooks().open_tensor.bind(this.py()).call1((this,))
    }

    /// Tells the system how the elements will be read: "normal", "whole", "sequential" or "random".
    fn advise(&self, py: Python<'_>, advice: &str) -> PyResult<()> {
        let advice = match advice {
            "normal" => Advice::Normal,
            "whole" => Advice::Whole,
            "sequential" => Advice::Sequential,
            "random" => Advice::Random,
            _ => {
                raise!(
                    PyValueError,
                    "advice is 'normal', 'whole', 'sequential' or 'random', not {advice:?}"
                )
            }
        };
        let tensor = self.host()?;
        gil::released(py, || {
            // NumPy sees a stored tensor in another mapping.
            if tensor.is_in_memory()
                && let Ok(Some(private)) = tensor.map_private(Isolation::Shared)
            {
                private.as_tensor().advise(advice)?;
            }
            tensor.advise(advice)
        })
    }

    /// Starts reading the elements from the disk, and does not wait for them.
    fn prefetch(&self, py: Python<'_>) -> PyResult<()> {
        let tensor = self.host()?;
        gil::released(py, || tensor.prefetch())
    }

    /// Drops the elements from the page cache, except pages that an array has touched.
    fn evict(&self, py: Python<'_>) -> PyResult<()> {
        let tensor = self.host()?;
        gil::released(py, || tensor.evict())
    }

    /// How many of the bytes can be read without waiting for the disk.
    fn resident_bytes(&self, py: Python<'_>) -> PyResult<u64> {
        let tensor = self.host()?;
        Ok(gil::released(py, || tensor.residency())?.resident_bytes)
    }

    fn __len__(&self) -> PyResult<usize> {
        match self.tensor.shape().first() {
            Some(&len) => Ok(len),
            None => raise!(PyTypeError, "a scalar has no rows"),
        }
    }

    fn __iter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let rows = lookup!(py, "builtins", "range")?.call1((this.get().__len__()?,))?;
        lookup!(py, "builtins", "map")?.call1((this.getattr("__getitem__")?, rows))
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        super::to_numpy(py, self.host()?.clone(), false)?.is_truthy()
    }

    // Without these, `int` and `float` would parse the buffer as text.
    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        lookup!(py, "builtins", "int")?.call1((self.item(py)?,))
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<f64> {
        self.item(py)?.extract()
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        lookup!(py, "builtins", "complex")?.call1((self.item(py)?,))
    }

    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, tensor) = (this.py(), this.get());
        if let Some(row) = index::integer(key)? {
            return Ok(Bound::new(py, tensor.derive(tensor.tensor.subscript(&[row]))?)?.into_any());
        }
        let indexed = index::subscripts(key).and_then(|parts| match parts {
            Some(parts) => {
                Ok(Bound::new(py, tensor.derive(tensor.tensor.subscript(&parts))?)?.into_any())
            }
            None => tensor.gather(key, None),
        });
        match indexed {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                let masked = hooks().masked.bind(py).call1((this, key))?;
                if masked.is_none() { Err(error) } else { Ok(masked) }
            }
            indexed => indexed,
        }
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = key.py();
        if !self.is_writable() {
            raise!(PyValueError, "the tensor is read-only");
        }
        // NumPy checks that Python's own numbers fit, so it is given those as they are.
        let value = match value.hasattr("dtype")? {
            true => super::to_numpy(py, Self::on_host(value)?, false)?,
            false => value.clone(),
        };
        // Of a file that is not mapped, only what NumPy is given is read, and watched for changes.
        if !self.tensor.is_in_memory()
            && let Ok(Some(parts)) = index::subscripts(key)
        {
            return self
                .derive(self.tensor.subscript(&parts))?
                .to_numpy(py)?
                .set_item(py.Ellipsis(), value);
        }
        self.to_numpy(py)?.set_item(key, value)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        self.show(py, repr::in_rows)
    }

    fn __str__(&self, py: Python<'_>) -> PyResult<String> {
        self.show(py, repr::flat)
    }

    /// Lets torch's functions take a tensor, as `load_state_dict` needs.
    #[classmethod]
    #[pyo3(signature = (func, _types, /, args = None, kwargs = None))]
    fn __torch_function__<'py>(
        class: &Bound<'py, PyType>,
        func: &Bound<'py, PyAny>,
        _types: &Bound<'py, PyAny>,
        args: Option<Bound<'py, PyAny>>,
        kwargs: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let args = args.unwrap_or_else(|| PyTuple::empty(class.py()).into_any());
        hooks().torch_function.bind(class.py()).call1((func, args, kwargs))
    }

    fn __jax_array__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::jax(this)
    }

    fn __reduce_ex__<'py>(this: &Bound<'py, Self>, protocol: i32) -> PyResult<Bound<'py, PyAny>> {
        hooks().reduce_tensor.bind(this.py()).call1((this, protocol))
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        match self.cuda() {
            Some(cuda) => raise!(
                PyAttributeError,
                "there is no __array_interface__, as the data is on a CUDA device (cuda:{})",
                cuda.index
            ),
            None => self.interface(py),
        }
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        match self.cuda() {
            Some(_) => self.interface(py),
            None => raise!(
                PyAttributeError,
                "there is no __cuda_array_interface__, as the data is on the CPU (device 'cpu')"
            ),
        }
    }

    /// NumPy's last resort, and its way to bfloat16. Without it, a tensor on a GPU would be taken
    /// for a list.
    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let convert = match copy {
            Some(true) => lookup!(py, "numpy", "array")?,
            _ => lookup!(py, "numpy", "asarray")?,
        };
        convert.call1((self.to_numpy(py)?, dtype))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        self.dlpack_device().into()
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        this: &Bound<'py, Self>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let (py, tensor) = (this.py(), this.get());
        let here = tensor.__dlpack_device__();
        if let Some(there) = dl_device.filter(|&there| there != here) {
            raise!(
                PyBufferError,
                "the tensor is on device {here:?}, not {there:?}; use .to_device()"
            );
        }
        if tensor.cuda().is_some() && copy == Some(true) {
            return Self::__dlpack__(
                &Bound::new(py, Self::copy(this)?)?,
                stream,
                max_version,
                None,
                None,
            );
        }
        // -1 asks for no ordering, and none means the legacy default stream.
        if stream != Some(-1) {
            tensor.order_before(py, Some(stream.unwrap_or(1)))?;
        }
        tensor.to_capsule(py, max_version.is_some_and(|(major, _)| major >= 1), copy)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (py, tensor) = (this.py(), this.get());
        // SAFETY: Python gave us `view` to fill, and the protocol wants no exporter there on failure.
        unsafe { (*view).obj = std::ptr::null_mut() };
        if let Some(cuda) = tensor.cuda() {
            raise!(PyBufferError, "the tensor is on cuda:{}; use .to_device('cpu')", cuda.index);
        }
        let (elements, writable) = (tensor.in_memory(py)?, tensor.is_writable());
        buffer::check_request(elements, writable, flags)?;
        // SAFETY: Python will release `view`, and `this` keeps what `in_memory` gave.
        unsafe { buffer::lend(view, flags, this.clone().into_any(), elements, writable) };
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python releases, once, each view that `__getbuffer__` filled.
        unsafe { buffer::release(view) };
    }
}

impl PyTensor {
    fn show(&self, py: Python<'_>, values: fn(&Tensor) -> String) -> PyResult<String> {
        let (values, device) = match self.cuda() {
            Some(cuda) => ("...".to_owned(), format!("cuda:{}", cuda.index)),
            None => (gil::released(py, || Ok(values(&self.tensor)))?, "cpu".to_owned()),
        };
        let (dtype, shape) = (self.dtype().name(py)?, self.shape(py)?);
        Ok(format!("{}{values}, device={device}, dtype={dtype}, shape={shape})", repr::OPENING))
    }

    /// A negative axis counts from the end.
    fn axis(&self, axis: isize) -> PyResult<usize> {
        let rank = self.ndim() as isize;
        if !(-rank..rank).contains(&axis) {
            raise!(PyIndexError, "there is no axis {axis} in shape {:?}", self.tensor.shape());
        }
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// Makes a CUDA stream, by default torch's current one, wait for the producer's writes.
    fn order_before(&self, py: Python<'_>, stream: Option<isize>) -> PyResult<()> {
        if let Some(cuda) = self.cuda() {
            let arguments = (cuda.producer.bind(py), cuda.index, cuda.stream, stream);
            hooks().order_streams.bind(py).call1(arguments)?;
        }
        Ok(())
    }
}

/// Arguments given one by one, or as one sequence.
fn integers(arguments: &Bound<'_, PyTuple>) -> PyResult<Vec<isize>> {
    let all = arguments.extract().or_else(|_| arguments.extract().map(|(all,)| all));
    all.map(|PerAxis(all)| all)
}
