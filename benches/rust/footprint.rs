//! Memory held and bytes written, as Linux counts them, each in a process of its own.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use tensorfile::DType;
use tensorfile::ops::{self, ConvertOptions};

use crate::files::{self, GIB, MIB};
use crate::race::{Result, record};
use crate::replace;

const MB: usize = 1_000_000;

pub fn run(folder: &Path) -> Result {
    let path = &folder.join("model.safetensors");

    write_sparse(path)?;
    let work = "peak memory to view and read 1 MB of a sparse 100 GB file";
    report(work, in_child("view", path)?, (20, "MB", MB))?;

    files::write_model(path, 4 * GIB)?;
    let work = "peak private memory to convert 4 GiB of f32 to bf16";
    report(work, in_child("convert", path)?, (256, "MB", MB))?;

    files::write_model(path, GIB)?;
    let work = "bytes written to replace 1 MiB of 1 GiB in place";
    report(work, in_child("replace", path)?, (3, "MiB", MIB))
}

fn report(work: &str, bytes: usize, (limit, unit, unit_bytes): (usize, &str, usize)) -> Result {
    let found = bytes as f64 / unit_bytes as f64;
    println!("{work}\n    {found:.1} {unit} (target under {limit})");
    record(&format!(r#"{{"work":{work:?},"found":{found},"limit":{limit},"unit":{unit:?}}}"#))
}

fn in_child(task: &str, path: &Path) -> Result<usize> {
    let mut child = Command::new(env::current_exe()?);
    let output = child.args(["--child", task]).arg(path).stderr(Stdio::inherit()).output()?;
    Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
}

/// If [`in_child`] started this process: does the task, prints its count of bytes, and exits.
pub fn serve_if_child() -> Result {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let bytes = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--child", "view", path] => view(path.as_ref())?,
        ["--child", "convert", path] => convert(path.as_ref())?,
        ["--child", "replace", path] => replace(path.as_ref())?,
        _ => return Ok(()),
    };
    println!("{bytes}");
    std::process::exit(0)
}

fn view(path: &Path) -> Result<usize> {
    let view = files::open(path)?.tensor("middle")?.view::<f32>()?;
    assert!(view.len() == MB / 4 && view.iter().all(|&value| value == 0.0));
    Ok(counter("status", "VmHWM")? * 1024)
}

/// The system keeps no peak of private memory, so this looks every millisecond.
fn convert(path: &Path) -> Result<usize> {
    let (store, target) = (files::open(path)?, path.with_file_name("narrow.safetensors"));
    let (options, mut peak) = (ConvertOptions::new().float_dtype(DType::BF16), 0);
    thread::scope(|scope| -> Result {
        let converting = scope.spawn(|| ops::convert(&store, &target, &options, |_| {}));
        while !converting.is_finished() {
            peak = peak.max(counter("status", "RssAnon")? * 1024);
            thread::sleep(Duration::from_millis(1));
        }
        Ok(converting.join().expect("converting does not panic")?)
    })?;
    assert!(fs::metadata(&target)?.len() > 2 * GIB as u64);
    Ok(peak)
}

fn replace(path: &Path) -> Result<usize> {
    replace::in_place(path, &vec![1.0; MIB / 4])?;
    counter("io", "wchar")
}

pub fn counter(file: &str, key: &str) -> Result<usize> {
    let text = fs::read_to_string(Path::new("/proc/self").join(file))?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1));
    Ok(value.ok_or_else(|| format!("/proc/self/{file} has no {key}"))?.parse()?)
}

fn write_sparse(path: &Path) -> Result {
    let (mut entries, mut end) = (serde_json::Map::new(), 0);
    for (name, bytes) in [("before", 50_000 * MB), ("middle", MB), ("after", 50_000 * MB)] {
        let entry = serde_json::json!({
            "dtype": "F32", "shape": [bytes / 4], "data_offsets": [end, end + bytes],
        });
        entries.insert(name.to_owned(), entry);
        end += bytes;
    }
    let header = format!("{:4088}", serde_json::to_string(&entries)?);
    let mut file = File::create(path)?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(header.as_bytes())?;
    Ok(file.set_len((8 + header.len() + end) as u64)?)
}
