//! ONNX files that are written field by field: what the `onnx` package would not write.

use std::fs;
use std::path::Path;

use tensorfile::ops::{self, VerifyOptions};
use tensorfile::{DType, ErrorKind, Format, Limits, OpenOptions, Result, Source, Store};

use crate::Outcome;

const F32: i64 = 1;
const I64: i64 = 7;

fn varint(number: u64) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], varint(number >> 7)].concat(),
    }
}

fn integer(number: u64, value: i64) -> Vec<u8> {
    [varint(number << 3), varint(value as u64)].concat()
}

fn bytes(number: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    let content = content.as_ref();
    [&varint(number << 3 | 2), &varint(content.len() as u64), content].concat()
}

fn initializer(name: &str, data_type: i64, dims: &[i64], data: &[u8]) -> Vec<u8> {
    let dims = dims.iter().flat_map(|&len| integer(1, len)).collect();
    bytes(5, [dims, integer(2, data_type), bytes(8, name), data.to_vec()].concat())
}

fn model(graph: &[u8]) -> Vec<u8> {
    [integer(1, 9), bytes(2, "a test"), bytes(7, graph)].concat()
}

fn branch(graph: &[u8]) -> Vec<u8> {
    bytes(1, [bytes(4, "If"), bytes(5, bytes(6, graph))].concat())
}

fn external(keys: &[(&str, &str)]) -> Vec<u8> {
    let pair = |(key, value): &(&str, &str)| bytes(13, [bytes(1, key), bytes(2, value)].concat());
    let data = [keys.iter().flat_map(pair).collect(), integer(14, 1)].concat();
    model(&initializer("w", F32, &[1], &data))
}

