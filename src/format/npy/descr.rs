//! NumPy's descriptions of element types, to dtypes and back.

use super::literal::Literal;
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Quoted, Result, error};

/// Each dtype that NumPy can load: its kind and size, then the other spellings that it accepts.
const SPELLINGS: &[(DType, &str, &[&str])] = &[
    (DType::Bool, "b1", &["?"]),
    (DType::I8, "i1", &["b"]),
    (DType::I16, "i2", &["h"]),
    (DType::I32, "i4", &["i"]),
    (DType::I64, "i8", &["q", "l", "int"]),
    (DType::U8, "u1", &["B"]),
    (DType::U16, "u2", &["H"]),
    (DType::U32, "u4", &["I"]),
    (DType::U64, "u8", &["Q", "L", "uint"]),
    (DType::F16, "f2", &["e", "half"]),
    (DType::F32, "f4", &["f", "single"]),
    (DType::F64, "f8", &["d", "double", "float"]),
    (DType::C64, "c8", &["F"]),
    (DType::C128, "c16", &["D", "complex"]),
];

/// Reads a type string such as `<f4`. Strings, dates and long doubles are opaque.
pub(crate) fn parse_type_string(text: &str) -> Result<(DType, ByteOrder)> {
    let (order, code) = match text.split_at_checked(1) {
        Some(("<", code)) => (Some(ByteOrder::Little), code),
        Some((">", code)) => (Some(ByteOrder::Big), code),
        Some(("|" | "=", code)) => (None, code),
        _ => (None, text),
    };
    let known = SPELLINGS.iter().find(|(_, usual, other)| code == *usual || other.contains(&code));
    let named = || {
        let whole_bytes = DType::ALL.iter().filter(|dtype| dtype.size().is_some());
        whole_bytes.copied().find(|dtype| dtype.numpy_name() == Some(code))
    };
    let dtype = match (code, known.map(|&(dtype, ..)| dtype).or_else(named)) {
        (_, Some(dtype)) => dtype,
        // This is how ml_dtypes saves these two. True void has no byte order.
        ("V2", _) if order.is_some() => DType::BF16,
        ("f1", _) => DType::F8E5M2,
        ("O" | "O4" | "O8" | "object", _) => return Err(holds_objects()),
        _ => DType::Opaque(opaque_size(code).ok_or_else(|| unknown(text))?),
    };
    let order = order.unwrap_or(ByteOrder::NATIVE);
    Ok((dtype, if dtype.has_byte_order() { order } else { ByteOrder::Little }))
}

/// The type string that NumPy loads and that reads back as `dtype`, if there is one.
pub(crate) fn type_string(dtype: DType, order: ByteOrder) -> Option<String> {
    let code = match dtype {
        DType::Opaque(size) => return Some(format!("|V{size}")),
        DType::BF16 => "V2",
        _ => SPELLINGS.iter().find(|(known, ..)| *known == dtype)?.1,
    };
    let order = match order {
        _ if !dtype.has_byte_order() => '|',
        ByteOrder::Little => '<',
        ByteOrder::Big => '>',
    };
    Some(format!("{order}{code}"))
}

/// Refuses an array of Python objects that has no arrays of numbers among them.
pub(crate) fn holds_objects() -> Error {
    error!(
        Unsupported,
        "the array holds Python objects, which NumPy saves as a pickle, and no arrays of numbers \
         can be read from them; save it with a numeric or fixed-size dtype instead"
    )
}

/// Reports a dtype that has no [`type_string`].
pub(super) fn cannot_hold(dtype: DType) -> Error {
    let home = if dtype.kind() == DTypeKind::Quantized { "GGUF" } else { "safetensors" };
    error!(
        Unsupported,
        "npy and npz have no name for {dtype} that NumPy reads; {home} can hold it, or convert it \
         to f32"
    )
}

/// Reads the `descr` of a header: a type string, a list of fields, or a type with a shape.
pub(super) fn parse_descr(descr: &Literal<'_>) -> Result<(DType, ByteOrder)> {
    match descr.text() {
        Some(text) if !text.contains(',') => parse_type_string(text),
        _ => {
            let size = u32::try_from(item_size(descr)?);
            let size = size.map_err(|_| error!(Unsupported, "one element takes 4 GiB or more"))?;
            Ok((DType::Opaque(size), ByteOrder::Little))
        }
    }
}

