//! Making NumPy arrays through NumPy's C interface, which is several times quicker than calling
//! `numpy.ndarray`. That counts when a message of many small arrays is unpacked.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyTuple};
use tensorfile::Tensor;

use crate::buffer::Bytes;
use crate::imports::lookup;
use crate::tensor::address;

/// NumPy 1 and 2, whose tables of functions agree on the entries that we use.
const KNOWN_ABIS: [c_uint; 2] = [0x0100_0009, 0x0200_0000];
const ABI_VERSION_AT: usize = 0;
const NEW_FROM_DESCR_AT: usize = 94;
const SET_BASE_OBJECT_AT: usize = 282;

const WRITEABLE: c_int = 0x400;

type AbiVersion = unsafe extern "C" fn() -> c_uint;
type SetBaseObject = unsafe extern "C" fn(array: *mut PyObject, base: *mut PyObject) -> c_int;
type NewFromDescr = unsafe extern "C" fn(
    class: *mut PyObject,
    dtype: *mut PyObject,
    rank: c_int,
    shape: *const usize,
    strides: *const isize,
    data: *mut u8,
    flags: c_int,
    template: *mut PyObject,
) -> *mut PyObject;

/// `dtype` is a `numpy.dtype` of the size of the elements of `tensor`, which is in memory.
pub(crate) fn array(
    dtype: Bound<'_, PyAny>,
    tensor: Tensor,
    writable: bool,
) -> PyResult<Bound<'_, PyAny>> {
    static FUNCTIONS: PyOnceLock<Option<(NewFromDescr, SetBaseObject)>> = PyOnceLock::new();

    let py = dtype.py();
    let class = lookup!(py, "numpy", "ndarray")?;
    let Some((new, set_base)) = FUNCTIONS.get_or_init(py, || functions(py)) else {
        let (shape, strides) =
            (PyTuple::new(py, tensor.shape())?, PyTuple::new(py, tensor.strides())?);
        let (bytes, offset) = Bytes::spanning(tensor, writable);
        return class.call1((shape, dtype, bytes, offset, strides));
    };
    let (shape, strides, first) = (tensor.shape(), tensor.strides(), address(&tensor));
    let (rank, flags) = (shape.len() as c_int, if writable { WRITEABLE } else { 0 });
    // SAFETY: the layout describes the tensor's memory, which the array's base will keep. Each
    // function takes over the reference that `into_ptr` gives up, even if it fails.
    unsafe {
        let (shape, strides, class) = (shape.as_ptr(), strides.as_ptr(), class.as_ptr());
        let array =
            new(class, dtype.into_ptr(), rank, shape, strides, first, flags, ptr::null_mut());
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let base = Bound::new(py, Bytes::spanning(tensor, writable).0)?;
        match set_base(array.as_ptr(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// `None` for a NumPy that we do not know.
fn functions(py: Python<'_>) -> Option<(NewFromDescr, SetBaseObject)> {
    let module =
        py.import("numpy._core.multiarray").or_else(|_| py.import("numpy.core.multiarray"));
    let capsule = module.ok()?.getattr("_ARRAY_API").ok()?.cast_into::<PyCapsule>().ok()?;
    let table = capsule.pointer_checked(None).ok()?.cast::<*const c_void>();
    // SAFETY: the table lasts as long as the process. Its first entry never changes, and tells
    // whether the others are what we take them for.
    unsafe {
        let entry = |at| table.add(at).read();
        let abi = transmute::<*const c_void, AbiVersion>(entry(ABI_VERSION_AT))();
        KNOWN_ABIS.contains(&abi).then(|| {
            let new = transmute::<*const c_void, NewFromDescr>(entry(NEW_FROM_DESCR_AT));
            (new, transmute::<*const c_void, SetBaseObject>(entry(SET_BASE_OBJECT_AT)))
        })
    }
}
