//! IDX, vectors, llm.c and Megatron. The input is an extension, a file and a `.bin` beside it.

#![no_main]

use tensorfile_fuzz::{Folder, parts, use_file, use_source};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match parts(input) {
    [b"idx", index, tokens] => {
        let folder = Folder::with(&[("data.idx", index), ("data.bin", tokens)]);
        use_source(folder.join("data.idx"));
    }
    [extension, file, _] => use_file(&format!("data.{}", extension.escape_ascii()), file),
});
