//! Files that are refused, and what is said of them.

use tensorfile::{ErrorKind, Metadata, SaveOptions, Store, Tensor};

use crate::Outcome;

#[test]
fn pytorchs_tar_form_is_told_from_other_tars() {
    for (member, advice) in [("sys_info", "load it in PyTorch"), ("model.pt", "unpack it")] {
        // The first member's header follows that of its extended attributes, and those.
        let mut tar = vec![0; 2048];
        for (offset, text) in [(0, "././@PaxHeader"), (257, "ustar"), (1024, member)] {
            tar[offset..][..text.len()].copy_from_slice(text.as_bytes());
        }
        let error = Store::from_bytes(tar).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
    }
}

#[test]
fn other_kinds_of_file_are_named_for_what_they_are() {
    for (file, what) in [
        (&b"PAR1\x15\x04\x15\x10PAR1"[..], "Parquet"),
        (b"BZh91AY&SY\x19\x93\x9b\x6b", "bzip2"),
        (b"../../blobs/5af5a1b7c2", "symbolic link"),
        (b"model-v2.safetensors\n", "symbolic link"),
        (b"XSym\n0009\n", "symbolic link"),
        (b"/annex/objects/SHA256E-s9--0a.npy\n", "git-annex"),
        (b"outs:\n- md5: 0a\n  path: a.npy\n", "DVC"),
        (b"# xet version 0\nfilesize = 9\n", "Xet"),
        (b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\x0f\xff", "joblib"),
        (b"\x80\x02]Va\na.", "a pickle with no arrays"),
    ] {
        let message = Store::from_bytes(file).unwrap_err().to_string();
        assert!(message.contains(what) && !message.contains("dtype"), "{message}");
    }
}

#[test]
fn a_zip_names_the_checkpoints_in_it() -> Outcome {
    let mut zip = rawzip::ZipArchiveWriter::new(Vec::new());
    for name in ["data", "policy.pth", "a/b.safetensors"] {
        let (mut member, config) = zip.new_file(name).start()?;
        let (_, descriptor) = config.wrap(&mut member).finish()?;
        member.finish(descriptor)?;
    }
    let message = Store::from_bytes(zip.finish()?).unwrap_err().to_string();
    assert!(message.contains(r#"holds "policy.pth", "a/b.safetensors"; unzip"#), "{message}");
    Ok(())
}

#[test]
fn an_index_beside_another_complete_set_of_shards_is_called_stale() -> Outcome {
    let folder = tempfile::tempdir()?;
    let index = r#"{"weight_map": {"w": "model-00001-of-00005.safetensors"}}"#;
    std::fs::write(folder.path().join("model.safetensors.index.json"), index)?;
    for (number, words) in [(1, "download interrupted"), (2, "the index is stale")] {
        std::fs::write(folder.path().join(format!("model-0000{number}-of-00002.safetensors")), "")?;
        let error = Store::open_unmapped(folder.path()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::FileNotFound && error.to_string().contains(words),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn an_alignment_cannot_make_a_small_gguf_huge() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.gguf");
    let options =
        SaveOptions::new().metadata(Metadata::from_iter([("general.alignment", 1u32 << 31)]));
    let error = options.save(&path, [("w", Tensor::from_vec(vec![1f32], &[1])?)]).unwrap_err();
    assert_eq!((error.kind(), path.exists()), (ErrorKind::InvalidInput, false), "{error}");
    Ok(())
}
