//! An interrupted edit, which must read the same before and after it is repaired.

#![no_main]

use tensorfile::Store;
use tensorfile_fuzz::{Folder, bytes_of, options, parts, show, use_store, wrap};

fn contents(store: &Store) -> Vec<(String, Vec<u8>)> {
    let tensors = store.tensors().unwrap().into_iter();
    tensors.map(|(name, tensor)| (name.to_owned(), bytes_of(&tensor).unwrap())).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [file, payload, extents, changes] = parts(input);
    let folder = Folder::with(&[("model", &wrap::with_journal(file, payload, extents, changes))]);
    let path = folder.join("model");
    let before = show(options().open_unmapped(&path)).inspect(use_store);
    let before = before.filter(|store| store.format().name() == "safetensors");
    let before = before.map(|store| contents(&store));
    show(options().open_mut_unmapped(&path));
    if let Some(before) = before {
        assert_eq!(contents(&options().open_unmapped(&path).unwrap()), before);
    }
});
