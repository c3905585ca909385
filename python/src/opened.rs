//! An open store, which its tensors share with it.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorfile::{RawStore, Store, Tensor};

use crate::error::raise;

/// What a store's tensors share with it, and keep after it is closed.
pub(crate) enum Opened {
    Read(Store),
    /// Update mode or copy-on-write.
    Write(RawStore),
}

impl Opened {
    pub fn read_only(&self) -> PyResult<&Store> {
        match self {
            Self::Read(store) => Ok(store),
            Self::Write(_) => raise!(PyValueError, "this needs a store that is open in mode 'r'"),
        }
    }

    pub fn writable(&self) -> PyResult<&RawStore> {
        match self {
            Self::Write(store) => Ok(store),
            Self::Read(_) => raise!(PyValueError, "this needs a store that is open in mode 'r+'"),
        }
    }

    pub fn tensor(&self, name: &str) -> tensorfile::Result<Tensor> {
        match self {
            Self::Read(store) => store.tensor(name),
            Self::Write(store) => Ok(store.tensor(name)?.as_tensor().clone()),
        }
    }
}

/// The stored tensor that a Python tensor is, or is a part of.
#[derive(Clone)]
pub(crate) struct Member {
    store: Arc<Opened>,
    name: Arc<str>,
}

impl Member {
    pub fn new(store: Arc<Opened>, name: &str) -> Self {
        Self { store, name: name.into() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_writable(&self) -> bool {
        matches!(*self.store, Opened::Write(_))
    }

    /// Reserves the tensor's blocks on the disk, and marks its checksum unknown.
    pub fn prepare_to_write(&self) -> tensorfile::Result<()> {
        match &*self.store {
            Opened::Write(store) => store.tensor_mut(&self.name).map(drop),
            Opened::Read(_) => Ok(()),
        }
    }
}
