//! NumPy's `.npy`: a Python dict that describes one array, then its elements.

mod descr;
mod literal;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::ops::Range;

pub(super) use descr::holds_objects;
pub(crate) use descr::{parse_type_string, type_string};
use literal::Literal;

use super::{Catalog, Contents, Entry, Format, Input, Placement, Plan, TensorSpec, UNNAMED, torch};
use crate::dtype::{ByteOrder, DType, DTypeKind, element_count};
use crate::error::{Error, ErrorKind, IoContext, Quoted, Result, bail, error};
use crate::limits::{Limits, expect_room, within};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy pads its headers so that the elements start at a multiple of this.
pub(super) const ALIGNMENT: usize = 64;

/// The digits that NumPy leaves room for in the first axis, so that a file can grow in place.
const GROWTH_DIGITS: usize = 21;

/// Reads every array of the file, since `numpy.save` is often called more than once on a handle.
pub(crate) fn parse(input: &Input<'_>) -> Result<Catalog> {
    let file_len = input.source.len();
    let read = |at| Start::read(input.source.reader(at..file_len), file_len - at, input.limits);
    let first = match read(0)? {
        Start::Elements(header) => header,
        Start::Objects { len } => {
            return torch::parse_objects(input, len)?.ok_or_else(descr::holds_objects);
        }
    };
    let mut catalog = Catalog::new(Format::Npy, input);
    let (limits, mut header_bytes) = (input.limits, first.len);
    let mut end = push(&mut catalog, UNNAMED, first, 0)?;
    while end < file_len {
        let header = match read(end).and_then(Start::elements) {
            Ok(header) if header.data_len <= file_len - end - header.len => header,
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::OutOfMemory) => {
                return Err(error);
            }
            _ => break,
        };
        header_bytes += header.len;
        within!(limits.header_bytes, header_bytes, "bytes of headers")?;
        let name = format!("{UNNAMED}#{}", catalog.len() + 1);
        end = push(&mut catalog, &name, header, end)?;
    }
    catalog.push_unread(end..file_len, "after the last array")?;
    Ok(catalog)
}

/// Adds the array whose header is at `offset`, and gives its end.
fn push(catalog: &mut Catalog, name: &str, header: Header, offset: u64) -> Result<u64> {
    let Header { len, data_len, dtype, shape, placement } = header;
    let (start, placement) = (offset + len, Some(&placement));
    let end = start.saturating_add(data_len);
    catalog.push(Entry { name, dtype, shape: &shape, stored: start..end, placement }).map(|_| end)
}

pub(crate) fn plan(contents: &Contents<'_>) -> Result<Plan> {
    let [tensor] = contents.tensors else {
        bail!(
            Unsupported,
            "an npy file holds exactly one tensor, not {}; npz and safetensors hold any number",
            contents.tensors.len()
        );
    };
    let header = header_for(tensor)?;
    let start = header.len() as u64;
    Ok(Plan {
        offsets: vec![start],
        file_len: start + tensor.byte_len()?,
        needs_checksums: false,
        frame: Box::new(move |_| vec![(0, header.clone())]),
    })
}

/// What the start of an npy file says.
pub(super) enum Start {
    Elements(Header),
    /// A pickle follows these bytes.
    Objects {
        len: u64,
    },
}

#[derive(Debug)]
pub(super) struct Header {
    /// Bytes before the first element.
    pub len: u64,
    pub data_len: u64,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Counted from the first element.
    pub placement: Placement,
}

impl Start {
    fn elements(self) -> Result<Header> {
        if let Self::Elements(header) = self { Ok(header) } else { Err(descr::holds_objects()) }
    }

