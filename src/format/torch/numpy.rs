//! NumPy arrays and scalars, which lie in the pickle itself.

use std::borrow::Cow;

use half::f16;

use super::latin1::{self, Pool};
use super::pickle::{Graph, Object, Record};
use super::storage::{Container, View, axes};
use crate::dtype::{ByteOrder, DType, DTypeKind, element_count};
use crate::error::{Quoted, Result, bail, error};
use crate::format::Value;
use crate::format::npy::parse_type_string;
use crate::limits::Limits;

/// The most bytes of a scalar that are decoded. Only text comes near it.
const LONGEST_SCALAR: usize = 1024;

/// Reads `record` as an array, or gives `None` if it is something else or holds Python objects.
pub fn array(
    record: Record<'_>,
    container: &Container<'_>,
    limits: &Limits,
) -> Option<Result<View>> {
    let read = |parts: Option<Parts<'_>>| match parts {
        Some(parts) => parts.view(container, limits),
        None => bail!(Unsupported, "it is a NumPy array that is pickled in an unknown way"),
    };
    match function(record)? {
        "_reconstruct" if objects(record).is_some() => None,
        "_reconstruct" => Some(read(Parts::from_state(record))),
        "_frombuffer" => Some(read(Parts::from_buffer(record))),
        "_mareconstruct" => Some(Err(error!(Unsupported, "masked NumPy arrays cannot be read"))),
        _ => None,
    }
}

/// Decodes the elements of the arrays that a pickle of protocol 0 to 2 holds as text.
pub fn arrays_in_text(graph: &Graph) -> Result<Pool> {
    let arrays = graph.records().filter(|&record| function(record) == Some("_reconstruct"));
    Pool::of(arrays.filter_map(Parts::from_state).map(|parts| parts.data))
}

/// The flat list of what an array of Python objects holds.
pub fn objects(record: Record<'_>) -> Option<Object<'_>> {
    let data = Parts::from_state(record)?.data;
    (function(record)? == "_reconstruct" && data.sequence().is_some()).then_some(data)
}

/// The value of a scalar that is a real number, a boolean or text.
pub fn scalar(record: Record<'_>) -> Option<Value> {
    let [descr, data] = record.args.first().filter(|_| function(record) == Some("scalar"))?;
    let (code, byte_order) = code_and_order(descr)?;
    let bytes = short_bytes(data)?;
    let unsigned = |bytes: &[u8]| {
        let shift_in = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        match byte_order {
            ByteOrder::Big => bytes.iter().fold(0, shift_in),
            ByteOrder::Little => bytes.iter().rev().fold(0, shift_in),
        }
    };
    if code.starts_with('U') {
        let text = bytes.chunks(4).map(|unit| char::from_u32(unsigned(unit) as u32));
        return Some(text.collect::<Option<String>>()?.trim_end_matches('\0').into());
    }
    let bits = unsigned(&bytes);
    Some(match dtype(code).filter(|dtype| dtype.block_bytes() == bytes.len())? {
        DType::Bool => Value::Bool(bits != 0),
        DType::U8 => Value::U8(bits as u8),
        DType::I8 => Value::I8(bits as i8),
        DType::U16 => Value::U16(bits as u16),
        DType::I16 => Value::I16(bits as i16),
        DType::U32 => Value::U32(bits as u32),
        DType::I32 => Value::I32(bits as i32),
        DType::U64 => Value::U64(bits),
        DType::I64 => Value::I64(bits as i64),
        DType::F16 => Value::F32(f16::from_bits(bits as u16).into()),
        DType::F32 => Value::F32(f32::from_bits(bits as u32)),
        DType::F64 => Value::F64(f64::from_bits(bits)),
        _ => return None,
    })
}

/// The name of a dtype of numbers, such as `float32`.
pub fn dtype_name(descr: Record<'_>) -> Option<String> {
    dtype(descr.args.get(0)?.text()?)?.numpy_name().map(str::to_owned)
}

/// The name of what made `record`, if that is in NumPy, whose inner modules have moved about.
pub fn function(record: Record<'_>) -> Option<&str> {
    let (module, name) = record.callee.global()?;
    (module == "numpy" || module.starts_with("numpy.")).then_some(name)
}

struct Parts<'g> {
    shape: Object<'g>,
    descr: Object<'g>,
    data: Object<'g>,
    order: Order<'g>,
}

