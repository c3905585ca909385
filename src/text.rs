//! The names of plain enums, for `Display` and `FromStr`.

use std::fmt;
use std::str::FromStr;

use crate::dataset::ColumnKind;
use crate::error::{Error, Quoted, Result, error, suggest};
use crate::ops::{Integrity, Verdict};
use crate::{Advice, ByteOrder, DTypeKind, ErrorKind, Isolation, ValueKind};

/// The one of `choices` that `text` names, in any case.
pub(crate) fn parse_name<T>(
    what: &str,
    text: &str,
    choices: impl Iterator<Item = (&'static str, T)> + Clone,
) -> Result<T> {
    let found = choices.clone().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, choice)| choice).ok_or_else(|| {
        let advice = suggest(text, choices.map(|(name, _)| name));
        error!(InvalidInput, "no {what} is called {}; {advice}", Quoted(text))
    })
}

macro_rules! names {
    ($($type:ident, $what:literal { $($variant:ident: $name:literal),+ $(,)? })+) => {$(
        /// The variant's name in lower case, with underscores between its words.
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name),+ })
            }
        }

        /// Reads what `Display` writes, in any case.
        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                parse_name($what, text, [$(($name, Self::$variant)),+].into_iter())
            }
        }
    )+};
}

names! {
    Advice, "advice" {
        Normal: "normal", Whole: "whole", Sequential: "sequential", Random: "random",
    }
    ByteOrder, "byte order" { Little: "little", Big: "big" }
    ColumnKind, "kind of column" { Fixed: "fixed", Ragged: "ragged", Text: "text", Bytes: "bytes" }
    DTypeKind, "kind of dtype" {
        Bool: "bool", Unsigned: "unsigned", Signed: "signed", Float: "float", Complex: "complex",
        Quantized: "quantized", Opaque: "opaque",
    }
    ErrorKind, "kind of error" {
        Io: "io", FileNotFound: "file_not_found", UnknownName: "unknown_name",
        UnknownFormat: "unknown_format", Malformed: "malformed", Truncated: "truncated",
        Damaged: "damaged", Unsupported: "unsupported", LimitExceeded: "limit_exceeded",
        OutOfMemory: "out_of_memory", InvalidInput: "invalid_input",
        DTypeMismatch: "dtype_mismatch", ShapeMismatch: "shape_mismatch",
        OutOfBounds: "out_of_bounds", InvalidValue: "invalid_value", WouldCopy: "would_copy",
        Overlap: "overlap", ReadOnly: "read_only", Locked: "locked", Conflict: "conflict",
        Cancelled: "cancelled", EmptyBuffer: "empty_buffer",
        OffsetOutsideBuffer: "offset_outside_buffer", PartialElement: "partial_element",
        CountTooLarge: "count_too_large",
    }
    Isolation, "isolation" {
        Shared: "shared", Exclusive: "exclusive", ExclusiveUnlessSmall: "exclusive_unless_small",
        Streaming: "streaming",
    }
    ValueKind, "kind of value" {
        Bool: "bool", U8: "u8", I8: "i8", U16: "u16", I16: "i16", U32: "u32", I32: "i32",
        U64: "u64", I64: "i64", F32: "f32", F64: "f64", String: "string", Array: "array",
    }
}

/// Its [`name`](Self::name).
impl fmt::Display for Integrity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Its [`name`](Self::name).
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
