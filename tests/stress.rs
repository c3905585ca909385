//! 16 threads and 8 processes read, while a writer replaces, edits and appends.
//!
//! Each value follows from its version and its place. This is the only test of its program, so that
//! every descriptor and mapping is its own.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use tensorfile::dataset::{Appender, Column, Dataset, Rows, Schema};
use tensorfile::{DType, Edit, OpenOptions, Result, SaveOptions, Store, Tensor};

const THREADS: usize = 16;
const PROCESSES: usize = 8;
const VERSIONS: u32 = 24;
const PAUSE: Duration = Duration::from_millis(40);
const FOLDER: &str = "TENSORFILE_STRESS_FOLDER";

const WEIGHTS: [&str; 2] = ["a", "b"];
/// More than a page.
const LEN: u32 = 1100;

fn vector(values: impl IntoIterator<Item = u32>) -> Tensor {
    let values: Vec<u32> = values.into_iter().collect();
    let len = values.len();
    Tensor::from_vec(values, &[len]).unwrap()
}

fn weight(version: u32, name: &str) -> std::ops::Range<u32> {
    let first = version << 20 | u32::from(name.as_bytes()[0]) << 12;
    first..first + LEN
}

/// The weights, and a `log` of every version so far.
fn model(version: u32) -> impl Iterator<Item = (&'static str, Tensor)> {
    let weights = WEIGHTS.map(|name| (name, vector(weight(version, name))));
    weights.into_iter().chain([("log", vector(0..=version))])
}

fn tokens(row: u32) -> std::ops::Range<u32> {
    row << 10..(row << 10) + row % 7 * 20
}

struct Writer<'f> {
    folder: &'f Path,
    appender: Appender,
}

impl Writer<'_> {
    /// The file changes in turn by a save, an edit that replaces it, and an edit in place. The
    /// shards change by the first two.
    fn publish(&mut self, version: u32) -> Result<()> {
        let (file, shards) = (self.folder.join("model.safetensors"), self.folder.join("shards"));
        let advance = |mut edit: Edit<'_>| {
            edit.set("a", vector(weight(version, "a")));
            edit.overwrite("b", &[0], vector(weight(version, "b")))?;
            edit.append("log", vector([version]))?;
            edit.commit()
        };
        let patient = OpenOptions::new().wait_for_lock(true);
        match version % 3 {
            0 => tensorfile::save(&file, model(version))?,
            1 => advance(patient.edit(&file)?)?,
            _ => advance(patient.edit_in_place(&file)?)?,
        }
        match version % 2 {
            0 => SaveOptions::new().max_shard_size(1).save(&shards, model(version))?,
            _ => advance(patient.edit(&shards)?)?,
        }
        let tokens = Rows::Each(vec![vector(tokens(version))]);
        self.appender.append([("id", vector([version]).into()), ("tokens", tokens)])?;
        self.appender.commit()
    }
}

/// Checks every value of a model, and gives its version.
fn check_model(store: &Store) -> Result<u32> {
    let log = store.tensor("log")?.view::<u32>()?;
    let version = log.len() as u32 - 1;
    assert!(log.iter().copied().eq(0..=version));
    for name in WEIGHTS {
        assert!(store.tensor(name)?.view::<u32>()?.iter().copied().eq(weight(version, name)));
    }
    Ok(version)
}

/// Checks every value of the dataset, and gives its version.
fn check_dataset(dataset: &Dataset) -> Result<u32> {
    let rows = dataset.len() as u32;
    let batch = dataset.batch(&Vec::from_iter(0..dataset.len()))?;
    assert!(batch.tensor("id")?.view::<u32>()?.iter().copied().eq(0..rows));
    assert!(batch.tensor("tokens")?.view::<u32>()?.iter().copied().eq((0..rows).flat_map(tokens)));
    Ok(rows - 1)
}

