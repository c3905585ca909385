//! Power cuts and failing disks, at every step of creating, appending, committing and recovering.

use std::path::{Path, PathBuf};

use super::testing::{HUGE, append, is_intact, schema};
use super::{Appender, Dataset, repair, verify};
use crate::storage::simulator::{Faults, History, events_so_far, record, scratch};
use crate::{ErrorKind, Limits, Progress, Result};

/// The number of rows after each commit.
const COMMITS: [usize; 3] = [1, 6, 9];

#[derive(Clone, Copy, Debug)]
enum Layout {
    Plain,
    Part,
}

const LAYOUTS: [Layout; 2] = [Layout::Plain, Layout::Part];

fn dataset_in(root: &Path) -> PathBuf {
    root.join("data/set")
}

fn resume(root: &Path, layout: Layout) -> Result<Appender> {
    let path = dataset_in(root);
    match layout {
        Layout::Part => Appender::resume_part(path, "0", &schema()),
        Layout::Plain if path.join("dataset.json").exists() => Appender::open(path),
        Layout::Plain => Appender::create(path, &schema()),
    }
}

/// What the writer has been told is durable: so many rows, once so many events had happened.
#[derive(Default)]
struct Promises(Vec<(usize, usize)>);

impl Promises {
    fn note(&mut self, appender: &Appender) {
        self.0.push((events_so_far(), appender.committed()));
    }

    fn at(&self, cut: usize) -> Option<usize> {
        self.0.iter().filter(|&&(events, _)| events <= cut).map(|&(_, rows)| rows).max()
    }
}

/// Makes every commit, with a stop on the way that drops some rows which had reached the files.
fn write(root: &Path, layout: Layout, promises: &mut Promises) -> Result<()> {
    let mut appender = commit_each(resume(root, layout)?, &COMMITS[..2], promises)?;
    retry(&mut appender, |appender| append(appender, HUGE - 1..HUGE + 1))?;
    drop(appender);
    finish(root, layout, promises)
}

/// Takes the dataset from wherever it stands to its last commit.
fn finish(root: &Path, layout: Layout, promises: &mut Promises) -> Result<()> {
    commit_each(resume(root, layout)?, &COMMITS, promises).map(drop)
}

fn commit_each(
    mut appender: Appender,
    ends: &[usize],
    promises: &mut Promises,
) -> Result<Appender> {
    promises.note(&appender);
    for &end in ends {
        let start = appender.len();
        if start < end {
            retry(&mut appender, |appender| append(appender, start..start + 1))?;
            retry(&mut appender, |appender| append(appender, start + 1..end))?;
            retry(&mut appender, |appender| appender.commit_with_state(&end.to_string()))?;
            promises.note(&appender);
        }
    }
    Ok(appender)
}

/// Tries a second time, which after a failed sync must be refused.
fn retry(appender: &mut Appender, work: impl Fn(&mut Appender) -> Result<()>) -> Result<()> {
    let Err(error) = work(appender) else { return Ok(()) };
    assert!(error.io_error().is_some_and(|cause| cause.raw_os_error().is_some()), "{error}");
    if error.message().contains("sync") {
        for refused in [append(appender, 0..1), appender.commit()] {
            assert!(refused.unwrap_err().message().contains("earlier commit failed"));
        }
    }
    work(appender)
}

/// Says what is wrong, if the dataset lacks a promised row or shows anything but whole commits.
fn judge(dataset: &Dataset, promised: Option<usize>) -> Result<(), String> {
    let (rows, state) = (dataset.len(), dataset.parts().find_map(|part| part.state));
    let is_commit = (rows == 0 && state.is_none())
        || (COMMITS.contains(&rows) && state == Some(&rows.to_string()));
    match is_intact(dataset) {
        Ok(true) if is_commit && Some(rows) >= promised => Ok(()),
        intact => Err(format!("{rows} rows of {promised:?}, state {state:?}, intact: {intact:?}")),
    }
}

