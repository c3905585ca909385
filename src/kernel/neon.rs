//! What compilers do not find by themselves on AArch64.

use std::arch::aarch64::*;
use std::mem::transmute;

/// The entries of `table` that `lanes` number.
#[inline(always)]
pub(super) fn look_up(lanes: [u8; 16], table: &[i8; 16]) -> [u8; 16] {
    // SAFETY: this module is compiled only for targets that have NEON, each load reads one whole
    // array, and a vector is sixteen plain bytes.
    unsafe {
        transmute::<int8x16_t, [u8; 16]>(vqtbl1q_s8(
            vld1q_s8(table.as_ptr()),
            vld1q_u8(lanes.as_ptr()),
        ))
    }
}

/// Alternates the `N`-byte elements of `a` and `b`.
#[inline(always)]
pub(super) fn interleave<const N: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    macro_rules! zip {
        ($vector:ty, $low:ident, $high:ident) => {
            // SAFETY: this module is compiled only for targets that have NEON, and a vector is
            // sixteen plain bytes.
            unsafe {
                let [a, b] = transmute::<[[u8; 16]; 2], [$vector; 2]>([a, b]);
                transmute::<[$vector; 2], [[u8; 16]; 2]>([$low(a, b), $high(a, b)])
            }
        };
    }
    match N {
        1 => zip!(uint8x16_t, vzip1q_u8, vzip2q_u8),
        2 => zip!(uint16x8_t, vzip1q_u16, vzip2q_u16),
        4 => zip!(uint32x4_t, vzip1q_u32, vzip2q_u32),
        8 => zip!(uint64x2_t, vzip1q_u64, vzip2q_u64),
        _ => [a, b],
    }
}
