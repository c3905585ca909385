//! Files that are declared first and filled afterwards: `Writer` and `Draft`.

use std::fs;

use tensorfile::ErrorKind::{InvalidValue, Io, ShapeMismatch, UnknownName};
use tensorfile::{DType, TensorSpec, Writer, save};

use crate::support::*;

on_both_backings!(a_draft_gives_the_bytes_that_save_does, a_dropped_draft_leaves_the_old_file);

const FORMATS: [&str; 3] = ["safetensors", "npz", "gguf"];

fn specs() -> [TensorSpec; 2] {
    [TensorSpec::new("w", DType::F32, &[2, 3]), TensorSpec::new("b", DType::I16, &[3])]
}

fn saved_at_once(folder: &Folder, format: &str) -> Outcome<Vec<u8>> {
    let path = folder.join(&format!("saved.{format}"));
    save(&path, [("w", tensor(&W).reshape(&[2, 3])?), ("b", tensor(&B))])?;
    Ok(fs::read(path)?)
}

#[test]
fn a_writer_gives_the_bytes_that_save_does() -> Outcome {
    let folder = Folder::new();
    for format in FORMATS {
        let path = folder.join(&format!("streamed.{format}"));
        let mut writer = Writer::create(&path, specs())?;
        writer.write("b", &tensor(&B[..1]))?;
        writer.write("w", &tensor(&[0u8, 1, 2, 3]))?;
        fails(writer.write("w", &tensor(&W)), ShapeMismatch, &["\"w\"", "6 elements", "2 more"]);
        fails(writer.write("c", &tensor(&W)), UnknownName, &["streamed", "choices"]);
        writer.write("b", &tensor(&B[1..]))?;
        writer.write("w", &tensor(&W[4..]))?;
        assert!(!path.exists());
        writer.finish()?;
        assert_eq!(fs::read(path)?, saved_at_once(&folder, format)?);
    }
    Ok(())
}

#[test]
fn parts_of_any_size_land_in_order() -> Outcome {
    let (folder, mut rng) = (Folder::new(), fastrand::Rng::with_seed(3));
    let parts = [1, 256 << 10, 0, 100_000, 200_000, 300_000, 7].map(|n| random_bytes(&mut rng, n));
    let (path, whole) = (folder.join("a"), parts.concat());
    let specs = ["x", "y"].map(|name| TensorSpec::new(name, DType::U8, &[whole.len()]));
    let mut writer = Writer::create(&path, specs)?;
    for (name, part) in ["y", "x"].iter().flat_map(|name| parts.iter().map(move |p| (name, p))) {
        writer.write(name, &tensor(part))?;
    }
    writer.finish()?;
    let store = tensorfile::OpenOptions::new().verify(true).open_unmapped(&path)?;
    assert!(store.tensor("x")?.view_bytes()?[..] == whole);
    assert!(store.tensor("y")?.view_bytes()?[..] == whole);
    Ok(())
}

#[test]
fn an_unfinished_writer_leaves_the_old_file() -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    drop(Writer::create(&path, specs())?);

    let mut short = Writer::create(&path, specs())?;
    short.write("w", &tensor(&[9f32; 6]))?;
    fails(short.finish(), ShapeMismatch, &["model.safetensors", "\"b\"", "0 of its 3"]);

    let mut failed = Writer::create(&path, specs())?;
    fails(failed.write("b", &tensor(&[1 << 20])), InvalidValue, &["1048576"]);
    fails(failed.finish(), Io, &["earlier write"]);

    assert_eq!(folder.names(), ["model.safetensors"]);
    assert_eq!(stored::<f32>(&path, "w"), W);
    Ok(())
}

#[test]
fn a_writer_does_not_replace_a_file_that_was_opened_for_update_meanwhile() -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let writer = Writer::create(&path, [])?;
    let updater = Backing::Mapped.update(&path)?;
    fails(writer.finish(), tensorfile::ErrorKind::Locked, &["open for update"]);
    drop(updater);
    assert_eq!(stored::<f32>(&path, "w"), W);
    Ok(())
}

fn a_draft_gives_the_bytes_that_save_does(backing: Backing) -> Outcome {
    let folder = Folder::new();
    for format in FORMATS {
        let path = folder.join(&format!("drafted.{format}"));
        let mut draft = backing.draft(&path, &specs())?;
        assert_eq!(draft.fallback().is_none(), backing == Backing::Mapped);
        assert_eq!(draft.tensor("w")?.to_vec::<f32>()?, [0.0; 6]);
        fails(draft.tensor_mut("c"), UnknownName, &["drafted"]);
        draft.tensor_mut("w")?.view_mut::<f32>()?[1..4].copy_from_slice(&W[1..4]);
        draft.flush()?;
        let [w, mut b] = draft.disjoint_mut(["w", "b"])?;
        w.view_mut::<f32>()?[4..].copy_from_slice(&W[4..]);
        b.copy_from(&tensor(&B))?;
        assert!(!path.exists());
        draft.finish()?;
        assert_eq!(fs::read(&path)?, saved_at_once(&folder, format)?);
        backing.open(&path)?;
    }
    Ok(())
}

fn a_dropped_draft_leaves_the_old_file(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    backing.draft(&path, &specs())?.tensor_mut("w")?.view_mut::<f32>()?.fill(9.0);
    assert_eq!(folder.names(), ["model.safetensors"]);
    assert_eq!(stored::<f32>(&path, "w"), W);
    Ok(())
}
