//! Whole jobs over files, and the command. `tensorfile._ops` gives the results their classes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use tensorfile::ops::{self, ConvertOptions, DiffOptions, Integrity, Verification, VerifyOptions};
use tensorfile::{OpenOptions, Store};

use crate::dtype::DTypeArg;
use crate::gil;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(convert, module)?)?;
    module.add_function(wrap_pyfunction!(verify, module)?)?;
    module.add_function(wrap_pyfunction!(diff, module)?)?;
    module.add_function(wrap_pyfunction!(repair, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}

fn open(path: &Path) -> tensorfile::Result<Store> {
    // SAFETY: by the user's promise (see the crate's docs), nothing changes the file during the job.
    unsafe { OpenOptions::new().without_locks().open(path) }
}

/// `tensorfile._ops.Conversion`.
#[derive(FromPyObject)]
struct Conversion {
    dtype: Option<DTypeArg>,
    only: Vec<String>,
    exclude: Vec<String>,
    max_shard_size: Option<u64>,
    duplicate_tied: bool,
    verify: bool,
}

/// Returns what the target could not hold.
#[pyfunction]
fn convert(
    py: Python<'_>,
    source: PathBuf,
    target: PathBuf,
    asked: Conversion,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<Vec<String>> {
    let mut options =
        ConvertOptions::new().duplicate_tied(asked.duplicate_tied).verify(asked.verify);
    options = asked.only.into_iter().fold(options, ConvertOptions::only);
    options = asked.exclude.into_iter().fold(options, ConvertOptions::exclude);
    options = asked.max_shard_size.into_iter().fold(options, ConvertOptions::max_shard_size);
    if let Some(dtype) = asked.dtype {
        options = options.float_dtype(dtype.native()?);
    }
    gil::interruptible(py, progress, |progress| {
        let mut losses = Vec::new();
        let note = |loss: &str| losses.push(loss.to_owned());
        ops::convert(&open(&source)?, target, &options.progress(progress), note)?;
        Ok(losses)
    })
}

/// A name, its integrity, what is wrong, and its counts of NaN and of infinities.
type Check = (String, &'static str, Option<String>, Option<(u64, u64)>);

/// Returns whether it passes, each tensor's check, and the faults of the files as a whole.
#[pyfunction]
fn verify(
    py: Python<'_>,
    path: PathBuf,
    finite: bool,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<(bool, Vec<Check>, Vec<String>)> {
    let found = gil::interruptible(py, progress, |progress| match open(&path) {
        Ok(store) => ops::verify(&store, &VerifyOptions::new().finite(finite).progress(progress)),
        Err(error) => Verification::from_open_error(error),
    })?;
    let checks = found.tensors.iter().map(|check| {
        let why = match &check.integrity {
            Integrity::Damaged(why) | Integrity::Unreadable(why) => Some(why.to_string()),
            _ => None,
        };
        (check.name.clone(), check.integrity.name(), why, check.non_finite)
    });
    Ok((found.passes(), checks.collect(), found.faults.iter().map(ToString::to_string).collect()))
}

/// A name, its verdict, whether that passes, how many elements differ, and by how much at most.
type Compared = (String, &'static str, bool, Option<(u64, f64, f64)>);

/// Returns whether all is the same, each tensor's outcome, and the keys of metadata that differ.
#[pyfunction]
fn diff(
    py: Python<'_>,
    paths: (PathBuf, PathBuf),
    tolerance: (f64, f64),
    ignore_dtype: bool,
    metadata: bool,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<(bool, Vec<Compared>, Vec<String>)> {
    let options = DiffOptions::new().tolerance(tolerance.0, tolerance.1);
    let options = options.ignore_dtype(ignore_dtype).metadata(metadata);
    let found = gil::interruptible(py, progress, |progress| {
        ops::diff(&open(&paths.0)?, &open(&paths.1)?, &options.progress(progress))
    })?;
    let compared = found.tensors.iter().map(|tensor| {
        let by = tensor.deviation.map(|by| (by.differing, by.max_absolute, by.max_relative));
        (tensor.name.clone(), tensor.verdict.name(), tensor.verdict.passes(), by)
    });
    Ok((found.is_same(), compared.collect(), found.metadata))
}

/// Finishes or discards interrupted edits, and removes what killed writers left in the same folder.
/// Returns a line for each thing that it did.
#[pyfunction]
fn repair(py: Python<'_>, path: PathBuf) -> PyResult<Vec<String>> {
    Ok(gil::released(py, || ops::repair(path))?.iter().map(ToString::to_string).collect())
}

/// Runs the `tensorfile` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    gil::released(py, || Ok(tensorfile_cli::run(arguments)))
}
