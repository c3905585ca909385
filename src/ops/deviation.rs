//! How far the values of one tensor are from another's.

use std::io::BufRead;
use std::ops::Range;

use super::scan::{Numbers, fold_windows, magnitude, map_on_threads, window};
use crate::dtype::C128;
use crate::error::{IoContext, Result};
use crate::store::Meter;
use crate::tensor::Tensor;

/// How the values of a tensor in A differ from those in B.
///
/// NaN equals NaN, an infinity equals itself, and zero has no sign. Integers are subtracted exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Deviation {
    /// How many elements differ by more than the tolerance.
    pub differing: u64,
    /// How many of those have a NaN or an infinity on either side. They count in no figure below.
    pub non_finite: u64,
    /// The row-major position of the first of those that differ.
    pub first: Option<usize>,
    /// The largest `|a - b|`.
    pub max_absolute: f64,
    /// The largest `|a - b| / |b|`, where `b` is not zero.
    pub max_relative: f64,
    /// The root of the mean of `|a - b|²`.
    pub rmse: f64,
    /// The cosine of the angle between the tensors, as flat vectors. It is 1 if they are equal, and
    /// otherwise `None` if either is all zeros.
    pub cosine: Option<f64>,
}

/// That of equal tensors.
impl Default for Deviation {
    fn default() -> Self {
        Self {
            differing: 0,
            non_finite: 0,
            first: None,
            max_absolute: 0.0,
            max_relative: 0.0,
            rmse: 0.0,
            cosine: Some(1.0),
        }
    }
}

/// Elements are close when `|a - b| <= absolute + relative * |b|`, as in NumPy.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tolerance {
    pub absolute: f64,
    pub relative: f64,
}

impl Deviation {
    /// The tensors have one shape, and both pass [`Numbers::check`].
    pub(super) fn between(
        a: &Tensor,
        b: &Tensor,
        tolerance: Tolerance,
        meter: &Meter,
    ) -> Result<Self> {
        let windows = |range: &Range<usize>| -> Result<_> {
            Ok((window(a, range.clone())?, window(b, range.clone())?))
        };
        let compare = |range: Range<usize>| {
            let (a, b) = windows(&range)?;
            meter.advance(a.byte_len() as u64)?;
            match a.dtype() == b.dtype() && a.view_bytes()?[..] == b.view_bytes()?[..] {
                true => Ok(Partial { identical: vec![range], ..Partial::default() }),
                false => Partial::of(&a, &b, range, tolerance),
            }
        };
        let Partial { deviation, sums, identical } =
            fold_windows(a.len(), compare, Partial::merge)?.unwrap_or_default();
        let Some(sums) = sums.filter(|_| deviation.max_absolute > 0.0) else {
            return Ok(deviation);
        };
        // Identical windows are decoded only now, so equal tensors cost a comparison of bytes.
        let bytes = |range: &Range<usize>| (range.len() * size_of::<f64>()) as u64;
        let others = map_on_threads(&identical, bytes, |range| {
            meter.advance(0)?;
            let (a, b) = windows(range)?;
            Ok(Partial::of(&a, &b, range.clone(), tolerance)?.sums)
        })?;
        let sums = others.into_iter().flatten().fold(sums, Sums::merge);
        Ok(Self { rmse: sums.rmse(), cosine: sums.cosine(), ..deviation })
    }

    fn add(&mut self, position: Option<usize>, gap: Gap, tolerance: Tolerance) {
        match gap {
            Gap::None => return,
            Gap::NonFinite => self.non_finite += 1,
            Gap::Finite { distance, scale } => {
                self.max_absolute = self.max_absolute.max(distance);
                if scale > 0.0 {
                    self.max_relative = self.max_relative.max(distance / scale);
                }
                if distance <= tolerance.absolute + tolerance.relative * scale {
                    return;
                }
            }
        }
        self.differing += 1;
        self.first = self.first.or(position);
    }

    fn merge(self, later: Self) -> Self {
        Self {
            differing: self.differing + later.differing,
            non_finite: self.non_finite + later.non_finite,
            first: self.first.or(later.first),
            max_absolute: self.max_absolute.max(later.max_absolute),
            max_relative: self.max_relative.max(later.max_relative),
            ..self
        }
    }
}

