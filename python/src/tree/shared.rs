//! Tensors in named shared memory.

use pyo3::prelude::*;
use tensorfile::tree::SharedTensor;
use tensorfile::{DType, DTypeKind, Error, ErrorKind};

use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, exception, raise};
use crate::gil;
use crate::limits::PerAxis;
use crate::tensor::PyTensor;

/// A tensor in shared memory, which other processes attach by name. It is pickled and packed as
/// that name alone, and `multiprocessing.shared_memory` can open it.
///
/// The creator removes the name when its last tensor or array over the memory is gone; those who
/// have attached by then keep the memory.
#[pyclass(name = "SharedTensor", module = "tensorfile", frozen, extends = PyTensor)]
pub(crate) struct PySharedTensor {
    pub(super) shared: SharedTensor,
    stamp: Option<Stamp>,
}

/// Tells memory from other memory that is given its name later: its inode, and when it was made.
type Stamp = (u64, u128);

impl PySharedTensor {
    pub(super) fn wrap(py: Python<'_>, shared: SharedTensor) -> PyResult<Bound<'_, Self>> {
        let tensor = PyTensor::lent(shared.as_tensor().clone(), true);
        let stamp = stamp(shared.name());
        Bound::new(py, PyClassInitializer::from(tensor).add_subclass(Self { shared, stamp }))
    }
}

#[pymethods]
impl PySharedTensor {
    /// Allocates zeros under a random name, or one that is not in use. Only this user can attach it.
    #[staticmethod]
    #[pyo3(signature = (dtype, shape, name = None))]
    fn create<'py>(
        py: Python<'py>,
        dtype: DTypeArg,
        shape: PerAxis<usize>,
        name: Option<&str>,
    ) -> PyResult<Bound<'py, Self>> {
        let dtype = plain(&dtype)?;
        let shared = gil::released(py, || match name {
            Some(name) => SharedTensor::create_named(name, dtype, &shape.0),
            None => SharedTensor::create(dtype, &shape.0),
        });
        Self::wrap(py, shared?)
    }

    /// Maps the shared memory called `name`, which records no dtype or shape of its own.
    #[staticmethod]
    fn attach<'py>(
        py: Python<'py>,
        name: &str,
        dtype: DTypeArg,
        shape: PerAxis<usize>,
    ) -> PyResult<Bound<'py, Self>> {
        // SAFETY: as for `multiprocessing.shared_memory`, not shrinking it is left to the user.
        Self::wrap(py, unsafe { SharedTensor::attach(name, plain(&dtype)?, &shape.0) }.or_raise()?)
    }

    #[staticmethod]
    fn _unpickle<'py>(
        py: Python<'py>,
        name: &str,
        dtype: DTypeArg,
        shape: PerAxis<usize>,
        stamp: Option<Stamp>,
    ) -> PyResult<Bound<'py, Self>> {
        let attached = Self::attach(py, name, dtype, shape)?;
        if attached.get().stamp != stamp {
            let message = format!("the shared memory {name:?} was replaced after it was pickled");
            return Err(exception(Error::new(ErrorKind::Conflict, message)));
        }
        Ok(attached)
    }

    /// The name to attach it by.
    #[getter]
    fn name(&self) -> &str {
        self.shared.name()
    }

    /// Whether this object, in this process, is the one that removes the name.
    #[getter]
    fn is_creator(&self) -> bool {
        self.shared.is_creator()
    }

    /// Removes the name now, if this is the creator, so that not even a crash leaks the memory.
    fn unlink(&self) -> PyResult<()> {
        self.shared.unlink().or_raise()
    }

    fn __reduce_ex__<'py>(&self, py: Python<'py>, _protocol: i32) -> PyResult<Bound<'py, PyAny>> {
        let Self { shared, stamp } = self;
        let arguments =
            (shared.name(), PyDType::from(shared.dtype()), shared.shape().to_vec(), stamp);
        Ok((py.get_type::<Self>().getattr("_unpickle")?, arguments).into_pyobject(py)?.into_any())
    }
}

fn plain(dtype: &DTypeArg) -> PyResult<DType> {
    if dtype.element.dtype.kind() == DTypeKind::Opaque && dtype.element.numpy_descr.is_some() {
        raise!(PyTypeError, "shared tensors hold numbers; share bytes, and .view() them as this");
    }
    dtype.native()
}

#[cfg(target_os = "linux")]
fn stamp(name: &str) -> Option<Stamp> {
    use std::os::unix::fs::MetadataExt;

    let found = std::fs::metadata(std::path::Path::new("/dev/shm").join(name)).ok()?;
    let made =
        found.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    Some((found.ino(), made.unwrap_or_default().as_nanos()))
}

/// Elsewhere shared memory is not in the file system.
#[cfg(not(target_os = "linux"))]
fn stamp(_name: &str) -> Option<Stamp> {
    None
}
