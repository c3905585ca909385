//! What compilers do not find by themselves on x86-64.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::cpu::Misfit;
use super::elementwise::map;
use super::lanes::{Floats, Lanes, Simd};
use super::rounding::{f16_to_f32, f32_to_f16};
use crate::dtype::{F8E4M3, F8E5M2};

#[target_feature(enable = "avx2,f16c")]
pub(super) fn widen_f16(src: &[u8], out: &mut [u8]) -> Result<(), Misfit> {
    let ((vectors, rest), (outs, out_rest)) = (src.as_chunks::<16>(), out.as_chunks_mut::<32>());
    for (&halves, out) in vectors.iter().zip(outs) {
        *out = cast(_mm256_cvtph_ps(cast(halves)));
    }
    map(rest, out_rest, f16_to_f32)
}

/// With its exponent and mantissa where an `f16` has them, an `e4m3` number is 256 times too small.
#[target_feature(enable = "avx2,f16c")]
pub(super) fn widen_e4m3(src: &[u8], out: &mut [u8]) -> Result<(), Misfit> {
    const MAGNITUDE: i16 = 0x7f << 7;
    const PLAIN_NAN: i16 = 0x7e00;
    let ((vectors, rest), (outs, out_rest)) = (src.as_chunks::<16>(), out.as_chunks_mut::<64>());
    for (&codes, out) in vectors.iter().zip(outs) {
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(codes)));
        let magnitudes = _mm256_and_si256(shifted, _mm256_set1_epi16(MAGNITUDE));
        let is_nan = _mm256_cmpeq_epi16(magnitudes, _mm256_set1_epi16(MAGNITUDE));
        let halves = _mm256_xor_si256(
            _mm256_and_si256(shifted, _mm256_set1_epi16(i16::MIN | MAGNITUDE)),
            _mm256_and_si256(is_nan, _mm256_set1_epi16(MAGNITUDE ^ PLAIN_NAN)),
        );
        let [low, high]: [__m128i; 2] = cast(halves);
        let widen = |halves| _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0));
        *out = cast([widen(low), widen(high)]);
    }
    map(rest, out_rest, F8E4M3::to_f32)
}

/// An `e5m2` number is the high byte of an `f16`.
#[target_feature(enable = "avx2,f16c")]
pub(super) fn widen_e5m2(src: &[u8], out: &mut [u8]) -> Result<(), Misfit> {
    const INFINITY: i8 = 0x7c;
    const PLAIN_NAN: i8 = 0x7e;
    let ((vectors, rest), (outs, out_rest)) = (src.as_chunks::<16>(), out.as_chunks_mut::<64>());
    for (&codes, out) in vectors.iter().zip(outs) {
        let codes: __m128i = cast(codes);
        let magnitudes = _mm_and_si128(codes, _mm_set1_epi8(0x7f));
        let is_nan = _mm_cmpgt_epi8(magnitudes, _mm_set1_epi8(INFINITY));
        let payloads = _mm_xor_si128(magnitudes, _mm_set1_epi8(PLAIN_NAN));
        let codes = _mm_xor_si128(codes, _mm_and_si128(is_nan, payloads));
        let zero = _mm_setzero_si128();
        let halves = [_mm_unpacklo_epi8(zero, codes), _mm_unpackhi_epi8(zero, codes)];
        *out = cast([_mm256_cvtph_ps(halves[0]), _mm256_cvtph_ps(halves[1])]);
    }
    map(rest, out_rest, F8E5M2::to_f32)
}

#[target_feature(enable = "avx2,f16c")]
pub(super) fn narrow_to_f16(src: &[u8], out: &mut [u8]) -> Result<(), Misfit> {
    let ((vectors, rest), (outs, out_rest)) = (src.as_chunks::<32>(), out.as_chunks_mut::<16>());
    for (&singles, out) in vectors.iter().zip(outs) {
        *out = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(singles)));
    }
    map(rest, out_rest, f32_to_f16)
}

