//! What a write does to the folder around the weights: it makes it, copies side files into it, and
//! keeps its `config.json` true.
//!
//! New files come before the weights, and go again if those fail. A config that is there already
//! describes the old weights, so it is replaced only after the commit.

use std::fs;
use std::path::{Path, PathBuf};

use super::warn::{Warn, few};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::model::config::{CONFIG, Config, ConfigChanges};
use crate::model::side_files::SideFiles;
use crate::storage::remote::Wanted;
use crate::storage::{Buffer, Replacement, Staged, disk, folder_of};

/// Changes to a folder that wait on a commit. Dropping it undoes them.
pub(crate) struct FolderUpdate {
    folder: PathBuf,
    /// The files and folders that we made, in order.
    made: Vec<PathBuf>,
    config: Option<Staged>,
}

impl FolderUpdate {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), made: Vec::new(), config: None }
    }

    /// Makes a folder and those above it, durably.
    pub fn create_folder(&mut self, folder: &Path) -> Result<()> {
        if folder.is_dir() {
            return Ok(());
        }
        folder.parent().map(|parent| self.create_folder(parent)).transpose()?;
        disk::create_folder(folder).or_else(|error| folder.is_dir().then_some(()).ok_or(error))?;
        self.made.push(folder.to_owned());
        disk::sync_folder(folder_of(folder))
    }

    /// Copies those of the side files in `from` that the folder lacks. A config gets its `changes`.
    pub fn copy(
        &mut self,
        from: &Path,
        side: &SideFiles,
        changes: &ConfigChanges,
        warn: &mut Warn<'_>,
    ) -> Result<()> {
        let lacked = side.left_out.iter().filter(|name| !self.folder.join(name).exists());
        if let Some(names) = few(lacked.filter_map(|name| name.to_str())) {
            warn.loss(format!("not copied, for being large or holding other weights: {names}"));
        }
        if side.are_guessed {
            let from = from.display();
            warn.loss(format!(
                "{from} cannot be listed, so only side files with usual names are copied"
            ));
        }
        for name in &side.files {
            let (source, target) = (from.join(name), self.folder.join(name));
            if target.symlink_metadata().is_ok() {
                continue;
            }
            self.create_folder(folder_of(&target))?;
            let config = (name == CONFIG).then(|| Config::read_in(&side.file_system, &source));
            let config = config.transpose()?.flatten().and_then(|config| config.changed(changes));
            let copy = Replacement::begin(&target)?.fill(|copy| match config {
                Some(text) => copy.write_at(0, text.as_bytes()),
                None => {
                    let file = side.file_system.open(&source)?;
                    let all = 0..file.reader()?.len();
                    let _held = Wanted::of(|wanted| wanted.add(&file, all.clone())).fetch()?;
                    match &file {
                        Buffer::File(file) => copy.copy_from(file, all, 0),
                        _ => copy.write_from(file.reader()?, all, 0),
                    }
                }
            })?;
            let installed = copy.commit_if(|| match target.symlink_metadata() {
                Ok(_) => bail!(Conflict, "another writer is saving the same model"),
                Err(_) => Ok(()),
            });
            if installed.as_ref().err().is_none_or(Error::is_committed) {
                self.made.push(target);
            }
            installed.map_err(Error::undone)?;
        }
        Ok(())
    }

    /// Writes and syncs the config's next version, if it needs one.
    pub fn stage_config(&mut self, changes: &ConfigChanges, warn: &mut Warn<'_>) -> Result<()> {
        let path = self.folder.join(CONFIG);
        if *changes == ConfigChanges::default() || !path.exists() {
            return Ok(());
        }
        let mut leave = |reason: &str| {
            warn.other(format!("{} no longer matches the weights: {reason}", path.display()));
            Ok(())
        };
        let Some(config) = Config::read(&path) else { return leave("it is no JSON object") };
        let Some(text) = config.changed(changes) else { return Ok(()) };
        // What a link leads to describes other weights, such as the source's.
        let next = match Replacement::over_link(&path) {
            Err(error) if error.kind() == ErrorKind::ReadOnly => return leave(error.message()),
            next => next?,
        };
        self.config = Some(next.fill(|file| file.write_at(0, text.as_bytes()))?);
        Ok(())
    }

    /// Completes the changes or undoes them, as the `outcome` of the weights' commit decides.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        if outcome.as_ref().err().is_none_or(Error::is_committed) {
            self.made.clear();
        }
        // Unless the weights are durable, a crash could leave the old ones under the new config.
        let stale = |error: Error| match self.config.is_some() && error.is_committed() {
            true => error.undone().committed_as("the change is committed to the weights alone"),
            false => error,
        };
        outcome.map_err(stale)?;
        let updated = self.config.take().map_or(Ok(()), |config| config.commit_if(|| Ok(())));
        updated.map_err(Error::after_commit)
    }
}

