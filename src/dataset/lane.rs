//! Copying runs of items out of an array that is spread over segments.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;

use super::array::{Array, Open};
use super::schema::Item;
use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::kernel::{self, Conversion, Grid, pool};
use crate::storage::MemoryMut;
use crate::tensor::Tensor;

/// About how much one thread copies at a time.
const TASK_BYTES: usize = 256 << 10;

const LINE_BYTES: usize = 64;

/// Fewer runs than this are not worth asking the system about.
const MANY_SPANS: usize = 16;

/// A run of items in one segment.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub segment: usize,
    pub items: Range<usize>,
}

/// The arrays that play one role for a column, such as its values, by segment.
pub(super) struct Lane {
    pub item: Item,
    /// Reading leaves the output as it is for a segment that has no such array.
    pub arrays: Vec<Option<Array>>,
}

impl Lane {
    /// Fails if the items cannot be given as `dtype`, and otherwise says how many bytes each takes.
    pub fn output_bytes(&self, dtype: DType) -> Result<usize> {
        let blocks = self.item.elements() / self.item.dtype.block_elements();
        Ok(blocks.saturating_mul(self.conversion(dtype)?.output_block_bytes()))
    }

    /// Fills `out` from `count` spans that are all of one length.
    pub fn copy_even(
        &self,
        count: usize,
        span: impl Fn(usize) -> Span + Sync,
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let span_bytes = out.len() / count;
        // However short a span is, finding it costs a cache line.
        let cost = span_bytes.max(LINE_BYTES);
        let at_once = (TASK_BYTES / cost).max(1);
        let tasks = out.chunks_mut(at_once * span_bytes).enumerate();
        let tasks = tasks.map(|(task, out)| (task * at_once..count.min((task + 1) * at_once), out));
        self.run(count, span, dtype, count as u64 * cost as u64, tasks)
    }

    /// Fills `out`, which is just long enough, from spans of any lengths.
    pub fn copy(&self, spans: &[Span], dtype: DType, mut out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (item_bytes, total) = (self.output_bytes(dtype)?, out.len() as u64);
        let mut next = 0;
        let tasks = std::iter::from_fn(|| {
            let (first, mut bytes) = (next, 0);
            while next < spans.len() && bytes < TASK_BYTES {
                bytes += spans[next].items.len() * item_bytes;
                next += 1;
            }
            let out = out.split_off_mut(..bytes).expect("the output has room for every span");
            (first < next).then_some((first..next, out))
        });
        self.run(spans.len(), |index| spans[index].clone(), dtype, total, tasks)
    }

    /// Makes a tensor of so many items, with `fill` to write its bytes.
    pub fn collect(
        &self,
        items: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        let layout = self.item.layout(items)?;
        let mut memory = MemoryMut::zeroed(layout.byte_len())?;
        fill(memory.bytes_mut())?;
        let tensor = Tensor::over(memory.freeze(), layout);
        Ok(match self.arrays.first() {
            Some(Some(Array::Ready(open))) => match open.tensor.numpy_descr() {
                Some(descr) => tensor.with_numpy_descr(descr),
                None => tensor,
            },
            _ => tensor,
        })
    }

    /// The spans as one tensor: in place if they lie together, and otherwise copied.
    pub fn tensor(&self, spans: &[Span]) -> Result<Tensor> {
        let follows = |a: &Span, b: &Span| a.segment == b.segment && a.items.end == b.items.start;
        if let (Some(first), Some(last)) = (spans.first(), spans.last())
            && spans.is_sorted_by(follows)
            && let Some(array) = &self.arrays[first.segment]
        {
            let open = array.open()?;
            // Unmapped, it would have to be copied later, and would hold a descriptor till then.
            if open.file.as_ref().is_none_or(|(part, _)| part.fallback.is_none()) {
                return open.tensor.slice(0, first.items.start..last.items.end);
            }
        }
        self.collect(total_items(spans), |out| self.copy(spans, self.item.dtype, out))
    }

    /// Asks for the pages of every span at once, and no others, if a few samples are not cached.
    pub fn read_ahead_if_cold(&self, count: usize, span: impl Fn(usize) -> Span) -> Result<()> {
        const SAMPLES: usize = 4;
        let mut is_cold = false;
        for first in (0..count).step_by(count.div_ceil(SAMPLES).max(1)) {
            let mut nearby = (first..count).take(MANY_SPANS).map(&span);
            if let Some(Span { segment, items }) = nearby.find(|span| !span.items.is_empty())
                && let Some(array) = &self.arrays[segment]
            {
                let item = array.open()?.tensor.slice(0, items.start..=items.start)?;
                is_cold = is_cold || item.is_contiguous() && item.starts_cold();
            }
        }
        if is_cold {
            let mut recent = Recent::new(self);
            for Span { segment, items } in (0..count).map(span) {
                if let Some(open) = recent.open(segment)? {
                    let _only_a_hint = open.tensor.slice(0, items)?.prefetch_exactly();
                }
            }
        }
        Ok(())
    }

