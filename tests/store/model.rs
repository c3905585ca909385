//! A naive model of layouts, which lists where every element is, and random changes to one.

use fastrand::Rng;
use tensorfile::{ErrorKind, Subscript};

#[derive(Clone, Debug)]
pub enum Change {
    Slice { axis: usize, start: usize, end: usize, step: isize },
    Select { axis: usize, index: usize },
    Transpose(usize, usize),
    Permute(Vec<usize>),
    Reshape(Vec<usize>),
    Split { axis: usize, rank: usize, ranks: usize },
    Subscript(Vec<Subscript>),
}

/// Applies a [`Change`] to any of the three kinds of tensor.
macro_rules! apply {
    ($tensor:expr, $change:expr) => {{
        use crate::model::Change::*;
        match $change.clone() {
            Slice { axis, start, end, step } => $tensor.slice_step(axis, start..end, step),
            Select { axis, index } => $tensor.select(axis, index),
            Transpose(a, b) => $tensor.transpose(a, b),
            Permute(axes) => $tensor.permute(&axes),
            Reshape(shape) => $tensor.reshape(&shape),
            Split { axis, rank, ranks } => $tensor.split(axis, rank, ranks),
            Subscript(subscripts) => $tensor.subscript(&subscripts),
        }
    }};
}

pub(crate) use apply;

#[derive(Clone, Debug)]
pub struct Model {
    pub shape: Vec<usize>,
    /// For each element in row-major order, its number among those stored.
    pub places: Vec<usize>,
    /// The elements that are stored together.
    block: usize,
}

impl Model {
    pub fn new(shape: &[usize], block: usize) -> Self {
        Self { shape: shape.to_vec(), places: (0..shape.iter().product()).collect(), block }
    }

    /// The numbers of the stored blocks, in row-major order.
    pub fn blocks(&self) -> impl Iterator<Item = usize> {
        self.places.iter().step_by(self.block).map(|place| place / self.block)
    }

    /// The result of a change, or how a tensor must refuse it.
    pub fn changed(&self, change: &Change) -> Result<Self, ErrorKind> {
        let changed = match *change {
            Change::Slice { axis, start, end, step } => {
                let mut kept: Vec<_> = (start..end).collect();
                if step < 0 {
                    kept.reverse();
                }
                self.pick(axis, &kept.into_iter().step_by(step.unsigned_abs()).collect::<Vec<_>>())
            }
            Change::Select { axis, index } => self.select(axis, index),
            Change::Transpose(a, b) => {
                let mut axes: Vec<_> = (0..self.shape.len()).collect();
                axes.swap(a, b);
                self.permute(&axes)
            }
            Change::Permute(ref axes) => self.permute(axes),
            Change::Reshape(ref shape) => Self { shape: shape.clone(), ..self.clone() },
            Change::Split { axis, rank, ranks } => self.split(axis, rank, ranks),
            Change::Subscript(ref subscripts) => self.subscript(subscripts),
        };
        match changed {
            _ if !changed.has_strides() => Err(ErrorKind::WouldCopy),
            _ if !changed.has_whole_blocks() => Err(ErrorKind::ShapeMismatch),
            changed => Ok(changed),
        }
    }

