use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use crate::input::Access;
use crate::outcome::{Outcome, Status};
use crate::progress::writing_bar;
use crate::text::counted;

#[derive(Args)]
pub struct Checksum {
    /// A safetensors file, or a model's folder
    path: PathBuf,
    /// Change the file itself, if its header has room; no other program may have it open
    #[arg(long)]
    in_place: bool,
    #[command(flatten)]
    access: Access,
}

impl Checksum {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let mut edit = self.access.begin_edit(&self.path, self.in_place)?;
        let added = edit.add_checksums()?;
        edit.set_progress(writing_bar("checksumming"));
        edit.commit()?;
        Status::Fine.after(match added {
            0 => writeln!(out, "every tensor has a checksum already"),
            _ => writeln!(out, "added {}", counted(added as u64, "checksum")),
        })
    }
}
