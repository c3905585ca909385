//! Reading ahead across many tensors, of just the bytes that they have.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, PoisonError, RwLock};

use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::kernel::{Grid, pool};
use crate::storage::read_ahead::BULK_BYTES;
use crate::storage::remote::Wanted;
use crate::storage::{Buffer, Pages, disk};
use crate::tensor::{Layout, Provenance, Tensor};

/// How much one thread asks for, or copies, at a time.
pub(crate) const STEP_BYTES: u64 = 2 * BULK_BYTES as u64;

/// Enough to keep any disk or network busy.
pub(crate) const MOST_AHEAD_BYTES: u64 = 256 << 20;

/// Some consecutive blocks of one of many tensors.
#[derive(Clone)]
pub(crate) struct Section {
    /// Which of the tensors it is.
    pub number: usize,
    pub tensor: Tensor,
    pub grid: Grid,
}

impl Section {
    pub fn byte_len(&self) -> u64 {
        self.grid.blocks() as u64 * self.grid.block_bytes as u64
    }

    /// Fills `out`, which is just long enough, with the elements as `dtype`.
    /// `job_bytes` is how much is being read in all.
    pub fn read_into(&self, dtype: DType, out: &mut [u8], job_bytes: usize) -> Result<()> {
        let conversion = self.tensor.conversion(dtype, ByteOrder::NATIVE)?;
        self.tensor.read_grid(&self.grid, conversion.in_job_of(job_bytes), out)
    }

