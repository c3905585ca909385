//! Conversions that lose more than precision.

use tensorfile::ops::{self, ConvertOptions};
use tensorfile::{DType, Edit, SaveOptions, Tensor, TensorSpec, Writer};

use crate::logged::warnings;
use crate::{Folder, vector};

fn saving(dtype: DType, tensors: &[(&str, Tensor)]) -> String {
    let (folder, options) = (Folder::new(), SaveOptions::new().float_dtype(dtype));
    warnings(|| options.save(folder.path("a.safetensors"), tensors.iter().cloned()))
}

#[test]
fn finite_values_that_become_infinite_are_named() {
    let odd = ("odd", vector([f64::INFINITY, f64::NAN, 1.0]));
    for (dtype, large) in [
        (DType::F32, 1e39),
        (DType::BF16, f64::from(f32::MAX)),
        (DType::F16, -70_000.0),
        (DType::F8E5M2, 70_000.0),
        (DType::F8E4M3, 500.0),
    ] {
        let said = saving(dtype, &[odd.clone(), ("large", vector([f64::INFINITY, large]))]);
        assert!(said.starts_with("tensorfile::loss") && said.ends_with("in \"large\"\n"), "{said}");
        assert_eq!(saving(dtype, std::slice::from_ref(&odd)), "");
    }
}

#[test]
fn every_way_to_write_notices_an_overflow() {
    let (folder, large) = (Folder::new(), vector([1e6f32]));
    let path = folder.path("a.safetensors");
    let write = || {
        let mut writer = Writer::create(&path, [TensorSpec::new("w", DType::F16, &[2])])?;
        (0..2).try_for_each(|_| writer.write("w", &large))?;
        writer.finish()
    };
    assert_eq!(warnings(write).matches("infinite (or NaN").count(), 1);

    for change in 0..3 {
        let edit = || {
            tensorfile::save(&path, [("w", vector([1f32]).to_dtype(DType::F16)?)])?;
            let mut edit =
                if change == 0 { Edit::open_in_place(&path) } else { Edit::open(&path) }?;
            match change {
                0 => edit.overwrite("w", &[], &large),
                1 => edit.append("w", &large),
                _ => edit.map("w", |_, rows: &mut [f32]| {
                    rows.fill(1e6);
                    Ok(())
                }),
            }?;
            edit.commit()
        };
        assert!(warnings(edit).ends_with("in \"w\"\n"), "{change}");
    }
}

#[test]
fn an_integer_dtype_names_what_it_truncates() {
    let tensors = [("w", vector([1.5f32])), ("steps", vector([3i64]))];
    assert!(saving(DType::I8, &tensors).ends_with("truncates the values of \"w\"\n"));
    let store = Folder::new().save("a.npz", tensors);
    assert!(warnings(|| store.load(Some(DType::I8)).map(drop)).contains("truncates"));
}

#[test]
fn fp8_codes_are_not_cast_in_silence_if_they_have_scales() {
    let (folder, codes) = (Folder::new(), || vector([1f32]).to_dtype(DType::F8E4M3).unwrap());
    let tensors =
        [("q.weight", codes()), ("q.weight_scale_inv", codes()), ("plain.weight", codes())];
    let source = folder.save("a.safetensors", tensors.clone());
    let (options, mut told) = (ConvertOptions::new().float_dtype(DType::BF16), String::new());
    let only_weights = options.only("*.weight");
    ops::convert(&source, folder.path("b.safetensors"), &only_weights, |w| told += w).unwrap();
    let loading = warnings(|| source.load(Some(DType::F32)).map(drop));
    for said in [told, saving(DType::BF16, &tensors), loading] {
        assert!(said.contains("weights: \"q.weight\"; `--dequantize`"), "{said}");
    }
    assert_eq!(saving(DType::F8E4M3, &tensors), "");
}
