//! A tensor's values as text.

use tensorfile::Tensor;

/// How many positions are shown from each end of an axis, as the library does within a row.
const EDGE: usize = 3;

/// A tensor that would take more lines than this is shown in one.
const MOST_LINES: usize = 256;

pub(super) const OPENING: &str = "tensor(";

/// The first and last values, in one list.
pub(super) fn flat(tensor: &Tensor) -> String {
    let line = tensor.to_string();
    line[OPENING.len()..line.rfind(", dtype=").unwrap_or(line.len())].to_owned()
}

/// The first and last rows of each axis, a line for each. It reads only what it shows.
pub(super) fn in_rows(tensor: &Tensor) -> String {
    let outer = tensor.shape().iter().rev().skip(1);
    let lines = outer.fold(1usize, |lines, &len| lines.saturating_mul(len.min(2 * EDGE)));
    let is_suited = !tensor.is_empty() && lines <= MOST_LINES;
    is_suited.then(|| nested(tensor, OPENING.len())).flatten().unwrap_or_else(|| flat(tensor))
}

/// `None` if a row would split a block.
fn nested(tensor: &Tensor, indent: usize) -> Option<String> {
    let &[len, _, ..] = tensor.shape() else { return Some(flat(tensor)) };
    let row = |index| nested(&tensor.select(0, index).ok()?, indent + 1);
    let rows: Option<Vec<_>> = if len > 2 * EDGE {
        let (first, last) = ((0..EDGE).map(row), (len - EDGE..len).map(row));
        first.chain([Some("...".to_owned())]).chain(last).collect()
    } else {
        (0..len).map(row).collect()
    };
    let gap = if tensor.shape().len() > 2 { "\n\n" } else { "\n" };
    Some(format!("[{}]", rows?.join(&format!(",{gap} {:indent$}", ""))))
}
