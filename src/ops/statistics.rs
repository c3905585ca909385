//! What a tensor's values are like.

use super::scan::{Numbers, byte_len, fetch_and_map, fold_windows, is_whole, total, window};
use crate::dtype::{DType, DTypeKind};
use crate::error::{ErrorKind, Result};
use crate::format::Value;
use crate::store::{Meter, Progress, Store};
use crate::tensor::TensorRef;

/// A summary of a tensor's values. Complex numbers count by their magnitudes, and bools as 0 or 1.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// How many elements are neither NaN nor infinite. Only those count in what follows.
    pub finite: u64,
    /// How many are NaN.
    pub nan: u64,
    /// How many are infinite.
    pub infinite: u64,
    /// How many are zero.
    pub zeros: u64,
    /// The least, exactly.
    pub min: Option<Value>,
    /// The greatest, exactly.
    pub max: Option<Value>,
    /// The mean.
    pub mean: Option<f64>,
    /// The standard deviation of the population, as in NumPy.
    pub std: Option<f64>,
}

/// One bar of a [`histogram`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bin {
    /// The least value that belongs here. The next bin's is the first that does not.
    pub from: f64,
    /// How many elements belong here.
    pub count: u64,
}

/// Reads a tensor once and summarizes it. Fails with [`Unsupported`](ErrorKind::Unsupported) for a
/// dtype that cannot be converted to numbers.
///
/// ```
/// use tensorfile::{Progress, Tensor, ops};
///
/// let tensor = Tensor::from_vec(vec![1.0, 3.0, f32::NAN], &[3])?;
/// let found = ops::statistics(&tensor, &Progress::default())?;
/// assert_eq!((found.mean, found.std, found.nan), (Some(2.0), Some(1.0), 1));
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn statistics(tensor: &TensorRef<'_>, progress: &Progress) -> Result<Statistics> {
    measure(tensor, &progress.start(tensor.byte_len() as u64))
}

/// The [`statistics`] of every tensor, in the store's order; `None` where the dtype has none.
pub fn summarize(store: &Store, progress: &Progress) -> Result<Vec<Option<Statistics>>> {
    let sized: Vec<_> = (0..store.len()).map(|index| (index, byte_len(store, index))).collect();
    let meter = progress.start(total(sized.iter().map(|&(_, bytes)| bytes)));
    let one = |&(index, bytes): &(usize, u64)| match measure(&store.tensor_at(index)?, &meter) {
        Err(error) if error.kind() == ErrorKind::Unsupported => meter.advance(bytes).map(|()| None),
        measured => measured.map(Some),
    };
    fetch_and_map(&sized, |&(index, _), wanted| store.want(index, wanted), |&(_, bytes)| bytes, one)
}

/// Reads a tensor again, and counts its finite values in at most `bins` bins of one width, from
/// the least to the greatest of its `statistics`. For integers the width is a whole number.
pub fn histogram(
    tensor: &TensorRef<'_>,
    statistics: &Statistics,
    bins: usize,
    progress: &Progress,
) -> Result<Vec<Bin>> {
    let bound = |value: &Option<Value>| value.as_ref().and_then(Value::as_f64);
    let (Some(min), Some(max), 1..) = (bound(&statistics.min), bound(&statistics.max), bins) else {
        return Ok(Vec::new());
    };
    let edge = |bin: usize| match is_whole(tensor.dtype()) {
        true => min + ((max - min + 1.0) / bins as f64).ceil() * bin as f64,
        // Weighted, since the distance from one bound to the other may overflow.
        false => min * (1.0 - bin as f64 / bins as f64) + max * (bin as f64 / bins as f64),
    };
    let mut edges: Vec<f64> =
        (0..bins).map(edge).filter(|edge| (min..=max).contains(edge)).collect();
    edges.dedup_by(|later, earlier| later <= earlier);

    let meter = progress.start(tensor.byte_len() as u64);
    let _held = tensor.read_ahead()?;
    let count = |range| {
        let (window, mut counts) = (window(tensor, range)?, vec![0; edges.len()]);
        for number in Numbers::read(&window)?.into_real().into_iter().filter(|x| x.is_finite()) {
            counts[edges.partition_point(|&edge| edge <= number).saturating_sub(1)] += 1;
        }
        meter.advance(window.byte_len() as u64).map(|()| counts)
    };
    let add = |a: Vec<u64>, b: Vec<u64>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    let counts = fold_windows(tensor.len(), count, add)?.unwrap_or_default();
    Ok(edges.into_iter().zip(counts).map(|(from, count)| Bin { from, count }).collect())
}

