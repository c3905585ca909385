//! Files on this machine: opening, locking and mapping them.

pub(super) mod descriptors;
pub(super) mod file;
pub(super) mod live;
pub(crate) mod lock;
pub(super) mod mapping;
pub(super) mod origin;
pub(super) mod private;
pub(crate) mod rules;
