//! Text for people and for programs. Nothing that came from a file can drive a terminal.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use serde::Serialize;
use tensorfile::Value;

/// Text with the characters that a terminal acts on written as escapes.
pub struct Inert<'a>(pub &'a str);

impl Display for Inert<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match is_active(c) {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// Controls, line separators, and the marks that reorder text.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes one line of JSON.
pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, InertJson))?;
    writeln!(out)
}

/// JSON itself demands escapes only below U+0020.
struct InertJson;

impl serde_json::ser::Formatter for InertJson {
    fn write_string_fragment<W>(&mut self, out: &mut W, mut text: &str) -> io::Result<()>
    where
        W: Write + ?Sized,
    {
        while let Some((at, c)) = text.char_indices().find(|&(_, c)| is_active(c)) {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(c))?;
            text = &text[at + c.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}

/// A size in binary units, such as `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    let (mut amount, mut unit) = (bytes as f64, None);
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"] {
        if amount >= 1023.95 {
            (amount, unit) = (amount / 1024.0, Some(larger));
        }
    }
    unit.map_or_else(|| format!("{bytes} B"), |unit| format!("{amount:.1} {unit}"))
}

/// A whole number with its thousands set apart.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 tensor`, `2 tensors`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// A number to six significant digits.
pub fn rounded(number: f64) -> String {
    let number: f64 = format!("{number:.5e}").parse().unwrap_or(number);
    match number.abs() {
        0.0 | 1e-4..1e9 => number.to_string(),
        _ => format!("{number:e}"),
    }
}

/// A metadata value, cut to suit one line of a table.
pub fn abbreviated(value: &Value) -> String {
    const ELEMENTS: usize = 6;
    const CHARACTERS: usize = 100;
    let Some(array) = value.as_array() else {
        let text = value.to_string();
        return match text.char_indices().nth(CHARACTERS) {
            Some((end, _)) => format!("{}... ({})", &text[..end], size(text.len() as u64)),
            None => text,
        };
    };
    let element = |value: Value| match value.as_array() {
        Some(inner) => format!("[{}]", counted(inner.len() as u64, "value")),
        None if value.as_bytes().is_some() => format!("\"{}\"", abbreviated(&value)),
        None => value.to_string(),
    };
    let first = array.iter().take(ELEMENTS).map(element).collect::<Vec<_>>().join(", ");
    match array.len() {
        0..=ELEMENTS => format!("[{first}]"),
        len => format!("[{first}, ...] ({})", counted(len as u64, "value")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_up_into_the_next_unit() {
        let sizes = [0, 1023, 1024, 1536, (1 << 20) - 1, u64::MAX].map(size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.0 KiB", "1.5 KiB", "1.0 MiB", "16.0 EiB"]);
        assert_eq!(counted(1_002_003, "row"), "1,002,003 rows");
    }
}
