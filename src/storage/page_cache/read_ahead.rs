//! When to read ahead, and how much.

use std::cell::{Cell, LazyCell};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{HugeFaults, Pages};
use crate::error::Result;
use crate::kernel::{Grid, pool};
use crate::storage::Buffer;

/// A cold read this large is worth huge pages, which bring in up to as much again beside it.
pub(crate) const BULK_BYTES: usize = 4 << 20;

const WORTH_ASKING_ABOUT: u64 = 64 << 10;

/// Starts reading pages that will all be needed.
pub(crate) fn prefetch(pages: Pages<'_>) -> Result<()> {
    const STEP_BYTES: usize = 2 * BULK_BYTES;
    if pages.len() < BULK_BYTES as u64 {
        return pages.prefetch();
    }
    // Asking about every page would take a tenth as long as reading a cached file.
    let seems_cold = |step: &Pages<'_>| step.steps(STEP_BYTES / 4).any(|part| part.seem_cold());
    let mut steps = pages.steps(STEP_BYTES).filter(seems_cold).peekable();
    if steps.peek().is_none() {
        return Ok(());
    }
    // A caller who overtook the threads would read small pages, and then stay ahead of them.
    let huge_faults = (pool::threads() > 1).then(|| HugeFaults::begin(&pages)).flatten();
    steps.try_for_each(|step| {
        let is_queued = step.read_in_later().is_some_and(pool::in_background);
        if is_queued { Ok(()) } else { step.prefetch() }
    })?;
    huge_faults.map(|until_the_last_step| pool::in_background(|| drop(until_the_last_step)));
    Ok(())
}

/// Prefetches the pages that it is given, in order, until the budget is spent.
pub(crate) fn prefetcher() -> impl FnMut(Pages<'_>) -> Result<()> {
    // Finding the budget would take longer than loading a small file.
    const ALWAYS_FITS: u64 = 8 << 20;
    let (budget, mut spent) = (LazyCell::new(budget), 0);
    move |pages| {
        let fits = spent + pages.len() <= ALWAYS_FITS;
        let len = if fits { pages.len() } else { pages.len().min(budget.saturating_sub(spent)) };
        spent += len;
        prefetch(pages.part(0..len))
    }
}

/// How much may be read ahead unasked, without pushing its own start out of the cache.
pub(crate) fn budget() -> u64 {
    memory() / 2
}

/// Whether so many bytes would leave less than a quarter of the memory. Only Linux tells.
pub(crate) fn nearly_fills_memory(bytes: u64) -> bool {
    // Asking would slow a small load.
    const LEAST_BYTES: u64 = 256 << 20;
    cfg!(target_os = "linux") && bytes >= LEAST_BYTES && bytes > memory() / 4 * 3
}

/// The machine's memory, or what the process's cgroups allow.
#[cfg(target_os = "linux")]
fn memory() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = system.totalram as u64 * u64::from(system.mem_unit);
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit("/sys/fs/cgroup".as_ref(), &groups).min(installed)
}

/// A modest guess.
#[cfg(not(target_os = "linux"))]
fn memory() -> u64 {
    8 << 30
}

/// The lowest limit on memory in the cgroups that `groups` lists, or in any above them.
#[cfg(target_os = "linux")]
fn cgroup_limit(mounts: &std::path::Path, groups: &str) -> u64 {
    let mut lowest = u64::MAX;
    for line in groups.lines() {
        let (mount, names, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (mounts.to_owned(), &["memory.max", "memory.high"][..], path),
            [_, controllers, path] if controllers.split(',').any(|it| it == "memory") => {
                (mounts.join("memory"), &["memory.limit_in_bytes"][..], path)
            }
            _ => continue,
        };
        // In a container the mount starts part of the way down the path.
        let mut tails = path.match_indices('/').map(|(at, _)| mount.join(&path[at + 1..]));
        let own = tails.find(|group| group.is_dir()).unwrap_or(mount.clone());
        for group in own.ancestors().take_while(|group| group.starts_with(&mount)) {
            let limit = |name| std::fs::read_to_string(group.join(name)).ok()?.trim().parse().ok();
            lowest = names.iter().filter_map(limit).fold(lowest, u64::min);
        }
    }
    lowest
}

