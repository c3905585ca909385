//! A tree as it travels between processes.

#![no_main]

use tensorfile::tree::UnpackOptions;
use tensorfile_fuzz::{limits, show, use_tree};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for plain_scalars in [false, true] {
        let options = UnpackOptions::new().limits(limits()).plain_scalars(plain_scalars);
        show(options.unpack(input)).inspect(use_tree);
    }
});
