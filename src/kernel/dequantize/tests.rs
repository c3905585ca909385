use half::f16;

use super::*;
use crate::dtype::ByteOrder;
use crate::dtype::DType::*;
use crate::kernel::{Conversion, Grid, read};

/// Each type, with where its numbers of two bytes and of four lie.
const TYPES: [(DType, &[usize], Option<usize>); 13] = [
    (Q4_0, &[0], None),
    (Q4_1, &[0, 2], None),
    (Q5_0, &[0], Some(2)),
    (Q5_1, &[0, 2], Some(4)),
    (Q8_0, &[0], None),
    (Q2K, &[80, 82], None),
    (Q3K, &[108], None),
    (Q4K, &[0, 2], None),
    (Q5K, &[0, 2], None),
    (Q6K, &[208], None),
    (IQ4NL, &[0], None),
    (IQ4XS, &[0, 2], None),
    (MXFP4, &[], None),
];

/// Element `i` of a little-endian block, on its own.
fn element(dtype: DType, block: &[u8], i: usize) -> f32 {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let bits = |at: usize, lowest: usize, count: usize| {
        f32::from(block[at] >> lowest & ((1 << count) - 1))
    };
    let nibble = |at: usize| bits(at + i % 16, i / 16 % 2 * 4, 4);
    let fifth_bit = |at: usize| 16.0 * bits(at + i / 8, i % 8, 1);
    let k_nibble = |at: usize| bits(at + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
    let k_pair = |at: usize| bits(at + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2);
    let k_bit = |at: usize| bits(at + i % 32, i / 32, 1);
    let iq4 = |code: f32| f32::from(IQ4_VALUES[code as usize]);
    let (sixteen, thirty_two) = (i / 16, i / 32);
    let k_factor = |at: usize, lowest: usize| match thirty_two {
        j @ 0..4 => bits(at + j, 0, 6),
        j => bits(8 + j, lowest, 4) + 16.0 * bits(at + j - 4, 6, 2),
    };
    let k_value = |code: f32| half(0) * k_factor(4, 0) * code - half(2) * k_factor(8, 4);
    match dtype {
        Q4_0 => half(0) * (nibble(2) - 8.0),
        Q4_1 => half(0) * nibble(4) + half(2),
        Q5_0 => half(0) * (nibble(6) + fifth_bit(2) - 16.0),
        Q5_1 => half(0) * (nibble(8) + fifth_bit(4)) + half(2),
        Q8_0 => half(0) * f32::from(block[2 + i] as i8),
        Q2K => half(80) * bits(sixteen, 0, 4) * k_pair(16) - half(82) * bits(sixteen, 4, 4),
        Q3K => {
            let low = bits(96 + sixteen % 8, sixteen / 8 * 4, 4);
            let factor = low + 16.0 * bits(104 + sixteen % 4, sixteen / 4 * 2, 2) - 32.0;
            half(108) * factor * (k_pair(32) + 4.0 * k_bit(0) - 4.0)
        }
        Q4K => k_value(k_nibble(16)),
        Q5K => k_value(k_nibble(48) + 16.0 * k_bit(16)),
        Q6K => {
            let code = bits(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4) + 16.0 * k_pair(128) - 32.0;
            half(208) * f32::from(block[192 + sixteen] as i8) * code
        }
        IQ4NL => half(0) * iq4(nibble(2)),
        IQ4XS => {
            let low = bits(4 + thirty_two / 2, thirty_two % 2 * 4, 4);
            let factor = low + 16.0 * bits(2 + thirty_two / 4, thirty_two % 4 * 2, 2) - 32.0;
            half(0) * factor * iq4(nibble(8 + 16 * thirty_two))
        }
        MXFP4 => {
            let value = crate::dtype::small_float::f4_to_f32(nibble(1) as u8);
            (f64::from(value) * 2f64.powi(i32::from(block[0]) - 127)) as f32
        }
        _ => unreachable!(),
    }
}

fn run(conversion: Conversion, src: &[u8]) -> Vec<u8> {
    let block_bytes = conversion.input_block_bytes();
    let grid = Grid::contiguous(0, block_bytes, src.len() / block_bytes);
    let mut out = vec![0; grid.blocks() * conversion.output_block_bytes()];
    read(src, &grid, conversion, &mut out).unwrap();
    out
}

#[test]
fn random_blocks_match_their_formulas_in_either_byte_order() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for (dtype, shorts, word) in TYPES {
        let mut little = vec![0; dtype.byte_len(256 * 32).unwrap() as usize];
        rng.fill(&mut little);
        if dtype == MXFP4 {
            (little.iter_mut().step_by(17).zip(0..=255)).for_each(|(scale, code)| *scale = code);
        }
        let mut big = little.clone();
        for block in big.chunks_mut(dtype.block_bytes()) {
            shorts.iter().for_each(|&at| block.swap(at, at + 1));
            word.into_iter().for_each(|at| block[at..at + 4].reverse());
        }
        let swap = Conversion::new(dtype, ByteOrder::Big, dtype, ByteOrder::Little).unwrap();
        assert!(run(swap, &big) == little, "{dtype}");

        let elements = |block| (0..dtype.block_elements()).map(move |i| element(dtype, block, i));
        let expected: Vec<f32> = little.chunks(dtype.block_bytes()).flat_map(elements).collect();
        for (order, src) in [(ByteOrder::Little, &little), (ByteOrder::Big, &big)] {
            let [best, portable]: [Vec<f32>; 2] = [Cpu::detect(), Cpu::PORTABLE].map(|cpu| {
                let conversion = Conversion::for_cpu(cpu, dtype, order, F32, ByteOrder::NATIVE);
                bytemuck::pod_collect_to_vec(&run(conversion.unwrap(), src))
            });
            for (i, wanted) in expected.iter().enumerate() {
                let is_right = match wanted.is_nan() {
                    true => best[i].is_nan() && portable[i].is_nan(),
                    false => best[i] == *wanted && best[i].to_bits() == portable[i].to_bits(),
                };
                assert!(
                    is_right,
                    "{dtype} {order:?} [{i}]: {} and {}, not {wanted}",
                    best[i], portable[i]
                );
            }
        }
    }
}

