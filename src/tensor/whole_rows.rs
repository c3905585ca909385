//! Rows that are read whole while other threads and processes write them.

use std::fmt;
use std::sync::Arc;

use super::read::{check_rows, expect_len};
use super::{Layout, RawTensor, TensorRef};
use crate::dtype::{DType, Element};
use crate::error::{Result, error};
use crate::storage::{Buffer, Memory, Origin, ReadAt, RowLog, Rows, zeroed_vec};

/// A stored tensor each of whose rows is read as one write left it, never as part of two.
///
/// That holds for writes made through a `WholeRows`, in any process on this machine. Readers take
/// no lock and never wait, so a writer that is stopped or killed cannot hang them. Writers take
/// turns. They all share a small hidden file beside the tensor's, which the last one removes.
///
/// It comes from [`RawStore::whole_rows`](crate::RawStore::whole_rows) or
/// [`LiveStore::whole_rows`](crate::LiveStore::whole_rows), and keeps the shape that the tensor had
/// then. It needs Linux.
#[derive(Clone)]
pub struct WholeRows {
    table: Table,
    log: Arc<RowLog>,
}

/// A row-major raw tensor, as rows of bytes.
#[derive(Clone)]
struct Table {
    tensor: RawTensor,
    /// The layout of one row, by itself.
    row: Layout,
}

impl WholeRows {
    /// `tensor` is the bytes from `offset` on of the file at `origin`.
    pub(crate) fn new(tensor: RawTensor, origin: &Origin, offset: u64) -> Result<Self> {
        let provenance = tensor.as_tensor().provenance.clone();
        let row = provenance.blame(tensor.layout().rows())?.0.at(0);
        let table = Table { tensor, row };
        let log = match table.tensor.is_contiguous() {
            true => RowLog::open(origin, offset, table.row.byte_len(), &table),
            false => {
                Err(error!(Unsupported, "its rows are interleaved, so none can be kept whole"))
            }
        };
        let rows = Self { log: Arc::new(provenance.blame(log)?), table };
        if rows.as_raw().is_writable() {
            // This completes the row of a writer that died.
            provenance.blame(rows.log.write(&rows.table, std::iter::empty()))?;
        }
        Ok(rows)
    }

    /// The same elements, read and written with no regard for rows.
    pub fn as_raw(&self) -> &RawTensor {
        &self.table.tensor
    }

    /// Copies rows out; see [`TensorRef::gather_into`]. A row that was being written is read again.
    pub fn gather_into<T: Element>(&self, rows: &[usize], out: &mut [T]) -> Result<()> {
        self.gather(self.as_raw().as_tensor(), rows, out, |all, rows, out| {
            all.gather_into(rows, out)
        })
    }

    /// Like [`gather_into`](Self::gather_into) for a dtype known only at run time.
    pub fn gather_bytes_into(&self, rows: &[usize], dtype: DType, out: &mut [u8]) -> Result<()> {
        self.gather_bytes_through(self.as_raw().as_tensor(), rows, dtype, out)
    }

    /// Like [`gather_bytes_into`](Self::gather_bytes_into), but reads first through `same`, which
    /// is [these elements](Self::as_raw) by a faster way that the caller answers for.
    pub fn gather_bytes_through(
        &self,
        same: &TensorRef<'_>,
        rows: &[usize],
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        same.provenance.blame(super::mutable::expect_shape(self.as_raw().shape(), same.shape()))?;
        self.gather(same, rows, out, |all, rows, out| all.gather_bytes_into(rows, dtype, out))
    }

    /// Copies `values` to the given rows; see [`RawTensor::scatter`]. It waits for other writers.
    pub fn scatter<T: Element>(&self, rows: &[usize], values: &[T]) -> Result<()> {
        self.scatter_from(rows, &TensorRef::from_slice(values, &[values.len()])?)
    }

    /// Like [`scatter`](Self::scatter), with the elements of `values` in row-major order.
    pub fn scatter_from(&self, rows: &[usize], values: &TensorRef<'_>) -> Result<()> {
        let Table { tensor, row } = &self.table;
        let write = || {
            check_rows(rows, tensor.shape()[0])?;
            expect_len(row.len().saturating_mul(rows.len()), values.len(), "elements")?;
            let encoded = tensor.encode(values)?;
            let new = rows.iter().copied().zip(encoded.chunks(row.byte_len().max(1)));
            self.log.write(&self.table, new)
        };
        tensor.as_tensor().provenance.blame(write())
    }

    fn gather<T>(
        &self,
        all: &TensorRef<'_>,
        rows: &[usize],
        out: &mut [T],
        gather: impl Fn(&TensorRef<'_>, &[usize], &mut [T]) -> Result<()>,
    ) -> Result<()> {
        let (Table { tensor, row }, log) = (&self.table, &self.log);
        let before = log.snapshot();
        let plain = gather(all, rows, out);
        if !log.any_written_since(before) || out.is_empty() {
            return plain;
        }
        // A torn value may be the only one that does not convert.
        let is_incomplete = match plain {
            Err(error) if error.kind() != crate::ErrorKind::InvalidValue => return Err(error),
            plain => plain.is_err(),
        };
        let outs = rows.iter().zip(out.chunks_mut(out.len() / rows.len()));
        let mut again = outs
            .filter(|&(&row, _)| is_incomplete || log.was_written_since(row, before))
            .peekable();
        if again.peek().is_some() {
            let (mut bytes, alone) =
                (zeroed_vec(row.byte_len())?, tensor.slice(0, ..1)?.layout().clone().at(0));
            for (&number, out) in again {
                log.read(number, &self.table, &mut bytes)?;
                let copy = Buffer::Memory(Memory::borrowed(&bytes));
                gather(&TensorRef::new(copy, alone.clone(), all.provenance.clone()), &[0], out)?;
            }
        }
        Ok(())
    }
}

impl Table {
    fn offset_of(&self, row: usize) -> u64 {
        self.tensor.layout().offset() + (row * self.row.byte_len()) as u64
    }
}

impl Rows for Table {
    fn read(&self, row: usize, out: &mut [u8]) -> Result<bool> {
        let exists = row < self.tensor.shape()[0];
        if exists {
            self.tensor.memory().read_at(self.offset_of(row), out)?;
        }
        Ok(exists)
    }

    fn write(&self, row: usize, bytes: &[u8]) -> Result<()> {
        self.tensor.memory().write_at(self.offset_of(row) as usize, bytes)
    }
}

impl fmt::Debug for WholeRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.tensor.layout().describe("WholeRows", f)
    }
}