    /// Reads the header from the start of a file of `file_len` bytes.
    pub fn read(mut file: impl Read, file_len: u64, limits: &Limits) -> Result<Self> {
        let mut position = 0;
        let mut take = |len: u64| {
            let (start, end) = (position, position + len);
            if end > file_len {
                return Err(Error::truncated(end, file_len));
            }
            let mut bytes = Vec::with_capacity(len.min(1 << 16) as usize);
            file.by_ref().take(len).read_to_end(&mut bytes).while_trying("read the npy header")?;
            position += bytes.len() as u64;
            if position < end {
                return Err(Error::truncated(end, start + bytes.len() as u64));
            }
            Ok(bytes)
        };
        let preamble = take(file_len.clamp(1, 8))?;
        if !preamble.iter().zip(MAGIC).all(|(found, wanted)| found == wanted) {
            bail!(UnknownFormat, "it is not a NumPy array: it does not start with \\x93NUMPY");
        }
        let (len_bytes, is_utf8) = match preamble.get(MAGIC.len()..) {
            Some([1, 0]) => (2, false),
            Some([2, 0]) => (4, false),
            Some([3, 0]) => (4, true),
            Some([major, minor]) => {
                bail!(Unsupported, "npy version {major}.{minor} is unknown; 1.0 to 3.0 can be read")
            }
            _ => return Err(Error::truncated(10, file_len)),
        };
        let text_len = take(len_bytes)?.iter().rfold(0, |len, &byte| len << 8 | u64::from(byte));
        within!(limits.header_bytes, text_len, "bytes of header")?;
        let text = take(text_len)?;
        // For the text as UTF-8, and for the copies that describing its type makes.
        expect_room(8 * text_len)?;
        let text = match is_utf8 {
            true => String::from_utf8(text)
                .map_err(|_| error!(Malformed, "the npy header is not UTF-8"))?,
            false => encoding_rs::mem::decode_latin1(&text).into_owned(),
        };
        Self::from_dict(&Literal::parse(&text, limits)?, position, limits)
    }

    fn from_dict(dict: &Literal<'_>, len: u64, limits: &Limits) -> Result<Self> {
        let pairs = if let Literal::Dict(pairs) = dict { &pairs[..] } else { &[] };
        let get = |key| pairs.iter().find(|(k, _)| k.text() == Some(key)).map(|(_, value)| value);
        let shape = get("shape").and_then(Literal::shape);
        let (Some(descr), Some(&Literal::Bool(is_fortran)), Some(shape), 3) =
            (get("descr"), get("fortran_order"), shape, pairs.len())
        else {
            bail!(
                Malformed,
                "the npy header should give a descr, a fortran_order (True or False) and a shape \
                 (a tuple of lengths), but it is {}",
                Quoted(&dict.to_string())
            );
        };
        if matches!(descr.text(), Some("|O" | "|O4" | "|O8")) {
            return Ok(Self::Objects { len });
        }
        let (dtype, byte_order) = descr::parse_descr(descr)?;
        within!(limits.rank, shape.len(), "axes")?;
        let malformed = |error: Error| Error::new(ErrorKind::Malformed, error.message());
        let elements = element_count(&shape).map_err(malformed)?;
        let data_len = dtype.byte_len(elements).map_err(malformed)?;
        if data_len == 0 {
            // Elements of no size are the one way for an npy file to claim more than it holds.
            within!(limits.broadcast_elements, elements, "elements of no size")?;
        }
        let order_matters = data_len > 0 && shape.iter().filter(|&&len| len > 1).count() > 1;
        let placement = Placement {
            byte_order,
            strides: (is_fortran && order_matters)
                .then(|| column_major_strides(&shape, dtype))
                .transpose()?,
            numpy_descr: (dtype.kind() == DTypeKind::Opaque).then(|| descr.to_string().into()),
            ..Placement::default()
        };
        Ok(Self::Elements(Header { len, data_len, dtype, shape, placement }))
    }
}

fn column_major_strides(shape: &[usize], dtype: DType) -> Result<Vec<isize>> {
    let mut next = Some(dtype.block_bytes());
    let strides = shape.iter().map(|&len| {
        let stride = next?;
        next = stride.checked_mul(len);
        isize::try_from(stride).ok()
    });
    let strides: Option<_> = strides.collect();
    strides.ok_or_else(|| error!(Malformed, "{dtype} {shape:?} is more than can be addressed"))
}

/// The header that `numpy.save` writes for row-major, little-endian elements.
///
/// Its length is a multiple of 64, and does not depend on the length of the first axis.
pub(crate) fn header(dtype: DType, shape: &[usize]) -> Result<Vec<u8>> {
    let text = type_string(dtype, ByteOrder::Little).ok_or_else(|| descr::cannot_hold(dtype))?;
    header_with_descr(&format!("'{text}'"), shape)
}