fn inspect(root: &Path, promised: Option<usize>) -> Result<(), String> {
    match Dataset::open_unmapped(dataset_in(root)) {
        Ok(dataset) => judge(&dataset, promised),
        Err(error) if error.kind() == ErrorKind::FileNotFound && promised.is_none() => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}

/// Checks that the dataset is complete, and leaves nothing for repair to do.
fn assert_finished(root: &Path) {
    inspect(root, COMMITS.last().copied()).unwrap();
    let found = verify(&dataset_in(root), &Limits::default(), &Progress::default()).unwrap();
    // Only repair tidies the folder above the parts.
    let mut leftovers = found.leftovers.iter();
    let is_tidy = leftovers.all(|leftover| leftover.path.with_file_name("part-0").is_dir());
    assert!(found.verified == 3 && found.damage.is_empty() && is_tidy, "{found:?}");
}

fn clean_run(layout: Layout) -> (History, Promises) {
    let (root, mut promises) = (scratch(), Promises::default());
    let root = root.path();
    let (written, history) = record(root, Faults::default(), || write(root, layout, &mut promises));
    written.unwrap();
    assert_finished(root);
    (history, promises)
}

#[test]
fn a_power_cut_at_any_moment_leaves_whole_commits() {
    let (after, mut random) = (scratch(), fastrand::Rng::with_seed(1));
    for layout in LAYOUTS {
        let (history, promises) = clean_run(layout);
        assert!(history.events() > 60);
        for cut in 0..=history.events() {
            for round in 0..10 {
                history.crash(cut, &mut random, after.path());
                let verdict = inspect(after.path(), promises.at(cut));
                verdict.unwrap_or_else(|why| panic!("{layout:?}, cut at {cut}: {why}"));
                if round == 0 {
                    finish(after.path(), layout, &mut Promises::default()).unwrap();
                    assert_finished(after.path());
                }
            }
        }
    }
}

#[test]
fn a_power_cut_during_recovery_loses_nothing_either() {
    let (first, second, mut random) = (scratch(), scratch(), fastrand::Rng::with_seed(2));
    let (first, second, mut mended) = (first.path(), second.path(), 0);
    for layout in LAYOUTS {
        let (history, promises) = clean_run(layout);
        for cut in (0..=history.events()).filter(|&cut| promises.at(cut).is_some()) {
            history.crash(cut, &mut random, first);
            let survivors = Dataset::open_unmapped(dataset_in(first)).unwrap().len();
            let ((), recovery) = record(first, Faults::default(), || match cut % 2 {
                0 => drop(resume(first, layout).unwrap()),
                _ => {
                    mended +=
                        repair(&dataset_in(first), &Limits::default()).unwrap().leftovers.len()
                }
            });
            for second_cut in 0..=recovery.events() {
                recovery.crash(second_cut, &mut random, second);
                let verdict = inspect(second, Some(survivors));
                verdict.unwrap_or_else(|why| panic!("{layout:?}, {cut} then {second_cut}: {why}"));
            }
            let found = verify(&dataset_in(second), &Limits::default(), &Progress::default());
            assert!(found.as_ref().unwrap().damage.is_empty(), "{found:?}");
            let mut leftovers = found.unwrap().leftovers.into_iter();
            assert!(leftovers.all(|left| left.kind == super::LeftoverKind::Draft));
        }
    }
    assert!(mended > 20, "only {mended} leftovers were there to be mended");
}

/// A failure that lasts stands for a killed writer, whose unsynced work is still at risk when the
/// next one takes over. The reader beside it therefore sees the folder after every step.
#[cfg(unix)]
#[test]
fn a_failure_at_any_step_is_survived() {
    let (after, mut random) = (scratch(), fastrand::Rng::with_seed(3));
    for (layout, passing, lasting) in
        [(Layout::Plain, libc::ENOSPC, libc::EIO), (Layout::Part, libc::EIO, libc::ENOSPC)]
    {
        for step in 0..clean_run(layout).0.steps() {
            for (code, stay_failed) in [(passing, false), (lasting, true)] {
                let (root, mut promises) = (scratch(), Promises::default());
                let (root, context) = (root.path(), format!("{layout:?}, error {code} at {step}"));
                let faults = Faults { fail: Some((step, code)), stay_failed };
                let (_, history) = record(root, faults, || write(root, layout, &mut promises));
                let failure = history.events();
                inspect(root, promises.at(failure))
                    .unwrap_or_else(|why| panic!("{context}: {why}"));

                let reader = Dataset::open_unmapped(dataset_in(root));
                let (written, history) =
                    history.resume(Faults::default(), || finish(root, layout, &mut promises));
                written.unwrap();
                if let Ok(mut reader) = reader {
                    judge(&reader, None).unwrap();
                    reader.refresh().unwrap();
                    judge(&reader, COMMITS.last().copied()).unwrap();
                }
                assert_finished(root);

                // Just after each promise is when it is least sure to be kept.
                let mut cuts: Vec<_> = promises.0.iter().map(|&(events, _)| events).collect();
                cuts.retain(|&cut| cut > failure);
                for cut in
                    cuts.into_iter().take(2).chain([random.usize(failure..=history.events())])
                {
                    history.crash(cut, &mut random, after.path());
                    let verdict = inspect(after.path(), promises.at(cut));
                    verdict.unwrap_or_else(|why| panic!("{context}, cut at {cut}: {why}"));
                }
            }
        }
    }
}

#[cfg(unix)]
#[test]
fn a_failed_commit_says_whether_readers_see_it() {
    let mut answers = Vec::new();
    for step in 0.. {
        let root = scratch();
        let mut appender = resume(root.path(), Layout::Plain).unwrap();
        append(&mut appender, 0..3).unwrap();
        let faults = Faults { fail: Some((step, libc::EIO)), stay_failed: false };
        let Err(error) = record(root.path(), faults, || appender.commit()).0 else { break };
        let rows = Dataset::open_unmapped(dataset_in(root.path())).unwrap().len();
        assert_eq!(error.is_committed(), rows == 3, "step {step}: {error}");
        answers.push(error.is_committed());
    }
    assert!(answers.contains(&true) && answers.contains(&false));
}

#[cfg(unix)]
#[test]
fn a_reader_running_throughout_sees_only_whole_commits() {
    for step in (0..clean_run(Layout::Part).0.steps()).step_by(3) {
        let root = scratch();
        let root = root.path();
        drop(resume(root, Layout::Part).unwrap());
        #[allow(unsafe_code)]
        // SAFETY: only an appender changes these files.
        let mut reader = unsafe { Dataset::open(dataset_in(root)) }.unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let faults = Faults { fail: Some((step, libc::EIO)), stay_failed: true };
                let write = || write(root, Layout::Part, &mut Promises::default());
                let _may_have_failed = record(root, faults, write);
                finish(root, Layout::Part, &mut Promises::default()).unwrap();
            });
            while !writer.is_finished() {
                let before = reader.clone();
                reader.refresh().unwrap();
                judge(&reader, Some(before.len())).unwrap();
                judge(&before, None).unwrap();
            }
        });
        reader.refresh().unwrap();
        judge(&reader, COMMITS.last().copied()).unwrap();
    }
}

