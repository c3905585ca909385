//! Power cuts and disk errors at every step of every kind of commit.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fastrand::Rng;

use crate::ops::repair;
use crate::storage::simulator::{self, Faults, History, scratch};
use crate::{
    DType, Draft, Edit, ErrorKind, OpenOptions, Result, SaveOptions, StoreMut, Tensor, TensorSpec,
};

const EIO: i32 = 5;
const ENOSPC: i32 = 28;

/// Each of the scenarios gets this many, so there are over 10,000 in all.
const STATES_PER_SCENARIO: usize = 800;

/// Everything that a reader can see. `None` if there is no such model.
type Version = Option<(BTreeMap<String, (DType, Vec<usize>, Vec<u8>)>, BTreeMap<String, String>)>;

struct Scenario {
    /// What readers open, within the folder.
    target: &'static str,
    before: fn(&Path) -> Result<()>,
    commit: fn(&Path) -> Result<()>,
}

fn noise(seed: u64, shape: &[usize]) -> Tensor {
    let mut random = Rng::with_seed(seed);
    Tensor::from_vec((0..shape.iter().product()).map(|_| random.f32()).collect(), shape).unwrap()
}

fn model(seed: u64) -> [(&'static str, Tensor); 3] {
    [("a", noise(seed, &[6, 64])), ("b", noise(seed + 1, &[300])), ("c", noise(seed + 2, &[4, 64]))]
}

fn one_file(path: &Path) -> Result<()> {
    crate::save(path, model(0))
}

fn in_shards(path: &Path) -> Result<()> {
    SaveOptions::new().max_shard_size(1600).save(path, model(0))
}

fn edit(mut edit: Edit<'_>, change: impl FnOnce(&mut Edit<'_>) -> Result<()>) -> Result<()> {
    change(&mut edit)?;
    edit.commit()
}

fn many_changes(edit: &mut Edit<'_>) -> Result<()> {
    edit.overwrite("a", &[1], noise(10, &[4, 64]))?;
    edit.rename("b", "renamed")?;
    edit.append("c", noise(11, &[3, 64]))?;
    edit.set("added", noise(12, &[200]));
    edit.set_metadata("note", "edited")
}

const SAFETENSORS: &str = "model.safetensors";

const IN_PLACE: Scenario = Scenario {
    target: SAFETENSORS,
    before: one_file,
    commit: |path| edit(Edit::open_in_place(path)?, many_changes),
};

const REPLACEMENT: Scenario = Scenario {
    target: SAFETENSORS,
    before: one_file,
    commit: |path| edit(Edit::open(path)?, many_changes),
};

const MANY_SHARDS: Scenario = Scenario { before: in_shards, ..REPLACEMENT };

/// Runs `work` where there are neither hard links nor files without names.
fn without_links<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(unix)]
    let work = || crate::storage::injection::on(crate::storage::injection::Mount::Smb, work);
    work()
}

macro_rules! scenarios {
    ($($name:ident: $scenario:expr,)+) => {
        const ALL: &[Scenario] = &[$($scenario),+];
        $(mod $name {
            use super::*;

            #[test]
            fn survives_power_cuts() {
                let run = Run::of(&$scenario);
                assert_eq!(run.search(&run.history, STATES_PER_SCENARIO), Ok(()));
            }

            #[test]
            fn survives_disk_errors() {
                fail_every_step(&$scenario);
            }
        })+
    };
}