/// What some windows of two tensors show.
#[derive(Default)]
struct Partial {
    deviation: Deviation,
    sums: Option<Sums>,
    /// Windows with the same bytes on both sides, which are not in `sums`.
    identical: Vec<Range<usize>>,
}

impl Partial {
    fn of(
        a: &Tensor,
        b: &Tensor,
        mut positions: Range<usize>,
        tolerance: Tolerance,
    ) -> Result<Self> {
        let (a, b) = (Numbers::read(a)?, Numbers::read(b)?);
        let (count, [parts_a, parts_b]) = finite_parts(&a, &b, positions.len());
        let (mut deviation, mut distances) = (Deviation::default(), Vec::new());
        for_each_gap(a, b, |gap| {
            if let Gap::Finite { distance, .. } = gap {
                distances.push(distance);
            }
            deviation.add(positions.next(), gap, tolerance);
        });
        let sums = Some(Sums::of(count, &parts_a, &parts_b, &distances));
        Ok(Self { deviation, sums, identical: Vec::new() })
    }

    fn merge(mut self, later: Self) -> Self {
        self.deviation = self.deviation.merge(later.deviation);
        self.sums = self.sums.into_iter().chain(later.sums).reduce(Sums::merge);
        self.identical.extend(later.identical);
        self
    }
}

/// At how many of `len` positions both sides are finite, and each side's real and any imaginary
/// parts there.
fn finite_parts(a: &Numbers, b: &Numbers, len: usize) -> (usize, [Vec<f64>; 2]) {
    let parts = |numbers: &Numbers, at: usize| match numbers {
        Numbers::Whole(numbers) => [numbers[at] as f64, 0.0],
        Numbers::Real(numbers) => [numbers[at], 0.0],
        Numbers::Complex(numbers) => [numbers[at].re, numbers[at].im],
    };
    let is_complex = matches!((a, b), (Numbers::Complex(_), _) | (_, Numbers::Complex(_)));
    let mut sides = [Vec::with_capacity(len), Vec::with_capacity(len)];
    for pair in (0..len).map(|at| [parts(a, at), parts(b, at)]) {
        if pair.as_flattened().iter().all(|part| part.is_finite()) {
            for (side, [re, im]) in sides.iter_mut().zip(pair) {
                side.push(re);
                side.extend(is_complex.then_some(im));
            }
        }
    }
    (sides[0].len() / (1 + usize::from(is_complex)), sides)
}

/// What lies between two elements.
enum Gap {
    None,
    NonFinite,
    /// `|a - b|` and `|b|`.
    Finite {
        distance: f64,
        scale: f64,
    },
}

impl Gap {
    fn of(difference: f64, b: f64) -> Self {
        match difference {
            0.0 => Self::None,
            _ => Self::Finite { distance: difference.abs(), scale: b.abs() },
        }
    }

    fn whole(a: i128, b: i128) -> Self {
        if a == b { Self::None } else { Self::of((a - b) as f64, b as f64) }
    }

    fn real(a: f64, b: f64) -> Self {
        match a.is_finite() && b.is_finite() {
            true => Self::of(a - b, b),
            false if is_same(a, b) => Self::None,
            false => Self::NonFinite,
        }
    }

    /// Rounding the integer first would hide differences beyond 2⁵³.
    fn mixed(whole: i128, real: f64, b: f64) -> Self {
        match real.abs() {
            ..1e30 => Self::of((whole - real as i128) as f64 - real.fract(), b),
            ..f64::INFINITY => Self::of(real, b),
            _ => Self::NonFinite,
        }
    }

    fn complex(a: C128, b: C128) -> Self {
        match [a.re, a.im, b.re, b.im].iter().all(|part| part.is_finite()) {
            true => Self::of((a.re - b.re).hypot(a.im - b.im), magnitude(b).min(f64::MAX)),
            false if is_same(a.re, b.re) && is_same(a.im, b.im) => Self::None,
            false => Self::NonFinite,
        }
    }
}

