//! The members of a PyTorch checkpoint in the tar form, and any bytes after them.

#![no_main]

use tensorfile_fuzz::{parts, use_file};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [pickle, tensors, storages, rest] = parts(input);
    let members = [
        ("sys_info", &b"}."[..]),
        ("pickle", pickle),
        ("tensors", tensors),
        ("storages", storages),
    ];
    let mut tar = Vec::new();
    for (name, bytes) in members {
        tar.extend(format!("{name:\0<124}{:\0<133o}{:\0<255}", bytes.len(), "ustar").bytes());
        tar.extend(bytes);
        tar.resize(tar.len().next_multiple_of(512), 0);
    }
    use_file("model.pth", &[&tar[..], rest].concat());
});
