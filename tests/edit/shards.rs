//! Edits of a model in shards.

use std::fs;
use std::path::Path;

use tensorfile::{Edit, ErrorKind, Metadata, SaveOptions, Store, StoreMut};

use crate::{contents, file_names, filled, stock_names, verified};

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
fn more_touched_shards_get_new_names_and_the_old_go() {
    let folder = sharded();
    let before = file_names(folder.path());
    edit(folder.path(), |edit| {
        edit.remove("a").unwrap();
        edit.append("c", filled(4.0, &[1])).unwrap();
    })
    .unwrap();

    assert_eq!(
        gone(&before, folder.path()),
        ["model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"]
    );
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
