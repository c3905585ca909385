//! Writes a table of any length as `f16`, holding one batch of rows in memory at a time.
//!
//! ```sh
//! cargo run --release --example stream_write -- table.safetensors 1000000
//! ```

use std::error::Error;

use tensorfile::{DType, TensorRef, TensorSpec, Writer};

const COLUMNS: usize = 256;
const BATCH_ROWS: usize = 1024;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, rows] = &arguments[..] else {
        return Err("usage: stream_write PATH ROWS".into());
    };
    let rows: usize = rows.parse()?;

    // All of the space is reserved here, so a full disk is reported before any work is done.
    let mut writer = Writer::create(path, [TensorSpec::new("data", DType::F16, &[rows, COLUMNS])])?;
    let mut batch = Vec::with_capacity(BATCH_ROWS * COLUMNS);
    for first in (0..rows).step_by(BATCH_ROWS) {
        batch.clear();
        for row in first..rows.min(first + BATCH_ROWS) {
            batch.extend((0..COLUMNS).map(|column| (row % 1000) as f32 - column as f32));
        }
        writer.write("data", &TensorRef::from_slice(&batch, &[batch.len()])?)?;
    }
    // Whatever was at the path stays there until now.
    writer.finish()?;
    println!("wrote {rows} rows of {COLUMNS} to {path}");
    Ok(())
}