    /// Keeps the given positions of an axis.
    pub fn pick(&self, axis: usize, positions: &[usize]) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = positions.len();
        self.rearranged(shape, |mut at| {
            at[axis] = positions[at[axis]];
            at
        })
    }

    pub fn has_whole_blocks(&self) -> bool {
        self.places.chunks(self.block).all(|block| {
            block[0] % self.block == 0 && block.iter().copied().eq(block[0]..block[0] + self.block)
        })
    }

    pub fn random_change(&self, rng: &mut Rng) -> Change {
        let rank = self.shape.len();
        if rank == 0 {
            return Change::Reshape(vec![1; rng.usize(..3)]);
        }
        let axis = rng.usize(..rank);
        let len = self.shape[axis];
        match rng.usize(..8) {
            0 | 1 => {
                // Mostly at the edges of blocks, where alone it can succeed.
                let unit = if len >= self.block && rng.usize(..4) > 0 { self.block } else { 1 };
                let start = rng.usize(..=len / unit / 2) * unit;
                let end = len - rng.usize(..=(len - start) / unit / 2) * unit;
                Change::Slice { axis, start, end, step: random_step(rng) }
            }
            2 if len > 0 => Change::Select { axis, index: rng.usize(..len) },
            3 => Change::Transpose(axis, rng.usize(..rank)),
            4 => {
                let mut axes: Vec<_> = (0..rank).collect();
                rng.shuffle(&mut axes);
                Change::Permute(axes)
            }
            5 => Change::Reshape(random_factors(rng, self.places.len())),
            6 => {
                let ranks = rng.usize(1..4);
                Change::Split { axis, rank: rng.usize(..ranks), ranks }
            }
            _ => Change::Subscript(self.random_subscripts(rng)),
        }
    }

    fn random_subscripts(&self, rng: &mut Rng) -> Vec<Subscript> {
        let mut subscripts: Vec<_> =
            self.shape.iter().map(|&len| random_subscript(rng, len as isize)).collect();
        let first = rng.usize(..=subscripts.len());
        match rng.bool() {
            true => subscripts.truncate(first),
            false => {
                let covered = first..rng.usize(first..=subscripts.len());
                subscripts.splice(covered, [Subscript::Ellipsis]);
            }
        }
        if rng.usize(..4) == 0 {
            subscripts.insert(rng.usize(..=subscripts.len()), Subscript::NewAxis);
        }
        subscripts
    }

    fn select(&self, axis: usize, index: usize) -> Self {
        let mut picked = self.pick(axis, &[index]);
        picked.shape.remove(axis);
        picked
    }

    fn permute(&self, axes: &[usize]) -> Self {
        self.rearranged(axes.iter().map(|&axis| self.shape[axis]).collect(), |at| {
            let mut old = at.clone();
            axes.iter().zip(at).for_each(|(&axis, position)| old[axis] = position);
            old
        })
    }

    /// Deals the axis out like cards to learn the size of each share.
    fn split(&self, axis: usize, rank: usize, ranks: usize) -> Self {
        let len = self.shape[axis];
        let in_blocks = axis + 1 == self.shape.len() && len.is_multiple_of(self.block);
        let unit = if in_blocks { self.block } else { 1 };
        let mut owners: Vec<_> = (0..len).map(|position| position / unit % ranks).collect();
        owners.sort();
        self.pick(axis, &(0..len).filter(|&at| owners[at] == rank).collect::<Vec<_>>())
    }

    fn subscript(&self, subscripts: &[Subscript]) -> Self {
        let takes_axis = |s: &&Subscript| !matches!(s, Subscript::Ellipsis | Subscript::NewAxis);
        let (mut model, mut axis) = (self.clone(), 0);
        for subscript in subscripts {
            let len = model.shape.get(axis).map_or(0, |&len| len as isize);
            match *subscript {
                Subscript::Index(at) => model = model.select(axis, ((at + len) % len) as usize),
                Subscript::Range { start, stop, step } => {
                    model = model.pick(axis, &python_slice(start, stop, step, len));
                    axis += 1;
                }
                Subscript::NewAxis => {
                    model.shape.insert(axis, 1);
                    axis += 1;
                }
                _ => axis += self.shape.len() - subscripts.iter().filter(takes_axis).count(),
            }
        }
        model
    }

    /// Whether the place of each element is a linear function of its coordinates.
    fn has_strides(&self) -> bool {
        let place = |at: &[usize]| self.place(at) as isize - self.places[0] as isize;
        coordinates(&self.shape).all(|at| {
            let along = |axis: usize| {
                let mut step = vec![0; at.len()];
                step[axis] = at[axis].min(1);
                place(&step) * at[axis] as isize
            };
            place(&at) == (0..at.len()).map(along).sum::<isize>()
        })
    }

    fn place(&self, at: &[usize]) -> usize {
        self.places[self.shape.iter().zip(at).fold(0, |number, (len, at)| number * len + at)]
    }

    fn rearranged(&self, shape: Vec<usize>, old: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        let places = coordinates(&shape).map(|at| self.place(&old(at))).collect();
        Self { shape, places, block: self.block }
    }
}

fn coordinates(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(|mut number: usize| {
        let mut at = shape.to_vec();
        for position in at.iter_mut().rev() {
            (number, *position) = (number / *position, number % *position);
        }
        at
    })
}

/// `list(range(len))[start:stop:step]`.
fn python_slice(start: Option<isize>, stop: Option<isize>, step: isize, len: isize) -> Vec<usize> {
    let (first, last) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let resolve =
        |at: isize| if at < 0 { at + len } else { at }.clamp(first.min(last), first.max(last));
    let (start, stop) = (start.map_or(first, resolve), stop.map_or(last, resolve));
    let walk = (0..).map(|steps| start + steps * step);
    walk.take_while(|at| (stop - at) * step > 0).map(|at| at as usize).collect()
}

fn random_step(rng: &mut Rng) -> isize {
    [1, 1, 1, -1, 2, -2, 3][rng.usize(..7)]
}

fn random_subscript(rng: &mut Rng, len: isize) -> Subscript {
    let bound = |rng: &mut Rng| (rng.usize(..3) == 0).then(|| rng.isize(-len - 2..=len + 2));
    match rng.usize(..4) {
        0 if len > 0 => Subscript::Index(rng.isize(-len..len)),
        _ => Subscript::Range { start: bound(rng), stop: bound(rng), step: random_step(rng) },
    }
}

fn random_factors(rng: &mut Rng, mut product: usize) -> Vec<usize> {
    let mut factors = Vec::new();
    for _ in 0..rng.usize(..4) {
        let divisors: Vec<_> = (1..=6).filter(|&n| product.is_multiple_of(n)).collect();
        factors.push(divisors[rng.usize(..divisors.len())]);
        product /= factors[factors.len() - 1];
    }
    factors.push(product);
    factors
}
