//! Shard indexes, model folders and the Hugging Face cache.

use std::fs;
use std::path::PathBuf;

use tensorfile::ErrorKind::{
    FileNotFound, InvalidInput, Locked, Malformed, Truncated, UnknownFormat,
};
use tensorfile::{SaveOptions, Store, Tensor};

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";

on_both_backings!(
    a_model_opens_by_its_folder_its_index_or_its_plain_name,
    updates_reach_each_shard,
    saving_again_replaces_the_shards_under_a_reader,
);

/// A file with one tensor of one byte.
fn shard(name: &str, value: u8) -> Vec<u8> {
    let header = format!(r#"{{"{name}":{{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}}}"#);
    safetensors_file(&header, &[value])
}

const TWO_SHARDS: &str = r#"{"metadata": {"total_size": 2, "origin": "test"},
    "weight_map": {"b": "m-00002-of-00002.safetensors", "a": "m-00001-of-00002.safetensors"}}"#;

fn two_shards(folder: &Folder) -> PathBuf {
    folder.write("m-00001-of-00002.safetensors", shard("a", 1));
    folder.write("m-00002-of-00002.safetensors", shard("b", 2));
    folder.write(INDEX, TWO_SHARDS)
}

fn values(store: &Store) -> Vec<(&str, u8)> {
    let first = |(name, tensor): (_, Tensor)| (name, tensor.view::<u8>().unwrap()[0]);
    store.tensors().unwrap().into_iter().map(first).collect()
}

fn a_model_opens_by_its_folder_its_index_or_its_plain_name(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let index = two_shards(&folder);
    for path in [folder.path(), &index, &folder.join("model.safetensors")] {
        let store = backing.open(path)?;
        assert_eq!((values(&store), store.path()), (vec![("b", 2), ("a", 1)], Some(&*index)));
        assert_eq!(*store.metadata(), [("origin", "test")].into_iter().collect());
        let error = store.tensor("b")?.view::<f32>().unwrap_err();
        assert_eq!(error.path(), Some(&*folder.join("m-00002-of-00002.safetensors")));
    }
    Ok(())
}

fn updates_reach_each_shard(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let index = two_shards(&folder);
    let mut store = backing.update(folder.path())?;
    for (tensor, value) in store.tensors_mut(["a", "b"])?.into_iter().zip([10, 20]) {
        tensor.view_mut::<u8>()?[0] = value;
    }
    fails(backing.open(folder.join("m-00002-of-00002.safetensors")), Locked, &[]);
    fails(sharded(1).save(&index, [("c", tensor(&B))]), Locked, &["open for update"]);
    store.close()?;
    assert_eq!(values(&backing.open(index)?), [("b", 20), ("a", 10)]);
    assert_eq!(folder.names().len(), 3);
    Ok(())
}

#[test]
fn a_shard_that_is_missing_cut_or_a_pointer_is_named() -> Outcome {
    let (folder, name) = (Folder::new(), "m-00002-of-00002.safetensors");
    let index = two_shards(&folder);
    folder.write(name, shard("b", 2).split_last().unwrap().1);
    fails(Store::open_unmapped(&index), Truncated, &[name, "1 bytes are missing"]);
    folder.write(name, "version https://git-lfs.github.com/spec/v1\n");
    fails(Store::open_unmapped(&index), UnknownFormat, &[name, "Git LFS"]);
    folder.write(name, shard("c", 2));
    fails(Store::open_unmapped(&index), Malformed, &[name, "\"b\"", "lacks"]);
    folder.write(name, TWO_SHARDS);
    fails(Store::open_unmapped(&index), Malformed, &[name, "itself be an index"]);
    fs::remove_file(folder.join(name))?;
    fails(Store::open_unmapped(&index), FileNotFound, &[INDEX, name, "missing"]);
    fs::remove_file(index)?;
    fails(Store::open_unmapped(folder.path()), FileNotFound, &["not its index"]);
    Ok(())
}

