//! Loops over slices: converting, swapping, de-striding and checksumming, on threads when large.
//!
//! A [`Grid`] says where blocks lie and a [`Conversion`] says what they become. [`read`] and
//! [`gather`] cut the work into tasks for the [`pool`], and each task passes its blocks through a
//! `Converter`, so that memory is read once and written once.

mod cache;
mod checksum;
mod conversion;
mod converter;
mod cpu;
mod dequantize;
mod elementwise;
mod gather;
mod grid;
mod lanes;
#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
mod neon;
pub(crate) mod pool;
mod rounding;
pub(crate) mod scaled;
mod signs;
mod strided;
mod transpose;
#[cfg(feature = "parallel")]
mod workers;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use cache::{LINE_BYTES, prefetch_line};
pub(crate) use checksum::crc32;
pub(crate) use conversion::Conversion;
pub(crate) use gather::convert_slices;
pub(crate) use grid::{Axis, Grid};
pub(crate) use signs::flip_signs;
pub(crate) use strided::{gather, pieces, read, scatter};
