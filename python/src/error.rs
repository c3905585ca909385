//! The library's errors as Python's exceptions.

use std::io;

use pyo3::PyTypeInfo;
use pyo3::exceptions::{
    PyConnectionError, PyIndexError, PyKeyError, PyMemoryError, PyOSError, PyTypeError,
    PyValueError,
};
use pyo3::prelude::*;
use tensorfile::{Error, ErrorKind};

pyo3::import_exception!(io, UnsupportedOperation);

/// Returns early with an exception of the given class and a formatted message.
macro_rules! raise {
    ($class:ident, $($message:tt)+) => {
        return Err(pyo3::exceptions::$class::new_err(format!($($message)+)))
    };
}

pub(crate) use raise;

/// Turns the library's result into Python's.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for tensorfile::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

#[cold]
pub(crate) fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    let has_code = error.io_error().is_some_and(|cause| cause.raw_os_error().is_some());
    let cause = error.io_error().map(io::Error::kind);
    match error.kind() {
        _ if cause == Some(io::ErrorKind::AlreadyExists) => os_error(&error, "EEXIST"),
        // A path with a NUL, which the system was never asked about.
        _ if cause == Some(io::ErrorKind::InvalidInput) && !has_code => {
            PyValueError::new_err(message)
        }
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::FileNotFound => os_error(&error, "ENOENT"),
        ErrorKind::Locked => os_error(&error, "EWOULDBLOCK"),
        ErrorKind::Conflict => os_error(&error, "ESTALE"),
        ErrorKind::Cancelled => os_error(&error, "EINTR"),
        // A server's failures have no code of the system's.
        ErrorKind::Io => match cause {
            Some(io::ErrorKind::PermissionDenied) => os_error(&error, "EACCES"),
            Some(io::ErrorKind::TimedOut) => os_error(&error, "ETIMEDOUT"),
            Some(io::ErrorKind::ConnectionAborted) => os_error(&error, "ECONNABORTED"),
            Some(io::ErrorKind::NotConnected) if !has_code => {
                os_error_as::<PyConnectionError>(&error, "ENOTCONN")
            }
            _ => os_error(&error, "EIO"),
        },
        _ if has_code => os_error(&error, "EIO"),
        ErrorKind::ReadOnly => UnsupportedOperation::new_err(message),
        ErrorKind::UnknownName => PyKeyError::new_err(message),
        ErrorKind::OutOfBounds => PyIndexError::new_err(message),
        ErrorKind::DTypeMismatch => PyTypeError::new_err(message),
        ErrorKind::UnknownFormat => own("UnknownFormatError", message),
        ErrorKind::Malformed | ErrorKind::Damaged => own("DamagedError", message),
        ErrorKind::Truncated => own("TruncatedError", message),
        ErrorKind::LimitExceeded => own("LimitError", message),
        _ => PyValueError::new_err(message),
    }
}

/// An exception of a class in `tensorfile._errors`.
#[cold]
pub(crate) fn own(class: &str, message: String) -> PyErr {
    Python::attach(|py| {
        let build = || py.import("tensorfile._errors")?.call_method1(class, (message,));
        build().map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// `OSError` picks its own subclass by the number: the system's, or else the one called `fallback`.
fn os_error(error: &Error, fallback: &str) -> PyErr {
    os_error_as::<PyOSError>(error, fallback)
}

fn os_error_as<Class: PyTypeInfo>(error: &Error, fallback: &str) -> PyErr {
    // Python prints the file name itself.
    let line = error.to_string();
    let prefix = error.path().map(|path| format!("{}: ", path.display())).unwrap_or_default();
    let message = line.strip_prefix(&prefix).unwrap_or(&line);
    let code = error.io_error().and_then(io::Error::raw_os_error);
    let (errno, winerror) = if cfg!(windows) { (None, code) } else { (code, None) };
    Python::attach(|py| {
        let build = || {
            let errno = match errno {
                Some(errno) => errno,
                None => py.import("errno")?.getattr(fallback)?.extract()?,
            };
            let path = error.path().map(std::path::Path::as_os_str);
            py.get_type::<Class>().call1((errno, message, path, winerror))
        };
        build().map_or_else(|failure| failure, PyErr::from_value)
    })
}
