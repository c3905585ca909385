//! Walks a header of unknown length in a few large reads.

use crate::dtype::ByteOrder;
use crate::error::{Result, bail};
use crate::format::Input;
use crate::limits::{AllocBudget, within};
use crate::storage::addressable;

const WINDOW: u64 = 64 << 10;

pub(super) struct Cursor<'a> {
    pub input: Input<'a>,
    pub order: ByteOrder,
    position: u64,
    /// The end of the file, or of as much header as the limits allow.
    end: u64,
    window: Vec<u8>,
    window_start: u64,
    budget: AllocBudget,
}

impl<'a> Cursor<'a> {
    pub fn new(input: &Input<'a>) -> Self {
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

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Fails unless the header has room for `count` more things of `size` bytes.
    #[inline]
    pub fn expect(&self, count: u64, size: u64) -> Result<()> {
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
    pub fn skip(&mut self, count: u64, size: u64) -> Result<()> {
        self.expect(count, size)?;
        self.position += count * size;
        Ok(())
    }

    #[inline]
    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let start = self.position;
        self.skip(1, N as u64)?;
        if self.position > self.window_start + self.window.len() as u64 {
            self.slide_to(start)?;
        }
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.window[(start - self.window_start) as usize..][..N]);
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        let number = u32::from_le_bytes(self.bytes()?);
        Ok(if self.order == ByteOrder::Big { number.swap_bytes() } else { number })
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        let number = u64::from_le_bytes(self.bytes()?);
        Ok(if self.order == ByteOrder::Big { number.swap_bytes() } else { number })
    }

    /// A length, then that many bytes.
    pub fn text(&mut self) -> Result<Vec<u8>> {
        let len = self.u64()?;
        self.take(len, 1)
    }

    pub fn take(&mut self, count: u64, size: u64) -> Result<Vec<u8>> {
        let start = self.position;
        self.skip(count, size)?;
        self.copy_since(start)
    }

    /// Copies out what has been passed since the position was `start`.
    pub fn copy_since(&mut self, start: u64) -> Result<Vec<u8>> {
        self.claim(self.position - start)?;
        let base = self.window_start;
        if start >= base && self.position <= base + self.window.len() as u64 {
            return Ok(self.window[(start - base) as usize..(self.position - base) as usize].into());
        }
        self.input.source.read_vec(start, self.position - start)
    }

    /// Fails unless there is memory for one more thing, which holds `bytes`.
    pub fn claim(&mut self, bytes: u64) -> Result<()> {
        self.budget.claim(addressable(bytes)? + AllocBudget::ITEM)
    }

    #[cold]
    fn slide_to(&mut self, start: u64) -> Result<()> {
        self.window_start = start;
        self.window.resize(WINDOW.min(self.end - start) as usize, 0);
        self.input.source.read_at(start, &mut self.window)
    }
}
