//! A safetensors file: as it is, or as a header and data with the length put right.
//!
//! A header has two parsers: a quick one for the usual spelling, and a general one. A leading space
//! rules out the quick one, so moving a space from the end to the start must change nothing.

#![no_main]

use tensorfile::Source;
use tensorfile_fuzz::{bytes_of, options, parts, use_file, wrap};

/// All that a file holds, or `None` if it is refused.
fn contents(header: [&[u8]; 2], data: &[u8]) -> Option<String> {
    let file = Source::bytes(wrap::safetensors(&header.concat(), data));
    let store = options().open_unmapped(file).ok()?;
    let tensors = store.tensors().unwrap().into_iter();
    let tensors = tensors.map(|(name, it)| (name, it.dtype(), it.shape().to_vec(), bytes_of(&it)));
    Some(format!("{:?} {:?}", tensors.collect::<Vec<_>>(), store.metadata()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| match parts(input) {
    [header @ [b'{', ..], data] => {
        use_file("model.safetensors", &wrap::safetensors(header, data));
        assert_eq!(contents([header, b" "], data), contents([b" ", header], data));
    }
    _ => use_file("model.safetensors", input),
});
