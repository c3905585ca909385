//! Names and metadata are only ever text, and paths are only ever paths.

use std::fs;

use tensorfile::ErrorKind::Unsupported;
use tensorfile::ops::{self, ConvertOptions};
use tensorfile::tree::Tree;
use tensorfile::{Edit, Format, Metadata, SaveOptions, Store};

use crate::support::*;

const AWKWARD: [&str; 8] = [
    "../escaped",
    "..\\escaped",
    "/escaped",
    "..",
    "\"},\"x\":{\\",
    "\x1b]0;title\x07\u{9b}2J\r\n",
    "\u{202e}\u{2028}\u{feff}",
    "",
];

#[test]
fn awkward_names_and_metadata_come_back_and_make_no_paths() -> Outcome {
    let tensors: Vec<_> = AWKWARD.into_iter().zip(0i8..).map(|(n, i)| (n, tensor(&[i]))).collect();
    let metadata: Metadata = AWKWARD[..7].iter().map(|&text| (text, text)).collect();
    let annotated = SaveOptions::new().metadata(metadata.clone());
    for (name, options, files) in [
        ("m.safetensors", annotated.clone(), 1),
        ("m.safetensors", annotated.clone().max_shard_size(1), AWKWARD.len() + 1),
        ("m.gguf", annotated, 1),
        ("m.npz", SaveOptions::new(), 1),
    ] {
        let folder = Folder::new();
        fs::create_dir(folder.join("inner"))?;
        let path = folder.join("inner").join(name);
        options.save(&path, tensors.clone())?;
        let mut edit = Edit::open(&path)?;
        edit.rename("..", "../..")?;
        edit.commit()?;

        let store = Store::open_unmapped(&path)?;
        for (name, expected) in &tensors {
            let found = store.tensor(if *name == ".." { "../.." } else { name })?;
            assert_eq!(found.to_vec::<i8>()?, expected.to_vec::<i8>()?);
        }
        if store.format().holds_metadata() {
            assert!(metadata.iter().all(|(key, value)| store.metadata().get(key) == Some(value)));
        }
        assert_eq!(folder.names(), ["inner"]);
        assert_eq!(fs::read_dir(folder.join("inner"))?.count(), files);
    }
    Ok(())
}

#[test]
fn other_readers_parse_the_json_that_holds_awkward_text() -> Outcome {
    let folder = Folder::new();
    let (tied, path) = (tensor(&B), folder.join("m.safetensors"));
    let tree: Tree = AWKWARD.into_iter().map(|name| (name, tied.clone())).collect();
    SaveOptions::new().save_tree(&path, &tree)?;
    assert_eq!(safetensors::SafeTensors::deserialize(&fs::read(&path)?)?.names(), [AWKWARD[0]]);
    assert_eq!(Store::open_unmapped(&path)?.tree()?, tree);

    let index = folder.join("n.safetensors.index.json");
    tensorfile::save(&index, AWKWARD.map(|name| (name, tensor(&B))))?;
    let json: serde_json::Value = serde_json::from_slice(&fs::read(index)?)?;
    assert!(AWKWARD.iter().all(|name| json["weight_map"][name].is_string()));
    Ok(())
}

#[test]
fn a_nul_is_kept_or_refused_and_never_ends_a_name() -> Outcome {
    let folder = Folder::new();
    let save = |name| tensorfile::save(folder.join(name), [("a\0b", tensor(&B))]);
    save("m.safetensors")?;
    assert_eq!(stored::<i16>(&folder.join("m.safetensors"), "a\0b"), B);
    fails(save("m.gguf"), Unsupported, &["NUL"]);
    fails(save("m.npz"), Unsupported, &["NUL"]);
    Ok(())
}

