//! `convert` and `edit`.

use std::fs;

use serde_json::json;
use tensorfile::{Metadata, SaveOptions, Value};

use crate::{Shell, assert_has, vector};

#[test]
fn convert_makes_shards_and_joins_them() {
    let shell = Shell::new();
    let output =
        shell.expect(0, "convert model.safetensors shards --max-shard-size 12B --dtype f16");
    assert_eq!((output.stdout, output.stderr), (vec![], vec![]));
    assert!(shell.path("shards/model-00002-of-00002.safetensors").exists());
    shell.expect(0, "convert shards a.npy --only w*");
    assert_eq!(shell.json(0, "ls a.npy")["tensors"][0]["dtype"], "f16");
    assert_eq!(shell.bytes("cat a.npy --dtype u8"), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn an_unreadable_member_is_reported_and_never_dropped_unasked() {
    let shell = Shell::new();
    shell.save("a.npz", [("objects", vector([1i64])), ("w", vector([1u8]))]);
    shell.rewrite("a.npz", |bytes| {
        let at = bytes.windows(3).position(|descr| descr == b"<i8").unwrap();
        bytes[at..][..3].copy_from_slice(b"|O8");
    });
    assert_has(&shell.text(0, "ls a.npz"), "unreadable: tensor \"objects\"");
    assert_has(&shell.text(0, "show a.npz"), "unreadable: tensor \"objects\"");
    assert_eq!(shell.json(0, "ls a.npz")["unreadable"][0]["name"], "objects");
    assert_has(&shell.text(0, "verify a.npz"), "1 sound, 1 unreadable");
    assert_has(&shell.text(1, "diff a.npz a.npz"), "unreadable");
    assert_has(&shell.error("convert a.npz b.safetensors"), "\"objects\"");
    shell.expect(0, "convert a.npz b.safetensors --exclude objects");
}

#[test]
fn changes_apply_in_the_order_given() {
    for mode in ["", "--in-place"] {
        let shell = Shell::new();
        shell.save("a.npy", [("data", vector([1u8]))]);
        shell.save("b.npz", [("other", vector([2u8])), ("weight", vector([3u8]))]);
        let changes = "--remove weight --rename steps=weight --set steps=a.npy --rename weight=old \
                       --set weight=b.npz --meta a=1 --meta b=x=y --remove-meta a";
        shell.expect(0, &format!("edit model.safetensors {changes} {mode}"));
        let cat = |name| shell.bytes(&format!("cat model.safetensors {name}"));
        assert_eq!(["old", "steps", "weight"].map(cat), [&[7, 8][..], &[1], &[3]]);
        assert_eq!(shell.json(0, "ls model.safetensors")["metadata"], json!({"b": "x=y"}));
        assert_has(&shell.text(0, "verify model.safetensors"), "3 tensors: 3 sound");
    }
}

#[test]
fn a_file_can_supply_its_own_tensor() {
    let shell = Shell::new();
    shell.expect(
        0,
        "edit model.safetensors --in-place --rename steps=copy --set steps=model.safetensors",
    );
    assert_eq!(["copy", "steps"].map(|name| shell.bytes(&format!("cat . {name}"))), [[7, 8]; 2]);
}

#[test]
fn the_original_outlives_a_refusal_and_an_output() {
    let shell = Shell::new();
    let before = fs::read(shell.path("model.safetensors")).unwrap();
    assert_has(
        &shell.error("edit model.safetensors --remove steps --remove wieght"),
        "did you mean",
    );
    assert_has(
        &shell.error("edit model.safetensors --remove steps --set w=absent.npy"),
        "absent.npy",
    );
    assert_has(&shell.error("edit model.safetensors"), "nothing to change");
    shell.error("edit model.safetensors --remove steps --in-place --output b.safetensors");
    shell.expect(0, "edit model.safetensors --remove steps --output b.safetensors");
    assert_eq!(shell.open("b.safetensors").names().collect::<Vec<_>>(), ["weight"]);

    let _reader = shell.open("model.safetensors");
    assert_has(&shell.error("edit model.safetensors --remove steps --in-place"), "lock");
    assert_eq!(fs::read(shell.path("model.safetensors")).unwrap(), before);
}

#[test]
fn gguf_keys_keep_their_types() {
    let shell = Shell::new();
    let options = SaveOptions::new().metadata(Metadata::from_iter([("context", 512u32)]));
    options.save(shell.path("a.gguf"), [("w", vector([1f32]))]).unwrap();
    assert_has(&shell.error("edit a.gguf --meta context=-1"), "u32");
    shell.expect(0, "edit a.gguf --meta context=8192 --meta name=7 --typed-meta scale=f32:0.5");
    let wanted = [("context", Value::U32(8192)), ("name", "7".into()), ("scale", Value::F32(0.5))];
    assert_eq!(*shell.open("a.gguf").metadata(), Metadata::from_iter(wanted));
}
