//! The schemes are held against their libraries in `tests/interop/test_quantized.py`.

use std::fs;

use serde_json::{Value, json};

use super::computed::{Blocks, Packing, WHOLE, blockwise, transposed, unpack};
use super::*;
use crate::kernel::scaled::{Codebook, Operator};
use crate::ops::{self, ConvertOptions, VerifyOptions};
use crate::{ErrorKind, Fallback, OpenOptions, Tensor};

/// Reads all of it, and runs that start and end anywhere.
fn assert_holds(tensor: &Tensor, wanted: &[f32], random: &mut fastrand::Rng) {
    assert!(tensor.to_vec::<f32>().unwrap() == wanted);
    let flat = tensor.reshape(&[wanted.len()]).unwrap();
    for _ in 0..30 {
        let start = random.usize(..wanted.len());
        let run = start..wanted.len().min(start + random.usize(..300));
        let part = flat.slice(0, run.clone()).unwrap();
        part.prefetch().unwrap();
        assert_eq!(part.to_vec::<f32>().unwrap(), wanted[run]);
    }
}

#[test]
fn codes_of_any_width_are_unpacked_from_any_place() {
    let (random, shape) = (&mut fastrand::Rng::with_seed(1), [2, 43, 75]);
    let streams =
        (1..=8).flat_map(|bits| [(Packing::Rows(bits), bits), (Packing::Columns(bits), bits)]);
    for (packing, bits) in streams.chain([(Packing::InterleavedColumns, 4)]) {
        let (axis, mut packed) = (if packing == Packing::Rows(bits) { 2 } else { 1 }, shape);
        packed[axis] = (shape[axis] * bits).div_ceil(32);
        let words: Vec<u32> = (0..packed.iter().product()).map(|_| random.u32(..)).collect();
        let code = |element: usize| {
            let at = [element / (43 * 75), element / 75 % 43, element % 75];
            let place = match packing {
                Packing::InterleavedColumns => at[1] / 8 * 8 + [0, 4, 1, 5, 2, 6, 3, 7][at[1] % 8],
                _ => at[axis],
            };
            let bit = |number: usize| {
                let (mut at, bit) = (at, place * bits + number);
                at[axis] = bit / 32;
                (words[(at[0] * packed[1] + at[1]) * packed[2] + at[2]] >> (bit % 32) & 1) << number
            };
            (0..bits).map(bit).sum::<u32>() as f32 - 3.0
        };
        let wanted: Vec<f32> = (0..shape.iter().product()).map(code).collect();
        let codebook = match bits {
            4 => Codebook::Nibbles(std::array::from_fn(|code| code as f32 - 3.0)),
            _ => Codebook::Integers(-3),
        };
        let words = Tensor::from_vec(words, &packed).unwrap();
        assert_holds(&unpack(words, packing, codebook, &shape).unwrap(), &wanted, random);
    }
}

#[test]
fn each_block_gets_its_own_operand() {
    let random = &mut fastrand::Rng::with_seed(2);
    let counting = |shape: &[usize]| {
        let numbers = (1..=shape.iter().product()).map(|number: usize| number as f32);
        Tensor::from_vec(numbers.collect(), shape).unwrap()
    };
    for (shape, block, is_reordered) in [
        ([2, 37, 100], [16, 48], false),
        ([2, 5, 100], [1, 16], true),
        ([3, 70, 9], [32, 1], false),
        ([2, 9, 21], [WHOLE, WHOLE], false),
        // These take several patches.
        ([1, 2, 70_001], [1, 100], false),
        ([1, 300, 300], [128, 128], false),
    ] {
        let (mut blocks, [_, rows, columns]) = (Blocks::new(3, block), shape);
        let mut order: Vec<i32> = (0..columns).map(|column| (column / block[1]) as i32).collect();
        if is_reordered {
            random.shuffle(&mut order[40..]);
            blocks.of_columns = Some(Tensor::from_vec(order.clone(), &[columns]).unwrap());
        }
        let grid = blocks.grid(&shape);
        let value = |at: usize| {
            let band = at / (rows * columns) * grid[1] + at / columns % rows / block[0];
            (at + 1) as f32 * (band * grid[2] + order[at % columns] as usize + 1) as f32
        };
        let wanted: Vec<f32> = (0..shape.iter().product()).map(value).collect();
        let found = blockwise(counting(&shape), Operator::Multiply, counting(&grid), &blocks);
        assert_holds(&found.unwrap(), &wanted, random);
    }
}

#[test]
fn an_unmapped_matrix_is_transposed_across_its_bands() {
    let (random, folder) = (&mut fastrand::Rng::with_seed(3), tempfile::tempdir().unwrap());
    let (path, shape) = (folder.path().join("a.npy"), [2, 300, 500]);
    // The second has the same shape, and must not be served from the first one's bands.
    for first in [0, 7] {
        let stored = Tensor::from_vec((first..first + 300_000u32).collect(), &shape).unwrap();
        crate::save(&path, [("data", stored.clone())]).unwrap();
        let unmapped = Store::open_unmapped(&path).unwrap().tensor("data").unwrap();
        let wanted = stored.transpose(1, 2).unwrap().to_vec::<f32>().unwrap();
        assert_holds(&transposed(&unmapped).unwrap(), &wanted, random);
    }
}

