//! Stores, tensors and views, through the public API.

#[macro_use]
mod support;

mod allocation;
mod bad_input;
mod bulk;
#[cfg(feature = "deflate")]
mod compressed;
mod conventions;
#[cfg(target_os = "linux")]
mod descriptors;
mod display;
mod distributed;
mod dtypes;
mod file_tensor;
#[cfg(target_os = "linux")]
mod fork_stress;
mod growth;
mod interop;
#[cfg(target_os = "linux")]
mod live;
mod loading;
mod locks;
mod model;
mod modes;
mod properties;
mod raw;
mod saving;
mod shards;
mod staleness;
mod streaming;
mod text;
#[cfg(unix)]
mod unmapped;
mod views;
