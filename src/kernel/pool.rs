//! The threads that large jobs are spread over.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::Result;

/// Memory bandwidth runs out before cores do.
const MOST_BY_DEFAULT: usize = 16;
const MOST: usize = 256;

/// About how many bytes one task should write: enough to hide the cost of handing it out, and a
/// whole huge page, so that threads seldom wait on each other's page faults.
pub(crate) const TASK_BYTES: usize = 2 << 20;

/// Zero until the count has been set or first needed.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Sets how many threads, the caller's included, work on each large copy, conversion or checksum.
///
/// This applies to the whole process, from the next job on. With 1 no thread is ever started. With
/// 0 the default returns: the environment variable `TENSORFILE_THREADS` if it holds a positive
/// number, or else one thread for each available core, up to 16. Counts above 256 mean 256.
///
/// Threads start with the first large job, and again in a forked child. Small jobs always run on
/// the caller alone, as does everything without the `parallel` feature.
pub fn set_threads(count: usize) {
    THREADS.store(count.min(MOST), Relaxed);
}

/// How many threads work on each large job; see [`set_threads`].
pub fn threads() -> usize {
    if cfg!(not(feature = "parallel")) {
        return 1;
    }
    match THREADS.load(Relaxed) {
        0 => {
            let count = default_threads(std::env::var("TENSORFILE_THREADS").ok().as_deref());
            THREADS.compare_exchange(0, count, Relaxed, Relaxed).err().unwrap_or(count)
        }
        count => count,
    }
}

fn default_threads(variable: Option<&str>) -> usize {
    match variable.and_then(|text| text.trim().parse::<NonZero<usize>>().ok()) {
        Some(count) => count.get().min(MOST),
        None => std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_BY_DEFAULT),
    }
}

/// Runs `work` on every task, and returns the error of the earliest that failed. After a failure,
/// tasks that have not begun are skipped.
///
/// `bytes` is the size of the whole job. A small one runs on the caller, wakes no thread and
/// allocates nothing. Calls may be nested.
pub(crate) fn try_for_each<T: Send>(
    #[cfg_attr(not(feature = "parallel"), expect(unused_variables))] bytes: u64,
    mut tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    #[cfg(feature = "parallel")]
    if let helpers @ 1.. = helpers_for(bytes, tasks.size_hint().1) {
        return super::workers::share(helpers, tasks, work);
    }
    tasks.try_for_each(work)
}

/// How many threads besides the caller's are worth waking.
#[cfg(feature = "parallel")]
fn helpers_for(bytes: u64, most_tasks: Option<usize>) -> usize {
    const LEAST_BYTES_EACH: u64 = 512 << 10;
    let shares = (bytes / LEAST_BYTES_EACH).min(MOST as u64) as usize;
    match shares.min(most_tasks.unwrap_or(MOST)) {
        0 | 1 => 0,
        shares => shares.min(threads()) - 1,
    }
}
