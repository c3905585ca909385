//! The loops that turn one plain dtype into another, in native byte order.
//!
//! Rather than have a loop for each pair of types, values travel through `f32`, `f64` or `i64`.
//! Every hop on the way is exact or rounds to odd, so that only the last one rounds to nearest.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use super::cpu::{Cpu, Loop, Misfit, best_loop};
use super::rounding::*;
#[cfg(target_arch = "x86_64")]
use super::x86::{narrow_to_f16, widen_e4m3, widen_e5m2, widen_f16};
use crate::dtype::small_float::f4_to_f32;
use crate::dtype::{self, DType, DTypeKind};

/// The next type on the way from `from` to a different type `to`, and the loop that gets there.
/// `None` if there is no way.
pub(super) fn next_hop(from: DType, to: DType, cpu: Cpu) -> Option<(DType, Loop)> {
    use DType::*;

    macro_rules! each {
        ($function:expr) => {
            best_loop!(cpu, |src, out| map(src, out, $function))
        };
    }
    macro_rules! to_integer {
        ($($dtype:ident $type:ty),+) => {
            match (from, to) {
                $(
                    (I64, $dtype) => best_loop!(cpu, |src, out| {
                        let fits = |x: i64| <$type>::try_from(x).is_ok();
                        try_map(src, out, fits, |x| x as $type, Misfit::Signed)
                    }),
                    (F64, $dtype) => best_loop!(cpu, |src, out| {
                        let fits = |x| truncates_into(x, <$type>::MIN as f64, <$type>::MAX as f64);
                        try_map(src, out, fits, |x| x as $type, Misfit::Float)
                    }),
                )+
                _ => return None,
            }
        };
    }

    let wants_integer = matches!(to.kind(), DTypeKind::Signed | DTypeKind::Unsigned);
    let wants_single = matches!(to, F32 | C64);
    let wants_double = matches!(to, F64 | C128);
    Some(match from {
        Bool => (U8, each!(|x: u8| u8::from(x != 0))),

        U8 if wants_integer => (I64, each!(|x: u8| i64::from(x))),
        I8 if wants_integer => (I64, each!(|x: i8| i64::from(x))),
        U16 if wants_integer => (I64, each!(|x: u16| i64::from(x))),
        I16 if wants_integer => (I64, each!(|x: i16| i64::from(x))),
        U32 if wants_integer => (I64, each!(|x: u32| i64::from(x))),
        I32 if wants_integer => (I64, each!(|x: i32| i64::from(x))),
        U64 if wants_integer => {
            let fits = best_loop!(cpu, |src, out| {
                try_map(src, out, |x| i64::try_from(x).is_ok(), |x| x, Misfit::Unsigned)
            });
            (I64, fits)
        }
        I64 | F64 if wants_integer => {
            (to, to_integer!(U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64))
        }

        U8 => (F32, each!(|x: u8| f32::from(x))),
        I8 => (F32, each!(|x: i8| f32::from(x))),
        U16 => (F32, each!(|x: u16| f32::from(x))),
        I16 => (F32, each!(|x: i16| f32::from(x))),
        I32 if wants_single => (F32, each!(|x: i32| x as f32)),
        U32 => (F64, each!(|x: u32| f64::from(x))),
        I32 => (F64, each!(|x: i32| f64::from(x))),
        U64 | I64 if to == Bool => (Bool, each!(|x: u64| u8::from(x != 0))),
        U64 if wants_double => (F64, each!(|x: u64| x as f64)),
        I64 if wants_double => (F64, each!(|x: i64| x as f64)),
        U64 if wants_single => (F32, each!(|x: u64| x as f32)),
        I64 if wants_single => (F32, each!(|x: i64| x as f32)),
        U64 => (F32, each!(u64_to_odd_f32)),
        I64 => (F32, each!(i64_to_odd_f32)),

        F4 => (F32, each!(|pair: u8| [f4_to_f32(pair), f4_to_f32(pair >> 4)])),
        F8E4M3 => (
            F32,
            best_loop!(cpu, |src, out| map(src, out, dtype::F8E4M3::to_f32), avx2: widen_e4m3(src, out)),
        ),
        F8E5M2 => (
            F32,
            best_loop!(cpu, |src, out| map(src, out, dtype::F8E5M2::to_f32), avx2: widen_e5m2(src, out)),
        ),
        F8E4M3Fnuz => (F32, each!(dtype::F8E4M3Fnuz::to_f32)),
        F8E5M2Fnuz => (F32, each!(dtype::F8E5M2Fnuz::to_f32)),
        F8E8M0 => (F32, each!(dtype::F8E8M0::to_f32)),
        F16 => {
            (F32, best_loop!(cpu, |src, out| map(src, out, f16_to_f32), avx2: widen_f16(src, out)))
        }
        BF16 => (F32, each!(bf16_to_f32)),

        F32 => match to {
            Bool => (to, each!(|x: f32| u8::from(x != 0.0))),
            F8E4M3 => (to, each!(dtype::F8E4M3::from_f32)),
            F8E5M2 => (to, each!(dtype::F8E5M2::from_f32)),
            F8E4M3Fnuz => (to, each!(dtype::F8E4M3Fnuz::from_f32)),
            F8E5M2Fnuz => (to, each!(dtype::F8E5M2Fnuz::from_f32)),
            F8E8M0 => (to, each!(dtype::F8E8M0::from_f32)),
            F16 => (
                to,
                best_loop!(cpu, |src, out| map(src, out, f32_to_f16), avx2: narrow_to_f16(src, out)),
            ),
            BF16 => (to, each!(f32_to_bf16)),
            C64 => (to, each!(|x: f32| [x, 0.0])),
            _ => (F64, each!(|x: f32| f64::from(x))),
        },
        F64 if to == C128 => (to, each!(|x: f64| [x, 0.0])),
        F64 if wants_single => (F32, each!(|x: f64| x as f32)),
        F64 => (F32, each!(f64_to_odd_f32)),

        C64 if to == C128 => (to, each!(|x: f32| f64::from(x))),
        C128 if to == C64 => (to, each!(|x: f64| x as f32)),
        C64 if to == Bool => (to, each!(|[re, im]: [f32; 2]| u8::from(re != 0.0 || im != 0.0))),
        C128 if to == Bool => (to, each!(|[re, im]: [f64; 2]| u8::from(re != 0.0 || im != 0.0))),
        _ => return None,
    })
}