impl Drop for FolderUpdate {
    fn drop(&mut self) {
        self.config = None;
        for path in self.made.iter().rev() {
            let _harmless_if_left = match path.is_dir() {
                true => fs::remove_dir(path).is_ok(),
                false => disk::remove(path).is_ok(),
            };
        }
    }
}

/// Power cuts and disk errors at every step of a commit that changes `config.json`.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{ConvertOptions, convert};
    use crate::storage::simulator::{Faults, History, record, scratch};
    use crate::{DType, Edit, Store, Tensor};

    const OLD: &str = r#"{"dtype": "float32", "vocab_size": 200}"#;

    /// What a commit does under a root that has a model in `old`, and the folder that it writes.
    type Scenario = (fn(&Path) -> Result<()>, &'static str);

    const SCENARIOS: [Scenario; 5] = [
        (|root| halve(root, "old", u64::MAX), "old"),
        (|root| halve(root, "old", 400), "old"),
        (|root| halve(root, "new/half", u64::MAX), "new/half"),
        (|root| grow(Edit::open(root.join("old"))?), "old"),
        (|root| grow(Edit::open_in_place(root.join("old"))?), "old"),
    ];

    fn rows(count: usize) -> Tensor {
        Tensor::from_vec(vec![1f32; count], &[count]).unwrap()
    }

    fn halve(root: &Path, to: &str, shard: u64) -> Result<()> {
        let options = ConvertOptions::new().float_dtype(DType::F16).max_shard_size(shard);
        convert(&Store::open_unmapped(root.join("old"))?, root.join(to), &options, |_| {})
    }

    fn grow(mut edit: Edit<'_>) -> Result<()> {
        edit.append("wte.weight", rows(8))?;
        edit.commit()
    }

    fn run((commit, _): Scenario, faults: Faults) -> (tempfile::TempDir, Result<()>, History) {
        let root = scratch();
        let old = root.path().join("old");
        fs::create_dir(&old).unwrap();
        fs::write(old.join(CONFIG), OLD).unwrap();
        crate::save(old.join("model.safetensors"), [("a", rows(9)), ("wte.weight", rows(200))])
            .unwrap();
        let (outcome, history) = record(root.path(), faults, || commit(root.path()));
        (root, outcome, history)
    }

    /// The config that the weights in `folder` call for, and the one that is there.
    fn configs(folder: &Path) -> (Option<String>, Option<String>) {
        let wanted = Store::open_unmapped(folder).ok().map(|store| {
            let spec = store.spec("wte.weight").unwrap();
            let text = OLD.replace("200", &spec.shape[0].to_string());
            if spec.dtype == DType::F16 { text.replace("32", "16") } else { text }
        });
        (wanted, fs::read_to_string(folder.join(CONFIG)).ok())
    }

    fn survives_every_cut(history: &History, folder: &str, new: &Option<String>) -> bool {
        let (crashed, random) = (scratch(), &mut fastrand::Rng::with_seed(5));
        (0..=history.events()).flat_map(|cut| [cut; 16]).all(|cut| {
            history.crash(cut, random, crashed.path());
            let (wanted, found) = configs(&crashed.path().join(folder));
            match folder {
                _ if cut == history.events() => (&wanted, &found) == (new, new),
                // The config may lag behind the weights, but is never ahead of them, nor torn.
                "old" => wanted.is_some() && (found == wanted || found.as_deref() == Some(OLD)),
                _ => found == *new || (wanted.is_none() && found.is_none()),
            }
        })
    }

    #[test]
    fn a_power_cut_leaves_a_whole_config_that_is_not_ahead_of_the_weights() {
        for scenario @ (_, folder) in SCENARIOS {
            let (root, outcome, history) = run(scenario, Faults::default());
            outcome.unwrap();
            let (new, _) = configs(&root.path().join(folder));
            assert!(new.as_ref().is_some_and(|new| new != OLD));
            assert!(survives_every_cut(&history, folder, &new));
            let hasty = history.without_sync(history.syncs() - 1);
            assert!(!survives_every_cut(&hasty, folder, &new));
        }
    }

    #[test]
    fn a_disk_error_changes_nothing_or_says_that_it_did() {
        for scenario @ (_, folder) in SCENARIOS {
            for step in 0..run(scenario, Faults::default()).2.steps() {
                let (root, outcome, _) =
                    run(scenario, Faults { fail: Some((step, 5)), stay_failed: false });
                let (wanted, found) = configs(&root.path().join(folder));
                let is_new = wanted.as_ref().is_some_and(|wanted| wanted != OLD);
                match outcome {
                    Ok(()) => assert!(is_new && found == wanted, "step {step}"),
                    Err(error) if is_new => assert!(error.is_committed(), "step {step}: {error}"),
                    Err(error) => {
                        assert!(!error.is_committed() && found == wanted, "step {step}: {error}");
                        assert!(!root.path().join("new").exists(), "step {step}: {error}");
                    }
                }
            }
        }
    }
}
