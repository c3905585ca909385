//! A tensor's values as nested rows of text.

use super::scan::Numbers;
use crate::dtype::DTypeKind;
use crate::error::Result;
use crate::storage::remote::Wanted;
use crate::tensor::TensorRef;

const MOST_VALUES: usize = 1000;
const LINE_WIDTH: usize = 100;

/// Lays values out as NumPy does: all of them up to a thousand, and otherwise those at the ends of
/// each axis. Reads only what it shows.
///
/// ```
/// let tensor = tensorfile::Tensor::from_vec(vec![1i8, -2, 30, 4], &[2, 2])?;
/// assert_eq!(tensorfile::ops::preview(&tensor)?, "[[ 1, -2],\n [30,  4]]");
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn preview(tensor: &TensorRef<'_>) -> Result<String> {
    if tensor.dtype().kind() != DTypeKind::Opaque {
        Numbers::check(tensor)?;
    }
    if tensor.is_empty() {
        return Ok("[]".to_owned());
    }
    let shown = |edge: usize| tensor.shape().iter().map(|&len| len.min(2 * edge)).product();
    let Some(edge) = [MOST_VALUES, 3, 1].into_iter().find(|&edge| MOST_VALUES >= shown(edge))
    else {
        // Very many short axes.
        return Ok(tensor.to_string());
    };
    let _held = Wanted::of(|wanted| want(tensor, tensor.shape(), 0, edge, wanted)).fetch()?;
    let (node, mut text) = (Node::read(tensor, tensor.shape(), 0, edge)?, String::new());
    node.write(&mut text, 0, tensor.shape().len(), node.width());
    Ok(text)
}

/// The positions of an axis that are shown, with `None` for the gap.
fn positions(len: usize, edge: usize) -> Vec<Option<usize>> {
    match len > 2 * edge {
        true => (0..edge).map(Some).chain([None]).chain((len - edge..len).map(Some)).collect(),
        false => (0..len).map(Some).collect(),
    }
}

/// Adds the remote bytes that [`Node::read`] will read.
fn want(tensor: &TensorRef<'_>, axes: &[usize], index: usize, edge: usize, wanted: &mut Wanted) {
    let Some((&len, inner)) = axes.split_first() else {
        let block = tensor.layout().grid().piece(index / tensor.dtype().block_elements(), 1);
        return wanted.add(tensor.buffer(), block.span());
    };
    for position in positions(len, edge).into_iter().flatten() {
        want(tensor, inner, index * len + position, edge, wanted);
    }
}

enum Node {
    Value(String),
    Gap,
    Axis(Vec<Node>),
}

impl Node {
    /// Reads the last `axes` at a row-major `index` of those before them.
    fn read(tensor: &TensorRef<'_>, axes: &[usize], index: usize, edge: usize) -> Result<Self> {
        let Some((&len, inner)) = axes.split_first() else {
            return tensor.value_text(index, "...").map(Self::Value);
        };
        let child = |position| match position {
            Some(position) => Self::read(tensor, inner, index * len + position, edge),
            None => Ok(Self::Gap),
        };
        positions(len, edge).into_iter().map(child).collect::<Result<_>>().map(Self::Axis)
    }

    fn width(&self) -> usize {
        match self {
            Self::Value(text) => text.len(),
            Self::Gap => 0,
            Self::Axis(children) => children.iter().map(Self::width).max().unwrap_or(0),
        }
    }

    fn write(&self, text: &mut String, depth: usize, rank: usize, width: usize) {
        let children = match self {
            Self::Value(value) => return text.push_str(&format!("{value:>width$}")),
            Self::Gap => return text.push_str("..."),
            Self::Axis(children) => children,
        };
        let inner_axes = rank - depth - 1;
        let per_line = if inner_axes > 0 { 1 } else { (LINE_WIDTH / (width + 2)).max(1) };
        let line_break =
            format!(",{}{}", "\n".repeat(inner_axes.clamp(1, 2)), " ".repeat(depth + 1));
        for (position, child) in children.iter().enumerate() {
            text.push_str(match position {
                0 => "[",
                _ if position.is_multiple_of(per_line) => &line_break,
                _ => ", ",
            });
            child.write(text, depth + 1, rank, width);
        }
        text.push(']');
    }
}
