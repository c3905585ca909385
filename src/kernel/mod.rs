//! Loops over slices: converting, swapping, de-striding and checksumming, on threads when large.

mod checksum;
mod conversion;
mod cpu;
mod elementwise;
mod grid;
pub(crate) mod pool;
mod rounding;
mod signs;
mod strided;
#[cfg(feature = "parallel")]
mod workers;

pub(crate) use checksum::crc32;
pub(crate) use conversion::Conversion;
pub(crate) use grid::{Axis, Grid};
pub(crate) use signs::flip_signs;
pub(crate) use strided::{gather, read, scatter};
