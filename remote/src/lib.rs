//! Opens stores and datasets that live on another machine.

pub use object_store;
