//! Asking for the bytes of a whole read, or a whole job, before they are read.
//!
//! A blob with a local file is told to fetch them. For any other they are held in memory, a batch at
//! a time, and reads are served from there. So the code that reads need not know of requests.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{self, Arc, PoisonError, Weak};

use indexmap::IndexMap;

use super::{RemoteFile, any_open, side_by_side};
use crate::error::Result;
use crate::kernel::Grid;
use crate::storage::fork::Mutex;
use crate::storage::{Buffer, ReadAt, disk};

/// The most that is asked for and waited for as one.
const MOST_AT_ONCE: u64 = if cfg!(test) { 8 << 10 } else { 128 << 20 };

/// Anything larger is held in batches of this size, of which only a few are kept.
const BATCH_BYTES: u64 = MOST_AT_ONCE / 2;
const KEPT_BATCHES: usize = 3;

/// A server may claim any length. What lies beyond so many batches is read with no plan.
const MOST_BATCHES: usize = 1 << 14;

type FileRange = (Arc<RemoteFile>, Range<u64>);

/// Ranges of remote files, in the order in which they will be read.
#[derive(Default)]
pub(crate) struct Wanted {
    ranges: Vec<FileRange>,
    bytes: u64,
}

/// While this lives, reads of the ranges that were wanted make no request of their own.
#[derive(Default)]
#[must_use]
pub(crate) struct Held(Option<Arc<Plan>>);

impl Wanted {
    /// Whatever `add` adds. It is not called unless a remote file is open.
    #[inline]
    pub fn of(add: impl FnOnce(&mut Self)) -> Self {
        let mut wanted = Self::default();
        if any_open() {
            add(&mut wanted);
        }
        wanted
    }

    /// Adds the remote bytes that `range` of `buffer` is, or is made from, if there are any.
    pub fn add(&mut self, buffer: &Buffer<'_>, range: Range<u64>) {
        let blob: &dyn ReadAt = match buffer {
            _ if range.is_empty() => return,
            Buffer::Remote(file) => return self.push(file, range),
            Buffer::Deferred(deferred) => {
                return deferred
                    .input()
                    .into_iter()
                    .for_each(|(it, all)| self.add(it, all.clone()));
            }
            Buffer::Tiled(tiled) => &**tiled,
            Buffer::Assembled(blob) => &**blob,
            Buffer::Raw(raw) => raw,
            Buffer::Memory(_) | Buffer::File(_) => return,
        };
        let _the_read_reports_it = blob.for_each_input(range, &mut |input, range| {
            self.add(input, range);
            Ok(())
        });
    }

