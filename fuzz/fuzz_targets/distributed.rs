//! A distributed checkpoint. The input is the `.metadata` of one and the file that it refers to, and
//! also the sharding info of two sound shards, or our manifest and its state.

#![no_main]

use serde_json::json;
use tensorfile_fuzz::{Folder, options, parts, show, use_source, wrap};

fn shard(info: &[u8]) -> Vec<u8> {
    let header = json!({
        "__metadata__": {"DCP_SHARDING_INFO": String::from_utf8_lossy(info), "TENSORFILE_SHARD_ID": "1"},
        "w": {"dtype": "U8", "shape": [2, 3], "data_offsets": [0, 6]},
        "scalar": {"dtype": "U8", "shape": [], "data_offsets": [6, 7]},
        "empty": {"dtype": "F4", "shape": [0, 2], "data_offsets": [7, 7]},
    });
    wrap::safetensors(header.to_string().as_bytes(), &[1, 2, 3, 4, 5, 6, 7])
}

const ORIGINS: &[u8] = br#"{"w": {"saved_offsets": [0, 0]}, "scalar": {"saved_offsets": []},
    "empty": {"saved_offsets": [0, 0]}}"#;

/// Completes a manifest with its state and that one's checksum.
fn manifest(start: &[u8], state: &[u8]) -> Vec<u8> {
    let between = format!(r#","state_crc32":{},"state":"#, crc32fast::hash(state));
    [start, between.as_bytes(), state, b"}"].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [first, second] = parts(input);
    let folder = match first.first() {
        _ if first.starts_with(br#"{"format""#) => Folder::with(&[
            ("tensorfile-checkpoint.json", &manifest(first, second)),
            ("shard-00001-model-00001-of-00001.safetensors", &shard(ORIGINS)),
        ]),
        Some(b'{') => Folder::with(&[
            ("shard-00001-model-00001-of-00001.safetensors", &shard(first)),
            ("shard-00002-model-00001-of-00001.safetensors", &shard(second)),
        ]),
        _ => Folder::with(&[(".metadata", first), ("0", &wrap::without_zip_checksums(second))]),
    };
    use_source(folder.join(""));
    if let Some(store) = show(options().open_unmapped(folder.join(""))) {
        tensorfile::distributed::state(&store)
            .values
            .into_iter()
            .for_each(|(_, it)| drop(show(it)));
    }
});
