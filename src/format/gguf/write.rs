//! Contents to a plan: one little-endian file of version 3, laid out as ggml demands.

use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, MAGIC, split};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail, error};
use crate::format::metadata::Elements;
use crate::format::{Array, Contents, Plan, TensorSpec, Value};
use crate::limits::{Limits, within};

const VERSION: u32 = 3;
const LONGEST_KEY: usize = 65_535;
/// A huge page. The alignment may come from a stranger's file, and every tensor is padded to it.
const LARGEST_ALIGNMENT: u32 = 2 << 20;

pub(crate) fn plan(contents: &Contents<'_>) -> Result<Plan> {
    let Contents { tensors, metadata, .. } = *contents;
    let alignment = metadata.get(ALIGNMENT_KEY).map_or(Ok(DEFAULT_ALIGNMENT), alignment)?;
    let pairs = metadata.iter().filter(|(key, _)| !split::KEYS.contains(key));

    let mut header = HeaderWriter(MAGIC.to_vec());
    header.u32(VERSION);
    header.len(tensors.len());
    header.len(pairs.clone().count());
    for (key, value) in pairs {
        match key {
            ALIGNMENT_KEY => header.pair(key, &Value::U32(alignment))?,
            _ => header.pair(key, value)?,
        }
    }
    let padded = |len: u64| len.next_multiple_of(alignment.into());
    let (mut offsets, mut data_len) = (Vec::with_capacity(tensors.len()), 0);
    for tensor in tensors {
        header.tensor(tensor, data_len).map_err(|error| error.in_tensor(&tensor.name))?;
        offsets.push(data_len);
        data_len += padded(tensor.byte_len()?);
    }

    let (HeaderWriter(header), limits) = (header, Limits::default());
    within!(limits.header_bytes, header.len(), "bytes of header")?;
    let data_start = padded(header.len() as u64);
    offsets.iter_mut().for_each(|offset| *offset += data_start);
    Ok(Plan {
        offsets,
        file_len: data_start + data_len,
        needs_checksums: false,
        frame: Box::new(move |_| vec![(0, header.clone())]),
    })
}

/// Takes text too, which is what the number becomes on a command line or in safetensors.
fn alignment(value: &Value) -> Result<u32> {
    let text = value.to_string();
    let is_usable = |bytes: &u32| bytes.is_power_of_two() && *bytes <= LARGEST_ALIGNMENT;
    text.parse().ok().filter(is_usable).ok_or_else(|| {
        error!(
            InvalidInput,
            "{ALIGNMENT_KEY} must be a power of two up to {LARGEST_ALIGNMENT}, not {}",
            Quoted(&text)
        )
    })
}

struct HeaderWriter(Vec<u8>);

impl HeaderWriter {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn len(&mut self, len: usize) {
        self.0.extend((len as u64).to_le_bytes());
    }

    fn text(&mut self, text: &[u8]) {
        self.len(text.len());
        self.0.extend_from_slice(text);
    }

    fn pair(&mut self, key: &str, value: &Value) -> Result<()> {
        if !(1..=LONGEST_KEY).contains(&key.len()) {
            bail!(Unsupported, "a GGUF key has 1 to {LONGEST_KEY} bytes, unlike {}", Quoted(key));
        }
        self.text(key.as_bytes());
        self.u32(super::value_kind_id(value.kind()));
        match (value.as_array(), value.as_bytes()) {
            (Some(array), _) => self.array(array, 1)?,
            (_, Some(text)) => self.text(text),
            _ => value.pack(&mut self.0),
        }
        Ok(())
    }

    fn array(&mut self, array: &Array, depth: u64) -> Result<()> {
        let limits = Limits::default();
        within!(limits.nesting, depth, "levels of nesting")?;
        self.u32(super::value_kind_id(array.element_kind()));
        self.len(array.len());
        match array.elements() {
            Elements::Packed { bytes, .. } => self.0.extend_from_slice(bytes),
            Elements::Nested(arrays) => arrays.iter().try_for_each(|a| self.array(a, depth + 1))?,
        }
        Ok(())
    }

    fn tensor(&mut self, tensor: &TensorSpec, offset: u64) -> Result<()> {
        let type_id = storable_type(tensor)?;
        self.text(tensor.name.as_bytes());
        self.u32(tensor.shape.len() as u32);
        tensor.shape.iter().rev().for_each(|&len| self.len(len));
        self.u32(type_id);
        self.0.extend(offset.to_le_bytes());
        Ok(())
    }
}

/// The number of a tensor's type, unless ggml could not describe the tensor.
fn storable_type(tensor: &TensorSpec) -> Result<u32> {
    let TensorSpec { name, dtype, shape, .. } = tensor;
    let Some(id) = super::dtype_id(*dtype) else {
        let is_numpys = matches!(dtype, DType::Opaque(_) | DType::C128);
        bail!(
            Unsupported,
            "GGUF cannot hold {dtype}, only signed integers, floats of 16 bits or more and \
             quantized blocks; {} can",
            if is_numpys { "npz" } else { "safetensors" }
        );
    };
    if name.contains('\0') {
        bail!(Unsupported, "a name in GGUF cannot contain a NUL character");
    }
    // ggml divides by the other lengths as it checks for overflow.
    if shape.iter().rev().skip(1).any(|&len| len == 0) {
        bail!(Unsupported, "in GGUF only the last axis may be empty, unlike in {shape:?}");
    }
    if !super::has_whole_rows(*dtype, shape) {
        let block = dtype.block_elements();
        bail!(Unsupported, "GGUF needs rows of whole {dtype} blocks of {block}, unlike {shape:?}");
    }
    Ok(id)
}
