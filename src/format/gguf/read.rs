//! A header to a catalog.

use std::ops::Range;

use smallvec::SmallVec;

use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, MAGIC, split};
use crate::dtype::{ByteOrder, DType, element_count};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::{Array, Catalog, Entry, Format, Input, Metadata, Placement, Value, ValueKind};
use crate::limits::{AllocBudget, expect_room, within};
use crate::storage::addressable;

/// Reading, showing and dropping an array recurse, so depth is capped even if the limit is lifted.
const DEEPEST: u64 = 200;

pub(crate) fn parse(input: &Input<'_>) -> Result<Catalog> {
    let (mut cursor, limits) = (Cursor::new(input), input.limits);
    read_version(&mut cursor)?;
    let (tensor_count, key_count) = (cursor.u64()?, cursor.u64()?);
    within!(limits.tensors, tensor_count, "tensors")?;

    let mut catalog = Catalog::new(Format::Gguf, input);
    catalog.metadata = read_metadata(&mut cursor, key_count)?;
    catalog.companions = split::companions(&catalog.metadata, input.file_name)?;
    let records: Result<Vec<_>> = (0..tensor_count).map(|_| RawEntry::read(&mut cursor)).collect();
    let records = records?;
    let alignment = alignment(&catalog.metadata)?;
    let data_start = cursor.position().next_multiple_of(alignment);

    expect_room(size_of_val(&*records) as u64)?;
    let mut located = Vec::with_capacity(records.len());
    // Where each tensor starts and, if its type is known, ends.
    let mut extents = Vec::with_capacity(records.len());
    for record in &records {
        match record.dtype() {
            Ok(dtype) => {
                let stored = record.stored(dtype, data_start)?;
                extents.push((stored.start, Some(stored.end)));
                located.push((record, dtype, stored));
            }
            Err(why) => {
                extents.push((data_start.saturating_add(record.offset), None));
                catalog.push_unreadable(&record.name, &why)?;
            }
        }
    }
    check_extents(&located, input.source.len())?;
    note_gaps(&mut catalog, extents, data_start..input.source.len(), alignment)?;

    catalog.reserve(located.len())?;
    let big_endian = Placement { byte_order: ByteOrder::Big, ..Placement::default() };
    for (RawEntry { name, shape, .. }, dtype, stored) in located {
        let is_swapped = cursor.order == ByteOrder::Big && dtype.has_byte_order();
        let placement = is_swapped.then_some(&big_endian);
        catalog.push(Entry { name, dtype, shape, stored, placement })?;
    }
    Ok(catalog)
}

fn read_version(cursor: &mut Cursor<'_>) -> Result<()> {
    if cursor.bytes::<4>()? != MAGIC {
        bail!(UnknownFormat, "it does not start with GGUF");
    }
    let mut version = cursor.u32()?;
    // Nothing else says which order the file is in.
    if version & 0xFFFF == 0 {
        (cursor.order, version) = (ByteOrder::Big, version.swap_bytes());
    }
    if !(2..=3).contains(&version) {
        bail!(Unsupported, "GGUF version {version} cannot be read; versions 2 and 3 can");
    }
    Ok(())
}

fn alignment(metadata: &Metadata) -> Result<u64> {
    let Some(value) = metadata.get(ALIGNMENT_KEY) else { return Ok(DEFAULT_ALIGNMENT.into()) };
    value.as_u64().filter(|bytes| (1..=u32::MAX.into()).contains(bytes)).ok_or_else(|| {
        let found = value.to_string();
        error!(Malformed, "{ALIGNMENT_KEY} should be a positive u32, not {}", Quoted(&found))
    })
}

fn read_metadata(cursor: &mut Cursor<'_>, count: u64) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for _ in 0..count {
        let key = read_name(cursor)?;
        let value = read_value(cursor).map_err(|error| match error.io_error() {
            Some(_) => error,
            None => Error::new(error.kind(), format!("key {}: {}", Quoted(&key), error.message())),
        })?;
        if metadata.get(&key).is_some() {
            bail!(Malformed, "the key {} is used twice", Quoted(&key));
        }
        metadata.insert(key, value);
    }
    Ok(metadata)
}

/// ggml cuts long names short wherever the limit falls, so a name may end within a character.
fn read_name(cursor: &mut Cursor<'_>) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode_without_bom_handling(&cursor.text()?).0.into_owned())
}

fn read_kind(cursor: &mut Cursor<'_>) -> Result<ValueKind> {
    let id = cursor.u32()?;
    super::value_kind(id).ok_or_else(|| error!(Malformed, "{id} is not a type of value (0 to 12)"))
}

