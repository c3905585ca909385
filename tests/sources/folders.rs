//! Finding a model's files in a caller's folder.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::json;
use tensorfile::ops::{self, ConvertOptions, VerifyOptions};
use tensorfile::{
    Blob, DType, ErrorKind, Folder, FolderEntry, Metadata, OpenOptions, SaveOptions, Source, Store,
    Value,
};

use crate::bucket::{Bucket, MODES, Mode};
use crate::reading::assert_same;
use crate::{Outcome, fails, rows, tensors};

fn save_shards(path: &Path, count: usize) -> Outcome {
    fs::create_dir_all(path.parent().unwrap())?;
    Ok(SaveOptions::new().max_shard_size(1024).save(path, tensors(count, 1))?)
}

fn both(root: &Path) -> [Bucket; 2] {
    [Bucket::new(root, Mode::Cached), Bucket::new(root, Mode::Uncached).unlistable()]
}

fn open(source: Source<'_>, options: &OpenOptions) -> tensorfile::Result<Store> {
    ops::open_unmapped(source, options)
}

#[test]
fn a_model_is_found_as_in_a_local_folder() -> Outcome {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    save_shards(&root.join("model.safetensors"), 3)?;
    save_shards(&root.join("run 12:00/v1.5/model.safetensors"), 4)?;
    save_shards(&root.join("model.fp16.safetensors"), 2)?;
    fs::create_dir(root.join("lora"))?;
    tensorfile::save(root.join("lora/adapter_model.safetensors"), tensors(5, 1))?;
    for bucket in both(root) {
        for name in
            ["", "model.safetensors", "model.safetensors.index.json", "run 12:00/v1.5", "lora/"]
        {
            assert_same(&bucket, name, &root.join(name), &OpenOptions::new());
        }
        assert_eq!(bucket.store_with("", &OpenOptions::new().variant("fp16"))?.len(), 2);
        assert_eq!(bucket.store("model.fp16.safetensors")?.len(), 2);
        fails(
            bucket.store_with("", &OpenOptions::new().variant("ema")),
            ErrorKind::FileNotFound,
            "no variant",
        );
        fails(
            bucket.store("a.gguf"),
            ErrorKind::FileNotFound,
            "bucket/a.gguf: there is no such object",
        );
        let blob = Source::blob(bucket.open("model.safetensors.index.json")?);
        fails(Store::open_unmapped(blob), ErrorKind::Unsupported, "refers to others");
    }

    fs::rename(root.join("lora/adapter_model.safetensors"), root.join("lora/odd.safetensors"))?;
    let [listable, unlistable] = both(root);
    assert_eq!(listable.store("lora")?.len(), 5);
    fails(unlistable.store("lora"), ErrorKind::FileNotFound, "cannot be listed, so name the file");
    Ok(())
}

#[test]
#[cfg(feature = "parallel")]
fn shards_open_side_by_side_and_once_each() -> Outcome {
    let folder = tempfile::tempdir()?;
    save_shards(&folder.path().join("model.safetensors"), 40)?;
    let mut bucket = Bucket::new(folder.path(), Mode::Uncached);
    bucket.shards_at_once = 24;
    assert_eq!(bucket.store("")?.len(), 40);
    assert_eq!(bucket.counts().opened.len(), 42);
    Ok(())
}

#[test]
fn a_missing_shard_is_named_and_is_a_finding() -> Outcome {
    let folder = tempfile::tempdir()?;
    save_shards(&folder.path().join("model.safetensors"), 3)?;
    fs::remove_file(folder.path().join("model-00002-of-00003.safetensors"))?;
    for bucket in both(folder.path()) {
        let words = r#"index.json: the shard "model-00002-of-00003.safetensors" is missing"#;
        fails(bucket.store(""), ErrorKind::FileNotFound, words);
        let verify = |name| {
            ops::verify_source(
                bucket.source(name),
                &OpenOptions::new(),
                open,
                &VerifyOptions::new(),
            )
        };
        assert_eq!(verify("")?.faults.len(), 1);
        fails(verify("other.npy"), ErrorKind::FileNotFound, "other.npy");
    }
    Ok(())
}

