//! The loops of scaled and packed weights: unpacking codes, giving them values, and scaling those.
//!
//! Values are `f32` in native order, held as bytes so that they need not be aligned.

use super::cpu::Cpu;

type Float = [u8; 4];

/// What a block's operand does to each of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// What codes stand for.
#[derive(Clone, Debug)]
pub(crate) enum Codebook {
    /// Each code plus this.
    Integers(i16),
    Nibbles([f32; 16]),
    Bytes(Box<[f32; 256]>),
}

/// Cuts a little-endian stream of bits into `codes` of up to eight `bits` each. The stream may end
/// within the last eight.
pub(crate) fn unpack(bytes: &[u8], bits: usize, codes: &mut [[u8; 8]]) {
    match bits {
        4 => unpack_nibbles(bytes, [0, 4], codes),
        8 => codes.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes),
        _ => {
            for (packed, codes) in bytes.chunks(bits).zip(codes) {
                let word = packed.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                *codes = std::array::from_fn(|at| (word >> (at * bits)) as u8 & mask(bits));
            }
        }
    }
}

/// Takes two codes from each byte, at these shifts.
#[inline(always)]
pub(crate) fn unpack_nibbles(bytes: &[u8], shifts: [u8; 2], codes: &mut [[u8; 8]]) {
    let pairs = codes.as_flattened_mut().as_chunks_mut::<2>().0;
    vectorized(
        #[inline(always)]
        || {
            for (&byte, pair) in bytes.iter().zip(pairs) {
                *pair = [byte >> shifts[0] & 15, byte >> shifts[1] & 15];
            }
        },
    );
}

/// Takes the code at bit `shift` of each word. What does not fit a word of `low` is in `high`.
pub(crate) fn extract([low, high]: [&[u32]; 2], shift: usize, bits: usize, codes: &mut [u8]) {
    let (shift, mask) = (shift as u32, mask(bits));
    vectorized(
        #[inline(always)]
        || {
            for ((low, high), code) in low.iter().zip(high).zip(codes) {
                *code = (low >> shift | high << 1 << (31 - shift)) as u8 & mask;
            }
        },
    );
}

fn mask(bits: usize) -> u8 {
    u8::MAX >> (8 - bits)
}

impl Codebook {
    pub fn decode(&self, codes: &[u8], out: &mut [u8]) {
        let out = out.as_chunks_mut().0;
        match self {
            &Self::Integers(offset) => vectorized(
                #[inline(always)]
                || map(codes, out, |code| (i32::from(code) + i32::from(offset)) as f32),
            ),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the instructions were detected.
            Self::Nibbles(table) if Cpu::detect().has_avx2() => unsafe {
                look_up_avx2(table, codes, out);
            },
            Self::Nibbles(table) => map(codes, out, |code| table[usize::from(code & 15)]),
            Self::Bytes(table) => map(codes, out, |code| table[usize::from(code)]),
        }
    }
}

#[inline(always)]
fn map(codes: &[u8], out: &mut [Float], value: impl Fn(u8) -> f32) {
    codes.iter().zip(out).for_each(|(&code, out)| *out = value(code).to_ne_bytes());
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn look_up_avx2(table: &[f32; 16], codes: &[u8], out: &mut [Float]) {
    use std::arch::x86_64::*;

    let [low, high]: [__m256; 2] = bytemuck::cast(*table);
    let ((vectors, rest), (outs, out_rest)) = (codes.as_chunks::<8>(), out.as_chunks_mut::<8>());
    for (&codes, out) in vectors.iter().zip(outs) {
        let codes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(codes)));
        let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
        let halves = (_mm256_permutevar8x32_ps(low, codes), _mm256_permutevar8x32_ps(high, codes));
        *out = bytemuck::cast(_mm256_blendv_ps(halves.0, halves.1, is_high));
    }
    map(rest, out_rest, |code| table[usize::from(code & 15)]);
}

impl Operator {
    /// Applies each operand to a block of `width` values. `skip` values of the first are not there.
    pub fn apply(self, values: &mut [u8], operands: &[f32], width: usize, skip: usize) {
        let values = values.as_chunks_mut().0;
        vectorized(
            #[inline(always)]
            || match self {
                Self::Add => apply(values, operands, width, skip, |a, b| a + b),
                Self::Subtract => apply(values, operands, width, skip, |a, b| a - b),
                Self::Multiply => apply(values, operands, width, skip, |a, b| a * b),
                Self::Divide => apply(values, operands, width, skip, |a, b| a / b),
            },
        );
    }
}

#[inline(always)]
fn apply(
    mut values: &mut [Float],
    operands: &[f32],
    width: usize,
    skip: usize,
    operator: impl Fn(f32, f32) -> f32,
) {
    let one = |value: Float, operand| operator(f32::from_ne_bytes(value), operand).to_ne_bytes();
    if width == 1 {
        return values.iter_mut().zip(operands).for_each(|(value, &by)| *value = one(*value, by));
    }
    let mut len = width - skip;
    for &operand in operands {
        let (block, rest) = values.split_at_mut(len.min(values.len()));
        // Blocks can be as short as 16, which is less than a loop that the compiler has unrolled.
        let (vectors, tail) = block.as_chunks_mut::<16>();
        for vector in vectors {
            vector.iter_mut().for_each(|value| *value = one(*value, operand));
            // Or the compiler would vectorize across these vectors, by gathering.
            std::hint::black_box(());
        }
        tail.iter_mut().for_each(|value| *value = one(*value, operand));
        (values, len) = (rest, width);
    }
}

/// Runs `work`, which must be inlined, with the widest vectors that the processor has.
#[inline(always)]
fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn avx2(work: impl FnOnce()) {
        work();
    }
    match Cpu::detect() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instructions were detected.
        cpu if cpu.has_avx2() => unsafe { avx2(work) },
        _ => work(),
    }
}
