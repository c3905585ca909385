use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{ErrorKind, Result};
use crate::format::testing::{elements, stored, survives_damage, with_input, written};
use crate::format::{Array, Catalog, Companions, Input, Metadata, TensorSpec, Value};
use crate::limits::Limits;
use crate::storage::ReadAt;

fn open(file: &[u8]) -> Result<Catalog> {
    with_input("model.gguf", file, parse)
}

fn every_kind_of_value() -> Metadata {
    let nested = vec![Array::from(vec![1u16, 2]), Array::from(vec![Array::from(vec![true])])];
    let values: [Value; _] = [
        true.into(),
        1u8.into(),
        (-2i8).into(),
        3u16.into(),
        (-4i16).into(),
        5u32.into(),
        (-6i32).into(),
        u64::MAX.into(),
        i64::MIN.into(),
        0.1f32.into(),
        f64::INFINITY.into(),
        "é".into(),
        Value::Bytes(vec![0xC3]),
        Vec::<f32>::new().into(),
        Vec::<Array>::new().into(),
        Array::from_texts([&b"the"[..], b"", b"\xFF\xFE"]).into(),
        nested.into(),
    ];
    values.into_iter().enumerate().map(|(i, value)| (format!("k{i}"), value)).collect()
}

fn small_model() -> Vec<u8> {
    let tensors =
        [TensorSpec::new("first", DType::F32, &[2, 8]), TensorSpec::new("last", DType::I8, &[64])];
    written(plan, &tensors, &every_kind_of_value()).unwrap()
}

/// Overwrites the bytes that lie `distance` after the end of `name`.
fn with_field(mut file: Vec<u8>, name: &str, distance: usize, value: &[u8]) -> Vec<u8> {
    let at = file.windows(name.len()).position(|bytes| bytes == name.as_bytes()).unwrap();
    file[at + name.len() + distance..][..value.len()].copy_from_slice(value);
    file
}

#[test]
fn every_type_and_value_reads_back() {
    let dtypes = DType::ALL.iter().copied();
    let storable = |&dtype: &DType| {
        matches!(dtype.kind(), DTypeKind::Quantized | DTypeKind::Signed)
            || dtype.kind() == DTypeKind::Float && dtype.size() >= Some(2)
    };
    let spec = |dtype: DType| TensorSpec::new(dtype.name(), dtype, &[3, dtype.block_elements()]);
    let mut tensors: Vec<_> = dtypes.filter(storable).map(spec).collect();
    tensors.insert(1, TensorSpec::new("empty", DType::F16, &[4, 0]));
    tensors.push(TensorSpec::new("scalar", DType::F16, &[]));
    let mut metadata = every_kind_of_value();
    metadata.insert(ALIGNMENT_KEY, "256");

    let file = written(plan, &tensors, &metadata).unwrap();
    let catalog = open(&file).unwrap();
    metadata.insert(ALIGNMENT_KEY, 256u32);
    assert_eq!(catalog.metadata, metadata);
    for (index, tensor) in tensors.iter().enumerate() {
        let entry = catalog.entry(index);
        assert_eq!(TensorSpec::new(entry.name, entry.dtype, entry.shape), *tensor);
        assert_eq!(stored(&file, &catalog, entry.name), elements(tensor));
        assert_eq!(entry.stored.start % 256, 0);
    }
}

#[test]
fn a_big_endian_file_of_version_2_is_read() {
    let (word, long) = (|n: u32| n.to_be_bytes().to_vec(), |n: u64| n.to_be_bytes().to_vec());
    let text = |text: &str| [long(text.len() as u64), text.into()].concat();
    let mut file = [
        [MAGIC.into(), word(2), long(1), long(2)].concat(),
        [text("tokens"), word(9), word(8), long(2), text("a"), text("bc")].concat(),
        [text("ids"), word(9), word(4), long(2), word(1), word(256)].concat(),
        [text("w"), word(2), long(3), long(2), word(26), long(0)].concat(),
    ]
    .concat();
    file.resize(file.len().next_multiple_of(32) + 24, 0);

    let catalog = open(&file).unwrap();
    assert_eq!(catalog.metadata.get("tokens"), Some(&vec!["a", "bc"].into()));
    assert_eq!(catalog.metadata.get("ids"), Some(&vec![1u32, 256].into()));
    let entry = catalog.entry(0);
    assert_eq!((entry.dtype, entry.shape), (DType::I32, &[2, 3][..]));
    assert_eq!(entry.placement.unwrap().byte_order, ByteOrder::Big);
    survives_damage(&file, open);
}

