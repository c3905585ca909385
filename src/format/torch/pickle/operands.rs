//! Reading the operands of opcodes, and decoding those that are numbers or escaped text.

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::str::FromStr;

use super::graph::reserve;
use crate::error::{IoContext, Quoted, Result, bail, error};
use crate::limits::{Limits, expect_room, within};
use crate::storage::ReadAt;

const READING: &str = "read the pickle";

/// A stream of one or more pickles, back to back.
pub struct Reader<'a> {
    source: &'a dyn ReadAt,
    stream: BufReader<Box<dyn Read + 'a>>,
    position: u64,
    end: u64,
    /// How many bytes were read, as opposed to skipped.
    read_len: u64,
    pub limits: &'a Limits,
    /// The last operand of variable length.
    operand: Vec<u8>,
}

impl<'a> Reader<'a> {
    /// Reads from `range` of `source`, of which pickles may be only the first part.
    pub fn new(source: &'a dyn ReadAt, range: Range<u64>, limits: &'a Limits) -> Self {
        let Range { start: position, end } = range;
        let stream = BufReader::new(Box::new(source.reader(range)) as _);
        Self { source, stream, position, end, read_len: 0, limits, operand: Vec::new() }
    }

    /// The offset in the source.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn read_len(&self) -> u64 {
        self.read_len
    }

    /// Passes over `len` bytes, which count against no limit, and says where they are.
    pub fn skip(&mut self, len: u64) -> Result<Range<u64>> {
        let start = self.position;
        self.move_by(len)?;
        let buffered = self.stream.buffer().len() as u64;
        self.stream.consume(len.min(buffered) as usize);
        if len > buffered {
            *self.stream.get_mut() = Box::new(self.source.reader(self.position..self.end));
        }
        Ok(start..self.position)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).while_trying(READING)?;
        Ok(bytes)
    }

    /// A little-endian integer of `N` bytes.
    pub(super) fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their length, itself of `N` bytes, and the position where they start.
    pub(super) fn counted<const N: usize>(&mut self) -> Result<(&[u8], u64)> {
        let len = self.unsigned::<N>()?;
        self.take(len)
    }

    /// The next `len` bytes, and the position where they start.
    pub(super) fn take(&mut self, len: u64) -> Result<(&[u8], u64)> {
        let start = self.position;
        self.advance(len)?;
        self.operand.clear();
        while (self.operand.len() as u64) < len {
            let wanted = len - self.operand.len() as u64;
            self.take_buffered(|buffered| wanted.min(buffered.len() as u64) as usize)?;
        }
        self.operand().map(|operand| (operand, start))
    }

    /// The bytes before the next newline.
    pub(super) fn line(&mut self) -> Result<&[u8]> {
        self.operand.clear();
        while self.operand.last() != Some(&b'\n') {
            let taken = self.take_buffered(|buffered| {
                buffered.iter().position(|&byte| byte == b'\n').map_or(buffered.len(), |at| at + 1)
            })?;
            self.advance(taken as u64)?;
        }
        self.operand.pop();
        self.operand()
    }

    /// Decoding it as text may make three bytes of each.
    fn operand(&self) -> Result<&[u8]> {
        expect_room(3 * self.operand.len() as u64).map(|()| &self.operand[..])
    }

    fn take_buffered(&mut self, how_many: impl FnOnce(&[u8]) -> usize) -> Result<usize> {
        let buffered = self.stream.fill_buf().while_trying(READING)?;
        if buffered.is_empty() {
            bail!(Truncated, "it is cut short in the middle of an operand");
        }
        let taken = how_many(buffered);
        reserve(&mut self.operand, taken)?;
        self.operand.extend_from_slice(&buffered[..taken]);
        self.stream.consume(taken);
        Ok(taken)
    }

    #[inline]
    fn advance(&mut self, len: u64) -> Result<()> {
        self.move_by(len)?;
        self.read_len += len;
        let limits = self.limits;
        within!(limits.header_bytes, self.read_len, "bytes")
    }

    #[inline]
    fn move_by(&mut self, len: u64) -> Result<()> {
        let Self { position, end, .. } = self;
        *position = position.saturating_add(len);
        if position > end {
            bail!(Truncated, "it is cut short: it needs {position} bytes and has {end}");
        }
        Ok(())
    }
}

