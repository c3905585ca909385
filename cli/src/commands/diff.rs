use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use tensorfile::ops::{self, Deviation, DiffOptions, TensorDiff, Verdict};
use tensorfile::{TensorSpec, Value};

use crate::input::{Opening, is_stdin};
use crate::outcome::{Failure, Outcome, Status};
use crate::progress::bar;
use crate::renaming::Rules;
use crate::table::Column::{Left, Right};
use crate::table::write_table;
use crate::text::{counted, grouped, rounded, write_json};

#[derive(Args)]
pub struct Diff {
    /// A file, a model's folder, a dataset, a URL, or - for standard input
    a: PathBuf,
    /// Another; relative differences are relative to this one
    b: PathBuf,
    /// Let elements pass when |a - b| <= atol + rtol * |b|
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    atol: f64,
    /// See --atol
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    rtol: f64,
    /// Let tensors of different dtypes pass if their values do
    #[arg(long)]
    ignore_dtype: bool,
    /// Compare the metadata too
    #[arg(long)]
    metadata: bool,
    #[command(flatten)]
    renames: Rules,
    /// Give RMSE and cosine similarity as columns, for every tensor that differs
    #[arg(long)]
    similarity: bool,
    /// Print JSON, with every tensor
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: Opening,
}

impl Diff {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        if is_stdin(&self.a) && is_stdin(&self.b) {
            return Err(Failure::new("only one side can be standard input"));
        }
        let (a, b) = (self.opening.open(&self.a)?, self.opening.open(&self.b)?);
        let options = DiffOptions::new()
            .tolerance(self.atol, self.rtol)
            .ignore_dtype(self.ignore_dtype)
            .metadata(self.metadata)
            .rename(self.renames.renaming()?);
        let found = ops::diff(&a, &b, &options.progress(bar("comparing")))?;
        let status = if found.is_same() { Status::Fine } else { Status::Found };
        status.after(match self.json {
            true => write_json(out, &Report::new(&found)),
            false => write_text(out, &found, self.similarity),
        })
    }
}

fn write_text(out: &mut impl Write, found: &ops::Diff, similarity: bool) -> io::Result<()> {
    let unequal = found.tensors.iter().filter(|tensor| !matches!(tensor.verdict, Verdict::Equal));
    let tensors = unequal.clone().map(|tensor| {
        let figure = |pick: fn(Deviation) -> f64| tensor.deviation.map(pick).map(rounded);
        let absolute = figure(|deviation| deviation.max_absolute).unwrap_or_default();
        let relative = figure(|deviation| deviation.max_relative).unwrap_or_default();
        let rmse = figure(|deviation| deviation.rmse).unwrap_or_default();
        let cosine = tensor.deviation.and_then(cosine).unwrap_or_default();
        let mut difference = describe(tensor);
        difference.extend(tensor.deviation.filter(|_| !similarity).and_then(describe_similarity));
        [tensor.name.clone(), absolute, relative, rmse, cosine, difference]
    });
    let [name, difference] = ["name", "difference"].map(Left);
    let [absolute, relative, rmse, cosine] = ["max abs", "max rel", "rmse", "cosine"].map(Right);
    if similarity {
        write_table(out, [name, absolute, relative, rmse, cosine, difference], tensors)?;
    } else {
        let brief = tensors.map(|[name, abs, rel, _, _, difference]| [name, abs, rel, difference]);
        write_table(out, [name, absolute, relative, difference], brief)?;
    }
    for key in &found.metadata {
        writeln!(out, "metadata {key:?} differs")?;
    }

    let all = found.tensors.len() as u64;
    let close = unequal.clone().filter(|tensor| tensor.verdict.passes()).count() as u64;
    let different = unequal.count() as u64 - close;
    write!(out, "{}: {} equal", counted(all, "tensor"), grouped(all - close - different))?;
    for (count, label) in [(close, "within the tolerance"), (different, "different")] {
        if count > 0 {
            write!(out, ", {} {label}", grouped(count))?;
        }
    }
    writeln!(out)
}

