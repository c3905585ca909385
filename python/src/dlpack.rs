//! DLPack capsules, in both directions: version 1, and the unversioned ones before it.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tensorfile::{ByteOrder, DType, Tensor};

use crate::error::{OrRaise, raise};
use crate::memory::{Foreign, address};

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
const CUDA_PINNED_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

pub(crate) const READ_ONLY: u64 = 1;
pub(crate) const IS_COPY: u64 = 2;

/// 1.1 brought the 8-bit floats.
const VERSION: [u32; 2] = [1, 1];

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

const CODES: &[(u8, &[DType])] = &[
    (0, &[DType::I8, DType::I16, DType::I32, DType::I64]),
    (1, &[DType::U8, DType::U16, DType::U32, DType::U64]),
    (2, &[DType::F16, DType::F32, DType::F64]),
    (4, &[DType::BF16]),
    (5, &[DType::C64, DType::C128]),
    (6, &[DType::Bool]),
    (10, &[DType::F8E4M3]),
    (11, &[DType::F8E4M3Fnuz]),
    (12, &[DType::F8E5M2]),
    (13, &[DType::F8E5M2Fnuz]),
    (14, &[DType::F8E8M0]),
    // As in PyTorch, an element is a pair of these.
    (17, &[DType::F4]),
];

fn data_type(dtype: DType) -> Option<DataType> {
    let &(code, _) = CODES.iter().find(|(_, dtypes)| dtypes.contains(&dtype))?;
    let lanes = dtype.block_elements();
    Some(DataType { code, bits: (dtype.block_bytes() * 8 / lanes) as u8, lanes: lanes as u16 })
}

#[repr(C)]
struct Header {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    dtype: DataType,
    shape: *const i64,
    /// In elements. Null means row-major.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    header: Header,
}

#[repr(C)]
struct Legacy {
    header: Header,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// What the two kinds of capsule have in common.
trait Managed: Sized + 'static {
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(header: Header, context: *mut c_void, flags: u64) -> Self;
    fn context(&self) -> *mut c_void;
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
    fn contents(&self) -> PyResult<(&Header, u64)>;
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(header: Header, context: *mut c_void, flags: u64) -> Self {
        Self { version: VERSION, context, deleter: Some(delete), flags, header }
    }

    fn context(&self) -> *mut c_void {
        self.context
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }

    fn contents(&self) -> PyResult<(&Header, u64)> {
        match self.version {
            [1, _] => Ok((&self.header, self.flags)),
            [major, minor] => {
                raise!(PyBufferError, "DLPack {major}.{minor} is unknown; 1.x is read")
            }
        }
    }
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(header: Header, context: *mut c_void, _flags: u64) -> Self {
        Self { header, context, deleter: Some(delete) }
    }

    fn context(&self) -> *mut c_void {
        self.context
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }

    /// It cannot say that writing is allowed, so like NumPy we assume not.
    fn contents(&self) -> PyResult<(&Header, u64)> {
        Ok((&self.header, READ_ONLY))
    }
}

pub(crate) fn has_type_for(dtype: DType) -> bool {
    data_type(dtype).is_some()
}

/// Why a capsule cannot describe `tensor` where it lies, if its dtype is not the reason.
pub(crate) fn obstacle(tensor: &Tensor) -> Option<&'static str> {
    let size = tensor.dtype().size().unwrap_or(1) as isize;
    let mut strides = tensor.shape().iter().zip(tensor.strides()).filter(|(len, _)| **len > 1);
    if tensor.byte_order() != ByteOrder::NATIVE {
        Some("it is not in this machine's byte order")
    } else if strides.clone().any(|(_, stride)| stride % size != 0) {
        Some("its strides are no multiples of its element size")
    } else if strides.any(|(_, &stride)| stride < 0) {
        // The format allows it, but PyTorch ends the process.
        Some("it has a negative stride")
    } else {
        None
    }
}

/// Wraps a tensor that is in memory and has no [`obstacle`].
pub(crate) fn export<'py>(
    py: Python<'py>,
    tensor: Tensor,
    device: [i32; 2],
    flags: u64,
    versioned: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    let Some(dtype) = data_type(tensor.dtype()) else {
        raise!(PyBufferError, "DLPack has no type for {}", tensor.dtype());
    };
    let tensor = if dtype.lanes > 1 { tensor.reinterpret(DType::U8).or_raise()? } else { tensor };
    let (rank, size) = (tensor.shape().len(), tensor.dtype().block_bytes());
    let shape = tensor.shape().iter().map(|&len| len as i64);
    let strides = tensor.strides().iter().map(|stride| (stride.unsigned_abs() / size) as i64);
    let numbers: Vec<i64> = shape.chain(strides).collect();
    let header = Header {
        data: if tensor.is_empty() { ptr::null_mut() } else { address(&tensor).cast() },
        device,
        rank: rank as i32,
        dtype,
        shape: numbers.as_ptr(),
        strides: numbers[rank..].as_ptr(),
        byte_offset: 0,
    };
    let context = Box::into_raw(Box::<Context>::new((tensor, numbers))).cast();
    match versioned {
        true => capsule(py, Versioned::new(header, context, flags)),
        false => capsule(py, Legacy::new(header, context, flags)),
    }
}

