//! Locks that a forked child never finds taken.
//!
//! A child has only the thread that forked, so a lock that another thread held would stay held for
//! ever, over data that is half changed. So a fork waits until no thread is in a [`Section`]. Code
//! in one must not wait for anything that the forking thread may hold, such as Python's GIL.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{self, PoisonError};
use std::time::Duration;

/// The threads that are in a section.
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// The forks that are under way.
static FORKS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

/// While this lives, the process does not fork. Sections nest.
pub(crate) struct Section(PhantomData<*const ()>);

impl Section {
    pub fn enter() -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            #[cfg(all(unix, not(miri)))]
            handlers::install();
            INSIDE.fetch_add(1, SeqCst);
            while FORKS.load(SeqCst) > 0 {
                INSIDE.fetch_sub(1, SeqCst);
                wait_until(|| FORKS.load(SeqCst) == 0);
                INSIDE.fetch_add(1, SeqCst);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// Polls, since a child could not be trusted to wake or to forget its parent's waiting threads.
fn wait_until(is_done: impl Fn() -> bool) {
    while !is_done() {
        std::thread::sleep(Duration::from_micros(50));
    }
}

#[cfg(all(unix, not(miri)))]
mod handlers {
    use std::sync::atomic::AtomicBool;

    use super::{DEPTH, FORKS, INSIDE, SeqCst, wait_until};

    /// Threads that race here each install the handlers, which does no harm. A `Once` would be one
    /// more lock to inherit.
    pub fn install() {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(SeqCst) {
            // SAFETY: the handlers only touch atomics and sleep.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
            INSTALLED.store(true, SeqCst);
        }
    }

    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        wait_until(|| INSIDE.load(SeqCst) == DEPTH.get().min(1));
    }

    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }

    extern "C" fn in_child() {
        FORKS.store(0, SeqCst);
        INSIDE.store(DEPTH.get().min(1), SeqCst);
    }
}

/// A mutex that is held within a [`Section`]. What it guards must stay sound if a holder panics.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

pub(crate) struct Guard<'a, T> {
    // Dropped in this order.
    guard: sync::MutexGuard<'a, T>,
    _section: Section,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let _section = Section::enter();
        Guard { guard: self.0.lock().unwrap_or_else(PoisonError::into_inner), _section }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
