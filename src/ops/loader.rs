//! Copying many tensors into memory that the caller has.

use std::fmt;
use std::sync::Mutex;

use crate::dtype::{ByteOrder, DType};
use crate::error::{Result, bail};
use crate::kernel::pool;
use crate::store::save::lossy::{Overflow, warn_of_casts};
use crate::store::save::warn::Warn;
use crate::tensor::Tensor;
use crate::tensor::ahead::{
    MOST_AHEAD_BYTES, ReadAhead, STEP_BYTES, Section, Sections, file_order, remote_bytes,
};

/// Copies many tensors, or slices of them, into buffers that the caller gives a few at a time.
///
/// It reads ahead across the tensors, of just the parts that are wanted, and uses several threads
/// however small each is. Use it to fill weights that exist already, or staging buffers for a GPU.
///
/// ```
/// use tensorfile::ops::Loader;
/// use tensorfile::{DType, Tensor};
///
/// let matrix = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?;
/// let sources = [(matrix.select(1, 0)?, DType::U8), (matrix.select(0, 1)?, DType::U8)];
/// let mut loader = Loader::new(sources)?;
/// let (mut column, mut row) = ([0; 2], [0; 3]);
/// loader.read([&mut column[..], &mut row[..2]])?;
/// loader.read([&mut row[2..]])?;
/// assert_eq!((column, row), ([1, 4], [4, 5, 6]));
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct Loader {
    /// What each tensor becomes.
    dtypes: Vec<DType>,
    /// The name, dtype and new dtype of each tensor that changes its dtype, by number.
    casts: Vec<(usize, String, DType, DType)>,
    unread: Sections,
    unrequested: Sections,
    ahead: ReadAhead,
    /// Of a tensor that has been read in part.
    overflow: Option<Overflow>,
    /// The numbers of the tensors in which finite values became infinite.
    overflowed: Vec<usize>,
}

impl Loader {
    /// Will read each tensor as the dtype beside it, in the order given. Reads nothing yet, and
    /// fails if any conversion is not possible.
    pub fn new(sources: impl IntoIterator<Item = (Tensor, DType)>) -> Result<Self> {
        let (tensors, dtypes): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
        let mut casts = Vec::new();
        for (number, (tensor, &dtype)) in tensors.iter().zip(&dtypes).enumerate() {
            tensor.conversion(dtype, ByteOrder::NATIVE)?;
            if tensor.dtype() != dtype {
                let name = tensor.name().unwrap_or_default();
                casts.push((number, name.to_owned(), tensor.dtype(), dtype));
            }
        }
        Ok(Self {
            dtypes,
            casts,
            unread: Sections::new(tensors.clone().into_iter().enumerate()),
            unrequested: Sections::new(tensors.into_iter().enumerate()),
            ahead: ReadAhead::default(),
            overflow: None,
            overflowed: Vec::new(),
        })
    }