fn read_value(cursor: &mut Cursor<'_>) -> Result<Value> {
    let kind = read_kind(cursor)?;
    match kind.size() {
        Some(size) => {
            let value = Value::unpack(kind, &read_numbers(cursor, 1, size)?);
            Ok(value.expect("as many bytes were read as the kind takes"))
        }
        None if kind == ValueKind::String => cursor.text().map(Value::from_text),
        None => read_array(cursor, 1).map(Value::Array),
    }
}

fn read_array(cursor: &mut Cursor<'_>, depth: u64) -> Result<Array> {
    let limits = cursor.input.limits;
    within!(limits.nesting, depth, "levels of nesting")?;
    if depth > DEEPEST {
        bail!(Unsupported, "its arrays are nested more than {DEEPEST} deep");
    }
    let (kind, count) = (read_kind(cursor)?, cursor.u64()?);
    let bytes = match kind.size() {
        Some(size) => read_numbers(cursor, count, size)?,
        None if kind == ValueKind::String => read_texts(cursor, count)?,
        None => {
            cursor.claim(0)?;
            let arrays = (0..count).map(|_| read_array(cursor, depth + 1));
            return arrays.collect::<Result<Vec<_>>>().map(Array::from);
        }
    };
    // Every element has a byte in memory, so the count fits.
    Ok(Array::packed(kind, count as usize, bytes))
}

fn read_numbers(cursor: &mut Cursor<'_>, count: u64, size: usize) -> Result<Vec<u8>> {
    let mut bytes = cursor.take(count, size as u64)?;
    if cursor.order == ByteOrder::Big {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    Ok(bytes)
}

/// Finds the end of the texts by their lengths, then copies them all at once.
fn read_texts(cursor: &mut Cursor<'_>, count: u64) -> Result<Vec<u8>> {
    cursor.expect(count, 8)?;
    let start = cursor.position();
    for _ in 0..count {
        let len = cursor.u64()?;
        cursor.skip(len, 1)?;
    }
    let mut bytes = cursor.copy_since(start)?;
    if cursor.order == ByteOrder::Big {
        let mut rest = &mut bytes[..];
        while let Some((len, after)) = rest.split_first_chunk_mut() {
            len.reverse();
            rest = after.get_mut(u64::from_le_bytes(*len) as usize..).unwrap_or_default();
        }
    }
    Ok(bytes)
}

/// A tensor as the header lists it.
struct RawEntry {
    name: String,
    /// Row-major, the reverse of the file's order.
    shape: SmallVec<[usize; 4]>,
    type_id: u32,
    /// From the start of the data.
    offset: u64,
}

impl RawEntry {
    fn read(cursor: &mut Cursor<'_>) -> Result<Self> {
        let (name, limits) = (read_name(cursor)?, cursor.input.limits);
        let rank = cursor.u32()?;
        within!(limits.rank, rank, "axes").map_err(|error| error.in_tensor(&name))?;
        cursor.expect(rank.into(), 8)?;
        cursor.claim(8 * u64::from(rank))?;
        let mut shape = SmallVec::new();
        for _ in 0..rank {
            // One that does not fit is refused along with all that are too long to address.
            shape.push(usize::try_from(cursor.u64()?).unwrap_or(usize::MAX));
        }
        shape.reverse();
        Ok(Self { name, shape, type_id: cursor.u32()?, offset: cursor.u64()? })
    }

    fn dtype(&self) -> Result<DType> {
        let Self { shape, type_id, .. } = self;
        match super::dtype(*type_id) {
            Some(dtype) if super::has_whole_rows(dtype, shape) => Ok(dtype),
            Some(dtype) => bail!(
                Malformed,
                "the rows of {shape:?} are not whole {dtype} blocks of {}",
                dtype.block_elements()
            ),
            None => bail!(
                Unsupported,
                "ggml type {type_id} is unknown: it is retired, new, or from a fork of llama.cpp"
            ),
        }
    }

    fn stored(&self, dtype: DType, data_start: u64) -> Result<Range<u64>> {
        let Self { name, shape, offset, .. } = self;
        let len = element_count(shape).and_then(|elements| dtype.byte_len(elements)).ok();
        let range = len.and_then(|len| match len {
            // The padding before an empty tensor may be missing from the end of the file.
            0 => Some(0..0),
            _ => data_start.checked_add(*offset).and_then(|at| Some(at..at.checked_add(len)?)),
        });
        range.ok_or_else(|| {
            error!(Malformed, "{dtype} {shape:?} at offset {offset} is beyond any file")
                .in_tensor(name)
        })
    }
}

/// Looks at all the tensors at once, so that a half download is told how much it lacks in all.
fn check_extents(located: &[(&RawEntry, DType, Range<u64>)], file_len: u64) -> Result<()> {
    let mut extents: Vec<_> =
        located.iter().map(|(record, _, at)| (at.start, at.end, &record.name)).collect();
    extents.sort_unstable_by_key(|&(start, ..)| start);
    for (&(_, end, name), &(start, _, next)) in extents.iter().zip(extents.iter().skip(1)) {
        if end > start {
            let error = error!(Malformed, "it runs {} bytes into {}", end - start, Quoted(next));
            return Err(error.in_tensor(name));
        }
    }
    match extents.last() {
        Some(&(_, end, _)) if end > file_len => Err(Error::truncated(end, file_len)),
        _ => Ok(()),
    }
}

/// Notes what lies between and after the tensors, beyond their padding. A tensor of an unknown
/// type is taken to reach the next.
fn note_gaps(
    catalog: &mut Catalog,
    mut extents: Vec<(u64, Option<u64>)>,
    data: Range<u64>,
    alignment: u64,
) -> Result<()> {
    extents.retain(|(start, _)| data.contains(start));
    extents.sort_unstable();
    let mut expected = data.start;
    for (start, end) in extents {
        catalog.push_unread(expected..start, "between the tensors")?;
        expected = end.map_or(data.end, |end| end.next_multiple_of(alignment));
    }
    catalog.push_unread(expected..data.end, "after the last tensor")
}

const WINDOW: u64 = 64 << 10;

/// Walks a header of unknown length in a few large reads.
struct Cursor<'a> {
    input: Input<'a>,
    order: ByteOrder,
    position: u64,
    /// The end of the file, or of as much header as the limits allow.
    end: u64,
    window: Vec<u8>,
    window_start: u64,
    budget: AllocBudget,
}

