//! The command, run as a real process.

mod changing;
mod checking;
mod completions;
mod datasets;
#[cfg(feature = "remote")]
mod fetched;
mod folders;
#[cfg(unix)]
mod interrupting;
mod reading;

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value as Json;
use tempfile::TempDir;
use tensorfile::{Element, Store, Tensor};

/// A folder to run in, which starts with `model.safetensors`.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        let shell = Self(TempDir::new().unwrap());
        let weight = Tensor::from_vec(vec![0f32, 1.0, 2.0, 3.0, 4.0, 5.0], &[2, 3]).unwrap();
        shell.save("model.safetensors", [("weight", weight), ("steps", vector([7u8, 8]))]);
        shell
    }

    fn path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.0.path().join(name.as_ref())
    }

    fn save<const N: usize>(&self, name: impl AsRef<OsStr>, tensors: [(&str, Tensor); N]) {
        tensorfile::save(self.path(name), tensors).unwrap();
    }

    fn open(&self, name: &str) -> Store {
        Store::open_unmapped(self.path(name)).unwrap()
    }

    fn rewrite(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        change(&mut bytes);
        fs::write(self.path(name), bytes).unwrap();
    }

    /// The arguments are split at spaces.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorfile"));
        command.current_dir(self.0.path()).args(line.split_whitespace());
        command
    }

    fn expect(&self, status: i32, line: &str) -> Output {
        let output = self.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {output:?}");
        output
    }

    fn bytes(&self, line: &str) -> Vec<u8> {
        self.expect(0, line).stdout
    }

    fn text(&self, status: i32, line: &str) -> String {
        String::from_utf8(self.expect(status, line).stdout).unwrap()
    }

    fn json(&self, status: i32, line: &str) -> Json {
        serde_json::from_str(&self.text(status, &format!("{line} --json"))).unwrap()
    }

    fn error(&self, line: &str) -> String {
        let output = self.expect(2, line);
        assert_eq!(output.stdout, b"", "{line}");
        String::from_utf8(output.stderr).unwrap()
    }
}

fn vector<T: Element>(elements: impl IntoIterator<Item = T>) -> Tensor {
    let elements: Vec<T> = elements.into_iter().collect();
    let len = elements.len();
    Tensor::from_vec(elements, &[len]).unwrap()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

#[test]
fn usage_errors_have_status_two_and_help_has_zero() {
    let shell = Shell::new();
    assert_has(&shell.error("lss"), "'ls'");
    assert_has(&shell.error("cat model.safetensors --dtype flaot32"), "did you mean");
    assert_has(&shell.error("ls absent.npy"), "absent.npy");
    assert_has(&shell.text(0, "--help"), "Exit status");
}

#[test]
#[cfg(target_os = "linux")]
fn paths_need_not_be_utf8() {
    use std::os::unix::ffi::OsStrExt;

    let (shell, name) = (Shell::new(), OsStr::from_bytes);
    shell.save(name(b"\xff.npy"), [("data", vector([9u8]))]);
    let listing = shell.command("ls --json").arg(name(b"\xff.npy")).output().unwrap();
    assert!(serde_json::from_slice::<Json>(&listing.stdout).is_ok());
    let mut edit = shell.command("edit model.safetensors --set");
    edit.args([name(b"steps=\xff.npy"), name(b"--output"), name(b"\xfe.npz")]);
    assert!(edit.status().unwrap().success());
    let cat = shell.command("cat").args([name(b"\xfe.npz"), name(b"steps")]).output().unwrap();
    assert_eq!(cat.stdout, [9]);
}
