//! NumPy arrays and scalars, which lie in the pickle itself.

use half::f16;

use super::inline::{self, Inline, short_bytes};
use super::pickle::{Items, Kind, Object, Record};
use super::storage::{View, axes};
use crate::dtype::{ByteOrder, DType, DTypeKind, element_count};
use crate::error::{Quoted, Result, bail, error};
use crate::format::Value;
use crate::format::npy::parse_type_string;
use crate::limits::Limits;

/// Reads `record` as an array, or gives `None` if it is something else or holds Python objects.
pub fn array(record: Record<'_>, inline: &Inline<'_>, limits: &Limits) -> Option<Result<View>> {
    let parts = match function(record) {
        _ if objects(record).is_some() => return None,
        _ if is_array(record) => Parts::from_state(record),
        Some("_frombuffer") => Parts::from_buffer(record),
        Some("_mareconstruct") => {
            return Some(Err(error!(Unsupported, "masked NumPy arrays cannot be read")));
        }
        _ => return None,
    };
    let unknown = || error!(Unsupported, "it is a NumPy array that is pickled in an unknown way");
    Some(parts.ok_or_else(unknown).and_then(|parts| parts.view(inline, limits)))
}

/// Whether `record` makes an empty array and gives it a state. dill and JAX have a function of their
/// own do that, and pass it NumPy's function, the arguments for it, and the state.
pub fn is_array(record: Record<'_>) -> bool {
    let is_it = |object| in_numpy(object) == Some("_reconstruct");
    is_it(record.callee) || record.args.get(0).is_some_and(is_it)
}

/// The attributes that were set on an array, which dill keeps.
pub fn attributes(record: Record<'_>) -> Option<Object<'_>> {
    let is_dill = record.callee.global()?.1 == "_create_array" && is_array(record);
    record.args.get(3).filter(|_| is_dill)
}

/// What stands for an array's elements.
pub fn data(record: Record<'_>) -> Option<Object<'_>> {
    Parts::from_state(record).map(|parts| parts.data)
}

/// The flat list of what an array of Python objects holds.
pub fn objects(record: Record<'_>) -> Option<Object<'_>> {
    data(record).filter(|data| data.sequence().is_some())
}

/// What an array of objects with no axes holds. `numpy.save` makes one around a dict.
pub fn lone_object(array: Object<'_>) -> Option<Object<'_>> {
    let Parts { shape, data, .. } = Parts::from_state(array.record()?)?;
    data.sequence()?.get(0).filter(|_| shape.sequence().is_some_and(Items::is_empty))
}

/// Whether a record that is no array of ours seems to be one of some other library: it holds bytes,
/// and either a dtype or a telling name. Looks at a bounded number of objects.
pub fn is_foreign_array(record: Record<'_>) -> bool {
    const MOST_OBJECTS: usize = 64;
    fn parts(object: Object<'_>) -> impl Iterator<Item = Object<'_>> {
        let items = match object.kind() {
            Kind::Sequence(items) | Kind::Dict(items) => Some(items),
            // A buffer is a call with bytes, but so is a date.
            Kind::Record(Record { callee, args, .. }) if args.len() == 1 => {
                callee.global().filter(|(module, _)| *module != "datetime").map(|_| args)
            }
            _ => None,
        };
        items.into_iter().flat_map(Items::iter)
    }
    let class = match record.callee.global() {
        Some(("copyreg" | "copy_reg", _)) => record.args.get(0).and_then(Object::global),
        class => class,
    };
    let (module, name) = class.unwrap_or_default();
    let is_known = is_array(record) || function(record) == Some("scalar");
    if is_known || matches!(module, "builtins" | "__builtin__") {
        return false;
    }
    let endings = ["Array", "array", "array_reconstructor", "Tensor", "tensor", "frombuffer"];
    let is_named = endings.iter().any(|it| name.ends_with(it)) || module.starts_with("PIL.");
    let own = || {
        let state = record.state.into_iter().flat_map(|state| parts(state).chain([state]));
        record.args.iter().chain(state).take(MOST_OBJECTS)
    };
    let is_dtype = |it: Object<'_>| it.record().and_then(function) == Some("dtype");
    if !is_named && !own().any(is_dtype) {
        return false;
    }
    let (mut found, mut next): (Vec<_>, _) = (own().collect(), 0);
    while let Some(&object) = found.get(next) {
        found.extend(parts(object).take(MOST_OBJECTS - found.len()));
        next += 1;
    }
    found.into_iter().any(inline::is_bytes)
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
    in_numpy(record.callee)
}

fn in_numpy(object: Object<'_>) -> Option<&str> {
    let (module, name) = object.global()?;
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
        let state = if function(record).is_some() { record.state } else { record.args.get(2) };
        let state = state.filter(|_| is_array(record))?;
        let [_version, shape, descr, is_fortran, data] = state.sequence()?.first()?;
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

    fn view(self, inline: &Inline<'_>, limits: &Limits) -> Result<View> {
        let (code, byte_order) = code_and_order(self.descr).unwrap_or(("", ByteOrder::Little));
        let Some(dtype) = dtype(code) else {
            bail!(Unsupported, "it is a NumPy array of {}, which is not a number", Quoted(code));
        };
        let Some(bytes) = inline.find(self.data) else {
            bail!(Unsupported, "it is a NumPy array whose elements are not given as bytes");
        };
        let len = bytes.range.end - bytes.range.start;
        let mut shape = axes(self.shape, limits)?;
        let needed = element_count(&shape).and_then(|elements| dtype.byte_len(elements));
        if needed.ok() != Some(len) {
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
        let stored = inline.view(bytes, dtype, shape);
        let transposed = |axes: &[usize]| transposition.iter().map(|&axis| axes[axis]).collect();
        let (shape, strides) = (transposed(&stored.shape), transposed(&stored.strides));
        Ok(View { byte_order, shape, strides, ..stored })
    }
}

/// A dtype's code, such as `f8`, and its byte order.
fn code_and_order(descr: Object<'_>) -> Option<(&str, ByteOrder)> {
    let descr = descr.record()?;
    let is_big = descr.state?.sequence()?.get(1)?.text()? == ">";
    // The types of ml_dtypes, such as bfloat16, are given as their classes.
    let code = descr.args.get(0)?;
    let class = || code.global().filter(|(module, _)| module.starts_with("ml_dtypes"));
    Some((
        code.text().or_else(|| Some(class()?.1))?,
        if is_big { ByteOrder::Big } else { ByteOrder::Little },
    ))
}

fn dtype(code: &str) -> Option<DType> {
    parse_type_string(code).ok().map(|it| it.0).filter(|dtype| dtype.kind() != DTypeKind::Opaque)
}
