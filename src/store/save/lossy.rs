//! Conversions that lose more than precision, which get a warning.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::warn::{Warn, few};
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::Result;
use crate::kernel::pool;
use crate::tensor::{Tensor, TensorRef};

/// Warns of what `casts`, each a name, a dtype and another, do to values, as far as names and dtypes
/// tell. `names` are those of the whole model, which may have more tensors.
pub(crate) fn warn_of_casts<'n>(
    casts: impl Iterator<Item = (&'n str, DType, DType)> + Clone,
    names: impl Iterator<Item = &'n str>,
    warn: &mut Warn<'_>,
) {
    let is_integer = |dtype: DType| {
        matches!(dtype.kind(), DTypeKind::Bool | DTypeKind::Signed | DTypeKind::Unsigned)
    };
    let truncated = casts.clone().filter(|&(_, from, to)| is_integer(to) && !is_integer(from));
    if let Some(names) = few(truncated.map(|(name, ..)| name)) {
        warn.loss(format!("the dtype is an integer type, so it truncates the values of {names}"));
    }

    let is_fp8 = |dtype: DType| dtype.kind() == DTypeKind::Float && dtype.size() == Some(1);
    let codes = casts.filter(|&(name, from, to)| from != to && is_fp8(from) && !is_scale(name));
    let mut codes = codes.map(|(name, ..)| name).peekable();
    if codes.peek().is_some() {
        let scales = names.filter(|name| is_scale(name));
        let scaled: HashSet<_> = scales.map(|name| split(name).0).collect();
        let has_scale = |name: &&str| scaled.contains(name) || scaled.contains(split(name).0);
        if let Some(names) = few(codes.filter(has_scale)) {
            warn.loss(format!(
                "fp8 codes are cast without their scales, so they are not the weights: {names}; \
                 `--dequantize` (`dequantize=True`) applies the scales"
            ));
        }
    }
}

/// A name's module, and the rest.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn is_scale(name: &str) -> bool {
    split(name).1.contains("scale")
}

/// Finds out whether a conversion makes finite values infinite, or NaN in a dtype with no infinity.
///
/// It looks at the converted bytes as they pass, and reads the source again only if it saw any.
pub(crate) struct Overflow {
    /// `None` if the conversion cannot overflow.
    dtype: Option<DType>,
    not_finite: usize,
}

impl Overflow {
    pub fn new(from: DType, to: DType) -> Self {
        let is_narrower = match to {
            _ if from == to || to.kind() != DTypeKind::Float => false,
            DType::F64 => false,
            DType::F32 => from == DType::F64,
            DType::BF16 => matches!(from, DType::F32 | DType::F64),
            _ => from.kind() != DTypeKind::Complex,
        };
        Self { dtype: is_narrower.then_some(to), not_finite: 0 }
    }

    /// Takes some of the converted elements, little-endian.
    pub fn see(&mut self, bytes: &[u8]) -> Result<()> {
        self.not_finite += self.dtype.map_or(Ok(0), |dtype| not_finite(dtype, bytes))?;
        Ok(())
    }

    /// Takes what `other` has seen of the same conversion.
    pub fn add(&mut self, other: &Self) {
        self.not_finite += other.not_finite;
    }

    /// Whether it happened, once every element of `source` has been seen.
    pub fn happened(&self, source: &TensorRef<'_>) -> Result<bool> {
        let mut before = Self { dtype: Some(DType::F64), not_finite: 0 };
        if self.not_finite > 0 {
            source.for_each_chunk(DType::F64, |bytes| before.see(bytes))?;
        }
        Ok(self.not_finite > before.not_finite)
    }

    /// Converts `source` just to find out.
    pub fn would_happen(source: &TensorRef<'_>, to: DType) -> Result<bool> {
        let mut overflow = Self::new(source.dtype(), to);
        if overflow.dtype.is_some() {
            source.for_each_chunk(to, |bytes| overflow.see(bytes))?;
        }
        overflow.happened(source)
    }

    /// The positions of those `copies` in which it happened. Each is of the source in its position.
    pub fn among(sources: &[(Tensor, DType)], copies: &[Tensor]) -> Result<Vec<usize>> {
        let watch = |at: usize| Self::new(sources[at].0.dtype(), sources[at].1);
        let narrowed = (0..sources.len()).filter(|&at| watch(at).dtype.is_some());
        let bytes = narrowed.clone().map(|at| copies[at].byte_len() as u64).sum();
        let found: Vec<_> = sources.iter().map(|_| AtomicBool::new(false)).collect();
        pool::try_for_each(bytes, narrowed, |at| {
            let (mut overflow, (source, dtype)) = (watch(at), &sources[at]);
            copies[at].for_each_chunk(*dtype, |bytes| overflow.see(bytes))?;
            found[at].store(overflow.happened(source)?, Relaxed);
            Ok(())
        })?;
        Ok((0..found.len()).filter(|&at| found[at].load(Relaxed)).collect())
    }

    pub fn warn<'n>(names: impl IntoIterator<Item = &'n str>, warn: &mut Warn<'_>) {
        if let Some(names) = few(names) {
            warn.loss(format!(
                "finite values are too large for their new dtype, and became infinite (or NaN, \
                 if it has no infinity) in {names}"
            ));
        }
    }
}

fn not_finite(dtype: DType, bytes: &[u8]) -> Result<usize> {
    // Short runs let the counts stay as narrow as the elements, so the loop vectorizes well.
    let of_16_bits = |exponent: u16| {
        let is_it = |code: &[u8; 2]| u16::from(u16::from_le_bytes(*code) & exponent == exponent);
        let runs = bytes.as_chunks().0.chunks(1 << 15);
        runs.map(|run| usize::from(run.iter().map(is_it).sum::<u16>())).sum()
    };
    Ok(match dtype {
        DType::F16 => of_16_bits(0x7c00),
        DType::BF16 => of_16_bits(0x7f80),
        DType::F32 => {
            bytes.as_chunks().0.iter().filter(|x| !f32::from_le_bytes(**x).is_finite()).count()
        }
        DType::F64 => {
            bytes.as_chunks().0.iter().filter(|x| !f64::from_le_bytes(**x).is_finite()).count()
        }
        _ if bytes.is_empty() => 0,
        _ => {
            let codes = TensorRef::from_buffer(bytes, dtype, 0, None)?;
            let values = codes.with_byte_order(ByteOrder::Little).to_vec::<f32>()?;
            values.iter().filter(|value| !value.is_finite()).count()
        }
    })
}
