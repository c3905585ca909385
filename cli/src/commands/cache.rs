use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use tensorfile::ops::{self, CacheReport};
use tensorfile::{Residency, Store};

use crate::input::Opening;
use crate::outcome::{Outcome, Status};
use crate::progress::bar;
use crate::table::Column::{Left, Right};
use crate::table::write_table;
use crate::text::{size, write_json};

#[derive(Args)]
pub struct Cache {
    /// A file, a model's folder, or a dataset or one of its parts
    path: PathBuf,
    /// Read the files into the page cache, and wait until they are there
    #[arg(long)]
    warm: bool,
    /// Drop the files from the page cache, before any warming
    #[arg(long)]
    evict: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: Opening,
}

impl Cache {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let store = self.opening.open(&self.path)?;
        if self.evict {
            ops::evict(&store)?;
        }
        if self.warm {
            ops::warm(&store, &bar("warming"))?;
        }
        let found = ops::residency(&store)?;
        Status::Fine.after(match self.json {
            true => write_json(out, &Report::new(&store, &found)),
            false => write_text(out, &store, &found),
        })
    }
}

fn write_text(out: &mut impl Write, store: &Store, found: &CacheReport) -> io::Result<()> {
    let row = |(name, cached): (&str, &Residency)| {
        [name.to_owned(), size(cached.resident_bytes), size(cached.total_bytes), share(cached)]
    };
    let columns = [Left("name"), Right("cached"), Right("size"), Right("")];
    write_table(out, columns, store.names().zip(&found.tensors).map(row))?;
    let (resident, total) = (size(found.files.resident_bytes), size(found.files.total_bytes));
    writeln!(out, "{resident} of {total} cached ({})", share(&found.files))
}

/// Rounded down, so that 100% means all.
fn share(cached: &Residency) -> String {
    let percent = (u128::from(cached.resident_bytes) * 100).checked_div(cached.total_bytes.into());
    format!("{}%", percent.unwrap_or(100))
}

#[derive(Serialize)]
struct Report<'a> {
    cached_bytes: u64,
    bytes: u64,
    tensors: Vec<Cached<'a>>,
}

#[derive(Serialize)]
struct Cached<'a> {
    name: &'a str,
    cached_bytes: u64,
    bytes: u64,
}

impl<'a> Report<'a> {
    fn new(store: &'a Store, found: &CacheReport) -> Self {
        let cached = |(name, tensor): (&'a str, &Residency)| Cached {
            name,
            cached_bytes: tensor.resident_bytes,
            bytes: tensor.total_bytes,
        };
        Self {
            cached_bytes: found.files.resident_bytes,
            bytes: found.files.total_bytes,
            tensors: store.names().zip(&found.tensors).map(cached).collect(),
        }
    }
}