fn measure(tensor: &TensorRef<'_>, meter: &Meter) -> Result<Statistics> {
    Numbers::check(tensor)?;
    let _held = tensor.read_ahead()?;
    let tally = |range| {
        let window = window(tensor, range)?;
        let tally = Tally::of(Numbers::read(&window)?);
        meter.advance(window.byte_len() as u64).map(|()| tally)
    };
    let tally = fold_windows(tensor.len(), tally, Tally::merge)?.unwrap_or(Tally::EMPTY);
    let Tally { finite, nan, infinite, zeros, real, whole, mean, std } = tally;
    let dtype = tensor.dtype();
    let exact = |real: f64, whole: i128| match dtype.kind() {
        DTypeKind::Signed => Value::I64(whole as i64),
        DTypeKind::Bool | DTypeKind::Unsigned => Value::U64(whole as u64),
        DTypeKind::Float | DTypeKind::Quantized if dtype != DType::F64 => Value::F32(real as f32),
        _ => Value::F64(real),
    };
    let any = finite > 0;
    Ok(Statistics {
        finite,
        nan,
        infinite,
        zeros,
        min: any.then(|| exact(real.0, whole.0)),
        max: any.then(|| exact(real.1, whole.1)),
        mean: any.then_some(mean),
        std: any.then_some(std),
    })
}

/// The statistics of some windows. It holds no sums, which the largest `f64` would overflow.
#[derive(Clone, Copy)]
struct Tally {
    finite: u64,
    nan: u64,
    infinite: u64,
    zeros: u64,
    /// The least and the greatest.
    real: (f64, f64),
    whole: (i128, i128),
    mean: f64,
    std: f64,
}

impl Tally {
    const EMPTY: Self = Self {
        finite: 0,
        nan: 0,
        infinite: 0,
        zeros: 0,
        real: (f64::INFINITY, f64::NEG_INFINITY),
        whole: (i128::MAX, i128::MIN),
        mean: 0.0,
        std: 0.0,
    };

    fn of(numbers: Numbers) -> Self {
        let mut tally = Self::EMPTY;
        if let Numbers::Whole(numbers) = &numbers {
            tally.whole =
                numbers.iter().fold(tally.whole, |(min, max), &n| (min.min(n), max.max(n)));
        }
        let mut numbers = numbers.into_real();
        let len = numbers.len() as u64;
        tally.nan = count(&numbers, f64::is_nan);
        tally.infinite = count(&numbers, f64::is_infinite);
        tally.zeros = count(&numbers, |x| x == 0.0);
        tally.finite = len - tally.nan - tally.infinite;
        if tally.finite < len {
            numbers.retain(|x| x.is_finite());
        }
        if numbers.is_empty() {
            return tally;
        }

        let min = reduce(&numbers, f64::INFINITY, |x| x, |a, b| if b < a { b } else { a });
        let max = reduce(&numbers, f64::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
        // Scaling by a power of two is exact, and keeps squares from overflowing or vanishing.
        let exponent = min.abs().max(max.abs()).log2().clamp(-1000.0, 1000.0) as i32;
        let (shrink, len) = (2f64.powi(-exponent), numbers.len() as f64);
        let mean = reduce(&numbers, 0.0, |x| x * shrink, |a, b| a + b) / len;
        let mean = mean.clamp(min * shrink, max * shrink);
        let square = |x: f64| (x * shrink - mean) * (x * shrink - mean);
        let variance = reduce(&numbers, 0.0, square, |a, b| a + b) / len;
        Self { real: (min, max), mean: mean / shrink, std: variance.sqrt() / shrink, ..tally }
    }

    fn merge(self, other: Self) -> Self {
        let finite = self.finite + other.finite;
        let [ours, theirs] = [self, other].map(|tally| tally.finite as f64 / finite.max(1) as f64);
        let half_gap = other.mean / 2.0 - self.mean / 2.0;
        let within = (ours.sqrt() * self.std).hypot(theirs.sqrt() * other.std);
        Self {
            finite,
            nan: self.nan + other.nan,
            infinite: self.infinite + other.infinite,
            zeros: self.zeros + other.zeros,
            real: (self.real.0.min(other.real.0), self.real.1.max(other.real.1)),
            whole: (self.whole.0.min(other.whole.0), self.whole.1.max(other.whole.1)),
            mean: self.mean + theirs * half_gap + theirs * half_gap,
            std: within.hypot(2.0 * (ours * theirs).sqrt() * half_gap),
        }
    }
}

pub(super) fn count(numbers: &[f64], test: impl Fn(f64) -> bool) -> u64 {
    numbers.iter().filter(|&&number| test(number)).count() as u64
}

/// Folds in independent lanes, which the compiler may not do for floats unasked.
fn reduce(
    numbers: &[f64],
    neutral: f64,
    map: impl Fn(f64) -> f64,
    join: impl Fn(f64, f64) -> f64,
) -> f64 {
    let ((groups, rest), mut lanes) = (numbers.as_chunks::<8>(), [neutral; 8]);
    for group in groups {
        for (lane, &number) in lanes.iter_mut().zip(group) {
            *lane = join(*lane, map(number));
        }
    }
    rest.iter().map(|&number| map(number)).chain(lanes).fold(neutral, join)
}