fn is_same(a: f64, b: f64) -> bool {
    a == b || (a.is_nan() && b.is_nan())
}

fn for_each_gap(a: Numbers, b: Numbers, visit: impl FnMut(Gap)) {
    use Numbers::{Complex, Real, Whole};
    use std::iter::zip;

    let complex = |numbers| match numbers {
        Complex(numbers) => numbers,
        real => Numbers::into_real(real).into_iter().map(|re| C128 { re, im: 0.0 }).collect(),
    };
    match (a, b) {
        (Whole(a), Whole(b)) => zip(a, b).map(|(a, b)| Gap::whole(a, b)).for_each(visit),
        (Real(a), Real(b)) => zip(a, b).map(|(a, b)| Gap::real(a, b)).for_each(visit),
        (Whole(a), Real(b)) => zip(a, b).map(|(a, b)| Gap::mixed(a, b, b)).for_each(visit),
        (Real(a), Whole(b)) => zip(a, b).map(|(a, b)| Gap::mixed(b, a, b as f64)).for_each(visit),
        (a, b) => zip(complex(a), complex(b)).map(|(a, b)| Gap::complex(a, b)).for_each(visit),
    }
}

/// Whether two tensors of one dtype and shape have the same bytes.
pub(super) fn have_same_bytes(a: &Tensor, b: &Tensor, meter: &Meter) -> Result<bool> {
    const STEP: usize = 8 << 20;
    let (mut a, mut b) = (a.cursor(), b.cursor());
    loop {
        let (left, right) =
            (a.fill_buf().while_trying("read")?, b.fill_buf().while_trying("read")?);
        let len = left.len().min(right.len()).min(STEP);
        if len == 0 || left[..len] != right[..len] {
            return Ok(len == 0);
        }
        a.consume(len);
        b.consume(len);
        meter.advance(len as u64)?;
    }
}

/// A sum of squares, kept in units of its largest term so that it neither overflows nor vanishes.
#[derive(Clone, Copy)]
struct Squares {
    unit: f64,
    sum: f64,
}

impl Squares {
    fn of(values: &[f64]) -> Self {
        let largest = values.iter().fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs()));
        let unit = largest.min(f64::MAX);
        Self { unit, sum: values.iter().map(|value| (value / unit).powi(2)).sum() }
    }

    fn merge(self, other: Self) -> Self {
        let unit = self.unit.max(other.unit);
        Self { unit, sum: [self, other].iter().map(|x| x.sum * (x.unit / unit).powi(2)).sum() }
    }
}

/// Sums over the positions at which both tensors are finite.
#[derive(Clone, Copy)]
struct Sums {
    count: u64,
    a: Squares,
    b: Squares,
    distances: Squares,
    /// In units of `a.unit * b.unit`.
    dot: f64,
}

impl Sums {
    /// `a` and `b` have the parts of `count` elements. `distances` may leave out zeros.
    fn of(count: usize, a: &[f64], b: &[f64], distances: &[f64]) -> Self {
        let [squares_a, squares_b, distances] = [a, b, distances].map(Squares::of);
        let dot = a.iter().zip(b).map(|(a, b)| (a / squares_a.unit) * (b / squares_b.unit)).sum();
        Self { count: count as u64, a: squares_a, b: squares_b, distances, dot }
    }

    fn merge(self, other: Self) -> Self {
        let (a, b) = (self.a.merge(other.a), self.b.merge(other.b));
        let dot = |x: Self| x.dot * (x.a.unit / a.unit) * (x.b.unit / b.unit);
        let distances = self.distances.merge(other.distances);
        Self { count: self.count + other.count, a, b, distances, dot: dot(self) + dot(other) }
    }

    fn rmse(self) -> f64 {
        self.distances.unit * (self.distances.sum / self.count.max(1) as f64).sqrt()
    }

    /// `None` if either side is all zeros.
    fn cosine(self) -> Option<f64> {
        let norms = self.a.sum.sqrt() * self.b.sum.sqrt();
        (norms > 0.0).then(|| (self.dot / norms).clamp(-1.0, 1.0))
    }
}
