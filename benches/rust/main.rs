//! tensorfile beside its Rust peers. `cargo bench -- open scan` runs only the jobs named.
//!
//! Files go in a temporary folder under `BENCH_DIR`, or else under `target`. `scripts/bench` adds
//! the Python peers, and `docs/performance.md` has the figures.

mod dataset;
mod files;
#[cfg(target_os = "linux")]
mod footprint;
#[cfg(target_os = "linux")]
mod hints;
mod open;
mod race;
mod replace;
#[cfg(target_os = "linux")]
mod scaling;
mod scan;
mod widen;

use std::path::Path;

use race::Result;

type Job = fn(&Path) -> Result;

const JOBS: &[(&str, Job)] = &[
    ("open", open::run),
    ("scan", scan::run),
    ("widen", widen::run),
    ("replace", replace::run),
    ("dataset", dataset::run),
    #[cfg(target_os = "linux")]
    ("hints", hints::run),
    #[cfg(target_os = "linux")]
    ("footprint", footprint::run),
    #[cfg(target_os = "linux")]
    ("scaling", scaling::run),
];

fn main() -> Result {
    #[cfg(target_os = "linux")]
    footprint::serve_if_child().and_then(|()| scaling::serve_if_child())?;

    let (flags, chosen): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    // `cargo test --all-targets` runs this too, unoptimized and without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return Ok(());
    }
    let names: Vec<&str> = JOBS.iter().map(|&(name, _)| name).collect();
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(format!("there is no job {unknown}; the jobs are {}", names.join(", ")).into());
    }
    let parent = std::env::var_os("BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    for (name, job) in JOBS {
        if chosen.is_empty() || chosen.iter().any(|chosen| chosen == name) {
            job(tempfile::tempdir_in(&parent)?.path())?;
        }
    }
    Ok(())
}