#[test]
fn a_bad_index_is_refused() {
    let folder = Folder::new();
    folder.write("a", shard("a", 1));
    let open =
        |map: &str| Store::open_unmapped(folder.write(INDEX, format!("{{\"weight_map\": {map}")));
    for outside in ["../a", "/a", "x/../../a", "..\\\\a", ""] {
        fails(
            open(&format!(r#"{{"a": "{outside}"}}}}"#)),
            Malformed,
            &["leave the model's folder"],
        );
    }
    fails(open(r#"{"a": "a", "a": "a"}}"#), Malformed, &["twice"]);
    fails(open("[]}"), Malformed, &[INDEX, "an object"]);
    fails(open(r#"{"a": "a"#), Truncated, &["cut short"]);
    fails(Store::from_bytes(TWO_SHARDS), tensorfile::ErrorKind::Unsupported, &["by its path"]);
}

#[test]
fn two_spellings_of_a_shards_name_are_one_shard() -> Outcome {
    let folder = Folder::new();
    folder.model();
    let map = r#"{"weight_map": {"w": "model.safetensors", "b": ".//model.safetensors"}}"#;
    let store = Backing::Mapped.update(folder.write("x.index.json", map))?;
    assert_eq!(store.tensor("b")?.to_vec::<i16>()?, B);
    Ok(())
}

#[test]
fn a_folder_must_hold_one_model() -> Outcome {
    let folder = Folder::new();
    folder.write("config.json", "{}");
    fails(Store::open_unmapped(folder.path()), FileNotFound, &["no model"]);
    folder.write("._adapter.safetensors", "resource fork");
    folder.write("adapter.safetensors", shard("a", 1));
    assert_eq!(values(&Store::open_unmapped(folder.path())?), [("a", 1)]);
    folder.write("other.safetensors", shard("b", 2));
    fails(Store::open_unmapped(folder.path()), InvalidInput, &["adapter", "other"]);
    folder.write("model.safetensors", shard("c", 3));
    assert_eq!(values(&Store::open_unmapped(folder.path())?), [("c", 3)]);
    Ok(())
}

fn sharded(most: u64) -> SaveOptions {
    SaveOptions::new().max_shard_size(most)
}

/// Tensors `a`, `b` and `c` of 4 bytes each, and `tied`, which is `a`.
fn filled_with(value: u8) -> [(&'static str, Tensor); 4] {
    let [a, b, c] = [0, 1, 2].map(|step| tensor(&[value + step; 4]));
    [("a", a.clone()), ("b", b), ("c", c), ("tied", a)]
}

#[test]
fn shards_are_named_and_indexed_as_other_tools_expect() -> Outcome {
    let folder = Folder::new();
    sharded(8).save(folder.join("model.safetensors"), filled_with(1))?;
    let [first, second] = [1, 2].map(|n| format!("model-0000{n}-of-00002.safetensors"));
    assert_eq!(folder.names(), [&first, &second, INDEX]);
    let index: serde_json::Value = serde_json::from_slice(&fs::read(folder.join(INDEX))?)?;
    let weight_map = serde_json::json!({"a": first, "b": first, "c": second});
    assert_eq!(
        index,
        serde_json::json!({"metadata": {"total_size": 12}, "weight_map": weight_map})
    );
    let file = fs::read(folder.join(&second))?;
    assert_eq!(safetensors::SafeTensors::deserialize(&file)?.tensor("c")?.data(), [3; 4]);
    Ok(())
}

fn saving_again_replaces_the_shards_under_a_reader(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let mut readers = Vec::new();
    // One file, then three shards, two, and one: the index stays once there is one.
    for (round, (most, files)) in [(99, 1), (4, 4), (8, 3), (99, 2)].into_iter().enumerate() {
        sharded(most).save(folder.path(), filled_with(10 * round as u8))?;
        assert_eq!(folder.names().len(), files, "{:?}", folder.names());
        readers.push(backing.open(folder.path())?);
    }
    for (round, reader) in readers.iter().enumerate() {
        let base = 10 * round as u8;
        assert_eq!(values(reader), [("a", base), ("b", base + 1), ("c", base + 2), ("tied", base)]);
        assert_eq!(reader.is_stale(), round < 3);
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_hugging_face_cache_is_read_through_its_links_and_never_changed() -> Outcome {
    use std::os::unix::fs::symlink;
    use tensorfile::ErrorKind::ReadOnly;

    let folder = Folder::new();
    let repository = folder.join("models--org--name");
    let snapshot = repository.join("snapshots/c0ffee");
    fs::create_dir_all(&snapshot)?;
    folder.write("models--org--name/refs/main", "c0ffee");
    for (name, blob, bytes) in [
        ("m-00001-of-00002.safetensors", "11", shard("a", 1)),
        ("m-00002-of-00002.safetensors", "22", shard("b", 2)),
        (INDEX, "33", TWO_SHARDS.into()),
    ] {
        folder.write(&format!("models--org--name/blobs/{blob}"), bytes);
        symlink(format!("../../blobs/{blob}"), snapshot.join(name))?;
    }
    let (link, outside) = (snapshot.join("m-00001-of-00002.safetensors"), folder.join("mine"));
    symlink(&link, &outside)?;

    for path in [&link, &outside, &repository.join("blobs/11"), &snapshot.join(INDEX)] {
        fails(Backing::Mapped.update(path), ReadOnly, &["Hugging Face cache"]);
        fails(tensorfile::save(path, [("a", tensor(&B))]), ReadOnly, &["Hugging Face cache"]);
    }
    fails(sharded(1).save(&snapshot, filled_with(0)), ReadOnly, &["Hugging Face cache"]);
    Backing::Mapped.copy_on_write(&snapshot)?.tensor_mut("a")?.view_mut::<u8>()?[0] = 9;
    for path in [&repository, &snapshot, &snapshot.join(INDEX)] {
        assert_eq!(values(&Backing::Mapped.open(path)?), [("b", 2), ("a", 1)]);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn five_thousand_mapped_shards_need_few_descriptors_and_stay_locked() -> Outcome {
    alone(|| {
        let (folder, mut weight_map) = (Folder::new(), serde_json::Map::new());
        for number in 0..5_000 {
            fs::write(
                folder.join(&number.to_string()),
                shard(&format!("t{number}"), number as u8),
            )?;
            weight_map.insert(format!("t{number}"), number.to_string().into());
        }
        let index = folder.write(INDEX, serde_json::json!({"weight_map": weight_map}).to_string());
        let limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
        // SAFETY: `limit` outlives the call.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);

        let store = Backing::Mapped.open(index)?;
        assert_eq!((store.len(), store.fallback()), (5_000, None));
        assert!(
            values(&store)
                .iter()
                .all(|&(name, value)| name[1..].parse::<u16>().unwrap() as u8 == value)
        );
        fails(Backing::Mapped.update(folder.join("4321")), Locked, &[]);
        Ok(())
    })
}
