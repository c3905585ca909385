//! Real processes whose address space is capped. Each must get an error, and none may abort.

use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use tensorfile::{DType, ErrorKind, Headerless, Limits, OpenOptions, Store, ops};

use crate::samples::SAMPLES;
use crate::{Outcome, scratch};

const TASK: &str = "TENSORFILE_TEST_TASK";
const FILE: &str = "TENSORFILE_TEST_FILE";

/// Runs the current test again, in a process that has been given a task.
fn delegate(task: &str, file: &Path) -> Outcome {
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe()?);
    command.args([&test, "--exact", "--nocapture"]).env(TASK, task).env(FILE, file);
    // Otherwise glibc sets room aside for each thread, and keeps what is freed, out of the cap's reach.
    command.env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "131072");
    let output = command.output()?;
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains(" 1 passed"), "{task}: {report}");
    Ok(())
}

fn delegated() -> Option<(String, String)> {
    env::var(TASK).ok().zip(env::var(FILE).ok())
}

/// Runs `work` with room for only `bytes` more.
fn with_room<T>(bytes: u64, work: impl FnOnce() -> T) -> T {
    let set = |rlim_cur| {
        let limit = libc::rlimit { rlim_cur, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the call reads one `rlimit` through the pointer.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    };
    let sizes = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    set(pages * 4096 + bytes);
    let outcome = work();
    set(libc::RLIM_INFINITY);
    outcome
}

/// Gives `work` more and more room until it succeeds, which it must not at first.
fn with_growing_room<T>(work: impl Fn() -> tensorfile::Result<T>) -> T {
    const LEAST: u64 = 512 << 10;
    let mut room = LEAST;
    loop {
        match with_room(room, &work) {
            Ok(_) if room == LEAST => panic!("the work is too small to run out of memory"),
            Ok(outcome) => return outcome,
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
        }
        assert!(room < 1 << 28, "it wants far more room than it needs");
        room += room / 4;
    }
}

#[test]
fn every_parser_reports_that_memory_ran_out() -> Outcome {
    let count = |name: &str, usual: usize| match name {
        "journal: extents" => usual,
        _ if name.starts_with("dataset") => 2 * usual,
        _ => usual / 5,
    };
    if let Some((name, file)) = delegated() {
        let sample = SAMPLES.iter().find(|sample| sample.name == name).unwrap();
        let found = with_growing_room(|| (sample.parse)(file.as_ref(), Limits::default()));
        assert_eq!(found, count(sample.name, sample.usual));
        return Ok(());
    }
    for sample in SAMPLES {
        let folder = scratch();
        let path = folder.path().join("sample");
        (sample.write)(&path, count(sample.name, sample.usual))?;
        delegate(sample.name, &path)?;
    }
    Ok(())
}

#[test]
fn so_do_the_calls_that_take_every_tensor() -> Outcome {
    const COUNT: usize = 20_000;
    if let Some((task, file)) = delegated() {
        let store = Store::open_unmapped(file)?;
        let found = with_growing_room(|| match &*task {
            "tensors" => Ok(store.tensors()?.len()),
            "list" => Ok(ops::list(&store)?.len()),
            "tree" => Ok(store.tree()?.leaves().count()),
            _ => Ok(store.load(None)?.len()),
        });
        assert_eq!(found, COUNT);
        return Ok(());
    }
    let folder = scratch();
    let path = folder.path().join("sample");
    (SAMPLES[0].write)(&path, COUNT)?;
    ["tensors", "list", "tree", "load"].iter().try_for_each(|task| delegate(task, &path))
}

#[test]
fn a_tensor_that_does_not_fit_is_an_error_and_its_rows_can_still_be_read() -> Outcome {
    let Some((_, file)) = delegated() else {
        let folder = scratch();
        let path = folder.path().join("sparse");
        fs::File::create(&path)?.set_len(1 << 30)?;
        return delegate("read", &path);
    };
    let options = OpenOptions::new().headerless(Headerless::new(DType::U8).shape(&[1 << 20, 1024]));
    with_room(32 << 20, || {
        // SAFETY: the file is our own, and is not changed.
        let store = unsafe { options.open(&file) }?;
        assert_eq!(store.fallback(), Some(tensorfile::Fallback::Unmappable));
        let tensor = store.tensor("data")?;
        for outcome in [
            tensor.view::<u8>().map(drop),
            tensor.to_vec::<f32>().map(drop),
            tensor.transpose(0, 1)?.to_dtype(DType::F16).map(drop),
            tensor.gather(&vec![0; 1 << 17]).map(drop),
            store.load(None).map(drop),
            Store::from_reader(fs::File::open(&file)?).map(drop),
        ] {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
        assert_eq!(tensor.select(0, 7)?.view::<u8>()?[..], [0; 1024]);
        Ok(())
    })
}

#[test]
fn a_cold_load_needs_room_for_its_copy_alone() -> Outcome {
    const LEN: usize = 128 << 20;
    let Some((_, file)) = delegated() else {
        let folder = scratch();
        let path = folder.path().join("sparse");
        fs::File::create(&path)?.set_len(LEN as u64)?;
        return delegate("load", &path);
    };
    // Each thread's stack takes room too.
    tensorfile::set_threads(2);
    let store = OpenOptions::new().headerless(Headerless::new(DType::U8)).open_unmapped(&file)?;
    let loaded = with_room(LEN as u64 * 3 / 2, || store.load(None))?;
    assert_eq!(loaded[0].1.byte_len(), LEN);
    Ok(())
}

#[cfg(feature = "deflate")]
#[test]
fn a_file_that_inflates_past_the_memory_is_an_error() -> Outcome {
    use std::io::Write;

    let Some((_, file)) = delegated() else {
        let folder = scratch();
        let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        member.write_all(&[0; 1 << 18])?;
        let path = folder.path().join("zeros.gz");
        fs::write(&path, member.finish()?.repeat(4096))?;
        return delegate("inflate", &path);
    };
    let opened = with_room(4 << 20, || Store::open_unmapped(&file));
    assert_eq!(opened.unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}
