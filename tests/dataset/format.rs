//! The format on disk. The files under `v1` are never rewritten: every release must open them.

use std::fs;
use std::path::{Path, PathBuf};

use tensorfile::dataset::{Appender, Column, Dataset, Order, Rows, Schema, is_dataset};
use tensorfile::{DType, ErrorKind::*, Limits, OpenOptions, Tensor};

use crate::sample::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/dataset/v1").join(name)
}

/// Three rows in each of the ways that a dtype can be stored.
fn typed_columns() -> Vec<(Column, Rows<'static>)> {
    let halves = Tensor::from_vec(vec![0.5f32, -1.0, 1.5, 2.0, -3.0, 448.0], &[3, 2]).unwrap();
    let as_dtype =
        |name, dtype| (Column::fixed(name, dtype, &[2]), halves.to_dtype(dtype).unwrap().into());
    let block = |row: u8| [0x00, 0x38].into_iter().chain(row..row + 32);
    let blocks =
        Tensor::from_owner((0..3).flat_map(block).collect::<Vec<u8>>(), DType::Q8_0, 0, None);
    let boxes = Tensor::from_vec((0..8i32).collect(), &[4, 2]).unwrap();
    vec![
        as_dtype("bf16", DType::BF16),
        as_dtype("fp8", DType::F8E4M3),
        (
            Column::fixed("q8", DType::Q8_0, &[32]),
            blocks.unwrap().reshape(&[3, 32]).unwrap().into(),
        ),
        (Column::fixed("is/odd", DType::Bool, &[]), vector(vec![false, true, false]).into()),
        (Column::ragged("boxes", DType::I32, &[2]), Rows::Joined(boxes, vec![0, 3, 3, 4])),
    ]
}

