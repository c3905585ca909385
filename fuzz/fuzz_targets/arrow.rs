//! An Arrow stream or file, or a folder of Hugging Face `datasets` with two of them.

#![no_main]

use tensorfile::Source;
use tensorfile::dataset::Dataset;
use tensorfile_fuzz::{Folder, options, parts, show, use_store};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [data, indices, state, info] = parts(input);
    if state.is_empty() && info.is_empty() {
        let source = Source::bytes(data.to_vec()).named("rows.arrow");
        if let Some(store) = show(options().open_unmapped(source)) {
            use_store(&store);
            show(Dataset::from_store(&store)).inspect(use_dataset);
        }
        return;
    }
    let mut files =
        vec![("a-train.arrow", data), ("indices.arrow", indices), ("dataset_info.json", info)];
    files.extend((!state.is_empty()).then_some(("state.json", state)));
    let folder = Folder::with(&files);
    show(options().open_dataset_unmapped(folder.join(""))).inspect(use_dataset);
});

fn use_dataset(dataset: &Dataset) {
    let rows: Vec<usize> = (0..dataset.len()).rev().take(16).collect();
    show(dataset.batch(&rows));
    show(dataset.row(0));
    show(dataset.reference());
    if let Some(store) = show(dataset.to_store()) {
        assert_eq!(store.unreadable().len(), dataset.unreadable().count());
    }
}
