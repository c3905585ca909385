//! Shards end on their usual names.

use std::fs;
use std::path::Path;

use tensorfile::ops::{Repair, repair};
use tensorfile::{Edit, SaveOptions};

use crate::{contents, file_names, filled};

const INDEX: &str = "model.safetensors.index.json";

fn save(path: &Path, value: f32, names: &[&str]) {
    let tensors = names.iter().map(|name| (name, filled(value, &[4])));
    SaveOptions::new().max_shard_size(1).save(path, tensors).unwrap();
}

fn saved() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), 1.0, &["a", "b", "c"]);
    folder
}

fn usual(count: usize) -> Vec<String> {
    let shards = (1..=count).map(|n| format!("model-{n:05}-of-{count:05}.safetensors"));
    shards.chain([INDEX.to_owned()]).collect()
}

fn edit(folder: &Path, change: impl FnOnce(&mut Edit<'_>)) {
    let mut edit = Edit::open(folder).unwrap();
    change(&mut edit);
    edit.commit().unwrap();
}

/// Renames a shard, in the index too.
fn rename(folder: &Path, from: &str, to: &str) {
    fs::rename(folder.join(from), folder.join(to)).unwrap();
    let index = fs::read_to_string(folder.join(INDEX)).unwrap();
    fs::write(folder.join(INDEX), index.replace(from, to)).unwrap();
}

#[test]
fn after_saves_and_edits() {
    let folder = saved();
    let folder = folder.path();
    for names in [&["a", "b", "c"][..], &["a", "b"], &["a", "b", "c", "d"]] {
        save(folder, 2.0, names);
        assert_eq!(file_names(folder), usual(names.len()));
    }
    edit(folder, |edit| ["a", "c"].iter().for_each(|name| edit.set(name, filled(3.0, &[1]))));
    assert_eq!(file_names(folder), usual(4));
    edit(folder, |edit| edit.remove("b").unwrap());
    assert_eq!(file_names(folder), usual(3));
    assert_eq!(Vec::from_iter(contents(folder).into_values()), [&[3.0][..], &[3.0], &[2.0; 4]]);
}

#[test]
fn repair_renames_what_an_earlier_release_left_tagged() {
    let folder = saved();
    let (folder, names) = (folder.path(), usual(3));
    let (index, tensors) = (fs::read(folder.join(INDEX)).unwrap(), contents(folder));
    let tagged = "model-00002-of-00003.5f3a9c01b7de.safetensors";
    rename(folder, &names[1], tagged);

    let renamed = Repair::RenamedShard(folder.join(tagged), folder.join(&names[1]));
    assert_eq!(repair(folder).unwrap(), [renamed]);
    assert_eq!((file_names(folder), contents(folder)), (names, tensors));
    assert_eq!(fs::read(folder.join(INDEX)).unwrap(), index);
}

#[test]
fn names_that_another_tool_chose_are_kept() {
    let folder = saved();
    let folder = folder.path();
    for (number, name) in usual(3)[..3].iter().enumerate() {
        rename(folder, name, &format!("model-{number:05}-of-00002.safetensors"));
    }
    let names = file_names(folder);
    assert_eq!(repair(folder).unwrap(), []);
    edit(folder, |edit| edit.rename("b", "z").unwrap());
    assert_eq!(file_names(folder), names);
}

#[test]
fn names_that_another_index_uses_are_not_taken() {
    for other in ["backup.safetensors.index.json", "model.safetensors.index.fp16.json"] {
        let folder = saved();
        let (folder, other) = (folder.path(), &folder.path().join(other));
        fs::copy(folder.join(INDEX), other).unwrap();
        save(folder, 2.0, &["a", "b", "c"]);
        assert_eq!(repair(folder).unwrap(), []);
        assert_eq!([other, folder].map(|model| contents(model)["a"][0]), [1.0, 2.0]);

        // Nor is a file that no index names overwritten.
        fs::remove_file(other).unwrap();
        assert_eq!(repair(folder).unwrap(), []);
        usual(3)[..3].iter().for_each(|name| fs::remove_file(folder.join(name)).unwrap());
        assert_eq!(repair(folder).unwrap().len(), 3);
        assert_eq!((file_names(folder), contents(folder)["a"][0]), (usual(3), 2.0));
    }
}

#[test]
fn shards_that_a_killed_writer_left_give_way() {
    let folder = saved();
    let (folder, orphan) = (folder.path(), &usual(2)[0]);
    fs::write(folder.join(orphan), "").unwrap();
    let list = serde_json::json!({"version": 1, "files": [orphan]});
    fs::write(folder.join(".tensorfile-0123456789ab.shards"), list.to_string()).unwrap();
    edit(folder, |edit| edit.remove("a").unwrap());
    assert_eq!(file_names(folder), usual(2));
}
