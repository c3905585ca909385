use tensorfile::ops::{self, Deviation, DiffOptions, TensorDiff};
use tensorfile::{C64, DType, Metadata, SaveOptions, Tensor};

use crate::{Folder, vector};

fn compare(a: Tensor, b: Tensor, options: DiffOptions) -> TensorDiff {
    let folder = Folder::new();
    let extension = if a.dtype().numpy_name().is_some() { "safetensors" } else { "gguf" };
    let a = folder.save(&format!("a.{extension}"), [("w", a)]);
    let b = folder.save(&format!("b.{extension}"), [("w", b)]);
    ops::diff(&a, &b, &options).unwrap().tensors.remove(0)
}

fn deviation(a: Tensor, b: Tensor) -> Deviation {
    compare(a, b, DiffOptions::new()).deviation.unwrap()
}

#[test]
fn each_kind_of_difference_is_told_apart() {
    let folder = Folder::new();
    let one = || vector([1f32]);
    let a = [("same", one()), ("gone", one()), ("shape", one()), ("type", one()), ("value", one())];
    let b = [
        ("value", vector([2f32])),
        ("type", vector([1i8])),
        ("shape", vector([1f32, 1.0])),
        ("new", one()),
        ("same", one()),
    ];
    let (a, b) = (folder.save("a.npz", a), folder.save("b.gguf", b));
    let found = ops::diff(&a, &b, &DiffOptions::new()).unwrap();
    let verdicts: Vec<_> = found.tensors.iter().map(|tensor| tensor.verdict.name()).collect();
    assert_eq!(verdicts, ["equal", "only_in_a", "shape", "dtype", "values", "only_in_b"]);
    assert!(!found.is_same());
}

#[test]
fn tolerances_add_up_as_in_numpy() {
    let verdict = |absolute, relative| {
        let options = DiffOptions::new().tolerance(absolute, relative).ignore_dtype(true);
        compare(vector([11f32, 0.25]), vector([8f64, 0.0]), options).verdict.name()
    };
    assert_eq!([verdict(3.0, 0.0), verdict(1.0, 0.25)], ["close"; 2]);
    assert_eq!([verdict(2.9, 0.0), verdict(0.0, 99.0), verdict(0.9, 0.25)], ["values"; 3]);
    let found = deviation(vector([11f32, 0.25]), vector([8f32, 0.0]));
    assert_eq!((found.max_absolute, found.max_relative), (3.0, 0.375));
}

#[test]
fn nan_equals_only_nan() {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    let same = deviation(vector([nan, inf, -0.0]), vector([-nan, inf, 0.0]));
    assert_eq!(same, Deviation::default());
    let lenient = DiffOptions::new().tolerance(f64::MAX, f64::MAX);
    let found = compare(vector([1.0, nan, inf, 1.0]), vector([2.0, 1.0, -inf, inf]), lenient);
    let Deviation { differing, non_finite, first, max_absolute, .. } = found.deviation.unwrap();
    assert_eq!((differing, non_finite, first, max_absolute), (3, 3, Some(1), 1.0));
}

#[test]
fn integers_beyond_f64_are_compared_exactly() {
    let large = (1i64 << 60) + 1;
    assert_eq!(deviation(vector([u64::MAX]), vector([u64::MAX - 1])).max_absolute, 1.0);
    assert_eq!(deviation(vector([large]), vector([large as f64])).max_absolute, 1.0);
    assert_eq!(deviation(vector([-2.25f32]), vector([-2i8])).max_absolute, 0.25);
    assert_eq!(deviation(vector([u64::MAX]), vector([-1i64])).max_absolute, 2f64.powi(64));
    assert_eq!(deviation(vector([C64 { re: 4.0, im: 4.0 }]), vector([1u8])).max_absolute, 5.0);
}

#[test]
fn differences_are_found_in_any_window() {
    let mut changed = vec![1f32; 400_000];
    (changed[200_000], changed[399_999]) = (0.5, 5.0);
    let found = deviation(vector(changed), vector(vec![1f32; 400_000]));
    assert_eq!((found.differing, found.first, found.max_absolute), (2, Some(200_000), 4.0));
}

#[test]
fn what_has_no_values_is_compared_bytewise() {
    let blocks = |last| {
        let bytes = [vec![0u8; 583], vec![last]].concat();
        Tensor::from_owner(bytes, DType::Q8K, 0, None).unwrap()
    };
    let verdict = |a, b| compare(blocks(a), blocks(b), DiffOptions::new()).verdict.name();
    assert_eq!([verdict(1, 1), verdict(1, 2)], ["equal", "bytes"]);
}

#[test]
fn a_file_without_names_meets_a_lone_tensor() {
    let folder = Folder::new();
    let [npy, gguf, npz] = [("a.npy", "data"), ("a.gguf", "w"), ("a.npz", "data")]
        .map(|(file, name)| folder.save(file, [(name, vector([1i8]))]));
    assert!(ops::diff(&npy, &gguf, &DiffOptions::new()).unwrap().is_same());
    assert!(!ops::diff(&npz, &gguf, &DiffOptions::new()).unwrap().is_same());
}

#[test]
fn metadata_is_compared_as_text_when_asked() {
    let folder = Folder::new();
    let [a, b] = [("a.gguf", 1u32), ("b.safetensors", 2)].map(|(name, epoch)| {
        let metadata = Metadata::from_iter([("layers", 12), ("epoch", epoch)]);
        SaveOptions::new()
            .metadata(metadata)
            .save(folder.path(name), [("w", vector([1i8]))])
            .unwrap();
        folder.open(name)
    });
    assert!(ops::diff(&a, &b, &DiffOptions::new()).unwrap().is_same());
    assert_eq!(ops::diff(&a, &b, &DiffOptions::new().metadata(true)).unwrap().metadata, ["epoch"]);
}
