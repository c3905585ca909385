//! ggml's quantized blocks to `f32`.
//!
//! Each decoder takes one block in native byte order and fills its output in groups of sixteen
//! values. They multiply in the order that gguf-py does, so the results have the same bits.

use super::cpu::{Cpu, Loop, Misfit, best_loop};
use super::lanes::{Floats, Lanes, Portable, Simd};
use crate::dtype::DType;
use crate::dtype::small_float::F4_DOUBLED;

/// For each dtype: its decoder, and the byte ranges of a block that hold one number each.
/// `range => (count, step)` stands for `count` such ranges, `step` bytes apart.
macro_rules! quantized {
    ($($dtype:ident: $decode:path, [$($number:expr $(=> $repeat:expr)?),*];)+) => {
        /// The loop that dequantizes `dtype`, if there is one.
        pub(super) fn to_f32(dtype: DType, cpu: Cpu) -> Option<Loop> {
            Some(match dtype {
                $(DType::$dtype => best_loop!(
                    cpu,
                    |src, out| each_block!($decode, Portable, src, out),
                    avx2: each_block!($decode, super::x86::Avx2::new(), src, out)
                ),)+
                _ => return None,
            })
        }

        /// The loop that changes the byte order of `dtype`, if we know its fields.
        pub(super) fn swap(dtype: DType) -> Option<Loop> {
            match dtype {
                $(DType::$dtype => Some(|src, out| {
                    let numbers = [$(($number, [$($repeat,)? (1, 0)][0])),*];
                    reverse_numbers(src, out, DType::$dtype.block_bytes(), &numbers)
                }),)+
                _ => None,
            }
        }
    };
}

/// A macro, so that the decoder is inlined where the processor's features are enabled.
macro_rules! each_block {
    ($decode:path, $simd:expr, $src:ident, $out:ident) => {{
        let outs = $out.as_chunks_mut().0.as_chunks_mut().0;
        for (block, out) in $src.as_chunks().0.iter().zip(outs) {
            $decode($simd, block, out);
        }
        Ok(())
    }};
}

// These are the numbers as ggml uses them. It declares some otherwise: the high bits of Q5_0 and
// Q5_1, for example, as four bytes.
quantized! {
    Q4_0: q4_0, [0..2];
    Q4_1: q4_1, [0..2, 2..4];
    Q5_0: q5_0, [0..2, 2..6];
    Q5_1: q5_1, [0..2, 2..4, 4..8];
    Q8_0: q8_0, [0..2];
    Q2K: q2_k, [80..82, 82..84];
    Q3K: q3_k, [108..110];
    Q4K: q4_k, [0..2, 2..4];
    Q5K: q5_k, [0..2, 2..4];
    Q6K: q6_k, [208..210];
    IQ4NL: iq4_nl, [0..2];
    IQ4XS: iq4_xs, [0..2, 2..4];
    IQ1S: iq::iq1_s, [0..2, 34..36 => (8, 2)];
    IQ1M: iq::iq1_m, [48..50 => (4, 2)];
    IQ2XXS: iq::iq2_xxs, [0..2, 6..10 => (8, 8)];
    IQ2XS: iq::iq2_xs, [0..2 => (33, 2)];
    IQ2S: iq::iq2_s, [0..2];
    IQ3XXS: iq::iq3_xxs, [0..2, 66..70 => (8, 4)];
    IQ3S: iq::iq3_s, [0..2];
    TQ1_0: tq1_0, [52..54];
    TQ2_0: tq2_0, [64..66];
    MXFP4: mxfp4, [];
    NVFP4: nvfp4, [];
}

#[inline]
fn reverse_numbers(
    src: &[u8],
    out: &mut [u8],
    block_bytes: usize,
    numbers: &[(std::ops::Range<usize>, (usize, usize))],
) -> Result<(), Misfit> {
    for (block, out) in src.chunks_exact(block_bytes).zip(out.chunks_exact_mut(block_bytes)) {
        out.copy_from_slice(block);
        for (number, (count, step)) in numbers {
            (0..*count).for_each(|i| out[i * step..][number.clone()].reverse());
        }
    }
    Ok(())
}

/// The unevenly spaced values that IQ4 codes stand for.
const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[inline(always)]
fn bytes_at<const N: usize>(block: &[u8], at: usize) -> &[u8; N] {
    block[at..].first_chunk().expect("fields lie within their block")
}

#[inline(always)]
fn lanes_at<S: Simd>(simd: S, block: &[u8], at: usize) -> S::Lanes {
    simd.load(bytes_at(block, at))
}

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes(*bytes_at(block, at))
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(*bytes_at(block, at))
}

#[inline(always)]
fn f16_at(simd: impl Simd, block: &[u8], at: usize) -> f32 {
    simd.f16_to_f32(u16_at(block, at))
}

