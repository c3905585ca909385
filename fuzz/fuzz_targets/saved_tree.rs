//! The shape of a tree, as it is saved in a safetensors file.

#![no_main]

use tensorfile::{Source, Store};
use tensorfile_fuzz::{Folder, options, show, use_tree, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = Source::bytes(wrap::with_extras(&[("tree", input)]));
    let Some(tree) = show(options().open_unmapped(file).and_then(|store| store.tree())) else {
        return;
    };
    use_tree(&tree);
    let folder = Folder::with(&[]);
    let path = folder.join("again.safetensors");
    if show(tensorfile::SaveOptions::new().save_tree(&path, &tree)).is_some() {
        Store::open_unmapped(&path).and_then(|store| store.tree()).expect("what we save loads");
    }
});
