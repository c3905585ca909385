//! A whole PyTorch checkpoint, zip or legacy.

#![no_main]

use tensorfile_fuzz::{use_file, use_zip};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'P', b'K', ..] => use_zip("model.pt", input),
    _ => use_file("model.pt", input),
});
