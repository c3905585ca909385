//! A rayon pool of our own, which a forked child replaces.
//!
//! The caller always works on its own job, and waits only for workers that have joined in. Workers
//! that are busy, slow to start or lost to a `fork` therefore cost speed but never block it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// Runs the tasks on the caller and on up to `helpers` workers, from a pool of `pool_size`.
pub(super) fn share<T>(
    pool_size: usize,
    helpers: usize,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(tasks.fuse().enumerate());
    let earliest_failure = Mutex::new(None::<(usize, Error)>);
    with_helpers(pool_size, helpers, &|| {
        while lock(&earliest_failure).is_none() {
            let Some((number, task)) = queue.lock().ok().and_then(|mut queue| queue.next()) else {
                break;
            };
            if let Err(error) = work(task) {
                let mut failure = lock(&earliest_failure);
                if failure.as_ref().is_none_or(|&(other, _)| number < other) {
                    *failure = Some((number, error));
                }
            }
        }
    });
    lock(&earliest_failure).take().map_or(Ok(()), |(_, error)| Err(error))
}

/// Queues `task` for a second pool, of `pool_size` workers that mostly wait for the disk.
pub(super) fn queue(pool_size: usize, task: impl FnOnce() + Send + 'static) -> bool {
    let pool = Process::current().readers.get(pool_size, "tensorfile-io");
    pool.map(|pool| pool.spawn(task)).is_some()
}

type Job<'a> = &'a (dyn Fn() + Sync);

/// A borrowed job that workers may run, under the read lock, until this is dropped.
struct Offer(Arc<RwLock<Option<Job<'static>>>>);

impl Drop for Offer {
    fn drop(&mut self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Calls `job` here, and on each of up to `helpers` workers that arrives before that call ends.
fn with_helpers(pool_size: usize, helpers: usize, job: Job<'_>) {
    let Some(pool) = Process::current().helpers.get(pool_size, "tensorfile") else { return job() };
    let panic = Mutex::new(None);
    let caught = || {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(job)) {
            *lock(&panic) = Some(payload);
        }
    };
    // SAFETY: only the lifetime changes. Workers use the reference only while they hold the read
    // lock, and `offer` takes it back under the write lock before `caught` goes out of scope.
    let erased = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(&caught) };
    let offer = Offer(Arc::new(RwLock::new(Some(erased))));
    for _ in 0..helpers {
        let offered = Arc::clone(&offer.0);
        pool.spawn(move || {
            if let Ok(Some(job)) = offered.try_read().as_deref() {
                job();
            }
        });
    }
    caught();
    drop(offer);
    if let Some(payload) = lock(&panic).take() {
        resume_unwind(payload);
    }
}

/// What belongs to one process. A forked child makes its own and never touches its parent's, whose
/// lock may be held by a thread that the child does not have.
struct Process {
    id: u32,
    helpers: LazyPool,
    readers: LazyPool,
}

impl Process {
    fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
        // Only Unix forks, and WebAssembly has no process ids.
        let id = if cfg!(unix) { std::process::id() } else { 0 };
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from the box below, which is never freed.
            if let Some(process) = unsafe { seen.as_ref() }.filter(|process| process.id == id) {
                return process;
            }
            let (helpers, readers) = Default::default();
            let fresh = Box::into_raw(Box::new(Self { id, helpers, readers }));
            // A thread that loses this race leaks a few bytes, and takes the winner's.
            let _ = CURRENT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

/// The number of workers last asked for, and their pool if they could be started.
#[derive(Default)]
struct LazyPool(Mutex<(usize, Option<Arc<ThreadPool>>)>);

impl LazyPool {
    fn get(&self, workers: usize, name: &'static str) -> Option<Arc<ThreadPool>> {
        let mut pool = lock(&self.0);
        if pool.0 != workers {
            let builder = ThreadPoolBuilder::new().thread_name(move |i| format!("{name}-{i}"));
            let started = (workers > 0).then(|| builder.num_threads(workers).build().ok());
            *pool = (workers, started.flatten().map(Arc::new));
        }
        pool.1.clone()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::Condvar;
    use std::time::Duration;

    use super::*;
    use crate::error::bail;

    /// Runs `work` on two threads at once, or panics if no worker comes.
    fn on_two_threads(work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        let (arrived, changed) = (Mutex::new(0), Condvar::new());
        share((crate::kernel::pool::threads() - 1).max(1), 1, 0..2, |task| {
            *lock(&arrived) += 1;
            changed.notify_all();
            let patience = Duration::from_secs(60);
            let wait =
                changed.wait_timeout_while(lock(&arrived), patience, |count| *count < 2).unwrap().1;
            assert!(!wait.timed_out(), "no worker came");
            work(task)
        })
    }

    #[test]
    fn the_earlier_task_gives_the_error() {
        for _ in 0..20 {
            let error = on_two_threads(|task| bail!(Cancelled, "task {task}")).unwrap_err();
            assert_eq!(error.message(), "task 0");
        }
    }

    #[test]
    #[should_panic(expected = "on the worker")]
    fn a_panic_reaches_the_caller() {
        let caller = std::thread::current().id();
        let _ = on_two_threads(|_| {
            assert!(std::thread::current().id() == caller, "on the worker");
            Ok(())
        });
    }

    /// A fork would copy the file locks and half-started threads of other tests, so this one runs
    /// again in a process of its own.
    #[test]
    #[cfg(all(target_os = "linux", not(miri)))]
    fn a_forked_child_gets_workers_of_its_own() {
        const ALONE: &str = "TENSORFILE_TEST_IS_ALONE";
        if std::env::var_os(ALONE).is_none() {
            let mut again = std::process::Command::new(std::env::current_exe().unwrap());
            again.env(ALONE, "1").env("TENSORFILE_THREADS", "2");
            let output = again.arg("a_forked_child_gets_workers").output().unwrap();
            let report = String::from_utf8_lossy(&output.stdout);
            return assert!(report.contains("1 passed; 0 failed"), "{report}");
        }
        on_two_threads(|_| Ok(())).unwrap();
        let _held_at_the_fork = lock(&Process::current().helpers.0);
        // SAFETY: the other threads are idle, and the child leaves by `_exit` or by the alarm.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(90);
                let outcome = catch_unwind(|| on_two_threads(|_| Ok(())).unwrap());
                libc::_exit(outcome.is_err().into());
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!(status, 0);
    }
}
