use half::{bf16, f16};

use super::model::{Model, Value};
use super::*;
use crate::dtype::ByteOrder::{Big, Little};
use crate::dtype::DType::*;
use crate::error::ErrorKind;
use crate::kernel::{Grid, read};

const NARROW_FLOATS: [DType; 7] = [F16, BF16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0];

fn plain_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.size().is_some())
}

fn real_types() -> impl Iterator<Item = DType> {
    plain_types().filter(|dtype| dtype.kind() != DTypeKind::Complex)
}

fn run(conversion: Conversion, src: &[u8]) -> Result<Vec<u8>> {
    let blocks = src.len() / conversion.input_block_bytes();
    // Both sides lie at odd addresses.
    let (src, mut out) =
        ([&[0], src].concat(), vec![0xaa; 1 + blocks * conversion.output_block_bytes()]);
    read(
        &src,
        &Grid::contiguous(1, conversion.input_block_bytes(), blocks),
        conversion,
        &mut out[1..],
    )?;
    Ok(out.split_off(1))
}

/// Converts little-endian bytes, and checks that the portable loops give the very same.
fn convert(from: DType, to: DType, src: &[u8]) -> Result<Vec<u8>> {
    let [best, portable] = [Cpu::detect(), Cpu::PORTABLE]
        .map(|cpu| run(Conversion::for_cpu(cpu, from, Little, to, Little)?, src));
    assert!(
        best.as_ref().ok() == portable.as_ref().ok(),
        "{from} to {to} depends on the processor"
    );
    best
}

fn to_bytes(dtype: DType, codes: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    codes
        .iter()
        .for_each(|code| bytes.extend_from_slice(&code.to_le_bytes()[..dtype.block_bytes()]));
    bytes
}

fn to_code(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |code, &byte| code << 8 | u64::from(byte))
}

fn check_against_model(from: DType, codes: &[u64], targets: impl IntoIterator<Item = DType>) {
    let source = Model::of(from);
    let values: Vec<Value> = codes.iter().map(|&code| source.value(code)).collect();
    for to in targets.into_iter().filter(|&to| to != from) {
        let target = Model::of(to);
        let (mut fitting, mut expected, mut misfits) = (Vec::new(), Vec::new(), Vec::new());
        for (&code, &value) in codes.iter().zip(&values) {
            match target.code(value) {
                Some(wanted) => {
                    fitting.push(code);
                    expected.push(wanted);
                }
                None => misfits.push(code),
            }
        }
        let out = convert(from, to, &to_bytes(from, &fitting)).unwrap();
        for ((code, wanted), got) in fitting.iter().zip(expected).zip(out.chunks(to.block_bytes()))
        {
            let got = to_code(got);
            let is_right = got == wanted || target.is_nan(got) && target.is_nan(wanted);
            assert!(is_right, "{from} {code:#x} became {to} {got:#x}, not {wanted:#x}");
        }
        // Each misfit needs a call of its own, so long lists are sampled.
        for &code in misfits.iter().step_by(misfits.len() / 500 + 1) {
            let error = convert(from, to, &to_bytes(from, &[code])).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidValue, "{from} {code:#x} to {to}");
        }
    }
}

fn every_pattern(dtype: DType) -> Vec<u64> {
    (0..1 << (8 * dtype.block_bytes())).collect()
}

#[test]
fn every_byte_converts_to_every_type() {
    for from in real_types().filter(|from| from.block_bytes() == 1) {
        check_against_model(from, &every_pattern(from), real_types());
    }
}

#[test]
fn every_16_bit_float_converts_to_every_type() {
    for from in [F16, BF16] {
        check_against_model(from, &every_pattern(from), real_types());
    }
}

#[test]
fn every_16_bit_integer_converts() {
    for from in [U16, I16] {
        check_against_model(
            from,
            &every_pattern(from),
            [Bool, U8, I8, U16, I16, I64, F16, BF16, F32],
        );
    }
}

/// Each value and each tie of a narrow float, subnormals and the edge of overflow included.
fn values_and_ties(dtype: DType) -> Vec<f64> {
    let model = Model::of(dtype);
    let positive = model.ladder().windows(2).flat_map(|pair| [pair[0], (pair[0] + pair[1]) / 2.0]);
    let extremes = [1e-300, 1e-45, 3.4e38, 1e300, f64::INFINITY, f64::NAN];
    let all: Vec<f64> = positive.chain(extremes).collect();
    // In a long list, a sample is enough to show that the sign does not matter.
    all.iter().copied().chain(all.iter().step_by(all.len() / 10_000 + 1).map(|x| -x)).collect()
}

