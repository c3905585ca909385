//! The IQ1, IQ2 and IQ3 types, whose codes each select four or eight values from a codebook.

use std::array::from_fn;

use bytemuck::cast;

use super::{Floats, Lanes, Simd, bytes_at, codebooks, f16_at, field, u16_at, u32_at};

/// Eight sign bits for each seven: the last one makes the number of negatives even.
static EVEN_SIGNS: [u8; 128] = {
    let (mut signs, mut seven) = ([0; 128], 0u8);
    while seven < 128 {
        signs[seven as usize] = seven | (seven.count_ones() as u8 & 1) << 7;
        seven += 1;
    }
    signs
};

/// A group's sign bits, from the low seven bits of each half's number.
#[inline(always)]
fn even_signs(halves: [u32; 2]) -> [u8; 2] {
    from_fn(|half| EVEN_SIGNS[halves[half] as usize & 127])
}

/// The scale and a group's signs, from the word that IQ2_XXS and IQ3_XXS have for each 32 values.
#[inline(always)]
fn factor_and_signs(word: u32, group: usize) -> (f32, [u8; 2]) {
    let signs = word >> (group % 2 * 14);
    (0.5 + (word >> 28) as f32, even_signs([signs, signs >> 7]))
}

#[inline(always)]
fn signed(simd: impl Simd, magnitudes: [u8; 16], signs: [u8; 2], scale: f32) -> Floats {
    simd.load(&magnitudes).negate_where(simd.spread(u16::from_le_bytes(signs))).times(scale)
}

/// Nibble number `index` of those that start at `at`.
#[inline(always)]
fn nibble(block: &[u8], at: usize, index: usize) -> u8 {
    field(block[at + index / 2], 4, index % 2)
}

/// The position in a codebook whose low eight bits are stored apart from the rest.
#[inline(always)]
fn index(low: u8, high: u8) -> usize {
    usize::from(low) | usize::from(high) << 8
}

#[inline(always)]
pub(super) fn iq2_xxs(simd: impl Simd, block: &[u8; 66], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    fill_groups!(out, |group| {
        let at = 2 + group / 2 * 8;
        let entry = |half| codebooks::IQ2_XXS[usize::from(block[at + group % 2 * 2 + half])];
        let (factor, signs) = factor_and_signs(u32_at(block, at + 4), group);
        signed(simd, cast([entry(0), entry(1)]), signs, scale * factor * 0.25)
    });
}

#[inline(always)]
pub(super) fn iq2_xs(simd: impl Simd, block: &[u8; 74], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    fill_groups!(out, |group| {
        let code = |half: usize| u32::from(u16_at(block, 2 + 4 * group + 2 * half));
        let entry = |half| codebooks::IQ2_XS[code(half) as usize & 511];
        let signs = even_signs([code(0) >> 9, code(1) >> 9]);
        let factor = 0.5 + f32::from(nibble(block, 66, group));
        signed(simd, cast([entry(0), entry(1)]), signs, scale * factor * 0.25)
    });
}

#[inline(always)]
pub(super) fn iq2_s(simd: impl Simd, block: &[u8; 82], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    fill_groups!(out, |group| {
        let high = nibble(block, 66, group);
        let entry =
            |half| codebooks::IQ2_S[index(block[2 + 2 * group + half], field(high, 2, half))];
        let signs = *bytes_at(block, 34 + 2 * group);
        let factor = 0.5 + f32::from(nibble(block, 74, group));
        signed(simd, cast([entry(0), entry(1)]), signs, scale * factor * 0.25)
    });
}

#[inline(always)]
pub(super) fn iq3_xxs(simd: impl Simd, block: &[u8; 98], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    fill_groups!(out, |group| {
        let entry = |quarter| codebooks::IQ3_XXS[usize::from(block[2 + 4 * group + quarter])];
        let (factor, signs) = factor_and_signs(u32_at(block, 66 + group / 2 * 4), group);
        signed(simd, cast([entry(0), entry(1), entry(2), entry(3)]), signs, scale * factor * 0.5)
    });
}

#[inline(always)]
pub(super) fn iq3_s(simd: impl Simd, block: &[u8; 110], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    fill_groups!(out, |group| {
        let high = nibble(block, 66, group);
        let entry = |quarter| {
            codebooks::IQ3_S[index(block[2 + 4 * group + quarter], field(high, 1, quarter))]
        };
        let signs = *bytes_at(block, 74 + 2 * group);
        let factor = f32::from(1 + 2 * nibble(block, 106, group / 2));
        signed(simd, cast([entry(0), entry(1), entry(2), entry(3)]), signs, scale * factor)
    });
}

/// IQ1 values are -1, 0 or 1, shifted by an eighth. `high` has, for each half of the group, three
/// more bits of its index and then a bit that is set to shift down.
#[inline(always)]
fn iq1_group(simd: impl Simd, low: [u8; 2], high: [u8; 2], factor: u16, scale: f32) -> Floats {
    let eighths = |half: usize| {
        let entry = u64::from_ne_bytes(codebooks::IQ1[index(low[half], high[half] & 7)]);
        entry + u64::from(high[half] & 8 == 0) * u64::from_ne_bytes([2; 8])
    };
    let scale = scale * f32::from(2 * (factor & 7) + 1) * 0.125;
    simd.load(&cast([eighths(0), eighths(1)])).minus(9).times(scale)
}

#[inline(always)]
pub(super) fn iq1_s(simd: impl Simd, block: &[u8; 50], out: &mut [Floats; 16]) {
    let scale = f16_at(simd, block, 0);
    fill_groups!(out, |group| {
        let word = u16_at(block, 34 + group / 2 * 2);
        let high = |half: usize| (word >> (group % 2 * 6 + half * 3) & 7 | word >> 12 & 8) as u8;
        iq1_group(simd, *bytes_at(block, 2 + 2 * group), [high(0), high(1)], word >> 12, scale)
    });
}

#[inline(always)]
pub(super) fn iq1_m(simd: impl Simd, block: &[u8; 56], out: &mut [Floats; 16]) {
    // The block's scale is spread over the top four bits of these.
    let words: [u16; 4] = from_fn(|i| u16_at(block, 48 + 2 * i));
    let scale = simd.f16_to_f32(words.iter().fold(0, |code, word| code >> 4 | word & 0xf000));
    fill_groups!(out, |group| {
        let high = [block[32 + group], block[32 + group] >> 4];
        let factor = words[group / 4] >> (group % 4 * 3);
        iq1_group(simd, *bytes_at(block, 2 * group), high, factor, scale)
    });
}
