//! A full disk under a file that shares its blocks with a copy, so that overwriting needs space.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use tensorfile::ops::repair;
use tensorfile::{DType, Edit, Result, StoreMut, TensorSpec};

use crate::mounts::{LoopDisk, in_private_namespace, reflink, run};
use crate::{contents, filled, stock_names};

const MIB: i64 = 1 << 20;
/// The elements of each tensor: a little over 8 MiB, so that the two share a block.
const LEN: usize = (2 << 20) + 100;

fn sync(disk: &LoopDisk) {
    run(Command::new("sync").arg("--file-system").arg(&disk.root));
}

/// A fresh copy of a model whose tensors `a` and `b` are all ones.
fn shared_model(disk: &LoopDisk) -> PathBuf {
    let [original, copy, filler] =
        ["original.safetensors", "copy.safetensors", "filler"].map(|name| disk.root.join(name));
    if original.exists() {
        fs::remove_file(&copy).and_then(|()| fs::remove_file(&filler)).unwrap();
    } else {
        tensorfile::save(&original, ["a", "b"].map(|name| (name, filled(1.0, &[LEN])))).unwrap();
    }
    reflink(&original, &copy);
    sync(disk);
    copy
}

/// Takes all of the disk but `spare` bytes.
fn fill(disk: &LoopDisk, spare: i64) {
    let (filler, mut len) = (File::create(disk.root.join("filler")).unwrap(), 0);
    for step in [16 * MIB, MIB, 4096] {
        // SAFETY: the call takes no pointers, and the descriptor is open.
        while unsafe { libc::fallocate(filler.as_raw_fd(), 0, len as _, step as _) } == 0 {
            len += step;
        }
    }
    if spare > 0 {
        filler.set_len((len - spare) as u64).unwrap();
        sync(disk);
    }
}

/// Checks that `a` holds the twos that were written if `outcome` says so, and otherwise its ones.
fn check(path: &Path, outcome: &Result<()>) {
    if let Err(error) = outcome {
        assert_eq!(error.io_error().and_then(|e| e.raw_os_error()), Some(libc::ENOSPC), "{error}");
    }
    let (tensors, value) = (contents(path), if outcome.is_ok() { 2.0 } else { 1.0 });
    assert!(tensors["a"] == vec![value; LEN] && tensors["b"] == vec![1.0; LEN], "{outcome:?}");
}

fn edit_in_place(kind: &str) {
    let disk = LoopDisk::new(kind);
    // Too little for the journal, enough for the journal alone, and enough for the edit too.
    let committed = [0, 4, 10, 13, 40].map(|spare| {
        let path = shared_model(&disk);
        fill(&disk, spare * MIB);
        let mut edit = Edit::open_in_place(&path).unwrap();
        edit.set("a", filled(2.0, &[LEN]));
        let outcome = edit.commit();
        check(&path, &outcome);
        assert_eq!(repair(&path).unwrap(), []);
        assert_eq!(stock_names(&path), ["a", "b"]);
        outcome.is_ok()
    });
    assert_eq!(committed, [false, false, false, false, true]);
}

fn write_through_a_view(kind: &str) {
    let disk = LoopDisk::new(kind);
    for fills_first in [true, false] {
        let path = shared_model(&disk);
        // SAFETY: nothing else knows of the file.
        let mut store = unsafe { StoreMut::open(&path) }.unwrap();
        if fills_first {
            fill(&disk, MIB);
        }
        let written = store.tensor_mut("a").map(|tensor| {
            if !fills_first {
                fill(&disk, 0);
            }
            tensor.view_mut::<f32>().unwrap().fill(2.0);
        });
        // Writing back a copy can fail part of the way, so it gets room.
        fs::remove_file(disk.root.join("filler")).unwrap();
        fs::write(disk.root.join("filler"), "").unwrap();
        sync(&disk);
        assert!(fills_first || written.is_ok());
        store.close().unwrap();
        check(&path, &written);
    }
}

fn grow(kind: &str) {
    let disk = LoopDisk::new(kind);
    for target in ["a.npy", "a.safetensors", "folder"] {
        let (path, spec) = (disk.root.join(target), TensorSpec::new("data", DType::F32, &[1]));
        // SAFETY: nothing else knows of the file.
        let mut store = unsafe { StoreMut::create(&path, [spec]) }.unwrap();
        fill(&disk, 4 * MIB);
        let error = store.resize("data", LEN).unwrap_err();
        assert_eq!(error.io_error().and_then(|e| e.raw_os_error()), Some(libc::ENOSPC), "{error}");
        assert!(store.add(TensorSpec::new("more", DType::F32, &[LEN])).is_err());

        // The failures have kept none of the space that was left.
        store.resize("data", 1 << 18).unwrap();
        store.tensor_mut("data").unwrap().view_mut::<f32>().unwrap().fill(1.0);
        store.close().unwrap();
        assert!(contents(&path).into_values().eq([vec![1.0; 1 << 18]]));
        fs::remove_file(disk.root.join("filler")).unwrap();
        sync(&disk);
    }
}

macro_rules! on_each {
    ($($kind:ident),+) => {$(
        mod $kind {
            use super::*;

            const KIND: &str = stringify!($kind);

            #[test]
            #[ignore = "needs root, mkfs and a loop device"]
            fn an_in_place_edit_is_all_or_nothing() {
                let name = format!("full_disk::{KIND}::an_in_place_edit_is_all_or_nothing");
                in_private_namespace(&name, || edit_in_place(KIND));
            }

            #[test]
            #[ignore = "needs root, mkfs and a loop device"]
            fn a_view_never_faults() {
                let name = format!("full_disk::{KIND}::a_view_never_faults");
                in_private_namespace(&name, || write_through_a_view(KIND));
            }

            #[test]
            #[ignore = "needs root, mkfs and a loop device"]
            fn growth_that_does_not_fit_changes_nothing() {
                let name = format!("full_disk::{KIND}::growth_that_does_not_fit_changes_nothing");
                in_private_namespace(&name, || grow(KIND));
            }
        }
    )+};
}

on_each!(xfs, btrfs);