#[test]
fn f32_rounds_to_nearest_even() {
    for to in NARROW_FLOATS {
        let near = |x: f32| [x.next_down(), x, x.next_up()].map(|x| x.to_bits().into());
        let codes: Vec<u64> =
            values_and_ties(to).into_iter().flat_map(|x| near(x as f32)).collect();
        check_against_model(F32, &codes, [to]);
    }
}

#[test]
fn f64_rounds_once() {
    for to in NARROW_FLOATS {
        let near = |x: f64| [x.next_down(), x, x.next_up()].map(f64::to_bits);
        let codes: Vec<u64> = values_and_ties(to).into_iter().flat_map(near).collect();
        check_against_model(F64, &codes, [to]);
    }
}

#[test]
fn wide_integers_round_once_and_never_wrap() {
    // Powers of two, and the ties of each float type above them, give or take one.
    let mut integers = vec![0];
    for power in 0..=64 {
        for tie in [0, 1, 4, 8, 11, 24, 53].map(|precision| 1i128 << power >> precision) {
            let centres = [(1 << power) + tie, (1 << power) + 3 * tie];
            integers.extend(centres.iter().flat_map(|x| [x - 1, *x, x + 1, -x - 1, -x, 1 - x]));
        }
    }
    for from in [U32, I32, U64, I64] {
        let model = Model::of(from);
        let codes: Vec<u64> =
            integers.iter().filter_map(|&x| model.code(Value::Integer(x))).collect();
        check_against_model(from, &codes, real_types());
    }
}

#[test]
fn floats_truncate_up_to_the_ends_of_each_integer_type() {
    let ends = [0, 7, 8, 15, 16, 31, 32, 63, 64].map(|power| 2f64.powi(power));
    let around = ends.iter().flat_map(|end| [-1.0, -0.5, 0.0, 0.5, 1.0].map(|by| end + by));
    let values: Vec<f64> = around.chain([f64::NAN, f64::INFINITY]).flat_map(|x| [x, -x]).collect();
    let doubles = values.iter().flat_map(|x| [x.next_down(), *x, x.next_up()].map(f64::to_bits));
    check_against_model(F64, &doubles.collect::<Vec<_>>(), real_types());
    let singles = values.iter().map(|&x| x as f32).flat_map(|x| [x.next_down(), x, x.next_up()]);
    check_against_model(
        F32,
        &singles.map(|x| x.to_bits().into()).collect::<Vec<_>>(),
        real_types(),
    );
}

#[test]
fn half_agrees() {
    let patterns = to_bytes(U16, &every_pattern(U16));
    let widened = convert(F16, F32, &patterns).unwrap();
    for (code, single) in (0..=u16::MAX).zip(widened.chunks(4)) {
        assert_eq!(single, f16::from_bits(code).to_f32().to_le_bytes());
    }
    let rng = &mut fastrand::Rng::with_seed(1);
    let codes: Vec<u64> = (0..50_001).map(|_| rng.u32(..).into()).collect();
    let [halves, brains] = [F16, BF16].map(|to| convert(F32, to, &to_bytes(F32, &codes)).unwrap());
    for ((&code, half), brain) in codes.iter().zip(halves.chunks(2)).zip(brains.chunks(2)) {
        let value = f32::from_bits(code as u32);
        assert_eq!(half, f16::from_f32(value).to_le_bytes());
        assert!(value.is_nan() || brain == bf16::from_f32(value).to_le_bytes());
    }
}

#[test]
fn any_length_and_byte_order_gives_the_same_values() {
    let swapped = |dtype: DType, bytes: &[u8]| -> Vec<u8> {
        let parts = if dtype.kind() == DTypeKind::Complex { 2 } else { 1 };
        bytes
            .chunks(dtype.block_bytes() / parts)
            .flat_map(|part| part.iter().rev())
            .copied()
            .collect()
    };
    let counting: Vec<u8> = (0..603).map(|i| (i % 100 + 1) as u8).collect();
    for (from, to) in plain_types().flat_map(|from| plain_types().map(move |to| (from, to))) {
        let src = convert(U8, from, &counting).unwrap();
        if from.kind() == DTypeKind::Complex && to.kind() != DTypeKind::Complex && to != Bool {
            continue;
        }
        // The largest values round up to 128 in `f8_e8m0`.
        let Ok(expected) = convert(from, to, &src) else {
            assert_eq!((from, to), (F8E8M0, I8));
            continue;
        };
        let big = Conversion::new(from, Big, to, Big).unwrap();
        assert!(
            run(big, &swapped(from, &src)).unwrap() == swapped(to, &expected),
            "{from} to {to}"
        );
        let mixed = Conversion::new(from, Little, to, Big).unwrap();
        for len in [0, 1, 7, 8, 9, 33] {
            let out = run(mixed, &src[..len * from.block_bytes()]).unwrap();
            assert_eq!(out, swapped(to, &expected[..len * to.block_bytes()]), "{from} to {to}");
        }
    }
}

