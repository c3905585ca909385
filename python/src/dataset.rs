//! Datasets: the module `tensorfile._native_dataset`, which `tensorfile.dataset` wraps.

mod appender;
mod arrays;
mod iter;
mod order;
mod reader;
mod schema;

use pyo3::prelude::*;

const NAME: &str = "tensorfile._native_dataset";

/// It is a module of its own, so that it has a stub file of its own.
pub(crate) fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let module = &PyModule::new(parent.py(), NAME)?;
    module.add_class::<appender::Writer>()?;
    module.add_class::<iter::Pass>()?;
    module.add_class::<reader::Reader>()?;
    module.add_function(wrap_pyfunction!(order::order_len, module)?)?;
    module.add_function(wrap_pyfunction!(order::order_rows, module)?)?;
    module.add_function(wrap_pyfunction!(reader::from_store, module)?)?;
    module.add_function(wrap_pyfunction!(reader::join, module)?)?;
    module.add_function(wrap_pyfunction!(reader::open, module)?)?;
    module.add_function(wrap_pyfunction!(reader::reopen, module)?)?;
    parent.py().import("sys")?.getattr("modules")?.set_item(NAME, module)
}
