//! A safetensors file: as it is, and as a header and data with the length put right.

#![no_main]

use tensorfile_fuzz::{parts, use_file, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match parts(input) {
    [header @ [b'{', ..], data] => use_file("model.safetensors", &wrap::safetensors(header, data)),
    _ => use_file("model.safetensors", input),
});
