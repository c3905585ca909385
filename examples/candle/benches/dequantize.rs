//! Dequantizes Q4_K and Q8_0 to `f32` with tensorfile and with candle, in turn, and prints how many
//! times as fast tensorfile is.
//!
//! Both read the same blocks from memory. candle dequantizes on one thread, so tensorfile is timed
//! on one thread as well as on all. Under `cargo test` this only checks that the two agree.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use candle_core::Device;
use candle_core::quantized::k_quants::{BlockQ4K, BlockQ8_0};
use candle_core::quantized::{GgmlType, QStorage, QTensor};
use tensorfile::{DType, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The shape of a feed-forward matrix in a model of seven billion parameters.
const ROWS: usize = 11008;
const COLUMNS: usize = 4096;
/// Quantizing is slow, so this many rows are made and then repeated.
const DISTINCT_ROWS: usize = 16;
const ROUNDS: usize = 21;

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

    let all_threads = tensorfile::threads();
    for threads in [1, all_threads] {
        tensorfile::set_threads(threads);
        race(
            &format!("{dtype} into new memory, {threads} thread(s)"),
            || drop(black_box(ours.to_vec::<f32>().unwrap())),
            || drop(black_box(theirs.dequantize(&Device::Cpu).unwrap())),
        );
        race(
            &format!("{dtype} into a reused buffer, {threads} thread(s)"),
            || ours.read_into(black_box(&mut our_out)).unwrap(),
            || Block::to_float(&blocks, black_box(&mut their_out)),
        );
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

/// Each round times both, and who goes first alternates, so that noise falls on both alike.
fn race(label: &str, mut ours: impl FnMut(), mut theirs: impl FnMut()) {
    let seconds = |work: &mut dyn FnMut()| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    let round = |number: usize| match number % 2 {
        0 => (seconds(&mut ours), seconds(&mut theirs)),
        _ => {
            let their_seconds = seconds(&mut theirs);
            (seconds(&mut ours), their_seconds)
        }
    };
    // The first round only warms up.
    let rounds: Vec<_> = (0..=ROUNDS).map(round).collect::<Vec<_>>().split_off(1);
    let sorted = |measure: fn(&(f64, f64)) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(measure).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let ratios = sorted(|(ours, theirs)| theirs / ours);
    println!(
        "{label:<40} {:5.2}x ({:.2} to {:.2})   tensorfile {:6.1} ms, candle {:6.1} ms",
        ratios[ROUNDS / 2],
        ratios[0],
        ratios[ROUNDS - 1],
        sorted(|round| round.0 * 1e3)[ROUNDS / 2],
        sorted(|round| round.1 * 1e3)[ROUNDS / 2],
    );
}