    /// Adds the blocks of `grid`, and the gaps that a reader does not skip.
    pub fn add_grid(&mut self, buffer: &Buffer<'_>, grid: &Grid) {
        if !buffer.may_be_remote() {
            return;
        }
        if let Buffer::Tiled(tiled) = buffer {
            let _the_read_reports_it = tiled.for_each_input_of(grid, &mut |input, range| {
                self.add(input, range);
                Ok(())
            });
            return;
        }
        if grid.blocks() <= 1 || grid.is_dense() {
            return self.add(buffer, grid.span());
        }
        grid.pieces(grid.blocks().div_ceil(2)).for_each(|half| self.add_grid(buffer, &half));
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    fn push(&mut self, file: &Arc<RemoteFile>, range: Range<u64>) {
        let range = range.start..range.end.min(file.len());
        match self.ranges.last_mut() {
            _ if range.is_empty() => {}
            Some((known, last))
                if Arc::ptr_eq(known, file) && (last.start..=last.end).contains(&range.start) =>
            {
                self.bytes = self.bytes.saturating_add(range.end.saturating_sub(last.end));
                last.end = last.end.max(range.end);
            }
            _ => {
                self.bytes = self.bytes.saturating_add(range.end - range.start);
                self.ranges.push((file.clone(), range));
            }
        }
    }

    /// Has the blobs with a local file start on their ranges, and does not wait.
    pub fn prefetch(&self) {
        for (file, ranges) in by_file(self.ranges.iter().filter(|(file, _)| file.has_local_file()))
        {
            file.prefetch(&ranges);
        }
    }

    /// Like [`prefetch`](Self::prefetch), and waits.
    pub fn fill_local_files(&self) -> Result<()> {
        let files = by_file(self.ranges.iter().filter(|(file, _)| file.has_local_file()));
        if files.len() > 1 {
            files.iter().for_each(|(file, ranges)| file.prefetch(ranges));
        }
        files.iter().try_for_each(|(file, ranges)| file.fetch(ranges))
    }

    /// Like [`prefetch`](Self::prefetch). The ranges of other blobs are read a batch at a time, when
    /// the first of each batch is needed.
    #[inline]
    pub fn read_ahead(self) -> Held {
        if self.ranges.is_empty() {
            return Held::default();
        }
        self.prefetch();
        Plan::hold(self.ranges)
    }

    /// Asks for all the ranges at once, and waits for them. If they are too much to hold, this is
    /// [`read_ahead`](Self::read_ahead).
    #[inline]
    pub fn fetch(self) -> Result<Held> {
        if self.ranges.is_empty() || self.bytes > MOST_AT_ONCE {
            return Ok(self.read_ahead());
        }
        self.fill_local_files()?;
        let held = Plan::hold(self.ranges);
        held.0.as_ref().map(|plan| plan.contents(0)).transpose()?;
        Ok(held)
    }
}

/// The items of a job, in groups whose remote bytes are fetched together. If nothing is remote, there
/// is one group.
pub(crate) struct Groups {
    earlier: Vec<(Range<usize>, Wanted)>,
    last: (Range<usize>, Wanted),
}

impl Groups {
    /// `want` adds the bytes of an item, by its number.
    pub fn new(count: usize, want: impl Fn(usize, &mut Wanted)) -> Self {
        let (mut earlier, mut start, mut group) = (Vec::new(), 0, Wanted::default());
        for item in (0..count).take_while(|_| any_open()) {
            let wanted = Wanted::of(|wanted| want(item, wanted));
            if group.bytes > 0 && group.bytes.saturating_add(wanted.bytes) > MOST_AT_ONCE {
                earlier.push((mem::replace(&mut start, item)..item, mem::take(&mut group)));
            }
            wanted.ranges.into_iter().for_each(|(file, range)| group.push(&file, range));
        }
        Self { earlier, last: (start..count, group) }
    }

    /// Waits on this thread for each group's bytes, and then runs `work` on its items. Blobs with a
    /// local file go on fetching meanwhile.
    pub fn try_for_each(self, mut work: impl FnMut(Range<usize>) -> Result<()>) -> Result<()> {
        if !self.earlier.is_empty() {
            self.earlier.iter().chain([&self.last]).for_each(|(_, group)| group.prefetch());
        }
        self.earlier.into_iter().chain([self.last]).try_for_each(|(items, group)| {
            let _held = group.fetch()?;
            work(items)
        })
    }
}

fn by_file<'w>(
    ranges: impl Iterator<Item = &'w FileRange>,
) -> Vec<(Arc<RemoteFile>, Vec<Range<u64>>)> {
    let mut files = IndexMap::new();
    for (file, range) in ranges {
        let (_, all) = files.entry(Arc::as_ptr(file)).or_insert_with(|| (file.clone(), Vec::new()));
        all.push(range.clone());
    }
    files.into_values().collect()
}

/// Ranges of blobs that have no local file, in batches.
struct Plan {
    /// In a forked child, a batch may be locked by a thread that is gone.
    process: u32,
    batches: Vec<Batch>,
    /// The batches that are in memory, with the one used last at the back.
    kept: Mutex<VecDeque<(usize, Contents)>>,
}

struct Batch {
    /// Each file's ranges are apart, and in order.
    files: Vec<(Arc<RemoteFile>, Vec<Range<u64>>)>,
    /// Locked while it is read. No batch is read twice.
    was_read: sync::Mutex<bool>,
    is_gone: AtomicBool,
}

/// The bytes of each range of each file of a batch.
type Contents = Arc<Vec<Vec<Vec<u8>>>>;

