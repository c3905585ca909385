//! A `TensorProto`: its type, its shape, and where its elements are.

use std::ops::Range;
use std::sync::Arc;

use super::protobuf::{Field, Numbers, Scalar};
use super::{Message, Parser, Repeated};
use crate::dtype::{DType, element_count};
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::format::{Computed, Formula, Operand, Placement};
use crate::limits::within;
use crate::storage::addressable;

pub(super) struct Stored {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub data: Data,
}

pub(super) enum Data {
    Inline(Range<u64>, Option<Placement>),
    External { file: String, offset: u64 },
}

#[derive(Default)]
struct Fields {
    data_type: i64,
    is_segment: bool,
    is_external: bool,
    raw_data: Option<Range<u64>>,
}

impl Parser<'_> {
    /// The tensor's name, and the tensor or why it cannot be had.
    pub(super) fn tensor(&mut self, message: Message) -> Result<(Option<Field>, Result<Stored>)> {
        let (mut rest, mut name, mut fields) = (message.clone(), None, Fields::default());
        while let Some(field) = self.reader.field(&mut rest)? {
            match field.number {
                2 => fields.data_type = field.integer()?,
                3 => fields.is_segment = true,
                8 => name = Some(field),
                9 => fields.raw_data = Some(field.content()?),
                14 => fields.is_external = field.integer()? == 1,
                _ => {}
            }
        }
        Ok((name, self.stored(message, fields)))
    }

    fn stored(&mut self, message: Message, fields: Fields) -> Result<Stored> {
        let (dtype, shape) = (dtype(fields.data_type)?, self.shape(&message)?);
        if fields.is_segment {
            bail!(Unsupported, "it is only a segment of a tensor");
        }
        let recast = |kind, error: Error| Error::new(kind, error.message());
        let elements = element_count(&shape).map_err(|e| recast(ErrorKind::Malformed, e))?;
        // ONNX pads the last block of a packed type, and we cannot.
        let is_padded = !elements.is_multiple_of(dtype.block_elements());
        let kind = if is_padded { ErrorKind::Unsupported } else { ErrorKind::Malformed };
        let needed = dtype.byte_len(elements).map_err(|error| recast(kind, error))?;

        let (data, len) = match fields.raw_data {
            _ if fields.is_external => self.external_data(message)?,
            Some(raw) => (Data::Inline(raw.clone(), None), Some(raw.end - raw.start)),
            None => {
                let field = Repeated { number: typed_field(dtype), dtype };
                (self.typed_data(message, field, elements)?, None)
            }
        };
        if let Some(len) = len.filter(|&len| len != needed) {
            bail!(Malformed, "it has {len} bytes, but {dtype} {shape:?} needs {needed}");
        }
        Ok(Stored { dtype, shape, data })
    }

    fn shape(&mut self, message: &Message) -> Result<Vec<usize>> {
        let (limits, mut at, mut shape) = (self.limits, Numbers::of(message), Vec::new());
        while let Some(len) = self.reader.next(&mut at, 1, Scalar::Varint)? {
            within!(limits.rank, shape.len() + 1, "axes")?;
            self.keep(size_of::<u64>() as u64)?;
            let axis = usize::try_from(len as i64);
            shape.push(axis.map_err(|_| error!(Malformed, "an axis has length {}", len as i64))?);
        }
        Ok(shape)
    }

    /// With its length, if that is given.
    fn external_data(&mut self, mut rest: Message) -> Result<(Data, Option<u64>)> {
        let (mut file, mut offset, mut len) = (String::new(), 0, None);
        while let Some(field) = self.reader.field(&mut rest)? {
            if field.number != 13 {
                continue;
            }
            let [key, value] = self.pair(&field)?;
            let (key, value) = (self.text(key.as_ref())?, self.text(value.as_ref())?);
            let number = || {
                let why =
                    |_| error!(Malformed, "its {key}, {}, is no count of bytes", Quoted(&value));
                value.parse::<u64>().map_err(why)
            };
            match &*key {
                "offset" => offset = number()?,
                "length" => len = Some(number()?),
                "location" => file = value,
                _ => {}
            }
        }
        if file.is_empty() {
            bail!(Malformed, "its data is external, but has no location");
        }
        Ok((Data::External { file, offset }, len))
    }

    /// Finds the elements in a typed field. Varints are not counted until they are read.
    pub(super) fn typed_data(
        &mut self,
        message: Message,
        field: Repeated,
        elements: usize,
    ) -> Result<Data> {
        let (mut rest, mut span, mut len) = (message.clone(), None::<Range<u64>>, 0);
        while let Some(found) = self.reader.field(&mut rest)? {
            if found.number == field.number {
                let run = found.numbers(field.scalar())?;
                len += run.end - run.start;
                span = Some(span.map_or(run.start, |span| span.start)..run.end);
            }
        }
        let (count, (least, most)) = (field.count(elements), field.scalar().sizes());
        if !(count.saturating_mul(least)..=count.saturating_mul(most)).contains(&len) {
            bail!(Malformed, "it has {len} bytes of data, but its shape needs {count} numbers");
        }
        // One run of floats is just what raw data would be.
        let span = span.filter(|_| len > 0).unwrap_or(message.start..message.start);
        if len == 0 || (least == most && span.end - span.start == len) {
            return Ok(Data::Inline(span, None));
        }
        let (dtype, shape) = (DType::U8, vec![addressable(message.end - message.start)?]);
        let (stored, placement) = (message.clone(), Placement::default());
        let operands = vec![Operand { dtype, shape, stored, placement, crc32: None }];
        self.budget.claim(size_of::<Computed>() + size_of::<Operand>())?;
        let computed = Some(Arc::new(Computed { formula: Formula::Protobuf(field), operands }));
        Ok(Data::Inline(message, Some(Placement { computed, ..Placement::default() })))
    }
}

fn dtype(data_type: i64) -> Result<DType> {
    Ok(match data_type {
        0 => bail!(Malformed, "it has no data type"),
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        8 => return unsupported("string"),
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        14 => DType::C64,
        15 => DType::C128,
        16 => DType::BF16,
        17 => DType::F8E4M3,
        18 => DType::F8E4M3Fnuz,
        19 => DType::F8E5M2,
        20 => DType::F8E5M2Fnuz,
        21 => return unsupported("uint4"),
        22 => return unsupported("int4"),
        23 => DType::F4,
        24 => DType::F8E8M0,
        25 => return unsupported("uint2"),
        26 => return unsupported("int2"),
        27 => DType::F6E2M3,
        28 => DType::F6E3M2,
        _ => return unsupported(&format!("number {data_type}")),
    })
}

/// The field that holds this type when `raw_data` does not.
fn typed_field(dtype: DType) -> u64 {
    match dtype {
        DType::F32 | DType::C64 => 4,
        DType::I64 => 7,
        DType::F64 | DType::C128 => 10,
        DType::U32 | DType::U64 => 11,
        _ => 5,
    }
}

pub(super) fn unsupported<T>(data_type: &str) -> Result<T> {
    bail!(Unsupported, "ONNX's data type {data_type} cannot be read")
}

pub(super) fn sparse<T>() -> Result<T> {
    bail!(Unsupported, "ONNX's sparse tensors cannot be read")
}
