//! Indexing in NumPy's manner.

use std::ops::Range;

use std::fmt;
use std::str::FromStr;

use super::layout::{Cut, Layout};
use crate::error::{Error, Quoted, Result, bail, error};

/// One of the comma-separated parts of a NumPy index such as `0, 2:10:2, ...`.
///
/// Negative positions count from the end, and a range is clipped to its axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subscript {
    /// `3`: one position, which removes the axis.
    Index(isize),
    /// `start:stop:step`.
    Range {
        /// The first position; by default the end that `step` leads away from.
        start: Option<isize>,
        /// The position to stop before; by default past the other end.
        stop: Option<isize>,
        /// The distance between positions. It cannot be zero.
        step: isize,
    },
    /// `...`: all the axes that the other parts leave.
    Ellipsis,
    /// `None`: a new axis of length one.
    NewAxis,
}

impl Subscript {
    /// Parses a whole index, with or without its brackets.
    ///
    /// ```
    /// use tensorfile::{Subscript, Tensor};
    ///
    /// let matrix = Tensor::from_vec((0..12u8).collect(), &[3, 4])?;
    /// let part = matrix.subscript(&Subscript::parse_all("-1, ::-2")?)?;
    /// assert_eq!(part.to_vec::<u8>()?, [11, 9]);
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn parse_all(text: &str) -> Result<Vec<Self>> {
        let text = text.trim();
        let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let parse = |part: &str| {
            Self::parse(part.trim()).ok_or_else(|| {
                let (part, text) = (Quoted(part.trim()), Quoted(text));
                error!(InvalidInput, "{part} in slice {text} is not like 3, -1, 2:10, ::2 or ...")
            })
        };
        text.trim().split_terminator(',').map(parse).collect()
    }

    fn parse(part: &str) -> Option<Self> {
        let bound = |text: &str| match text.trim() {
            "" | "None" => Some(None),
            number => number.parse().ok().map(Some),
        };
        let range = |start, stop, step| {
            Some(Self::Range {
                start: bound(start)?,
                stop: bound(stop)?,
                step: bound(step)?.unwrap_or(1),
            })
        };
        match part.splitn(3, ':').collect::<Vec<_>>()[..] {
            ["..."] => Some(Self::Ellipsis),
            ["None"] => Some(Self::NewAxis),
            [index] => index.parse().ok().map(Self::Index),
            [start, stop] => range(start, stop, ""),
            [start, stop, step] => range(start, stop, step),
            _ => None,
        }
    }
}

/// As NumPy writes it, such as `-1`, `2:10` or `::2`.
impl fmt::Display for Subscript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = |bound: Option<isize>| bound.map(|at| at.to_string()).unwrap_or_default();
        f.pad(&match *self {
            Self::Index(index) => index.to_string(),
            Self::Range { start, stop, step: 1 } => format!("{}:{}", bound(start), bound(stop)),
            Self::Range { start, stop, step } => format!("{}:{}:{step}", bound(start), bound(stop)),
            Self::Ellipsis => "...".to_owned(),
            Self::NewAxis => "None".to_owned(),
        })
    }
}

/// Reads one part of an index. [`parse_all`](Self::parse_all) reads a whole one.
impl FromStr for Subscript {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal =
            || error!(InvalidInput, "{} is not like 3, -1, 2:10, ::2 or ...", Quoted(text));
        Self::parse(text.trim()).ok_or_else(refusal)
    }
}

pub(super) fn apply(layout: &Layout, subscripts: &[Subscript]) -> Result<Layout> {
    use Subscript::*;

    let shape = layout.shape();
    let count = |matches: fn(&&Subscript) -> bool| subscripts.iter().filter(matches).count();
    let consumed = count(|part| matches!(part, Index(_) | Range { .. }));
    if consumed > shape.len() {
        bail!(OutOfBounds, "{consumed} indices are too many for shape {shape:?}");
    }
    if count(|part| **part == Ellipsis) > 1 {
        bail!(InvalidInput, "an index can have only one `...`");
    }

    let mut cut = Cut::of(layout);
    let (mut old_axis, mut new_axis) = (0, 0);
    for &subscript in subscripts {
        let (took, left) = match subscript {
            Index(index) => {
                let len = shape[old_axis] as isize;
                if !(-len..len).contains(&index) {
                    bail!(OutOfBounds, "index {index} is outside axis {old_axis}, of length {len}");
                }
                cut.select(new_axis, index.rem_euclid(len) as usize);
                (1, 0)
            }
            Range { start, stop, step } => {
                cut.step(new_axis, clip(start, stop, step, shape[old_axis] as isize), step)?;
                (1, 1)
            }
            Ellipsis => (shape.len() - consumed, shape.len() - consumed),
            NewAxis => {
                cut.insert_axis(new_axis);
                (0, 1)
            }
        };
        old_axis += took;
        new_axis += left;
    }
    cut.finish()
}

/// The positions that a Python slice walks over, from lowest to highest.
fn clip(start: Option<isize>, stop: Option<isize>, step: isize, len: isize) -> Range<usize> {
    let absolute = |position: isize| if position < 0 { position + len } else { position };
    let at = |position| absolute(position).clamp(0, len) as usize;
    let after = |position| absolute(position).saturating_add(1).clamp(0, len) as usize;
    match step > 0 {
        true => start.map_or(0, at)..stop.map_or(len as usize, at),
        false => stop.map_or(0, after)..start.map_or(len as usize, after),
    }
}
