//! What a write refuses to lose, and what it warns of.

use std::fs;
use std::io::Write;

use tensorfile::ops::{self, ConvertOptions};
use tensorfile::tree::Tree;
use tensorfile::{Edit, Format, SaveOptions, Writer};

use crate::logged::warnings;
use crate::{Folder, vector};

#[test]
fn an_extension_that_promises_another_format_is_a_warning() {
    let (folder, tensors) = (Folder::new(), [("w", vector([1f32]))]);
    let save =
        |name, options: SaveOptions| warnings(|| options.save(folder.path(name), tensors.clone()));
    assert!(save("m.onnx", SaveOptions::new()).contains("m.onnx is written as safetensors"));
    assert_eq!(folder.open("m.onnx").format(), Format::Safetensors);
    assert_eq!(save("m.onnx", SaveOptions::new().format(Format::Safetensors)), "");
    for name in ["m", "m.safetensors.tmp", "m.NPZ"] {
        assert_eq!(save(name, SaveOptions::new()), "");
    }

    let edit = || Edit::open(folder.path("m.NPZ"))?.commit_to(folder.path("m.h5"));
    assert!(warnings(edit).contains("m.h5 is written as npz"));
    let writer = || Writer::create(folder.path("m.zarr"), [])?.finish();
    assert!(warnings(writer).contains("m.zarr is written as safetensors"));
}

#[test]
fn a_rewrite_drops_unread_bytes_only_if_asked() {
    for name in ["a.npy", "a.npz", "a.gguf"] {
        let (folder, mut told) = (Folder::new(), String::new());
        let path = folder.path(name);
        folder.save(name, [("data", vector([1f32; 8]))]);
        fs::File::options().append(true).open(&path).unwrap().write_all(&[7; 100]).unwrap();
        let (before, source) = (fs::read(&path).unwrap(), folder.open(name));
        let edit = |drops| {
            let mut edit = Edit::open(&path)?;
            edit.set("data", vector([2f32; 8]));
            edit.set_drop_unread(drops);
            edit.commit()
        };

        let converted = ops::convert(&source, &path, &ConvertOptions::new(), |_| {});
        for refusal in [converted.unwrap_err(), edit(false).unwrap_err()] {
            let message = refusal.to_string();
            assert!(message.contains("100 unread bytes") && message.contains("--drop-unread"));
        }
        assert_eq!(fs::read(&path).unwrap(), before);

        // The callback is told, so the log is not.
        let (other, options) = (folder.path("b.npz"), ConvertOptions::new());
        assert_eq!(warnings(|| ops::convert(&source, other, &options, |line| told += line)), "");
        assert!(told.contains("100 unread bytes"), "{told}");

        assert!(warnings(|| edit(true)).starts_with("tensorfile::loss"));
        assert_eq!(folder.open(name).unread().len(), 0);
        fs::write(&path, before).unwrap();
        ops::convert(&folder.open(name), &path, &options.drop_unread(true), |_| {}).unwrap();
        assert_eq!(folder.open(name).unread().len(), 0);
    }
}

/// A few long names fill the header as a million short ones do.
#[test]
fn the_order_of_a_flat_map_gives_way_in_a_full_header() {
    let (folder, long) = (Folder::new(), "x".repeat(17 << 20));
    let flat: Tree<'_> =
        ["b", "a"].into_iter().map(|end| (long.clone() + end, vector([1u8]))).collect();
    let path = folder.path("flat.safetensors");
    assert!(warnings(|| SaveOptions::new().save_tree(&path, &flat)).contains("order of the keys"));
    assert_eq!(folder.open("flat.safetensors").len(), 2);
}
