//! `verify`, `checksum`, `repair`, `diff` and `cache`.

use serde_json::json;
use tensorfile::{SaveOptions, Tensor};

use crate::{Shell, assert_has, vector};

#[test]
fn verify_tells_sound_from_unknown_from_damaged() {
    for mode in ["", "--in-place"] {
        let shell = Shell::new();
        let tensors = [("a", vector([f32::NAN])), ("b", vector([2u8]))];
        SaveOptions::new().checksums(false).save(shell.path("a.safetensors"), tensors).unwrap();
        assert_eq!(shell.text(0, "verify a.safetensors"), "2 tensors: 2 with no checksum\n");
        assert_eq!(shell.text(0, &format!("checksum a.safetensors {mode}")), "added 2 checksums\n");
        assert_eq!(shell.text(0, "verify a.safetensors"), "2 tensors: 2 sound\n");
        assert_has(&shell.text(1, "verify a.safetensors --finite"), "tensor \"a\": 1 NaN, 0 Inf");

        shell.rewrite("a.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1);
        assert_has(&shell.text(0, "checksum a.safetensors"), "already");
        let report = shell.text(1, "verify a.safetensors");
        assert_has(&report, "tensor \"b\": it is damaged");
        assert_has(&report, "2 tensors: 1 sound, 1 damaged");
        assert_eq!(shell.json(1, "verify a.safetensors")["tensors"][1]["integrity"], "damaged");
    }
}

#[test]
fn a_file_cut_short_is_damage_to_verify_and_an_error_to_the_rest() {
    let shell = Shell::new();
    shell.rewrite("model.safetensors", |bytes| bytes.truncate(bytes.len() - 5));
    assert_has(&shell.text(1, "verify model.safetensors"), "5 bytes are missing");
    assert_has(&shell.error("ls model.safetensors"), "5 bytes are missing");
    assert_has(&shell.error("repair model.safetensors"), "5 bytes are missing");
    shell.error("verify absent.safetensors");
}

#[test]
fn repair_cuts_a_tail_of_zeros() {
    let shell = Shell::new();
    assert_eq!(shell.text(0, "repair model.safetensors"), "nothing to repair\n");
    shell.rewrite("model.safetensors", |bytes| bytes.extend([0; 100]));
    shell.expect(1, "verify model.safetensors");
    assert_has(&shell.text(0, "repair model.safetensors"), "cut 100 zero bytes");
    shell.expect(0, "verify model.safetensors");
}

#[test]
fn diff_reports_in_a_table_and_as_json() {
    let shell = Shell::new();
    let weight = Tensor::from_vec(vec![0f32, 1.0, 2.0, 3.0, 5.0, 5.0], &[2, 3]).unwrap();
    shell.save("b.npz", [("weight", weight), ("steps", vector([7i8, 8]))]);
    let wanted = "\
name    max abs  max rel  difference
weight        1      0.2  1 of 6 values, first at [1, 1]
steps         0        0  dtype u8 vs i8; equal values
2 tensors: 0 equal, 2 different
";
    assert_eq!(shell.text(1, "diff model.safetensors b.npz"), wanted);
    let weight = &shell.json(1, "diff model.safetensors b.npz")["tensors"][0];
    assert_eq!(
        [&weight["verdict"], &weight["max_abs"], &weight["first"]],
        [&json!("values"), &json!(1.0), &json!([1, 1])]
    );

    assert_eq!(shell.text(0, "diff b.npz b.npz"), "2 tensors: 2 equal\n");
    shell.expect(0, "diff model.safetensors b.npz --ignore-dtype --rtol 0.2");
    shell.expect(1, "diff model.safetensors b.npz --ignore-dtype --atol 0.9");
    assert_has(&shell.error("diff b.npz b.npz --atol nan"), "tolerance");
}

#[test]
#[cfg(unix)]
fn cache_reports_each_tensor_once_warm() {
    let shell = Shell::new();
    assert_has(
        &shell.text(0, "cache model.safetensors --evict --warm"),
        "weight    24 B  24 B  100%",
    );
    let found = shell.json(0, "cache model.safetensors");
    assert_eq!(found["tensors"][1], json!({"name": "steps", "cached_bytes": 2, "bytes": 2}));
}
