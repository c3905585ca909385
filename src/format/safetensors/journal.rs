//! The redo journal that an in-place edit keeps at the end of a safetensors file.
//!
//! ```text
//! | the file, old or new | zeros | payload | extents | seal | zeros | trailer |
//!                                ^ start                      a multiple of 512 ^
//! ```
//!
//! `docs/editing.md` gives each field. The trailer says that an edit began; a seal that matches the
//! trailer, the payload and the extents says that it committed.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use crc32fast::Hasher;

use crate::error::{Result, bail, check_version};
use crate::format::Input;
use crate::limits::{Limits, expect_room, within};
use crate::storage::ReadAt;

const MAGIC: &[u8; 16] = b"tensorfile redo\n";
const VERSION: u32 = 1;
const TRAILER_LEN: usize = 72;
const EXTENT_LEN: u64 = 16;
const SEAL_LEN: u64 = 12;

/// The most that a disk is trusted to write whole or not at all. The trailer lies within one.
const SECTOR: u64 = 512;

/// Starting on a page of its own, the journal shares none with the bytes that it will change.
const PAGE: u64 = 4096;

/// The last bytes of a file that is being edited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Trailer {
    pub old_len: u64,
    pub new_len: u64,
    /// Where the payload starts.
    pub start: u64,
    payload_len: u64,
    extents: u64,
    /// Keeps the remains of an earlier journal from passing for this one.
    nonce: u64,
}

impl Trailer {
    /// For a journal that will write these ranges of the file. Fails if the default limits would
    /// refuse to read it.
    pub fn new(old_len: u64, new_len: u64, extents: &[Range<u64>]) -> Result<Self> {
        let (limits, table_len) = (Limits::default(), extents.len() as u64 * EXTENT_LEN);
        within!(limits.header_bytes, table_len, "bytes of journal extents")?;
        Ok(Self {
            old_len,
            new_len,
            start: old_len.max(new_len).next_multiple_of(PAGE),
            payload_len: extents.iter().map(|extent| extent.end - extent.start).sum(),
            extents: extents.len() as u64,
            nonce: RandomState::new().hash_one(old_len) | 1,
        })
    }

    /// The file's trailer, if it has one.
    pub fn find(input: &Input<'_>) -> Result<Option<Self>> {
        let (source, len) = (input.source, input.source.len());
        if len < SECTOR || !len.is_multiple_of(SECTOR) {
            return Ok(None);
        }
        let bytes: [u8; TRAILER_LEN] = source.read_array(len - TRAILER_LEN as u64)?;
        let Some(fields) = bytes.strip_suffix(MAGIC) else { return Ok(None) };
        // A whole, valid file may end in any bytes at all. One with a journal is never valid.
        if !super::is_likely(&source.read_array::<{ SECTOR as usize }>(0)?)
            || super::parse(input).is_ok()
        {
            return Ok(None);
        }
        let (numbers, rest) = fields.as_chunks::<8>().0.split_at(6);
        let [crc32, version] = [0, 32].map(|shift| (u64::from_le_bytes(rest[0]) >> shift) as u32);
        check_version("an interrupted edit left a journal of", version.into(), VERSION.into())?;
        let [old_len, new_len, start, payload_len, extents, nonce] =
            std::array::from_fn(|field| u64::from_le_bytes(numbers[field]));
        let trailer = Self { old_len, new_len, start, payload_len, extents, nonce };
        let is_sound = crc32 == crc32fast::hash(numbers.as_flattened())
            && version == VERSION
            && old_len.max(new_len) <= start
            && [start, payload_len, extents.saturating_mul(EXTENT_LEN)]
                .iter()
                .all(|&n| n <= len.min(1 << 62))
            && trailer.file_len() == len;
        Ok(is_sound.then_some(trailer))
    }

    /// The length of the file with its journal.
    pub fn file_len(&self) -> u64 {
        (self.seal_start() + SEAL_LEN + TRAILER_LEN as u64).next_multiple_of(SECTOR)
    }