#[inline(always)]
fn q4_0(simd: impl Simd, block: &[u8; 18], out: &mut [Floats; 2]) {
    let scale = f16_at(simd, block, 0);
    for (group, out) in out.iter_mut().enumerate() {
        *out = lanes_at(simd, block, 2).field(4, group).minus(8).times(scale);
    }
}

#[inline(always)]
fn q4_1(simd: impl Simd, block: &[u8; 20], out: &mut [Floats; 2]) {
    let (scale, min) = (f16_at(simd, block, 0), f16_at(simd, block, 2));
    for (group, out) in out.iter_mut().enumerate() {
        *out = lanes_at(simd, block, 4).field(4, group).times_plus(scale, min);
    }
}

/// Codes whose fifth bits are in a `u32` at `at`, with their nibbles after it.
#[inline(always)]
fn five_bit_codes<S: Simd>(simd: S, block: &[u8], at: usize, group: usize) -> S::Lanes {
    let fifth_bits = u32_at(block, at) >> (16 * group);
    lanes_at(simd, block, at + 4).field(4, group).below(simd.spread(fifth_bits as u16), 4)
}

#[inline(always)]
fn q5_0(simd: impl Simd, block: &[u8; 22], out: &mut [Floats; 2]) {
    let scale = f16_at(simd, block, 0);
    for (group, out) in out.iter_mut().enumerate() {
        *out = five_bit_codes(simd, block, 2, group).minus(16).times(scale);
    }
}

#[inline(always)]
fn q5_1(simd: impl Simd, block: &[u8; 24], out: &mut [Floats; 2]) {
    let (scale, min) = (f16_at(simd, block, 0), f16_at(simd, block, 2));
    for (group, out) in out.iter_mut().enumerate() {
        *out = five_bit_codes(simd, block, 4, group).times_plus(scale, min);
    }
}

#[inline(always)]
fn q8_0(simd: impl Simd, block: &[u8; 34], out: &mut [Floats; 2]) {
    let scale = f16_at(simd, block, 0);
    for (group, out) in out.iter_mut().enumerate() {
        *out = lanes_at(simd, block, 2 + 16 * group).times(scale);
    }
}

#[inline(always)]
fn iq4_nl(simd: impl Simd, block: &[u8; 18], out: &mut [Floats; 2]) {
    let scale = f16_at(simd, block, 0);
    for (group, out) in out.iter_mut().enumerate() {
        *out = lanes_at(simd, block, 2).field(4, group).look_up(&IQ4_VALUES).times(scale);
    }
}

#[inline(always)]
fn mxfp4(simd: impl Simd, block: &[u8; 17], out: &mut [Floats; 2]) {
    // Half of 2^(exponent - 127), for the doubled values. ggml takes 255 as a number, not NaN.
    let scale = f32::from_bits(match u32::from(block[0]) {
        subnormal @ 0..2 => 1 << (21 + subnormal),
        exponent => (exponent - 1) << 23,
    });
    for (group, out) in out.iter_mut().enumerate() {
        *out = lanes_at(simd, block, 1).field(4, group).look_up(&F4_DOUBLED).times(scale);
    }
}

#[inline(always)]
fn nvfp4(simd: impl Simd, block: &[u8; 36], out: &mut [Floats; 4]) {
    for (group, out) in out.iter_mut().enumerate() {
        // Half of an unsigned e4m3, for the doubled values. ggml takes 0x7f as zero, not NaN.
        let scale = match block[group] {
            0x7f => 0.0,
            code if code & 0x78 == 0 => f32::from(code & 7) / 1024.0,
            code => f32::from_bits((u32::from(code & 0x7f) << 20) + (119 << 23)),
        };
        let nibbles = u64::from_ne_bytes(*bytes_at(block, 4 + 8 * group));
        let codes = simd.load(&bytemuck::cast([nibbles, nibbles >> 4])).field(4, 0);
        *out = codes.look_up(&F4_DOUBLED).times(scale);
    }
}

