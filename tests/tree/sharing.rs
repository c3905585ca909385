use std::io::{Read, Write};
use std::process::{Command, Stdio};

use tensorfile::ErrorKind::{FileNotFound, InvalidInput, Io, ShapeMismatch, Unsupported};
use tensorfile::tree::{SharedTensor, Tree, UnpackOptions};
use tensorfile::{DType, Result, SaveOptions, Store};

use crate::{assert_refused, vector};

fn attach(name: &str, len: usize) -> Result<SharedTensor> {
    // SAFETY: these tests shrink no shared memory.
    unsafe { SharedTensor::attach(name, DType::F32, &[len]) }
}

fn attaching() -> UnpackOptions {
    // SAFETY: as above.
    unsafe { UnpackOptions::new().attach_shared() }
}

fn values(shared: &SharedTensor) -> Vec<f32> {
    shared.as_tensor().to_vec().unwrap()
}

#[test]
fn another_process_gets_the_name_and_writes_the_memory() {
    const IS_CHILD: &str = "TENSORFILE_TEST_CHILD";
    if std::env::var_os(IS_CHILD).is_some() {
        let mut message = Vec::new();
        std::io::stdin().read_to_end(&mut message).unwrap();
        let Tree::Shared(shared) = attaching().unpack(&message).unwrap() else { panic!() };
        assert!(!shared.is_creator());
        shared.scatter(&[1], &[values(&shared)[0] * 2.0]).unwrap();
        return shared.unlink().unwrap();
    }
    let shared = SharedTensor::create(DType::F32, &[10_000]).unwrap();
    shared.scatter(&[0], &[21f32]).unwrap();
    let message = Tree::from(shared.clone()).pack().unwrap().to_vec().unwrap();
    assert!(message.len() < 100);

    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "sharing::another_process_gets_the_name_and_writes_the_memory"])
        .env(IS_CHILD, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(&message).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(values(&shared)[..3], [21.0, 42.0, 0.0]);
    assert!(attach(shared.name(), 10_000).is_ok(), "the child left the name alone");
}

#[test]
fn the_name_lasts_until_the_creator_has_dropped_everything() {
    let created = SharedTensor::create(DType::F32, &[2]).unwrap();
    let (name, slice) = (created.name().to_owned(), created.slice(0, 1..).unwrap());
    drop((attach(&name, 2).unwrap(), created));
    let attached = attach(&format!("/{name}"), 2).unwrap();
    slice.scatter(&[0], &[5f32]).unwrap();
    drop(slice);
    assert_refused(attach(&name, 2), FileNotFound, &name);
    assert_eq!(values(&attached), [0.0, 5.0]);
}

