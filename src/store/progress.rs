//! Telling a caller how long work is going, and letting the caller stop it.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Result, bail};
use crate::storage::{LockWait, Locking};

/// A callback that long work calls every few megabytes, and while a commit waits for a lock. The
/// default does nothing.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Callback>>);

type Callback = dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync;

impl Progress {
    /// `report` is given the bytes done and the bytes in all, perhaps on several threads. If it
    /// breaks, the work ends with [`Cancelled`](crate::ErrorKind::Cancelled) and changes nothing.
    pub fn new(report: impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(report)))
    }

    /// For a job that follows `before` bytes of a larger one, which has `total`.
    pub(crate) fn part_of(&self, before: u64, total: u64) -> Self {
        let Some(report) = self.0.clone() else { return Self::default() };
        Self::new(move |done, _| report(before.saturating_add(done), total))
    }

    pub(crate) fn start(&self, total: u64) -> Meter {
        Meter { progress: self.clone(), done: AtomicU64::new(0), total }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}

/// Counts one job's bytes for a [`Progress`].
#[derive(Debug)]
pub(crate) struct Meter {
    progress: Progress,
    done: AtomicU64,
    total: u64,
}

impl Meter {
    pub fn silent() -> Self {
        Progress::default().start(0)
    }

    /// A wait that keeps reporting, so that the caller can cancel it.
    pub fn lock_wait(self: &Arc<Self>, locking: Locking) -> LockWait {
        let meter = self.clone();
        LockWait { locking, cancel: Some(Arc::new(move || meter.advance(0))) }
    }

    pub fn advance(&self, bytes: u64) -> Result<()> {
        let Some(report) = &self.progress.0 else { return Ok(()) };
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if report(done.min(self.total), self.total).is_break() {
            bail!(Cancelled, "the work was cancelled");
        }
        Ok(())
    }
}