type Spec<'a> = (&'a str, DType, &'a [usize]);

const FP8: [Spec<'_>; 4] = [
    ("a.weight", DType::F8E4M3, &[6, 8]),
    ("a.weight_scale_inv", DType::F32, &[2, 2]),
    ("a.input_scale", DType::F32, &[]),
    ("norm.weight", DType::BF16, &[8]),
];

const GPTQ: [Spec<'_>; 4] = [
    ("a.qweight", DType::I32, &[2, 8]),
    ("a.qzeros", DType::I32, &[2, 1]),
    ("a.scales", DType::F16, &[2, 8]),
    ("a.g_idx", DType::I32, &[16]),
];

fn fp8_blocks(block: Value) -> Value {
    json!({"quant_method": "fp8", "weight_block_size": block})
}

/// A model whose every byte is `0x38`.
fn model(scheme: &Value, tensors: &[Spec<'_>]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let filled = tensors.iter().map(|&(name, dtype, shape)| {
        let len = dtype.byte_len(shape.iter().product()).unwrap() as usize;
        let bytes = Tensor::from_vec(vec![0x38u8; len], &[len]).unwrap();
        (name, bytes.reinterpret(dtype).unwrap().reshape(shape).unwrap())
    });
    crate::save(folder.path().join("model.safetensors"), filled).unwrap();
    let config = json!({"quantization_config": scheme}).to_string();
    fs::write(folder.path().join(CONFIG), config).unwrap();
    folder
}

fn dequantizing() -> OpenOptions {
    OpenOptions::new().dequantize(true)
}

#[test]
fn a_store_lists_weights_as_f32_and_no_scales() {
    let folder = model(&fp8_blocks(json!([4, 4])), &FP8);
    let store = dequantizing().open_unmapped(&folder).unwrap();
    assert_eq!(store.quantization().unwrap().as_deref(), Some("fp8"));
    let mut listed: Vec<_> = ops::list(&store).unwrap();
    listed.sort_by_key(|info| info.name);
    let listed = listed.iter().map(|info| (info.name, info.dtype, info.offset.is_some()));
    assert!(listed.eq([("a.weight", DType::F32, false), ("norm.weight", DType::BF16, true)]));
    let weight = store.tensor("a.weight").unwrap();
    assert_eq!(weight.to_vec::<f32>().unwrap(), [f32::from_bits(0x3838_3838); 48]);
    assert!(ops::verify(&store, &VerifyOptions::new()).unwrap().passes());
    assert!(ops::residency(&store).is_ok() && !store.is_stale());

    let options = dequantizing();
    assert_eq!(options.open_mut_unmapped(&folder).unwrap_err().kind(), ErrorKind::ReadOnly);
    assert_eq!(options.edit(folder.path()).unwrap_err().kind(), ErrorKind::ReadOnly);
    let mut private = options.copy_on_write(true).open_mut_unmapped(&folder).unwrap();
    assert_eq!(private.tensor_mut("a.weight").unwrap().view_mut::<f32>().unwrap().len(), 48);
}

#[test]
fn a_model_with_no_scheme_opens_as_it_is() {
    let norm_scale = ("norm.scale", DType::F32, &[8][..]);
    let folder = model(&Value::Null, &[FP8[0], FP8[2], FP8[3], norm_scale]);
    for _ in ["with a config", "without one"] {
        let store = dequantizing().open_unmapped(&folder).unwrap();
        assert_eq!((store.len(), store.quantization().unwrap()), (4, None));
        assert_eq!(store.fallback(), Some(Fallback::Requested));
        drop(fs::remove_file(folder.path().join(CONFIG)));
    }
}

#[test]
fn codes_with_no_scheme_do_not_pass_for_weights() {
    let bytes = |name| (name, DType::U8, &[4][..]);
    for tensors in [
        &FP8[..],
        &GPTQ,
        &[FP8[0], ("a.scale_weight", DType::F32, &[])],
        &[bytes("a_blocks"), bytes("a_scales")],
        &[bytes("a.weight"), bytes("a.weight.absmax")],
    ] {
        let folder = model(&Value::Null, tensors);
        for _ in ["with a config", "without one"] {
            let error = dequantizing().open_unmapped(&folder).unwrap_err();
            assert_eq!(error.tensor_name(), Some(tensors[0].0));
            assert!(error.message().contains("quantization_config"), "{error}");
            drop(fs::remove_file(folder.path().join(CONFIG)));
        }
    }
}

#[test]
fn an_early_mlx_model_is_refused_by_name() {
    let folder = model(&Value::Null, &[("a.weight", DType::U32, &[2, 8]), GPTQ[2]]);
    let config = json!({"quantization": {"group_size": 64, "bits": 4}});
    fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
    assert!(dequantizing().open_unmapped(&folder).unwrap_err().message().contains("mlx"));
}

