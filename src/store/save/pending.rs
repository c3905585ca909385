//! One tensor as a write will leave it: where its bytes come from, and the changes made to them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use crc32fast::Hasher;

use super::file_writer::FileWriter;
use super::lossy::Overflow;
use super::warn::Warn;
use crate::dtype::{ByteOrder, DType, Element};
use crate::error::{Result, bail};
use crate::format::{Format, Placement, TensorSpec};
use crate::kernel::{self, Conversion, Grid};
use crate::model::ties;
use crate::storage::remote::Wanted;
use crate::storage::zeroed_vec;
use crate::store::{Part, Store, converted_dtype, first_of_each};
use crate::tensor::{Layout, TensorRef};

/// How much of a tensor is worked on at a time.
const CHUNK_BYTES: u64 = 4 << 20;

/// Changed ranges closer than this are rewritten as one.
const SMALL_GAP: u64 = 4096;

/// A shorter tensor is gathered with its neighbours, which costs less than a copy in the kernel.
const KERNEL_COPY_BYTES: u64 = 256 << 10;

/// Ranges here count the tensor's row-major, little-endian bytes.
pub(crate) struct Pending<'a> {
    pub spec: TensorSpec,
    /// The number of the source's file that it belongs in.
    pub file: usize,
    /// Tensors with the same number are the same bytes. A change takes the number away.
    pub tie: Option<usize>,
    /// The names of the tied tensors that have been [merged](merge_tied) into this one.
    pub aliases: Vec<String>,
    base: Base<'a>,
    steps: Vec<Step<'a>>,
}

enum Base<'a> {
    /// An entry of the source, never an alias.
    Stored(usize),
    Given(Box<TensorRef<'a>>),
}

type RowFunction<'a> = Box<dyn FnMut(u64, &mut [u8]) -> Result<()> + Send + 'a>;

