//! What a call was given to read: a path or a URL.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::PyString;
use tensorfile::Source;
use tensorfile_cli::Url;

use crate::error::{OrRaise, raise};
use crate::imports::from_attributes;
use crate::network::Network;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(url_name, module)?)?;
    module.add_function(wrap_pyfunction!(local_path, module)?)
}

/// `text` with no secret in it if it is a URL, and otherwise None.
#[pyfunction]
fn url_name(text: PathBuf) -> Option<String> {
    Url::parse(text).as_ref().map(Url::to_string)
}

/// `path` as text, for writing. A URL raises `io.UnsupportedOperation`.
#[pyfunction]
fn local_path(path: LocalPath) -> OsString {
    path.0.into()
}

/// A path that is to be written, which a URL cannot be.
pub(crate) struct LocalPath(pub PathBuf);

impl FromPyObject<'_, '_> for LocalPath {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let path: PathBuf = object.extract()?;
        Url::refuse_writing(&path).or_raise().map(|()| Self(path))
    }
}

impl AsRef<Path> for LocalPath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

/// What `tensorfile._remote.locate` gave.
pub(crate) enum Location {
    Path(PathBuf),
    Url(Url, Network),
}

from_attributes! {
    /// `tensorfile._remote.Url`.
    struct GivenUrl {
        text: String,
        options: Vec<(String, String)>,
    }
}

impl FromPyObject<'_, '_> for Location {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            return object.extract().map(Self::Path);
        }
        let GivenUrl { text, options } = object.extract()?;
        match Url::parse(&text) {
            Some(url) => Ok(Self::Url(url.with_options(options), Network::new())),
            None => raise!(PyValueError, "a local path now has the name of this URL"),
        }
    }
}

impl Location {
    /// What to open. Call it without the GIL. Waits for a URL's bytes, now or later, answer Ctrl-C.
    pub fn source(&self) -> tensorfile::Result<Source<'static>> {
        match self {
            Self::Path(path) => Ok(path.into()),
            Self::Url(url, network) => {
                let network = network.clone();
                url.source(move |_, _| network.keep_waiting())
            }
        }
    }
}
