//! Letting other Python threads, and Ctrl-C, in while the library works.

use std::any::Any;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, mpsc};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorfile::{Error, ErrorKind, Progress};

use crate::error::OrRaise;
use crate::warnings::Warnings;

/// How often a waiting thread looks for signals and reports progress.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// Work on fewer bytes than this is over sooner than a contended GIL could be won back.
const BRIEF_BYTES: usize = 64 << 10;

/// Runs `work` without the GIL. Signals wait until it is done, so it should take a moment at most.
pub(crate) fn released<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    conclude(py, py.detach(|| contained(work)))
}

/// Like [`released`], but keeps the GIL for work on few `bytes`.
pub(crate) fn released_if_large<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    if bytes < BRIEF_BYTES { conclude(py, contained(work)) } else { released(py, work) }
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
                    contained(work)
                })?;
                while ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    Python::attach(|py| py.check_signals().and_then(|()| tell(py)))
                        .inspect_err(|_| self.cancelled.store(true, Relaxed))?;
                }
                worker.join().map_err(bug)
            })
        })?;
        tell(py)?;
        conclude(py, outcome)
    }
}

/// What work gave or panicked with, and what it warned of.
type Outcome<T> = (std::thread::Result<tensorfile::Result<T>>, Warnings);

/// PyO3 would raise a panic as a `BaseException`, which passes every `except Exception`.
fn contained<T>(work: impl FnOnce() -> tensorfile::Result<T>) -> Outcome<T> {
    Warnings::collect(|| catch_unwind(AssertUnwindSafe(work)))
}

fn conclude<T>(py: Python<'_>, (result, warnings): Outcome<T>) -> PyResult<T> {
    let value = result.map_err(bug)?.or_raise()?;
    warnings.raise(py).map(|()| value)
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

/// What one call at a time may use, until it is taken for good. Lock it only without the GIL.
pub(crate) struct Exclusive<T> {
    value: Mutex<Option<T>>,
    /// The process whose threads may be holding the lock.
    process: AtomicU32,
}

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process: std::process::id().into() }
    }

    /// Fails in a child that was forked during a call, since that call will never end there.
    pub fn lock(&self) -> tensorfile::Result<MutexGuard<'_, Option<T>>> {
        let process = std::process::id();
        if self.process.load(Relaxed) != process {
            if matches!(self.value.try_lock(), Err(TryLockError::WouldBlock)) {
                let why = "another thread was using this object when the process forked";
                return Err(Error::new(ErrorKind::InvalidInput, why));
            }
            self.process.store(process, Relaxed);
        }
        Ok(lock(&self.value))
    }
}

/// A reference that may be dropped on any thread. A plain `Py` would be queued under a lock of
/// PyO3's, which a child could inherit.
pub(crate) struct Keep(Option<Py<PyAny>>);

impl Keep {
    pub fn new(object: &Bound<'_, PyAny>) -> Self {
        Self(Some(object.clone().unbind()))
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.as_ref().expect("only dropping takes it").bind(py)
    }
}

impl Drop for Keep {
    fn drop(&mut self) {
        Python::try_attach(|_| self.0.take().map(drop));
    }
}