impl Plan {
    fn hold(mut ranges: Vec<FileRange>) -> Held {
        ranges.retain(|(file, range)| !file.has_local_file() && !file.batches.cover(range));
        if ranges.is_empty() {
            return Held::default();
        }
        let bytes = ranges.iter().map(|(_, it)| it.end - it.start).fold(0, u64::saturating_add);
        let most = if bytes <= MOST_AT_ONCE { MOST_AT_ONCE } else { BATCH_BYTES };
        let (mut batches, mut batch, mut room) = (Vec::new(), Vec::new(), most);
        for (file, _) in by_file(ranges.iter()) {
            file.batches.0.lock().retain(|share| share.plan.strong_count() > 0);
        }
        for (file, mut range) in ranges {
            while !range.is_empty() && batches.len() < MOST_BATCHES {
                if room == 0 {
                    batches.push(Batch::new(&mem::take(&mut batch)));
                    room = most;
                }
                let len = room.min(range.end - range.start);
                batch.push((file.clone(), range.start..range.start + len));
                (range.start, room) = (range.start + len, room - len);
            }
        }
        batches.push(Batch::new(&batch));
        let plan = Arc::new(Self { process: disk::process_id(), batches, kept: Mutex::default() });
        for (number, batch) in plan.batches.iter().enumerate() {
            for (place, (file, _)) in batch.files.iter().enumerate() {
                let share = Share { plan: Arc::downgrade(&plan), batch: number, place };
                file.batches.0.lock().push(share);
            }
        }
        Held(Some(plan))
    }

    /// Reads a batch, or waits for the thread that does. `None` if it has been let go.
    fn contents(&self, number: usize) -> Result<Option<Contents>> {
        let batch = &self.batches[number];
        let mut was_read = batch.was_read.lock().unwrap_or_else(PoisonError::into_inner);
        let mut kept = self.kept.lock();
        if mem::replace(&mut *was_read, true) {
            let found = kept.iter().position(|&(known, _)| known == number);
            let found = found.and_then(|at| kept.remove(at));
            kept.extend(found.clone());
            return Ok(found.map(|(_, contents)| contents));
        }
        if kept.len() >= KEPT_BATCHES
            && let Some((oldest, _)) = kept.pop_front()
        {
            self.batches[oldest].is_gone.store(true, Relaxed);
        }
        drop(kept);
        let read = side_by_side(&batch.files, |(file, ranges)| file.read_many(ranges));
        let contents = Arc::new(read.inspect_err(|_| batch.is_gone.store(true, Relaxed))?);
        self.kept.lock().push_back((number, contents.clone()));
        Ok(Some(contents))
    }
}

impl Batch {
    fn new(ranges: &[FileRange]) -> Self {
        let mut files = by_file(ranges.iter());
        files.iter_mut().for_each(|(_, ranges)| merge(ranges));
        Self { files, was_read: false.into(), is_gone: false.into() }
    }
}

/// Sorts ranges, and joins those that touch.
pub(super) fn merge(ranges: &mut Vec<Range<u64>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
}

/// The batches that have ranges of one file.
#[derive(Default)]
pub(super) struct Batches(Mutex<Vec<Share>>);

/// One file's place in a batch.
#[derive(Clone)]
struct Share {
    plan: Weak<Plan>,
    batch: usize,
    place: usize,
}

/// A range of a batch.
struct Found {
    plan: Arc<Plan>,
    share: Share,
    number: usize,
    range: Range<u64>,
}

impl Batches {
    /// Fills as much of `out` as one batch has from `offset` on, and says how much that is.
    pub fn copy(&self, offset: u64, out: &mut [u8]) -> Result<Option<usize>> {
        let Some(Found { plan, share, number, range }) = self.find(offset) else { return Ok(None) };
        Ok(plan.contents(share.batch)?.map(|contents| {
            let bytes = &contents[share.place][number][(offset - range.start) as usize..];
            let len = bytes.len().min(out.len());
            out[..len].copy_from_slice(&bytes[..len]);
            len
        }))
    }