#[test]
fn complex_numbers_convert_part_by_part() {
    let singles = |parts: &[f32]| parts.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<u8>>();
    let doubles = |parts: &[f64]| parts.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<u8>>();
    assert_eq!(convert(I8, C64, &[0xfe]).unwrap(), singles(&[-2.0, 0.0]));
    assert_eq!(convert(F64, C64, &doubles(&[0.3])).unwrap(), singles(&[0.3, 0.0]));
    assert_eq!(convert(U32, C128, &[0xff; 4]).unwrap(), doubles(&[4_294_967_295.0, 0.0]));
    assert_eq!(convert(C64, C128, &singles(&[1.5, -2.0])).unwrap(), doubles(&[1.5, -2.0]));
    assert_eq!(
        convert(C128, C64, &doubles(&[0.1, 1e300])).unwrap(),
        singles(&[0.1, f32::INFINITY])
    );
    assert_eq!(convert(C64, Bool, &singles(&[0.0, -0.0, 0.0, 1.0, 1.0, 0.0])).unwrap(), [0, 1, 1]);
    assert_eq!(convert(C128, Bool, &doubles(&[0.0, -0.0, 0.0, 1e-300])).unwrap(), [0, 1]);
}

#[test]
fn four_bit_floats_unpack_low_nibble_first() {
    let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0f32];
    let value =
        |code: u8| magnitudes[usize::from(code & 7)] * if code & 8 == 0 { 1.0 } else { -1.0 };
    let pairs: Vec<u8> = (0..=255).collect();
    let expected = pairs.iter().flat_map(|pair| [value(pair & 15), value(pair >> 4)]);
    assert_eq!(
        convert(F4, F32, &pairs).unwrap(),
        expected.flat_map(f32::to_le_bytes).collect::<Vec<_>>()
    );
    assert_eq!(convert(F4, I8, &[0xf3]).unwrap(), [1, -6i8 as u8]);
}

#[test]
fn the_same_type_is_copied_untouched() {
    for &dtype in DType::ALL.iter().chain(&[Opaque(4)]) {
        assert!(Conversion::new(dtype, Big, dtype, Big).unwrap().is_identity());
    }
    for dtype in [Bool, U8, F4, F6E2M3, MXFP4, NVFP4, Opaque(4)] {
        assert!(Conversion::new(dtype, Big, dtype, Little).unwrap().is_identity());
    }
    let swap = Conversion::new(F32, Big, F32, Little).unwrap();
    assert_eq!(run(swap, &[0x7f, 0x80, 0, 1]).unwrap(), [1, 0, 0x80, 0x7f]);
}

#[test]
fn every_pair_of_types_converts_or_is_unsupported() {
    let all = || DType::ALL.iter().copied().chain([Opaque(4)]);
    for (from, to) in all().flat_map(|from| all().map(move |to| (from, to))) {
        match Conversion::new(from, Big, to, Big) {
            Ok(conversion) => {
                let bytes = to.byte_len(from.block_elements()).unwrap() as usize;
                assert_eq!(
                    run(conversion, &vec![0; 3 * from.block_bytes()]).unwrap().len(),
                    3 * bytes
                );
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported),
        }
    }
}

#[test]
fn errors_say_why() {
    let why = |from, to, src: &[u8]| convert(from, to, src).unwrap_err().to_string();
    assert_eq!(
        why(F32, I8, &128.1f32.to_le_bytes()),
        "the f32 value 128.1 does not fit i8, which holds -128 to 127"
    );
    assert!(why(F16, U64, &[0xff; 2]).starts_with("the f16 value NaN does not fit u64"));
    assert!(why(U64, I8, &[0xff; 8]).contains("value 18446744073709551615 does not fit i8"));
    assert_eq!(why(C64, F32, &[]), "cannot convert c64 to f32: the imaginary parts would be lost");
    assert!(why(F32, Q8_0, &[]).ends_with("quantizing is not supported"));
    assert!(why(F32, F4, &[]).contains("packing"));
    for from in [Q8_1, Q8K, F6E3M2, Opaque(4)] {
        assert!(why(from, F32, &[]).ends_with("the raw bytes are still available"));
    }
    let swap = Conversion::new(Q8K, Big, Q8K, Little).unwrap_err();
    assert!(swap.message().starts_with("cannot change the byte order of q8_k"));
}