#[test]
fn leaving_out_any_sync_of_a_commit_is_caught() {
    let (root, after, mut promises) = (scratch(), scratch(), Promises::default());
    let (root, mut random) = (root.path(), fastrand::Rng::with_seed(4));
    let mut appender = resume(root, Layout::Plain).unwrap();
    let ((), history) = record(root, Faults::default(), || {
        promises.note(&appender);
        append(&mut appender, 0..COMMITS[1]).unwrap();
        appender.commit_with_state(&COMMITS[1].to_string()).unwrap();
        promises.note(&appender);
    });
    let mut fails = |history: &History| {
        (0..40).any(|_| {
            history.crash(history.events(), &mut random, after.path());
            inspect(after.path(), promises.at(history.events())).is_err()
        })
    };
    assert!(!fails(&history));
    assert_eq!(history.syncs(), 5, "three files, the manifest and the folder");
    for sync in 0..history.syncs() {
        assert!(fails(&history.without_sync(sync)), "sync {sync} was not missed");
    }
}

#[test]
fn a_commit_does_the_same_work_however_many_rows_came_before() {
    let root = scratch();
    let mut appender = resume(root.path(), Layout::Plain).unwrap();
    let steps = [0, 20].map(|batches_before| {
        (0..batches_before).for_each(|_| append(&mut appender, 0..200).unwrap());
        appender.commit().unwrap();
        let commit = || append(&mut appender, 1..2).and_then(|()| appender.commit()).unwrap();
        record(root.path(), Faults::default(), commit).1.steps()
    });
    assert_eq!(steps[0], steps[1]);
}