scenarios! {
    in_place_growing: IN_PLACE,
    in_place_shrinking: Scenario {
        commit: |path| edit(Edit::open_in_place(path)?, |edit| edit.remove("a")),
        ..IN_PLACE
    },
    in_place_same_length: Scenario {
        commit: |path| edit(Edit::open_in_place(path)?, |edit| edit.map("a", |_, rows: &mut [f32]| {
            rows.fill(1.0);
            Ok(())
        })),
        ..IN_PLACE
    },
    replacing_safetensors: REPLACEMENT,
    replacing_gguf: Scenario { target: "model.gguf", ..REPLACEMENT },
    replacing_npy: Scenario {
        target: "data.npy",
        before: |path| crate::save(path, [("data", noise(0, &[6, 64]))]),
        commit: |path| edit(Edit::open(path)?, |edit| edit.append("data", noise(1, &[2, 64]))),
    },
    replacing_one_shard: Scenario {
        commit: |path| edit(Edit::open(path)?, |edit| edit.overwrite("b", &[], noise(9, &[300]))),
        ..MANY_SHARDS
    },
    replacing_many_shards: MANY_SHARDS,
    dropping_a_shard: Scenario {
        commit: |path| edit(Edit::open(path)?, |edit| edit.remove("a")),
        ..MANY_SHARDS
    },
    copying_shards_to_their_usual_names: Scenario {
        commit: |path| without_links(|| (MANY_SHARDS.commit)(path)),
        ..MANY_SHARDS
    },
    saving_anew: Scenario { target: SAFETENSORS, before: |_| Ok(()), commit: one_file },
    saving_shards_over_a_file: Scenario {
        target: SAFETENSORS,
        before: |path| crate::save(path, model(20)),
        commit: in_shards,
    },
    saving_shards_again: Scenario {
        commit: |path| SaveOptions::new().max_shard_size(3000).save(path, model(30)),
        ..MANY_SHARDS
    },
    committing_elsewhere: Scenario {
        target: SAFETENSORS,
        before: |path| crate::save(path.with_file_name("source.npz"), model(0)),
        commit: |path| Edit::open(path.with_file_name("source.npz"))?.commit_to(path),
    },
    finishing_a_draft: Scenario {
        commit: |path| {
            let mut draft = Draft::create_unmapped(path, [TensorSpec::new("d", DType::U8, &[2000])])?;
            draft.tensor_mut("d")?.view_mut::<u8>()?.fill(7);
            draft.finish()
        },
        ..REPLACEMENT
    },
}

const _: () = assert!(ALL.len() * STATES_PER_SCENARIO >= 10_000);

/// The search has teeth: without any one of these syncs, it finds a state that breaks a promise.
#[test]
fn every_sync_that_the_protocols_need_is_missed_when_left_out() {
    let needed_syncs = |scenario| {
        let run = Run::of(scenario);
        let is_needed = |sync| run.search(&run.history.without_sync(sync), 400).is_err();
        (0..run.history.syncs()).map(is_needed).collect::<Vec<_>>()
    };
    // The trailer, the journal, the changes themselves, and the cut.
    assert_eq!(needed_syncs(&IN_PLACE), [true; 4]);
    // The new file, and its folder.
    assert_eq!(needed_syncs(&REPLACEMENT), [true; 2]);
    // The list and its folder; three shards and the index; the folder before the index is renamed,
    // after that, and after the old shards are removed.
    let many_shards = needed_syncs(&MANY_SHARDS);
    assert_eq!(many_shards[..8], [true; 8]);
    // That last one is needed only if no renaming follows. The renaming syncs its own list and its
    // folder, the index, and the folder at the same three points.
    assert_eq!(many_shards[9..], [true; 6]);
}

#[test]
fn recovery_syncs_a_journal_that_a_killed_writer_left_in_the_cache() {
    let (folder, crashed) = (scratch(), scratch());
    let (run, path) = (Run::of(&IN_PLACE), folder.path().join(SAFETENSORS));
    let random = &mut Rng::with_seed(1);
    for step in 0..run.history.steps() {
        one_file(&path).unwrap();
        let killed = Faults { fail: Some((step, EIO)), stay_failed: true };
        let (_, history) = simulator::record(folder.path(), killed, || (IN_PLACE.commit)(&path));
        let (first_cut, reopen) = (history.events(), || StoreMut::open_unmapped(&path).map(drop));
        let (reopened, history) = history.resume(Faults::default(), reopen);
        reopened.unwrap();
        for cut in (first_cut..=history.events()).flat_map(|cut| [cut; 6]) {
            history.crash(cut, random, crashed.path());
            run.whole_version(&crashed.path().join(SAFETENSORS)).unwrap();
        }
    }
}

