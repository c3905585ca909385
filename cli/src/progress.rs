//! A progress bar on standard error, if that is a terminal and the work turns out to be long.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tensorfile::Progress;

use crate::interrupt;

const DELAY: Duration = Duration::from_millis(500);
const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// The bar is wiped when the result and its clones are dropped, so drop them before printing.
pub fn bar(activity: &'static str) -> Progress {
    let is_shown = io::stderr().is_terminal();
    let (started, bar) = (Instant::now(), OnceLock::new());
    Progress::new(move |done, total| {
        if interrupt::is_pending() {
            return ControlFlow::Break(());
        }
        if is_shown && started.elapsed() > DELAY {
            let bar = bar.get_or_init(|| {
                let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
                ProgressBar::new(total)
                    .with_style(style.progress_chars("=> "))
                    .with_message(activity)
                    .with_position(done)
                    .with_finish(ProgressFinish::AndClear)
            });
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
