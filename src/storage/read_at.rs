//! Positioned reads: what parsers read through, be it a mapping, a buffer or a file.

use std::io::{self, Read};
use std::ops::Range;

use super::remote::HeaderCache;
use super::{Buffer, zeroed_vec};
use crate::error::{Error, Result};

pub(crate) type VisitInput<'v> = &'v mut dyn FnMut(&Buffer<'_>, Range<u64>) -> Result<()>;

/// Bytes of a known length that can be read at any offset, from any thread.
pub(crate) trait ReadAt: Send + Sync {
    fn len(&self) -> u64;

    /// Fills `out` from `offset`, a range that the caller has checked lies within the length.
    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// Fills `out` from `offset`, or says how many bytes are missing.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.check_range(offset, out.len() as u64)?;
        self.read_within(offset, out)
    }

    /// Copies `len` bytes out. A length that a file lied about fails before anything is allocated.
    fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        let mut bytes = zeroed_vec(usize::try_from(len).map_err(|_| Error::out_of_memory(len))?)?;
        self.read_within(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Visits the stored bytes that `range` is made from, if these are made from others.
    fn for_each_input(&self, _range: Range<u64>, _visit: VisitInput<'_>) -> Result<()> {
        Ok(())
    }

    /// Present if each read may be a request, so that a parser should say what it will read.
    fn as_header_cache(&self) -> Option<&HeaderCache> {
        None
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        match offset.saturating_add(len) {
            end if end <= self.len() => Ok(()),
            end => Err(Error::truncated(end, self.len())),
        }
    }
}

impl dyn ReadAt + '_ {
    pub fn read_array<const N: usize>(&self, offset: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Streams `range`, or the part of it that exists. Wrap it in a `BufReader` for small reads.
    pub fn reader(&self, range: Range<u64>) -> impl Read + '_ {
        RangeReader { source: self, rest: range.start..range.end.min(self.len()) }
    }
}

impl ReadAt for &[u8] {
    fn len(&self) -> u64 {
        <[u8]>::len(self) as u64
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self[offset as usize..][..out.len()]);
        Ok(())
    }
}

struct RangeReader<'a> {
    source: &'a dyn ReadAt,
    rest: Range<u64>,
}

impl Read for RangeReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.rest.end.saturating_sub(self.rest.start).min(out.len() as u64);
        if len > 0 {
            self.source
                .read_within(self.rest.start, &mut out[..len as usize])
                .map_err(Error::wrapped)?;
            self.rest.start += len;
        }
        Ok(len as usize)
    }
}
