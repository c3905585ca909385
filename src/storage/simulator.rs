//! Watches the write seam in tests: fails chosen steps, and builds what a power cut could leave.
//!
//! The disk that it models keeps nothing for sure until it is synced. Until then each sector of
//! each write, each change of length and each change to a folder is kept or lost on its own.
//! Syncing a file that has no name does nothing, as on Btrfs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::ReadAt;
use super::disk::Step;

const SECTOR: u64 = 512;

/// A file's number. Names come and go; this stays.
type Inode = usize;

#[derive(Clone, Debug)]
enum Event {
    /// A name is given to a file, or to a folder if `None`, and perhaps taken from elsewhere.
    Link {
        path: PathBuf,
        inode: Option<Inode>,
        from: Option<PathBuf>,
    },
    Unlink(PathBuf),
    Write(Inode, u64, Vec<u8>),
    SetLen(Inode, u64),
    Sync(Inode),
    SyncFolder(PathBuf),
}

/// What to do to the steps as they come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Faults {
    /// Fails the step of this number, counted from zero, with this OS error.
    pub fail: Option<(usize, i32)>,
    /// Fails every later step too, as if the disk had gone or the process had been killed.
    pub stay_failed: bool,
}

/// The files under one folder, and everything done to them since.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    root: PathBuf,
    names_at_start: BTreeMap<PathBuf, Option<Inode>>,
    contents_at_start: Vec<Vec<u8>>,
    names: BTreeMap<PathBuf, Option<Inode>>,
    /// Files that have no name yet, by the one that they will get.
    unnamed: BTreeMap<PathBuf, Inode>,
    events: Vec<Event>,
    steps: usize,
    faults: Faults,
}

thread_local! {
    static WATCHING: RefCell<Option<History>> = const { RefCell::new(None) };
}

pub(super) fn observe(path: Option<&Path>, step: Step<'_>) -> io::Result<()> {
    WATCHING.with_borrow_mut(|history| match (history, path) {
        (Some(history), Some(path)) => history.observe(path, step),
        _ => Ok(()),
    })
}

/// A folder for tests that sync thousands of times: in memory, where there is such a place.
pub(crate) fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Runs `work`, recording what this thread does under `root`, whose files count as durable.
pub(crate) fn record<T>(root: &Path, faults: Faults, work: impl FnOnce() -> T) -> (T, History) {
    let mut history = History { root: root.to_owned(), ..History::default() };
    history.scan(root);
    history.names = history.names_at_start.clone();
    history.resume(faults, work)
}

/// How many events the running recording has, to compare with the point of a cut.
pub(crate) fn events_so_far() -> usize {
    WATCHING.with_borrow(|history| history.as_ref().map_or(0, History::events))
}

impl History {
    /// Records more work, with whatever was not synced still at risk.
    pub fn resume<T>(mut self, faults: Faults, work: impl FnOnce() -> T) -> (T, Self) {
        (self.faults, self.steps) = (faults, 0);
        WATCHING.set(Some(self));
        let outcome = work();
        (outcome, WATCHING.take().unwrap())
    }

    /// The number of steps attempted, any of which [`Faults`] can fail.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The number of changes made. The power can be cut before any, or after the last.
    pub fn events(&self) -> usize {
        self.events.len()
    }

    pub fn syncs(&self) -> usize {
        self.events.iter().filter(|event| event.is_sync()).count()
    }

    /// The same history, had the sync of this number been left out.
    pub fn without_sync(&self, number: usize) -> Self {
        let mut changed = self.clone();
        let sync = changed.events.iter_mut().filter(|event| event.is_sync()).nth(number).unwrap();
        *sync = Event::SyncFolder(PathBuf::from("a folder that nothing is in"));
        changed
    }

