//! As much of FlatBuffers as Arrow's headers need, with every access checked.

use crate::error::{Result, error};

/// A table, whose fields go by their position in its definition.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    buffer: &'a [u8],
    start: usize,
    /// How far into the table each field is. Zero, or no entry, means that it has its default.
    slots: &'a [[u8; 2]],
}

impl<'a> Table<'a> {
    pub fn root(buffer: &'a [u8]) -> Result<Self> {
        Self::at(buffer, follow(buffer, 0)?)
    }

    fn at(buffer: &'a [u8], start: usize) -> Result<Self> {
        let back = i32::from_le_bytes(array(buffer, start)?);
        let vtable = usize::try_from(start as i64 - i64::from(back)).unwrap_or(usize::MAX);
        let len = u16::from_le_bytes(array(buffer, vtable)?);
        let slots = slice(buffer, vtable + 4, usize::from(len).saturating_sub(4))?;
        Ok(Self { buffer, start, slots: slots.as_chunks().0 })
    }

    /// The length of the whole flatbuffer.
    pub fn buffer_len(&self) -> usize {
        self.buffer.len()
    }

    /// An unsigned number of `N` bytes, which is zero by default. A negative one comes out large.
    pub fn number<const N: usize>(&self, field: usize) -> Result<u64> {
        let Some(at) = self.position(field) else { return Ok(0) };
        Ok(little_endian(&array::<N>(self.buffer, at)?))
    }

    pub fn table(&self, field: usize) -> Result<Option<Self>> {
        self.position(field).map(|at| Self::at(self.buffer, follow(self.buffer, at)?)).transpose()
    }

    pub fn text(&self, field: usize) -> Result<&'a str> {
        str::from_utf8(self.structs::<1>(field)?.as_flattened())
            .map_err(|why| error!(Malformed, "an Arrow header has text that is not UTF-8: {why}"))
    }

    /// A vector of structs or numbers, each of `N` bytes.
    pub fn structs<const N: usize>(&self, field: usize) -> Result<&'a [[u8; N]]> {
        Ok(self.vector(field)?.1)
    }

    pub fn tables(&self, field: usize) -> Result<impl ExactSizeIterator<Item = Result<Self>>> {
        let (buffer, (start, offsets)) = (self.buffer, self.vector::<4>(field)?);
        Ok((0..offsets.len()).map(move |at| Self::at(buffer, follow(buffer, start + 4 * at)?)))
    }

    /// Where the items start, and the items.
    fn vector<const N: usize>(&self, field: usize) -> Result<(usize, &'a [[u8; N]])> {
        let Some(at) = self.position(field) else { return Ok((0, &[])) };
        let start = follow(self.buffer, at)?;
        let count = u32::from_le_bytes(array(self.buffer, start)?) as usize;
        Ok((start + 4, slice(self.buffer, start + 4, count.saturating_mul(N))?.as_chunks().0))
    }

    fn position(&self, field: usize) -> Option<usize> {
        let offset = u16::from_le_bytes(*self.slots.get(field)?);
        (offset > 0).then(|| self.start + usize::from(offset))
    }
}

/// The number in up to eight bytes.
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(wide)
}

/// Where the offset at `at` leads.
fn follow(buffer: &[u8], at: usize) -> Result<usize> {
    Ok(at.saturating_add(u32::from_le_bytes(array(buffer, at)?) as usize))
}

fn array<const N: usize>(buffer: &[u8], at: usize) -> Result<[u8; N]> {
    Ok(slice(buffer, at, N)?.as_chunks().0[0])
}

fn slice(buffer: &[u8], at: usize, len: usize) -> Result<&[u8]> {
    let found = buffer.get(at..).and_then(|rest| rest.get(..len));
    found.ok_or_else(|| {
        error!(Malformed, "an Arrow header points outside its {} bytes", buffer.len())
    })
}