    /// The positions of `tensors`, in the order that reads each of their files from start to end.
    pub fn file_order<'t>(tensors: impl IntoIterator<Item = &'t Tensor>) -> Vec<usize> {
        file_order(tensors)
    }

    /// Fills each of `buffers` with the next elements, row-major and in native order. A tensor may
    /// be spread over many buffers and calls, as long as no block of its dtype is split.
    ///
    /// It blocks on the disk. After an error the buffers are partly written, and the loader is of no
    /// more use.
    pub fn read<'b>(&mut self, buffers: impl IntoIterator<Item = &'b mut [u8]>) -> Result<()> {
        self.ahead.cancel_before(self.unread.position());
        let tasks = self.plan(buffers)?;
        while self.unrequested.position() < self.unread.position() + MOST_AHEAD_BYTES
            && self.unrequested.peek().is_some()
        {
            let position = self.unrequested.position();
            self.ahead.request(position, &self.unrequested.take_bytes(STEP_BYTES));
        }
        let _held = remote_bytes(tasks.iter().flat_map(|task| &task.sections)).fetch()?;
        let (ahead, dtypes, seen) = (&self.ahead, &self.dtypes, Mutex::new(Vec::new()));
        let bytes: u64 = tasks.iter().map(|task| task.bytes).sum();
        pool::try_for_each(bytes, tasks.into_iter(), |Task { sections, outs, .. }| {
            ahead.wait_for(&sections);
            sections.into_iter().zip(outs).try_for_each(|(section, out)| {
                let dtype = dtypes[section.number];
                section.read_into(dtype, out, bytes as usize)?;
                let Section { number, tensor, .. } = section;
                if tensor.dtype() != dtype && ByteOrder::NATIVE == ByteOrder::Little {
                    let mut overflow = Overflow::new(tensor.dtype(), dtype);
                    overflow.see(out)?;
                    seen.lock().expect("pushing does not panic").push((number, tensor, overflow));
                }
                Ok(())
            })
        })?;
        self.note_overflows(seen.into_inner().expect("pushing does not panic"))
    }

    /// Logs the warnings that [`Store::load`](crate::Store::load) would, about what the conversions
    /// did to values. `names` are those of the whole model, which tell whether fp8 codes have scales.
    pub fn finish<'n>(&'n self, names: impl Iterator<Item = &'n str>) {
        let casts = self.casts.iter().map(|(_, name, from, to)| (name.as_str(), *from, *to));
        warn_of_casts(casts, names, &mut Warn::Log);
        let overflowed =
            self.casts.iter().filter(|it| self.overflowed.binary_search(&it.0).is_ok());
        Overflow::warn(overflowed.map(|(_, name, ..)| name.as_str()), &mut Warn::Log);
    }

    /// Pairs the next sections with their parts of `buffers`.
    fn plan<'b>(
        &mut self,
        buffers: impl IntoIterator<Item = &'b mut [u8]>,
    ) -> Result<Vec<Task<'b>>> {
        let (mut tasks, mut task) = (Vec::new(), Task::default());
        for mut buffer in buffers {
            while !buffer.is_empty() {
                let Some((number, tensor)) = self.unread.peek() else {
                    bail!(ShapeMismatch, "the buffers hold more than is left to read");
                };
                let conversion = tensor.conversion(self.dtypes[number], ByteOrder::NATIVE)?;
                let out_bytes = conversion.output_block_bytes();
                if buffer.len() < out_bytes {
                    bail!(ShapeMismatch, "a buffer ends within a block of {out_bytes} bytes");
                }
                let most = STEP_BYTES as usize / tensor.dtype().block_bytes().max(out_bytes);
                let section = self.unread.take_blocks(most.min(buffer.len() / out_bytes));
                let section = section.expect("there is a tensor");
                let out = buffer.split_off_mut(..section.grid.blocks() * out_bytes);
                task.bytes += section.byte_len().max((section.grid.blocks() * out_bytes) as u64);
                task.sections.push(section);
                task.outs.push(out.expect("no more was taken than fits"));
                if task.bytes >= STEP_BYTES / 2 {
                    tasks.push(std::mem::take(&mut task));
                }
            }
        }
        tasks.push(task);
        Ok(tasks)
    }

    /// Takes what was `seen` in each converted section, and settles the tensors that are complete.
    fn note_overflows(&mut self, mut seen: Vec<(usize, Tensor, Overflow)>) -> Result<()> {
        seen.sort_by_key(|&(number, ..)| number);
        for sections in seen.chunk_by(|a, b| a.0 == b.0) {
            let (number, tensor, _) = &sections[0];
            let new = Overflow::new(tensor.dtype(), self.dtypes[*number]);
            let mut overflow = self.overflow.take().unwrap_or(new);
            sections.iter().for_each(|(.., part)| overflow.add(part));
            if self.unread.peek().is_some_and(|(next, _)| next == *number) {
                self.overflow = Some(overflow);
            } else if overflow.happened(tensor)? {
                self.overflowed.push(*number);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("tensors", &self.dtypes.len()).finish_non_exhaustive()
    }
}

/// Neighbours that one thread copies, each to its own output.
#[derive(Default)]
struct Task<'b> {
    sections: Vec<Section>,
    outs: Vec<&'b mut [u8]>,
    bytes: u64,
}
