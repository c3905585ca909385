//! What the files of one [`Remote`](crate::Remote) share: options, connections and progress.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tensorfile::{Error, ErrorKind, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::failure::Retry;
use crate::options::Options;
use crate::runtime::{PerProcess, Task};

pub(crate) struct Session {
    pub options: Options,
    traffic: PerProcess<Traffic>,
}

#[derive(Default)]
struct Traffic {
    connections: OnceLock<Arc<Semaphore>>,
    fetched: AtomicU64,
    wanted: AtomicU64,
}

impl Session {
    pub fn new(options: Options) -> Arc<Self> {
        Arc::new(Self { options, traffic: PerProcess::new() })
    }

    pub fn retry(&self) -> Retry {
        Retry::new(&self.options)
    }

    /// Waits for the right to make a request. Those who wait are served in order.
    pub async fn connection(&self) -> OwnedSemaphorePermit {
        let make = || Arc::new(Semaphore::new(self.options.connections));
        let connections = Arc::clone(self.traffic.get().connections.get_or_init(make));
        connections.acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Runs `work` on the private runtime, and blocks until it ends or is cancelled. It reports
    /// progress meanwhile and at the end.
    pub fn block_on<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let value = Task::spawn(work)?.wait(|| self.tick())?;
        self.tick().map(|()| value)
    }

    /// Calls the progress callback, and fails with `Cancelled` if it says to stop.
    fn tick(&self) -> Result<()> {
        let Some(progress) = &self.options.progress else { return Ok(()) };
        let traffic = self.traffic.get();
        let fetched = traffic.fetched.load(Relaxed);
        if progress(fetched, traffic.wanted.load(Relaxed).max(fetched)).is_break() {
            return Err(Error::new(ErrorKind::Cancelled, "the transfer was cancelled"));
        }
        Ok(())
    }
}

/// One transfer's share of the progress. Bytes that never come stop being wanted when it is dropped.
pub(crate) struct Meter {
    session: Arc<Session>,
    outstanding: AtomicU64,
}

impl Meter {
    pub fn new(session: &Arc<Session>, wanted: u64) -> Self {
        let meter = Self { session: Arc::clone(session), outstanding: AtomicU64::new(0) };
        meter.want(wanted);
        meter
    }

    pub fn want(&self, bytes: u64) {
        self.outstanding.fetch_add(bytes, Relaxed);
        self.session.traffic.get().wanted.fetch_add(bytes, Relaxed);
    }

    /// Stops wanting `bytes`, which come some other way.
    pub fn forgo(&self, bytes: u64) {
        self.outstanding.fetch_sub(bytes, Relaxed);
        self.session.traffic.get().wanted.fetch_sub(bytes, Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.outstanding.fetch_sub(bytes, Relaxed);
        self.session.traffic.get().fetched.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.session.traffic.get().wanted.fetch_sub(*self.outstanding.get_mut(), Relaxed);
    }
}
