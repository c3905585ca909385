//! A tensor taken from an open file at its cursor.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use super::{Fallback, Inventory, Part, RawStore, Store, StoreMut};
use crate::dtype::{ByteOrder, DType};
use crate::error::{IoContext, Result, bail};
use crate::format::{Catalog, Entry, Format, Placement, UNNAMED};
use crate::limits::Limits;
use crate::storage::{Access, Buffer, MapPermit, Memory, MemoryMut, OpenFile, ReadAt, read_stream};
use crate::tensor::{CopyReason, Layout, Provenance, Tensor, TensorMut, TensorRef, raw_extent};

/// One axis of mutable, native-order elements, taken from a file at its cursor.
///
/// If the file is open for reading and writing, and the elements are in native order, writes
/// reflect back to it. Otherwise this is a copy, and [`copy_reason`](Self::copy_reason) says why.
/// The file is never locked.
///
/// ```
/// use std::io::{Seek, Write};
/// use tensorfile::{ByteOrder, DType, FileTensor};
///
/// let mut file = tempfile::tempfile()?;
/// file.write_all(&[0, 2, 7, 8, 9])?;
/// file.rewind()?;
///
/// let count = FileTensor::from_file_unmapped(&file, DType::U16, ByteOrder::Big, Some(1))?;
/// let count = count.tensor()?.view::<u16>()?[0].into();
/// let items = FileTensor::from_file_unmapped(&file, DType::U8, ByteOrder::Big, Some(count))?;
/// assert_eq!(items.tensor()?.to_vec::<u8>()?, [7, 8]);
/// assert_eq!(file.stream_position()?, 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct FileTensor {
    store: StoreMut,
    copy_reason: Option<CopyReason>,
}

impl FileTensor {
    /// Takes `count` elements, or all that remain, and leaves the cursor just after them.
    ///
    /// It fails as [`TensorRef::from_buffer`] does, with the file as the buffer and the cursor as
    /// the offset. The cursor of a regular file then stays where it was.
    ///
    /// # Safety
    ///
    /// Nothing else changes or truncates these bytes of the file while they are viewed. That
    /// includes another `FileTensor` over the same bytes.
    #[allow(unsafe_code)]
    pub unsafe fn from_file(
        file: &File,
        dtype: DType,
        order: ByteOrder,
        count: Option<usize>,
    ) -> Result<Self> {
        // SAFETY: the whole file is mapped, but only the tensor's own bytes are ever read or
        // written, and those the caller vouches for.
        Self::take(file, dtype, order, count, Some(unsafe { MapPermit::new() }))
    }

    /// Like [`from_file`](Self::from_file), but maps nothing. Writes that reflect back do so at
    /// [`flush`](Self::flush) or drop.
    pub fn from_file_unmapped(
        file: &File,
        dtype: DType,
        order: ByteOrder,
        count: Option<usize>,
    ) -> Result<Self> {
        Self::take(file, dtype, order, count, None)
    }

    /// Copies `count` elements, or all that remain, from a stream, and reads no further.
    pub fn from_reader(
        reader: impl Read,
        dtype: DType,
        order: ByteOrder,
        count: Option<usize>,
    ) -> Result<Self> {
        let most = match count {
            Some(0) => bail!(EmptyBuffer, "there is nothing to take: the count is 0"),
            Some(count) => dtype.byte_len(count)?,
            None => u64::MAX,
        };
        let bytes = read_stream(reader, most)?;
        let layout = raw_extent(bytes.len() as u64, dtype, 0, count)?.with_byte_order(order);
        Self::copy_of(&Tensor::over(Memory::from_owner(bytes), layout), CopyReason::Unmapped)
    }

    /// The elements, for reading.
    pub fn tensor(&self) -> Result<TensorRef<'_>> {
        self.store.tensor(UNNAMED)
    }

    /// The elements, for writing. The first call reserves their blocks on the disk.
    pub fn tensor_mut(&mut self) -> Result<TensorMut<'_>> {
        self.store.tensor_mut(UNNAMED)
    }

    /// Why the elements are a copy, or `None` if they are the file's own bytes.
    pub fn copy_reason(&self) -> Option<CopyReason> {
        self.copy_reason
    }

    /// Whether writes reach the file. They do from a copy too, if it is one only for want of a map.
    pub fn writes_back(&self) -> bool {
        self.store.writes_back()
    }

    /// Makes writes durable, if they reach the file at all, and blocks until they are.
    pub fn flush(&mut self) -> Result<()> {
        self.store.flush()
    }

    /// Turns this into a raw store, whose one tensor is called `data`.
    pub fn into_raw(self) -> RawStore {
        self.store.into_raw()
    }

    fn take(
        mut file: &File,
        dtype: DType,
        order: ByteOrder,
        count: Option<usize>,
        permit: Option<MapPermit>,
    ) -> Result<Self> {
        let own =
            Arc::new(OpenFile::new(file.try_clone().while_trying("duplicate the file")?, None)?);
        if !own.is_regular() {
            return Self::from_reader(file, dtype, order, count);
        }
        let start = file.stream_position().while_trying("find the cursor")?;
        let layout = raw_extent(own.len(), dtype, start, count)?.with_byte_order(order);
        let end = layout.span().end;
        let taken = if layout.byte_order() == ByteOrder::NATIVE && own.is_updatable() {
            let part =
                Part { buffer: Buffer::File(own.clone()), fallback: Some(Fallback::Requested) };
            let store = StoreMut::new(lone_store(&*own, part, &layout)?, Access::Update, permit)?;
            Self { copy_reason: store.fallback().map(|_| CopyReason::Unmapped), store }
        } else {
            let tensor = Tensor::new(Buffer::File(own), layout, Provenance::default());
            Self::copy_of(&tensor, CopyReason::ReadOnly)?
        };
        file.seek(SeekFrom::Start(end)).while_trying("move the cursor")?;
        Ok(taken)
    }

    /// `reason` is why the tensor would be copied even in native order.
    fn copy_of(tensor: &Tensor, reason: CopyReason) -> Result<Self> {
        let is_native = tensor.byte_order() == ByteOrder::NATIVE;
        let reason = if is_native { reason } else { CopyReason::ByteOrder };
        let mut memory = MemoryMut::zeroed(tensor.byte_len())?;
        tensor.read_bytes_into(tensor.dtype(), memory.bytes_mut())?;
        // The copy stands in for a mapping, so the part itself is never read.
        let part = Part { buffer: Buffer::Memory(Memory::borrowed(&[])), fallback: None };
        let store =
            lone_store(&memory.lend(), part, &Layout::contiguous(tensor.dtype(), tensor.shape())?)?;
        let store = StoreMut::over(store, vec![Some(memory)], Some(Fallback::Stream))?;
        Ok(Self { store, copy_reason: Some(reason) })
    }
}

fn lone_store(source: &dyn ReadAt, part: Part, layout: &Layout) -> Result<Store> {
    let mut catalog = Catalog::of_len(Format::Headerless, source.len(), &Limits::default());
    let placement = Some(&Placement { byte_order: ByteOrder::NATIVE, ..Placement::default() });
    let (dtype, shape, stored) = (layout.dtype(), layout.shape(), layout.span());
    catalog.push(Entry { name: UNNAMED, dtype, shape, stored, placement })?;
    Ok(Store::new(Inventory::new(catalog, vec![None]), vec![part], false))
}