/// Follows the writer to its last version, and counts the changes seen. Calls `ready` once it has
/// seen the first.
fn follow(folder: &Path, mapped: bool, ready: impl FnOnce()) -> Result<usize> {
    let options = OpenOptions::new().verify(true).wait_for_lock(true);
    let open = |name: &str| match mapped {
        // SAFETY: the one writer takes the locks.
        true => unsafe { options.open(folder.join(name)) },
        false => options.open_unmapped(folder.join(name)),
    };
    let mut dataset = match mapped {
        // SAFETY: only its appender changes the dataset.
        true => unsafe { options.open_dataset(folder.join("rows")) }?,
        false => options.open_dataset_unmapped(folder.join("rows"))?,
    };
    let (first_shards, first_rows) = (open("shards")?, dataset.clone());
    ready();

    let (mut seen, mut changes, mut pause) = ([0; 3], 0, PAUSE);
    while seen != [VERSIONS; 3] {
        thread::sleep(pause);
        dataset.refresh()?;
        let rows = check_dataset(&dataset)?;
        let shards = check_model(&open("shards")?)?;
        let file = check_model(&open("model.safetensors")?)?;
        let now = [rows, shards, file];
        assert!(now.is_sorted(), "{now:?} is not the order in which they were written");
        assert!(now.iter().zip(seen).all(|(now, seen)| *now >= seen), "{now:?} after {seen:?}");
        // An edit in place waits for a moment with no reader, so they back off when it is slow.
        pause = if now == seen { pause + PAUSE } else { PAUSE };
        changes += usize::from(now != seen);
        seen = now;
    }
    assert_eq!((check_model(&first_shards)?, check_dataset(&first_rows)?), (0, 0));
    Ok(changes)
}

/// How many descriptors this process has, and how many mappings of files in `folder`.
fn held(folder: &Path) -> Result<[usize; 2], std::io::Error> {
    if !cfg!(target_os = "linux") {
        return Ok([0; 2]);
    }
    let mappings = fs::read_to_string("/proc/self/maps")?;
    let mappings = mappings.matches(&*folder.to_string_lossy()).count();
    Ok([fs::read_dir("/proc/self/fd")?.count(), mappings])
}

#[test]
fn readers_see_only_whole_versions_and_nothing_leaks() -> Result<(), Box<dyn std::error::Error>> {
    if let Some(folder) = env::var_os(FOLDER) {
        let (folder, mapped) = (Path::new(&folder), env::var_os("MAPPED").is_some());
        let before = held(folder)?;
        follow(folder, mapped, || println!("\nready"))?;
        assert_eq!(held(folder)?, before);
        return Ok(());
    }
    let scratch = tempfile::tempdir()?;
    let folder = &*scratch.path().canonicalize()?;
    let before = held(folder)?;

    let columns = [Column::fixed("id", DType::U32, &[]), Column::ragged("tokens", DType::U32, &[])];
    let appender = Appender::create(folder.join("rows"), &Schema::new(columns)?)?;
    let mut writer = Writer { folder, appender };
    writer.publish(0)?;

    let mut processes = Vec::new();
    for number in 0..PROCESSES {
        let mut command = Command::new(env::current_exe()?);
        command.arg("--nocapture").env(FOLDER, folder).stdout(Stdio::piped());
        let mut process = command.envs((number % 4 > 0).then_some(("MAPPED", "1"))).spawn()?;
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "ready"));
        processes.push(process);
    }
    let changes = thread::scope(|scope| {
        let (ready, readers) = mpsc::channel();
        let spawn = |number| {
            let ready = ready.clone();
            scope.spawn(move || follow(folder, number % 4 > 0, move || ready.send(()).unwrap()))
        };
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        drop(ready);
        assert_eq!(readers.iter().count(), THREADS);
        if cfg!(target_os = "linux") {
            let during = held(folder).unwrap();
            assert!(during[0] > before[0] && during[1] > 0, "a leak would not be seen");
        }
        if let Err(error) = (1..=VERSIONS).try_for_each(|version| writer.publish(version)) {
            // This ends the readers, who would wait for ever.
            fs::remove_dir_all(folder).unwrap();
            panic!("{error}");
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).sum::<Result<usize>>()
    })?;
    for process in processes {
        assert!(process.wait_with_output()?.status.success());
    }
    assert!(changes > 2 * THREADS, "the readers saw only {changes} changes");

    drop(writer);
    assert_eq!(held(folder)?, before);
    assert_eq!(fs::read_dir(folder)?.count() + fs::read_dir(folder.join("shards"))?.count(), 3 + 4);
    Ok(())
}
