//! Edits of a model in shards.

use std::fs;
use std::path::Path;

use tensorfile::ops::{ConvertOptions, convert, repair};
use tensorfile::{Edit, ErrorKind, Metadata, SaveOptions, Store, StoreMut};

use crate::{contents, file_names, filled, scratch, stock_file, stock_names, verified};

const INDEX: &str = "model.safetensors.index.json";

fn sharded() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let tensors =
        [("a", 1.0), ("b", 2.0), ("c", 3.0)].map(|(name, value)| (name, filled(value, &[4])));
    let options =
        SaveOptions::new().max_shard_size(16).metadata(Metadata::from_iter([("format", "pt")]));
    options.save(folder.path(), tensors).unwrap();
    folder
}

fn edit(folder: &Path, change: impl FnOnce(&mut Edit<'_>)) -> tensorfile::Result<()> {
    let mut edit = Edit::open(folder)?;
    change(&mut edit);
    edit.commit()
}

/// The names that the folder no longer has.
fn gone(before: &[String], folder: &Path) -> Vec<String> {
    before.iter().filter(|name| !folder.join(name).exists()).cloned().collect()
}

#[test]
fn one_touched_shard_keeps_its_name_and_the_index() {
    let folder = sharded();
    let (names, index) = (file_names(folder.path()), fs::read(folder.path().join(INDEX)).unwrap());
    let reader = Store::open_unmapped(&folder).unwrap();
    edit(folder.path(), |edit| edit.set("b", filled(9.0, &[4]))).unwrap();

    assert_eq!(
        (file_names(folder.path()), fs::read(folder.path().join(INDEX)).unwrap()),
        (names, index)
    );
    assert_eq!(contents(folder.path())["b"], [9.0; 4]);
    assert!(reader.is_stale());
    assert_eq!(reader.tensor("b").unwrap().to_vec::<f32>().unwrap(), [2.0; 4]);
}

#[test]
fn shards_are_numbered_anew_when_one_is_dropped() {
    let folder = sharded();
    let before = file_names(folder.path());
    edit(folder.path(), |edit| {
        edit.remove("a").unwrap();
        edit.append("c", filled(4.0, &[1])).unwrap();
    })
    .unwrap();

    assert_eq!(gone(&before, folder.path()), before[..3]);
    let index: serde_json::Value =
        serde_json::from_slice(&fs::read(folder.path().join(INDEX)).unwrap()).unwrap();
    assert_eq!(index["metadata"]["total_size"], 36);
    for name in ["b", "c"] {
        assert_eq!(
            stock_names(&folder.path().join(index["weight_map"][name].as_str().unwrap())),
            [name]
        );
    }
    assert_eq!(file_names(folder.path()).len(), 3);
}

#[test]
fn a_new_key_costs_no_shard_and_the_rest_of_the_index_survives() {
    let folder = sharded();
    let (before, index) = (file_names(folder.path()), folder.path().join(INDEX));
    let theirs = fs::read_to_string(&index)
        .unwrap()
        .replace(r#""metadata": {"#, r#""x": [1], "metadata": {"n": 7,"#);
    fs::write(&index, theirs).unwrap();
    edit(folder.path(), |edit| edit.set_metadata("note", "hello").unwrap()).unwrap();

    assert_eq!(file_names(folder.path()), before);
    let json: serde_json::Value = serde_json::from_slice(&fs::read(&index).unwrap()).unwrap();
    assert_eq!((&json["x"][0], &json["metadata"]["n"]), (&1.into(), &7.into()));
    assert_eq!(verified(folder.path()).metadata().get("note"), Some(&"hello".into()));

    edit(folder.path(), |edit| edit.remove_metadata("format").unwrap()).unwrap();
    assert_eq!(verified(folder.path()).metadata().get("format"), None);
}

#[test]
fn edits_of_different_shards_still_conflict() {
    let folder = sharded();
    let mut slow = Edit::open(&folder).unwrap();
    slow.set("a", filled(8.0, &[4]));
    edit(folder.path(), |edit| edit.set("c", filled(9.0, &[4]))).unwrap();
    assert_eq!(slow.commit().unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(contents(folder.path())["a"], [1.0; 4]);
}

#[test]
fn a_model_that_is_open_for_update_is_not_saved_over() {
    let folder = sharded();
    let (before, _updater) = (file_names(folder.path()), StoreMut::open_unmapped(&folder).unwrap());
    let saved = SaveOptions::new().max_shard_size(16).save(&folder, [("z", filled(0.0, &[4]))]);
    assert_eq!(saved.unwrap_err().kind(), ErrorKind::Locked);
    assert_eq!(file_names(folder.path()), before);
}

#[test]
fn committing_elsewhere_keeps_the_shards_or_joins_them() {
    let (folder, other) = (sharded(), tempfile::tempdir().unwrap());
    for (name, files) in [("copy", 4), ("joined.safetensors", 0)] {
        let path = other.path().join(name);
        Edit::open(&folder).unwrap().commit_to(&path).unwrap();
        assert_eq!(contents(&path), contents(folder.path()));
        assert_eq!(fs::read_dir(&path).map_or(0, Iterator::count), files);
    }
}

fn rename_a(edit: &mut Edit<'_>) {
    edit.rename("a", "z").unwrap();
}

/// A shard's name, tensors and metadata.
type Shard<'a> = (&'a str, &'a [&'a str], &'a [(&'a str, &'a str)]);

/// A model as another tool might write it.
fn foreign(shards: &[Shard<'_>]) -> tempfile::TempDir {
    let (folder, mut weights) = (tempfile::tempdir().unwrap(), serde_json::Map::new());
    for &(shard, names, metadata) in shards {
        let path = folder.path().join(shard);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        stock_file(&path, &Vec::from_iter(names.iter().map(|&n| (n, filled(1.0, &[4])))), metadata);
        weights.insert(names[0].into(), shard.into());
    }
    let index = serde_json::json!({ "weight_map": weights });
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    folder
}

#[test]
fn an_index_that_a_sweep_would_overlook_is_not_written() {
    let folder = sharded();
    let index = folder.path().join("weights.json");
    fs::rename(folder.path().join(INDEX), &index).unwrap();
    let (names, before) = (file_names(folder.path()), contents(&index));

    let replaced = edit(&index, rename_a);
    let copied = Edit::open(&index).and_then(|edit| edit.commit_to(folder.path().join("b.json")));
    assert_eq!(file_names(folder.path()), names);
    assert_eq!(contents(&index), before);
    for outcome in [replaced, copied] {
        assert!(outcome.unwrap_err().to_string().contains(r#"must end in ".index.json""#));
    }
}

#[cfg(unix)]
#[test]
fn a_folder_of_links_does_not_break_the_model_that_it_links_to() {
    let (folder, links) = (sharded(), tempfile::tempdir().unwrap());
    for name in file_names(folder.path()) {
        std::os::unix::fs::symlink(folder.path().join(&name), links.path().join(name)).unwrap();
    }
    let before = contents(folder.path());
    let outcome = edit(links.path(), rename_a);
    assert_eq!(contents(folder.path()), before);
    assert!(outcome.unwrap_err().to_string().contains("links to another folder"));
}

#[test]
fn an_edit_that_loses_removes_only_its_own_shards() {
    let folder = sharded();
    let (before, index) = (file_names(folder.path()), folder.path().join(INDEX));
    let mut edit = Edit::open(&folder).unwrap();
    rename_a(&mut edit);
    // Another tool starts to save the model again, and will write its index last.
    let remove_index = |_, _: &mut [f32]| {
        fs::remove_file(&index).unwrap();
        Ok(())
    };
    edit.map("z", remove_index).unwrap();
    assert_eq!(edit.commit().unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(gone(&before, folder.path()), [INDEX]);
    assert_eq!(file_names(folder.path()).len(), 3);
}

#[test]
fn the_files_that_macos_adds_do_not_keep_old_shards_alive() {
    let folder = sharded();
    fs::write(folder.path().join(format!("._{INDEX}")), b"\0\x05\x16\x07\0\x02\0\0Mac OS X")
        .unwrap();
    edit(folder.path(), rename_a).unwrap();
    assert_eq!(file_names(folder.path()).len(), 5);
}

#[test]
fn metadata_outlives_the_shard_that_held_it() {
    let folder = foreign(&[
        ("1.safetensors", &["a"], &[("licence", "MIT"), ("part", "1")]),
        ("2.safetensors", &["b"], &[("part", "2")]),
    ]);
    edit(folder.path(), |edit| edit.remove("a").unwrap()).unwrap();
    let metadata = verified(folder.path()).metadata().clone();
    assert_eq!(metadata.get("licence"), Some(&"MIT".into()));
    assert_eq!(metadata.get("part"), Some(&"1".into()));
}

#[test]
fn a_tensor_that_the_index_omits_can_be_removed() {
    let folder = foreign(&[("1.safetensors", &["a", "stray"], &[])]);
    assert_eq!(verified(folder.path()).unreadable().len(), 1);
    edit(folder.path(), |edit| edit.remove("stray").unwrap()).unwrap();
    assert_eq!(verified(folder.path()).unreadable().len(), 0);
}

#[test]
fn joining_a_model_under_its_own_name_can_conflict() {
    let folder = sharded();
    let path = folder.path().join("model.safetensors");
    let slow = Edit::open(&path).unwrap();
    edit(&path, rename_a).unwrap();
    assert_eq!(slow.commit_to(&path).unwrap_err().kind(), ErrorKind::Conflict);
}

#[test]
fn a_file_that_shards_are_replacing_cannot_be_opened_for_update() {
    for _ in 0..10 {
        let (folder, path) = scratch("model.safetensors");
        let tensors = [("a", filled(1.0, &[4])), ("b", filled(2.0, &[4]))];
        tensorfile::save(&path, tensors.clone()).unwrap();
        std::thread::scope(|scope| {
            let saver = scope.spawn(|| SaveOptions::new().max_shard_size(1).save(&path, tensors));
            while !folder.path().join(INDEX).exists() && !saver.is_finished() {}
            let updater = StoreMut::open_unmapped(&path);
            saver.join().unwrap().unwrap();
            assert!(updater.iter().all(|store| store.path().unwrap().exists()));
        });
    }
}

#[test]
fn repair_looks_beside_every_shard() {
    let folder = foreign(&[("weights/1.safetensors", &["a"], &[])]);
    let dead = folder.path().join("weights/.tensorfile-abcdefghijkl.tmp");
    fs::write(&dead, "half a shard").unwrap();
    assert_eq!(repair(folder.path().join(INDEX)).unwrap().len(), 1);
    assert!(!dead.exists());
}

#[test]
fn the_total_size_of_an_index_cannot_be_set() {
    let folder = sharded();
    let refusal = Edit::open(&folder).unwrap().set_metadata("total_size", "1").unwrap_err();
    assert!(refusal.to_string().contains("reserved"));
}

#[test]
fn the_totals_of_an_index_stay_true() {
    let (folder, other) = (sharded(), tempfile::tempdir().unwrap());
    let path = folder.path().join(INDEX);
    let counted = r#""metadata": {"total_parameters": 12,"#;
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(r#""metadata": {"#, counted))
        .unwrap();
    let totals = |folder: &Path| {
        let index: serde_json::Value =
            serde_json::from_slice(&fs::read(folder.join(INDEX)).unwrap()).unwrap();
        ["total_size", "total_parameters"].map(|key| index["metadata"][key].as_u64().unwrap())
    };

    // The same bytes in one shard, which would otherwise leave the index alone.
    let bytes = tensorfile::Tensor::from_vec(vec![0u8; 16], &[16]).unwrap();
    edit(folder.path(), |edit| edit.set("b", bytes)).unwrap();
    assert_eq!(totals(folder.path()), [48, 24]);
    edit(folder.path(), |edit| edit.remove("a").unwrap()).unwrap();
    assert_eq!(totals(folder.path()), [32, 20]);

    let options = ConvertOptions::new().only("b").max_shard_size(1);
    convert(&verified(folder.path()), other.path(), &options, |_| ()).unwrap();
    assert_eq!(totals(other.path()), [16, 16]);
}
