use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use tensorfile::ops::{self, Bin, Statistics, TensorInfo};
use tensorfile::{DTypeKind, ErrorKind, Store, Tensor, Value};

use crate::input::{Choice, Opening};
use crate::outcome::{Outcome, Status};
use crate::progress::bar;
use crate::table::Column::{Left, Right};
use crate::table::write_table;
use crate::text::{Inert, grouped, rounded, size};

#[derive(Args)]
pub struct Show {
    /// A file, a model's folder, a dataset, a URL, or - for standard input
    path: PathBuf,
    #[command(flatten)]
    choice: Choice,
    /// The most bars that the histogram has; 0 leaves it out
    #[arg(long, value_name = "N", default_value_t = 10)]
    bins: u8,
    #[command(flatten)]
    opening: Opening,
}

impl Show {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let store = self.opening.open(&self.path)?;
        if self.choice.name.is_none() && self.choice.slice.is_none() && store.len() != 1 {
            show_all(out, &store)?;
        } else {
            let (name, tensor) = self.choice.take(&store)?;
            show_one(out, name, &tensor, self.bins.into())?;
        }
        if self.choice.name.is_none() {
            super::ls::write_unreadable(out, &store)?;
        }
        Ok(Status::Fine)
    }
}

fn show_one(out: &mut impl Write, name: &str, tensor: &Tensor, bins: usize) -> Outcome<()> {
    let (dtype, shape, bytes) = (tensor.dtype(), tensor.shape(), size(tensor.byte_len() as u64));
    writeln!(out, "{}: {dtype} {shape:?}, {bytes}\n", Inert(name))?;
    match ops::preview(tensor) {
        Ok(values) => writeln!(out, "{values}")?,
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            return Ok(writeln!(out, "{error}")?);
        }
        Err(error) => return Err(error.into()),
    }
    if dtype.kind() == DTypeKind::Opaque || tensor.is_empty() {
        return Ok(());
    }
    // The values can be looked at while the rest is worked out.
    out.flush()?;

    let statistics = ops::statistics(tensor, &bar("reading"))?;
    writeln!(
        out,
        "{}",
        if dtype.kind() == DTypeKind::Complex { "\nof the magnitudes:" } else { "" }
    )?;
    for (label, figure) in FIGURES.into_iter().zip(figures(&statistics)) {
        writeln!(out, "{label:5}  {figure}")?;
    }
    out.flush()?;
    let histogram = ops::histogram(tensor, &statistics, bins, &bar("counting"))?;
    if let Some(tallest) = histogram.iter().map(|bin| bin.count).max() {
        const LONGEST_BAR: u128 = 50;
        let row = |&Bin { from, count, .. }: &Bin| {
            let len = (u128::from(count) * LONGEST_BAR).div_ceil(tallest.max(1).into());
            [rounded(from), grouped(count), "#".repeat(len as usize)]
        };
        writeln!(out)?;
        write_table(out, [Right("from"), Right("count"), Left("")], histogram.iter().map(row))?;
    }
    Ok(())
}

fn show_all(out: &mut impl Write, store: &Store) -> Outcome<()> {
    let summaries = ops::summarize(store, &bar("reading"))?;
    let row = |(tensor, statistics): (TensorInfo<'_>, Option<Statistics>)| {
        let [min, max, mean, std, zeros, nan, inf] = match statistics {
            Some(statistics) => figures(&statistics),
            None => FIGURES.map(|_| "-".to_owned()),
        };
        let (dtype, shape) = (tensor.dtype.to_string(), format!("{:?}", tensor.shape));
        [tensor.name.to_owned(), dtype, shape, min, max, mean, std, zeros, nan, inf]
    };
    let [min, max, mean, std, zeros, nan, inf] = FIGURES.map(Right);
    let columns =
        [Left("name"), Left("dtype"), Left("shape"), min, max, mean, std, zeros, nan, inf];
    if store.is_empty() {
        writeln!(out, "there are no tensors")?;
    }
    Ok(write_table(out, columns, ops::list(store)?.into_iter().zip(summaries).map(row))?)
}

const FIGURES: [&str; 7] = ["min", "max", "mean", "std", "zeros", "NaN", "Inf"];

fn figures(statistics: &Statistics) -> [String; 7] {
    let bound = |bound: &Option<Value>| match bound.as_ref()? {
        whole @ (Value::I64(_) | Value::U64(_)) => Some(whole.to_string()),
        real => real.as_f64().map(rounded),
    };
    let Statistics { min, max, mean, std, zeros, nan, infinite, .. } = statistics;
    let [min, max, mean, std] = [bound(min), bound(max), mean.map(rounded), std.map(rounded)]
        .map(|figure| figure.unwrap_or_else(|| "-".to_owned()));
    [min, max, mean, std, grouped(*zeros), grouped(*nan), grouped(*infinite)]
}