    /// Where the trailer goes, and its bytes.
    pub fn encode(&self) -> (u64, Vec<u8>) {
        let Self { old_len, new_len, start, payload_len, extents, nonce } = *self;
        let numbers =
            [old_len, new_len, start, payload_len, extents, nonce].map(u64::to_le_bytes).concat();
        let crc32 = crc32fast::hash(&numbers).to_le_bytes();
        let bytes = [&numbers[..], &crc32, &VERSION.to_le_bytes(), MAGIC].concat();
        (self.file_len() - TRAILER_LEN as u64, bytes)
    }

    /// The extents and the seal, which follow a payload of this checksum.
    pub fn seal(&self, mut payload: Hasher, extents: &[Range<u64>]) -> Vec<u8> {
        let numbers = extents.iter().flat_map(|extent| [extent.start, extent.end - extent.start]);
        let mut bytes: Vec<u8> = numbers.chain([self.nonce]).flat_map(u64::to_le_bytes).collect();
        payload.update(&bytes);
        bytes.extend(payload.finalize().to_le_bytes());
        bytes
    }

    /// The journal, if all of it reached the disk. This reads it through.
    pub fn committed(self, input: &Input<'_>) -> Result<Option<Journal>> {
        const CHUNK: u64 = 4 << 20;
        let Input { source, limits, .. } = *input;
        if u64::from_le_bytes(source.read_array(self.seal_start())?) != self.nonce {
            return Ok(None);
        }
        let (mut hasher, end) = (Hasher::new(), self.seal_start() + size_of::<u64>() as u64);
        for start in (self.start..end).step_by(CHUNK as usize) {
            hasher.update(&source.read_vec(start, CHUNK.min(end - start))?);
        }
        if hasher.finalize() != u32::from_le_bytes(source.read_array(end)?) {
            return Ok(None);
        }

        within!(limits.header_bytes, self.extents * EXTENT_LEN, "bytes of journal extents")?;
        let table = source.read_vec(self.start + self.payload_len, self.extents * EXTENT_LEN)?;
        expect_room(2 * table.len() as u64)?;
        let pairs = table
            .as_chunks::<8>()
            .0
            .as_chunks::<2>()
            .0
            .iter()
            .map(|pair| pair.map(u64::from_le_bytes));
        Journal::new(self, pairs.map(|[start, len]| start..start.saturating_add(len))).map(Some)
    }

    fn seal_start(&self) -> u64 {
        self.start + self.payload_len + self.extents * EXTENT_LEN
    }
}

/// A committed edit.
#[derive(Clone, Debug)]
pub(crate) struct Journal {
    pub trailer: Trailer,
    /// The ranges to write, in the order of the file, each with where its new bytes are now.
    pub writes: Vec<(Range<u64>, u64)>,
}

impl Journal {
    /// `extents` are in the order of the payload.
    pub fn new(trailer: Trailer, extents: impl IntoIterator<Item = Range<u64>>) -> Result<Self> {
        let mut next = trailer.start;
        let placed = extents.into_iter().map(|extent| {
            let from = next;
            next = next.saturating_add(extent.end - extent.start);
            (extent, from)
        });
        let mut writes: Vec<_> = placed.collect();
        writes.sort_unstable_by_key(|(extent, _)| (extent.start, extent.end));
        let are_apart = writes.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start);
        let are_inside = writes.last().is_none_or(|(last, _)| last.end <= trailer.new_len);
        if !(are_apart && are_inside && next == trailer.start + trailer.payload_len) {
            bail!(Malformed, "the journal of an interrupted edit contradicts itself");
        }
        Ok(Self { trailer, writes })
    }

    /// Reads the file as it will be once the journal has been applied.
    pub fn read_through(&self, file: &dyn ReadAt, offset: u64, out: &mut [u8]) -> Result<()> {
        file.read_at(offset, out)?;
        let end = offset + out.len() as u64;
        let first = self.writes.partition_point(|(extent, _)| extent.end <= offset);
        for (extent, from) in
            self.writes[first..].iter().take_while(|(extent, _)| extent.start < end)
        {
            let (start, stop) = (extent.start.max(offset), extent.end.min(end));
            let out = &mut out[(start - offset) as usize..(stop - offset) as usize];
            file.read_at(from + (start - extent.start), out)?;
        }
        Ok(())
    }
}