    /// Fills the folder `into` with what a power cut after `cut` events could leave.
    pub fn crash(&self, cut: usize, random: &mut fastrand::Rng, into: &Path) {
        let events = &self.events[..cut];
        // Some crashes keep nearly everything and some nearly nothing; both find faults.
        let odds = [0.0, 0.1, 0.5, 0.5, 0.9, 1.0][random.usize(..6)];
        let sector_odds = [odds, 0.5, 1.0][random.usize(..3)];
        let mut names = self.names_at_start.clone();
        let mut contents = self.contents_at_start.clone();
        for (at, event) in events.iter().enumerate() {
            let durable = events[at..].iter().any(|later| later.makes_durable(event));
            let mut kept = |odds: f64| durable || random.f64() < odds;
            match event {
                Event::Link { path, inode, from } if kept(odds) => {
                    from.iter().for_each(|from| _ = names.remove(from));
                    names.insert(path.clone(), *inode);
                }
                Event::Unlink(path) if kept(odds) => _ = names.remove(path),
                Event::SetLen(inode, len) if kept(odds) => {
                    contents[*inode].resize(*len as usize, 0)
                }
                Event::Write(inode, offset, bytes) => {
                    let (file, end) = (&mut contents[*inode], offset + bytes.len() as u64);
                    // A longer length can reach the disk without the bytes that made it so.
                    if file.len() < end as usize && kept(odds) {
                        file.resize(end as usize, 0);
                    }
                    for sector in offset / SECTOR..end.div_ceil(SECTOR) {
                        let start = (sector * SECTOR).max(*offset) as usize;
                        let stop = (((sector + 1) * SECTOR).min(end) as usize).min(file.len());
                        if start < stop && kept(sector_odds) {
                            let skip = start - *offset as usize;
                            file[start..stop].copy_from_slice(&bytes[skip..][..stop - start]);
                        }
                    }
                }
                _ => {}
            }
        }

        fs::remove_dir_all(into).unwrap();
        fs::create_dir(into).unwrap();
        for (path, inode) in names {
            let path = into.join(path);
            match inode {
                _ if !path.parent().unwrap().exists() => {}
                Some(inode) => fs::write(path, &contents[inode]).unwrap(),
                None => fs::create_dir(path).unwrap(),
            }
        }
    }

    fn scan(&mut self, folder: &Path) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let inode = path.is_file().then(|| self.new_inode(fs::read(&path).unwrap()));
            self.names_at_start.insert(self.relative(&path), inode);
            if inode.is_none() {
                self.scan(&path);
            }
        }
    }

    fn new_inode(&mut self, contents: Vec<u8>) -> Inode {
        self.contents_at_start.push(contents);
        self.contents_at_start.len() - 1
    }

    fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.root).unwrap_or(path).to_owned()
    }

    fn observe(&mut self, path: &Path, step: Step<'_>) -> io::Result<()> {
        let number = self.steps;
        self.steps += 1;
        if let Some((failing, code)) = self.faults.fail
            && (number == failing || (number > failing && self.faults.stay_failed))
        {
            // A write that fails has often got some of the way.
            if let (Step::Write { file, offset, bytes }, true) = (step, number == failing) {
                let stop = (offset + bytes.len() as u64 / 2) / SECTOR * SECTOR;
                let bytes = &bytes[..stop.saturating_sub(offset) as usize];
                if !bytes.is_empty() {
                    super::local::file::write_all_at(file, offset, bytes)?;
                    self.note(path, Step::Write { file, offset, bytes });
                }
            }
            return Err(io::Error::from_raw_os_error(code));
        }
        self.note(path, step);
        Ok(())
    }

    fn note(&mut self, path: &Path, step: Step<'_>) {
        let path = self.relative(path);
        let known = self.names.get(&path).copied().flatten().or(self.unnamed.get(&path).copied());
        let inode = || known.unwrap_or_else(|| panic!("{path:?} was made behind the seam's back"));
        let event = match step {
            Step::Reserve => return,
            Step::Sync if self.unnamed.contains_key(&path) => return,
            Step::CreateUnnamed => {
                let inode = self.new_inode(Vec::new());
                self.unnamed.insert(path, inode);
                return;
            }
            Step::GiveName => Event::Link { inode: self.unnamed.remove(&path), path, from: None },
            Step::LinkTo(to) => Event::Link { path: self.relative(to), inode: known, from: None },
            Step::Write { offset, bytes, .. } => Event::Write(inode(), offset, bytes.to_vec()),
            Step::Copy { offset, source, start, len } => {
                Event::Write(inode(), offset, source.read_vec(start, len).unwrap())
            }
            Step::SetLen(len) => Event::SetLen(inode(), len),
            Step::Sync => Event::Sync(inode()),
            Step::SyncFolder => Event::SyncFolder(path),
            Step::Remove => Event::Unlink(path),
            Step::CreateFolder => Event::Link { path, inode: None, from: None },
            Step::CreateFile => {
                Event::Link { path, inode: Some(self.new_inode(Vec::new())), from: None }
            }
            Step::RenameTo(to) => {
                Event::Link { path: self.relative(to), inode: known, from: Some(path) }
            }
        };
        match &event {
            Event::Link { path, inode, from } => {
                from.iter().for_each(|from| _ = self.names.remove(from));
                self.names.insert(path.clone(), *inode);
            }
            Event::Unlink(path) => _ = self.names.remove(path),
            _ => {}
        }
        self.events.push(event);
    }
}

impl Event {
    fn is_sync(&self) -> bool {
        matches!(self, Self::Sync(_) | Self::SyncFolder(_))
    }

    fn makes_durable(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Sync(synced), Self::Write(inode, ..) | Self::SetLen(inode, _)) => {
                synced == inode
            }
            (Self::SyncFolder(folder), Self::Link { path, .. } | Self::Unlink(path)) => {
                path.parent() == Some(folder)
            }
            _ => false,
        }
    }
}