fn describe(tensor: &TensorDiff) -> String {
    let (a, b) = match (&tensor.verdict, &tensor.a, &tensor.b) {
        (Verdict::Unreadable(why), ..) => return format!("unreadable: {why}"),
        (Verdict::Bytes, ..) => return "the bytes differ".to_owned(),
        (_, _, None) => return "only in A".to_owned(),
        (_, None, _) => return "only in B".to_owned(),
        (_, Some(a), Some(b)) => (a, b),
    };
    let mut parts = Vec::new();
    if a.shape() != b.shape() {
        parts.push(format!("shape {:?} vs {:?}", a.shape(), b.shape()));
    }
    if a.dtype() != b.dtype() {
        parts.push(format!("dtype {} vs {}", a.dtype(), b.dtype()));
    } else if matches!(tensor.verdict, Verdict::DType) {
        parts.push("the NumPy dtypes differ".to_owned());
    }
    match tensor.deviation {
        Some(Deviation { first: Some(first), differing, non_finite, .. }) => {
            let of = counted(a.shape().iter().product::<usize>() as u64, "value");
            let first = coordinates(first, a.shape());
            parts.push(format!("{} of {of}, first at {first:?}", grouped(differing)));
            parts.extend(
                (non_finite > 0).then(|| format!("{} with NaN or Inf", grouped(non_finite))),
            );
        }
        Some(Deviation { max_absolute: 0.0, .. }) => parts.push("equal values".to_owned()),
        Some(_) => parts.push("within the tolerance".to_owned()),
        None => {}
    }
    parts.join("; ")
}

/// `None` if at most one value differs, since the maximum then says it all.
fn describe_similarity(deviation: Deviation) -> Option<String> {
    let cosine = cosine(deviation).map(|cosine| format!(", cosine {cosine}")).unwrap_or_default();
    (deviation.differing != 1 && deviation.rmse > 0.0)
        .then(|| format!("; RMSE {}{cosine}", rounded(deviation.rmse)))
}

/// Similar tensors are told apart by the digits after the nines.
fn cosine(deviation: Deviation) -> Option<String> {
    deviation.cosine.map(|cosine| format!("{cosine:.8}"))
}

fn coordinates(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinates = shape.to_vec();
    for len in coordinates.iter_mut().rev() {
        (*len, position) = (position % *len, position / *len);
    }
    coordinates
}

#[derive(Serialize)]
struct Report<'a> {
    same: bool,
    tensors: Vec<Compared<'a>>,
    metadata: &'a [String],
}

#[derive(Serialize)]
struct Compared<'a> {
    name: &'a str,
    verdict: &'static str,
    a: Option<Side<'a>>,
    b: Option<Side<'a>>,
    differing: Option<u64>,
    non_finite: Option<u64>,
    first: Option<Vec<usize>>,
    /// A `Value` has a spelling for infinity, which JSON lacks.
    max_abs: Option<Value>,
    max_rel: Option<Value>,
    rmse: Option<Value>,
    cosine: Option<f64>,
}

#[derive(Serialize)]
struct Side<'a> {
    dtype: String,
    shape: &'a [usize],
}

impl<'a> Report<'a> {
    fn new(found: &'a ops::Diff) -> Self {
        let side =
            |spec: &'a TensorSpec| Side { dtype: spec.dtype().to_string(), shape: spec.shape() };
        let compared =
            |TensorDiff { name, verdict, a, b, deviation, .. }: &'a TensorDiff| Compared {
                name,
                verdict: verdict.name(),
                a: a.as_ref().map(side),
                b: b.as_ref().map(side),
                differing: deviation.map(|deviation| deviation.differing),
                non_finite: deviation.map(|deviation| deviation.non_finite),
                first: deviation
                    .and_then(|found| Some(coordinates(found.first?, a.as_ref()?.shape()))),
                max_abs: deviation.map(|deviation| deviation.max_absolute.into()),
                max_rel: deviation.map(|deviation| deviation.max_relative.into()),
                rmse: deviation.map(|deviation| deviation.rmse.into()),
                cosine: deviation.and_then(|deviation| deviation.cosine),
            };
        let tensors = found.tensors.iter().map(compared).collect();
        Self { same: found.is_same(), tensors, metadata: &found.metadata }
    }
}