#[test]
fn a_checksum_is_unknown_on_disk_before_its_tensor_changes() {
    let (folder, crashed) = (scratch(), scratch());
    let path = folder.path().join(SAFETENSORS);
    one_file(&path).unwrap();
    let (written, history) = simulator::record(folder.path(), Faults::default(), || {
        let mut store = StoreMut::open_unmapped(&path)?;
        store.tensor_mut("a")?.view_mut::<f32>()?.fill(1.0);
        store.close()
    });
    written.unwrap();
    let never_looks_damaged = |history: &History| {
        let random = &mut Rng::with_seed(2);
        (0..=history.events()).flat_map(|cut| [cut; 30]).all(|cut| {
            history.crash(cut, random, crashed.path());
            read(&crashed.path().join(SAFETENSORS)).is_ok()
        })
    };
    assert!(never_looks_damaged(&history));
    assert!(!never_looks_damaged(&history.without_sync(0)));
}

#[test]
fn after_a_failed_sync_a_writer_refuses_further_work() {
    let folder = scratch();
    let path = folder.path().join("data.npy");
    crate::save(&path, [("data", noise(0, &[8]))]).unwrap();
    let mut store = StoreMut::open_unmapped(&path).unwrap();
    store.tensor_mut("data").unwrap().copy_from(&noise(1, &[8])).unwrap();
    // Step 0 writes the copy back, and step 1 syncs it.
    let faults = Faults { fail: Some((1, EIO)), stay_failed: false };
    let (flushed, _) = simulator::record(folder.path(), faults, || store.flush());
    assert!(flushed.unwrap_err().to_string().contains("cannot sync"));
    assert!(store.flush().unwrap_err().to_string().contains("an earlier sync failed"));
    assert!(store.tensor_mut("data").unwrap_err().to_string().contains("an earlier sync failed"));
}

fn fail_every_step(scenario: &Scenario) {
    let (run, crashed, random) = (Run::of(scenario), scratch(), &mut Rng::with_seed(3));
    for step in 0..run.history.steps() {
        for (code, stay_failed) in [(ENOSPC, false), (EIO, false), (EIO, true)] {
            let folder = scratch();
            let path = folder.path().join(scenario.target);
            (scenario.before)(&path).unwrap();
            let faults = Faults { fail: Some((step, code)), stay_failed };
            let (outcome, history) =
                simulator::record(folder.path(), faults, || (scenario.commit)(&path));
            if let Err(error) = &outcome {
                assert_eq!(error.io_error().and_then(|e| e.raw_os_error()), Some(code), "{error}");
                let is_new = read(&path).unwrap() == run.new;
                assert_eq!(error.is_committed(), is_new, "{faults:?} gave {error}");
                assert_eq!(error.to_string().contains("is committed"), is_new, "{error}");
            }
            history.crash(history.events(), random, crashed.path());
            for folder in [folder.path(), crashed.path()] {
                let checked = run.check(folder, outcome.is_ok(), random);
                assert_eq!(checked, Ok(()), "{faults:?} gave {outcome:?}");
            }
        }
    }
}

/// A commit that ran undisturbed, and the versions on either side of it.
struct Run {
    target: &'static str,
    old: Version,
    new: Version,
    history: History,
    recovering: tempfile::TempDir,
}