    fn cover(&self, range: &Range<u64>) -> bool {
        let next = |&offset: &u64| Some(self.find(offset)?.range.end);
        std::iter::successors(Some(range.start), next).any(|end| end >= range.end)
    }

    fn find(&self, offset: u64) -> Option<Found> {
        // A plan may be dropped here, and its files with it, so the lock is not held meanwhile.
        let shares = self.0.lock().clone();
        let process = shares.first().map(|_| disk::process_id());
        shares.into_iter().rev().find_map(|share| {
            let plan = share.plan.upgrade().filter(|plan| Some(plan.process) == process)?;
            let batch = Some(&plan.batches[share.batch]).filter(|it| !it.is_gone.load(Relaxed))?;
            let (_, ranges) = &batch.files[share.place];
            let number = ranges.partition_point(|range| range.end <= offset);
            let range = ranges.get(number).filter(|range| range.start <= offset)?.clone();
            Some(Found { plan, share, number, range })
        })
    }
}

/// With limits of a few kilobytes.
#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Counting(Mutex<Vec<u64>>);

    const LEN: u64 = 20 * BATCH_BYTES + 5;

    fn byte_at(offset: u64) -> u8 {
        (offset % 251) as u8
    }

    impl super::super::Blob for Counting {
        fn len(&self) -> u64 {
            LEN
        }

        fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
            self.0.lock().push(out.len() as u64);
            out.iter_mut().zip(offset..).for_each(|(byte, at)| *byte = byte_at(at));
            Ok(())
        }
    }

    fn open() -> (Arc<Counting>, Buffer<'static>) {
        let blob = Arc::new(Counting::default());
        (blob.clone(), Buffer::Remote(RemoteFile::new(blob, None, None).unwrap()))
    }

    fn read(buffer: &Buffer<'_>, range: Range<u64>) {
        let bytes = buffer.reader().unwrap().read_vec(range.start, range.end - range.start);
        assert!(bytes.unwrap().into_iter().eq(range.map(byte_at)));
    }

    #[test]
    fn two_long_ranges_that_are_read_by_turns_are_each_fetched_once_in_little_memory() {
        let [(blob, a), (other_blob, b)] = [open(), open()];
        let held = Wanted::of(|wanted| [&a, &b].iter().for_each(|it| wanted.add(it, 0..LEN - 5)));
        let held = held.fetch().unwrap();
        for start in (0..LEN - 5).step_by(1000) {
            [&a, &b].iter().for_each(|it| read(it, start..(start + 1000).min(LEN - 5)));
            assert!(held.0.as_ref().unwrap().kept.lock().len() <= KEPT_BATCHES);
        }
        assert_eq!([&blob.0.lock()[..], &other_blob.0.lock()[..]], [[BATCH_BYTES; 20]; 2]);

        // What has been let go, or was never wanted, is read by itself.
        read(&a, 10..20);
        read(&b, LEN - 10..LEN);
        assert_eq!((blob.0.lock()[20], other_blob.0.lock()[20]), (10, 5));
    }

    #[test]
    fn a_length_that_is_only_claimed_makes_a_small_plan() {
        let Buffer::Remote(file) = &open().1 else { unreachable!() };
        let held = Plan::hold(vec![(file.clone(), 0..1 << 62)]);
        assert_eq!(held.0.unwrap().batches.len(), MOST_BATCHES + 1);
    }

    #[test]
    fn a_job_is_fetched_in_groups_and_its_reads_ask_for_nothing_more() {
        let (blob, buffer) = open();
        let item = |number: usize| number as u64 * 1000..(number as u64 + 1) * 1000;
        let mut seen = Vec::new();
        let work = |group: Range<usize>| {
            for number in group.clone() {
                let _held = Wanted::of(|wanted| wanted.add(&buffer, item(number))).fetch()?;
                read(&buffer, item(number));
            }
            seen.push(group);
            Ok(())
        };
        Groups::new(20, |at, wanted| wanted.add(&buffer, item(at))).try_for_each(work).unwrap();
        assert_eq!(
            (seen, &blob.0.lock()[..]),
            (vec![0..8, 8..16, 16..20], &[8000, 8000, 4000][..])
        );
    }
}
