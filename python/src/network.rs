//! Cancelling waits for the network.
//!
//! A store outlives the call that opened it, so a waiting thread asks whichever call it works for.
//! The library's own threads cannot tell which that is. They stop once every call is cancelled.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// A wait that is shorter than this does not take the GIL to look for signals.
const BRIEF: Duration = Duration::from_millis(25);

static OPEN_URLS: AtomicUsize = AtomicUsize::new(0);
static LIVE_CALLS: AtomicUsize = AtomicUsize::new(0);
static CANCELLED_CALLS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CALLER: Cell<Option<Caller>> = const { Cell::new(None) };
}

/// Whether a URL is open, so that a read of any size may have to wait.
#[inline]
pub(crate) fn is_in_use() -> bool {
    OPEN_URLS.load(Relaxed) > 0
}

/// Keeps the network [in use](is_in_use) while it lives.
pub(crate) struct Network(Counted);

impl Network {
    pub fn new() -> Self {
        Self(Counted::among(&OPEN_URLS))
    }

    /// What a waiting thread asks now and then.
    pub fn keep_waiting(&self) -> ControlFlow<()> {
        // It is taken out meanwhile, since a signal's handler may call us again.
        let mut caller = CALLER.take();
        let is_cancelled = match &mut caller {
            Some(Caller::Python { polled, raised }) => {
                if raised.is_none() && polled.elapsed() >= BRIEF {
                    *raised = Python::attach(|py| py.check_signals().err());
                    *polled = Instant::now();
                }
                raised.is_some()
            }
            Some(Caller::Watched(cancelled)) => cancelled.load(Relaxed),
            None => CANCELLED_CALLS.load(Relaxed) > 0 && LIVE_CALLS.load(Relaxed) == 0,
        };
        CALLER.set(caller);
        if is_cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Clone for Network {
    fn clone(&self) -> Self {
        Self(Counted::among(self.0.0))
    }
}

/// A call that the library's threads may be working for.
pub(crate) struct Call(Counted);

impl Call {
    pub fn begin() -> Self {
        Self(Counted::among(&LIVE_CALLS))
    }

    pub fn cancel(&mut self) {
        self.0 = Counted::among(&CANCELLED_CALLS);
    }
}

/// Runs `work`, whose waits on this thread end when `cancelled` is set. It must not unwind.
pub(crate) fn until<T>(cancelled: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    Caller::Watched(cancelled).run(work).0
}

/// Runs `work` on a thread of Python's that has let go of the GIL. Its waits run signal handlers,
/// and end if one raises. It must not unwind.
pub(crate) fn answering_signals<T>(work: impl FnOnce() -> T) -> (T, Option<PyErr>) {
    let _call = Call::begin();
    match (Caller::Python { polled: Instant::now(), raised: None }).run(work) {
        (outcome, Some(Caller::Python { raised, .. })) => (outcome, raised),
        (outcome, _) => (outcome, None),
    }
}

enum Caller {
    Python { polled: Instant, raised: Option<PyErr> },
    Watched(Arc<AtomicBool>),
}

impl Caller {
    fn run<T>(self, work: impl FnOnce() -> T) -> (T, Option<Self>) {
        let outer = CALLER.replace(Some(self));
        (work(), CALLER.replace(outer))
    }
}

/// Adds one to a counter while it lives.
struct Counted(&'static AtomicUsize);

impl Counted {
    fn among(counter: &'static AtomicUsize) -> Self {
        counter.fetch_add(1, Relaxed);
        Self(counter)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
