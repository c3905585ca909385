//! Writes a dataset from several threads, then reads it as a training job would: shuffled, split
//! between ranks, interrupted and resumed.
//!
//! ```sh
//! cargo run --example training_reader            # in a temporary folder
//! cargo run --example training_reader -- my-set  # keeps it; a second run adds no rows
//! ```

use std::error::Error;
use std::path::{Path, PathBuf};
use std::thread;

use tensorfile::dataset::{Appender, Column, Dataset, Order, Rows, Schema};
use tensorfile::{DType, Result, Tensor};

const WRITERS: usize = 3;
const CHUNKS: usize = 4;
const CHUNK_ROWS: usize = 250;
const FEATURES: usize = 16;

const SEED: u64 = 42;
const BATCH_ROWS: usize = 32;

fn main() -> Result<(), Box<dyn Error>> {
    let temporary = tempfile::tempdir()?;
    let path = std::env::args_os().nth(1).map_or(temporary.path().join("set"), PathBuf::from);
    thread::scope(|scope| {
        let path = &path;
        let writers: Vec<_> =
            (0..WRITERS).map(|n| scope.spawn(move || write_part(path, n))).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })?;

    // SAFETY: only appenders change this folder.
    let dataset = unsafe { Dataset::open(&path)? };
    println!("{} rows in {} parts: {:?}", dataset.len(), dataset.parts().count(), dataset.schema());

    for epoch in 0..2 {
        let order = Order::shuffled(dataset.len(), SEED, epoch);
        println!("epoch {epoch} starts with rows {:?}", order.clone().take(4).collect::<Vec<_>>());

        // Two ranks take 10 steps each and stop. All that a checkpoint needs is how many rows they
        // took, so three ranks can finish the epoch.
        let mut seen = Vec::new();
        for rank in 0..2 {
            seen.extend(train(&dataset, order.clone().split(rank, 2)?, 10)?);
        }
        let position = seen.len();
        for rank in 0..3 {
            seen.extend(train(
                &dataset,
                order.clone().resume(position).split(rank, 3)?,
                usize::MAX,
            )?);
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..dataset.len()));
        println!("epoch {epoch} resumed at {position}, and saw each row once");
    }

    // A language model wants windows instead: 128 inputs and one more target, widened on the way.
    let windows = dataset.windows("tokens", 129, 128)?;
    let picked: Vec<usize> = Order::shuffled(windows.len(), SEED, 0).take(8).collect();
    let mut tokens = vec![0i64; picked.len() * 129];
    windows.gather_into("tokens", &picked, &mut tokens)?;
    println!("{} windows; number {} starts {:?}", windows.len(), picked[0], &tokens[..6]);
    Ok(())
}

/// Safe to run again after a crash: the part remembers which chunk comes next.
fn write_part(path: &Path, writer: usize) -> Result<()> {
    let schema = Schema::new([
        Column::fixed("features", DType::BF16, &[FEATURES]),
        Column::fixed("label", DType::U8, &[]),
        Column::ragged("tokens", DType::U16, &[]),
    ])?;
    let mut appender = Appender::resume_part(path, &writer.to_string(), &schema)?;
    let next_chunk = appender.state().and_then(|state| state.parse().ok()).unwrap_or(0);
    for chunk in next_chunk..CHUNKS {
        let first = (writer * CHUNKS + chunk) * CHUNK_ROWS;
        let ids = first..first + CHUNK_ROWS;
        let labels: Vec<u8> = ids.clone().map(|id| (id % 10) as u8).collect();
        let features = labels.iter().flat_map(|&label| [f32::from(label); FEATURES]).collect();
        let features = Tensor::from_vec(features, &[CHUNK_ROWS, FEATURES])?;
        let tokens = ids.map(|id| Tensor::from_vec(vec![id as u16; id % 20], &[id % 20]));
        appender.append([
            ("features", features.to_dtype(DType::BF16)?.into()),
            ("label", Tensor::from_vec(labels, &[CHUNK_ROWS])?.into()),
            ("tokens", Rows::Each(tokens.collect::<Result<_>>()?)),
        ])?;
        appender.commit_with_state(&(chunk + 1).to_string())?;
    }
    Ok(())
}

/// Stands in for one rank's training loop, and returns the rows that it took.
fn train(dataset: &Dataset, order: Order, steps: usize) -> Result<Vec<usize>> {
    let mut taken = Vec::new();
    for batch in dataset.batches(order, BATCH_ROWS)?.take(steps) {
        let batch = batch?;
        let features = batch.tensor("features")?.to_vec::<f32>()?;
        let labels = batch.tensor("label")?.view::<u8>()?;
        let (tokens, offsets) = (batch.tensor("tokens")?.view::<u16>()?, batch.offsets("tokens")?);
        for (row, &id) in batch.indices().iter().enumerate() {
            assert_eq!(features[row * FEATURES], f32::from(labels[row]));
            assert_eq!(tokens[offsets[row]..offsets[row + 1]], vec![id as u16; id % 20]);
        }
        taken.extend(batch.indices());
    }
    Ok(taken)
}