/// The loop that reverses the bytes of each element, or of each part of a complex one.
pub(super) fn swap(dtype: DType, cpu: Cpu) -> Option<Loop> {
    let parts = if dtype.kind() == DTypeKind::Complex { 2 } else { 1 };
    Some(match dtype.size()? / parts {
        2 => best_loop!(cpu, |src, out| map(src, out, u16::swap_bytes)),
        4 => best_loop!(cpu, |src, out| map(src, out, u32::swap_bytes)),
        8 => best_loop!(cpu, |src, out| map(src, out, u64::swap_bytes)),
        _ => return None,
    })
}

/// Whether `value` without its fraction lies within an integer type's `min..=max`.
#[inline(always)]
fn truncates_into(value: f64, min: f64, max: f64) -> bool {
    // With 64 bits the ones are lost: `max` is already the first value too large, and `min - 1.0`
    // is `min` itself.
    (value > min - 1.0 || value == min) && value < max + 1.0
}

#[inline(always)]
pub(super) fn map<A: Pod, B: Pod>(
    src: &[u8],
    out: &mut [u8],
    mut function: impl FnMut(A) -> B,
) -> Result<(), Misfit> {
    debug_assert_eq!(src.len() / size_of::<A>(), out.len() / size_of::<B>());
    for (from, to) in src.chunks_exact(size_of::<A>()).zip(out.chunks_exact_mut(size_of::<B>())) {
        to.copy_from_slice(bytes_of(&function(pod_read_unaligned(from))));
    }
    Ok(())
}

/// Converts everything before it looks for a misfit, since an early exit would not vectorize.
#[inline(always)]
fn try_map<A: Pod, B: Pod>(
    src: &[u8],
    out: &mut [u8],
    fits: impl Fn(A) -> bool,
    function: impl Fn(A) -> B,
    misfit: fn(A) -> Misfit,
) -> Result<(), Misfit> {
    let mut all_fit = true;
    map(src, out, |value| {
        all_fit &= fits(value);
        function(value)
    })?;
    if all_fit {
        return Ok(());
    }
    let mut values = src.chunks_exact(size_of::<A>()).map(pod_read_unaligned);
    values.find(|&value| !fits(value)).map_or(Ok(()), |value| Err(misfit(value)))
}
