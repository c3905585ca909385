//! Power cuts and disk errors at every step of creating, growing and flushing a store.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fastrand::Rng;

use crate::ops::repair;
use crate::storage::simulator::{self, Faults, History, events_so_far, scratch};
use crate::{DType, OpenOptions, Result, StoreMut, Tensor, TensorSpec};

const ENOSPC: i32 = 28;
const STATES_PER_SCENARIO: usize = 600;
const WIDTH: usize = 200;

/// Each tensor's bytes, or `None` if there is no such store.
type Version = Option<BTreeMap<String, Vec<u8>>>;

#[derive(Clone, Copy, Debug)]
enum Step {
    Create(&'static [&'static str]),
    /// Opens a file whose header has no room.
    Open,
    Resize(&'static str, usize),
    Add(&'static str),
    /// Fills a row and flushes it.
    Write(&'static str, usize),
    Close,
}
use Step::{Add, Close, Create, Open, Resize, Write};

type Scenario = (&'static str, &'static [Step]);

const NPY: Scenario = (
    "a.npy",
    &[
        Create(&["data"]),
        Write("data", 1),
        Resize("data", 12),
        Write("data", 11),
        Resize("data", 3),
    ],
);
const TWO_TENSORS: &[Step] = &[
    Create(&["a", "b"]),
    Write("a", 0),
    Write("b", 1),
    Resize("b", 5),
    Write("b", 4),
    Resize("a", 4),
    Add("c"),
    Write("c", 0),
    Resize("a", 1),
    Close,
];
const ONE_FILE: Scenario = ("a.safetensors", TWO_TENSORS);
const FOLDER: Scenario = ("cache", TWO_TENSORS);
const FULL_HEADER: Scenario = ("a.safetensors", &[Open, Write("a", 1), Add("b"), Write("b", 0)]);

fn spec(name: &str) -> TensorSpec {
    TensorSpec::new(name, DType::U32, &[2, WIDTH])
}

fn take(step: Step, path: &Path, store: &mut Option<StoreMut>) -> Result<()> {
    match (step, store.as_mut()) {
        (Create(names), _) => {
            *store = Some(StoreMut::create_unmapped(path, names.iter().copied().map(spec))?);
        }
        (Open, _) => *store = Some(StoreMut::open_unmapped(path)?),
        (Resize(name, rows), Some(store)) => store.resize(name, rows)?,
        (Add(name), Some(store)) => store.add(spec(name))?,
        (Write(name, row), Some(store)) => {
            store.tensor_mut(name)?.select(0, row)?.view_mut::<u32>()?.fill(!(row as u32));
            store.flush_rows(name, row..=row)?;
        }
        (_, _) => *store = None,
    }
    Ok(())
}

/// What a step should make of a version.
fn after(step: Step, version: &Version) -> Version {
    let (mut tensors, row_len) = (version.clone().unwrap_or_default(), WIDTH * 4);
    let zeros = |name: &str| (name.to_owned(), vec![0; 2 * row_len]);
    match step {
        Create(names) => tensors.extend(names.iter().copied().map(zeros)),
        Add(name) => tensors.extend([zeros(name)]),
        Resize(name, rows) => tensors.get_mut(name)?.resize(rows * row_len, 0),
        Write(name, row) => tensors.get_mut(name)?[row * row_len..][..row_len]
            .copy_from_slice(&(!(row as u32)).to_le_bytes().repeat(WIDTH)),
        Open | Close => {}
    }
    Some(tensors)
}

/// Takes no lock, so that it can look beside a store that is open.
fn read(path: &Path) -> Result<Version> {
    let mut options = OpenOptions::new().verify(true);
    options.locking = crate::storage::Locking::Skip;
    if !path.is_file() && !path.join("model.safetensors.index.json").exists() {
        return Ok(None);
    }
    let store = options.open_unmapped(path)?;
    let bytes = |(name, tensor): (&str, Tensor)| Ok((name.into(), tensor.view_bytes()?.to_vec()));
    store.tensors()?.into_iter().map(bytes).collect::<Result<_>>().map(Some)
}

/// A folder to start from, and the versions before and after each step.
fn prepare((target, steps): Scenario) -> (tempfile::TempDir, Vec<Version>) {
    let folder = scratch();
    if let [Open, ..] = steps {
        let header =
            format!(r#"{{"a":{{"dtype":"U32","shape":[2,{WIDTH}],"data_offsets":[0,1600]}}}}"#);
        let file = [&64u64.to_le_bytes(), format!("{header:64}").as_bytes(), &[7; 1600]].concat();
        fs::write(folder.path().join(target), file).unwrap();
    }
    let mut versions = vec![read(&folder.path().join(target)).unwrap()];
    steps.iter().for_each(|&step| versions.push(after(step, versions.last().unwrap())));
    (folder, versions)
}

/// A row that is being written may be any mixture. All else is old or new.
fn is_between(found: &Version, step: Step, old: &Version, new: &Version) -> bool {
    let (Write(..), Some(found), Some(old), Some(new)) = (step, found, old, new) else {
        return found == old || found == new;
    };
    found.keys().eq(old.keys())
        && found.iter().all(|(name, found)| {
            let (old, new) = (&old[name], &new[name]);
            found.len() == old.len() && (0..old.len()).all(|i| [old[i], new[i]].contains(&found[i]))
        })
}

/// Repairs what is at `path`, and checks that it is the same, is tidy, and can grow.
fn check_repairable(path: &Path, version: &Version) -> Result<bool> {
    let folder = if path.is_dir() { path } else { path.parent().unwrap() };
    repair(folder)?;
    let is_sound = |file: fs::DirEntry| match file.path().extension().and_then(|it| it.to_str()) {
        Some("safetensors") => {
            safetensors::SafeTensors::deserialize(&fs::read(file.path()).unwrap()).is_ok()
        }
        extension => matches!(extension, Some("npy" | "json")),
    };
    if read(path)? != *version || !fs::read_dir(folder).unwrap().flatten().all(is_sound) {
        return Ok(false);
    }
    let Some(name) = version.iter().flat_map(BTreeMap::keys).next() else { return Ok(true) };
    let (mut store, mut grown) = (StoreMut::open_unmapped(path)?, version.clone());
    store.resize(name, 13)?;
    grown.iter_mut().for_each(|tensors| tensors.get_mut(name).unwrap().resize(13 * WIDTH * 4, 0));
    Ok(read(path)? == grown)
}

struct Run {
    scenario: Scenario,
    versions: Vec<Version>,
    history: History,
    /// The number of events when each step returned.
    ends: Vec<usize>,
}

impl Run {
    fn of(scenario: Scenario) -> Self {
        let ((folder, versions), mut store) = (prepare(scenario), None);
        let path = folder.path().join(scenario.0);
        let take = |&step| take(step, &path, &mut store).map(|()| events_so_far()).unwrap();
        let work = || scenario.1.iter().map(take).collect();
        let (ends, history) = simulator::record(folder.path(), Faults::default(), work);
        assert_eq!(read(&path).unwrap(), *versions.last().unwrap());
        Self { scenario, versions, history, ends }
    }

    /// Cuts the power all over `history`, and describes the first state that is wrong.
    fn search(&self, history: &History) -> Result<(), String> {
        let (into, mut random) = (scratch(), Rng::with_seed(14));
        let path = into.path().join(self.scenario.0);
        for cut in (0..=history.events()).cycle().take(STATES_PER_SCENARIO) {
            history.crash(cut, &mut random, into.path());
            let done = self.ends.partition_point(|&end| end <= cut);
            let step = self.scenario.1.get(done).copied().unwrap_or(Close);
            let (old, new) =
                (&self.versions[done], &self.versions[(done + 1).min(self.ends.len())]);
            let check =
                |found| Ok(is_between(&found, step, old, new) && check_repairable(&path, &found)?);
            match read(&path).and_then(check) {
                Ok(true) => {}
                outcome => return Err(format!("cut at {cut}, in {step:?}: {outcome:?}")),
            }
        }
        Ok(())
    }
}

/// Fills the disk at each step in turn.
fn fail_every_step(scenario: Scenario) {
    for failing in 0..Run::of(scenario).history.steps() {
        let ((folder, versions), mut store) = (prepare(scenario), None);
        let path = folder.path().join(scenario.0);
        let work = || {
            let mut steps = scenario.1.iter().enumerate();
            steps.find_map(|(done, &step)| Some((done, take(step, &path, &mut store).err()?)))
        };
        let faults = Faults { fail: Some((failing, ENOSPC)), stay_failed: false };
        let (failure, _) = simulator::record(folder.path(), faults, work);
        let found = read(&path).unwrap();
        let is_right = match &failure {
            None => found == *versions.last().unwrap(),
            Some((done, error)) => match (scenario.1[*done], error.is_committed()) {
                (step @ Write(..), _) => {
                    is_between(&found, step, &versions[*done], &versions[done + 1])
                }
                (_, is_committed) => found == versions[done + usize::from(is_committed)],
            },
        };
        assert!(is_right, "step {failing}: {failure:?}");
        drop(store);
        assert!(check_repairable(&path, &read(&path).unwrap()).unwrap(), "step {failing}");
    }
}

macro_rules! scenarios {
    ($($name:ident: $scenario:expr),+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn survives_power_cuts() {
                let run = Run::of($scenario);
                assert_eq!(run.search(&run.history), Ok(()));
            }

            #[test]
            fn survives_a_full_disk() {
                fail_every_step($scenario);
            }
        }
    )+};
}

scenarios!(npy: NPY, one_file: ONE_FILE, folder: FOLDER, full_header: FULL_HEADER);

#[test]
fn the_simulation_notices_a_missing_sync() {
    let run = Run::of(("a.npy", &[Create(&["data"]), Resize("data", 12)]));
    let second_to_last = run.history.syncs() - 2;
    assert!(run.search(&run.history.without_sync(second_to_last)).is_err());
}
