//! A tensor's values as nested rows of text.

use std::io::Read;

use super::scan::{Numbers, window};
use crate::dtype::{C64, DType, DTypeKind};
use crate::error::{IoContext, Result};
use crate::tensor::{Subscript, TensorRef};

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
    let (node, mut text) = (Node::read(tensor, &mut Vec::new(), edge)?, String::new());
    node.write(&mut text, 0, tensor.shape().len(), node.width());
    Ok(text)
}

enum Node {
    Value(String),
    Gap,
    Axis(Vec<Node>),
}

impl Node {
    fn read(tensor: &TensorRef<'_>, at: &mut Vec<usize>, edge: usize) -> Result<Self> {
        let Some(&len) = tensor.shape().get(at.len()) else {
            return value_text(tensor, at).map(Self::Value);
        };
        let positions: Vec<Option<usize>> = match len > 2 * edge {
            true => (0..edge).map(Some).chain([None]).chain((len - edge..len).map(Some)).collect(),
            false => (0..len).map(Some).collect(),
        };
        let child = |position: Option<usize>| {
            let Some(position) = position else { return Ok(Self::Gap) };
            at.push(position);
            let child = Self::read(tensor, at, edge);
            at.pop();
            child
        };
        positions.into_iter().map(child).collect::<Result<_>>().map(Self::Axis)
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

fn value_text(tensor: &TensorRef<'_>, at: &[usize]) -> Result<String> {
    let dtype = tensor.dtype();
    let (block, within) = match dtype.block_elements() {
        1 => {
            let indices: Vec<_> = at.iter().map(|&at| Subscript::Index(at as isize)).collect();
            (tensor.subscript(&indices)?, 0)
        }
        per_block => {
            let flat = at.iter().zip(tensor.shape()).fold(0, |flat, (at, len)| flat * len + at);
            let start = flat - flat % per_block;
            (window(tensor, start..start + per_block)?, flat - start)
        }
    };
    if dtype.kind() == DTypeKind::Opaque {
        return hex(&block);
    }
    Ok(match (Numbers::read(&block)?, dtype) {
        (Numbers::Whole(numbers), DType::Bool) => (numbers[within] != 0).to_string(),
        (Numbers::Whole(numbers), _) => numbers[within].to_string(),
        (Numbers::Real(numbers), DType::F64) => format!("{:?}", numbers[within]),
        (Numbers::Real(numbers), _) => format!("{:?}", numbers[within] as f32),
        (Numbers::Complex(numbers), DType::C64) => {
            C64 { re: numbers[within].re as f32, im: numbers[within].im as f32 }.to_string()
        }
        (Numbers::Complex(numbers), _) => numbers[within].to_string(),
    })
}

fn hex(element: &TensorRef<'_>) -> Result<String> {
    let mut bytes = Vec::new();
    element.cursor().take(16).read_to_end(&mut bytes).while_trying("read")?;
    let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(format!("0x{digits}{}", if element.byte_len() > bytes.len() { "..." } else { "" }))
}