/// `tests/interop` holds the values against gguf-py, but only for one processor and byte order.
#[test]
fn the_other_types_are_alike_on_every_processor_and_in_either_byte_order() {
    let every = |range: std::ops::Range<usize>, step| range.step_by(step).collect::<Vec<_>>();
    let types = [
        (IQ1S, [vec![0], every(34..50, 2)].concat(), vec![]),
        (IQ1M, every(48..56, 2), vec![]),
        (IQ2XXS, vec![0], every(6..66, 8)),
        (IQ2XS, every(0..66, 2), vec![]),
        (IQ2S, vec![0], vec![]),
        (IQ3XXS, vec![0], every(66..98, 4)),
        (IQ3S, vec![0], vec![]),
        (TQ1_0, vec![52], vec![]),
        (TQ2_0, vec![64], vec![]),
        (NVFP4, vec![], vec![]),
    ];
    let rng = &mut fastrand::Rng::with_seed(2);
    for (dtype, shorts, words) in types {
        let mut little = vec![0; dtype.byte_len(256 * 32).unwrap() as usize];
        rng.fill(&mut little);
        let mut big = little.clone();
        for block in big.chunks_mut(dtype.block_bytes()) {
            shorts.iter().for_each(|&at| block.swap(at, at + 1));
            words.iter().for_each(|&at| block[at..at + 4].reverse());
        }
        let decode = |cpu, order, src: &[u8]| -> Vec<Option<u32>> {
            let conversion = Conversion::for_cpu(cpu, dtype, order, F32, ByteOrder::NATIVE);
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(&run(conversion.unwrap(), src));
            values.iter().map(|value| (!value.is_nan()).then_some(value.to_bits())).collect()
        };
        let wanted = decode(Cpu::detect(), ByteOrder::Little, &little);
        assert!(decode(Cpu::PORTABLE, ByteOrder::Little, &little) == wanted, "{dtype}");
        assert!(decode(Cpu::detect(), ByteOrder::Big, &big) == wanted, "{dtype}");
    }
}
