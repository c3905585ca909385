//! The standard traits: errors, text and serde.

use std::error::Error as _;
use std::fmt::{Debug, Display};
use std::io;
use std::str::FromStr;

use serde_json::json;
use tensorfile::dataset::{Appender, Column, ColumnKind, Schema};
use tensorfile::{
    Advice, Array, ByteOrder, DType, DTypeKind, Error, ErrorKind, Format, Isolation, Metadata,
    Store, Subscript, TensorSpec, TypedMetadata, Value, ValueKind,
};

use crate::support::*;

#[test]
fn a_failure_of_the_system_is_the_source() {
    let folder = Folder::new();
    let error = Store::open_unmapped(folder.join("absent.npy")).unwrap_err();
    let code = error.raw_os_error();
    let code_of = |source: &(dyn std::error::Error + 'static)| {
        source.downcast_ref::<io::Error>().unwrap().raw_os_error()
    };
    assert!(code.is_some() && code == code_of(error.source().unwrap()));

    let through = io::Error::from(error);
    assert_eq!((through.kind(), through.raw_os_error()), (io::ErrorKind::NotFound, code));
    let back = Error::from(through);
    assert_eq!((back.kind(), back.raw_os_error()), (ErrorKind::FileNotFound, code));
    assert!(Error::new(ErrorKind::Damaged, "bit rot").source().is_none());
}

#[test]
fn an_io_error_comes_back_as_it_was() {
    let cause = || io::Error::from_raw_os_error(2);
    let error = Error::from(cause());
    assert_eq!((error.kind(), error.to_string()), (ErrorKind::FileNotFound, cause().to_string()));
    assert_eq!(io::Error::from(error).raw_os_error(), Some(2));
}

#[test]
fn enums_print_and_parse() {
    fn check<T: Display + FromStr<Err = Error> + PartialEq + Debug>(value: T, text: &str) {
        assert_eq!((value.to_string(), &text.parse::<T>().unwrap()), (text.to_owned(), &value));
        fails("nonsense".parse::<T>(), ErrorKind::InvalidInput, &["nonsense"]);
    }
    check(Advice::Random, "random");
    check(ByteOrder::Big, "big");
    check(ColumnKind::Ragged, ColumnKind::Ragged.name());
    check(DTypeKind::Quantized, "quantized");
    check(ErrorKind::DTypeMismatch, "dtype_mismatch");
    check(Format::Torch, "torch");
    check(Isolation::ExclusiveUnlessSmall, "exclusive_unless_small");
    check(ValueKind::U32, "u32");
    check(Subscript::Index(-1), "-1");
    check(Subscript::Range { start: None, stop: Some(4), step: 1 }, ":4");
    check(Subscript::Range { start: Some(3), stop: None, step: -2 }, "3::-2");
    check(Subscript::NewAxis, "None");
    assert_eq!("GGUF".parse::<Format>().unwrap(), Format::Gguf);
    fails("safetensor".parse::<Format>(), ErrorKind::InvalidInput, &["mean \"safetensors\""]);
}

#[test]
fn dtypes_and_specs_pass_through_serde() -> Outcome {
    for &dtype in DType::ALL.iter().chain(&[DType::Opaque(12)]) {
        assert_eq!(serde_json::from_value::<DType>(serde_json::to_value(dtype)?)?, dtype);
    }
    let spec = TensorSpec::new("w", DType::BF16, &[2, 3]);
    assert_eq!(
        serde_json::to_value(&spec)?,
        json!({"name": "w", "dtype": "bf16", "shape": [2, 3]})
    );
    let text = tensor(&[0u8; 4]).reinterpret(DType::Opaque(4))?.with_numpy_descr("'<U1'").spec("t");
    for spec in [spec, text] {
        assert_eq!(serde_json::from_value::<TensorSpec>(serde_json::to_value(&spec)?)?, spec);
    }
    assert!(serde_json::from_value::<DType>(json!("f33")).is_err());
    Ok(())
}

#[test]
fn metadata_passes_through_serde_plain_or_with_its_types() -> Outcome {
    let values: [Value; 11] = [
        "text".into(),
        true.into(),
        7u32.into(),
        (-1i8).into(),
        1e-5f32.into(),
        vec![0.1f32, f32::NEG_INFINITY].into(),
        vec![-1i32, 1].into(),
        Vec::<u16>::new().into(),
        vec![Array::from(vec!["a"]), vec![true].into()].into(),
        Value::Bytes(vec![0xFF]),
        Array::from_texts([&b"a"[..], b"\xFF"]).into(),
    ];
    let metadata = Metadata::from_iter(('a'..='k').rev().zip(values));
    let typed = serde_json::to_string(&TypedMetadata(metadata.clone()))?;
    assert_eq!(serde_json::from_str::<TypedMetadata>(&typed)?.0, metadata);

    let plain = serde_json::to_string(&metadata)?;
    let back: Metadata = serde_json::from_str(&plain)?;
    assert_eq!((serde_json::to_string(&back)?, back.get("i")), (plain, Some(&Value::U64(7))));
    for bad in [r#"{"a": [1, "b"]}"#, r#"{"a": null}"#, r#"{"a": {}}"#] {
        assert!(serde_json::from_str::<Metadata>(bad).is_err());
    }
    Ok(())
}

#[test]
fn a_dataset_resumes_and_is_no_store() -> Outcome {
    let folder = Folder::new();
    let (path, column) = (&folder.join("rows"), |name| Column::fixed(name, DType::U8, &[]));
    let schema = Schema::new([column("a"), column("b")])?;
    for (rows, state) in [(0, None), (1, Some("page 1"))] {
        let mut appender = Appender::resume(path, &schema)?;
        assert_eq!((appender.committed(), appender.state()), (rows, state));
        appender.append([("a", tensor(&[1u8])), ("b", tensor(&[2u8]))])?;
        appender.commit_with_state("page 1")?;
    }
    fails(Appender::resume(path, &Schema::new([column("a")])?), ErrorKind::UnknownName, &["\"b\""]);
    assert_eq!(Appender::resume(path.join("dataset.json"), &schema)?.committed(), 2);

    Appender::resume_part(folder.join("parts"), "0", &schema)?;
    for path in [path, &path.join("dataset.json"), &folder.join("parts")] {
        let message = Store::open_unmapped(path).unwrap_err().to_string();
        assert!(message.contains("Dataset::open"), "{message}");
    }
    Ok(())
}
