//! Tensors over memory that others may write.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;

use super::mutable::{expect_shape, no_address, refuse_overlap};
use super::read::{check_rows, expect_len};
use super::{CopyReason, Layout, Provenance, Tensor, TensorMut, TensorRef, View, ViewMut};
use crate::dtype::{ByteOrder, DType, Element};
use crate::error::{IoContext, Result, bail, error};
use crate::kernel::Grid;
use crate::storage::{Buffer, FileCopy, Isolation, MemoryMut, Pages, RawMemory, Route, zeroed_vec};

/// A tensor whose memory others may write at any time: a Python array, shared memory, a table that
/// one process updates while others read it.
///
/// Its elements are copied in and out, and a copy that races with a write may get part of each.
/// Clones share the memory. Only an `unsafe` call views it in place.
///
/// ```
/// use tensorfile::{DType, RawTensor};
///
/// let table = RawTensor::zeros(DType::F32, &[3, 2])?;
/// let reader = table.clone();
/// table.scatter(&[2], &[0.5f32, 1.5])?;
/// assert_eq!(reader.as_tensor().to_vec::<f32>()?, [0.0, 0.0, 0.0, 0.0, 0.5, 1.5]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone)]
pub struct RawTensor(
    /// Its buffer is always [`Buffer::Raw`].
    Tensor,
);