fn open(file: &[u8]) -> Result<Store> {
    Store::open_unmapped(Source::bytes(file.to_vec()).named("m.onnx"))
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn mixed_model() -> Vec<u8> {
    let raw = initializer("w", F32, &[1, 2], &bytes(9, [0, 0, 0x80, 0x3f, 0, 0, 0, 0x40]));
    let typed = initializer("w", I64, &[2], &bytes(7, [varint(300), varint(u64::MAX)].concat()));
    let list = bytes(5, [bytes(1, "value_ints"), integer(8, 4), integer(8, 5)].concat());
    let zero = bytes(5, bytes(1, "value_float"));
    let constant = |value| bytes(1, [bytes(2, "w"), bytes(4, "Constant"), value].concat());
    model(&[branch(&typed), constant(list), constant(zero), raw].concat())
}

#[test]
fn a_model_is_known_by_its_content_and_outer_graphs_keep_their_names() -> Outcome {
    let store = Store::from_bytes(mixed_model())?;
    assert_eq!(store.format(), Format::Onnx);
    assert_eq!(Vec::from_iter(store.names()), ["w", "w#2", "w#3", "w#4"]);
    let values = |name| store.tensor(name)?.to_vec::<f64>();
    assert_eq!([values("w")?, values("w#2")?, values("w#4")?], [[1., 2.], [4., 5.], [300., -1.]]);
    assert_eq!(values("w#3")?, [0.0]);

    let bare: Vec<u8> = [8u16 | 7 << 8, 58, 3, 4].iter().flat_map(|n| n.to_le_bytes()).collect();
    assert_refused(Store::from_bytes(bare), ErrorKind::UnknownFormat, "give its dtype");
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    assert_refused(open(pointer), ErrorKind::UnknownFormat, "git lfs pull");
    Ok(())
}

#[test]
fn any_rows_of_a_field_in_many_runs_can_be_read() -> Outcome {
    let values: Vec<i64> = (0..5000).map(|n| (n - 2500) * n * n).collect();
    let run = |values: &[i64]| {
        let packed = values[1..].iter().flat_map(|&value| varint(value as u64));
        [integer(7, values[0]), bytes(12, "between"), bytes(7, Vec::from_iter(packed))].concat()
    };
    let data = Vec::from_iter(values.chunks(700).flat_map(run));
    let store = open(&model(&initializer("n", I64, &[5000], &data)))?;
    for rows in [0..5000, 0..0, 699..702, 1023..1025, 2048..2049, 4999..5000] {
        assert_eq!(store.tensor("n")?.slice(0, rows.clone())?.to_vec::<i64>()?, values[rows]);
    }
    Ok(())
}

#[test]
fn a_cut_is_named_and_no_damage_panics() {
    let file = mixed_model();
    for len in 1..file.len() {
        assert_refused(open(&file[..len]), ErrorKind::Truncated, "cut short");
    }
    let unnamed = Store::from_bytes(file[..file.len() - 1].to_vec());
    assert_refused(unnamed, ErrorKind::Truncated, "1 bytes are missing");
    for position in 0..file.len() {
        for byte in [0, 1, 0x7f, 0x80, 0xff, file[position] ^ 2, file[position] ^ 8] {
            let mut damaged = file.clone();
            damaged[position] = byte;
            if let Ok(store) = Store::from_bytes(damaged.clone()).or_else(|_| open(&damaged)) {
                let _any_answer = store.load(None);
            }
        }
    }
}

#[test]
fn data_that_does_not_fit_its_shape_is_refused() -> Outcome {
    for (data_type, dims, data, words) in [
        (F32, &[2][..], bytes(9, [0; 4]), "has 4 bytes, but f32 [2] needs 8"),
        (F32, &[1], bytes(9, [0; 8]), "has 8 bytes"),
        (F32, &[2], bytes(4, [0; 12]), "needs 2 numbers"),
        (I64, &[1 << 30], bytes(7, [0; 3]), "needs 1073741824 numbers"),
        (F32, &[1 << 30; 3], Vec::new(), "more elements"),
        (F32, &[-1], Vec::new(), "length -1"),
        (F32, &[1], integer(4, 1), "wrong wire type"),
        (0, &[0], Vec::new(), "no data type"),
    ] {
        let file = model(&initializer("w", data_type, dims, &data));
        assert_refused(open(&file), ErrorKind::Malformed, words);
    }
    for (numbers, words) in [(&[1, 2, 3][..], "has 3 numbers"), (&[0x81, 1], "has 1 numbers")] {
        let store = open(&model(&initializer("w", I64, &[2], &bytes(7, numbers))))?;
        assert_refused(store.tensor("w")?.to_vec::<i64>(), ErrorKind::Malformed, words);
        assert!(!ops::verify(&store, &VerifyOptions::new()).is_ok_and(|report| report.passes()));
    }
    Ok(())
}

#[test]
fn subgraphs_nest_as_deep_as_the_limit() -> Outcome {
    let nested = |depth| {
        let innermost = initializer("w", F32, &[0], &[]);
        model(&(0..depth).fold(innermost, |graph, _| branch(&graph)))
    };
    assert_eq!(open(&nested(100))?.len(), 1);
    assert_refused(open(&nested(101)), ErrorKind::LimitExceeded, "`nesting`");
    let mut limits = Limits::default();
    limits.nesting = 3000;
    let store = OpenOptions::new().limits(limits).open_unmapped(Source::bytes(nested(3000)))?;
    assert_eq!(store.tensor("w")?.dtype(), DType::F32);
    Ok(())
}

fn open_in(folder: &Path, keys: &[(&str, &str)]) -> Result<Vec<f32>> {
    fs::write(folder.join("m.onnx"), external(keys)).unwrap();
    Store::open_unmapped(folder)?.tensor("w")?.to_vec()
}

#[test]
fn external_data_must_be_whole_and_inside_the_folder() -> Outcome {
    let root = tempfile::tempdir()?;
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir_all(folder.join("sub"))?;
    fs::write(&outside, 1f32.to_le_bytes())?;
    fs::write(folder.join("sub/data"), [0, 0, 0, 0, 0x40])?;
    let inside = ("location", "./sub/data");
    assert_eq!(open_in(&folder, &[inside, ("offset", "1")])?, [2.0]);

    for (keys, kind, words) in [
        (&[("location", "../outside")][..], ErrorKind::Malformed, "leave the model's folder"),
        (&[("location", outside.to_str().unwrap())], ErrorKind::Malformed, "leave the model's"),
        (&[("location", "sub")], ErrorKind::Malformed, "must be a file"),
        (&[("location", "gone")], ErrorKind::FileNotFound, "\"gone\" is missing"),
        (&[], ErrorKind::Malformed, "no location"),
        (&[inside, ("offset", "2")], ErrorKind::Truncated, "cut short"),
        (&[inside, ("offset", "18446744073709551615")], ErrorKind::Truncated, "cut short"),
        (&[inside, ("offset", "-1")], ErrorKind::Malformed, "its offset"),
        (&[inside, ("length", "5")], ErrorKind::Malformed, "has 5 bytes"),
    ] {
        assert_refused(open_in(&folder, keys), kind, words);
    }
    assert_refused(open(&external(&[inside])), ErrorKind::Unsupported, "by its path");
    Ok(())
}

#[test]
#[cfg(unix)]
fn links_may_lead_out_only_to_the_blobs_of_the_models_cache() -> Outcome {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir()?;
    let (snapshot, plain) = ("hub/models--a--b/snapshots/1/onnx", "plain");
    for (number, (folder, target, is_allowed)) in [
        (snapshot, "hub/models--a--b/blobs/data", true),
        (snapshot, "hub/blobs/00/data", true),
        (snapshot, "hub/token", false),
        (snapshot, "other/models--a--b/blobs/data", false),
        (plain, "plain/sub/data", true),
        (plain, "secret", false),
        (plain, "hub/models--a--b/blobs/data", false),
    ]
    .into_iter()
    .enumerate()
    {
        let (folder, target) = (root.path().join(folder), root.path().join(target));
        fs::create_dir_all(&folder)?;
        fs::create_dir_all(target.parent().unwrap())?;
        fs::write(&target, 1f32.to_le_bytes())?;
        symlink(&target, folder.join(format!("file{number}")))?;
        symlink(target.parent().unwrap(), folder.join(format!("folder{number}")))?;
        let through_folder = format!("folder{number}/{}", target.file_name().unwrap().display());
        for location in [format!("file{number}"), through_folder] {
            match open_in(&folder, &[("location", &location)]) {
                outcome if is_allowed => assert_eq!(outcome?, [1.0]),
                outcome => assert_refused(outcome, ErrorKind::Malformed, "leave the model's"),
            }
        }
    }

    // Links to a model and to its data lead no further than opening the model itself would.
    let (real, links) = (root.path().join("real"), root.path().join("links"));
    fs::create_dir(&real).and(fs::create_dir(&links))?;
    fs::write(real.join("a"), external(&[("location", "data")]))?;
    fs::write(real.join("b"), 1f32.to_le_bytes())?;
    symlink(real.join("a"), links.join("m.onnx"))
        .and(symlink(real.join("b"), links.join("data")))?;
    assert_eq!(Store::open_unmapped(&links)?.tensor("w")?.to_vec::<f32>()?, [1.0]);
    Ok(())
}

#[test]
fn a_folder_opens_its_onnx_file_only_if_it_has_nothing_better() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("model.onnx"), mixed_model())?;
    let store = Store::open_unmapped(folder.path())?;
    assert_eq!(store.format(), Format::Onnx);
    tensorfile::save(folder.path().join("w.npy"), [("w", store.tensor("w")?)])?;
    assert_eq!(Store::open_unmapped(folder.path())?.format(), Format::Npy);
    Ok(())
}
