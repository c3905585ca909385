//! A GGUF file, or the two files of a split one.

#![no_main]

use tensorfile_fuzz::{Folder, parts, use_file, use_source};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match parts(input) {
    [whole, []] => use_file("model.gguf", whole),
    [first, second] => {
        let names = ["model-00001-of-00002.gguf", "model-00002-of-00002.gguf"];
        let folder = Folder::with(&[(names[0], first), (names[1], second)]);
        use_source(folder.join(names[0]));
    }
});
