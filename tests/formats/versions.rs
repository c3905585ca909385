//! Version 1 of our extras, our list of shards and our packed extensions. Every release must read
//! these fixtures, so they are never made anew. Those of journals, saved trees and datasets are
//! with their own tests.

use std::fs;

use tensorfile::ops::{self, Repair};
use tensorfile::tree::Tree;
use tensorfile::{DType, ErrorKind, OpenOptions, Source, Store, Tensor, bf16};

use crate::Outcome;

const EXTRAS: &[u8] = include_bytes!("fixtures/extras-v1.safetensors");
const SHARD_LIST: &[u8] = include_bytes!("fixtures/list-v1.shards");
const PACKED: &[u8] = include_bytes!("fixtures/extensions-v1.packed");

fn replaced(file: &[u8], old: &str, new: &str) -> Vec<u8> {
    let at = file.windows(old.len()).position(|bytes| bytes == old.as_bytes()).unwrap();
    [&file[..at], new.as_bytes(), &file[at + old.len()..]].concat()
}

#[track_caller]
fn assert_newer<T: std::fmt::Debug>(outcome: tensorfile::Result<T>, what: &str) {
    let error = outcome.unwrap_err();
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{message}");
    assert!(message.contains(what) && message.contains("upgrade tensorfile"), "{message}");
}

#[test]
fn extras_give_aliases_and_checksums() -> Outcome {
    let open = |file: Vec<u8>| OpenOptions::new().verify(true).open_unmapped(Source::bytes(file));
    let store = open(EXTRAS.to_vec())?;
    assert!(store.names().eq(["embedding", "bias", "head"]) && store.metadata().is_empty());
    assert_eq!(store.tensor("head")?.to_vec::<f32>()?, [0.5, -1.5]);
    assert_eq!(store.tensor("bias")?.to_vec::<u8>()?, b"bias!");
    let damaged = open(replaced(EXTRAS, "bias!", "bias?"))?.tensor("bias");
    assert_eq!(damaged.unwrap_err().kind(), ErrorKind::Damaged);

    let newer = replaced(EXTRAS, r#""tensorfile.version":"1""#, r#""tensorfile.version":"2""#);
    assert_newer(Store::from_bytes(newer), "extras of version 2");
    Ok(())
}

#[test]
fn a_list_of_shards_leads_repair_to_those_that_lost() -> Outcome {
    let folder = tempfile::tempdir()?;
    let list = folder.path().join(".tensorfile-0123456789ab.shards");
    let loser = folder.path().join("model-00001-of-00002.safetensors");
    fs::write(&loser, EXTRAS)?;

    fs::write(&list, replaced(SHARD_LIST, r#""version":1"#, r#""version":2"#))?;
    assert_newer(ops::repair(&folder), "list of shards has version 2");
    assert!(loser.exists() && list.exists());

    fs::write(&list, SHARD_LIST)?;
    assert_eq!(ops::repair(&folder)?, [loser, list].map(Repair::RemovedLeftover));
    Ok(())
}

#[test]
fn packed_extensions_keep_their_meaning() -> Outcome {
    let tree = Tree::from([
        (0, Tensor::from_vec(vec![bf16::ONE], &[1])?.into()),
        (1, Tensor::from_owner([7; 18], DType::Q4_0, 0, None)?.into()),
        (2, Tree::from(i128::MIN)),
    ]);
    assert_eq!(Tree::unpack(PACKED)?, tree);
    assert_eq!(tree.pack()?.to_vec()?, PACKED);

    for (old, new) in [("tensorfile.int", "tensorfile.in2"), ("tensorfile.q4_0", "tensorfile.q9_9")]
    {
        assert_newer(Tree::unpack(&replaced(PACKED, old, new)), new);
    }
    Ok(())
}
