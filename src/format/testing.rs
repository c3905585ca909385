//! What the tests of several formats share.

use std::ffi::OsStr;

use crate::error::Result;
use crate::format::{Catalog, Contents, Input, Metadata, Plan, TensorSpec};
use crate::limits::Limits;

/// Gives `bytes` to a parser as a file called `name`, under the default limits.
pub fn with_input<T>(name: &str, bytes: &[u8], parse: impl FnOnce(&Input<'_>) -> T) -> T {
    let limits = &Limits::default();
    parse(&Input { source: &bytes, file_name: Some(OsStr::new(name)), limits })
}

/// The bytes that [`written`] gives a tensor.
pub fn elements(tensor: &TensorSpec) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(crc32fast::hash(tensor.name.as_bytes()).into());
    (0..tensor.byte_len().unwrap()).map(|_| random.u8(..)).collect()
}

/// Carries out a format's plan in memory.
pub fn written(
    plan: fn(&Contents<'_>) -> Result<Plan>,
    tensors: &[TensorSpec],
    metadata: &Metadata,
) -> Result<Vec<u8>> {
    let plan = plan(&Contents { tensors, aliases: &[], metadata, checksums: true })?;
    let data: Vec<_> = tensors.iter().map(elements).collect();
    let checksums: Vec<_> = data.iter().map(|bytes| crc32fast::hash(bytes)).collect();
    let mut file = vec![0; plan.file_len as usize];
    for (offset, bytes) in plan.offsets.iter().copied().zip(data).chain((plan.frame)(&checksums)) {
        file[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    Ok(file)
}

/// The bytes of `file` from a tensor's first element to the end of what is stored for it.
pub fn stored<'a>(file: &'a [u8], catalog: &Catalog, name: &str) -> &'a [u8] {
    let entry = catalog.entry(catalog.lookup(name).unwrap());
    let skip = entry.placement.map_or(0, |placement| placement.skip);
    &file[(entry.stored.start + skip) as usize..entry.stored.end as usize]
}

/// Parses every truncation of `file` and some thousands of mutations, none of which may panic.
pub fn survives_damage<T>(file: &[u8], parse: impl Fn(&[u8]) -> T) {
    for len in 0..file.len() {
        parse(&file[..len]);
    }
    let mut random = fastrand::Rng::with_seed(file.len() as u64);
    for _ in 0..3000 {
        let mut damaged = file.to_vec();
        for _ in 0..random.usize(1..4) {
            let tail = &mut damaged[random.usize(..file.len())..];
            let run = random.usize(1..=8).min(tail.len());
            match random.u8(..6) {
                0 => tail[..run].fill(0xFF),
                1 => tail[..run].fill(0),
                2 => tail[..run].fill(b'9'),
                3 => tail[0] = file[random.usize(..file.len())],
                _ => tail[0] ^= 1 << random.u8(..8),
            }
        }
        parse(&damaged);
    }
}
