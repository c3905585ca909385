//! The threads that large jobs are spread over.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::Result;

/// Memory bandwidth runs out before cores do.
const MOST_BY_DEFAULT: usize = 16;
const MOST: usize = 256;

/// The size of a task in a large job: a whole huge page, so that threads seldom wait on each
/// other's page faults.
pub(crate) const TASK_BYTES: usize = 2 << 20;

/// Zero until the count has been set or first needed.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Sets how many threads, the caller's included, work on each large copy, conversion or checksum.
///
/// This applies to the whole process, from the next job on. With 1 no thread is ever started, but
/// to wait for several [remote files](crate::Folder) at once. With
/// 0 the default returns: the environment variable `TENSORFILE_THREADS` if it holds a positive
/// number, or else one thread for each available core, up to 16. Counts above 256 mean 256.
///
/// Threads start with the first large job, and again in a forked child. Small jobs always run on
/// the caller alone, as does everything without the `parallel` feature. A large `prefetch` has
/// eight more threads, which wait for the disk.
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

/// About how many bytes each task of a job should cover: few enough to keep many threads busy, and
/// enough to hide the cost of handing it out.
pub(crate) fn task_bytes(job_bytes: usize) -> usize {
    (job_bytes / 32).clamp(TASK_BYTES / 8, TASK_BYTES).next_power_of_two()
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
        return super::workers::share(threads() - 1, helpers, tasks, work);
    }
    tasks.try_for_each(work)
}

/// Has `task`, which mostly waits for the disk, run after those given earlier. If there are no
/// threads for that, it is dropped and the answer is `false`.
#[cfg_attr(not(feature = "parallel"), expect(unused_variables))]
pub(crate) fn in_background(task: impl FnOnce() + Send + 'static) -> bool {
    #[cfg(feature = "parallel")]
    if threads() > 1 {
        const ENOUGH_FOR_A_DISK: usize = 8;
        return super::workers::queue(ENOUGH_FOR_A_DISK, task);
    }
    false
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

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::error::bail;

    const LARGE: u64 = 1 << 30;

    #[test]
    fn the_variable_overrides_the_default_if_it_makes_sense() {
        let automatic = default_threads(None);
        assert!((1..=MOST_BY_DEFAULT).contains(&automatic));
        let counts = [" 40 ", "99999", "0", "many", ""].map(|text| default_threads(Some(text)));
        assert_eq!(counts, [40, MOST, automatic, automatic, automatic]);
    }

    #[test]
    fn small_jobs_stay_on_the_caller() {
        let caller = thread::current().id();
        let check = |_| {
            thread::yield_now();
            assert_eq!(thread::current().id(), caller);
            Ok(())
        };
        try_for_each(100_000, 0..100, check).unwrap();
    }

    #[test]
    fn nested_jobs_run_every_task_once() {
        let counts = [const { AtomicUsize::new(0) }; 400];
        let count = |counter: &AtomicUsize| {
            counter.fetch_add(1, Relaxed);
            Ok(())
        };
        try_for_each(LARGE, counts.chunks(20), |row| try_for_each(LARGE, row.iter(), count))
            .unwrap();
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn a_failure_ends_the_job() {
        let work = |task: u64| if task < 50 { Ok(()) } else { bail!(Cancelled, "task {task}") };
        assert_eq!(try_for_each(LARGE, 0.., work).unwrap_err().message(), "task 50");
    }
}
