//! The library's warnings as Python's.
//!
//! The library may log while it holds a lock that a fork waits for, so the logger must not take the
//! GIL. It collects the warnings of the thread that works, for the caller to raise afterwards.

use std::cell::Cell;

use log::{Log, Metadata, Record};
use pyo3::prelude::*;

use crate::imports::hooks;

/// Each warning's target and text.
#[must_use]
pub(crate) struct Warnings(pub Vec<(String, String)>);

thread_local! {
    static COLLECTED: Cell<Option<Warnings>> = const { Cell::new(None) };
}

impl Warnings {
    /// Runs `work`, which must not unwind, and gives what it warned of on this thread.
    pub fn collect<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let outer = COLLECTED.replace(Some(Self(Vec::new())));
        let outcome = work();
        (outcome, COLLECTED.replace(outer).unwrap_or(Self(Vec::new())))
    }

    /// Fails if a filter turns one into an error.
    pub fn raise(self, py: Python<'_>) -> PyResult<()> {
        self.0.into_iter().try_for_each(|warning| hooks().warn.call1(py, warning).map(drop))
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        tensorfile_cli::Logger.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        match COLLECTED.try_with(Cell::take).ok().flatten() {
            Some(mut warnings) => {
                warnings.0.push((record.target().into(), record.args().to_string()));
                COLLECTED.set(Some(warnings));
            }
            // Nothing collects them while the command runs.
            None => tensorfile_cli::Logger.log(record),
        }
    }

    fn flush(&self) {}
}

pub(crate) fn install_logger() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
