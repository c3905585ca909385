//! Saving on a thread that never takes the GIL.
//!
//! The thread owns a snapshot, which refers to no Python object. `tensorfile._background` decides
//! which saves must wait for which, and turns their outcomes into futures.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use tensorfile::{Progress, Snapshot};

use crate::error::OrRaise;
use crate::gil::{self, Outcome, lock};
use crate::location::LocalPath;
use crate::save::{Settings, with_tree};

/// One save, from its snapshot to its outcome. A forked child must not use its parent's.
#[pyclass(module = "tensorfile._native", frozen)]
pub(crate) struct BackgroundSave {
    job: Arc<Job>,
    /// The size of the snapshot.
    #[pyo3(get)]
    nbytes: u64,
}

#[derive(Default)]
struct Job {
    /// What to write, and the jobs that must end first.
    work: Mutex<Option<(Snapshot, Vec<Arc<Job>>)>>,
    /// The bytes done and the bytes in all.
    progress: Mutex<(u64, u64)>,
    cancelled: AtomicBool,
    outcome: Mutex<Option<Outcome<()>>>,
    has_ended: Mutex<bool>,
    ended: Condvar,
}

#[pymethods]
impl BackgroundSave {
    /// Checks the arguments and takes the snapshot.
    #[new]
    fn new(path: LocalPath, tree: &Bound<'_, PyAny>, settings: Settings) -> PyResult<Self> {
        let (py, options) = (tree.py(), settings.for_library(tree.py(), &path.0)?);
        let snapshot = with_tree(tree, |tree| {
            gil::interruptible(py, None, |progress| options.progress(progress).snapshot(path, tree))
        })?;
        let nbytes = snapshot.byte_len();
        let job = Job { work: Mutex::new(Some((snapshot, Vec::new()))), ..Job::default() };
        Ok(Self { job: Arc::new(job), nbytes })
    }

    /// Saves once all of `earlier` have ended.
    fn start(&self, py: Python<'_>, earlier: Vec<Bound<'_, Self>>) {
        if let Some((_, after)) = &mut *lock(&self.job.work) {
            after.extend(earlier.iter().map(|save| save.get().job.clone()));
        }
        let job = self.job.clone();
        if thread::Builder::new().name("tensorfile-save".into()).spawn(move || job.run()).is_err() {
            py.detach(|| self.job.run());
        }
    }

    /// Waits for a moment at most, so that the caller can handle signals. True if the save has ended.
    fn wait(&self, py: Python<'_>) -> bool {
        py.detach(|| self.job.wait(gil::POLL))
    }

    #[getter]
    fn has_ended(&self) -> bool {
        *lock(&self.job.has_ended)
    }

    /// The bytes done and the bytes in all.
    #[getter]
    fn progress(&self) -> (u64, u64) {
        *lock(&self.job.progress)
    }

    /// Stops the save, unless it is too late.
    fn cancel(&self) {
        self.job.cancelled.store(true, Relaxed);
    }

    /// Call it once, after the end. Raises the save's error, or gives its warnings' targets and texts.
    fn outcome(&self) -> PyResult<Vec<(String, String)>> {
        let (result, warnings) = lock(&self.job.outcome).take().expect("the save has ended");
        result.map_err(gil::bug)?.or_raise().map(|()| warnings.0)
    }
}

impl Job {
    fn run(self: &Arc<Self>) {
        let Some((snapshot, earlier)) = lock(&self.work).take() else { return };
        for job in earlier {
            while !job.wait(Duration::from_secs(3600)) {}
        }
        let job = self.clone();
        let progress = Progress::new(move |done, total| {
            let mut latest = lock(&job.progress);
            *latest = (done.max(latest.0), total);
            gil::until_cancelled(&job.cancelled)
        });
        let outcome = gil::contained(|| snapshot.save(progress));
        *lock(&self.outcome) = Some(outcome);
        *lock(&self.has_ended) = true;
        self.ended.notify_all();
    }

    fn wait(&self, timeout: Duration) -> bool {
        let waited = self.ended.wait_timeout_while(lock(&self.has_ended), timeout, |ended| !*ended);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