impl<'a> Cursor<'a> {
    fn new(input: &Input<'a>) -> Self {
        Self {
            input: *input,
            order: ByteOrder::Little,
            position: 0,
            end: input.source.len().min(input.limits.header_bytes),
            window: Vec::new(),
            window_start: 0,
            budget: AllocBudget::default(),
        }
    }

    fn position(&self) -> u64 {
        self.position
    }

    /// Fails unless the header has room for `count` more things of `size` bytes.
    #[inline]
    fn expect(&self, count: u64, size: u64) -> Result<()> {
        match self.position.saturating_add(count.saturating_mul(size)) {
            needed if needed <= self.end => Ok(()),
            needed => self.refuse(needed),
        }
    }

    #[cold]
    fn refuse(&self, needed: u64) -> Result<()> {
        let (found, limits) = (self.input.source.len(), self.input.limits);
        if needed > found {
            bail!(
                Truncated,
                "the file is cut short within its header: at least {} bytes are missing (it has \
                 {found}); was a download interrupted?",
                needed - found
            );
        }
        within!(limits.header_bytes, needed, "bytes of header")
    }

    #[inline]
    fn skip(&mut self, count: u64, size: u64) -> Result<()> {
        self.expect(count, size)?;
        self.position += count * size;
        Ok(())
    }

    #[inline]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let start = self.position;
        self.skip(1, N as u64)?;
        if self.position > self.window_start + self.window.len() as u64 {
            self.slide_to(start)?;
        }
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.window[(start - self.window_start) as usize..][..N]);
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        let number = u32::from_le_bytes(self.bytes()?);
        Ok(if self.order == ByteOrder::Big { number.swap_bytes() } else { number })
    }

    #[inline]
    fn u64(&mut self) -> Result<u64> {
        let number = u64::from_le_bytes(self.bytes()?);
        Ok(if self.order == ByteOrder::Big { number.swap_bytes() } else { number })
    }

    /// A length, then that many bytes.
    fn text(&mut self) -> Result<Vec<u8>> {
        let len = self.u64()?;
        self.take(len, 1)
    }

    fn take(&mut self, count: u64, size: u64) -> Result<Vec<u8>> {
        let start = self.position;
        self.skip(count, size)?;
        self.copy_since(start)
    }

    /// Copies out what has been passed since the position was `start`.
    fn copy_since(&mut self, start: u64) -> Result<Vec<u8>> {
        self.claim(self.position - start)?;
        let base = self.window_start;
        if start >= base && self.position <= base + self.window.len() as u64 {
            return Ok(self.window[(start - base) as usize..(self.position - base) as usize].into());
        }
        self.input.source.read_vec(start, self.position - start)
    }

    /// Fails unless there is memory for one more thing, which holds `bytes`.
    fn claim(&mut self, bytes: u64) -> Result<()> {
        self.budget.claim(addressable(bytes)? + AllocBudget::ITEM)
    }

    #[cold]
    fn slide_to(&mut self, start: u64) -> Result<()> {
        self.window_start = start;
        self.window.resize(WINDOW.min(self.end - start) as usize, 0);
        self.input.source.read_at(start, &mut self.window)
    }
}