enum Step<'a> {
    /// The values fill the grid's runs, which go up through the tensor.
    Write(Grid, Box<TensorRef<'a>>),
    /// The function rewrites whole rows, which are the grid's one run.
    Map(Grid, RowFunction<'a>),
}

/// A stretch of a pending tensor.
pub(crate) enum Chunk<'b> {
    /// This range of the source's file.
    Kept(Range<u64>),
    New(&'b [u8]),
}

impl<'a> Pending<'a> {
    pub fn stored(source: &Store, index: usize) -> Self {
        let catalog = source.catalog();
        let entry = catalog.alias_target(index).unwrap_or(index);
        let stored = Self::new(catalog.entry(index).spec(), Base::Stored(entry));
        Self { file: catalog.file(index), tie: Some(entry), ..stored }
    }

    pub fn given(name: impl Into<String>, tensor: TensorRef<'a>) -> Self {
        Self::new(tensor.spec(name), Base::Given(tensor.into()))
    }

    /// Like [`given`](Self::given) for each tensor, and ties those that are the very same bytes.
    pub fn all_given(tensors: Vec<(String, TensorRef<'a>)>) -> Vec<Self> {
        let ties = first_of_each(tensors.iter().map(|(_, tensor)| tensor.tie_key()));
        let tied = |((name, tensor), tie)| Self { tie: Some(tie), ..Self::given(name, tensor) };
        tensors.into_iter().zip(ties).map(tied).collect()
    }

    fn new(spec: TensorSpec, base: Base<'a>) -> Self {
        Self { spec, file: 0, tie: None, aliases: Vec::new(), base, steps: Vec::new() }
    }

    /// Takes the bytes from this entry of the source, whose checksum then carries over.
    pub fn read_from(&mut self, source: &Store, index: usize) {
        (self.base, self.file) = (Base::Stored(index), source.catalog().file(index));
    }

    /// Gives real numbers `float_dtype`, if there is one. No step may have been made.
    pub fn convert(&mut self, float_dtype: Option<DType>) -> Result<()> {
        let (from, to) = (self.spec.dtype, converted_dtype(self.spec.dtype, float_dtype));
        let conversion = match &self.base {
            Base::Given(tensor) => tensor.conversion(to, ByteOrder::Little),
            Base::Stored(_) => Conversion::new(from, ByteOrder::Little, to, ByteOrder::Little),
        };
        conversion.map_err(|error| error.in_tensor(&self.spec.name))?;
        self.spec.dtype = to;
        self.spec.byte_len().map(drop)
    }

    pub fn overwrite(&mut self, corner: &[usize], values: &TensorRef<'a>) -> Result<()> {
        let (shape, size) = (&self.spec.shape, values.shape());
        if size.len() != shape.len() || corner.len() > shape.len() {
            bail!(
                ShapeMismatch,
                "values of shape {size:?} at {corner:?} are no slice of {shape:?}"
            );
        }
        let mut slice = Layout::contiguous(self.spec.dtype, shape)?;
        for (axis, &len) in size.iter().enumerate() {
            let start = corner.get(axis).copied().unwrap_or(0);
            slice = slice.slice(
                axis,
                (Bound::Included(start), Bound::Excluded(start.saturating_add(len))),
                1,
            )?;
        }
        self.push_write(slice.grid(), values)
    }

    pub fn append(&mut self, rows: &TensorRef<'a>) -> Result<()> {
        let (shape, dtype) = (&self.spec.shape, self.spec.dtype);
        let (Some((&had, row)), Some((&added, given))) =
            (shape.split_first(), rows.shape().split_first())
        else {
            bail!(ShapeMismatch, "a scalar has no rows");
        };
        if row != given {
            bail!(ShapeMismatch, "its rows have shape {row:?}, but those given have {given:?}");
        }
        let grown = [&[had.saturating_add(added)], row].concat();
        Layout::contiguous(dtype, &grown)?;
        self.push_write(Layout::contiguous(dtype, rows.shape())?.at(self.len()).grid(), rows)?;
        self.spec.shape = grown;
        Ok(())
    }

    pub fn map<T: Element>(
        &mut self,
        mut function: impl FnMut(usize, &mut [T]) -> Result<()> + Send + 'a,
    ) -> Result<()> {
        let (dtype, row_bytes) = (self.spec.dtype, self.row_bytes());
        Conversion::new(dtype, ByteOrder::Little, T::DTYPE, ByteOrder::NATIVE)?;
        let back = Conversion::new(T::DTYPE, ByteOrder::NATIVE, dtype, ByteOrder::Little)?;
        let mut unwarned = Some(self.spec.name.clone());
        let rewrite = move |start: u64, bytes: &mut [u8]| {
            let stored =
                TensorRef::from_buffer(bytes, dtype, 0, None)?.with_byte_order(ByteOrder::Little);
            let mut values = stored.to_vec::<T>()?;
            function((start / row_bytes) as usize, &mut values)?;
            let grid = Grid::contiguous(0, size_of::<T>(), values.len());
            kernel::read(bytemuck::cast_slice(&values), &grid, back, bytes)?;
            let mut overflow = Overflow::new(T::DTYPE, dtype);
            overflow.see(bytes)?;
            if overflow.happened(&TensorRef::from_slice(&values, &[values.len()])?)? {
                Overflow::warn(unwarned.take().as_deref(), &mut Warn::Log);
            }
            Ok(())
        };
        self.steps.push(Step::Map(Grid::contiguous(0, self.len() as usize, 1), Box::new(rewrite)));
        self.tie = None;
        Ok(())
    }

    /// Its name, and its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        std::iter::once(&self.spec.name).chain(&self.aliases).map(|name| &**name)
    }

    pub fn len(&self) -> u64 {
        self.spec.byte_len().expect("every shape here has had a layout")
    }

    /// The source's entry that this is, if it still is one.
    pub fn unchanged_entry(&self) -> Option<usize> {
        self.entry().filter(|_| self.steps.is_empty())
    }

    /// Where the source holds the bytes that this started as, if it holds them as we would write
    /// them.
    pub fn verbatim(&self, source: &Store) -> Option<Range<u64>> {
        let entry = source.catalog().entry(self.entry()?);
        let is_plain =
            |p: &Placement| Placement { numpy_descr: None, ..p.clone() } == Placement::default();
        let len = entry.spec().byte_len().ok()?;
        (entry.dtype == self.spec.dtype && entry.placement.is_none_or(is_plain))
            .then(|| entry.stored.start..entry.stored.start + len)
    }

    /// The checksum of the bytes that this started as. A zip's covers more than the tensor.
    pub fn old_crc32(&self, source: &Store) -> Option<u32> {
        let checksum = source.catalog().checksum(self.entry()?)?;
        self.verbatim(source)
            .filter(|_| source.format() == Format::Safetensors)
            .map(|_| checksum.crc32)
    }

    /// The ranges that are not the [`verbatim`](Self::verbatim) bytes: apart, and in order.
    pub fn changed(&self, source: &Store) -> Vec<Range<u64>> {
        let join = |next: &mut Range<u64>, last: &mut Range<u64>| {
            let joins = (last.start..last.end + SMALL_GAP).contains(&next.start);
            last.end = if joins { last.end.max(next.end) } else { last.end };
            joins
        };
        let mut ranges = Vec::from_iter(self.verbatim(source).is_none().then(|| 0..self.len()));
        for runs in self.steps.iter().map(Step::runs) {
            for mut run in runs.offsets().map(|start| start..start + runs.block_bytes as u64) {
                if !ranges.last_mut().is_some_and(|last| join(&mut run, last)) {
                    ranges.push(run);
                }
            }
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(join);
        ranges
    }

    /// Writes the tensor as number `index` of a new file. Returns its checksum, if that needs one.
    pub fn write(
        &mut self,
        source: Option<&Store>,
        writer: &mut FileWriter,
        index: usize,
    ) -> Result<u32> {
        let known = source.and_then(|source| self.old_crc32(source));
        let needs_crc32 = writer.plan.needs_checksums;
        if let Some(source) = source {
            // Bytes that must be read for their checksum may as well be written from there.
            let is_copy = self.len() >= KERNEL_COPY_BYTES
                && (known.is_some() || !needs_crc32)
                && self.verbatim(source).is_some();
            if is_copy || !self.steps.is_empty() {
                let reopened = reopen_if_mapped(source, self.file);
                let part = reopened.as_ref().unwrap_or(&source.parts()[self.file]);
                let crc32 = self.emit(source, needs_crc32, |offset, chunk| match chunk {
                    Chunk::New(bytes) => writer.put(index, offset, bytes),
                    Chunk::Kept(range) => writer.put_copy(index, offset, part, range),
                })?;
                return Ok(crc32.unwrap_or(0));
            }
        }
        let computed = writer.append(index, &self.base_tensor(source)?)?;
        Ok(known.unwrap_or(computed))
    }

    /// Passes the whole tensor to `sink`, in order and with each chunk's offset. Returns its
    /// checksum if that follows from the old one, or if `needs_crc32`.
    ///
    /// Kept bytes are read only to compute a checksum that there is no other way to know.
    pub fn emit(
        &mut self,
        source: &Store,
        needs_crc32: bool,
        mut sink: impl FnMut(u64, Chunk<'_>) -> Result<()>,
    ) -> Result<Option<u32>> {
        let (len, kept) = (self.len(), self.verbatim(source).unwrap_or_default());
        let mut checksum = match self.old_crc32(source) {
            Some(crc32) => Some(RunningCrc { crc32, len: kept.end - kept.start }),
            None => needs_crc32.then(RunningCrc::default),
        };
        let base = self.base_tensor(Some(source))?;
        self.warn_of_overflow()?;
        let (mut buffer, mut done) = (Vec::new(), 0);
        let (chunk_len, mut queue) = (self.chunk_len(), StepQueue::new(&self.steps));
        let chunks = |range: Range<u64>| {
            let starts = range.clone().step_by(chunk_len as usize);
            starts.map(move |start| start..range.end.min(start + chunk_len))
        };
        for changed in self.changed(source).into_iter().chain(std::iter::once(len..len)) {
            if done < changed.start {
                sink(done, Chunk::Kept(kept.start + done..kept.start + changed.start))?;
            }
            let first = checksum.as_ref().map_or(changed.start, |crc| crc.len.min(changed.start));
            for range in chunks(first..changed.start).chain(chunks(changed.clone())) {
                let size = (range.end - range.start) as usize;
                if buffer.len() < size {
                    buffer = zeroed_vec(size)?;
                }
                let bytes = &mut buffer[..size];
                let old_len = (base.byte_len() as u64).clamp(range.start, range.end) - range.start;
                base.read_at(self.spec.dtype, range.start, &mut bytes[..old_len as usize])?;
                checksum
                    .iter_mut()
                    .for_each(|crc| crc.toggle(range.start, &bytes[..old_len as usize]));
                if range.start >= changed.start {
                    for step in queue.advance(&range) {
                        self.steps[step].apply(self.spec.dtype, range.start, bytes)?;
                    }
                    sink(range.start, Chunk::New(bytes))?;
                }
                checksum.iter_mut().for_each(|crc| crc.add(range.start, bytes));
            }
            done = changed.end;
        }
        Ok(checksum.map(|crc| crc.crc32))
    }

    /// Adds the remote bytes that writing it takes.
    pub fn want(&self, source: Option<&Store>, wanted: &mut Wanted) {
        match &self.base {
            Base::Stored(index) => source.expect("an entry has a store").want(*index, wanted),
            Base::Given(tensor) => tensor.want(wanted),
        }
    }

    /// The source's entry that this started as.
    pub fn entry(&self) -> Option<usize> {
        if let Base::Stored(index) = self.base { Some(index) } else { None }
    }

    fn warn_of_overflow(&self) -> Result<()> {
        for step in &self.steps {
            if let Step::Write(_, values) = step
                && Overflow::would_happen(values, self.spec.dtype)?
            {
                Overflow::warn([self.spec.name()], &mut Warn::Log);
                break;
            }
        }
        Ok(())
    }

    pub(super) fn base_tensor(&self, source: Option<&Store>) -> Result<TensorRef<'a>> {
        match &self.base {
            Base::Stored(index) => source.expect("an entry has a store").tensor_at(*index),
            Base::Given(tensor) => Ok((**tensor).clone()),
        }
    }

    fn push_write(&mut self, grid: Grid, values: &TensorRef<'a>) -> Result<()> {
        let dtype = self.spec.dtype;
        values.conversion(dtype, ByteOrder::Little)?;
        // Chunks of the target would split the source's blocks.
        let is_unpacked = values.dtype().size().is_none() && values.dtype() != dtype;
        let values = if is_unpacked { values.to_dtype(dtype)? } else { values.clone() };
        self.steps.push(Step::Write(grid.runs(), values.into()));
        self.tie = None;
        Ok(())
    }

    fn row_bytes(&self) -> u64 {
        (self.len() / self.spec.shape.first().map_or(1, |&rows| rows.max(1)) as u64).max(1)
    }

    /// A chunk is whole blocks, or whole rows if a function is to see them.
    fn chunk_len(&self) -> u64 {
        let has_function = self.steps.iter().any(|step| matches!(step, Step::Map(..)));
        let block_bytes = self.spec.dtype.block_bytes().max(1) as u64;
        let unit = if has_function { self.row_bytes() } else { block_bytes };
        (CHUNK_BYTES / unit).max(1) * unit
    }
}

/// Keeps the first of each set of tied tensors, and makes the others its aliases. If one is a token
/// embedding, it is stored under that name, which is where transformers looks.
pub(crate) fn merge_tied(mut tensors: Vec<Pending<'_>>) -> Vec<Pending<'_>> {
    let firsts = first_of_each(tensors.iter().map(|tensor| tensor.tie));
    for (position, &first) in firsts.iter().enumerate().filter(|(at, first)| at != *first) {
        let name = std::mem::take(&mut tensors[position].spec.name);
        tensors[first].aliases.push(name);
    }
    for Pending { spec, aliases, .. } in &mut tensors {
        let best = aliases.iter_mut().min_by_key(|name| ties::rank(name));
        if let Some(name) = best.filter(|name| ties::rank(name) < ties::rank(&spec.name)) {
            std::mem::swap(name, &mut spec.name);
        }
    }
    tensors.into_iter().enumerate().filter(|&(at, _)| firsts[at] == at).map(|(_, t)| t).collect()
}

/// The kernel copies from a descriptor, which a mapping may have let go.
fn reopen_if_mapped(source: &Store, file: usize) -> Option<Part> {
    let origin = source.inventory().origins[file].as_ref();
    Part::from_file(crate::storage::OpenFile::reopen(
        origin.filter(|_| source.fallback().is_none())?,
    )?)
    .ok()
}

/// Finds the steps that reach into each chunk, without testing every step against every chunk.
struct StepQueue {
    /// Each step's number and span, with the one that starts first at the end.
    waiting: Vec<(usize, Range<u64>)>,
    /// From a step's number to the end of its span.
    begun: BTreeMap<usize, u64>,
}

impl StepQueue {
    fn new(steps: &[Step<'_>]) -> Self {
        let mut waiting: Vec<_> = steps.iter().map(|step| step.runs().span()).enumerate().collect();
        waiting.sort_unstable_by_key(|(_, span)| Reverse(span.start));
        Self { waiting, begun: BTreeMap::new() }
    }

    /// The steps for `chunk`, in the order that they were made. Chunks must come in order.
    fn advance(&mut self, chunk: &Range<u64>) -> impl Iterator<Item = usize> {
        while let Some((step, span)) = self.waiting.pop_if(|(_, span)| span.start < chunk.end) {
            self.begun.insert(step, span.end);
        }
        self.begun.retain(|_, end| *end > chunk.start);
        self.begun.keys().copied()
    }
}

impl Step<'_> {
    fn runs(&self) -> &Grid {
        let (Self::Write(runs, _) | Self::Map(runs, _)) = self;
        runs
    }

    /// Changes `bytes`, which are the tensor's from `start` on and reach into the step's span.
    fn apply(&mut self, dtype: DType, start: u64, bytes: &mut [u8]) -> Result<()> {
        let end = start + bytes.len() as u64;
        match self {
            Self::Map(rows, function) => {
                function(start, &mut bytes[..(end.min(rows.span().end) - start) as usize])
            }
            Self::Write(runs, values) => {
                let (run_len, run_start) =
                    (runs.block_bytes as u64, |run| runs.piece(run, 1).offset);
                // A binary search for the first run that ends after `start`.
                let (mut low, mut high) = (0, runs.blocks());
                while low < high {
                    match low.midpoint(high) {
                        middle if run_start(middle) + run_len <= start => low = middle + 1,
                        middle => high = middle,
                    }
                }
                for (run, at) in (low..runs.blocks()).map(|run| (run, run_start(run))) {
                    if at >= end {
                        break;
                    }
                    let (from, to) = (at.max(start), end.min(at + run_len));
                    let out = &mut bytes[(from - start) as usize..(to - start) as usize];
                    values.read_at(dtype, run as u64 * run_len + (from - at), out)?;
                }
                Ok(())
            }
        }
    }
}

/// The CRC-32 of a tensor's first `len` bytes, followed through an edit.
///
/// A CRC is linear, so a range's old bytes can be taken out and its new ones put in without reading
/// the rest, and damage elsewhere in the tensor can still be detected.
#[derive(Default)]
struct RunningCrc {
    crc32: u32,
    len: u64,
}

impl RunningCrc {
    /// Takes out the bytes at `start`, or puts them in: both are the same exclusive-or.
    fn toggle(&mut self, start: u64, bytes: &[u8]) {
        if start < self.len {
            let within = &bytes[..(self.len - start).min(bytes.len() as u64) as usize];
            let after = self.len - start - within.len() as u64;
            self.crc32 ^= joined(kernel::crc32(within).finalize(), 0, after);
        }
    }

    /// Puts in the bytes at `start`, which may go on past those covered so far.
    fn add(&mut self, start: u64, bytes: &[u8]) {
        self.toggle(start, bytes);
        let beyond = &bytes[(self.len - start).min(bytes.len() as u64) as usize..];
        self.crc32 = joined(self.crc32, kernel::crc32(beyond).finalize(), beyond.len() as u64);
        self.len += beyond.len() as u64;
    }
}

/// The CRC-32 of two stretches of bytes, end to end, from the CRC-32 of each.
fn joined(first: u32, second: u32, second_len: u64) -> u32 {
    let mut hasher = Hasher::new_with_initial(first);
    hasher.combine(&Hasher::new_with_initial_len(second, second_len));
    hasher.finalize()
}
