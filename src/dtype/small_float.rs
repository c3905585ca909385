//! Floating-point types of eight bits and fewer.
//!
//! The conversions choose between values rather than branch, so that loops over them vectorize.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;
const F32_SIGN: u32 = 1 << 31;
const F32_INFINITY: u32 = 0x7f80_0000;
const F32_NAN: u32 = 0x7fc0_0000;

/// Which codes stand for something other than a finite number.
#[derive(Clone, Copy)]
enum Specials {
    /// The highest exponent holds infinity and the NaNs.
    Ieee,
    /// The highest code of each sign is NaN.
    TopIsNan,
    /// The code that would be negative zero is NaN.
    NegativeZeroIsNan,
}

/// A byte that holds a sign, an exponent and a mantissa.
#[derive(Clone, Copy)]
struct Encoding {
    mantissa_bits: u32,
    bias: u32,
    specials: Specials,
}

impl Encoding {
    /// The low bits of an `f32` mantissa that have no place here.
    const fn dropped_bits(self) -> u32 {
        F32_MANTISSA_BITS - self.mantissa_bits
    }

    /// What to add to an exponent of ours, once it lies where an `f32` keeps its own.
    const fn rebias(self) -> u32 {
        (F32_BIAS - self.bias) << F32_MANTISSA_BITS
    }

    /// The power of two above which `f32` values are as far apart as our subnormals.
    const fn subnormal_anchor(self) -> f32 {
        f32::from_bits(self.rebias() + ((self.dropped_bits() + 1) << F32_MANTISSA_BITS))
    }

    #[inline(always)]
    const fn decode(self, code: u8) -> f32 {
        let (sign, magnitude) = ((code as u32 & 0x80) << 24, code as u32 & 0x7f);
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(anchor.to_bits() + magnitude) - anchor).to_bits();
        let normal = (magnitude << self.dropped_bits()) + self.rebias();
        let finite = if magnitude < 1 << self.mantissa_bits { subnormal } else { normal };
        let bits = match self.specials {
            Specials::Ieee if magnitude == self.infinity() => F32_INFINITY,
            Specials::Ieee if magnitude > self.infinity() => F32_NAN,
            Specials::TopIsNan if magnitude == 0x7f => F32_NAN,
            Specials::NegativeZeroIsNan if code == 0x80 => F32_NAN,
            _ => finite,
        };
        f32::from_bits(sign | bits)
    }

    #[inline(always)]
    const fn encode(self, value: f32) -> u8 {
        let (sign, bits) = ((value.to_bits() & F32_SIGN) >> 24, value.to_bits() & !F32_SIGN);
        // The addition itself rounds to the spacing of our subnormals.
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(bits) + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let normal = shift_rounding(bits.wrapping_sub(self.rebias()), self.dropped_bits());
        let is_subnormal = bits < self.rebias() + (1 << F32_MANTISSA_BITS);
        let magnitude = if is_subnormal { subnormal } else { normal };
        let code = match self.specials {
            Specials::Ieee if bits > F32_INFINITY => {
                sign | self.infinity() | 1 << (self.mantissa_bits - 1)
            }
            Specials::Ieee if magnitude > self.infinity() => sign | self.infinity(),
            Specials::TopIsNan if magnitude > 0x7f => sign | 0x7f,
            Specials::NegativeZeroIsNan if magnitude > 0x7f => 0x80,
            Specials::NegativeZeroIsNan if magnitude == 0 => 0,
            _ => sign | magnitude,
        };
        code as u8
    }

    /// The code with every exponent bit set and no other.
    const fn infinity(self) -> u32 {
        0x7f >> self.mantissa_bits << self.mantissa_bits
    }
}

/// `bits >> by`, rounded to nearest with ties to even.
#[inline(always)]
pub(crate) const fn shift_rounding(bits: u32, by: u32) -> u32 {
    bits.wrapping_add((1 << (by - 1)) - 1 + (bits >> by & 1)) >> by
}

/// A byte that is all exponent.
struct PowerOfTwo;

impl PowerOfTwo {
    /// 2<sup>-127</sup>, which is subnormal as an `f32`.
    const SMALLEST: u32 = 1 << (F32_MANTISSA_BITS - 1);

    #[inline(always)]
    const fn decode(self, code: u8) -> f32 {
        f32::from_bits(match code {
            0 => Self::SMALLEST,
            0xff => F32_NAN,
            _ => (code as u32) << F32_MANTISSA_BITS,
        })
    }