/// An ONNX model whose one tensor, of 256 `f32`, is in the file `location`.
fn onnx(location: &str) -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let entry = field(13, &[field(1, b"location"), field(2, location.as_bytes())].concat());
    let tensor = [&b"\x08\x80\x02\x10\x01\x70\x01"[..], &field(8, b"w"), &entry].concat();
    [&b"\x08\x09"[..], &field(7, &field(5, &tensor))].concat()
}

#[test]
fn files_that_name_others_find_them() -> Outcome {
    let folder = tempfile::tempdir()?;
    let root = &folder.path().join("a");
    fs::create_dir_all(root.join("data"))?;
    fs::write(root.join("m.onnx"), onnx("./data/w.bin"))?;
    fs::write(root.join("data/w.bin"), &rows(3, 1).view_bytes()?[..])?;
    let numbers = |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|it| it.to_le_bytes()));
    let index = [
        b"MMIDIDX\0\0",
        &numbers(&[1])[..],
        &[1],
        &numbers(&[1, 2]),
        &[3, 0, 0, 0],
        &numbers(&[0, 0, 1]),
    ];
    fs::write(root.join("m.idx"), index.concat())?;
    fs::write(root.join("m.bin"), [7, 8, 9])?;
    for (number, tensor) in tensors(2, 1).enumerate() {
        let place = [("SPLIT.no", Value::U16(number as u16)), ("SPLIT.count", Value::U16(2))];
        let path = root.join(format!("m-0000{}-of-00002.gguf", number + 1));
        SaveOptions::new().metadata(Metadata::from_iter(place)).save(&path, [tensor])?;
        // Saving leaves out the real keys.
        let mut bytes = fs::read(&path)?;
        while let Some(at) = bytes.windows(5).position(|word| word == b"SPLIT") {
            bytes[at..at + 5].make_ascii_lowercase();
        }
        fs::write(path, bytes)?;
    }
    for (name, len) in [("a/m.onnx", 1), ("a/m.idx", 4), ("a/m-00002-of-00002.gguf", 2)] {
        for mode in MODES {
            let bucket = Bucket::new(folder.path(), mode).unlistable();
            assert_eq!(bucket.store(name)?.len(), len);
            assert_same(&bucket, name, &folder.path().join(name), &OpenOptions::new());
        }
    }
    Ok(())
}

#[test]
fn no_name_leads_out_of_its_folder() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("a"))?;
    let outside = folder.path().join("b.safetensors");
    tensorfile::save(&outside, tensors(1, 1))?;
    let bucket = Bucket::new(folder.path(), Mode::Uncached);
    for name in [
        "../b.safetensors",
        "x/../../b.safetensors",
        "/b.safetensors",
        "..\\b.safetensors",
        "%2E%2E/b.safetensors",
        "..%2fb.safetensors",
        "test://bucket/b.safetensors",
        "test:b.safetensors",
        "b\r\n.safetensors",
    ] {
        let index = json!({"weight_map": {"w0": name}}).to_string();
        fs::write(folder.path().join("a/m.safetensors.index.json"), index)?;
        fs::write(folder.path().join("a/m.onnx"), onnx(name))?;
        for file in ["a/m.safetensors.index.json", "a/m.onnx"] {
            fails(bucket.store(file), ErrorKind::Malformed, "folder");
            assert_eq!(bucket.counts().opened, [file], "{name}");
        }
    }
    for name in ["../b.safetensors", "/", "a//b", "a\\b"] {
        fails(bucket.store(name), ErrorKind::InvalidInput, "is not a name within it");
    }
    Ok(())
}

