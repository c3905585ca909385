//! The extension module `tensorfile._native`: a thin front to the library.
//!
//! What is called often, or needs a pointer, is here. The rest is in the Python package.
//!
//! Each module uses only those before it in this order: `error`, `imports`, `warnings`, `network`, `gil`,
//! `location`, `limits`, `dtype`, `memory`, `buffer`, `dlpack`, `opened`, `tensor`, `metadata`, `tree`, `store`,
//! and then the calls.
//!
//! # The user's promise
//!
//! Python has no `unsafe`, so the manual asks of its users what NumPy does: do not shrink a file or
//! shared memory that is mapped, and do not write what a call is reading or touch what it is filling.
//! Breaking the first gives `SIGBUS`. Breaking the second is a data race. It stays a mere mix of
//! values only because our `unsafe` code takes no address, length or `bool` from such bytes.

mod buffer;
mod dataset;
mod distributed;
mod dlpack;
mod dtype;
mod edit;
mod error;
mod gil;
mod imports;
mod limits;
mod location;
mod memory;
mod metadata;
mod network;
mod opened;
mod ops;
mod raw_data;
mod save;
mod save_async;
mod store;
mod tensor;
mod tree;
mod warnings;
mod whole_rows;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    warnings::install_logger();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<buffer::Bytes>()?;
    module.add_class::<dtype::PyDType>()?;
    module.add_function(wrap_pyfunction!(imports::set_hooks, module)?)?;
    module.add_function(wrap_pyfunction!(threads, module)?)?;
    module.add_function(wrap_pyfunction!(set_threads, module)?)?;
    location::register(module)?;
    tensor::register(module)?;
    raw_data::register(module)?;
    store::register(module)?;
    tree::register(module)?;
    save::register(module)?;
    module.add_class::<save_async::BackgroundSave>()?;
    edit::register(module)?;
    ops::register(module)?;
    dataset::register(module)?;
    distributed::register(module)?;
    imports::warm_up(module)
}

/// How many threads large copies and conversions use.
#[pyfunction]
fn threads() -> usize {
    tensorfile::threads()
}

/// Sets how many threads large copies and conversions use. Zero restores the default.
#[pyfunction]
fn set_threads(count: usize) {
    tensorfile::set_threads(count);
}