enum Order<'g> {
    RowMajor,
    ColumnMajor,
    /// Row-major in the shape given, and then transposed by these axes.
    Transposed(Object<'g>),
}

impl<'g> Parts<'g> {
    fn from_state(record: Record<'g>) -> Option<Self> {
        let [_version, shape, descr, is_fortran, data] = record.state?.sequence()?.first()?;
        let order = if is_fortran.is_true() { Order::ColumnMajor } else { Order::RowMajor };
        Some(Self { shape, descr, data, order })
    }

    /// The form that protocol 5 uses.
    fn from_buffer(record: Record<'g>) -> Option<Self> {
        let [data, descr, shape, order] = record.args.first()?;
        let order = match order.text()? {
            "C" => Order::RowMajor,
            "F" => Order::ColumnMajor,
            "K" => Order::Transposed(record.args.get(4)?),
            _ => return None,
        };
        Some(Self { shape, descr, data, order })
    }

    fn view(self, container: &Container<'_>, limits: &Limits) -> Result<View> {
        let (code, byte_order) = code_and_order(self.descr).unwrap_or(("", ByteOrder::Little));
        let Some(dtype) = dtype(code) else {
            bail!(Unsupported, "it is a NumPy array of {}, which is not a number", Quoted(code));
        };
        let ((skip, len), extracted) = match (self.data.bytes(), container.arrays.find(self.data)) {
            (Some((bytes, offset)), _) => ((offset, bytes.len()), None),
            (_, Some(place)) => (place, Some(container.arrays.bytes.clone())),
            _ if latin1::is_empty(self.data) => ((0, 0), None),
            _ => bail!(Unsupported, "it is a NumPy array whose elements are not given as bytes"),
        };
        let mut shape = axes(self.shape, limits)?;
        let needed = element_count(&shape).and_then(|elements| dtype.byte_len(elements));
        if needed.ok() != Some(len as u64) {
            bail!(Malformed, "{dtype} {shape:?} is given {len} bytes");
        }

        let stored_axes: Vec<usize> = (0..shape.len()).collect();
        let transposition = match self.order {
            Order::RowMajor => stored_axes.clone(),
            Order::ColumnMajor => {
                shape.reverse();
                stored_axes.iter().rev().copied().collect()
            }
            Order::Transposed(order) => axes(order, limits)?,
        };
        let mut sorted = transposition.clone();
        sorted.sort_unstable();
        if sorted != stored_axes {
            bail!(Malformed, "{shape:?} cannot be transposed by {transposition:?}");
        }
        let stored = View::new(container.pickle.clone(), dtype, shape);
        let transposed = |axes: &[usize]| transposition.iter().map(|&axis| axes[axis]).collect();
        let (shape, strides) = (transposed(&stored.shape), transposed(&stored.strides));
        Ok(View { byte_order, skip, shape, strides, extracted, ..stored })
    }
}

/// A dtype's code, such as `f8`, and its byte order.
fn code_and_order(descr: Object<'_>) -> Option<(&str, ByteOrder)> {
    let descr = descr.record()?;
    let is_big = descr.state?.sequence()?.get(1)?.text()? == ">";
    Some((descr.args.get(0)?.text()?, if is_big { ByteOrder::Big } else { ByteOrder::Little }))
}

fn dtype(code: &str) -> Option<DType> {
    parse_type_string(code).ok().map(|it| it.0).filter(|dtype| dtype.kind() != DTypeKind::Opaque)
}

fn short_bytes(object: Object<'_>) -> Option<Cow<'_, [u8]>> {
    if let Some((bytes, _)) = object.bytes() {
        return (bytes.len() <= LONGEST_SCALAR).then_some(bytes.into());
    }
    let text = latin1::text(object)?.text().filter(|text| text.len() <= LONGEST_SCALAR)?;
    latin1::bytes(text)
}
