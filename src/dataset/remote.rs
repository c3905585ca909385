//! Reading rows from another machine in few, large requests.
//!
//! Everything here only asks early for bytes that the ordinary reader would ask for by itself. A
//! pass knows its order, and fetches a window at a time. Other readers, such as a data loader's
//! workers, do not: for them a block is fetched whole once several of its rows have been wanted.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::lazy::LazyTensor;
use super::order::{Blocks, Order, Window};
use super::table::{Joined, JoinedColumn, Table};
use crate::error::{ErrorKind, Result};
use crate::storage::fork::Mutex;
use crate::storage::remote::{Held, Wanted, side_by_side};
use crate::storage::{Buffer, disk};

/// A block has from half of this to all of it, over all its columns.
const BLOCK_BYTES: usize = 2 << 20;
const MOST_BLOCK_ROWS: usize = 1 << 16;
const WINDOW_BLOCKS: usize = 32;

/// A block is fetched whole when so many different places in it have been read.
const READS_OF_A_BUSY_BLOCK: usize = 3;
const REMEMBERED_BLOCKS: usize = 4 * WINDOW_BLOCKS;

/// Of windows that are together larger than this, a pass fetches only the rows that it needs.
const MOST_BLOCKS_OF_A_PASS: usize = 16 * WINDOW_BLOCKS;

/// What is to be read of some rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    AllColumns,
    Column(usize),
    Lengths(usize),
}

/// Keeps files open, and in memory the bytes of those that have no local copy.
#[derive(Default)]
#[must_use]
pub(super) struct Fetched {
    _files: Vec<Buffer<'static>>,
    held: Vec<Held>,
}

impl Table {
    /// Sizes that depend on the rows alone, and are powers of two.
    pub fn blocks(&self) -> Blocks {
        let bytes = self.columns.iter().flat_map(JoinedColumn::tensors).map(Joined::byte_len);
        let row_bytes = bytes.fold(0, usize::saturating_add) / self.len.max(1);
        let rows = (BLOCK_BYTES / row_bytes.max(1)).clamp(1, MOST_BLOCK_ROWS);
        Blocks { rows: 1 << rows.ilog2(), window: WINDOW_BLOCKS, ranks: 1 }
    }

    /// Waits for remote rows, whose columns are all asked for at once.
    #[inline]
    pub fn fetch(&self, need: Need, rows: &[usize]) -> Result<Fetched> {
        match &self.recent {
            Some(recent) => self.fetch_remote(recent, need, rows),
            None => Ok(Fetched::default()),
        }
    }

    fn fetch_remote(&self, recent: &Recent, need: Need, rows: &[usize]) -> Result<Fetched> {
        let blocks = self.blocks();
        let runs = cut(&runs_of(rows), blocks.rows);
        let busy = recent.note(need, &runs, blocks.rows);
        if !busy.is_empty() {
            let rows_of = |block| block * blocks.rows..self.len.min((block + 1) * blocks.rows);
            let whole = self.fetch_runs(need, &Vec::from_iter(busy.iter().map(rows_of)))?;
            recent.keep(need, &busy, whole);
        }
        match rows.len() > blocks.window_rows() {
            // The reader takes so many a piece at a time, and need not hold them all twice.
            true => self.open_files(need, &runs),
            false => self.fetch_runs(need, &runs),
        }
    }

    fn fetch_runs(&self, need: Need, runs: &[Range<usize>]) -> Result<Fetched> {
        let (blocks, mut fetched) = (self.blocks(), self.open_files(need, runs)?);
        let mut rest = &cut(runs, blocks.rows)[..];
        while !rest.is_empty() {
            // More than a window would not all stay in memory as one.
            let room = rest.iter().scan(blocks.window_rows(), |room, run| {
                room.checked_sub(run.len()).map(|left| *room = left)
            });
            let runs = rest.split_off(..room.count()).expect("it has that many");
            fetched.held.push(self.indexes_of(need, runs)?.fetch()?);
            fetched.held.push(self.values_of(need, runs)?.fetch()?);
        }
        Ok(fetched)
    }

    /// Waits for the rows' offsets, and has blobs with a local copy start on their values.
    pub fn start_fetching(&self, runs: &[Range<usize>]) -> Result<Fetched> {
        let mut fetched = self.open_files(Need::AllColumns, runs)?;
        fetched.held.push(self.indexes_of(Need::AllColumns, runs)?.fetch()?);
        self.values_of(Need::AllColumns, runs)?.prefetch();
        Ok(fetched)
    }