#[test]
fn a_vocabulary_is_read_in_a_few_large_pieces() {
    struct Counting<'a>(&'a [u8], AtomicUsize);
    impl ReadAt for Counting<'_> {
        fn len(&self) -> u64 {
            self.0.len() as u64
        }
        fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
            self.1.fetch_add(1, Ordering::Relaxed);
            self.0.read_within(offset, out)
        }
    }
    let tokens = Array::from_texts((0..50_000).map(|i| format!("token{i}")));
    let metadata = Metadata::from_iter([("tokens", Value::from(tokens)), ("after", 1u8.into())]);
    let file = written(plan, &[], &metadata).unwrap();
    let source = &Counting(&file, AtomicUsize::new(0));
    let open = |limits| parse(&Input { source, file_name: None, limits: &limits });

    assert_eq!(open(Limits::default()).unwrap().metadata, metadata);
    assert!(source.1.load(Ordering::Relaxed) < 20);
    let tight = Limits { header_bytes: 500_000, ..Limits::default() };
    assert_eq!(open(tight).unwrap_err().kind(), ErrorKind::LimitExceeded);
}

#[test]
fn a_type_that_cannot_be_read_spoils_only_its_tensor() {
    for (id, complaint) in [(137, "ggml type 137"), (2, "not whole q4_0 blocks")] {
        let catalog = open(&with_field(small_model(), "first", 20, &[id])).unwrap();
        assert_eq!(catalog.names().collect::<Vec<_>>(), ["last"]);
        assert!(catalog.lookup("first").unwrap_err().to_string().contains(complaint));
    }
}

#[test]
fn bad_headers_are_named() {
    for (name, distance, value, complaint) in [
        ("GGUF", 0, &[1][..], "version 1"),
        ("k0", 0, &[13], r#"key "k0": 13 is not a type"#),
        ("k0", 14, b"0", "used twice"),
        ("last", 16, &[32], r#"runs 32 bytes into "last""#),
        ("last", 16, &[0xFF; 8], "beyond any file"),
    ] {
        let error = open(&with_field(small_model(), name, distance, value)).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

#[test]
fn nesting_is_bounded() {
    let mut file = written(plan, &[], &Metadata::from_iter([("k", Vec::<Array>::new())])).unwrap();
    file.truncate(24 + 9 + 4);
    file.extend([9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(100_000));
    assert_eq!(open(&file).unwrap_err().kind(), ErrorKind::LimitExceeded);
    let limits = &Limits { nesting: u64::MAX, ..Limits::default() };
    let lifted = parse(&Input { source: &&file[..], file_name: None, limits });
    assert_eq!(lifted.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_split_names_all_the_files_or_fails() {
    let keys = Metadata::from_iter([("split.nO", 1u16), ("split.counT", 3)]);
    let file = written(plan, &[], &keys).unwrap();
    let file = with_field(with_field(file, "split.n", 0, b"o"), "split.coun", 0, b"t");

    let catalog = with_input("m-00002-of-00003.GGUF", &file, parse).unwrap();
    let Companions::Splits(names) = &catalog.companions else { panic!("no splits") };
    assert_eq!(names, &["m-00001-of-00003.GGUF", "m-00002-of-00003.GGUF", "m-00003-of-00003.GGUF"]);
    check_split(&catalog, 1, 3).unwrap();
    assert!(check_split(&catalog, 0, 3).unwrap_err().to_string().contains("is part 2 of 3"));
    assert!(check_split(&open(&small_model()).unwrap(), 1, 3).is_err());
    for renamed in ["m.gguf", "m-00001-of-00003.gguf"] {
        let error = with_input(renamed, &file, parse).unwrap_err();
        assert!(error.to_string().contains("-00002-of-00003.gguf"), "{error}");
    }
    assert!(open(&written(plan, &[], &catalog.metadata).unwrap()).unwrap().metadata.is_empty());
}

#[test]
fn what_llama_cpp_would_refuse_is_not_written() {
    for (tensor, complaint) in [
        (TensorSpec::new("w", DType::U8, &[1]), "cannot hold u8"),
        (TensorSpec::new("w", DType::F32, &[1; 5]), "at most 4 axes"),
        (TensorSpec::new("w", DType::F32, &[0, 4]), "only the last axis may be empty"),
        (TensorSpec::new("w".repeat(64), DType::F32, &[1]), "at most 63 bytes"),
        (TensorSpec::new("w", DType::Q8_0, &[2, 16]), "whole q8_0 blocks"),
    ] {
        let within_limits = llama::check_limits(tensor.name(), tensor.shape());
        let error = within_limits.and(written(plan, &[tensor], &Metadata::new())).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    for (key, value) in [(ALIGNMENT_KEY, 24u32), (ALIGNMENT_KEY, 0), ("", 1)] {
        assert!(written(plan, &[], &Metadata::from_iter([(key, value)])).is_err());
    }
}

#[test]
fn damage_is_an_error_and_never_a_panic() {
    let file = small_model();
    for len in 0..file.len() {
        assert_eq!(open(&file[..len]).unwrap_err().kind(), ErrorKind::Truncated, "{len}");
    }
    let error = open(&file[..file.len() - 100]).unwrap_err();
    assert!(error.to_string().contains("100 bytes are missing"), "{error}");
    survives_damage(&file, |file| open(file).map(|it| serde_json::to_string(&it.metadata)));
}