/// A number written out, as in protocols 0 and 1.
pub fn number<T: FromStr>(line: &[u8]) -> Result<T> {
    let text = String::from_utf8_lossy(line);
    text.trim().parse().map_err(|_| error!(Malformed, "{} is not a number", Quoted(&text)))
}

/// The decimal digits of a little-endian two's complement integer. Takes quadratic time.
pub fn decimal(bytes: &[u8]) -> String {
    let mut magnitude = bytes.to_vec();
    let negative = bytes.last().is_some_and(|&top| top >= 0x80);
    if negative {
        let mut carry = true;
        for byte in &mut magnitude {
            (*byte, carry) = (!*byte).overflowing_add(carry.into());
        }
    }
    let mut reversed = Vec::new();
    while reversed.is_empty() || magnitude.iter().any(|&byte| byte != 0) {
        let mut remainder = 0;
        for byte in magnitude.iter_mut().rev() {
            let part = remainder << 8 | u16::from(*byte);
            (*byte, remainder) = ((part / 10) as u8, part % 10);
        }
        reversed.push(char::from(b'0' + remainder as u8));
    }
    reversed.extend(negative.then_some('-'));
    reversed.into_iter().rev().collect()
}

/// Protocol 0's text: Latin-1, with `\uXXXX` and `\UXXXXXXXX` for all else.
pub fn unescape_text(mut line: &[u8]) -> Result<String> {
    let mut text = String::new();
    while let [byte, rest @ ..] = line {
        let (code, rest) = match (byte, rest) {
            (b'\\', [b'u', rest @ ..]) => hex(rest, 4)?,
            (b'\\', [b'U', rest @ ..]) => hex(rest, 8)?,
            _ => (u32::from(*byte), rest),
        };
        text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
        line = rest;
    }
    Ok(text)
}

/// Protocol 0's strings in Python 2: what `repr` gave, quotes and all.
pub fn unescape_string(line: &[u8]) -> Result<Vec<u8>> {
    let ([b'\'', quoted @ .., b'\''] | [b'"', quoted @ .., b'"']) = line else {
        bail!(Malformed, "a string has no quotes");
    };
    let (mut line, mut bytes) = (quoted, Vec::new());
    while let [byte, rest @ ..] = line {
        let (byte, rest) = match (byte, rest) {
            (b'\\', [b'x', rest @ ..]) => hex(rest, 2).map(|(code, rest)| (code as u8, rest))?,
            (b'\\', [b'n', rest @ ..]) => (b'\n', rest),
            (b'\\', [b'r', rest @ ..]) => (b'\r', rest),
            (b'\\', [b't', rest @ ..]) => (b'\t', rest),
            (b'\\', [escaped, rest @ ..]) => (*escaped, rest),
            _ => (*byte, rest),
        };
        bytes.push(byte);
        line = rest;
    }
    Ok(bytes)
}

fn hex(bytes: &[u8], digits: usize) -> Result<(u32, &[u8])> {
    let parsed = bytes.split_at_checked(digits).and_then(|(digits, rest)| {
        Some((u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest))
    });
    parsed.ok_or_else(|| error!(Malformed, "an escape lacks its {digits} hexadecimal digits"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_integers_keep_their_sign() {
        assert_eq!(decimal(&[]), "0");
        for value in [1, -1, 255, -256, i128::from(u64::MAX), i128::MAX, i128::MIN] {
            assert_eq!(decimal(&value.to_le_bytes()), value.to_string());
        }
    }

    #[test]
    fn escapes_are_decoded() {
        assert_eq!(unescape_text(b"\xe9\\u000a\\u005c\\U0001f980").unwrap(), "é\n\\🦀");
        assert_eq!(unescape_string(br"'a\'\n\xc3\xa9\\'").unwrap(), "a'\né\\".as_bytes());
        assert!(unescape_text(b"\\u12").is_err());
        assert!(unescape_string(b"'").is_err());
    }
}