/// Copies around the caches, all but the ends of `out` if it is not aligned to 16 bytes.
///
/// # Safety
///
/// Nothing touches `out` until this thread has run a store fence.
#[cfg(not(miri))]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn stream(src: &[u8], out: &mut [u8]) {
    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(out);
    let (src_head, rest) = src.split_at(head.len());
    let (src_body, src_tail) = rest.split_at(size_of_val(body));
    let copy_end = |src: &[u8], out: &mut [u8]| match bytemuck::try_from_bytes_mut::<__m128i>(out) {
        // SAFETY: a reference is aligned, and the caller sees to the fence.
        Ok(half) => unsafe { _mm_stream_si128(half, bytemuck::pod_read_unaligned(src)) },
        Err(_) if src.is_empty() => {}
        Err(_) => out.copy_from_slice(src),
    };
    copy_end(src_head, head);
    for (&from, to) in src_body.as_chunks::<32>().0.iter().zip(body) {
        // SAFETY: as above.
        unsafe { _mm256_stream_si256(to, cast(from)) };
    }
    copy_end(src_tail, tail);
}

/// Alternates the `N`-byte elements of `a` and `b`.
#[inline(always)]
pub(super) fn interleave<const N: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    let (a, b) = (cast(a), cast(b));
    // SAFETY: every x86-64 processor has SSE2.
    cast(unsafe {
        match N {
            1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            8 => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
            _ => [a, b],
        }
    })
}

/// Proof of AVX2 and F16C.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub fn new() -> Self {
        Self(())
    }
}

/// Only an [`Avx2`] makes these, so they carry the same proof.
#[derive(Clone, Copy)]
pub(super) struct Avx2Lanes(__m128i);

impl Simd for Avx2 {
    type Lanes = Avx2Lanes;

    #[inline(always)]
    fn load(self, bytes: &[u8; 16]) -> Avx2Lanes {
        Avx2Lanes(cast(*bytes))
    }

    #[inline(always)]
    fn spread(self, bits: u16) -> Avx2Lanes {
        // SAFETY: `self` proves that the instructions exist.
        Avx2Lanes(unsafe {
            let which_byte = _mm_set_epi64x(0x0101_0101_0101_0101, 0);
            let which_bit = _mm_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
            let bytes = _mm_shuffle_epi8(_mm_cvtsi32_si128(bits.into()), which_byte);
            _mm_min_epu8(_mm_and_si128(bytes, which_bit), _mm_set1_epi8(1))
        })
    }

    #[inline(always)]
    fn f16_to_f32(self, code: u16) -> f32 {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(code.into()))) }
    }
}

impl Lanes for Avx2Lanes {
    #[inline(always)]
    fn field(self, width: usize, index: usize) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        Self(unsafe {
            let shifted = _mm_srl_epi16(self.0, _mm_cvtsi32_si128((width * index) as i32));
            _mm_and_si128(shifted, _mm_set1_epi8((1 << width) - 1))
        })
    }

    #[inline(always)]
    fn below(self, high: Self, width: usize) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        Self(unsafe {
            _mm_or_si128(self.0, _mm_sll_epi16(high.0, _mm_cvtsi32_si128(width as i32)))
        })
    }

    #[inline(always)]
    fn minus(self, amount: u8) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        Self(unsafe { _mm_sub_epi8(self.0, _mm_set1_epi8(amount as i8)) })
    }

    #[inline(always)]
    fn negate_where(self, flags: Self) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        Self(unsafe {
            let mask = _mm_sub_epi8(_mm_setzero_si128(), flags.0);
            _mm_add_epi8(_mm_xor_si128(self.0, mask), flags.0)
        })
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16]) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        Self(unsafe { _mm_shuffle_epi8(cast(*table), self.0) })
    }

    #[inline(always)]
    fn times(self, scale: f32) -> Floats {
        // SAFETY: `self` proves that the instructions exist.
        cast(unsafe {
            let low = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(self.0));
            let high = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128::<8>(self.0)));
            let scale = _mm256_set1_ps(scale);
            [_mm256_mul_ps(low, scale), _mm256_mul_ps(high, scale)]
        })
    }

    #[inline(always)]
    fn times_plus(self, scale: f32, offset: f32) -> Floats {
        let [low, high]: [__m256; 2] = cast(self.times(scale));
        // SAFETY: `self` proves that the instructions exist.
        cast(unsafe {
            let offset = _mm256_set1_ps(offset);
            [_mm256_add_ps(low, offset), _mm256_add_ps(high, offset)]
        })
    }
}