    /// Visits the pages that it spans, in whatever files they are.
    pub fn for_each_pages(&self, mut visit: impl FnMut(Pages<'_>)) {
        for_each_pages(&self.tensor.buffer, &self.grid, &mut visit);
    }

    /// Whether reading it takes all of its span.
    fn fills_span(&self) -> bool {
        self.grid.is_dense() && !self.tensor.buffer.skips_gaps_of(&self.grid)
    }
}

/// Cuts tensors into sections, in order. It keeps no tensor that it has passed.
pub(crate) struct Sections {
    rest: Box<dyn Iterator<Item = (usize, Tensor)> + Send + Sync>,
    /// A whole tensor, and how many of its blocks have been taken.
    current: Option<(Section, usize)>,
    /// The bytes of all the sections so far.
    position: u64,
}

impl Sections {
    /// Takes each tensor with its number.
    pub fn new(tensors: impl Iterator<Item = (usize, Tensor)> + Send + Sync + 'static) -> Self {
        Self { rest: Box::new(tensors), current: None, position: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The tensor that the next section will be of, with its number.
    pub fn peek(&mut self) -> Option<(usize, &Tensor)> {
        if self.current.is_none() {
            let (number, tensor) = self.rest.find(|(_, tensor)| tensor.byte_len() > 0)?;
            self.current = Some((Section { number, grid: tensor.layout.grid(), tensor }, 0));
        }
        self.current.as_ref().map(|(whole, _)| (whole.number, &whole.tensor))
    }

    /// At least one block, and no more than `most`.
    pub fn take_blocks(&mut self, most: usize) -> Option<Section> {
        self.peek()?;
        let (whole, taken) = self.current.take()?;
        let section = Section { grid: whole.grid.piece(taken, most), ..whole.clone() };
        let taken = taken + section.grid.blocks();
        self.current = (taken < whole.grid.blocks()).then_some((whole, taken));
        self.position += section.byte_len();
        Some(section)
    }

    /// About so many `bytes`, from as many tensors as that takes. Empty only at the end.
    pub fn take_bytes(&mut self, bytes: u64) -> Vec<Section> {
        // Many tiny tensors cost more to list than to read.
        const MOST: usize = 4096;
        let (mut sections, end) = (Vec::new(), self.position + bytes.max(1));
        while self.position < end
            && sections.len() < MOST
            && let Some(block_bytes) = self.peek().map(|(_, next)| next.dtype().block_bytes())
        {
            sections.extend(self.take_blocks((end - self.position) as usize / block_bytes));
        }
        sections
    }
}

/// The reads that have been asked for. Dropping it cancels them all.
#[derive(Default)]
pub(crate) struct ReadAhead {
    requests: VecDeque<Request>,
    has_found_cold: bool,
}

impl ReadAhead {
    /// Starts reading those of `sections` that seem not to be cached. They start at `position`.
    pub fn request(&mut self, position: u64, sections: &[Section]) {
        let remote = remote_bytes(sections);
        if !remote.is_empty() {
            return remote.prefetch();
        }
        let mut request = None;
        for (buffer, grid) in merged(sections).filter(|(buffer, grid)| !seems_cached(buffer, grid))
        {
            self.has_found_cold = true;
            let is_queued = is_bulk(&grid)
                && buffer.pages(grid.span()).is_some_and(|pages| {
                    request.get_or_insert_with(|| Request::new(position)).queue(&pages)
                });
            if !is_queued {
                let _only_a_hint = as_bytes(buffer, &grid).and_then(|bytes| bytes.prefetch());
            }
        }
        self.requests.extend(request);
    }

    /// Cancels the requests that start before `position`, since the reader has got there first.
    /// It waits for the reads that have begun, so that none of their pages arrives after an eviction.
    pub fn cancel_before(&mut self, position: u64) {
        let passed = self.requests.partition_point(|request| request.start < position);
        // The latest go first, or threads would begin them while this waits for the earlier ones.
        self.requests.drain(..passed).rev().for_each(Request::cancel);
    }

    /// Waits for the disk, for long stretches of `sections` that have not arrived. A reader that
    /// overtook the threads would otherwise read small pages, and then stay ahead of them.
    pub fn wait_for(&self, sections: &[Section]) {
        if !self.has_found_cold {
            return;
        }
        for (buffer, grid) in merged(sections).filter(|(_, grid)| is_bulk(grid)) {
            for_each_pages(buffer, &grid, &mut |pages| {
                let steps = pages.steps(STEP_BYTES as usize);
                let long = steps.filter(|step| step.len() >= BULK_BYTES as u64 / 4);
                long.filter(Pages::seem_cold).for_each(|step| step.read_in());
            });
        }
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.cancel_before(u64::MAX);
    }
}

/// The reads that were queued for one step.
struct Request {
    start: u64,
    /// A thread holds the read lock while it reads.
    is_wanted: Arc<RwLock<bool>>,
    process: u32,
}

impl Request {
    fn new(start: u64) -> Self {
        Self { start, is_wanted: Arc::new(RwLock::new(true)), process: disk::process_id() }
    }

    /// Has a thread read `pages` in, if they are still wanted when their turn comes.
    fn queue(&self, pages: &Pages<'_>) -> bool {
        let is_wanted = self.is_wanted.clone();
        pages.read_in_later().is_some_and(|read_in| {
            pool::in_background(move || {
                if let Ok(true) = is_wanted.try_read().as_deref() {
                    read_in();
                }
            })
        })
    }

    fn cancel(self) {
        // A forked child has none of the threads, and would wait for them for ever.
        if self.process == disk::process_id() {
            *self.is_wanted.write().unwrap_or_else(PoisonError::into_inner) = false;
        }
    }
}

/// Those bytes of `sections` that are on another machine.
pub(crate) fn remote_bytes<'s>(sections: impl IntoIterator<Item = &'s Section>) -> Wanted {
    let sections = sections.into_iter();
    Wanted::of(|wanted| sections.for_each(|it| wanted.add_grid(&it.tensor.buffer, &it.grid)))
}

/// The positions of `tensors`, in the order that reads each of their files from start to end.
pub(crate) fn file_order<'t>(tensors: impl IntoIterator<Item = &'t Tensor>) -> Vec<usize> {
    let mut files = HashMap::new();
    let place = |(position, tensor): (usize, &Tensor)| {
        let file = *files.entry(tensor.buffer().identify(0)).or_insert(position);
        (file, tensor.layout().span().start, position)
    };
    let mut places: Vec<_> = tensors.into_iter().enumerate().map(place).collect();
    places.sort_unstable();
    places.into_iter().map(|(.., position)| position).collect()
}

fn is_bulk(grid: &Grid) -> bool {
    grid.is_contiguous() && grid.span().end - grid.offset >= BULK_BYTES as u64
}

/// The bytes of `sections`, with neighbours in one buffer taken as one run.
fn merged(sections: &[Section]) -> impl Iterator<Item = (&Buffer<'static>, Grid)> {
    const SMALL_GAP: u64 = 4096;
    let follows = |a: &Section, b: &Section| {
        a.tensor.buffer.identify(0) == b.tensor.buffer.identify(0)
            && a.fills_span()
            && b.fills_span()
            && b.grid
                .span()
                .start
                .checked_sub(a.grid.span().end)
                .is_some_and(|gap| gap <= SMALL_GAP)
    };
    sections.chunk_by(follows).map(|run| {
        let (first, end) = (&run[0], run[run.len() - 1].grid.span().end);
        let start = first.grid.span().start;
        let whole = first.fills_span().then(|| Grid::contiguous(start, 1, (end - start) as usize));
        (&first.tensor.buffer, whole.unwrap_or_else(|| first.grid.clone()))
    })
}

/// Samples the last page and the middle one, since asking about all would slow a cached read.
fn seems_cached(buffer: &Buffer<'_>, grid: &Grid) -> bool {
    [grid.blocks() - 1, grid.blocks() / 2].into_iter().all(|block| {
        let (at, mut cached) = (grid.piece(block, 1).offset, None);
        for_each_pages(buffer, &Grid::contiguous(at, 1, 1), &mut |pages| {
            cached = Some(cached != Some(false) && !pages.hide_residency() && !pages.start_cold());
        });
        cached == Some(true)
    })
}

pub(super) fn as_bytes(buffer: &Buffer<'static>, grid: &Grid) -> Result<Tensor> {
    let axes = grid.axes().iter().map(|axis| (axis.len, axis.stride));
    let (shape, strides): (Vec<_>, Vec<_>) = axes.chain([(grid.block_bytes, 1)]).unzip();
    let layout = Layout::contiguous(DType::U8, &shape)?.with_strides(&strides).at(grid.offset);
    Ok(Tensor::new(buffer.clone(), layout, Provenance::default()))
}

/// Failures are left for the real read to find.
fn for_each_pages(buffer: &Buffer<'_>, grid: &Grid, visit: &mut dyn FnMut(Pages<'_>)) {
    let _only_a_hint = buffer.for_each_pages_of(grid, &mut |pages| {
        visit(pages);
        Ok(())
    });
}