/// The bytes of one element, saturating.
fn item_size(descr: &Literal<'_>) -> Result<u64> {
    let refused = || unknown(&descr.to_string());
    let sum = |total: u64, size: Result<u64>| Ok(total.saturating_add(size?));
    let repeated = |item, shape: &Literal<'_>| {
        let count = match *shape {
            Literal::Int(count) => count,
            _ => (shape.shape().ok_or_else(refused)?.iter())
                .fold(1, |count: u64, &len| count.saturating_mul(len as u64)),
        };
        Ok(item_size(item)?.saturating_mul(count))
    };
    let field_size = |field| match field {
        &Literal::Tuple(ref parts) | &Literal::List(ref parts) => match &parts[..] {
            [_name, item] => item_size(item),
            [_name, item, shape] => repeated(item, shape),
            _ => Err(refused()),
        },
        _ => Err(refused()),
    };
    match (descr, descr.text()) {
        (_, Some(text)) => (text.split(',').map(str::trim))
            .map(|part| Ok(parse_type_string(part)?.0.block_bytes() as u64))
            .try_fold(0, sum),
        (Literal::List(fields), _) => fields.iter().map(field_size).try_fold(0, sum),
        (Literal::Tuple(parts), _) if parts.len() == 2 => repeated(&parts[0], &parts[1]),
        _ => Err(refused()),
    }
}

fn opaque_size(code: &str) -> Option<u32> {
    let (base, unit) = code.split_once('[').map_or((code, None), |(base, unit)| (base, Some(unit)));
    if ["M8", "m8", "datetime64", "timedelta64"].contains(&base) {
        return unit.is_none_or(|unit| unit.ends_with(']')).then_some(8);
    }
    let (kind, count) = code.split_at_checked(1)?;
    match (kind, count.parse::<u32>().ok()?) {
        ("S" | "a" | "V", bytes) | ("f", bytes @ (12 | 16)) | ("c", bytes @ (4 | 24 | 32)) => {
            Some(bytes)
        }
        ("U", characters) => characters.checked_mul(4),
        _ => None,
    }
}

fn unknown(descr: &str) -> Error {
    error!(Malformed, "{} is not a NumPy element type", Quoted(descr))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::limits::Limits;

    fn dtype_of(descr: &str) -> Result<DType> {
        Ok(parse_descr(&Literal::parse(descr, &Limits::default())?)?.0)
    }

    #[test]
    fn every_type_string_reads_back() {
        let mut named = 0;
        for &dtype in DType::ALL.iter().chain(&[DType::Opaque(2), DType::Opaque(0)]) {
            for order in [ByteOrder::Little, ByteOrder::Big] {
                let Some(text) = type_string(dtype, order) else { continue };
                let order = if dtype.has_byte_order() { order } else { ByteOrder::Little };
                assert_eq!(parse_type_string(&text).unwrap(), (dtype, order), "{text}");
                named += 1;
            }
        }
        assert_eq!(named, 2 * 17);
    }

    #[test]
    fn sizes_are_numpys() {
        for (descr, dtype) in [
            ("'b'", DType::I8),
            ("'<b1'", DType::Bool),
            ("'float32'", DType::F32),
            ("'<f1'", DType::F8E5M2),
            ("'<f16'", DType::Opaque(16)),
            ("'>U3'", DType::Opaque(12)),
            ("'<m8[25s]'", DType::Opaque(8)),
            ("'i4,f8'", DType::Opaque(12)),
            ("[]", DType::Opaque(0)),
            (
                "[(('t', 'a'), '<i2', (2, 3)), ('', '|V4'), ('b', [('c', '|S5')])]",
                DType::Opaque(21),
            ),
        ] {
            assert_eq!(dtype_of(descr).unwrap(), dtype, "{descr}");
        }
    }

    #[test]
    fn objects_and_nonsense_are_refused() {
        for descr in ["'|O'", "[('a', '<i4'), ('b', [('c', '|O8')])]"] {
            assert!(dtype_of(descr).unwrap_err().to_string().contains("pickle"));
        }
        for descr in ["''", "'<i3'", "'é'", "'<M8[s'", "'<U4000000000'", "7", "[('a',)]"] {
            assert_eq!(dtype_of(descr).unwrap_err().kind(), ErrorKind::Malformed, "{descr}");
        }
        let huge = "[('a', '<i8', (4294967295, 4294967295, 4294967295)), ('b', '<i8')]";
        assert_eq!(dtype_of(huge).unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
