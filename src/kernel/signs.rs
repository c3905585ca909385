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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::ByteOrder::{Big, Little};

    fn negated(dtype: DType, order: ByteOrder, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = bytes.to_vec();
        flip_signs(&mut bytes, dtype, order, true, true).map(|()| bytes)
    }

    #[test]
    fn complex_numbers_take_both_flags() {
        let cases = [
            (false, false, [1.0, 2.0f32]),
            (true, false, [1.0, -2.0]),
            (false, true, [-1.0, -2.0]),
            (true, true, [-1.0, 2.0]),
        ];
        for (conjugate, negate, expected) in cases {
            let mut little = [1.0, 2.0].map(f32::to_le_bytes);
            flip_signs(little.as_flattened_mut(), DType::C64, Little, conjugate, negate).unwrap();
            assert_eq!(little.map(f32::from_le_bytes), expected);
            let mut big = [1.0, 2.0].map(f64::to_be_bytes);
            flip_signs(big.as_flattened_mut(), DType::C128, Big, conjugate, negate).unwrap();
            assert_eq!(big.map(f64::from_be_bytes), expected.map(f64::from));
        }
    }

    #[test]
    fn integers_wrap() {
        for value in [0, 1, -1, 256, 0x1234_5600, i32::MIN, i32::MAX] {
            let wanted = value.wrapping_neg();
            assert_eq!(
                negated(DType::I32, Little, &value.to_le_bytes()).unwrap(),
                wanted.to_le_bytes()
            );
            assert_eq!(
                negated(DType::U32, Big, &value.to_be_bytes()).unwrap(),
                wanted.to_be_bytes()
            );
        }
    }

    #[test]
    fn floats_change_sign_if_they_have_one() {
        assert_eq!(negated(DType::BF16, Big, &[0x3f, 0x80, 0x80, 0]).unwrap(), [0xbf, 0x80, 0, 0]);
        assert_eq!(negated(DType::F8E5M2Fnuz, Little, &[0, 0x80, 1]).unwrap(), [0, 0x80, 0x81]);
        for dtype in [DType::Bool, DType::F8E8M0, DType::F6E2M3, DType::Q4_0, DType::Opaque(0)] {
            assert!(negated(dtype, Little, &[]).is_err());
            flip_signs(&mut [], dtype, Little, true, false).unwrap();
        }
    }
}