    #[inline(always)]
    const fn encode(self, value: f32) -> u8 {
        const HALF: u32 = 1 << (F32_MANTISSA_BITS - 1);
        match value.to_bits() {
            0 | F32_INFINITY.. => 0xff,
            bits if bits < Self::SMALLEST + Self::SMALLEST / 2 => 0,
            bits => ((bits + HALF) >> F32_MANTISSA_BITS) as u8,
        }
    }
}

/// Twice the value of each four-bit float, which makes them whole.
pub(crate) const F4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The value of the four-bit float in the low half of `code`.
#[inline(always)]
pub(crate) const fn f4_to_f32(code: u8) -> f32 {
    let encoding = Encoding { mantissa_bits: 1, bias: 1, specials: Specials::TopIsNan };
    encoding.decode((code & 8) << 4 | code & 7)
}

macro_rules! small_floats {
    ($($(#[$doc:meta])+ $name:ident = $encoding:expr;)+) => {$(
        #[doc = concat!("One element of [`DType::", stringify!($name), "`](crate::DType).")]
        ///
        $(#[$doc])+
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The number that this byte encodes.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The byte that encodes this number.
            #[inline]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to the nearest number of this type, as `ml_dtypes` does.
            #[inline]
            pub const fn from_f32(value: f32) -> Self {
                Self($encoding.encode(value))
            }

            /// The same number, exactly.
            #[inline]
            pub const fn to_f32(self) -> f32 {
                $encoding.decode(self.0)
            }

            /// Whether this is not a number.
            #[inline]
            pub const fn is_nan(self) -> bool {
                self.to_f32().is_nan()
            }
        }

        impl From<$name> for f32 {
            #[inline]
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    )+};
}

small_floats! {
    /// It reaches ±448 and has no infinity: what rounds beyond that becomes NaN. Ties go to even.
    ///
    /// ```
    /// use tensorfile::F8E4M3;
    ///
    /// assert_eq!(F8E4M3::from_f32(0.3).to_f32(), 0.3125);
    /// assert!(F8E4M3::from_f32(500.0).is_nan());
    /// ```
    F8E4M3 = Encoding { mantissa_bits: 3, bias: 7, specials: Specials::TopIsNan };
    /// It reaches ±240 and has neither infinity nor negative zero: what rounds beyond its range
    /// becomes NaN. Ties go to even.
    F8E4M3Fnuz = Encoding { mantissa_bits: 3, bias: 8, specials: Specials::NegativeZeroIsNan };
    /// It reaches ±57344, and what rounds beyond that becomes infinite. Ties go to even.
    F8E5M2 = Encoding { mantissa_bits: 2, bias: 15, specials: Specials::Ieee };
    /// It reaches ±57344 and has neither infinity nor negative zero: what rounds beyond its range
    /// becomes NaN. Ties go to even.
    F8E5M2Fnuz = Encoding { mantissa_bits: 2, bias: 16, specials: Specials::NegativeZeroIsNan };
    /// It is a power of two from 2<sup>-127</sup> (the default) to 2<sup>127</sup>. Zero, negative
    /// numbers and what rounds beyond its range become NaN. Ties go up.
    F8E8M0 = PowerOfTwo;
}

// Every code, tie and overflow is checked with the conversion loops that these are used in.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_compare_and_print_as_floats_do() {
        let [zero, negative_zero, minus_one, nan] = [0, 0x80, 0xb8, 0x7f].map(F8E4M3::from_bits);
        assert_eq!(zero, negative_zero);
        assert!(minus_one < F8E4M3::default());
        assert!(nan.is_nan() && nan != nan && nan.partial_cmp(&zero).is_none());
        assert_eq!(
            format!("{minus_one} {minus_one:?} {minus_one:6.2} {nan}"),
            "-1 -1.0  -1.00 NaN"
        );
    }

    #[test]
    fn each_has_its_own_range() {
        assert_eq!(f32::from(F8E4M3::from_bits(0x7e)), 448.0);
        assert_eq!(F8E4M3Fnuz::from_f32(240.0).to_bits(), 0x7f);
        assert_eq!(F8E5M2::from_f32(-1e9).to_f32(), f32::NEG_INFINITY);
        assert_eq!(F8E5M2Fnuz::from_f32(-1e9).to_bits(), 0x80);
        assert_eq!([1.5, 3.0, 0.0].map(|x| F8E8M0::from_f32(x).to_bits()), [128, 129, 255]);
    }
}
