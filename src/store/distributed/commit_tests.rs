//! Power cuts, kills and disk errors at every step of a commit, and saves that race.

use std::fs;
use std::path::Path;

use super::commit::names_in;
use super::{Commit, shard_writer};
use crate::error::{ErrorKind, Result};
use crate::format::distributed::manifest::{MANIFEST, SHARD_ID, is_shard_name, shard_name};
use crate::ops::repair;
use crate::storage::simulator::{Faults, History, record, scratch};
use crate::tree::{Map, Tree};
use crate::{DType, SaveOptions, Store, Tensor, TensorSpec};

const ROWS: usize = 6;

/// What a folder has before a save, and on how many ranks that save then runs.
type Scenario = (fn(&Path), usize);

const SCENARIOS: [Scenario; 6] = [
    (|_| {}, 2),
    (|folder| save(folder, 1, 1).unwrap(), 1),
    (|folder| save(folder, 1, 3).unwrap(), 2),
    (|folder| save(folder, 1, 2).unwrap(), 3),
    (|folder| save_as_torch(folder, 1, 3), 2),
    (save_natively, 2),
];

fn write_shards(folder: &Path, step: u8, ranks: usize) -> Result<Vec<Vec<String>>> {
    let rows = ROWS / ranks;
    let write = |rank| {
        let chunk = (TensorSpec::new("w", DType::U8, &[rows]), vec![rank * rows]);
        let (id, mut writer) = shard_writer(folder, [chunk])?;
        writer.write("w", &Tensor::from_vec(vec![step; rows], &[rows])?)?;
        // Whatever became of the file, nothing is committed yet.
        writer.finish().map(|()| vec![id]).map_err(crate::Error::undone)
    };
    (0..ranks).map(write).collect()
}

fn finish(commit: Commit, ranks: &[Vec<String>], step: u8) -> Result<()> {
    commit.finish(ranks, [("w", [ROWS])], Map::from_iter([("step", step)]), Tree::None)
}

fn save(folder: &Path, step: u8, ranks: usize) -> Result<()> {
    let commit = Commit::begin(folder)?;
    finish(commit, &write_shards(folder, step, ranks)?, step)
}

fn save_as_torch(folder: &Path, step: u8, ranks: usize) {
    let rows = ROWS / ranks;
    for rank in 0..ranks {
        let sharding = format!(r#"{{"w":{{"saved_offsets":[{}]}}}}"#, rank * rows);
        let options =
            SaveOptions::new().metadata([("DCP_SHARDING_INFO", sharding)].into_iter().collect());
        let chunk = Tensor::from_vec(vec![step; rows], &[rows]).unwrap();
        options.save(folder.join(shard_name(rank, 0, 1)), [("w", chunk)]).unwrap();
    }
}

/// Torch wrote these, with ones in `w`.
fn save_natively(folder: &Path) {
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/fixtures/checkpoint-native");
    for name in names_in(&fixture).unwrap() {
        fs::copy(fixture.join(&name), folder.join(name)).unwrap();
    }
}

/// The step of the folder's checkpoint, which must be whole, or `None` if it has none.
fn step_in(folder: &Path) -> Result<Option<u8>> {
    let store = match Store::open_unmapped(folder) {
        Err(error) if error.message().contains("holds no model") => return Ok(None),
        store => store?,
    };
    let rows = store.tensor("w")?.to_vec::<u8>()?;
    let step = store.metadata().get("step").map_or(Some(1), |step| step.as_u64());
    let is_whole = rows == [rows[0]; ROWS] && step == Some(rows[0].into());
    is_whole.then_some(Some(rows[0])).ok_or_else(|| crate::error::error!(Damaged, "it is mixed"))
}

/// Whether a reader that takes every safetensors file, as torch's does, fails or gets one save.
fn is_safe_for_torch(folder: &Path) -> bool {
    let names = names_in(folder).unwrap().into_iter().filter(|name| name.ends_with(".safetensors"));
    let rows = names.map(|name| {
        Store::from_bytes(fs::read(folder.join(name)).unwrap())?.tensor("w")?.to_vec::<u8>()
    });
    let Ok(rows) = rows.collect::<Result<Vec<_>>>().map(|rows| rows.concat()) else { return true };
    rows.is_empty() || rows == [rows[0]; ROWS]
}

fn is_tidy(folder: &Path) -> bool {
    let names = names_in(folder).unwrap();
    let others = names.iter().filter(|name| !is_shard_name(name) && *name != MANIFEST);
    others.eq(["notes.txt"]) && is_safe_for_torch(folder)
}

fn run(
    (before, ranks): Scenario,
    faults: Faults,
) -> (tempfile::TempDir, Option<u8>, Result<()>, History) {
    let folder = scratch();
    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    before(folder.path());
    let old = step_in(folder.path()).unwrap();
    let (outcome, history) = record(folder.path(), faults, || save(folder.path(), 2, ranks));
    (folder, old, outcome, history)
}

fn survives_every_cut(history: &History, old: Option<u8>, tries: usize) -> bool {
    let (crashed, random) = (scratch(), &mut fastrand::Rng::with_seed(7));
    let folder = crashed.path();
    (0..=history.events()).flat_map(|cut| vec![cut; tries]).all(|cut| {
        history.crash(cut, random, folder);
        let Ok(found) = step_in(folder) else { return false };
        (found == Some(2) || (found == old && cut < history.events())) && is_safe_for_torch(folder)
    })
}

#[test]
fn a_power_cut_leaves_the_old_checkpoint_or_the_new() {
    for scenario in SCENARIOS {
        let (folder, old, outcome, history) = run(scenario, Faults::default());
        outcome.unwrap();
        assert!(is_tidy(folder.path()));
        assert!(survives_every_cut(&history, old, 8));
    }
}

#[test]
fn the_power_cuts_notice_a_missing_sync() {
    let (_folder, old, _, history) = run(SCENARIOS[2], Faults::default());
    let is_needed = |sync: &usize| !survives_every_cut(&history.without_sync(*sync), old, 6);
    assert!((0..history.syncs()).rev().filter(is_needed).nth(2).is_some());
}

#[test]
fn after_a_kill_or_an_error_a_repair_or_a_save_clears_up() {
    for (scenario, stay_failed) in SCENARIOS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        for step in 0..run(scenario, Faults::default()).3.steps() {
            let faults = Faults { fail: Some((step, 5)), stay_failed };
            let (scratch, old, outcome, history) = run(scenario, faults);
            let (folder, context) = (scratch.path(), format!("{faults:?}: {outcome:?}"));
            let is_new = outcome.as_ref().err().is_none_or(crate::Error::is_committed);
            let expected = if is_new { Some(2) } else { old };
            assert_eq!(step_in(folder).unwrap(), expected, "{context}");

            if stay_failed {
                let (repaired, history) = history.resume(Faults::default(), || repair(folder));
                repaired.unwrap();
                assert_eq!(step_in(folder).unwrap(), expected, "{context}");
                assert!(!is_new || is_tidy(folder), "{context}");
                let (crashed, random) =
                    (self::scratch(), &mut fastrand::Rng::with_seed(step as u64));
                for cut in history.events().saturating_sub(12)..history.events() {
                    history.crash(cut, random, crashed.path());
                    assert!(
                        [old, Some(2)].contains(&step_in(crashed.path()).unwrap()),
                        "{context}"
                    );
                }
            }
            save(folder, 3, 2).unwrap();
            assert!(step_in(folder).unwrap() == Some(3) && is_tidy(folder), "{context}");
        }
    }
}

