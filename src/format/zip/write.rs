//! Lays out a zip of stored members.
//!
//! A streaming writer cannot do this: the members are filled in afterwards, in any order.

use crate::error::{Result, bail};
use crate::format::Patch;
use crate::limits::{Limits, within};

/// A 32-bit field with this value says that the true one is in the zip64 extra.
const OVERFLOW: u64 = u32::MAX as u64;
const ZIP64_EXTRA: u16 = 1;
/// Android's: the alignment, then zeros.
const PADDING_EXTRA: u16 = 0xD935;
const UTF8_NAME: u16 = 1 << 11;
/// 1 January 1980, the earliest there is, so that equal contents give equal files.
const DATE: u16 = 0x21;
const MADE_ON_UNIX: u16 = 3 << 8;
const ORDINARY_FILE: u32 = 0o100_644 << 16;

/// Concatenates numbers as little-endian bytes.
macro_rules! le_bytes {
    ($($number:expr),+ $(,)?) => { [$(&$number.to_le_bytes()[..]),+].concat() };
}

/// Where everything in a zip goes. Only the checksums are left open.
#[derive(Debug)]
pub(crate) struct Layout {
    alignment: u16,
    members: Vec<Slot>,
    directory_start: u64,
    directory_len: u64,
}

#[derive(Debug)]
struct Slot {
    name: String,
    header_start: u64,
    len: u64,
}

impl Layout {
    /// An empty zip, whose members will start at multiples of `alignment`.
    pub fn new(alignment: u16) -> Self {
        Self { alignment, members: Vec::new(), directory_start: 0, directory_len: 0 }
    }

    /// Adds a member, and returns the offset of its contents.
    pub fn push(&mut self, name: String, len: u64) -> Result<u64> {
        if name.len() > usize::from(u16::MAX) {
            bail!(Unsupported, "a name in a zip has at most 65535 bytes, not {}", name.len());
        }
        if name.contains('\0') {
            bail!(Unsupported, "a name in a zip cannot contain a NUL character");
        }
        let slot = Slot { name, header_start: self.directory_start, len };
        let start = slot.header_start + slot.local_header(0, self.alignment).len() as u64;
        self.directory_start = start + len;
        self.directory_len += slot.directory_record(0).len() as u64;
        self.members.push(slot);
        let limits = Limits::default();
        within!(
            limits.header_bytes,
            self.directory_len + self.end().len() as u64,
            "bytes of names"
        )?;
        Ok(start)
    }

    pub fn file_len(&self) -> u64 {
        self.directory_start + self.directory_len + self.end().len() as u64
    }

    /// Each member's header, which ends where its contents start, and then the directory.
    pub fn frame(&self, checksums: impl IntoIterator<Item = u32>) -> Vec<Patch> {
        let mut patches = Vec::with_capacity(self.members.len() + 1);
        let mut directory = Vec::new();
        for (slot, crc32) in self.members.iter().zip(checksums) {
            patches.push((slot.header_start, slot.local_header(crc32, self.alignment)));
            directory.extend(slot.directory_record(crc32));
        }
        directory.extend(self.end());
        patches.push((self.directory_start, directory));
        patches
    }

    fn end(&self) -> Vec<u8> {
        let (start, len) = (self.directory_start, self.directory_len);
        let count = self.members.len() as u64;
        let few = u16::try_from(count).unwrap_or(u16::MAX);
        let mut end = Vec::new();
        if few == u16::MAX || start.max(len) >= OVERFLOW {
            end.extend(b"PK\x06\x06");
            end.extend(le_bytes!(44u64, 45u16, 45u16, 0u32, 0u32, count, count, len, start));
            end.extend(b"PK\x06\x07");
            end.extend(le_bytes!(0u32, start + len, 1u32));
        }
        end.extend(b"PK\x05\x06");
        end.extend(le_bytes!(0u16, 0u16, few, few, narrow(len), narrow(start), 0u16));
        end
    }
}

impl Slot {
    fn local_header(&self, crc32: u32, alignment: u16) -> Vec<u8> {
        let mut extra = zip64_extra(&[self.len, self.len]);
        let unpadded = self.header_start + (30 + self.name.len() + extra.len() + 6) as u64;
        let zeros = (unpadded.next_multiple_of(alignment.into()) - unpadded) as u16;
        extra.extend(le_bytes!(PADDING_EXTRA, 2 + zeros, alignment));
        extra.resize(extra.len() + usize::from(zeros), 0);
        let fields = self.shared_fields(crc32, &extra);
        [b"PK\x03\x04", &fields[..], self.name.as_bytes(), &extra].concat()
    }

    fn directory_record(&self, crc32: u32) -> Vec<u8> {
        let extra = zip64_extra(&[self.len, self.len, self.header_start]);
        [
            b"PK\x01\x02",
            &(MADE_ON_UNIX | self.version()).to_le_bytes()[..],
            &self.shared_fields(crc32, &extra),
            // No comment, the first disk, not text.
            &le_bytes!(0u16, 0u16, 0u16, ORDINARY_FILE, narrow(self.header_start)),
            self.name.as_bytes(),
            &extra,
        ]
        .concat()
    }

    /// The run of fields that the local header and the directory both have.
    fn shared_fields(&self, crc32: u32, extra: &[u8]) -> Vec<u8> {
        let (stored, midnight, len) = (0u16, 0u16, narrow(self.len));
        let (name_len, extra_len) = (self.name.len() as u16, extra.len() as u16);
        let version = self.version();
        le_bytes!(version, UTF8_NAME, stored, midnight, DATE, crc32, len, len, name_len, extra_len)
    }

    /// The version of the format that a reader needs, in tenths.
    fn version(&self) -> u16 {
        if self.len.max(self.header_start) >= OVERFLOW { 45 } else { 20 }
    }
}

fn narrow(field: u64) -> u32 {
    field.min(OVERFLOW) as u32
}

/// Holds those of `fields` that 32 bits cannot, and is empty if there are none.
fn zip64_extra(fields: &[u64]) -> Vec<u8> {
    let large = fields.iter().filter(|&&field| field >= OVERFLOW);
    let body: Vec<u8> = large.flat_map(|field| field.to_le_bytes()).collect();
    if body.is_empty() { body } else { [le_bytes!(ZIP64_EXTRA, body.len() as u16), body].concat() }
}
