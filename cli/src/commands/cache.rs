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
    #[arg(required = true)]
    path: Option<PathBuf>,
    /// Read the files into the page cache, and wait until they are there
    #[arg(long)]
    warm: bool,
    /// Drop the files from the page cache, before any warming
    #[arg(long)]
    evict: bool,
    /// List the files that were fetched from URLs, and take no path
    #[cfg(feature = "remote")]
    #[arg(long, conflicts_with_all = ["path", "warm", "evict"])]
    list: bool,
    /// Delete the files that were fetched from URLs, and take no path
    #[cfg(feature = "remote")]
    #[arg(long, conflicts_with_all = ["path", "warm", "evict", "list"])]
    clear: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: Opening,
}

impl Cache {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        #[cfg(feature = "remote")]
        if self.list || self.clear {
            let run = if self.list { fetched::list } else { fetched::clear };
            return run(out, self.json);
        }
        let store = self.opening.open(&self.path.unwrap_or_default())?;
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

/// The cache on the disk, of files that were fetched from URLs.
#[cfg(feature = "remote")]
mod fetched {
    use std::time::UNIX_EPOCH;

    use serde_json::json;
    use tensorfile_remote::{Cache, CachedFile};

    use super::{Left, Outcome, Right, Status, Write, size, write_json, write_table};
    use crate::text::Inert;

    pub fn list(out: &mut impl Write, as_json: bool) -> Outcome {
        let cache = Cache::from_env()?;
        let (files, folder) = (cache.list()?, cache.path().to_string_lossy());
        let total: u64 = files.iter().map(|file| file.cached).sum();
        if as_json {
            let describe = |file: &CachedFile| {
                let used = file.used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
                let CachedFile { location, cached, len, .. } = file;
                json!({"location": location, "cached_bytes": cached, "bytes": len, "used": used})
            };
            let files: Vec<_> = files.iter().map(describe).collect();
            let report = json!({"folder": folder, "cached_bytes": total, "files": files});
            return Status::Fine.after(write_json(out, &report));
        }
        let row = |file: CachedFile| [file.location, size(file.cached), size(file.len)];
        let columns = [Left("location"), Right("cached"), Right("size")];
        write_table(out, columns, files.into_iter().map(row))?;
        Status::Fine.after(writeln!(out, "{} cached in {}", size(total), Inert(&folder)))
    }

    pub fn clear(out: &mut impl Write, as_json: bool) -> Outcome {
        let freed = Cache::from_env()?.clear()?;
        Status::Fine.after(match as_json {
            true => write_json(out, &json!({"removed_bytes": freed})),
            false => writeln!(out, "removed {}", size(freed)),
        })
    }
}
