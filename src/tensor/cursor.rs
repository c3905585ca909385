//! A tensor's bytes as a stream.

use std::io::{self, BufRead, Read, Seek, SeekFrom};

use super::TensorRef;
use crate::dtype::ByteOrder;
use crate::error::Result;
use crate::storage::{Route, zeroed_vec};

const WINDOW_BYTES: usize = 256 << 10;

/// Reads and seeks in a tensor's row-major, little-endian bytes. Made by [`TensorRef::cursor`].
///
/// Bytes that are already so, and in memory, are lent as they are. Others pass through a window of
/// 256 KiB, and reading may block on the disk.
#[derive(Clone, Debug)]
pub struct ByteCursor<'a> {
    tensor: TensorRef<'a>,
    position: u64,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> TensorRef<'a> {
    /// A `Read + BufRead + Seek` cursor at the start of this tensor's bytes.
    pub fn cursor(&self) -> ByteCursor<'a> {
        ByteCursor { tensor: self.clone(), position: 0, window: Vec::new(), window_start: 0 }
    }
}

impl ByteCursor<'_> {
    fn available(&mut self) -> Result<&[u8]> {
        let Self { tensor, position, window, window_start } = self;
        if *position >= tensor.byte_len() as u64 {
            return Ok(&[]);
        }
        if !(*window_start..*window_start + window.len() as u64).contains(position) {
            let (grid, position) = (tensor.layout.grid(), *position as usize);
            let conversion = tensor.conversion(tensor.dtype(), ByteOrder::Little)?;
            if let Route::Borrow(memory) = tensor.provenance.blame(tensor.buffer.route())?
                && conversion.is_identity()
                && grid.is_contiguous()
            {
                return Ok(&memory[grid.offset as usize..][position..tensor.byte_len()]);
            }
            let first = position / grid.block_bytes;
            let piece = grid.piece(first, WINDOW_BYTES / grid.block_bytes);
            let mut bytes = zeroed_vec(piece.blocks() * grid.block_bytes)?;
            tensor.read_grid(&piece, conversion, &mut bytes)?;
            (*window, *window_start) = (bytes, (first * grid.block_bytes) as u64);
        }
        Ok(&window[(*position - *window_start) as usize..])
    }
}

impl BufRead for ByteCursor<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.available()?)
    }

    fn consume(&mut self, len: usize) {
        self.position = self.position.saturating_add(len as u64);
    }
}

impl Read for ByteCursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(out)?;
        self.consume(len);
        Ok(len)
    }
}

impl Seek for ByteCursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => (self.tensor.byte_len() as u64).checked_add_signed(distance),
        };
        let refusal =
            || io::Error::new(io::ErrorKind::InvalidInput, "cannot seek before the start");
        self.position = position.ok_or_else(refusal)?;
        Ok(self.position)
    }
}
