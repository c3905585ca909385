//! Element types: their names, their sizes and the Rust types that stand for them.

mod element;
pub(crate) mod small_float;

use std::fmt;
use std::str::FromStr;

pub use element::{C64, C128, Element};
pub use small_float::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0};

use crate::error::{Error, Quoted, Result, bail, error, suggest};

/// The order of the bytes within an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ByteOrder {
    /// Least significant byte first.
    Little,
    /// Most significant byte first.
    Big,
}

impl ByteOrder {
    /// The order of the machine that this was compiled for.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

/// The family that a [`DType`] belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DTypeKind {
    /// True or false.
    Bool,
    /// Unsigned integers.
    Unsigned,
    /// Signed integers.
    Signed,
    /// Real floating-point numbers of any width.
    Float,
    /// Pairs of floating-point numbers.
    Complex,
    /// ggml blocks, whose elements share scales.
    Quantized,
    /// Fixed-size elements that this crate does not interpret.
    Opaque,
}

struct Facts {
    name: &'static str,
    numpy_name: Option<&'static str>,
    kind: DTypeKind,
    block_elements: usize,
    block_bytes: usize,
}

macro_rules! dtypes {
    ($($variant:ident: $kind:ident, $elements:literal in $bytes:literal, $name:literal $(or $numpy:literal)?;)+) => {
        /// The type of a tensor's elements.
        ///
        /// Elements are stored in blocks of [`block_elements`](Self::block_elements), each
        /// [`block_bytes`](Self::block_bytes) long. For ordinary types a block is one element.
        ///
        /// ```
        /// use tensorfile::DType;
        ///
        /// assert_eq!("bfloat16".parse::<DType>()?, DType::BF16);
        /// assert_eq!(DType::BF16.to_string(), "bf16");
        /// assert_eq!(DType::Q4K.byte_len(512)?, 288);
        /// # Ok::<(), tensorfile::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(
                #[doc = concat!("`", $name, "`", $(", or `", $numpy, "`",)? ": ", $elements, " in ", $bytes, " byte(s).")]
                $variant,
            )+
            /// Elements of this many bytes that are not interpreted: records, strings, dates.
            Opaque(u32),
        }

        impl DType {
            /// Every type but [`Opaque`](Self::Opaque).
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            #[inline]
            const fn facts(self) -> Facts {
                match self {
                    $(Self::$variant => Facts {
                        name: $name,
                        numpy_name: [$(Some($numpy),)? None][0],
                        kind: DTypeKind::$kind,
                        block_elements: $elements,
                        block_bytes: $bytes,
                    },)+
                    Self::Opaque(bytes) => Facts {
                        name: "opaque",
                        numpy_name: None,
                        kind: DTypeKind::Opaque,
                        block_elements: 1,
                        block_bytes: bytes as usize,
                    },
                }
            }
        }
    };
}

dtypes! {
    F32: Float, 1 in 4, "f32" or "float32";
    F16: Float, 1 in 2, "f16" or "float16";
    BF16: Float, 1 in 2, "bf16" or "bfloat16";
    F64: Float, 1 in 8, "f64" or "float64";
    I8: Signed, 1 in 1, "i8" or "int8";
    I16: Signed, 1 in 2, "i16" or "int16";
    I32: Signed, 1 in 4, "i32" or "int32";
    I64: Signed, 1 in 8, "i64" or "int64";
    U8: Unsigned, 1 in 1, "u8" or "uint8";
    U16: Unsigned, 1 in 2, "u16" or "uint16";
    U32: Unsigned, 1 in 4, "u32" or "uint32";
    U64: Unsigned, 1 in 8, "u64" or "uint64";
    Bool: Bool, 1 in 1, "bool" or "bool";
    C64: Complex, 1 in 8, "c64" or "complex64";
    C128: Complex, 1 in 16, "c128" or "complex128";
    F8E4M3: Float, 1 in 1, "f8_e4m3" or "float8_e4m3fn";
    F8E5M2: Float, 1 in 1, "f8_e5m2" or "float8_e5m2";
    F8E4M3Fnuz: Float, 1 in 1, "f8_e4m3fnuz" or "float8_e4m3fnuz";
    F8E5M2Fnuz: Float, 1 in 1, "f8_e5m2fnuz" or "float8_e5m2fnuz";
    F8E8M0: Float, 1 in 1, "f8_e8m0" or "float8_e8m0fnu";
    F6E2M3: Float, 4 in 3, "f6_e2m3" or "float6_e2m3fn";
    F6E3M2: Float, 4 in 3, "f6_e3m2" or "float6_e3m2fn";
    F4: Float, 2 in 1, "f4" or "float4_e2m1fn";
    Q1_0: Quantized, 128 in 18, "q1_0";
    Q2_0: Quantized, 64 in 18, "q2_0";
    Q4_0: Quantized, 32 in 18, "q4_0";
    Q4_1: Quantized, 32 in 20, "q4_1";
    Q5_0: Quantized, 32 in 22, "q5_0";
    Q5_1: Quantized, 32 in 24, "q5_1";
    Q8_0: Quantized, 32 in 34, "q8_0";
    Q8_1: Quantized, 32 in 36, "q8_1";
    Q2K: Quantized, 256 in 84, "q2_k";
    Q3K: Quantized, 256 in 110, "q3_k";
    Q4K: Quantized, 256 in 144, "q4_k";
    Q5K: Quantized, 256 in 176, "q5_k";
    Q6K: Quantized, 256 in 210, "q6_k";
    Q8K: Quantized, 256 in 292, "q8_k";
    IQ1S: Quantized, 256 in 50, "iq1_s";
    IQ1M: Quantized, 256 in 56, "iq1_m";
    IQ2XXS: Quantized, 256 in 66, "iq2_xxs";
    IQ2XS: Quantized, 256 in 74, "iq2_xs";
    IQ2S: Quantized, 256 in 82, "iq2_s";
    IQ3XXS: Quantized, 256 in 98, "iq3_xxs";
    IQ3S: Quantized, 256 in 110, "iq3_s";
    IQ4NL: Quantized, 32 in 18, "iq4_nl";
    IQ4XS: Quantized, 256 in 136, "iq4_xs";
    TQ1_0: Quantized, 256 in 54, "tq1_0";
    TQ2_0: Quantized, 256 in 66, "tq2_0";
    MXFP4: Quantized, 32 in 17, "mxfp4";
    NVFP4: Quantized, 64 in 36, "nvfp4";
}