impl RawTensor {
    /// Allocates a writable, row-major tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        Ok(Self::new(MemoryMut::zeroed(layout.byte_len())?.share(), layout, Provenance::default()))
    }

    /// Like [`zeros`](Self::zeros), and faster when large, for a caller that will write every
    /// element. Until then they have any values, perhaps those of tensors that were freed.
    pub fn empty(dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        let mut memory = MemoryMut::for_filling_one(layout.byte_len())?;
        Ok(Self::new(memory.share(), layout, Provenance::default()))
    }

    /// Wraps foreign memory, whose first element is at `first`, and keeps `owner` until the last
    /// clone is dropped. Strides are in bytes, and `None` means row-major.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, every byte from the lowest element to the highest lies in one
    /// allocation and can be read, and written too if `writable`. No `&mut` to those bytes is in
    /// use while this tensor is, nor a `&` while it writes. No other Rust code in this process
    /// writes them while it reads or writes, except through its clones and slices.
    pub unsafe fn from_raw_parts(
        first: *mut u8,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[isize]>,
        writable: bool,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let mut layout = Layout::contiguous(dtype, shape)?;
        if let Some(strides) = strides {
            if strides.len() != shape.len() || dtype.size().is_none() {
                bail!(ShapeMismatch, "{dtype} {shape:?} cannot have the strides {strides:?}");
            }
            layout = layout.with_strides(strides);
        }
        let span = layout.clone().at(first.addr() as u64).span();
        let start = match NonNull::new(first.with_addr(span.start as usize)) {
            _ if span.is_empty() => {
                NonNull::new(first).unwrap_or(NonNull::<u64>::dangling().cast())
            }
            start => start.ok_or_else(|| error!(InvalidInput, "the elements' address is null"))?,
        };
        let bytes = NonNull::slice_from_raw_parts(start, (span.end - span.start) as usize);
        // SAFETY: these are the bytes from the lowest element to the highest, as promised.
        let memory = unsafe { RawMemory::new(bytes, writable, owner) };
        Ok(Self::new(memory, layout.at(first.addr() as u64 - span.start), Provenance::default()))
    }

    /// The caller has checked that `layout` lies within `memory`.
    pub(crate) fn new(memory: RawMemory, layout: Layout, provenance: Provenance) -> Self {
        let provenance = Provenance { detached: Some(CopyReason::Shared), ..provenance };
        Self(Tensor::new(Buffer::Raw(memory), layout, provenance))
    }

    /// The same memory as a tensor that reads it afresh each time, always by copying.
    pub fn as_tensor(&self) -> &Tensor {
        &self.0
    }

    /// Like [`as_tensor`](Self::as_tensor), by value.
    pub fn into_tensor(self) -> Tensor {
        self.0
    }

    /// The address of the first element. Write through it only if the tensor is writable.
    ///
    /// If the file is not mapped, this reads the elements in and gives the address of that copy. If
    /// that read fails, it logs a warning and gives null. [`view`](Self::view) returns the error.
    pub fn as_ptr(&self) -> *mut u8 {
        let start = self.memory().expose(self.layout().byte_span());
        let first = start.map(|start| start.wrapping_add(self.layout().offset() as usize));
        self.0.provenance.blame(first).unwrap_or_else(no_address)
    }

    /// Whether the memory can be written through this tensor.
    pub fn is_writable(&self) -> bool {
        self.memory().is_writable()
    }

    /// Copies the elements out; see [`TensorRef::read_into`].
    pub fn read_into<T: Element>(&self, out: &mut [T]) -> Result<()> {
        self.0.read_into(out)
    }

    /// Copies rows out; see [`TensorRef::gather_into`].
    pub fn gather_into<T: Element>(&self, rows: &[usize], out: &mut [T]) -> Result<()> {
        self.0.gather_into(rows, out)
    }

    /// Copies `source` in, converting it. If a value fails to convert, nothing is written.
    pub fn copy_from(&self, source: &TensorRef<'_>) -> Result<()> {
        self.0.provenance.blame(expect_shape(self.shape(), source.shape()))?;
        self.store(&self.layout().grid(), &self.encode(source)?)
    }

    /// Copies `values` to the given positions of the first axis, converting them. If a row is out
    /// of bounds or a value fails to convert, nothing is written.
    pub fn scatter<T: Element>(&self, rows: &[usize], values: &[T]) -> Result<()> {
        let checked = self.layout().rows().and_then(|(row, stride)| {
            check_rows(rows, self.shape()[0])?;
            expect_len(row.len().saturating_mul(rows.len()), values.len(), "elements")?;
            Ok((row, stride))
        });
        let (row, stride) = self.0.provenance.blame(checked)?;
        let encoded = self.encode(&TensorRef::from_slice(values, &[values.len()])?)?;
        // The row of an empty tensor can be too long to count in bytes.
        if encoded.is_empty() {
            return Ok(());
        }
        let grid = row.grid();
        for (&index, bytes) in rows.iter().zip(encoded.chunks(row.byte_len())) {
            self.store(
                &grid.at(grid.offset.wrapping_add_signed(index as i64 * stride as i64)),
                bytes,
            )?;
        }
        Ok(())
    }

    /// The same memory as an ordinary tensor, which is viewed in place and read at full speed.
    ///
    /// # Safety
    ///
    /// Nothing writes any byte from the lowest element to the highest while the result, or anything
    /// made from it, is in use. Raw tensors copy whole aligned `usize` words, so an element that
    /// shares a word with those bytes counts as one of them.
    pub unsafe fn assume_unchanged(&self) -> TensorRef<'_> {
        let (span, layout, provenance) = self.own_bytes();
        // SAFETY: `span` is the bytes that the caller has promised will not be written.
        match unsafe { self.memory().assume_still(span) } {
            Ok(memory) => TensorRef::new(Buffer::Memory(memory), layout, provenance),
            // Reading this one tries the file again, and can report the failure.
            Err(_) => self.0.clone(),
        }
    }

    /// Views the elements; see [`TensorRef::view`].
    ///
    /// # Safety
    ///
    /// As for [`assume_unchanged`](Self::assume_unchanged).
    pub unsafe fn view<T: Element>(&self) -> Result<View<'_, T>> {
        // SAFETY: the caller's promise.
        unsafe { self.assume_unchanged() }.view()
    }

    /// Views the elements for writing; see [`TensorMut::view_mut`].
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes any byte from the lowest element to the highest while the view
    /// lives, nor copies an element that shares an aligned `usize` word with them.
    pub unsafe fn view_mut<T: Element>(&self) -> Result<ViewMut<'_, T>> {
        self.check_writable()?;
        let (span, layout, provenance) = self.own_bytes();
        // SAFETY: the memory was just found writable, and the caller promises the rest.
        let bytes = provenance.blame(unsafe { self.memory().assume_exclusive(span) })?;
        TensorMut::new(bytes, layout, provenance)?.view_mut()
    }

    fn own_bytes(&self) -> (std::ops::Range<usize>, Layout, Provenance) {
        let span = self.layout().span();
        let provenance = Provenance { detached: None, ..self.0.provenance.clone() };
        (self.layout().byte_span(), self.layout().clone().skipping(span.start), provenance)
    }

    fn check_writable(&self) -> Result<()> {
        self.0.provenance.blame(match self.is_writable() {
            true => refuse_overlap(self.layout()),
            false => Err(error!(ReadOnly, "the tensor's memory is read-only")),
        })
    }

    /// The bytes of `source` as this tensor stores them. Copying first lets `source` overlap it.
    pub(super) fn encode(&self, source: &TensorRef<'_>) -> Result<Vec<u8>> {
        self.check_writable()?;
        let mut bytes = zeroed_vec(Layout::contiguous(self.dtype(), source.shape())?.byte_len())?;
        source.read_ordered(self.dtype(), self.byte_order(), &mut bytes)?;
        Ok(bytes)
    }

    fn store(&self, grid: &Grid, bytes: &[u8]) -> Result<()> {
        let runs = grid.runs();
        for (offset, run) in runs.offsets().zip(bytes.chunks(runs.block_bytes.max(1))) {
            self.0.provenance.blame(self.memory().write_at(offset as usize, run))?;
        }
        Ok(())
    }

    pub(super) fn memory(&self) -> &RawMemory {
        match &self.0.buffer {
            Buffer::Raw(memory) => memory,
            _ => unreachable!("a raw tensor is made only from raw memory"),
        }
    }

    pub(super) fn relayout(&self, change: impl FnOnce(&Layout) -> Result<Layout>) -> Result<Self> {
        self.0.relayout(change).map(Self)
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.0.layout
    }
}

