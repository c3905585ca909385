//! How a command ends.

use std::fmt::Display;
use std::io::{self, Write};

use crate::text::Inert;

pub type Outcome<T = Status> = Result<T, Failure>;

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Fine = 0,
    /// Differences or damage.
    Found = 1,
    Failed = 2,
}

impl Status {
    /// Keeps this status if the reader closed the pipe, and fails for any other error of printing.
    pub fn after(self, printed: io::Result<()>) -> Outcome {
        match printed {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
            _ => Ok(self),
        }
    }
}

#[derive(Debug)]
pub enum Failure {
    /// The reader closed the pipe, as `head` does.
    ClosedPipe,
    Message(String),
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self::Message(message.to_string())
    }

    pub fn report(self) -> Status {
        let Self::Message(message) = self else { return Status::Fine };
        say("error", message);
        Status::Failed
    }
}

impl From<tensorfile::Error> for Failure {
    fn from(error: tensorfile::Error) -> Self {
        match error.kind() {
            _ if error.io_error().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) => {
                Self::ClosedPipe
            }
            tensorfile::ErrorKind::LimitExceeded => Self::new(format_args!("{error}; see --limit")),
            _ => Self::new(error),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::new(format_args!("cannot write the output: {cause}")),
        }
    }
}

pub fn warn(message: impl Display) {
    say("warning", message);
}

/// Prints the library's warnings on standard error, as the command does.
#[derive(Debug)]
pub struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.level() <= log::Level::Warn && metadata.target().starts_with("tensorfile")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            warn(record.args());
        }
    }

    fn flush(&self) {}
}

fn say(level: &str, message: impl Display) {
    crate::progress::wipe_fetching_bar();
    // `eprintln!` would panic if standard error were closed.
    let _nowhere_to_say_so = writeln!(io::stderr(), "{level}: {}", Inert(&message.to_string()));
}