/// Older spellings that NumPy and PyTorch agree on, and PyTorch's own.
const NICKNAMES: &[(&str, DType)] = &[
    ("half", DType::F16),
    ("double", DType::F64),
    ("short", DType::I16),
    ("long", DType::I64),
    ("cdouble", DType::C128),
    ("float4_e2m1fn_x2", DType::F4),
];

impl DType {
    /// The safetensors or ggml name in lower case. `Display` adds the size of an opaque type.
    pub const fn name(self) -> &'static str {
        self.facts().name
    }

    /// The name in NumPy or `ml_dtypes`, if it has one there.
    pub const fn numpy_name(self) -> Option<&'static str> {
        self.facts().numpy_name
    }

    /// The family of this type.
    #[inline]
    pub const fn kind(self) -> DTypeKind {
        self.facts().kind
    }

    /// How many elements are stored together.
    #[inline]
    pub const fn block_elements(self) -> usize {
        self.facts().block_elements
    }

    /// How many bytes a block takes.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.facts().block_bytes
    }

    /// The bytes of one element, or `None` for packed and quantized types, which have no size.
    #[inline]
    pub const fn size(self) -> Option<usize> {
        if self.block_elements() == 1 { Some(self.block_bytes()) } else { None }
    }

    /// The bytes that so many elements take. Fails if they end inside a block, or overflow.
    #[inline]
    pub fn byte_len(self, elements: usize) -> Result<u64> {
        let blocks = match self.block_elements() {
            1 => elements,
            block if elements.is_multiple_of(block) => elements / block,
            block => bail!(
                ShapeMismatch,
                "{elements} elements would split a block: {self} is stored in blocks of {block}"
            ),
        };
        (blocks as u64)
            .checked_mul(self.block_bytes() as u64)
            .ok_or_else(|| error!(ShapeMismatch, "{elements} {self} elements overflow 64 bits"))
    }

    /// Whether the order of bytes can matter to this type. Opaque bytes are never reordered.
    pub(crate) const fn has_byte_order(self) -> bool {
        match self {
            Self::Opaque(_) | Self::F6E2M3 | Self::F6E3M2 | Self::MXFP4 | Self::NVFP4 => false,
            _ => self.block_bytes() > 1,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Opaque(bytes) => f.pad(&format!("opaque{bytes}")),
            _ => f.pad(self.name()),
        }
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads our names, NumPy's and PyTorch's, in any case.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        let name = ["torch.", "numpy.", "np."].iter().find_map(|module| lower.strip_prefix(module));
        let name = name.unwrap_or(&lower);
        if let Some(bytes) = name.strip_prefix("opaque").and_then(|size| size.parse().ok()) {
            return Ok(Self::Opaque(bytes));
        }
        let short = Self::ALL.iter().map(|&dtype| (dtype.name(), dtype));
        let long = Self::ALL.iter().filter_map(|&dtype| Some((dtype.numpy_name()?, dtype)));
        let names = short.chain(long).chain(NICKNAMES.iter().copied());
        match names.clone().find(|&(known, _)| known == name) {
            Some((_, dtype)) => Ok(dtype),
            None => {
                let advice = suggest(name, names.map(|(known, _)| known));
                bail!(InvalidInput, "no dtype is called {}; {advice}", Quoted(text))
            }
        }
    }
}

/// The number of elements in `shape`.
///
/// As in NumPy, the axes that are not empty must multiply to something addressable even when
/// another is empty, so that no reordering of axes can overflow.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    let nonzero = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)));
    match nonzero.filter(|&count| isize::try_from(count).is_ok()) {
        Some(_) if shape.contains(&0) => Ok(0),
        Some(count) => Ok(count),
        None => bail!(ShapeMismatch, "shape {shape:?} has more elements than can be addressed"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_parses_back() {
        for &dtype in DType::ALL.iter().chain(&[DType::Opaque(12)]) {
            assert_eq!(dtype.to_string().to_uppercase().parse::<DType>().unwrap(), dtype);
            if let Some(long) = dtype.numpy_name() {
                assert_eq!(format!("torch.{long}").parse::<DType>().unwrap(), dtype);
            }
        }
    }

    #[test]
    fn an_unknown_name_suggests_the_nearest() {
        let error = "flaot32".parse::<DType>().unwrap_err().to_string();
        assert_eq!(error, r#"no dtype is called "flaot32"; did you mean "float32"?"#);
    }

    #[test]
    fn lengths_count_whole_blocks() {
        assert_eq!(DType::F4.byte_len(6).unwrap(), 3);
        assert_eq!(DType::F6E2M3.byte_len(8).unwrap(), 6);
        assert!(DType::F4.byte_len(3).is_err());
        assert!(element_count(&[usize::MAX, 0, 2]).is_err());
    }
}
