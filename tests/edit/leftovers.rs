//! What writers leave behind, and `repair` beside writers that are still at work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use tensorfile::dataset::{Appender, Column, Schema};
use tensorfile::ops::{Repair, repair};
use tensorfile::{DType, Edit, ErrorKind, SaveOptions};

use crate::{contents, file_names, filled, scratch};

#[cfg(target_os = "linux")]
#[test]
fn a_file_has_no_name_while_it_is_written_so_a_kill_leaves_nothing() {
    let (folder, path) = scratch("model.safetensors");
    let spec = tensorfile::TensorSpec::new("w", DType::F32, &[4]);
    let mut writer = tensorfile::Writer::create(&path, [spec]).unwrap();
    writer.write("w", &filled(1.0, &[4])).unwrap();
    assert_eq!(file_names(folder.path()), [""; 0]);
    writer.finish().unwrap();
    assert_eq!(contents(&path)["w"], [1.0; 4]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_child_forked_during_a_save_does_not_keep_the_file_locked() {
    let (_folder, path) = scratch("model.safetensors");
    let writer = tensorfile::Writer::create(&path, []).unwrap();
    let theirs = |descriptor: &i32| {
        let file = fs::read_link(format!("/proc/self/fd/{descriptor}"));
        !file.is_ok_and(|file| file.starts_with(path.parent().unwrap()))
    };
    let others: Vec<i32> = (3..1024).filter(theirs).collect();
    // SAFETY: the child makes only system calls that take no pointers. It closes the descriptors of
    // the other tests, whose locks it would otherwise hold.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            others.iter().for_each(|&descriptor| _ = libc::close(descriptor));
            libc::sleep(60);
            libc::_exit(0);
        }
        child
    };
    assert!(child > 0);
    let reopened = writer.finish().and_then(|()| tensorfile::StoreMut::open_unmapped(&path));
    // SAFETY: the child is ours, and a null status is allowed.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    reopened.unwrap();
}

#[test]
fn repair_finds_a_part_that_was_killed_at_creation() {
    let folder = tempfile::tempdir().unwrap();
    let schema = Schema::new([Column::fixed("x", DType::U8, &[])]).unwrap();
    drop(Appender::create_part(&folder, "0", &schema).unwrap());
    let draft = folder.path().join("part-1/.tensorfile-abcdefghijkl.tmp");
    fs::create_dir(draft.parent().unwrap()).unwrap();
    fs::write(&draft, "{").unwrap();
    assert_eq!(repair(&folder).unwrap(), [Repair::RemovedLeftover(draft)]);
}

#[test]
fn repair_beside_running_writers_disturbs_none_and_never_fails() {
    const ROUNDS: u8 = 40;
    let folder = tempfile::tempdir().unwrap();
    let model = |value: u8| ["a", "b", "c"].map(|name| (name, filled(value.into(), &[100])));
    let [plain, sharded, edited] = ["plain", "sharded", "edited"]
        .map(|name| folder.path().join(name.to_owned() + ".safetensors"));
    let save_sharded = |round: u8| {
        let most = 400 * u64::from(1 + round / 2 % 2);
        SaveOptions::new().max_shard_size(most).save(&sharded, model(round)).unwrap()
    };
    let edit = |round: u8| {
        let mut edit = Edit::open(&edited)?;
        ["a", "b"].iter().for_each(|name| edit.set(name, filled(round.into(), &[100])));
        edit.commit()
    };
    SaveOptions::new().max_shard_size(400).save(&edited, model(0)).unwrap();
    save_sharded(0);

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        for path in [folder.path(), &sharded] {
            let done = &done;
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    // It may get to the renaming of shards first, but finds nothing else to do.
                    let repairs = repair(path).unwrap();
                    let is_rename = |repair| matches!(repair, &Repair::RenamedShard(..));
                    assert!(repairs.iter().all(is_rename), "{repairs:?}");
                    thread::yield_now();
                }
            });
        }
        let writers = [
            scope.spawn(|| (1..=ROUNDS).for_each(|n| tensorfile::save(&plain, model(n)).unwrap())),
            scope.spawn(|| (1..=ROUNDS).for_each(save_sharded)),
            // A renaming by `repair` is a commit, with which an edit can conflict.
            scope.spawn(|| {
                for round in 1..=ROUNDS {
                    while let Err(error) = edit(round) {
                        assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
                    }
                }
            }),
        ];
        let outcomes = writers.map(|writer| writer.join());
        done.store(true, Ordering::Relaxed);
        outcomes.into_iter().for_each(Result::unwrap);
    });
    for path in [plain, sharded, edited] {
        assert_eq!(contents(&path)["a"][0], f32::from(ROUNDS));
    }
    let names = file_names(folder.path());
    assert!(names.len() == 9 && names.iter().all(|name| name.split('.').count() != 3), "{names:?}");
}
