//! What llama.cpp demands of a model beyond the format: the types of keys and of small tensors,
//! and limits on names and axes.

use super::keys::{Count, standard_type};
use crate::dtype::DType;
use crate::error::{Error, Quoted, Result, bail};
use crate::format::{Metadata, TensorSpec, Value, ValueKind};

const ARCHITECTURE: &str = "general.architecture";
const FILE_TYPE: &str = "general.file_type";
const MOST_AXES: usize = 4;
const LONGEST_NAME: usize = 63;

/// Fails if llama.cpp would refuse such a tensor. Image models, which other programs run, have them.
pub(crate) fn check_limits(name: &str, shape: &[usize]) -> Result<()> {
    if name.len() > LONGEST_NAME {
        bail!(Unsupported, "a name in GGUF has at most {LONGEST_NAME} bytes, not {}", name.len());
    }
    if shape.len() > MOST_AXES {
        bail!(Unsupported, "a tensor in GGUF has at most {MOST_AXES} axes, unlike {shape:?}");
    }
    Ok(())
}

/// Whether this is the metadata of a model, and not of mere tensors.
pub(crate) fn is_model(metadata: &Metadata) -> bool {
    metadata.get(ARCHITECTURE).is_some()
}

/// Gives `value` the type that `key` should have in a GGUF file with this `metadata`: the one that
/// it has there, or else the standard one. Readers of GGUF insist on each key's type.
///
/// Text is parsed. It is an error if a number does not fit, or if a standard key is given something
/// of another kind. A value keeps its own type if that is the standard one, or if the key is not
/// standard and the type is not one that plain numbers get (`i32`, `i64`, `u64`, `f64`).
///
/// ```
/// use tensorfile::{Metadata, Value, ops};
///
/// let metadata = Metadata::from_iter([("general.architecture", "llama")]);
/// assert_eq!(ops::gguf_value("llama.block_count", 30.into(), &metadata)?, Value::U32(30));
/// assert!(ops::gguf_value("llama.block_count", (-1).into(), &metadata).is_err());
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn gguf_value(key: &str, value: Value, metadata: &Metadata) -> Result<Value> {
    use ValueKind::{Array, Bool, F64, I32, I64, String, U8, U64};

    let standard = standard_type(key, metadata.get(ARCHITECTURE).and_then(Value::as_str));
    let (given, old) = (Type::of(&value), metadata.get(key).map(Type::of));
    let is_empty = value.as_array().is_some_and(|array| array.is_empty());
    let wanted = match (standard, old) {
        (Some((_, Count::Either)), _) if given == (Type { kind: Bool, is_array: true }) => given,
        (Some((kind, count)), _) => {
            let is_list = || given.is_array || value.as_str().is_some_and(|t| t.starts_with('['));
            let is_array = count == Count::Many || (count == Count::Either && is_list());
            let standard = Type { kind, is_array };
            old.filter(|old| old.is_array == is_array && given != standard).unwrap_or(standard)
        }
        (None, Some(old)) if is_empty || matches!(given.kind, I32 | I64 | U64 | F64 | String) => {
            old
        }
        (None, _) => given,
    };
    match value {
        _ if wanted == given || wanted.kind == Array => Ok(value),
        Value::Bytes(bytes) if wanted == (Type { kind: U8, is_array: true }) => Ok(bytes.into()),
        _ => Value::parse_as(&value.to_string(), wanted.kind, wanted.is_array).or_else(|error| {
            if standard.is_none() && !given.is_numeric_like(wanted) {
                return Ok(value);
            }
            Err(Error::new(error.kind(), format!("key {}: {}", Quoted(key), error.message())))
        }),
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Type {
    /// Of the elements, if it is an array.
    kind: ValueKind,
    is_array: bool,
}

impl Type {
    fn of(value: &Value) -> Self {
        let elements = value.as_array().map(|array| array.element_kind());
        Self { kind: elements.unwrap_or(value.kind()), is_array: elements.is_some() }
    }

    /// Whether both are numbers, or both arrays of numbers.
    fn is_numeric_like(self, other: Self) -> bool {
        let is_number = |kind: ValueKind| kind.size().is_some() && kind != ValueKind::Bool;
        self.is_array == other.is_array && is_number(self.kind) && is_number(other.kind)
    }
}

/// Parses the standard keys of metadata from a format that holds only text, where it can.
pub(crate) fn with_standard_types(metadata: &Metadata) -> Metadata {
    let model =
        Metadata::from_iter(metadata.get(ARCHITECTURE).map(|it| (ARCHITECTURE, it.clone())));
    let typed = |key, value: &Value| match value {
        Value::String(_) => gguf_value(key, value.clone(), &model).ok(),
        _ => None,
    };
    metadata.iter().map(|(key, value)| (key, typed(key, value).unwrap_or(value.clone()))).collect()
}

/// Updates llama.cpp's number for the type that most tensors have, if there is one.
pub(crate) fn set_file_type(metadata: &mut Metadata, float_dtype: DType) {
    match float_dtype {
        _ if metadata.get(FILE_TYPE).is_none() => None,
        DType::F32 => metadata.insert(FILE_TYPE, 0u32),
        DType::F16 => metadata.insert(FILE_TYPE, 1u32),
        DType::BF16 => metadata.insert(FILE_TYPE, 32u32),
        _ => metadata.remove(FILE_TYPE),
    };
}

/// The dtype for a tensor of a model whose floats are converted to `float_dtype`.
///
/// llama.cpp takes 16-bit floats for the operands of matrix products. It aborts on those that it
/// adds, scales by or convolves with, so these stay `f32`, as they do in its own conversions.
pub(crate) fn float_dtype_for(tensor: &TensorSpec, float_dtype: DType) -> DType {
    const ALWAYS_F32: &[&str] = &[
        "altup_correct_coef",
        "altup_predict_coef",
        "bias",
        "ffn_gate_inp",
        "ffn_gate_inp_shexp",
        "position_embd",
        "shortconv",
        "ssm_a",
        "ssm_d",
        "time_mix_decay",
        "time_mix_decay_w1",
        "time_mix_decay_w2",
        "time_mix_first",
        "time_mix_w1",
        "time_mix_w2",
        "token_types",
    ];
    let is_f32 = |part: &str| {
        let stem = part.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        ALWAYS_F32.contains(&part)
            || stem.ends_with("norm")
            || part.starts_with("ssm_conv1d")
            || part.contains("_mix_lerp")
    };
    // Of a name such as `blk.0.shortconv.conv.weight`, the part that says what the tensor is.
    let name = tensor.name.strip_suffix(".weight").unwrap_or(&tensor.name);
    let role = name.strip_suffix(".conv").unwrap_or(name).rsplit('.').next().unwrap_or(name);
    let stays = tensor.shape.len() <= 1 || is_f32(role);
    if stays && matches!(float_dtype, DType::F16 | DType::BF16) { DType::F32 } else { float_dtype }
}