/// What an exported header points into.
type Context = (Tensor, Vec<i64>);

fn capsule<M: Managed>(py: Python<'_>, managed: M) -> PyResult<Bound<'_, PyCapsule>> {
    let managed = NonNull::from(Box::leak(Box::new(managed))).cast();
    // SAFETY: the pointer is valid until `delete`, which the destructor or the consumer calls.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, managed, M::NAME, Some(discard::<M>)) }
}

/// # Safety
///
/// `capsule` was made by [`capsule`] for this `M`, and Python is destroying it.
unsafe extern "C" fn discard<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule. If it still has its name, no consumer took its pointer.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}

/// Runs on any thread, with or without the GIL, even after the interpreter has ended.
///
/// # Safety
///
/// `managed` was made by [`export`], and is not used again.
unsafe extern "C" fn delete<M: Managed>(managed: *mut M) {
    // SAFETY: `export` boxed both, and the protocol calls this once.
    let mut context =
        Some(unsafe { Box::from_raw(Box::from_raw(managed).context().cast::<Context>()) });
    // Attached, the Python objects that own the memory are released now rather than at our next call.
    Python::try_attach(|_| context.take().map(drop));
}

/// Someone else's tensor, which is handed back when this is dropped.
struct Taken<M: Managed>(NonNull<M>);

// SAFETY: the protocol lets any thread read the header and call the deleter.
unsafe impl<M: Managed> Send for Taken<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Taken<M> {}

impl<M: Managed> Drop for Taken<M> {
    fn drop(&mut self) {
        // SAFETY: we renamed the capsule, so the one call of the deleter is ours to make.
        unsafe { self.0.as_ref().deleter().map(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// Consumes a capsule. `producer` is kept too. Gives the CUDA device's index, if it is on one.
pub(crate) fn import(
    capsule: &Bound<'_, PyCapsule>,
    producer: impl Any + Send + Sync,
) -> PyResult<(Tensor, bool, Option<i32>)> {
    match capsule.is_valid_checked(Some(Versioned::NAME)) {
        true => take::<Versioned>(capsule, producer),
        false => take::<Legacy>(capsule, producer),
    }
}

fn take<M: Managed>(
    capsule: &Bound<'_, PyCapsule>,
    producer: impl Any + Send + Sync,
) -> PyResult<(Tensor, bool, Option<i32>)> {
    let managed = capsule.pointer_checked(Some(M::NAME))?.cast::<M>();
    // SAFETY: the capsule is valid, and the name is static.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) };
    let taken = Taken(managed);
    // SAFETY: a capsule of this name points to this struct, which lives until `taken` is dropped.
    let (header, flags) = unsafe { managed.as_ref() }.contents()?;
    let cuda_index = match header.device {
        [CPU | CUDA_PINNED_HOST, _] => None,
        [CUDA | CUDA_MANAGED, index] => Some(index),
        [other, _] => {
            raise!(PyValueError, "DLPack device type {other} is neither the CPU nor CUDA")
        }
    };
    let Some(&dtype) = DType::ALL.iter().find(|&&dtype| data_type(dtype) == Some(header.dtype))
    else {
        raise!(PyTypeError, "tensorfile has no dtype for DLPack's {:?}", header.dtype);
    };
    let per_axis = |numbers: *const i64| {
        let rank = usize::try_from(header.rank).ok().filter(|_| !numbers.is_null())?;
        // SAFETY: the producer keeps one number for each axis.
        Some(unsafe { std::slice::from_raw_parts(numbers, rank) }.iter())
    };
    let shape: Vec<usize> = per_axis(header.shape).unwrap_or_default().map(|&n| n as _).collect();
    let in_bytes = |&stride: &i64| (stride as isize).wrapping_mul(dtype.block_bytes() as isize);
    let strides: Option<Vec<isize>> =
        per_axis(header.strides).map(|all| all.map(in_bytes).collect());
    let foreign = Foreign {
        first: header.data.cast::<u8>().wrapping_add(header.byte_offset as usize),
        dtype: crate::dtype::PyDType::from(dtype).into(),
        shape: &shape,
        strides: strides.as_deref(),
    };
    // SAFETY: the producer keeps the elements until the deleter is called.
    let tensor = unsafe { foreign.into_tensor((taken, producer)) }.or_raise()?;
    Ok((tensor, flags & READ_ONLY == 0, cuda_index))
}
