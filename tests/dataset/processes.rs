//! Tests that run this program again as a second process, in which the same test plays that part.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tensorfile::ErrorKind;
use tensorfile::dataset::{Appender, Dataset, Order};

use crate::sample::*;

const FOLDER: &str = "TENSORFILE_TEST_DATASET";

fn folder_if_child() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

fn as_child<'c>(command: &'c mut Command, test: &str, folder: &Path) -> &'c mut Command {
    command.args(["--exact", &format!("processes::{test}"), "--nocapture"]).env(FOLDER, folder)
}

#[test]
fn a_reader_outlives_appenders_that_are_killed() {
    const BATCH: usize = 7;
    if let Some(folder) = folder_if_child() {
        let mut appender = Appender::open(folder).unwrap();
        // The parent stops reading if it fails, and printing then ends this loop.
        loop {
            let start = appender.len();
            append(&mut appender, start..start + BATCH).unwrap();
            appender.commit_with_state(&appender.len().to_string()).unwrap();
            println!("\ncommitted {}", appender.len());
        }
    }

    let (folder, mut random) = (scratch(), fastrand::Rng::with_seed(9));
    write(folder.path(), 0..BATCH);
    let mut reader = open(&folder);
    let first_row = reader.row(0).unwrap();
    let mut check = |promised: usize| {
        let before = reader.len();
        reader.refresh().unwrap();
        assert!(reader.len() >= promised && reader.len().is_multiple_of(BATCH));
        (before..reader.len()).for_each(|id| assert_row(&reader.row(id).unwrap(), id));
        reader.len()
    };
    for _ in 0..12 {
        let mut command = Command::new(env::current_exe().unwrap());
        as_child(&mut command, "a_reader_outlives_appenders_that_are_killed", folder.path());
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut commits = lines.filter_map(|line| line.strip_prefix("committed ")?.parse().ok());
        for _ in 0..random.usize(1..5) {
            check(commits.next().expect("the appender should go on until it is killed"));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        let rows = check(commits.last().unwrap_or(0));
        assert_eq!(open(&folder).parts().next().unwrap().state, Some(&*rows.to_string()));
    }
    assert_row(&first_row, 0);
    let verified = tensorfile::OpenOptions::new().verify(true).open_dataset_unmapped(&folder);
    verified.unwrap().batch(&[1]).unwrap();
}

#[test]
fn another_process_cannot_append_meanwhile() {
    if let Some(folder) = folder_if_child() {
        refusal(Appender::open(&folder), ErrorKind::Locked, &["another appender"]);
        return write(&folder.join("child was here"), 0..0);
    }
    let folder = scratch();
    let _appender = Appender::create(&folder, &schema()).unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    let output =
        as_child(&mut command, "another_process_cannot_append_meanwhile", folder.path()).output();
    assert!(folder.path().join("child was here").exists(), "{output:?}");
}

#[cfg(unix)]
#[test]
fn five_thousand_parts_are_read_with_256_descriptors() {
    const PARTS: usize = 5000;
    const KINDS: usize = 13;
    if let Some(folder) = folder_if_child() {
        // These columns have more files than are kept mapped.
        let mapped = open(&folder).select(["x", "tokens", "caption"]).unwrap();
        let unmapped = Dataset::open_unmapped(&folder).unwrap().select(["x"]).unwrap();
        let rows: Vec<usize> = Order::shuffled(PARTS, 0, 0).collect();
        let ids = || rows.iter().map(|row| row % KINDS + 1);
        for dataset in [&mapped, &unmapped] {
            let mut xs = vec![0f32; PARTS * 3];
            dataset.gather_into("x", &rows, &mut xs).unwrap();
            assert!(xs.into_iter().eq(ids().flat_map(x)));
        }
        let batch = mapped.batch(&rows).unwrap();
        let all_tokens = batch.tensor("tokens").unwrap().to_vec::<u16>().unwrap();
        assert!(all_tokens.into_iter().eq(ids().flat_map(tokens)));
        let held: Vec<_> = (0..300).map(|row| unmapped.row(row).unwrap()).collect();
        assert_eq!(held[299].tensor("x").unwrap().to_vec::<f32>().unwrap(), x(299 % KINDS + 1));
        let kept: Vec<_> = (0..PARTS).map(|row| mapped.row(row).unwrap()).collect();
        let first =
            |row: &tensorfile::dataset::Row| row.tensor("x").unwrap().to_vec::<f32>().unwrap();
        assert!(kept.iter().map(first).eq((0..PARTS).map(|row| x(row % KINDS + 1))));
        if let Ok(maps) = fs::read_to_string("/proc/self/maps") {
            assert!(maps.lines().filter(|line| line.ends_with(".npy")).count() <= 16_384);
        }
        return println!("all were read");
    }

    let folder = scratch();
    let part = |number: usize| folder.path().join(format!("part-{number}"));
    (0..KINDS).for_each(|number| write_part(folder.path(), number, number + 1..number + 2));
    for number in KINDS..PARTS {
        fs::create_dir(part(number)).unwrap();
        for file in fs::read_dir(part(number % KINDS)).unwrap().map(Result::unwrap) {
            fs::hard_link(file.path(), part(number).join(file.file_name())).unwrap();
        }
    }
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 256 && exec \"$0\" \"$@\""]).arg(env::current_exe().unwrap());
    as_child(&mut command, "five_thousand_parts_are_read_with_256_descriptors", folder.path());
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("all were read"), "{}", String::from_utf8_lossy(&output.stderr));
}
