//! Each parser's time and memory on a large file of today, and on one ten times that size.
//!
//! Each parse has a process of its own. Time is that process's CPU time, so other work on the
//! machine matters little.

#[path = "../../tests/limits/samples.rs"]
mod samples;

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use samples::SAMPLES;
use tensorfile::Limits;

use crate::footprint::counter;
use crate::race::Result;

const RUNS: usize = 3;

pub fn run(folder: &Path) -> Result {
    println!(
        "| Parser: what grows | Count | CPU ms | Peak MB | Growth in time | Growth in memory |"
    );
    println!("| --- | ---: | ---: | ---: | ---: | ---: |");
    for (number, sample) in SAMPLES.iter().enumerate() {
        let measure = |count: usize| -> Result<[f64; 2]> {
            let scratch = tempfile::tempdir_in(folder)?;
            let path = scratch.path().join("sample");
            (sample.write)(&path, count)?;
            (0..RUNS).try_fold([f64::INFINITY; 2], |[time, memory], _| {
                let found = in_child(number, count, &path)?;
                Ok([time.min(found[0]), memory.min(found[1])])
            })
        };
        let (name, count) = (sample.name, 10 * sample.usual);
        let (usual, [time, memory]) = (measure(sample.usual)?, measure(count)?);
        let (slower, larger) = (time / usual[0], memory / usual[1]);
        println!("| {name} | {count} | {time:.0} | {memory:.0} | {slower:.1}× | {larger:.1}× |");
    }
    Ok(())
}

fn in_child(sample: usize, count: usize, path: &Path) -> Result<Vec<f64>> {
    let mut child = Command::new(env::current_exe()?);
    child.args(["--parse", &sample.to_string(), &count.to_string()]).arg(path);
    let output = child.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("{} failed", SAMPLES[sample].name).into());
    }
    str::from_utf8(&output.stdout)?.split_whitespace().map(|number| Ok(number.parse()?)).collect()
}

/// If [`in_child`] started this process: parses, prints the milliseconds and megabytes, and exits.
pub fn serve_if_child() -> Result {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let ["--parse", sample, count, path] = arguments[..] else { return Ok(()) };
    let sample = &SAMPLES[sample.parse::<usize>()?];

    let (start, resident) = (cpu_milliseconds(), counter("status", "VmRSS")?);
    let found = (sample.parse)(path.as_ref(), Limits::default())?;
    let (time, peak) = (cpu_milliseconds() - start, counter("status", "VmHWM")?);
    assert_eq!(found, count.parse::<usize>()?);
    println!("{time} {}", (peak - resident) as f64 * 1024.0 / 1e6);
    std::process::exit(0)
}

fn cpu_milliseconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec` through the pointer.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}
