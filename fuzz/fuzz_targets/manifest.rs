//! A dataset: its manifest, and the files of the columns `x` and `text`.

#![no_main]

use tensorfile::dataset::Appender;
use tensorfile_fuzz::{Folder, options, parts, show, use_store, use_tensor, wrap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [manifest, x, text, offsets] = parts(input);
    let sealed = wrap::sealed_manifest(manifest);
    let manifest = ("dataset.json", sealed.as_deref().unwrap_or(manifest));
    let folder =
        Folder::with(&[manifest, ("x.npy", x), ("text.npy", text), ("text.offsets.npy", offsets)]);
    let path = folder.join("");
    if let Some(dataset) = show(options().open_dataset_unmapped(&path)) {
        let rows: Vec<usize> = (0..dataset.len()).rev().take(4).collect();
        for &row in &rows {
            show(dataset.row(row).and_then(|row| row.text("text")));
        }
        if let Some(batch) = show(dataset.batch(&rows)) {
            batch.iter().for_each(|(_, tensor, _)| use_tensor(tensor));
        }
        show(dataset.to_store()).inspect(use_store);
    }
    show(Appender::open(&path));
});