/// Like [`header`], but an opaque dtype keeps the description that it came with.
pub(crate) fn header_for(tensor: &TensorSpec) -> Result<Vec<u8>> {
    let TensorSpec { name, dtype, shape, numpy_descr } = tensor;
    let described = |text: &str| {
        let descr = Literal::parse(text, &Limits::default())?;
        if descr::parse_descr(&descr)?.0 != *dtype {
            bail!(InvalidInput, "the NumPy type {} does not describe {dtype}", Quoted(text));
        }
        header_with_descr(&descr.to_string(), shape)
    };
    // An opaque type may be too deeply nested, or have too many elements of no size.
    let readable =
        |header: Vec<u8>| Start::read(&header[..], u64::MAX, &Limits::default()).map(|_| header);
    match (dtype, numpy_descr) {
        (DType::Opaque(_), Some(text)) => described(text).and_then(readable),
        (DType::Opaque(_), None) => header(*dtype, shape).and_then(readable),
        _ => header(*dtype, shape),
    }
    .map_err(|error| error.in_tensor(name))
}

fn header_with_descr(descr: &str, shape: &[usize]) -> Result<Vec<u8>> {
    let room = shape.first().map_or(0, |rows| GROWTH_DIGITS - rows.to_string().len());
    let shape = Literal::Tuple(shape.iter().map(|&len| Literal::Int(len as u64)).collect());
    let text = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}");

    let latin1: Option<Vec<u8>> = text.chars().map(|c| u8::try_from(c).ok()).collect();
    let body = latin1.as_deref().unwrap_or(text.as_bytes());
    // At least one space and the newline follow the room for growth.
    let total = |prefix: usize| (prefix + body.len() + room + 2).next_multiple_of(ALIGNMENT);
    let (version, prefix) = match latin1 {
        Some(_) if total(10) - 10 <= usize::from(u16::MAX) => (1, 10),
        Some(_) => (2, 12),
        None => (3, 12),
    };
    let (limits, text_len) = (Limits::default(), total(prefix) - prefix);
    within!(limits.header_bytes, text_len, "bytes of header")?;

    let mut header = [MAGIC, &[version, 0], &(text_len as u32).to_le_bytes()].concat();
    header.truncate(prefix);
    header.extend_from_slice(body);
    header.resize(total(prefix) - 1, b' ');
    header.push(b'\n');
    Ok(header)
}

/// Changes the first axis in a header, and leaves the rest as its writer spelled it.
///
/// Gives `header`, which has been parsed, for `rows` rows in row-major order. It has the same
/// length if its padding allows. The result must be parsed in turn, since this goes by the text alone.
pub(crate) fn with_rows(header: &[u8], rows: usize) -> Option<Vec<u8>> {
    let mut new = header.trim_ascii_end().to_vec();
    new.splice(value_of(&new, "shape")?, rows.to_string().into_bytes());
    // With at most one long axis the order did not matter, and may have been given as either.
    new.splice(value_of(&new, "fortran_order")?, *b"False");
    let len = match new.len() < header.len() {
        true => header.len(),
        false => (new.len() + GROWTH_DIGITS).next_multiple_of(ALIGNMENT),
    };
    new.resize(len - 1, b' ');
    new.push(b'\n');

    let len_field = MAGIC.len() + 2..MAGIC.len() + if new[MAGIC.len()] == 1 { 4 } else { 6 };
    let text_len = ((len - len_field.end) as u64).to_le_bytes();
    new[len_field.clone()].copy_from_slice(&text_len[..len_field.len()]);
    Some(new)
}

/// The first word or number in the value of `key`.
fn value_of(header: &[u8], key: &str) -> Option<Range<usize>> {
    (0..header.len()).rev().find_map(|at| {
        let [b'\'' | b'"', rest @ ..] = header[at..].strip_prefix(key.as_bytes())? else {
            return None;
        };
        let rest = rest.trim_ascii_start().strip_prefix(b":")?;
        let start = header.len() - rest.len() + rest.iter().position(u8::is_ascii_alphanumeric)?;
        Some(start..start + header[start..].iter().position(|c| !c.is_ascii_alphanumeric())?)
    })
}
