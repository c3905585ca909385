//! Progress bars on standard error, if that is a terminal and the work turns out to be long.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tensorfile::Progress;

use crate::interrupt;

const DELAY: Duration = Duration::from_millis(500);
const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// The bar of what URLs are fetching. It comes and goes, since any read may have to fetch.
static FETCHING: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// The bar is wiped when the result and its clones are dropped, so drop them before printing.
pub fn bar(activity: &'static str) -> Progress {
    let is_shown = io::stderr().is_terminal();
    let (started, bar) = (Instant::now(), OnceLock::new());
    Progress::new(move |done, total| {
        if interrupt::is_pending() {
            return ControlFlow::Break(());
        }
        if is_shown && started.elapsed() > DELAY {
            let bar = bar.get_or_init(|| show(activity, done, total));
            bar.set_length(total);
            bar.set_position(done);
        }
        ControlFlow::Continue(())
    })
}

/// Like [`bar`], for work that writes files. From now on a signal cancels it, so that it cleans up.
pub fn writing_bar(activity: &'static str) -> Progress {
    interrupt::defer();
    bar(activity)
}

/// Follows the transfers of one URL.
pub fn fetching_bar() -> impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync {
    let (is_shown, started) = (io::stderr().is_terminal(), Instant::now());
    move |fetched, wanted| {
        if interrupt::is_pending() {
            return ControlFlow::Break(());
        }
        if fetched == wanted {
            wipe_fetching_bar();
        } else if is_shown && started.elapsed() > DELAY {
            let mut bar = FETCHING.lock().unwrap_or_else(PoisonError::into_inner);
            let bar = bar.get_or_insert_with(|| show("fetching", fetched, wanted));
            bar.set_length(wanted);
            bar.set_position(fetched);
        }
        ControlFlow::Continue(())
    }
}

pub fn wipe_fetching_bar() {
    FETCHING.lock().unwrap_or_else(PoisonError::into_inner).take();
}

/// Each bar has a line of its own, since a job's may be shown beside that of its transfers.
fn show(activity: &'static str, done: u64, total: u64) -> ProgressBar {
    static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    BARS.add(
        ProgressBar::new(total)
            .with_style(style.progress_chars("=> "))
            .with_message(activity)
            .with_position(done)
            .with_finish(ProgressFinish::AndClear),
    )
}

/// Standard output, which takes the place of the fetching bar on a terminal.
pub struct Output(pub io::StdoutLock<'static>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        FETCHING.lock().unwrap_or_else(PoisonError::into_inner).take_if(|_| self.0.is_terminal());
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
