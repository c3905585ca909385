//! Changing the length of the first axis in a header, and leaving the rest as its writer spelled it.

use std::ops::Range;

use super::{ALIGNMENT, GROWTH_DIGITS, MAGIC};

/// `header`, which has been parsed, for `rows` rows in row-major order. It has the same length if
/// its padding allows. The result must be parsed in turn, since this goes by the text alone.
pub(crate) fn with_rows(header: &[u8], rows: usize) -> Option<Vec<u8>> {
    let mut new = header.trim_ascii_end().to_vec();
    new.splice(value_of(&new, "shape")?, rows.to_string().into_bytes());
    // With at most one long axis the order did not matter, and may have been given as either.
    new.splice(value_of(&new, "fortran_order")?, *b"False");
    let len = match new.len() < header.len() {
        true => header.len(),
        false => (new.len() + GROWTH_DIGITS).next_multiple_of(ALIGNMENT),
    };
    new.resize(len - 1, b' ');
    new.push(b'\n');

    let len_field = MAGIC.len() + 2..MAGIC.len() + if new[MAGIC.len()] == 1 { 4 } else { 6 };
    let text_len = ((len - len_field.end) as u64).to_le_bytes();
    new[len_field.clone()].copy_from_slice(&text_len[..len_field.len()]);
    Some(new)
}

/// The first word or number in the value of `key`.
fn value_of(header: &[u8], key: &str) -> Option<Range<usize>> {
    (0..header.len()).rev().find_map(|at| {
        let [b'\'' | b'"', rest @ ..] = header[at..].strip_prefix(key.as_bytes())? else {
            return None;
        };
        let rest = rest.trim_ascii_start().strip_prefix(b":")?;
        let start = header.len() - rest.len() + rest.iter().position(u8::is_ascii_alphanumeric)?;
        Some(start..start + header[start..].iter().position(|c| !c.is_ascii_alphanumeric())?)
    })
}
