//! The flags for models in folders, and the warnings that the library logs.

use std::fs;

use crate::{Shell, assert_has, vector};

fn warnings(shell: &Shell, line: &str) -> String {
    String::from_utf8(shell.expect(0, line).stderr).unwrap()
}

#[test]
fn a_model_is_replaced_with_one_warning_or_not_at_all() {
    let shell = Shell::new();
    fs::write(shell.path("tokenizer.json"), "{}").unwrap();
    for (command, out) in [("convert .", "a/"), ("edit . --output", "b/")] {
        assert_eq!(warnings(&shell, &format!("{command} {out} --weights-only")), "");
        assert_has(&shell.error(&format!("{command} {out} --no-clobber")), "left alone");
        assert!(!shell.path(out).join("tokenizer.json").exists());
        let said = warnings(&shell, &format!("{command} {out}"));
        assert!(said.starts_with("warning: replaced") && said.lines().count() == 1, "{said}");
        assert!(shell.path(out).join("tokenizer.json").exists());
        fs::remove_dir_all(shell.path(out)).unwrap();
    }
    assert_has(&shell.error("edit . --meta a=b --no-clobber"), "need --output");
}

#[test]
fn a_variants_tie_is_kept_if_asked() {
    let (shell, tied) = (Shell::new(), vector([1u8]));
    shell.save("model.ema.safetensors", [("a", tied.clone()), ("b", tied)]);
    for (value, flag) in [(2u8, "--keep-ties"), (3, "")] {
        shell.save("new.npy", [("data", vector([value]))]);
        let said = warnings(&shell, &format!("edit . --variant ema --set a=new.npy {flag}"));
        assert_eq!(said.contains("--keep-ties"), flag.is_empty(), "{said}");
        assert_eq!(shell.bytes("cat . b --variant ema"), [2]);
    }
}

#[test]
fn unread_bytes_are_dropped_only_if_asked() {
    for line in ["convert a.npy a.npy", "edit a.npy --set data=model.npy"] {
        let shell = Shell::new();
        shell.save("a.npy", [("data", vector([1u8]))]);
        shell.save("model.npy", [("data", vector([2u8]))]);
        shell.rewrite("a.npy", |bytes| bytes.extend(b"notes"));
        assert_has(&shell.error(line), "--drop-unread");
        assert_has(&warnings(&shell, &format!("{line} --drop-unread")), "5 unread bytes");
    }
}
