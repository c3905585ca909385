use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use tensorfile::ops::{self, ConvertOptions, DiffOptions};
use tensorfile::tree::Tree;
use tensorfile::{DType, ErrorKind, Metadata, Progress, Result, SaveOptions, Store, Value};

use crate::{Folder, damage, vector};

/// Converts, and gives the warnings.
fn convert(
    folder: &Folder,
    source: &Store,
    target: &str,
    options: ConvertOptions,
) -> Result<String> {
    let mut warnings = String::new();
    ops::convert(source, folder.path(target), &options, |warning| warnings += warning)?;
    Ok(warnings)
}

fn model(folder: &Folder) -> Store {
    let tensors = [
        ("h.0.weight", vector([1.5f32, 2.0])),
        ("h.1.weight", vector([3f64, 4.0])),
        ("steps", vector([70_001i32])),
    ];
    let metadata = Metadata::from_iter([("author", "us")]);
    SaveOptions::new().metadata(metadata).save(folder.path("model.safetensors"), tensors).unwrap();
    folder.open("model.safetensors")
}

#[test]
fn every_format_gives_the_tensors_back() {
    let folder = Folder::new();
    let source = model(&folder);
    for (target, keeps_metadata) in [("a.GGUF", true), ("a.npz", false), ("a/", true)] {
        let warnings = convert(&folder, &source, target, ConvertOptions::new()).unwrap();
        let options = DiffOptions::new().metadata(keeps_metadata);
        assert!(ops::diff(&source, &folder.open(target), &options).unwrap().is_same(), "{target}");
        assert_eq!(warnings.contains("\"author\""), !keeps_metadata, "{target}: {warnings}");
    }
}

