//! The number of rows in each of a dataset's parts, in few bytes.
//!
//! A part goes by a key that is made from its name, so that names with consecutive numbers have
//! consecutive keys. As text, `a1:5*3,7` gives 5 rows to the three parts from the key `a1` on, and
//! 7 to the next.

use std::fmt;

use super::order::mix;
use crate::error::{Quoted, Result, error};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Lengths(
    /// In the order of their keys.
    Vec<Run>,
);

/// Parts with consecutive keys, which each have the same number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    first: u64,
    end: u64,
    rows: usize,
}

impl Lengths {
    pub fn of<'n>(parts: impl Iterator<Item = (&'n str, usize)>) -> Self {
        let mut parts: Vec<_> = parts.map(|(name, rows)| (key(name), rows)).collect();
        parts.sort_unstable();
        let runs = parts.chunk_by(|a, b| (a.0 + 1, a.1) == *b).map(|run| {
            let (first, rows) = run[0];
            Run { first, end: first + run.len() as u64, rows }
        });
        Self(runs.collect())
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Result<Self> {
        let mut end = 0;
        let run = |text: &str| {
            let (first, text) = match text.split_once(':') {
                Some((key, rest)) => (u64::from_str_radix(key, 16).ok()?, rest),
                None => (end, text),
            };
            let (rows, count) = text.split_once('*').unwrap_or((text, "1"));
            end = first.checked_add(count.parse().ok()?)?;
            Some(Run { first, end, rows: rows.parse().ok()? })
        };
        let runs: Option<_> = text.split_terminator(',').map(run).collect();
        runs.map(Self).ok_or_else(|| error!(Malformed, "{} are no lengths of parts", Quoted(text)))
    }

    /// The rows of the part called `name`, which are none if it is not listed.
    pub fn rows(&self, name: &str) -> usize {
        let key = key(name);
        let run = self.0.get(self.0.partition_point(|run| run.end <= key));
        run.filter(|run| run.first <= key).map_or(0, |run| run.rows)
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut next = None;
        for &Run { first, end, rows } in &self.0 {
            if next.is_some() {
                f.write_str(",")?;
            }
            if next.replace(end) != Some(first) {
                write!(f, "{first:x}:")?;
            }
            match end - first {
                1 => write!(f, "{rows}")?,
                count => write!(f, "{rows}*{count}")?,
            }
        }
        Ok(())
    }
}

/// A 48-bit hash of all but the name's final number, plus that number.
fn key(name: &str) -> u64 {
    const MOST_DIGITS: usize = 9;
    let count = name.bytes().rev().take(MOST_DIGITS).take_while(u8::is_ascii_digit).count();
    let (stem, digits) = name.split_at(name.len() - count);
    // The count of digits tells `7` from `07`.
    let hash = stem.bytes().fold(mix(count as u64), |hash, byte| mix(hash ^ u64::from(byte)));
    (hash >> 16) + digits.parse().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(parts: &[(String, usize)]) -> String {
        let text = Lengths::of(parts.iter().map(|(name, rows)| (&**name, *rows))).to_string();
        let lengths = Lengths::parse(&text).unwrap();
        for (name, rows) in parts {
            assert_eq!((lengths.rows(name), lengths.rows(&format!("{name}x"))), (*rows, 0));
        }
        text
    }

    #[test]
    fn numbered_parts_take_few_bytes() {
        let numbered = |rows: fn(usize) -> usize| {
            text_of(&(0..5000).map(|part| (part.to_string(), rows(part))).collect::<Vec<_>>())
        };
        assert!(numbered(|_| 1 << 20).len() < 128);
        assert!(numbered(|part| 10_000 + part).len() < 5000 * 6 + 64);
    }

    #[test]
    fn names_that_differ_are_told_apart() {
        let names = ["", "7", "07", "a7", "7a", "a", "10000000007", "20000000007", "8"];
        text_of(&names.map(str::to_owned).into_iter().zip(1..).collect::<Vec<_>>());
        assert_eq!(text_of(&[]), "");
    }

    #[test]
    fn other_text_is_refused() {
        for text in [",", "x", "g:1", "1*", "1:2:3", "ffffffffffffffff:1", "-1"] {
            assert!(Lengths::parse(text).is_err(), "{text}");
        }
    }
}