#[test]
fn damage_to_a_scale_is_found_through_its_weight() {
    let folder = model(&fp8_blocks(json!([4, 4])), &FP8);
    let (path, scales) = (folder.path().join("model.safetensors"), FP8[1].0);
    let stored = Store::open_unmapped(&path).unwrap();
    let offset = stored.catalog().entry(stored.catalog().find(scales).unwrap()).stored.start;
    let mut bytes = fs::read(&path).unwrap();
    bytes[offset as usize] ^= 1;
    drop(stored);
    fs::write(&path, bytes).unwrap();

    let checking = dequantizing().verify(true).open_unmapped(&path).unwrap();
    assert!(checking.tensor("norm.weight").is_ok());
    let store = dequantizing().open_unmapped(&path).unwrap();
    let converted =
        ops::convert(&store, folder.path().join("a.npz"), &ConvertOptions::new(), |_| ());
    for error in [checking.tensor("a.weight").unwrap_err(), converted.unwrap_err()] {
        assert_eq!((error.kind(), error.tensor_name()), (ErrorKind::Damaged, Some(scales)));
    }
    assert!(!ops::verify(&store, &VerifyOptions::new()).unwrap().passes());
}

#[test]
fn unknown_schemes_are_named_and_refused() {
    let groups = json!({"g": {"weights": {"num_bits": 4}}});
    let compressed = |key: &str, value: Value| json!({"quant_method": "compressed-tensors", "config_groups": groups, key: value});
    let rotation = json!({"config_groups": {"r4": {"apply": [{"location": "input"}]}}});
    for (scheme, name) in [
        (json!({"quant_method": "hqq"}), "hqq"),
        (json!({"bits": 4, "group_size": 64}), "mlx"),
        (json!({"quant_method": "awq", "version": "GEMV"}), "gemv"),
        (json!({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "bitsandbytes", "load_in_8bit": true}), "int8"),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
        (compressed("format", json!("marlin-24")), "marlin-24"),
        (compressed("sparsity_config", json!({"format": "sparse-bitmask"})), "sparse-bitmask"),
        (compressed("transform_config", rotation), "r4"),
    ] {
        let folder = model(&scheme, &FP8);
        let error = dequantizing().open_unmapped(&folder).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains(name),
            "{error}"
        );
        assert!(Store::open_unmapped(&folder).unwrap().quantization().unwrap().is_some());
    }
}

#[test]
fn what_does_not_fit_is_an_error_that_names_the_cause() {
    let gptq = |bits, group| json!({"quant_method": "gptq", "bits": bits, "group_size": group});
    let wide_zeros = [GPTQ[0], ("a.qzeros", DType::I32, &[2, 2]), GPTQ[2]];
    for (scheme, tensors, cause) in [
        (fp8_blocks(json!([2, 4])), &FP8[..], "blocks of 2 x 4"),
        (fp8_blocks(Value::Null), &FP8, "no block size"),
        (fp8_blocks(json!([0, 4])), &FP8, "weight_block_size"),
        (fp8_blocks(json!("big")), &FP8, "weight_block_size"),
        (fp8_blocks(json!([4, 4])), &FP8[..1], "has no scales"),
        (fp8_blocks(json!([4, 4])), &FP8[1..], "belongs to no weight"),
        (fp8_blocks(json!([4, 4])), &GPTQ, "belongs to no weight"),
        (gptq(4, 8), &FP8, "has no scales"),
        (gptq(4, 8), &GPTQ[..2], "a.scales"),
        (gptq(4, 4), &GPTQ, "group_size of 4"),
        (gptq(4, 0), &GPTQ, "group_size is 0"),
        (gptq(8, 8), &GPTQ, "at 8 bits"),
        (gptq(64, 8), &GPTQ, "bits is 64"),
        (gptq(4, 8), &wide_zeros, "a.qzeros"),
        (gptq(4, 8), &GPTQ, "g_idx names group 943208504"),
        (json!(7), &FP8, "config.json"),
    ] {
        let folder = model(&scheme, tensors);
        let store = dequantizing().open_unmapped(&folder);
        let error = store.and_then(|store| store.load(None).map(drop)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_scheme_is_found_in_a_sub_config_and_past_pythons_numbers() {
    let folder = model(&Value::Null, &FP8);
    let config = r#"{"limit": Infinity, "text_config": {"quantization_config": SCHEME}}"#;
    let config = config.replace("SCHEME", &fp8_blocks(json!([4, 4])).to_string());
    fs::write(folder.path().join(CONFIG), &config).unwrap();
    assert_eq!(dequantizing().open_unmapped(&folder).unwrap().len(), 2);

    fs::write(folder.path().join(CONFIG), &config[..50]).unwrap();
    let error = dequantizing().open_unmapped(&folder).unwrap_err();
    assert!(error.kind() == ErrorKind::Malformed && error.path().unwrap().ends_with(CONFIG));
}
