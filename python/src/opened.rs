//! An open store, which its tensors share with it.

mod private_map;

use std::sync::Arc;

use pyo3::prelude::*;
use tensorfile::{Advice, RawStore, Store, Tensor};

pub(crate) use self::private_map::PrivateMaps;
use crate::error::raise;
use crate::memory::address;

/// What a store's tensors share with it, and keep after it is closed.
#[expect(clippy::large_enum_variant, reason = "there is one for each store, in an `Arc`")]
pub(crate) enum Opened {
    Read(Store, PrivateMaps),
    /// Update mode or copy-on-write.
    Write(RawStore),
}

impl Opened {
    pub fn read_only(&self) -> PyResult<&Store> {
        match self {
            Self::Read(store, _) => Ok(store),
            Self::Write(_) => raise!(PyValueError, "this needs a store that is open in mode 'r'"),
        }
    }

    pub fn tensor(&self, name: &str) -> tensorfile::Result<Tensor> {
        match self {
            Self::Read(store, _) => store.tensor(name),
            Self::Write(store) => Ok(store.tensor(name)?.as_tensor().clone()),
        }
    }
}

/// The stored tensor that a Python tensor is, or is a part of.
#[derive(Clone)]
pub(crate) struct Member {
    store: Arc<Opened>,
    name: Arc<str>,
    /// The address of the whole tensor's first element, or zero.
    start: usize,
}

impl Member {
    pub fn new(store: Arc<Opened>, name: &str, tensor: &Tensor) -> Self {
        Self { store, name: name.into(), start: address(tensor).addr() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_writable(&self) -> bool {
        matches!(*self.store, Opened::Write(_))
    }

    /// `part`, which is in memory, as NumPy should see it. It may touch the disk.
    pub fn export(&self, part: &Tensor) -> tensorfile::Result<Tensor> {
        match &*self.store {
            // The memory is the same, but its blocks get reserved and its checksum marked unknown.
            Opened::Write(store) => store.tensor_mut(&self.name).map(|_| part.clone()),
            Opened::Read(store, maps) => {
                Ok(maps.for_reading(store, self, part).unwrap_or(part.clone()))
            }
        }
    }

    /// `part` in pages that may be written with no effect on anything else, if that can be had
    /// without a copy and, where one `may_copy`, is the cheaper way.
    pub fn private_view(
        &self,
        part: &Tensor,
        may_copy: bool,
    ) -> tensorfile::Result<Option<Tensor>> {
        Ok(match &*self.store {
            Opened::Read(store, maps) => maps.for_writing(store, self, part, may_copy),
            Opened::Write(_) => None,
        })
    }

    pub fn advise(&self, part: &Tensor, advice: Advice) -> tensorfile::Result<()> {
        if let Opened::Read(store, maps) = &*self.store {
            maps.advise(store, self, advice)?;
        }
        part.advise(advice)
    }
}
