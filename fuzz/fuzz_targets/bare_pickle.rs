//! A pickle on its own, and as an array of objects in an npy and an npz file.

#![no_main]

use tensorfile_fuzz::{use_file, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let header = b"{'descr': '|O', 'fortran_order': False, 'shape': ()}";
    let npy = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header, input].concat();
    match input.len() % 3 {
        0 => use_file("arrays.npy", &npy),
        1 => use_file("arrays.npz", &wrap::zip(&[("a.npy", &npy), ("b.npy", &npy)])),
        _ => {}
    }
    use_file("arrays.pkl", input);
});
