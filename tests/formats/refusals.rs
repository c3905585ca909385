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
fn an_alignment_cannot_make_a_small_gguf_huge() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.gguf");
    let options =
        SaveOptions::new().metadata(Metadata::from_iter([("general.alignment", 1u32 << 31)]));
    let error = options.save(&path, [("w", Tensor::from_vec(vec![1f32], &[1])?)]).unwrap_err();
    assert_eq!((error.kind(), path.exists()), (ErrorKind::InvalidInput, false), "{error}");
    Ok(())
}
