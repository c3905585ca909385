//! The part of MessagePack that a packed tree's header uses.

use rmp::Marker;
use rmp::encode::{self, ByteBuf};

use crate::error::{Error, Result, bail, error};
use crate::tree::Key;

/// Writes the shortest form of each value, as Python's `msgpack` does.
///
/// Lengths are cut to 32 bits. A header that has a longer one is far past the limit on its size.
pub(super) struct Writer(ByteBuf);

impl Writer {
    pub fn new() -> Self {
        Self(ByteBuf::with_capacity(256))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.as_slice()
    }

    pub fn nil(&mut self) {
        let Ok(()) = encode::write_nil(&mut self.0);
    }

    pub fn unsigned(&mut self, value: u64) {
        let Ok(_) = encode::write_uint(&mut self.0, value);
    }

    pub fn text(&mut self, text: &str) {
        let Ok(()) = encode::write_str(&mut self.0, text);
    }

    pub fn array(&mut self, len: usize) {
        let Ok(_) = encode::write_array_len(&mut self.0, len as u32);
    }

    pub fn map(&mut self, len: usize) {
        let Ok(_) = encode::write_map_len(&mut self.0, len as u32);
    }

    pub fn key(&mut self, key: &Key) -> Result<()> {
        match key {
            Key::None => self.nil(),
            Key::Text(text) => self.text(text),
            Key::Bool(value) => {
                let Ok(()) = encode::write_bool(&mut self.0, *value);
            }
            Key::Float(value) => {
                let Ok(()) = encode::write_f64(&mut self.0, *value);
            }
            Key::Bytes(bytes) => {
                let Ok(()) = encode::write_bin(&mut self.0, bytes);
            }
            Key::Int(value) => match (value.get(), value.get()) {
                (Some(unsigned), _) => self.unsigned(unsigned),
                (_, Some(signed)) => {
                    let Ok(_) = encode::write_sint(&mut self.0, signed);
                }
                _ => bail!(Unsupported, "a key wider than 64 bits cannot be packed"),
            },
        }
        Ok(())
    }
}

/// A value, or the start of one that holds others.
#[derive(Clone, Copy)]
pub(super) enum Token<'h> {
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(&'h str),
    Bytes(&'h [u8]),
    Array(usize),
    Map(usize),
}

/// Reads one of the header's two documents. It allocates nothing.
pub(super) struct Reader<'h> {
    rest: &'h [u8],
    /// What the document holds, for messages.
    subject: &'static str,
}

impl<'h> Reader<'h> {
    pub fn new(bytes: &'h [u8], subject: &'static str) -> Self {
        Self { rest: bytes, subject }
    }

    pub fn token(&mut self) -> Result<Token<'h>> {
        let [byte] = self.fixed()?;
        Ok(match Marker::from_u8(byte) {
            Marker::Null => Token::Nil,
            Marker::True => Token::Bool(true),
            Marker::False => Token::Bool(false),
            Marker::FixPos(value) => Token::Int(value.into()),
            Marker::FixNeg(value) => Token::Int(value.into()),
            Marker::U8 => Token::Int(u8::from_be_bytes(self.fixed()?).into()),
            Marker::U16 => Token::Int(u16::from_be_bytes(self.fixed()?).into()),
            Marker::U32 => Token::Int(u32::from_be_bytes(self.fixed()?).into()),
            Marker::U64 => Token::Int(u64::from_be_bytes(self.fixed()?).into()),
            Marker::I8 => Token::Int(i8::from_be_bytes(self.fixed()?).into()),
            Marker::I16 => Token::Int(i16::from_be_bytes(self.fixed()?).into()),
            Marker::I32 => Token::Int(i32::from_be_bytes(self.fixed()?).into()),
            Marker::I64 => Token::Int(i64::from_be_bytes(self.fixed()?).into()),
            Marker::F32 => Token::Float(f32::from_be_bytes(self.fixed()?).into()),
            Marker::F64 => Token::Float(f64::from_be_bytes(self.fixed()?)),
            Marker::FixStr(len) => self.take(len.into()).and_then(|bytes| self.utf8(bytes))?,
            Marker::Str8 => self.counted(1).and_then(|bytes| self.utf8(bytes))?,
            Marker::Str16 => self.counted(2).and_then(|bytes| self.utf8(bytes))?,
            Marker::Str32 => self.counted(4).and_then(|bytes| self.utf8(bytes))?,
            Marker::Bin8 => Token::Bytes(self.counted(1)?),
            Marker::Bin16 => Token::Bytes(self.counted(2)?),
            Marker::Bin32 => Token::Bytes(self.counted(4)?),
            Marker::FixArray(len) => Token::Array(len.into()),
            Marker::Array16 => Token::Array(self.length(2)?),
            Marker::Array32 => Token::Array(self.length(4)?),
            Marker::FixMap(len) => Token::Map(len.into()),
            Marker::Map16 => Token::Map(self.length(2)?),
            Marker::Map32 => Token::Map(self.length(4)?),
            _ => return Err(self.malformed(format_args!("has the unknown marker {byte:#04x}"))),
        })
    }

    pub fn array(&mut self, what: &str) -> Result<usize> {
        if let Token::Array(len) = self.token()? { Ok(len) } else { Err(self.lacks(what)) }
    }

    pub fn text(&mut self, what: &str) -> Result<&'h str> {
        if let Token::Text(text) = self.token()? { Ok(text) } else { Err(self.lacks(what)) }
    }

    pub fn size(&mut self, what: &str) -> Result<usize> {
        let size = if let Token::Int(value) = self.token()? { value.try_into().ok() } else { None };
        size.ok_or_else(|| self.lacks(what))
    }

    pub fn key(&mut self) -> Result<Key> {
        Ok(match self.token()? {
            Token::Nil => Key::None,
            Token::Bool(value) => value.into(),
            Token::Int(value) => value.into(),
            Token::Float(value) => value.into(),
            Token::Text(text) => text.into(),
            Token::Bytes(bytes) => bytes.into(),
            Token::Array(_) | Token::Map(_) => return Err(self.lacks("a plain key")),
        })
    }

    pub fn finish(&self) -> Result<()> {
        match self.rest.len() {
            0 => Ok(()),
            extra => Err(self.malformed(format_args!("is followed by {extra} more bytes"))),
        }
    }

    #[cold]
    pub fn lacks(&self, what: &str) -> Error {
        self.malformed(format_args!("has something else where {what} belongs"))
    }

    #[cold]
    pub fn malformed(&self, fault: impl std::fmt::Display) -> Error {
        error!(Malformed, "the packed tree's {} {fault}", self.subject)
    }

    fn take(&mut self, len: usize) -> Result<&'h [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.malformed("ends in the middle of a value"))
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn length(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Result<&'h [u8]> {
        self.length(width).and_then(|len| self.take(len))
    }

    fn utf8(&self, bytes: &'h [u8]) -> Result<Token<'h>> {
        str::from_utf8(bytes)
            .map(Token::Text)
            .map_err(|_| self.malformed("has text that is not UTF-8"))
    }
}
