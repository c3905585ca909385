//! Each bad file gets an error that says what is wrong with it, and none a panic.

use std::fs;

use tensorfile::ErrorKind::{
    self, Damaged, FileNotFound, LimitExceeded, Malformed, Truncated, UnknownFormat, UnknownName,
    Unsupported,
};
use tensorfile::{DType, Limits, OpenOptions, Source, Store};

use crate::support::*;

#[track_caller]
fn refused(file: impl AsRef<[u8]>, kind: ErrorKind, words: &[&str]) {
    let folder = Folder::new();
    let path = folder.write("bad.safetensors", file);
    for backing in Backing::BOTH {
        fails(backing.open(&path), kind, &[words, &["bad.safetensors"]].concat());
    }
}

/// A file of tensors, each a name, a dtype, a shape and offsets, with `len` bytes of data.
fn file_of(tensors: &[[&str; 4]], len: usize) -> Vec<u8> {
    let entry = |[name, dtype, shape, offsets]: &[&str; 4]| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    let entries: Vec<_> = tensors.iter().map(entry).collect();
    safetensors_file(&format!("{{{}}}", entries.join(",")), &vec![1; len])
}

/// Makes a test of each file, with the kind of its error and some of the message.
macro_rules! refusals {
    ($($name:ident: $file:expr => $kind:ident $words:tt;)+) => {$(
        #[test]
        fn $name() {
            refused($file, $kind, &$words);
        }
    )+};
}

