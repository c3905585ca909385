//! Dequantizes Q4_K and Q8_0 to `f32` with tensorfile and with candle, in turn, and prints how many
//! times as fast tensorfile is.
//!
//! Both read the same blocks from memory. candle dequantizes on one thread, so tensorfile is timed
//! on one thread as well as on all. Under `cargo test` this only checks that the two agree.

#[path = "../../../benches/rust/race.rs"]
mod race;

use candle_core::Device;
use candle_core::quantized::k_quants::{BlockQ4K, BlockQ8_0};
use candle_core::quantized::{GgmlType, QStorage, QTensor};
use race::{Race, Result};
use tensorfile::{DType, Tensor};

/// The shape of a feed-forward matrix in a model of seven billion parameters.
const ROWS: usize = 11008;
const COLUMNS: usize = 4096;
/// Quantizing is slow, so this many rows are made and then repeated.
const DISTINCT_ROWS: usize = 16;
const ROUNDS: usize = 11;

fn main() -> Result<()> {
    let is_timed = std::env::args().any(|argument| argument == "--bench");
    compare::<BlockQ4K>(DType::Q4K, is_timed)?;
    compare::<BlockQ8_0>(DType::Q8_0, is_timed)
}

fn compare<Block: GgmlType + 'static>(dtype: DType, is_timed: bool) -> Result<()> {
    let shape = [if is_timed { ROWS } else { DISTINCT_ROWS }, COLUMNS];
    let blocks = random_blocks::<Block>(shape[0]);
    let theirs = QTensor::new(QStorage::Cpu(Box::new(blocks.clone())), &shape)?;
    let ours = Tensor::from_owner(theirs.data()?.into_owned(), dtype, 0, None)?.reshape(&shape)?;

    let mut our_out = ours.to_vec::<f32>()?;
    let mut their_out = theirs.dequantize(&Device::Cpu)?.flatten_all()?.to_vec1::<f32>()?;
    assert!(our_out == their_out, "{dtype}: the new vectors differ");
    our_out.fill(f32::NAN);
    their_out.fill(f32::NAN);
    ours.read_into(&mut our_out)?;
    Block::to_float(&blocks, &mut their_out);
    assert!(our_out == their_out, "{dtype}: the reused buffers differ");
    if !is_timed {
        println!("{dtype}: tensorfile and candle agree");
        return Ok(());
    }

    for (threads, note) in [(1, ", on one thread"), (0, "")] {
        tensorfile::set_threads(threads);
        Race::new(&format!("{dtype} to f32, into new memory{note}"), |clock| {
            Ok(clock.time(|| ours.to_vec::<f32>())?.len())
        })
        .against("candle", 1.5, |clock| {
            Ok(clock.time(|| theirs.dequantize(&Device::Cpu))?.elem_count())
        })
        .run(ROUNDS)?;

        Race::new(&format!("{dtype} to f32, into a buffer{note}"), |clock| {
            Ok(clock.time(|| ours.read_into(&mut our_out))?)
        })
        .against("candle", 1.5, |clock| {
            clock.time(|| Block::to_float(&blocks, &mut their_out));
            Ok(())
        })
        .run(ROUNDS)?;
    }
    Ok(())
}

fn random_blocks<Block: GgmlType>(rows: usize) -> Vec<Block> {
    let mut random = fastrand::Rng::with_seed(0);
    let values: Vec<f32> = (0..DISTINCT_ROWS * COLUMNS).map(|_| random.f32() - 0.5).collect();
    let mut blocks = vec![Block::zeros(); values.len() / Block::BLCK_SIZE];
    Block::from_float(&values, &mut blocks);
    blocks.into_iter().cycle().take(rows * COLUMNS / Block::BLCK_SIZE).collect()
}
