//! The private runtime, and state that a forked child makes afresh.
//!
//! A child inherits no threads, so its parent's runtime is dead in it, and the parent's locks may be
//! held for ever. It also inherits sockets that the parent goes on using. So it touches none of
//! them, not even to drop them.

use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, mem, process, thread};

use once_cell::race::OnceBox;
use tensorfile::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;

/// How often a waiting thread reports progress, and so how soon it can be cancelled.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// A value of which each process has its own, starting from the default. Finding it takes no lock.
pub(crate) struct PerProcess<T>(OnceBox<Generation<T>>);

struct Generation<T> {
    process: u32,
    value: Option<T>,
    child: PerProcess<T>,
}

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }
}

impl<T: Default> PerProcess<T> {
    pub fn get(&self) -> &T {
        let process = process::id();
        let generation = self.0.get_or_init(|| {
            Box::new(Generation { process, value: Some(T::default()), child: Self::new() })
        });
        match &generation.value {
            // An ancestor that has exited may have had this id too, so only the last can be ours.
            Some(value) if generation.process == process && generation.child.0.get().is_none() => {
                value
            }
            _ => generation.child.get(),
        }
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for Generation<T> {
    fn drop(&mut self) {
        if self.process != process::id() || self.child.0.get().is_some() {
            mem::forget(self.value.take());
        }
    }
}

/// It is never dropped, since dropping a runtime inside another one panics.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: PerProcess<OnceLock<io::Result<Runtime>>> = PerProcess::new();
    let runtime = RUNTIME.get().get_or_init(|| {
        let threads = thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("tensorfile-remote").enable_all().build()
    });
    runtime.as_ref().map_err(|cause| {
        Error::new(ErrorKind::Io, format!("cannot start the threads that make requests: {cause}"))
    })
}

/// Work on the private runtime. Dropping it cancels the work, without waiting for that.
#[must_use]
pub(crate) struct Task<T> {
    process: u32,
    running: Option<(mpsc::Receiver<Result<T>>, AbortHandle)>,
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let handle = runtime()?.spawn(async move { drop(sender.send(work.await)) });
        Ok(Self { process: process::id(), running: Some((receiver, handle.abort_handle())) })
    }

    /// Blocks until the work ends, or until `tick`, which is called every [`TICK`], fails.
    ///
    /// It waits on a channel of the standard library, so it may be called inside any runtime.
    pub fn wait(self, mut tick: impl FnMut() -> Result<()>) -> Result<T> {
        let stopped = |why| Error::new(ErrorKind::Io, format!("the transfer stopped: {why}"));
        loop {
            let Some((receiver, _)) = self.running.as_ref().filter(|_| self.is_ours()) else {
                return Err(stopped("it belongs to the parent process"));
            };
            match receiver.recv_timeout(TICK) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => tick()?,
                Err(RecvTimeoutError::Disconnected) => return Err(stopped("its task panicked")),
            }
        }
    }
}

impl<T> Task<T> {
    fn is_ours(&self) -> bool {
        self.process == process::id()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        match self.running.take() {
            Some((_, handle)) if self.is_ours() => handle.abort(),
            inherited => mem::forget(inherited),
        }
    }
}
