//! safetensors for a destination that is not a file.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::format::safetensors::{Header, Slot};
use crate::format::{Format, Metadata, TensorSpec};
use crate::store::SaveOptions;
use crate::store::save::check_specs;

/// The bytes that make a safetensors file when the tensors' own follow them, end to end in the
/// order given. It touches no disk, so a model can go to memory or down a socket.
///
/// The header is as short as the reference library's: it has no checksums, and no room for edits.
///
/// ```
/// use tensorfile::{DType, Metadata, Source, Store, Tensor, ops};
///
/// let bias = Tensor::from_vec(vec![1f32, 2.0], &[2])?;
/// let mut bytes = ops::safetensors_header(&[bias.spec("bias")], &Metadata::new())?;
/// bias.write_to(DType::F32, &mut bytes)?;
///
/// let store = Store::open_unmapped(Source::bytes(bytes))?;
/// assert_eq!(store.tensor("bias")?.to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn safetensors_header(specs: &[TensorSpec], metadata: &Metadata) -> Result<Vec<u8>> {
    check_specs(specs, 0)?;
    let metadata =
        SaveOptions::new().metadata(metadata.clone()).metadata_for(Format::Safetensors)?;
    let (mut slots, mut end) = (Vec::new(), 0);
    for spec in specs {
        let start = end;
        end += spec.byte_len()?;
        slots.push(Slot { spec: spec.clone(), bytes: start..end, crc32: None });
    }
    Header::new(slots, BTreeMap::new(), &metadata)?.encode_tight()
}