    /// Takes a span's pages out of this process.
    pub fn release(&self, Span { segment, items }: &Span) {
        // A fault also maps the pages around it, some of which had been released before.
        const FAULT_AROUND_BYTES: usize = 2 << 20;
        let start =
            items.start.saturating_sub(FAULT_AROUND_BYTES.div_ceil(self.item.bytes().max(1)));
        if let Some(array) = &self.arrays[*segment] {
            let passed = array.open().and_then(|open| open.tensor.slice(0, start..items.end));
            let _only_a_hint = passed.and_then(|passed| passed.release());
        }
    }

    fn conversion(&self, dtype: DType) -> Result<Conversion> {
        Conversion::new(self.item.dtype, ByteOrder::Little, dtype, ByteOrder::NATIVE)
    }

    fn run<'o>(
        &self,
        count: usize,
        span: impl Fn(usize) -> Span + Sync,
        dtype: DType,
        cost: u64,
        tasks: impl Iterator<Item = (Range<usize>, &'o mut [u8])> + Send,
    ) -> Result<()> {
        /// How many spans are fetched from memory together.
        const GROUP: usize = 8;
        if count >= MANY_SPANS {
            self.read_ahead_if_cold(count, &span)?;
        }
        let copier = Copier {
            conversion: self.conversion(dtype)?,
            dtype,
            block_bytes: self.item.dtype.block_bytes(),
            item_bytes: self.item.bytes(),
        };
        let output_bytes = self.output_bytes(dtype)?;
        pool::try_for_each(cost, tasks, |(indices, mut out)| {
            let spans: Vec<Span> = indices.map(&span).collect();
            let mut recent = Recent::new(self);
            for group in spans.chunks(GROUP) {
                for span in group {
                    match recent.open(span.segment)?.and_then(|open| copier.source(open, span)) {
                        Some(source) => touch(source),
                        None => break,
                    }
                }
                for span in group {
                    let out = out.split_off_mut(..span.items.len() * output_bytes);
                    let out = out.expect("the output has room for every span");
                    if let Some(open) = recent.open(span.segment)? {
                        copier.copy(open, span, out)?;
                    }
                }
            }
            Ok(())
        })
    }
}

pub(super) fn total_items(spans: &[Span]) -> usize {
    spans.iter().fold(0, |total, span| total.saturating_add(span.items.len()))
}

/// Loads the first lines of `bytes`. The processor cannot guess where the next span lies, but it
/// waits for many such loads at once.
#[inline]
fn touch(bytes: &[u8]) {
    const LINES: usize = 16;
    black_box(bytes.iter().step_by(LINE_BYTES).take(LINES).fold(0, |sum, byte| sum ^ byte));
}

struct Copier {
    conversion: Conversion,
    dtype: DType,
    block_bytes: usize,
    item_bytes: usize,
}

impl Copier {
    #[inline]
    fn source<'a>(&self, open: &'a Open, Span { items, .. }: &Span) -> Option<&'a [u8]> {
        Some(&open.bytes.as_deref()?[items.start * self.item_bytes..items.end * self.item_bytes])
    }

    #[inline]
    fn copy(&self, open: &Open, span: &Span, out: &mut [u8]) -> Result<()> {
        match self.source(open, span) {
            Some(source) if self.conversion.is_identity() && out.len() <= TASK_BYTES => {
                out.copy_from_slice(source);
                Ok(())
            }
            Some(source) => {
                let grid = Grid::contiguous(0, self.block_bytes, source.len() / self.block_bytes);
                kernel::read(source, &grid, self.conversion, out)
            }
            None => open.tensor.slice(0, span.items.clone())?.read_bytes_into(self.dtype, out),
        }
    }
}

/// The arrays that one thread has used lately, so that threads do not contend for each row.
struct Recent<'l> {
    lane: &'l Lane,
    /// By segment number, but for the last, which is the only one that may hold a descriptor.
    slots: [Option<(usize, Arc<Open>)>; RECENT + 1],
}

const RECENT: usize = 64;

impl<'l> Recent<'l> {
    fn new(lane: &'l Lane) -> Self {
        Self { lane, slots: [const { None }; RECENT + 1] }
    }

    #[inline]
    fn open(&mut self, segment: usize) -> Result<Option<&Open>> {
        let has_it =
            |&slot: &usize| self.slots[slot].as_ref().is_some_and(|held| held.0 == segment);
        let slot = match [segment % RECENT, RECENT].into_iter().find(has_it) {
            Some(slot) => slot,
            None => {
                let Some(array) = &self.lane.arrays[segment] else { return Ok(None) };
                let open = array.open()?;
                let slot = if open.holds_descriptor { RECENT } else { segment % RECENT };
                self.slots[slot] = Some((segment, open));
                slot
            }
        };
        Ok(self.slots[slot].as_ref().map(|(_, open)| &**open))
    }
}
