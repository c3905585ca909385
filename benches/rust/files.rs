//! Files to measure on, and what it means to have read one.

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use tensorfile::{DType, Store, TensorRef, TensorSpec, Writer};

use crate::race::Result;

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// The tensors of a made-up model are this large.
pub const LAYER_BYTES: usize = 16 * MIB;

pub fn layer_name(number: usize) -> String {
    format!("model.layers.{number}.weight")
}

pub fn random_floats(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..count).map(|_| random.f32() - 0.5).collect()
}

/// Writes `bytes` of `f32` matrices, no two alike.
pub fn write_model(path: &Path, bytes: usize) -> Result {
    let (layers, shape) = (0..bytes / LAYER_BYTES, [LAYER_BYTES / 4 / 1024, 1024]);
    let spec = |layer| TensorSpec::new(layer_name(layer), DType::F32, &shape);
    let mut writer = Writer::create(path, layers.clone().map(spec))?;
    let values = random_floats(LAYER_BYTES / 4 + layers.len());
    for layer in layers {
        let values = TensorRef::from_slice(&values[layer..][..LAYER_BYTES / 4], &shape)?;
        writer.write(&layer_name(layer), &values)?;
    }
    Ok(writer.finish()?)
}

pub fn open(path: &Path) -> Result<Store> {
    // SAFETY: the file is our own, and is not changed while it is open.
    Ok(unsafe { Store::open(path) }?)
}

pub fn map(path: &Path) -> Result<Mmap> {
    // SAFETY: as above.
    Ok(unsafe { Mmap::map(&File::open(path)?) }?)
}

/// The tensors' bytes in a safetensors file.
pub fn after_header(file: &[u8]) -> &[u8] {
    let (len, rest) = file.split_first_chunk().expect("the file has a header");
    &rest[u64::from_le_bytes(*len) as usize..]
}

/// Reads every byte. The sums of parts that are whole words add up to that of the whole.
#[inline(never)]
pub fn sum(bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).fold(0, u64::wrapping_add)
}

/// Reads every byte of every tensor, through views.
pub fn sum_store(store: &Store) -> Result<u64> {
    store.names().try_fold(0, |total: u64, name| {
        Ok(total.wrapping_add(sum(bytemuck::cast_slice(&store.tensor(name)?.view::<f32>()?))))
    })
}
