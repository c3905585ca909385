//! Loops over slices.

mod grid;

pub(crate) use grid::{Axis, Grid};
