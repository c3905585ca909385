//! A whole PyTorch checkpoint, zip or legacy.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tensorfile_fuzz::use_file("model.pt", input));
