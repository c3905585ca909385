//! Containers with the right lengths and checksums, which a fuzzer would not find by itself.

use serde_json::{Value, json};

/// A zip of stored members.
pub fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for (name, bytes) in members {
        let (len, start) = (bytes.len() as u32, file.len() as u32);
        let sizes = [crc32fast::hash(bytes), len, len, name.len() as u32].map(u32::to_le_bytes);
        let fields = [&[20, 0, 0, 0, 0, 0, 0, 0, 0, 0], sizes.as_flattened()].concat();
        file.extend([b"PK\x03\x04", &fields[..], name.as_bytes(), bytes].concat());
        let start = start.to_le_bytes();
        directory
            .extend([b"PK\x01\x02\x14\0", &fields[..], &[0; 10], &start, name.as_bytes()].concat());
    }
    let counts = [(members.len() as u16).to_le_bytes(); 2];
    let place = [directory.len() as u32, file.len() as u32].map(u32::to_le_bytes);
    let end = [b"PK\x05\x06\0\0\0\0", counts.as_flattened(), place.as_flattened(), &[0; 2]];
    [file, directory, end.concat()].concat()
}

/// A zip with each CRC of its directory set to 0, which says that none was recorded.
pub fn without_zip_checksums(zip: &[u8]) -> Vec<u8> {
    let mut changed = zip.to_vec();
    for (start, record) in zip.windows(20).enumerate() {
        if record.starts_with(b"PK\x01\x02") {
            changed[start + 16..start + 20].fill(0);
        }
    }
    changed
}

pub fn safetensors(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

/// A safetensors file of the tensors `a`, `b.0` and `b.1`, with these of our extras.
pub fn with_extras(extras: &[(&str, &[u8])]) -> Vec<u8> {
    let mut header = json!({
        "__metadata__": {"tensorfile.version": "1", "tensorfile.header_bytes": "00000000"},
        "a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "b.0": {"dtype": "I16", "shape": [1, 2], "data_offsets": [8, 12]},
        "b.1": {"dtype": "U8", "shape": [0], "data_offsets": [12, 12]},
    });
    for (key, value) in extras.iter().filter(|(_, value)| !value.is_empty()) {
        header["__metadata__"][format!("tensorfile.{key}")] = String::from_utf8_lossy(value).into();
    }
    let len = header.to_string().len();
    header["__metadata__"]["tensorfile.header_bytes"] = format!("{len:08}").into();
    safetensors(header.to_string().as_bytes(), &[1; 12])
}

/// `file` with a committed journal, as `docs/editing.md` lays it out. `changes` are XORed into the
/// trailer's numbers before their checksum is taken.
pub fn with_journal(file: &[u8], payload: &[u8], extents: &[u8], changes: &[u8]) -> Vec<u8> {
    const NONCE: u64 = 1;
    const TRAILER_LEN: usize = 72;
    let extents = extents.as_chunks::<16>().0;
    let mut journal = [payload, extents.as_flattened(), &NONCE.to_le_bytes()].concat();
    journal.extend(crc32fast::hash(&journal).to_le_bytes());

    let start = file.len() + 256;
    let numbers = [file.len(), file.len(), start, payload.len(), extents.len(), NONCE as usize];
    let mut trailer = numbers.map(|number| (number as u64).to_le_bytes()).concat();
    trailer.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    trailer.extend(crc32fast::hash(&trailer).to_le_bytes());
    trailer.extend(b"\x01\0\0\0tensorfile redo\n");

    let mut file = file.to_vec();
    file.resize(start, 0);
    file.extend(journal);
    file.resize((file.len() + TRAILER_LEN).next_multiple_of(512) - TRAILER_LEN, 0);
    [file, trailer].concat()
}

/// A dataset's manifest with its checksum put right, if it is a JSON object.
pub fn sealed_manifest(text: &[u8]) -> Option<Vec<u8>> {
    let mut manifest: Value = serde_json::from_slice(text).ok()?;
    manifest.as_object_mut()?.remove("crc32");
    manifest.sort_all_objects();
    manifest["crc32"] = crc32fast::hash(manifest.to_string().as_bytes()).into();
    Some(manifest.to_string().into_bytes())
}
