//! Laying out a safetensors file and writing its header.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write as _;
use std::ops::Range;

use super::{DTYPES, LONGEST_HEADER, METADATA_KEY, PREFIX_LEN, extras};
use crate::dtype::{DType, DTypeKind};
use crate::error::{Result, bail, error};
use crate::format::{Contents, Metadata, Plan, TensorSpec};

/// Data starts on a page, so a mapping of it is aligned for anything.
const DATA_ALIGNMENT: u64 = 4096;

/// The least room that a new header leaves for in-place edits to grow into.
const LEAST_ROOM: u64 = 1024;

/// A tensor's line in a [`Header`].
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub spec: TensorSpec,
    /// Counted from the start of the data.
    pub bytes: Range<u64>,
    pub crc32: Option<u32>,
}

/// Everything that a header says.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    /// In the order of their bytes.
    pub slots: Vec<Slot>,
    aliases: BTreeMap<String, String>,
    /// Sorted, so that equal input gives equal bytes however it was ordered.
    metadata: BTreeMap<String, String>,
}

impl Header {
    /// Fails on whatever safetensors cannot hold.
    pub fn new(
        slots: Vec<Slot>,
        aliases: BTreeMap<String, String>,
        metadata: &Metadata,
    ) -> Result<Self> {
        slots.iter().try_for_each(|slot| check_holds(&slot.spec))?;
        let metadata =
            metadata.iter().map(|(key, value)| (key.to_owned(), value.to_string())).collect();
        Ok(Self { slots, aliases, metadata })
    }

    /// The length prefix and the header padded to `len`, or else the length that it would need.
    pub fn encode(&self, len: u64) -> Result<Vec<u8>, u64> {
        let mut bytes = len.to_le_bytes().to_vec();
        self.write_json(&mut bytes, len).expect("a vector takes all that is written");
        match bytes.len() as u64 - PREFIX_LEN {
            needed if needed > len => return Err(needed),
            _ => bytes.resize((PREFIX_LEN + len) as usize, b' '),
        }
        Ok(bytes)
    }

    /// The length prefix and the header, padded only so far that any element is aligned.
    pub fn encode_tight(&self) -> Result<Vec<u8>> {
        let len = self.needed_len(0)?.next_multiple_of(PREFIX_LEN);
        Ok(self.encode(len).expect("a header with no extras does not record its length"))
    }

    fn needed_len(&self, spare: u64) -> Result<u64> {
        let needed = self.encode(0).err().unwrap_or(0) + spare;
        if needed > LONGEST_HEADER {
            bail!(
                Unsupported,
                "the header needs {needed} bytes, past safetensors' {LONGEST_HEADER}; use shards"
            );
        }
        Ok(needed)
    }

    /// A length that leaves room to grow and starts the data on a page.
    fn roomy_len(&self) -> Result<u64> {
        // The length is itself recorded, so allow for all its digits.
        let needed = self.needed_len(8)?;
        let roomy = PREFIX_LEN + needed + LEAST_ROOM.max(needed / 16);
        Ok((roomy.next_multiple_of(DATA_ALIGNMENT) - PREFIX_LEN).min(LONGEST_HEADER))
    }

    fn write_json(&self, out: &mut Vec<u8>, len: u64) -> std::io::Result<()> {
        let metadata = self.metadata_with_extras(len)?;
        out.push(b'{');
        if !metadata.is_empty() {
            write!(out, "\"{METADATA_KEY}\":")?;
            serde_json::to_writer(&mut *out, &metadata)?;
            out.push(b',');
        }
        for Slot { spec, bytes, .. } in &self.slots {
            serde_json::to_writer(&mut *out, &spec.name)?;
            write!(out, r#":{{"dtype":"{}","shape":"#, dtype_name(spec.dtype)?)?;
            serde_json::to_writer(&mut *out, &spec.shape)?;
            write!(out, r#","data_offsets":[{},{}]}},"#, bytes.start, bytes.end)?;
        }
        out.pop_if(|last| *last == b',');
        out.push(b'}');
        Ok(())
    }

    fn metadata_with_extras(&self, len: u64) -> serde_json::Result<BTreeMap<String, String>> {
        let mut all = self.metadata.clone();
        if self.slots.iter().any(|slot| slot.crc32.is_some()) {
            let checksums = extras::encode_checksums(self.slots.iter().map(|slot| slot.crc32));
            all.insert(extras::CHECKSUMS.into(), checksums);
        }
        if !self.aliases.is_empty() {
            all.insert(extras::ALIASES.into(), serde_json::to_string(&self.aliases)?);
        }
        if all.keys().any(|key| key.starts_with(extras::PREFIX)) {
            all.insert(extras::VERSION.into(), extras::CURRENT_VERSION.to_string());
            all.insert(extras::HEADER_LEN.into(), len.to_string());
            // huggingface_hub accepts a file with no metadata, but not metadata that names no format.
            if !all.contains_key(extras::FORMAT.0) {
                all.insert(extras::FORMAT.0.into(), extras::FORMAT.1.into());
                all.insert(extras::FORMAT_IS_OURS.into(), String::new());
            }
        }
        Ok(all)
    }
}

/// Widest elements first, which aligns every tensor with no padding between them.
pub(crate) fn plan(contents: &Contents<'_>) -> Result<Plan> {
    let tensors = contents.tensors;
    let mut order: Vec<usize> = (0..tensors.len()).collect();
    order.sort_unstable_by_key(|&i| (Reverse(tensors[i].dtype.size()), &tensors[i].name));
    let (mut slots, mut offsets, mut end) = (Vec::new(), vec![0; tensors.len()], 0);
    for &index in &order {
        offsets[index] = end;
        end += tensors[index].byte_len()?;
        let crc32 = contents.checksums.then_some(0);
        slots.push(Slot { spec: tensors[index].clone(), bytes: offsets[index]..end, crc32 });
    }
    let aliases =
        contents.aliases.iter().map(|(name, index)| (name.clone(), tensors[*index].name.clone()));
    let header = Header::new(slots, aliases.collect(), contents.metadata)?;
    let len = header.roomy_len()?;
    offsets.iter_mut().for_each(|offset| *offset += PREFIX_LEN + len);

    let frame = move |checksums: &[u32]| {
        let mut header = header.clone();
        for (slot, &index) in header.slots.iter_mut().zip(&order) {
            slot.crc32 = slot.crc32.map(|_| checksums[index]);
        }
        vec![(0, header.encode(len).expect("checksums have a fixed width"))]
    };
    let file_len = PREFIX_LEN + len + end;
    Ok(Plan { offsets, file_len, needs_checksums: contents.checksums, frame: Box::new(frame) })
}

/// Fails if safetensors cannot hold such a tensor.
fn check_holds(spec: &TensorSpec) -> Result<()> {
    if spec.name == METADATA_KEY {
        bail!(Unsupported, "safetensors keeps the name {METADATA_KEY:?} for itself");
    }
    dtype_name(spec.dtype).map(drop).map_err(|error| error.in_tensor(&spec.name))
}

fn dtype_name(dtype: DType) -> Result<&'static str> {
    let found = DTYPES.iter().find(|&&(_, known)| known == dtype).map(|&(name, _)| name);
    found.ok_or_else(|| match dtype.kind() {
        DTypeKind::Quantized => error!(
            Unsupported,
            "safetensors cannot hold {dtype}; convert it to a float dtype, or use gguf"
        ),
        _ => error!(Unsupported, "safetensors cannot hold {dtype}; npy and npz can"),
    })
}
