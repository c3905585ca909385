//! Models as folders: the names of their weights, their side files, their configs and their ties.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use tensorfile::ops::{self, ConvertOptions, VerifyOptions};
use tensorfile::{DType, Edit, OpenOptions, Progress, Result, SaveOptions, Tensor};

use crate::logged::warnings;
use crate::{Folder, vector};

const F32_CONFIG: &str = r#"{"torch_dtype": "float32", "ours": 1}"#;

fn weights(value: f32) -> [(&'static str, Tensor); 2] {
    [("a", vector([value; 64])), ("b", vector([value; 64]))]
}

impl Folder {
    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Saves weights, in shards if `name` is an index's, with a config beside them.
    fn model(&self, name: &str, value: f32) {
        self.write(Path::new(name).with_file_name("config.json").to_str().unwrap(), F32_CONFIG);
        let size = if name.ends_with(".json") { 256 } else { u64::MAX };
        SaveOptions::new().max_shard_size(size).save(self.path(name), weights(value)).unwrap();
    }

    /// Every file under a folder.
    fn tree(&self, name: &str) -> String {
        let entries = fs::read_dir(self.path(name)).unwrap().map(|entry| entry.unwrap());
        let mut names = Vec::new();
        for entry in entries {
            let own = entry.file_name().into_string().unwrap();
            match entry.path().is_dir() {
                true => names.push(format!("{own}/[{}]", self.tree(&format!("{name}/{own}")))),
                false => names.push(own),
            }
        }
        names.sort();
        names.join(" ")
    }

    fn convert(&self, from: &str, to: &str, options: ConvertOptions) -> Result<()> {
        self.convert_with(from, to, &OpenOptions::new(), options)
    }

    fn convert_with(
        &self,
        from: &str,
        to: &str,
        opening: &OpenOptions,
        options: ConvertOptions,
    ) -> Result<()> {
        let open = |path: &Path, options: &_| ops::open_unmapped(path, options);
        ops::convert_path(self.path(from), self.path(to), opening, open, &options)
    }

    fn value(&self, name: &str, tensor: &str) -> f32 {
        self.open(name).tensor(tensor).unwrap().to_vec().unwrap()[0]
    }
}

fn to_bf16() -> ConvertOptions {
    ConvertOptions::new().float_dtype(DType::BF16)
}

#[test]
fn side_files_are_copied_and_other_weights_are_not() {
    let folder = Folder::new();
    folder.model("src/model.safetensors.index.json", 1.0);
    let copied = "tokenizer.model voice.pt 1_Pooling/config.json 2_Dense/model.safetensors";
    let others = "pytorch_model.bin pytorch_model.bin.index.json model.fp16.safetensors q4.gguf \
        tf_model.h5 onnx/model.onnx onnx/config.json original/consolidated.00.pth .git/HEAD \
        vocoder/model.safetensors";
    copied
        .split(' ')
        .chain(others.split(' '))
        .for_each(|name| folder.write(&format!("src/{name}"), "x"));
    folder.write("src/backup.pt", &"x".repeat(500));

    let said = warnings(|| folder.convert("src", "src/new/half/", to_bf16()));
    assert!(
        said.lines().count() == 1 && said.ends_with(": \"backup.pt\", \"vocoder\"\n"),
        "{said}"
    );
    let wanted = "1_Pooling/[config.json] 2_Dense/[model.safetensors] config.json \
        model.safetensors tokenizer.model voice.pt";
    assert_eq!(folder.tree("src/new/half"), wanted);
    assert_eq!(folder.read("src/new/half/config.json"), F32_CONFIG.replace("float32", "bfloat16"));
    assert_eq!(folder.read("src/config.json"), F32_CONFIG);

    folder.convert("src", "bare/", to_bf16().weights_only(true)).unwrap();
    folder.convert("src/model.safetensors", "lone/", to_bf16()).unwrap();
    assert_eq!([folder.tree("bare"), folder.tree("lone")], ["model.safetensors"; 2]);
}

#[test]
fn a_side_file_that_is_there_is_kept_but_for_its_dtype() {
    let folder = Folder::new();
    folder.model("src/model.safetensors", 1.0);
    folder.write("src/README.md", "theirs");
    folder.write("dst/README.md", "mine");
    folder.write("dst/config.json", r#"{"mine": 1, "dtype": "float32"}"#);
    assert_eq!(warnings(|| folder.convert("src", "dst", to_bf16())), "");
    assert_eq!(folder.read("dst/README.md"), "mine");
    assert_eq!(folder.read("dst/config.json"), r#"{"mine": 1, "dtype": "bfloat16"}"#);
}

#[cfg(unix)]
#[test]
fn a_config_is_not_changed_through_a_link() {
    let folder = Folder::new();
    folder.model("src/model.safetensors", 1.0);
    fs::create_dir(folder.path("dst")).unwrap();
    std::os::unix::fs::symlink("../src/config.json", folder.path("dst/config.json")).unwrap();
    folder.convert("src", "dst", to_bf16()).unwrap();
    assert_eq!(folder.read("src/config.json"), F32_CONFIG);
    assert!(folder.read("dst/config.json").contains("bfloat16"));
}

#[test]
fn a_conversion_that_fails_leaves_no_folder() {
    let folder = Folder::new();
    folder.model("src/model.safetensors", 1.0);
    folder.write("src/sub/file", "x");
    let options = to_bf16().verify(false).progress(Progress::new(|_, _| ControlFlow::Break(())));
    assert!(!folder.convert("src", "a/b/", options).unwrap_err().is_committed());
    assert_eq!(folder.files(), ["src"]);
}

#[test]
fn an_edit_goes_to_a_folder_with_or_without_shards() {
    let folder = Folder::new();
    folder.model("one/diffusion_pytorch_model.safetensors", 1.0);
    folder.model("two/model.safetensors.index.fp16.json", 1.0);
    folder.model("ggml/model.safetensors", 1.0);
    folder.convert("ggml", "ggml/q.gguf", ConvertOptions::new()).unwrap();
    fs::remove_file(folder.path("ggml/model.safetensors")).unwrap();
    for source in ["one", "two", "ggml"] {
        let mut edit = Edit::open(folder.path(source)).unwrap();
        edit.set("a", vector([2f32]));
        let out = format!("{source}-out/");
        edit.commit_to(folder.path(&out)).unwrap();
        assert_eq!((folder.tree(&out), folder.value(&out, "a")), (folder.tree(source), 2.0));
    }

    let mut edit = Edit::open(folder.path("one")).unwrap();
    edit.set_max_shard_size(256);
    edit.set_weights_only(true);
    edit.commit_to(folder.path("cut")).unwrap();
    assert_eq!(fs::read_dir(folder.path("cut")).unwrap().count(), 3);
}

#[test]
fn a_variant_is_chosen_and_keeps_its_name() {
    let folder = Folder::new();
    folder.model("src/model.safetensors", 1.0);
    folder.model("src/model.safetensors.index.ema.json", 2.0);
    let ema = OpenOptions::new().variant("ema");
    let store = ema.open_unmapped(folder.path("src")).unwrap();
    assert!(!store.is_stale());
    folder.convert_with("src", "src", &ema, to_bf16()).unwrap();
    assert!(store.is_stale());
    assert_eq!(
        (folder.value("src", "a"), folder.value("src/model.ema.safetensors", "a")),
        (1.0, 2.0)
    );
    // The config describes the ordinary weights, unless the variant is all that there is.
    assert_eq!(folder.read("src/config.json"), F32_CONFIG);
    folder.convert_with("src", "dst/", &ema, to_bf16()).unwrap();
    assert_eq!(folder.tree("dst"), "config.json model.ema.safetensors");
    assert!(folder.read("dst/config.json").contains("bfloat16"));

    let error = OpenOptions::new().variant("fp16").open_unmapped(folder.path("src")).unwrap_err();
    assert!(error.to_string().contains("\"ema\""));
}

#[test]
fn replacing_a_model_is_said_or_refused() {
    let folder = Folder::new();
    folder.model("src/model.safetensors", 1.0);
    for old in ["one/model.safetensors", "two/model.safetensors.index.json"] {
        folder.model(old, 2.0);
        let (dst, before) = (&old[..3], folder.tree(&old[..3]));
        let mut edit = Edit::open(folder.path("src")).unwrap();
        edit.set_no_clobber(true);
        let plain = folder.path(&format!("{dst}/model.safetensors"));
        for refused in [
            folder.convert("src", dst, to_bf16().no_clobber(true)),
            edit.commit_to(folder.path(dst)),
            SaveOptions::new().no_clobber(true).save(plain, weights(3.0)),
        ] {
            let cause = refused.unwrap_err().io_error().map(std::io::Error::kind);
            assert_eq!(cause, Some(std::io::ErrorKind::AlreadyExists));
        }
        assert_eq!((folder.tree(dst), folder.value(dst, "a")), (before, 2.0));
        assert_eq!(folder.read(&format!("{dst}/config.json")), F32_CONFIG);

        assert!(
            warnings(|| folder.convert("src", dst, to_bf16())).starts_with("tensorfile::replace")
        );
        assert_eq!(warnings(|| folder.convert(dst, dst, to_bf16())), "");
    }
}

#[test]
fn no_clobber_notices_a_model_that_appears_meanwhile() {
    let folder = Folder::new();
    let path = folder.path("a.npz");
    let racer = Progress::new(move |_, _| {
        fs::write(&path, "theirs").unwrap();
        ControlFlow::Continue(())
    });
    let options = SaveOptions::new().no_clobber(true).progress(racer);
    assert!(options.save(folder.path("a.npz"), weights(1.0)).is_err());
    assert_eq!(folder.read("a.npz"), "theirs");
}

#[test]
fn two_models_under_one_name_fail_unless_they_are_the_same() {
    let folder = Folder::new();
    let verify = |name| ops::verify(&folder.open(name), &VerifyOptions::new()).unwrap();
    folder.model("m/model.safetensors.index.json", 1.0);
    let join = || folder.convert("m", "m/model.safetensors", ConvertOptions::new());
    let save = |value| tensorfile::save(folder.path("m/model.safetensors"), weights(value));
    assert_eq!(warnings(join) + &warnings(|| save(1.0)), "");
    assert!(verify("m").passes());

    assert!(warnings(|| save(2.0)).starts_with("tensorfile::replace"));
    for name in ["m", "m/model.safetensors.index.json"] {
        assert!(verify(name).faults[0].to_string().contains("two models under one name"));
    }

    fs::remove_file(folder.path("m/model.safetensors.index.json")).unwrap();
    let found = verify("m");
    assert!(found.passes() && found.notes.len() == 2 && found.notes[0].contains("00001-of-00002"));
}

#[test]
fn an_index_may_name_the_plain_file() {
    let folder = Folder::new();
    let index = r#"{"weight_map": {"a": "model.safetensors", "b": "model.safetensors"}}"#;
    folder.write("m/model.safetensors.index.json", index);
    assert_eq!(warnings(|| tensorfile::save(folder.path("m/model.safetensors"), weights(1.0))), "");
    assert!(ops::verify(&folder.open("m"), &VerifyOptions::new()).unwrap().passes());
}

#[test]
fn a_tie_is_kept_if_declared_or_asked_for() {
    let names = ["lm_head.weight", "wte.weight"];
    for (config, asks, changed) in [("true", false, 0), ("false", true, 1), ("false", false, 1)] {
        let (folder, weight) = (Folder::new(), vector([1f32]));
        folder.write("config.json", &format!(r#"{{"tie_word_embeddings": {config}}}"#));
        let store = folder.save("model.safetensors", names.map(|name| (name, weight.clone())));
        assert_eq!(store.names().next(), Some("wte.weight"));
        let converting = warnings(|| folder.convert("", "copy/", ConvertOptions::new()));
        assert_eq!(converting.is_empty(), config == "true");

        let mut edit = Edit::open(folder.path("")).unwrap();
        edit.set(names[changed], vector([2f32]));
        edit.set_keep_ties(asks);
        let (said, keeps) = (warnings(|| edit.commit()), asks || config == "true");
        assert_eq!(said.contains("stay in \"lm_head.weight\""), !keeps, "{said}");
        assert_eq!(names.map(|name| folder.value("", name)), [if keeps { 2.0 } else { 1.0 }, 2.0]);
        let after = folder.open("");
        assert_eq!(ops::list(&after).unwrap()[1].tied_to, keeps.then_some("wte.weight"));
    }
}

#[test]
fn a_shard_that_stores_a_tie_under_the_wrong_name_stays_readable() {
    let (folder, weight) = (Folder::new(), vector([1f32]));
    let tensors = [("x", weight.clone()), ("y", weight), ("z", vector([2f32]))];
    SaveOptions::new().max_shard_size(4).save(folder.path("m"), tensors).unwrap();
    let mut edit = Edit::open(folder.path("m")).unwrap();
    edit.rename("y", "wte.weight").unwrap();
    edit.commit().unwrap();
    assert_eq!(["x", "wte.weight", "z"].map(|name| folder.value("m", name)), [1.0, 1.0, 2.0]);
    assert!(folder.read("m/model.safetensors.index.json").contains("wte.weight"));
}

#[test]
fn a_pipeline_is_refused_whole_or_converted_by_component() {
    let folder = Folder::new();
    folder.write("sd/model_index.json", r#"{"unet": [], "scheduler": [], "text": [], "..": []}"#);
    folder.write("sd/scheduler/scheduler_config.json", "{}");
    folder.model("sd/unet/diffusion_pytorch_model.fp16.safetensors", 1.0);
    folder.model("sd/unet/diffusion_pytorch_model.safetensors", 2.0);
    folder.model("sd/text/model.safetensors", 3.0);
    folder.save("sd/all-in-one.safetensors", weights(4.0));

    folder.model("taken/text/model.safetensors", 5.0);
    let before = folder.tree("taken");
    assert!(folder.convert("sd", "taken", to_bf16().no_clobber(true)).is_err());
    assert_eq!(folder.tree("taken"), before);

    let fp16 = OpenOptions::new().variant("fp16");
    let warned = warnings(|| folder.convert_with("sd", "out/", &fp16, to_bf16()));
    let left_out =
        r#"not copied, for being large or holding other weights: "all-in-one.safetensors""#;
    assert_eq!(warned, format!("tensorfile::loss: {left_out}\n"));
    let wanted = "model_index.json scheduler/[scheduler_config.json] \
        text/[config.json model.safetensors] \
        unet/[config.json diffusion_pytorch_model.fp16.safetensors]";
    assert_eq!((folder.tree("out").as_str(), folder.value("out/unet", "a")), (wanted, 1.0));
    assert!(folder.convert_with("sd", "no/", &OpenOptions::new().variant("x"), to_bf16()).is_err());
    let error = ops::open_unmapped(folder.path("out"), &OpenOptions::new()).unwrap_err();
    assert!(error.to_string().contains("pipeline"), "{error}");
}
