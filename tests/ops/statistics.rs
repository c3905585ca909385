use tensorfile::ops::{self, Statistics};
use tensorfile::{C64, DType, Progress, Tensor, Value};

use crate::{Folder, vector};

fn statistics(tensor: &Tensor) -> Statistics {
    ops::statistics(tensor, &Progress::default()).unwrap()
}

fn histogram(tensor: &Tensor, bins: usize) -> Vec<(f64, u64)> {
    let bins = ops::histogram(tensor, &statistics(tensor), bins, &Progress::default()).unwrap();
    bins.iter().map(|bin| (bin.from, bin.count)).collect()
}

fn assert_near(found: Option<f64>, wanted: f64) {
    assert!((found.unwrap() / wanted - 1.0).abs() < 1e-9, "{found:?} is not {wanted}");
}

#[test]
fn many_windows_of_a_strided_tensor_give_the_closed_form() {
    let (len, shift) = (600 * 500, 1e9);
    let ramp = Tensor::from_vec((0..len).map(|n| n as f64 + shift).collect(), &[600, 500]).unwrap();
    for tensor in [ramp.transpose(0, 1).unwrap(), ramp] {
        let (found, len) = (statistics(&tensor), len as f64);
        assert_near(found.mean, shift + (len - 1.0) / 2.0);
        assert_near(found.std, ((len * len - 1.0) / 12.0).sqrt());
        assert_eq!((found.min, found.max), (Some(shift.into()), Some((shift + len - 1.0).into())));
        assert!(histogram(&tensor, 4).iter().map(|bin| bin.1).eq([75_000; 4]));
    }
}

#[test]
fn what_is_not_finite_is_only_counted() {
    let found = statistics(&vector([f32::NAN, 0.0, f32::INFINITY, 4.0, f32::NEG_INFINITY]));
    assert_eq!((found.finite, found.nan, found.infinite, found.zeros), (2, 1, 2, 1));
    assert_eq!((found.max, found.mean, found.std), (Some(Value::F32(4.0)), Some(2.0), Some(2.0)));
    for nothing in [vector([f32::NAN]), vector([0u8; 0])] {
        assert_eq!((statistics(&nothing).mean, histogram(&nothing, 3)), (None, vec![]));
    }
}

#[test]
fn extremes_neither_overflow_nor_round() {
    for scale in [f64::MAX, 1e-300] {
        let tensor = vector([scale, scale, scale, -scale]);
        assert_near(statistics(&tensor).mean, scale / 2.0);
        assert_near(statistics(&tensor).std, scale * 0.75f64.sqrt());
        assert_eq!(histogram(&tensor, 2), [(-scale, 1), (0.0, 3)]);
    }
    assert_eq!(statistics(&vector([u64::MAX, u64::MAX - 1])).min, Some(Value::U64(u64::MAX - 1)));
    assert_eq!(statistics(&vector([C64 { re: -3.0, im: 4.0 }])).min, Some(Value::F64(5.0)));
}

#[test]
fn integers_get_bins_of_whole_widths() {
    assert_eq!(histogram(&vector([true, false, true]), 10), [(0.0, 1), (1.0, 2)]);
    assert_eq!(histogram(&vector(-3..4i8), 3), [(-3.0, 3), (0.0, 3), (3.0, 1)]);
    assert_eq!(histogram(&vector([0.1f64; 5]), 10), [(0.1, 5)]);
}

#[test]
fn a_summary_passes_over_what_has_no_values() {
    let folder = Folder::new();
    let unknown = Tensor::from_owner([0; 292], DType::Q8K, 0, None).unwrap();
    let store = folder.save("a.gguf", [("a", unknown), ("b", vector([3i8]))]);
    let found = ops::summarize(&store, &Progress::default()).unwrap();
    assert_eq!(found, [None, Some(statistics(&vector([3i8])))]);
}

#[test]
fn a_preview_keeps_the_ends_of_each_axis() {
    let matrix = Tensor::from_vec((0..2000u16).collect(), &[2, 1000]).unwrap();
    let wanted =
        "[[   0,    1,    2, ...,  997,  998,  999],\n [1000, 1001, 1002, ..., 1997, 1998, 1999]]";
    assert_eq!(ops::preview(&matrix).unwrap(), wanted);
    assert_eq!(ops::preview(&Tensor::from_vec(vec![0.1f32], &[]).unwrap()).unwrap(), "0.1");

    let block = [&[0, 0x38][..], &(0..32).collect::<Vec<u8>>()].concat();
    let halves = Tensor::from_owner(block, DType::Q8_0, 0, None).unwrap();
    assert!(ops::preview(&halves).unwrap().ends_with("15.0, 15.5]"));

    let cube = vector([0u8; 1 << 16]).reshape(&[2; 16]).unwrap();
    assert!(ops::preview(&cube).unwrap().len() < 200);
    let deep = vector(vec![0u8; 1001]).reshape(&[&[1; 63][..], &[1001]].concat()).unwrap();
    assert!(ops::preview(&deep).unwrap().contains("0, ..., 0"));
}
