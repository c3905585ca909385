//! The `tensorfile` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    tensorfile_cli::run(std::env::args_os()).into()
}