#[test]
fn a_repair_leaves_a_live_save_alone() {
    let folder = scratch();
    let commit = Commit::begin(&folder).unwrap();
    let ranks = write_shards(folder.path(), 1, 2).unwrap();
    assert_eq!(repair(&folder).unwrap(), []);
    finish(commit, &ranks, 1).unwrap();
}

#[test]
fn a_save_that_is_overtaken_fails_and_changes_nothing() {
    let folder = scratch();
    let commit = Commit::begin(&folder).unwrap();
    let ranks = write_shards(folder.path(), 1, 3).unwrap();
    save(folder.path(), 2, 2).unwrap();
    assert_eq!(finish(commit, &ranks, 1).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(step_in(folder.path()).unwrap(), Some(2));
}

#[test]
fn readers_get_whole_checkpoints_while_saves_race() {
    let scratch = scratch();
    let folder = scratch.path();
    save(folder, 1, 2).unwrap();
    std::thread::scope(|scope| {
        // A save may be cancelled by the other.
        let saves =
            |ranks| move || (2..60).filter(|&step| save(folder, step, ranks).is_ok()).count();
        let writers = [scope.spawn(saves(2)), scope.spawn(saves(3))];
        while !writers.iter().all(|writer| writer.is_finished()) {
            assert!(step_in(folder).unwrap().is_some());
        }
        assert!(writers.into_iter().map(|writer| writer.join().unwrap()).sum::<usize>() > 0);
    });
    assert!(step_in(folder).unwrap().is_some() && is_safe_for_torch(folder));
}

#[test]
fn a_checkpoint_with_a_hole_replaces_nothing() {
    let folder = scratch();
    save(folder.path(), 1, 2).unwrap();
    let before = names_in(folder.path()).unwrap();
    let commit = Commit::begin(&folder).unwrap();
    let ranks = write_shards(folder.path(), 2, 3).unwrap();
    assert_eq!(finish(commit, &ranks[..2], 2).unwrap_err().tensor_name(), Some("w"));
    assert_eq!(step_in(folder.path()).unwrap(), Some(1));
    assert_eq!(names_in(folder.path()).unwrap(), before);
}

#[test]
fn torchs_later_save_wins_or_is_an_error_but_is_never_passed_over() {
    for (ranks, is_whole) in [(1, false), (2, true), (3, true)] {
        let folder = scratch();
        save(folder.path(), 2, 2).unwrap();
        save_as_torch(folder.path(), 1, ranks);
        let found = step_in(folder.path()).map_err(|error| error.kind());
        assert_eq!(found, if is_whole { Ok(Some(1)) } else { Err(ErrorKind::Conflict) });
    }
    let folder = scratch();
    save(folder.path(), 2, 2).unwrap();
    assert!(Store::open_unmapped(folder.path()).unwrap().metadata().get(SHARD_ID).is_none());
    save_natively(folder.path());
    assert_eq!(step_in(folder.path()).unwrap(), Some(1));
}
