//! The routine events that the library logs.

use std::fs;
use std::io::Write;
use std::time::Duration;

use tensorfile::dataset::{Appender, Column, Schema};
use tensorfile::{DType, OpenOptions, Store, StoreMut, Tensor};

use crate::logged::{records, warnings};

#[test]
fn fallbacks_and_lock_waits_are_logged() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.npy");
    tensorfile::save(&path, [("data", Tensor::from_vec(vec![1u8], &[1]).unwrap())]).unwrap();
    assert_eq!(records(|| Store::open_unmapped(&path).map(drop)), "");
    let logged = records(|| Store::from_reader(fs::File::open(&path).unwrap()).map(drop));
    assert!(logged.contains("not mapped, because it was read from a stream"), "{logged}");

    let _updater = StoreMut::open_unmapped(&path).unwrap();
    let options = OpenOptions::new().lock_timeout(Duration::from_millis(1));
    let logged =
        records(|| options.open_unmapped(&path).map(|_| panic!("it is locked")).or(Ok(())));
    assert!(logged.contains("waiting"), "{logged}");
}

#[test]
fn the_recovery_of_a_dataset_is_logged() {
    let folder = tempfile::tempdir().unwrap();
    let schema = Schema::new([Column::fixed("a", DType::U8, &[])]).unwrap();
    Appender::create(folder.path(), &schema).unwrap();
    let mut column = fs::File::options().append(true).open(folder.path().join("a.npy")).unwrap();
    column.write_all(b"abc").unwrap();
    let logged = records(|| Appender::open(folder.path()).map(drop));
    assert!(logged.contains("3 uncommitted bytes"), "{logged}");
    // Its one column passes for a model.
    assert!(warnings(|| Store::open_unmapped(folder.path()).map(drop)).contains("Dataset::open"));
}
