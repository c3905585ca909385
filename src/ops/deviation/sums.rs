//! The sums behind the RMSE and the cosine similarity of two tensors.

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
pub(super) struct Sums {
    count: u64,
    a: Squares,
    b: Squares,
    distances: Squares,
    /// In units of `a.unit * b.unit`.
    dot: f64,
}

impl Sums {
    /// `a` and `b` have the parts of `count` elements. `distances` may leave out zeros.
    pub fn of(count: usize, a: &[f64], b: &[f64], distances: &[f64]) -> Self {
        let [squares_a, squares_b, distances] = [a, b, distances].map(Squares::of);
        let dot = a.iter().zip(b).map(|(a, b)| (a / squares_a.unit) * (b / squares_b.unit)).sum();
        Self { count: count as u64, a: squares_a, b: squares_b, distances, dot }
    }

    pub fn merge(self, other: Self) -> Self {
        let (a, b) = (self.a.merge(other.a), self.b.merge(other.b));
        let dot = |x: Self| x.dot * (x.a.unit / a.unit) * (x.b.unit / b.unit);
        let distances = self.distances.merge(other.distances);
        Self { count: self.count + other.count, a, b, distances, dot: dot(self) + dot(other) }
    }

    pub fn rmse(self) -> f64 {
        self.distances.unit * (self.distances.sum / self.count.max(1) as f64).sqrt()
    }

    /// `None` if either side is all zeros.
    pub fn cosine(self) -> Option<f64> {
        let norms = self.a.sum.sqrt() * self.b.sum.sqrt();
        (norms > 0.0).then(|| (self.dot / norms).clamp(-1.0, 1.0))
    }
}
