//! Processes that share the cache, are killed, are stopped and fork.

use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fs, thread};

use crate::server::{self, Bench, MIB, assert_holds, eventually, noise};

/// A forked process. It is killed when this is dropped.
struct Child(Option<libc::pid_t>);

impl Child {
    fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: the child runs code that is meant to work after a fork, and never returns.
        match unsafe { libc::fork() } {
            // SAFETY: it takes only an integer.
            0 => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()) },
            ..0 => panic!("cannot fork"),
            id => Self(Some(id)),
        }
    }

    fn succeeds(mut self) {
        let (id, mut status) = (self.0.unwrap(), 0);
        // SAFETY: `status` may be written.
        eventually(|| unsafe { libc::waitpid(id, &mut status, libc::WNOHANG) } == id);
        self.0 = None;
        assert_eq!(status, 0);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(id) = self.0 {
            // SAFETY: the process is our child, and has not been waited for.
            unsafe {
                libc::kill(id, libc::SIGKILL);
                libc::waitpid(id, &mut 0, 0);
            }
        }
    }
}

/// Files through which processes tell each other numbers.
struct Notes(tempfile::TempDir);

impl Notes {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn tell(&self, name: impl ToString, number: usize) {
        fs::write(self.0.path().join(name.to_string()), number.to_string()).unwrap();
    }

    fn hear(&self, name: impl ToString) -> usize {
        let read = || fs::read_to_string(self.0.path().join(name.to_string())).ok()?.parse().ok();
        eventually(|| read().is_some());
        read().unwrap()
    }
}

/// Opens `f`, and starts on all of it. Returns once that many requests hang.
fn stall(bench: &Bench, connections: usize) -> std::sync::Arc<dyn tensorfile::Blob> {
    let remote = bench.remote("f").connections(connections).timeout(Duration::from_secs(600));
    let blob = server::blob(&remote).unwrap();
    bench.server.is_stalled.store(true, SeqCst);
    blob.prefetch(&[0..blob.len()]);
    eventually(|| bench.server.stalls.load(SeqCst) == connections);
    blob
}

#[test]
fn four_processes_share_the_work_and_fetch_each_byte_once() {
    let (bytes, notes) = (noise(0, 40 * MIB), Notes::new());
    let bench = Bench::new([("f", bytes.clone())]);
    let children = [0, 1, 2, 3].map(|rank| {
        Child::fork(|| {
            // All four have a request under way at once, so none waits behind another.
            let blob = stall(&bench, 1);
            notes.tell(format!("asking {rank}"), 0);
            (0..4).for_each(|other| _ = notes.hear(format!("asking {other}")));
            bench.server.is_stalled.store(false, SeqCst);
            assert_holds(&*blob, 0..bytes.len(), &bytes);
            notes.tell(rank, bench.take_sent());
        })
    });
    children.into_iter().for_each(Child::succeeds);
    let sent = [0, 1, 2, 3].map(|rank| notes.hear(rank));
    // Each may have asked for the first 256 KiB.
    assert!(sent.iter().sum::<usize>() <= 41 * MIB, "{sent:?}");
    assert!(sent.iter().all(|&sent| sent >= 7 * MIB), "{sent:?}");
}

#[test]
fn a_killed_process_leaves_no_lock_although_its_child_lives() {
    let (bytes, notes) = (noise(0, 8 * MIB), Notes::new());
    let bench = Bench::new([("f", bytes.clone())]);
    let parent = Child::fork(|| {
        assert_holds(&*bench.blob("f"), 0..4 * MIB, &bytes);
        let _blob = stall(&bench, 2);
        let _child = Child::fork(|| {
            notes.tell("forked", 0);
            notes.hear("done");
            notes.tell("gone", 0);
        });
        notes.hear("never");
    });
    notes.hear("forked");
    drop(parent);
    let blob = server::blob(&bench.remote("f").timeout(Duration::from_secs(600))).unwrap();
    assert_holds(&*blob, 0..bytes.len(), &bytes);
    assert_eq!(bench.take_sent(), 1 + 4 * MIB);
    notes.tell("done", 0);
    notes.hear("gone");
}

#[test]
fn a_kill_at_any_moment_exposes_no_hole() {
    let bytes = noise(0, 8 * MIB);
    let bench = Bench::new([("f", bytes.clone())]);
    for step in 0..20 {
        bench.cache().clear().unwrap();
        let child = Child::fork(|| assert_holds(&*bench.blob("f"), 0..bytes.len(), &bytes));
        thread::sleep(Duration::from_micros(step * step * 100));
        drop(child);
        assert_holds(&*bench.blob("f"), 0..bytes.len(), &bytes);
    }
}

#[test]
fn a_child_forked_during_a_fetch_uses_its_parents_blob() {
    let (bytes, notes) = (noise(0, 4 * MIB), Notes::new());
    let bench = Bench::new([("f", bytes.clone())]);
    let blob = stall(&bench, 2);
    let child = Child::fork(|| {
        bench.server.is_stalled.store(false, SeqCst);
        bench.take_sent();
        notes.tell("forked", 0);
        assert_holds(&*blob, 0..bytes.len(), &bytes);
        assert_eq!(bench.take_sent(), 0);
    });
    notes.hear("forked");
    bench.server.is_stalled.store(false, SeqCst);
    child.succeeds();
}

#[test]
fn a_process_that_hangs_is_not_waited_for_for_ever() {
    let (bytes, notes) = (noise(0, 4 * MIB), Notes::new());
    let bench = Bench::new([("f", bytes.clone())]);
    let _hung = Child::fork(|| {
        let _blob = stall(&bench, 2);
        notes.tell("asking", 0);
        notes.hear("never");
    });
    notes.hear("asking");
    let blob = server::blob(&bench.remote("f").timeout(Duration::from_millis(100))).unwrap();
    assert_holds(&*blob, 0..bytes.len(), &bytes);
}

#[test]
fn only_the_owner_has_access_and_a_folder_that_others_can_write_is_not_used() {
    let bench = Bench::new([("f", noise(0, 100))]);
    bench.blob("f");
    let folder = bench.cache().path().join("remote-v1");
    let files = ["data", "blocks", "json"].map(|extension| bench.files(extension)).concat();
    assert_eq!(files.len(), 4);
    for path in files.iter().chain([&folder]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o77, 0, "{path:?}");
    }
    fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).unwrap();
    assert!(bench.blob("f").local_file().is_none());
}
