//! Negating and conjugating in place, for PyTorch's lazy flags.

use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Result, bail};

/// Conjugates and negates the elements in `bytes`. Integers wrap, and real numbers are their own
/// conjugates.
pub(crate) fn flip_signs(
    bytes: &mut [u8],
    dtype: DType,
    order: ByteOrder,
    conjugate: bool,
    negate: bool,
) -> Result<()> {
    let size = dtype.block_bytes();
    match (dtype.kind(), dtype) {
        (DTypeKind::Complex, _) => {
            if negate {
                flip_sign_bits(bytes, size, sign_byte(size / 2, order));
            }
            if negate != conjugate {
                flip_sign_bits(bytes, size, size / 2 + sign_byte(size / 2, order));
            }
        }
        _ if !negate => {}
        (DTypeKind::Signed | DTypeKind::Unsigned, _) => {
            bytes.chunks_exact_mut(size).for_each(|integer| match order {
                ByteOrder::Little => negate_integer(integer.iter_mut()),
                ByteOrder::Big => negate_integer(integer.iter_mut().rev()),
            });
        }
        (_, DType::F4) => bytes.iter_mut().for_each(|pair| *pair ^= 0x88),
        (_, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz) => {
            // Zero and NaN differ in nothing but the sign bit.
            bytes.iter_mut().filter(|code| **code & 0x7f != 0).for_each(|code| *code ^= 0x80);
        }
        (DTypeKind::Float, _) if dtype.size().is_some() && dtype != DType::F8E8M0 => {
            flip_sign_bits(bytes, size, sign_byte(size, order));
        }
        _ => bail!(Unsupported, "cannot negate {dtype} elements"),
    }
    Ok(())
}

fn sign_byte(size: usize, order: ByteOrder) -> usize {
    match order {
        ByteOrder::Little => size - 1,
        ByteOrder::Big => 0,
    }
}

fn flip_sign_bits(bytes: &mut [u8], size: usize, sign_byte: usize) {
    bytes.chunks_exact_mut(size).for_each(|element| element[sign_byte] ^= 0x80);
}

fn negate_integer<'a>(lowest_first: impl Iterator<Item = &'a mut u8>) {
    let mut carry = true;
    for byte in lowest_first {
        (*byte, carry) = (!*byte).overflowing_add(carry.into());
    }
}