impl Tensor {
    /// The same elements in a copy-on-write mapping, for a consumer that may write them. Nothing is
    /// copied or read, and writes reach neither the file nor this tensor. The result holds the file's
    /// lock, and no descriptor of its own.
    ///
    /// `None` if the elements are not in a mapped file, or if `isolation` prefers a copy. It may open
    /// the file again by its path. A remote tensor is [fetched](Self::fetch) first.
    ///
    /// # Errors
    ///
    /// If a new mapping is needed and the file is no longer at its path (see
    /// [`prepare_private`](crate::OpenOptions::prepare_private)), or the process has too many.
    ///
    /// ```
    /// use tensorfile::{Isolation, Store, Tensor};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// tensorfile::save(&path, [("w", Tensor::from_vec(vec![1u8, 2], &[2])?)])?;
    /// // SAFETY: no other program changes this file.
    /// let stored = unsafe { Store::open(&path)? }.tensor("w")?;
    /// let private = stored.map_private(Isolation::Exclusive)?.unwrap();
    /// private.scatter(&[0], &[9u8])?;
    /// assert_eq!(private.as_tensor().to_vec::<u8>()?, [9, 2]);
    /// assert_eq!(stored.to_vec::<u8>()?, [1, 2]);
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn map_private(&self, isolation: Isolation) -> Result<Option<RawTensor>> {
        if let Some(fetched) = self.in_local_file(super::remote::LARGEST_PAGE)? {
            return fetched.map_private(isolation);
        }
        let span = self.layout.span();
        let (span, first) = match span.is_empty() {
            true => (0..0, 0),
            false => (span.clone(), self.layout.offset() - span.start),
        };
        let (Buffer::Memory(_), Some(Pages::Mapped(mapping, range))) =
            (&self.buffer, self.buffer.pages(span))
        else {
            return Ok(None);
        };
        let mapped = mapping.private_memory(range, isolation).while_trying("map the file again");
        Ok(self.provenance.blame(mapped)?.map(|(memory, start)| {
            let layout = self.layout.clone().at(start as u64 + first);
            RawTensor::new(memory, layout, self.provenance.clone())
        }))
    }

    /// The same elements as a read-only raw tensor, which is how to read a file that another
    /// process is updating. Each read sees the writes so far, whether or not the file is mapped.
    /// Compressed elements are first read into memory.
    pub fn to_raw(&self) -> Result<RawTensor> {
        let memory = match (&self.buffer, self.provenance.blame(self.buffer.route())?) {
            (Buffer::Raw(memory), _) => memory.clone().into_read_only(),
            (_, Route::Borrow(memory)) => RawMemory::read_only(memory.clone()),
            (_, Route::Read(_)) => return self.provenance.blame(self.to_paged()),
        };
        Ok(RawTensor::new(memory, self.layout.clone(), self.provenance.clone()))
    }

    /// A row-major raw tensor that reads this one each time.
    fn to_paged(&self) -> Result<RawTensor> {
        let layout = Layout::contiguous(self.dtype(), self.shape())?;
        let (extent, len) = (self.extent()?, layout.byte_len() as u64);
        let bytes = extent.start..extent.start + len;
        let mut copy = FileCopy::new(extent.buffer.into_owned(), bytes, 0, true)?;
        let layout = layout.with_byte_order(ByteOrder::Little);
        Ok(RawTensor::new(copy.share(false), layout, self.provenance.clone()))
    }
}

impl fmt::Debug for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout().describe("RawTensor", f)
    }
}
