//! Whole jobs over files, and the command. `tensorfile._ops` gives the results their classes.

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorfile::ops::{self, ConvertOptions, DiffOptions, Integrity, Statistics, VerifyOptions};
use tensorfile::{OpenOptions, Source, Store};

use crate::dtype::DTypeArg;
use crate::error::OrRaise;
use crate::error::raise;
use crate::imports::from_attributes;
use crate::location::{LocalPath, Location};
use crate::memory::ReadGuard;
use crate::tensor::PyTensor;
use crate::{gil, limits, metadata};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(convert, module)?)?;
    module.add_function(wrap_pyfunction!(verify, module)?)?;
    module.add_function(wrap_pyfunction!(diff, module)?)?;
    module.add_function(wrap_pyfunction!(statistics, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(repair, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}

fn opening(limits: &limits::Changes) -> PyResult<OpenOptions> {
    let options = OpenOptions::new().limits(limits::defaults_with(limits)?);
    // SAFETY: by the user's promise (see the crate's docs), nothing changes the file during the job.
    Ok(unsafe { options.without_locks() })
}

/// Opens a file, a model or a dataset.
fn open(source: Source<'_>, options: &OpenOptions) -> tensorfile::Result<Store> {
    // SAFETY: as in `opening`.
    unsafe { ops::open(source, options) }
}

from_attributes! {
    /// `tensorfile._ops.Conversion`.
    struct Conversion {
        dtype: Option<DTypeArg>,
        only: Vec<String>,
        exclude: Vec<String>,
        renaming: Renaming,
        max_shard_size: Option<u64>,
        duplicate_tied: bool,
        variant: Option<String>,
        no_clobber: bool,
        weights_only: bool,
        drop_unread: bool,
        verify: bool,
        wait: f64,
        dequantize: bool,
    }
}

from_attributes! {
    /// `tensorfile._renaming.Renaming`.
    pub(crate) struct Renaming {
        strip_prefix: Vec<String>,
        rename_regex: Vec<(String, String)>,
    }
}

impl Renaming {
    pub(crate) fn for_library(&self) -> PyResult<tensorfile::Renaming> {
        let new = tensorfile::Renaming::new();
        let stripped = self.strip_prefix.iter().fold(new, tensorfile::Renaming::strip_prefix);
        let mut pairs = self.rename_regex.iter();
        pairs.try_fold(stripped, |all, (pattern, text)| all.regex(pattern, text)).or_raise()
    }
}

#[pyfunction]
fn convert(
    py: Python<'_>,
    source: Location,
    target: LocalPath,
    asked: Conversion,
    limits: limits::Changes,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let mut options =
        ConvertOptions::new().duplicate_tied(asked.duplicate_tied).verify(asked.verify);
    options = options.rename(asked.renaming.for_library()?);
    options = options.no_clobber(asked.no_clobber).weights_only(asked.weights_only);
    options = options.drop_unread(asked.drop_unread);
    options = asked.only.into_iter().fold(options, ConvertOptions::only);
    options = asked.exclude.into_iter().fold(options, ConvertOptions::exclude);
    options = asked.max_shard_size.into_iter().fold(options, ConvertOptions::max_shard_size);
    options = gil::timeout(asked.wait).into_iter().fold(options, ConvertOptions::lock_timeout);
    if let Some(dtype) = asked.dtype {
        options = options.float_dtype(dtype.native()?);
    }
    let opening = opening(&limits)?.dequantize(asked.dequantize);
    let opening = asked.variant.into_iter().fold(opening, OpenOptions::variant);
    gil::committing(py, progress, |progress| {
        ops::convert_source(source.source()?, target, &opening, open, &options.progress(progress))
    })
}

/// A name, its integrity, what is wrong, and its counts of NaN and of infinities.
type Check = (String, &'static str, Option<String>, Option<(u64, u64)>);

/// Whether it passes, each tensor's check, the faults of the files as a whole, and the notes.
type Verified = (bool, Vec<Check>, Vec<String>, Vec<String>);

#[pyfunction]
fn verify(
    py: Python<'_>,
    source: Location,
    finite: bool,
    limits: limits::Changes,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<Verified> {
    let (opening, options) = (opening(&limits)?, VerifyOptions::new().finite(finite));
    let found = gil::interruptible(py, progress, |progress| {
        ops::verify_source(source.source()?, &opening, open, &options.progress(progress))
    })?;
    let checks = found.tensors.iter().map(|check| {
        let why = match &check.integrity {
            Integrity::Damaged(why) | Integrity::Unreadable(why) => Some(why.to_string()),
            _ => None,
        };
        (check.name.clone(), check.integrity.name(), why, check.non_finite)
    });
    let faults = found.faults.iter().map(ToString::to_string).collect();
    Ok((found.passes(), checks.collect(), faults, found.notes))
}

from_attributes! {
    /// `tensorfile._ops.Comparison`.
    struct Comparison {
        atol: f64,
        rtol: f64,
        ignore_dtype: bool,
        metadata: bool,
        renaming: Renaming,
    }
}

/// A name, its verdict, whether that passes, and the figures of a `tensorfile.TensorDiff`.
type Compared = (String, &'static str, bool, Option<(u64, f64, f64, f64, Option<f64>)>);

/// Returns whether all is the same, each tensor's outcome, and the keys of metadata that differ.
#[pyfunction]
fn diff(
    py: Python<'_>,
    sources: (Location, Location),
    asked: Comparison,
    limits: limits::Changes,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<(bool, Vec<Compared>, Vec<String>)> {
    let options =
        DiffOptions::new().tolerance(asked.atol, asked.rtol).rename(asked.renaming.for_library()?);
    let options = options.ignore_dtype(asked.ignore_dtype).metadata(asked.metadata);
    let opening = opening(&limits)?;
    let found = gil::interruptible(py, progress, |progress| {
        let (a, b) = (open(sources.0.source()?, &opening)?, open(sources.1.source()?, &opening)?);
        ops::diff(&a, &b, &options.progress(progress))
    })?;
    let compared = found.tensors.iter().map(|tensor| {
        let by = tensor
            .deviation
            .map(|by| (by.differing, by.max_absolute, by.max_relative, by.rmse, by.cosine));
        (tensor.name.clone(), tensor.verdict.name(), tensor.verdict.passes(), by)
    });
    Ok((found.is_same(), compared.collect(), found.metadata))
}

/// Returns the fields of `tensorfile.Statistics`.
#[pyfunction]
fn statistics<'py>(
    array: &Bound<'py, PyAny>,
    progress: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let (py, guard) = (array.py(), ReadGuard::new(&PyTensor::on_host(array)?));
    let Statistics { finite, nan, infinite, zeros, min, max, mean, std, .. } =
        gil::interruptible(py, progress, |progress| ops::statistics(&guard.get(), &progress))?;
    let fields = PyDict::new(py);
    for (name, count) in
        [("finite", finite), ("nan", nan), ("infinite", infinite), ("zeros", zeros)]
    {
        fields.set_item(name, count)?;
    }
    for (name, bound) in [("min", min), ("max", max)] {
        fields.set_item(name, bound.map(|value| metadata::to_object(py, &value)).transpose()?)?;
    }
    fields.set_item("mean", mean)?;
    fields.set_item("std", std)?;
    Ok(fields)
}

/// Finishes or discards interrupted edits, cuts a dataset's uncommitted rows, and removes what killed
/// writers left in the same folder. Returns a line for each thing that it did.
#[pyfunction]
fn repair(py: Python<'_>, path: LocalPath) -> PyResult<Vec<String>> {
    let done = gil::interruptible(py, None, |progress| ops::repair_with(path, &progress))?;
    Ok(done.iter().map(ToString::to_string).collect())
}

/// Reads a number of bytes such as "4096", "5GB" or "500MiB".
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    tensorfile_cli::parse_size(text).or_else(|why| raise!(PyValueError, "{why}, not '{text}'"))
}

/// Runs the `tensorfile` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tensorfile_cli::run(arguments))
}
