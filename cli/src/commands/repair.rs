use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use tensorfile::ops;

use crate::input::require_path;
use crate::outcome::{Outcome, Status};
use crate::text::Inert;

#[derive(Args)]
pub struct Repair {
    /// A file, a model's folder or a dataset
    path: PathBuf,
}

impl Repair {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let done = ops::repair(require_path(&self.path)?)?;
        Status::Fine.after(match done.is_empty() {
            true => writeln!(out, "nothing to repair"),
            false => done.iter().try_for_each(|step| writeln!(out, "{}", Inert(&step.to_string()))),
        })
    }
}
