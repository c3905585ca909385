use std::fs;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensorfile::ops::{self, Integrity, Verification, VerifyOptions};
use tensorfile::{ErrorKind, OpenOptions, Progress, SaveOptions, Store};

use crate::{Folder, damage, vector};

fn verify(folder: &Folder, name: &str) -> Verification {
    let open = |path: &_, options: &_| ops::open_unmapped(path, options);
    ops::verify_path(folder.path(name), &OpenOptions::new(), open, &VerifyOptions::new()).unwrap()
}

fn damaged(found: &Verification) -> Vec<&str> {
    let blamed = found.tensors.iter().filter_map(|tensor| match &tensor.integrity {
        Integrity::Damaged(why) => why.tensor_name(),
        _ => None,
    });
    blamed.collect()
}

#[test]
fn each_damaged_tensor_of_many_is_named() {
    for name in ["a.safetensors", "a.npz"] {
        let folder = Folder::new();
        let tensors = (0..2000).map(|n| (format!("{n:04}"), vector([n; 4])));
        tensorfile::save(folder.path(name), tensors).unwrap();
        assert!(
            verify(&folder, name).tensors.iter().all(|tensor| tensor.integrity.name() == "sound")
        );
        ["0000", "0777", "1999"].iter().for_each(|tensor| damage(&folder.path(name), tensor));
        let found = verify(&folder, name);
        assert_eq!((damaged(&found), found.passes()), (vec!["0000", "0777", "1999"], false));
    }
}

#[test]
fn no_checksum_is_neither_sound_nor_damage() {
    let folder = Folder::new();
    folder.save("a.gguf", [("w", vector([1f32]))]);
    let found = verify(&folder, "a.gguf");
    assert_eq!((found.tensors[0].integrity.name(), found.passes()), ("no_checksum", true));
}

#[test]
fn shared_bytes_are_read_once_and_blamed_under_every_name() {
    let (folder, weight) = (Folder::new(), vector([1u8; 100]));
    folder.save("a.safetensors", [("embed", weight.clone()), ("head", weight)]);
    damage(&folder.path("a.safetensors"), "embed");
    let reads = Arc::new(AtomicU64::new(0));
    let counter = reads.clone();
    let count = Progress::new(move |_, _| {
        counter.fetch_add(1, Ordering::Relaxed);
        ControlFlow::Continue(())
    });
    let found = ops::verify(&folder.open("a.safetensors"), &VerifyOptions::new().progress(count));
    assert_eq!(damaged(&found.unwrap()), ["embed", "head"]);
    assert_eq!(reads.load(Ordering::Relaxed), 1);
}

#[test]
fn nan_and_inf_count_only_when_asked_for() {
    let folder = Folder::new();
    let mut values = vec![0f32; 300_000];
    (values[0], values[150_000], values[299_999]) = (f32::NAN, f32::INFINITY, f32::NAN);
    let store = folder.save("a.npz", [("w", vector(values)), ("n", vector([1u8]))]);
    assert!(verify(&folder, "a.npz").passes());
    let found = ops::verify(&store, &VerifyOptions::new().finite(true)).unwrap();
    let counts: Vec<_> = found.tensors.iter().map(|tensor| tensor.non_finite).collect();
    assert_eq!((counts, found.passes()), (vec![Some((2, 1)), Some((0, 0))], false));
}

#[test]
fn shards_must_agree_with_their_index() {
    let folder = Folder::new();
    let tensors = ["a", "b", "c"].map(|name| (name, vector([1u8; 4])));
    SaveOptions::new().max_shard_size(8).save(folder.path("model.safetensors"), tensors).unwrap();
    assert!(verify(&folder, "").passes());

    let index_path = folder.path("model.safetensors.index.json");
    let index = fs::read_to_string(&index_path).unwrap();
    let mut short: serde_json::Value = serde_json::from_str(&index).unwrap();
    short["weight_map"].as_object_mut().unwrap().remove("b");
    fs::write(&index_path, short.to_string()).unwrap();
    assert_eq!(damaged(&verify(&folder, "")), ["b"]);

    fs::write(&index_path, index.replace("\"c\"", "\"d\"")).unwrap();
    assert_eq!(verify(&folder, "").faults[0].tensor_name(), Some("d"));

    fs::write(&index_path, index).unwrap();
    let shard = folder.path("model-00002-of-00002.safetensors");
    tensorfile::save(&shard, ["a", "c"].map(|name| (name, vector([2u8; 4])))).unwrap();
    let overlapping = verify(&folder, "");
    assert!(overlapping.passes() && overlapping.notes[0].contains("tensor \"a\""));

    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_eq!(verify(&folder, "").faults[0].kind(), ErrorKind::Truncated);
    fs::remove_file(shard).unwrap();
    assert_eq!(verify(&folder, "").faults[0].kind(), ErrorKind::FileNotFound);
}

#[test]
fn a_wrong_path_is_an_error_and_not_damage() {
    let folder = Folder::new();
    fs::write(folder.path("notes.txt"), "these are not tensors").unwrap();
    for name in ["absent.npy", "notes.txt", ""] {
        let refusal = Store::open_unmapped(folder.path(name)).unwrap_err();
        assert!(Verification::from_open_error(refusal).is_err(), "{name}");
    }
}

#[test]
fn an_interrupted_edit_is_reported_until_it_is_repaired() {
    let folder = Folder::new();
    let path = folder.path("a.safetensors");
    fs::write(&path, include_bytes!("../edit/fixtures/journal-v1.safetensors")).unwrap();
    let found = verify(&folder, "a.safetensors");
    assert!(!found.passes() && found.faults[0].to_string().contains("interrupted"));
    assert_eq!(damaged(&found), [""; 0]);
    ops::repair(path).unwrap();
    assert!(verify(&folder, "a.safetensors").passes());
}
