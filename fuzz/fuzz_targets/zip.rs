//! A zip as it is, or else an array inside a sound one.

#![no_main]

use tensorfile_fuzz::{use_file, use_zip, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'P', b'K', ..] => use_zip("arrays.npz", input),
    _ => use_file("arrays.npz", &wrap::zip(&[("x.npy", input)])),
});
