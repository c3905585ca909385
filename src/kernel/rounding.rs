//! Conversions of one number, written so that loops over them vectorize.
//!
//! Rounding twice to nearest can miss the nearest value. So a wide number that is bound for a
//! narrow float becomes an `f32` by *rounding to odd*: toward zero, with the last bit set if anything
//! was lost. That keeps all that the second rounding needs to know.

use crate::dtype::small_float::shift_rounding;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7f80_0000;
const QUIET: u32 = 1 << 22;
/// The difference between the exponent biases of `f32` and `f16`, in place.
const F16_REBIAS: u32 = (127 - 15) << 23;
/// The power of two above which `f32` values are as far apart as subnormal `f16` values.
const F16_SUBNORMAL_ANCHOR: f32 = 0.5;

/// As the processor's own instruction does, this quiets a NaN and keeps its payload.
#[inline(always)]
pub(super) fn f16_to_f32(code: u16) -> f32 {
    let (sign, magnitude) = (u32::from(code & 0x8000) << 16, u32::from(code & 0x7fff));
    let anchored = f32::from_bits(F16_SUBNORMAL_ANCHOR.to_bits() + magnitude);
    let subnormal = (anchored - F16_SUBNORMAL_ANCHOR).to_bits();
    let finite = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + F16_REBIAS };
    let special = magnitude << 13 | INFINITY | if magnitude > 0x7c00 { QUIET } else { 0 };
    f32::from_bits(sign | if magnitude < 0x7c00 { finite } else { special })
}

/// As the processor's own instruction does, this quiets a NaN and keeps the top of its payload.
#[inline(always)]
pub(super) fn f32_to_f16(value: f32) -> u16 {
    let (sign, bits) = ((value.to_bits() & SIGN) >> 16, value.to_bits() & !SIGN);
    let anchored = value.abs() + F16_SUBNORMAL_ANCHOR;
    let subnormal = anchored.to_bits().wrapping_sub(F16_SUBNORMAL_ANCHOR.to_bits());
    let normal = shift_rounding(bits.wrapping_sub(F16_REBIAS), 13).min(0x7c00);
    let number = if bits < F16_REBIAS + (1 << 23) { subnormal } else { normal };
    (sign | if bits > INFINITY { 0x7e00 | bits >> 13 & 0x3ff } else { number }) as u16
}

#[inline(always)]
pub(super) fn bf16_to_f32(code: u16) -> f32 {
    f32::from_bits(u32::from(code) << 16)
}

/// A NaN becomes the plain quiet one of its sign, as in `ml_dtypes`.
#[inline(always)]
pub(super) fn f32_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    shift_rounding(if value.is_nan() { bits & SIGN | INFINITY | QUIET } else { bits }, 16) as u16
}

#[inline(always)]
pub(super) fn f64_to_odd_f32(value: f64) -> f32 {
    let nearest = value as f32;
    let (wanted, got) = (value.abs(), f64::from(nearest).abs());
    let toward_zero = nearest.to_bits() - u32::from(got > wanted);
    f32::from_bits(toward_zero | u32::from(got > wanted) | u32::from(got < wanted))
}

#[inline(always)]
pub(super) fn u64_to_odd_f32(value: u64) -> f32 {
    let lost = u64::MAX >> f32::MANTISSA_DIGITS >> (value | 1).leading_zeros();
    // The sum carries into the last kept bit exactly if a lost bit is set.
    ((value | ((value & lost) + lost)) & !lost) as f32
}

#[inline(always)]
pub(super) fn i64_to_odd_f32(value: i64) -> f32 {
    let magnitude = u64_to_odd_f32(value.unsigned_abs());
    if value < 0 { -magnitude } else { magnitude }
}