#[test]
fn a_float_dtype_leaves_integers_alone() {
    let folder = Folder::new();
    let source = model(&folder);
    let to = |dtype| ConvertOptions::new().float_dtype(dtype);
    convert(&folder, &source, "model.safetensors", to(DType::BF16)).unwrap();
    let converted = folder.open("model.safetensors");
    assert_eq!(converted.tensor("h.1.weight").unwrap().dtype(), DType::BF16);
    assert_eq!(converted.tensor("steps").unwrap().view::<i32>().unwrap()[..], [70_001]);
    let refusal = convert(&folder, &source, "a.npz", to(DType::I8)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
}

#[test]
fn patterns_choose_tensors_and_must_match_some() {
    let folder = Folder::new();
    let source = model(&folder);
    let options = ConvertOptions::new().only("h.*").only("steps").exclude("*.1.*");
    convert(&folder, &source, "a.safetensors", options).unwrap();
    let converted = folder.open("a.safetensors");
    assert_eq!(converted.names().collect::<Vec<_>>(), ["h.0.weight", "steps"]);

    let slip = convert(&folder, &source, "b.npz", ConvertOptions::new().only("h.*").only("stpes"));
    assert!(slip.unwrap_err().to_string().ends_with("did you mean \"steps\"?"));
    assert!(convert(&folder, &source, "b.npz", ConvertOptions::new().exclude("*")).is_err());
}

#[test]
fn refusals_name_every_tensor_and_write_nothing() {
    let folder = Folder::new();
    let tensors = [("a", vector([true])), ("b", vector([1f32])), ("c", vector([1u8]))];
    let source = folder.save("a.npz", tensors);
    let refusal =
        |target, options| convert(&folder, &source, target, options).unwrap_err().to_string();
    let message = refusal("b.gguf", ConvertOptions::new());
    assert!(message.contains("\"a\"") && message.contains("\"c\"") && !message.contains("\"b\""));
    for target in ["b.safetensor", "b.pt", "b"] {
        assert!(refusal(target, ConvertOptions::new()).contains("extension"));
    }
    assert!(refusal("b.npy", ConvertOptions::new()).contains("npy"));
    assert!(refusal("b.npz", ConvertOptions::new().max_shard_size(1)).contains("shards"));
    assert_eq!(folder.files(), ["a.npz"]);
}

#[test]
fn damage_is_not_given_a_fresh_checksum() {
    for name in ["a.safetensors", "a.npz"] {
        let folder = Folder::new();
        folder.save(name, [("a", vector([1f32])), ("b", vector([2f32]))]);
        damage(&folder.path(name), "b");
        let source = folder.open(name);
        let error = convert(&folder, &source, "b.safetensors", ConvertOptions::new()).unwrap_err();
        assert_eq!((error.kind(), error.tensor_name()), (ErrorKind::Damaged, Some("b")));
        assert_eq!(folder.files(), [name]);
        convert(&folder, &source, "b.safetensors", ConvertOptions::new().exclude("b")).unwrap();
        convert(&folder, &source, "b.safetensors", ConvertOptions::new().verify(false)).unwrap();
    }
}

#[test]
fn tied_weights_stay_tied_unless_duplicated() {
    let folder = Folder::new();
    let weight = vector([1f32, 2.0]);
    let source = folder.save("a.safetensors", [("embed", weight.clone()), ("head", weight)]);
    for duplicate in [false, true] {
        let options = ConvertOptions::new().float_dtype(DType::F16).duplicate_tied(duplicate);
        let warnings = convert(&folder, &source, "b.safetensors", options).unwrap();
        let converted = folder.open("b.safetensors");
        assert_eq!(ops::list(&converted).unwrap()[1].tied_to, (!duplicate).then_some("embed"));
        assert_eq!(warnings.contains("\"head\""), !duplicate);
    }
}

#[test]
fn a_tree_survives_while_it_is_whole() {
    let folder = Folder::new();
    let tree = Tree::List(vec![vector([1f32]).into(), vector([2f32]).into(), 7.into()].into());
    SaveOptions::new().save_tree(folder.path("a.safetensors"), &tree).unwrap();
    let source = folder.open("a.safetensors");
    let sharded = ConvertOptions::new().max_shard_size(4);
    assert_eq!(convert(&folder, &source, "b", sharded).unwrap(), "");
    assert_eq!(folder.open("b").tree().unwrap(), tree);
    for (target, pattern) in [("c.safetensors", "0"), ("c.npz", "*")] {
        let warnings = convert(&folder, &source, target, ConvertOptions::new().only(pattern));
        assert!(warnings.unwrap().contains("tree"));
    }
}

#[test]
fn the_gguf_file_type_follows_the_dtype() {
    let folder = Folder::new();
    let options = SaveOptions::new().metadata(Metadata::from_iter([("general.file_type", 0u32)]));
    options.save(folder.path("a.gguf"), [("w", vector([1f32]))]).unwrap();
    let halved = ConvertOptions::new().float_dtype(DType::F16);
    convert(&folder, &folder.open("a.gguf"), "b.gguf", halved).unwrap();
    assert_eq!(folder.open("b.gguf").metadata().get("general.file_type"), Some(&Value::U32(1)));
}

#[test]
fn progress_reaches_its_total_and_can_cancel() {
    let folder = Folder::new();
    let (source, last) = (model(&folder), Arc::new(Mutex::new((0, 0))));
    let seen = last.clone();
    let record = Progress::new(move |done, total| {
        *seen.lock().unwrap() = (done, total);
        ControlFlow::Continue(())
    });
    convert(&folder, &source, "a.npz", ConvertOptions::new().progress(record)).unwrap();
    let (done, total) = *last.lock().unwrap();
    assert!(done == total && total > 0);

    let at_the_end =
        |done, total| if done < total { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    let options = ConvertOptions::new().progress(Progress::new(at_the_end));
    assert_eq!(
        convert(&folder, &source, "b.npz", options).unwrap_err().kind(),
        ErrorKind::Cancelled
    );
    assert_eq!(folder.files(), ["a.npz", "model.safetensors"]);
}
