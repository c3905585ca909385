//! An ONNX model, alone or beside its external data.

#![no_main]

use tensorfile_fuzz::{Folder, parts, use_file, use_source};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match parts(input) {
    [model, []] => {
        use_file("model.onnx", model);
        use_file("known by its content", model);
    }
    [model, data] => {
        let folder = Folder::with(&[("model.onnx", model), ("data", data)]);
        use_source(folder.join("model.onnx"));
    }
});
