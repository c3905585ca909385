//! Real processes: racing, being killed, and losing their file system.
//!
//! Every version of the model here is one number, in every element of every tensor. Each commit
//! adds one to it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use tensorfile::ops::repair;
use tensorfile::{Edit, ErrorKind, OpenOptions, Result, SaveOptions};

use crate::{file_names, filled, scratch, stock_names};

const NAMES: [&str; 3] = ["a", "b", "c"];
const LEN: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    InPlace,
    Replacement,
    Shards,
}

const WAYS: [Way; 3] = [Way::InPlace, Way::Replacement, Way::Shards];

fn create(path: &Path, way: Way) {
    let options = SaveOptions::new().max_shard_size(if way == Way::Shards { 1 } else { u64::MAX });
    options.save(path, NAMES.map(|name| (name, filled(0.0, &[LEN])))).unwrap();
}

/// The model's number. Panics if it shows two.
fn version(path: &Path) -> u32 {
    // SAFETY: every writer of this file takes the locks.
    let store = unsafe { OpenOptions::new().verify(true).wait_for_lock(true).open(path) }.unwrap();
    let views = NAMES.map(|name| store.tensor(name).unwrap().view::<f32>().unwrap());
    assert!(views.iter().flatten().all(|&value| value == views[0][0]), "two versions at once");
    views[0][0] as u32
}

fn increment(path: &Path, way: Way) -> Result<u32> {
    let mut edit = if way == Way::InPlace { Edit::open_in_place(path)? } else { Edit::open(path)? };
    let next = edit.original().tensor("a")?.select(0, 0)?.to_vec::<f32>()?[0] + 1.0;
    NAMES.iter().for_each(|name| edit.set(name, filled(next, &[LEN])));
    edit.commit().map(|()| next as u32)
}

/// Runs this test binary again, as a writer that prints each version once it has committed it.
fn spawn_writer(path: &Path, way: Way, commits: u32) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "processes::racing_writers_lose_no_commit", "--nocapture"]);
    command.env("WRITER_PATH", path).env("WRITER_TASK", format!("{} {commits}", way as u32));
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn act_as_writer(path: &Path, task: &str) {
    let (way, commits) = task.split_once(' ').unwrap();
    let (way, mut left) = (WAYS[way.parse::<usize>().unwrap()], commits.parse::<u32>().unwrap());
    while left > 0 {
        match increment(path, way) {
            Ok(version) => {
                println!("\ncommitted {version}");
                left -= 1;
            }
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Locked), "{error}")
            }
        }
    }
}

fn commits_of(child: &mut Child) -> impl Iterator<Item = u32> + use<> {
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.filter_map(|line| line.unwrap().strip_prefix("committed ")?.parse().ok())
}

#[test]
fn racing_writers_lose_no_commit() {
    if let (Some(path), Ok(task)) = (env::var_os("WRITER_PATH"), env::var("WRITER_TASK")) {
        return act_as_writer(path.as_ref(), &task);
    }
    for ways in [[Way::InPlace, Way::Replacement, Way::Replacement], [Way::Shards; 3]] {
        let (folder, path) = scratch("model.safetensors");
        create(&path, ways[0]);
        let files = file_names(folder.path()).len();
        let mut writers = ways.map(|way| spawn_writer(&path, way, 10));

        let mut seen = 0;
        while writers.iter_mut().any(|writer| writer.try_wait().unwrap().is_none()) {
            let now = version(&path);
            assert!(now >= seen, "went back from {seen} to {now}");
            seen = now;
            thread::sleep(Duration::from_millis(5));
        }
        let mut committed: Vec<u32> = writers.iter_mut().flat_map(commits_of).collect();
        for output in writers.map(|writer| writer.wait_with_output().unwrap()) {
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        committed.sort_unstable();
        assert_eq!((committed, version(&path)), (Vec::from_iter(1..=30), 30));
        assert_eq!(file_names(folder.path()).len(), files);
    }
}

/// Lets a writer get going, strikes at a random moment, and returns its last reported commit.
fn interrupt(path: &Path, way: Way, random: &mut fastrand::Rng, strike: impl FnOnce()) -> u32 {
    let mut writer = spawn_writer(path, way, u32::MAX);
    let mut commits = commits_of(&mut writer);
    let first = commits.next().unwrap();
    thread::sleep(Duration::from_micros(random.u64(..30_000)));
    strike();
    writer.kill().and_then(|()| writer.wait()).unwrap();
    commits.last().unwrap_or(first)
}

fn check_and_repair(path: &Path, way: Way, reported: u32) {
    let found = version(path);
    assert!(
        found == reported || found == reported + 1,
        "{way:?}: {found} after {reported} was reported"
    );
    repair(path).unwrap();
    assert_eq!(version(path), found);
    let files = file_names(path.parent().unwrap());
    assert_eq!(files.len(), if way == Way::Shards { 4 } else { 1 }, "{files:?}");
    assert!(way == Way::Shards || stock_names(path) == NAMES);
}

#[test]
fn a_killed_writer_leaves_a_whole_version() {
    let random = &mut fastrand::Rng::with_seed(0);
    for way in WAYS {
        let (_folder, path) = scratch("model.safetensors");
        create(&path, way);
        for _ in 0..25 {
            let reported = interrupt(&path, way, random, || ());
            check_and_repair(&path, way, reported);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs root, mkfs and a loop device"]
fn a_shutdown_without_a_log_flush_leaves_a_whole_version() {
    let name = "processes::a_shutdown_without_a_log_flush_leaves_a_whole_version";
    crate::mounts::in_private_namespace(name, || {
        shut_down_under_writers("ext4", 15);
        shut_down_under_writers("xfs", 5);
    });
}

#[cfg(target_os = "linux")]
fn shut_down_under_writers(kind: &str, rounds: usize) {
    use std::os::fd::AsRawFd;

    // ext4 and XFS use the same numbers.
    const SHUTDOWN: u32 = 0x8004_587d;
    const NO_LOG_FLUSH: u32 = 2;

    let disk = crate::mounts::LoopDisk::new(kind);
    let shut_down = || {
        let root = fs::File::open(&disk.root).unwrap();
        // SAFETY: the descriptor is open, and the request reads one `u32` through the pointer.
        let status = unsafe { libc::ioctl(root.as_raw_fd(), SHUTDOWN as _, &NO_LOG_FLUSH) };
        assert_eq!(status, 0);
    };

    let random = &mut fastrand::Rng::with_seed(0);
    for way in WAYS {
        let path = disk.root.join(format!("{way:?}/model.safetensors"));
        fs::create_dir(path.parent().unwrap()).unwrap();
        create(&path, way);
        for _ in 0..rounds {
            let reported = interrupt(&path, way, random, shut_down);
            disk.remount();
            check_and_repair(&path, way, reported);
        }
    }
}
