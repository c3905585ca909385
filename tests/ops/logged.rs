//! The warnings that the library logs, for the thread that asks.

use std::cell::RefCell;

thread_local! {
    static LOGGED: RefCell<String> = const { RefCell::new(String::new()) };
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        LOGGED.with_borrow_mut(|all| *all += &format!("{}: {}\n", record.target(), record.args()));
    }

    fn flush(&self) {}
}

/// Runs `work`, which must succeed, and gives a line for each warning: its target and its text.
pub fn warnings(work: impl FnOnce() -> tensorfile::Result<()>) -> String {
    let _installed_once = log::set_logger(&Logger);
    log::set_max_level(log::LevelFilter::Warn);
    LOGGED.take();
    work().unwrap();
    LOGGED.take()
}