refusals! {
    an_empty_file: "" => Truncated ["empty"];
    a_git_lfs_pointer: "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
        => UnknownFormat ["Git LFS pointer", "git lfs pull"];
    an_html_page: "\n<!DOCTYPE html>\n<html></html>" => UnknownFormat ["HTML page"];
    json_that_is_no_index: r#"{"error": "Entry not found"}"# => UnknownFormat ["JSON"];
    plain_text: "Entry not found" => UnknownFormat ["\"Entry not found\""];
    a_download_that_was_reserved_and_never_filled: [0; 5000] => UnknownFormat ["zeros", "download"];
    a_half_download: file_of(&[["a", "U8", "[4]", "[0,4]"], ["b", "U8", "[96]", "[4,100]"]], 2)
        => Truncated ["98 bytes are missing"];
    a_download_cut_in_its_header: &safetensors_file("{              }", &[])[..14]
        => Truncated ["10 bytes of its header"];
    a_download_cut_in_its_length: [16, 0, 0] => Truncated ["3 bytes"];
    a_header_past_the_formats_limit: [&200_000_000u64.to_le_bytes()[..], b"{}"].concat()
        => Malformed ["200000000", "100000000"];
    a_header_length_beyond_all_reason: [&u64::MAX.to_le_bytes()[..], br#"{"a":{}}"#].concat()
        => LimitExceeded ["18446744073709551615 bytes of header"];
    a_header_that_is_not_utf8: [&4u64.to_le_bytes()[..], b"{\xff }"].concat() => Malformed ["UTF-8"];
    a_header_that_is_not_json: safetensors_file("{'a': 1}", &[]) => Malformed ["column 2"];
    text_after_the_header: safetensors_file("{} x", &[]) => Malformed ["trailing"];
    an_entry_that_is_no_object: safetensors_file(r#"{"a":3}"#, &[]) => Malformed ["\"a\"", "dtype"];
    a_missing_field: safetensors_file(r#"{"a":{"dtype":"U8","shape":[]}}"#, &[1])
        => Malformed ["\"a\"", "data_offsets"];
    a_repeated_field: file_of(&[["a", "U8", r#"[1],"shape":[1]"#, "[0,1]"]], 1)
        => Malformed ["`shape` is given twice"];
    a_repeated_name: file_of(&[["a", "U8", "[1]", "[0,1]"], ["\\u0061", "U8", "[1]", "[1,2]"]], 2)
        => Malformed ["\"a\"", "twice"];
    an_unknown_dtype: file_of(&[["a", "BF61", "[1]", "[0,2]"]], 2)
        => Unsupported ["\"a\"", "\"BF61\"", "did you mean \"BF16\""];
    a_negative_length: file_of(&[["a", "U8", "[-1]", "[0,1]"]], 1) => Malformed ["\"a\"", "-1"];
    a_shape_that_overflows: file_of(&[["a", "U8", "[2147483648,2147483648,4]", "[0,0]"]], 0)
        => Malformed ["\"a\"", "addressed"];
    a_shape_that_ends_inside_a_byte: file_of(&[["a", "F4", "[3]", "[0,2]"]], 2)
        => Malformed ["\"a\"", "3 elements"];
    too_many_axes: file_of(&[["a", "U8", &format!("{:?}", [1; 70]), "[0,1]"]], 1)
        => LimitExceeded ["\"a\"", "70 axes", "(64)"];
    too_few_bytes_for_the_shape: file_of(&[["a", "F32", "[2]", "[0,4]"]], 4)
        => Malformed ["\"a\"", "takes 8 bytes", "4 are stored"];
    too_many_bytes_for_the_shape: file_of(&[["a", "F32", "[1]", "[0,8]"]], 8)
        => Malformed ["\"a\"", "takes 4 bytes", "8 are stored"];
    offsets_in_reverse: file_of(&[["a", "U8", "[1]", "[1,0]"]], 1)
        => Malformed ["\"a\"", "start at 1", "end at 0"];
    offsets_that_overflow: file_of(&[["a", "U8", "[1]", &format!("[0,{}]", u64::MAX)]], 1)
        => Malformed ["\"a\"", "takes 1 bytes"];
    three_offsets: file_of(&[["a", "U8", "[1]", "[0,1,2]"]], 1) => Malformed ["\"a\""];
    overlapping_tensors: file_of(&[["a", "U8", "[2]", "[0,2]"], ["b", "U8", "[2]", "[1,3]"]], 3)
        => Malformed ["\"b\"", "overlaps"];
    a_hole: file_of(&[["a", "U8", "[2]", "[1,3]"]], 3) => Malformed ["\"a\"", "hole"];
    trailing_bytes: file_of(&[["a", "U8", "[2]", "[0,2]"]], 5) => Malformed ["3 bytes"];
    metadata_that_is_no_object: safetensors_file(r#"{"__metadata__":["k"]}"#, &[])
        => Malformed ["expected an object"];
    metadata_given_twice: safetensors_file(r#"{"__metadata__":{},"__metadata__":{}}"#, &[])
        => Malformed ["__metadata__"];
    an_unclosed_tower_of_lists: safetensors_file(&(r#"{"a":{"x":"#.to_owned() + &"[".repeat(200_000)), &[])
        => Malformed ["\"a\""];
    extras_of_a_later_version: with_extras(r#""tensorfile.version":"2""#) => Unsupported ["upgrade"];
    a_garbled_checksum: with_extras(r#""tensorfile.crc32":"=0000000x""#) => Damaged ["\"a\""];
    an_alias_of_nothing: with_extras(r#""tensorfile.aliases":"{\"b\":\"c\"}""#)
        => Malformed ["\"b\"", "\"c\""];
}

fn with_extras(extra: &str) -> Vec<u8> {
    let binding = r#""tensorfile.version":"1","tensorfile.header_bytes":"256""#;
    let tensor = r#""a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}"#;
    let header = format!(r#"{{"__metadata__":{{{binding},{extra}}},{tensor}}}"#);
    safetensors_file(&format!("{header:256}"), &[1])
}

#[test]
fn a_missing_file() {
    let folder = Folder::new();
    fails(Store::open_unmapped(folder.join("gone.npy")), FileNotFound, &["gone.npy"]);
    fails(Backing::Mapped.update(folder.join("gone.npy")), FileNotFound, &["gone.npy"]);
}

#[test]
fn an_unknown_name_suggests_the_nearest_or_lists_the_few() -> Outcome {
    let folder = Folder::new();
    let path = folder.join("a.safetensors");
    tensorfile::save(&path, [("model.weight", tensor(&B)), ("model.bias", tensor(&B))])?;
    let store = Store::open_unmapped(&path)?;
    let nearest = ["a.safetensors", "\"model.wieght\"", "did you mean \"model.weight\"?"];
    fails(store.tensor("model.wieght"), UnknownName, &nearest);
    fails(store.tensor("zzz"), UnknownName, &["choices are \"model.bias\", \"model.weight\""]);
    Ok(())
}

#[test]
fn an_error_names_the_file_and_the_tensor_after_the_store_is_gone() -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let row = Store::open_unmapped(&path)?.tensor("w")?.select(0, 1)?;
    let error = row.view::<u8>().unwrap_err();
    assert_eq!((error.path(), error.tensor_name()), (Some(&*path), Some("w")));
    assert!(error.to_string().contains("wanted u8 but found f32"), "{error}");
    Ok(())
}

#[test]
fn limits_can_be_lowered() {
    let (folder, mut limits) = (Folder::new(), Limits::default());
    limits.tensors = 1;
    let store = OpenOptions::new().limits(limits).open_unmapped(folder.model());
    fails(store, LimitExceeded, &["2 tensors", "`tensors`"]);
}

#[test]
fn unusual_headers_that_the_reference_accepts_are_read() -> Outcome {
    let header = r#" { "z\u00e9": {"data_offsets": [1, 2], "shape": [], "note": [{}], "dtype": "U8"},
        "__metadata__": null, "": {"dtype": "I8", "shape": [1], "data_offsets": [0, 1]},
        "none": {"dtype": "F64", "shape": [0, 3], "data_offsets": [1, 1]} }"#;
    let file = safetensors_file(header, &[4, 5]);
    safetensors::SafeTensors::deserialize(&file)?;
    let store = Store::from_bytes(file)?;
    assert_eq!(store.names().collect::<Vec<_>>(), ["zé", "", "none"]);
    assert_eq!(store.tensor("zé")?.to_vec::<u8>()?, [5]);
    Ok(())
}

/// Such a length starts the file with the magic number of a pickle, of gzip, of IDX or of JSON.
#[test]
fn no_header_length_is_taken_for_another_format() -> Outcome {
    for len in (2..1400).chain([0x08_8b1f, 0x08_0000, 0xfeff]) {
        let store =
            Store::from_bytes(safetensors_file(&("{}".to_owned() + &" ".repeat(len - 2)), &[]))?;
        assert_eq!((store.format(), store.len()), (tensorfile::Format::Safetensors, 0));
    }
    Ok(())
}

fn good_files(folder: &Folder) -> Outcome<Vec<Vec<u8>>> {
    let (tied, path) = (tensor(&B), folder.join("good.safetensors"));
    tensorfile::save(&path, [("w", &tensor(&W)), ("b", &tied), ("alias", &tied)])?;
    Ok(vec![
        fs::read(path)?,
        file_of(&[["b", "F4", "[2,2]", "[8,10]"], ["a", "BOOL", "[2,4]", "[0,8]"]], 10),
        npy_file(">i2", true, "(2, 3)", &[1; 12]),
    ])
}

#[test]
fn every_truncation_is_reported_as_one() -> Outcome {
    for file in good_files(&Folder::new())? {
        for len in 0..file.len() {
            let source = Source::bytes(file[..len].to_vec()).named("cut.safetensors");
            fails(Store::open_unmapped(source), Truncated, &[]);
        }
    }
    Ok(())
}

#[test]
fn no_mutation_causes_a_panic() -> Outcome {
    const TELLING: &[u8] = b"0123456789012348,[]{}\":-. e\\?=(|<>";
    let (mut rng, mut opened) = (fastrand::Rng::with_seed(2), 0);
    for good in good_files(&Folder::new())? {
        let places: Vec<_> = (0..good.len()).filter(|&at| good[at] != b' ').collect();
        for _ in 0..1_000 {
            let mut file = good.clone();
            for _ in 0..rng.usize(1..3) {
                let byte =
                    if rng.bool() { rng.u8(..) } else { TELLING[rng.usize(..TELLING.len())] };
                file[places[rng.usize(..places.len())]] = byte;
            }
            let Ok(mut store) = Backing::Unmapped.copy_on_write(Source::bytes(file)) else {
                continue;
            };
            opened += 1;
            for name in store.names().map(str::to_owned).collect::<Vec<_>>() {
                let tensor = store.tensor_mut(&name)?;
                let tensor = tensor.as_tensor();
                assert_eq!(tensor.view_bytes()?.len(), tensor.byte_len());
                let _may_be_refused = (tensor.to_dtype(DType::F32), tensor.to_string());
            }
        }
    }
    assert!(opened > 50, "only {opened} files got past the header");
    Ok(())
}
