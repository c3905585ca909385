//! The checksums and aliases that we add to a safetensors file.

#![no_main]

use tensorfile_fuzz::{parts, use_file, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [checksums, aliases, version] = parts(input);
    let extras = [("crc32", checksums), ("aliases", aliases), ("version", version)];
    use_file("model.safetensors", &wrap::with_extras(&extras));
});
