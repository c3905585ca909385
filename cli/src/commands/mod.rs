//! One module a command: its arguments, and how it prints its results.

mod cache;
mod cat;
mod checksum;
mod convert;
mod diff;
mod edit;
mod ls;
mod repair;
mod show;
mod verify;

use std::io::Write;

use clap::{CommandFactory, Subcommand};

use crate::Arguments;
use crate::outcome::{Outcome, Status};

#[derive(Subcommand)]
pub enum Command {
    /// List the tensors and the metadata
    Ls(ls::Ls),
    /// Show a tensor's values, statistics and histogram, or a summary of every tensor
    Show(show::Show),
    /// Write a tensor's elements to standard output, row-major and little-endian
    Cat(cat::Cat),
    /// Write the tensors to another format, dtype or set of shards
    Convert(convert::Convert),
    /// Change tensors and metadata in one transaction, in the order of the flags
    Edit(edit::Edit),
    /// Check tensors against their checksums, and shards against their index
    Verify(verify::Verify),
    /// Add the checksums that a safetensors model lacks
    Checksum(checksum::Checksum),
    /// Finish or discard interrupted writes, and remove what they left behind
    Repair(repair::Repair),
    /// Compare the tensors of two files, whatever their formats
    Diff(diff::Diff),
    /// Show, fill or empty the file's part of the page cache
    Cache(cache::Cache),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        match self {
            Self::Ls(command) => command.run(out),
            Self::Show(command) => command.run(out),
            Self::Cat(command) => command.run(out),
            Self::Convert(command) => command.run(),
            Self::Edit(command) => command.run(),
            Self::Verify(command) => command.run(out),
            Self::Checksum(command) => command.run(out),
            Self::Repair(command) => command.run(out),
            Self::Diff(command) => command.run(out),
            Self::Cache(command) => command.run(out),
            Self::Completions { shell } => {
                // The generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut Arguments::command(),
                    "tensorfile",
                    &mut script,
                );
                Status::Fine.after(out.write_all(&script))
            }
        }
    }
}
