//! The library's limits, given by name.

use std::collections::HashMap;

use pyo3::prelude::*;
use tensorfile::Limits;

use crate::error::raise;

/// New values for some of the limits.
pub(crate) type Changes = HashMap<String, u64>;

pub(crate) fn defaults_with(changes: &Changes) -> PyResult<Limits> {
    let mut limits = Limits::default();
    let mut fields = [
        ("header_bytes", &mut limits.header_bytes),
        ("tensors", &mut limits.tensors),
        ("rank", &mut limits.rank),
        ("nesting", &mut limits.nesting),
        ("inflated_bytes", &mut limits.inflated_bytes),
        ("broadcast_elements", &mut limits.broadcast_elements),
    ];
    for (name, &value) in changes {
        let Some((_, field)) = fields.iter_mut().find(|(known, _)| known == name) else {
            let known = fields.map(|(known, _)| known).join(", ");
            raise!(PyValueError, "no limit is called {name:?}; the limits are {known}");
        };
        **field = value;
    }
    Ok(limits)
}
