//! Ctrl-C and `SIGTERM` while a command writes.
//!
//! The first signal cancels the write, which removes its temporary files, and is then raised again
//! so that the exit status is the usual one. A second signal ends the process at once.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};

#[cfg(unix)]
const SIGNALS: &[c_int] = &[libc::SIGINT, libc::SIGTERM, libc::SIGHUP];
#[cfg(not(unix))]
const SIGNALS: &[c_int] = &[libc::SIGINT, libc::SIGTERM];

/// The signal that has arrived, or 0.
static PENDING: AtomicI32 = AtomicI32::new(0);

/// Holds back the signals that would end the process, until [`resume`].
pub fn defer() {
    // A signal that is ignored, as under `nohup`, or that has a handler, is left as it is.
    replace_handlers(libc::SIG_DFL, handler());
}

pub fn is_pending() -> bool {
    PENDING.load(Ordering::Relaxed) != 0
}

/// Undoes [`defer`], and ends the process if a signal arrived meanwhile.
pub fn resume() {
    replace_handlers(handler(), libc::SIG_DFL);
    if let signal @ 1.. = PENDING.swap(0, Ordering::Relaxed) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::raise(signal) };
    }
}

fn handler() -> libc::sighandler_t {
    extern "C" fn note(signal: c_int) {
        PENDING.store(signal, Ordering::Relaxed);
        // SAFETY: `signal` may be called from a handler, and the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    note as extern "C" fn(c_int) as libc::sighandler_t
}

/// Sets the handler `to` for each signal whose handler is `from`.
fn replace_handlers(from: libc::sighandler_t, to: libc::sighandler_t) {
    for &signal in SIGNALS {
        // SAFETY: `to` is the default action or `note`, which does only what a handler may.
        #[cfg(unix)]
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == from {
                libc::signal(signal, to);
            }
        }
        // SAFETY: as above, and `previous` was this signal's handler a moment ago.
        #[cfg(not(unix))]
        unsafe {
            let previous = libc::signal(signal, to);
            if previous != from {
                libc::signal(signal, previous);
            }
        }
    }
}
