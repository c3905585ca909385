//! The `tensorfile` command as a function, so that the Python package can install it too.
//!
//! It parses arguments and prints results. The work is done by [`tensorfile::ops`].

mod commands;
mod input;
mod interrupt;
mod outcome;
mod parse;
mod progress;
mod renaming;
mod table;
mod text;
mod url;
mod writing;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};

use clap::Parser;

use crate::commands::Command;
pub use crate::outcome::Logger;
use crate::outcome::{Outcome, Status};
pub use crate::parse::size as parse_size;
pub use crate::url::Url;

/// Lists, shows, converts, edits and checks tensor files: safetensors, npy, npz, GGUF, PyTorch
/// checkpoints and dataset files.
#[derive(Parser)]
#[command(name = "tensorfile", bin_name = "tensorfile", version)]
#[command(after_help = "Exit status: 0 fine, 1 differences or damage found, 2 error.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

/// Runs the command on this process's standard streams, and returns its exit status: 0 if all is
/// well, 1 if differences or damage were found, 2 after an error.
///
/// The first of `args` is the program's name, as in [`std::env::args_os`]. Files are mapped, so
/// another program that truncates one meanwhile can end the process with `SIGBUS`.
///
/// Warnings come through the `log` crate, and this installs [`Logger`] to print them. A program
/// that has a logger already gets them there, and can pass them on to that one.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    let status = match Arguments::try_parse_from(args) {
        Ok(arguments) => execute(arguments.command).unwrap_or_else(|failure| failure.report()),
        Err(usage) => {
            let _nowhere_to_say_so = usage.print();
            if usage.use_stderr() { Status::Failed } else { Status::Fine }
        }
    };
    status as u8
}

fn execute(command: Command) -> Outcome {
    let mut out = BufWriter::with_capacity(64 << 10, progress::Output(io::stdout().lock()));
    let outcome = command.run(&mut out);
    progress::wipe_fetching_bar();
    interrupt::resume();
    outcome?.after(out.flush())
}
