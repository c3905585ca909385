//! The few operations on sixteen bytes at a time that dequantizing is written in.

use super::rounding::f16_to_f32;

/// Sixteen `f32` values, not necessarily aligned.
pub(super) type Floats = [u8; 64];

/// A set of instructions. Having one of these proves that the processor has them.
pub(super) trait Simd: Copy {
    type Lanes: Lanes;

    fn load(self, bytes: &[u8; 16]) -> Self::Lanes;

    /// Lane `i` gets bit `i`.
    fn spread(self, bits: u16) -> Self::Lanes;

    fn f16_to_f32(self, code: u16) -> f32;
}

/// Sixteen bytes. Every operation treats each on its own.
pub(super) trait Lanes: Copy {
    /// Field number `index`, from the low end, when a byte is cut into fields of `width` bits.
    fn field(self, width: usize, index: usize) -> Self;

    /// Puts `high` above the low `width` bits. It must fit there.
    fn below(self, high: Self, width: usize) -> Self;

    fn minus(self, amount: u8) -> Self;

    /// Negates the lanes for which `flags` has 1. Its other lanes must be 0.
    fn negate_where(self, flags: Self) -> Self;

    /// The entries of `table`. Lanes must be below 16.
    fn look_up(self, table: &[i8; 16]) -> Self;

    /// Takes lanes as signed, and gives `lane * scale`.
    fn times(self, scale: f32) -> Floats;

    /// Takes lanes as signed, and gives `lane * scale + offset`, rounding after both operations.
    fn times_plus(self, scale: f32, offset: f32) -> Floats;
}

/// Plain arrays, which the compiler vectorizes as well as the target allows.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Simd for Portable {
    type Lanes = [u8; 16];

    #[inline(always)]
    fn load(self, bytes: &[u8; 16]) -> [u8; 16] {
        *bytes
    }

    #[inline(always)]
    fn spread(self, bits: u16) -> [u8; 16] {
        lanes(|lane| u8::from(bits & 1 << lane != 0))
    }

    #[inline(always)]
    fn f16_to_f32(self, code: u16) -> f32 {
        f16_to_f32(code)
    }
}

impl Lanes for [u8; 16] {
    #[inline(always)]
    fn field(self, width: usize, index: usize) -> Self {
        lanes(|lane| self[lane] >> (width * index) & ((1 << width) - 1))
    }

    #[inline(always)]
    fn below(self, high: Self, width: usize) -> Self {
        lanes(|lane| self[lane] | high[lane] << width)
    }

    #[inline(always)]
    fn minus(self, amount: u8) -> Self {
        lanes(|lane| self[lane].wrapping_sub(amount))
    }

    #[inline(always)]
    fn negate_where(self, flags: Self) -> Self {
        lanes(|lane| (self[lane] ^ flags[lane].wrapping_neg()).wrapping_add(flags[lane]))
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16]) -> Self {
        #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
        return super::neon::look_up(self, table);
        #[allow(unreachable_code)]
        lanes(|lane| table[usize::from(self[lane] & 15)] as u8)
    }

    #[inline(always)]
    fn times(self, scale: f32) -> Floats {
        bytemuck::cast(lanes(|lane| f32::from(self[lane] as i8) * scale))
    }

    #[inline(always)]
    fn times_plus(self, scale: f32, offset: f32) -> Floats {
        bytemuck::cast(lanes(|lane| f32::from(self[lane] as i8) * scale + offset))
    }
}

#[inline(always)]
fn lanes<T>(each: impl FnMut(usize) -> T) -> [T; 16] {
    std::array::from_fn(each)
}
