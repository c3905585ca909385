//! The index of a model in two shards, which both hold a tensor called `both`.

#![no_main]

use serde_json::json;
use tensorfile_fuzz::{Folder, use_source, wrap};

fn shard(name: &str) -> Vec<u8> {
    let entry =
        |start: u64| json!({"dtype": "U8", "shape": [2], "data_offsets": [start, start + 2]});
    let header = json!({name: entry(0), "both": entry(2)});
    wrap::safetensors(header.to_string().as_bytes(), &[1, 2, 3, 4])
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let index = "model.safetensors.index.json";
    let folder = Folder::with(&[(index, input), ("1", &shard("a")), ("2", &shard("b"))]);
    use_source(folder.join(index));
});
