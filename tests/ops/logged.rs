//! The records that the library logs, for the thread that asks.

use std::cell::RefCell;

thread_local! {
    static LOGGED: RefCell<Vec<(log::Level, String)>> = const { RefCell::new(Vec::new()) };
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = format!("{}: {}\n", record.target(), record.args());
        LOGGED.with_borrow_mut(|all| all.push((record.level(), line)));
    }

    fn flush(&self) {}
}

/// Runs `work`, which must succeed, and gives a line for each warning: its target and its text.
pub fn warnings(work: impl FnOnce() -> tensorfile::Result<()>) -> String {
    logged(log::Level::Warn, work)
}

/// Like [`warnings`], for routine events.
pub fn records(work: impl FnOnce() -> tensorfile::Result<()>) -> String {
    logged(log::Level::Info, work)
}

fn logged(level: log::Level, work: impl FnOnce() -> tensorfile::Result<()>) -> String {
    let _installed_once = log::set_logger(&Logger);
    log::set_max_level(log::LevelFilter::Info);
    LOGGED.take();
    work().unwrap();
    LOGGED.take().into_iter().filter(|(at, _)| *at == level).map(|(_, line)| line).collect()
}
