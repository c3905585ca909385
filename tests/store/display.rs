//! The line that a tensor prints.

use tensorfile::{ByteOrder, C64, DType, RawTensor, Tensor, TensorMut, bf16};

use crate::support::*;

#[test]
fn six_values_are_shown_and_more_are_elided() -> Outcome {
    let seven = tensor(&[1i8, 2, 3, 4, 5, 6, -7]);
    assert_eq!(seven.to_string(), "tensor([1, 2, 3, ..., 5, 6, -7], dtype=i8, shape=[7])");
    let six = seven.slice(0, ..6)?.reshape(&[2, 3])?.transpose(0, 1)?;
    assert_eq!(six.to_string(), "tensor([1, 4, 2, 5, 3, 6], dtype=i8, shape=[3, 2])");
    assert_eq!(six.view::<i8>()?.to_string(), six.to_string());
    assert_eq!(seven.select(0, 6)?.to_string(), "tensor([-7], dtype=i8, shape=[])");
    assert_eq!(seven.slice(0, ..0)?.to_string(), "tensor([], dtype=i8, shape=[0])");
    Ok(())
}

#[test]
fn each_kind_of_dtype_has_its_notation() -> Outcome {
    let bytes = |bytes: &[u8], dtype| Tensor::from_owner(bytes.to_vec(), dtype, 0, None);
    for (tensor, values) in [
        (tensor(&[u64::MAX]), "[18446744073709551615]"),
        (tensor(&[0.1f64, f64::NAN]), "[0.1, NaN]"),
        (tensor(&[bf16::ONE, bf16::NEG_INFINITY]), "[1.0, -inf]"),
        (tensor(&[true, false]), "[true, false]"),
        (tensor(&[C64 { re: 1.0, im: -2.0 }]), "[1.0-2.0i]"),
        (bytes(&[1, 2], DType::U16)?.with_byte_order(ByteOrder::Big), "[258]"),
        (bytes(&[0x72], DType::F4)?, "[1.0, 6.0]"),
        (bytes(b"ab", DType::Opaque(2))?, "[0x6162]"),
        (bytes(&[0; 3], DType::F6E2M3)?, "<cannot convert"),
    ] {
        assert!(tensor.to_string().starts_with(&format!("tensor({values}")), "{tensor}");
    }
    Ok(())
}

#[test]
fn the_values_are_those_of_the_moment() -> Outcome {
    let raw = RawTensor::zeros(DType::U8, &[2])?;
    assert_eq!(raw.to_string(), "tensor([0, 0], dtype=u8, shape=[2])");
    raw.clone().scatter(&[1], &[5u8])?;
    assert_eq!(raw.to_string(), "tensor([0, 5], dtype=u8, shape=[2])");

    let mut elements = [0u8];
    let mut tensor = TensorMut::from_slice(&mut elements, &[1])?;
    tensor.reborrow().view_mut::<u8>()?[0] = 3;
    assert_eq!(tensor.to_string(), "tensor([3], dtype=u8, shape=[1])");
    Ok(())
}
