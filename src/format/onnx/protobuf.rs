//! Protobuf's wire format, read by position so that payloads can be skipped.

use std::ops::Range;

use crate::error::{Error, Result, error};
use crate::storage::ReadAt;

/// Small, so that little of a payload is read with the fields around it.
const WINDOW: u64 = 4096;

/// How one number is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scalar {
    Varint,
    Fixed32,
    Fixed64,
}

impl Scalar {
    /// The fewest and the most bytes that it takes.
    pub const fn sizes(self) -> (u64, u64) {
        match self {
            Self::Varint => (1, 10),
            Self::Fixed32 => (4, 4),
            Self::Fixed64 => (8, 8),
        }
    }
}

pub(super) struct Field {
    pub number: u64,
    /// `None` for text, a message or packed numbers.
    pub scalar: Option<(Scalar, u64)>,
    /// Where the value lies, less its tag and its length.
    pub bytes: Range<u64>,
}

impl Field {
    pub fn integer(&self) -> Result<i64> {
        match self.scalar {
            Some((Scalar::Varint, value)) => Ok(value as i64),
            _ => Err(self.has_wrong_type()),
        }
    }

    /// Where the text or the message lies.
    pub fn content(&self) -> Result<Range<u64>> {
        self.scalar.map_or(Ok(self.bytes.clone()), |_| Err(self.has_wrong_type()))
    }

    /// Where the numbers of a repeated field lie, be it one or a packed run.
    pub fn numbers(&self, scalar: Scalar) -> Result<Range<u64>> {
        match self.scalar {
            Some((found, _)) if found != scalar => Err(self.has_wrong_type()),
            _ => Ok(self.bytes.clone()),
        }
    }

    fn has_wrong_type(&self) -> Error {
        invalid(self.bytes.start, &format!("field {} has the wrong wire type", self.number))
    }
}

/// A place among the numbers of a repeated field, which may be spread over its message.
#[derive(Clone, Debug)]
pub(super) struct Numbers {
    /// What is left of the run that is being read.
    run: Range<u64>,
    message_end: u64,
}

impl Numbers {
    pub fn of(message: &Range<u64>) -> Self {
        Self { run: message.start..message.start, message_end: message.end }
    }
}

pub(super) struct Reader<'a> {
    source: &'a dyn ReadAt,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a dyn ReadAt) -> Self {
        Self { source, window: Vec::new(), window_start: 0 }
    }

    /// Takes the first field off what is left of a message.
    pub fn field(&mut self, rest: &mut Range<u64>) -> Result<Option<Field>> {
        if rest.is_empty() {
            return Ok(None);
        }
        let (offset, tag) = (rest.start, self.varint(rest)?);
        let scalar = match (tag >> 3, tag & 7) {
            (1.., 0) => Scalar::Varint,
            (1.., 1) => Scalar::Fixed64,
            (1.., 5) => Scalar::Fixed32,
            (number @ 1.., 2) => {
                let len = self.varint(rest)?;
                return Ok(Some(Field { number, scalar: None, bytes: self.take(rest, len)? }));
            }
            _ => return Err(invalid(offset, &format!("no field has the tag {tag:#x}"))),
        };
        let (start, value) = (rest.start, self.scalar(rest, scalar)?);
        Ok(Some(Field {
            number: tag >> 3,
            scalar: Some((scalar, value)),
            bytes: start..rest.start,
        }))
    }

    /// The next of the numbers that a message has in field `number`.
    #[inline]
    pub fn next(&mut self, at: &mut Numbers, number: u64, scalar: Scalar) -> Result<Option<u64>> {
        while at.run.is_empty() {
            let Some(field) = self.field(&mut (at.run.end..at.message_end))? else {
                return Ok(None);
            };
            let skipped = field.bytes.end..field.bytes.end;
            at.run = if field.number == number { field.numbers(scalar)? } else { skipped };
        }
        self.scalar(&mut at.run, scalar).map(Some)
    }

    /// Takes one number off `rest`.
    #[inline]
    pub fn scalar(&mut self, rest: &mut Range<u64>, scalar: Scalar) -> Result<u64> {
        if scalar == Scalar::Varint {
            return self.varint(rest);
        }
        let bytes = self.take(rest, scalar.sizes().0)?;
        Ok(self.peek(&bytes)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn copy(&mut self, bytes: &Range<u64>) -> Result<Vec<u8>> {
        match bytes.end - bytes.start {
            ..=WINDOW => self.peek(bytes).map(Vec::from),
            len => self.source.read_vec(bytes.start, len),
        }
    }

    /// Whether a field is this short text.
    pub fn is_text(&mut self, field: &Field, text: &str) -> Result<bool> {
        let bytes = field.content()?;
        Ok(bytes.end - bytes.start == text.len() as u64 && self.peek(&bytes)? == text.as_bytes())
    }

    #[inline]
    fn varint(&mut self, rest: &mut Range<u64>) -> Result<u64> {
        let most = Scalar::Varint.sizes().1;
        let (bytes, mut value) = (self.peek(&(rest.start..rest.end.min(rest.start + most)))?, 0);
        for (position, &byte) in bytes.iter().enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * position);
            if byte < 0x80 {
                rest.start += position as u64 + 1;
                return Ok(value);
            }
        }
        match rest.end - rest.start {
            left if left < most => Err(self.overrun(rest, left + 1)),
            _ => Err(invalid(rest.start, "a varint is longer than ten bytes")),
        }
    }

    fn take(&self, rest: &mut Range<u64>, len: u64) -> Result<Range<u64>> {
        if len > rest.end - rest.start {
            return Err(self.overrun(rest, len));
        }
        rest.start += len;
        Ok(rest.start - len..rest.start)
    }

    #[cold]
    fn overrun(&self, rest: &Range<u64>, len: u64) -> Error {
        match rest.end == self.source.len() {
            true => Error::truncated(rest.start.saturating_add(len), rest.end),
            false => invalid(rest.start, "a field runs past the end of its message"),
        }
    }

    /// `bytes` fit the window.
    #[inline]
    fn peek(&mut self, bytes: &Range<u64>) -> Result<&[u8]> {
        if bytes.start < self.window_start
            || bytes.end > self.window_start + self.window.len() as u64
        {
            self.source.check_range(bytes.start, bytes.end - bytes.start)?;
            self.window_start = bytes.start;
            self.window.resize(WINDOW.min(self.source.len() - bytes.start) as usize, 0);
            self.source.read_at(bytes.start, &mut self.window)?;
        }
        let start = (bytes.start - self.window_start) as usize;
        Ok(&self.window[start..][..(bytes.end - bytes.start) as usize])
    }
}

#[cold]
fn invalid(offset: u64, why: &str) -> Error {
    error!(Malformed, "the file is not valid ONNX: at byte {offset}, {why}")
}
