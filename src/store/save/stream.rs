//! Saving to a destination that cannot seek.

use std::borrow::Borrow;
use std::io::{self, BufWriter, Read, Write};

use crc32fast::Hasher;

use super::SaveOptions;
use super::lossy::Overflow;
use super::plan::{FilePlan, WritePlan, data_len};
use super::target::Target;
use super::warn::Warn;
use crate::dtype::DType;
use crate::error::{Result, bail, error};
use crate::format::Format;
use crate::kernel;
use crate::store::Meter;
use crate::tensor::TensorRef;

/// Writes the safetensors file that [`save`](crate::save) would to any writer, such as a socket or a
/// `Vec<u8>`, and flushes it. See [`SaveOptions::save_to`].
///
/// ```
/// use tensorfile::{Store, Tensor};
///
/// let mut bytes = Vec::new();
/// tensorfile::save_to(&mut bytes, [("bias", Tensor::from_vec(vec![1u8, 2], &[2])?)])?;
/// assert_eq!(Store::from_bytes(bytes)?.tensor("bias")?.to_vec::<u8>()?, [1, 2]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn save_to<'t>(
    out: impl Write,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<TensorRef<'t>>)>,
) -> Result<()> {
    SaveOptions::new().save_to(out, tensors)
}

impl SaveOptions {
    /// Like [`save`](Self::save), to any writer. The [format](Self::format) is safetensors unless it
    /// is set. It never seeks, and converts a few megabytes at a time.
    ///
    /// Checksums come before the elements, so a file that has them reads each tensor twice, and
    /// holds those that it had to inflate in between. After an error, `out` may have part of a file.
    pub fn save_to<'t>(
        &self,
        mut out: impl Write,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<TensorRef<'t>>)>,
    ) -> Result<()> {
        if self.max_shard_size.is_some() {
            bail!(Unsupported, "a stream is one file; shards need a path");
        }
        let target = Target::stream(self.format.unwrap_or(Format::Safetensors));
        let mut plan = WritePlan::new(self, target, self.pending(tensors))?;
        plan.warn_of_losses(&mut Warn::Log);
        let file = plan.files.remove(0);
        let passes = 1 + u64::from(file.layout.needs_checksums);
        let meter = self.progress.start(passes * data_len(&file.tensors));
        write_file(file, &mut out, &meter)
    }
}

/// What lies at an offset of the file.
enum Stretch<'t> {
    Frame(Vec<u8>),
    Tensor(usize, Box<TensorRef<'t>>),
}

fn write_file(file: FilePlan<'_>, out: &mut dyn Write, meter: &Meter) -> Result<()> {
    let FilePlan { tensors, specs, layout, .. } = file;
    let (mut checksums, mut stretches) = (vec![0; specs.len()], Vec::new());
    for (index, pending) in tensors.into_iter().enumerate().filter(|(_, it)| it.len() > 0) {
        let (tensor, spec) = (pending.base_tensor(None)?, &specs[index]);
        if layout.needs_checksums {
            let checksum = checksummed(&tensor, spec.dtype, true, meter, |_| Ok(()));
            checksums[index] = checksum.map_err(|error| error.in_tensor(&spec.name))?;
        }
        stretches.push((layout.offsets[index], Stretch::Tensor(index, tensor.into())));
    }
    let frame = (layout.frame)(&checksums).into_iter();
    stretches.extend(frame.map(|(offset, bytes)| (offset, Stretch::Frame(bytes))));
    stretches.push((layout.file_len, Stretch::Frame(Vec::new())));
    stretches.sort_by_key(|&(offset, _)| offset);

    let (mut out, mut position, mut overflowed) = (BufWriter::new(out), 0, Vec::new());
    for (offset, stretch) in stretches {
        io::copy(&mut io::repeat(0).take(offset - position), &mut out)?;
        position = match stretch {
            Stretch::Frame(bytes) => out.write_all(&bytes).map(|()| offset + bytes.len() as u64)?,
            Stretch::Tensor(index, tensor) => {
                let spec = &specs[index];
                let mut overflow = Overflow::new(tensor.dtype(), spec.dtype);
                let write = |chunk: &[u8]| {
                    overflow.see(chunk)?;
                    Ok(out.write_all(chunk)?)
                };
                let written =
                    checksummed(&tensor, spec.dtype, layout.needs_checksums, meter, write);
                if written.map_err(|error| error.in_tensor(&spec.name))? != checksums[index] {
                    let error = error!(Conflict, "it changed while it was being saved");
                    return Err(error.in_tensor(&spec.name));
                }
                overflowed.extend(overflow.happened(&tensor)?.then_some(spec.name()));
                offset + spec.byte_len()?
            }
        };
    }
    Overflow::warn(overflowed, &mut Warn::Log);
    Ok(out.flush()?)
}

/// Passes the tensor to `sink` as `dtype`. Returns its checksum if that `is_needed`, or else zero.
fn checksummed(
    tensor: &TensorRef<'_>,
    dtype: DType,
    is_needed: bool,
    meter: &Meter,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u32> {
    let mut hasher = Hasher::new();
    tensor.for_each_chunk(dtype, |chunk| {
        if is_needed {
            hasher.combine(&kernel::crc32(chunk));
        }
        sink(chunk)?;
        meter.advance(chunk.len() as u64)
    })?;
    Ok(hasher.finalize())
}
