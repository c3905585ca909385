//! A dataset with a column of each kind, whose every value follows from its row's id.

use std::ops::Range;
use std::path::Path;

use tensorfile::dataset::{Appender, Column, Dataset, Reference, Row, Rows, Schema};
use tensorfile::{DType, Error, ErrorKind, Result, Tensor};

pub fn schema() -> Schema {
    Schema::new([
        Column::fixed("x", DType::F32, &[3]),
        Column::ragged("tokens", DType::U16, &[]),
        Column::text("caption"),
        Column::bytes("blob"),
    ])
    .unwrap()
}

pub fn x(id: usize) -> [f32; 3] {
    [id as f32, 0.5, -(id as f32)]
}

pub fn tokens(id: usize) -> Vec<u16> {
    (0..id % 5).map(|at| (id * 7 + at) as u16).collect()
}

pub fn caption(id: usize) -> String {
    format!("røw {id}")
}

pub fn blob(id: usize) -> Vec<u8> {
    vec![!id as u8; id % 3]
}

pub fn vector<T: tensorfile::Element>(elements: Vec<T>) -> Tensor {
    let len = elements.len();
    Tensor::from_vec(elements, &[len]).unwrap()
}

pub fn append(appender: &mut Appender, ids: Range<usize>) -> Result<()> {
    let xs = Tensor::from_vec(ids.clone().flat_map(x).collect(), &[ids.len(), 3])?;
    let captions: Vec<_> = ids.clone().map(caption).collect();
    let blobs: Vec<_> = ids.clone().map(blob).collect();
    appender.append([
        ("caption", Rows::Text(captions.iter().map(String::as_str).collect())),
        ("x", xs.into()),
        ("tokens", Rows::Each(ids.map(tokens).map(vector).collect())),
        ("blob", Rows::Bytes(blobs.iter().map(Vec::as_slice).collect())),
    ])
}

pub fn commit(mut appender: Appender, ids: Range<usize>) {
    append(&mut appender, ids).unwrap();
    appender.commit().unwrap();
}

pub fn write(path: &Path, ids: Range<usize>) {
    commit(Appender::create(path, &schema()).unwrap(), ids);
}

pub fn write_part(path: &Path, part: impl ToString, ids: Range<usize>) {
    commit(Appender::resume_part(path, &part.to_string(), &schema()).unwrap(), ids);
}

pub fn try_open(what: impl Into<Reference>) -> Result<Dataset> {
    // SAFETY: the tests change no committed bytes while they are viewed.
    unsafe { Dataset::open(what) }
}

pub fn open(what: impl Into<Reference>) -> Dataset {
    try_open(what).unwrap()
}

pub fn open_both_ways(path: &Path) -> [Dataset; 2] {
    [open(path), Dataset::open_unmapped(path).unwrap()]
}

#[track_caller]
pub fn assert_row(row: &Row, id: usize) {
    assert_eq!(row.tensor("x").unwrap().view::<f32>().unwrap()[..], x(id));
    assert_eq!(row.tensor("tokens").unwrap().view::<u16>().unwrap()[..], tokens(id));
    assert_eq!(row.text("caption").unwrap(), caption(id));
    assert_eq!(row.tensor("blob").unwrap().view::<u8>().unwrap()[..], blob(id));
}

/// Checks that the dataset has just these rows, read singly and as a batch.
#[track_caller]
pub fn assert_holds(dataset: &Dataset, ids: impl IntoIterator<Item = usize>) {
    let ids: Vec<_> = ids.into_iter().collect();
    assert_eq!(dataset.len(), ids.len());
    let batch = dataset.batch(&(0..ids.len()).collect::<Vec<_>>()).unwrap();
    for (row, id) in ids.into_iter().enumerate() {
        assert_row(&dataset.row(row).unwrap(), id);
        assert_row(&batch.row(row).unwrap(), id);
    }
}

#[track_caller]
pub fn refusal<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("it should have been refused with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    error
}

/// A folder in memory where there is such a place, since these tests sync often.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