#[test]
fn converting_a_folder_copies_its_side_files() -> Outcome {
    let folder = tempfile::tempdir()?;
    let root = &folder.path().join("remote");
    save_shards(&root.join("model.safetensors"), 3)?;
    fs::create_dir(root.join("extra"))?;
    fs::write(root.join("config.json"), r#"{"dtype": "float32"}"#)?;
    for name in ["tokenizer.json", "extra/notes.txt", "pytorch_model.bin", ".hidden"] {
        fs::write(root.join(name), name.repeat(50_000))?;
    }
    for bucket in both(root) {
        let (out, mut warnings) = (tempfile::tempdir()?, Vec::new());
        let options = ConvertOptions::new().float_dtype(DType::BF16);
        ops::convert(&bucket.store("")?, out.path(), &options, |it| warnings.push(it.to_owned()))?;
        let copy = |name| fs::read_to_string(out.path().join(name)).ok();
        assert_eq!(copy("config.json").unwrap(), r#"{"dtype": "bfloat16"}"#);
        assert!(copy("tokenizer.json") == Some("tokenizer.json".repeat(50_000)));
        assert_eq!(copy("extra/notes.txt").is_some(), bucket.can_list);
        assert_eq!(warnings.iter().any(|it| it.contains("cannot be listed")), !bucket.can_list);
        assert_eq!((copy("pytorch_model.bin"), copy(".hidden")), (None, None));
        assert_eq!(Store::open_unmapped(out.path())?.spec("w2")?.dtype(), DType::BF16);
    }
    Ok(())
}

#[test]
fn a_listing_cannot_choose_where_a_side_file_is_written() -> Outcome {
    struct Lying(Bucket);
    impl Folder for Lying {
        fn location(&self) -> String {
            self.0.location()
        }

        fn open(&self, name: &str) -> tensorfile::Result<Arc<dyn Blob>> {
            self.0.open(if name == "model.safetensors" { name } else { "text" })
        }

        fn list(&self, _: &str) -> tensorfile::Result<Option<Vec<FolderEntry>>> {
            let names = ["../escaped", "..", "a/../../escaped", "kept.txt"];
            Ok(Some(names.map(|name| FolderEntry::file(name, 4)).into()))
        }
    }
    let (folder, out) = (tempfile::tempdir()?, tempfile::tempdir()?);
    tensorfile::save(folder.path().join("model.safetensors"), tensors(1, 1))?;
    fs::write(folder.path().join("text"), "text")?;
    let source = Source::folder(Arc::new(Lying(Bucket::new(folder.path(), Mode::Uncached))));
    ops::convert_source(
        source,
        out.path().join("in/"),
        &OpenOptions::new(),
        open,
        &ConvertOptions::new(),
    )?;
    assert_eq!(
        [out.path(), &out.path().join("in")].map(|it| it.read_dir().unwrap().count()),
        [1, 2]
    );
    Ok(())
}

#[test]
fn a_pipeline_is_listed_and_converted_by_component() -> Outcome {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    save_shards(&root.join("unet/diffusion_pytorch_model.safetensors"), 2)?;
    fs::create_dir(root.join("scheduler"))?;
    fs::write(root.join("scheduler/scheduler_config.json"), "{}")?;
    fs::write(
        root.join("model_index.json"),
        r#"{"_class_name": "P", "scheduler": [], "unet": []}"#,
    )?;
    for bucket in both(root) {
        fails(bucket.store(""), ErrorKind::FileNotFound, "a diffusers pipeline");
        let components = ops::components(bucket.source(""), &OpenOptions::new())?;
        let [unet] = &components[..] else { panic!("{components:?}") };
        assert_eq!((&*unet.name, open(unet.source(), &unet.options)?.len()), ("unet", 2));

        let out = tempfile::tempdir()?;
        ops::convert_source(
            bucket.source(""),
            out.path(),
            &OpenOptions::new(),
            open,
            &ConvertOptions::new(),
        )?;
        assert_eq!(Store::open_unmapped(out.path().join("unet"))?.len(), 2);
        assert!(out.path().join("model_index.json").exists());
        assert_eq!(out.path().join("scheduler/scheduler_config.json").exists(), bucket.can_list);
    }
    Ok(())
}