#[test]
fn errors_cannot_drive_a_terminal() -> Outcome {
    let folder = Folder::new();
    for text in AWKWARD.map(|text| format!("x{}", text.replace(['/', '\\'], ""))) {
        let quoted = serde_json::to_string(&text)?;
        let entry = format!(r#"{{"dtype":{quoted},"shape":[],"data_offsets":[0,0]}}"#);
        let mut files = vec![
            safetensors_file(&format!("{{{quoted}:{entry}}}"), &[]),
            safetensors_file(&format!("{{\"a\":{quoted}}}"), &[]),
            format!(r#"{{"weight_map":{{{quoted}:{quoted}}}}}"#).into(),
            npy_file(&text, false, "()", &[]),
        ];
        // Elsewhere a file cannot have such a name.
        if cfg!(unix) {
            folder.write(&text, "not a shard");
            files.push(text.into());
        }
        for file in files {
            let error = Store::open_unmapped(folder.write("bad", file)).unwrap_err();
            let shown = format!("{error} {error:?}");
            let is_active = |c: char| c.is_control() || "\u{202e}\u{2028}".contains(c);
            assert!(!shown.contains(is_active), "{shown:?}");
        }
    }
    Ok(())
}

#[test]
fn an_index_reads_the_same_however_an_editor_saves_it() -> Outcome {
    let folder = Folder::new();
    let index = folder.join("m.safetensors.index.json");
    SaveOptions::new().max_shard_size(1).save(&index, [("é", tensor(&W)), ("b", tensor(&B))])?;
    let text = fs::read_to_string(&index)?;
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for saved in [
        text.replace(['\n', ' '], "").into_bytes(),
        format!("\r\n\t {}\n\n", text.replace(": ", "\t:\r\n")).into(),
        text.replace('é', "\\u00e9").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ] {
        fs::write(&index, saved)?;
        assert!(Store::open_unmapped(folder.path())?.names().eq(["é", "b"]));
        assert_eq!((stored(&index, "é"), stored(&index, "b")), (W.to_vec(), B.to_vec()));
    }
    // Replacing the model needs the old index too, to find the shards that must go.
    tensorfile::save(&index, [("b", tensor(&B))])?;
    assert_eq!(folder.names().len(), 2);
    Ok(())
}

#[test]
fn extensions_match_in_any_case() -> Outcome {
    for (name, format) in [
        ("M.SafeTensors", Format::Safetensors),
        ("M.SAFETENSORS.INDEX.JSON", Format::Safetensors),
        ("M.NPY", Format::Npy),
        ("M.Npz", Format::Npz),
        ("M.GGUF", Format::Gguf),
    ] {
        let folder = Folder::new();
        tensorfile::save(folder.join(name), [("data", tensor(&B))])?;
        let store = Store::open_unmapped(folder.path())?;
        assert_eq!((store.format(), store.path()), (format, Some(&*folder.join(name))));
    }
    let folder = Folder::new();
    fails(tensorfile::save(folder.join("M.PT"), [("b", tensor(&B))]), Unsupported, &["PT"]);
    assert_eq!(stored::<u8>(&folder.write("V.BVecs", [1, 0, 0, 0, 9]), "data"), [9]);
    assert_eq!(stored::<u8>(&folder.write("V.U8BIN", [1, 0, 0, 0, 1, 0, 0, 0, 9]), "data"), [9]);
    for (index, tokens) in [("a.IDX", "a.bin"), ("b.idx", "b.BIN"), ("c.Idx", "c.Bin")] {
        folder.write(tokens, [9]);
        assert_eq!(stored::<u8>(&folder.write(index, megatron_index()), "tokens"), [9]);
    }
    Ok(())
}

/// Of one sequence of one `u8`.
fn megatron_index() -> Vec<u8> {
    let [zero, one, two] = [0u64, 1, 2].map(u64::to_le_bytes);
    [&b"MMIDIDX\0\0"[..], &one, &[1], &one, &two, &one[..4], &zero, &zero, &one].concat()
}

#[test]
fn old_shards_go_whatever_the_case_of_their_extension() -> Outcome {
    let folder = Folder::new();
    tensorfile::save(folder.join("OLD.SAFETENSORS"), [("b", tensor(&B))])?;
    let index =
        folder.write("m.safetensors.index.json", r#"{"weight_map":{"b":"OLD.SAFETENSORS"}}"#);
    tensorfile::save(index, [("w", tensor(&W))])?;
    assert!(!folder.join("OLD.SAFETENSORS").exists());
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn paths_need_not_be_utf8() -> Outcome {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let folder = Folder::new();
    let inner = folder.path().join(OsStr::from_bytes(b"\xfd"));
    let path = |name: &[u8]| inner.join(OsStr::from_bytes(name));
    fs::create_dir(&inner)?;
    // Neither name can be written in an index, and their shards must still be kept apart.
    let sharded = SaveOptions::new().max_shard_size(1);
    sharded.save(path(b"\xfe.safetensors"), [("b", tensor(&B)), ("w", tensor(&W))])?;
    sharded.save(path(b"\xff.safetensors"), [("b", tensor(&W)), ("w", tensor(&B))])?;
    let store = Backing::Mapped.open(path(b"\xfe.safetensors"))?;
    for name in [&b"\xff.npz"[..], b"\xff.gguf", b"\xfc.safetensors"] {
        ops::convert(&store, path(name), &ConvertOptions::new(), |_| {})?;
        let mut edit = Edit::open(path(name))?;
        edit.rename("b", "c")?;
        edit.commit()?;
        assert_eq!(stored::<i16>(&path(name), "c"), B);
    }
    assert_eq!(stored::<f32>(&path(b"\xff.safetensors"), "b"), W);
    assert_eq!(ops::repair(&inner)?, []);

    fs::write(path(b"\xff.idx"), megatron_index())?;
    fs::write(path(b"\xff.bin"), [9])?;
    assert_eq!(stored::<u8>(&path(b"\xff.idx"), "tokens"), [9]);
    let error = Store::open_unmapped(path(b"\xff.npy")).unwrap_err();
    assert_eq!(error.path(), Some(&*path(b"\xff.npy")));
    Ok(())
}
