//! A NumPy array.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tensorfile_fuzz::use_file("array.npy", input));