/// Whether the pages of `grid` are many, nearly all needed, and not cached.
#[inline]
pub(crate) fn is_cold_bulk(buffer: &Buffer<'_>, grid: &Grid) -> bool {
    is_cold(buffer, grid, BULK_BYTES as u64..u64::MAX, |pages| pages.seem_cold())
}

/// Like [`is_cold_bulk`] for smaller grids too.
pub(crate) fn seems_cold(buffer: &Buffer<'_>, grid: &Grid) -> bool {
    is_cold(buffer, grid, WORTH_ASKING_ABOUT..u64::MAX, |pages| pages.seem_cold())
}

/// Gets the pages of `grid` cached by large reads. Failures are left for the real read to find.
pub(crate) fn read_in(buffer: &Buffer<'_>, grid: &Grid) {
    let _only_a_hint = buffer.for_each_pages_of(grid, &mut |pages| {
        // A small tile is not worth its neighbours, nor a second mapping of its file.
        match pages.len() < BULK_BYTES as u64 / 4 && buffer.pages(0..0).is_none() {
            true => return pages.prefetch(),
            false => pages.read_in(),
        }
        Ok(())
    });
}

/// Reads ahead for a small tensor too, because a whole-model load will need its neighbours.
pub(crate) fn read_in_with_neighbours(buffer: &Buffer<'_>, grid: &Grid) {
    // Reading in what is cached already would take as long as copying this little.
    let surely_cold = |pages: &Pages<'_>| !pages.hide_residency() && pages.seem_cold();
    if is_cold(buffer, grid, WORTH_ASKING_ABOUT..BULK_BYTES as u64, surely_cold) {
        read_in(buffer, grid);
    }
}

#[inline]
fn is_cold(
    buffer: &Buffer<'_>,
    grid: &Grid,
    sizes: Range<u64>,
    ask: fn(&Pages<'_>) -> bool,
) -> bool {
    let span = grid.span();
    if !sizes.contains(&(span.end - span.start)) || !grid.is_dense() {
        return false;
    }
    // Tiles are sampled, since asking about each would open them all.
    let is_cold_at = |at: u64| any_pages(buffer, at..at + 1, ask);
    match buffer.pages(span.clone()) {
        Some(pages) => ask(&pages),
        None => is_cold_at(span.end - 1) || is_cold_at(grid.piece(grid.blocks() / 2, 1).offset),
    }
}

fn any_pages(buffer: &Buffer<'_>, range: Range<u64>, ask: fn(&Pages<'_>) -> bool) -> bool {
    let mut found = false;
    let _only_a_hint = buffer.for_each_pages(range, &mut |pages| {
        found = found || ask(&pages);
        Ok(())
    });
    found
}

/// Asks for the pages of `count` runs at once, and no others, if a few samples are not cached. Left
/// to fault, each run would wait its turn and bring in far more than itself. The runs belong to the
/// tensor that starts at `base`.
pub(crate) fn prefetch_if_cold(
    buffer: &Buffer<'_>,
    base: u64,
    count: usize,
    run: impl Fn(usize) -> Range<u64>,
) {
    const SAMPLES: usize = 4;
    const FEW_RUNS: usize = 1024;
    thread_local!(static STREAKS: Streaks = Streaks::default());
    let starts_cold = |first: usize| {
        let nearby = (first..count).take(16).map(&run).find(|run| !run.is_empty());
        nearby.is_some_and(|run| {
            any_pages(buffer, run.start..run.start + 1, |pages| pages.start_cold())
        })
    };
    let ask = || (0..count).step_by(count.div_ceil(SAMPLES)).any(starts_cold);
    let is_on_heap = buffer.address().is_some() && buffer.pages(0..0).is_none();
    let is_cold = match count {
        _ if count == 0 || is_on_heap || !cfg!(unix) => false,
        ..=FEW_RUNS => STREAKS.with(|all| all.is_cold(buffer.identify(base), Instant::now(), ask)),
        _ => ask(),
    };
    if is_cold {
        let _only_a_hint = (0..count)
            .try_for_each(|at| buffer.for_each_pages(run(at), &mut |pages| pages.prefetch()));
    }
}