impl Run {
    fn of(scenario: &Scenario) -> Self {
        let folder = scratch();
        let path = folder.path().join(scenario.target);
        (scenario.before)(&path).unwrap();
        let old = read(&path).unwrap();
        let (outcome, history) =
            simulator::record(folder.path(), Faults::default(), || (scenario.commit)(&path));
        outcome.unwrap();
        let new = read(&path).unwrap();
        assert!(new.is_some() && new != old);
        assert_eq!(leftovers(&path), [""; 0]);
        Self { target: scenario.target, old, new, history, recovering: scratch() }
    }

    /// Cuts the power before each event and after the last, until `states` have been checked.
    fn search(&self, history: &History, states: usize) -> Result<(), String> {
        let (crashed, cuts) = (scratch(), history.events() + 1);
        assert!(states >= 4 * cuts);
        (0..states).try_for_each(|seed| {
            let (cut, random) = (seed % cuts, &mut Rng::with_seed(seed as u64));
            history.crash(cut, random, crashed.path());
            let checked = self.check(crashed.path(), cut == history.events(), random);
            checked.map_err(|fault| format!("seed {seed}, cut {cut} of {cuts}: {fault}"))
        })
    }

    /// Holds a folder to every promise, then repairs it, with another cut on the way.
    fn check(&self, folder: &Path, has_returned: bool, random: &mut Rng) -> Result<(), String> {
        let path = &folder.join(self.target);
        let found = self.whole_version(path)?;
        ensure(!has_returned || found == self.new, "a commit that returned was lost")?;
        let stock = read_with_stock_library(path);
        let tensors = |version: &Version| version.as_ref().map(|(tensors, _)| tensors.clone());
        let bytes_only =
            tensors(&found).map(|all| all.into_iter().map(|(name, t)| (name, t.2)).collect());
        ensure(stock.is_none() || stock == bytes_only, "the stock library read another version")?;
        let stock_must_read = self.target == SAFETENSORS && path.exists();
        ensure(
            stock.is_some() || !(has_returned && stock_must_read),
            "the stock library refuses it",
        )?;

        let (repaired, recovery) = simulator::record(folder, Faults::default(), || repair(folder));
        repaired.map_err(|error| format!("repair failed: {error}"))?;
        ensure(self.whole_version(path)? == found, "repair changed the version")?;
        ensure(
            !stock_must_read || read_with_stock_library(path) == bytes_only,
            "repair left a tail",
        )?;
        ensure(leftovers(path).is_empty(), "repair left files behind")?;
        if recovery.events() > 0 {
            recovery.crash(random.usize(..=recovery.events()), random, self.recovering.path());
            let again = self.whole_version(&self.recovering.path().join(self.target))?;
            ensure(again == found, "a cut during recovery changed the version")?;
        }
        Ok(())
    }

    fn whole_version(&self, path: &Path) -> Result<Version, String> {
        let found = read(path).map_err(|error| error.to_string())?;
        ensure(found == self.old || found == self.new, "it is neither old nor new").map(|()| found)
    }
}