    /// Opens, side by side, the files that the rows are in.
    fn open_files(&self, need: Need, runs: &[Range<usize>]) -> Result<Fetched> {
        let mut groups: Vec<usize> = match self.windows {
            Some(_) => {
                let starts = &self.columns[0].values.starts;
                let pieces = runs.iter().flat_map(|run| starts.pieces(self.span_of(run)));
                pieces.map(|(group, _)| group).collect()
            }
            None => self.pieces(runs).map(|(group, _)| group).collect(),
        };
        groups.sort_unstable();
        groups.dedup();
        let is_needed = |&(at, _): &(usize, &Joined)| match need {
            Need::Lengths(_) => at > 0,
            _ => at == 0 || self.windows.is_none(),
        };
        let columns = self.columns[self.columns_of(need)].iter();
        let tensors = columns.flat_map(|column| column.tensors().enumerate().filter(is_needed));
        let parts = tensors.flat_map(|(_, it)| groups.iter().flat_map(|&group| &it.parts[group]));
        let (open, closed): (Vec<_>, Vec<_>) =
            parts.filter(|part| part.is_remote_file()).partition(|part| part.is_open());
        let buffer = |part: &&LazyTensor| Ok(part.extent()?.buffer.into_owned());
        let mut files = open.iter().map(buffer).collect::<Result<Vec<_>>>()?;
        files.extend(side_by_side(&closed, buffer)?);
        Ok(Fetched { _files: files, held: Vec::new() })
    }

    /// The bytes that say where the rows of ragged columns lie.
    fn indexes_of(&self, need: Need, runs: &[Range<usize>]) -> Result<Wanted> {
        let (columns, mut wanted) = (&self.columns[self.columns_of(need)], Wanted::default());
        let indexes = columns.iter().flat_map(JoinedColumn::indexes);
        for (index, width) in indexes.filter(|_| self.windows.is_none()) {
            let numbers = self.pieces(runs).map(|(_, rows)| {
                index.range(self.row_starts.locate(rows.start), rows.len() + width - 1)
            });
            index.want(numbers, &mut wanted)?;
        }
        Ok(wanted)
    }

    /// The bytes of the rows' items. It reads the offsets at both ends of each run.
    fn values_of(&self, need: Need, runs: &[Range<usize>]) -> Result<Wanted> {
        let mut wanted = Wanted::default();
        for column in self.columns_of(need).filter(|&at| need != Need::Lengths(at)) {
            let (described, values) =
                (&self.schema.columns()[column], &self.columns[column].values);
            let added = if described.is_ragged() {
                let ends = self.pieces(runs).flat_map(|(_, rows)| [rows.start, rows.end - 1]);
                self.items(column, &Vec::from_iter(ends)).and_then(|ends| {
                    values.want(ends.chunks(2).map(|it| it[0].start..it[1].end), &mut wanted)
                })
            } else {
                values.want(runs.iter().map(|run| self.span_of(run)), &mut wanted)
            };
            added.map_err(|error| error.in_tensor(described.name()))?;
        }
        Ok(wanted)
    }

    /// The runs, cut where row groups meet, each with its group.
    fn pieces(&self, runs: &[Range<usize>]) -> impl Iterator<Item = (usize, Range<usize>)> {
        runs.iter().flat_map(|run| self.row_starts.pieces(run.clone()))
    }

    /// The items of some windows, or of some rows of a fixed column.
    fn span_of(&self, run: &Range<usize>) -> Range<usize> {
        self.fixed_items(run.start).start..self.fixed_items(run.end - 1).end
    }

    fn columns_of(&self, need: Need) -> Range<usize> {
        match need {
            Need::AllColumns => 0..self.columns.len(),
            Need::Column(column) | Need::Lengths(column) => column..column + 1,
        }
    }
}

/// The rows in order, with neighbours joined.
pub(super) fn runs_of(rows: &[usize]) -> Vec<Range<usize>> {
    let mut rows = rows.to_vec();
    rows.sort_unstable();
    rows.chunk_by(|a, b| b - a <= 1).map(|run| run[0]..run[run.len() - 1] + 1).collect()
}

/// The runs, cut where blocks of `size` rows meet.
fn cut(runs: &[Range<usize>], size: usize) -> Vec<Range<usize>> {
    let pieces = |&Range { start, end }: &Range<usize>| {
        (start / size..end.div_ceil(size))
            .map(move |at| start.max(at * size)..end.min((at + 1) * size))
    };
    runs.iter().flat_map(pieces).collect()
}

/// The blocks that were last read from.
#[derive(Default)]
pub(super) struct Recent(Mutex<RecentBlocks>);

#[derive(Default)]
struct RecentBlocks {
    /// What another process fetched is of no use in a forked child.
    process: u32,
    /// By block, oldest first.
    uses: IndexMap<usize, Vec<Use>>,
}

struct Use {
    need: Need,
    /// The first row of each run that has been read.
    starts: Vec<usize>,
    whole: Option<Arc<Fetched>>,
}

