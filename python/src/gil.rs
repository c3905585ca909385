//! Letting other Python threads, and Ctrl-C, in while the library works.

use std::any::Any;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorfile::{ErrorKind, Progress};

use crate::error::OrRaise;

/// How often a waiting thread looks for signals and reports progress.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// Work on fewer bytes than this is over sooner than a contended GIL could be won back.
const BRIEF_BYTES: usize = 64 << 10;

/// Runs `work` without the GIL. Signals wait until it is done, so it should take a moment at most.
pub(crate) fn released<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| contained(work))
}

/// Like [`released`], but keeps the GIL for work on few `bytes`.
pub(crate) fn released_if_large<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    if bytes < BRIEF_BYTES { contained(work) } else { released(py, work) }
}

/// Runs `open` without the GIL and, if asked to `wait`, again until it finds no lock in its way.
/// The system's own wait would not answer Ctrl-C.
pub(crate) fn until_unlocked<T: Send>(
    py: Python<'_>,
    wait: bool,
    open: impl Fn() -> tensorfile::Result<T> + Sync,
) -> PyResult<T> {
    let attempt = || match open() {
        Err(error) if wait && error.kind() == ErrorKind::Locked => {
            std::thread::sleep(POLL);
            Ok(None)
        }
        outcome => outcome.map(Some),
    };
    loop {
        if let Some(opened) = released(py, attempt)? {
            return Ok(opened);
        }
        py.check_signals()?;
    }
}

/// Runs long `work` without the GIL, and cancels it through its [`Progress`] when a signal's handler
/// or `report` raises. `report` is called with the bytes done and the bytes in all.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    report: Option<&Bound<'_, PyAny>>,
    work: impl FnOnce(Progress) -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    let watch = Arc::new(Watch::default());
    watch.over(py, report, || work(watch.progress()))
}

/// Stands between Python and work that reports to a [`Progress`].
#[derive(Default)]
pub(crate) struct Watch {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
}

impl Watch {
    pub fn progress(self: &Arc<Self>) -> Progress {
        let watch = self.clone();
        Progress::new(move |done, total| {
            watch.total.store(total, Relaxed);
            watch.done.fetch_max(done, Relaxed);
            match watch.is_cancelled() {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        })
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    /// Like [`interruptible`], for `work` that already has this [`progress`](Self::progress).
    /// Cancelling is for good.
    ///
    /// Python runs handlers only on the main thread, and the library may report from any of its
    /// own. So the work gets a thread, and this one watches.
    pub fn over<T: Send>(
        &self,
        py: Python<'_>,
        report: Option<&Bound<'_, PyAny>>,
        work: impl FnOnce() -> tensorfile::Result<T> + Send,
    ) -> PyResult<T> {
        let report = report.map(Bound::as_unbound);
        let tell = |py: Python<'_>| match (report, self.done.load(Relaxed)) {
            (Some(report), done @ 1..) => {
                report.call1(py, (done, self.total.load(Relaxed))).map(drop)
            }
            _ => Ok(()),
        };
        let outcome = py.detach(|| {
            std::thread::scope(|scope| {
                let (running, ended) = mpsc::channel::<()>();
                let worker = std::thread::Builder::new().spawn_scoped(scope, move || {
                    let _until_the_end = running;
                    catch_unwind(AssertUnwindSafe(work))
                })?;
                while ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    Python::attach(|py| py.check_signals().and_then(|()| tell(py)))
                        .inspect_err(|_| self.cancelled.store(true, Relaxed))?;
                }
                worker.join().flatten().map_err(bug)?.or_raise()
            })
        })?;
        tell(py)?;
        Ok(outcome)
    }
}

/// PyO3 would raise a panic as a `BaseException`, which passes every `except Exception`.
fn contained<T>(work: impl FnOnce() -> tensorfile::Result<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(bug)?.or_raise()
}

fn bug(panic: Box<dyn Any + Send>) -> PyErr {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    PyRuntimeError::new_err(format!("this is a bug in tensorfile: {text}"))
}

/// What these locks guard stays sound if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
