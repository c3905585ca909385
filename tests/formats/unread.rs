//! Bytes that belong to no tensor are reported, and a format's own padding is not.

use std::fs;

use tensorfile::ops::{self, VerifyOptions};
use tensorfile::{OpenOptions, Store, Tensor};

use crate::Outcome;

fn saved(extension: &str, names: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a").with_extension(extension);
    let tensor = || Tensor::from_vec(vec![1f32, 2.0, 3.0], &[3]).unwrap();
    tensorfile::save(&path, names.iter().map(|name| (name, tensor()))).unwrap();
    fs::read(path).unwrap()
}

fn unread(file: Vec<u8>) -> Vec<(usize, usize, String)> {
    let store = Store::from_bytes(file).unwrap();
    store.unread().map(|it| (it.bytes.start as usize, it.bytes.end as usize, it.what)).collect()
}

#[test]
fn a_tail_is_reported_and_is_no_damage() -> Outcome {
    for (extension, names, what) in [
        ("npy", &["a"][..], "after the last array"),
        ("npz", &["a", "b"], "after the zip"),
        ("gguf", &["a", "b"], "after the last tensor"),
        ("gguf", &[], "after the last tensor"),
    ] {
        let file = saved(extension, names);
        assert_eq!(unread(file.clone()), [], "{extension}");
        let longer = [&file[..], b"a tail"].concat();
        assert_eq!(unread(longer.clone()), [(file.len(), longer.len(), what.to_owned())]);

        let found = ops::verify(&Store::from_bytes(longer)?, &VerifyOptions::new())?;
        assert!(found.passes());
        assert_eq!(found.notes, [format!("6 unread bytes at offset {}, {what}", file.len())]);
    }
    Ok(())
}

#[test]
fn the_first_of_two_zips_is_reported() {
    let (first, second) = (saved("npz", &["a"]), saved("npz", &["b", "c"]));
    assert_eq!(unread([&first[..], &second].concat()), [(0, first.len(), "before the zip".into())]);
}

#[test]
fn a_replaced_member_is_reported() {
    let mut file = saved("npz", &["a", "b"]);
    while let Some(at) = file.windows(5).position(|name| name == b"b.npy") {
        file[at] = b'a';
    }
    let [(0, _, what)] = &unread(file)[..] else { panic!("the first member is not reported") };
    assert_eq!(what, r#"in an earlier zip member called "a.npy""#);
}

#[test]
fn a_shard_is_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (index, second) = (folder.path().join("m.index.json"), folder.path().join("2.npz"));
    fs::write(folder.path().join("1.npz"), saved("npz", &["a"]))?;
    fs::write(&second, [&saved("npz", &["b"])[..], b"tail"].concat())?;
    fs::write(&index, r#"{"weight_map": {"a": "1.npz", "b": "2.npz"}}"#)?;
    let files: Vec<_> = Store::open_unmapped(&index)?.unread().map(|it| it.file).collect();
    assert_eq!(files, [Some(second)]);
    Ok(())
}

#[test]
fn a_damaged_name_in_a_zips_directory_fails_verify() -> Outcome {
    // The last of these makes the member look like a folder.
    for (at, damage) in [(0, b'c'), (0, 0xFF), (4, b'/')] {
        let mut file = saved("npz", &["a", "b"]);
        let listed = file.windows(5).rposition(|name| name == b"b.npy").unwrap();
        file[listed + at] = damage;
        let found = ops::verify(&Store::from_bytes(file)?, &VerifyOptions::new())?;
        assert!(!found.passes());
        assert!(found.faults[0].to_string().contains(r#"its header says "b.npy""#));
    }
    Ok(())
}

#[test]
fn a_tail_of_safetensors_is_an_error_unless_it_is_salvaged() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (path, file) =
        (folder.path().join("a"), [&saved("safetensors", &["a"])[..], b"tail"].concat());
    fs::write(&path, &file)?;
    assert!(Store::open_unmapped(&path).unwrap_err().to_string().contains("convert --no-verify"));

    let options = OpenOptions::new().salvage(true);
    assert!(options.open_mut_unmapped(&path).is_err());
    let store = options.open_unmapped(&path)?;
    assert_eq!(store.tensor("a")?.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
    assert_eq!(store.unread().map(|it| it.bytes.count()).collect::<Vec<_>>(), [4]);
    assert_eq!(fs::read(&path)?, file);
    Ok(())
}