fn ensure(holds: bool, fault: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

fn index_of(path: &Path) -> std::path::PathBuf {
    crate::model::names::index_beside(path)
}

fn read(path: &Path) -> Result<Version> {
    let store = match OpenOptions::new().verify(true).open_unmapped(path) {
        Err(error) if error.kind() == ErrorKind::FileNotFound && !index_of(path).exists() => {
            return Ok(None);
        }
        store => store?,
    };
    let mut tensors = BTreeMap::new();
    for (name, tensor) in store.tensors()? {
        tensors.insert(
            name.to_owned(),
            (tensor.dtype(), tensor.shape().to_vec(), tensor.view_bytes()?.to_vec()),
        );
    }
    let metadata = store.metadata().iter().map(|(key, value)| (key.to_owned(), value.to_string()));
    Ok(Some((tensors, metadata.collect())))
}

fn read_with_stock_library(path: &Path) -> Option<BTreeMap<String, Vec<u8>>> {
    let bytes = fs::read(path).ok()?;
    let file = safetensors::SafeTensors::deserialize(&bytes).ok()?;
    Some(file.iter().map(|(name, tensor)| (name.to_owned(), tensor.data().to_vec())).collect())
}

/// The files beside `path` that are hidden, or are shards that are tagged or not in its index.
fn leftovers(path: &Path) -> Vec<String> {
    let index = fs::read_to_string(index_of(path)).unwrap_or_default();
    let is_stray = |shard: &String| shard.matches('.').count() > 1 || !index.contains(shard);
    let names = fs::read_dir(path.parent().unwrap()).unwrap();
    let names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names
        .filter(|name| name.starts_with('.') || (name.contains("-of-") && is_stray(name)))
        .collect()
}

/// Writers under the locking rules of network mounts, where each thread is a machine of its own.
#[cfg(unix)]
mod network {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;

    use super::*;
    use crate::storage::Replacement;
    use crate::storage::injection::{Mount, on};

    #[test]
    fn every_kind_of_commit_works() {
        for mount in [Mount::Smb, Mount::Nfs] {
            for scenario in ALL {
                let folder = scratch();
                let path = &folder.path().join(scenario.target);
                on(mount, || (scenario.before)(path).and_then(|()| (scenario.commit)(path)))
                    .unwrap();
                assert!(read(path).unwrap() == Run::of(scenario).new);
                assert_eq!(leftovers(path), [""; 0]);
            }
        }
    }

    #[test]
    fn repair_clears_leftovers_and_spares_a_live_writers() {
        for mount in [Mount::Smb, Mount::Nfs] {
            let folder = scratch();
            let (path, dead) = (folder.path().join(SAFETENSORS), ".tensorfile-0123456789ab");
            let orphan = "model-00001-of-00002.safetensors";
            let list = serde_json::json!({"version": 1, "files": [orphan]}).to_string();
            for name in [format!("{dead}.tmp"), format!("{dead}.shards"), orphan.to_owned()] {
                fs::write(folder.path().join(name), &list).unwrap();
            }
            on(mount, || {
                let live = crate::Writer::create(&path, []).unwrap();
                assert_eq!(repair(folder.path()).unwrap().len(), 3);
                live.finish().unwrap();
            });
            assert_eq!(leftovers(&path), [""; 0]);
        }
    }

    #[test]
    fn repair_never_removes_a_file_that_is_about_to_be_locked() {
        let (folder, done) = (scratch(), AtomicBool::new(false));
        let path = folder.path().join("file");
        let replace = |_| Replacement::begin(&path)?.stage()?.commit_if(|| Ok(()));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap());
                    for file in files.filter(|file| Replacement::is_temporary(&file.file_name())) {
                        crate::storage::Temporary::remove_if_abandoned(&file.path()).unwrap();
                    }
                }
            });
            let replaced = on(Mount::Nfs, || (0..3000).try_for_each(replace));
            done.store(true, Ordering::Relaxed);
            replaced.unwrap();
        });
    }

    #[test]
    fn of_two_racing_edits_one_commits_and_the_model_stays_whole() {
        let folder = scratch();
        let (path, both_open) = (&folder.path().join(SAFETENSORS), &Barrier::new(2));
        in_shards(path).unwrap();
        for round in 1..100 {
            let race = move |name| {
                edit(Edit::open(path)?, |edit| {
                    edit.set(name, noise(0, &[round]));
                    both_open.wait();
                    Ok(())
                })
            };
            let outcomes = thread::scope(|scope| {
                let start = |name| scope.spawn(move || on(Mount::Nfs, || race(name)));
                ["a", "b"].map(start).map(|editor| editor.join().unwrap())
            });
            let (tensors, _) = read(path).unwrap().unwrap();
            let is_new = ["a", "b"].map(|name| tensors[name].1 == [round]);
            assert_eq!(outcomes.each_ref().map(Result::is_ok), is_new);
            assert!(is_new[0] != is_new[1], "{outcomes:?}");
            assert_eq!(leftovers(path), [""; 0]);
        }
    }
}
