//! What an edit of one file does, and what it refuses to do.

use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::ops::ControlFlow;

use tensorfile::{
    DType, Edit, Error, ErrorKind, Metadata, Progress, SaveOptions, Store, StoreMut, Tensor, Value,
};

use crate::{BOTH_WAYS, contents, file_names, filled, scratch, stock_file, stock_names, verified};

fn three_tensors() -> [(&'static str, Tensor); 3] {
    [("a", filled(1.0, &[2, 2])), ("b", filled(2.0, &[4])), ("c", filled(3.0, &[1, 2]))]
}

#[test]
fn an_edit_that_is_dropped_cancelled_or_fails_changes_nothing() {
    for open in BOTH_WAYS {
        let (folder, path) = scratch("model.safetensors");
        tensorfile::save(&path, three_tensors()).unwrap();
        let before = fs::read(&path).unwrap();
        let begun = || {
            let mut edit = open(&path).unwrap();
            edit.set("a", filled(9.0, &[2, 2]));
            edit
        };
        drop(begun());

        let mut cancelled = begun();
        cancelled.set_progress(Progress::new(|_, _| ControlFlow::Break(())));
        assert_eq!(cancelled.commit().unwrap_err().kind(), ErrorKind::Cancelled);

        let mut failing = begun();
        failing
            .map("c", |_, _: &mut [f32]| Err(Error::new(ErrorKind::InvalidValue, "no")))
            .unwrap();
        assert_eq!(failing.commit().unwrap_err().tensor_name(), Some("c"));

        assert_eq!(fs::read(&path).unwrap(), before);
        assert_eq!(file_names(folder.path()), ["model.safetensors"]);
    }
}

#[test]
fn bad_changes_are_named_and_leave_the_edit_usable() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let mut edit = Edit::open(&path).unwrap();
    let refusals = [
        (edit.remove("aa"), r#"no tensor is called "aa""#),
        (edit.rename("a", "b"), r#"the name "b" is taken"#),
        (edit.overwrite("a", &[1], filled(0.0, &[2, 2])), "range 1..3 does not fit axis 0"),
        (edit.overwrite("a", &[], filled(0.0, &[2])), "no slice of [2, 2]"),
        (edit.append("a", filled(0.0, &[1, 3])), "rows have shape [2], but those given have [3]"),
        (edit.remove_metadata("author"), r#"no metadata key is called "author""#),
        (edit.set_metadata("tensorfile.crc32", ""), "reserved"),
    ];
    for (outcome, message) in refusals {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    edit.remove("b").unwrap();
    edit.commit().unwrap();
    assert_eq!(contents(&path), [("a".into(), vec![1.0; 4]), ("c".into(), vec![3.0; 2])].into());
}

#[test]
fn a_stock_file_is_edited_in_place_while_its_header_has_room() {
    let (_folder, path) = scratch("model.safetensors");
    stock_file(&path, &three_tensors(), &[("theirs", "kept")]);
    let mut edit = Edit::open_in_place(&path).unwrap();
    edit.set("b", filled(5.0, &[4]));
    edit.rename("a", "z").unwrap();
    edit.commit().unwrap();
    assert_eq!(stock_names(&path), ["b", "c", "z"]);
    assert_eq!(contents(&path)["b"], [5.0; 4]);
    assert_eq!(verified(&path).metadata().get("theirs"), Some(&"kept".into()));

    let before = fs::read(&path).unwrap();
    let mut edit = Edit::open_in_place(&path).unwrap();
    edit.set_metadata("a rather long key", "and its value").unwrap();
    let error = edit.commit().unwrap_err().to_string();
    assert!(error.contains("has room for") && error.contains("by replacement"), "{error}");
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn in_place_refuses_to_move_much_of_the_file() {
    let (_folder, path) = scratch("model.safetensors");
    let header = r#"{"a":{"dtype":"U8","shape":[8],"data_offsets":[0,8]},"big":{"dtype":"U8","shape":[1000000000],"data_offsets":[8,1000000008]}}"#;
    let mut file = fs::File::create(&path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + 1_000_000_008).unwrap();

    let mut edit = Edit::open_in_place(&path).unwrap();
    edit.remove("a").unwrap();
    let error = edit.commit().unwrap_err().to_string();
    assert!(error.contains(r#"1000000000 bytes from "big" on would have to move"#), "{error}");

    // Another of the same size takes its place, and nothing moves.
    let mut edit = Edit::open_in_place(&path).unwrap();
    edit.remove("a").unwrap();
    edit.set("b", Tensor::from_vec(vec![7u16; 4], &[4]).unwrap().reinterpret(DType::I8).unwrap());
    edit.commit().unwrap();
    assert_eq!(verified(&path).names().collect::<Vec<_>>(), ["b", "big"]);
}

#[test]
fn in_place_is_for_one_safetensors_file_that_nobody_has_open() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let reader = Store::open_unmapped(&path).unwrap();
    assert_eq!(Edit::open_in_place(&path).unwrap_err().kind(), ErrorKind::Locked);
    drop(reader);

    let gguf = path.with_extension("gguf");
    tensorfile::save(&gguf, three_tensors()).unwrap();
    assert!(Edit::open_in_place(&gguf).unwrap_err().to_string().contains("not gguf"));
}

#[test]
fn a_function_sees_each_row_of_a_large_tensor_once_and_in_order() {
    for open in BOTH_WAYS {
        let (_folder, path) = scratch("model.safetensors");
        tensorfile::save(
            &path,
            [("w", Tensor::from_vec(vec![0u8; 9_000_000], &[90, 100_000]).unwrap())],
        )
        .unwrap();
        let (mut edit, mut next) = (open(&path).unwrap(), 0);
        let number_rows = move |first: usize, rows: &mut [u8]| {
            assert!(first == next && rows.len() < 5_000_000);
            for row in rows.chunks_exact_mut(100_000) {
                row.fill(next as u8);
                next += 1;
            }
            Ok(())
        };
        edit.map("w", number_rows).unwrap();
        edit.commit().unwrap();
        let last_column = verified(&path).tensor("w").unwrap().select(1, 99_999).unwrap();
        assert_eq!(last_column.to_vec::<u8>().unwrap(), Vec::from_iter(0..90));
    }
}

#[test]
fn tensors_of_the_original_can_be_given_back() {
    for open in BOTH_WAYS {
        let (_folder, path) = scratch("model.safetensors");
        tensorfile::save(&path, three_tensors()).unwrap();
        let mut edit = open(&path).unwrap();
        let [a, b] = ["a", "b"].map(|name| edit.original().tensor(name).unwrap());
        edit.set("a", b);
        edit.set("b", a);
        edit.commit().unwrap();
        assert_eq!((&contents(&path)["a"], &contents(&path)["b"]), (&vec![2.0; 4], &vec![1.0; 4]));
    }
}

#[test]
fn an_edit_does_not_hide_damage() {
    for open in BOTH_WAYS {
        let (_folder, path) = scratch("model.safetensors");
        tensorfile::save(&path, [("w", filled(1.0, &[4096]))]).unwrap();
        let mut file = fs::File::options().write(true).open(&path).unwrap();
        file.seek(SeekFrom::End(-1)).and_then(|_| file.write_all(&[0])).unwrap();

        let mut edit = open(&path).unwrap();
        edit.overwrite("w", &[], filled(2.0, &[8])).unwrap();
        assert_eq!(edit.add_checksums().unwrap(), 0);
        edit.commit().unwrap();
        assert_eq!(verified(&path).tensor("w").unwrap_err().kind(), ErrorKind::Damaged);
    }
}

#[test]
fn checksums_are_added_where_they_are_missing_or_unknown() {
    let missing = |path| Edit::open(path).unwrap().add_checksums().unwrap();
    let (_folder, path) = scratch("model.safetensors");
    stock_file(&path, &three_tensors(), &[]);
    for (open, lacking) in BOTH_WAYS.into_iter().zip([3, 1]) {
        let mut edit = open(&path).unwrap();
        assert_eq!(edit.add_checksums().unwrap(), lacking);
        edit.commit().unwrap();
        assert_eq!((missing(&path), contents(&path).len()), (0, 3));
        let mut store = StoreMut::open_unmapped(&path).unwrap();
        store.tensor_mut("b").unwrap().view_mut::<f32>().unwrap()[0] += 1.0;
    }
}

#[test]
fn typed_metadata_survives_an_edit_of_a_gguf() {
    let (_folder, path) = scratch("model.gguf");
    let mut metadata = Metadata::from_iter([("layers", Value::U32(12)), ("old", Value::F32(0.5))]);
    SaveOptions::new().metadata(metadata.clone()).save(&path, three_tensors()).unwrap();
    let mut edit = Edit::open(&path).unwrap();
    edit.remove_metadata("old").unwrap();
    edit.set_metadata("new", -3i16).unwrap();
    edit.commit().unwrap();
    metadata.remove("old");
    metadata.insert("new", -3i16);
    assert_eq!(*verified(&path).metadata(), metadata);
}

#[test]
fn a_big_endian_column_major_npy_keeps_its_values() {
    let (_folder, path) = scratch("data.npy");
    let dict = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 2), }\n";
    let body = [1i16, 3, 2, 4].map(i16::to_be_bytes).concat();
    fs::write(
        &path,
        [b"\x93NUMPY\x01\x00", &[dict.len() as u8, 0][..], dict.as_bytes(), &body].concat(),
    )
    .unwrap();
    let mut edit = Edit::open(&path).unwrap();
    edit.append("data", filled(5.0, &[1, 2])).unwrap();
    edit.commit().unwrap();
    assert_eq!(contents(&path)["data"], [1.0, 2.0, 3.0, 4.0, 5.0, 5.0]);
}

#[test]
fn committing_elsewhere_leaves_the_original_and_may_change_the_format() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let (before, other) = (fs::read(&path).unwrap(), path.with_extension("npz"));
    let mut edit = Edit::open(&path).unwrap();
    edit.remove("a").unwrap();
    edit.commit_to(&other).unwrap();
    assert_eq!(contents(&other), [("b".into(), vec![2.0; 4]), ("c".into(), vec![3.0; 2])].into());
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn the_second_of_two_edits_reports_a_conflict() {
    let (folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let [mut first, mut second, mut third] = [(); 3].map(|()| Edit::open(&path).unwrap());
    first.remove("a").unwrap();
    second.remove("b").unwrap();
    third.remove("c").unwrap();
    first.commit().unwrap();
    assert_eq!(second.commit().unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(third.commit_to(&path).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(stock_names(&path), ["b", "c"]);
    assert_eq!(file_names(folder.path()), ["model.safetensors"]);
}

#[test]
fn damage_in_a_zip_is_not_given_a_new_checksum() {
    let (_folder, path) = scratch("model.npz");
    tensorfile::save(&path, three_tensors()).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(16).position(|b| b == [2f32.to_le_bytes(); 4].as_flattened()).unwrap();
    bytes[at] ^= 1;
    fs::write(&path, bytes).unwrap();

    let without = |name| {
        let mut edit = Edit::open(&path).unwrap();
        edit.remove(name).unwrap();
        edit
    };
    let other = path.with_extension("safetensors");
    for outcome in [without("a").commit_to(other), without("a").commit()] {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.tensor_name()), (ErrorKind::Damaged, Some("b")));
    }
    without("b").commit().unwrap();
    assert_eq!(contents(&path).len(), 2);
}

#[test]
fn a_tensor_of_the_original_never_shows_the_bytes_that_took_its_place() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let mut edit = Edit::open_in_place(&path).unwrap();
    let a = edit.original().tensor("a").unwrap();
    edit.remove("a").unwrap();
    edit.commit().unwrap();
    assert_eq!(a.to_vec::<f32>().unwrap_err().kind(), ErrorKind::Conflict);
    // Nor does it keep the file locked.
    assert_eq!(contents(&path).len(), 2);
}

#[test]
fn the_last_tensor_grows_where_it_is_whatever_else_is_set() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let mut edit = Edit::open_in_place(&path).unwrap();
    edit.set("b", filled(5.0, &[4]));
    edit.set("new", filled(6.0, &[1]));
    edit.append("c", filled(7.0, &[2, 2])).unwrap();
    edit.commit().unwrap();
    assert_eq!(verified(&path).names().collect::<Vec<_>>(), ["a", "b", "c", "new"]);
}

/// The rows are too far apart to be rewritten as one, and each must meet only its own change.
#[test]
fn thousands_of_scattered_rows_can_be_overwritten() {
    const ROWS: usize = 10_000;
    let (_folder, path) = scratch("table.npy");
    let table = Tensor::from_vec(vec![0u8; ROWS * 4100], &[ROWS, 4100]).unwrap();
    tensorfile::save(&path, [("data", table)]).unwrap();
    let mut edit = Edit::open(&path).unwrap();
    for row in (0..ROWS).rev() {
        edit.overwrite("data", &[row], Tensor::from_vec(vec![row as u8], &[1, 1]).unwrap())
            .unwrap();
    }
    edit.commit().unwrap();
    let first_column = verified(&path).tensor("data").unwrap().select(1, 0).unwrap();
    assert!(first_column.to_vec::<u8>().unwrap().into_iter().eq((0..ROWS).map(|row| row as u8)));
}

#[test]
fn converting_a_file_onto_itself_does_not_undo_an_edit() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, three_tensors()).unwrap();
    let before = Store::open_unmapped(&path).unwrap();
    let mut edit = Edit::open(&path).unwrap();
    edit.remove("a").unwrap();
    edit.commit().unwrap();

    let convert = |to| tensorfile::ops::convert(&before, to, &Default::default(), |_| ());
    assert_eq!(convert(path.clone()).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(stock_names(&path), ["b", "c"]);
    convert(path.with_extension("npz")).unwrap();
}
