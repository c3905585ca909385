//! Opens stores and datasets that live on another machine.

#![expect(dead_code, reason = "nothing public uses the transfers yet")]

mod failure;
mod object;
mod options;
mod origin;
mod runtime;
mod session;
mod store;

pub use object_store;
