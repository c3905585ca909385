use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use tensorfile::Source;
use tensorfile::ops::{self, Integrity, TensorCheck, Verification, VerifyOptions};

use crate::input::Opening;
use crate::outcome::{Outcome, Status};
use crate::progress::bar;
use crate::text::{Inert, counted, grouped, write_json};

#[derive(Args)]
pub struct Verify {
    /// A file, a model's folder, a dataset, a URL, or - for standard input
    path: PathBuf,
    /// Also look for NaN and infinite values
    #[arg(long)]
    finite: bool,
    /// Print JSON, with every tensor
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: Opening,
}

impl Verify {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let options = VerifyOptions::new().finite(self.finite).progress(bar("verifying"));
        let open = |source: Source<'_>, options: &_| self.opening.attempt(source, options);
        let source = self.opening.source(&self.path)?;
        let found = ops::verify_source(source, &self.opening.options(), open, &options)?;
        drop(options);
        let status = if found.passes() { Status::Fine } else { Status::Found };
        status.after(match self.json {
            true => write_json(out, &Report::new(&found)),
            false => write_text(out, &found, self.finite),
        })
    }
}

fn write_text(out: &mut impl Write, found: &Verification, finite: bool) -> io::Result<()> {
    for fault in &found.faults {
        writeln!(out, "{}", Inert(&fault.to_string()))?;
    }
    for note in &found.notes {
        writeln!(out, "note: {}", Inert(note))?;
    }
    if found.tensors.is_empty() && !found.faults.is_empty() {
        return Ok(());
    }
    for tensor in &found.tensors {
        if let Some(reason) = reason(tensor) {
            writeln!(out, "{}", Inert(&reason))?;
        }
        if let Some((nan, inf)) = tensor.non_finite.filter(|&counts| counts != (0, 0)) {
            writeln!(out, "tensor {:?}: {} NaN, {} Inf", tensor.name, grouped(nan), grouped(inf))?;
        }
    }

    type Applies<'a> = &'a dyn Fn(&TensorCheck) -> bool;
    let tallies: [(&str, Applies<'_>); 6] = [
        ("sound", &|tensor| matches!(tensor.integrity, Integrity::Sound)),
        ("with no checksum", &|tensor| matches!(tensor.integrity, Integrity::NoChecksum)),
        ("damaged", &|tensor| matches!(tensor.integrity, Integrity::Damaged(_))),
        ("unreadable", &|tensor| matches!(tensor.integrity, Integrity::Unreadable(_))),
        ("with NaN or Inf", &|tensor| tensor.non_finite.is_some_and(|counts| counts != (0, 0))),
        ("not searched for NaN or Inf", &|tensor| finite && tensor.non_finite.is_none()),
    ];
    write!(out, "{}", counted(found.tensors.len() as u64, "tensor"))?;
    let mut separator = ':';
    for (label, applies) in tallies {
        if let count @ 1.. = found.tensors.iter().filter(|tensor| applies(tensor)).count() {
            write!(out, "{separator} {} {label}", grouped(count as u64))?;
            separator = ',';
        }
    }
    writeln!(out)
}

fn reason(tensor: &TensorCheck) -> Option<String> {
    match &tensor.integrity {
        Integrity::Damaged(why) | Integrity::Unreadable(why) => Some(why.to_string()),
        _ => None,
    }
}

#[derive(Serialize)]
struct Report<'a> {
    passes: bool,
    faults: Vec<String>,
    notes: &'a [String],
    tensors: Vec<Checked<'a>>,
}

#[derive(Serialize)]
struct Checked<'a> {
    name: &'a str,
    integrity: &'static str,
    reason: Option<String>,
    nan: Option<u64>,
    inf: Option<u64>,
}

impl<'a> Report<'a> {
    fn new(found: &'a Verification) -> Self {
        let checked = |tensor: &'a TensorCheck| {
            let (nan, inf) = tensor.non_finite.unzip();
            let integrity = tensor.integrity.name();
            Checked { name: &tensor.name, integrity, reason: reason(tensor), nan, inf }
        };
        Self {
            passes: found.passes(),
            faults: found.faults.iter().map(ToString::to_string).collect(),
            notes: &found.notes,
            tensors: found.tensors.iter().map(checked).collect(),
        }
    }
}
