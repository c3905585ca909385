//! Letting other Python threads, and Ctrl-C, in while the library works.

use std::any::Any;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorfile::{Error, ErrorKind, Progress};

use crate::error::{OrRaise, exception};
use crate::imports::hooks;
use crate::network::{self, Call};
use crate::warnings::Warnings;

/// How often a waiting thread looks for signals and reports progress.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// About how much is copied between two looks for a signal.
pub(crate) const CHUNK_BYTES: usize = 128 << 20;

/// Work on fewer bytes than this is over sooner than a contended GIL could be won back.
const BRIEF_BYTES: usize = 64 << 10;

/// The library shares a read of fewer bytes with no other thread.
const UNSHARED_BYTES: usize = 1 << 20;

/// Runs `work` without the GIL. Signals cancel its waits for the network, and otherwise wait until
/// it is done, so the rest should take a moment at most.
pub(crate) fn released<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    if network::is_in_use() {
        return interruptible(py, None, |_| work());
    }
    conclude(py, py.detach(|| contained(work)))
}

/// Like [`released`], but keeps the GIL for work on few `bytes`, unless they may be remote.
pub(crate) fn released_if_large<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    match network::is_in_use() {
        false if bytes < BRIEF_BYTES => conclude(py, contained(work)),
        true if bytes < UNSHARED_BYTES => fetching(py, work),
        _ => released(py, work),
    }
}

/// Like [`released`] and cheaper, for `work` that waits for the network only on its own thread.
pub(crate) fn fetching<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    let (outcome, raised) = py.detach(|| network::answering_signals(|| contained(work)));
    raised.map_or_else(|| conclude(py, outcome), Err)
}

