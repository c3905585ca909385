//! Files on this machine: opening, locking and mapping them.

pub(super) mod file;
pub(crate) mod lock;
pub(super) mod mapping;