/// So many warm answers in a row are unlikely of a file that is only partly cached.
const CONVINCING: u8 = 8;

/// A gather that had to wait for the disk takes longer than this, so the next one asks again.
const TRUSTED_FOR: Duration = Duration::from_millis(1);

/// Enough for the columns of a batch.
const REMEMBERED: usize = 8;

/// Where a tensor starts, as [`Buffer::identify`] says.
type TensorStart = (usize, u64);

#[derive(Clone, Copy)]
struct Streak {
    key: TensorStart,
    warm_answers: u8,
    last_asked: Instant,
}

/// Remembers for a moment which tensors were cached, since asking costs a tenth of a small batch.
#[derive(Default)]
struct Streaks([Cell<Option<Streak>>; REMEMBERED]);

impl Streaks {
    /// The answer of `ask`, or `false` if that has been its answer again and again.
    fn is_cold(&self, key: TensorStart, now: Instant, ask: impl FnOnce() -> bool) -> bool {
        let known =
            self.0.iter().find_map(|slot| Some((slot, slot.get().filter(|s| s.key == key)?)));
        let (slot, warm_answers) = match known {
            Some((_, Streak { warm_answers: CONVINCING.., last_asked, .. }))
                if now - last_asked < TRUSTED_FOR =>
            {
                return false;
            }
            Some((slot, streak)) => (slot, streak.warm_answers),
            None => (self.stalest(), 0),
        };
        let is_cold = ask();
        let warm_answers = if is_cold { 0 } else { warm_answers.saturating_add(1) };
        slot.set(Some(Streak { key, warm_answers, last_asked: now }));
        is_cold
    }

    fn stalest(&self) -> &Cell<Option<Streak>> {
        let age = |slot: &&Cell<Option<Streak>>| slot.get().map(|streak| streak.last_asked);
        self.0.iter().min_by_key(age).expect("there are slots")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn the_lowest_limit_above_a_nested_cgroup_counts() {
        let mounts = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("pod/memory.max", "700\n"),
            ("pod/job/memory.max", "max\n"),
            ("other/memory.high", "5\n"),
            ("memory/memory.limit_in_bytes", "9000\n"),
            ("memory/job/memory.limit_in_bytes", "300\n"),
        ] {
            let path = mounts.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        for (groups, limit) in [
            ("0::/pod/job\n", 700),
            ("0::/other\n", 5),
            ("0::/\n", u64::MAX),
            ("5:cpu:/other\n4:memory:/job\n0::/\n", 300),
            ("4:memory:/docker/abc/job\n", 300),
            ("4:memory:/docker/abc\n", 9000),
        ] {
            assert_eq!(cgroup_limit(mounts.path(), groups), limit, "{groups}");
        }
    }

    #[test]
    fn only_a_long_and_fresh_streak_of_the_same_tensor_is_trusted() {
        let (streaks, start, key) = (Streaks::default(), Instant::now(), (0, 1));
        let find_warm = |times| (0..times).for_each(|_| _ = streaks.is_cold(key, start, || false));
        find_warm(CONVINCING - 1);
        assert!(streaks.is_cold(key, start, || true));
        find_warm(CONVINCING - 1);
        assert!(streaks.is_cold(key, start, || true));
        find_warm(CONVINCING);
        assert!(streaks.is_cold((0, 2), start, || true));
        assert!(!streaks.is_cold(key, start, || unreachable!()));
        assert!(streaks.is_cold(key, start + TRUSTED_FOR, || true));
    }
}