/// A loop over the sixteen groups of a large block, written out so that every position and shift in
/// it is a constant. Compilers find it too long to unroll.
macro_rules! fill_groups {
    ($out:ident, |$group:ident| $values:block) => {
        fill_groups!($out, $group, $values, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($out:ident, $group:ident, $values:block, $($number:literal)+) => {{$(
        let $group: usize = $number;
        $out[$group] = $values;
    )+}};
}

// After the macro, which `iq` uses.
mod codebooks;
mod iq;

/// Codes of `width` bits, from a region at `at` that is made of runs of `run` bytes. The lowest
/// field of each byte in a run comes first, then the next field of each, and then the next run.
#[inline(always)]
fn codes<S: Simd>(
    simd: S,
    block: &[u8],
    (at, run, width): (usize, usize, usize),
    group: usize,
) -> S::Lanes {
    let (pass, within) = (16 * group / run, 16 * group % run);
    let fields = 8 / width;
    lanes_at(simd, block, at + pass / fields * run + within).field(width, pass % fields)
}

/// Field number `index` of `byte`, as [`Lanes::field`] counts them.
#[inline(always)]
fn field(byte: u8, width: usize, index: usize) -> u8 {
    byte >> (width * index) & ((1 << width) - 1)
}

#[inline(always)]
fn q2_k(simd: impl Simd, block: &[u8; 84], out: &mut [Floats; 16]) {
    let (scale, min) = (f16_at(simd, block, 80), f16_at(simd, block, 82));
    fill_groups!(out, |group| {
        let (scale, min) =
            (scale * f32::from(block[group] & 15), min * f32::from(block[group] >> 4));
        codes(simd, block, (16, 32, 2), group).times_plus(scale, -min)
    });
}

#[inline(always)]
fn q3_k(simd: impl Simd, block: &[u8; 110], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 108);
    fill_groups!(out, |group| {
        let low = field(block[96 + group % 8], 4, group / 8);
        let high = field(block[104 + group % 4], 2, group / 4);
        let scale = scale * f32::from((low | high << 4) as i8 - 32);
        let third_bits = codes(simd, block, (0, 32, 1), group);
        codes(simd, block, (32, 32, 2), group).below(third_bits, 2).minus(4).times(scale)
    });
}

/// The scale and the offset of each 32 values of Q4_K and Q5_K, which have six-bit factors.
#[inline(always)]
fn scales_and_offsets(simd: impl Simd, block: &[u8]) -> ([f32; 8], [f32; 8]) {
    let word = |at| u32::from_le_bytes(*bytes_at(block, at));
    let products = |unit: f32, first_four: u32, nibbles: u32| {
        let last_four = nibbles & 0x0f0f_0f0f | first_four >> 2 & 0x3030_3030;
        let factors =
            (u64::from(first_four & 0x3f3f_3f3f) | u64::from(last_four) << 32).to_le_bytes();
        std::array::from_fn(|i| unit * f32::from(factors[i]))
    };
    let (scale, min) = (f16_at(simd, block, 0), f16_at(simd, block, 2));
    (products(scale, word(4), word(12)), products(-min, word(8), word(12) >> 4))
}

#[inline(always)]
fn q4_k(simd: impl Simd, block: &[u8; 144], out: &mut [Floats; 16]) {
    let (scales, offsets) = scales_and_offsets(simd, block);
    fill_groups!(out, |group| {
        codes(simd, block, (16, 32, 4), group).times_plus(scales[group / 2], offsets[group / 2])
    });
}

#[inline(always)]
fn q5_k(simd: impl Simd, block: &[u8; 176], out: &mut [Floats; 16]) {
    let (scales, offsets) = scales_and_offsets(simd, block);
    fill_groups!(out, |group| {
        let fifth_bits = codes(simd, block, (16, 32, 1), group);
        let codes = codes(simd, block, (48, 32, 4), group).below(fifth_bits, 4);
        codes.times_plus(scales[group / 2], offsets[group / 2])
    });
}

#[inline(always)]
fn q6_k(simd: impl Simd, block: &[u8; 210], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 208);
    fill_groups!(out, |group| {
        let scale = scale * f32::from(block[192 + group] as i8);
        let top_bits = codes(simd, block, (128, 32, 2), group);
        codes(simd, block, (0, 64, 4), group).below(top_bits, 4).minus(32).times(scale)
    });
}

#[inline(always)]
fn iq4_xs(simd: impl Simd, block: &[u8; 136], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    let high_bits = u16_at(block, 2);
    fill_groups!(out, |group| {
        let low = field(block[4 + group / 4], 4, group / 2 % 2);
        let high = (high_bits >> (group / 2 * 2) & 3) as u8;
        let scale = scale * f32::from((low | high << 4) as i8 - 32);
        codes(simd, block, (8, 16, 4), group).look_up(&IQ4_VALUES).times(scale)
    });
}

/// Digit number `index`, from the first, of a byte that is a fraction in base three.
#[inline(always)]
fn trit(byte: u8, index: usize) -> u8 {
    let shifted = byte.wrapping_mul([1, 3, 9, 27, 81][index]);
    u8::from(shifted > 85) + u8::from(shifted > 170)
}

#[inline(always)]
fn tq1_0(simd: impl Simd, block: &[u8; 54], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 52);
    fill_groups!(out, |group| {
        // Runs of 32 and 16 bytes with five digits each, and then of four bytes with four.
        let codes = std::array::from_fn(|lane| match group {
            0..10 => trit(block[group % 2 * 16 + lane], group / 2),
            10..15 => trit(block[32 + lane], group % 5),
            _ => trit(block[48 + lane % 4], lane / 4),
        });
        simd.load(&codes).minus(1).times(scale)
    });
}

#[inline(always)]
fn tq2_0(simd: impl Simd, block: &[u8; 66], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 64);
    fill_groups!(out, |group| { codes(simd, block, (0, 32, 2), group).minus(1).times(scale) });
}

#[cfg(test)]
mod tests;
