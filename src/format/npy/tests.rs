use super::*;
use crate::format::Metadata;
use crate::format::testing::{elements, stored, survives_damage, with_input, written};

fn open(file: &[u8]) -> Result<Catalog> {
    with_input("a.npy", file, parse)
}

fn save(tensors: &[TensorSpec]) -> Result<Vec<u8>> {
    written(plan, tensors, &Metadata::new())
}

fn file_with(dict: &str, data_len: usize) -> Vec<u8> {
    let len = (dict.len() as u16).to_le_bytes();
    [MAGIC, &[1, 0], &len, dict.as_bytes(), &vec![7; data_len]].concat()
}

fn record(descr: &str, size: u32) -> TensorSpec {
    let spec = TensorSpec::new("r", DType::Opaque(size), &[2]);
    TensorSpec { numpy_descr: Some(descr.into()), ..spec }
}

#[test]
fn the_header_is_numpys() {
    let dict = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }";
    assert_eq!(header(DType::F32, &[2, 3]).unwrap(), file_with(&format!("{dict:117}\n"), 0));
}

#[test]
fn the_header_keeps_its_length_as_rows_are_added() {
    for rank in 1..40 {
        let len = |rows| header(DType::U16, &[&[rows], &[1; 40][1..rank]].concat()).unwrap().len();
        assert_eq!((len(0), len(0) % 64), (len(usize::MAX), 0));
    }
}

#[test]
fn what_is_written_reads_back_in_the_lowest_version() {
    let wide = format!("[{}]", vec!["('a_long_field_name', '|u1')"; 3000].join(", "));
    for (spec, version) in [
        (TensorSpec::new("scalar", DType::BF16, &[]), 1),
        (TensorSpec::new("empty", DType::C128, &[3, 0]), 1),
        (record("[('é', '>U3')]", 12), 1),
        (record(&wide, 3000), 2),
        (record("[('时间', '<M8[s]')]", 8), 3),
    ] {
        let file = save(std::slice::from_ref(&spec)).unwrap();
        let catalog = open(&file).unwrap();
        let entry = catalog.entry(0);
        assert_eq!((file[6], entry.dtype, entry.shape), (version, spec.dtype, &spec.shape[..]));
        assert_eq!(entry.placement.and_then(|p| p.numpy_descr.clone()), spec.numpy_descr);
        assert_eq!(stored(&file, &catalog, UNNAMED), elements(&spec));
    }
}

#[test]
fn an_old_big_endian_fortran_file_is_read() {
    let file = file_with(r#"{"shape":(2L,3L,4L),u'fortran_order':True,'descr':'>i2'}"#, 50);
    let catalog = open(&file).unwrap();
    let placement = catalog.entry(0).placement.unwrap();
    assert_eq!(placement.strides.as_deref(), Some(&[2, 4, 12][..]));
    assert_eq!(placement.byte_order, ByteOrder::Big);
    assert_eq!(stored(&file, &catalog, UNNAMED).len(), 48);
}

#[test]
fn bad_headers_are_refused() {
    for rest in [
        "'fortran_order': False",
        "'fortran_order': 0, 'shape': (2,)",
        "'fortran_order': False, 'shape': (2)",
        "'fortran_order': False, 'shape': [2]",
        "'fortran_order': False, 'shape': (-2,)",
        "'fortran_order': False, 'shape': (2,), 'more': 1",
        "'fortran_order': True, 'shape': (4294967296, 4294967296)",
    ] {
        let error = open(&file_with(&format!("{{'descr': '<f4', {rest}}}"), 8)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Malformed, "{rest}");
    }
    let mut future = header(DType::U8, &[0]).unwrap();
    future[6] = 4;
    assert!(open(&future).unwrap_err().to_string().contains("version 4.0"));
}

#[test]
fn what_npy_cannot_hold_is_refused() {
    let spec = |dtype| TensorSpec::new("w", dtype, &[32]);
    let refusal = |tensors: &[TensorSpec]| save(tensors).unwrap_err().to_string();
    assert!(refusal(&[]).contains("exactly one tensor, not 0"));
    assert!(refusal(&[spec(DType::F8E5M2)]).contains("safetensors can hold it"));
    assert!(refusal(&[spec(DType::Q4_0)]).contains("GGUF can hold it"));
    assert!(refusal(&[record("'<U3'", 3)]).contains("does not describe opaque3"));
}

#[test]
fn damage_is_an_error_and_never_a_panic() {
    let file = save(&[record("[('a', '<i2', (2, 3)), ('b', [('c', '<U1')])]", 16)]).unwrap();
    for len in 0..file.len() {
        assert_eq!(open(&file[..len]).unwrap_err().kind(), ErrorKind::Truncated, "{len}");
    }
    survives_damage(&file, open);
    survives_damage(&file_with("{'descr':'>f8','fortran_order':True,'shape':(2,1,3)}", 48), open);
}