#[test]
fn a_forked_child_leaves_the_name_alone() {
    let shared = SharedTensor::create(DType::F32, &[1]).unwrap();
    let mut status = -1;
    // SAFETY: the child only unmaps and frees memory, which the C library allows after a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_creator = shared.is_creator();
            drop(shared);
            libc::_exit(is_creator.into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert!(status == 0 && shared.is_creator() && attach(shared.name(), 1).is_ok());
}

#[test]
fn a_name_in_use_is_neither_taken_nor_removed() {
    let first = SharedTensor::create(DType::F32, &[1]).unwrap();
    let name = first.name().to_owned();
    assert_refused(SharedTensor::create_named(&name, DType::F32, &[1]), Io, &name);
    assert!(attach(&name, 1).is_ok());

    first.unlink().unwrap();
    let _second = SharedTensor::create_named(&name, DType::F32, &[1]).unwrap();
    drop(first);
    assert!(attach(&name, 1).is_ok());
}

#[test]
fn sizes_and_names_are_checked() {
    let shared = SharedTensor::create(DType::F32, &[4]).unwrap();
    assert_refused(attach(shared.name(), 1 << 20), ShapeMismatch, "needs 4194304 bytes");
    for name in ["", "/", "..", "a/b", "../a", "a\0b"] {
        assert_refused(attach(name, 1), InvalidInput, "cannot name shared memory");
        assert_refused(SharedTensor::create_named(name, DType::U8, &[1]), InvalidInput, "cannot");
    }
    let empty = SharedTensor::create(DType::F32, &[0]).unwrap();
    assert!(values(&attach(empty.name(), 0).unwrap()).is_empty());
}

#[test]
fn unpacking_attaches_only_when_allowed() {
    let tree = Tree::list([SharedTensor::create(DType::BF16, &[2, 3]).unwrap()]);
    let message = tree.pack().unwrap().to_vec().unwrap();
    assert_refused(Tree::unpack(&message), Unsupported, "attaching was not allowed");
    assert_eq!(attaching().unpack(&message).unwrap(), tree);
    assert_ne!(Tree::list([SharedTensor::create(DType::BF16, &[2, 3]).unwrap()]), tree);
}

#[test]
fn saving_stores_the_elements() {
    let (folder, shared) = (tempfile::tempdir().unwrap(), SharedTensor::create(DType::F32, &[2]));
    let (path, shared) = (folder.path().join("t.safetensors"), shared.unwrap());
    shared.scatter(&[1], &[3f32]).unwrap();
    SaveOptions::new().save_tree(&path, &Tree::list([shared])).unwrap();
    let saved = Store::open_unmapped(&path).unwrap().tree().unwrap();
    assert_eq!(saved, Tree::list([vector(&[0f32, 3.0])]));
}

/// Linux shows each segment as a file.
#[cfg(target_os = "linux")]
mod as_files {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn path(name: &str) -> String {
        format!("/dev/shm/{name}")
    }

    #[test]
    fn the_memory_is_private_and_reserved() {
        let shared = SharedTensor::create(DType::U8, &[5 << 20]).unwrap();
        let file = fs::metadata(path(shared.name())).unwrap();
        assert_eq!((file.mode() & 0o777, file.len()), (0o600, 5 << 20));
        assert!(file.blocks() * 512 >= file.len());
    }

    #[test]
    fn more_than_there_is_room_for_is_an_error_that_leaves_nothing() {
        let room = rustix::fs::statvfs("/dev/shm").unwrap();
        let Ok(too_much) = usize::try_from(room.f_blocks * room.f_frsize + 1) else { return };
        let name = format!("tf_too_much_{}", std::process::id());
        if room.f_blocks > 0 {
            let created = SharedTensor::create_named(&name, DType::U8, &[too_much]);
            assert_refused(created, Io, "No space left");
            assert!(!fs::exists(path(&name)).unwrap());
        }
    }

    #[test]
    fn a_name_that_was_removed_and_used_again_is_left_to_its_new_creator() {
        let first = SharedTensor::create(DType::F32, &[1]).unwrap();
        fs::remove_file(path(first.name())).unwrap();
        let second = SharedTensor::create_named(first.name(), DType::F32, &[1]).unwrap();
        drop(first);
        assert!(attach(second.name(), 1).is_ok());
    }

    #[test]
    fn a_link_is_not_followed() {
        let target = SharedTensor::create(DType::F32, &[1]).unwrap();
        let link = format!("{}_link", target.name());
        std::os::unix::fs::symlink(path(target.name()), path(&link)).unwrap();
        let attached = attach(&link, 1);
        fs::remove_file(path(&link)).unwrap();
        assert_refused(attached, Io, "symbolic link");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn attaching_the_start_of_a_sparse_segment_reserves_that_start() {
    use std::os::unix::fs::{FileExt, MetadataExt};
    const HALF: usize = 1 << 20;
    let segment = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    segment.as_file().write_all_at(&vec![1; HALF], HALF as u64).unwrap();
    let name = segment.path().file_name().unwrap().to_str().unwrap();
    // SAFETY: nothing shrinks the segment.
    let _start = unsafe { SharedTensor::attach(name, DType::U8, &[HALF]) }.unwrap();
    assert!(segment.as_file().metadata().unwrap().blocks() * 512 >= 2 * HALF as u64);
}