/// Runs `open` without the GIL and again while it finds a lock in its way, for `wait` seconds.
/// The system's own wait would not answer Ctrl-C.
pub(crate) fn until_unlocked<T: Send>(
    py: Python<'_>,
    wait: f64,
    open: impl Fn() -> tensorfile::Result<T> + Sync,
) -> PyResult<T> {
    let start = Instant::now();
    let attempt = || match open() {
        Err(error) if error.kind() == ErrorKind::Locked && start.elapsed().as_secs_f64() < wait => {
            thread::sleep(POLL);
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

/// So many seconds as a timeout for the library, unless they are none.
pub(crate) fn timeout(wait: f64) -> Option<Duration> {
    (wait > 0.0).then(|| Duration::try_from_secs_f64(wait).unwrap_or(Duration::MAX))
}

/// Runs long `work` without the GIL, and cancels it through its [`Progress`] when a signal's handler
/// or `report` raises. `report` is called with the bytes done and the bytes in all.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    report: Option<&Bound<'_, PyAny>>,
    work: impl FnOnce(Progress) -> tensorfile::Result<T> + Send,
) -> PyResult<T> {
    watched(py, report, Arc::default(), work)?
}

/// Like [`interruptible`], for `work` that commits a change if it succeeds. An exception that comes
/// too late to cancel it says that the commit happened.
pub(crate) fn committing(
    py: Python<'_>,
    report: Option<&Bound<'_, PyAny>>,
    work: impl FnOnce(Progress) -> tensorfile::Result<()> + Send,
) -> PyResult<()> {
    after_commit(py, watched(py, report, Arc::default(), work)?)
}

/// Has an exception from `late`, or from a signal that is pending, say that the commit happened.
pub(crate) fn after_commit(py: Python<'_>, late: PyResult<()>) -> PyResult<()> {
    late.and_then(|()| py.check_signals())
        .inspect_err(|error| _ = hooks().note_commit.call1(py, (error.value(py),)))
}

/// Gives an outer error if `work` failed or was cancelled, and an inner one if it succeeded but
/// something raised all the same. It sets `cancelled` to cancel.
///
/// Python runs handlers only on the main thread, and the library may report from any of its own. So
/// the work gets a thread, and this one watches.
pub(crate) fn watched<T: Send>(
    py: Python<'_>,
    report: Option<&Bound<'_, PyAny>>,
    cancelled: Arc<AtomicBool>,
    work: impl FnOnce(Progress) -> tensorfile::Result<T> + Send,
) -> PyResult<PyResult<T>> {
    let (wake, woken) = mpsc::channel();
    let watch = Arc::new(Watch {
        report: report.map(|report| report.clone().unbind()),
        latest: Mutex::default(),
        reported: Mutex::default(),
        raised: Mutex::default(),
        inline_on: OnceLock::new(),
        call: Mutex::new(Some(Call::begin())),
        cancelled,
        wake,
    });
    let progress = Progress::new({
        let watch = watch.clone();
        move |done, total| watch.advance(done, total)
    });
    let (watch, mut work) = (&*watch, Some(work));
    let (result, warnings) = py.detach(move || {
        let mut run = || {
            let work = || work.take().expect("it runs once")(progress.clone());
            network::until(watch.cancelled.clone(), || contained(work))
        };
        let on_thread = thread::scope(|scope| {
            let run_and_wake = || (run(), watch.wake.send(None)).0;
            let worker = thread::Builder::new().spawn_scoped(scope, run_and_wake).ok()?;
            // A worker that sent its `Sender` waits until that is dropped.
            while let _waiter @ (Ok(Some(_)) | Err(_)) = woken.recv_timeout(POLL) {
                watch.poll();
            }
            worker.join().ok()
        });
        // The system refused a thread.
        on_thread.unwrap_or_else(|| {
            watch.inline_on.get_or_init(|| thread::current().id());
            run()
        })
    });
    lock(&watch.call).take();
    let result = result.map_err(bug)?;
    if result.is_ok() {
        watch.poll();
    }
    let raised = lock(&watch.raised).take();
    match (result, raised) {
        (Ok(value), raised) => Ok(warnings.raise(py).and(raised.map_or(Ok(value), Err))),
        (Err(error), None) => Err(exception(error)),
        (Err(error), Some(raised)) => {
            if error.kind() != ErrorKind::Cancelled {
                raised.set_cause(py, Some(exception(error)));
            }
            Err(raised)
        }
    }
}

/// Stands between Python and one piece of work that reports to a [`Progress`].
struct Watch {
    report: Option<Py<PyAny>>,
    /// The bytes done and the bytes in all.
    latest: Mutex<(u64, u64)>,
    reported: Mutex<(u64, u64)>,
    raised: Mutex<Option<PyErr>>,
    /// The caller's thread, if it does the work itself.
    inline_on: OnceLock<thread::ThreadId>,
    /// Until the work ends. The library may keep its `Progress` for longer.
    call: Mutex<Option<Call>>,
    cancelled: Arc<AtomicBool>,
    /// `None` says that the work has ended.
    wake: mpsc::Sender<Option<mpsc::Sender<()>>>,
}

impl Watch {
    fn advance(&self, done: u64, total: u64) -> ControlFlow<()> {
        let mut latest = lock(&self.latest);
        *latest = (done.max(latest.0), total);
        drop(latest);
        match self.inline_on.get() {
            Some(&caller) if caller == thread::current().id() => self.poll(),
            // Wait for the last report, so that it comes in time to stop the commit.
            None if done == total && self.report.is_some() => {
                let (waiter, polled) = mpsc::channel();
                let _ = self.wake.send(Some(waiter)).map(|()| polled.recv());
            }
            _ => {}
        }
        until_cancelled(&self.cancelled)
    }

    /// Runs signal handlers and reports any progress, unless one of those has raised.
    fn poll(&self) {
        if self.cancelled.load(Relaxed) {
            return;
        }
        let latest = *lock(&self.latest);
        let is_news = std::mem::replace(&mut *lock(&self.reported), latest) != latest;
        let report = self.report.as_ref().filter(|_| is_news && latest.0 > 0);
        let polled = Python::attach(|py| {
            py.check_signals()?;
            report.map_or(Ok(()), |report| report.call1(py, latest).map(drop))
        });
        if let Err(error) = polled {
            *lock(&self.raised) = Some(error);
            self.cancelled.store(true, Relaxed);
            lock(&self.call).iter_mut().for_each(Call::cancel);
        }
    }
}

/// What a [`Progress`] answers.
pub(crate) fn until_cancelled(cancelled: &AtomicBool) -> ControlFlow<()> {
    if cancelled.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// What work gave or panicked with, and what it warned of.
pub(crate) type Outcome<T> = (thread::Result<tensorfile::Result<T>>, Warnings);

/// PyO3 would raise a panic as a `BaseException`, which passes every `except Exception`.
pub(crate) fn contained<T>(work: impl FnOnce() -> tensorfile::Result<T>) -> Outcome<T> {
    Warnings::collect(|| catch_unwind(AssertUnwindSafe(work)))
}

fn conclude<T>(py: Python<'_>, (result, warnings): Outcome<T>) -> PyResult<T> {
    let value = result.map_err(bug)?.or_raise()?;
    warnings.raise(py).map(|()| value)
}

pub(crate) fn bug(panic: Box<dyn Any + Send>) -> PyErr {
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
