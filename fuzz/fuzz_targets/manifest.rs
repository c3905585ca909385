//! A dataset: its manifest, and the files of the columns `x` and `text`. With a second manifest,
//! it is the one part of the dataset which that describes. Last comes a reference to a dataset.

#![no_main]

use tensorfile::dataset::{Appender, Reference};
use tensorfile_fuzz::{Folder, options, parts, show, use_store, use_tensor, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [manifest, x, text, offsets, parent, reference] = parts(input);
    // It is not opened, since it may name any path.
    if let Some(reference) = show(Reference::from_bytes(reference)) {
        Reference::from_bytes(&reference.to_bytes()).expect("what we encode decodes");
    }
    let [manifest, parent] =
        [manifest, parent].map(|text| wrap::sealed_manifest(text).unwrap_or(text.to_vec()));
    let folder = Folder::with(&[
        ("dataset.json", &parent),
        ("part-0/dataset.json", &manifest),
        ("part-0/x.npy", x),
        ("part-0/text.npy", text),
        ("part-0/text.offsets.npy", offsets),
    ]);
    let path = folder.join(if parent.is_empty() { "part-0" } else { "" });
    if let Some(dataset) = show(options().open_dataset_unmapped(&path)) {
        let rows: Vec<usize> = (0..dataset.len()).rev().take(4).collect();
        for &row in &rows {
            show(dataset.row(row).and_then(|row| row.text("text")));
        }
        if let Some(batch) = show(dataset.batch(&rows)) {
            batch.iter().for_each(|(_, tensor, _)| use_tensor(tensor));
        }
        show(dataset.to_store()).inspect(use_store);
        if let Some(reference) = show(dataset.reference()) {
            let reference = Reference::from_bytes(&reference.to_bytes()).unwrap();
            assert_eq!(options().open_dataset_unmapped(reference).unwrap().len(), dataset.len());
        }
    }
    show(Appender::open(folder.join("part-0")));
});
