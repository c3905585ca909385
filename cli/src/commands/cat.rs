use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use clap::Args;
use tensorfile::DType;

use crate::input::{Choice, Opening};
use crate::outcome::{Failure, Outcome, Status};

#[derive(Args)]
pub struct Cat {
    /// A file, a model's folder, a dataset, a URL, or - for standard input
    path: PathBuf,
    #[command(flatten)]
    choice: Choice,
    /// Convert the elements to this dtype
    #[arg(long, value_name = "T")]
    dtype: Option<DType>,
    #[command(flatten)]
    opening: Opening,
}

impl Cat {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let store = self.opening.open(&self.path)?;
        let (_, tensor) = self.choice.take(&store)?;
        if io::stdout().is_terminal() {
            return Err(Failure::new(
                "`cat` writes binary, and the output is a terminal; redirect it, or use `show`",
            ));
        }
        tensor.write_to(self.dtype.unwrap_or(tensor.dtype()), out)?;
        Ok(Status::Fine)
    }
}