impl Recent {
    /// Records a read of `runs`, which are in order and each within a block. Gives the blocks that
    /// are now worth fetching whole.
    fn note(&self, need: Need, runs: &[Range<usize>], size: usize) -> Vec<usize> {
        let by_block = runs.chunk_by(|a, b| a.start / size == b.start / size);
        if by_block.clone().count() > REMEMBERED_BLOCKS {
            return Vec::new();
        }
        // Declared first, so that files are closed after the lock is let go.
        let (mut forgotten, mut busy, process) = (Vec::new(), Vec::new(), disk::process_id());
        let mut recent = self.0.lock();
        if std::mem::replace(&mut recent.process, process) != process {
            forgotten.extend(recent.uses.drain(..));
        }
        for runs in by_block {
            let block = runs[0].start / size;
            let Use { starts, whole, .. } = recent.use_of(block, need);
            for run in runs {
                if starts.len() < READS_OF_A_BUSY_BLOCK && !starts.contains(&run.start) {
                    starts.push(run.start);
                }
            }
            busy.extend(
                (starts.len() == READS_OF_A_BUSY_BLOCK && whole.is_none()).then_some(block),
            );
        }
        let excess = recent.uses.len().saturating_sub(REMEMBERED_BLOCKS);
        forgotten.extend(recent.uses.drain(..excess));
        busy
    }

    /// Blocks that were fetched together become the newest, so that they are forgotten together.
    fn keep(&self, need: Need, blocks: &[usize], fetched: Fetched) {
        let fetched = Arc::new(fetched);
        let mut recent = self.0.lock();
        for &block in blocks {
            let uses = recent.uses.shift_remove(&block).unwrap_or_default();
            recent.uses.insert(block, uses);
            recent.use_of(block, need).whole.get_or_insert_with(|| fetched.clone());
        }
    }
}

impl RecentBlocks {
    fn use_of(&mut self, block: usize, need: Need) -> &mut Use {
        let uses = self.uses.entry(block).or_default();
        let at = uses.iter().position(|it| it.need == need).unwrap_or_else(|| {
            uses.push(Use { need, starts: Vec::new(), whole: None });
            uses.len() - 1
        });
        &mut uses[at]
    }
}

/// The windows that a pass is in, and those that come next.
#[derive(Default)]
pub(super) struct ReadAhead {
    present: Vec<(Window, Fetched)>,
    /// Each stays until its window is left, which relies on the offsets that it holds.
    started: Vec<(Window, Fetched)>,
    /// The process that fetched all that, if any has been.
    process: Option<u32>,
}

impl ReadAhead {
    pub fn has_begun(&self) -> bool {
        self.process.is_some()
    }

    /// Waits for the next `count` rows of `order`, and for the rest of their windows.
    pub fn fetch(&mut self, table: &Table, order: &Order, count: usize) -> Result<Fetched> {
        if !table.is_remote() {
            return Ok(Fetched::default());
        }
        let (blocks, process) = (table.blocks(), Some(disk::process_id()));
        let is_first = self.process != process;
        if is_first {
            *self = Self { process, ..Self::default() };
        }
        let Some(windows) = windows_of(order, count, table.len, blocks) else {
            let rows: Vec<usize> = order.clone().take(count).collect();
            table.check_rows(&rows)?;
            return table.fetch(Need::AllColumns, &rows);
        };
        // A caller that wants only one batch should not pay for two windows.
        let next = windows.iter().filter_map(|window| order.window_after(window, blocks));
        let next: Vec<_> = next.filter(|_| !is_first).collect();
        self.present.retain(|(window, _)| windows.contains(window));
        self.started.retain(|(window, _)| windows.contains(window) || next.contains(window));
        for window in windows {
            if self.present.iter().all(|(known, _)| *known != window) {
                let fetched = table.fetch_runs(Need::AllColumns, &order.runs(&window))?;
                self.present.push((window, fetched));
            }
        }
        for window in next {
            if self.present.iter().chain(&self.started).all(|(known, _)| *known != window) {
                let started = match table.start_fetching(&order.runs(&window)) {
                    Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                    // Any other error comes up again when that window is read.
                    started => started.unwrap_or_default(),
                };
                self.started.push((window, started));
            }
        }
        Ok(Fetched::default())
    }
}

impl fmt::Debug for ReadAhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.present.iter().map(|(window, _)| window)).finish()
    }
}

/// The windows of the next `count` rows, if `order` has windows that fit in memory and in `len` rows.
fn windows_of(order: &Order, count: usize, len: usize, blocks: Blocks) -> Option<Vec<Window>> {
    let (mut windows, mut room) = (Vec::new(), MOST_BLOCKS_OF_A_PASS * blocks.rows);
    for position in 0..count.min(order.len()) {
        let window = order.window_at(position, blocks)?;
        if !windows.contains(&window) {
            // Windows are fetched one after another, so a small one counts as a block.
            room = room.checked_sub(window.len().max(blocks.rows))?;
            windows.push(window);
        }
    }
    (order.bound() <= len).then_some(windows)
}
