//! What a commit and an opening cost in a dataset of ten million rows, beside one of a million.

use std::path::Path;

use tensorfile::dataset::{Appender, Column, Dataset, Schema};
use tensorfile::{DType, TensorRef};

use crate::files;
use crate::race::{Clock, Race, Result};

const ROW_ELEMENTS: usize = 128;
const BATCH_ROWS: usize = 1000;

/// The costs should be equal, and this leaves room for noise.
const TARGET: f64 = 0.9;

pub fn run(folder: &Path) -> Result {
    let values = files::random_floats(BATCH_ROWS * ROW_ELEMENTS);
    let batch = TensorRef::from_slice(&values, &[BATCH_ROWS, ROW_ELEMENTS])?;
    let (large_path, small_path) = (folder.join("large"), folder.join("small"));
    let mut large = filled(&large_path, &batch, 10_000_000)?;
    let mut small = filled(&small_path, &batch, 1_000_000)?;

    let commit = |clock: &mut Clock, appender: &mut Appender| {
        let before = appender.committed();
        clock.time(|| appender.append([("x", batch.clone())]).and_then(|()| appender.commit()))?;
        Ok(appender.committed() - before)
    };
    Race::new("append and commit 1,000 rows after 10 million", |clock| commit(clock, &mut large))
        .against("the same after 1 million", TARGET, |clock| commit(clock, &mut small))
        .run(41)?;

    let last_row = |clock: &mut Clock, path: &Path| {
        // SAFETY: committed rows are changed by nobody.
        let dataset = clock.time(|| unsafe { Dataset::open(path) })?;
        clock.time(|| Ok(dataset.row(dataset.len() - 1)?.tensor("x")?.to_vec::<f32>()?))
    };
    Race::new("open 10 million rows, read the last", |clock| last_row(clock, &large_path))
        .against("the same with 1 million", TARGET, |clock| last_row(clock, &small_path))
        .run(101)
}

fn filled(path: &Path, batch: &TensorRef<'_>, rows: usize) -> Result<Appender> {
    let schema = Schema::new([Column::fixed("x", DType::F32, &[ROW_ELEMENTS])])?;
    let mut appender = Appender::create(path, &schema)?;
    while appender.len() < rows {
        appender.append([("x", batch.clone())])?;
        if appender.len().is_multiple_of(100_000) {
            appender.commit()?;
        }
    }
    Ok(appender)
}