fn write_fixtures(folder: &Path) {
    write_part(&folder.join("parts"), 2, 0..4);
    write_part(&folder.join("parts"), 10, 4..7);
    let (columns, rows): (Vec<_>, Vec<_>) = typed_columns().into_iter().unzip();
    let schema = Schema::new(columns).unwrap();
    let mut appender = Appender::create(folder.join("dtypes"), &schema).unwrap();
    appender.append(schema.columns().iter().map(Column::name).zip(rows)).unwrap();
    appender.commit_with_state("{\"next\": \"pagé 2\"}").unwrap();
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn copy_of(name: &str) -> tempfile::TempDir {
    let copy = scratch();
    for file in files_under(&fixture(name)) {
        let target = copy.path().join(file.strip_prefix(fixture(name)).unwrap());
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::write(target, fs::read(file).unwrap()).unwrap();
    }
    copy
}

fn open_edited(edit: impl FnOnce(String) -> Vec<u8>) -> tensorfile::Result<Dataset> {
    let copy = copy_of("parts/part-2");
    let manifest = copy.path().join("dataset.json");
    fs::write(&manifest, edit(fs::read_to_string(&manifest).unwrap())).unwrap();
    try_open(&copy).inspect(|dataset| assert_holds(dataset, 0..4))
}

#[test]
fn version_1_opens_verifies_and_takes_more_rows() {
    let verifying = OpenOptions::new().verify(true);
    assert_holds(&verifying.open_dataset_unmapped(fixture("parts")).unwrap(), 0..7);
    let dtypes = verifying.open_dataset_unmapped(fixture("dtypes")).unwrap();
    assert!(dtypes.schema().columns().iter().cloned().eq(typed_columns().into_iter().map(|c| c.0)));
    assert_eq!(dtypes.parts().next().unwrap().state, Some("{\"next\": \"pagé 2\"}"));
    let last = dtypes.row(2).unwrap();
    let values = |name| last.tensor(name).unwrap().to_vec::<f32>().unwrap();
    assert_eq!([values("bf16"), values("fp8")], [[-3.0, 448.0]; 2]);
    assert_eq!((&values("q8")[..2], values("boxes")), (&[1.0, 1.5][..], vec![6.0, 7.0]));

    let copy = copy_of("parts");
    commit(Appender::open_part(&copy, "10").unwrap(), 7..9);
    assert_holds(&verifying.open_dataset_unmapped(&copy).unwrap(), 0..9);
}

/// This lets what NumPy makes of the fixtures stand for what it makes of new datasets.
#[test]
fn columns_are_still_written_as_in_version_1() {
    let folder = scratch();
    write_fixtures(folder.path());
    let mut columns = files_under(&fixture(""));
    columns.retain(|file| file.extension().is_some_and(|extension| extension == "npy"));
    assert_eq!(columns.len(), 20);
    for file in columns {
        let written = fs::read(folder.path().join(file.strip_prefix(fixture("")).unwrap()));
        assert_eq!(written.unwrap(), fs::read(&file).unwrap(), "{file:?}");
    }
}

/// The values come from a separate implementation of the documented definition.
#[test]
fn the_shuffle_never_changes() {
    assert!(Order::shuffled(10, 42, 0).eq([8, 4, 7, 5, 2, 0, 6, 3, 9, 1]));
    assert!(
        Order::shuffled(4_000_000_000, u64::MAX, 3)
            .resume(1 << 31)
            .take(2)
            .eq([2_569_074_327, 3_232_709_663])
    );
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let newer = open_edited(|text| text.replace("\"version\": 1", "\"version\": 2").into());
    refusal(newer, Unsupported, &["dataset.json", "version 2", "version 1"]);
}

#[test]
fn a_manifest_reads_the_same_however_an_editor_saves_it() {
    open_edited(|text| {
        format!("\u{feff}{}", text.replace('\n', "\r\n").replace(':', " :\t")).into()
    })
    .unwrap();
    open_edited(|text| {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    })
    .unwrap();
    let resorted =
        |text: String| serde_json::from_str::<serde_json::Value>(&text).unwrap().to_string();
    open_edited(|text| resorted(text).into()).unwrap();
}

#[test]
fn no_change_to_a_manifest_goes_unnoticed() {
    let copy = copy_of("parts/part-2");
    let path = copy.path().join("dataset.json");
    let sound = fs::read(&path).unwrap();
    for at in (0..sound.len()).filter(|&at| !sound[at].is_ascii_whitespace()) {
        let mut changed = sound.clone();
        changed[at] ^= 1;
        fs::write(&path, changed).unwrap();
        assert!(Appender::open(&copy).is_err(), "byte {at}");
    }
    let replaced = |old: &str, new: &str| open_edited(|text| text.replace(old, new).into());
    refusal(replaced("\"x.npy\"", "\"../x.npy\""), Malformed, &["\"x\"", "../x.npy"]);
    refusal(replaced("\"rows\": 4", "\"rows\": 18446744073709551615"), Malformed, &["rows"]);
    refusal(replaced("[3]", "[9223372036854775807]"), Malformed, &["\"x\""]);
    refusal(replaced("null", &"[".repeat(100_000)), Malformed, &["JSON"]);
    refusal(replaced("null", "\"edited\""), Damaged, &["manifest"]);

    let mut limits = Limits::default();
    limits.tensors = 3;
    let limited = OpenOptions::new().limits(limits).open_dataset_unmapped(fixture("parts"));
    refusal(limited, LimitExceeded, &["4 columns"]);
}

#[test]
fn an_older_manifest_that_is_put_back_costs_no_rows() {
    let copy = copy_of("parts/part-2");
    let path = copy.path().join("dataset.json");
    let older = fs::read(&path).unwrap();
    commit(Appender::open(&copy).unwrap(), 4..12);
    let newer = fs::read(&path).unwrap();

    fs::write(&path, &older).unwrap();
    let words = ["older than this file", "x.npy", "4 items", "12 were committed", "176 bytes"];
    refusal(Appender::open(&copy), Damaged, &words);
    refusal(tensorfile::ops::repair(&copy), Damaged, &words);
    assert_holds(&open(&copy), 0..4);
    fs::write(&path, newer).unwrap();
    assert_holds(&open(&copy), 0..12);

    // Whoever means to go back cuts the files, as the message says.
    fs::write(&path, older).unwrap();
    for file in files_under(&fixture("parts/part-2")) {
        let grown =
            fs::File::options().write(true).open(copy.path().join(file.file_name().unwrap()));
        grown.unwrap().set_len(fs::metadata(file).unwrap().len()).unwrap();
    }
    commit(Appender::open(&copy).unwrap(), 4..6);
    assert_holds(&open(&copy), 0..6);
}

#[test]
fn a_manifest_that_is_empty_or_cut_short_is_named() {
    for name in ["parts", "dtypes"] {
        let copy = copy_of(name);
        let path = copy.path().join("dataset.json");
        let sound = fs::read(&path).unwrap();
        let blanks = [&b""[..], b"\xef\xbb\xbf\r\n", &[0; 600]].map(|bytes| (bytes, "is empty"));
        for (bytes, fault) in blanks.into_iter().chain([(&sound[..80], "is cut short")]) {
            fs::write(&path, bytes).unwrap();
            let words = ["dataset.json", fault, "restore it"];
            refusal(try_open(&copy), Truncated, &words);
            refusal(try_open(&path), Truncated, &words);
            refusal(Appender::open(&copy), Truncated, &words);
        }
    }
}

#[test]
fn damaged_columns_give_errors_and_never_other_bytes() {
    let change = |name: &str, change: &dyn Fn(&mut Vec<u8>)| {
        let copy = copy_of("parts/part-2");
        let mut bytes = fs::read(copy.path().join(name)).unwrap();
        change(&mut bytes);
        fs::write(copy.path().join(name), bytes).unwrap();
        copy
    };
    let short = change("x.npy", &|bytes| bytes.truncate(150));
    refusal(try_open(&short), Truncated, &["\"x\"", "176", "150"]);
    for offset in [-1, 0, 7, i64::MAX] {
        let copy =
            change("tokens.offsets.npy", &|b| b[152..160].copy_from_slice(&offset.to_le_bytes()));
        for dataset in open_both_ways(copy.path()) {
            refusal(dataset.batch(&[2, 3]), Malformed, &["\"tokens\"", "row 2", "offsets.npy"]);
        }
    }
    let garbled = change("caption.npy", &|bytes| bytes[128] = 0xff);
    refusal(open(&garbled).row(0).unwrap().text("caption"), Malformed, &["\"caption\""]);
    let verifying = OpenOptions::new().verify(true).open_dataset_unmapped(&garbled).unwrap();
    verifying.gather_into("x", &[0], &mut [0f32; 3]).unwrap();
    refusal(verifying.row(3), Damaged, &["\"caption\"", "CRC-32"]);
}

#[test]
fn another_programs_dataset_json_is_not_ours() {
    let folder = scratch();
    fs::write(folder.path().join("dataset.json"), "{\"labels\": []}").unwrap();
    assert!(!is_dataset(&folder) && !is_dataset(fixture("parts/part-2/x.npy")));
    fs::write(folder.path().join("dataset.json"), "").unwrap();
    assert!(!is_dataset(&folder));
    assert!(is_dataset(fixture("parts")) && is_dataset(fixture("dtypes/dataset.json")));
}

#[test]
fn a_manifest_is_known_by_its_keys_and_not_by_its_words() {
    let folder = scratch();
    let manifest = folder.path().join("dataset.json");
    fs::write(&manifest, r#"{"notes": {"format": "tensorfile.dataset"}, "rows": 3}"#).unwrap();
    assert!(!is_dataset(&folder));
    fs::write(&manifest, r#"{"columns": [], "format": "tensorfile\u002edataset", "ro"#).unwrap();
    assert!(is_dataset(&folder));

    fs::remove_file(&manifest).unwrap();
    write_part(folder.path(), 0, 0..1);
    fs::write(&manifest, "{x").unwrap();
    assert!(is_dataset(&folder));
}
