//! Files that an interrupted edit left, and what `repair` will and will not touch.

use std::fs;

use tensorfile::ops::{Repair, repair};
use tensorfile::{DType, Edit, ErrorKind, Fallback, Store, StoreMut, Tensor, TensorSpec, Writer};

use crate::{contents, file_names, filled, scratch, stock_names};

/// Version 1 of the journal: committed and half applied. It turns `w = [1, 2]` into `[1, 7, 8]`.
const COMMITTED: &[u8] = include_bytes!("fixtures/journal-v1.safetensors");

const TRAILER_LEN: usize = 72;

/// The same journal on the old file, had its start not reached the disk.
fn uncommitted() -> Vec<u8> {
    let header = format!("{:4088}", r#"{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}"#);
    let values = [1f32, 2.0].map(f32::to_le_bytes);
    let old = [&4088u64.to_le_bytes(), header.as_bytes(), values.as_flattened()].concat();
    let mut bytes = [&old, &COMMITTED[old.len()..]].concat();
    let start =
        u64::from_le_bytes(bytes[bytes.len() - TRAILER_LEN + 16..][..8].try_into().unwrap());
    bytes[start as usize..][..512].fill(0);
    bytes
}

#[test]
fn readers_see_a_whole_version_and_change_nothing() {
    for (bytes, expected) in
        [(COMMITTED.to_vec(), vec![1.0, 7.0, 8.0]), (uncommitted(), vec![1.0, 2.0])]
    {
        let (_folder, path) = scratch("model.safetensors");
        fs::write(&path, &bytes).unwrap();
        assert!(safetensors::SafeTensors::deserialize(&bytes).is_err());
        // SAFETY: nothing else knows of the file.
        let from_path = unsafe { Store::open(&path) };
        for store in [from_path, Store::from_bytes(bytes.clone())].map(Result::unwrap) {
            assert_eq!(store.fallback(), Some(Fallback::InterruptedEdit));
            assert_eq!(store.tensor("w").unwrap().view::<f32>().unwrap()[..], expected);
        }
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[test]
fn every_writer_recovers_first() {
    let writers: [fn(&std::path::Path); 4] = [
        |path| drop(StoreMut::open_unmapped(path).unwrap()),
        |path| drop(Edit::open_in_place(path).unwrap()),
        |path| Edit::open(path).unwrap().commit_to(path).unwrap(),
        |path| assert_eq!(repair(path).unwrap(), [Repair::FinishedEdit(path.to_owned())]),
    ];
    for write in writers {
        let (_folder, path) = scratch("model.safetensors");
        fs::write(&path, COMMITTED).unwrap();
        write(&path);
        assert_eq!(
            (stock_names(&path), &contents(&path)["w"]),
            (vec!["w".into()], &vec![1.0, 7.0, 8.0])
        );
    }
}

#[test]
fn a_newer_journal_is_refused_by_name_and_left_alone() {
    let (_folder, path) = scratch("model.safetensors");
    let mut bytes = COMMITTED.to_vec();
    bytes[COMMITTED.len() - 20] = 2;
    fs::write(&path, &bytes).unwrap();
    assert!(Store::open_unmapped(&path).unwrap_err().to_string().contains("journal of version 2"));
    assert_eq!(repair(&path).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(fs::read(&path).unwrap(), bytes);
}

#[test]
fn no_change_to_a_journal_causes_a_panic_or_a_third_version() {
    for (whole, version) in
        [(COMMITTED.to_vec(), &[1.0, 7.0, 8.0][..]), (uncommitted(), &[1.0, 2.0])]
    {
        for position in whole.len() - 600..whole.len() {
            let mut bytes = whole.clone();
            bytes[position] ^= 0x81;
            if let Ok(store) = Store::from_bytes(bytes) {
                assert_eq!(store.tensor("w").unwrap().to_vec::<f32>().unwrap(), version);
            }
        }
    }
}

#[test]
fn repair_cuts_zeros_and_no_other_tail() {
    let (_folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, [("w", filled(0.0, &[2]))]).unwrap();
    let sound = fs::read(&path).unwrap();
    assert_eq!(repair(&path).unwrap(), []);

    fs::write(&path, [&sound[..], &[0; 100]].concat()).unwrap();
    assert_eq!(repair(&path).unwrap(), [Repair::CutZeros(path.clone(), 100)]);
    assert_eq!(fs::read(&path).unwrap(), sound);

    let signed = [&sound[..], b"\0\0somebody's signature"].concat();
    fs::write(&path, &signed).unwrap();
    assert!(repair(&path).unwrap_err().to_string().contains("22 bytes that belong to no tensor"));
    assert_eq!(fs::read(&path).unwrap(), signed);
}

#[test]
fn a_tensor_that_ends_like_a_journal_is_only_a_tensor() {
    let (_folder, path) = scratch("model.safetensors");
    // The outer header takes the place of the inner one, so every offset in the trailer is true.
    let tail = Tensor::from_vec(COMMITTED[4096..].to_vec(), &[COMMITTED.len() - 4096]).unwrap();
    tensorfile::save(&path, [("bytes", tail)]).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().len(), COMMITTED.len() as u64);
    assert_eq!(repair(&path).unwrap(), []);
    assert_eq!(Store::open_unmapped(&path).unwrap().names().collect::<Vec<_>>(), ["bytes"]);
}

#[test]
fn repair_removes_what_dead_writers_left_and_spares_the_living() {
    let (folder, path) = scratch("model.safetensors");
    let writer = Writer::create(&path, [TensorSpec::new("w", DType::U8, &[0])]).unwrap();
    let dead = folder.path().join(".tensorfile-abcdefghijkl.tmp");
    fs::write(&dead, "half a model").unwrap();
    fs::write(folder.path().join("notes.tmp"), "somebody else's").unwrap();

    assert_eq!(repair(&folder).unwrap(), [Repair::RemovedLeftover(dead)]);
    writer.finish().unwrap();
    assert_eq!(file_names(folder.path()), ["model.safetensors", "notes.tmp"]);
}

#[test]
fn one_file_past_repair_does_not_hold_up_the_others() {
    let (folder, path) = scratch("model.safetensors");
    fs::write(&path, COMMITTED).unwrap();
    fs::write(folder.path().join("cut-short.safetensors"), &COMMITTED[..100]).unwrap();
    assert_eq!(repair(&folder).unwrap_err().kind(), ErrorKind::Truncated);
    assert_eq!(fs::metadata(&path).unwrap().len(), 4096 + 12);
}

#[test]
fn repair_says_when_there_is_no_such_model() {
    for name in ["model.safetensors", "model.safetensors.index.json"] {
        let (_folder, path) = scratch(name);
        assert_eq!(repair(&path).unwrap_err().kind(), ErrorKind::FileNotFound, "{name}");
    }
}
