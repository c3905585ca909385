//! The pickle of a PyTorch checkpoint, inside a sound zip.

#![no_main]

use tensorfile_fuzz::{use_file, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let storage: [u8; 96] = std::array::from_fn(|position| position as u8);
    let byte_order: &[u8] = if input.len().is_multiple_of(4) { b"big" } else { b"little" };
    let members = [
        ("model/data.pkl", input),
        ("model/byteorder", byte_order),
        ("model/data/0", &storage),
        ("model/data/1", &storage),
    ];
    use_file("model.pt", &wrap::zip(&members));
});
